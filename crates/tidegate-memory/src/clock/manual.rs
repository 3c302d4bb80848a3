//! A clock for tests.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    task::{Poll, Waker},
    time::Duration,
};

use tidegate_core::{BoxFuture, MAX_TIME, Micros, micros};

use crate::{Clock, lock};

/// A clock that moves only when told to. Clones share it, and moving it wakes the waiters whose
/// time has come.
#[derive(Clone, Debug, Default)]
pub struct ManualClock(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    now: AtomicU64,
    next_sleeper: AtomicU64,
    sleepers: Mutex<Sleepers>,
}

/// By waking time, then by arrival.
type Sleepers = BTreeMap<(Micros, u64), Waker>;

impl ManualClock {
    /// A clock that stands at `since_epoch`.
    pub fn new(since_epoch: Duration) -> Self {
        let clock = Self::default();
        clock.set(since_epoch);
        clock
    }

    /// Moves the clock, forward or back, to `since_epoch`.
    pub fn set(&self, since_epoch: Duration) {
        self.update(|_| micros(since_epoch));
    }

    /// Moves the clock forward by `span`.
    pub fn advance(&self, span: Duration) {
        self.update(|now| (now + micros(span)).min(MAX_TIME));
    }

    /// The time since the Unix epoch.
    pub fn now(&self) -> Duration {
        Duration::from_micros(self.0.now.load(Ordering::Acquire))
    }

    fn update(&self, next: impl FnOnce(Micros) -> Micros) {
        let due = {
            let mut sleepers = lock(&self.0.sleepers);
            let now = next(self.0.now.load(Ordering::Acquire));
            self.0.now.store(now, Ordering::Release);
            let later = sleepers.split_off(&(now + 1, 0));
            std::mem::replace(&mut *sleepers, later)
        };
        due.into_values().for_each(Waker::wake);
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Duration {
        Self::now(self)
    }

    fn sleep_until(&self, time: Duration) -> BoxFuture<'_, ()> {
        let place = (micros(time), self.0.next_sleeper.fetch_add(1, Ordering::Relaxed));
        Box::pin(poll_fn(move |context| {
            let mut sleepers = lock(&self.0.sleepers);
            if self.now() >= time {
                return Poll::Ready(());
            }
            sleepers.insert(place, context.waker().clone());
            Poll::Pending
        }))
    }
}
