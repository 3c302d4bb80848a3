//! Silent replies, slow calls, closed hosts, crowds, and the layer's own rule among them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{Router, response::IntoResponse};
use futures_util::future::join_all;
use http::{Request, StatusCode};
use tidegate::{
    ErrorKind, HeaderStyle, KeyBy, Limiter, RateLimitLayer, RedisStore, Rule, pacing::PacingLayer,
};
use tidegate_tests::{Redis, Relay};
use tokio::time::sleep;
use tower::{BoxError, Layer, ServiceExt, service_fn};

use super::{all_at_once, far_away, get, gets, reply, scripted};
use crate::support::{PATIENT, PausedClock, Seen, api, behind, recorded};

fn limiter(clock: PausedClock, rule: Rule) -> Limiter {
    clock.limiter(api(rule.key(KeyBy::global())))
}

fn host(clock: PausedClock, rule: Rule) -> (Router, Seen<u16>) {
    recorded(behind(RateLimitLayer::new(limiter(clock, rule))))
}

#[tokio::test(start_paused = true)]
async fn a_reply_without_headers_does_not_make_it_forget_a_limit() {
    for silent in [1, 2, 25, 50, 51, 52, 100] {
        // `None` is a broken connection.
        for status in [None, Some(502), Some(404), Some(200)] {
            // A first success that names no limit is how a host without one looks.
            if (silent, status) == (1, Some(200)) {
                continue;
            }
            let clock = PausedClock::start();
            let (app, seen) = host(clock, Rule::fixed_window(50, "1s"));
            let replies = Arc::new(AtomicUsize::new(0));
            let gateway = far_away(app, 5).map_result(move |result| {
                if replies.fetch_add(1, Relaxed) + 1 != silent {
                    return Ok(result.unwrap());
                }
                let status = StatusCode::from_u16(status.ok_or("reset")?).unwrap();
                Ok::<_, BoxError>(status.into_response())
            });
            let client = PacingLayer::new().clock(clock).layer(gateway);
            join_all(gets(300, "/").map(|request| client.clone().oneshot(request))).await;
            assert_eq!(*seen.lock().unwrap(), [200; 300], "reply {silent} was {status:?}");
            assert!(clock.millis() < 7_000, "{} ms for six windows", clock.millis());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn what_one_reply_says_is_left_lasts_until_its_reset() {
    let clock = PausedClock::start();
    let (server, calls) = scripted(clock, vec![reply(200, r#"ratelimit: "api";r=2;t=7"#)]);
    all_at_once(&PacingLayer::new().clock(clock).layer(server), gets(5, "/")).await;
    assert_eq!(*calls.lock().unwrap(), [0, 0, 0, 7_000, 7_000]);
}

#[tokio::test(start_paused = true)]
async fn a_host_that_names_no_limit_is_not_called_one_at_a_time() {
    for (first, rest, most_round_trips) in [
        (reply(200, ""), reply(200, ""), 2),
        (reply(429, "retry-after: 0"), reply(200, ""), 10),
        (reply(200, "ratelimit: api;a=1;w=0"), reply(200, ""), 10),
        (reply(200, "age: 5"), reply(200, "age: 5"), 10),
        (reply(404, ""), reply(404, ""), 10),
    ] {
        let clock = PausedClock::start();
        let (server, _) = scripted(clock, [vec![first], vec![rest; 200]].concat());
        let client = PacingLayer::new().clock(clock).layer(far_away(server, 5));
        assert!(all_at_once(&client, gets(200, "/")).await.iter().all(Option::is_some));
        assert!(clock.millis() <= most_round_trips * 160, "{} ms", clock.millis());
    }
}

#[tokio::test(start_paused = true)]
async fn slow_answers_and_a_long_line_send_nothing_into_a_spent_limit() {
    for answer_after in [0, 30] {
        let clock = PausedClock::start();
        let (app, seen) = host(clock, Rule::fixed_window(10, "1m"));
        let client =
            PacingLayer::new().clock(clock).layer(service_fn(move |request: Request<_>| {
                let is_slow = request.uri() == "/slow";
                let response = app.clone().oneshot(request);
                async move {
                    let response = response.await;
                    sleep(Duration::from_secs(if is_slow { answer_after } else { 0 })).await;
                    response
                }
            }));
        all_at_once(&client, gets(2, "/").chain(gets(8, "/slow")).chain(gets(30, "/"))).await;
        assert_eq!(*seen.lock().unwrap(), [200; 20]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_429_without_advice_slows_all_calls_and_is_the_response_of_those_that_were_sent() {
    // The back-off takes its jitter from this thread's generator.
    fastrand::seed(1);
    let clock = PausedClock::start();
    let (server, calls) = scripted(clock, vec![reply(429, ""); 1_000]);
    let statuses =
        all_at_once(&PacingLayer::new().clock(clock).layer(server), gets(100, "/")).await;
    let sent = calls.lock().unwrap().len();
    assert!((8..=15).contains(&sent), "{sent} calls");
    assert_eq!((statuses[0], statuses[99]), (Some(429), None));
}

#[tokio::test(start_paused = true)]
async fn where_every_answer_is_a_429_each_call_in_turn_takes_as_long_as_the_first() {
    let clock = PausedClock::start();
    let (server, calls) = scripted(clock, vec![reply(429, ""); 100]);
    let client = PacingLayer::new().clock(clock).layer(server);
    for call in 1..=4 {
        let started = clock.millis();
        assert_eq!(all_at_once(&client, [get("/")]).await, [Some(429)]);
        let took = clock.millis() - started;
        assert!((3_750..=7_504).contains(&took), "call {call} took {took} ms");
        assert_eq!(calls.lock().unwrap().len(), 5 * call);
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_does_its_own_retries_is_held_longer_each_time() {
    let clock = PausedClock::start();
    let (server, _) = scripted(clock, vec![reply(429, ""); 100]);
    let client = PacingLayer::new().clock(clock).max_tries(1).layer(server);
    for _ in 0..5 {
        assert_eq!(all_at_once(&client, [get("/")]).await, [Some(429)]);
    }
    assert!((3_750..=7_504).contains(&clock.millis()), "{} ms", clock.millis());
}

#[tokio::test(start_paused = true)]
async fn a_rule_on_requests_in_flight_is_an_error_at_once() {
    let limiter = limiter(PausedClock::start(), Rule::in_flight(2));
    let error = PacingLayer::new().rule(&limiter, "api").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    for words in ["\"api\"", "in_flight", "`Query::hold`"] {
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_cannot_make_the_rule_one_on_requests_in_flight() {
    let clock = PausedClock::start();
    let (limiter, (server, _)) = (limiter(clock, Rule::gcra(1, "1s")), scripted(clock, vec![]));
    let _inbound = limiter.layer("api").unwrap();
    let client = PacingLayer::new().clock(clock).rule(&limiter, "api").unwrap().layer(server);
    let cap = || limiter.reload(api(Rule::in_flight(2)).build().unwrap());
    assert!(cap().unwrap_err().to_string().contains("pacing needs a rate"));
    assert_eq!(all_at_once(&client, [get("/")]).await, [Some(200)]);
    drop(client);
    assert_eq!(cap().unwrap().changed, ["api"]);
}

#[tokio::test(start_paused = true)]
async fn a_limit_of_0_is_not_tried_again_until_later() {
    for headers in [
        "x-ratelimit-limit: 0\n x-ratelimit-remaining: 0\n x-ratelimit-reset: 1800000000",
        "ratelimit: \"api\";r=0\n ratelimit-policy: \"api\";q=0;w=60",
        "ratelimit: api;a=0\n ratelimit-policy: api;q=0;qu=\"concurrent-requests\"",
    ] {
        let clock = PausedClock::start();
        let (server, calls) = scripted(clock, vec![reply(429, headers)]);
        let client = PacingLayer::new().clock(clock).layer(server);
        assert_eq!(all_at_once(&client, gets(3, "/")).await, [Some(429), None, None]);
        sleep(Duration::from_secs(10)).await;
        assert_eq!(all_at_once(&client, [get("/")]).await, [Some(200)]);
        assert_eq!(*calls.lock().unwrap(), [0, 10_000]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_closed_rule_of_the_layer_is_called_once() {
    for style in [HeaderStyle::XRateLimit, HeaderStyle::IetfDraft6, HeaderStyle::IetfDraft12] {
        let clock = PausedClock::start();
        let rules = api(Rule::new(0, "1s").key(KeyBy::global())).headers([style]);
        let limiter = clock.limiter(rules);
        let (app, seen) = recorded(behind(RateLimitLayer::new(limiter)));
        let statuses = all_at_once(&PacingLayer::new().clock(clock).layer(app), gets(3, "/")).await;
        assert_eq!(statuses, [Some(429), None, None], "{style:?}");
        assert_eq!((seen.lock().unwrap().len(), clock.millis()), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_on_calls_in_flight_is_kept_and_filled() {
    let clock = PausedClock::start();
    let headers = "ratelimit: \"api\";r=99;t=60, \"jobs\";r=0\n\
        ratelimit-policy: \"api\";q=100;w=60, \"jobs\";q=3;qu=\"concurrent-requests\"";
    let (server, calls) = scripted(clock, vec![reply(200, headers); 8]);
    let slow = server.then(async |result| {
        sleep(Duration::from_millis(100)).await;
        result
    });
    all_at_once(&PacingLayer::new().clock(clock).layer(slow), gets(8, "/")).await;
    assert_eq!(*calls.lock().unwrap(), [0, 100, 100, 100, 200, 200, 200, 300]);
}

#[tokio::test(start_paused = true)]
async fn a_closure_says_which_calls_share_what_is_learnt_and_the_rule() {
    let clock = PausedClock::start();
    let limiter = limiter(clock, Rule::gcra(10, "1s"));
    let (server, calls) = scripted(clock, vec![reply(200, "ratelimit: api;a=0;w=7")]);
    let pacing = PacingLayer::new().clock(clock).key_by(|request| request.uri.path().to_owned());
    let client = pacing.rule(&limiter, "api").unwrap().layer(server);
    let urls = ["http://a.example/1", "http://b.example/1", "http://a.example/2", "/2"];
    all_at_once(&client, urls.map(get)).await;
    assert_eq!(*calls.lock().unwrap(), [0, 0, 100, 7_000]);
}

#[tokio::test(start_paused = true)]
async fn a_hold_stops_calls_that_wait_for_the_rule_and_they_keep_its_pace_afterwards() {
    let clock = PausedClock::start();
    let limiter = limiter(clock, Rule::gcra(10, "1s"));
    let (server, calls) = scripted(clock, vec![reply(200, ""), reply(429, "retry-after: 7")]);
    let client = PacingLayer::new().clock(clock).rule(&limiter, "api").unwrap().layer(server);
    assert_eq!(all_at_once(&client, gets(5, "/")).await, [Some(200); 5]);
    assert_eq!(*calls.lock().unwrap(), [0, 100, 7_100, 7_200, 7_300, 7_400]);
}

#[tokio::test(start_paused = true)]
async fn a_host_that_is_stricter_than_the_rule_sets_the_pace() {
    let clock = PausedClock::start();
    let limiter = limiter(clock, Rule::gcra(5, "1s"));
    let (app, seen) = host(clock, Rule::fixed_window(3, "2s"));
    let client = PacingLayer::new().clock(clock).rule(&limiter, "api").unwrap();
    all_at_once(&client.layer(far_away(app, 5)), gets(30, "/")).await;
    assert_eq!(*seen.lock().unwrap(), [200; 30]);
    assert!(clock.millis() < 20_000, "{} ms for ten windows", clock.millis());
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn calls_share_round_trips_to_the_store_of_their_rule() {
    let redis = Redis::start();
    let relay = Relay::to(redis.port, Duration::from_millis(200));
    let store = RedisStore::connect_lazy(&relay.url("redis")).unwrap();
    let rules = api(Rule::fixed_window(1_000, "1 day")).build().unwrap();
    let limiter = Limiter::builder(rules).store(store).deadline(PATIENT).build();
    let (server, _) = scripted(PausedClock::start(), Vec::new());
    // A round trip for each call would take twice the longest wait.
    let pacing = PacingLayer::new().longest_wait(Duration::from_secs(30));
    let client = pacing.rule(&limiter, "api").unwrap().layer(server);
    assert_eq!(all_at_once(&client, gets(300, "http://a.example/")).await, [Some(200); 300]);
    assert_eq!(limiter.query("api", "a.example").peek().await.unwrap().remaining(), 700);
}

#[tokio::test(start_paused = true)]
async fn a_hold_outlasts_a_crowd_of_other_hosts() {
    for headers in [
        "ratelimit: api;a=0;w=600",
        "x-ratelimit-resource: core\n x-ratelimit-remaining: 0\n x-ratelimit-reset: 600",
    ] {
        let clock = PausedClock::start();
        let (server, _) = scripted(clock, vec![reply(200, headers)]);
        let client = PacingLayer::new().clock(clock).layer(server);
        for host in 0..11_000 {
            client.clone().oneshot(get(&format!("http://{host}.example/"))).await.unwrap();
        }
        assert_eq!(all_at_once(&client, [get("http://0.example/")]).await, [None]);
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_dropped_while_waiting_or_in_flight_block_nothing() {
    let clock = PausedClock::start();
    let limiter = limiter(clock, Rule::gcra(1, "1s"));
    let (server, calls) = scripted(clock, vec![reply(200, "ratelimit: api;a=3;w=2")]);
    let client = PacingLayer::new().clock(clock).rule(&limiter, "api").unwrap();
    let client = client.layer(server.then(async |result| {
        sleep(Duration::from_millis(500)).await;
        result
    }));
    let crowd = all_at_once(&client, gets(9, "/"));
    assert!(tokio::time::timeout(Duration::from_millis(1_200), crowd).await.is_err());
    assert_eq!(all_at_once(&client, [get("/")]).await, [Some(200)]);
    assert_eq!(*calls.lock().unwrap(), [0, 1_000, 2_000]);
}
