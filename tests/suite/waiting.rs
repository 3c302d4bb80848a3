//! Waiting for a quota.

use std::{cell::RefCell, future::poll_fn, pin::pin, time::Duration};

use futures_util::{future::join_all, poll};
use tidegate::{
    Algorithm, ErrorKind, GlobalLimiter, KeyedLimiter, Limiter, OnStoreError, Quota, RedisStore,
    Rule, store::StoreErrorKind,
};
use tidegate_tests::{Redis, Relay};
use tokio::time::sleep;

use crate::{
    flaky_store::{FlakyStore, Health},
    support::{PATIENT, PausedClock, Site, api, passes},
};

on_each_store!(
    a_large_cost_is_not_overtaken_and_a_cancelled_wait_spends_nothing,
    a_refund_or_a_reset_wakes_a_waiter,
);

/// Asserts that 1,000 waiters under a limit of 500 a second pass in order, one each 2 ms.
async fn assert_ideal<Wait: Future>(clock: PausedClock, wait: impl Fn() -> Wait) {
    let (start, finished, polls) = (clock.millis(), RefCell::new(Vec::new()), RefCell::new(0));
    let waiter = async |place: u64| {
        let mut wait = pin!(wait());
        poll_fn(|context| {
            *polls.borrow_mut() += 1;
            wait.as_mut().poll(context)
        })
        .await;
        finished.borrow_mut().push((place, clock.millis() - start));
    };
    join_all((0..1_000).map(waiter)).await;
    assert_eq!(finished.take(), Vec::from_iter((0..1_000).map(|place| (place, 2 * place))));
    assert!(polls.take() < 5_000, "one token wakes one waiter");
}

#[tokio::test(start_paused = true)]
async fn a_thousand_waiters_finish_in_order_and_in_the_ideal_time() {
    let clock = PausedClock::start();
    let limiter = clock.limiter(api(Rule::gcra(500, "1s")));
    assert_ideal(clock, async || limiter.wait("api", "key").await.unwrap()).await;
    let (remote, store, clock) = FlakyStore::behind(api(Rule::gcra(500, "1s")));
    assert_ideal(clock, async || remote.wait("api", "key").await.unwrap()).await;
    assert!(store.calls() < 2_000);

    let quota = Quota::gcra(500, "1s").unwrap();
    let (global, keyed) = (
        GlobalLimiter::new(quota).clock(clock),
        KeyedLimiter::<u8>::builder(quota).clock(clock).build(),
    );
    assert_ideal(clock, async || global.wait().await.unwrap()).await;
    assert_ideal(clock, async || keyed.wait(&0).await.unwrap()).await;
}

#[tokio::test(start_paused = true)]
async fn a_timer_that_fires_late_does_not_lower_the_rate() {
    // Tokio's timer has whole milliseconds, and this interval is 0.3 ms.
    let clock = PausedClock::start();
    let limiter = clock.limiter(api(Rule::gcra(10_000, "3s")));
    join_all((0..1_001).map(async |_| limiter.wait("api", "key").await.unwrap())).await;
    assert_eq!(clock.millis(), 300);
}

async fn a_large_cost_is_not_overtaken_and_a_cancelled_wait_spends_nothing(site: Site) {
    let limiter = site.limiter(api(Rule::token_bucket(1, "1s").capacity(5)));
    assert_eq!(passes(&limiter, 4).await, 4);
    let mut large = Box::pin(limiter.wait_n("api", "key", 5));
    let mut small = Box::pin(limiter.wait("api", "key"));
    let mut cancelled = Box::pin(limiter.wait("api", "key"));
    assert!(
        poll!(&mut large).is_pending()
            && poll!(&mut cancelled).is_pending()
            && poll!(&mut small).is_pending()
    );
    assert!(limiter.wait("api", "other").await.unwrap().is_allowed());
    drop(cancelled);
    site.at(4.0);
    assert!(poll!(&mut small).is_pending());
    assert_eq!(large.await.unwrap().remaining(), 0);
    site.at(6.0);
    assert_eq!(small.await.unwrap().remaining(), 1);
    assert_eq!(
        limiter.wait_n("api", "key", 6).await.unwrap_err().kind(),
        ErrorKind::CostExceedsCapacity
    );
}

#[tokio::test(start_paused = true)]
async fn a_longest_wait_fails_at_once_counting_those_ahead() {
    for algorithm in Algorithm::ALL {
        let clock = PausedClock::start();
        let limiter = clock.limiter(api(Rule::of(algorithm, 1, "1s")));
        let wait = async |_| {
            let waited =
                limiter.query("api", "key").longest_wait(Duration::from_secs(2)).wait().await;
            (waited.map(drop).map_err(|error| error.kind()), clock.millis())
        };
        let results = join_all((0..4).map(wait)).await;
        let too_long = Err(ErrorKind::WaitTooLong);
        let expected = match algorithm {
            // A limit of 1 weighs on the whole of the next window.
            Algorithm::SlidingWindow => {
                [(Ok(()), 0), (Ok(()), 2_000), (too_long, 0), (too_long, 0)]
            }
            _ => [(Ok(()), 0), (Ok(()), 1_000), (Ok(()), 2_000), (too_long, 0)],
        };
        assert_eq!(results, expected, "{algorithm}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_longest_wait_that_can_be_met_never_fails() {
    let mut rng = fastrand::Rng::with_seed(4);
    for algorithm in Algorithm::ALL.repeat(40) {
        let rule = Rule::of(algorithm, rng.u32(1..9), "1s");
        let most = if algorithm == Algorithm::Gcra {
            1
        } else {
            PausedClock::start().limiter(api(rule.clone())).peek("api", 0).await.unwrap().limit()
        };
        let arrivals: Vec<(u64, u32)> =
            (0..12).map(|place| (place * 70, rng.u32(1..=most))).collect();
        let run = async |longest: &[u64]| {
            let clock = PausedClock::start();
            let limiter = clock.limiter(api(rule.clone()));
            let wait = async |(&(at, cost), &longest): (&(u64, u32), &u64)| {
                sleep(Duration::from_millis(at)).await;
                let query = limiter
                    .query("api", "key")
                    .cost(cost)
                    .longest_wait(Duration::from_millis(longest));
                query
                    .wait()
                    .await
                    .map(|_| clock.millis() - at)
                    .unwrap_or_else(|error| panic!("{rule:?} {arrivals:?}: {error}"))
            };
            join_all(arrivals.iter().zip(longest).map(wait)).await
        };
        let needed = run(&[1_000_000; 12]).await;
        assert_eq!(run(&needed).await, needed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_is_cancelled_while_the_store_answers_is_refunded() {
    let (limiter, store, _) = FlakyStore::behind(api(Rule::new(5, "1m")));
    store.set(Health::Slow(50));
    assert!(
        tokio::time::timeout(Duration::from_millis(10), limiter.wait("api", "key")).await.is_err()
    );
    sleep(Duration::from_millis(200)).await;
    assert_eq!((limiter.peek("api", "key").await.unwrap().remaining(), store.calls()), (5, 3));
}

async fn a_refund_or_a_reset_wakes_a_waiter(site: Site) {
    let limiter = site.limiter(api(Rule::fixed_window(1, "1h")));
    let receipt = limiter.query("api", "key").reserve().await.unwrap();
    let mut waits = [(); 2].map(|()| Box::pin(limiter.wait("api", "key")));
    assert!(poll!(&mut waits[0]).is_pending() && poll!(&mut waits[1]).is_pending());
    let [first, mut second] = waits;
    receipt.refund().await.unwrap();
    assert!(first.await.is_ok() && poll!(&mut second).is_pending());
    assert!(limiter.reset("api", "key").await.unwrap() && second.await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn waiters_that_fit_share_a_round_trip_and_the_rest_keep_their_order() {
    let (limiter, store, clock) = FlakyStore::behind(api(Rule::sliding_log(100, "1s")));
    store.set(Health::Slow(20));
    let finished = join_all(
        (0..150).map(async |_| limiter.wait("api", "key").await.map(|_| clock.millis()).unwrap()),
    )
    .await;
    assert!(finished.is_sorted(), "{finished:?}");
    assert_eq!([finished[0], finished[99], finished[100]], [20, 40, 1_020]);
    assert!(finished[149] <= 1_060, "{finished:?}");
}

/// When each of `count` waiters passes, in milliseconds.
async fn finishing_times(limiter: &Limiter, clock: PausedClock, count: usize) -> Vec<u64> {
    let wait = |_| {
        let limiter = limiter.clone();
        tokio::spawn(async move { limiter.wait("api", "key").await.map(|_| clock.millis()) })
    };
    join_all((0..count).map(wait)).await.into_iter().map(|task| task.unwrap().unwrap()).collect()
}

#[tokio::test(start_paused = true)]
async fn waiters_on_a_bucket_reach_the_full_rate_in_order_across_a_round_trip() {
    for (rate, round_trip) in [(100, 20), (100, 150), (1_000, 20), (10, 20)] {
        let (limiter, store, clock) = FlakyStore::behind(api(Rule::gcra(rate, "1s")));
        store.set(Health::Slow(round_trip));
        let finished = finishing_times(&limiter, clock, 301).await;
        let ideal = 300_000 / u64::from(rate);
        assert!(finished.is_sorted(), "{finished:?}");
        let took = finished[300];
        assert!((ideal..=ideal + 2 * round_trip + 5).contains(&took), "{took} ms at {rate}");
        assert!(store.calls() <= 303);
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_in_two_processes_share_one_rate_and_all_pass() {
    let rules = || api(Rule::gcra(100, "1s"));
    let (limiter, store, clock) = FlakyStore::behind(rules());
    store.set(Health::Slow(20));
    let elsewhere = Limiter::builder(rules().build().unwrap()).store(store).clock(clock).build();
    let finished = join_all([&limiter, &elsewhere].map(|it| finishing_times(it, clock, 200))).await;
    let took = finished.concat().into_iter().max().unwrap();
    assert!((3_990..5_000).contains(&took), "{took} ms");
}

#[tokio::test(start_paused = true)]
async fn a_long_line_asks_in_bounded_groups_and_outwaits_a_full_queue() {
    let (limiter, store, clock) = FlakyStore::behind(api(Rule::fixed_window(5_000, "1h")));
    store.set(Health::Failing(StoreErrorKind::Overloaded));
    let impatient = limiter.query("api", "key").longest_wait(Duration::from_millis(10)).wait();
    assert_eq!(impatient.await.unwrap_err().kind(), ErrorKind::WaitTooLong);
    let recover = async {
        sleep(Duration::from_millis(990)).await;
        store.set(Health::Slow(20));
    };
    let mut finished = futures_util::join!(finishing_times(&limiter, clock, 5_000), recover).0;
    finished.dedup();
    assert_eq!(finished, [1_020, 1_040, 1_060, 1_080]);
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn waiters_on_a_far_redis_all_pass_and_never_too_fast() {
    let redis = Redis::start();
    let relay = Relay::to(redis.port, Duration::from_millis(20));
    for (rule, count, least) in
        [(Rule::fixed_window(2_000, "366d"), 2_000, 0), (Rule::gcra(100, "1s"), 101, 1_000)]
    {
        let store = RedisStore::connect(&relay.url("redis")).await.unwrap();
        let rules = api(rule.on_store_error(OnStoreError::Deny)).build().unwrap();
        let limiter = Limiter::builder(rules).store(store).deadline(PATIENT);
        let finished = finishing_times(&limiter.build(), PausedClock::start(), count).await;
        assert!(finished.into_iter().max() >= Some(least));
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_times_out_behind_another_is_told_how_long_it_waited() {
    let limiter = PausedClock::start().limiter(api(Rule::new(1, "1h")));
    passes(&limiter, 1).await;
    // The head of the line is never polled again, so it does not take the quota that comes back.
    let mut head = Box::pin(limiter.wait("api", "key"));
    assert!(futures_util::poll!(&mut head).is_pending());
    let behind = limiter.query("api", "key").longest_wait(Duration::from_secs(7_300)).wait().await;
    let message = behind.unwrap_err().to_string();
    assert!(message.contains("at least 7300."), "{message}");
}
