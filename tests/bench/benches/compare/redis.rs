//! Decisions through a real Redis on loopback.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{Router, body::Body, extract::ConnectInfo};
use futures_util::{StreamExt, future::join_all, stream};
use throttle_kit::RateLimitBackend;
use tidegate::{Algorithm, Limiter, Period, RateLimitLayer, RedisStore, Rule, Rules, store::Store};
use tidegate_tests::{Redis, RedisCluster};
use tokio::runtime::Runtime;
use tower::ServiceExt;

use crate::{
    Options,
    keyed::TARGETED,
    measure::address,
    report::{Row, Table, figure},
};

const CALLERS: usize = 256;
const KEYS: u32 = 100_000;

/// Closed-loop callers on random keys.
#[derive(Clone, Copy)]
pub(crate) struct Callers {
    pub(crate) count: usize,
    pub(crate) keys: u32,
    pub(crate) passes: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Figures {
    pub(crate) per_second: f64,
    pub(crate) decisions: usize,
    p50: f64,
    p99: f64,
    /// The servers' processor time for each decision, in microseconds.
    cpu: f64,
}

impl Figures {
    pub(crate) fn median(mut rounds: Vec<Self>) -> Self {
        rounds.sort_by(|a, b| a.per_second.total_cmp(&b.per_second));
        rounds[rounds.len() / 2]
    }

    fn latency(&self) -> String {
        format!("p50 {}, p99 {}", figure(self.p50, "µs"), figure(self.p99, "µs"))
    }
}

impl Callers {
    /// One round. `check` says whether the decision on the key with that index passed.
    pub(crate) fn run<Checked: Future<Output = bool> + Send>(
        self,
        runtime: &Runtime,
        options: &Options,
        servers: &[Redis],
        check: impl Fn(u32) -> Checked + Clone + Send + 'static,
    ) -> Figures {
        let cpu = || servers.iter().map(Redis::cpu_seconds).sum::<f64>();
        let (cpu_before, started) = (cpu(), Instant::now());
        let ends = started + Duration::from_secs_f64(options.seconds);
        let caller = move || {
            let check = check.clone();
            async move {
                let (mut waits, mut now) = (Vec::new(), Instant::now());
                while now < ends {
                    assert_eq!(check(fastrand::u32(..self.keys)).await, self.passes);
                    let asked = std::mem::replace(&mut now, Instant::now());
                    waits.push((now - asked).as_secs_f32() * 1e6);
                    // A remembered refusal never waits, and must not keep the other callers out.
                    tokio::task::coop::consume_budget().await;
                }
                waits
            }
        };
        let callers = (0..self.count).map(|_| runtime.spawn(caller()));
        let waits = runtime.block_on(futures_util::future::try_join_all(callers)).unwrap();
        let (elapsed, cpu) = (started.elapsed().as_secs_f64(), cpu() - cpu_before);
        let mut waits = waits.concat();
        let decisions = waits.len();
        let mut percentile = |percent: usize| {
            f64::from(*waits.select_nth_unstable_by(decisions * percent / 100, f32::total_cmp).1)
        };
        let (p50, p99) = (percentile(50), percentile(99));
        Figures {
            per_second: decisions as f64 / elapsed,
            decisions,
            p50,
            p99,
            cpu: cpu * 1e6 / decisions as f64,
        }
    }
}

pub(crate) fn limiter(rule: Rule, store: impl Store) -> Limiter {
    Limiter::builder(Rules::builder().rule("api", rule).build().unwrap()).store(store).build()
}

pub(crate) async fn check(limiter: Limiter, index: u32) -> bool {
    let decision = limiter.check("api", format!("user-{index}")).await.unwrap();
    assert!(!decision.is_degraded(), "the store failed during the benchmark");
    decision.is_allowed()
}

/// A rule that no key exhausts in a run, and whose keys outlast it.
pub(crate) fn plenty(algorithm: Algorithm) -> Rule {
    match algorithm {
        Algorithm::TokenBucket => Rule::token_bucket(1, "2s").capacity(100_000_000),
        Algorithm::SlidingLog => Rule::sliding_log(1_000, "1h"),
        _ => Rule::of(algorithm, 100_000_000, "1h"),
    }
}

/// What the keys hold when a run starts.
#[derive(Clone, Copy, PartialEq)]
enum Counts {
    /// Nothing, so all rise at about the same pace.
    Equal,
    /// From 1 to 1,000 each. The peer's one number for a key differs between keys in any case.
    Unequal,
}

async fn spread_counts(limiter: &Limiter, keys: u32) {
    let charge = |index| limiter.check_n("api", format!("user-{index}"), fastrand::u32(1..=1_000));
    let charges = stream::iter(0..keys).map(charge).buffer_unordered(CALLERS);
    assert!(charges.all(async |decision| !decision.unwrap().is_degraded()).await);
}

struct Bench<'a> {
    options: &'a Options,
    runtime: Runtime,
}

impl Bench<'_> {
    /// Our figures at `url`, and the peer's on its own server, in alternating rounds.
    fn both(
        &self,
        callers: Callers,
        (algorithm, counts): (Algorithm, Counts),
        url: &str,
        our_servers: &[Redis],
        their_server: &[Redis],
    ) -> (Figures, Figures) {
        let Self { options, runtime } = self;
        let (rule, quota) = match callers.passes {
            true => {
                (plenty(algorithm), throttle_kit::Quota::per_minute(30).allow_burst(100_000_000))
            }
            false => (Rule::of(algorithm, 1, "366d"), throttle_kit::Quota::per_hour(1)),
        };
        let limiter = limiter(rule, runtime.block_on(RedisStore::connect(url)).unwrap());
        let peer = Arc::new((
            runtime.block_on(throttle_kit::RedisBackend::connect(&their_server[0].url())).unwrap(),
            quota,
        ));
        if counts == Counts::Unequal {
            runtime.block_on(spread_counts(&limiter, callers.keys));
        }
        let ours = move |index| check(limiter.clone(), index);
        let theirs = move |index| {
            let peer = peer.clone();
            async move { peer.0.check(&format!("user-{index}"), &peer.1).await.allowed }
        };
        assert!(runtime.block_on(ours(0)) && runtime.block_on(theirs(0)));
        let round = |_| {
            (
                callers.run(runtime, options, our_servers, ours.clone()),
                callers.run(runtime, options, their_server, theirs.clone()),
            )
        };
        let (ours, theirs): (Vec<_>, Vec<_>) = (0..options.rounds.max(1)).map(round).unzip();
        (Figures::median(ours), Figures::median(theirs))
    }

    /// Each call is a script run of its own here.
    fn cluster(&self, row: &Row<'_>, callers: Callers) {
        let (cluster, their_server) = (RedisCluster::start(), [Redis::start()]);
        let (ours, theirs) = self.both(
            callers,
            (Algorithm::SlidingWindow, Counts::Equal),
            &cluster.url(),
            &cluster.nodes,
            &their_server,
        );
        let peer = "throttle-kit on one node";
        row.versus("/s", ours.per_second, peer, theirs.per_second, None);
        row.versus("µs of Redis CPU", ours.cpu, peer, theirs.cpu, None);
    }

    /// Charges on 128 long logs, beside the same on short ones.
    fn long_logs(&self, row: &Row<'_>) {
        const LOGS: u32 = 128;
        const CHARGES: u32 = 50;
        let cpu = |entries: u32| {
            let server = Redis::start();
            let store = RedisStore::connect_lazy(&server.url()).unwrap();
            let limiter = limiter(Rule::sliding_log(10_000, "1h"), store);
            for index in 0..LOGS {
                let filled = limiter.check_n("api", format!("user-{index}"), entries);
                assert!(self.runtime.block_on(filled).unwrap().is_allowed());
            }
            let before = server.cpu_seconds();
            for _ in 0..CHARGES {
                let charges = join_all((0..LOGS).map(|index| check(limiter.clone(), index)));
                assert!(!self.runtime.block_on(charges).contains(&false));
            }
            (server.cpu_seconds() - before) * 1e6 / f64::from(LOGS * CHARGES)
        };
        row.versus("µs of Redis CPU", cpu(9_000), "logs of 200 entries", cpu(200), None);
    }

    fn versus(
        &self,
        row: &Row<'_>,
        callers: Callers,
        algorithm: Algorithm,
        counts: Counts,
        target: Option<f64>,
    ) {
        let (our_server, their_server) = ([Redis::start()], [Redis::start()]);
        let (ours, theirs) = self.both(
            callers,
            (algorithm, counts),
            &our_server[0].url(),
            &our_server,
            &their_server,
        );
        row.versus("/s", ours.per_second, "throttle-kit", theirs.per_second, target);
        if callers.passes {
            row.versus("µs of Redis CPU", ours.cpu, "throttle-kit", theirs.cpu, None);
            row.versus("µs p50", ours.p50, "throttle-kit", theirs.p50, None);
            row.versus("µs p99", ours.p99, "throttle-kit", theirs.p99, None);
        }
        if callers.keys > 1 && callers.count > 1 {
            row.versus(
                "B a key",
                bytes_per_key(&our_server),
                "throttle-kit",
                bytes_per_key(&their_server),
                None,
            );
        }
    }

    fn alone<Checked: Future<Output = bool> + Send>(
        &self,
        row: &Row<'_>,
        servers: &[Redis],
        check: impl Fn(u32) -> Checked + Clone + Send + 'static,
    ) {
        let callers = Callers { count: CALLERS, keys: KEYS, passes: true };
        let round = |_| callers.run(&self.runtime, self.options, servers, check.clone());
        let ours = Figures::median((0..self.options.rounds.max(1)).map(round).collect());
        let (rate, cpu, size) = (
            figure(ours.per_second, "/s"),
            figure(ours.cpu, "µs"),
            figure(bytes_per_key(servers), "B"),
        );
        row.alone(&format!("{rate}, {}, {cpu} of Redis CPU, {size} a key", ours.latency()));
    }

    /// Times `call` on a new server, with the limiter that `prepare` makes from the server's URL.
    fn on_new_server<Called: Future<Output = bool> + Send + 'static>(
        &self,
        row: &Row<'_>,
        prepare: impl FnOnce(&str) -> Limiter,
        call: fn(Limiter, u32) -> Called,
    ) {
        let server = [Redis::start()];
        let limiter = prepare(&server[0].url());
        self.alone(row, &server, move |index| call(limiter.clone(), index));
    }
}

/// What a flush gives back, for each key.
fn bytes_per_key(servers: &[Redis]) -> f64 {
    let used = || {
        servers
            .iter()
            .map(|server| server.info("used_memory").unwrap().parse::<f64>().unwrap())
            .sum::<f64>()
    };
    let (keys, before) =
        (servers.iter().map(|server| server.run::<f64>("DBSIZE")).sum::<f64>(), used());
    servers.iter().for_each(|server| server.run::<()>("FLUSHALL SYNC"));
    (before - used()) / keys
}

pub(crate) fn run(options: &Options) {
    let table = Table::start(options, "Redis");
    let bench = Bench { options, runtime: Runtime::new().unwrap() };
    let _entered = bench.runtime.enter();
    let many = Callers { count: CALLERS, keys: KEYS, passes: true };
    for algorithm in TARGETED {
        let name = format!("{algorithm}: {CALLERS} callers, {KEYS} keys with unequal counts");
        table.rows(&name, |row| bench.versus(row, many, algorithm, Counts::Unequal, Some(2.0)));
        let rows = [
            (format!("{CALLERS} callers, {KEYS} keys with equal counts"), many),
            (format!("{CALLERS} callers, one key, admitting"), Callers { keys: 1, ..many }),
            (
                format!("{CALLERS} callers, one key, refusing"),
                Callers { keys: 1, passes: false, ..many },
            ),
            ("one caller".into(), Callers { count: 1, ..many }),
        ];
        for (name, callers) in rows {
            table.rows(&format!("{algorithm}: {name}"), |row| {
                bench.versus(row, callers, algorithm, Counts::Equal, None)
            });
        }
    }
    table.rows(&format!("sliding-log: {CALLERS} callers, {KEYS} keys"), |row| {
        bench.versus(row, many, Algorithm::SlidingLog, Counts::Equal, None)
    });
    table.rows("sliding-log: logs of 9,000 entries", |row| bench.long_logs(row));
    features(&table, &bench);
    table.rows("a Cluster of three", |row| bench.cluster(row, many));
    table.rows("three rules a request, through the layer", |row| {
        let server = [Redis::start()];
        let rules =
            [Algorithm::FixedWindow, Algorithm::SlidingWindow, Algorithm::TokenBucket].into_iter();
        let rules = rules.fold(Rules::builder(), |rules, algorithm| {
            rules.rule(algorithm.name(), plenty(algorithm))
        });
        let limiter = Limiter::builder(rules.build().unwrap())
            .store(RedisStore::connect_lazy(&server[0].url()).unwrap());
        let handler = async |decision: tidegate::Decision| assert!(!decision.is_degraded());
        let app: Router = Router::new()
            .fallback(handler)
            .layer(RateLimitLayer::new(limiter.build()))
            .with_state(());
        bench.alone(row, &server, move |index| {
            let peer = ConnectInfo(std::net::SocketAddr::new(address(index), 443));
            let response = app
                .clone()
                .oneshot(http::Request::builder().extension(peer).body(Body::empty()).unwrap());
            async move { response.await.unwrap().status().is_success() }
        });
    });
}

/// What no peer does.
fn features(table: &Table<'_>, bench: &Bench<'_>) {
    let under = |rule: Rule| |url: &str| limiter(rule, RedisStore::connect_lazy(url).unwrap());
    let window = || plenty(Algorithm::SlidingWindow);
    let monthly = Rule::calendar(100_000_000, Period::Month).time_zone("Europe/Berlin");
    for (name, rule) in [("fixed-window", plenty(Algorithm::FixedWindow)), ("calendar", monthly)] {
        table.rows(&format!("{name}: {CALLERS} callers"), |row| {
            bench.on_new_server(row, under(rule), check);
        });
    }
    table.rows("in flight: a permit and its release", |row| {
        bench.on_new_server(row, under(Rule::in_flight(100)), |limiter, index| async move {
            limiter.query("api", index).hold().await.unwrap().release().await;
            true
        });
    });
    table.rows("`reserve` and `settle`", |row| {
        bench.on_new_server(row, under(window()), |limiter, index| async move {
            let receipt = limiter.query("api", index).cost(100).reserve().await.unwrap();
            receipt.settle(index % 100).await.is_ok()
        });
    });
    table.rows("just after a change of window", |row| {
        let reloaded = |url: &str| {
            let limiter = under(Rule::new(100_000_000, "2h"))(url);
            limiter.reload(Rules::builder().rule("api", window()).build().unwrap()).unwrap();
            limiter
        };
        bench.on_new_server(row, reloaded, check);
    });
    table.rows("from a pool", |row| {
        let pooled = |url: &str| {
            let pool = deadpool_redis::Config::from_url(url)
                .create_pool(Some(deadpool_redis::Runtime::Tokio1));
            limiter(window(), RedisStore::from_pool(pool.unwrap()))
        };
        bench.on_new_server(row, pooled, check);
    });
}
