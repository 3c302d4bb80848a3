//! The other side of a limit: a Tower layer that slows outgoing HTTP calls down.
//! It needs the feature `pacing`.
//!
//! ```
//! use tidegate::{Limiter, Rule, Rules, pacing::PacingLayer};
//!
//! // Learn each host's limit from its headers...
//! let learning = PacingLayer::new();
//! // ...and also keep to a rule of your own.
//! let limiter = Limiter::new(Rules::builder().rule("partner", Rule::gcra(5, "1s")).build()?);
//! let pacing = PacingLayer::new().rule(&limiter, "partner")?;
//! # Ok::<(), tidegate::Error>(())
//! ```

mod advice;
mod budget;
mod dialects;
mod lane;
mod lanes;
mod meter;
mod replay;

use std::{
    fmt,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use advice::Advice;
use futures_util::future::{Either, select};
use http::{Request, Response, header::HOST, request::Parts};
use lane::InFlight;
use lanes::{Lanes, Target};
pub use replay::{CloneBody, Replay};
use tidegate_core::{BoxFuture, Key, Micros, ToKey, micros};
use tidegate_memory::{Clock, TimeSource};
use tower::{Layer, Service, ServiceExt};

use crate::limiter::{Error, Limiter, Need};

const SECOND: Micros = 1_000_000;

/// Paces calls to each host, and tries again after a refusal. Clones share what they have learnt.
///
/// - It sends no more than a host's rate-limit headers say is left, and then waits for the reset.
///   It reads every [`HeaderStyle`](crate::HeaderStyle), the IETF draft's other revisions, and the
///   headers of GitHub, Discord, OpenAI and Anthropic. Without a rule, the first call to a host
///   goes alone, to learn.
/// - After a refusal it waits for `Retry-After`, or else backs off exponentially with jitter. If
///   the tries run out, or the wait would be too long, the refusal is the response.
/// - Only a request whose body can be replayed is sent again, and none after
///   `x-should-retry: false`.
#[derive(Clone)]
#[must_use]
pub struct PacingLayer<R = CloneBody> {
    settings: Settings,
    replay: R,
}

#[derive(Clone)]
struct Settings {
    rule: Option<(Limiter, Arc<str>)>,
    max_tries: u32,
    longest_wait: Duration,
    time: TimeSource,
    key: Arc<dyn Fn(&Parts) -> Key + Send + Sync>,
    lanes: Arc<Lanes>,
}

impl PacingLayer {
    /// A layer with no rule of its own, 5 tries and a longest wait of 90 s, which outlasts a
    /// limit by the minute.
    pub fn new() -> Self {
        let settings = Settings {
            rule: None,
            max_tries: 5,
            longest_wait: Duration::from_secs(90),
            time: TimeSource::system(),
            key: Arc::new(|request| Key::new(host_of(request))),
            lanes: Arc::default(),
        };
        Self { settings, replay: CloneBody }
    }
}

impl Default for PacingLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<R> PacingLayer<R> {
    /// Also waits for `rule` before each try, under the request's [key](Self::key_by). With a
    /// shared store, all your processes share the pace.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::UnknownRule`](crate::ErrorKind::UnknownRule) if `limiter` has no such rule, and
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) if the rule limits requests in flight.
    pub fn rule(mut self, limiter: &Limiter, rule: &str) -> Result<Self, Error> {
        self.settings.rule = Some((limiter.clone(), limiter.require_rule(rule, Need::Rate)?));
        Ok(self)
    }

    /// Says which requests share a limit, in what is learnt and under the rule. By default the key
    /// is the host in lower case, with its port if that is not the scheme's own.
    ///
    /// ```
    /// # use tidegate::pacing::PacingLayer;
    /// // One API, on which each access token has a limit of its own.
    /// let pacing = PacingLayer::new().key_by(|request| {
    ///     let token = request.headers.get("authorization").and_then(|token| token.to_str().ok());
    ///     token.unwrap_or_default().to_owned()
    /// });
    /// ```
    pub fn key_by<K: ToKey>(mut self, key: impl Fn(&Parts) -> K + Send + Sync + 'static) -> Self {
        self.settings.key = Arc::new(move |request| Key::new(key(request)));
        self
    }

    /// How often a request may be sent, the first time included.
    pub fn max_tries(mut self, max_tries: u32) -> Self {
        self.settings.max_tries = max_tries;
        self
    }

    /// The longest wait before any one try. A call that needs more fails with
    /// [`ErrorKind::WaitTooLong`](crate::ErrorKind::WaitTooLong).
    pub fn longest_wait(mut self, longest: Duration) -> Self {
        self.settings.longest_wait = longest;
        self
    }

    /// Reads time from `clock`.
    pub fn clock(mut self, clock: impl Clock) -> Self {
        self.settings.time = TimeSource::supplied(clock);
        self
    }

    /// For bodies that are not `Clone`: `copy` returns the body for another try, or `None` for a
    /// stream, which is then sent once.
    pub fn replay_with<B, F: Fn(&B) -> Option<B>>(self, copy: F) -> PacingLayer<F> {
        PacingLayer { settings: self.settings, replay: copy }
    }
}

impl<S, R: Clone> Layer<S> for PacingLayer<R> {
    type Service = Pacing<S, R>;

    fn layer(&self, inner: S) -> Pacing<S, R> {
        Pacing { inner, settings: Arc::new(self.settings.clone()), replay: self.replay.clone() }
    }
}

impl<R> fmt::Debug for PacingLayer<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PacingLayer")
            .field("max_tries", &self.settings.max_tries)
            .field("longest_wait", &self.settings.longest_wait)
            .finish_non_exhaustive()
    }
}

/// Why a paced call gave no response.
#[derive(Debug, thiserror::Error)]
pub enum PacingError<E> {
    /// It was not sent: the wait would have been too long, or the rule's store failed.
    #[error(transparent)]
    NotSent(Error),
    /// The inner service failed.
    #[error(transparent)]
    Inner(E),
}

/// The service of a [`PacingLayer`].
#[derive(Clone)]
pub struct Pacing<S, R = CloneBody> {
    inner: S,
    settings: Arc<Settings>,
    replay: R,
}

impl<S, R, In, Out> Service<Request<In>> for Pacing<S, R>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send> + Clone + Send + 'static,
    R: Replay<In> + Clone + Send + 'static,
    In: Send + 'static,
    Out: Send,
{
    type Response = Response<Out>;
    type Error = PacingError<S::Error>;
    type Future = BoxFuture<'static, Result<Response<Out>, Self::Error>>;

    /// Always ready: the inner service is asked once a call's wait is over.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let Self { inner, settings, replay } = self.clone();
        let (head, mut body) = request.into_parts();
        let (method, uri) = (head.method.clone(), head.uri.clone());
        let target = Target { key: (settings.key)(&head), method, uri };
        Box::pin(async move {
            let (mut refusal, mut tries) = (None, 0);
            loop {
                let (call, mut ready) = match settings.wait_turn(&target, inner.clone()).await {
                    Ok(turn) => turn,
                    Err(error @ PacingError::NotSent(_)) => return refusal.ok_or(error),
                    Err(error) => return Err(error),
                };
                drop(refusal);
                tries += 1;
                let copy = (tries < settings.max_tries).then(|| replay.replay(&body)).flatten();
                let request = Request::from_parts(head.clone(), body);
                // After an error the request may have been served, so it is not sent again.
                let response = ready.call(request).await.map_err(PacingError::Inner)?;

                let now = settings.time.now();
                let mut advice = Advice::of(response.status(), response.headers(), now);
                // Backing off did not help this call, so the next does not inherit its pauses.
                advice.is_final |= tries > 1 && tries == settings.max_tries;
                settings.lanes.learn(&target, call, &advice, micros(settings.longest_wait), now);
                match copy.filter(|_| advice.calls_for_retry()) {
                    Some(copy) => (body, refusal) = (copy, Some(response)),
                    None => return Ok(response),
                }
            }
        })
    }
}

impl<S, R> fmt::Debug for Pacing<S, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pacing").finish_non_exhaustive()
    }
}

impl Settings {
    /// Waits for room under the host's limit, for the rule, and for `inner` to be ready.
    ///
    /// The host comes first, or calls that had passed the rule would pile up behind a hold and
    /// leave in a burst. They wait for the rule outside the line, so that they share round trips.
    async fn wait_turn<S: Service<Request<In>> + Clone, In>(
        &self,
        target: &Target,
        inner: S,
    ) -> Result<(InFlight, S), PacingError<S::Error>> {
        let give_up_at = self.time.now() + micros(self.longest_wait);
        let probes = if self.rule.is_some() { u64::MAX } else { 1 };
        loop {
            let lane = self.lanes.find(target, probes, self.time.now());
            let reserved = lane.reserve(&self.time, give_up_at).await;
            let Some(reservation) = reserved.map_err(|error| PacingError::NotSent(error.into()))?
            else {
                continue;
            };
            if let Some((limiter, rule)) = &self.rule {
                let left = Duration::from_micros(give_up_at.saturating_sub(self.time.now()));
                // Boxed, so that a call does not carry the wait's state while it is in flight.
                let passed = Box::pin(limiter.query(rule, &target.key).longest_wait(left).wait());
                match select(pin!(lane.revoked()), passed).await {
                    Either::Left(_) => continue,
                    Either::Right((passed, _)) => passed.map_err(PacingError::NotSent)?,
                };
            }
            let ready = inner.clone().ready_oneshot().await.map_err(PacingError::Inner)?;
            if let Some(call) = reservation.send(self.time.now()) {
                return Ok((call, ready));
            }
        }
    }
}

fn host_of(request: &Parts) -> String {
    let uri = &request.uri;
    let Some(host) = uri.host() else {
        let header = request.headers.get(HOST).and_then(|host| host.to_str().ok());
        return header.unwrap_or_default().to_ascii_lowercase();
    };
    match (uri.scheme_str(), uri.port_u16()) {
        (Some("http"), Some(80)) | (Some("https"), Some(443)) | (_, None) => {
            host.to_ascii_lowercase()
        }
        (_, Some(port)) => format!("{}:{port}", host.to_ascii_lowercase()),
    }
}
