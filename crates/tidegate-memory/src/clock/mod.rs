//! Clocks and their timers.

mod manual;
#[cfg_attr(all(target_arch = "wasm32", target_os = "unknown"), path = "javascript.rs")]
mod wall;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

pub use manual::ManualClock;
use tidegate_core::{BoxFuture, Micros, Outcome, micros};
use wall::WallClock;

/// JavaScript timers overflow at 24.8 days, so a longer sleep is made of several.
const LONGEST_TIMER: Duration = Duration::from_secs(86_400);

/// How far [`SystemClock`] is ahead of a wall clock that was set back; 0 if under a second.
static LEAD: AtomicU64 = AtomicU64::new(0);

/// A source of time for a limiter. Times are durations since the Unix epoch.
pub trait Clock: Send + Sync + 'static {
    /// The current time. It may be called under a lock, so it must be quick.
    fn now(&self) -> Duration;

    /// Ends once [`Clock::now`] has reached `time`. By default it sleeps in real time, on any
    /// executor.
    fn sleep_until(&self, time: Duration) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            while let Some(left) = time.checked_sub(self.now()).filter(|left| !left.is_zero()) {
                futures_timer::Delay::new(left.min(LONGEST_TIMER)).await;
            }
        })
    }
}

/// The machine's wall clock, which limiters use by default.
///
/// Give it to a limiter explicitly to make a shared store use this machine's time instead of its
/// own. If the wall clock is set back, this one runs 1/64 slow until they agree again, so that no
/// client is locked out for the length of the step. Reset times follow the wall clock at once.
#[derive(Clone, Copy, Debug, Default)]
pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Duration {
        Duration::from_micros(WallClock::shared().now())
    }
}

/// `outcome` with its times as the wall clock tells them, if [`SystemClock`] made it.
#[inline(always)]
pub fn in_wall_time(outcome: Outcome) -> Outcome {
    match LEAD.load(Relaxed) {
        0 => outcome,
        lead => outcome.earlier_by(lead_at(outcome.now_micros(), lead)),
    }
}

/// `lead`, or 0 for a `time` that some other clock gave, such as a store's.
#[cold]
fn lead_at(time: Micros, lead: Micros) -> Micros {
    if time.abs_diff(WallClock::shared().now()) < lead / 2 { lead.min(time) } else { 0 }
}

/// The clock that a limiter holds: the system's, read without a virtual call, or a supplied one.
#[derive(Clone)]
pub struct TimeSource {
    wall: &'static WallClock,
    supplied: Option<Arc<dyn Clock>>,
}

impl TimeSource {
    /// The system's clock.
    pub fn system() -> Self {
        Self { wall: WallClock::shared(), supplied: None }
    }

    /// The caller's clock.
    pub fn supplied(clock: impl Clock) -> Self {
        Self { supplied: Some(Arc::new(clock)), ..Self::system() }
    }

    /// The current time.
    #[inline(always)]
    pub fn now(&self) -> Micros {
        match &self.supplied {
            None => self.wall.now(),
            Some(clock) => read(&**clock),
        }
    }

    /// The current time, if the caller supplied the clock.
    #[inline]
    pub fn supplied_now(&self) -> Option<Micros> {
        self.supplied.as_deref().map(read)
    }

    /// Ends once the clock has reached `time`.
    pub fn sleep_until(&self, time: Micros) -> BoxFuture<'_, ()> {
        self.supplied.as_deref().unwrap_or(&SystemClock).sleep_until(Duration::from_micros(time))
    }
}

#[cold]
fn read(clock: &dyn Clock) -> Micros {
    micros(clock.now())
}

impl fmt::Debug for TimeSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.supplied.is_some() { "SuppliedClock" } else { "SystemClock" })
    }
}
