//! Every client address may make 5 requests a minute.
//!
//! `cargo run -p examples --example hello`, then `curl -i 127.0.0.1:3000`.

use std::net::SocketAddr;

use axum::{Router, routing::get};
use tidegate::{RateLimitLayer, Rule, Rules};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let rules = Rules::builder().rule("api", Rule::new(5, "1m")).build()?;
    let app = Router::new().route("/", get("hello\n")).layer(RateLimitLayer::new(rules));

    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}
