//! A permit in a shared store: renewed while it is held, and released when it is dropped.
//!
//! Each lease has a task of its own. So a release never overtakes a renewal, and on Workers, where
//! one request may not wait for another, no work is shared between requests.

use std::{future::pending, pin::pin, sync::Arc, time::Duration};

use foldhash::HashMap;
use futures_util::{
    future::{AbortHandle, Abortable, Either, select},
    lock::Mutex,
};
use tidegate_core::{Micros, Op};
use tidegate_memory::{Lock, TimeSource};

use super::snapshot::Snapshot;
use crate::{charge::Demand, charge::Source, runtime};

/// A lease is this many ticks long. Renewals fall on ticks, so that they reach the store in batches.
const TICKS: u64 = 30;
const TICKS_TO_RENEWAL: u64 = TICKS / 3;
const TICKS_TO_RETRY: u64 = 2;

/// The holder's side of a lease.
pub(super) struct Lease {
    /// The name of its counter.
    id: u64,
    stop: AbortHandle,
    release: Release,
}

/// The end of a lease's task, which holds this mutex while it lives.
#[derive(Clone)]
pub(super) struct Release(Arc<Mutex<()>>);

/// The releases that are on their way to the store, by counter.
#[derive(Default)]
pub(crate) struct Releases(Lock<HashMap<u64, Vec<Release>>>);

impl Lease {
    /// Keeps the permits that `demand` was given, by the store or in an outage by the fallback.
    pub(super) fn start(snapshot: &Arc<Snapshot>, demand: &Demand, id: u64) -> Self {
        let (snapshot, demand) = (snapshot.clone(), demand.clone());
        let (release, (stop, stopped)) = (Release(Arc::default()), AbortHandle::new_pair());
        let (running, own) = (release.0.try_lock_owned(), release.clone());
        runtime::spawn_for_request(async move {
            keep(&snapshot, demand, Abortable::new(pending::<()>(), stopped)).await;
            drop(running);
            snapshot.backend.releases.forget(id, &own);
            snapshot.backend.waiters.nudge(id);
        });
        Self { id, stop, release }
    }

    pub(super) fn release(&self) -> Release {
        self.release.clone()
    }

    /// Has the task release the lease.
    pub(super) fn end(self, releases: &Releases) {
        // Not on Workers, where no other request could wait, nor if the task went with its runtime.
        if runtime::CAN_SPAWN && self.release.0.try_lock().is_none() {
            releases.0.lock().entry(self.id).or_default().push(self.release);
        }
        self.stop.abort();
    }
}

/// Renews the lease until `stopped` ends, and then releases it. A failure has been logged, and
/// cuts no request off: the next renewal takes the permits again, whatever the limit.
async fn keep(snapshot: &Snapshot, mut demand: Demand, stopped: impl Future) {
    let (quota, permits) = (demand.charge.ask.quota, demand.charge.ask.cost);
    let tick = quota.lease_micros().unwrap_or_default() / TICKS;
    let mut stamp =
        (demand.charge.source == Source::Store).then(|| demand.charge.reading.stamp(&quota));
    let mut settle = async |stamp: Option<Micros>, keeping: u32| {
        let op = Op::Settle { charged: stamp.map_or(0, |_| permits), stamp: stamp.unwrap_or(0) };
        demand.charge.ask.cost = keeping;
        let reading = snapshot.backend.remote.as_ref()?.settle_leases(op, &snapshot.rules, &demand);
        Some(reading.await?.stamp(&quota))
    };

    let (time, mut stopped, mut is_fresh) =
        (&snapshot.backend.time, pin!(stopped), stamp.is_some());
    loop {
        let ticks = if is_fresh { TICKS_TO_RENEWAL } else { TICKS_TO_RETRY };
        let due = pin!(sleep_until(time, (time.now() / tick + ticks) * tick));
        if let Either::Left(_) = select(&mut stopped, due).await {
            break;
        }
        let renewed = settle(stamp, permits).await;
        (stamp, is_fresh) = (renewed.or(stamp), renewed.is_some());
    }
    if stamp.is_some() {
        // Never sent twice: the second could end another holder's lease with the same stamp.
        settle(stamp, 0).await;
    }
}

/// On the runtime's own timer if it can be, which is the cheaper one to start and cancel.
async fn sleep_until(time: &TimeSource, at: Micros) {
    match time.supplied_now() {
        Some(_) => time.sleep_until(at).await,
        None => runtime::sleep(Duration::from_micros(at.saturating_sub(time.now()))).await,
    }
}

impl Release {
    pub(super) async fn done(&self) {
        drop(self.0.lock().await);
    }
}

impl Releases {
    pub(super) fn of(&self, id: u64) -> Vec<Release> {
        self.0.lock().get(&id).cloned().unwrap_or_default()
    }

    fn forget(&self, id: u64, done: &Release) {
        let mut by_counter = self.0.lock();
        if let Some(releases) = by_counter.get_mut(&id) {
            releases.retain(|release| !Arc::ptr_eq(&release.0, &done.0));
            if releases.is_empty() {
                by_counter.remove(&id);
            }
        }
    }
}
