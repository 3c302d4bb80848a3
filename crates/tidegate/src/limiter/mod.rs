//! Rules joined to a store. Nothing here knows of HTTP.

mod admission;
mod all;
mod check;
mod choice;
mod decide;
mod decision;
mod error;
mod holding;
mod last_plans;
mod lease;
mod permit;
mod query;
mod receipt;
mod reload;
mod snapshot;
mod waiting;

use std::{fmt, sync::Arc, time::Duration};

pub(crate) use admission::{Admission, Demands};
pub use all::All;
use check::{Check, check};
pub(crate) use choice::{Claims, choose_quota};
pub(crate) use decide::Origin;
use decide::RefusalHook;
pub(crate) use decision::whole_seconds;
pub use decision::{Admitted, Decision};
pub(crate) use error::admitted;
pub use error::{Error, ErrorKind};
pub use permit::Permit;
pub(crate) use permit::WeakPermit;
pub use query::Query;
pub use receipt::Receipt;
use reload::LiveRules;
pub(crate) use reload::RuleSet;
pub(crate) use snapshot::Snapshot;
use snapshot::{Attachment, Backend};
use tidegate_core::{ConfigError, Op, Quota, ToKey};
use tidegate_memory::{Clock, MemoryStore, TimeSource};
use tidegate_store::Store;

use crate::remote::Remote;

/// Rules and their counters. Clones share the counters and are cheap.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tidegate::Error> {
/// use tidegate::{Limiter, Rule, Rules};
///
/// let limiter = Limiter::new(Rules::builder().rule("api", Rule::new(2, "1m")).build()?);
/// assert_eq!(limiter.check("api", "user-7").await?.remaining(), 1);
/// assert!(!limiter.check_n("api", "user-7", 2).await?.is_allowed());
/// # Ok(()) }
/// ```
///
/// | To | Call |
/// |---|---|
/// | Look at a refusal yourself | [`check`](Self::check) |
/// | Return it with `?` | [`limit`](Self::limit) |
/// | Slow down instead | [`wait`](Self::wait) |
/// | Bring a quota, bound a wait or get a receipt | [`query`](Self::query) |
/// | Hold a permit while the work runs | [`Query::hold`] |
/// | Charge several rules or none | [`all`](Self::all) |
#[derive(Clone)]
pub struct Limiter(Arc<LiveRules>);

impl Limiter {
    /// The rules in force.
    #[inline]
    pub(crate) fn snapshot(&self) -> Arc<Snapshot> {
        self.0.current.load()
    }

    /// The name of `rule`. While it is held, a reload that drops the rule is refused.
    pub(crate) fn require_rule(&self, rule: &str) -> Result<Arc<str>, Error> {
        self.0.require(rule).ok_or_else(|| Error::unknown_rule(rule))
    }

    /// Puts `rules` in force, and returns the source of those that they replace.
    pub(crate) fn swap(&self, rules: RuleSet) -> Result<Attachment, ConfigError> {
        self.0.swap(rules)
    }

    /// A way to reach the limiter for as long as something else keeps it.
    pub(crate) fn downgrade(&self) -> impl Fn() -> Option<Self> + Send + use<> {
        let weak = Arc::downgrade(&self.0);
        move || weak.upgrade().map(Self)
    }

    /// A rule's own quota in the rules in force, or `None` if its limit is 0.
    ///
    /// # Errors
    ///
    /// No rule has this name.
    pub fn quota(&self, rule: &str) -> Result<Option<Quota>, Error> {
        let snapshot = self.snapshot();
        let rule = snapshot.find(rule).ok_or_else(|| Error::unknown_rule(rule))?;
        Ok(snapshot.policy(rule).limits.own())
    }

    /// Starts a call that can have its own cost, quota or longest wait.
    #[inline]
    pub fn query(&self, rule: &str, key: impl ToKey) -> Query<'_> {
        Query::new(&self.0.current, rule, key)
    }

    /// Joins queries, so that all of them are charged or none is.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tidegate::Error> {
    /// # use tidegate::{Limiter, Rule, Rules};
    /// # let rules = Rules::builder().rule("calls", Rule::new(10, "1m"));
    /// # let limiter = Limiter::new(rules.rule("tokens", Rule::new(1_000, "1m")).build()?);
    /// let calls = limiter.query("calls", "tenant-7");
    /// let tokens = limiter.query("tokens", "tenant-7").cost(600);
    /// let mut receipts = limiter.all([calls, tokens]).reserve().await?;
    /// receipts.remove(1).settle(120).await?;
    /// # Ok(()) }
    /// ```
    pub fn all<'a>(&self, queries: impl IntoIterator<Item = Query<'a>>) -> All {
        All::new(&self.0.current, queries)
    }

    /// Charges 1 if it fits. A refusal is an `Ok`.
    ///
    /// # Errors
    ///
    /// Those of a [`Query`], such as an unknown rule.
    #[inline]
    pub async fn check(&self, rule: &str, key: impl ToKey) -> Result<Decision, Error> {
        self.check_n(rule, key, 1).await
    }

    /// Charges `cost` if all of it fits.
    ///
    /// # Errors
    ///
    /// Those of a [`Query`], such as a cost above the capacity.
    #[inline]
    pub async fn check_n(&self, rule: &str, key: impl ToKey, cost: u32) -> Result<Decision, Error> {
        let pending = match check(&self.0.current, &Op::Charge, rule, key, cost, &Claims::NONE)? {
            Check::Decided(decision) => return Ok(decision),
            Check::Pending(pending) => pending,
        };
        pending.await
    }

    /// Says whether 1 would pass. It charges and stores nothing.
    ///
    /// # Errors
    ///
    /// Those of a [`Query`], such as an unknown rule.
    pub async fn peek(&self, rule: &str, key: impl ToKey) -> Result<Decision, Error> {
        self.query(rule, key).peek().await
    }

    /// Charges 1. A refusal is the `Err`, so `?` in a handler gives the 429.
    ///
    /// # Errors
    ///
    /// A refusal, and those of a [`Query`].
    pub async fn limit(&self, rule: &str, key: impl ToKey) -> Result<Admitted, Error> {
        admitted(self.check(rule, key).await?)
    }

    /// Waits until 1 passes, and charges it.
    ///
    /// # Errors
    ///
    /// As for [`Query::wait`].
    pub async fn wait(&self, rule: &str, key: impl ToKey) -> Result<Admitted, Error> {
        self.query(rule, key).wait().await
    }

    /// Waits until `cost` passes, and charges it.
    ///
    /// # Errors
    ///
    /// As for [`Query::wait`].
    pub async fn wait_n(&self, rule: &str, key: impl ToKey, cost: u32) -> Result<Admitted, Error> {
        self.query(rule, key).cost(cost).wait().await
    }

    /// Forgets the key and lifts its penalty, and says whether there was anything.
    ///
    /// # Errors
    ///
    /// As for [`Query::reset`].
    pub async fn reset(&self, rule: &str, key: impl ToKey) -> Result<bool, Error> {
        self.query(rule, key).reset().await
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let snapshot = self.snapshot();
        let rules = Vec::from_iter(snapshot.rules.iter().map(|rule| &rule.policy.name));
        f.debug_struct("Limiter").field("rules", &rules).finish_non_exhaustive()
    }
}

/// The store and clock of a [`Limiter`].
///
/// ```
/// use tidegate::{Limiter, MemoryStore, Rule, Rules};
///
/// let rules = Rules::builder().rule("api", Rule::new(100, "1m")).build()?;
/// let store = MemoryStore::new(); // or a `RedisStore`, to share counters between servers
/// let limiter = Limiter::builder(rules).store(store.clone()).build();
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
#[must_use]
pub struct LimiterBuilder {
    rules: RuleSet,
    on_refusal: Option<RefusalHook>,
    store: Arc<dyn Store>,
    deadline: Option<Duration>,
    time: TimeSource,
}

impl LimiterBuilder {
    pub(crate) fn new(rules: RuleSet) -> Self {
        let (store, time) = (Arc::new(MemoryStore::new()), TimeSource::system());
        Self { rules, on_refusal: None, store, deadline: None, time }
    }

    pub(crate) fn refusal_hook(self, hook: RefusalHook) -> Self {
        Self { on_refusal: Some(hook), ..self }
    }

    /// Keeps the counters in `store`.
    ///
    /// Any store but [`MemoryStore`] gets a deadline, a breaker, a memory of refusals and each
    /// rule's `on_store_error`. Outside WebAssembly these need a Tokio runtime with its timers.
    pub fn store(mut self, store: impl Store) -> Self {
        self.store = Arc::new(store);
        self
    }

    /// How long a call to the store may take. The default is 250 ms for Redis and 1 s otherwise.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// Reads time from `clock`, in place of this machine's clock and the store's.
    pub fn clock(mut self, clock: impl Clock) -> Self {
        self.time = TimeSource::supplied(clock);
        self
    }

    /// The limiter.
    pub fn build(self) -> Limiter {
        let Self { rules, on_refusal, store, deadline, time } = self;
        let (memory, remote) = match store.as_memory() {
            Some(memory) => (memory.clone(), None),
            None => (MemoryStore::new(), Some(Remote::new(store, deadline, time.clone()))),
        };
        let backend = Backend {
            time,
            last_plans: Default::default(),
            waiters: Default::default(),
            releases: Default::default(),
            memory,
            remote,
            on_refusal,
        };
        Limiter(Arc::new(LiveRules::new(rules, backend)))
    }
}

impl fmt::Debug for LimiterBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LimiterBuilder").finish_non_exhaustive()
    }
}
