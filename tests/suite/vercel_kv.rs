//! `VercelKvStore` on a REST front for real Redis.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{Router, response::Redirect};
use futures_util::future::join_all;
use http::{HeaderMap, StatusCode};
use tidegate::{
    Algorithm, Limiter, OnStoreError, Rule, VercelKvStore,
    store::{StoreErrorKind, conformance},
};
use tidegate_tests::{READ_ONLY_TOKEN, Redis, Relay, RestFront, TOKEN, free_port, repository};

use crate::{
    redis_faults::answers::charge,
    support::{Log, PATIENT, api, http_client, passes, serve},
};

fn limiter(url: &str, token: &str, rule: Rule) -> Limiter {
    let rules = api(rule.on_store_error(OnStoreError::Deny)).build().unwrap();
    Limiter::builder(rules).store(VercelKvStore::new(url, token).unwrap()).deadline(PATIENT).build()
}

async fn assert_fails(url: &str, token: &str, kind: StoreErrorKind, cause: &str) {
    let (log, limiter) = (Log::capture(), limiter(url, token, Rule::new(5, "1m")));
    let error = limiter.check("api", "key").await.unwrap_err();
    assert_eq!(error.store_error().unwrap().kind(), kind, "{error}");
    let at_start = VercelKvStore::new(url, token).unwrap().verified().await.unwrap_err();
    assert_eq!(at_start.kind(), kind);
    let everything =
        format!("{error:?} {limiter:?} {:?} {}", VercelKvStore::new(url, token), log.text());
    assert!(error.to_string().contains(cause) && !everything.contains(token), "{everything}");
}

/// With `TIDEGATE_TEST_HOSTED=1`, on the database that the environment names.
#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn it_conforms() {
    if std::env::var_os("TIDEGATE_TEST_HOSTED").is_some() {
        let store = VercelKvStore::from_env().unwrap().prefix("tidegate-conformance").unwrap();
        return conformance::run(&store).await.unwrap();
    }
    let front = RestFront::start();
    conformance::run(&VercelKvStore::new(&front.url, TOKEN).unwrap()).await.unwrap();
    assert!(!front.locked_whole_database() && front.connections() <= 8);
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn it_conforms_on_an_emulator_that_passes_scripts_to_redis() {
    let front = RestFront::emulator(Redis::start());
    let store = VercelKvStore::new(&front.url, TOKEN).unwrap().verified().await.unwrap();
    let requests = front.requests();
    let store = store.verified().await.unwrap();
    assert_eq!(front.requests(), requests + 1, "the rejected script is not tried again");
    conformance::run(&store).await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn it_counts_where_scripts_are_denied_the_clock() {
    let front = RestFront::emulator(Redis::with_config("user default on nopass ~* +@all -time"));
    assert_eq!(passes(&limiter(&front.url, TOKEN, Rule::new(3, "1h")), 5).await, 3);
}

#[test]
fn plain_http_to_another_host_must_be_asked_for() {
    let refused = VercelKvStore::new("http://emulator:80", "token").unwrap_err();
    assert!(refused.to_string().contains("over_plain_http"), "{refused}");
    assert!(VercelKvStore::over_plain_http("http://emulator:80", "token").is_ok());
}

#[test]
#[ignore = "needs redis-server and Node.js: run tests/run.sh"]
fn upstashs_own_clients_work_with_the_front() {
    let front = RestFront::start();
    let mut node = std::process::Command::new("node");
    node.args(["upstash-client.js", &front.url, TOKEN, READ_ONLY_TOKEN])
        .current_dir(repository().join("tests/node"));
    assert!(node.status().unwrap().success());
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn the_front_refuses_keys_that_a_locking_script_did_not_declare() {
    let (front, client) = (RestFront::start(), http_client());
    for (command, is_refused) in [
        ("call('set', 'a', 'b')", false),
        ("call('SET', 'b', 'a')", true),
        ("pcall('MGET', 'a', 'b')", true),
    ] {
        let script = format!("#!lua flags=allow-key-locking\nreturn redis.{command}");
        let body = serde_json::json!(["EVAL", script, 1, "a"]).to_string();
        let reply = client.post(&front.url).bearer_auth(TOKEN).body(body).send().await.unwrap();
        assert_eq!(reply.status() == StatusCode::BAD_REQUEST, is_refused, "{command}");
        assert_eq!(reply.text().await.unwrap().contains("Dynamic keys"), is_refused);
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_decision_is_one_request_and_four_commands_and_a_batch_shares_three() {
    let front = RestFront::start();
    let cost = async |work: &mut (dyn Future<Output = u32> + Unpin)| {
        let before = (front.requests(), front.billed_commands());
        (work.await, front.requests() - before.0, front.billed_commands() - before.1)
    };
    assert_eq!(passes(&limiter(&front.url, TOKEN, Rule::new(1, "1s")), 1).await, 1);
    for algorithm in Algorithm::ALL {
        let limiter = limiter(&front.url, TOKEN, Rule::of(algorithm, 1, "366d"));
        for expected in [(1, 1, 4), (0, 1, 3), (0, 0, 0)] {
            assert_eq!(cost(&mut Box::pin(passes(&limiter, 1))).await, expected, "{algorithm}");
        }
        let batch = async {
            join_all((0..25).map(|key| limiter.limit("api", key))).await.iter().flatten().count()
                as u32
        };
        assert_eq!(cost(&mut Box::pin(batch)).await, (25, 1, 28));
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_bad_token_or_an_exhausted_plan_is_named() {
    let front = RestFront::start();
    assert_fails(&front.url, "not-the-secret", StoreErrorKind::Denied, "the token is wrong").await;
    assert_fails(&front.url, READ_ONLY_TOKEN, StoreErrorKind::Denied, "read-only").await;
    front.exhaust_plan();
    assert_fails(&front.url, TOKEN, StoreErrorKind::Denied, "plan is exhausted").await;
}

#[tokio::test]
async fn an_odd_server_gets_a_clear_error_and_never_passes_the_token_on() {
    let visits = Arc::new(AtomicU32::new(0));
    let counter = visits.clone();
    let elsewhere =
        serve(Router::new().fallback(async move || _ = counter.fetch_add(1, Relaxed))).await;
    let redirecting =
        serve(Router::new().fallback(async move || Redirect::temporary(&elsewhere))).await;
    assert_fails(&redirecting, TOKEN, StoreErrorKind::Config, "redirects").await;
    assert_eq!(visits.load(Relaxed), 0);

    let page = serve(Router::new().fallback((StatusCode::BAD_GATEWAY, "<html>"))).await;
    assert_fails(
        &page,
        TOKEN,
        StoreErrorKind::Unavailable,
        "not the REST API's JSON; check the URL: HTTP 502",
    )
    .await;
    let nonsense = serve(Router::new().fallback(r#"{"result":"1,y"}"#)).await;
    assert_fails(&nonsense, TOKEN, StoreErrorKind::Unavailable, "not in its format").await;
    let echo = async |headers: HeaderMap| {
        format!(r#"{{"error":"bad\n{}"}}"#, headers["authorization"].to_str().unwrap())
    };
    assert_fails(
        &serve(Router::new().fallback(echo)).await,
        TOKEN,
        StoreErrorKind::Unavailable,
        r"bad\nBearer [token]",
    )
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_late_answer_is_heard_and_a_lost_one_may_have_run() {
    let front = RestFront::start();
    let relay = Relay::to(front.port, Duration::ZERO);
    let store = VercelKvStore::new(&relay.url("http"), TOKEN).unwrap();
    for (is_lost, answer) in [(false, Ok(1)), (true, Err(true))] {
        relay.pause_replies();
        let hold_the_reply = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            is_lost.then(|| relay.cut());
            relay.resume();
        };
        let hurried = charge(&store, 0, Duration::from_millis(100));
        assert_eq!(tokio::join!(hurried, hold_the_reply).0, answer);
    }
    assert_eq!(charge(&store, 0, PATIENT).await, Ok(3));
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_failure_says_whether_the_call_may_have_run() {
    let may_have_run = async |url: &str, token: &str| {
        charge(&VercelKvStore::new(url, token).unwrap(), 0, PATIENT).await.unwrap_err()
    };
    let front = RestFront::start();
    assert!(!may_have_run(&front.url, "not-the-secret").await);
    assert!(!may_have_run(&front.url, READ_ONLY_TOKEN).await);
    front.exhaust_plan();
    assert!(!may_have_run(&front.url, TOKEN).await);
    let full = RestFront::emulator(Redis::with_config("maxmemory 1"));
    assert!(!may_have_run(&full.url, TOKEN).await);
    assert!(!may_have_run(&format!("http://127.0.0.1:{}", free_port()), TOKEN).await);

    for (status, body) in [
        (StatusCode::GATEWAY_TIMEOUT, "<html>"),
        (StatusCode::OK, r#"{"result":"1,y"}"#),
        (StatusCode::BAD_REQUEST, r#"{"error":"ERR Error running script"}"#),
    ] {
        let url = serve(Router::new().fallback((status, body))).await;
        assert!(may_have_run(&url, TOKEN).await, "{status}");
    }
}

#[tokio::test(start_paused = true)]
async fn silence_before_the_request_leaves_is_told_from_silence_after() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", silent.local_addr().unwrap());
    assert_eq!(charge(&VercelKvStore::new(&url, TOKEN).unwrap(), 0, PATIENT).await, Err(false));

    tokio::time::resume();
    let never = async || {
        tokio::time::pause();
        std::future::pending::<()>().await
    };
    let url = serve(Router::new().fallback(never)).await;
    assert_eq!(charge(&VercelKvStore::new(&url, TOKEN).unwrap(), 0, PATIENT).await, Err(true));
}

#[test]
fn settings_that_would_expose_the_token_are_refused() {
    for (url, token) in [
        ("http://db.example", "s3cret"),
        ("https://:s3cret@db.example", "a"),
        ("https://db.example?_token=s3cret", "a"),
        ("s3cret", "https://db.example"),
        ("https://db.example", "s3cret\nb"),
        ("https://db.example", ""),
    ] {
        let error = VercelKvStore::new(url, token).unwrap_err();
        assert!(
            error.kind() == StoreErrorKind::Config && !error.to_string().contains("s3cret"),
            "{error}"
        );
    }
    let from = |set: &[&str]| {
        let value = |name: &str| {
            if name.ends_with("URL") { "https://db.example" } else { "token" }.to_owned()
        };
        VercelKvStore::from_vars(|name| set.contains(&name).then(|| value(name)))
            .map(drop)
            .map_err(|error| error.to_string())
    };
    assert_eq!(from(&["UPSTASH_REDIS_REST_URL", "UPSTASH_REDIS_REST_TOKEN"]), Ok(()));
    assert_eq!(from(&["UPSTASH_REDIS_REST_URL", "KV_REST_API_URL", "KV_REST_API_TOKEN"]), Ok(()));
    let mixed = from(&["UPSTASH_REDIS_REST_URL", "KV_REST_API_TOKEN"]);
    assert_eq!(
        mixed.unwrap_err(),
        "UPSTASH_REDIS_REST_URL is set, but UPSTASH_REDIS_REST_TOKEN is not"
    );
}
