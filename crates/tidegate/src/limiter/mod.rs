//! Rules joined to a store.

mod admission;
mod all;
mod builder;
mod check;
mod current;
mod decision;
mod error;
mod hook;
mod inspect;
mod last_plans;
mod live;
mod permit;
mod query;
mod receipt;
mod reload;
mod snapshot;
mod waiting;

use std::{fmt, sync::Arc};

pub(crate) use admission::{Admission, Asker};
pub use all::All;
pub use builder::LimiterBuilder;
use check::Question;
pub(crate) use decision::whole_seconds;
pub use decision::{Admitted, Decision};
pub(crate) use error::admitted;
pub use error::{Error, ErrorKind};
pub use hook::{Event, EventKind, Refusal};
pub use inspect::Reload;
use live::LiveRules;
pub(crate) use live::Need;
pub use permit::Permit;
pub use query::Query;
pub use receipt::Receipt;
pub(crate) use snapshot::Snapshot;
use tidegate_core::{Op, Quota, ToKey};

use crate::rules::Rules;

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
    /// A limiter with counters of its own, in memory.
    pub fn new(rules: Rules) -> Self {
        Self::builder(rules).build()
    }

    /// A limiter with another store or clock.
    pub fn builder(rules: Rules) -> LimiterBuilder {
        LimiterBuilder::new(rules)
    }

    /// The rules in force.
    #[inline]
    pub(crate) fn snapshot(&self) -> Arc<Snapshot> {
        self.0.current.load()
    }

    /// The name of `rule`. While it is held, a reload that leaves `need` unmet is refused.
    pub(crate) fn require_rule(&self, rule: &str, need: Need) -> Result<Arc<str>, Error> {
        self.0.require(rule, need)
    }

    /// A rule's own quota in the rules in force, or `None` if its limit is 0.
    ///
    /// # Errors
    ///
    /// No rule has this name.
    pub fn quota(&self, rule: &str) -> Result<Option<Quota>, Error> {
        let snapshot = self.snapshot();
        let limits = &snapshot.policy(snapshot.find(rule)?).limits;
        Ok(Some(limits.own).filter(|_| !limits.is_closed))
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
    pub fn check(
        &self,
        rule: &str,
        key: impl ToKey,
    ) -> impl Future<Output = Result<Decision, Error>> {
        self.check_n(rule, key, 1)
    }

    /// Charges `cost` if all of it fits.
    ///
    /// # Errors
    ///
    /// Those of a [`Query`], such as a cost above the capacity.
    #[inline]
    pub fn check_n(
        &self,
        rule: &str,
        key: impl ToKey,
        cost: u32,
    ) -> impl Future<Output = Result<Decision, Error>> {
        Question::new(&self.0.current, rule, key, cost).check(Op::Charge)
    }

    /// Says whether 1 would pass. It charges and stores nothing.
    ///
    /// # Errors
    ///
    /// Those of a [`Query`], such as an unknown rule.
    pub fn peek(
        &self,
        rule: &str,
        key: impl ToKey,
    ) -> impl Future<Output = Result<Decision, Error>> {
        Question::new(&self.0.current, rule, key, 1).check(Op::Peek)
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

    /// Waits until a shared store has heard all that it missed: what the fallback admitted, and
    /// settlements, refunds and releases. Call it before the process ends.
    ///
    /// # Errors
    ///
    /// The store's deadline has passed. The backlog stays, so it can be called again.
    pub async fn flush(&self) -> Result<(), Error> {
        match &self.snapshot().backend.remote {
            Some(remote) => Ok(remote.flush().await?),
            None => Ok(()),
        }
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

impl From<Rules> for Limiter {
    fn from(rules: Rules) -> Self {
        Self::new(rules)
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let snapshot = self.snapshot();
        let rules = Vec::from_iter(snapshot.rules.iter().map(|rule| &rule.policy.name));
        f.debug_struct("Limiter").field("rules", &rules).finish_non_exhaustive()
    }
}
