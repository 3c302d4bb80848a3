//! What every remote store gets: remembered refusals, a backlog, a breaker, a deadline and a fallback.

mod ask;
mod backlog;
mod breaker;
mod cache;
mod correction;
mod delivery;
mod fallback;
mod last_read;
mod lease;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

pub(crate) use backlog::Done;
use backlog::{Backlog, Target};
use breaker::GuardedStore;
use cache::ReadingCache;
use correction::Correction;
use fallback::Fallback;
pub(crate) use lease::Lease;
use smallvec::SmallVec;
use tidegate_core::{Ask, Micros, Op, Reading, Record, StoreError};
use tidegate_memory::TimeSource;
use tidegate_store::{Item, Store};

use crate::{
    active_rule::ActiveRule,
    charge::{Charge, Demand, Source},
    runtime,
};

pub(crate) struct Remote {
    store: Arc<GuardedStore>,
    cache: ReadingCache,
    backlog: Arc<Backlog>,
}

/// How a shared store is doing; see [`Limiter::store_health`](crate::Limiter::store_health).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreHealth {
    /// While the breaker is open, why.
    pub outage: Option<StoreError>,
    /// The counters with charges, refunds or releases that the store has yet to hear of.
    pub backlog: usize,
    /// The calls that got no answer at all, and are assumed to have run.
    pub unanswered: u64,
    /// The counters whose corrections the full backlog gave up.
    pub given_up: u64,
}

/// The places, among a request's demands, of those that go in one call.
type Part = SmallVec<[usize; 4]>;

impl Remote {
    pub(crate) fn new(store: Arc<dyn Store>, deadline: Option<Duration>, time: TimeSource) -> Self {
        let deadline = deadline.unwrap_or_else(|| store.default_deadline());
        let store = Arc::new(GuardedStore::new(store, deadline, time));
        Self { store, cache: ReadingCache::default(), backlog: Arc::default() }
    }

    pub(crate) fn health(&self) -> StoreHealth {
        StoreHealth {
            outage: self.store.outage(),
            backlog: self.backlog.len(),
            unanswered: self.store.unanswered.load(Relaxed),
            given_up: self.backlog.given_up.load(Relaxed),
        }
    }

    /// Refunds what the store took for a request that was refused after all.
    async fn give_back(self: &Arc<Self>, rules: &[Arc<ActiveRule>], demand: &mut Demand) {
        let mut refund = demand.clone();
        self.settle(rules, &mut refund, 0).await;
        demand.charge.reading = refund.charge.reading;
    }

    /// The counter `id` as the store last gave it with the backlog on top, and whether that has spending.
    fn record(&self, id: u64, now: Micros) -> (Record, bool) {
        let mut record = self.cache.last_record(id);
        let has_spending = self.backlog.apply(id, &mut record, now);
        (record, has_spending)
    }

    /// The reading that the store should give once it has heard the settlement of `charge`.
    fn expected(&self, id: u64, charge: &Charge) -> Reading {
        let (ask, now) = (Ask::new(charge.ask.quota, 0), self.store.time.now());
        Reading { ok: true, ..self.record(id, now).0.apply_one(Op::Peek, &ask, true, now) }
    }

    fn settling(&self, charge: &Charge, actual: u32) -> Correction {
        Correction::settling(charge, actual, self.store.time.now(), self.store.lead())
    }

    /// Settles the demand's charge at `actual`, and leaves in it the best reading that is known.
    /// It is settled even if the caller leaves.
    pub(crate) async fn settle(
        self: &Arc<Self>,
        rules: &[Arc<ActiveRule>],
        demand: &mut Demand,
        actual: u32,
    ) {
        if demand.charge.source != Source::Store || demand.charge.ask.cost == actual {
            return self.settle_later(rules, demand, actual);
        }
        let target = Target::of(rules, demand);
        let local = Fallback { rules, ids: &[target.id], remote: self }.settle(demand, actual);
        let id = target.id;
        let correcting = self.clone().correct(target, self.settling(&demand.charge, actual));
        demand.charge.ask.cost = actual;
        let stored = runtime::or_if_abandoned(Box::pin(correcting), drop).await;
        demand.charge.reading =
            stored.or(local).unwrap_or_else(|| self.expected(id, &demand.charge));
    }

    /// [`Remote::settle`] with no wait, through the backlog.
    pub(crate) fn settle_later(
        self: &Arc<Self>,
        rules: &[Arc<ActiveRule>],
        demand: &mut Demand,
        actual: u32,
    ) {
        let Charge { source, ask, .. } = demand.charge;
        if ask.cost != actual && (source == Source::Store || Correction::is_owed(&demand.charge)) {
            let target = Target::of(rules, demand);
            let local = Fallback { rules, ids: &[target.id], remote: self }.settle(demand, actual);
            self.owe_now(&target, self.settling(&demand.charge, actual));
            demand.charge.reading =
                local.unwrap_or_else(|| self.expected(target.id, &demand.charge));
        }
        demand.charge.ask.cost = actual;
    }
}

impl Target {
    fn of(rules: &[Arc<ActiveRule>], demand: &Demand) -> Self {
        Self {
            id: rules[demand.charge.rule].counter_id(demand),
            item: item(Op::Charge, rules, demand),
        }
    }
}

fn item(op: Op, rules: &[Arc<ActiveRule>], Demand { key, charge }: &Demand) -> Item {
    let Ask { quota, cost, .. } = charge.ask;
    // A store is asked no cost above the capacity, except to correct a count.
    let is_too_costly = cost > quota.max_cost() && matches!(op, Op::Charge | Op::Peek);
    let cost = if is_too_costly { 0 } else { cost };
    let ask = Ask { quota: quota.for_shared_store(), cost, ..charge.ask };
    Item { rule: rules[charge.rule].policy.name.clone(), key: key.digest(), ask }
}
