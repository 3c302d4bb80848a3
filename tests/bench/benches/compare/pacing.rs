//! What the pacing layer costs as calls and hosts grow, and with a rule on a distant Redis.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use cpu_time::ProcessTime;
use futures_util::future::try_join_all;
use http::{Request, Response};
use tidegate::{Limiter, RedisStore, Rule, Rules, pacing::PacingLayer};
use tidegate_tests::{Redis, Relay};
use tokio::{runtime::Builder, sync::Barrier};
use tower::{Layer, ServiceExt, service_fn};

use crate::{
    Options,
    measure::medians,
    report::{Table, figure},
};

const FEW: usize = 10_000;
const MANY: usize = 40_000;
const ROUND_TRIP: Duration = Duration::from_millis(20);

/// Makes `calls` at once, spread over `hosts`. No host answers until each has a call in flight.
async fn call(pacing: PacingLayer, calls: usize, hosts: usize) {
    let barrier = std::sync::Arc::new(Barrier::new(hosts));
    let client = pacing.layer(service_fn(move |_| {
        let barrier = barrier.clone();
        async move {
            barrier.wait().await;
            tokio::task::yield_now().await;
            let response = Response::builder().header("x-ratelimit-remaining", MANY);
            Ok::<_, Infallible>(response.header("x-ratelimit-reset", 60).body(()).unwrap())
        }
    }));
    let calls = (0..calls).map(|call| {
        let request = Request::get(format!("http://{}.example/", call % hosts));
        tokio::spawn(client.clone().oneshot(request.body(()).unwrap()))
    });
    assert!(try_join_all(calls).await.unwrap().iter().all(Result::is_ok));
}

pub(crate) fn run(options: &Options) {
    let table = Table::start(options, "Pacing");
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    for (what, most_hosts) in [("hosts in flight", MANY), ("calls to one host", 1)] {
        table.rows(&format!("Pacing {MANY} {what}, each"), |row| {
            let cost = |calls: usize| {
                let cpu = ProcessTime::now();
                runtime.block_on(call(PacingLayer::new(), calls, calls.min(most_hosts)));
                cpu.elapsed().as_secs_f64() * 1e6 / calls as f64
            };
            let [many, few] = medians(options, [&mut || cost(MANY), &mut || cost(FEW)]);
            // A linear cost gives 1, less what a larger table loses to the processor's caches.
            row.versus("µs of CPU", many, &format!("{FEW} {what}"), few, None);
        });
    }
    table.rows("Pacing 300 calls under a rule on Redis, 20 ms away", |row| {
        let redis = Redis::start();
        let relay = Relay::to(redis.port, ROUND_TRIP);
        let store = runtime.block_on(RedisStore::connect(&relay.url("redis"))).unwrap();
        let rules = Rules::builder().rule("api", Rule::new(1_000_000, "1m")).build().unwrap();
        let limiter = Limiter::builder(rules).store(store).build();
        let mut round_trips = || {
            let started = Instant::now();
            runtime.block_on(call(PacingLayer::new().rule(&limiter, "api").unwrap(), 300, 1));
            started.elapsed().div_duration_f64(ROUND_TRIP)
        };
        row.alone(&figure(medians(options, [&mut round_trips])[0], "round trips"));
    });
}
