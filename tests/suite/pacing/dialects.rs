//! The headers of the IETF drafts, GitHub, Discord, OpenAI and Anthropic.

use std::{
    convert::Infallible,
    time::{Duration, SystemTime},
};

use http::{Request, Response, response::Builder};
use tidegate::{Clock, Decision, Limiter, Rule, Rules, pacing::PacingLayer};
use tower::{Layer, Service, service_fn};

use super::{all_at_once, far_away, get, gets, reply, scripted};
use crate::support::{PausedClock, Seen, api};

/// The millisecond at which a second call goes after this reply, or `None` if it fails at once.
/// The clock starts at 2027-01-15T08:00:00Z, which is 1800000000.
async fn next_call(status: u16, headers: &'static str) -> Option<u64> {
    let clock = PausedClock::start();
    let (server, calls) = scripted(clock, vec![reply(status, headers)]);
    let client = PacingLayer::new().clock(clock).max_tries(1).layer(server);
    all_at_once(&client, gets(2, "/")).await;
    let next = calls.lock().unwrap().get(1).copied();
    assert!(next.is_some() || clock.millis() == 0, "it waited before failing: {headers}");
    next
}

#[tokio::test(start_paused = true)]
async fn each_dialect_says_when_a_spent_limit_has_room() {
    for headers in [
        "x-ratelimit-remaining: 0\n x-ratelimit-reset: 1800000007",
        "x-ratelimit-remaining: 0.0\n x-ratelimit-reset: 1800000007000",
        "x-rate-limit-remaining: 0\n x-rate-limit-reset: Fri, 15 Jan 2027 08:00:07 GMT",
        "x-ratelimit-remaining: 0\n x-ratelimit-reset: 1800000005\n date: Fri, 15 Jan 2027 07:59:58 GMT",
        "x-ratelimit-remaining: 0\n x-ratelimit-reset: 1800000050.5\n x-ratelimit-reset-after: 7.000",
        "ratelimit-limit: 10, 10;w=60\n ratelimit-remaining: 0\n ratelimit-reset: 7",
        "ratelimit: limit=10, remaining=0, reset=7\n ratelimit-policy: 10;w=60",
        r#"ratelimit: "day";r=900;t=5000, "burst";r=0;t=7;pk=:AA==:;acme-note=x"#,
        "ratelimit: \"a\";r=0;t=3\n ratelimit: \"b\";r=0;t=7",
        "ratelimit: burst;a=0;w=7",
        "ratelimit: burst;a=4;w=7;c=5",
        "ratelimit: up;a=0;w=7\n ratelimit-policy: UP;q=65535;qu=\"content-bytes\"",
        "x-ratelimit-remaining-requests: 0\n x-ratelimit-reset-requests: 7s",
        "x-ratelimit-remaining-requests: 9\n x-ratelimit-remaining-tokens: 0\n x-ratelimit-reset-tokens: 0m6.5s500ms",
        "x-ratelimit-limit-requests: 60\n x-ratelimit-remaining-requests: 0\n x-ratelimit-reset-requests: 7m0s",
        "anthropic-ratelimit-requests-remaining: 0\n anthropic-ratelimit-requests-reset: 2027-01-15T08:00:07Z",
        "anthropic-ratelimit-output-tokens-remaining: 0\n anthropic-ratelimit-output-tokens-reset: 2027-01-15T08:00:07Z",
    ] {
        assert_eq!(next_call(200, headers).await, Some(7_000), "{headers}");
    }
}

#[tokio::test(start_paused = true)]
async fn retry_after_takes_precedence_over_a_reset() {
    for (status, headers) in [
        (429, "retry-after: 7\n ratelimit: \"api\";r=0;t=60"),
        (429, "retry-after: 7\n ratelimit: api;a=15;w=2"),
        (200, "retry-after: 7\n ratelimit: api;a=0;w=2"),
        (429, "retry-after: 8\n retry-after-ms: 7000"),
        (403, "retry-after: 7"),
        (503, "retry-after: 7"),
    ] {
        assert_eq!(next_call(status, headers).await, Some(7_000), "{status} {headers}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_overloaded_server_and_githubs_graphql_hold_calls_and_are_not_sent_to_again() {
    for (status, headers) in [
        (200, "retry-after: 7\n x-ratelimit-resource: graphql\n x-ratelimit-remaining: 9"),
        (200, "retry-after: 7\n x-ratelimit-resource: graphql"),
        (529, "retry-after: 7"),
        (529, "retry-after: 7\n anthropic-ratelimit-requests-remaining: 9"),
        (502, "retry-after: 7"),
    ] {
        let clock = PausedClock::start();
        let (server, calls) = scripted(clock, vec![reply(status, headers)]);
        let client = PacingLayer::new().clock(clock).layer(server);
        let statuses = all_at_once(&client, ["/graphql", "/graphql", "/user"].map(get)).await;
        assert_eq!(statuses, [Some(status), Some(200), Some(200)]);
        assert_eq!(*calls.lock().unwrap(), [0, 7_000, 7_000], "{status} {headers}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_says_not_to_retry_is_returned_at_once_and_only_its_wait_holds_others() {
    let clock = PausedClock::start();
    let (server, calls) = scripted(clock, vec![reply(429, "x-should-retry: false"); 100]);
    let client = PacingLayer::new().clock(clock).layer(server);
    assert_eq!(all_at_once(&client, gets(20, "/")).await, [Some(429); 20]);
    assert_eq!(*calls.lock().unwrap(), [0; 20]);

    assert_eq!(next_call(429, "x-should-retry: false\n retry-after: 7").await, Some(7_000));
}

#[tokio::test(start_paused = true)]
async fn what_is_malformed_cached_or_not_about_a_limit_holds_nothing() {
    for (status, headers) in [
        (200, "age: 3\n ratelimit: \"api\";r=0;t=7\n x-ratelimit-remaining: 0"),
        (200, "ratelimit: \"api\";r=0;t=7\n ratelimit: ;;"),
        (200, "ratelimit: \"api\";r=0;t=-7"),
        (200, "ratelimit: \"api\";r=0.0;t=7"),
        (200, "ratelimit: \"api\";t=7"),
        (200, "ratelimit: 5;r=0;t=7"),
        (200, "ratelimit: api;a=0;w=7;c=x"),
        (200, "ratelimit: remaining=-1, reset=7"),
        (200, "x-ratelimit-remaining: -0\n x-ratelimit-reset: 7"),
        (200, "x-ratelimit-remaining-tokens: -1\n x-ratelimit-reset-tokens: 7"),
        (200, "x-ratelimit-remaining: 1\n x-ratelimit-reset: 18446744073709551615s1000ms"),
        (200, "ratelimit: jobs;a=0\n ratelimit-policy: jobs;q=1;qu=\"concurrent-requests\""),
        (202, "retry-after: 7"),
        (202, "retry-after: 7\n x-ratelimit-resource: core"),
        (200, "retry-after: 7\n x-ratelimit-remaining: 9"),
        (200, "retry-after: 7\n x-ratelimit-resource: graphql\n age: 3"),
        (403, "x-ratelimit-remaining: 9\n x-ratelimit-resource: core"),
        (503, "retry-after: soon"),
    ] {
        assert_eq!(next_call(status, headers).await, Some(0), "{status} {headers}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_is_spent_for_an_hour_fails_calls_at_once() {
    for (status, headers) in [
        (403, "x-ratelimit-limit: 5000\n x-ratelimit-remaining: 0\n x-ratelimit-reset: 1800003600"),
        (403, "retry-after: 3600"),
        (200, "x-ratelimit-limit: 10\n x-ratelimit-remaining: 0\n x-ratelimit-reset: 3600"),
        (200, "ratelimit: api;a=0;w=3600\n ratelimit-policy: api;q=5000;w=3600"),
        (429, "retry-after: 99999999999999999999999"),
    ] {
        assert_eq!(next_call(status, headers).await, None, "{status} {headers}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_header_value_makes_it_panic() {
    let names = "date age retry-after retry-after-ms ratelimit ratelimit-policy x-ratelimit-limit \
        x-ratelimit-remaining x-ratelimit-reset x-ratelimit-bucket x-ratelimit-limit-tokens \
        x-ratelimit-remaining-tokens x-ratelimit-reset-tokens";
    let values = "|0|1|.|1e999|18446744073709551616|999999999999years|0.0000001ns|\t|\
        18446744073709551615s 1000ms|18446744073709551615s|\
        9999-12-31T23:59:60Z|Fri, 31 Dec 9999 23:59:59 GMT|a;a=999999999999999;c=0;w=0|\
        a;r=0;t=999999999999999|a;q=0;qu=concurrent-requests|a;q=0;qu=x|limit=0,remaining=1";
    let (values, mut rng) = (Vec::from_iter(values.split('|')), fastrand::Rng::with_seed(1));
    for _ in 0..500 {
        let clock = PausedClock::start();
        let replies = [(); 4].map(|()| {
            let status = rng.choice([200, 403, 429, 503]).unwrap();
            let header = |name| (name, rng.choice(&values).unwrap().to_string());
            (status, names.split(' ').map(header).collect())
        });
        let client = PacingLayer::new().clock(clock).layer(scripted(clock, replies.into()).0);
        assert!(all_at_once(&client, gets(4, "/")).await[0].is_some());
    }
}

/// An API that counts with a real limiter, and the status of each call that reached it.
/// `count` gives a request's rule, key and cost, and `describe` starts its response.
fn vendor(
    limiter: Limiter,
    count: fn(&Request<String>) -> (&'static str, String, u32),
    describe: impl Fn(&Decision) -> Builder + Clone + Send + 'static,
) -> (
    impl Service<Request<String>, Response = Response<()>, Error = Infallible, Future: Send>
    + Clone
    + Send,
    Seen<u16>,
) {
    let seen = Seen::default();
    let record = seen.clone();
    let server = service_fn(move |request| {
        let (rule, key, cost) = count(&request);
        let (limiter, describe, record) = (limiter.clone(), describe.clone(), record.clone());
        async move {
            let decision = limiter.query(rule, key).cost(cost).check().await.unwrap();
            let response = describe(&decision).body(()).unwrap();
            record.lock().unwrap().push(response.status().as_u16());
            Ok(response)
        }
    });
    (server, seen)
}

fn status(decision: &Decision, refusal: u16) -> Builder {
    Response::builder().status(if decision.is_allowed() { 200 } else { refusal })
}

fn reset_at(decision: &Decision) -> Duration {
    decision.reset().duration_since(SystemTime::UNIX_EPOCH).unwrap()
}

#[tokio::test(start_paused = true)]
async fn github_has_a_budget_for_each_resource_and_is_never_refused() {
    let clock = PausedClock::start();
    let rules = Rules::builder()
        .rule("core", Rule::fixed_window(60, "1h"))
        .rule("search", Rule::fixed_window(10, "1m"));
    let (server, seen) = vendor(
        clock.limiter(rules),
        |request| {
            let is_search = request.uri().path().starts_with("/search/");
            (if is_search { "search" } else { "core" }, String::new(), 1)
        },
        |decision| {
            status(decision, 403)
                .header("x-ratelimit-limit", decision.limit())
                .header("x-ratelimit-remaining", decision.remaining())
                .header("x-ratelimit-reset", reset_at(decision).as_secs())
                .header("x-ratelimit-resource", decision.rule())
        },
    );
    let client = PacingLayer::new().clock(clock).layer(far_away(server, 5));

    let repositories = (0..100).map(|number| get(&format!("/repos/acme/r{number}")));
    let statuses = all_at_once(&client, gets(10, "/search/issues").chain(repositories)).await;
    assert_eq!(statuses.iter().flatten().count(), 70);
    assert_eq!(all_at_once(&client, [get("/users/someone")]).await, [None]);
    assert!(clock.millis() < 1_000, "the rest failed at once, and search held nothing up");
    assert_eq!(all_at_once(&client, [get("/search/users")]).await, [Some(200)]);
    assert_eq!(*seen.lock().unwrap(), [200; 71]);
}

#[tokio::test(start_paused = true)]
async fn a_secondary_limit_of_github_holds_every_resource_and_is_tried_again() {
    for (status, wait, headers) in [
        (403, 30_000, "x-ratelimit-resource: core\n x-ratelimit-remaining: 9\n retry-after: 30"),
        (429, 60_000, "x-ratelimit-resource: core\n x-ratelimit-remaining: 9"),
    ] {
        let clock = PausedClock::start();
        let (server, calls) = scripted(clock, vec![reply(status, headers)]);
        let client = PacingLayer::new().clock(clock).layer(server);
        assert_eq!(all_at_once(&client, [get("/user"), get("/graphql")]).await, [Some(200); 2]);
        assert_eq!(*calls.lock().unwrap(), [0, wait, wait]);
    }
}

#[tokio::test(start_paused = true)]
async fn discord_has_a_budget_for_each_bucket_and_channel_and_is_never_refused() {
    let clock = PausedClock::start();
    let rules = Rules::builder()
        .rule("write", Rule::fixed_window(5, "5s"))
        .rule("read", Rule::fixed_window(20, "5s"));
    let (server, seen) = vendor(
        clock.limiter(rules),
        |request| {
            let bucket = if request.method() == "GET" { "read" } else { "write" };
            (bucket, request.uri().path().split('/').nth(4).unwrap().into(), 1)
        },
        move |decision| {
            let reset_after = (reset_at(decision) - clock.now()).as_secs_f64();
            status(decision, 429)
                .header("x-ratelimit-limit", decision.limit())
                .header("x-ratelimit-remaining", decision.remaining())
                .header("x-ratelimit-reset-after", format!("{reset_after:.3}"))
                .header("x-ratelimit-bucket", decision.rule())
        },
    );
    let client = PacingLayer::new().clock(clock).layer(far_away(server, 5));
    let call = |method: &str, channel: u32, message: u32| {
        let url = format!("/api/v10/channels/{channel}/messages/{message}");
        Request::builder().method(method).uri(url).body(String::new()).unwrap()
    };

    // A route's bucket is unknown until the route has been called once.
    all_at_once(&client, [call("PATCH", 9, 0), call("DELETE", 9, 0)]).await;
    // Two methods share a bucket, which each of four channels has to itself.
    let writes = (0..40).map(|n| call(["PATCH", "DELETE"][n as usize / 4 % 2], n % 4, n));
    all_at_once(&client, writes.chain((0..20).map(|n| call("GET", 0, n)))).await;
    assert_eq!(*seen.lock().unwrap(), [200; 62]);
    assert!((5_000..6_000).contains(&clock.millis()), "two windows: {} ms", clock.millis());
}

#[tokio::test(start_paused = true)]
async fn only_a_global_refusal_of_discord_holds_other_routes() {
    for (other_at, headers) in [
        (0, "retry-after: 7\n x-ratelimit-bucket: a\n x-ratelimit-remaining: 0"),
        (0, "retry-after: 7\n x-ratelimit-bucket: a\n x-ratelimit-scope: shared"),
        (7_000, "retry-after: 7\n x-ratelimit-global: true\n x-ratelimit-scope: global"),
    ] {
        let clock = PausedClock::start();
        let replies = vec![reply(200, "x-ratelimit-bucket: a"), reply(429, headers)];
        let (server, calls) = scripted(clock, replies);
        let client = PacingLayer::new().clock(clock).layer(server);
        all_at_once(&client, ["/webhooks/1/x", "/webhooks/1/x", "/webhooks/1/y"].map(get)).await;
        assert_eq!(*calls.lock().unwrap(), [0, 0, other_at, 7_000], "{headers}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_on_tokens_is_kept_though_the_headers_do_not_say_what_a_call_costs() {
    // With another client's tokens in use, the first answer overstates the cost.
    let cases = [(0, 700), (0, 4_000), (12_000, 700), (0, 150)];
    for (seed, (used, cost)) in (0..100).zip(cases.into_iter().cycle()) {
        let clock = PausedClock::start();
        let limiter = clock.limiter(api(Rule::token_bucket(20_000, "20s")));
        limiter.query("api", "").cost(used).limit().await.unwrap();
        let (server, seen) = vendor(
            limiter,
            |request| ("api", String::new(), request.body().parse().unwrap()),
            move |decision| {
                let reset = (reset_at(decision) - clock.now()).as_secs_f64();
                status(decision, 429)
                    .header("x-ratelimit-remaining-requests", 4_999)
                    .header("x-ratelimit-limit-tokens", decision.limit())
                    .header("x-ratelimit-remaining-tokens", decision.remaining())
                    .header("x-ratelimit-reset-tokens", format!("{reset:.3}s"))
            },
        );
        let client = PacingLayer::new().clock(clock).layer(far_away(server, seed));
        let calls = 60_000 / cost;
        all_at_once(&client, (0..calls).map(|_| Request::new(cost.to_string()))).await;
        assert_eq!(*seen.lock().unwrap(), vec![200; calls], "{used} used, {cost} a call");
        assert!(clock.millis() < 70_000, "{} ms for three buckets", clock.millis());
    }
}
