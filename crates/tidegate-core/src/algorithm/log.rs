//! The sliding log: one entry for each unit spent, holding the time at which it leaves.

use std::collections::VecDeque;

use crate::{Micros, Quota};

/// The largest limit of a log. Only the newest `limit` entries decide anything, so a log that
/// settling pushes past this length drops its oldest.
pub(crate) const MAX_LOG_LEN: usize = 10_000;

/// Leaving times, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Log(pub(crate) VecDeque<Micros>);

/// What a decision needs to know of a sliding log, so that a store need not send all of it.
///
/// The live entries are those that leave later than now, counted here from 0, oldest first.
/// A time that does not apply is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogSummary {
    /// The number of live entries.
    pub used: u32,
    /// When `remaining` next grows: the leaving time of entry `max(0, used − limit)`.
    pub frees_at: Micros,
    /// When the asked cost fits: the leaving time of entry `used + cost − limit − 1`.
    pub fits_at: Micros,
    /// The leaving time of the newest live entry.
    pub empty_at: Micros,
}

/// The rules of a sliding log, for any way of holding its leaving times in order.
#[doc(hidden)]
pub trait Hits {
    /// The leaving time of the entry that has `newer` entries after it, or 0 if there is none.
    fn nth_newest(&self, newer: usize) -> Micros;

    /// The number of entries that leave later than `now`.
    fn used(&self, now: Micros) -> usize;

    /// Whether `cost` more entries would leave at most `limit` live.
    #[inline(always)]
    fn has_room(&self, limit: u32, cost: u32, now: Micros) -> bool {
        limit.checked_sub(cost).is_some_and(|others| self.nth_newest(others as usize) <= now)
    }

    /// What a decision on `cost` needs to know.
    #[inline(always)]
    fn summary(&self, quota: &Quota, cost: u32, now: Micros) -> LogSummary {
        let (used, limit) = (self.used(now), quota.capacity as usize);
        let live = |newer: usize| if newer < used { self.nth_newest(newer) } else { 0 };
        LogSummary {
            used: used as u32,
            frees_at: live(used.min(limit).saturating_sub(1)),
            fits_at: live(limit.saturating_sub(cost as usize)),
            empty_at: live(0),
        }
    }
}

impl Hits for Log {
    #[inline]
    fn nth_newest(&self, newer: usize) -> Micros {
        self.0.iter().nth_back(newer).copied().unwrap_or(0)
    }

    #[inline]
    fn used(&self, now: Micros) -> usize {
        self.0.len() - self.expired(now)
    }
}

impl Log {
    #[inline]
    fn expired(&self, now: Micros) -> usize {
        match self.0.front() {
            Some(&oldest) if oldest <= now => self.0.partition_point(|&leaves| leaves <= now),
            _ => 0,
        }
    }

    /// Logs `cost` hits, and drops the entries that have left.
    #[inline]
    pub(crate) fn add(&mut self, quota: &Quota, cost: u32, now: Micros) {
        // Never before the newest entry, so that a clock that steps back admits nothing extra.
        let leaves =
            self.nth_newest(0).max(now + quota.lease_micros().unwrap_or(quota.window.get()));
        let added = MAX_LOG_LEN.min(cost as usize);
        let dropped = self.expired(now).max((self.0.len() + added).saturating_sub(MAX_LOG_LEN));
        if dropped > 0 {
            self.0.drain(..dropped);
            self.release_slack();
        }
        for _ in 0..added {
            self.0.push_back(leaves);
        }
    }

    /// Removes up to `amount` live entries that leave at `stamp`.
    pub(crate) fn refund(&mut self, amount: u32, stamp: Micros, now: Micros) {
        if stamp > now {
            let start = self.0.partition_point(|&leaves| leaves < stamp);
            let end = self.0.partition_point(|&leaves| leaves <= stamp);
            self.0.drain(start..end.min(start.saturating_add(amount as usize)));
            self.release_slack();
        }
    }

    /// Removes up to `amount` of the newest live entries.
    pub(crate) fn credit(&mut self, amount: u32, now: Micros) {
        self.0.truncate(self.0.len() - self.used(now).min(amount as usize));
        self.release_slack();
    }

    /// Memory bounds count entries, so a log that was once long must give back its allocation.
    fn release_slack(&mut self) {
        if self.0.capacity() > 32.max(4 * self.0.len()) {
            self.0.shrink_to(2 * self.0.len());
        }
    }
}

impl LogSummary {
    /// No later than the time by which requests that cost `total` together can all have passed.
    pub(crate) fn earliest_for(&self, quota: &Quota, total: u64, now: Micros) -> Micros {
        let limit = u64::from(quota.capacity);
        let used = u64::from(self.used).min(limit);
        let Some(excess) = (used + total).checked_sub(limit + 1) else {
            return now;
        };
        // Each of the log's `limit` places frees once a window: first the places that are in use,
        // and then the places that the requests would take now.
        let first_turn = match excess % limit + 1 {
            place if place > used => now + quota.window.get(),
            place if place == used => self.empty_at,
            _ => self.frees_at,
        };
        first_turn.saturating_add((excess / limit).saturating_mul(quota.window.get()))
    }
}
