//! What every remote store gets: remembered refusals, then a fallback, a breaker and a deadline.

mod breaker;
mod cache;
mod fallback;
mod last_read;
mod spares;

use std::{sync::Arc, time::Duration};

use breaker::GuardedStore;
use cache::ReadingCache;
use fallback::Fallback;
use futures_util::future::{join, join_all};
use smallvec::SmallVec;
use spares::{Spare, Spares};
use tidegate_core::{Ask, Micros, Op, Reading};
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
    spares: Arc<Spares>,
}

impl Remote {
    pub(crate) fn new(store: Arc<dyn Store>, deadline: Option<Duration>, time: TimeSource) -> Self {
        let deadline = deadline.unwrap_or_else(|| store.default_deadline());
        let store = Arc::new(GuardedStore::new(store, deadline, time));
        Self { store, cache: Arc::default(), spares: Arc::default() }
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
        if self.spares.is_empty() || matches!(op, Op::Settle { .. }) {
            return self.ask(op, rules, &ids, demands).await;
        }
        Box::pin(self.run_with_spares(op, rules, &ids, demands)).await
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

    /// Keeps an undone charge for its counter's next request, and says whether it did. That starts
    /// with a request that `is_flood`. A charge that no request takes is soon refunded.
    pub(crate) fn keep_as_spare(
        &self,
        rules: &Arc<[ActiveRule]>,
        charge: &Demand,
        is_flood: bool,
    ) -> bool {
        let (id, now) = (rules[charge.rule].counter_id(charge), self.store.time.now());
        let is_wanted = runtime::CAN_SPAWN && (is_flood || self.spares.has_counter(id));
        let is_one_charge = charge.reading.ok && charge.former.is_empty();
        if !(is_wanted && is_one_charge && charge.source == Source::Store) {
            return false;
        }
        let store_time = self.cache.store_time(id, now).unwrap_or(Micros::MAX);
        let left = spares::usable_until(charge).saturating_sub(store_time);
        if left > 0 {
            let (rules, charge) = (rules.clone(), charge.clone());
            self.keep(Spare { id, rules, charge, expires_at: now + left });
        }
        left > 0
    }

    fn keep(&self, spare: Spare) {
        let id = spare.id;
        if self.spares.add(spare) {
            let remote = self.clone();
            runtime::spawn(async move {
                loop {
                    runtime::sleep(spares::IDLE).await;
                    let (idle, stays) = remote.spares.take_idle(id);
                    remote.refund(idle).await;
                    if !stays {
                        return;
                    }
                }
            });
        }
    }

    /// A refund that fails has been logged, and leaves the charge.
    async fn refund(&self, spares: Vec<Spare>) {
        let refund = async |Spare { id, rules, charge, .. }| {
            let (op, refund) = refund_of(&charge);
            self.ask(op, &rules, &[id], &mut [refund]).await
        };
        join_all(spares.into_iter().map(refund)).await;
    }

    /// Meets the demands that it can with spares, and asks the store for the rest.
    async fn run_with_spares(
        &self,
        op: Op,
        rules: &[ActiveRule],
        ids: &[u64],
        demands: &mut [Demand],
    ) -> Result<(), Failure> {
        let (now, mut unusable) = (self.store.time.now(), Vec::new());
        let (mut taken, mut places, mut rest) = (Vec::new(), Vec::new(), Vec::new());
        for (place, (demand, &id)) in demands.iter_mut().zip(ids).enumerate() {
            let charge = (op == Op::Charge).then_some(&demand.ask);
            if let Some(spare) = self.spares.take(id, charge, now, &mut unusable) {
                (demand.reading, demand.source) = (spare.charge.reading, Source::Store);
                taken.push(spare);
            } else {
                places.push(place);
                rest.push(demand.clone());
            }
        }
        // The refunds are sent first, so that the call finds their quota back.
        let ids = Vec::from_iter(places.iter().map(|&place| ids[place]));
        let ask = async {
            if rest.is_empty() { Ok(()) } else { self.ask(op, rules, &ids, &mut rest).await }
        };
        let ((), ran) = join(self.refund(unusable), ask).await;
        if ran.is_err() || !rest.iter().all(Demand::admits) {
            taken.into_iter().for_each(|spare| self.keep(spare));
        }
        places.into_iter().zip(rest).for_each(|(place, demand)| demands[place] = demand);
        ran
    }

    /// Answers the demands, whose counters are `ids`, from memory, the store or the fallback.
    async fn ask(
        &self,
        op: Op,
        rules: &[ActiveRule],
        ids: &[u64],
        demands: &mut [Demand],
    ) -> Result<(), Failure> {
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
