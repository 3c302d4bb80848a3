//! Where a key stands under one rule.

use std::cmp::Reverse;

use tidegate_core::{Micros, Outcome, Quota, Reading};
use tidegate_memory::in_wall_time;

/// A demand's answer, without its key. The numbers are worked out when they are asked for, since
/// many callers want only a yes or a no.
#[derive(Clone, Copy)]
pub(crate) struct Standing {
    /// The rule's index in its snapshot.
    pub(crate) rule: usize,
    pub(crate) quota: Quota,
    pub(crate) cost: u32,
    pub(crate) reading: Reading,
    pub(crate) source: Source,
    pub(crate) is_shadow: bool,
    /// Whether its key or quota stands in for one whose look-up ran out of time.
    pub(crate) is_stand_in: bool,
}

impl Standing {
    /// The outcome, on the clock that made the reading.
    #[inline(always)]
    pub(crate) fn outcome(&self) -> Outcome {
        // A cost that can never fit has no time to wait for.
        let cost = if self.cost > self.quota.max_cost() { 0 } else { self.cost };
        let outcome = self.reading.outcome(&self.quota, cost);
        if self.quota.is_in_flight() { outcome.of_permits() } else { outcome }
    }

    /// The outcome with its times as a client is told them.
    #[inline(always)]
    pub(crate) fn outcome_for_client(&self) -> Outcome {
        in_wall_time(self.outcome())
    }

    /// The capacity. A closed rule's quota only names its algorithm and window.
    #[inline(always)]
    pub(crate) fn limit(&self) -> u32 {
        if self.source == Source::Closed { 0 } else { self.quota.max_cost() }
    }

    /// Whether the request may pass: there was room, or the rule is a shadow.
    #[inline(always)]
    pub(crate) fn admits(&self) -> bool {
        self.reading.ok || self.is_shadow
    }

    /// Whether the numbers bind the client: not under a shadow rule, nor if nothing counted it.
    #[inline(always)]
    pub(crate) fn is_enforced(&self) -> bool {
        !self.is_shadow && !matches!(self.source, Source::Uncounted | Source::Disabled)
    }

    /// Whether the store had failed, or a look-up had run out of time.
    #[inline(always)]
    pub(crate) fn is_degraded(&self) -> bool {
        matches!(self.source, Source::Fallback | Source::Uncounted) || self.is_stand_in
    }

    #[inline(always)]
    pub(crate) fn is_too_costly(&self) -> bool {
        self.cost > self.quota.max_cost() && self.source.has_counter()
    }

    /// Whether no wait would let the request pass.
    #[inline(always)]
    pub(crate) fn is_hopeless(&self) -> bool {
        self.is_too_costly() || (self.source == Source::Closed && self.cost > 0)
    }

    /// For a refusal, the least wait after which the same request passes, if any does.
    pub(crate) fn wait(&self) -> Option<Micros> {
        (!self.admits() && !self.is_hopeless()).then(|| self.outcome().wait_micros())
    }

    /// Orders answers, so that the greatest is the one to tell the client: the longest wait, or
    /// else the least left.
    #[inline(always)]
    pub(crate) fn tightness(&self) -> impl Ord + Copy + use<> {
        let outcome = self.outcome();
        let wait = (!self.admits()).then(|| (self.is_hopeless(), outcome.wait_micros()));
        let remaining = outcome.remaining().min(self.limit());
        // Permits have no headers unless they refuse, so any other rule that binds comes first.
        let rank = if self.is_enforced() { 2 - u8::from(self.quota.is_in_flight()) } else { 0 };
        (wait, rank, Reverse(remaining), outcome.reset_micros())
    }
}

/// Where a demand was decided, and so where its refund must go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Memory,
    Store,
    /// Refused from what the store last said, with no call to it.
    Remembered,
    /// In memory, because the store failed.
    Fallback,
    /// Nowhere, because the store failed.
    Uncounted,
    /// Nowhere, because the limit is 0.
    Closed,
    /// Nowhere, because the rule is not enabled, or exempts the client that asks for its status.
    Disabled,
}

impl Source {
    #[inline(always)]
    pub(crate) fn has_counter(self) -> bool {
        !matches!(self, Self::Closed | Self::Disabled)
    }
}
