//! Token bucket and GCRA: one level that drains at limit/window.
//!
//! The state is the time at which the level reaches 0. Seen from an earlier time the level is
//! higher, so a clock that steps back admits nothing extra.

use std::num::NonZeroU64;

use super::{Counter, div_ceil, div_floor, divisor};
use crate::{Micros, Quota, time::DAY};

/// The longest that a bucket may take to drain: ten years.
pub(crate) const MAX_DRAIN: Micros = 3_660 * DAY;

/// Settling stops raising a level here, at twice the largest capacity, where Lua is still exact.
const MAX_LEVEL: u64 = 1 << 33;

/// A bucket's counter as seen at `now`.
pub(super) struct Bucket<'a> {
    quota: &'a Quota,
    now: Micros,
    /// Tokens in use times the window, so that the level drains by exactly `rate` each microsecond.
    level: u128,
    /// The limit at the last charge.
    rate: NonZeroU64,
    /// When the level reaches 0, rounded up.
    empty_at: Micros,
    /// How much `empty_at` was rounded up, in units of 1/`rate` µs.
    rounding: u32,
}

impl<'a> Bucket<'a> {
    #[inline(always)]
    pub(super) fn at(counter: Counter, quota: &'a Quota, now: Micros) -> Self {
        let Counter { spent_at: empty_at, first: rounding, second: rate } = counter;
        if empty_at <= now || rounding >= rate {
            return Self {
                quota,
                now,
                level: 0,
                rate: quota.limit.into(),
                empty_at: now,
                rounding: 0,
            };
        }
        let level = u128::from(empty_at - now) * u128::from(rate) - u128::from(rounding);
        Self { quota, now, level, rate: divisor(rate), empty_at, rounding }
    }

    #[inline(always)]
    fn to_counter(&self, level: u128, rate: NonZeroU64) -> Counter {
        let to_drain = div_ceil(level, rate);
        // The difference is below `rate`, so the low 64 bits hold all of it.
        let rounding = to_drain.wrapping_mul(rate.get()).wrapping_sub(level as u64);
        Counter { spent_at: self.now + to_drain, first: rounding as u32, second: rate.get() as u32 }
    }

    #[inline(always)]
    pub(super) fn used(&self) -> u64 {
        div_ceil(self.level, self.quota.window)
    }

    #[inline(always)]
    fn raised(&self, cost: u64) -> u128 {
        self.level + self.quota.scaled(cost)
    }

    #[inline(always)]
    pub(super) fn fits(&self, cost: u32) -> bool {
        self.raised(cost.into()) <= self.quota.scaled(self.quota.capacity.into())
    }

    #[inline(always)]
    pub(super) fn add(&self, cost: u32) -> Counter {
        let Quota { limit, span: interval, span_extra: interval_remainder, .. } = *self.quota;
        if cost != 1 || self.rate != limit.into() {
            return self.to_counter(self.raised(cost.into()), limit.into());
        }
        // One token adds window/limit to the drain time, and the quota has that division ready.
        let (rounding, borrows) = self.rounding.overflowing_sub(interval_remainder);
        Counter {
            spent_at: self.empty_at + interval + u64::from(borrows),
            first: rounding.wrapping_add(if borrows { limit.get() } else { 0 }),
            second: limit.get(),
        }
    }

    pub(super) fn add_saturating(&self, cost: u32) -> Counter {
        let ceiling = (u128::from(MAX_DRAIN) * u128::from(self.quota.limit()))
            .min(self.quota.scaled(MAX_LEVEL));
        self.to_counter(self.raised(cost.into()).min(ceiling), self.quota.limit.into())
    }

    /// Gives back `amount`, but no more of `charged` than is still to drain.
    pub(super) fn refund(&self, amount: u32, charged: u32, charged_at: Micros) -> Counter {
        let drained = u128::from(self.now.saturating_sub(charged_at)) * u128::from(self.rate.get());
        let undrained = self.quota.scaled(charged.into()).saturating_sub(drained);
        let refund = self.quota.scaled(amount.into()).min(undrained);
        self.to_counter(self.level.saturating_sub(refund), self.rate)
    }

    #[inline]
    pub(super) fn resets_at(&self) -> Micros {
        self.empty_at
    }

    /// How far `cost` would take the level above the capacity.
    #[inline(always)]
    fn overflow(&self, cost: u64) -> u128 {
        self.raised(cost).saturating_sub(self.quota.scaled(self.quota.capacity.into()))
    }

    /// When a `cost` that does not fit now will.
    #[inline(always)]
    pub(super) fn ready_at(&self, cost: u64) -> Micros {
        self.now.saturating_add(div_ceil(self.overflow(cost), self.rate))
    }

    /// See [`Counter::earliest_for`].
    pub(super) fn earliest_for(&self, total: u64) -> Micros {
        let fastest = self.rate.max(self.quota.limit.into());
        self.now.saturating_add(div_floor(self.overflow(total), fastest))
    }
}
