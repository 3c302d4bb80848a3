//! What keeps a change of limits from handing out fresh quota.
//!
//! Another algorithm or window is another counter. So for as long as the former counter could hold
//! what a key used, each request is charged to both. Which counter is the rule's own still depends
//! on its settings alone, so a process that reloaded agrees with one that restarted.

use std::sync::atomic::AtomicBool;

use foldhash::HashMap;
use tidegate_core::{Algorithm, Micros, Quota};

use crate::rules::{Limit, Limits, OWN, ScopeId, ScopesInUse};

/// How many former counters one scope keeps.
const MOST_FORMER: usize = 16;

/// Where a scope's keys were counted.
#[derive(Clone, Copy)]
pub(crate) enum Counted {
    Under(Quota),
    /// The scope had no quota of its own.
    InWiderScope,
}

impl Counted {
    fn quota(self) -> Option<Quota> {
        match self {
            Self::Under(quota) => Some(quota),
            Self::InWiderScope => None,
        }
    }
}

/// How a scope was limited until a reload.
#[derive(Clone, Copy)]
pub(crate) struct Former {
    pub(crate) counted: Counted,
    pub(crate) ended_at: Micros,
    /// When the last of its usage is spent.
    spent_at: Micros,
}

/// One rule's former limits, for the scopes whose counter a reload has changed.
#[derive(Default)]
pub(crate) struct History {
    by_scope: HashMap<ScopeId, Vec<Former>>,
    pub(crate) in_use: ScopesInUse,
    /// Until when a penalty may last that began before `block_for` was shortened.
    longer_penalties_until: Micros,
    /// When the last former counter holds nothing any longer.
    pub(crate) ends_at: Micros,
    /// Set by the first request after that, which spares the others the clock.
    pub(crate) has_ended: AtomicBool,
}

impl History {
    /// The history once `old` has given way to `new`. `from_code` has the other quotas seen.
    pub(crate) fn after_change(
        &self,
        [old, new]: [&Limits; 2],
        [blocked_for, block_for]: [Micros; 2],
        from_code: &[Quota],
        now: Micros,
    ) -> Self {
        let shortened = if block_for < blocked_for { now + blocked_for } else { 0 };
        let longer_penalties_until = self.longer_penalties_until.max(shortened);
        let blank = || Self { longer_penalties_until, ..Self::default() };
        let mut next = Self { in_use: old.in_use.clone(), ..blank() };
        for (&scope, formers) in &self.by_scope {
            let live = formers.iter().filter(|it| now < next.forgets_at(it.spent_at, block_for));
            let live = Vec::from_iter(live.copied());
            next.by_scope.extend((!live.is_empty()).then_some((scope, live)));
        }
        if !next.is_empty() {
            next.in_use.include(&self.in_use);
        }
        let before =
            Vec::from_iter(old.quotas().chain(next.quotas()).chain(from_code.iter().copied()));
        // As a rule all limits share one counter, however many overrides come and go.
        if before
            .iter()
            .copied()
            .chain(new.quotas())
            .any(|quota| kind(Some(quota)) != kind(new.own()))
        {
            let all_spent_at = before.iter().map(|quota| spent_at(quota, now)).max().unwrap_or(now);
            for scope in old.scopes().chain(new.scopes().filter(|&scope| old.get(scope).is_none()))
            {
                next.note_change(scope, [old.get(scope), new.get(scope)], all_spent_at, now);
            }
        }
        let spent_at = next.by_scope.values().flatten().map(|former| former.spent_at).max();
        spent_at.map_or_else(blank, |it| Self { ends_at: next.forgets_at(it, block_for), ..next })
    }

    /// When a counter whose usage is spent at `spent_at` can hold no penalty either, if the rule's
    /// is now `block_for`.
    pub(crate) fn forgets_at(&self, spent_at: Micros, block_for: Micros) -> Micros {
        self.longer_penalties_until.max(spent_at + block_for)
    }

    /// The most former counters that any scope has.
    pub(crate) fn most_formers(&self) -> usize {
        self.by_scope.values().map(Vec::len).max().unwrap_or(0)
    }

    /// Whether it says no more than a new rule's does.
    pub(crate) fn is_blank(&self) -> bool {
        self.is_empty() && self.longer_penalties_until == 0
    }

    fn note_change(
        &mut self,
        scope: ScopeId,
        [was, is]: [Option<&Limit>; 2],
        all_spent_at: Micros,
        now: Micros,
    ) {
        if was == is {
            return;
        }
        let ended_at = |limit: &Limit| limit.until.filter(|&until| until <= now);
        let in_force = |limit: Option<&Limit>| limit.filter(|it| ended_at(it).is_none())?.quota;
        if let Some(was @ &Limit { quota: Some(quota), .. }) = was
            && kind(Some(quota)) != kind(in_force(is))
        {
            let ended_at = ended_at(was).unwrap_or(now);
            self.remember(scope, Counted::Under(quota), ended_at, spent_at(&quota, ended_at));
        }
        if scope != OWN && in_force(was).is_none() {
            self.remember(scope, Counted::InWiderScope, now, all_spent_at);
        }
    }

    fn remember(&mut self, scope: ScopeId, counted: Counted, ended_at: Micros, spent_at: Micros) {
        let formers = self.by_scope.entry(scope).or_default();
        formers.retain(|former| kind(former.counted.quota()) != kind(counted.quota()));
        if formers.len() == MOST_FORMER {
            // The oldest has counted all that came after it, and the newest lasts longest.
            formers.remove(MOST_FORMER / 2);
        }
        formers.push(Former { counted, ended_at, spent_at });
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.by_scope.is_empty()
    }

    #[inline]
    pub(crate) fn of(&self, scope: ScopeId) -> &[Former] {
        self.by_scope.get(&scope).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn quotas(&self) -> impl Iterator<Item = Quota> {
        self.by_scope.values().flatten().filter_map(|former| former.counted.quota())
    }
}

fn kind(quota: Option<Quota>) -> Option<u64> {
    quota.map(|quota| quota.counter_kind())
}

/// When all that was charged under `quota` up to `ended_at` is spent.
pub(crate) fn spent_at(quota: &Quota, ended_at: Micros) -> Micros {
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
pub(crate) fn under_new_limit(former: Quota, current: Quota) -> Option<Quota> {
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
        former.with_limit(scale(current.limit())?.max(current.max_cost())).ok()
    }
}

/// `amount` × `times` / `over`, rounded up.
fn scaled(amount: u64, times: u64, over: u64) -> u64 {
    let product = u128::from(amount) * u128::from(times);
    product.div_ceil(over.into()).try_into().unwrap_or(u64::MAX)
}
