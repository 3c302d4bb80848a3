//! The numbers that a client is told.

use std::cmp::Reverse;

use tidegate_core::{Micros, Quota, Reading};
use tidegate_memory::in_wall_time;

use crate::{
    charge::{Charge, Demand, Source},
    rules::{Access, Origin},
};

/// Where a key stands under one rule, worked out from a decided charge. Times are the wall clock's.
#[derive(Clone, Copy)]
pub(crate) struct Standing {
    /// The rule's index in its snapshot.
    pub(crate) rule: usize,
    pub(crate) quota: Quota,
    pub(crate) limit: u32,
    pub(crate) remaining: u32,
    pub(crate) used: u64,
    /// The end of the key's penalty, or 0.
    pub(crate) blocked_until: Micros,
    pub(crate) access: Access,
    pub(crate) origin: Origin,
    pub(crate) speaker: u32,
    pub(crate) now: Micros,
    pub(crate) reset_at: Micros,
    /// Until the same request passes, or for one that passed, until one more can.
    pub(crate) wait: Micros,
    pub(crate) has_room: bool,
    pub(crate) is_shadow: bool,
    /// Whether the numbers bind the client: not under a shadow rule, nor if nothing counted it.
    pub(crate) is_enforced: bool,
    pub(crate) is_degraded: bool,
    /// Whether no wait would let the request pass.
    pub(crate) is_hopeless: bool,
    /// Of two with equal waits, the higher rank is the one to tell the client of.
    rank: u8,
}

impl Standing {
    #[inline(always)]
    pub(crate) fn of(charge: &Charge) -> Self {
        let Charge { rule, quota, ask, reading, .. } = charge;
        // A cost that can never fit has no time to wait for.
        let cost = if ask.cost > quota.max_cost() { 0 } else { ask.cost };
        let outcome = reading.outcome(&ask.quota, cost);
        let outcome =
            in_wall_time(if quota.is_in_flight() { outcome.of_permits() } else { outcome });
        let (limit, remaining) = match charge.access {
            Access::Counted => (quota.max_cost(), outcome.remaining().min(quota.max_cost())),
            Access::Closed => (0, 0),
            Access::Unlimited => (u32::MAX, u32::MAX),
        };
        let penalty = reading.blocked_until.saturating_sub(reading.now);
        let is_enforced =
            !ask.shadow && !matches!(charge.source, Source::Uncounted | Source::Exempt);
        // Permits have no headers unless they refuse, so any other rule that binds comes first.
        let (mut wait, mut rank) = (
            outcome.wait_micros(),
            if is_enforced { 3 - u8::from(quota.is_in_flight()) } else { 1 },
        );
        if charge.is_former {
            // A former counter stops counting at its end, and only a penalty outlasts that.
            let Reading { now, blocked_until, .. } = *reading;
            wait = wait.min(charge.until.max(blocked_until).saturating_sub(now).max(1));
            rank = if charge.until <= now && reading.ok { 0 } else { rank };
        }
        Self {
            rule: *rule,
            quota: *quota,
            limit,
            remaining,
            used: reading.used(&ask.quota),
            blocked_until: if penalty > 0 { outcome.now_micros() + penalty } else { 0 },
            access: charge.access,
            origin: charge.origin,
            speaker: charge.speaker,
            now: outcome.now_micros(),
            reset_at: outcome.reset_micros(),
            wait,
            has_room: charge.has_room(),
            is_shadow: ask.shadow,
            is_enforced,
            is_degraded: charge.is_degraded(),
            is_hopeless: charge.is_hopeless(),
            rank,
        }
    }

    /// The standing under the tightest of `demands`, and that demand. There must be one.
    #[inline(always)]
    pub(crate) fn tightest(demands: &[Demand]) -> (Self, &Demand) {
        let mut best = (Self::of(&demands[0].charge), &demands[0]);
        for demand in &demands[1..] {
            let standing = Self::of(&demand.charge);
            if standing.is_tighter_than(&best.0) {
                best = (standing, demand);
            }
        }
        best
    }

    /// Whether this is the one to tell the client of: by the longer wait, or else by less left.
    #[inline]
    pub(crate) fn is_tighter_than(&self, other: &Self) -> bool {
        let tightness = |it: &Self| {
            let wait = (!it.admits()).then(|| it.retry_after().unwrap_or(Micros::MAX));
            (wait, it.rank, !it.has_room, Reverse(it.remaining), it.reset_at)
        };
        tightness(self) > tightness(other)
    }

    /// Whether the request may pass: there was room, or the rule is a shadow.
    #[inline]
    pub(crate) fn admits(&self) -> bool {
        self.has_room || self.is_shadow
    }

    /// For a refusal, the least wait after which the same request passes, if any does.
    #[inline]
    pub(crate) fn retry_after(&self) -> Option<Micros> {
        (!self.admits() && !self.is_hopeless).then_some(self.wait)
    }
}
