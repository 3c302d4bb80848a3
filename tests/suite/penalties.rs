//! When a penalty starts and ends. It punishes only real excess.

use std::{net::Ipv4Addr, ops::Range, sync::Arc, time::Duration};

use axum::{Router, body::Body, extract::Path, routing::get};
use futures_util::{StreamExt, stream::FuturesUnordered};
use http::StatusCode;
use tidegate::{Algorithm, Decision, KeyBy, Quota, RateLimitLayer, Rule};
use tokio::sync::Semaphore;
use tower::ServiceExt;

use crate::support::{
    Log, Site, api, from, passes, peer, request, send, spendable_at_once, statuses,
};

on_each_store!(
    a_penalty_is_not_extended_and_a_reset_lifts_it,
    a_penalty_starts_only_on_the_rule_that_refused,
    six_logins_at_once_earn_a_penalty_only_if_they_are_wrong,
    a_refund_that_comes_after_the_window_still_lifts_the_penalty,
    a_kept_receipt_sheds_no_penalty_that_other_charges_earned,
    settling_a_little_under_the_reservation_lifts_nothing,
);

fn five_then_blocked(algorithm: Algorithm) -> Rule {
    spendable_at_once(algorithm, 5, "15m").block_for("1h")
}

async fn a_penalty_is_not_extended_and_a_reset_lifts_it(site: Site) {
    for algorithm in Algorithm::ALL {
        let limiter = site.limiter(api(Rule::of(algorithm, 1, "1m").block_for("1h")));
        let wait = async || {
            limiter.check("api", "key").await.unwrap().retry_after().map(|wait| wait.as_secs())
        };
        for (second, expected) in [
            (0.0, None),
            (10.0, Some(3_600)),
            (3_000.0, Some(610)),
            (3_610.0, None),
            (3_610.0, Some(3_600)),
        ] {
            site.at(second);
            assert_eq!(wait().await, expected, "{algorithm} at {second}");
        }
        assert!(limiter.reset("api", "key").await.unwrap());
        assert_eq!(wait().await, None);
    }
}

async fn a_penalty_starts_only_on_the_rule_that_refused(site: Site) {
    let app = site.app(api(Rule::new(1, "1m")).rule("strict", Rule::new(5, "1m").block_for("1h")));
    assert_eq!(statuses(&app, ["/"; 2].map(request)).await, [200, 429]);
    site.at(60.0);
    assert_eq!(send(&app, request("/")).await.status, 200);

    let limiter = site.limiter(api(Rule::new(1, "1m").block_for("1h")));
    let wait = || limiter.query("api", "key").longest_wait(Duration::ZERO).wait();
    assert!(wait().await.is_ok() && wait().await.is_err());
    assert_eq!(
        limiter.peek("api", "key").await.unwrap().retry_after(),
        Some(Duration::from_secs(60))
    );
    assert_eq!(
        limiter.check("api", "key").await.unwrap().retry_after(),
        Some(Duration::from_secs(3_600))
    );
}

async fn six_logins_at_once_earn_a_penalty_only_if_they_are_wrong(site: Site) {
    for algorithm in Algorithm::ALL {
        for (status, afterwards) in [(200, 200), (401, 429)] {
            let turnstile = Arc::new(Semaphore::new(0));
            let waited_for = turnstile.clone();
            let login = async move |Path(status): Path<u16>| {
                drop(waited_for.acquire().await);
                StatusCode::from_u16(status).unwrap()
            };
            let limiter = site.limiter(api(five_then_blocked(algorithm).refund_status("2xx")));
            let app = Router::new().route("/{status}", get(login));
            let app = app.layer(RateLimitLayer::new(limiter));

            let send = |_| {
                app.clone().oneshot(request(&format!("/{status}")).body(Body::empty()).unwrap())
            };
            let mut logins: FuturesUnordered<_> = (0..6).map(send).collect();
            assert_eq!(logins.next().await.unwrap().unwrap().status(), 429);
            turnstile.add_permits(1);
            while let Some(reply) = logins.next().await {
                assert_eq!(reply.unwrap().status(), status);
            }
            // The quota is whole again by now, so only a penalty can refuse.
            site.at(1_800.0);
            assert_eq!(statuses(&app, [request("/200")]).await, [afterwards], "{algorithm}");
        }
    }
}

async fn a_refund_that_comes_after_the_window_still_lifts_the_penalty(site: Site) {
    for algorithm in Algorithm::ALL {
        let limiter = site.limiter(api(five_then_blocked(algorithm)));
        let slow = limiter.query("api", "key").reserve().await.unwrap();
        assert_eq!(passes(&limiter, 5).await, 4);
        site.at(1_800.0);
        assert_eq!(passes(&limiter, 1).await, 0);
        slow.refund().await.unwrap();
        assert_eq!(passes(&limiter, 1).await, 1, "{algorithm}");
    }
}

async fn a_kept_receipt_sheds_no_penalty_that_other_charges_earned(site: Site) {
    for algorithm in Algorithm::ALL {
        let limiter = site.limiter(api(five_then_blocked(algorithm)));
        let kept = limiter.query("api", "key").reserve().await.unwrap();
        site.at(1_800.0);
        assert_eq!(passes(&limiter, 6).await, 5);
        site.at(3_600.0);
        kept.refund().await.unwrap();
        assert_eq!(passes(&limiter, 1).await, 0, "{algorithm}");
    }
}

async fn settling_a_little_under_the_reservation_lifts_nothing(site: Site) {
    for algorithm in Algorithm::ALL {
        for (actual, afterwards) in [(3, 0), (1, 1)] {
            let limiter = site.limiter(api(five_then_blocked(algorithm)));
            let reserved = limiter.query("api", "key").cost(4).reserve().await.unwrap();
            assert!(!limiter.check_n("api", "key", 4).await.unwrap().is_allowed());
            reserved.settle(actual).await.unwrap();
            assert_eq!(passes(&limiter, 1).await, afterwards, "{algorithm}, settled at {actual}");
        }
    }
}

/// A look-up that gives `found`, after 1.1 s for the path `/slow`.
fn slow_on_request<T>(
    request: &http::request::Parts,
    found: T,
) -> impl Future<Output = T> + use<T> {
    let delay = Duration::from_millis(if request.uri.path() == "/slow" { 1_100 } else { 0 });
    async move {
        tokio::time::sleep(delay).await;
        found
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_lookup_gets_the_keys_last_known_plan_even_after_a_reload() {
    let (log, paid) = (Log::capture(), Quota::per_minute(1_000).ok());
    let rule = Rule::new(2, "1m").block_for("1h").plan_async(move |request| {
        slow_on_request(request, paid.filter(|_| request.uri.path() != "/cancelled"))
    });
    let limiter = Site::default().limiter(api(rule.clone()));
    let describe = async |it: Decision| format!("{} {}", it.limit(), it.is_degraded());
    let app = Router::new().fallback(describe).layer(RateLimitLayer::new(limiter.clone()));
    let client = |line| request(line).extension(peer("2001:db8::1"));
    for _ in 0..5 {
        assert_eq!(send(&app, client("/")).await.body, "1000 false");
    }
    limiter.reload(api(rule.message("Wait.")).build().unwrap()).unwrap();
    assert_eq!(send(&app, client("/slow")).await.body, "1000 true");
    assert_eq!(send(&app, request("/slow")).await.body, "2 true");
    assert_eq!(send(&app, client("/cancelled")).await.body, "2 false");
    assert_eq!(send(&app, client("/slow")).await.body, "2 true");
    assert_eq!(log.count("the look-up of a plan took over 1s"), 1);
}

#[tokio::test(start_paused = true)]
async fn a_stand_in_starts_no_penalty_and_lifts_none() {
    let rule = || Rule::new(1, "1m").block_for("1h");
    let by_plan = rule().plan_async(|request| slow_on_request(request, None));
    let by_key = rule().key(KeyBy::with_async(|request| slow_on_request(request, None::<u8>)));
    for rule in [by_plan, by_key] {
        let site = Site::default();
        let app = site.app(api(rule));
        assert_eq!(statuses(&app, ["/slow"; 2].map(request)).await, [200, 429]);
        site.at(61.0);
        assert_eq!(statuses(&app, ["/"; 2].map(request)).await, [200, 429]);
        site.at(200.0);
        assert_eq!(statuses(&app, [request("/slow")]).await, [429]);
    }
}

#[tokio::test]
async fn a_flood_of_blocked_clients_lifts_no_older_penalty() {
    let site = Site::default();
    let app = site.app(api(Rule::new(1, "1m").block_for("1h").max_keys(2_000)));
    let client = |n: u32| from(&Ipv4Addr::from_bits(0xc612_0000 + n).to_string());
    let twice = |clients: Range<u32>| clients.flat_map(|n| [client(n), client(n)]);
    statuses(&app, twice(0..200)).await;
    site.at(120.0);
    assert_eq!(statuses(&app, twice(200..6_200)).await, [200, 429].repeat(6_000));
    assert_eq!(statuses(&app, (0..200).map(client)).await, [429; 200]);
}
