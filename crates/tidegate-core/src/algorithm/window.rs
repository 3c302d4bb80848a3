//! Fixed and sliding windows. A fixed window is a sliding one that forgets the previous count.
//! Calendar periods, and permits in memory, are fixed windows with other ends.
//!
//! In place of the previous count, a fixed window counts its resets. They are part of a charge's
//! stamp, so that a charge from before a reset is not refunded out of later ones.

use super::{Counter, div_ceil, div_floor, divisor};
use crate::{Algorithm, Micros, Quota, WHILE_HELD};

/// The count of resets goes back to 1 after this. It is less than the shortest window in
/// microseconds, so no stamp is also the next window's.
const MOST_RESETS: u32 = 999;

/// A window counter as seen at `now`.
pub(super) struct Window<'a> {
    quota: &'a Quota,
    now: Micros,
    end: Micros,
    current: u32,
    previous: u32,
    resets: u32,
}

/// How long a window's count still matters after the window's end.
#[inline]
fn carry_over(quota: &Quota) -> Micros {
    if quota.algorithm == Algorithm::SlidingWindow { quota.window.get() } else { 0 }
}

#[inline]
fn resets(counter: Counter, quota: &Quota) -> u32 {
    if quota.algorithm == Algorithm::SlidingWindow { 0 } else { counter.second }
}

/// The end of the window that holds `now`.
#[inline(always)]
fn window_end(quota: &Quota, now: Micros) -> Micros {
    match quota.algorithm {
        Algorithm::InFlight => WHILE_HELD,
        Algorithm::Calendar => period_end(quota, now),
        _ if quota.from_first_use => now + quota.window.get(),
        _ => now - now % quota.window + quota.window.get(),
    }
}

#[cold]
#[inline(never)]
fn period_end(quota: &Quota, now: Micros) -> Micros {
    quota.period_edges(now).map_or(now, |[_, end, _]| end)
}

impl<'a> Window<'a> {
    /// A time before the stored window counts as that window's start, so a clock that steps back
    /// finds no fresh window.
    #[inline(always)]
    pub(super) fn at(counter: Counter, quota: &'a Quota, now: Micros) -> Self {
        let Counter { spent_at, first: stored_count, second: stored_previous } = counter;
        let stored_end = spent_at.saturating_sub(carry_over(quota));
        let (end, current, previous, resets) = if now < stored_end {
            match resets(counter, quota) {
                0 => (stored_end, stored_count, stored_previous, 0),
                // A key that was reset starts as a new one does, perhaps under a new anchor.
                resets if stored_count == 0 => (window_end(quota, now), 0, 0, resets),
                resets => (stored_end, stored_count, 0, resets),
            }
        } else if now < spent_at {
            (spent_at, 0, stored_count, 0)
        } else {
            (window_end(quota, now), 0, 0, 0)
        };
        Self { quota, now, end, current, previous, resets }
    }

    #[inline]
    fn still_to_run(&self) -> Micros {
        (self.end - self.now).min(self.quota.window.get())
    }

    /// What still counts of the previous window, scaled by the window.
    #[inline(always)]
    fn carried(&self) -> u128 {
        u128::from(self.previous) * u128::from(self.still_to_run())
    }

    /// The largest count of the previous window, up to its own, that weighs `amount` less now.
    fn previous_lighter_by(&self, amount: u32) -> u32 {
        let weight = div_ceil(self.carried(), self.quota.window).saturating_sub(amount.into());
        let count = self.quota.scaled(weight) / u128::from(self.still_to_run());
        count.min(self.previous.into()) as u32
    }

    #[inline(always)]
    pub(super) fn used(&self) -> u64 {
        u64::from(self.current) + div_ceil(self.carried(), self.quota.window)
    }

    /// What this window's own count leaves after `cost` more, if that much fits at all.
    #[inline(always)]
    fn room_after(&self, cost: u64) -> Option<u64> {
        u64::from(self.quota.capacity).checked_sub(u64::from(self.current) + cost)
    }

    #[inline(always)]
    pub(super) fn fits(&self, cost: u32) -> bool {
        self.room_after(cost.into()).is_some_and(|room| {
            u64::from(self.previous) <= room || self.carried() <= self.quota.scaled(room)
        })
    }

    #[inline(always)]
    pub(super) fn add(&self, cost: u32) -> Counter {
        Counter {
            // A key without permits has the time of its last one, which a clock may yet be behind.
            spent_at: match self.quota.is_in_flight() {
                true => WHILE_HELD,
                false => self.end + carry_over(self.quota),
            },
            first: self.current.saturating_add(cost),
            // At most one of the two is not 0.
            second: self.previous | self.resets,
        }
    }

    pub(super) fn add_saturating(&self, cost: u32) -> Counter {
        self.add(cost)
    }

    #[inline]
    pub(super) fn resets_at(&self) -> Micros {
        self.end
    }

    /// When a `cost` that does not fit now will.
    #[inline(always)]
    pub(super) fn ready_at(&self, cost: u64) -> Micros {
        // A previous window's `count` fades to 0 at `end`. This is when it has faded to `room`.
        let faded_at = |end: Micros, count: u32, room: u64| {
            end.saturating_sub(div_floor(self.quota.scaled(room), divisor(count)))
        };
        match self.room_after(cost) {
            Some(room) => faded_at(self.end, self.previous, room),
            None if self.quota.algorithm != Algorithm::SlidingWindow => self.end,
            None => {
                let room = u64::from(self.quota.capacity).saturating_sub(cost);
                faded_at(self.end + self.quota.window.get(), self.current, room)
            }
        }
    }

    /// See [`Counter::earliest_for`].
    pub(super) fn earliest_for(&self, total: u64) -> Micros {
        let limit = divisor(self.quota.limit());
        let excess = (u64::from(self.current) + total).saturating_sub(self.quota.capacity.into());
        let beyond_end = match excess {
            0 if self.used() + total <= self.quota.capacity.into() => return self.now,
            0 => return self.ready_at(total),
            _ if self.quota.algorithm == Algorithm::FixedWindow => {
                ((excess - 1) / limit).saturating_mul(self.quota.window.get())
            }
            // No period of the calendar is an eighth shorter than usual.
            _ if self.quota.algorithm == Algorithm::Calendar => {
                ((excess - 1) / limit).saturating_mul(self.quota.window.get() / 8 * 7)
            }
            _ => div_floor(self.quota.scaled(excess), limit),
        };
        self.end.saturating_add(beyond_end)
    }
}

/// What names the counter's window, in the time between two resets.
#[inline]
pub(crate) fn stamp(counter: Counter, quota: &Quota) -> Micros {
    counter.spent_at + u64::from(resets(counter, quota))
}

fn counts_resets(quota: &Quota) -> bool {
    matches!(quota.algorithm, Algorithm::FixedWindow | Algorithm::Calendar)
}

impl Counter {
    /// What a reset leaves of the counter.
    pub(crate) fn reset(self, quota: &Quota, now: Micros) -> Self {
        match counts_resets(quota) && self.spent_at > now {
            true => Self { first: 0, second: self.second % MOST_RESETS + 1, ..self },
            false => Self::default(),
        }
    }

    /// Whether it holds no more than a reset leaves, and so decides as an absent key does.
    #[doc(hidden)]
    pub fn is_reset_mark(self, quota: &Quota) -> bool {
        counts_resets(quota) && self.first == 0 && self.second > 0
    }
}

/// Takes `amount` off the window that was charged, which `charged` is the [`stamp`] of.
pub(super) fn refund(mut counter: Counter, quota: &Quota, amount: u32, charged: Micros) -> Counter {
    let is_sliding = quota.algorithm == Algorithm::SlidingWindow;
    if stamp(counter, quota) == charged {
        counter.first = counter.first.saturating_sub(amount);
    } else if is_sliding && counter.spent_at == charged.saturating_add(carry_over(quota)) {
        counter.second = counter.second.saturating_sub(amount);
    }
    counter
}

/// Takes `amount` off this window's count, and the rest off what the previous one's weighs.
pub(super) fn credit(counter: Counter, quota: &Quota, amount: u32, now: Micros) -> Counter {
    let window = Window::at(counter, quota, now);
    let previous = window.previous_lighter_by(amount.saturating_sub(window.current));
    let first = counter.first.saturating_sub(amount);
    match quota.algorithm {
        Algorithm::SlidingWindow if window.end == counter.spent_at => {
            Counter { first: previous, ..counter }
        }
        Algorithm::SlidingWindow => Counter { first, second: previous, ..counter },
        _ => Counter { first, ..counter },
    }
}
