//! Draining what an outage left into a distant Redis, beside live calls.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use tidegate::{
    Algorithm, RedisStore,
    store::{BoxFuture, Call, Readings, Store, StoreError, StoreErrorKind},
};
use tidegate_tests::{Redis, Relay};
use tokio::runtime::Runtime;

use crate::{
    Options,
    distance::{Waits, open_loop},
    heap,
    measure::median,
    redis::{limiter, plenty},
    report::Table,
};

const COUNTERS: u32 = 100_000;
const LIVE_CALLS_PER_SECOND: f64 = 2_000.0;

/// A Redis that refuses calls while the flag is set.
struct Switched(RedisStore, Arc<AtomicBool>);

impl Store for Switched {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        match self.1.load(Relaxed) {
            true => async { Err(StoreError::new(StoreErrorKind::Unavailable, "down")) }.boxed(),
            false => self.0.run(call),
        }
    }

    fn default_deadline(&self) -> Duration {
        self.0.default_deadline()
    }
}

/// The live calls without a backlog and beside one, the seconds that it took, and the megabytes
/// that the outage took.
fn round(runtime: &Runtime, options: &Options) -> (Waits, Waits, f64, f64) {
    let (redis, is_down) = (Redis::start(), Arc::<AtomicBool>::default());
    let relay = Relay::to(redis.port, Duration::from_millis(5));
    let store = runtime.block_on(RedisStore::connect(&relay.url("redis"))).unwrap();
    let limiter = limiter(plenty(Algorithm::SlidingWindow), Switched(store, is_down.clone()));
    let check = |key: String| {
        let limiter = limiter.clone();
        async move { !limiter.check("api", key).await.unwrap().is_degraded() }
    };
    let live = || {
        let options = Options { seconds: 2.0, ..options.clone() };
        open_loop(runtime, &options, LIVE_CALLS_PER_SECOND, |index| check(format!("user-{index}")))
    };
    let calm = live();

    is_down.store(true, Relaxed);
    heap::start();
    (0..COUNTERS).for_each(|index| _ = runtime.block_on(check(format!("owed-{index}"))));
    heap::stop();
    let (megabytes, health) = (heap::held() / 1e6, || limiter.store_health().unwrap());
    assert_eq!(health().backlog, COUNTERS as usize);
    let (keys_before, started) = (redis.run::<u32>("DBSIZE"), Instant::now());
    is_down.store(false, Relaxed);
    let wait_while = |goes_on: &dyn Fn() -> bool| {
        while goes_on() {
            thread::sleep(Duration::from_millis(5));
        }
    };
    wait_while(&|| health().backlog == COUNTERS as usize);
    let busy = live();
    wait_while(&|| health().backlog > 0);
    let seconds = started.elapsed().as_secs_f64();
    assert!(redis.run::<u32>("DBSIZE") >= keys_before + COUNTERS, "a counter was lost");
    (calm, busy, seconds, megabytes)
}

pub(crate) fn run(options: &Options) {
    let (table, runtime) = (Table::start(options, "The backlog"), Runtime::new().unwrap());
    table.rows("draining 100,000 counters at 5 ms", |row| {
        let rounds = Vec::from_iter((0..options.rounds.max(1)).map(|_| round(&runtime, options)));
        let middle =
            |of: fn(&(Waits, Waits, f64, f64)) -> f64| median(rounds.iter().map(of).collect());
        row.at_most("s", middle(|it| it.2), 5.0);
        row.versus("ms p99", middle(|it| it.1.p99), "no backlog", middle(|it| it.0.p99), Some(0.5));
        row.alone(&format!("{:.0} MB in the outage", middle(|it| it.3)));
    });
}
