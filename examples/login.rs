//! A login form that counts only failures, by address and by account name.
//!
//! A limit on the name alone stops guessing from many addresses, but it also lets a stranger lock
//! anyone out, by failing on purpose. So it never applies to an address from which the account's
//! owner has logged in before, and one address cannot use it up. An owner on a new address can
//! still be held up while a botnet is at work; send them a link by mail then.
//!
//! `cargo run -p examples --example login`, then
//! `curl -i --json '{"name":"ada","password":"guess"}' 127.0.0.1:3000/login`.

use std::{
    collections::HashSet,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use axum::{Json, Router, extract::State, http::StatusCode, routing::post};
use tidegate::{ClientIp, Key, Limiter, RateLimitLayer, Rule, Rules};

#[derive(serde::Deserialize)]
struct Login {
    name: String,
    password: String,
}

#[derive(Clone)]
struct App {
    limiter: Limiter,
    /// Stands for your table of past logins.
    known: Arc<Mutex<HashSet<Key>>>,
}

async fn log_in(
    State(app): State<App>,
    ClientIp(address): ClientIp,
    Json(login): Json<Login>,
) -> Result<StatusCode, tidegate::Error> {
    // One spelling for each account, or every variant would have its own quota.
    let name = login.name.trim().to_lowercase();
    let from_here = Key::new((&name, address));
    let is_known = app.known.lock().unwrap().contains(&from_here);
    // Charged first and refunded on success, so that guesses sent all at once count too.
    let receipt = match is_known {
        true => None,
        false => Some(app.limiter.query("account", &name).reserve().await?),
    };
    if (name.as_str(), login.password.as_str()) != ("ada", "correct horse") {
        return Ok(StatusCode::UNAUTHORIZED);
    }
    if let Some(receipt) = receipt {
        // A refund that fails is logged, and is no reason to turn the owner away.
        let _ = receipt.refund().await;
    }
    app.known.lock().unwrap().insert(from_here);
    Ok(StatusCode::NO_CONTENT)
}

fn app() -> Result<Router, tidegate::Error> {
    let by_address = Rule::new(5, "15m").route("POST /login").refund_status("2xx");
    let rules = Rules::builder()
        .rule("address", by_address.message("Too many failed logins from your address."))
        .rule("account", Rule::new(20, "15m").manual().message("Too many failed logins."))
        .build()?;
    let limiter = Limiter::new(rules);
    let state = App { limiter: limiter.clone(), known: Arc::default() };
    Ok(Router::new()
        .route("/login", post(log_in))
        .layer(RateLimitLayer::new(limiter))
        .with_state(state))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    axum::serve(listener, app()?.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}

#[tokio::test]
async fn a_botnet_is_stopped_and_the_owner_is_not() {
    use tower::ServiceExt;
    let app = app().unwrap();
    let log_in = async |host: u8, password: &str| {
        let request =
            axum::http::Request::post("/login").header("content-type", "application/json");
        let request = request.extension(SocketAddr::from(([192, 0, 2, host], 80)));
        let request = request.body(format!(r#"{{"name":"Ada","password":"{password}"}}"#)).unwrap();
        app.clone().oneshot(request).await.unwrap().status().as_u16()
    };
    assert_eq!(log_in(1, "correct horse").await, 204);
    for bot in 0..30 {
        assert_eq!(log_in(100 + bot, "guess").await, if bot < 20 { 401 } else { 429 });
    }
    for _ in 0..10 {
        assert_eq!(log_in(1, "correct horse").await, 204);
    }
}
