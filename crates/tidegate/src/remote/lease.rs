//! A permit in a shared store: renewed while it is held, and released when it is dropped.
//!
//! Each lease has a task of its own. So a release never overtakes a renewal, and on Workers, where
//! one request may not wait for another, no work is shared between requests.

use std::{
    future::pending,
    pin::pin,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use futures_util::future::{AbortHandle, Abortable, Either, select};
use tidegate_core::{Micros, Op};
use tidegate_memory::{TimeSource, lock};

use super::{
    Remote,
    backlog::{Done, Job, Target, Work},
    breaker::Heard,
    correction::Correction,
};
use crate::{
    active_rule::ActiveRule,
    charge::{Demand, Source},
    runtime,
};

/// A lease is this many ticks long. Renewals fall on ticks, so that they reach the store in batches.
const TICKS: u64 = 30;
const TICKS_TO_RENEWAL: u64 = TICKS / 3;
const TICKS_TO_RETRY: u64 = 2;

/// The holder's side of a lease.
pub(crate) struct Lease {
    remote: Arc<Remote>,
    target: Target,
    stop: AbortHandle,
    /// Shared with the task, so that the release is in the backlog from the drop to the task's end.
    release: Arc<OnceLock<Job>>,
}

/// The store's stamp of a lease. A call that quotes it takes it out, so it is never sent twice: the
/// second could end another holder's lease with the same stamp.
#[derive(Default)]
pub(super) struct Stamp(Mutex<Holder>);

#[derive(Default)]
struct Holder {
    is_live: bool,
    stamp: Option<Micros>,
}

impl Lease {
    /// Keeps the permits that `demand` was given, by the store or in an outage by the fallback.
    /// Calls `released` at the end.
    pub(crate) fn start(
        remote: &Arc<Remote>,
        rules: &[Arc<ActiveRule>],
        demand: &Demand,
        released: impl FnOnce() + Send + 'static,
    ) -> Self {
        let (target, charge) = (Target::of(rules, demand), &demand.charge);
        let known = (charge.source == Source::Store).then(|| charge.reading.stamp(&charge.quota));
        let late = known.is_none().then(|| remote.backlog.late_stamp(target.id, charge.ask.cost));
        let stamp = late.flatten().unwrap_or_default();
        *lock(&stamp.0) = Holder { is_live: true, stamp: known };

        let (stop, stopped) = AbortHandle::new_pair();
        let lease = Self { remote: remote.clone(), target, stop, release: Arc::default() };
        let (remote, target, release) =
            (remote.clone(), lease.target.clone(), lease.release.clone());
        runtime::spawn_for_request(async move {
            remote.keep(target, stamp, Abortable::new(pending::<()>(), stopped)).await;
            drop(release);
            released();
        });
        lease
    }

    /// Has the task release the lease, and gives the end of its attempt.
    pub(crate) fn end(self) -> Done {
        let job = || self.remote.backlog.job(&self.target, Work::Sending(Default::default()));
        let done = self.release.get_or_init(job).done.clone();
        self.stop.abort();
        done
    }
}

impl Remote {
    /// Renews a lease until `stopped` ends, and then releases it. A failure cuts no request off:
    /// the next renewal takes the permits again, whatever the limit.
    async fn keep(self: Arc<Self>, target: Target, stamp: Arc<Stamp>, stopped: impl Future) {
        let tick = target.item.ask.quota.lease_micros().unwrap_or_default() / TICKS;
        let (time, mut stopped) = (&self.store.time, pin!(stopped));
        let mut is_fresh = lock(&stamp.0).stamp.is_some();
        loop {
            let ticks = if is_fresh { TICKS_TO_RENEWAL } else { TICKS_TO_RETRY };
            let due = pin!(sleep_until(time, (time.now() / tick + ticks) * tick));
            if let Either::Left(_) = select(&mut stopped, due).await {
                break;
            }
            is_fresh = self.store.ask_breaker().is_ok() && self.renew(&target, &stamp).await;
        }
        let last = std::mem::take(&mut *lock(&stamp.0)).stamp;
        if let Some(release) = last.map(|last| self.release(&target, last)) {
            self.correct(target, release).await;
        }
    }

    async fn renew(self: &Arc<Self>, target: &Target, stamp: &Arc<Stamp>) -> bool {
        let (old, ask) = (lock(&stamp.0).stamp.take(), target.item.ask);
        let op = Op::Settle { charged: old.map_or(0, |_| ask.cost), stamp: old.unwrap_or(0) };
        let missed = match self.run_one(op, target, ask.cost, None).await {
            Ok(reading) => {
                self.hand_over(target, stamp, reading.stamp(&ask.quota));
                return true;
            }
            Err(missed) => missed,
        };
        let job = self.backlog.job(target, Work::Listening(None));
        let (target, stamp) = (target.clone(), stamp.clone());
        self.hear(missed, vec![job], move |remote, heard| {
            let in_store = match heard {
                Heard::Ran(readings) => Some(readings[0].stamp(&ask.quota)),
                Heard::NotRun => old,
                Heard::Nothing => None,
            };
            in_store.inspect(|&new| remote.hand_over(&target, &stamp, new));
        });
        false
    }

    /// Gives a lease the stamp `new`. If it has ended, or has two now, the spare one is released.
    pub(super) fn hand_over(self: &Arc<Self>, target: &Target, stamp: &Stamp, new: Micros) {
        let spare = match &mut *lock(&stamp.0) {
            Holder { is_live: false, .. } => Some(new),
            Holder { stamp, .. } => {
                std::mem::replace(stamp, (*stamp).max(Some(new))).map(|old| old.min(new))
            }
        };
        spare.inspect(|&spare| self.owe_now(target, self.release(target, spare)));
    }

    fn release(&self, target: &Target, stamp: Micros) -> Correction {
        Correction::release(target.item.ask.cost, stamp, self.store.lead())
    }
}

/// On the runtime's own timer if it can be, which is the cheaper one to start and cancel.
async fn sleep_until(time: &TimeSource, at: Micros) {
    match time.supplied_now() {
        Some(_) => time.sleep_until(at).await,
        None => runtime::sleep(Duration::from_micros(at.saturating_sub(time.now()))).await,
    }
}
