//! A page and JSON routes that show operators whom a [`Limiter`] refuses and why, and let them reset
//! or credit a key. See [`Admin`].

// Each module uses only those above it in this list.
mod problem;

mod access;
mod page;
mod shown_key;

mod traffic;

mod context;

mod subject;

mod overview;
mod usage;

use std::{fmt, sync::Arc};

use axum::{
    Router,
    extract::DefaultBodyLimit,
    middleware::{from_fn_with_state, map_response},
    routing::{get, post},
};
use tidegate::{ConfigError, Limiter, Plan};

use crate::{
    access::Access,
    context::{Context, PlanLookup},
    traffic::Traffic,
};

const LARGEST_BODY: usize = 128 * 1024;

/// The operator's view of a limiter.
///
/// ```
/// # use tidegate::{Limiter, Rule, Rules};
/// # let limiter = Limiter::new(Rules::builder().rule("api", Rule::new(100, "1m")).build()?);
/// # let password = "from the environment";
/// let admin = tidegate_admin::Admin::new(&limiter, password)?.router();
/// let app: axum::Router = axum::Router::new().nest_service("/_tidegate", admin);
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
#[must_use = "nothing is counted or served until `router` is called"]
pub struct Admin {
    limiter: Limiter,
    access: Access,
    plan_of: Option<PlanLookup>,
    shows_secret_keys: bool,
}

impl Admin {
    /// A view of `limiter` for those who give `password` by HTTP Basic, with any user name.
    ///
    /// # Errors
    ///
    /// The password is blank, or the system has no source of random numbers.
    pub fn new(limiter: &Limiter, password: impl AsRef<str>) -> Result<Self, ConfigError> {
        let access = Access::new(password.as_ref())?;
        Ok(Self { limiter: limiter.clone(), access, plan_of: None, shows_secret_keys: false })
    }

    /// Finds a key's [`Plan`] from the text of its parts, so that an operator need not know it. A
    /// look-up that takes over three seconds fails the operator's request.
    pub fn plan_of<Lookup>(
        self,
        look_up: impl Fn(Vec<String>) -> Lookup + Send + Sync + 'static,
    ) -> Self
    where
        Lookup: Future<Output = Option<Plan>> + Send + 'static,
    {
        Self { plan_of: Some(Box::new(move |parts| Box::pin(look_up(parts)))), ..self }
    }

    /// Shows all keys whole. By default, text that [may be a
    /// secret](tidegate::RuleInfo::has_secret_keys) shows its last four characters. The log masks it
    /// either way.
    pub fn show_secret_keys(self) -> Self {
        Self { shows_secret_keys: true, ..self }
    }

    /// Starts counting the limiter's decisions for the rest of its life, and gives the routes. To
    /// serve them twice, clone the router.
    pub fn router(self) -> Router {
        let Self { limiter, access, plan_of, shows_secret_keys } = self;
        let traffic = Arc::new(Traffic::new(limiter.rules().len()));
        let recorder = traffic.clone();
        limiter.observe(move |event| recorder.record(event));
        let started = limiter.now();
        Router::new()
            .route("/", get(page::serve))
            .route("/api/rules", get(overview::rules))
            .route("/api/rules/{rule}/chart", get(overview::chart))
            .route("/api/rules/{rule}/top", get(overview::top))
            .route("/api/rules/{rule}/what-if", get(overview::what_if))
            .route("/api/usage", post(usage::look_up))
            .route("/api/rules/{rule}/reset", post(usage::reset))
            .route("/api/rules/{rule}/credit", post(usage::credit))
            .route_layer(DefaultBodyLimit::max(LARGEST_BODY))
            .route_layer(from_fn_with_state(Arc::new(access), access::guard))
            .route_layer(map_response(page::protect))
            .with_state(Arc::new(Context { limiter, traffic, started, plan_of, shows_secret_keys }))
    }
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin").field("limiter", &self.limiter).finish_non_exhaustive()
    }
}
