//! Standing in line: a caller's wait for quota, and a request's queue for a permit.

use std::time::Duration;

use tidegate_core::{
    Ask, CheckError, Counter, Micros, Op, Quota, Reading, StoreErrorKind, WHILE_HELD, micros,
};
use tidegate_memory::WaitLine;

use super::{
    admission::{Admission, Asker},
    decision::Decision,
    error::Error,
};
use crate::{
    cause::Cause,
    charge::{Demand, Failure, Source, by_rule},
    standing::Standing,
};

/// A waiter that finds the store's queue full asks again after this.
const OVERLOAD_PAUSE: Micros = 50_000;

/// Waits until the one query that `current` makes under the rules in force is charged.
pub(super) async fn wait(
    current: impl Fn() -> Result<Admission, Error> + Sync,
    longest: Option<Duration>,
) -> Result<Decision, Error> {
    let current = || {
        let mut admission = current()?;
        admission.refuse_permits()?;
        admission.demands.iter_mut().for_each(|demand| demand.charge.ask.block_for = 0);
        Ok(admission)
    };
    let mut admission = current()?;
    let waiter = Waiter {
        current: &current,
        arrived: admission.snapshot.backend.time.now(),
        longest,
        is_caller: true,
    };
    match waiter.charge_in_turn(&mut admission).await {
        Ok(()) => admission.conclude(Op::Charge, Ok(())),
        Err(Exit::Failed(failure)) => admission.conclude(Op::Charge, Err(failure)),
        Err(Exit::Invalid(error)) => Err(error),
        Err(Exit::GaveUp(error, _)) => {
            // The attempts are not reported, so the hook and the metrics get this one refusal.
            if let CheckError::WaitTooLong { needed } = error {
                refuse_for(micros(needed), &mut admission);
                _ = admission.report(Op::Charge, Ok(()), Asker::default());
            }
            Err(Error::from(error).in_rule(&admission.snapshot, admission.demands[0].charge.rule))
        }
    }
}

/// Charges `admission`, after a wait in the queue of a rule whose permits are all taken.
pub(super) async fn queue(admission: &mut Admission) -> Result<(), Failure> {
    let (first, now) = (admission.clone(), admission.snapshot.backend.time.now());
    let waiter =
        Waiter { current: &|| Ok(first.clone()), arrived: now, longest: None, is_caller: false };
    let full = match waiter.charge_in_turn(admission).await {
        Ok(()) | Err(Exit::Invalid(_)) => return Ok(()),
        Err(Exit::Failed(failure)) => return Err(failure),
        Err(Exit::GaveUp(_, line)) => line,
    };
    // The other rules are read only if that takes no call to a shared store.
    *admission = first.clone();
    if admission.is_local(Op::Charge) {
        admission.decide_now(Op::Peek)?;
    }
    let Admission { snapshot, demands } = admission;
    let all_taken = Counter { spent_at: WHILE_HELD, first: u32::MAX, second: 0 };
    for demand in demands.iter_mut().filter(|demand| snapshot.counter_id(demand) == full) {
        demand.charge.reading = Reading::of_counter(all_taken, false, snapshot.backend.time.now());
        demand.charge.source = Source::Memory;
    }
    Ok(())
}

struct Waiter<'a> {
    /// Makes the demands afresh for each attempt.
    current: &'a (dyn Fn() -> Result<Admission, Error> + Sync),
    arrived: Micros,
    longest: Option<Duration>,
    /// A caller waits under any rule. A request waits only where its rule has a queue.
    is_caller: bool,
}

/// Why a waiter has no answer.
enum Exit {
    /// With the id of the line that it left.
    GaveUp(CheckError, u64),
    Failed(Failure),
    /// A reload has made its query an error.
    Invalid(Error),
}

/// Why a waiter left one line without passing.
enum Left {
    /// With demands for which this is the wrong line, as after a change of limits.
    Moved(Box<Admission>),
    GaveUp(CheckError),
    Exit(Exit),
}

impl From<CheckError> for Left {
    fn from(error: CheckError) -> Self {
        Self::GaveUp(error)
    }
}

impl Waiter<'_> {
    /// Leaves in `admission` a charge, or a refusal that no wait would change.
    async fn charge_in_turn(&self, admission: &mut Admission) -> Result<(), Exit> {
        let backend = admission.snapshot.backend.clone();
        loop {
            let is_unread = admission
                .charges()
                .all(|charge| matches!(charge.source, Source::Unread | Source::Exempt));
            // On a shared store callers always stand in line, which keeps their order.
            let must_join = |line: &WaitLine| line.is_remote || backend.waiters.has_line(line.id);
            let line = match is_unread {
                true => by_rule(&admission.demands)
                    .filter_map(|it| self.line(admission, it))
                    .find(must_join),
                false => self.line_after_refusal(admission),
            };
            let Some(line) = line else {
                if is_unread {
                    admission.decide(Op::Charge).await.map_err(Exit::Failed)?;
                }
                match self.line_after_refusal(admission) {
                    Some(_) => continue,
                    None => return Ok(()),
                }
            };
            let attempt = |op, ask: Ask| self.attempt(line, op, ask.waited);
            *admission = match backend.waiters.wait(&backend.time, line, attempt).await {
                Ok(passed) => passed,
                Err(Left::Moved(moved)) => *moved,
                Err(Left::GaveUp(error)) => return Err(Exit::GaveUp(error, line.id)),
                Err(Left::Exit(exit)) => return Err(exit),
            };
        }
    }

    /// The line for one rule's `demands`, unless the waiter may not wait there, or to no end.
    fn line(&self, admission: &Admission, demands: &[Demand]) -> Option<WaitLine> {
        let (Admission { snapshot, .. }, own) = (admission, &demands[0].charge);
        let queue = snapshot.policy(own.rule).queue.filter(|_| own.takes_permits());
        let can_pass = admission.charges().all(|charge| charge.ask.shadow || !charge.is_hopeless());
        if !(self.is_caller || queue.is_some())
            || own.ask.shadow
            || !own.needs_counter(Op::Charge)
            || !can_pass
        {
            return None;
        }
        let longest = queue.map(|queue| queue.wait).or(self.longest.map(micros));
        let ends = demands.iter().map(|demand| demand.charge.until).filter(|&until| until > 0);
        Some(WaitLine {
            id: snapshot.counter_id(&demands[0]),
            ask: own.ask,
            most_waiting: queue.map(|queue| queue.length),
            give_up_at: longest.map(|longest| self.arrived.saturating_add(longest)),
            changes_at: ends.min().filter(|&until| self.is_caller && until < Micros::MAX),
            is_remote: self.is_caller && !admission.is_local(Op::Charge),
            // A receipt from before a reload knows only the former counter, and nudges that line.
            misses_refunds: !admission.is_local(Op::Charge) || demands.len() > 1,
        })
    }

    /// The line of the first rule that refused, if the waiter may wait under all that did.
    fn line_after_refusal(&self, admission: &Admission) -> Option<WaitLine> {
        let refused =
            by_rule(&admission.demands).filter(|it| it.iter().any(|it| !it.charge.admits()));
        refused
            .map(|demands| self.line(admission, demands))
            .reduce(|first, next| next.and(first))?
    }

    /// One attempt from `line`. Gives the tightest reading and its quota too.
    async fn attempt(
        &self,
        line: WaitLine,
        op: Op,
        waited: Micros,
    ) -> Result<(Reading, Quota, Admission), Left> {
        let mut admission = (self.current)().map_err(|error| Left::Exit(Exit::Invalid(error)))?;
        let is_this = |other: WaitLine| (other.id, other.changes_at) == (line.id, line.changes_at);
        if !by_rule(&admission.demands).any(|it| self.line(&admission, it).is_some_and(is_this)) {
            return Err(Left::Moved(admission.into()));
        }
        admission.demands.iter_mut().for_each(|demand| demand.charge.ask.waited = waited);
        if op == Op::Peek && self.is_caller {
            // The line works out the least wait from one counter's state.
            admission.demands.truncate(1);
        }
        // A peek tells a queued request only whether another rule would refuse it.
        if op == Op::Charge || self.is_caller || admission.demands.len() > 1 {
            match admission.decide(op).await {
                Err((_, Cause::Store(error)))
                    if self.is_caller && error.kind() == StoreErrorKind::Overloaded =>
                {
                    refuse_for(OVERLOAD_PAUSE, &mut admission);
                }
                decided => decided.map_err(|failure| Left::Exit(Exit::Failed(failure)))?,
            }
        }
        let next = self.line_after_refusal(&admission);
        if !admission.admits() && next.is_none_or(|next| op == Op::Charge && next.id != line.id) {
            return Err(Left::Moved(admission.into()));
        }
        let charge = Standing::tightest(&admission.demands).1.charge;
        Ok((Reading { ok: admission.admits(), ..charge.reading }, charge.ask.quota, admission))
    }
}

fn refuse_for(wait: Micros, admission: &mut Admission) {
    let now = admission.snapshot.backend.time.now();
    let blocked_until = now.saturating_add(wait.max(1));
    admission.demands.truncate(1);
    admission.demands[0].charge.reading =
        Reading { ok: false, blocked_until, ..Reading::untouched(now) };
}
