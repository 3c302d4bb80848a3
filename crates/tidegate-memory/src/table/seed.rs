//! Clearing an unused counter, and starting one from what another store has said of it.

use std::sync::atomic::Ordering::Relaxed;

use tidegate_core::{Micros, Quota, Record};

use super::{
    Table,
    shard::{Shard, units},
    slot::{Form, Slot},
};

impl Table {
    fn is_in_use(&self, slot: &Slot, now: Micros) -> bool {
        let is_mark =
            || slot.form() == Form::Counter && slot.counter().is_reset_mark(self.quota_of(slot));
        slot.spent_at() > now && !is_mark()
    }

    /// Removes the key `id`, unless it has something in use. Says whether it is now absent.
    fn vacate(&self, shard: &mut Shard, id: u64, now: Micros) -> bool {
        match shard.slots.find(id) {
            Some(position) if self.is_in_use(&shard.slots[position], now) => return false,
            Some(position) => self.recount(-1, shard.remove(position), 0),
            None => {}
        }
        true
    }

    /// Removes the mark that a reset has left of the key `id`.
    pub(crate) fn remove_unused(&self, id: u64, now: Micros) {
        self.vacate(&mut self.shard(id).lock(), id, now);
    }

    /// Whether the counter `id` has anything in use.
    pub fn holds(&self, id: u64, now: Micros) -> bool {
        let shard = self.shard(id).lock();
        shard.slots.find(id).is_some_and(|position| self.is_in_use(&shard.slots[position], now))
    }

    /// Starts the counter `id` from `record`, and says whether it did. It does not if the counter
    /// has anything in use, or if the table is full and set to refuse new keys.
    pub fn seed(&self, id: u64, quota: &Quota, record: Record, now: Micros) -> bool {
        let mut shard = self.shard(id).lock();
        if !self.vacate(&mut shard, id, now) {
            return false;
        }
        let units = units(&record);
        let claimed = if self.refuses_when_full.load(Relaxed) { units } else { 0 };
        if record.spent_at() <= now || (claimed > 0 && !self.claim(claimed)) {
            return false;
        }
        self.recount(1, claimed, units);
        self.note_expiry(record.spent_at());
        let position = self.add_slot(&mut shard, id, quota, now);
        shard.put(position, record, quota, 0);
        drop(shard);
        self.tidy(id, units, now);
        true
    }
}
