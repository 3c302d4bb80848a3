//! Answers a repeated `Idempotency-Key` with the first reply.

use std::{net::SocketAddr, sync::Arc};

use axum::{
    body::{Bytes, to_bytes},
    extract::{ConnectInfo, Request, State},
    http::{HeaderName, Method, StatusCode, header::CONTENT_TYPE},
    middleware::Next,
    response::{IntoResponse, Response},
};
use quick_cache::sync::Cache;
use tidegate::{Key, store::Digest};

const MOST_REPLIES: usize = 10_000;
const LONGEST_REPLY: usize = 4_096;
const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");

/// The bodies of recent successes.
#[derive(Clone)]
pub(crate) struct Replies(Arc<Cache<Digest, Bytes>>);

impl Default for Replies {
    fn default() -> Self {
        Self(Arc::new(Cache::new(MOST_REPLIES)))
    }
}

pub(crate) async fn replay(
    State(replies): State<Replies>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let Some(key) =
        request.headers().get("idempotency-key").filter(|_| request.method() == Method::POST)
    else {
        return next.run(request).await;
    };
    // One client's key never opens another's reply.
    let key = Key::new((peer.ip(), request.uri().path(), key.as_bytes())).digest();
    // A repeat that comes while the first is still running waits here for its reply.
    let first = match replies.0.get_value_or_guard_async(&key).await {
        Ok(body) => {
            return ([(CONTENT_TYPE, "application/json"), (REPLAYED, "true")], body)
                .into_response();
        }
        Err(first) => first,
    };
    let (head, body) = next.run(request).await.into_parts();
    let Ok(body) = to_bytes(body, LONGEST_REPLY).await else {
        return StatusCode::INTERNAL_SERVER_ERROR.into_response();
    };
    // A refusal in gRPC's form is a 200 too.
    if head.status.is_success() && !head.headers.contains_key("grpc-status") {
        // This fails only if the place was evicted meanwhile.
        let _ = first.insert(body.clone());
    }
    (head, body).into_response()
}
