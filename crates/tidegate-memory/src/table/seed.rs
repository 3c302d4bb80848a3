//! Starting a counter from what another store has said of it.

use std::sync::atomic::Ordering::Relaxed;

use tidegate_core::{Micros, Quota, Record};

use super::{Table, shard::units};

impl Table {
    /// Whether the counter `id` has anything in use.
    pub fn holds(&self, id: u64, now: Micros) -> bool {
        let shard = self.shard(id).lock();
        shard.slots.find(id).is_some_and(|position| shard.slots[position].spent_at() > now)
    }

    /// Starts the counter `id` from `record`, and says whether it did. It does not if the counter
    /// has anything in use, or if the table is full and set to refuse new keys.
    pub fn seed(&self, id: u64, quota: &Quota, record: Record, now: Micros) -> bool {
        let mut shard = self.shard(id).lock();
        if let Some(position) = shard.slots.find(id) {
            if shard.slots[position].spent_at() > now {
                return false;
            }
            self.recount(-1, shard.remove(position), 0);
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
