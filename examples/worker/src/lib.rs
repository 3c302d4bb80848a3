//! An Axum router behind `RateLimitLayer` on Cloudflare Workers. Deploy it with `wrangler deploy`.

use std::sync::OnceLock;

use axum::{
    Router,
    body::Body,
    http::Response,
    routing::{get, post},
};
pub use tidegate::RateLimitObject;
use tidegate::{DurableObjectStore, Limiter, RateLimitLayer, Rule, Rules};
use tower::ServiceExt;
use worker::{Context, Env, HttpRequest, Result, event};

/// Kept between requests, so that the limiter remembers whom it has refused.
static APP: OnceLock<Router> = OnceLock::new();

fn build_app(env: &Env) -> Result<Router, tidegate::Error> {
    let rules = Rules::builder()
        .trusted_proxies(["platform"])
        .client_ip_header("cf-connecting-ip")
        .rule("api", Rule::new(100, "1m"))
        .rule("login", Rule::new(2, "1m").route("POST /login"))
        .build()?;
    let limiter =
        Limiter::builder(rules).store(DurableObjectStore::new(env, "RATE_LIMITS")?).build();
    Ok(Router::new()
        .route("/", get("hello\n"))
        .route("/login", post("welcome\n"))
        .layer(RateLimitLayer::new(limiter)))
}

#[event(fetch)]
async fn fetch(request: HttpRequest, env: Env, _: Context) -> Result<Response<Body>> {
    let app = match APP.get() {
        Some(app) => app,
        None => {
            build_app(&env).map(|app| APP.get_or_init(|| app)).map_err(|error| error.to_string())?
        }
    };
    Ok(app.clone().oneshot(request).await?)
}
