//! The store's last reading of each counter. It keeps a refused client's flood away from the store,
//! and tells the fallback where to start. Nothing here reads a clock or does I/O.

use std::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use foldhash::HashMap;
use smallvec::SmallVec;
use tidegate_core::{Ask, Micros, Op, Reading, Record};
use tidegate_store::lock;

use super::last_read::{Forecast, LastRead};
use crate::charge::{Demand, Source};

const SHARDS: usize = 32;
/// About 100,000 counters in all.
const MOST_PER_SHARD: usize = 3_500;
const SWEEP_INTERVAL: Micros = 5_000_000;
/// A counter is answered from memory until this long after its last refusal.
const FLOOD_ENDS_AFTER: Micros = 1_000_000;
/// Another process may reset or refund the key, so one call of a flood asks again at this age.
const REFRESH_AFTER: Micros = 900_000;
/// An older reading of a refused request's other rules leaves doubt about which rule to report.
const IN_DOUBT_AFTER: Micros = 2 * REFRESH_AFTER;
/// A refused client's calls go to the store over such doubts this many times, and then once in
/// each [`IN_DOUBT_AFTER`].
const DOUBTS_AT_ONCE: u64 = 8;

#[derive(Default)]
pub(super) struct ReadingCache {
    shards: [Mutex<Shard>; SHARDS],
    /// Counts refunds, settlements and resets, which outdate the refusals asked for before them.
    corrections: AtomicU64,
}

#[derive(Default)]
struct Shard {
    known: HashMap<u64, Known>,
    /// Apart from `known`, so that a healthy call looks only at a small map before it is sent.
    watched: HashMap<u64, Watch>,
    next_sweep_at: Micros,
}

struct Known {
    last: LastRead,
    /// When a call that memory could have answered was last sent to the store instead.
    refreshed_at: Micros,
}

/// The recent past of a counter that is being refused or was corrected.
#[derive(Default)]
struct Watch {
    last_event_at: Micros,
    is_refusing: bool,
    /// The cost of the charges that are on their way, and that the store may admit.
    pending: u32,
    /// When the allowance of [`DOUBTS_AT_ONCE`] is whole again.
    doubts_repaid_at: Micros,
    /// The number of the counter's last correction.
    corrected: u64,
}

/// A call that is on its way to the store.
pub(super) struct Flight<'a> {
    cache: &'a ReadingCache,
    ids: &'a [u64],
    asked_at: Micros,
    corrections: u64,
    /// The counters to whose pending cost this call has added, and how much.
    pending: SmallVec<[(u64, u32); 1]>,
}

impl Known {
    /// Whether the caller should ask the store for a new reading. As one ages, one caller is told to.
    fn take_refresh(&mut self, now: Micros) -> bool {
        let is_due = now >= self.last.asked_at.max(self.refreshed_at) + REFRESH_AFTER;
        if is_due {
            self.refreshed_at = now;
        }
        is_due
    }
}

impl Watch {
    fn is_flooded(&self, now: Micros) -> bool {
        self.is_refusing && now < self.last_event_at + FLOOD_ENDS_AFTER
    }

    /// Whether the allowance of [`DOUBTS_AT_ONCE`] has room for one more call, which this uses.
    fn take_doubt(&mut self, now: Micros) -> bool {
        let repaid_at = self.doubts_repaid_at.max(now) + IN_DOUBT_AFTER;
        let has_room = repaid_at <= now + DOUBTS_AT_ONCE * IN_DOUBT_AFTER;
        if has_room {
            self.doubts_repaid_at = repaid_at;
        }
        has_room
    }
}

impl ReadingCache {
    fn shard(&self, id: u64) -> MutexGuard<'_, Shard> {
        lock(&self.shards[id as usize % SHARDS])
    }

    /// A call on the counters `ids` that is sent `now`.
    pub(super) fn flight<'a>(&'a self, ids: &'a [u64], now: Micros) -> Flight<'a> {
        let corrections = self.corrections.load(SeqCst);
        Flight { cache: self, ids, asked_at: now, corrections, pending: SmallVec::new() }
    }

    /// The counter's last reading as a record, which is empty if there is none.
    pub(super) fn last_record(&self, id: u64) -> Record {
        self.shard(id).known.get(&id).map(|known| known.last.to_record()).unwrap_or_default()
    }
}

impl Flight<'_> {
    /// Answers a charge from memory if the store would refuse it, and says whether it did.
    pub(super) fn recall(&mut self, demands: &mut [Demand]) -> bool {
        let (cache, ids, now) = (self.cache, self.ids, self.asked_at);
        let is_flooded = |id| cache.shard(id).watched.get(&id).is_some_and(|it| it.is_flooded(now));
        if !ids.iter().copied().any(is_flooded) {
            return false;
        }

        // The flooded counter that refuses with the longest wait: that wait, and its id.
        let mut refuser: Option<(Micros, u64)> = None;
        let (mut will_pass, mut is_in_doubt) = (true, false);
        for (demand, &id) in demands.iter_mut().zip(ids) {
            let (ask, shard) = (&demand.charge.ask, cache.shard(id));
            let (last, watch) = (shard.known.get(&id).map(|it| &it.last), shard.watched.get(&id));
            let Some(last) = last.filter(|last| last.asked_at <= now && !ask.shadow) else {
                is_in_doubt |= !ask.shadow;
                continue;
            };
            let Forecast { reading, is_exact } =
                last.forecast(ask, watch.map_or(0, |watch| watch.pending), now);
            if !reading.ok && ask.block_for > 0 && reading.blocked_until <= reading.now {
                // Only the store can start the penalty.
                return false;
            }
            if !reading.ok && watch.is_some_and(|watch| watch.is_flooded(now)) {
                let wait = reading.outcome(&ask.quota, ask.cost).wait_micros();
                refuser = refuser.max(Some((wait, id)));
            }
            will_pass &= reading.ok;
            is_in_doubt |= !is_exact || now >= last.asked_at + IN_DOUBT_AFTER;
            (demand.charge.reading, demand.charge.source) = (reading, Source::Remembered);
        }

        for (demand, &id) in demands.iter().zip(ids) {
            if will_pass
                && is_flooded(id)
                && let Some(watch) = cache.shard(id).watch(id)
            {
                let cost = demand.charge.ask.cost.min(u32::MAX - watch.pending);
                watch.pending += cost;
                self.pending.push((id, cost));
            }
        }
        refuser.is_some_and(|(_, id)| !cache.shard(id).should_ask(id, is_in_doubt, now))
    }

    /// Takes in, for each counter, the ask, its reading and whether it admits. `None` is a failure.
    pub(super) fn end<'a>(
        self,
        op: Op,
        answers: impl IntoIterator<Item = Option<(&'a Ask, &'a Reading, bool)>>,
        now: Micros,
    ) {
        for (answer, &id) in answers.into_iter().zip(self.ids) {
            // Any process can free a permit at any time, so such a reading foretells nothing.
            if answer.is_some_and(|(ask, ..)| ask.quota.lease_micros().is_some()) {
                continue;
            }
            let mut shard = self.cache.shard(id);
            if let Some((ask, reading, _)) = answer {
                shard.remember(id, LastRead::new(*reading, ask, self.asked_at, now), now);
            }
            match (op, answer) {
                (Op::Peek, _) | (Op::Charge, Some((.., true))) => {}
                (Op::Charge, Some(_)) => {
                    if let Some(watch) =
                        shard.watch(id).filter(|it| it.corrected <= self.corrections)
                    {
                        (watch.is_refusing, watch.last_event_at) = (true, now);
                    }
                }
                // From now on `on_store_error` decides, not a refusal's memory.
                (Op::Charge, None) => {
                    _ = shard.watched.entry(id).and_modify(|it| it.is_refusing = false)
                }
                // A correction outdates its counter's refusals, even if it failed: it may have run.
                _ => {
                    let corrected = self.cache.corrections.fetch_add(1, SeqCst) + 1;
                    if op == Op::Reset {
                        shard.known.remove(&id);
                    }
                    if let Some(watch) = shard.watch(id) {
                        (watch.is_refusing, watch.last_event_at, watch.corrected) =
                            (false, now, corrected);
                    }
                }
            }
        }
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        for &(id, cost) in &self.pending {
            self.cache.shard(id).watched.entry(id).and_modify(|watch| watch.pending -= cost);
        }
    }
}

impl Shard {
    /// The counter's watch, unless too many are watched.
    fn watch(&mut self, id: u64) -> Option<&mut Watch> {
        match self.watched.len() < MOST_PER_SHARD {
            true => Some(self.watched.entry(id).or_default()),
            false => self.watched.get_mut(&id),
        }
    }

    /// Whether a call that the counter will refuse should go to the store all the same.
    fn should_ask(&mut self, id: u64, is_in_doubt: bool, now: Micros) -> bool {
        let (Some(known), Some(watch)) = (self.known.get_mut(&id), self.watched.get_mut(&id))
        else {
            return true;
        };
        watch.last_event_at = now;
        known.take_refresh(now) || (is_in_doubt && watch.take_doubt(now))
    }

    fn remember(&mut self, id: u64, last: LastRead, now: Micros) {
        if now >= self.next_sweep_at {
            self.sweep(now);
        }
        match self.known.get_mut(&id) {
            Some(known) if last.is_older_than(&known.last) => {}
            Some(known) => known.last = last,
            None => {
                if self.known.len() >= MOST_PER_SHARD {
                    self.evict(now);
                }
                self.known.insert(id, Known { last, refreshed_at: 0 });
            }
        }
    }

    fn sweep(&mut self, now: Micros) {
        self.next_sweep_at = now + SWEEP_INTERVAL;
        let is_recent = |at: Micros| now < at + IN_DOUBT_AFTER;
        self.known.retain(|_, it| is_recent(it.last.asked_at) || !it.last.is_spent(now));
        self.known.shrink_to(2 * self.known.len());
        self.watched.retain(|_, it| is_recent(it.last_event_at) || it.pending > 0);
        self.watched.shrink_to(2 * self.watched.len());
    }

    /// Forgets the quarter of the counters that have the least in use.
    fn evict(&mut self, now: Micros) {
        let ranks = self.known.iter().map(|(&id, known)| (known.last.worth(now), id));
        let mut ranks = Vec::from_iter(ranks);
        for (_, id) in ranks.select_nth_unstable(MOST_PER_SHARD / 4).0 {
            self.known.remove(id);
            if self.watched.get(id).is_some_and(|watch| watch.pending == 0) {
                self.watched.remove(id);
            }
        }
    }
}
