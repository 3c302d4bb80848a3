//! What stands in for a store that has failed: each rule's `on_store_error`.
//!
//! A `local` counter starts from the store's last reading and the backlog, and is dropped when the
//! store next answers for it.

use std::{slice, sync::Arc};

use tidegate_core::{Ask, Micros, Op, Reading, StoreError, StoreErrorKind};

use super::{Part, Remote, breaker::Missed};
use crate::{
    active_rule::{ActiveRule, run_in_memory},
    charge::{Charge, Demand, Failure, Source},
    rules::OnStoreError,
    runtime,
};

/// The counters in this process's memory, as one call sees them.
pub(super) struct Fallback<'a> {
    pub(super) rules: &'a [Arc<ActiveRule>],
    /// The names of the call's counters.
    pub(super) ids: &'a [u64],
    pub(super) remote: &'a Remote,
}

impl Fallback<'_> {
    /// Decides a charge or a peek of those `demands` that are in a `missed` call.
    pub(super) fn decide(
        &self,
        op: Op,
        demands: &mut [Demand],
        missed: &[(&Part, Missed)],
    ) -> Result<(), Failure> {
        let error = |place| missed.iter().find(|it| it.0.contains(&place)).map(|it| &it.1.error);
        let failed = demands.iter_mut().enumerate();
        let mut demands =
            Vec::from_iter(failed.filter_map(|(at, it)| Some((it, self.ids[at], error(at)?))));
        let choice = |charge: &Charge, error: &StoreError| {
            match self.rules[charge.rule].policy.on_store_error {
                // The store still counts for everyone else, so a local quota would reward a flood.
                OnStoreError::Local if error.kind() == StoreErrorKind::Overloaded => {
                    OnStoreError::Deny
                }
                choice => choice,
            }
        };
        for (Demand { charge, .. }, _, error) in &demands {
            if !charge.ask.shadow && choice(charge, error) == OnStoreError::Deny {
                return Err((charge.rule, (*error).clone().into()));
            }
        }
        let now = self.remote.store.time.now();
        for (Demand { charge, .. }, ..) in &mut demands {
            (charge.reading, charge.source) = (Reading::untouched(now), Source::Uncounted);
        }
        demands.retain(|(demand, _, error)| choice(&demand.charge, error) == OnStoreError::Local);
        demands.iter().for_each(|(demand, id, _)| self.seed(demand, *id, now));
        let mut local = Vec::from_iter(demands.iter().map(|(demand, ..)| (*demand).clone()));
        run_in_memory(&op, self.rules, &mut local, &self.remote.store.time)?;
        for ((demand, ..), local) in demands.into_iter().zip(local) {
            demand.charge = Charge { source: Source::Fallback, ..local.charge };
        }
        Ok(())
    }

    /// Starts the demand's counter, whose name is `id`, unless it is here already.
    fn seed(&self, Demand { charge, .. }: &Demand, id: u64, now: Micros) {
        let table = &self.rules[charge.rule].table;
        if !charge.ask.quota.is_in_flight() && !table.holds(id, now) {
            table.seed(id, &charge.ask.quota, self.remote.record(id, now).0, now);
        }
    }

    /// Whether the demand's counter has anything in use here from an outage. Permits are counted
    /// here at all times.
    #[inline]
    fn holds(&self, Demand { charge, .. }: &Demand, id: u64, now: Micros) -> bool {
        let table = &self.rules[charge.rule].table;
        table.key_count() > 0 && !charge.ask.quota.is_in_flight() && table.holds(id, now)
    }

    /// Drops the counters for which the store has answered.
    #[inline]
    pub(super) fn forget_answered(&self, demands: &[Demand], now: Micros) {
        for (demand, &id) in demands.iter().zip(self.ids) {
            if demand.charge.source == Source::Store && self.holds(demand, id, now) {
                self.run(Op::Reset, demand, 0);
            }
        }
    }

    /// Settles the one demand's charge at `actual`, if its counter is here.
    pub(super) fn settle(&self, demand: &Demand, actual: u32) -> Option<Reading> {
        self.holds(demand, self.ids[0], self.remote.store.time.now())
            .then(|| self.run(demand.charge.settlement(), demand, actual))?
    }

    /// The place and the refusal of a demand that the store admitted, not knowing all that is in use:
    /// permits that have yet to be renewed, or what the fallback admitted during the call.
    pub(super) fn objection(&self, demands: &[Demand], now: Micros) -> Option<(usize, Reading)> {
        (0..demands.len()).find_map(|at| Some((at, self.refusal(&demands[at], self.ids[at], now)?)))
    }

    fn refusal(&self, demand: &Demand, id: u64, now: Micros) -> Option<Reading> {
        let Charge { ask, source, .. } = &demand.charge;
        if ask.shadow || *source != Source::Store {
            None
        } else if ask.quota.is_in_flight() {
            // On Workers the count is no proof, since a cancelled request may never drop its permit.
            let counts = runtime::CAN_SPAWN && ask.cost > 0;
            counts.then(|| self.run(Op::Peek, demand, ask.cost))?.filter(|reading| !reading.ok)
        } else if self.remote.backlog.len() > 0 {
            let (mut record, has_spending) = self.remote.record(id, now);
            let is_over = has_spending && !record.fits(&Ask::new(ask.quota, 0), now);
            is_over.then(|| record.apply_one(Op::Peek, ask, true, now))
        } else {
            None
        }
    }

    /// Runs `op` on the demand's counter, at `cost`. `None` is a full table.
    fn run(&self, op: Op, demand: &Demand, cost: u32) -> Option<Reading> {
        let mut copy = demand.clone();
        copy.charge.ask.cost = cost;
        run_in_memory(&op, self.rules, slice::from_mut(&mut copy), &self.remote.store.time).ok()?;
        Some(copy.charge.reading)
    }
}
