//! Decisions through a real PostgreSQL, in a logged table with durable commits.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use runlimit_core::{Check, FixedWindowPolicy, KeyHasher, PolicyId, ScopeId};
use tidegate::{Algorithm, PostgresStore};
use tidegate_tests::{Postgres, Relay};
use tokio::runtime::Runtime;

use crate::{
    Options,
    distance::{Waits, open_loop},
    measure::median,
    redis::{Callers, check, limiter, plenty},
    report::{Row, Table},
};

const KEYS: u32 = 100_000;
/// Each peer's pool. Tidegate takes at most four connections.
const CONNECTIONS: u32 = 32;

const UPSERT_TABLE: &str = "CREATE TABLE IF NOT EXISTS hits
    (key text PRIMARY KEY, ends timestamptz NOT NULL, count int NOT NULL) WITH (fillfactor = 70)";
const UPSERT: &str =
    "INSERT INTO hits VALUES ($1, now() + '1 hour', 1) ON CONFLICT (key) DO UPDATE SET
    count = CASE WHEN hits.ends > now() THEN hits.count + 1 ELSE 1 END,
    ends = CASE WHEN hits.ends > now() THEN hits.ends ELSE excluded.ends END
    RETURNING count";

/// Says whether the key with this index passes a fixed window.
type Contestant = Arc<dyn Fn(u32) -> BoxFuture<'static, bool> + Send + Sync>;

const PEERS: [&str; 2] = ["one upsert a call", "runlimit-postgres"];

/// Tidegate, and then the [`PEERS`].
async fn contestants(url: &str) -> [Contestant; 3] {
    let ours = limiter(plenty(Algorithm::FixedWindow), PostgresStore::connect(url).await.unwrap());
    let ours = move |index| check(ours.clone(), index).boxed();

    let options = sqlx::postgres::PgPoolOptions::new().max_connections(CONNECTIONS);
    let pool = options.test_before_acquire(false).connect(url).await.unwrap();
    sqlx::raw_sql(UPSERT_TABLE).execute(&pool).await.unwrap();
    let upsert = move |index| {
        let (pool, query) =
            (pool.clone(), sqlx::query_scalar(UPSERT).bind(format!("user-{index}")));
        async move { query.fetch_one(&pool).await.is_ok_and(|count: i32| count <= 100_000_000) }
            .boxed()
    };

    let options = sqlx_0_8::postgres::PgPoolOptions::new().max_connections(CONNECTIONS);
    let pool = options.test_before_acquire(false).connect(url).await.unwrap();
    let (id, scope) = (PolicyId::new("api").unwrap(), ScopeId::new("user").unwrap());
    let peer = Arc::new((
        runlimit_postgres::PostgresLimiter::new(pool),
        FixedWindowPolicy::new(id, scope, 100_000_000, Duration::from_secs(3_600)).unwrap(),
        KeyHasher::new([7; 32]).unwrap(),
    ));
    peer.0.migrate().await.unwrap();
    let runlimit = move |index| {
        let peer = peer.clone();
        async move {
            let (limiter, policy, hasher) = &*peer;
            let key = hasher.hash_for(policy, format!("user-{index}").as_bytes());
            limiter.check(&Check::new(policy, key)).await.is_ok_and(|made| made.is_allowed())
        }
        .boxed()
    };
    [Arc::new(ours), Arc::new(upsert), Arc::new(runlimit)]
}

/// Each contestant's figures in each round. They take turns, after one round that opens their
/// connections.
fn rounds<T, const N: usize>(
    options: &Options,
    all: &[Contestant; N],
    round: impl Fn(Contestant) -> T,
) -> [Vec<T>; N] {
    let mut figures = [const { Vec::new() }; N];
    for _ in 0..=options.rounds.max(1) {
        figures.iter_mut().zip(all).for_each(|(figures, one)| figures.push(round(one.clone())));
    }
    figures.map(|mut figures| figures.split_off(1))
}

fn closed_loop(options: &Options, row: &Row<'_>, count: usize, target: Option<f64>) {
    let (postgres, runtime) = (Postgres::start(), Runtime::new().unwrap());
    let round = |contestant: Contestant| {
        let (callers, cpu_before) =
            (Callers { count, keys: KEYS, passes: true }, postgres.cpu_seconds());
        let figures = callers.run(&runtime, options, &[], move |index| contestant(index));
        (figures.per_second, (postgres.cpu_seconds() - cpu_before) * 1e6 / figures.decisions as f64)
    };
    let all = runtime.block_on(contestants(&postgres.url()));
    let [ours, peers @ ..] = rounds(options, &all, round).map(|figures| {
        let (rates, cpu) = figures.into_iter().unzip();
        (median(rates), median(cpu))
    });
    for (peer, theirs) in PEERS.into_iter().zip(peers) {
        row.versus("/s", ours.0, peer, theirs.0, target);
        row.versus("µs of server CPU", ours.1, peer, theirs.1, None);
    }
}

fn across_a_link(options: &Options, row: &Row<'_>, per_second: f64) {
    let (postgres, runtime) = (Postgres::start(), Runtime::new().unwrap());
    let relay = Relay::to(postgres.port, Duration::from_millis(1));
    let round = |contestant: Contestant| open_loop(&runtime, options, per_second, &*contestant);
    // runlimit-postgres cannot keep up with these arrivals.
    let [ours, upsert, _] = runtime.block_on(contestants(&postgres.url_through(relay.port)));
    let [ours, theirs] = rounds(options, &[ours, upsert], round).map(Waits::median);
    row.versus("ms p50", ours.p50, PEERS[0], theirs.p50, None);
    row.versus("ms p99", ours.p99, PEERS[0], theirs.p99, None);
}

pub(crate) fn run(options: &Options) {
    let table = Table::start(options, "Postgres");
    table.rows(&format!("256 callers, {KEYS} keys"), |row| {
        closed_loop(options, row, 256, Some(3.0))
    });
    table.rows("one caller", |row| closed_loop(options, row, 1, None));
    table.rows("1000/s at 1 ms", |row| across_a_link(options, row, 1_000.0));
}
