//! When a refused request is sent again.

use std::sync::Arc;

use http::{Request, Response};
use tidegate_core::{BoxFuture, Micros, micros};
use tower::retry::Policy;

use super::{Advice, Settings};

const FIRST_BACKOFF: Micros = 500_000;

/// Copies a body for another try; see [`PacingLayer::replay_with`](super::PacingLayer::replay_with).
#[diagnostic::on_unimplemented(
    note = "the body is not `Clone`; say how to copy it with `replay_with`"
)]
pub trait Replay<B> {
    /// The copy, or `None` for a body that can be sent only once.
    fn replay(&self, body: &B) -> Option<B>;
}

/// Replays any body that is `Clone`.
#[derive(Clone, Copy, Debug)]
pub struct CloneBody;

impl<B: Clone> Replay<B> for CloneBody {
    fn replay(&self, body: &B) -> Option<B> {
        Some(body.clone())
    }
}

impl<B, F: Fn(&B) -> Option<B>> Replay<B> for F {
    fn replay(&self, body: &B) -> Option<B> {
        self(body)
    }
}

/// Cloned for each request, so `tries` is that request's own.
#[derive(Clone)]
pub(super) struct RetryRefusals<R> {
    settings: Arc<Settings>,
    replay: R,
    tries: u32,
}

impl<R> RetryRefusals<R> {
    pub(super) fn new(settings: Arc<Settings>, replay: R) -> Self {
        Self { settings, replay, tries: 0 }
    }
}

impl<R: Replay<In>, In, Out, E> Policy<Request<In>, Response<Out>, E> for RetryRefusals<R> {
    type Future = BoxFuture<'static, ()>;

    /// A 429 says that the request was not served, so any method may be sent again. After an
    /// error it may have been served, and is not.
    fn retry(
        &mut self,
        _: &mut Request<In>,
        result: &mut Result<Response<Out>, E>,
    ) -> Option<Self::Future> {
        let Settings { time, max_tries, longest_wait, .. } = &*self.settings;
        let (now, longest) = (time.now(), micros(*longest_wait));
        let advice = Advice::of(result.as_ref().ok()?, now);
        self.tries += 1;
        let wait = advice.retry_after.unwrap_or_else(|| {
            let ceiling = (FIRST_BACKOFF << (self.tries - 1).min(32)).min(longest);
            fastrand::u64(ceiling / 2..=ceiling)
        });
        let reset = advice.quota.filter(|(left, _)| *left == 0).and_then(|(_, reset)| reset);
        let is_worth_it = advice.retry_after.or(reset).unwrap_or(wait) <= longest;
        if !advice.is_refusal || self.tries >= *max_tries || !is_worth_it {
            return None;
        }
        let time = time.clone();
        Some(Box::pin(async move { time.sleep_until(now + wait).await }))
    }

    fn clone_request(&mut self, request: &Request<In>) -> Option<Request<In>> {
        let mut copy = Request::new(self.replay.replay(request.body())?);
        *copy.method_mut() = request.method().clone();
        *copy.uri_mut() = request.uri().clone();
        *copy.version_mut() = request.version();
        *copy.headers_mut() = request.headers().clone();
        *copy.extensions_mut() = request.extensions().clone();
        Some(copy)
    }
}
