//! One quota for everyone, without a runtime.

use std::sync::{Mutex, atomic::Ordering};

use portable_atomic::AtomicU128;
use tidegate_core::{Algorithm, Ask, CheckError, Counter, Op, Outcome, Quota, Reading, Record};

use crate::{
    Clock, TimeSource, Wait, Waiters,
    contention::{OwnLine, back_off},
    in_wall_time, lock,
    wait::Waitable,
};

/// A synchronous, thread-safe limiter with no key.
///
/// It is lock-free on machines with a 128-bit compare-and-swap, such as x86-64 and AArch64. A
/// sliding log takes a lock.
///
/// ```
/// # use tidegate_core::Quota;
/// # use tidegate_memory::GlobalLimiter;
/// let limiter = GlobalLimiter::new(Quota::token_bucket(2, "1h")?);
/// assert_eq!(limiter.check().remaining(), 1);
/// assert!(!limiter.check_n(2)?.is_allowed());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct GlobalLimiter {
    counter: OwnLine<AtomicU128>,
    log: Mutex<Record>,
    quota: Quota,
    time: TimeSource,
    waiters: Waiters,
}

#[inline(always)]
fn pack(counter: Counter) -> u128 {
    u128::from(counter.spent_at)
        | u128::from(counter.first) << 64
        | u128::from(counter.second) << 96
}

#[inline(always)]
fn unpack(bits: u128) -> Counter {
    Counter { spent_at: bits as u64, first: (bits >> 64) as u32, second: (bits >> 96) as u32 }
}

impl GlobalLimiter {
    /// A limiter on the system's clock.
    pub fn new(quota: Quota) -> Self {
        let (counter, log, waiters) = Default::default();
        Self { counter, log, quota: quota.without_permits(), time: TimeSource::system(), waiters }
    }

    /// The same limiter, reading time from `clock`.
    #[must_use]
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { time: TimeSource::supplied(clock), ..self }
    }

    /// Charges 1 if it fits.
    #[inline(always)]
    pub fn check(&self) -> Outcome {
        self.charge(1)
    }

    /// Charges `cost` if all of it fits.
    ///
    /// # Errors
    ///
    /// The cost is above the capacity.
    #[inline(always)]
    pub fn check_n(&self, cost: u32) -> Result<Outcome, CheckError> {
        self.quota.check_cost(cost)?;
        Ok(self.charge(cost))
    }

    /// Says whether 1 would pass, and charges nothing.
    pub fn peek(&self) -> Outcome {
        self.outcome(self.apply(Op::Peek, Ask::new(self.quota, 1)), 1)
    }

    /// Forgets what is in use, and says whether there was anything.
    pub fn reset(&self) -> bool {
        let found = self.apply(Op::Reset, Ask::new(self.quota, 1)).ok;
        self.waiters.nudge(0);
        found
    }

    /// Waits until 1 passes, and charges it.
    pub fn wait(&self) -> Wait<'_> {
        self.wait_n(1)
    }

    /// Waits until `cost` passes, and charges it. A cost above the capacity fails at once.
    pub fn wait_n(&self, cost: u32) -> Wait<'_> {
        Wait::new(self, 0, Ask::new(self.quota, cost))
    }

    #[inline(always)]
    fn charge(&self, cost: u32) -> Outcome {
        if cost == 0 || self.quota.algorithm() == Algorithm::SlidingLog {
            return self.outcome(self.apply(Op::Charge, Ask::new(self.quota, cost)), cost);
        }
        let mut now = self.time.now();
        let mut seen = self.counter.0.load(Ordering::Acquire);
        let mut is_fresh = false;
        loop {
            let Some(charged) = unpack(seen).try_charge(&self.quota, cost, now) else {
                if is_fresh {
                    return self.outcome(Reading::of_counter(unpack(seen), false, now), cost);
                }
                // Another thread may have charged at a later time than the one read here.
                (now, is_fresh) = (self.time.now(), true);
                continue;
            };
            match self.swap(seen, charged) {
                Ok(_) => return self.outcome(Reading::of_counter(charged, true, now), cost),
                Err(_) => {
                    back_off();
                    (seen, is_fresh) = (self.counter.0.load(Ordering::Acquire), false);
                }
            }
        }
    }

    /// Inlined at each exit, where the compiler drops what the caller does not read.
    #[inline(always)]
    fn outcome(&self, reading: Reading, cost: u32) -> Outcome {
        in_wall_time(reading.outcome(&self.quota, cost))
    }

    #[inline(always)]
    fn swap(&self, seen: u128, next: Counter) -> Result<u128, u128> {
        self.counter.0.compare_exchange_weak(seen, pack(next), Ordering::AcqRel, Ordering::Acquire)
    }

    #[inline(never)]
    fn apply(&self, op: Op, ask: Ask) -> Reading {
        if self.quota.algorithm() == Algorithm::SlidingLog {
            return lock(&self.log).apply_one(op, &ask, true, self.time.now());
        }
        loop {
            let seen = self.counter.0.load(Ordering::Acquire);
            let mut record = Record::of_counter(unpack(seen), 0);
            let reading = record.apply_one(op, &ask, true, self.time.now());
            if self.swap(seen, record.as_counter().unwrap_or_default()).is_ok() {
                return reading;
            }
        }
    }
}

impl Waitable for GlobalLimiter {
    fn waiters(&self) -> (&Waiters, &TimeSource) {
        (&self.waiters, &self.time)
    }

    fn run(&self, op: Op, _: u64, ask: Ask) -> Result<Reading, CheckError> {
        Ok(self.apply(op, ask))
    }
}
