//! One limit for everything, a tighter one by pattern, and one that is named on its route.
//!
//! `cargo run -p examples --example per_route`, then `curl -iX POST 127.0.0.1:3000/upload`.

use std::net::SocketAddr;

use axum::{
    Router,
    routing::{get, post},
};
use tidegate::{Limiter, RateLimitLayer, Rule, Rules};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let rules = Rules::builder()
        .rule("api", Rule::new(100, "1m"))
        .rule("search", Rule::gcra(2, "1s").burst(4).route("GET /search/{term}"))
        .rule("uploads", Rule::token_bucket(3, "1h").manual())
        .build()?;
    let limiter = Limiter::new(rules);
    let app = Router::new()
        .route("/search/{term}", get("nothing found\n"))
        .route("/upload", post("stored\n").route_layer(limiter.layer("uploads")?))
        .layer(RateLimitLayer::new(limiter));

    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}
