//! One route that carries many operations, as docs/rpc.md describes it.

use axum::{Json, Router, extract::Path, routing::post};
use tidegate::{Limiter, RateLimitLayer, Rule, Rules};

use crate::support::{Site, http_client, serve};

include!("json_rpc/page.rs");

on_each_store!(
    only_the_calls_of_a_batch_that_fit_pass,
    a_closed_rule_names_no_wait_and_a_missing_one_is_an_internal_error,
    check_charges_a_whole_batch_once,
    a_refund_by_status_covers_a_whole_batch,
);

fn limiter(site: &Site, rule: Rule) -> Limiter {
    site.limiter(Rules::builder().rule("calls", rule.manual()))
}

/// Answers batches at `/{user}` with the page's code.
async fn serve_batches(limiter: Limiter) -> String {
    let batch = async |guard: Guard, Path(user): Path<String>, Json(calls): Json<Vec<Value>>| {
        let mut replies = Vec::new();
        for call in calls {
            replies.push(answer(&guard, &user, &call["id"]).await);
        }
        Json(replies)
    };
    serve(Router::new().route("/{user}", post(batch)).layer(RateLimitLayer::new(limiter))).await
}

/// Sends a batch with ids from 0, and gives each call's result or error.
async fn ping(url: &str, user: &str, count: usize) -> Vec<Value> {
    let calls = (0..count).map(|id| json!({"jsonrpc": "2.0", "id": id, "method": "ping"}));
    let request = http_client().post(format!("{url}/{user}"));
    let request = request.header("content-type", "application/json");
    let response = request.body(Value::from_iter(calls).to_string()).send().await.unwrap();
    assert_eq!(response.status(), 200);
    let replies: Vec<Value> = serde_json::from_str(&response.text().await.unwrap()).unwrap();
    let outcome = |(id, reply): (usize, &Value)| {
        assert_eq!((&reply["jsonrpc"], &reply["id"]), (&json!("2.0"), &json!(id)));
        reply.get("result").xor(reply.get("error")).unwrap().clone()
    };
    replies.iter().enumerate().map(outcome).collect()
}

fn refusal(seconds: Option<f64>) -> Value {
    json!({"code": -32000, "message": "Rate limited", "data": {"retryAfter": seconds}})
}

#[test]
fn the_page_shows_the_code_that_runs_here() {
    let block = format!("```rust\n{}```", include_str!("json_rpc/page.rs"));
    assert!(include_str!("../../../docs/rpc.md").contains(&block));
}

async fn only_the_calls_of_a_batch_that_fit_pass(site: Site) {
    let url = serve_batches(limiter(&site, Rule::fixed_window(3, "1m"))).await;
    assert_eq!(ping(&url, "ada", 2).await, ["pong"; 2]);
    site.at(20.5);
    let refused = refusal(Some(40.0));
    assert_eq!(ping(&url, "ada", 3).await, [json!("pong"), refused.clone(), refused]);
    assert_eq!(ping(&url, "bob", 3).await, ["pong"; 3]);
    site.at(60.5);
    assert_eq!(ping(&url, "ada", 3).await, ["pong"; 3]);
}

async fn a_closed_rule_names_no_wait_and_a_missing_one_is_an_internal_error(site: Site) {
    let url = serve_batches(limiter(&site, Rule::new(0, "1m"))).await;
    assert_eq!(ping(&url, "ada", 1).await, [refusal(None)]);

    let misnamed = Rules::builder().rule("other", Rule::new(9, "1m").manual());
    let url = serve_batches(site.limiter(misnamed)).await;
    assert_eq!(ping(&url, "ada", 1).await, [json!({"code": -32603, "message": "Internal error"})]);
}

async fn check_charges_a_whole_batch_once(site: Site) {
    let batch = async |guard: Guard| {
        let mut remaining = Vec::new();
        for _ in 0..3 {
            remaining.push(guard.check("calls").await.unwrap().unwrap().remaining());
        }
        Json(remaining)
    };
    let layer = RateLimitLayer::new(limiter(&site, Rule::new(5, "1m")));
    let url = serve(Router::new().route("/", post(batch)).layer(layer)).await;
    let response = http_client().post(url).send().await.unwrap();
    assert_eq!(response.text().await.unwrap(), "[4,4,4]");
}

async fn a_refund_by_status_covers_a_whole_batch(site: Site) {
    for (status, remaining) in [("2xx", 3), ("5xx", 0)] {
        let limiter = limiter(&site, Rule::new(3, "1m").refund_status(status));
        ping(&serve_batches(limiter.clone()).await, "ada", 4).await;
        assert_eq!(limiter.peek("calls", "ada").await.unwrap().remaining(), remaining, "{status}");
    }
}
