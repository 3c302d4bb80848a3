//! What the store missed reaches it afterwards, once.

use std::{sync::Arc, time::Duration};

use axum::{Router, http::StatusCode};
use futures_util::FutureExt;
use tidegate::{
    Algorithm, ErrorKind, Limiter, OnStoreError, RateLimitLayer, Receipt, Rule,
    store::StoreErrorKind,
};
use tokio::time::sleep;

use crate::flaky_store::{DOWN, FlakyStore, Health};
use crate::support::{Log, api, passes, request, send};

const SECOND: Duration = Duration::from_secs(1);

fn budget() -> Rule {
    Rule::fixed_window(100_000, "366d")
}

async fn reserve(limiter: &Limiter, cost: u32) -> Receipt {
    limiter.query("api", "key").cost(cost).reserve().await.unwrap()
}

async fn used(limiter: &Limiter) -> u64 {
    limiter.peek("api", "key").await.unwrap().used()
}

fn backlog(limiter: &Limiter) -> usize {
    limiter.store_health().unwrap().backlog
}

#[tokio::test(start_paused = true)]
async fn the_store_gets_the_sum_of_what_was_admitted_and_settled() {
    let failures =
        [DOWN, Health::Held(2_000), Health::Slow(2_000), Health::Failing(StoreErrorKind::Key)];
    for (algorithm, failure) in
        Algorithm::ALL.into_iter().flat_map(|it| failures.map(|how| (it, how)))
    {
        for choice in [OnStoreError::Local, OnStoreError::Allow] {
            let is_bucket = matches!(algorithm, Algorithm::Gcra | Algorithm::TokenBucket);
            if is_bucket && choice == OnStoreError::Allow {
                continue;
            }
            let rule = Rule::of(algorithm, 900, "366d");
            let rule = if algorithm == Algorithm::Gcra { rule.burst(899) } else { rule };
            let (limiter, store, clock) =
                FlakyStore::behind(api(rule.clone().on_store_error(choice)));
            let before = [reserve(&limiter, 40).await, reserve(&limiter, 40).await];
            store.set(failure);
            for (receipt, actual) in before.into_iter().zip([10, 55]) {
                receipt.settle(actual).await.unwrap();
            }
            for actual in [0, 16, 20, 31] {
                reserve(&limiter, 20).await.settle(actual).await.unwrap();
            }
            let during = reserve(&limiter, 30).await;
            store.set(Health::Up);
            sleep(5 * SECOND).await;
            during.settle(7).await.unwrap();
            limiter.flush().await.unwrap();
            assert_eq!(used(&store.beside(clock, rule)).await, 139, "{algorithm}, {choice:?}");
            assert_eq!(limiter.store_health().unwrap().unanswered, 0);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_refund_by_status_outlasts_an_outage() {
    let rule = || budget().cost(40).refund_status("5xx");
    let (limiter, store, _) = FlakyStore::behind(api(rule().key(tidegate::KeyBy::global())));
    let failing = Arc::clone(&store);
    let handler = move || async move {
        failing.set(DOWN);
        StatusCode::BAD_GATEWAY
    };
    let app = Router::new().fallback(handler).layer(RateLimitLayer::new(limiter.clone()));
    assert_eq!((send(&app, request("/")).await.status, backlog(&limiter)), (502, 1));
    sleep(SECOND * 3 / 10).await;
    store.set(Health::Up);
    sleep(SECOND).await;
    assert_eq!((backlog(&limiter), limiter.peek("api", ()).await.unwrap().used()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_charge_that_ran_late_for_a_refused_request_is_taken_back() {
    let rule = budget().on_store_error(OnStoreError::Deny);
    let (limiter, store, _) = FlakyStore::behind(api(rule));
    store.set(Health::Held(3_000));
    assert_eq!(limiter.check_n("api", "key", 9).await.unwrap_err().status(), 503);
    store.set(Health::Up);
    sleep(3 * SECOND).await;
    assert_eq!(used(&limiter).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_call_with_no_answer_is_counted_and_not_sent_again() {
    let (limiter, store, _) = FlakyStore::behind(api(budget()));
    store.set(Health::Slow(60_000));
    drop(reserve(&limiter, 9).await);
    store.set(Health::Up);
    sleep(11 * SECOND).await;
    let health = limiter.store_health().unwrap();
    assert_eq!((health.unanswered, health.backlog, used(&limiter).await), (1, 0, 9));
}

#[tokio::test(start_paused = true)]
async fn dropped_receipts_and_dropped_settlements_are_settled() {
    let (limiter, store, clock) = FlakyStore::behind(api(budget()));
    let other = store.beside(clock, budget());
    store.set(Health::Held(20));
    let mut cut_off = reserve(&limiter, 1_000).await;
    (1..=3).for_each(|so_far| cut_off.settle_on_drop(so_far));
    drop(cut_off);
    assert_eq!(used(&limiter).await, 3, "the next call goes after it");
    drop(reserve(&limiter, 1_000).await.settle(10));
    assert!(reserve(&limiter, 1_000).await.settle(100).now_or_never().is_none());
    sleep(SECOND).await;
    assert_eq!(used(&other).await, 113);
}

#[tokio::test(start_paused = true)]
async fn entries_merge_and_end_with_their_window() {
    let (limiter, store, clock) = FlakyStore::behind(api(Rule::fixed_window(500, "1m")));
    store.set(DOWN);
    assert_eq!(passes(&limiter, 300).await, 300);
    assert!(limiter.check("api", "gone").await.unwrap().is_allowed());
    sleep(62 * SECOND).await;
    assert_eq!(backlog(&limiter), 0);
    assert_eq!((passes(&limiter, 200).await, backlog(&limiter)), (200, 1));
    store.set(Health::Up);
    store.calls();
    limiter.flush().await.unwrap();
    assert_eq!(store.calls(), 2, "a probe, and one call for all");
    assert_eq!(used(&store.beside(clock, Rule::fixed_window(500, "1m"))).await, 200);
}

#[tokio::test(start_paused = true)]
async fn a_long_outage_leaves_a_steady_client_no_debt() {
    for algorithm in [Algorithm::SlidingLog, Algorithm::SlidingWindow, Algorithm::TokenBucket] {
        let (limiter, store, _) = FlakyStore::behind(api(Rule::of(algorithm, 20, "1m")));
        for turn in 0..200 {
            store.set(if turn < 100 { DOWN } else { Health::Up });
            assert_eq!(passes(&limiter, 1).await, 1, "{algorithm}, request {turn}");
            sleep(4 * SECOND).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_in_an_outage_clears_what_the_key_owes() {
    let (limiter, store, _) = FlakyStore::behind(api(Rule::fixed_window(5, "366d")));
    store.set(DOWN);
    assert_eq!(passes(&limiter, 9).await, 5);
    assert!(limiter.reset("api", "key").await.is_err());
    assert_eq!(passes(&limiter, 2).await, 2);
    store.set(Health::Up);
    limiter.flush().await.unwrap();
    assert_eq!(used(&limiter).await, 2);
}

#[tokio::test(start_paused = true)]
async fn flush_gives_up_at_the_deadline_and_loses_nothing() {
    let (limiter, store, clock) = FlakyStore::behind(api(budget()));
    limiter.flush().await.unwrap();
    store.set(DOWN);
    assert_eq!(passes(&limiter, 7).await, 7);
    let error = limiter.flush().await.unwrap_err();
    assert_eq!((error.kind(), clock.millis()), (ErrorKind::Store, 250));
    assert!(error.to_string().contains("out of order"), "{error}");
    store.set(Health::Up);
    limiter.flush().await.unwrap();
    assert_eq!(used(&store.beside(clock, budget())).await, 7);
    Limiter::new(api(budget()).build().unwrap()).flush().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn ten_minutes_of_new_keys_keep_it_bounded_and_the_largest_debt_in_it() {
    let log = Log::capture();
    let (limiter, store, clock) = FlakyStore::behind(api(budget()));
    store.set(DOWN);
    drop(reserve(&limiter, 5_000).await);
    for minute in 0..10 {
        for key in 0..17_000 {
            assert!(limiter.check("api", minute * 17_000 + key).await.unwrap().is_allowed());
        }
        assert!(backlog(&limiter) <= 131_072);
        sleep(SECOND).await;
        tokio::time::advance(59 * SECOND).await;
    }
    let health = limiter.store_health().unwrap();
    assert_eq!(health.backlog as u64 + health.given_up, 170_001);
    assert!(health.given_up > 0 && log.count("the backlog is full") > 0);
    store.set(Health::Up);
    sleep(SECOND * 6 / 10).await;
    let seen = used(&limiter).await;
    assert_eq!((seen, used(&store.beside(clock, budget())).await), (5_000, 5_000));
}
