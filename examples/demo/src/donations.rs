//! The API and its rules.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use axum::{
    Json, Router,
    extract::State,
    middleware::from_fn_with_state,
    routing::{get, post},
};
use serde_json::{Value, json};
use tidegate::{BodyStyle, ConfigError, HeaderStyle, Limiter, RateLimitLayer, Rule, Rules};

use crate::idempotency::{self, Replies};

pub(crate) fn rules() -> Result<Rules, ConfigError> {
    let donate = Rule::new(10, "1m")
        .route("POST /donations")
        .route("POST /donations/send")
        .message("Too many donations from your address. Please try again later.");
    let verify = Rule::new(30, "1m")
        .route("POST /donations/verify")
        .message("Too many verifications from your address. Please try again later.");
    Rules::builder()
        .rule("donations", donate)
        .rule("verification", verify)
        .headers([HeaderStyle::XRateLimit, HeaderStyle::RateLimitEpoch])
        .body(BodyStyle::ENVELOPE)
        .build()
}

pub(crate) fn app(limiter: Limiter) -> Router {
    Router::new()
        .route("/donations", post(donate).get(count))
        .route("/donations/send", post(donate))
        .route("/donations/verify", post(Json(json!({ "success": true, "verified": true }))))
        .route("/health", get("ok\n"))
        .layer(RateLimitLayer::new(limiter))
        // Outside the limiter, so that a replay spends nothing and needs no quota.
        .layer(from_fn_with_state(Replies::default(), idempotency::replay))
        .with_state(Arc::default())
}

async fn donate(State(donations): State<Arc<AtomicU64>>) -> Json<Value> {
    Json(json!({ "success": true, "id": donations.fetch_add(1, Relaxed) + 1 }))
}

async fn count(State(donations): State<Arc<AtomicU64>>) -> Json<Value> {
    Json(json!({ "success": true, "count": donations.load(Relaxed) }))
}
