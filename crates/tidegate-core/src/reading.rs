//! What a store reports of one key, and the outcome that follows from it.

use smallvec::SmallVec;

use crate::{Algorithm, Counter, LogSummary, Micros, Outcome, Quota, algorithm::window};

/// One [`Reading`] for each item of a call, in order.
pub type Readings = SmallVec<[Reading; 1]>;

/// A key's state just after an operation. Stores report state rather than headers' numbers, so
/// that those are worked out in one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reading {
    /// The time that the store used.
    pub now: Micros,
    /// For a charge or a peek, whether this item's own rule had room; for a reset, whether there
    /// was live state; for a settlement or a credit, `true`.
    pub ok: bool,
    /// What is in use.
    pub usage: Usage,
    /// The end of the key's penalty. A time that has passed, such as 0, means none.
    pub blocked_until: Micros,
}

/// What a key has in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// Under any algorithm but the sliding log.
    Counter(Counter),
    /// Under the sliding log, or from a store that works a rule's numbers out itself.
    Log(LogSummary),
}

impl Reading {
    /// The reading of a counter without a penalty.
    #[inline]
    pub const fn of_counter(counter: Counter, ok: bool, now: Micros) -> Self {
        Self { now, ok, usage: Usage::Counter(counter), blocked_until: 0 }
    }

    /// The reading of a key that was not consulted, and so counts as having room.
    #[inline]
    pub const fn untouched(now: Micros) -> Self {
        Self::of_counter(Counter { spent_at: 0, first: 0, second: 0 }, true, now)
    }

    /// The outcome of the charge or peek, of `cost` under `quota`, that gave this reading.
    #[inline(always)]
    pub fn outcome(&self, quota: &Quota, cost: u32) -> Outcome {
        let now = self.now;
        // For a request that passed, `ready_at` is when one more can.
        let next_cost = if self.ok { 1 } else { cost };
        let (remaining, resets_at, ready_at) = match self.usage {
            Usage::Counter(counter) => counter.status(quota, next_cost, now),
            Usage::Log(log) => (
                quota.capacity.saturating_sub(log.used),
                log.frees_at.max(now),
                match self.ok {
                    true if log.used < quota.capacity => now,
                    true => log.frees_at,
                    false => log.fits_at,
                },
            ),
        };
        let ready_at = ready_at.max(self.blocked_until);
        Outcome {
            limit: quota.capacity,
            remaining: if self.blocked_until > now { 0 } else { remaining },
            now,
            reset_at: resets_at.max(ready_at),
            wait: ready_at.saturating_sub(now),
            allowed: self.ok,
        }
    }

    /// What is in use, rounded up. It may be above the capacity, and a penalty does not change it.
    #[doc(hidden)]
    #[inline]
    pub fn used(&self, quota: &Quota) -> u64 {
        match self.usage {
            Usage::Counter(counter) => counter.used(quota, self.now),
            Usage::Log(log) => log.used.into(),
        }
    }

    /// What a refund of the charge that gave this reading must quote; see [`Op::Settle`].
    ///
    /// [`Op::Settle`]: crate::Op::Settle
    #[inline]
    pub fn stamp(&self, quota: &Quota) -> Micros {
        match (self.usage, quota.algorithm) {
            (Usage::Log(log), _) => log.empty_at,
            (_, Algorithm::TokenBucket | Algorithm::Gcra) => self.now,
            (Usage::Counter(counter), _) => window::stamp(counter, quota),
        }
    }

    /// The least that a request must wait behind others, where all of them cost `total` together.
    #[doc(hidden)]
    pub fn least_wait(&self, quota: &Quota, total: u64) -> Micros {
        let earliest = match self.usage {
            Usage::Counter(counter) => counter.earliest_for(quota, total, self.now),
            Usage::Log(log) => log.earliest_for(quota, total, self.now),
        };
        earliest.max(self.blocked_until).saturating_sub(self.now)
    }
}
