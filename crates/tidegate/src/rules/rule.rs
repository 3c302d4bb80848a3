//! One rule, as the user describes it.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use http::{request, response};
use tidegate_core::{Algorithm, IntoDuration, Key, Period, Quota, ToKey};
use tidegate_memory::{Bounds, WhenFull};

use super::{
    policy::{Callback, Cost, OnStoreError, QuotaFn, ResponseTest},
    terms::Terms,
};
use crate::request::{KeyBy, OfRequest};

/// Whom an override is for.
#[derive(Clone, PartialEq)]
pub(super) enum Target {
    Key(Key),
    Addresses(String),
}

/// A limit, and the requests that it applies to. [`RulesBuilder::build`] validates it.
///
/// Routes, keys, plans, costs, exemptions and refunds by response concern HTTP requests. A direct
/// call on a [`Limiter`](crate::Limiter) brings its own key and cost.
///
/// ```
/// use tidegate::Rule;
///
/// // Five failed logins in a quarter of an hour earn an hour's penalty.
/// let login = Rule::new(5, "15m").route("POST /login").refund_status("2xx").block_for("1h");
/// ```
///
/// [`RulesBuilder::build`]: crate::RulesBuilder::build
#[derive(Clone, PartialEq)]
#[must_use]
pub struct Rule {
    pub(super) terms: Terms,
    pub(super) enabled: bool,
    pub(super) plans: BTreeMap<String, Terms>,
    pub(super) overrides: Vec<(Target, Terms)>,
    pub(super) routes: Vec<String>,
    pub(super) manual: bool,
    pub(super) key: Option<KeyBy>,
    pub(super) plan: Option<QuotaFn>,
    pub(super) cost: Cost,
    pub(super) exempt_routes: Vec<String>,
    pub(super) exempt_addresses: Vec<String>,
    pub(super) exempt_when: Vec<Callback<OfRequest<bool>>>,
    pub(super) refund_statuses: Vec<String>,
    pub(super) refund_when: Vec<Callback<ResponseTest>>,
    pub(super) block_for: Option<Result<Duration, String>>,
    pub(super) queue: Option<Box<(u32, Result<Duration, String>)>>,
    pub(super) shadow: bool,
    pub(super) status: Option<u16>,
    pub(super) on_store_error: OnStoreError,
    pub(super) bounds: Bounds,
}

impl Rule {
    /// `limit` in a window that slides: a sliding log up to a limit of 20, a sliding window above.
    ///
    /// Under any algorithm a limit of 0 closes the rule: a 429 with no `Retry-After`.
    pub fn new(limit: u32, window: impl IntoDuration) -> Self {
        Self {
            terms: Terms::new().limit(limit).window(window),
            enabled: true,
            plans: BTreeMap::new(),
            overrides: Vec::new(),
            routes: Vec::new(),
            manual: false,
            key: None,
            plan: None,
            cost: Cost::Fixed(1),
            exempt_routes: Vec::new(),
            exempt_addresses: Vec::new(),
            exempt_when: Vec::new(),
            refund_statuses: Vec::new(),
            refund_when: Vec::new(),
            block_for: None,
            queue: None,
            shadow: false,
            status: None,
            on_store_error: OnStoreError::default(),
            bounds: Bounds::default(),
        }
    }

    /// A rule whose algorithm is chosen at run time.
    pub fn of(algorithm: Algorithm, limit: u32, window: impl IntoDuration) -> Self {
        let rule = Self::new(limit, window);
        Self { terms: rule.terms.algorithm(algorithm), ..rule }
    }

    /// See [`Quota::fixed_window`].
    pub fn fixed_window(limit: u32, window: impl IntoDuration) -> Self {
        Self::of(Algorithm::FixedWindow, limit, window)
    }

    /// See [`Quota::sliding_window`].
    pub fn sliding_window(limit: u32, window: impl IntoDuration) -> Self {
        Self::of(Algorithm::SlidingWindow, limit, window)
    }

    /// See [`Quota::sliding_log`].
    pub fn sliding_log(limit: u32, window: impl IntoDuration) -> Self {
        Self::of(Algorithm::SlidingLog, limit, window)
    }

    /// See [`Quota::token_bucket`].
    pub fn token_bucket(limit: u32, window: impl IntoDuration) -> Self {
        Self::of(Algorithm::TokenBucket, limit, window)
    }

    /// See [`Quota::gcra`].
    pub fn gcra(limit: u32, window: impl IntoDuration) -> Self {
        Self::of(Algorithm::Gcra, limit, window)
    }

    /// `limit` in each day, week, month or year, with the feature `calendar`; see [`Quota::calendar`].
    pub fn calendar(limit: u32, period: Period) -> Self {
        Self { terms: Terms::new().limit(limit).period(period), ..Self::new(0, Duration::ZERO) }
    }

    /// At most `cap` requests at a time, up to 10,000. Each holds a [`Permit`](crate::Permit) until
    /// its response's body has ended.
    pub fn in_flight(cap: u32) -> Self {
        Self { terms: Terms::new().in_flight(cap), ..Self::new(0, Duration::ZERO) }
    }

    /// The zone of a calendar rule; see [`Quota::time_zone`]. The default is UTC.
    pub fn time_zone(self, name: impl Into<String>) -> Self {
        Self { terms: self.terms.time_zone(name), ..self }
    }

    /// A local date or date-time at which a calendar rule's period starts; see [`Quota::anchor`].
    pub fn anchor(self, local_time: impl Into<String>) -> Self {
        Self { terms: self.terms.anchor(local_time), ..self }
    }

    /// How long a shared store keeps the permits of a process that has crashed; see [`Quota::lease`].
    pub fn lease(self, lease: impl IntoDuration) -> Self {
        Self { terms: self.terms.lease(lease), ..self }
    }

    /// Lets up to `length` requests of each key wait for a permit, for at most `wait`. In one
    /// process they are served in order of arrival.
    pub fn queue(self, length: u32, wait: impl IntoDuration) -> Self {
        Self { queue: Some((length, wait.into_duration()).into()), ..self }
    }

    /// Opens a fixed window at a key's first charge, not on the clock; see [`Quota::from_first_use`].
    pub fn from_first_use(self) -> Self {
        Self { terms: self.terms.from_first_use(true), ..self }
    }

    /// How much a token bucket holds. The default is its limit.
    pub fn capacity(self, capacity: u32) -> Self {
        Self { terms: self.terms.capacity(capacity), ..self }
    }

    /// How many requests GCRA admits ahead of their turn. The default is 0.
    pub fn burst(self, burst: u32) -> Self {
        Self { terms: self.terms.burst(burst), ..self }
    }

    /// Applies the rule to a route: `"/path"` or `"METHOD /path"`, in Axum's pattern syntax and
    /// against the whole path or, in a nested router, the rest of it.
    /// `/api/*` is `/api` and all below it, and `GET` covers `HEAD`.
    ///
    /// A rule's routes share one counter. A rule with none applies to every request.
    pub fn route(mut self, pattern: impl Into<String>) -> Self {
        self.routes.push(pattern.into());
        self
    }

    /// Applies the rule only where it is named: by [`Limiter::layer`](crate::Limiter::layer), a
    /// guard or a direct call.
    pub fn manual(self) -> Self {
        Self { manual: true, ..self }
    }

    /// With `false` the rule applies to nothing and counts nothing, but can still be named.
    pub fn enabled(self, enabled: bool) -> Self {
        Self { enabled, ..self }
    }

    /// Other terms for the requests that carry a [`Plan`](crate::Plan) of this name, and the
    /// queries that [name it](crate::Query::plan).
    pub fn named_plan(mut self, name: impl Into<String>, terms: Terms) -> Self {
        self.plans.insert(name.into(), terms);
        self
    }

    /// Other terms for one key. They go on top of its plan's.
    pub fn override_key(mut self, key: impl ToKey, terms: Terms) -> Self {
        self.overrides.push((Target::Key(Key::new(key)), terms));
        self
    }

    /// Other terms for the clients at one address or in a range such as `"203.0.113.0/24"`, whatever
    /// their keys. An override by key comes first, and then the narrowest range.
    pub fn override_address(mut self, range: impl Into<String>, terms: Terms) -> Self {
        self.overrides.push((Target::Addresses(range.into()), terms));
        self
    }

    /// Whom the rule counts. The default is the layer's key closure, or else the client's address.
    pub fn key(self, key: KeyBy) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Chooses a quota for each request. `None` means the rule's own.
    ///
    /// What a client has used carries over between quotas with the same algorithm and window.
    pub fn plan(
        self,
        quota_of: impl Fn(&request::Parts) -> Option<Quota> + Send + Sync + 'static,
    ) -> Self {
        Self { plan: Some(QuotaFn::Sync(Callback(Arc::new(quota_of)))), ..self }
    }

    /// [`Rule::plan`] with a look-up. If one takes over a second, the key's last known plan stands
    /// in, or else the rule's own quota, and a refusal then starts no penalty.
    ///
    /// The future cannot borrow the request, so the closure copies what it needs first:
    ///
    /// ```
    /// # use tidegate::{Quota, Rule};
    /// # async fn plan_of(_: http::HeaderValue) -> Option<Quota> { None }
    /// let rule = Rule::new(100, "1m").plan_async(|request| {
    ///     let tenant = request.headers.get("x-tenant").cloned();
    ///     async move { plan_of(tenant?).await }
    /// });
    /// ```
    pub fn plan_async<Lookup>(
        self,
        // The compiler quotes the next line to those who write an `async` closure.
        quota_of: impl Fn(&request::Parts) -> Lookup + Send + Sync + 'static, // Write |r| { let id = …; async move { … } }
    ) -> Self
    where
        Lookup: Future<Output = Option<Quota>> + Send + 'static,
    {
        Self {
            plan: Some(QuotaFn::Async(Callback(Arc::new(move |request| {
                Box::pin(quota_of(request))
            })))),
            ..self
        }
    }

    /// What each request costs. The default is 1.
    pub fn cost(self, cost: u32) -> Self {
        Self { cost: Cost::Fixed(cost), ..self }
    }

    /// Chooses a cost for each request. A cost of 0 passes unless the key is in debt or under a penalty.
    pub fn cost_with(
        self,
        cost_of: impl Fn(&request::Parts) -> u32 + Send + Sync + 'static,
    ) -> Self {
        Self { cost: Cost::PerRequest(Callback(Arc::new(cost_of))), ..self }
    }

    /// Leaves a route out, such as `"GET /health"`. Only its exact spelling is exempt.
    pub fn exempt_route(mut self, pattern: impl Into<String>) -> Self {
        self.exempt_routes.push(pattern.into());
        self
    }

    /// Leaves out the clients in a range such as `"10.0.0.0/8"`, or one address.
    pub fn exempt_address(mut self, range: impl Into<String>) -> Self {
        self.exempt_addresses.push(range.into());
        self
    }

    /// Leaves out the requests for which `is_exempt` holds.
    pub fn exempt_when(
        mut self,
        is_exempt: impl Fn(&request::Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.exempt_when.push(Callback(Arc::new(is_exempt)));
        self
    }

    /// Gives the charge back after a response with this status (`"304"`) or class (`"2xx"`).
    /// A gRPC call or a Connect stream is refunded only once it has ended in success.
    pub fn refund_status(mut self, status: impl Into<String>) -> Self {
        self.refund_statuses.push(status.into());
        self
    }

    /// Gives the charge back after a response for whose head `is_free` holds.
    pub fn refund_when(
        mut self,
        is_free: impl Fn(&response::Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.refund_when.push(Callback(Arc::new(is_free)));
        self
    }

    /// After this rule refuses a client, refuses it for this long (1 ms to 366 days). Further
    /// refusals do not extend the penalty, and a reset lifts it.
    pub fn block_for(self, penalty: impl IntoDuration) -> Self {
        Self { block_for: Some(penalty.into_duration()), ..self }
    }

    /// Counts admitted requests and reports those it would refuse, but never touches a response.
    pub fn shadow(self) -> Self {
        Self { shadow: true, ..self }
    }

    /// What a refusal says to the client, in at most 1,024 bytes.
    pub fn message(self, message: impl Into<String>) -> Self {
        Self { terms: self.terms.message(message), ..self }
    }

    /// The status of a refusal, from 400 to 599, such as 503 for a global cap or 403 for a ban. The
    /// default is 429.
    pub fn status(self, status: u16) -> Self {
        Self { status: Some(status), ..self }
    }

    /// What to do when the store fails.
    pub fn on_store_error(self, on_store_error: OnStoreError) -> Self {
        Self { on_store_error, ..self }
    }

    /// The most keys that the rule holds in memory: a million by default. A sliding log counts as
    /// one key for each 20 entries.
    pub fn max_keys(mut self, max_keys: usize) -> Self {
        self.bounds.max_keys = max_keys;
        self
    }

    /// What a new key meets when the rule holds `max_keys` in memory.
    pub fn when_full(mut self, when_full: WhenFull) -> Self {
        self.bounds.when_full = when_full;
        self
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rule")
            .field("terms", &self.terms)
            .field("routes", &self.routes)
            .finish_non_exhaustive()
    }
}
