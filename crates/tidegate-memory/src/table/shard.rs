//! The keys behind one lock.

use tidegate_core::{Algorithm, Ask, Micros, Op, Quota, Reading, Record};

use super::{slot::Slot, slots::Slots};

/// A log counts toward the bound as one key for each this many entries, so a key under the
/// default algorithm is always one.
const LOG_ENTRIES_PER_UNIT: usize = 20;
/// Candidates compared for one eviction.
const SAMPLE: usize = 8;

/// What a key with this many log entries counts toward the bound.
pub(super) fn units(log_len: usize) -> usize {
    log_len.div_ceil(LOG_ENTRIES_PER_UNIT).max(1)
}

/// Keys and units that have left a shard.
#[derive(Clone, Copy, Default)]
pub(super) struct Freed {
    pub(super) keys: usize,
    pub(super) units: usize,
}

#[derive(Default)]
pub(super) struct Shard {
    pub(super) slots: Slots,
    /// No state here is spent before this time.
    pub(super) earliest: Micros,
    /// The latest `spent_at` that was forgotten. A clock that steps back behind it must not take
    /// an absent key for a fresh one.
    pub(super) horizon: Micros,
    /// Logs and penalties, which do not fit a slot.
    records: Vec<Record>,
    vacant: Vec<u32>,
}

impl Shard {
    /// Moves the state out of `position`, until [`Shard::put_back`].
    #[inline]
    pub(super) fn lend(&mut self, position: usize) -> Record {
        let slot = self.slots[position];
        match slot.record_index() {
            Some(index) => std::mem::take(&mut self.records[index]),
            None => Record::of_counter(slot.counter(), 0),
        }
    }

    /// Charges the record of `id` where it lies, unless that needs more room.
    #[inline]
    pub(super) fn charge_record(
        &mut self,
        id: u64,
        ask: &Ask,
        clock: impl Fn() -> Micros,
    ) -> Option<Reading> {
        let slot = self.slots.get_mut(id)?;
        let index = slot.record_index().filter(|_| ask.cost > 0)?;
        let (record, now) = (&mut self.records[index], clock());
        if record.log_len().saturating_add(ask.cost as usize) > LOG_ENTRIES_PER_UNIT
            && units(record.log_len_after(ask.cost, now)) != units(record.log_len())
            && ask.quota.algorithm() == Algorithm::SlidingLog
            && record.fits(ask, now)
        {
            return None;
        }
        let reading = record.apply_one(Op::Charge, ask, true, now);
        if !reading.ok && slot.waits_until() > now && slot.spent_at() == record.spent_at() {
            return Some(reading);
        }
        *slot = Slot::of_record(slot.id, index, record.spent_at());
        if !reading.ok {
            slot.wait_until(now + reading.outcome(&ask.quota, ask.cost).wait_micros());
        }
        Some(reading)
    }

    #[inline]
    pub(super) fn put_back(&mut self, position: usize, record: Record, retry_at: Micros) {
        let old = self.slots[position];
        self.slots[position] = self.slot_for(old.id, old.record_index(), record);
        if retry_at > 0 {
            self.slots[position].wait_until(retry_at);
        }
    }

    #[inline]
    fn slot_for(&mut self, id: u64, index: Option<usize>, record: Record) -> Slot {
        let spent_at = record.spent_at();
        self.earliest = self.earliest.min(spent_at);
        if let (None, Some(counter)) = (index, record.as_counter()) {
            return Slot::of_counter(id, counter);
        }
        let index = index.or_else(|| self.vacant.pop().map(|index| index as usize));
        let index = index.unwrap_or_else(|| {
            self.records.push(Record::default());
            self.records.len() - 1
        });
        self.records[index] = record;
        Slot::of_record(id, index, spent_at)
    }

    /// Adds an absent key. Before growing, it drops what was spent by `cutoff`.
    #[inline]
    pub(super) fn insert(&mut self, id: u64, record: Record, cutoff: Micros) -> Freed {
        let mut freed = Freed::default();
        if self.slots.len() >= self.slots.room() {
            freed = self.drop_spent(cutoff);
            // Without this margin, each insert could sweep the shard to free one slot.
            if self.slots.len() >= self.slots.room() * 7 / 8 {
                self.resize(self.slots.len() + 1);
            }
        }
        let slot = self.slot_for(id, None, record);
        self.slots.insert(slot);
        freed
    }

    /// Removes the key at `position` and returns its units.
    pub(super) fn remove(&mut self, position: usize) -> usize {
        let Some(index) = self.slots.remove(position).record_index() else {
            return 1;
        };
        self.vacant.push(index as u32);
        units(std::mem::take(&mut self.records[index]).log_len())
    }

    /// Removes a key whose state is spent.
    pub(super) fn forget(&mut self, position: usize) -> usize {
        self.horizon = self.horizon.max(self.slots[position].spent_at());
        self.remove(position)
    }

    fn drop_spent(&mut self, cutoff: Micros) -> Freed {
        let mut freed = Freed::default();
        if self.earliest > cutoff {
            return freed;
        }
        self.earliest = Micros::MAX;
        // Backward, a removal mostly finds the slots after it already empty and shifts nothing.
        // Starting at an empty slot, it never shifts a key that has not been seen.
        let size = self.slots.size();
        let start = (0..size).find(|&position| self.slots[position].is_empty()).unwrap_or(0);
        for position in (0..start).rev().chain((start..size).rev()) {
            while !self.slots[position].is_empty() {
                let spent_at = self.slots[position].spent_at();
                if spent_at > cutoff {
                    self.earliest = self.earliest.min(spent_at);
                    break;
                }
                freed.units += self.forget(position);
                freed.keys += 1;
            }
        }
        freed
    }

    /// Drops what was spent by `cutoff`, and gives memory back down to room for `reserved` keys.
    pub(super) fn sweep(&mut self, cutoff: Micros, reserved: usize) -> Freed {
        let freed = self.drop_spent(cutoff);
        let needed = self.slots.len().max(reserved);
        if freed.keys > 0 && needed < self.slots.room() / 4 {
            self.resize(needed);
        }
        freed
    }

    pub(super) fn resize(&mut self, len: usize) {
        let old = std::mem::replace(&mut self.slots, Slots::sized_for(len));
        let mut scattered = (!self.vacant.is_empty()).then(|| std::mem::take(&mut self.records));
        self.vacant = Vec::new();
        for (_, mut slot) in old.occupied_from(0).map(|(position, slot)| (position, *slot)) {
            if let (Some(scattered), Some(index)) = (&mut scattered, slot.record_index()) {
                slot.move_record(self.records.len());
                self.records.push(std::mem::take(&mut scattered[index]));
            }
            self.slots.insert(slot);
        }
    }

    /// The position of a spent key, or else of the least used in a small sample.
    pub(super) fn victim(&self, search: &mut VictimSearch<'_>) -> Option<usize> {
        let mut least: Option<(u64, usize)> = None;
        let mut sampled = 0;
        for (position, slot) in
            self.slots.occupied_from(self.slots.home(search.spare) + search.offset)
        {
            if sampled == SAMPLE || search.patience == 0 {
                break;
            } else if slot.id == search.spare {
                continue;
            } else if slot.spent_at() <= search.now {
                return Some(position);
            } else if search.spare_waiting && slot.waits_until() > search.now {
                search.patience -= 1;
                continue;
            }
            let used = match slot.record_index() {
                Some(index) => self.records[index].used(search.quota, search.now),
                None => slot.counter().used(search.quota, search.now),
            };
            least = Some(least.map_or((used, position), |least| least.min((used, position))));
            sampled += 1;
        }
        least.map(|(_, position)| position)
    }
}

/// What to look for in [`Shard::victim`].
pub(super) struct VictimSearch<'a> {
    pub(super) quota: &'a Quota,
    pub(super) now: Micros,
    /// How far from the newcomer's own position to start. Nearby memory is quick to reach.
    pub(super) offset: usize,
    /// The key that needs the room.
    pub(super) spare: u64,
    /// Whether to pass over keys that were refused and are still waiting.
    pub(super) spare_waiting: bool,
    /// How many more of those to pass over.
    pub(super) patience: usize,
}
