//! A limit in tokens. A request reserves the most that it could use, and settles the real count
//! once its answer has been streamed. A client that hangs up early keeps the whole reservation.
//!
//! `cargo run -p examples --example llm_gateway`, then
//! `curl -id 'tell me a story' 127.0.0.1:3000/complete`.

use std::{convert::Infallible, net::SocketAddr};

use axum::{Router, body::Body, routing::post};
use futures_util::stream;
use tidegate::{RateLimitLayer, Receipts, Rule, Rules};

/// The most that the model is allowed to produce for one request.
const MAX_TOKENS: u32 = 1_000;

/// Stands for the model: it repeats the prompt, a word to a token.
fn generate(prompt: &str) -> std::vec::IntoIter<String> {
    let tokens = prompt.split_whitespace().take(MAX_TOKENS as usize).map(|word| format!("{word} "));
    tokens.collect::<Vec<_>>().into_iter()
}

async fn complete(receipts: Receipts, prompt: String) -> Body {
    let start = (generate(&prompt), 0, receipts.take("tokens"));
    Body::from_stream(stream::unfold(start, async |(mut tokens, used, receipt)| {
        if let Some(token) = tokens.next() {
            return Some((Ok::<_, Infallible>(token), (tokens, used + 1, receipt)));
        }
        if let Err(error) = receipt?.settle(used).await {
            eprintln!("the reservation stands: {error}");
        }
        None
    }))
}

fn app() -> Result<Router, tidegate::Error> {
    // By address here; behind authentication, add `.key(KeyBy::extension::<YourUserId>())`.
    let tokens = Rule::fixed_window(2_500, "1 day").route("POST /complete").cost(MAX_TOKENS);
    let rules = Rules::builder().rule("tokens", tokens).build()?;
    Ok(Router::new().route("/complete", post(complete)).layer(RateLimitLayer::new(rules)))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    axum::serve(listener, app()?.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}

#[tokio::test]
async fn only_the_tokens_that_were_streamed_stay_spent() {
    use tower::ServiceExt;
    let app = app().unwrap();
    for left in ["1500", "1496", "1492"] {
        let request = axum::http::Request::post("/complete")
            .extension(SocketAddr::from(([192, 0, 2, 1], 80)));
        let response =
            app.clone().oneshot(request.body("tell me a story".to_owned()).unwrap()).await.unwrap();
        assert_eq!(response.headers()["x-ratelimit-remaining"], left);
        assert_eq!(
            axum::body::to_bytes(response.into_body(), 100).await.unwrap(),
            "tell me a story "
        );
    }
}
