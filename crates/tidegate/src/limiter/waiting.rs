//! Waiting until a demand passes.

use std::time::Duration;

use tidegate_core::{Ask, CheckError, Micros, Op, Quota, Reading, StoreErrorKind, micros};
use tidegate_memory::WaitLine;

use super::{
    admission::Admission,
    decide::{Origin, conclude, decide_now},
    decision::Decision,
    error::Error,
};
use crate::{demand::Demand, runtime};

/// A waiter that finds the store's queue full asks again after this.
const OVERLOAD_PAUSE: Micros = 50_000;

const WAITER: Origin<'_> = Origin { is_waiting: true, ..Origin::DIRECT };

/// Why a waiter left its line without passing.
enum Exit {
    /// After a change of limits, it must join a line anew, or needs none.
    Moved,
    GaveUp(CheckError),
    Failed(Error),
}

impl From<CheckError> for Exit {
    fn from(error: CheckError) -> Self {
        Self::GaveUp(error)
    }
}

/// Stands in line until one demand is charged. `current` makes it under the rules in force, and
/// says when its override ends.
pub(super) async fn wait(
    current: impl Fn() -> Result<(Admission, Option<Micros>), Error>,
    longest: Option<Duration>,
) -> Result<Decision, Error> {
    let current = || {
        let (mut admission, changes_at) = current()?;
        admission.demands[0].ask.block_for = 0;
        Ok((admission, changes_at))
    };
    let (mut admission, mut changes_at) = current()?;
    if passes_at_once(&mut admission)? {
        return Ok(admission.decision());
    }
    let backend = admission.snapshot.backend.clone();
    let (time, is_remote) = (&backend.time, !admission.is_local());
    let give_up_at = longest.map(|longest| time.now().saturating_add(micros(longest)));
    while let Some(id) = line_of(&admission) {
        let longest = give_up_at.map(|at| Duration::from_micros(at.saturating_sub(time.now())));
        let Demand { ask, former, .. } = &admission.demands[0];
        // A receipt from before a reload knows only the former counter, and nudges that one's line.
        let misses_refunds = is_remote || !former.is_empty();
        let line = WaitLine { id, ask: *ask, longest, changes_at, is_remote, misses_refunds };
        let attempt = |op, ask: Ask| try_once(current(), line, op, ask.waited);
        match backend.waiters.wait(time, line, attempt).await {
            Ok(passed) => return Ok(passed.decision()),
            Err(Exit::Moved) => (admission, changes_at) = current()?,
            Err(Exit::GaveUp(error)) => return Err(give_up(current()?.0, error)),
            Err(Exit::Failed(error)) => return Err(error),
        }
    }
    admission.check(Op::Charge, &Origin::DIRECT).await
}

/// In memory, a waiter with nobody ahead of it joins a line only if it is refused.
fn passes_at_once(admission: &mut Admission) -> Result<bool, Error> {
    let has_no_line = |id| !admission.snapshot.backend.waiters.has_line(id);
    if !admission.is_local() || !line_of(admission).is_some_and(has_no_line) {
        return Ok(false);
    }
    decide_now(&admission.snapshot, &Op::Charge, &mut admission.demands, &WAITER)
}

/// The line to stand in, or `None` if waiting would change nothing.
fn line_of(Admission { snapshot, demands }: &Admission) -> Option<u64> {
    let demand = &demands[0];
    let can_wait = !demand.ask.shadow && !demand.is_hopeless() && demand.source.has_counter();
    can_wait.then(|| snapshot.rules[demand.rule].counter_id(demand))
}

/// One attempt from `line`. Its charge is given back if the waiter leaves while the store is
/// answering.
async fn try_once(
    attempt: Result<(Admission, Option<Micros>), Error>,
    line: WaitLine,
    op: Op,
    waited: Micros,
) -> Result<(Reading, Quota, Admission), Exit> {
    let (mut attempt, changes_at) = attempt.map_err(Exit::Failed)?;
    if line_of(&attempt) != Some(line.id) || changes_at != line.changes_at {
        return Err(Exit::Moved);
    }
    attempt.demands[0].ask.waited = waited;
    if op == Op::Peek {
        // The line works out the least wait from the counter's state, which former counters would blur.
        attempt.demands[0].former.clear();
    }
    let can_be_abandoned = op == Op::Charge && !attempt.is_local();
    let deciding = async move {
        let decided = attempt.decide(op, &WAITER).await;
        match decided.err() {
            None => {}
            Some(error) if is_overload(&error) => refuse_for(OVERLOAD_PAUSE, &mut attempt),
            Some(error) => return Err(error),
        }
        Ok(attempt)
    };
    let decided = match can_be_abandoned {
        true => runtime::or_if_abandoned(deciding, Admission::give_back).await,
        false => deciding.await,
    };
    let decided = decided.map_err(Exit::Failed)?;
    Ok((decided.demands[0].reading, decided.demands[0].ask.quota, decided))
}

fn is_overload(error: &Error) -> bool {
    error.store_error().is_some_and(|error| error.kind() == StoreErrorKind::Overloaded)
}

fn refuse_for(wait: Micros, admission: &mut Admission) {
    let now = admission.snapshot.backend.time.now();
    let blocked_until = now.saturating_add(wait.max(1));
    admission.demands[0].reading = Reading { ok: false, blocked_until, ..Reading::untouched(now) };
}

/// A waiter's attempts are not reported, so the hook and the metrics get this one refusal.
fn give_up(mut admission: Admission, error: CheckError) -> Error {
    if let CheckError::WaitTooLong { needed } = error {
        refuse_for(micros(needed), &mut admission);
        _ = conclude(&admission.snapshot, &Op::Charge, &admission.demands, Ok(()), &Origin::DIRECT);
    }
    Error::from(error).in_rule(&admission.snapshot, admission.demands[0].rule)
}
