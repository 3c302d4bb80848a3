//! A refused client's flood stays away from the store, and is answered as memory would answer it.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use axum::{Router, routing::post};
use futures_util::future::join_all;
use tidegate::{
    Algorithm, Decision, KeyBy, Limiter, RateLimitLayer, RedisStore, Rule, Rules, RulesBuilder,
    store::{BoxFuture, Call, Readings, Store, StoreError},
};
use tidegate_tests::{Redis, Relay};
use tokio::time::sleep;

use crate::flaky_store::{FlakyStore, Health};
use crate::support::{CLIENT, PATIENT, api, behind, from, request, send, statuses};

const MILLI: Duration = Duration::from_millis(1);

/// Sends a request every 5 ms for 10 s, without waiting for replies, and counts the refusals.
async fn refusals_in_flood(app: &Router, request: impl Fn(u32) -> http::request::Builder) -> usize {
    let send = async |turn| {
        sleep(5 * turn * MILLI).await;
        send(app, request(turn)).await.status
    };
    join_all((0..2_000).map(send)).await.into_iter().filter(|&status| status == 429).count()
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_remembered_whatever_the_route_the_other_rules_or_the_round_trip() {
    let search = || Rule::new(50, "1m").route("/search");
    for (search, round_trip) in
        [(search(), 0), (search(), 150), (search().key(KeyBy::header("x-any")), 20)]
    {
        let (limiter, store, _) =
            FlakyStore::behind(api(Rule::new(1, "1m")).rule("search", search));
        let app = behind(RateLimitLayer::new(limiter));
        store.set(Health::Slow(round_trip));
        for status in [200, 429] {
            assert_eq!(send(&app, request("/")).await.status, status);
        }
        let alternate = |turn| request(["/", "/search"][turn as usize % 2]).header("x-any", turn);
        assert_eq!(refusals_in_flood(&app, alternate).await, 2_000);
        let calls = store.calls();
        assert!(calls <= 30, "{calls} calls at a round trip of {round_trip} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_on_a_quick_rule_sends_little_more_than_passes_and_gets_its_whole_quota() {
    for algorithm in Algorithm::ALL {
        let rules = || api(Rule::of(algorithm, 100, "1s"));
        let (remote, store, clock) = FlakyStore::behind(rules());
        store.set(Health::Slow(20));
        let memory = Limiter::builder(rules().build().unwrap()).clock(clock).build();
        let check = async |turn: u32| {
            sleep(turn / 4 * MILLI).await;
            let in_memory = memory.check("api", "key").await.unwrap().is_allowed();
            let decision = remote.check("api", "key").await.unwrap();
            assert!(decision.is_allowed() || decision.retry_after() > Some(Duration::ZERO));
            (in_memory, decision.is_allowed())
        };
        let passed = join_all((0..16_000).map(check)).await;
        let in_memory = passed.iter().filter(|passed| passed.0).count() as u32;
        let in_store = passed.iter().filter(|passed| passed.1).count() as u32;
        let calls = store.calls();
        let is_close = (in_memory * 98 / 100..=in_memory).contains(&in_store);
        assert!(is_close, "{algorithm}: {in_store} against {in_memory}");
        assert!(calls <= 2 * in_store + 100, "{algorithm}: {calls} calls for {in_store}");
    }
}

fn random_rules(rng: &mut fastrand::Rng) -> RulesBuilder {
    ["a", "b", "c"].into_iter().fold(Rules::builder(), |rules, name| {
        let algorithm = rng.choice(Algorithm::ALL).unwrap();
        let rule = Rule::of(algorithm, rng.u32(2..6), rng.choice(["1s", "3s", "10s"]).unwrap());
        let rule = if algorithm == Algorithm::Gcra { rule.burst(2) } else { rule };
        rules.rule(name, if rng.u8(..3) == 0 { rule.block_for("4s") } else { rule })
    })
}

#[tokio::test(start_paused = true)]
async fn remembered_refusals_name_the_same_rule_wait_and_penalty_as_memory() {
    let mut rng = fastrand::Rng::with_seed(11);
    let (mut refusals, mut calls_saved) = (0, 0);
    for _ in 0..60 {
        let rules = random_rules(&mut rng);
        let (remote, store, clock) = FlakyStore::behind(rules.clone());
        let memory = Limiter::builder(rules.build().unwrap()).clock(clock).build();
        let costs = [(); 3].map(|()| rng.u32(1..3));
        for _ in 0..150 {
            sleep(rng.u32(..200) * MILLI).await;
            let chosen = rng.usize(1..8);
            let check = async |limiter: &Limiter| {
                let places = (0..3).filter(|place| chosen >> place & 1 == 1);
                let query = |at: usize| limiter.query(["a", "b", "c"][at], "key").cost(costs[at]);
                limiter.all(places.map(query)).check().await.unwrap()
            };
            let (expected, got): (Decision, _) = (check(&memory).await, check(&remote).await);
            assert_eq!(format!("{got:?}"), format!("{expected:?}"));
            refusals += u32::from(!got.is_allowed());
            calls_saved += 1 - store.calls();
        }
    }
    assert!(calls_saved > refusals / 2, "{calls_saved} of {refusals}");
}

#[tokio::test(start_paused = true)]
async fn a_refund_outdates_the_refusals_of_its_own_counter_only() {
    let (limiter, store, _) = FlakyStore::behind(api(Rule::new(1, "1m")));
    store.set(Health::Slow(20));
    let passes = async |key: u32| limiter.check("api", key).await.unwrap().is_allowed();
    let reserve = async |key: u32| limiter.query("api", key).reserve().await.unwrap();
    let receipts = join_all((0..200).map(reserve)).await;
    assert!(passes(999).await);
    // These refusals are on their way while the refunds run.
    let refused = join_all([0, 999].map(passes));
    let refunded = async {
        store.set(Health::Up);
        join_all(receipts.into_iter().map(|receipt| receipt.refund())).await
    };
    assert_eq!(futures_util::join!(refused, refunded).0, [false, false]);
    store.calls();
    assert_eq!((passes(0).await, passes(999).await, store.calls()), (true, false, 1));
}

fn nested_rules(outer: Algorithm) -> RulesBuilder {
    let uploads = Rule::token_bucket(1, "1h").manual();
    let outer = Rule::of(outer, 100, "1h");
    api(outer).rule("uploads", uploads)
}

fn nested_app(limiter: &Limiter) -> Router {
    let upload = post("stored").route_layer(limiter.layer("uploads").unwrap());
    Router::new()
        .route("/upload", upload)
        .fallback("ok")
        .layer(RateLimitLayer::new(limiter.clone()))
}

#[tokio::test(start_paused = true)]
async fn an_enclosing_layer_refunds_each_request_that_an_inner_one_refuses() {
    for algorithm in [Algorithm::SlidingWindow, Algorithm::SlidingLog] {
        for round_trip in [0, 20] {
            let (limiter, store, clock) = FlakyStore::behind(nested_rules(algorithm));
            store.set(Health::Slow(round_trip));
            let app = nested_app(&limiter);
            assert_eq!(statuses(&app, ["POST /upload"; 2].map(request)).await, [200, 429]);
            assert_eq!(refusals_in_flood(&app, |_| request("POST /upload")).await, 2_000);
            assert_eq!(send(&app, request("/")).await.status, 200);

            let elsewhere = Limiter::builder(nested_rules(algorithm).build().unwrap());
            let elsewhere = elsewhere.store(store).clock(clock).build();
            let address: std::net::IpAddr = CLIENT.parse().unwrap();
            assert_eq!(elsewhere.peek("api", address).await.unwrap().remaining(), 98);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_refund_for_an_inner_refusal_never_reaches_a_later_window() {
    let rules = api(Rule::fixed_window(2, "1s")).rule("uploads", Rule::new(1, "1h").manual());
    let (limiter, _, _) = FlakyStore::behind(rules);
    let (app, address) = (nested_app(&limiter), CLIENT.parse::<std::net::IpAddr>().unwrap());
    let uploads = || ["POST /upload"; 3].map(request);
    assert_eq!(statuses(&app, uploads()).await, [200, 429, 429]);
    assert_eq!(limiter.peek("api", address).await.unwrap().remaining(), 1);
    sleep(900 * MILLI).await;
    assert_eq!(statuses(&app, uploads()).await, [429; 3]);
    sleep(100 * MILLI).await;
    assert_eq!(statuses(&app, ["/"; 3].map(request)).await, [200, 200, 429]);
    sleep(1_000 * MILLI).await;
    assert_eq!(statuses(&app, uploads()).await, [429; 3]);
    assert_eq!(statuses(&app, ["/"; 3].map(request)).await, [200, 200, 429]);
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn one_clients_flood_stays_away_from_a_far_redis_and_harms_no_other_client() {
    let redis = Redis::start();
    let relay = Relay::to(redis.port, 20 * MILLI);
    let store = RedisStore::connect(&relay.url("redis")).await.unwrap();
    let store = std::sync::Arc::new(Counted(store, Default::default()));
    let rules = api(Rule::new(100, "1s")).build().unwrap();
    let limiter = Limiter::builder(rules).store(store.clone()).deadline(PATIENT).build();
    let app = behind(RateLimitLayer::new(limiter.clone()));
    let (started, mut flood, mut others) = (std::time::Instant::now(), Vec::new(), Vec::new());
    for turn in 0..1_000 {
        for _ in 0..10 {
            let limiter = limiter.clone();
            flood.push(tokio::spawn(async move { limiter.check("api", "flood").await.unwrap() }));
        }
        if turn % 10 == 0 {
            let (app, client) = (app.clone(), from(&format!("192.0.2.{}", turn / 10)));
            others.push(tokio::spawn(async move { send(&app, client).await.status }));
        }
        sleep(MILLI).await;
    }
    assert!(join_all(others).await.into_iter().all(|status| status.unwrap() == 200));
    let passed = join_all(flood).await.into_iter().filter(|it| it.as_ref().unwrap().is_allowed());
    let (passed, calls) = (passed.count() as f64, store.1.load(Relaxed));
    assert!((100.0..=100.0 * (2.0 + started.elapsed().as_secs_f64())).contains(&passed));
    assert!(calls < 5_000, "{calls} of 10,100 calls reached Redis");
}

/// Counts calls before they are batched.
struct Counted(RedisStore, AtomicU32);

impl Store for Counted {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        self.1.fetch_add(1, Relaxed);
        self.0.run(call)
    }
}
