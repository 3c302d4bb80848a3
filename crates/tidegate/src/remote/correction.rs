//! One change to a counter that the store has yet to hear of. Nothing here reads a clock.

use tidegate_core::{Algorithm, Ask, Micros, Op, Quota, Reading, Record, Usage};

use crate::charge::{Charge, SPEND, Source};

/// Where no window's edges part them, the spending of this share of a window merges.
const SLOTS: u64 = 16;

/// What had been `charged` becomes `cost`. Times are on the limiter's clock.
#[derive(Clone, Copy)]
pub(super) struct Correction {
    charged: u32,
    cost: u32,
    /// The store's stamp of what had been charged, if the store decided that.
    stamp: Option<Micros>,
    at: Micros,
    /// From when it would change nothing.
    pub(super) expires_at: Micros,
}

impl Correction {
    /// Whether the store must hear of `charge`, which was admitted without it. Permits are told by
    /// their leases. What `allow` lets through has no bound, and in a bucket that debt would
    /// outlast the outage many times over.
    pub(super) fn is_owed(Charge { source, ask, .. }: &Charge) -> bool {
        let is_bounded = *source == Source::Fallback || !ask.quota.algorithm().is_bucket();
        matches!(source, Source::Fallback | Source::Uncounted)
            && is_bounded
            && !ask.quota.is_in_flight()
    }

    /// The spending of `charge`, which [is owed](Correction::is_owed).
    pub(super) fn spending(charge: &Charge) -> Self {
        let Charge { ask, reading, source, .. } = charge;
        let spending = Self::spend(&ask.quota, ask.cost, reading.now);
        match source {
            Source::Fallback => Self { expires_at: spent_at(reading), ..spending },
            _ => spending,
        }
    }

    fn spend(quota: &Quota, cost: u32, at: Micros) -> Self {
        // One entry of a log leaves when all do.
        let weight = if quota.algorithm().keeps_log() { 1 } else { cost };
        let reading = Record::default().apply_one(SPEND, &Ask::new(*quota, weight), true, at);
        Self { charged: 0, cost, stamp: None, at, expires_at: spent_at(&reading) }
    }

    /// What makes `charge` cost `actual`. The store's clock is `store_lead` ahead of `now`.
    pub(super) fn settling(charge: &Charge, actual: u32, now: Micros, store_lead: i64) -> Self {
        let Charge { ask: Ask { quota, cost: charged, .. }, reading, source, .. } = *charge;
        match actual.checked_sub(charged) {
            Some(excess) => Self::spend(&quota, excess, now),
            None if source == Source::Store => {
                let expires_at = spent_at(&reading).saturating_add_signed(-store_lead);
                let stamp = Some(reading.stamp(&quota));
                Self { charged, cost: actual, stamp, at: now, expires_at }
            }
            None => Self { charged: charged - actual, cost: 0, ..Self::spending(charge) },
        }
    }

    /// The release of the lease on `permits` whose stamp, which is also its end, is `stamp`.
    pub(super) fn release(permits: u32, stamp: Micros, store_lead: i64) -> Self {
        let expires_at = stamp.saturating_add_signed(-store_lead);
        Self { charged: permits, cost: 0, stamp: Some(stamp), at: 0, expires_at }
    }

    /// Takes `other` in, if one call can do for both.
    pub(super) fn absorb(&mut self, other: &Self, quota: &Quota) -> bool {
        let has_edges = matches!(
            quota.algorithm(),
            Algorithm::FixedWindow | Algorithm::SlidingWindow | Algorithm::Calendar
        ) && !quota.is_from_first_use();
        let windows = u64::from(quota.max_cost() / quota.limit()).max(1);
        let slot = |it: &Self| it.at / (quota.window_micros().saturating_mul(windows) / SLOTS);
        let is_alike = self.stamp.is_some()
            || self.expires_at == other.expires_at
            || (!has_edges && slot(self) == slot(other));
        if self.stamp != other.stamp || !is_alike {
            return false;
        }
        self.charged = self.charged.saturating_add(other.charged);
        self.cost = self.cost.saturating_add(other.cost);
        if self.stamp.is_none() {
            let cancelled = self.charged.min(self.cost);
            (self.charged, self.cost) = (self.charged - cancelled, self.cost - cancelled);
        }
        // The first use opens such a window.
        let pick = if quota.is_from_first_use() { Micros::min } else { Micros::max };
        self.at = pick(self.at, other.at);
        self.expires_at = self.expires_at.max(other.expires_at);
        true
    }

    /// By how much it changes the count.
    pub(super) fn amount(&self) -> u32 {
        self.charged.abs_diff(self.cost)
    }

    /// Whether it takes back spending that has no stamp. It must not overtake that spending.
    pub(super) fn is_credit(&self) -> bool {
        self.stamp.is_none() && self.charged > self.cost
    }

    /// When it was spent, if it is spending. It is counted as of then, so that it leaves a log or a
    /// bucket no later than it would have.
    pub(super) fn spent_at(&self) -> Option<Micros> {
        (self.stamp.is_none() && !self.is_credit()).then_some(self.at)
    }

    /// The operation that applies it, and that operation's cost.
    pub(super) fn op(&self) -> (Op, u32) {
        match self.stamp {
            Some(stamp) => (Op::Settle { charged: self.charged, stamp }, self.cost),
            None if self.is_credit() => (Op::Credit, self.amount()),
            None => (SPEND, self.amount()),
        }
    }
}

/// When all that `reading` shows in use has come back.
fn spent_at(reading: &Reading) -> Micros {
    match reading.usage {
        Usage::Counter(counter) => counter.spent_at,
        Usage::Log(log) => log.empty_at,
    }
}
