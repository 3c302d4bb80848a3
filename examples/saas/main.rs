//! A SaaS API that an operator can steer while it runs.
//!
//! Plans come from `rules.toml`, and overrides from the app's own table. Every instance loads both
//! every few seconds, so all of them agree. The admin page shows who is refused and why, and
//! unblocks a tenant.
//!
//! `TIDEGATE_ADMIN_PASSWORD=… cargo run -p examples --example saas`, then:
//!
//! ```sh
//! for i in $(seq 35); do curl -sH 'authorization: Bearer acme-token' 127.0.0.1:3000/reports; done
//! ```
//!
//! and open <http://127.0.0.1:3001>.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::SystemTime,
};

use axum::{
    Router,
    extract::Request,
    http::{StatusCode, header::AUTHORIZATION},
    middleware::map_request,
    routing::get,
};
use tidegate::{
    ConfigError, Error, Identity, Limiter, MemoryStore, Plan, RateLimitLayer, Rules, Terms,
    store::Store,
};
use tidegate_admin::Admin;

const RULES_FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/saas/rules.toml");

/// Stands for your database's table `overrides (tenant, limit, until)`. A limit of 0 suspends
/// the tenant.
type Database = Arc<Mutex<BTreeMap<String, (u32, SystemTime)>>>;

struct App {
    api: Router,
    admin: Router,
}

/// Stands for a look-up in your table of tenants.
async fn plan_of(tenant: &str) -> Option<Plan> {
    match tenant {
        "acme" => Some(Plan::new("free")),
        "globex" => Some(Plan::new("pro")),
        _ => None,
    }
}

async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let tenant = match request.headers().get(AUTHORIZATION).map(|token| token.as_bytes()) {
        Some(b"Bearer acme-token") => "acme",
        Some(b"Bearer globex-token") => "globex",
        _ => return Err(StatusCode::UNAUTHORIZED),
    };
    request.extensions_mut().insert(Identity::new(tenant));
    request.extensions_mut().insert(plan_of(tenant).await.ok_or(StatusCode::FORBIDDEN)?);
    Ok(request)
}

async fn load(database: Database) -> Result<Rules, ConfigError> {
    let rows = database.lock().unwrap().clone();
    let with_overrides = |rule| {
        rows.iter().fold(rule, |rule: tidegate::Rule, (tenant, &(limit, until))| {
            rule.override_key(tenant, Terms::new().limit(limit).until(until))
        })
    };
    Rules::from_file(RULES_FILE)?.into_builder().adjust("api", with_overrides).build()
}

impl App {
    async fn start(database: Database, store: impl Store, password: &str) -> Result<Self, Error> {
        let limiter = Limiter::builder(load(database.clone()).await?).store(store).build();
        limiter.reload_every("5s", move || load(database.clone()))?;
        let admin = Admin::new(&limiter, password)?
            .plan_of(|key| async move { plan_of(key.first()?).await })
            .router();
        let api = Router::new()
            .route("/reports", get("your report\n"))
            .layer(RateLimitLayer::new(limiter))
            .layer(map_request(authenticate));
        Ok(Self { api, admin })
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let password = std::env::var("TIDEGATE_ADMIN_PASSWORD")
        .map_err(|_| "set TIDEGATE_ADMIN_PASSWORD to a password for the admin page")?;
    // With several instances, give each `RedisStore::connect(url).await?`.
    let app = App::start(Database::default(), MemoryStore::new(), &password).await?;
    let api = axum::serve(tokio::net::TcpListener::bind("127.0.0.1:3000").await?, app.api);
    // A port of its own need not be open to the internet.
    let admin = axum::serve(tokio::net::TcpListener::bind("127.0.0.1:3001").await?, app.admin);
    tokio::try_join!(api, admin)?;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_operator_on_one_instance_steers_them_all() {
    use std::time::Duration;

    use tower::ServiceExt;
    let (database, store) = (Database::default(), MemoryStore::new());
    let first = App::start(database.clone(), store.clone(), "secret").await.unwrap();
    let second = App::start(database.clone(), store, "secret").await.unwrap();
    let passed = async |app: &App, tenant: &str| {
        let mut passed = 0;
        for _ in 0..40 {
            let request =
                Request::get("/reports").header(AUTHORIZATION, format!("Bearer {tenant}-token"));
            let request = request.body(String::new()).unwrap();
            let response = app.api.clone().oneshot(request).await.unwrap();
            passed += u32::from(response.status().is_success());
        }
        passed
    };
    let admin = async |method: &str, path: &str, body: &str| {
        let request = Request::builder().method(method).uri(path);
        let request = request.header(AUTHORIZATION, "Basic OnNlY3JldA==");
        let request = request.header("content-type", "application/json").body(body.to_owned());
        let body = first.admin.clone().oneshot(request.unwrap()).await.unwrap().into_body();
        String::from_utf8(axum::body::to_bytes(body, 1_000).await.unwrap().into()).unwrap()
    };
    assert_eq!([passed(&first, "acme").await, passed(&first, "globex").await], [30, 40]);
    let refused = admin("GET", "/api/rules/api/top?by=refused", "").await;
    assert!(refused.contains(r#""key":"acme""#) && refused.contains(r#""refused":10"#));
    assert!(admin("POST", "/api/usage", r#"{"key":"globex"}"#).await.contains(r#""limit":5000"#));

    let until = SystemTime::now() + Duration::from_secs(86_400);
    database.lock().unwrap().extend([("acme".into(), (35, until)), ("globex".into(), (0, until))]);
    tokio::time::sleep(Duration::from_secs(6)).await;
    assert_eq!([passed(&second, "acme").await, passed(&second, "globex").await], [0, 0]);
    let reset = admin("POST", "/api/rules/api/reset", r#"{"key":"acme"}"#).await;
    assert_eq!(reset, r#"{"found":true}"#);
    assert_eq!(passed(&second, "acme").await, 35);
}
