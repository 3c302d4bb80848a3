//! Free and paid plans, behind a load balancer.
//!
//! From the outside in: a limit by address shields authentication, authentication names the
//! account, and only then does the account's plan apply. So nobody can invent a key.
//!
//! `cargo run -p examples --example plans`, then
//! `curl -iH 'authorization: Bearer paid-token' 127.0.0.1:3000/reports`.

use std::net::SocketAddr;

use axum::{
    Router,
    extract::Request,
    http::{StatusCode, header::AUTHORIZATION},
    middleware::map_request,
    routing::get,
};
use tidegate::{KeyBy, Limiter, Quota, RateLimitLayer, Rule, Rules};

#[derive(Clone, Copy)]
struct Account(u64);

async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let account = match request.headers().get(AUTHORIZATION).map(|token| token.as_bytes()) {
        Some(b"Bearer free-token") => Account(1),
        Some(b"Bearer paid-token") => Account(2),
        _ => return Err(StatusCode::UNAUTHORIZED),
    };
    request.extensions_mut().insert(account);
    Ok(request)
}

/// Stands for your billing database. `None`, a failure included, leaves the free plan.
async fn plan_of(account: Option<Account>) -> Option<Quota> {
    // The same algorithm and window as the rule, so that an upgrade keeps what was used.
    (account?.0 == 2).then(|| Quota::sliding_window(1_000, "1h").ok())?
}

fn app() -> Result<Router, tidegate::Error> {
    let plan = Rule::sliding_window(30, "1h")
        .manual()
        .key(KeyBy::with(|request| request.extensions.get().map(|Account(id)| *id)))
        .plan_async(|request| plan_of(request.extensions.get().copied()))
        .message("Your plan's hourly quota is used up.");
    // With several servers, add `.store(RedisStore::connect(url).await?)`.
    let plans = Limiter::builder(Rules::builder().rule("plan", plan).build()?).build();
    // A limiter of its own, so that it also counts the requests that a plan refuses.
    let shield = Rules::builder()
        .trusted_proxies(["10.0.0.0/8"])
        .rule("address", Rule::new(300, "1m").exempt_route("GET /health"));
    Ok(Router::new()
        .route("/reports", get("your report\n").route_layer(plans.layer("plan")?))
        .route("/quota", RateLimitLayer::new(plans).status_route(["plan"])?)
        .route_layer(map_request(authenticate))
        .route("/health", get("ok\n"))
        .layer(RateLimitLayer::new(shield.build()?)))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    axum::serve(listener, app()?.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}

#[tokio::test]
async fn each_account_gets_its_plan() {
    use tower::ServiceExt;
    let app = app().unwrap();
    for (token, passes) in [("free-token", 30), ("paid-token", 40), ("invented", 0)] {
        let mut passed = 0;
        for _ in 0..40 {
            let request = Request::get("/reports").header(AUTHORIZATION, format!("Bearer {token}"));
            let request =
                request.extension(SocketAddr::from(([192, 0, 2, 1], 80))).body(String::new());
            passed += u32::from(
                app.clone().oneshot(request.unwrap()).await.unwrap().status().is_success(),
            );
        }
        assert_eq!(passed, passes, "{token}");
    }
}
