//! The wall clock at the price of the processor's cycle counter.
//!
//! The real clocks are read at least once a millisecond, and the counter only fills the gaps. So
//! nothing drifts, and the error stays below the microsecond that decisions are made in.

use std::{
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant, SystemTime},
};

use tidegate_core::{MAX_TIME, Micros};

use super::LEAD;
use crate::lock;

/// Time is kept here in eighths of a microsecond, so that rounding never makes it step back.
const FRACTION_BITS: u32 = 3;
const MICROSECOND: u64 = 1 << FRACTION_BITS;
const LONGEST_GAP: u64 = 1_000 * MICROSECOND;

pub(super) struct WallClock {
    counter: quanta::Clock,
    /// Time per cycle, times 2^64; or 0 for a counter too coarse to use.
    cycle_length: u64,
    /// Wall time less counter time.
    offset: AtomicU64,
    /// The counter time at which `offset` was measured.
    measured_at: AtomicU64,
    started: Instant,
    follower: Mutex<Follower>,
}

fn fine(duration: Duration) -> u64 {
    (duration.as_nanos() * u128::from(MICROSECOND) / 1_000).min((MAX_TIME * MICROSECOND).into())
        as u64
}

impl WallClock {
    pub(super) fn shared() -> &'static Self {
        static CLOCK: LazyLock<WallClock> = LazyLock::new(|| {
            let counter = quanta::Clock::new();
            let cycle_length = fine(counter.delta(0, 1 << 32)).checked_mul(1 << 32).unwrap_or(0);
            WallClock {
                counter,
                // A little slow, so that each measurement moves time forward.
                cycle_length: cycle_length - cycle_length / 2_048,
                offset: AtomicU64::new(0),
                measured_at: AtomicU64::new(u64::MAX / 2),
                started: Instant::now(),
                follower: Mutex::default(),
            }
        });
        &CLOCK
    }

    #[inline(always)]
    fn counter_time(&self) -> u64 {
        ((u128::from(self.counter.raw()) * u128::from(self.cycle_length)) >> 64) as u64
    }

    #[inline(always)]
    pub(super) fn now(&self) -> Micros {
        let measured_at = self.measured_at.load(Ordering::Acquire);
        let offset = self.offset.load(Ordering::Relaxed);
        let counted = self.counter_time();
        if counted.wrapping_sub(measured_at) < LONGEST_GAP {
            counted.wrapping_add(offset) >> FRACTION_BITS
        } else {
            self.measure()
        }
    }

    #[cold]
    fn measure(&self) -> Micros {
        let mut follower = lock(&self.follower);
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let before = self.counter_time();
        let uptime = self.started.elapsed();
        let after = self.counter_time();
        let now = follower.follow(fine(uptime), fine(wall));
        let lead = (now - fine(wall)) >> FRACTION_BITS;
        let lead = if lead < 1_000_000 { 0 } else { lead };
        // Every check reads the lead, so it is written only when it changes.
        if LEAD.load(Ordering::Relaxed) != lead {
            LEAD.store(lead, Ordering::Relaxed);
        }
        // A thread that was interrupted between the readings has measured nothing.
        if after.wrapping_sub(before) < 4 * MICROSECOND && self.cycle_length > 0 {
            self.offset.store(now.wrapping_sub(before), Ordering::Relaxed);
            self.measured_at.store(before, Ordering::Release);
        }
        now >> FRACTION_BITS
    }
}

/// Follows the wall clock forward at once, and backward only by running slow.
#[derive(Default)]
struct Follower {
    uptime: u64,
    time: u64,
}

impl Follower {
    fn follow(&mut self, uptime: u64, wall: u64) -> u64 {
        let elapsed = uptime.saturating_sub(self.uptime);
        self.uptime = uptime;
        self.time = wall.max(self.time + elapsed - elapsed / 64);
        self.time
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000 * MICROSECOND;

    #[test]
    fn a_wall_clock_set_back_is_met_again_without_time_standing_still() {
        let mut follower = Follower::default();
        assert_eq!(follower.follow(0, 1_000 * SECOND), 1_000 * SECOND);
        // Ten seconds back, then 64 seconds on.
        assert_eq!(follower.follow(64 * SECOND, 1_054 * SECOND), 1_063 * SECOND);
        assert_eq!(follower.follow(700 * SECOND, 1_690 * SECOND), 1_690 * SECOND);
    }

    #[test]
    fn a_wall_clock_that_drifts_for_months_is_followed() {
        for wall_hour in [3_599 * SECOND, 3_601 * SECOND] {
            let mut follower = Follower::default();
            for hour in 0..24 * 180 {
                let wall = hour * wall_hour + 1_000 * SECOND;
                assert_eq!(follower.follow(hour * 3_600 * SECOND, wall), wall);
            }
        }
    }
}
