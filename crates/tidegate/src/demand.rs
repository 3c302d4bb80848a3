//! What one rule asks of one key's counter, and its answer.

use tidegate_core::{Ask, Key, LogSummary, Micros, Outcome, Quota, Reading, Usage};

use crate::{
    cause::Cause,
    standing::{Source, Standing},
};

/// What one rule asks of one key's counter and, once it has run, the answer.
#[derive(Clone)]
pub(crate) struct Demand {
    /// The rule's index in the snapshot that this demand belongs to.
    pub(crate) rule: usize,
    pub(crate) key: Key,
    pub(crate) ask: Ask,
    pub(crate) reading: Reading,
    pub(crate) source: Source,
    pub(crate) is_overridden: bool,
    /// Whether its key or quota stands in for one whose look-up ran out of time.
    pub(crate) is_stand_in: bool,
    /// The counters that the key had before a change of limits, while they may hold anything.
    pub(crate) former: Vec<FormerCounter>,
}

#[derive(Clone)]
pub(crate) struct FormerCounter {
    pub(crate) quota: Quota,
    /// If not, its usage is spent or cannot be counted further, and only a penalty is looked for.
    pub(crate) is_charged: bool,
    /// How much longer it is charged. Only a penalty can make a client wait past that.
    pub(crate) charged_for: Micros,
    pub(crate) reading: Reading,
}

impl Demand {
    /// A demand is put in its place blank and filled in there, since moving one that was just
    /// written costs as much as deciding it.
    pub(crate) const BLANK: Self = Self {
        rule: 0,
        key: Key::EMPTY,
        ask: Ask::new(Quota::PLACEHOLDER, 0),
        reading: Reading::untouched(0),
        source: Source::Memory,
        is_overridden: false,
        is_stand_in: false,
        former: Vec::new(),
    };

    #[inline(always)]
    pub(crate) fn standing(&self) -> Standing {
        let &Self {
            rule, ask: Ask { quota, cost, shadow, .. }, reading, source, is_stand_in, ..
        } = self;
        Standing { rule, quota, cost, reading, source, is_shadow: shadow, is_stand_in }
    }

    pub(crate) fn outcome(&self) -> Outcome {
        self.standing().outcome()
    }

    #[inline(always)]
    pub(crate) fn takes_permits(&self) -> bool {
        self.ask.quota.is_in_flight() && self.ask.cost > 0
    }

    #[inline(always)]
    pub(crate) fn admits(&self) -> bool {
        self.standing().admits()
    }

    #[inline(always)]
    pub(crate) fn is_too_costly(&self) -> bool {
        self.standing().is_too_costly()
    }

    pub(crate) fn is_hopeless(&self) -> bool {
        self.standing().is_hopeless()
    }

    /// Stands in for a reading of the counter: nothing is used, so it admits whatever can ever fit.
    pub(crate) fn mark_unread(&mut self, now: Micros) {
        self.reading = Reading { ok: !self.is_hopeless(), ..Reading::untouched(now) };
    }

    /// The same demand on one counter alone.
    pub(crate) fn on_counter(&self, quota: Quota, cost: u32) -> Self {
        let ask = Ask { quota, cost, ..self.ask };
        Self { key: self.key.clone(), ask, former: Vec::new(), ..*self }
    }

    /// One demand of `cost` for each counter that this one is charged to, its own first.
    pub(crate) fn counters(&self, cost: u32) -> impl Iterator<Item = Self> {
        let former = self.former.iter().filter(|former| former.is_charged).map(|it| it.quota);
        let quotas = self.source.has_counter().then_some(self.ask.quota).into_iter().chain(former);
        quotas.map(move |quota| self.on_counter(quota, cost))
    }

    /// Takes the answers to [`Demand::counters`], and keeps the tightest.
    pub(crate) fn take_answers(&mut self, answers: &mut impl Iterator<Item = Self>) {
        let Some(own) = self.source.has_counter().then(|| answers.next()).flatten() else { return };
        self.reading = Reading { ok: self.reading.ok && own.reading.ok, ..own.reading };
        self.source = own.source;
        for (former, answer) in self.former.iter_mut().filter(|it| it.is_charged).zip(answers) {
            former.reading = answer.reading;
        }
        self.tighten_by_former();
    }

    /// Restates the reading as a summary that shows no more room, and no shorter wait, than any
    /// former counter does while it counts.
    pub(crate) fn tighten_by_former(&mut self) {
        let Ask { quota, cost, .. } = self.ask;
        for former in self.former.iter().filter(|former| former.is_charged || !former.reading.ok) {
            let (own, other) = (self.outcome(), former.reading.outcome(&former.quota, cost));
            if former.reading.ok && other.remaining() >= own.remaining() {
                continue;
            }
            let wait = |it: Outcome| if it.is_allowed() { 0 } else { it.wait_micros() };
            let penalty = former.reading.blocked_until.saturating_sub(former.reading.now);
            let former_wait = wait(other).min(former.charged_for.max(penalty));
            let summary = LogSummary {
                used: quota.max_cost() - own.remaining().min(other.remaining()),
                frees_at: other.reset_micros(),
                fits_at: self.reading.now + wait(own).max(former_wait),
                empty_at: self.reading.stamp(&quota),
            };
            let ok = self.reading.ok && former.reading.ok;
            self.reading = Reading { ok, usage: Usage::Log(summary), ..self.reading };
        }
    }

    /// The demand to tell the client of. There must be one.
    #[inline(always)]
    pub(crate) fn tightest(demands: &[Self]) -> &Self {
        #[inline(never)]
        fn of_several(demands: &[Demand]) -> &Demand {
            let (mut tightest, mut greatest) = (&demands[0], None);
            for demand in demands {
                let tightness = Some(demand.standing().tightness());
                if tightness > greatest {
                    (tightest, greatest) = (demand, tightness);
                }
            }
            tightest
        }
        match demands {
            [one] => one,
            several => of_several(several),
        }
    }
}

/// The index of the rule that could not be decided, and why.
pub(crate) type Failure = (usize, Cause);
