//! An outage grants no fresh quota: not when it begins, and not when it ends.

use std::time::Duration;

use futures_util::future::join_all;
use tidegate::{
    Algorithm, Clock, Limiter, RedisStore, Rule,
    store::{BoxFuture, Call, Readings, Store, StoreError},
};
use tidegate_tests::{Redis, Relay};
use tokio::time::sleep;

use crate::flaky_store::{DOWN, FlakyStore, Health};
use crate::support::{PATIENT, PausedClock, Site, api, passes};

const SECOND: Duration = Duration::from_secs(1);

/// 30 at once, and no more for a long time.
fn thirty(algorithm: Algorithm) -> Rule {
    let rule = Rule::of(algorithm, 30, "366d");
    if algorithm == Algorithm::Gcra { rule.burst(29) } else { rule }
}

#[tokio::test(start_paused = true)]
async fn the_fallback_starts_from_the_last_reading_and_still_binds_after_the_outage() {
    for algorithm in Algorithm::ALL {
        let (limiter, store, _) = FlakyStore::behind(api(thirty(algorithm)));
        assert_eq!(passes(&limiter, 22).await, 22);
        store.set(DOWN);
        assert_eq!(passes(&limiter, 5).await, 5, "{algorithm}");
        store.set(Health::Slow(20));
        sleep(SECOND).await;
        let at_once = join_all((0..20).map(|_| passes(&limiter, 1))).await;
        assert_eq!(at_once.iter().sum::<u32>(), 3, "{algorithm}");
        for health in [Health::Up, DOWN, Health::Up] {
            store.set(health);
            sleep(2 * SECOND).await;
            assert_eq!(passes(&limiter, 20).await, 0, "{algorithm}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn answers_that_overtake_each_other_do_not_end_the_fallbacks_count_early() {
    let (limiter, store, _) = FlakyStore::behind(api(thirty(Algorithm::FixedWindow)));
    store.set(DOWN);
    assert_eq!(passes(&limiter, 30).await, 30);
    store.set(Health::Up);
    sleep(SECOND).await;
    assert_eq!(passes(&limiter, 1).await, 0);
    sleep(2 * SECOND).await;
    let check = async |turn: u64| {
        store.set(Health::Slow(50 - turn));
        passes(&limiter, 1).await
    };
    assert_eq!(join_all((0..30).map(check)).await, [0; 30]);
}

#[tokio::test(start_paused = true)]
async fn each_outage_starts_from_what_other_processes_have_used_since() {
    for algorithm in Algorithm::ALL {
        let (limiter, store, clock) = FlakyStore::behind(api(thirty(algorithm)));
        let rules = api(thirty(algorithm)).build().unwrap();
        let elsewhere = Limiter::builder(rules).store(store.clone()).clock(clock).build();
        store.set(DOWN);
        assert_eq!(passes(&limiter, 2).await, 2);
        store.set(Health::Up);
        assert_eq!(passes(&elsewhere, 22).await, 22);
        assert_eq!(limiter.peek("api", "key").await.unwrap().remaining(), 6);
        store.set(DOWN);
        assert_eq!(passes(&limiter, 30).await, 6, "{algorithm}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_penalty_lasts_through_an_outage_and_a_reset_elsewhere_still_lifts_it() {
    let rules = || api(Rule::new(1, "1s").block_for("1h"));
    let (limiter, store, clock) = FlakyStore::behind(rules());
    assert_eq!(passes(&limiter, 2).await, 1);
    store.set(DOWN);
    sleep(600 * SECOND).await;
    let wait = limiter.check("api", "key").await.unwrap().retry_after();
    assert_eq!(wait, Some(3_000 * SECOND));
    store.set(Health::Up);
    let elsewhere = Limiter::builder(rules().build().unwrap()).store(store).clock(clock).build();
    assert!(elsewhere.reset("api", "key").await.unwrap());
    assert_eq!(passes(&limiter, 1).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_client_within_its_limit_is_not_refused_after_an_outage() {
    for algorithm in [Algorithm::SlidingLog, Algorithm::SlidingWindow, Algorithm::TokenBucket] {
        let (limiter, store, _) = FlakyStore::behind(api(Rule::of(algorithm, 20, "1m")));
        for turn in 0..80 {
            store.set(if (30..32).contains(&turn) { DOWN } else { Health::Up });
            limiter.query("api", "key").reserve().await.unwrap().refund().await.unwrap();
            assert_eq!(passes(&limiter, 1).await, 1, "{algorithm}, request {turn}");
            sleep(4 * SECOND).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn permits_from_an_outage_bind_before_the_store_has_heard_of_them() {
    let (limiter, store, _) =
        FlakyStore::behind(api(Rule::in_flight(2)).rule("b", Rule::new(9, "1h")));
    let hold = || limiter.all(["api", "b"].map(|rule| limiter.query(rule, "key"))).hold();
    store.set(DOWN);
    let (first, _second) = (hold().await.unwrap(), hold().await.unwrap());
    store.set(Health::Up);
    for _ in 0..3 {
        assert_eq!(hold().await.unwrap_err().rule(), Some("api"));
    }

    // The refused requests have left nothing behind, in the store or in the fallback.
    assert_eq!(limiter.peek("api", "key").await.unwrap().remaining(), 2);
    drop(first);
    let mut passed = 0;
    for _ in 0..9 {
        passed += u32::from(hold().await.is_ok());
    }
    assert_eq!(passed, 7);
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_redis_that_loses_its_leases_grants_their_holder_no_more() {
    let site = Site::on_redis();
    let limiter = site.limiter(api(Rule::in_flight(1)));
    let _permit = limiter.query("api", "key").hold().await.unwrap();
    site.redis.as_ref().unwrap().run::<()>("FLUSHALL");
    assert_eq!(limiter.query("api", "key").hold().await.unwrap_err().status(), 429);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_left_from_an_outage_charges_no_other_rule() {
    let (limiter, store, _) =
        FlakyStore::behind(api(Rule::new(2, "1m")).rule("b", Rule::new(9, "1m")));
    store.set(DOWN);
    assert_eq!(passes(&limiter, 2).await, 2);
    store.set(Health::Up);
    let both = limiter.all(["api", "b"].map(|rule| limiter.query(rule, "key")));
    assert!(!both.check().await.unwrap().is_allowed());
    sleep(SECOND).await;
    assert_eq!(limiter.peek("b", "key").await.unwrap().remaining(), 9);
}

#[tokio::test(start_paused = true)]
async fn a_charge_that_goes_back_does_not_pay_for_what_an_outage_admitted() {
    for algorithm in Algorithm::ALL {
        let (limiter, store, _) =
            FlakyStore::behind(api(thirty(algorithm)).rule("b", Rule::new(1, "1h")));
        let both = || limiter.all(["api", "b"].map(|rule| limiter.query(rule, "key"))).check();
        store.set(DOWN);
        assert!(both().await.unwrap().is_allowed());
        store.set(Health::Up);
        assert!(!both().await.unwrap().is_allowed());
        sleep(SECOND).await;
        assert_eq!(passes(&limiter, 30).await, 29, "{algorithm}");
    }
}

#[tokio::test(start_paused = true)]
async fn part_of_a_token_in_the_store_does_not_pay_for_a_whole_one_from_an_outage() {
    for rule in [Rule::token_bucket(8, "1d"), Rule::gcra(8, "1d").burst(7)] {
        let (limiter, store, _) = FlakyStore::behind(api(rule));
        store.set(DOWN);
        assert_eq!(passes(&limiter, 1).await, 1);
        store.set(Health::Up);
        let first = limiter.query("api", "key").reserve().await.unwrap();
        sleep(SECOND).await;
        let second = limiter.query("api", "key").reserve().await.unwrap();
        sleep(SECOND).await;
        first.refund().await.unwrap();
        second.refund().await.unwrap();
        sleep(5 * SECOND).await;
        assert_eq!(passes(&limiter, 9).await, 7);
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_new_keys_makes_the_least_used_forgotten_first() {
    let (limiter, store, _) = FlakyStore::behind(api(thirty(Algorithm::FixedWindow)));
    assert_eq!(passes(&limiter, 22).await, 22);
    for key in 0..130_000 {
        assert!(limiter.check("api", key).await.unwrap().is_allowed());
    }
    store.set(DOWN);
    assert_eq!(passes(&limiter, 30).await, 8);
    let mut known = 0;
    for key in (0..130_000).step_by(100) {
        known += 30 - limiter.peek("api", key).await.unwrap().remaining();
    }
    assert!((800..1_150).contains(&known), "{known} of 1,300 are remembered");
}

/// A store whose own clock is this many seconds ahead of the limiter's.
struct Skewed(std::sync::Arc<FlakyStore>, PausedClock, i64);

impl Store for Skewed {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        let now = (self.1.now().as_micros() as u64).checked_add_signed(self.2 * 1_000_000);
        let call = Call::new(call.op, call.items.clone(), now, call.deadline);
        Box::pin(async move { self.0.run(&call).await })
    }
}

#[tokio::test(start_paused = true)]
async fn clocks_that_disagree_neither_grant_quota_nor_lock_out() {
    for algorithm in [Algorithm::FixedWindow, Algorithm::SlidingLog, Algorithm::TokenBucket] {
        for skew in [-3_600, 3, 3_603] {
            let (store, clock) = (std::sync::Arc::<FlakyStore>::default(), PausedClock::start());
            let limiter = Limiter::builder(api(Rule::of(algorithm, 30, "1m")).build().unwrap());
            let limiter = limiter.store(Skewed(store.clone(), clock, skew)).clock(clock).build();
            assert_eq!(passes(&limiter, 22).await, 22);
            store.set(DOWN);
            assert_eq!(passes(&limiter, 30).await, 8, "{algorithm} at {skew}");
            let mut passed = 0;
            for _ in 0..2 {
                sleep(Duration::from_secs(58)).await;
                passed += passes(&limiter, 99).await;
            }
            let expected = if algorithm == Algorithm::TokenBucket { 58 } else { 30 };
            assert_eq!(passed, expected, "{algorithm} at {skew}");
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn when_a_far_redis_stops_only_the_rest_of_the_quota_passes() {
    let mut redis = Redis::start();
    let relay = Relay::to(redis.port, Duration::from_millis(5));
    let mut limiters = Vec::new();
    for algorithm in Algorithm::ALL {
        let store = RedisStore::connect(&relay.url("redis")).await.unwrap();
        let builder = Limiter::builder(api(thirty(algorithm)).build().unwrap());
        limiters.push(builder.store(store).deadline(PATIENT).build());
    }
    assert_eq!(join_all(limiters.iter().map(|limiter| passes(limiter, 22))).await, [22; 5]);
    redis.process.kill();
    assert_eq!(join_all(limiters.iter().map(|limiter| passes(limiter, 30))).await, [8; 5]);
}
