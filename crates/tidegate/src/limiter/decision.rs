//! The result of a check under a named rule.

use std::{
    fmt,
    ops::Deref,
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Serialize, Serializer, ser::SerializeStruct};
use tidegate_core::{Micros, Quota, system_time};

use super::snapshot::Snapshot;
use crate::{
    rules::{Access, Origin, Policy},
    standing::Standing,
};

/// Whether a request passed, and where its key now stands under the tightest rule.
///
/// It serializes as `{allowed, limit, remaining, reset, retryAfter}`, with `reset` in epoch
/// milliseconds and `retryAfter` in seconds or null, both rounded up.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tidegate::Error> {
/// # use tidegate::{Limiter, Rule, Rules};
/// let limiter = Limiter::new(Rules::builder().rule("api", Rule::new(1, "1m")).build()?);
/// assert!(limiter.check("api", "user-7").await?.is_allowed());
///
/// let refusal = limiter.check("api", "user-7").await?;
/// assert_eq!((refusal.rule(), refusal.remaining()), ("api", 0));
/// assert_eq!(refusal.headers()["retry-after"], "60");
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "a refusal is an `Ok` too; look at `is_allowed()`, or call `limit` in place of `check`"]
pub struct Decision {
    pub(crate) snapshot: Arc<Snapshot>,
    pub(crate) standing: Standing,
}

/// A wait as `Retry-After` gives it.
pub(crate) fn whole_seconds(wait: Micros) -> u64 {
    wait.div_ceil(1_000_000).max(1)
}

impl Decision {
    pub(crate) fn of(snapshot: &Arc<Snapshot>, standing: Standing) -> Self {
        Self { snapshot: snapshot.clone(), standing }
    }

    #[inline]
    pub(crate) fn policy(&self) -> &Policy {
        self.snapshot.policy(self.standing.rule)
    }

    /// Whether the request passed. Under a shadow rule it always does.
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.standing.admits()
    }

    /// The rule's name.
    pub fn rule(&self) -> &str {
        &self.policy().name
    }

    /// The capacity: the most that can be spent at once. With no limit it is `u32::MAX`.
    pub fn limit(&self) -> u32 {
        self.standing.limit
    }

    /// What is left of the capacity, rounded down.
    pub fn remaining(&self) -> u32 {
        self.standing.remaining
    }

    /// What the key has in use. It can be above the limit, after a settlement or a lower limit. Under
    /// a limit of 0 only a peek reads it.
    pub fn used(&self) -> u64 {
        self.standing.used
    }

    /// The quota that applied to the key. `None` is a limit of 0, or no limit.
    pub fn quota(&self) -> Option<Quota> {
        (self.standing.access == Access::Counted).then_some(self.standing.quota)
    }

    /// Whether the rule, a plan, code or an override set that quota.
    pub fn origin(&self) -> Origin {
        self.standing.origin
    }

    /// When the key's penalty ends, if it has one.
    pub fn blocked_until(&self) -> Option<SystemTime> {
        let until = self.standing.blocked_until;
        (until > 0).then(|| system_time(until))
    }

    /// See [`Outcome::reset`](crate::Outcome::reset).
    pub fn reset(&self) -> SystemTime {
        system_time(self.standing.reset_at)
    }

    /// For a refusal, the least wait after which the same request passes. Under a limit of 0 there
    /// is none.
    pub fn retry_after(&self) -> Option<Duration> {
        self.standing.retry_after().map(Duration::from_micros)
    }

    /// The message for a refused client: its override's, its plan's, or else the rule's.
    pub fn message(&self) -> Option<&str> {
        self.policy().limits.message(self.standing.speaker)
    }

    /// Whether the rule is a shadow that would have refused the request.
    pub fn is_shadow_refusal(&self) -> bool {
        self.standing.is_shadow && !self.standing.has_room
    }

    /// Whether the store had failed, so that the rule's `on_store_error` decided, or the look-up
    /// of the key or the plan had run out of time.
    pub fn is_degraded(&self) -> bool {
        self.standing.is_degraded
    }
}

impl Serialize for Decision {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let retry_after = self.standing.retry_after().map(whole_seconds);
        let reset = self.standing.reset_at;
        let mut fields = serializer.serialize_struct("Decision", 5)?;
        fields.serialize_field("allowed", &self.is_allowed())?;
        fields.serialize_field("limit", &self.limit())?;
        fields.serialize_field("remaining", &self.remaining())?;
        fields.serialize_field("reset", &reset.div_ceil(1_000))?;
        fields.serialize_field("retryAfter", &retry_after)?;
        fields.end()
    }
}

impl fmt::Debug for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decision")
            .field("rule", &self.rule())
            .field("allowed", &self.is_allowed())
            .field("limit", &self.limit())
            .field("remaining", &self.remaining())
            .field("reset", &self.reset())
            .field("retry_after", &self.retry_after())
            .field("degraded", &self.is_degraded())
            .finish()
    }
}

/// The [`Decision`] of a call that returns a refusal as its `Err`. Unlike a bare decision, it may
/// be left unread.
#[derive(Clone, Debug, Serialize)]
pub struct Admitted(pub(super) Decision);

impl Deref for Admitted {
    type Target = Decision;

    fn deref(&self) -> &Decision {
        &self.0
    }
}

impl From<Admitted> for Decision {
    fn from(admitted: Admitted) -> Self {
        admitted.0
    }
}
