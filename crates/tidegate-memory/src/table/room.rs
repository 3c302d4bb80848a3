//! Keeping a table within its bound: counting what it holds, and sweeping spent state.

use std::sync::atomic::Ordering::Relaxed;

use tidegate_core::{Micros, Quota};

use super::{
    Table,
    shard::{Freed, Shard},
    slot::Slot,
};
use crate::Lock;

/// One shard is swept this often, by whichever call comes next.
const SWEEP_INTERVAL: Micros = 100_000;
/// A client far below its limit is spent between its requests. Dropping it at once would make
/// each of them an insertion.
const LEAST_IDLE: Micros = 5_000_000;
/// After its bound was lowered, a table evicts this many extra keys for each new one.
const SHRINK_STEP: usize = 8;
/// It also evicts this many with each sweep.
const SHRINK_STEP_OF_SWEEP: usize = 1_000;

impl Table {
    /// Claims `units` of the bound, if they are free.
    pub(super) fn claim(&self, units: usize) -> bool {
        let max_keys = self.max_keys.load(Relaxed);
        let claim = |held: usize| Some(held + units).filter(|&all| all <= max_keys);
        self.counts.0.units.fetch_update(Relaxed, Relaxed, claim).is_ok()
    }

    /// Notes keys that came or went, and state that was counted as `old_units` and is now
    /// `new_units`.
    #[inline]
    pub(super) fn recount(&self, added_keys: isize, old_units: usize, new_units: usize) {
        if old_units != new_units {
            self.counts.0.units.fetch_add(new_units.wrapping_sub(old_units), Relaxed);
        }
        if added_keys != 0 {
            self.counts.0.keys.fetch_add(added_keys.cast_unsigned(), Relaxed);
        }
    }

    /// Gives the new key `id` a slot in its `shard`, and returns the position.
    #[inline]
    pub(super) fn add_slot(&self, shard: &mut Shard, id: u64, quota: &Quota, now: Micros) -> usize {
        self.release(shard.make_room(self.cutoff(now)));
        shard.slots.insert(Slot::new(id, self.kind_of(quota)))
    }

    #[inline]
    fn release(&self, freed: Freed) {
        self.recount(-freed.keys.cast_signed(), freed.units, 0);
    }

    /// Upkeep after `id` grew by `added_units`: a sweep if one is due, and evictions if the table is
    /// now above its bound. The caller holds no lock.
    pub(super) fn tidy(&self, id: u64, added_units: usize, now: Micros) {
        let step = if self.sweep_if_due(now) { SHRINK_STEP_OF_SWEEP } else { SHRINK_STEP };
        if !self.refuses_when_full.load(Relaxed) {
            self.evict_excess(id, added_units + step, now);
        }
    }

    /// Sweeps shards until one yields a spent key. The caller holds no lock.
    pub(super) fn reclaim(&self, id: u64, now: Micros) -> bool {
        let full_until = &self.counts.0.full_until;
        if now < full_until.load(Relaxed) {
            return false;
        }
        // Published first, so that a key stored meanwhile lowers it through `note_expiry`.
        full_until.store(now + SWEEP_INTERVAL, Relaxed);
        self.shards_from(id).any(|shard| {
            let has_freed = self.sweep(shard, now) > 0;
            self.note_expiry(if has_freed { now } else { shard.lock().earliest });
            has_freed
        })
    }

    #[inline]
    pub(super) fn note_expiry(&self, spent_at: Micros) {
        if self.refuses_when_full.load(Relaxed) {
            self.counts.0.full_until.fetch_min(spent_at, Relaxed);
        }
    }

    pub(super) fn warn_full(&self, now: Micros, consequence: &str) {
        if self.full_warning.is_due(now) {
            tracing::warn!(
                target: "tidegate",
                rule = &*self.name,
                max_keys = self.max_keys.load(Relaxed),
                evictions = self.evictions(),
                "the key table is full, so {consequence}; raise `max_keys` if this is not a flood",
            );
        }
    }

    pub(super) fn reserved_per_shard(&self) -> usize {
        self.initial_capacity.load(Relaxed).div_ceil(self.shards().len())
    }

    /// State spent by this time has been idle long enough to drop unasked.
    #[inline]
    fn cutoff(&self, now: Micros) -> Micros {
        now.saturating_sub(self.idle_timeout.load(Relaxed).max(LEAST_IDLE))
    }

    fn sweep(&self, shard: &Lock<Shard>, cutoff: Micros) -> usize {
        let mut shard = shard.lock();
        let freed = shard.sweep(cutoff, self.reserved_per_shard());
        self.release(freed);
        freed.keys
    }

    /// Sweeps one shard if its turn has come. After a quiet spell, each of the next calls takes
    /// one until all have been swept.
    fn sweep_if_due(&self, now: Micros) -> bool {
        let round = SWEEP_INTERVAL * self.shards().len() as u64;
        let advance = |due: Micros| {
            (now >= due)
                .then(|| due.max((now + SWEEP_INTERVAL).saturating_sub(round)) + SWEEP_INTERVAL)
        };
        let is_due = self.next_sweep_at.fetch_update(Relaxed, Relaxed, advance).is_ok();
        if is_due {
            let next = self.counts.0.next_shard_to_sweep.fetch_add(1, Relaxed);
            self.sweep(self.shard(next as u64), self.cutoff(now));
        }
        is_due
    }

    /// Drops all spent state, one shard at a time, and returns the number of keys dropped.
    pub fn prune(&self, now: Micros) -> usize {
        let cutoff = now.saturating_sub(self.idle_timeout.load(Relaxed));
        self.shards_from(0).map(|shard| self.sweep(shard, cutoff)).sum()
    }

    /// Whether no key has anything in use. It looks again only once those it last found are spent.
    pub(crate) fn is_spent(&mut self, now: Micros) -> bool {
        if self.live_until <= now {
            let shards = self.shards.get_mut().into_iter().flatten();
            let slots = shards.flat_map(|shard| shard.0.get_mut().slots.occupied_from(0));
            self.live_until = slots.map(|slot| slot.spent_at()).max().unwrap_or(0);
        }
        self.live_until <= now
    }
}
