//! Choosing the keys that a full table forgets.

use std::{cmp::Reverse, sync::atomic::Ordering::Relaxed};

use tidegate_core::{Micros, Quota, WHILE_HELD};

use super::{Table, shard::Shard, slot::Slot};
use crate::Lock;

/// Candidates compared for one eviction.
const SAMPLE: usize = 8;
/// How many waiting keys an eviction passes over before it takes one of them. Otherwise the
/// newcomers to a table of waiting keys would only displace each other, and never be limited.
const LEAST_WAITING: usize = 256;
/// How many it passes over while all that it finds are old penalties.
const MOST_WAITING: usize = 4_096;
/// Ages start here, so that a penalty that starts during a search has one too.
const AGE_OF_NEWEST: u32 = 1 << 20;

impl Table {
    /// The number under which a slot remembers `quota`'s algorithm and window. It is 0 for the
    /// rule's own, for a log, which needs neither, and when all numbers are taken.
    pub(super) fn kind_of(&self, quota: &Quota) -> usize {
        let is_same = |known: &Quota| known.counter_kind() == quota.counter_kind();
        if is_same(&self.quota) || quota.algorithm().keeps_log() {
            return 0;
        }
        let mut kinds = self.other_kinds.get_or_init(Box::default).iter();
        kinds.position(|kind| is_same(kind.get_or_init(|| *quota))).map_or(0, |index| index + 1)
    }

    pub(super) fn quota_of(&self, slot: &Slot) -> &Quota {
        let other = || self.other_kinds.get()?[slot.kind().checked_sub(1)?].get();
        other().unwrap_or(&self.quota)
    }

    /// Evicts up to `most` keys, other than `spare`, while the table is above its bound.
    /// The caller holds no lock.
    pub(super) fn evict_excess(&self, spare: u64, most: usize, now: Micros) {
        for _ in 0..most {
            if self.counts.0.units.load(Relaxed) <= self.max_keys.load(Relaxed) {
                return;
            }
            let Some((shard, victim)) = self.victim(spare, now) else { return };
            let mut shard = shard.lock();
            // A key that was charged or refused since it was sampled stays.
            let found = shard.slots.find(victim.id).filter(|&at| shard.slots[at] == victim);
            let Some(position) = found else { continue };
            if victim.spent_at() <= now {
                self.recount(-1, shard.forget(position), 0);
            } else {
                self.recount(-1, shard.remove(position), 0);
                drop(shard);
                self.counts.0.evictions.fetch_add(1, Relaxed);
                self.warn_full(now, "the least used keys are evicted");
            }
        }
    }

    /// A spent key, or else the least used of a sample. Where nearly all keys are waiting out a
    /// refusal, it is one without a penalty or else the one with the newest, so that a flood of
    /// blocked keys displaces its own.
    fn victim(&self, spare: u64, now: Micros) -> Option<(&Lock<Shard>, Slot)> {
        // Starting near the newcomer keeps the shards' sizes steady, and that memory is in cache.
        let offset = (self.id_of(&(spare, self.evictions())) % 32) as usize;
        let next_penalty = self.counts.0.penalties.load(Relaxed).wrapping_add(AGE_OF_NEWEST);
        // A penalty is old once a twentieth of the table's worth have started after it.
        let oldest_young = AGE_OF_NEWEST as usize + self.max_keys.load(Relaxed) / 20;
        let (mut least_used, mut sampled) = (None, 0);
        let (mut newest_waiting, mut waiting) = (None, 0);
        for lock in self.shards_from(spare) {
            let shard = lock.lock();
            for slot in shard.slots.occupied_from(shard.slots.home(spare) + offset) {
                if slot.holds(spare) {
                    continue;
                } else if slot.spent_at() <= now {
                    return Some((lock, *slot));
                } else if slot.spent_at() == WHILE_HELD {
                    // Its requests are running, and they bound the number of such keys.
                    waiting += 1;
                } else if slot.waits_until() > now {
                    let number = slot.penalty_number();
                    let age = if number == 0 { 0 } else { next_penalty.wrapping_sub(number) };
                    keep_least(
                        &mut newest_waiting,
                        (age, Reverse(slot.waits_until())),
                        (lock, *slot),
                    );
                    waiting += 1;
                } else {
                    keep_least(
                        &mut least_used,
                        shard.used(slot, self.quota_of(slot), now),
                        (lock, *slot),
                    );
                    sampled += 1;
                }
                let is_young =
                    newest_waiting.is_some_and(|((age, _), _)| age as usize <= oldest_young);
                if waiting >= if is_young { LEAST_WAITING } else { MOST_WAITING } {
                    return pick(newest_waiting).or(pick(least_used));
                } else if sampled == SAMPLE {
                    return pick(least_used);
                }
            }
        }
        pick(least_used).or(pick(newest_waiting))
    }
}

fn pick<Rank, T>(least: Option<(Rank, T)>) -> Option<T> {
    least.map(|(_, candidate)| candidate)
}

fn keep_least<Rank: Ord, T>(least: &mut Option<(Rank, T)>, rank: Rank, candidate: T) {
    if least.as_ref().is_none_or(|(lowest, _)| rank < *lowest) {
        *least = Some((rank, candidate));
    }
}
