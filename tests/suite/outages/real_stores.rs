//! Budgets and permits on Redis and Postgres, across a delayed link that pauses and breaks.

use std::time::Duration;

use axum::{Router, routing::get};
use futures_util::future::{join, join_all};
use tidegate::{
    Limiter, LimiterBuilder, OnStoreError, Period, PostgresStore, RateLimitLayer, RedisStore, Rule,
};
use tidegate_tests::{Postgres, Redis, Relay};
use tokio::{net::TcpListener, sync::oneshot, time::sleep};

use crate::support::{PATIENT, api, http_client};

const MILLI: Duration = Duration::from_millis(1);
const RESERVED: u32 = 100;

enum Server {
    Redis(Redis),
    Postgres(Postgres),
}

impl Server {
    fn port(&self) -> u16 {
        match self {
            Self::Redis(redis) => redis.port,
            Self::Postgres(postgres) => postgres.port,
        }
    }

    /// A process that reaches the server at `port`, and has connected.
    async fn process(&self, port: u16, rule: Rule) -> LimiterBuilder {
        let builder = Limiter::builder(api(rule).build().unwrap());
        match self {
            Self::Redis(_) => builder
                .store(RedisStore::connect(&format!("redis://127.0.0.1:{port}")).await.unwrap()),
            Self::Postgres(it) => {
                builder.store(PostgresStore::connect(&it.url_through(port)).await.unwrap())
            }
        }
    }

    async fn used(&self, rule: Rule, key: impl tidegate::ToKey) -> u64 {
        let auditor = self.process(self.port(), rule.on_store_error(OnStoreError::Deny)).await;
        auditor.deadline(PATIENT).build().peek("api", key).await.unwrap().used()
    }
}

fn servers() -> [Server; 2] {
    [Server::Redis(Redis::start()), Server::Postgres(Postgres::start())]
}

async fn flush(limiter: &Limiter) {
    let flushing = async { while limiter.flush().await.is_err() {} };
    tokio::time::timeout(3 * PATIENT, flushing).await.unwrap();
}

/// Two processes reserve and settle a monthly budget in an open loop, while `mishap` runs. Gives
/// how far the store is from their books, and the unanswered calls.
async fn bill(server: &Server, key: &'static str, mishap: impl AsyncFnOnce(&Relay)) -> (u64, u64) {
    let rule = || Rule::calendar(1_000_000, Period::Month);
    let relay = Relay::to(server.port(), 5 * MILLI);
    let start = async |()| server.process(relay.port, rule()).await.deadline(250 * MILLI).build();
    let processes = join_all([(); 2].map(start)).await;
    let request = async |number: u32| {
        sleep(number * 20 * MILLI).await;
        let query = processes[number as usize % 2].query("api", key);
        let receipt = query.cost(RESERVED).reserve().await.unwrap();
        sleep(100 * MILLI).await;
        let actual = number * 37 % (2 * RESERVED);
        receipt.settle(actual).await.unwrap();
        u64::from(actual)
    };
    let billed: u64 = join(join_all((0..160).map(request)), mishap(&relay)).await.0.iter().sum();
    join_all(processes.iter().map(flush)).await;
    let unanswered = processes.iter().map(|it| it.store_health().unwrap().unanswered).sum();
    (server.used(rule(), key).await.abs_diff(billed), unanswered)
}

#[tokio::test]
#[ignore = "needs redis-server and postgres: run tests/run.sh"]
async fn a_monthly_budget_is_exact_after_a_pause_and_a_killed_connection() {
    let pause = async |relay: &Relay| {
        sleep(500 * MILLI).await;
        relay.pause();
        sleep(2_000 * MILLI).await;
        relay.resume();
    };
    let kill = async |relay: &Relay| {
        sleep(1_003 * MILLI).await;
        relay.cut();
    };
    for server in servers() {
        let (paused, killed) =
            join(bill(&server, "paused", pause), bill(&server, "killed", kill)).await;
        for (error, unanswered) in [paused, killed] {
            assert!(
                error <= unanswered * u64::from(RESERVED),
                "off by {error}; {unanswered} unanswered"
            );
        }
        assert!(matches!(server, Server::Postgres(_)) || paused == (0, 0), "{paused:?}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server and postgres: run tests/run.sh"]
async fn a_pause_leaves_no_permit_taken() {
    for server in servers() {
        let relay = Relay::to(server.port(), 5 * MILLI);
        let limiter =
            server.process(relay.port, Rule::in_flight(2)).await.deadline(250 * MILLI).build();
        let worker = async |client: u32| {
            for _ in 0..12 {
                let _permit = limiter.query("api", client / 2).hold().await;
                sleep(50 * MILLI).await;
            }
        };
        let pause = async {
            sleep(200 * MILLI).await;
            relay.pause();
            sleep(400 * MILLI).await;
            relay.resume();
        };
        join(join_all((0..40).map(worker)), pause).await;
        flush(&limiter).await;
        let taken =
            join_all((0..4).map(|client| server.used(Rule::in_flight(2), client * 5_u32))).await;
        assert_eq!((taken, limiter.store_health().unwrap().unanswered), (vec![0; 4], 0));
    }
}

#[test]
#[ignore = "needs redis-server: run tests/run.sh"]
fn a_graceful_shutdown_leaves_no_permit_taken() {
    let (server, rule) =
        (Server::Redis(Redis::start()), || Rule::in_flight(9).key(tidegate::KeyBy::global()));
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let relay = runtime().block_on(async { Relay::to(server.port(), 20 * MILLI) });
    for path in ["/text", "/empty"] {
        // The runtime ends with the server, as when `main` returns.
        runtime().block_on(async {
            let limiter = server.process(relay.port, rule()).await.deadline(PATIENT).build();
            let app = Router::new().route("/text", get("ok")).route("/empty", get(()));
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("http://{}{path}", listener.local_addr().unwrap());
            let (stop, stopped) = oneshot::channel::<()>();
            let serving = axum::serve(listener, app.layer(RateLimitLayer::new(limiter)))
                .with_graceful_shutdown(async { _ = stopped.await });
            let client = async {
                let response = http_client().get(url).send().await.unwrap();
                assert_eq!(response.status(), 200);
                response.text().await.unwrap();
                drop(stop);
            };
            join(serving.into_future(), client).await.0.unwrap();
        });
        assert_eq!(runtime().block_on(server.used(rule(), ())), 0, "{path}");
    }
}
