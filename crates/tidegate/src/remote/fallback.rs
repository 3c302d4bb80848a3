//! What stands in for a store that has failed: each rule's `on_store_error`.
//!
//! A `local` counter starts from the store's last reading. The store never hears of what it then
//! admits, so the counter goes on binding after the outage, for as long as it is the fuller one.

use std::{slice, sync::Arc, time::Duration};

use tidegate_core::{Ask, Micros, Op, Reading, StoreError, StoreErrorKind, Usage};
use tidegate_memory::{ManualClock, TimeSource};

use super::{
    cache::{Flight, ReadingCache},
    last_read::used,
};
use crate::{
    active_rule::{ActiveRule, run_in_memory},
    charge::Source,
    charge::{Charge, Demand, Failure},
    rules::OnStoreError,
    runtime,
};

/// The counters in this process's memory, as one call sees them.
pub(super) struct Fallback<'a> {
    pub(super) rules: &'a [Arc<ActiveRule>],
    pub(super) cache: &'a ReadingCache,
    pub(super) time: &'a TimeSource,
}

impl Fallback<'_> {
    /// Whether the demand's counter, whose name is `id`, has anything in use here from an outage.
    /// Permits are counted here at all times, and reach the store with their next renewal.
    #[inline]
    pub(super) fn holds(&self, demand: &Demand, id: u64, now: Micros) -> bool {
        let table = &self.rules[demand.charge.rule].table;
        table.key_count() > 0 && !demand.charge.ask.quota.is_in_flight() && table.holds(id, now)
    }

    /// Decides a charge or a peek that the store failed with `error`.
    pub(super) fn decide(
        &self,
        op: Op,
        error: StoreError,
        ids: &[u64],
        demands: &mut [Demand],
    ) -> Result<(), Failure> {
        let choice = |demand: &Demand| match self.rules[demand.charge.rule].policy.on_store_error {
            // The store still counts for everyone else, so a local quota would reward a flood.
            OnStoreError::Local if error.kind() == StoreErrorKind::Overloaded => OnStoreError::Deny,
            choice => choice,
        };
        let denies =
            |demand: &&Demand| !demand.charge.ask.shadow && choice(demand) == OnStoreError::Deny;
        if let Some(denied) = demands.iter().find(denies) {
            return Err((denied.charge.rule, error.into()));
        }
        let (now, mut local) = (self.time.now(), Vec::new());
        for (place, (demand, &id)) in demands.iter_mut().zip(ids).enumerate() {
            (demand.charge.reading, demand.charge.source) =
                (Reading::untouched(now), Source::Uncounted);
            if choice(demand) == OnStoreError::Local {
                let table = &self.rules[demand.charge.rule].table;
                if !table.holds(id, now) {
                    let seed = |record| table.seed(id, &demand.charge.ask.quota, record, now);
                    self.cache.seed_from(id, seed);
                }
                demand.charge.source = Source::Fallback;
                local.push(place);
            }
        }
        let decided = self.run(op, &local, demands)?;
        let is_admitted = op == Op::Charge && decided.iter().all(|it| it.charge.admits());
        for (place, demand) in local.into_iter().zip(decided) {
            if is_admitted {
                self.cache.note_fallback_admission(ids[place]);
            }
            demands[place].charge = Charge { source: Source::Fallback, ..demand.charge };
        }
        Ok(())
    }

    /// A refusal, if this process alone holds too many permits for the demand to fit. The store
    /// hears of permits from an outage, or of any that it has lost, only when they are renewed.
    pub(super) fn refusal_of_permits(&self, demand: &Demand) -> Option<Reading> {
        // On Workers the count is no proof, since a cancelled request may never drop its permit.
        if !demand.charge.takes_permits() || demand.charge.ask.shadow || !runtime::CAN_SPAWN {
            return None;
        }
        let peeked = self.run(Op::Peek, &[0], slice::from_ref(demand)).ok()?;
        Some(peeked[0].charge.reading).filter(|reading| !reading.ok)
    }

    /// Repeats here what the store has just done, on the counters that are left from an outage. If
    /// one of them refuses, that refusal takes the place of the store's reading.
    #[inline]
    pub(super) fn follow(&self, op: Op, flight: &Flight<'_>, demands: &mut [Demand], now: Micros) {
        // As of the store's reading, since a window may have ended while the answer was on its way.
        let read_at = demands[0].charge.reading.now.min(now).max(flight.asked_at);
        let is_held = |&place: &usize| self.holds(&demands[place], flight.ids[place], read_at);
        let held = Vec::from_iter((0..demands.len()).filter(is_held));
        if !held.is_empty() {
            let time = &TimeSource::supplied(ManualClock::new(Duration::from_micros(read_at)));
            Fallback { time, ..*self }.follow_held(
                op,
                flight,
                held,
                demands,
                now - read_at.min(now),
            );
        }
    }

    /// [`Fallback::follow`] for the demands at the places `held`, whose readings have this `age`.
    fn follow_held(
        &self,
        op: Op,
        flight: &Flight<'_>,
        mut held: Vec<usize>,
        demands: &mut [Demand],
        age: Micros,
    ) {
        for place in held.extract_if(.., |place| self.cache.fallback_lead(flight.ids[*place]) == 0)
        {
            self.run_one(Op::Reset, &demands[place]);
        }
        let local_op = match (op, &held[..]) {
            (Op::Charge, _) if demands.iter().all(|it| it.charge.admits()) => op,
            (Op::Settle { charged, .. }, &[place]) => {
                let stamp =
                    self.run_one(Op::Peek, &demands[place]).stamp(&demands[place].charge.ask.quota);
                Op::Settle { charged, stamp }
            }
            _ => Op::Peek,
        };
        // The store's readings may already count charges that the fallback has yet to see.
        let unseen =
            Vec::from_iter(held.iter().map(|&at| flight.others_pending(op, flight.ids[at])));
        // A full table only misses this charge, which the store has counted.
        let locals = self.run(local_op, &held, demands).unwrap_or_default();
        let is_undone = local_op == Op::Charge && !locals.iter().all(|it| it.charge.admits());
        for ((place, local), unseen) in held.into_iter().zip(locals).zip(unseen) {
            let read = &mut demands[place].charge.reading;
            // A charge that is about to be refunded brings the store no closer to the fallback.
            if let Some(unseen) = unseen.filter(|_| !(is_undone && local.charge.admits())) {
                let in_store = Reading { now: read.now.saturating_add(age), ..*read };
                self.compare(flight.ids[place], &local, unseen, &in_store);
            }
            if read.ok && !local.charge.admits() {
                *read = local.charge.reading;
            }
        }
    }

    /// Drops the counter `id` once the store's has caught up with it.
    fn compare(&self, id: u64, local: &Demand, unseen: u32, stored: &Reading) {
        let quota = &local.charge.ask.quota;
        let in_fallback = used(&local.charge.reading, quota).saturating_add(unseen);
        // Levels are rounded up, so of two buckets that look alike the one that drains later is fuller.
        let to_drain = |reading: &Reading| reading.least_wait(quota, quota.max_cost().into());
        let is_behind =
            quota.algorithm().is_bucket() && to_drain(stored) < to_drain(&local.charge.reading);
        let in_store = used(stored, quota).saturating_sub(is_behind.into());
        let lead = self.cache.lower_fallback_lead(id, in_fallback.saturating_sub(in_store));
        if lead == 0 {
            self.run_one(Op::Reset, local);
        } else if let Usage::Log(log) = local.charge.reading.usage
            && let left @ 1.. = log.used.saturating_sub(in_store.saturating_add(lead))
        {
            // The entries that the log started from were given the latest times they could have.
            self.run_one(Op::Settle { charged: left, stamp: log.frees_at }, local);
        }
    }

    /// Runs `op` on copies of the demands at `places`.
    fn run(&self, op: Op, places: &[usize], demands: &[Demand]) -> Result<Vec<Demand>, Failure> {
        let mut copies = Vec::from_iter(places.iter().map(|&place| demands[place].clone()));
        run_in_memory(&op, self.rules, &mut copies, self.time).map(|()| copies)
    }

    /// Runs `op` on the demand's counter at a cost of 0, which needs no room and so cannot fail.
    fn run_one(&self, op: Op, demand: &Demand) -> Reading {
        let mut copy = [demand.clone()];
        copy[0].charge.ask = Ask::new(demand.charge.ask.quota, 0);
        let _ = run_in_memory(&op, self.rules, &mut copy, self.time);
        copy[0].charge.reading
    }
}
