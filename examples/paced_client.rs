//! A client that stays within a server's limit, knowing only what its headers say.
//!
//! Start the demo with `cargo run --release -p demo`, then run
//! `cargo run -p examples --example paced_client`. Ten donations pass at once, and the last two
//! wait a minute instead of getting a 429.

use std::time::Instant;

use futures_util::future::try_join_all;
use http::Request;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tidegate::pacing::PacingLayer;
use tower::{BoxError, Layer, ServiceExt};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::args().nth(1).unwrap_or("http://127.0.0.1:3000/donations".into());
    let client = Client::builder(TokioExecutor::new()).build_http::<String>();
    let client = PacingLayer::new().layer(client);

    let started = Instant::now();
    let donate = async |number: u32| {
        let response = client.clone().oneshot(Request::post(&url).body(String::new())?).await?;
        println!(
            "{:5.1} s  donation {number}: {}",
            started.elapsed().as_secs_f64(),
            response.status()
        );
        Ok::<_, BoxError>(())
    };
    try_join_all((1..=12).map(donate)).await?;
    Ok(())
}
