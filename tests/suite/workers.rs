//! The Workers in real `workerd`. Evictions and alarms follow its clock, so these take real time.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::{Value, json};
use tidegate_tests::{RestFront, TOKEN, Workerd};
use tokio::time::sleep;

use crate::support::http_client;

const STORES: [&str; 3] = ["memory", "vercel-kv", "durable"];

/// tests/worker, whose paths are `/STORE/ACTION[/RULE/KEY]`.
struct Worker {
    workerd: Workerd,
    client: reqwest::Client,
}

impl Worker {
    fn start(variables: &[(&str, &str)]) -> Self {
        Self {
            workerd: Workerd::start("tests/worker", &[("LIMITS", "RateLimitObject")], variables),
            client: http_client(),
        }
    }

    /// A Worker that has all of [`STORES`] for as long as the front lives.
    fn with_every_store() -> (Self, RestFront) {
        let front = RestFront::start();
        (Self::start(&[("KV_REST_API_URL", &front.url), ("KV_REST_API_TOKEN", TOKEN)]), front)
    }

    async fn get(&self, path: &str) -> Value {
        let text = self
            .client
            .get(format!("{}{path}", self.workerd.url))
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap();
        serde_json::from_str(&text).unwrap_or_else(|_| panic!("{path}: {text}"))
    }

    async fn passes_at_once(&self, path: &str, count: usize) -> usize {
        join_all((0..count).map(|_| self.get(path)))
            .await
            .iter()
            .filter(|reply| reply["allowed"] == true)
            .count()
    }

    /// Rows in the objects' databases, read from copies because `workerd` keeps them locked.
    fn stored_rows(&self) -> u32 {
        let rows = |database: &std::path::PathBuf| {
            let copy = tempfile::TempDir::new().unwrap();
            for ending in ["", "-wal"] {
                // The log is there only while the object is awake.
                let _ = std::fs::copy(
                    format!("{}{ending}", database.display()),
                    copy.path().join(format!("db{ending}")),
                );
            }
            let dump = std::process::Command::new("sqlite3")
                .arg(copy.path().join("db"))
                .arg(".dump")
                .output()
                .unwrap();
            assert!(dump.status.success());
            String::from_utf8_lossy(&dump.stdout).matches("INSERT INTO _cf_KV").count() as u32
        };
        self.workerd.databases("RateLimitObject").iter().map(rows).sum()
    }
}

#[tokio::test]
#[ignore = "needs workerd and redis-server: run tests/run.sh"]
async fn every_store_conforms_and_admits_exactly_the_limit() {
    let (worker, _front) = Worker::with_every_store();
    for store in STORES {
        assert_eq!(worker.get(&format!("/{store}/conformance")).await, "passed");
        assert_eq!(
            worker.passes_at_once(&format!("/{store}/check/fifty/a"), 200).await,
            50,
            "{store}"
        );
        for _ in 0..3 {
            assert_eq!(worker.get(&format!("/{store}/wait/paced/a")).await["allowed"], true);
        }
    }
}

#[tokio::test]
#[ignore = "needs workerd and redis-server: run tests/run.sh"]
async fn permits_are_renewed_during_a_request_and_released_after_its_response() {
    let (worker, _front) = Worker::with_every_store();
    let on_each = STORES.map(async |store| {
        let free = async |rule: &str| {
            worker.get(&format!("/{store}/peek/{rule}/a")).await["remaining"].clone()
        };
        assert_eq!(worker.passes_at_once(&format!("/{store}/hold/capped/a/5"), 10).await, 3);
        let answered = Instant::now();
        while free("capped").await != 3 {
            assert!(answered.elapsed() < Duration::from_secs(20), "{store} still holds a permit");
            sleep(Duration::from_millis(50)).await;
        }
        let path = format!("/{store}/hold/renewed/a/10");
        let after_the_first_lease = async {
            sleep(Duration::from_secs(6)).await;
            free("renewed").await
        };
        assert_eq!(tokio::join!(worker.get(&path), after_the_first_lease).1, 0, "{store}");
    });
    join_all(on_each).await;
}

#[tokio::test]
#[ignore = "needs workerd and redis-server: run tests/run.sh"]
async fn a_reload_keeps_what_was_used_on_every_store() {
    let (worker, _front) = Worker::with_every_store();
    for store in STORES {
        let check = format!("/{store}/check/fifty/a");
        assert_eq!(worker.passes_at_once(&check, 20).await, 20, "{store}");
        for (limit, passed) in [(0, 0), (30, 10)] {
            assert_eq!(worker.get(&format!("/{store}/override/fifty/a/{limit}")).await[0], "fifty");
            assert_eq!(worker.passes_at_once(&check, 20).await, passed, "{store}");
        }
    }
}

#[tokio::test]
#[ignore = "needs workerd: run tests/run.sh"]
async fn waiters_in_different_requests_all_pass() {
    let worker = Worker::start(&[]);
    for store in ["memory", "durable"] {
        assert_eq!(worker.passes_at_once(&format!("/{store}/wait/paced/a"), 8).await, 8);
    }
}

#[tokio::test]
#[ignore = "needs workerd: run tests/run.sh"]
async fn a_split_rule_admits_its_limit_over_several_objects() {
    let worker = Worker::start(&[]);
    for _ in 0..6 {
        assert_eq!(worker.get("/durable/refund/split/all").await, "refunded");
    }
    for _ in 0..2 {
        let admitted = worker.passes_at_once("/durable/check/split/all", 48).await;
        assert_eq!(admitted, 48, "each refund went back to its own object");
        assert!(worker.passes_at_once("/durable/check/split/all", 150).await <= 2);
        assert_eq!(worker.get("/durable/reset/split/all").await, true);
    }
    assert_eq!(worker.workerd.databases("RateLimitObject").len(), 4);

    // Each object is left with 1 of its 10, and its share is 12 or 13.
    assert_eq!(worker.passes_at_once("/durable/check/split/credited", 40).await, 40);
    assert_eq!(worker.get("/durable/credit/split/credited/36").await, true);
    let mut passed = 0;
    for _ in 0..48 {
        passed += worker.passes_at_once("/durable/check/split/credited", 1).await;
    }
    assert!((44..=46).contains(&passed), "{passed}");
}

#[tokio::test]
#[ignore = "needs workerd: run tests/run.sh"]
async fn only_charges_that_outlive_an_eviction_are_written_and_the_alarm_is_set_once() {
    let worker = Worker::start(&[]);
    assert_eq!(worker.passes_at_once("/durable/check/brief/a", 5).await, 2);
    assert_eq!(
        worker.get("/storage-calls").await,
        json!({ "put": 0, "setAlarm": 0, "deleteAll": 0 })
    );
    assert_eq!(worker.passes_at_once("/durable/check/fifty/a", 80).await, 50);
    assert_eq!(
        worker.get("/storage-calls").await,
        json!({ "put": 50, "setAlarm": 1, "deleteAll": 0 })
    );
}

#[tokio::test]
#[ignore = "needs workerd: run tests/run.sh"]
async fn a_blocked_clients_flood_makes_about_one_call_a_second() {
    let worker = Worker::start(&[]);
    assert_eq!(worker.passes_at_once("/durable/check/lasting/a", 3).await, 2);
    let (before, started) = (worker.get("/store-calls").await.as_u64().unwrap(), Instant::now());
    while started.elapsed() < Duration::from_secs(4) {
        assert_eq!(worker.passes_at_once("/durable/check/lasting/a", 1).await, 0);
    }
    let calls = worker.get("/store-calls").await.as_u64().unwrap() - before;
    assert!((2..=6).contains(&calls), "{calls}");
}

#[tokio::test]
#[ignore = "needs workerd: run tests/run.sh"]
async fn an_object_with_too_much_to_do_is_overloaded_and_not_down() {
    let troubles = [
        ("queue", json!(["Answered", "Overloaded"])),
        ("Durable Object is overloaded. Requests queued for too long.", json!(["Overloaded"])),
        ("Your account is generating too much load on Durable Objects.", json!(["Overloaded"])),
        ("Your account is doing too many concurrent storage operations.", json!(["Overloaded"])),
        ("hang", json!(["Timeout"])),
        ("Network connection lost.", json!(["Unavailable"])),
        ("200", json!(["Unavailable"])),
        ("500", json!(["Unavailable"])),
        ("400", json!(["Unavailable, not run"])),
        ("409", json!(["Key, not run"])),
    ];
    for (trouble, kinds) in troubles {
        let objects = [("LIMITS", "TroubledObject")];
        let workerd = Workerd::start("tests/worker", &objects, &[("TROUBLE", trouble)]);
        let count = if trouble == "queue" { 60 } else { 1 };
        let worker = Worker { workerd, client: http_client() };
        assert_eq!(worker.get(&format!("/probes/{count}")).await, kinds, "{trouble}");
    }
}

#[tokio::test]
#[ignore = "needs workerd and sqlite3: run tests/run.sh"]
async fn a_spent_limit_survives_eviction_and_a_crash_and_then_leaves_nothing() {
    let (mut worker, started) = (Worker::start(&[]), Instant::now());
    for key in ["spent", "lifted"] {
        assert_eq!(worker.passes_at_once(&format!("/durable/check/lasting/{key}"), 2).await, 2);
    }
    assert_eq!(worker.get("/durable/reset/lasting/lifted").await, true);
    sleep(Duration::from_secs(15)).await;
    assert_eq!(worker.passes_at_once("/durable/check/lasting/spent", 1).await, 0);
    worker.workerd.crash_and_restart();
    worker.client = http_client();
    assert_eq!(worker.passes_at_once("/durable/check/lasting/spent", 1).await, 0);
    assert_eq!(worker.get("/durable/reset/lasting/lifted").await, false);
    assert_eq!(worker.stored_rows(), 2);
    sleep(Duration::from_secs(25).saturating_sub(started.elapsed())).await;
    tidegate_tests::wait_until("the alarms have emptied storage", || worker.stored_rows() == 0);
    assert_eq!(
        worker.get("/storage-calls").await,
        json!({ "put": 0, "setAlarm": 0, "deleteAll": 2 })
    );
}

#[tokio::test]
#[ignore = "needs workerd: run tests/run.sh"]
async fn the_example_limits_by_cf_connecting_ip() {
    let workerd = Workerd::start("examples/worker", &[("RATE_LIMITS", "RateLimitObject")], &[]);
    let client = http_client();
    for (address, status, remaining) in [
        ("192.0.2.1", 200, "1"),
        ("192.0.2.1", 200, "0"),
        ("192.0.2.1", 429, "0"),
        ("192.0.2.2", 200, "1"),
    ] {
        let reply = client
            .post(format!("{}/login", workerd.url))
            .header("cf-connecting-ip", address)
            .send()
            .await
            .unwrap();
        assert_eq!(
            (reply.status().as_u16(), reply.headers()["x-ratelimit-remaining"].to_str().unwrap()),
            (status, remaining)
        );
    }
    assert_eq!(workerd.databases("RateLimitObject").len(), 2, "one object for each client");
}
