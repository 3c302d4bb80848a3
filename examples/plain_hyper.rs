//! The layer on hyper, with no Axum. The peer's address goes into each request's extensions.
//!
//! `cargo run -p examples --example plain_hyper`, then `curl -i 127.0.0.1:3000`.

use std::convert::Infallible;

use http::{Request, Response};
use hyper::{body::Incoming, server::conn::http1};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tidegate::{RateLimitLayer, Rule, Rules};
use tower::ServiceBuilder;

async fn hello(_: Request<Incoming>) -> Result<Response<String>, Infallible> {
    Ok(Response::new("hello\n".into()))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let layer = RateLimitLayer::new(Rules::builder().rule("api", Rule::new(5, "1m")).build()?);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    loop {
        let (stream, peer) = listener.accept().await?;
        let add_peer = move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(peer);
            request
        };
        let service =
            ServiceBuilder::new().map_request(add_peer).layer(layer.clone()).service_fn(hello);
        let service = TowerToHyperService::new(service);
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}
