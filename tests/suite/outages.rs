//! The deadline, the breaker and the memory of refusals, on a store that fails on command.

mod backlog;
mod books;
mod floods;
mod fresh_quota;
mod real_stores;
mod simulation;

use std::time::Duration;

use futures_util::future::join_all;
use tidegate::{
    ErrorKind, KeyBy, Limiter, OnStoreError, Quota, RateLimitLayer, RedisStore, Rule,
    store::StoreErrorKind,
};
use tidegate_tests::{Redis, Relay};
use tokio::time::sleep;

use crate::flaky_store::{DOWN, FlakyStore, Health};
use crate::support::{Log, api, behind, passes, request, send};

#[tokio::test(start_paused = true)]
async fn each_rule_chooses_what_an_outage_means() {
    let log = Log::capture();
    for (choice, expected) in [
        (OnStoreError::Local, [200, 429]),
        (OnStoreError::Allow, [200, 200]),
        (OnStoreError::Deny, [503, 503]),
    ] {
        let shadow = Rule::new(1, "1m").shadow().on_store_error(OnStoreError::Deny);
        let (limiter, store, _) = FlakyStore::behind(
            api(Rule::new(1, "1m").on_store_error(choice)).rule("trial", shadow),
        );
        store.set(DOWN);
        let app = behind(RateLimitLayer::new(limiter.clone()));
        for status in expected {
            let reply = send(&app, request("/")).await;
            assert_eq!(
                (reply.status, reply.header("retry-after").is_empty()),
                (status, status == 200)
            );
            assert!(!reply.body.contains("out of order"));
        }
        match limiter.check("api", "key").await {
            Ok(decision) => assert!(decision.is_degraded()),
            Err(error) => {
                assert_eq!(error.store_error().unwrap().kind(), StoreErrorKind::Unavailable)
            }
        }
        assert_eq!(limiter.reset("api", "key").await.unwrap_err().kind(), ErrorKind::Store);
    }
    assert_eq!((log.count("a call to the store failed"), log.count("the store is down")), (3, 3));
}

#[tokio::test(start_paused = true)]
async fn once_the_breaker_is_open_no_call_waits_and_it_closes_by_itself() {
    let (limiter, store, clock) = FlakyStore::behind(api(Rule::new(1_000, "1m")));
    store.set(Health::Hung);
    assert_eq!((passes(&limiter, 100).await, clock.millis()), (100, 750));
    for _ in 0..50 {
        sleep(Duration::from_millis(100)).await;
        let before = clock.millis();
        assert!(
            limiter.check("api", "key").await.unwrap().is_degraded() && clock.millis() == before
        );
    }
    assert!(store.calls() <= 3 + 10, "two probes a second");
    store.set(Health::Up);
    sleep(Duration::from_millis(501)).await;
    assert!(!limiter.check("api", "key").await.unwrap().is_degraded());
}

#[tokio::test(start_paused = true)]
async fn errors_about_one_key_and_failures_among_answers_leave_the_breaker_closed() {
    let (limiter, store, _) = FlakyStore::behind(api(Rule::new(1_000, "1m")));
    for health in [Health::Failing(StoreErrorKind::Key), Health::Up, DOWN, Health::Up] {
        store.set(health);
        assert_eq!(passes(&limiter, 20).await, 20);
        assert!(store.calls() >= 20 && limiter.store_health().unwrap().outage.is_none());
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_is_a_503_and_not_a_fresh_local_quota_unless_the_rule_allows() {
    let lenient = Rule::new(5, "1m").on_store_error(OnStoreError::Allow);
    let (limiter, store, _) = FlakyStore::behind(api(Rule::new(5, "1m")).rule("lenient", lenient));
    store.set(Health::Failing(StoreErrorKind::Overloaded));
    for _ in 0..10 {
        assert_eq!(limiter.check("api", "key").await.unwrap_err().status(), 503);
        assert!(limiter.check("lenient", "key").await.unwrap().is_allowed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_charge_whose_reply_is_lost_is_made_once() {
    let (limiter, store, _) = FlakyStore::behind(api(Rule::new(5, "1m")));
    store.set(Health::Slow(9_000));
    assert!(limiter.check("api", "key").await.unwrap().is_degraded());
    store.set(Health::Up);
    assert_eq!(limiter.peek("api", "key").await.unwrap().remaining(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_blocked_clients_flood_reaches_the_store_about_once_a_second() {
    let (limiter, store, clock) = FlakyStore::behind(api(Rule::new(1, "1m")));
    assert_eq!((passes(&limiter, 2).await, store.calls()), (1, 2));
    store.set(Health::Slow(20));
    let flood = async |_| {
        while clock.millis() < 10_000 {
            let asked = clock.millis();
            let wait = limiter.check("api", "key").await.unwrap().retry_after().unwrap();
            assert_eq!(wait.as_millis() as u64, 60_000 - asked);
            sleep(Duration::from_millis(5)).await;
        }
    };
    join_all((0..50).map(flood)).await;
    assert_eq!(store.calls(), 11);
}

#[tokio::test(start_paused = true)]
async fn a_remembered_refusal_answers_only_for_the_same_call() {
    let (limiter, store, _) = FlakyStore::behind(api(Rule::fixed_window(5, "1m")));
    let passes_at = async |cost| limiter.check_n("api", "key", cost).await.unwrap().is_allowed();
    let receipt = limiter.query("api", "key").cost(3).reserve().await.unwrap();
    assert!(!passes_at(3).await && !passes_at(3).await);
    assert_eq!(store.calls(), 2);
    assert!(limiter.check_n("api", "other", 3).await.unwrap().is_allowed());
    let larger = limiter.query("api", "key").cost(3).quota(Quota::fixed_window(6, "1m").unwrap());
    larger.reserve().await.unwrap().refund().await.unwrap();
    assert!(!passes_at(3).await && passes_at(1).await && !passes_at(3).await);
    receipt.refund().await.unwrap();
    assert!(passes_at(3).await && !passes_at(3).await);
    assert!(limiter.reset("api", "key").await.unwrap() && passes_at(3).await);
}

#[tokio::test(start_paused = true)]
async fn a_reset_elsewhere_is_seen_within_a_second() {
    let rules = || api(Rule::new(1, "1m").key(KeyBy::global()));
    let (limiter, store, clock) = FlakyStore::behind(rules());
    let elsewhere = Limiter::builder(rules().build().unwrap()).store(store).clock(clock).build();
    assert_eq!(passes(&limiter, 2).await, 1);
    assert!(elsewhere.reset("api", "key").await.unwrap());
    sleep(Duration::from_secs(1)).await;
    assert_eq!(passes(&limiter, 1).await, 1);
}

#[tokio::test(start_paused = true)]
async fn in_an_outage_a_refusal_binds_until_its_full_retry_time() {
    let (limiter, store, _) = FlakyStore::behind(api(Rule::new(2, "1m")));
    assert_eq!(passes(&limiter, 3).await, 2);
    store.set(DOWN);
    sleep(Duration::from_secs(59)).await;
    let decision = limiter.check("api", "key").await.unwrap();
    assert_eq!(
        (decision.retry_after(), decision.is_degraded()),
        (Some(Duration::from_secs(1)), true)
    );
    sleep(Duration::from_secs(1)).await;
    let local = limiter.query("api", "key").reserve().await.unwrap();
    local.refund().await.unwrap();
    assert_eq!(passes(&limiter, 5).await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_settlement_that_fails_frees_no_refused_client() {
    let (limiter, store, _) = FlakyStore::behind(api(Rule::new(1, "1h")));
    let receipt = limiter.query("api", "key").reserve().await.unwrap();
    assert_eq!(passes(&limiter, 1).await, 0);
    store.set(DOWN);
    receipt.settle(50).await.unwrap();
    assert_eq!(passes(&limiter, 1).await, 0);
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_blocked_runtime_is_not_taken_for_a_silent_redis() {
    let (redis, deadline) = (Redis::start(), Duration::from_secs(1));
    let relay = Relay::to(redis.port, Duration::from_millis(40));
    let store = RedisStore::connect(&relay.url("redis")).await.unwrap();
    let limiter = Limiter::builder(api(Rule::new(1_000, "1h")).build().unwrap());
    let limiter = limiter.store(store).deadline(deadline).build();
    // The first stall begins before the calls have left, and the second before their answers come.
    for (after, stall) in [(None, 990), (Some(Duration::from_millis(10)), 1_200)] {
        let block = async {
            if let Some(after) = after {
                sleep(after).await;
            }
            std::thread::sleep(Duration::from_millis(stall));
        };
        let checks = join_all((0..20).map(|key| limiter.check("api", key)));
        let (decisions, ()) = futures_util::join!(checks, block);
        assert!(decisions.into_iter().all(|decision| !decision.unwrap().is_degraded()));
    }
}
