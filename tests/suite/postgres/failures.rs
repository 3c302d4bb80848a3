//! Each failure says truthfully whether its charge may stand, and a late answer still arrives.

use std::time::Duration;

use tidegate::{
    PostgresStore,
    store::{Op, StoreError},
};
use tidegate_tests::{PgBouncer, Postgres, Relay, free_port};
use tokio::{join, time::sleep};

use super::{call, charge, number, session};

const DEADLINE: Duration = Duration::from_secs(1);

async fn hasty_charge(store: &PostgresStore) -> Result<u32, StoreError> {
    call(store, Op::Charge, 0, DEADLINE).await
}

#[track_caller]
fn assert_did_not_run(charged: Result<u32, StoreError>, words: &str) {
    let error = charged.unwrap_err();
    assert!(!error.may_have_run() && error.to_string().contains(words), "{error:?}");
}

/// Waits until a backend waits for `event`, and gives the clause that selects it.
async fn backend_waiting_for(postgres: &Postgres, event: &str) -> String {
    let waiting = format!("FROM pg_stat_activity WHERE wait_event = '{event}'");
    for _ in 0..500 {
        sleep(Duration::from_millis(20)).await;
        if number(postgres, &format!("SELECT count(*) {waiting}")) > 0 {
            return waiting;
        }
    }
    panic!("no backend waits for {event}");
}

#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn a_charge_that_fails_before_its_commit_or_is_refused_did_not_run() {
    let postgres = Postgres::start();
    let relay = Relay::to(postgres.port, Duration::ZERO);
    let store = PostgresStore::connect(&postgres.url_through(relay.port)).await.unwrap();

    let migration = session(&postgres, "BEGIN; LOCK tidegate_counters").await;
    assert_did_not_run(hasty_charge(&store).await, "holds a lock");
    let lose_the_server = async {
        backend_waiting_for(&postgres, "relation").await;
        relay.redirect(free_port());
        relay.cut();
    };
    assert_did_not_run(join!(charge(&store, 0), lose_the_server).0, "check that the server runs");
    drop(migration);
    relay.redirect(postgres.port);
    assert_eq!(charge(&store, 0).await.unwrap(), 1);

    relay.pause();
    assert_did_not_run(hasty_charge(&store).await, "waiting for the rows");
    assert_did_not_run(hasty_charge(&store).await, "waiting for a connection");
    relay.resume();
    charge(&store, 1).await.unwrap();

    postgres.run(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''no''; END';
         CREATE CONSTRAINT TRIGGER refuse AFTER UPDATE ON tidegate_counters INITIALLY DEFERRED
             FOR EACH ROW EXECUTE FUNCTION refuse()",
    );
    assert_did_not_run(charge(&store, 0).await, "database: no");
    postgres.run("DROP FUNCTION refuse CASCADE");
    assert_eq!(charge(&store, 0).await.unwrap(), 2);
}

#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn a_charge_long_past_its_deadline_is_left_out_of_its_batchs_commit() {
    let postgres = Postgres::start();
    let store = PostgresStore::connect(&postgres.url()).await.unwrap();
    let migration = session(&postgres, "BEGIN; LOCK tidegate_counters").await;
    let unlock = async {
        sleep(3 * DEADLINE).await;
        drop(migration);
    };
    let (hasty, patient, ()) = join!(hasty_charge(&store), charge(&store, 0), unlock);
    assert_did_not_run(hasty, "waiting for the rows");
    assert_eq!(patient.unwrap(), 1);
}

#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn a_commit_is_heard_for_ten_seconds_past_its_deadline_and_then_may_have_run() {
    let postgres = Postgres::start();
    let _standby = postgres.synchronous_standby();
    let store = PostgresStore::connect(&postgres.url()).await.unwrap();
    let wait_for = |standby: &str| {
        postgres.run(&format!("ALTER SYSTEM SET synchronous_standby_names = '{standby}'"));
        postgres.run("SELECT pg_reload_conf()");
        let state = || postgres.run("SELECT sync_state FROM pg_stat_replication");
        tidegate_tests::wait_until("it applies", || (state() == "sync") == (standby == "*"));
    };

    wait_for("absent");
    let come_back = async {
        sleep(8 * DEADLINE).await;
        wait_for("*");
    };
    assert_eq!(join!(hasty_charge(&store), come_back).0.unwrap(), 1);

    wait_for("absent");
    let error = hasty_charge(&store).await.unwrap_err();
    assert!(error.may_have_run() && error.to_string().contains("standby"), "{error:?}");
    wait_for("*");
    assert_eq!(charge(&store, 0).await.unwrap(), 3);
}

#[tokio::test]
#[ignore = "needs postgresql and pgbouncer: run tests/run.sh"]
async fn a_commit_whose_backend_is_terminated_may_have_run() {
    let postgres = Postgres::start();
    let (mut standby, bouncer) = (postgres.synchronous_standby(), PgBouncer::before(&postgres));
    for (key, url) in [(0, postgres.url()), (1, bouncer.url.clone())] {
        let store = PostgresStore::connect(&url).await.unwrap();
        standby.crash();
        let terminate = async {
            let waiting = backend_waiting_for(&postgres, "SyncRep").await;
            postgres.run(&format!("SELECT pg_terminate_backend(pid) {waiting}"));
        };
        let error = join!(charge(&store, key), terminate).0.unwrap_err();
        assert!(error.may_have_run(), "{error:?}");
        standby.restart();
        assert_eq!(charge(&store, key).await.unwrap(), 2);
    }
}
