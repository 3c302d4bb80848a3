//! Two limits for each customer of a model: on open streams, and on tokens in each month from the
//! customer's billing day. The plans are in llm_gateway.toml.
//!
//! A request reserves its `max_tokens`, and pays for the tokens that were streamed, even if the
//! client hangs up.
//!
//! `cargo run -p examples --example llm_gateway`, then
//! `curl -iH 'authorization: Bearer ada-key' --json '{"prompt": "tell me a story", "max_tokens": 100}' 127.0.0.1:3000/complete`.

use std::{collections::HashMap, convert::Infallible, sync::Arc};

use axum::{
    Extension, Json, Router,
    body::Body,
    extract::{Request, State},
    http::{StatusCode, header::AUTHORIZATION},
    middleware::map_request_with_state,
    routing::post,
};
use futures_util::{Stream, StreamExt, stream};
use serde::Deserialize;
use tidegate::{
    Admitted, Error, Guard, Identity, Limiter, LimiterBuilder, Plan, RateLimitLayer, Receipts,
    Rules,
};

const RULES_FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/llm_gateway.toml");
/// The most that the model produces for one request.
const LONGEST_ANSWER: u32 = 4_096;

/// Stands for your database: each customer by the header that carries their API key.
type Customers = Arc<HashMap<&'static str, (Identity, Plan)>>;

fn customers() -> Result<Customers, Error> {
    let ada = Plan::new("free").anchor("2026-01-31")?.time_zone("Europe/London")?;
    let bob = Plan::new("pro").anchor("2026-06-12")?.time_zone("America/New_York")?;
    Ok(Arc::new(HashMap::from([
        ("Bearer ada-key", (Identity::new("ada"), ada)),
        ("Bearer bob-key", (Identity::new("bob"), bob)),
        ("Bearer evals-key", (Identity::new("evals"), Plan::new("internal"))),
    ])))
}

async fn authenticate(
    State(customers): State<Customers>,
    mut request: Request,
) -> Result<Request, StatusCode> {
    let key = request.headers().get(AUTHORIZATION).and_then(|key| key.to_str().ok());
    let (customer, plan) =
        key.and_then(|key| customers.get(key)).ok_or(StatusCode::UNAUTHORIZED)?;
    request.extensions_mut().insert(customer.clone());
    request.extensions_mut().insert(plan.clone());
    Ok(request)
}

#[derive(Deserialize)]
struct Completion {
    prompt: String,
    max_tokens: Option<u32>,
}

/// Stands for the model: it repeats the prompt, a word to a token.
fn generate(Completion { prompt, max_tokens }: Completion) -> impl Stream<Item = String> {
    let most = max_tokens.unwrap_or(LONGEST_ANSWER).min(LONGEST_ANSWER);
    let tokens = prompt.split_whitespace().take(most as usize).map(|word| format!("{word} "));
    stream::iter(Vec::from_iter(tokens))
}

async fn complete(
    guard: Guard,
    receipts: Receipts,
    Extension(customer): Extension<Identity>,
    Json(completion): Json<Completion>,
) -> Result<(Admitted, Body), Error> {
    // With no `max_tokens`, one token left is enough to start, and the answer may end in debt.
    let reserved = completion.max_tokens.unwrap_or(1).min(LONGEST_ANSWER);
    let admitted = guard.check_key("tokens", &customer, reserved).await?;
    let mut receipt = receipts.take("tokens").expect("the guard has just charged this rule");

    // The stream owns the receipt, so both are dropped when it ends or the client leaves.
    let mut sent = 0;
    receipt.settle_on_drop(sent);
    let answer = generate(completion).map(move |token| {
        sent += 1;
        receipt.settle_on_drop(sent);
        Ok::<_, Infallible>(token)
    });
    Ok((admitted, Body::from_stream(answer)))
}

/// In production, give it a store that outlives a deploy.
fn limiter() -> Result<LimiterBuilder, Error> {
    Ok(Limiter::builder(Rules::from_file(RULES_FILE)?))
}

fn app(limiter: Limiter) -> Result<Router, Error> {
    Ok(Router::new()
        .route("/complete", post(complete))
        .route_layer(RateLimitLayer::new(limiter))
        .route_layer(map_request_with_state(customers()?, authenticate)))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    Ok(axum::serve(listener, app(limiter()?.build())?).await?)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use axum::{body::to_bytes, http::header::CONTENT_TYPE, response::Response};
    use tidegate::ManualClock;
    use tower::ServiceExt;

    use super::*;

    const STORY: &str = r#"{"prompt": "tell me a story", "max_tokens": 1000}"#;

    /// The app on 1 February 2027.
    fn app_in_february() -> (Router, Limiter) {
        let clock = ManualClock::new(Duration::from_secs(1_801_440_000));
        let limiter = limiter().unwrap().clock(clock).build();
        (app(limiter.clone()).unwrap(), limiter)
    }

    async fn ask(app: &Router, name: &str, body: &str) -> Response {
        let request = Request::post("/complete")
            .header(AUTHORIZATION, format!("Bearer {name}-key"))
            .header(CONTENT_TYPE, "application/json");
        app.clone().oneshot(request.body(body.to_owned()).unwrap()).await.unwrap()
    }

    #[tokio::test]
    async fn only_the_tokens_that_were_streamed_stay_spent() {
        let (app, _) = app_in_february();
        for left in ["49000", "48996", "48992"] {
            let response = ask(&app, "ada", STORY).await;
            assert_eq!(response.headers()["x-ratelimit-remaining"], left);
            assert_eq!(to_bytes(response.into_body(), 100).await.unwrap(), "tell me a story ");
        }
    }

    #[tokio::test]
    async fn a_client_that_hangs_up_pays_for_what_it_got() {
        for (max_tokens, left, read) in
            [("1000", "49000", 3), ("1000", "49000", 0), ("null", "49999", 499)]
        {
            let (app, limiter) = app_in_february();
            let body =
                format!(r#"{{"prompt": "{}", "max_tokens": {max_tokens}}}"#, "la ".repeat(900));
            let response = ask(&app, "ada", &body).await;
            assert_eq!(response.headers()["x-ratelimit-remaining"], left);
            assert_eq!(response.into_body().into_data_stream().take(read).count().await, read);
            assert_eq!(limiter.peek("tokens", "ada").await.unwrap().used(), read as u64);
        }
    }

    #[tokio::test]
    async fn each_budget_has_its_plans_size_and_ends_on_its_billing_day() {
        let (app, _) = app_in_february();
        // 28 February at midnight in London, and 12 February at midnight in New York.
        for (name, limit, reset) in
            [("ada", "50000", "1803772800"), ("bob", "5000000", "1802408400")]
        {
            let response = ask(&app, name, STORY).await;
            assert_eq!(response.headers()["x-ratelimit-limit"], limit);
            assert_eq!(response.headers()["x-ratelimit-reset"], reset);
        }
        let unlimited = ask(&app, "evals", STORY).await;
        assert!(
            unlimited.status() == 200 && !unlimited.headers().contains_key("x-ratelimit-limit")
        );
    }

    #[tokio::test]
    async fn a_reservation_that_does_not_fit_gets_the_plans_message() {
        let (app, limiter) = app_in_february();
        limiter.query("tokens", "ada").cost(49_500).limit().await.unwrap();
        let refusal = ask(&app, "ada", STORY).await;
        assert_eq!(refusal.status(), 429);
        let body = to_bytes(refusal.into_body(), 200).await.unwrap();
        assert!(String::from_utf8_lossy(&body).contains("Upgrade for more tokens."));
    }

    #[tokio::test]
    async fn a_third_stream_is_refused_and_costs_no_tokens() {
        let (app, _) = app_in_february();
        let (first, _second) = (ask(&app, "ada", STORY).await, ask(&app, "ada", STORY).await);
        assert_eq!(ask(&app, "ada", STORY).await.status(), 429);
        assert_eq!(ask(&app, "bob", STORY).await.status(), 200);
        drop(first);
        assert_eq!(ask(&app, "ada", STORY).await.headers()["x-ratelimit-remaining"], "48000");
    }
}
