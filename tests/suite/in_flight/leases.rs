//! Permits in a shared store: renewals, outages and crashes.

use std::{
    process::Command,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{Router, http::StatusCode, routing::get};
use futures_util::future::join_all;
use http_body_util::BodyExt;
use tidegate::{
    Clock, ErrorKind, Limiter, ManualClock, OnStoreError, Permit, RateLimitLayer, RedisStore, Rule,
};
use tidegate_tests::{Process, Redis, RedisCluster, RestFront, TOKEN, free_port};
use tokio::time::sleep;

use super::{hold, hold_all, open, streaming, two_chunks};
use crate::{
    flaky_store::{DOWN, FlakyStore, Health},
    support::{PATIENT, PausedClock, Site, api, http_client, request, send},
};

async fn free(limiter: &Limiter) -> u32 {
    limiter.peek("api", "key").await.unwrap().remaining()
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_lasts_ten_leases_keeps_its_permit() {
    let (limiter, store, clock) = FlakyStore::behind(api(Rule::in_flight(1)));
    let other = streaming(&store.beside(clock, Rule::in_flight(1)));
    let stream = open(&streaming(&limiter), request("/")).await;
    for _ in 0..305 {
        sleep(Duration::from_secs(1)).await;
        assert_eq!(send(&other, request("/")).await.status, 429);
    }
    assert_eq!(store.calls(), 1 + 305 + 30, "three renewals a lease");
    drop(stream);
    sleep(Duration::from_millis(1)).await;
    assert_eq!(send(&other, request("/")).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn in_an_outage_local_counts_what_this_process_holds() {
    let (limiter, store, clock) = FlakyStore::behind(api(Rule::in_flight(3)));
    let other = store.beside(clock, Rule::in_flight(3));
    let mut permits = vec![hold(&limiter).await.unwrap(), hold(&limiter).await.unwrap()];
    store.set(DOWN);
    permits.extend(hold_all(&limiter).await);
    assert_eq!(permits.len(), 3);
    drop(permits.remove(0));
    permits.extend(hold_all(&limiter).await);
    assert_eq!(permits.len(), 3);

    // Every lease runs out, and the store hears of all three permits once it is back.
    sleep(Duration::from_secs(100)).await;
    store.set(Health::Up);
    assert_eq!(free(&other).await, 3);
    sleep(Duration::from_secs(3)).await;
    assert_eq!(free(&other).await, 0);
    drop(permits);
    sleep(Duration::from_millis(1)).await;
    assert_eq!((free(&other).await, hold_all(&limiter).await.len()), (3, 3));
}

#[tokio::test(start_paused = true)]
async fn a_lost_renewal_cuts_no_response_off() {
    for (choice, status) in [(OnStoreError::Allow, 200), (OnStoreError::Deny, 503)] {
        let (limiter, store, _) =
            FlakyStore::behind(api(Rule::in_flight(1).on_store_error(choice)));
        let app = streaming(&limiter);
        let stream = open(&app, request("/")).await;
        store.set(Health::Hung);
        sleep(Duration::from_secs(100)).await;
        assert_eq!(send(&app, request("/")).await.status, status);
        assert_eq!(axum::body::to_bytes(stream.into_body(), 99).await.unwrap(), "one two");
    }
}

#[tokio::test(start_paused = true)]
async fn a_permit_that_is_dropped_during_its_renewal_is_released() {
    let (limiter, store, _) = FlakyStore::behind(api(Rule::in_flight(1)));
    let permit = hold(&limiter).await;
    store.set(Health::Slow(100));
    sleep(Duration::from_millis(10_050)).await;
    assert_eq!(store.calls(), 2, "the renewal has been sent");
    drop(permit);
    assert!(hold(&limiter).await.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_late_answer_gives_a_lease_its_stamp_or_is_released() {
    let (limiter, store, clock) = FlakyStore::behind(api(Rule::in_flight(3)));
    let other = store.beside(clock, Rule::in_flight(3));
    store.set(Health::Held(400));
    let mut permits = join_all([(); 2].map(|()| hold(&limiter))).await;
    store.set(Health::Up);
    drop(permits.pop());
    for _ in 0..40 {
        sleep(Duration::from_millis(200)).await;
        assert_eq!(free(&other).await, 2);
    }
    drop(permits);
    limiter.flush().await.unwrap();
    assert_eq!(free(&other).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_release_that_meets_an_outage_is_made_afterwards() {
    let (limiter, store, clock) = FlakyStore::behind(api(Rule::in_flight(5)));
    let permits = hold_all(&limiter).await;
    store.set(DOWN);
    join_all(permits.into_iter().map(Permit::release)).await;
    sleep(Duration::from_secs(2)).await;
    store.set(Health::Up);
    sleep(Duration::from_millis(600)).await;
    assert_eq!(free(&store.beside(clock, Rule::in_flight(5))).await, 5);
}

#[tokio::test(start_paused = true)]
async fn a_renewal_that_ran_unheard_never_ends_another_holders_lease() {
    for late_by in [400, 5_000, 60_000] {
        let (limiter, store, clock) = FlakyStore::behind(api(Rule::in_flight(9)));
        let other = store.beside(clock, Rule::in_flight(9));
        // Taken at one moment, so the two have one stamp.
        let (own, _others) = (hold(&limiter).await, never_renewed(&store, clock).await);
        sleep(Duration::from_millis(9_990)).await;
        store.set(Health::Slow(late_by));
        sleep(Duration::from_millis(20)).await;
        store.set(Health::Up);
        sleep(Duration::from_secs(12)).await;
        drop(own);
        limiter.flush().await.unwrap();
        // With no answer at all, the unheard lease is left to run out.
        let unanswered = limiter.store_health().unwrap().unanswered as u32;
        assert_eq!(
            (free(&other).await, unanswered),
            if late_by < 10_000 { (8, 0) } else { (7, 1) }
        );
    }
}

/// A permit of a process whose clock stands still, so that it is never renewed.
async fn never_renewed(store: &Arc<FlakyStore>, clock: PausedClock) -> Option<Permit> {
    let builder = Limiter::builder(api(Rule::in_flight(9)).build().unwrap());
    hold(&builder.store(store.clone()).clock(ManualClock::new(clock.now())).build()).await
}

#[tokio::test(start_paused = true)]
async fn a_response_ends_only_once_its_permit_is_released() {
    let (limiter, store, clock) = FlakyStore::behind(api(Rule::in_flight(1)));
    let other = store.beside(clock, Rule::in_flight(1));
    let app = Router::new()
        .route("/whole", get("ok"))
        .route("/empty", get(()))
        .route("/none", get(StatusCode::NO_CONTENT))
        .fallback(two_chunks)
        .layer(RateLimitLayer::new(limiter));
    let head = request("/whole").method("HEAD");
    for request in ["/whole", "/empty", "/none", "/stream"].map(request).into_iter().chain([head]) {
        store.set(Health::Held(50));
        let (path, response) = (request.uri_ref().cloned(), open(&app, request).await);
        // As a server does, which stops at the length that it has announced.
        let mut left = response
            .headers()
            .get("content-length")
            .map(|it| it.to_str().unwrap().parse().unwrap());
        left = left.or((response.status() == 204).then_some(0));
        let mut body = response.into_body();
        while left != Some(0)
            && let Some(frame) = body.frame().await
        {
            left = left.map(|left: usize| left - frame.unwrap().into_data().unwrap().len());
        }
        store.set(Health::Up);
        assert_eq!(free(&other).await, 1, "{path:?}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn renewals_reach_redis_in_batches() {
    let site = Site::on_redis();
    let (limiter, redis) = (site.limiter(api(Rule::in_flight(1))), site.redis.as_ref().unwrap());
    let hold = |key| limiter.query("api", key).hold();
    let mut permits = Vec::new();
    for key in 0..500 {
        site.at(f64::from(key) / 500.0);
        permits.push(hold(key).await.unwrap());
    }
    let script_runs = || redis.calls_of(&["evalsha", "eval"]);
    let (runs_before, writes_before) = (script_runs(), redis.calls_of(&["set"]));
    tokio::task::yield_now().await;
    site.at(10.0);
    let started = Instant::now();
    while redis.calls_of(&["set"]) < writes_before + 500 {
        assert!(started.elapsed() < PATIENT);
        sleep(Duration::from_millis(10)).await;
    }
    assert!(script_runs() - runs_before <= 50, "{} runs", script_runs() - runs_before);
    site.at(35.0);
    assert!(join_all((0..500).map(hold)).await.iter().all(Result::is_err));
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_cluster_and_vercel_kv_keep_permits_beside_a_rule_with_another_key() {
    let (cluster, front) = (RedisCluster::start(), RestFront::start());
    let rules = api(Rule::in_flight(2)).rule("rate", Rule::new(3, "1h")).build().unwrap();
    let builder = || Limiter::builder(rules.clone()).deadline(PATIENT);
    for limiter in [
        builder().store(RedisStore::connect(&cluster.url()).await.unwrap()).build(),
        builder().store(tidegate::VercelKvStore::new(&front.url, TOKEN).unwrap()).build(),
    ] {
        let both = || limiter.all([limiter.query("api", "key"), limiter.query("rate", "user")]);
        let mut held =
            Vec::from_iter(join_all((0..3).map(|_| both().hold())).await.into_iter().flatten());
        assert_eq!(held.len(), 2);
        held.pop();
        drop(both().hold().await.unwrap());
        assert_eq!(both().hold().await.unwrap_err().kind(), ErrorKind::Limited);
        assert_eq!(hold_all(&limiter).await.len(), 1);
    }
}

/// The cap and the lease of tests/src/bin/capped_server.rs.
const CAP: usize = 6;
const LEASE: Duration = Duration::from_secs(3);

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn four_processes_share_the_cap_and_a_crash_gives_its_permits_back() {
    let (redis, client) = (Redis::start(), http_client());
    let ports = [(); 4].map(|()| free_port());
    let mut servers = ports.map(|port| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_capped_server"));
        Process::listening(command.args([redis.url(), port.to_string()]), port)
    });
    let get = async |server: usize, path: &str| {
        let url = format!("http://127.0.0.1:{}{path}", ports[server]);
        Some(client.get(url).send().await.unwrap()).filter(|response| response.status() != 429)
    };

    let clients = (0..24).map(async |client| {
        let mut most = 0;
        for _ in 0..80 {
            if let Some(response) = get(client % 4, "/work").await {
                most = most.max(response.text().await.unwrap().parse().unwrap());
            }
        }
        most
    });
    assert_eq!(join_all(clients).await.into_iter().max(), Some(CAP));

    let open_stream = async |server: usize| {
        let started = Instant::now();
        loop {
            match get(server, "/stream").await {
                Some(stream) => return stream,
                None => assert!(started.elapsed() < PATIENT, "no permit came back"),
            }
            sleep(Duration::from_millis(20)).await;
        }
    };
    let _streams = join_all([0, 0, 0, 1, 2, 3].map(open_stream)).await;
    sleep(LEASE + LEASE / 2).await;
    assert!(get(1, "/stream").await.is_none(), "every lease has been renewed");
    servers[0].kill();
    // With a margin for a renewal that had been sent.
    sleep(LEASE + Duration::from_millis(200)).await;
    let streams = join_all([1, 2, 3, 1, 2, 3].map(|server| get(server, "/stream"))).await;
    assert_eq!(streams.iter().flatten().count(), 3);
}
