//! What one rule asks of one counter, and the answer.

use smallvec::SmallVec;
use tidegate_core::{Ask, Key, Micros, Op, Quota, Reading};

use crate::{
    cause::Cause,
    rules::{Access, Origin},
};

/// Spends its ask's cost whether that fits or not.
pub(crate) const SPEND: Op = Op::Settle { charged: 0, stamp: 0 };

/// A charge, and the key whose counter it is for.
#[derive(Clone)]
pub(crate) struct Demand {
    pub(crate) key: Key,
    pub(crate) charge: Charge,
}

/// The demands of one request. A rule's own demand is followed by those on its former counters.
pub(crate) type Demands = SmallVec<[Demand; 1]>;

/// The index of the rule that could not be decided, and why.
pub(crate) type Failure = (usize, Cause);

/// A cost under one rule and, once it is decided, its counter's reading.
#[derive(Clone, Copy)]
pub(crate) struct Charge {
    /// The rule's index in its snapshot.
    pub(crate) rule: usize,
    /// The quota in force. On a former counter, the ask has another.
    pub(crate) quota: Quota,
    pub(crate) ask: Ask,
    /// When the ask's quota stops applying: the end of an override, or of a former counter.
    pub(crate) until: Micros,
    pub(crate) reading: Reading,
    pub(crate) source: Source,
    /// Unless the limit counts, the quota only names the key's counter.
    pub(crate) access: Access,
    pub(crate) origin: Origin,
    /// Whose message a refusal has; see [`Limits::message`](crate::rules::Limits::message).
    pub(crate) speaker: u32,
    /// Whether this is the counter that the key had before a change of limits.
    pub(crate) is_former: bool,
    /// Whether its key or quota stands in for one whose look-up ran out of time.
    pub(crate) is_stand_in: bool,
}

/// Where a charge was decided, and so where its refund must go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// Nowhere yet, or the request was refused with no need to read this counter.
    Unread,
    Memory,
    Store,
    /// Refused from what the store last said, with no call to it.
    Remembered,
    /// In memory, because the store failed.
    Fallback,
    /// Nowhere, because the store failed and the rule allows all.
    Uncounted,
    /// Nowhere, because the rule is off or exempts the key.
    Exempt,
}

impl Charge {
    /// An undecided charge of `ask`.
    #[inline]
    pub(crate) fn new(rule: usize, ask: Ask) -> Self {
        Self {
            rule,
            quota: ask.quota,
            ask,
            until: Micros::MAX,
            reading: Reading::untouched(0),
            source: Source::Unread,
            access: Access::Counted,
            origin: Origin::Rule,
            speaker: 0,
            is_former: false,
            is_stand_in: false,
        }
    }

    /// Lets the charge pass with no counter.
    pub(crate) fn exempt(&mut self, now: Micros) {
        (self.ask.cost, self.reading, self.source) = (0, Reading::untouched(now), Source::Exempt);
    }

    /// The operation that corrects this decided charge to another cost.
    pub(crate) fn settlement(&self) -> Op {
        Op::Settle { charged: self.ask.cost, stamp: self.reading.stamp(&self.ask.quota) }
    }

    /// Whether `op` goes to the counter. A limit of 0 refuses a charge with no look at it.
    #[inline]
    pub(crate) fn needs_counter(&self, op: Op) -> bool {
        self.source != Source::Exempt && (self.access == Access::Counted || op != Op::Charge)
    }

    /// Whether the limit is 0.
    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        self.access == Access::Closed && self.source != Source::Exempt
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.reading.ok && !self.is_closed()
    }

    #[inline]
    pub(crate) fn takes_permits(&self) -> bool {
        self.quota.is_in_flight() && self.ask.cost > 0
    }

    /// Whether the request may pass: there was room, or the rule is a shadow.
    #[inline]
    pub(crate) fn admits(&self) -> bool {
        self.has_room() || self.ask.shadow
    }

    #[inline]
    pub(crate) fn is_too_costly(&self) -> bool {
        self.ask.cost > self.quota.max_cost() && self.access == Access::Counted
    }

    /// Whether no wait would let the request pass.
    #[inline]
    pub(crate) fn is_hopeless(&self) -> bool {
        self.is_too_costly() || self.is_closed()
    }

    /// Whether the store had failed, or a look-up had run out of time.
    #[inline]
    pub(crate) fn is_degraded(&self) -> bool {
        matches!(self.source, Source::Fallback | Source::Uncounted) || self.is_stand_in
    }
}

/// The demands of each rule and key: its own, and those on its former counters.
pub(crate) fn by_rule(demands: &[Demand]) -> impl Iterator<Item = &[Demand]> {
    demands.chunk_by(|_, next| next.charge.is_former)
}
