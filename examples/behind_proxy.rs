//! Limits by the client's address as a proxy reports it. Here the proxy is on this machine.
//!
//! `cargo run -p examples --example behind_proxy`, then
//! `curl -iH 'x-forwarded-for: 203.0.113.7' 127.0.0.1:3000`.

use std::net::SocketAddr;

use axum::{Router, routing::get};
use tidegate::{ClientIp, RateLimitLayer, Rule, Rules};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let rules = Rules::builder().rule("api", Rule::new(5, "1m")).build()?;
    let layer = RateLimitLayer::new(rules).trusted_proxies(["127.0.0.1", "10.0.0.0/8"])?;
    let greet = async |ClientIp(address): ClientIp| format!("hello, {address}\n");
    let app = Router::new().route("/", get(greet)).layer(layer);

    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}
