//! The server never has more of a store's backends than the manual says, and the store recovers.

use std::{
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use sqlx::{ConnectOptions, postgres::PgConnectOptions};
use tidegate::{PostgresStore, store::Op};
use tidegate_tests::{PgBouncer, Postgres, Relay};
use tokio::{task::JoinSet, time::sleep};

use super::{call, charge, number, session};

const MOST_BACKENDS: usize = 5;
const DEADLINE: Duration = Duration::from_millis(300);

const OUR_BACKENDS: &str = "SELECT pid FROM pg_stat_activity
    WHERE backend_type = 'client backend' AND application_name NOT IN ('app', 'psql')";

fn our_backends(postgres: &Postgres) -> Vec<u32> {
    postgres.run(OUR_BACKENDS).lines().map(|pid| pid.parse().unwrap()).collect()
}

/// The most backends that the server has shown at once.
struct Peak(Arc<AtomicUsize>);

impl Peak {
    async fn watch(postgres: &Postgres) -> Self {
        let (peak, mut session) = (Arc::new(AtomicUsize::new(0)), session(postgres, "").await);
        let seen = peak.clone();
        tokio::spawn(async move {
            while let Ok(rows) = sqlx::raw_sql(OUR_BACKENDS).fetch_all(&mut session).await {
                seen.fetch_max(rows.len(), Ordering::Relaxed);
                sleep(Duration::from_millis(10)).await;
            }
        });
        Self(peak)
    }

    fn assert_within_the_manual(&self) {
        let peak = self.0.load(Ordering::Relaxed);
        assert!((1..=MOST_BACKENDS).contains(&peak), "{peak} backends");
    }
}

/// A process of the test's own server, under SIGSTOP until this is dropped.
struct Stopped(u32);

impl Stopped {
    fn new(pid: u32) -> Self {
        assert!(Self::signal("STOP", pid));
        Self(pid)
    }

    fn signal(name: &str, pid: u32) -> bool {
        Command::new("sh").args(["-c", &format!("kill -{name} {pid}")]).status().unwrap().success()
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        Self::signal("CONT", self.0);
    }
}

/// Charges 50 new keys a second, and gives how many were acknowledged in that time.
async fn load(store: &PostgresStore, seconds: u32) -> usize {
    let mut calls = JoinSet::new();
    for _ in 0..50 * seconds {
        let store = store.clone();
        calls.spawn(async move { call(&store, Op::Charge, fastrand::u32(1..), DEADLINE).await });
        sleep(Duration::from_millis(20)).await;
    }
    std::iter::from_fn(|| calls.try_join_next()).filter(|call| matches!(call, Ok(Ok(_)))).count()
}

async fn recovery(store: &PostgresStore) {
    let started = Instant::now();
    while let Err(error) = call(store, Op::Charge, 0, DEADLINE).await {
        assert!(started.elapsed() < Duration::from_secs(30), "{error}");
        sleep(Duration::from_millis(20)).await;
    }
}

async fn outlive_a_standby(postgres: &Postgres, port: u16) {
    let mut standby = postgres.synchronous_standby();
    let relay = Relay::to(port, Duration::from_millis(4));
    let store = PostgresStore::connect(&postgres.url_through(relay.port)).await.unwrap();
    let peak = Peak::watch(postgres).await;
    load(&store, 1).await;
    sleep(Duration::from_secs(2)).await;
    standby.crash();
    // The store gives up on its first commits, and then loses the connections of later ones.
    assert_eq!(load(&store, 12).await, 0);
    for _ in 0..6 {
        relay.cut();
        assert_eq!(load(&store, 1).await, 0);
    }
    standby.restart();
    recovery(&store).await;
    peak.assert_within_the_manual();
}

#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn a_synchronous_standby_stops() {
    let postgres = Postgres::start();
    outlive_a_standby(&postgres, postgres.port).await;
}

#[tokio::test]
#[ignore = "needs postgresql and pgbouncer: run tests/run.sh"]
async fn a_synchronous_standby_stops_behind_pgbouncer() {
    let postgres = Postgres::start();
    let bouncer = PgBouncer::before(&postgres);
    outlive_a_standby(&postgres, bouncer.port).await;
}

#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn the_table_is_locked() {
    let postgres = Postgres::start();
    let store = PostgresStore::connect(&postgres.url()).await.unwrap();
    let (peak, first) = (Peak::watch(&postgres).await, our_backends(&postgres)[0]);
    let migration = session(&postgres, "BEGIN; LOCK tidegate_counters").await;
    assert_eq!(load(&store, 4).await, 0);
    drop(migration);
    recovery(&store).await;
    peak.assert_within_the_manual();
    assert!(our_backends(&postgres).contains(&first), "a lock timeout costs no connection");
}

#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn one_backend_after_another_is_stopped() {
    let postgres = Postgres::start();
    let store = PostgresStore::connect(&postgres.url()).await.unwrap();
    let (peak, mut stopped) = (Peak::watch(&postgres).await, Vec::<Stopped>::new());
    while stopped.len() < 4 {
        recovery(&store).await;
        let mut running = our_backends(&postgres);
        running.retain(|&pid| stopped.iter().all(|other| other.0 != pid));
        stopped.extend(running.into_iter().map(Stopped::new));
    }
    assert_eq!(load(&store, 5).await, 0);
    stopped.pop();
    recovery(&store).await;
    peak.assert_within_the_manual();
}

#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn the_postmaster_is_stopped() {
    let postgres = Postgres::start();
    let relay = Relay::to(postgres.port, Duration::from_millis(20));
    let store = PostgresStore::connect(&postgres.url_through(relay.port)).await.unwrap();
    let peak = Peak::watch(&postgres).await;
    let postmaster = Stopped::new(postgres.postmaster());
    // Batches that want a second connection make do with the first.
    for charged in join_all((0..600).map(|key| charge(&store, key))).await {
        assert_eq!(charged.unwrap(), 1);
    }
    relay.cut();
    assert_eq!(load(&store, 4).await, 0);
    drop(postmaster);
    recovery(&store).await;
    peak.assert_within_the_manual();
}

#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn one_link_after_another_goes_silent() {
    let postgres = Postgres::start();
    // No superuser is needed, and the role that does the work need not be the one that logs in.
    postgres.run(
        "CREATE ROLE owner; GRANT CREATE ON SCHEMA public TO owner;
         CREATE USER shop PASSWORD 's3cret' IN ROLE owner; ALTER ROLE shop SET role = owner",
    );
    let links = [(); 7].map(|()| Relay::to(postgres.port, Duration::ZERO));
    let name = Relay::to(links[0].port, Duration::ZERO);
    let url = postgres.url_through(name.port).replacen("postgres:s3", "shop:s3", 1);
    let store = PostgresStore::connect(&url).await.unwrap();
    let peak = Peak::watch(&postgres).await;
    for [old, new] in links.windows(2).map(|pair| [&pair[0], &pair[1]]) {
        old.pause();
        name.redirect(new.port);
        recovery(&store).await;
    }
    peak.assert_within_the_manual();
}

#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn a_silent_primary_is_replaced_by_its_standby() {
    let primary = Postgres::start();
    let standby = primary.synchronous_standby();
    let link = Relay::to(primary.port, Duration::from_millis(4));
    let name = Relay::to(link.port, Duration::ZERO);
    let store = PostgresStore::connect(&primary.url_through(name.port)).await.unwrap();
    assert_eq!(charge(&store, 1).await.unwrap(), 1);
    load(&store, 1).await;
    link.pause();
    assert_eq!(load(&store, 4).await, 0);
    standby.run("SELECT pg_promote()");
    name.redirect(standby.port);
    recovery(&store).await;
    assert_eq!(charge(&store, 1).await.unwrap(), 2);
}

#[tokio::test]
#[ignore = "needs postgresql and pgbouncer: run tests/run.sh"]
async fn a_backend_that_is_back_in_pgbouncers_pool_is_left_alone() {
    let postgres = Postgres::start();
    let bouncer = PgBouncer::before(&postgres);
    let relay = Relay::to(bouncer.port, Duration::ZERO);
    // The app holds one of the two backends, so that the store's last query stays on the other.
    let options = bouncer.url.parse::<PgConnectOptions>().unwrap().extra_float_digits(None);
    let mut app = options.connect().await.unwrap();
    sqlx::raw_sql("BEGIN").execute(&mut app).await.unwrap();
    let store = PostgresStore::connect(&postgres.url_through(relay.port)).await.unwrap();
    sqlx::raw_sql("COMMIT").execute(&mut app).await.unwrap();
    let pooled = our_backends(&postgres);
    assert_eq!(pooled.len(), 2);
    relay.cut();
    charge(&store, 0).await.unwrap();
    assert_eq!(our_backends(&postgres), pooled);
}

#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn a_role_that_may_not_see_backends_still_connects_again() {
    let postgres = Postgres::start();
    postgres.run(
        "CREATE USER shop PASSWORD 's3cret'; GRANT CREATE ON SCHEMA public TO shop;
         REVOKE SELECT ON pg_stat_activity FROM PUBLIC",
    );
    let url = postgres.url().replacen("postgres:s3", "shop:s3", 1);
    let store = PostgresStore::connect(&url).await.unwrap();
    let terminate =
        format!("SELECT count(pg_terminate_backend(pid, 10000)) FROM ({OUR_BACKENDS}) AS ours");
    for used in 1..=6 {
        assert_eq!(number(&postgres, &terminate), 1);
        assert_eq!(charge(&store, 0).await.unwrap(), used);
    }
}
