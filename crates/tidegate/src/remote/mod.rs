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
use tidegate_core::{Ask, Op, Reading};
use tidegate_memory::TimeSource;
use tidegate_store::{Item, Store};

use crate::{
    active_rule::{ActiveRule, run_in_memory},
    demand::{Demand, Failure},
    runtime,
    standing::Source,
};

#[derive(Clone)]
pub(crate) struct Remote {
    store: Arc<GuardedStore>,
    cache: Arc<ReadingCache>,
}

impl Remote {
    pub(crate) fn new(store: Arc<dyn Store>, deadline: Option<Duration>, time: TimeSource) -> Self {
        let deadline = deadline.unwrap_or_else(|| store.default_deadline());
        let store = Arc::new(GuardedStore::new(store, deadline, time));
        Self { store, cache: Arc::default() }
    }

    /// Runs `op` on at least one demand. If the store fails a charge or a peek, the fallback decides.
    pub(crate) async fn run(
        &self,
        op: Op,
        rules: &[ActiveRule],
        demands: &mut [Demand],
    ) -> Result<(), Failure> {
        let ids: SmallVec<[u64; 4]> =
            demands.iter().map(|demand| rules[demand.rule].counter_id(demand)).collect();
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

        let readings = match self.store.run(op, demands.iter().map(|it| item(rules, it))).await {
            Ok(readings) => readings,
            Err(error) => {
                flight.failed(op, time.now());
                return match op {
                    Op::Charge | Op::Peek => fallback.decide(op, error, ids, demands),
                    _ => Err((demands[0].rule, error.into())),
                };
            }
        };
        for (demand, reading) in demands.iter_mut().zip(readings) {
            (demand.reading, demand.source) = (reading, Source::Store);
        }
        let is_charged = op == Op::Charge && demands.iter().all(Demand::admits);
        let refusal_at = |place| Some((place, fallback.refusal_of_permits(&demands[place])?));
        if is_charged && let Some((place, refusal)) = (0..demands.len()).find_map(refusal_at) {
            // Awaited, so that the charges stay pending until they are back. Otherwise the fallback
            // could see them in another call's reading, and think that the store had caught up.
            let charges = demands.iter().filter(|it| it.reading.ok);
            join_all(charges.map(|it| self.give_back(rules, it))).await;
            demands[place].reading = refusal;
            return Ok(());
        }
        let now = time.now();
        fallback.follow(op, &flight, demands, now);
        flight.answered(op, demands, now);
        if is_charged && !demands.iter().all(Demand::admits) {
            // The counter that refused keeps its charge, which the outage owed to the store.
            let charges = demands.iter().filter(|it| it.reading.ok);
            charges.for_each(|it| runtime::spawn(self.give_back(rules, it)));
        }
        Ok(())
    }

    /// Answers a peek from the store's recent readings, and says whether it could. Permits are left
    /// unread, since no reading of them is kept.
    pub(crate) fn recall_recent(&self, rules: &[ActiveRule], demands: &mut [Demand]) -> bool {
        let (now, mut is_recalled) = (self.store.time.now(), true);
        for demand in demands.iter_mut().filter(|demand| !demand.ask.quota.is_in_flight()) {
            match self.cache.recent(rules[demand.rule].counter_id(demand), &demand.ask, now) {
                Some(reading) => (demand.reading, demand.source) = (reading, Source::Remembered),
                None => is_recalled = false,
            }
        }
        is_recalled
    }

    /// Renews or releases a demand's leases. `None` is a failure, which has been logged.
    pub(crate) async fn settle_leases(
        &self,
        op: Op,
        rules: &[ActiveRule],
        demand: &Demand,
    ) -> Option<Reading> {
        self.store.run(op, [item(rules, demand)]).await.ok()?.pop()
    }

    /// Refunds a charge in the store alone. If that fails, it has been logged and the charge stands.
    fn give_back(&self, rules: &[ActiveRule], charge: &Demand) -> impl Future<Output = ()> + use<> {
        let (store, (op, refund)) = (self.store.clone(), refund_of(charge));
        let item = item(rules, &refund);
        async move { _ = store.run(op, [item]).await }
    }
}

fn refund_of(charge: &Demand) -> (Op, Demand) {
    let Ask { quota, cost: charged, .. } = charge.ask;
    let op = Op::Settle { charged, stamp: charge.reading.stamp(&quota) };
    (op, Demand { ask: Ask { cost: 0, ..charge.ask }, ..charge.clone() })
}

fn item(rules: &[ActiveRule], demand: &Demand) -> Item {
    let ask = Ask { quota: demand.ask.quota.for_shared_store(), ..demand.ask };
    Item { rule: rules[demand.rule].policy.name.clone(), key: demand.key.digest(), ask }
}
