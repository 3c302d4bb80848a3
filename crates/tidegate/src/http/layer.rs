//! The layer and its service.

use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response, request::Parts};
use tidegate_core::{ConfigError, ToKey};
use tower_layer::Layer;
use tower_service::Service;

use super::{body::ResponseBody, future::ResponseFuture, ledger::LayerConfig};
use crate::limiter::{Error, Limiter, Need};
use crate::request::{Owned, key_fn};

/// Applies every rule whose routes match, and answers 429 in place of the inner service.
///
/// The default key is the peer's address: Axum's `ConnectInfo` or `MockConnectInfo`, tonic's
/// (with that feature), or a `SocketAddr` in the request's extensions. All clones of a layer share
/// its counters, so one layer over many routes is one limit.
///
/// ```
/// use tidegate::{RateLimitLayer, Rule, Rules};
///
/// let rules = Rules::builder().rule("api", Rule::new(100, "1m")).build()?;
/// let layer = RateLimitLayer::new(rules).trusted_proxies(["10.0.0.0/8"])?;
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct RateLimitLayer(pub(super) Arc<LayerConfig>);

impl RateLimitLayer {
    /// A layer with counters of its own in memory, given [`Rules`](crate::Rules), or one that
    /// shares those of a [`Limiter`].
    pub fn new(limiter: impl Into<Limiter>) -> Self {
        Self(Arc::new(LayerConfig {
            limiter: limiter.into(),
            only: None,
            trusted_proxies: None,
            key: None,
        }))
    }

    /// The limiter that holds this layer's counters.
    pub fn limiter(&self) -> Limiter {
        self.0.limiter.clone()
    }

    /// Believes the forwarding header from peers in these ranges, in place of those in the rules.
    /// The word `"platform"` believes it where there is no peer, as on a Unix socket or Cloudflare
    /// Workers. The header is the rules' `client_ip_header`.
    ///
    /// Layers inside this one use the address that it finds.
    ///
    /// # Errors
    ///
    /// A range does not parse, or lets any client choose its own address.
    pub fn trusted_proxies(
        mut self,
        ranges: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        let snapshot = self.0.limiter.snapshot();
        let trust = snapshot.set.proxies.parse_trust(&Vec::from_iter(ranges))?;
        Arc::make_mut(&mut self.0).trusted_proxies = Some(trust);
        Ok(self)
    }

    /// Finds the key for rules that have none of their own. `None` means the client's address.
    /// Inner layers of the same limiter use it too.
    ///
    /// **A client that can invent its key has no limit.** Return what authentication has
    /// established, or put a rule with [`KeyBy::ip`](crate::KeyBy::ip) beside the others.
    #[must_use]
    pub fn key<K, Inferred>(
        mut self,
        key_of: impl Fn(&Parts) -> Option<K> + Send + Sync + 'static,
    ) -> Self
    where
        K: ToKey + Owned<Inferred>, // A key cannot borrow: end the closure with `.cloned()`.
    {
        Arc::make_mut(&mut self.0).key = Some(key_fn(key_of));
        self
    }
}

impl Limiter {
    /// A layer that applies this one rule to all that it wraps, whatever the rule's routes.
    ///
    /// On one Axum route use `route_layer`, which leaves requests with another method uncounted.
    ///
    /// # Errors
    ///
    /// No rule has this name.
    pub fn layer(&self, rule: &str) -> Result<RateLimitLayer, Error> {
        let mut layer = RateLimitLayer::new(self.clone());
        Arc::make_mut(&mut layer.0).only = Some(self.require_rule(rule, Need::AnyRule)?);
        Ok(layer)
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit { inner, config: self.0.clone() }
    }
}

impl fmt::Debug for RateLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitLayer").field("limiter", &self.0.limiter).finish_non_exhaustive()
    }
}

/// The service of a [`RateLimitLayer`]. Refusals are responses, so the error type is the inner
/// service's.
#[derive(Clone)]
pub struct RateLimit<S> {
    inner: S,
    config: Arc<LayerConfig>,
}

impl<S, In, Out> Service<Request<In>> for RateLimit<S>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone,
    In: http_body::Body + Send + 'static,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, In>;

    #[inline]
    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    #[inline]
    fn call(&mut self, request: Request<In>) -> Self::Future {
        ResponseFuture::start(&self.config, &mut self.inner, request)
    }
}

impl<S: fmt::Debug> fmt::Debug for RateLimit<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimit").field("inner", &self.inner).finish_non_exhaustive()
    }
}
