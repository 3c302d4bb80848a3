//! A limit for each API key.
//!
//! A client can put anything in a header, and a new key is a new quota. So a rule by address
//! stands beside the rule by key. The other way is to authenticate first; see `plans`.
//!
//! `cargo run -p examples --example custom_key`, then `curl -iH 'x-api-key: abc' 127.0.0.1:3000`.

use std::net::SocketAddr;

use axum::{Router, routing::get};
use tidegate::{KeyBy, RateLimitLayer, Rule, Rules};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let rules = Rules::builder()
        .rule("per-key", Rule::new(5, "1m"))
        .rule("per-address", Rule::new(20, "1m").key(KeyBy::ip()))
        .build()?;
    let layer = RateLimitLayer::new(rules).key(|request| request.headers.get("x-api-key").cloned());
    let app = Router::new().route("/", get("hello\n")).layer(layer);

    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}
