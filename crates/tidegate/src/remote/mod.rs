//! What every remote store gets: remembered refusals, then a fallback, a breaker and a deadline.

mod breaker;
mod cache;
mod fallback;
mod last_read;

use std::{sync::Arc, time::Duration};

use breaker::GuardedStore;
use cache::ReadingCache;
use fallback::Fallback;
use futures_util::future::join_all;
use smallvec::SmallVec;
use tidegate_core::{Ask, Op, Reading, StoreError};
use tidegate_memory::TimeSource;
use tidegate_store::{Item, Store};

use crate::{
    active_rule::{ActiveRule, run_in_memory},
    charge::Source,
    charge::{Demand, Failure},
    runtime,
};

#[derive(Clone)]
pub(crate) struct Remote {
    store: Arc<GuardedStore>,
    cache: Arc<ReadingCache>,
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

impl Remote {
    pub(crate) fn health(&self) -> StoreHealth {
        StoreHealth { outage: self.store.outage(), backlog: 0, unanswered: 0, given_up: 0 }
    }

    pub(crate) fn new(store: Arc<dyn Store>, deadline: Option<Duration>, time: TimeSource) -> Self {
        let deadline = deadline.unwrap_or_else(|| store.default_deadline());
        let store = Arc::new(GuardedStore::new(store, deadline, time));
        Self { store, cache: Arc::default() }
    }

    /// Runs `op` on at least one demand. If the store fails a charge or a peek, the fallback decides.
    pub(crate) async fn run(
        &self,
        op: Op,
        rules: &[Arc<ActiveRule>],
        demands: &mut [Demand],
    ) -> Result<(), Failure> {
        if demands.iter().all(|demand| demand.charge.needs_counter(op)) {
            return self.ask(op, rules, demands).await;
        }
        let mut counted =
            Vec::from_iter(demands.iter().filter(|it| it.charge.needs_counter(op)).cloned());
        self.ask(op, rules, &mut counted).await?;
        demands
            .iter_mut()
            .filter(|it| it.charge.needs_counter(op))
            .zip(counted)
            .for_each(|(it, answered)| *it = answered);
        Ok(())
    }

    async fn ask(
        &self,
        op: Op,
        rules: &[Arc<ActiveRule>],
        demands: &mut [Demand],
    ) -> Result<(), Failure> {
        let ids: SmallVec<[u64; 4]> =
            demands.iter().map(|demand| rules[demand.charge.rule].counter_id(demand)).collect();
        let ids = &ids[..];
        let (cache, time) = (&*self.cache, &self.store.time);
        let fallback = Fallback { rules, cache, time };
        let asked_at = time.now();
        let mut flight = cache.flight(ids, asked_at);
        if op == Op::Charge
            && flight.recall(demands, |demand, id| fallback.holds(demand, id, asked_at))
        {
            return Ok(());
        }
        if op == Op::Reset {
            // Even if the store fails, so that a reset works in an outage too.
            run_in_memory(&op, rules, demands, time)?;
        }

        let readings = match self.store.run(op, demands.iter().map(|it| item(op, rules, it))).await
        {
            Ok(readings) => readings,
            Err(error) => {
                flight.failed(op, time.now());
                return match op {
                    Op::Charge | Op::Peek => fallback.decide(op, error, ids, demands),
                    _ => Err((demands[0].charge.rule, error.into())),
                };
            }
        };
        for (demand, reading) in demands.iter_mut().zip(readings) {
            let ok = reading.ok
                && (!matches!(op, Op::Charge | Op::Peek) || !demand.charge.is_too_costly());
            (demand.charge.reading, demand.charge.source) =
                (Reading { ok, ..reading }, Source::Store);
        }
        let is_charged = op == Op::Charge && demands.iter().all(|it| it.charge.admits());
        let refusal_at = |place| Some((place, fallback.refusal_of_permits(&demands[place])?));
        if is_charged && let Some((place, refusal)) = (0..demands.len()).find_map(refusal_at) {
            // Awaited, so that the charges stay pending until they are back. Otherwise the fallback
            // could see them in another call's reading, and think that the store had caught up.
            let charges = demands.iter().filter(|it| it.charge.reading.ok);
            join_all(charges.map(|it| self.give_back(rules, it))).await;
            demands[place].charge.reading = refusal;
            return Ok(());
        }
        let now = time.now();
        fallback.follow(op, &flight, demands, now);
        flight.answered(op, demands, now);
        if is_charged && !demands.iter().all(|it| it.charge.admits()) {
            // The counter that refused keeps its charge, which the outage owed to the store.
            let charges = demands.iter().filter(|it| it.charge.reading.ok);
            charges.for_each(|it| runtime::spawn(self.give_back(rules, it)));
        }
        Ok(())
    }

    /// Renews or releases a demand's leases. `None` is a failure, which has been logged.
    pub(crate) async fn settle_leases(
        &self,
        op: Op,
        rules: &[Arc<ActiveRule>],
        demand: &Demand,
    ) -> Option<Reading> {
        self.store.run(op, [item(op, rules, demand)]).await.ok()?.pop()
    }

    /// Refunds a charge in the store alone. If that fails, it has been logged and the charge stands.
    fn give_back(
        &self,
        rules: &[Arc<ActiveRule>],
        charge: &Demand,
    ) -> impl Future<Output = ()> + use<> {
        let (store, (op, refund)) = (self.store.clone(), refund_of(charge));
        let item = item(op, rules, &refund);
        async move { _ = store.run(op, [item]).await }
    }
}

fn refund_of(charge: &Demand) -> (Op, Demand) {
    let Ask { quota, cost: charged, .. } = charge.charge.ask;
    let op = Op::Settle { charged, stamp: charge.charge.reading.stamp(&quota) };
    let mut refund = charge.clone();
    refund.charge.ask.cost = 0;
    (op, refund)
}

fn item(op: Op, rules: &[Arc<ActiveRule>], Demand { key, charge }: &Demand) -> Item {
    // A store is asked no cost above the capacity, except to settle it.
    let cost =
        if charge.ask.cost > charge.ask.quota.max_cost() && matches!(op, Op::Charge | Op::Peek) {
            0
        } else {
            charge.ask.cost
        };
    let ask = Ask { quota: charge.ask.quota.for_shared_store(), cost, ..charge.ask };
    Item { rule: rules[charge.rule].policy.name.clone(), key: key.digest(), ask }
}
