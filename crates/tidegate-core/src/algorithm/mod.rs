//! The algorithms, as pure functions of state, time and cost. All arithmetic is exact.

mod bucket;
mod kind;
mod log;
pub(crate) mod window;

use std::num::NonZeroU64;

use bucket::Bucket;
pub(crate) use bucket::MAX_DRAIN;
pub use kind::Algorithm;
pub use log::{Hits, LogSummary};
pub(crate) use log::{Log, MAX_LOG_LEN};
use window::Window;

use crate::{Micros, Quota};

/// The whole state of one key under any algorithm but the sliding log.
///
/// | Algorithm | `spent_at` | `first` | `second` |
/// |---|---|---|---|
/// | fixed window, calendar | the window's end | its count | how often it was reset |
/// | in flight | later than any clock reads | the permits held | 0 |
/// | sliding window | the next window's end | this window's count | the previous one's |
/// | token bucket, GCRA | when the level is 0, rounded up | that rounding, in 1/`second` µs | the limit at the last charge |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counter {
    /// From this time on, the counter is as good as absent.
    pub spent_at: Micros,
    /// A window's count, or a bucket's rounding.
    pub first: u32,
    /// The previous window's count, a fixed window's resets, or a bucket's rate.
    pub second: u32,
}

/// Evaluates `$body` with `$state` bound to the counter as its algorithm sees it at `$now`.
macro_rules! with_state {
    ($counter:expr, $quota:expr, $now:expr, |$state:ident| $body:expr) => {
        match $quota.algorithm {
            Algorithm::TokenBucket | Algorithm::Gcra => {
                let $state = Bucket::at($counter, $quota, $now);
                $body
            }
            _ => {
                let $state = Window::at($counter, $quota, $now);
                $body
            }
        }
    };
}

impl Counter {
    /// The counter after a charge of `cost`, or `None` if that does not fit.
    #[inline(always)]
    pub fn try_charge(self, quota: &Quota, cost: u32, now: Micros) -> Option<Self> {
        with_state!(self, quota, now, |state| state.fits(cost).then(|| state.add(cost)))
    }

    /// What is in use, rounded up.
    #[inline(always)]
    pub fn used(self, quota: &Quota, now: Micros) -> u64 {
        with_state!(self, quota, now, |state| state.used())
    }

    pub(crate) fn fits(self, quota: &Quota, cost: u32, now: Micros) -> bool {
        with_state!(self, quota, now, |state| state.fits(cost))
    }

    /// Charges `cost` whether it fits or not. See [`Ask::waited`](crate::Ask::waited).
    pub(crate) fn add(self, quota: &Quota, cost: u32, now: Micros, waited: Micros) -> Self {
        let empty_since = match quota.algorithm {
            Algorithm::TokenBucket | Algorithm::Gcra => self.spent_at.min(now),
            _ => now,
        };
        let at = empty_since.max(now.saturating_sub(waited));
        with_state!(self, quota, at, |state| state.add_saturating(cost))
    }

    /// Gives back up to `amount` of a charge of `charged` that was given `stamp`.
    pub(crate) fn refund(
        self,
        quota: &Quota,
        amount: u32,
        charged: u32,
        stamp: Micros,
        now: Micros,
    ) -> Self {
        if self.spent_at <= now {
            return self;
        }
        match quota.algorithm {
            Algorithm::TokenBucket | Algorithm::Gcra => {
                Bucket::at(self, quota, now).refund(amount, charged, stamp)
            }
            _ => window::refund(self, quota, amount, stamp),
        }
    }

    /// Takes up to `amount` off what is in use.
    pub(crate) fn credit(self, quota: &Quota, amount: u32, now: Micros) -> Self {
        match quota.algorithm.is_bucket() {
            _ if amount == 0 || self.spent_at <= now => self,
            true => self.refund(quota, amount, amount, now, now),
            false => window::credit(self, quota, amount, now),
        }
    }

    /// What remains, when the window ends or the bucket is empty, and when `cost` can pass.
    #[inline(always)]
    pub(crate) fn status(self, quota: &Quota, cost: u32, now: Micros) -> (u32, Micros, Micros) {
        with_state!(self, quota, now, |state| {
            let remaining = u64::from(quota.capacity).checked_sub(state.used());
            let fits = remaining >= Some(cost.into());
            let ready_at = if fits { now } else { state.ready_at(cost.into()) };
            (remaining.unwrap_or(0) as u32, state.resets_at(), ready_at)
        })
    }

    /// No later than the time by which requests that cost `total` together can all have passed.
    pub(crate) fn earliest_for(self, quota: &Quota, total: u64, now: Micros) -> Micros {
        with_state!(self, quota, now, |state| state.earliest_for(total))
    }
}

/// Divides, rounding down and saturating. Most products fit 64 bits, where division is one
/// instruction.
#[inline(always)]
fn div_floor(dividend: u128, divisor: NonZeroU64) -> u64 {
    match u64::try_from(dividend) {
        Ok(small) => small / divisor,
        Err(_) => u64::try_from(dividend / u128::from(divisor.get())).unwrap_or(u64::MAX),
    }
}

#[inline(always)]
fn div_ceil(dividend: u128, divisor: NonZeroU64) -> u64 {
    div_floor(dividend + u128::from(divisor.get() - 1), divisor)
}

/// A stored count as a divisor. Zero is only ever read from foreign data.
#[inline]
fn divisor(count: u32) -> NonZeroU64 {
    NonZeroU64::new(count.into()).unwrap_or(NonZeroU64::MIN)
}
