//! The one operation behind every way of asking: decide a list of demands together.

use std::{net::IpAddr, slice, sync::Arc};

use futures_util::FutureExt;
use http::request::Parts;
use tidegate_core::{Op, Reading};

use super::{decision::Decision, error::Error, hook::Refusal, snapshot::Snapshot};
use crate::{
    active_rule::run_in_memory,
    demand::{Demand, Failure},
    standing::Source,
    telemetry::Verdict,
};

/// Who is asking.
#[derive(Clone, Copy)]
pub(crate) struct Origin<'a> {
    /// The layer's request, for the refusal hook.
    pub(crate) request: Option<&'a Parts>,
    pub(crate) client: Option<&'a IpAddr>,
    /// A waiter will ask again, so its refusals are not reported.
    pub(crate) is_waiting: bool,
}

impl Origin<'_> {
    /// A direct call, which has no request.
    pub(crate) const DIRECT: Self = Self { request: None, client: None, is_waiting: false };
}

/// Charges or peeks at all of `demands`, and says whether their request is admitted.
pub(super) async fn decide(
    snapshot: &Arc<Snapshot>,
    op: Op,
    demands: &mut [Demand],
    origin: &Origin<'_>,
) -> Result<bool, Error> {
    let ran = run(snapshot, op, demands).await;
    conclude(snapshot, &op, demands, ran, origin)
}

/// Gets each demand its answer, for [`conclude`] to report.
pub(super) async fn run(
    snapshot: &Snapshot,
    op: Op,
    demands: &mut [Demand],
) -> Result<(), Failure> {
    match demands.iter().all(is_ordinary) {
        true => snapshot.run(op, demands).await,
        false => Box::pin(run_unusual(snapshot, op, demands)).await,
    }
}

/// [`decide`] where there is no store to wait for.
#[inline(always)]
pub(super) fn decide_now(
    snapshot: &Arc<Snapshot>,
    op: &Op,
    demands: &mut [Demand],
    origin: &Origin<'_>,
) -> Result<bool, Error> {
    #[cold]
    #[inline(never)]
    fn run_unusual_now(snapshot: &Snapshot, op: Op, demands: &mut [Demand]) -> Result<(), Failure> {
        run_unusual(snapshot, op, demands).now_or_never().expect("memory answers at once")
    }
    let ran = match demands.iter().all(is_ordinary) {
        true => run_in_memory(op, &snapshot.rules, demands, &snapshot.backend.time),
        false => run_unusual_now(snapshot, *op, demands),
    };
    conclude(snapshot, op, demands, ran, origin)
}

/// Whether a demand can go to the store as it is.
#[inline(always)]
fn is_ordinary(demand: &Demand) -> bool {
    demand.source.has_counter() && !demand.is_too_costly() && demand.former.is_empty()
}

/// Runs demands of which some need no counter, can never fit, or have former counters too.
async fn run_unusual(snapshot: &Snapshot, op: Op, demands: &mut [Demand]) -> Result<(), Failure> {
    let now = snapshot.backend.time.now();
    for demand in &mut *demands {
        demand.mark_unread(now);
    }
    if demands.iter().any(|demand| demand.source == Source::Closed && !demand.admits()) {
        return Ok(());
    }
    let may_recall = op == Op::Charge;
    for demand in &mut *demands {
        look_for_former_penalties(snapshot, demand, may_recall).await?;
    }

    // If the request is refused already, its counters are only read, to tell it the longest wait.
    let is_refused = !demands.iter().all(Demand::admits);
    let cost = |demand: &Demand| match demand.reading.ok || (is_refused && !demand.is_too_costly())
    {
        true => demand.ask.cost,
        false => 0,
    };
    let mut counters = Vec::from_iter(demands.iter().flat_map(|it| it.counters(cost(it))));
    if is_refused {
        let may_recall = may_recall && !demands.iter().any(Demand::is_too_costly);
        peek(snapshot, &mut counters, may_recall).await?;
    } else {
        snapshot.run(op, &mut counters).await?;
    }
    let mut answers = counters.into_iter();
    demands.iter_mut().for_each(|demand| demand.take_answers(&mut answers));
    Ok(())
}

/// A former counter that is no longer charged starts no new penalty, so it can be read on its own.
async fn look_for_former_penalties(
    snapshot: &Snapshot,
    demand: &mut Demand,
    may_recall: bool,
) -> Result<(), Failure> {
    for place in 0..demand.former.len() {
        if !demand.former[place].is_charged && demand.ask.cost > 0 {
            let mut look = demand.on_counter(demand.former[place].quota, 0);
            peek(snapshot, slice::from_mut(&mut look), may_recall).await?;
            let Reading { now, blocked_until, .. } = look.reading;
            let ok = blocked_until <= now;
            demand.former[place].reading = Reading { ok, blocked_until, ..Reading::untouched(now) };
            demand.reading.ok &= ok;
        }
    }
    Ok(())
}

/// If it `may_recall`, the store's recent readings will do, which keeps a flood away from it.
async fn peek(
    snapshot: &Snapshot,
    counters: &mut [Demand],
    may_recall: bool,
) -> Result<(), Failure> {
    match &snapshot.backend.remote {
        Some(remote) if may_recall && remote.recall_recent(&snapshot.rules, counters) => Ok(()),
        _ => snapshot.run(Op::Peek, counters).await,
    }
}

/// Counts and logs what became of the demands, and says whether their request is admitted.
#[inline(always)]
pub(super) fn conclude(
    snapshot: &Arc<Snapshot>,
    op: &Op,
    demands: &[Demand],
    ran: Result<(), Failure>,
    origin: &Origin<'_>,
) -> Result<bool, Error> {
    if ran.is_err() || demands.iter().any(|demand| !demand.reading.ok) {
        return conclude_refusal(snapshot, *op, demands, ran, origin);
    }
    if *op == Op::Charge {
        for demand in demands {
            snapshot.rules[demand.rule].count(demand, Verdict::Allowed);
        }
    }
    Ok(true)
}

/// Some rule had no room, if only a shadow, or could not be decided.
#[inline(never)]
fn conclude_refusal(
    snapshot: &Arc<Snapshot>,
    op: Op,
    demands: &[Demand],
    ran: Result<(), Failure>,
    origin: &Origin<'_>,
) -> Result<bool, Error> {
    if let Err(failure) = ran {
        snapshot.rules[failure.0].count_failure(snapshot.backend.remote.is_some());
        return Err(Error::of_failure(snapshot, failure));
    }
    let admitted = demands.iter().all(Demand::admits);
    let too_costly = demands.iter().find(|demand| demand.is_too_costly() && !demand.admits());
    if op == Op::Charge && (admitted || !origin.is_waiting) {
        for demand in demands {
            let verdict = match (admitted, demand.reading.ok, demand.ask.shadow) {
                (true, true, _) => Verdict::Allowed,
                (true, false, _) => Verdict::ShadowRefused,
                (false, false, false) => Verdict::Refused,
                (false, ..) => continue,
            };
            snapshot.rules[demand.rule].count(demand, verdict);
        }
        if let Some(hook) = &snapshot.backend.on_refusal {
            let call = |demand: &Demand| {
                let (decision, key) = (&Decision::of(snapshot, demand), &demand.key);
                hook(&Refusal {
                    decision,
                    key,
                    request: origin.request,
                    client: origin.client.copied(),
                });
            };
            match admitted {
                true => demands.iter().filter(|demand| !demand.reading.ok).for_each(call),
                false => call(Demand::tightest(demands)),
            }
        }
    }
    match too_costly.map(|demand| (demand, demand.ask.quota.check_cost(demand.ask.cost))) {
        Some((demand, Err(error))) => {
            Err(Error::from(error).with_decision(Decision::of(snapshot, demand)))
        }
        _ => Ok(admitted),
    }
}
