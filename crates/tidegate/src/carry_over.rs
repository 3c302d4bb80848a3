//! What keeps a change of limits from handing out fresh quota.
//!
//! Another algorithm or window is another counter. So for as long as the former counter could hold
//! what a key used, each request is charged to both. Which counter is the rule's own still depends
//! on its settings alone, so a process that reloaded agrees with one that restarted.

use std::sync::Arc;

use tidegate_core::{Algorithm, Ask, Micros, Quota};

use crate::{
    charge::Charge,
    rules::{Limits, Policy},
};

/// A former log is charged up to this limit, or twice its own. A longer one would take far more
/// room and time than the few entries that it brings are worth.
const LONGEST_FORMER_LOG: u32 = 128;
/// The places that such a log takes in a table.
const PLACES_OF_FORMER_LOG: usize = 7;

/// A rule's former limits, for as long as their counters may hold anything.
#[derive(Clone, Default)]
pub(crate) struct Past {
    /// Each with the time at which it ended. There are at most two: the oldest, whose counters have
    /// been charged ever since, and the newest.
    pub(crate) limits: Vec<(Arc<Limits>, Micros)>,
    block_for: Micros,
    /// Until when a penalty may last that began before `block_for` was shortened.
    longer_penalties_until: Micros,
}

impl Past {
    pub(crate) fn new(policy: &Policy) -> Self {
        Self { block_for: policy.block_for, ..Self::default() }
    }

    /// The past once `old` has given way to `new`. `from_code` has the other quotas that were seen.
    pub(crate) fn after(
        &self,
        old: &Policy,
        new: &Policy,
        from_code: &[Quota],
        now: Micros,
    ) -> Self {
        let shortened = if new.block_for < old.block_for { now + old.block_for } else { 0 };
        let longer_penalties_until = self.longer_penalties_until.max(shortened);
        let mut next = Self { longer_penalties_until, ..Self::new(new) };
        let is_live =
            |(limits, ended_at): &&(Arc<Limits>, Micros)| now < next.forgets(limits, *ended_at);
        next.limits = self.limits.iter().filter(is_live).cloned().collect();
        if old.limits.moves_a_key(&new.limits, from_code) {
            next.limits.truncate(1);
            next.limits.push((old.limits.clone(), now));
        }
        next
    }

    /// When the last former counter holds nothing any longer.
    pub(crate) fn ends_at(&self) -> Micros {
        self.limits
            .iter()
            .map(|(limits, ended_at)| self.forgets(limits, *ended_at))
            .max()
            .unwrap_or(0)
    }

    /// When the counters of `limits`, which ended at `ended_at`, hold neither usage nor a penalty.
    pub(crate) fn forgets(&self, limits: &Limits, ended_at: Micros) -> Micros {
        let latest = |quota: Quota| match quota.period() {
            // Each customer's period may have just begun, and none is an eighth longer than usual.
            Some(_) => ended_at + quota.window_micros() / 8 * 9,
            None => spent_at(&quota, ended_at),
        };
        let spent_at = limits.quotas().map(latest).max();
        self.penalties_end(spent_at.unwrap_or(ended_at))
    }

    /// The end of a penalty that starts no later than `at`.
    fn penalties_end(&self, at: Micros) -> Micros {
        self.longer_penalties_until.max(at + self.block_for)
    }

    /// The places in a table that a key's former counters may take.
    pub(crate) fn places(&self) -> usize {
        let has_log = |limits: &Limits| limits.quotas().any(|quota| quota.algorithm().keeps_log());
        self.limits
            .iter()
            .map(|(limits, _)| if has_log(limits) { PLACES_OF_FORMER_LOG } else { 1 })
            .sum()
    }

    /// What `own` also asks of the counter of `former`, a quota that applied until `ended_at`.
    pub(crate) fn charge(
        &self,
        own: &Charge,
        former: Quota,
        ended_at: Micros,
        now: Micros,
    ) -> Option<Charge> {
        let spent_at = spent_at(&former, ended_at);
        let charge = Charge { is_former: true, until: spent_at, ..*own };
        if let Some(quota) = under_new_limit(former, own.quota).filter(|_| now < spent_at) {
            return Some(Charge { ask: Ask { quota, ..own.ask }, ..charge });
        }
        // A cost of 0 adds nothing to the counter, and is still refused during its penalty.
        let ask = Ask { quota: former, cost: 0, block_for: 0, ..own.ask };
        let may_hold_penalty =
            now < self.penalties_end(spent_at.min(now)) && !former.is_in_flight();
        may_hold_penalty.then_some(Charge { ask, until: 0, ..charge })
    }
}

/// When all that was charged under `quota` up to `ended_at` is spent.
fn spent_at(quota: &Quota, ended_at: Micros) -> Micros {
    let window = quota.window_micros();
    match quota.algorithm() {
        Algorithm::SlidingWindow => ended_at + 2 * window,
        Algorithm::TokenBucket | Algorithm::Gcra => {
            ended_at + scaled(quota.max_cost().into(), window, quota.limit().into())
        }
        _ => quota.period_edges(ended_at).map_or(ended_at + window, |[_, end, _]| end),
    }
}

/// The counter of `former` under the limit of `current`, which is scaled up if its window is shorter.
/// `None` if that counter cannot count so high, or if only one of the two counts requests in flight.
fn under_new_limit(former: Quota, current: Quota) -> Option<Quota> {
    let window = current.window_micros();
    let scale = |amount: u32| {
        let amount = scaled(amount.into(), former.window_micros().max(window), window);
        u32::try_from(amount).ok()
    };
    if former.is_in_flight() || current.is_in_flight() {
        None
    } else if former.algorithm().is_bucket() {
        let bucket = former.with_limit(scale(current.limit())?).ok()?;
        bucket.with_max_cost(scale(current.max_cost())?).ok()
    } else {
        let limit = scale(current.limit())?.max(current.max_cost());
        let is_too_long =
            former.algorithm().keeps_log() && limit > LONGEST_FORMER_LOG.max(2 * former.limit());
        former.with_limit(limit).ok().filter(|_| !is_too_long)
    }
}

/// `amount` × `times` / `over`, rounded up.
fn scaled(amount: u64, times: u64, over: u64) -> u64 {
    let product = u128::from(amount) * u128::from(times);
    product.div_ceil(over.into()).try_into().unwrap_or(u64::MAX)
}
