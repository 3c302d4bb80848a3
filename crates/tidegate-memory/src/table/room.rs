//! Keeping a table within its bound: reserving room, evicting, and sweeping spent state.

use std::sync::atomic::Ordering::Relaxed;

use tidegate_core::{CheckError, Micros};

use super::{
    Table, WhenFull,
    shard::{Freed, VictimSearch},
};

/// One shard is swept this often, by whichever call comes next.
const SWEEP_INTERVAL: Micros = 100_000;
/// A client far below its limit is spent between its requests. Dropping it at once would make
/// each of them an insertion.
const LEAST_IDLE: Micros = 5_000_000;
/// How many waiting keys an eviction passes over before it takes one of them.
const PATIENCE: usize = 256;

impl Table {
    /// Claims `units` of the bound, if they are free.
    #[inline]
    pub(super) fn reserve(&self, units: usize) -> bool {
        let claim = |held: usize| Some(held + units).filter(|&all| all <= self.bounds.max_keys);
        self.counts.0.units.fetch_update(Relaxed, Relaxed, claim).is_ok()
    }

    #[inline]
    pub(super) fn release(&self, freed: Freed) {
        if freed.units > 0 {
            self.counts.0.units.fetch_sub(freed.units, Relaxed);
        }
        if freed.keys > 0 {
            self.counts.0.keys.fetch_sub(freed.keys, Relaxed);
        }
    }

    /// Frees some room for the key `id`. `Ok(false)` means that no other key is left.
    /// The caller holds no lock.
    #[cold]
    pub(super) fn make_room(&self, id: u64, now: Micros) -> Result<bool, CheckError> {
        match self.bounds.when_full {
            WhenFull::Evict => Ok(self.evict(id, now, true) || self.evict(id, now, false)),
            WhenFull::Refuse if self.reclaim(id, now) => Ok(true),
            WhenFull::Refuse => {
                self.warn_full(now, "new keys are refused");
                Err(CheckError::TableFull)
            }
        }
    }

    /// Starts in the newcomer's own shard, which keeps the shards' sizes steady.
    fn shards_from(&self, id: u64) -> impl Iterator<Item = super::Guard<'_>> {
        (0..self.shards.len() as u64).map(move |step| self.lock(id.wrapping_add(step)))
    }

    fn evict(&self, id: u64, now: Micros, spare_waiting: bool) -> bool {
        let mut search = VictimSearch {
            quota: &self.quota,
            now,
            offset: (self.id_of(&(id, self.evictions())) % 32) as usize,
            spare: id,
            spare_waiting,
            patience: PATIENCE,
        };
        for mut shard in self.shards_from(id) {
            match shard.victim(&mut search) {
                Some(position) if shard.slots[position].spent_at() <= now => {
                    self.release(Freed { keys: 1, units: shard.forget(position) });
                }
                Some(position) => {
                    self.release(Freed { keys: 1, units: shard.remove(position) });
                    drop(shard);
                    self.counts.0.evictions.fetch_add(1, Relaxed);
                    self.warn_full(now, "the least used keys are evicted");
                }
                None if search.patience == 0 => break,
                None => continue,
            }
            return true;
        }
        false
    }

    /// Sweeps shards until one yields a spent key.
    fn reclaim(&self, id: u64, now: Micros) -> bool {
        let full_until = &self.counts.0.full_until;
        if now < full_until.load(Relaxed) {
            return false;
        }
        // Published first, so that a key stored meanwhile lowers it through `note_expiry`.
        full_until.store(now + SWEEP_INTERVAL, Relaxed);
        for mut shard in self.shards_from(id) {
            let freed = shard.sweep(now, self.reserved_per_shard());
            self.note_expiry(if freed.keys > 0 { now } else { shard.earliest });
            if freed.keys > 0 {
                self.release(freed);
                return true;
            }
        }
        false
    }

    #[inline]
    pub(super) fn note_expiry(&self, spent_at: Micros) {
        if self.bounds.when_full == WhenFull::Refuse {
            self.counts.0.full_until.fetch_min(spent_at, Relaxed);
        }
    }

    fn warn_full(&self, now: Micros, consequence: &str) {
        if self.full_warning.is_due(now) {
            tracing::warn!(
                target: "tidegate",
                rule = &*self.name,
                max_keys = self.bounds.max_keys,
                evictions = self.evictions(),
                "the key table is full, so {consequence}; raise `max_keys` if this is not a flood",
            );
        }
    }

    fn reserved_per_shard(&self) -> usize {
        self.bounds.initial_capacity.div_ceil(self.shards.len())
    }

    /// State spent by this time has been idle long enough to drop unasked.
    #[inline]
    pub(super) fn cutoff(&self, now: Micros) -> Micros {
        now.saturating_sub(self.bounds.idle_timeout.max(LEAST_IDLE))
    }

    fn sweep_shard(&self, index: usize, cutoff: Micros) -> usize {
        let freed = self.lock(index as u64).sweep(cutoff, self.reserved_per_shard());
        self.release(freed);
        freed.keys
    }

    /// Sweeps one shard if its turn has come. After a quiet spell, each of the next calls takes
    /// one until all have been swept. The caller holds no lock.
    #[inline]
    pub(super) fn sweep_if_due(&self, now: Micros) {
        let round = SWEEP_INTERVAL * self.shards.len() as u64;
        let advance = |due: Micros| {
            (now >= due)
                .then(|| due.max((now + SWEEP_INTERVAL).saturating_sub(round)) + SWEEP_INTERVAL)
        };
        if self.next_sweep_at.fetch_update(Relaxed, Relaxed, advance).is_ok() {
            self.sweep_shard(
                self.counts.0.next_shard_to_sweep.fetch_add(1, Relaxed),
                self.cutoff(now),
            );
        }
    }

    /// Drops all spent state, one shard at a time, and returns the number of keys dropped.
    pub fn prune(&self, now: Micros) -> usize {
        let cutoff = now.saturating_sub(self.bounds.idle_timeout);
        (0..self.shards.len()).map(|index| self.sweep_shard(index, cutoff)).sum()
    }
}
