//! Tidegate's store for PostgreSQL. Applications depend on `tidegate` with its `postgres` feature.

mod database;
mod error;
mod rows;
mod sql;

use std::{fmt, sync::Arc, time::Duration};

use database::{Database, Source};
use rows::Job;
use sqlx::{ConnectOptions, PgPool, postgres::PgConnectOptions};
use tidegate_core::{BoxFuture, Readings, StoreError, StoreErrorKind};
use tidegate_store::{
    Call, Store,
    batch::{Batcher, PerRuntime, in_time},
};

const FIRST_CALL_DEADLINE: Duration = Duration::from_secs(10);

/// Counters in the table `tidegate_counters`, which is created on first use. A charge is answered
/// once it has been committed.
///
/// The store needs the feature `postgres` and a Tokio runtime. Its clones on one runtime share up to
/// four connections.
///
/// ```no_run
/// # async fn connect() -> Result<(), tidegate_core::StoreError> {
/// # use tidegate_postgres::PostgresStore;
/// let store = PostgresStore::connect("postgres://app:password@127.0.0.1/shop").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct PostgresStore {
    batcher: Arc<PerRuntime<Batcher<Database>>>,
    prefix: Arc<str>,
}

impl PostgresStore {
    /// Connects, and makes one charge to prove that charges work.
    ///
    /// # Errors
    ///
    /// Those of [`PostgresStore::connect_lazy`] and [`PostgresStore::verified`].
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        Self::connect_lazy(url)?.verified().await
    }

    /// Connects at the first call, so that the app starts even while Postgres is down.
    ///
    /// # Errors
    ///
    /// If the URL cannot be read.
    pub fn connect_lazy(url: &str) -> Result<Self, StoreError> {
        let url = url.trim();
        let has_scheme = url.starts_with("postgres://") || url.starts_with("postgresql://");
        let options = url.parse::<PgConnectOptions>().ok().filter(|_| has_scheme);
        // The URL may hold a password, so the message does not repeat it.
        let options = options.ok_or_else(|| {
            let message = "the Postgres URL is not postgres://user:password@host[:port]/database; \
                percent-encode any punctuation in a password";
            StoreError::new(StoreErrorKind::Config, message)
        })?;
        // PgBouncer refuses a connection that sets `extra_float_digits`.
        let options = options.extra_float_digits(None).disable_statement_logging();
        Ok(Self::over(Source::Url(Box::new(options))))
    }

    /// Takes connections out of your pool for good, and the pool replaces them. So requests are
    /// still decided while the app has all of its own connections in use.
    pub fn from_pool(pool: PgPool) -> Self {
        Self::over(Source::Pool(pool))
    }

    /// Keeps these counters apart from those of apps that share the table under another prefix.
    #[must_use]
    pub fn prefix(self, prefix: &str) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Makes one charge now. Without this, a store that cannot charge shows as an outage: in the
    /// log, while each rule's `on_store_error` decides.
    ///
    /// # Errors
    ///
    /// With the cause and its remedy, if the server is out of reach or read-only, the password is
    /// wrong, or the role lacks a privilege.
    pub async fn verified(self) -> Result<Self, StoreError> {
        let probe = Call::probe(fastrand::u64(..), None, FIRST_CALL_DEADLINE);
        in_time(probe.deadline, self.run(&probe)).await?;
        Ok(self)
    }

    fn over(source: Source) -> Self {
        let batcher = PerRuntime::new(move || Batcher::new(Database::new(source.clone())));
        Self { batcher: Arc::new(batcher), prefix: "tidegate".into() }
    }
}

impl Store for PostgresStore {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        Box::pin(async move { self.batcher.get()?.run(call, Job::new(&self.prefix, call)?).await })
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
