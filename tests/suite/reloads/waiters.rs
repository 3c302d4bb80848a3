//! Waiters follow a reload, on Tokio's paused clock.

use std::time::{Duration, UNIX_EPOCH};

use tidegate::{Admitted, Error, ErrorKind, Limiter, Rule, Terms};
use tokio::{task::JoinHandle, time::sleep};

use crate::support::{PausedClock, api, passes, reload};

/// A waiter that has taken its place in line.
async fn waiter(limiter: &Limiter) -> JoinHandle<Result<Admitted, Error>> {
    let limiter = limiter.clone();
    let waiter = tokio::spawn(async move { limiter.wait("api", "key").await });
    sleep(Duration::from_millis(1)).await;
    waiter
}

#[tokio::test(start_paused = true)]
async fn waiters_pass_in_order_as_soon_as_a_reload_makes_room() {
    for raised in [20, 100] {
        let clock = PausedClock::start();
        let limiter = clock.limiter(api(Rule::new(1, "1h")));
        passes(&limiter, 1).await;
        let waiters = [waiter(&limiter).await, waiter(&limiter).await];
        reload(&limiter, api(Rule::new(1, "1h")));
        sleep(Duration::from_secs(1)).await;
        reload(&limiter, api(Rule::new(raised, "1h")));
        for (waiter, used) in waiters.into_iter().zip(2..) {
            assert_eq!(waiter.await.unwrap().unwrap().remaining(), raised - used);
        }
        limiter.wait("api", "key").await.unwrap();
        assert!(clock.millis() < 2_000, "waited for {} ms", clock.millis());
    }
}

#[tokio::test(start_paused = true)]
async fn the_waiters_of_a_key_that_is_suspended_are_refused_at_once() {
    let clock = PausedClock::start();
    let limiter = clock.limiter(api(Rule::new(1, "1m")));
    passes(&limiter, 1).await;
    let waiters = [waiter(&limiter).await, waiter(&limiter).await, waiter(&limiter).await];
    reload(&limiter, api(Rule::new(1, "1m").override_key("key", Terms::new().limit(0))));
    for waiter in waiters {
        assert_eq!(waiter.await.unwrap().unwrap_err().kind(), ErrorKind::Limited);
    }
    assert!(clock.millis() < 1_000);
}

#[tokio::test(start_paused = true)]
async fn a_former_counter_fails_no_wait_that_can_be_met() {
    let limiter = PausedClock::start().limiter(api(Rule::fixed_window(100, "1m")));
    sleep(Duration::from_secs(59)).await;
    assert_eq!(passes(&limiter, 100).await, 100);
    reload(&limiter, api(Rule::gcra(100, "1m")));
    waiter(&limiter).await;
    limiter.query("api", "key").longest_wait(Duration::from_secs(10)).wait().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_waiter_passes_when_the_override_that_held_it_ends() {
    for longest in [Duration::MAX, Duration::from_secs(90)] {
        let clock = PausedClock::start();
        let until = UNIX_EPOCH + PausedClock::EPOCH + Duration::from_secs(60);
        let throttled = Terms::new().limit(1).until(until);
        let limiter = clock.limiter(api(Rule::new(10, "1d").override_key("key", throttled)));
        passes(&limiter, 1).await;
        let passed = limiter.query("api", "key").longest_wait(longest).wait().await.unwrap();
        assert_eq!((clock.millis() / 1_000, passed.remaining()), (60, 8));
    }
}

#[tokio::test(start_paused = true)]
async fn a_refund_from_before_a_reload_wakes_a_waiter_on_the_new_counter() {
    let clock = PausedClock::start();
    let limiter = clock.limiter(api(Rule::new(1, "1h")));
    let receipt = limiter.query("api", "key").reserve().await.unwrap();
    reload(&limiter, api(Rule::new(1, "2h")));
    let waiter = waiter(&limiter).await;
    receipt.refund().await.unwrap();
    waiter.await.unwrap().unwrap();
    assert!(clock.millis() < 2_000, "waited for {} ms", clock.millis());
}
