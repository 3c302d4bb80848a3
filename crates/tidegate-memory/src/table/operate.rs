//! The general path: any operation on any entries, through [`Record`].

use std::{ptr, sync::atomic::Ordering::Relaxed};

use smallvec::SmallVec;
use tidegate_core::{Micros, Op, Reading, Record};

use super::{
    Entry, Table,
    shard::{Shard, units, units_after},
};

/// What an operation keeps for each entry.
#[derive(Clone, Copy, Default)]
struct Step {
    /// Which of the operation's locks guards the entry.
    lock: usize,
    /// The units claimed for it in a table that refuses when full.
    claimed: usize,
    /// The units that the key grew by.
    added: usize,
    /// A shadow rule must not fail the request, so at a full table it goes uncounted.
    is_skipped: bool,
}

impl Table {
    /// [`Table::run`] without trying the short path.
    #[inline(never)]
    pub(crate) fn run_general(
        op: Op,
        entries: &mut [Entry<'_>],
        clock: &dyn Fn() -> Micros,
    ) -> Result<(), usize> {
        // One order of locking for all callers, so that none waits for another in a circle.
        let mut locks = SmallVec::<[_; 4]>::new();
        entries.iter().for_each(|entry| locks.push(entry.table.shard(entry.id)));
        locks.sort_unstable_by_key(|&lock| ptr::from_ref(lock));
        locks.dedup_by_key(|lock| ptr::from_ref(*lock));
        let mut steps = SmallVec::<[_; 4]>::new();
        for entry in &*entries {
            let own = ptr::from_ref(entry.table.shard(entry.id));
            let lock = locks.partition_point(|&lock| ptr::from_ref(lock) < own);
            steps.push(Step { lock, ..Step::default() });
        }
        loop {
            let mut shards = SmallVec::<[_; 4]>::new();
            locks.iter().for_each(|lock| shards.push(lock.lock()));
            let now = clock();
            let located =
                || entries.iter().zip(&steps).map(|(entry, step)| (entry, &shards[step.lock]));
            let at = located().fold(now, |at, (entry, shard)| shard.not_before(entry.id, at));
            let admitted = entries.len() == 1
                || located().all(|(Entry { id, ask, .. }, shard)| {
                    shard.read(*id, &ask.quota).unwrap_or_default().admits(ask, at)
                });
            let lacking = entries.iter().zip(&mut steps).position(|(entry, step)| {
                !entry.claim_room(op, admitted, &shards[step.lock], step, at)
            });
            let Some(lacking) = lacking else {
                for (entry, step) in entries.iter_mut().zip(&mut steps) {
                    let op = if step.is_skipped { Op::Peek } else { op };
                    let reading = entry.apply(op, admitted, &mut shards[step.lock], step, at);
                    *entry.reading = Reading { now, ..reading };
                }
                drop(shards);
                if matches!(op, Op::Charge | Op::Settle { .. }) {
                    for (entry, step) in entries.iter().zip(&steps) {
                        entry.table.tidy(entry.id, step.added, now);
                    }
                }
                return Ok(());
            };
            drop(shards);
            for (entry, step) in entries.iter().zip(&mut steps) {
                entry.table.recount(0, std::mem::take(&mut step.claimed), 0);
            }
            let Entry { table, id, ask, .. } = entries[lacking];
            if !table.reclaim(id, at) {
                table.warn_full(at, "new keys are refused");
                if !ask.shadow {
                    return Err(lacking);
                }
                steps[lacking].is_skipped = true;
            }
        }
    }
}

impl Entry<'_> {
    /// Claims the room that `op` will need, if the table refuses when full. One that evicts makes
    /// room afterwards.
    fn claim_room(
        &self,
        op: Op,
        admitted: bool,
        shard: &Shard,
        step: &mut Step,
        now: Micros,
    ) -> bool {
        let Self { table, id, ask, .. } = *self;
        let added = match op {
            Op::Charge if admitted => ask.cost,
            Op::Settle { charged, .. } => ask.cost.saturating_sub(charged),
            _ => 0,
        };
        if added == 0 || step.is_skipped || !table.refuses_when_full.load(Relaxed) {
            return true;
        }
        let record = shard.read(id, &ask.quota);
        let held = record.as_deref().map_or(0, units);
        let record = record.unwrap_or_default();
        let needed = units_after(&record, &ask.quota, added, now).saturating_sub(held);
        if needed == 0 || (op == Op::Charge && !record.fits(ask, now)) {
            return true;
        }
        let has_room = table.claim(needed);
        step.claimed = if has_room { needed } else { 0 };
        has_room
    }

    /// Runs `op` on the key's record, and stores the result.
    fn apply(
        &self,
        op: Op,
        admitted: bool,
        shard: &mut Shard,
        step: &mut Step,
        now: Micros,
    ) -> Reading {
        let Self { table, id, ask, .. } = *self;
        let position = shard.slots.find(id);
        let mut record = position.map_or_else(Record::default, |at| shard.take(at, &ask.quota));
        let held = position.map_or(0, |_| units(&record));
        let was_blocked_until = record.blocked_until();
        let reading = record.apply_one(op, ask, admitted, now);

        if record.spent_at() == 0 && (op == Op::Reset || position.is_none()) {
            let removed = position.map(|position| shard.remove(position));
            table.recount(-isize::from(removed.is_some()), held + step.claimed, 0);
            return reading;
        }
        step.added = units(&record).saturating_sub(held);
        table.recount(position.is_none().into(), held + step.claimed, units(&record));
        table.note_expiry(record.spent_at());
        let position = position.unwrap_or_else(|| table.add_slot(shard, id, &ask.quota, now));
        let old = shard.slots[position];
        let penalty_number = match record.blocked_until() == was_blocked_until {
            true => old.penalty_number(),
            false => table.counts.0.penalties.fetch_add(1, Relaxed).wrapping_add(1),
        };
        shard.put(position, record, &ask.quota, penalty_number);
        let waits_until = match op {
            Op::Charge if !reading.ok => now + reading.outcome(&ask.quota, ask.cost).wait_micros(),
            Op::Charge if admitted && ask.cost > 0 => 0,
            Op::Reset => 0,
            _ => old.waits_until(),
        };
        if waits_until > 0 {
            shard.slots[position].wait_until(waits_until);
        }
        reading
    }
}
