//! Admitting a request that takes permits: its place in a queue, and a caller who leaves halfway.

use std::{pin::pin, sync::Arc};

use futures_util::future::{Either, select};
use tidegate_core::{ConfigError, Counter, Micros, Op, Reading, WHILE_HELD};
use tidegate_memory::Place;

use super::{
    admission::Admission,
    decide::{Origin, conclude, run},
    error::Error,
    permit::Permit,
    snapshot::Snapshot,
};
use crate::{
    demand::{Demand, Failure},
    rules::Queue,
    runtime,
};

/// Another process can free a permit unseen, so the head of a queue asks again this often.
const ASK_AGAIN_AFTER: Micros = 100_000;

/// Charges `demands`, some of which take permits. `None` is a refusal.
pub(super) async fn admit(
    snapshot: &Arc<Snapshot>,
    demands: &mut [Demand],
    origin: &Origin<'_>,
) -> Result<Option<Permit>, Error> {
    let charged = charge_in_turn(snapshot, demands).await;
    let (permit, ran) = charged.map_or_else(|failure| (None, Err(failure)), |it| (it, Ok(())));
    conclude(snapshot, &Op::Charge, demands, ran, origin).map(|_| permit)
}

/// Fails if `demand` is for permits, which a call that returns none would free at once.
#[inline(always)]
pub(super) fn refuse_permits(snapshot: &Snapshot, demand: &Demand) -> Result<(), Error> {
    #[cold]
    fn error(rule: &str) -> Error {
        let reason = "this call has no permit to return; use `hold`, a guard or a layer";
        ConfigError::new("in_flight", reason).in_rule(rule).into()
    }
    if demand.ask.quota.is_in_flight() {
        Err(error(&snapshot.policy(demand.rule).name))
    } else {
        Ok(())
    }
}

/// The queue in which `demand` may wait, and the name of its counter.
fn queue_of(snapshot: &Snapshot, demand: &Demand) -> Option<(Queue, u64)> {
    let rule = &snapshot.rules[demand.rule];
    let can_wait = || demand.takes_permits() && !demand.ask.shadow && !demand.is_hopeless();
    rule.policy.queue.filter(|_| can_wait()).map(|queue| (queue, rule.counter_id(demand)))
}

/// A request's place in the queue of one of its demands.
struct Queued<'a> {
    demand: usize,
    place: Place<'a>,
    give_up_at: Micros,
}

async fn charge_in_turn(
    snapshot: &Arc<Snapshot>,
    demands: &mut [Demand],
) -> Result<Option<Permit>, Failure> {
    let (time, waiters) = (&snapshot.backend.time, &snapshot.backend.waiters);
    let arrived = time.now();
    let join = |demands: &[Demand], demand: usize| {
        let (queue, id) = queue_of(snapshot, &demands[demand])?;
        let place = waiters.join_unless_full(id, queue.length)?;
        Some(Queued { demand, place, give_up_at: arrived + queue.wait })
    };
    // The first demand that was refused, if waiting can help all that were.
    let worth_waiting_for = |demands: &[Demand]| {
        let can_wait = |demand: &Demand| demand.admits() || queue_of(snapshot, demand).is_some();
        demands.iter().position(|demand| !demand.admits()).filter(|_| demands.iter().all(can_wait))
    };

    let mut queued = None;
    let has_line = |demand| queue_of(snapshot, demand).is_some_and(|(_, id)| waiters.has_line(id));
    if let Some(demand) = demands.iter().position(has_line) {
        let Some(joined) = join(demands, demand) else {
            return refuse_as_full(snapshot, demands, demand).await.map(|()| None);
        };
        let mut may_pass = true;
        if demands.len() > 1 {
            run(snapshot, Op::Peek, demands).await?;
            may_pass = demands.iter().all(Demand::admits) || worth_waiting_for(demands).is_some();
        }
        queued = may_pass.then_some(joined);
    }

    loop {
        if let Some(Queued { demand, place, give_up_at }) = &queued
            && let Either::Right(_) =
                select(pin!(place.turn()), time.sleep_until(*give_up_at)).await
        {
            return refuse_as_full(snapshot, demands, *demand).await.map(|()| None);
        }
        if let Some(permit) = charge(snapshot, demands).await? {
            return Ok(Some(permit));
        }
        let Some(refused) = worth_waiting_for(demands) else { return Ok(None) };
        match queued.as_ref().filter(|queued| queued.demand == refused) {
            Some(Queued { give_up_at, .. }) if time.now() >= *give_up_at => return Ok(None),
            Some(Queued { place, give_up_at, .. }) => {
                let ask_at = (time.now() + ASK_AGAIN_AFTER).min(*give_up_at);
                select(pin!(place.nudged()), time.sleep_until(ask_at)).await;
            }
            // At the head it asks again at once, since a permit freed before it joined woke nobody.
            None => match join(demands, refused).filter(|it| time.now() < it.give_up_at) {
                None => return Ok(None),
                joined => queued = joined,
            },
        }
    }
}

/// Answers that all permits of the demand at `full` are taken. The other demands are read only if
/// that takes no call to a shared store.
async fn refuse_as_full(
    snapshot: &Snapshot,
    demands: &mut [Demand],
    full: usize,
) -> Result<(), Failure> {
    let now = snapshot.backend.time.now();
    for demand in &mut *demands {
        demand.mark_unread(now);
    }
    if snapshot.backend.remote.is_none() && demands.len() > 1 {
        run(snapshot, Op::Peek, demands).await?;
    }
    let all_taken = Counter { spent_at: WHILE_HELD, first: u32::MAX, second: 0 };
    demands[full].reading = Reading::of_counter(all_taken, false, now);
    Ok(())
}

/// One attempt. A permit that this process has dropped counts as free, even if its release has yet
/// to reach the store.
async fn charge(
    snapshot: &Arc<Snapshot>,
    demands: &mut [Demand],
) -> Result<Option<Permit>, Failure> {
    let mut releases = Vec::new();
    for (place, demand) in demands.iter().enumerate().filter(|(_, it)| it.takes_permits()) {
        let id = snapshot.rules[demand.rule].counter_id(demand);
        releases.push((place, snapshot.backend.releases.of(id)));
    }
    charge_or_give_back(snapshot, demands).await?;
    releases.retain(|(place, releases)| !demands[*place].reading.ok && !releases.is_empty());
    if !releases.is_empty() && !demands.iter().all(Demand::admits) {
        for release in releases.iter().flat_map(|(_, releases)| releases) {
            release.done().await;
        }
        charge_or_give_back(snapshot, demands).await?;
    }
    Ok(demands.iter().all(Demand::admits).then(|| Permit::granted(snapshot, demands)))
}

/// Charges `demands`. If the caller leaves while the store is answering, what it grants goes back.
async fn charge_or_give_back(
    snapshot: &Arc<Snapshot>,
    demands: &mut [Demand],
) -> Result<(), Failure> {
    if snapshot.backend.remote.is_none() {
        return run(snapshot, Op::Charge, demands).await;
    }
    let mut attempt =
        Admission { snapshot: snapshot.clone(), demands: demands.iter().cloned().collect() };
    let charging = async move {
        run(&attempt.snapshot, Op::Charge, &mut attempt.demands).await.map(|()| attempt)
    };
    let answered = runtime::or_if_abandoned(charging, Admission::give_back);
    demands.swap_with_slice(&mut answered.await?.demands);
    Ok(())
}
