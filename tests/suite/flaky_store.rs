//! A store that is slow, hangs or fails on command.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use tidegate::{
    Limiter, MemoryStore, OnStoreError, Rule, RulesBuilder,
    store::{BoxFuture, Call, Readings, Store, StoreError, StoreErrorKind},
};
use tokio::time::sleep;

use crate::support::{PausedClock, api};

#[derive(Clone, Copy, Default)]
pub(crate) enum Health {
    #[default]
    Up,
    /// Runs the call, and answers this many milliseconds later.
    Slow(u64),
    /// Holds the call for this many milliseconds, and then runs it.
    Held(u64),
    Hung,
    Failing(StoreErrorKind),
}

#[derive(Default)]
pub(crate) struct FlakyStore {
    memory: MemoryStore,
    health: Mutex<Health>,
    calls: AtomicU32,
    largest_limit: AtomicU32,
}

impl FlakyStore {
    pub(crate) fn behind(rules: RulesBuilder) -> (Limiter, Arc<Self>, PausedClock) {
        let (store, clock) = (Arc::<Self>::default(), PausedClock::start());
        let limiter = Limiter::builder(rules.build().unwrap()).store(store.clone()).clock(clock);
        (limiter.deadline(Duration::from_millis(250)).build(), store, clock)
    }

    /// Another process on this store, for which a failure of the store is an error.
    pub(crate) fn beside(self: &Arc<Self>, clock: PausedClock, rule: Rule) -> Limiter {
        let rules = api(rule.on_store_error(OnStoreError::Deny)).build().unwrap();
        Limiter::builder(rules).store(self.clone()).clock(clock).build()
    }

    pub(crate) fn set(&self, health: Health) {
        *self.health.lock().unwrap() = health;
    }

    /// The largest limit that any call has had.
    pub(crate) fn largest_limit(&self) -> u32 {
        self.largest_limit.load(Relaxed)
    }

    /// The calls since this was last asked.
    pub(crate) fn calls(&self) -> u32 {
        self.calls.swap(0, Relaxed)
    }
}

impl Store for FlakyStore {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        self.calls.fetch_add(1, Relaxed);
        call.items
            .iter()
            .for_each(|it| _ = self.largest_limit.fetch_max(it.ask.quota.limit(), Relaxed));
        let health = *self.health.lock().unwrap();
        Box::pin(async move {
            match health {
                Health::Up => return self.memory.run(call).await,
                Health::Slow(millis) => {
                    let readings = self.memory.run(call).await;
                    sleep(Duration::from_millis(millis)).await;
                    return readings;
                }
                Health::Held(millis) => {
                    sleep(Duration::from_millis(millis)).await;
                    return self.memory.run(call).await;
                }
                Health::Failing(kind) => return Err(StoreError::new(kind, "it is out of order")),
                Health::Hung => {}
            }
            std::future::pending().await
        })
    }
}

pub(crate) const DOWN: Health = Health::Failing(StoreErrorKind::Unavailable);
