//! Waiting for a permit, on Tokio's paused clock.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::join_all};
use metrics_util::debugging::DebuggingRecorder;
use tidegate::{Error, ErrorKind, HeaderStyle, Limiter, Permit, Rule, Rules, RulesBuilder, Terms};
use tokio::{task::JoinHandle, time::sleep};

use super::{hold, open, streaming};
use crate::{
    flaky_store::{FlakyStore, Health},
    support::{PausedClock, api, metric_values, reload, request, send},
};

fn rules() -> RulesBuilder {
    let file = "[rules.api]\nin_flight = 1\nqueue = { length = 3, wait = '5s' }";
    Rules::from_toml(file).unwrap().into_builder().rule("rate", Rule::fixed_window(3, "1h"))
}

/// A limiter in memory, and one on a store that takes 20 ms to answer.
fn each_limiter() -> [Limiter; 2] {
    let in_memory = PausedClock::start().limiter(rules());
    let (remote, store, _) = FlakyStore::behind(rules());
    store.set(Health::Slow(20));
    [in_memory, remote]
}

async fn pause(millis: u64) {
    sleep(Duration::from_millis(millis)).await;
}

/// A request under both rules, once it has had time to join the queue.
async fn arrive(limiter: &Limiter) -> JoinHandle<Result<Permit, Error>> {
    let both = limiter.all([limiter.query("api", "key"), limiter.query("rate", "key")]);
    let arrived = tokio::spawn(async { Ok(both.hold().await?.0) });
    pause(100).await;
    arrived
}

async fn rate_left(limiter: &Limiter) -> u32 {
    limiter.peek("rate", "key").await.unwrap().remaining()
}

#[tokio::test(start_paused = true)]
async fn the_first_to_come_is_served_first_and_a_full_queue_refuses_at_once() {
    for limiter in each_limiter() {
        let mut permit = hold(&limiter).await;
        let mut queued =
            vec![arrive(&limiter).await, arrive(&limiter).await, arrive(&limiter).await];
        let refusal = limiter.query("api", "key").hold().now_or_never().unwrap().unwrap_err();
        assert_eq!(refusal.decision().unwrap().retry_after(), Some(Duration::from_secs(1)));
        assert!(limiter.query("api", "other").hold().await.is_ok(), "each key has its own");

        for left in [3, 2, 1] {
            assert!(queued.iter().all(|request| !request.is_finished()));
            assert_eq!(rate_left(&limiter).await, left, "a queued request holds no quota");
            drop(permit);
            permit = Some(queued.remove(0).await.unwrap().unwrap());
            pause(100).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_does_not_take_a_freed_permit_from_the_queue() {
    for limiter in each_limiter() {
        let permit = hold(&limiter).await;
        let queued = arrive(&limiter).await;
        drop(permit);
        assert!(hold(&limiter).await.is_none());
        assert!(queued.await.unwrap().is_ok());
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_waits_too_long_is_refused() {
    for limiter in each_limiter() {
        let app = streaming(&limiter);
        let _first = open(&app, request("/")).await;
        let clock = PausedClock::start();
        let (head, behind) = tokio::join!(send(&app, request("/")), send(&app, request("/")));
        for refusal in [head, behind] {
            assert_eq!((refusal.status, refusal.header("retry-after")), (429, "1"));
        }
        assert!((5_000..5_100).contains(&clock.millis()), "{} ms", clock.millis());
    }
}

#[tokio::test(start_paused = true)]
async fn a_queued_request_is_counted_once() {
    for limiter in each_limiter() {
        let recorder = DebuggingRecorder::new();
        let _installed = metrics::set_default_local_recorder(&recorder);
        let permit = hold(&limiter).await;
        assert!(hold(&limiter).await.is_none());
        let served = arrive(&limiter).await;
        pause(1_000).await;
        drop(permit);
        drop(served.await.unwrap().unwrap());
        let values = metric_values(&recorder);
        for (outcome, count) in [("allowed", 2), ("refused", 1)] {
            assert_eq!(
                values[&format!("tidegate_decisions_total api {outcome} false")],
                count,
                "{outcome}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_another_rule_refuses_does_not_queue() {
    for limiter in each_limiter() {
        let _permit = hold(&limiter).await;
        limiter.query("rate", "key").cost(3).limit().await.unwrap();
        for _ in 0..2 {
            let refusal = arrive(&limiter).await.now_or_never().unwrap().unwrap().unwrap_err();
            assert_eq!(refusal.decision().unwrap().rule(), "rate");
            // The second time, there is a queue to join.
            let limiter = limiter.clone();
            tokio::spawn(async move { hold(&limiter).await });
            pause(100).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_queued_request_that_is_dropped_takes_nothing() {
    // At some of these moments the store has granted the permit, and its answer is on the way.
    for dropped_after in [0, 10, 30, 50, 70, 90] {
        for limiter in each_limiter() {
            let permit = hold(&limiter).await;
            let queued = arrive(&limiter).await;
            drop(permit);
            if dropped_after > 0 {
                pause(dropped_after).await;
            }
            queued.abort();
            let was_served = queued.await.is_ok();
            pause(200).await;
            assert_eq!(rate_left(&limiter).await, 3 - u32::from(was_served), "{dropped_after} ms");
            assert_eq!(limiter.peek("api", "key").await.unwrap().remaining(), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_head_of_a_queue_finds_a_permit_that_another_process_freed() {
    let (here, store, clock) = FlakyStore::behind(rules());
    let there = Limiter::builder(api(Rule::in_flight(1)).build().unwrap());
    let there = there.store(Arc::clone(&store)).clock(clock).build();
    let permit = hold(&there).await;
    let queued = [arrive(&here).await, arrive(&here).await, arrive(&here).await];
    store.calls();
    pause(1_000).await;
    assert!(store.calls() <= 11, "only the head asks");
    drop(permit);
    pause(101).await;
    assert_eq!(queued.each_ref().map(JoinHandle::is_finished), [true, false, false]);
    assert_eq!(there.query("api", "key").hold().await.unwrap_err().kind(), ErrorKind::Limited);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_by_the_queue_lists_what_is_really_left_of_the_other_rules() {
    let limiter = PausedClock::start().limiter(rules().headers([HeaderStyle::Ietf]));
    let app = streaming(&limiter);
    let _held = open(&app, request("/")).await;
    // One finds the queue full. The others give up, at its head and behind it.
    for refusal in join_all([(); 4].map(|()| send(&app, request("/")))).await {
        let listed = refusal.header("ratelimit");
        assert!(refusal.status == 429 && listed.contains(r#""rate";r=2;"#), "{listed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_suspended_key_is_not_told_to_come_back_because_its_queue_is_full() {
    for limiter in each_limiter() {
        let _held = hold(&limiter).await;
        let _queued = [arrive(&limiter).await, arrive(&limiter).await, arrive(&limiter).await];
        reload(
            &limiter,
            rules().adjust("rate", |it| it.override_key("key", Terms::new().limit(0))),
        );
        let refusal = arrive(&limiter).await.await.unwrap().unwrap_err();
        let decision = refusal.decision().unwrap();
        assert_eq!((decision.rule(), decision.retry_after()), ("rate", None));
    }
}
