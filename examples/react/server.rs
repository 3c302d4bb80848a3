//! Serves the React page, a limited route, and the status route that the page asks.
//!
//! `npm ci && npm run page` in this folder, then `cargo run -p examples --example react`.

use std::net::SocketAddr;

use axum::{Router, http::StatusCode, routing::post};
use tidegate::{RateLimitLayer, Rule, Rules};
use tower_http::services::ServeDir;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let rules = Rules::builder().rule("messages", Rule::new(3, "10s").route("POST /api/messages"));
    let layer = RateLimitLayer::new(rules.build()?);
    let app = Router::new()
        .route("/api/messages", post(StatusCode::CREATED))
        .layer(layer.clone())
        .route("/api/rate-limit", layer.status_route(["messages"])?)
        .fallback_service(ServeDir::new(concat!(env!("CARGO_MANIFEST_DIR"), "/react/page/public")));

    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("http://{}", listener.local_addr()?);
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}
