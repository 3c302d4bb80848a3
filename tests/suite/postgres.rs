//! `PostgresStore` on a real server, healthy and failing.

mod connecting;
mod connections;
mod failures;

use std::{
    process::{Command, Stdio},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::future::{join_all, try_join_all};
use sqlx::{Connection, PgConnection, postgres::PgPoolOptions};
use tidegate::{
    Key, Limiter, ManualClock, OnStoreError, PostgresStore, Quota, Rule, RulesBuilder,
    store::{Ask, Call, Item, Op, Store, StoreError, StoreErrorKind, conformance},
};
use tidegate_tests::{PgBouncer, Postgres, Relay, repository, wait_until};
use tokio::{runtime::Runtime, time::sleep};

use crate::support::{Log, PATIENT, api, passes};

const PLENTY: u32 = 1_000_000_000;

/// A rule under which a call that the store does not answer is an error.
fn strict(limit: u32) -> Rule {
    Rule::token_bucket(1, "1d").capacity(limit).on_store_error(OnStoreError::Deny)
}

fn ample() -> Rule {
    Rule::fixed_window(PLENTY, "366d").on_store_error(OnStoreError::Deny)
}

fn limiter(rules: RulesBuilder, store: PostgresStore, deadline: Duration) -> Limiter {
    Limiter::builder(rules.build().unwrap()).store(store).deadline(deadline).build()
}

fn limiter_at(url: &str, rules: RulesBuilder) -> Limiter {
    limiter(rules, PostgresStore::connect_lazy(url).unwrap(), PATIENT)
}

fn number(postgres: &Postgres, sql: &str) -> u64 {
    postgres.run(sql).parse().unwrap()
}

/// Runs `op` with a cost of 1 straight on the store, and gives how much the key has then used.
async fn call(
    store: &PostgresStore,
    op: Op,
    key: u32,
    deadline: Duration,
) -> Result<u32, StoreError> {
    let quota = Quota::fixed_window(PLENTY, Duration::from_secs(366 * 86_400)).unwrap();
    let item = Item { rule: "api".into(), key: Key::new(key).digest(), ask: Ask::new(quota, 1) };
    let readings = store.run(&Call::new(op, [item], None, deadline)).await?;
    Ok(PLENTY - readings[0].outcome(&quota, 1).remaining())
}

async fn charge(store: &PostgresStore, key: u32) -> Result<u32, StoreError> {
    call(store, Op::Charge, key, PATIENT).await
}

/// A session of the app's, which has run `sql` and stays open.
async fn session(postgres: &Postgres, sql: &'static str) -> PgConnection {
    let url = format!("{}?application_name=app", postgres.url());
    let mut session = PgConnection::connect(&url).await.unwrap();
    sqlx::raw_sql(sql).execute(&mut session).await.unwrap();
    session
}

#[tokio::test]
#[ignore = "needs postgresql and pgbouncer: run tests/run.sh"]
async fn it_conforms_directly_and_through_pgbouncer() {
    let postgres = Postgres::start();
    // Thousands of commits in a row, whose durability is not the subject.
    postgres.run("ALTER ROLE postgres SET synchronous_commit = off");
    let bouncer = PgBouncer::before(&postgres);
    for url in [bouncer.url.clone(), postgres.url()] {
        let store = PostgresStore::connect(&url).await.unwrap();
        conformance::run(&store).await.unwrap();
        try_join_all((100..120).map(|seed| conformance::run_random(&store, seed, 5)))
            .await
            .unwrap();
    }
}

/// The test starts itself four times, with the server's URL in the environment.
#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn four_processes_racing_on_overlapping_keys_admit_exactly_the_limit() {
    const NAME: &str =
        "postgres::four_processes_racing_on_overlapping_keys_admit_exactly_the_limit";
    if let Ok(url) = std::env::var("TIDEGATE_TEST_RACE") {
        let limiter = limiter_at(&url, api(strict(20)).rule("other", strict(100)));
        let caller = async |caller: u32| {
            let mut passed = 0;
            for turn in 0..25 {
                // Each pair of keys comes in both orders.
                let key = (caller + turn) % 20;
                let mut queries = [limiter.query("api", key), limiter.query("other", 19 - key)];
                queries.rotate_left(turn as usize % 2);
                match limiter.all(queries).limit().await {
                    Ok(_) => passed += 1,
                    Err(error) => assert_eq!(error.status(), 429, "{error}"),
                }
            }
            passed
        };
        return println!("passed={};", join_all((0..32).map(caller)).await.iter().sum::<u32>());
    }

    let postgres = Postgres::start();
    let racers = [(); 4].map(|()| {
        let mut racer = Command::new(std::env::current_exe().unwrap());
        racer.args([NAME, "--exact", "--ignored", "--nocapture"]).stdout(Stdio::piped());
        racer.env("TIDEGATE_TEST_RACE", postgres.url()).spawn().unwrap()
    });
    let passed = racers.map(|racer| {
        let output = String::from_utf8(racer.wait_with_output().unwrap().stdout).unwrap();
        let count = output.split_once("passed=").and_then(|(_, rest)| rest.split_once(';'));
        count.expect(&output).0.parse::<u32>().unwrap()
    });
    assert_eq!(passed.iter().sum::<u32>(), 20 * 20);
    let limiter = limiter_at(&postgres.url(), api(strict(20)).rule("other", strict(100)));
    for key in 0..20 {
        assert_eq!(limiter.peek("other", key).await.unwrap().remaining(), 80);
    }
    assert_eq!(number(&postgres, "SELECT sum(deadlocks) FROM pg_stat_database"), 0);
}

#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn connect_names_what_stops_a_charge_and_never_the_password() {
    let (log, postgres) = (Log::capture(), Postgres::start());
    let assert_refused = async |url: &str, kind: StoreErrorKind, words: &str| {
        let error = PostgresStore::connect(url).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
        assert!(!format!("{error:?} {}", log.text()).contains("s3cret"), "{error:?}");
    };
    let (url, app) = (postgres.url(), postgres.url().replacen("postgres:s3", "app:s3", 1));
    assert_refused(&url.replace("s3cret", "s3cret2"), StoreErrorKind::Denied, "password").await;
    assert_refused(&format!("{url}2"), StoreErrorKind::Config, "create the database").await;
    assert_refused(&format!("{url}?sslmode=require"), StoreErrorKind::Config, "TLS").await;
    for malformed in ["postgres://a:s3cret@127.0.0.1:port", "redis://:s3cret@127.0.0.1:1", "s3cret"]
    {
        assert_refused(malformed, StoreErrorKind::Config, "percent-encode").await;
    }

    postgres.run("REVOKE CREATE ON SCHEMA public FROM PUBLIC; CREATE USER app PASSWORD 's3cret'");
    assert_refused(&app, StoreErrorKind::Denied, "permission denied for schema").await;
    // Those who migrate by hand use the manual's SQL.
    let manual = std::fs::read_to_string(repository().join("docs/postgres.md")).unwrap();
    postgres.run(manual.split("```sql").nth(1).unwrap().split("```").next().unwrap());
    PostgresStore::connect(&app).await.unwrap();
    postgres.run("REVOKE DELETE ON tidegate_counters FROM app");
    assert_refused(&app, StoreErrorKind::Denied, "grant the role").await;

    postgres.run("ALTER ROLE postgres SET default_transaction_read_only = on");
    assert_refused(&url, StoreErrorKind::Unavailable, "connect to the primary").await;
}

/// What a released version stored must keep its meaning.
#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn format_1_is_written_and_a_foreign_row_fails_its_own_key_alone() {
    let postgres = Postgres::start();
    let store = PostgresStore::connect_lazy(&postgres.url()).unwrap();
    let with = |store: PostgresStore| {
        let limiter = Limiter::builder(api(Rule::fixed_window(7, "1m")).build().unwrap());
        let clock = ManualClock::new(Duration::from_secs(1_800_000_000));
        limiter.store(store).clock(clock).deadline(PATIENT).build()
    };
    let (limiter, other_app) = (with(store.clone()), with(store.prefix("'; DROP TABLE x; --")));
    assert!(limiter.check_n("api", "user-7", 2).await.unwrap().is_allowed());
    assert!(!limiter.check_n("api", "user-7", 6).await.unwrap().is_allowed());
    assert_eq!(other_app.peek("api", "user-7").await.unwrap().remaining(), 7);
    assert_eq!(
        postgres.run("SELECT id, state FROM tidegate_counters"),
        r"adec7e80-e2d7-36a2-e167-fde9515bbde0|\x0100072c2c1765060002000000000000000000000000000000"
    );

    postgres.run("UPDATE tidegate_counters SET state = 'not ours'");
    let is_degraded = async |key| limiter.check("api", key).await.unwrap().is_degraded();
    assert_eq!(join_all(["user-7", "other"].map(is_degraded)).await, [true, false]);
    limiter.reset("api", "user-7").await.unwrap();
    assert!(!is_degraded("user-7").await);
}

#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn under_key_churn_the_table_levels_off_and_keeps_its_live_rows() {
    let postgres = Postgres::start();
    let limiter = limiter_at(&postgres.url(), api(strict(5)).rule("brief", Rule::gcra(1, "1ms")));
    assert_eq!(passes(&limiter, 3).await, 3);
    let mut sizes = Vec::new();
    for round in 0..6 {
        for wave in 0..20 {
            // A peek leaves an empty row if it shares a transaction with a charge.
            let ask = async |key: u32| match key % 10 {
                0 => limiter.check("brief", (round, wave, key)).await.unwrap(),
                _ => limiter.peek("brief", (round, wave, key)).await.unwrap(),
            };
            join_all((0..200).map(ask)).await;
        }
        assert!(number(&postgres, "SELECT count(*) FROM tidegate_counters") < 1_500);
        // Autovacuum does this once a minute.
        postgres.run("VACUUM tidegate_counters");
        sizes.push(number(&postgres, "SELECT pg_total_relation_size('tidegate_counters')"));
    }
    assert!(sizes[5] < sizes[1] * 3 / 2, "{sizes:?}");
    assert_eq!(passes(&limiter, 3).await, 2);
}

#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn beside_an_old_snapshot_a_charge_leaves_one_row_version_and_a_peek_none() {
    let postgres = Postgres::start();
    postgres.run("CREATE EXTENSION pageinspect");
    let store = PostgresStore::connect_lazy(&postgres.url()).unwrap();
    let _report = session(&postgres, "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await;
    let versions = "SELECT count(*) FROM heap_page_items(get_raw_page('tidegate_counters', 0))";
    charge(&store, 0).await.unwrap();
    let before = number(&postgres, versions);
    for _ in 0..20 {
        charge(&store, 0).await.unwrap();
        call(&store, Op::Peek, 0, PATIENT).await.unwrap();
    }
    assert_eq!(number(&postgres, versions) - before, 20);
}

/// Callers, each with a key of its own, that check without pause for a minute at most.
struct Load {
    /// Each caller's acknowledged and failed calls.
    counts: Arc<Mutex<[(u32, u32); 32]>>,
    slowest: Arc<Mutex<Duration>>,
    limiter: Limiter,
    runtime: Runtime,
}

impl Load {
    const DEADLINE: Duration = Duration::from_secs(1);

    fn start(runtime: Runtime, store: PostgresStore) -> Self {
        let (limiter, started) = (limiter(api(ample()), store, Self::DEADLINE), Instant::now());
        let load = Self { counts: Arc::default(), slowest: Arc::default(), limiter, runtime };
        for key in 0..32 {
            let (limiter, counts, slowest) =
                (load.limiter.clone(), load.counts.clone(), load.slowest.clone());
            load.runtime.spawn(async move {
                while started.elapsed() < Duration::from_secs(60) {
                    let asked = Instant::now();
                    let decision = limiter.check("api", key).await;
                    {
                        let (mut counts, mut slowest) =
                            (counts.lock().unwrap(), slowest.lock().unwrap());
                        *slowest = asked.elapsed().max(*slowest);
                        let (acknowledged, failed) = &mut counts[key];
                        *(if decision.is_ok() { acknowledged } else { failed }) += 1;
                    }
                    sleep(Duration::from_millis(2)).await;
                }
            });
        }
        load.assert_every_charge_counts_once();
        load
    }

    fn counts(&self) -> [(u32, u32); 32] {
        *self.counts.lock().unwrap()
    }

    fn until_all_fail(&self) {
        let before = self.counts();
        wait_until("all fail", || self.counts().iter().zip(before).all(|(now, was)| now.1 > was.1));
    }

    fn assert_every_charge_counts_once(&self) {
        let before = self.counts();
        wait_until("all are answered", || {
            self.counts().iter().zip(before).all(|(now, before)| now.0 > before.0 + 3)
        });
        for key in 0..32 {
            let least = self.counts()[key].0;
            let mut used = 0;
            wait_until("a peek is answered", || {
                let peeked = self.runtime.block_on(self.limiter.peek("api", key));
                peeked.map(|decision| used = PLENTY - decision.remaining()).is_ok()
            });
            // One call is on its way, and one that failed may have been committed.
            let (acknowledged, failed) = self.counts()[key];
            assert!(
                (least..=acknowledged + failed + 1).contains(&used),
                "{least} {used} {acknowledged}"
            );
        }
        assert!(*self.slowest.lock().unwrap() < 10 * Self::DEADLINE);
    }
}

#[test]
#[ignore = "needs postgresql: run tests/run.sh"]
fn crashes_and_terminated_connections_lose_no_acknowledged_charge() {
    let mut postgres = Postgres::start();
    let store = PostgresStore::connect_lazy(&postgres.url()).unwrap();
    let load = Load::start(Runtime::new().unwrap(), store);
    let others =
        "FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()";
    assert!(number(&postgres, &format!("SELECT count(*) {others}")) <= 4);
    for _ in 0..2 {
        postgres.run(&format!("SELECT pg_terminate_backend(pid) {others}"));
        load.assert_every_charge_counts_once();
        postgres.crash();
        load.until_all_fail();
        postgres.restart();
        load.assert_every_charge_counts_once();
    }
}

#[test]
#[ignore = "needs postgresql: run tests/run.sh"]
fn an_exhausted_pool_hangs_no_request() {
    let (postgres, runtime) = (Postgres::start(), Runtime::new().unwrap());
    let relay = Relay::to(postgres.port, Duration::from_millis(1));
    let url = postgres.url_through(relay.port);
    let pool = runtime.block_on(PgPoolOptions::new().max_connections(1).connect(&url)).unwrap();
    let load = Load::start(runtime, PostgresStore::from_pool(pool.clone()));

    let apps_own = load.runtime.block_on(pool.acquire()).unwrap();
    relay.cut();
    load.assert_every_charge_counts_once();
    load.runtime.block_on(async { drop(apps_own) });
    load.assert_every_charge_counts_once();
}

#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn a_charge_is_sent_again_only_if_it_cannot_have_committed() {
    let postgres = Postgres::start();
    let relay = Relay::to(postgres.port, Duration::from_millis(2));
    let limiter = limiter_at(&postgres.url_through(relay.port), api(strict(9)));
    assert_eq!(passes(&limiter, 1).await, 1);
    relay.cut();
    assert_eq!(passes(&limiter, 1).await, 1, "a connection that died while idle costs no call");

    // The commit waits for a lock that the test holds, and meanwhile loses its connection.
    postgres.run(
        "CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER wait AFTER UPDATE ON tidegate_counters INITIALLY DEFERRED
             FOR EACH ROW EXECUTE FUNCTION wait()",
    );
    let pool = PgPoolOptions::new().max_connections(1).connect(&postgres.url()).await.unwrap();
    sqlx::raw_sql("SELECT pg_advisory_lock(1)").execute(&pool).await.unwrap();
    let lose_the_reply = async {
        while number(&postgres, "SELECT count(*) FROM pg_locks WHERE NOT granted") == 0 {
            sleep(Duration::from_millis(20)).await;
        }
        relay.cut();
        pool.close().await;
    };
    let (lost, ()) = tokio::join!(limiter.check("api", "key"), lose_the_reply);
    assert!(lost.is_err());
    assert_eq!(limiter.peek("api", "key").await.unwrap().remaining(), 6);
}

#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn a_process_that_freezes_with_its_locks_holds_up_others_only_for_its_deadline() {
    let postgres = Postgres::start();
    let relay = Relay::to(postgres.port, Duration::ZERO);
    let store = PostgresStore::connect(&postgres.url_through(relay.port)).await.unwrap();
    let frozen = limiter(api(strict(9)), store, Duration::from_secs(1));
    relay.pause_replies();
    let mut stuck = Box::pin(frozen.check("api", "key"));
    assert!(tokio::time::timeout(Duration::from_millis(200), &mut stuck).await.is_err());
    // This blocks the frozen limiter's runtime, so only the server can end its transaction.
    let other = limiter_at(&postgres.url(), api(strict(9)));
    let other = std::thread::spawn(move || Runtime::new().unwrap().block_on(passes(&other, 10)));
    assert_eq!(other.join().unwrap(), 9);
}
