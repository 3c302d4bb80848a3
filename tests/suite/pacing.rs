//! The layer for outgoing calls.

mod dialects;
mod mishaps;

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use axum::response::Response;
use futures_util::future::join_all;
use http::Request;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tidegate::{
    Algorithm, Clock, ErrorKind, HeaderStyle, KeyBy, Limiter, RateLimitLayer, Rule,
    pacing::{PacingError, PacingLayer},
};
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::support::{PausedClock, Seen, api, behind, recorded, serve};

fn get(url: &str) -> Request<String> {
    Request::get(url).body(String::new()).unwrap()
}

/// `server` across a link that takes up to 80 ms each way, so that calls overtake each other.
fn far_away<S>(
    server: S,
    seed: u64,
) -> impl Service<Request<String>, Response = S::Response, Error = S::Error, Future: Send> + Clone + Send
where
    S: Service<Request<String>, Response: Send, Error: Send, Future: Send> + Clone + Send,
{
    let mut rng = fastrand::Rng::with_seed(seed);
    let delay = Arc::new(Mutex::new(move || Duration::from_millis(rng.u64(..80))));
    service_fn(move |request| {
        let (server, [there, back]) = (server.clone(), [(); 2].map(|()| delay.lock().unwrap()()));
        async move {
            tokio::time::sleep(there).await;
            let response = server.oneshot(request).await;
            tokio::time::sleep(back).await;
            response
        }
    })
}

/// Sends the requests at once, and gives each one's status, or `None` for `WaitTooLong`.
async fn all_at_once<S, B>(
    client: &S,
    requests: impl IntoIterator<Item = Request<String>>,
) -> Vec<Option<u16>>
where
    S: Service<Request<String>, Response = http::Response<B>, Error = PacingError<Infallible>>
        + Clone,
{
    let send = async |request| match client.clone().oneshot(request).await {
        Ok(response) => Some(response.status().as_u16()),
        Err(PacingError::NotSent(error)) if error.kind() == ErrorKind::WaitTooLong => None,
        Err(error) => panic!("{error}"),
    };
    join_all(requests.into_iter().map(send)).await
}

fn gets(count: usize, url: &str) -> impl Iterator<Item = Request<String>> {
    (0..count).map(move |_| get(url))
}

/// A reply for [`scripted`], with a line for each header.
fn reply(status: u16, lines: &'static str) -> (u16, Vec<(&'static str, String)>) {
    let headers = lines.lines().map(|line| line.trim().split_once(": ").unwrap());
    (status, headers.map(|(name, value)| (name, value.into())).collect())
}

/// A server that gives these replies and then 200s, and the millisecond of each call.
fn scripted(
    clock: PausedClock,
    replies: Vec<(u16, Vec<(&'static str, String)>)>,
) -> (
    impl Service<Request<String>, Response = http::Response<()>, Error = Infallible, Future: Send>
    + Clone
    + Send,
    Seen<u64>,
) {
    let calls = Seen::default();
    let record = calls.clone();
    let server = service_fn(move |_| {
        let mut calls = record.lock().unwrap();
        let (status, headers) = replies.get(calls.len()).cloned().unwrap_or((200, Vec::new()));
        calls.push(clock.millis());
        let reply =
            headers.into_iter().fold(Response::builder().status(status), |reply, (name, value)| {
                reply.header(name, value)
            });
        std::future::ready(Ok(reply.body(()).unwrap()))
    });
    (server, calls)
}

#[tokio::test]
async fn thirty_requests_over_a_socket_meet_no_429_with_a_rule_or_without() {
    let five_a_second = || api(Rule::new(5, "1s")).build().unwrap();
    let with_rule = PacingLayer::new().rule(&Limiter::new(five_a_second()), "api").unwrap();
    let run = async |pacing: PacingLayer| {
        let (app, seen) = recorded(behind(RateLimitLayer::new(five_a_second())));
        let url = serve(app).await;
        let client = pacing.layer(Client::builder(TokioExecutor::new()).build_http());
        join_all((0..30).map(async |_| client.clone().oneshot(get(&url)).await.unwrap())).await;
        assert_eq!(*seen.lock().unwrap(), [200; 30]);
    };
    tokio::join!(run(with_rule), run(PacingLayer::new()));
}

#[tokio::test(start_paused = true)]
async fn it_learns_from_every_header_style_though_replies_come_out_of_order() {
    for style in [
        HeaderStyle::XRateLimit,
        HeaderStyle::Ietf,
        HeaderStyle::IetfDraft6,
        HeaderStyle::IetfDraft12,
        HeaderStyle::RateLimitEpoch,
    ] {
        for algorithm in Algorithm::ALL {
            let clock = PausedClock::start();
            let rules = api(Rule::of(algorithm, 5, "1s").key(KeyBy::global())).headers([style]);
            let (app, seen) = recorded(behind(RateLimitLayer::new(clock.limiter(rules))));
            let client = PacingLayer::new().clock(clock).layer(far_away(app, 5));
            join_all(
                (0..30)
                    .map(async |_| client.clone().oneshot(get("http://a.example/")).await.unwrap()),
            )
            .await;
            assert_eq!(*seen.lock().unwrap(), [200; 30], "{style:?}, {algorithm}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn it_keeps_to_every_rule_of_a_list() {
    for style in [HeaderStyle::Ietf, HeaderStyle::IetfDraft12] {
        let clock = PausedClock::start();
        let rules = api(Rule::new(5, "1s").key(KeyBy::global()))
            .rule("slow", Rule::new(12, "20s").key(KeyBy::global()))
            .headers([style]);
        let limiter = clock.limiter(rules);
        let (app, seen) = recorded(behind(RateLimitLayer::new(limiter)));
        all_at_once(&PacingLayer::new().clock(clock).layer(far_away(app, 5)), gets(30, "/")).await;
        assert_eq!(*seen.lock().unwrap(), [200; 30], "{style:?}");
        assert!((40_000..50_000).contains(&clock.millis()), "{} ms", clock.millis());
    }
}

#[tokio::test(start_paused = true)]
async fn a_rule_paces_each_host_apart() {
    let clock = PausedClock::start();
    let limiter = clock.limiter(api(Rule::gcra(10, "1s")));
    let (server, calls) = scripted(clock, Vec::new());
    let client = PacingLayer::new().clock(clock).rule(&limiter, "api").unwrap().layer(server);
    let urls = [
        "http://a.example/",
        "http://A.example:80/x",
        "http://b.example/",
        "http://a.example:81/",
        "http://a.example/",
    ];
    join_all(urls.map(async |url| client.clone().oneshot(get(url)).await.unwrap())).await;
    assert_eq!(*calls.lock().unwrap(), [0, 0, 0, 100, 200]);
}

#[tokio::test(start_paused = true)]
async fn after_a_429_it_waits_as_told_even_by_a_server_whose_clock_differs() {
    let clock = PausedClock::start();
    let date = |seconds| {
        httpdate::fmt_http_date(SystemTime::UNIX_EPOCH + clock.now() + Duration::from_secs(seconds))
    };
    let (server, calls) = scripted(
        clock,
        vec![
            (429, vec![("retry-after", "3".into())]),
            (429, vec![("retry-after", date(10))]),
            (429, vec![("retry-after", date(1_005)), ("date", date(1_000))]),
        ],
    );
    assert_eq!(
        PacingLayer::new().clock(clock).layer(server).oneshot(get("/")).await.unwrap().status(),
        200
    );
    assert_eq!(*calls.lock().unwrap(), [0, 3_000, 10_000, 15_000]);
}

#[tokio::test(start_paused = true)]
async fn without_advice_it_backs_off_with_jitter_for_a_bounded_number_of_tries() {
    let mut ends = Vec::new();
    for _ in 0..5 {
        let clock = PausedClock::start();
        let (server, calls) = scripted(clock, vec![(429, Vec::new()); 9]);
        assert_eq!(
            PacingLayer::new().clock(clock).layer(server).oneshot(get("/")).await.unwrap().status(),
            429
        );
        let calls = calls.lock().unwrap().clone();
        assert_eq!(calls.len(), 5);
        for (retry, pair) in calls.windows(2).enumerate() {
            assert!((250 << retry..=500 << retry).contains(&(pair[1] - pair[0])), "{calls:?}");
        }
        ends.push(calls[4]);
    }
    assert!(ends.iter().any(|end| *end != ends[0]));
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_is_too_long_or_a_body_that_cannot_be_replayed_is_not_retried() {
    let clock = PausedClock::start();
    let (server, calls) = scripted(clock, vec![(429, vec![("retry-after", "91".into())])]);
    let client = PacingLayer::new().clock(clock).layer(server);
    assert_eq!(client.clone().oneshot(get("/")).await.unwrap().status(), 429);
    assert!(
        matches!(client.oneshot(get("/")).await, Err(PacingError::NotSent(error)) if error.kind() == ErrorKind::WaitTooLong)
    );
    assert_eq!((calls.lock().unwrap().len(), clock.millis()), (1, 0));

    let (server, calls) = scripted(clock, vec![(429, vec![("retry-after", "1".into())])]);
    let once = PacingLayer::new().clock(clock).replay_with(|_: &String| None).layer(server);
    assert_eq!(
        (once.oneshot(get("/")).await.unwrap().status().as_u16(), calls.lock().unwrap().len()),
        (429, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn its_defaults_outlast_a_limit_by_the_minute_and_a_slow_refill() {
    for (rule, calls) in [(Rule::new(10, "1m"), 21), (Rule::token_bucket(100, "2m"), 101)] {
        let clock = PausedClock::start();
        tokio::time::sleep(Duration::from_millis(1)).await;
        let limiter = clock.limiter(api(rule.key(KeyBy::global())));
        let (app, seen) = recorded(behind(RateLimitLayer::new(limiter)));
        let client = PacingLayer::new().clock(clock).layer(app);
        for _ in 0..calls {
            assert_eq!(client.clone().oneshot(get("/")).await.unwrap().status(), 200);
        }
        assert_eq!(seen.lock().unwrap().len(), calls);
    }
}
