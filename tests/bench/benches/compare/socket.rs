//! A real server on one thread, under `wrk` on another.

use std::{net::SocketAddr, process::Command};

use axum::{Router, serve::ListenerExt};
use tidegate::{Algorithm, RateLimitLayer, RedisStore, Rule};
use tidegate_tests::Redis;
use tokio::runtime::{Builder, Runtime};

use crate::{
    Options,
    layer::{PATH, bare, one_rule, ours, tower_governor},
    measure::medians,
    redis::limiter,
    report::Table,
};

const PLENTY: u32 = 1_000_000_000;

/// Serves `app`, and returns a round that gives its requests a second.
fn served(runtime: &Runtime, options: &Options, passes: bool, app: Router) -> impl FnMut() -> f64 {
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}{PATH}", listener.local_addr().unwrap());
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    runtime.spawn(async {
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
    });
    let duration = format!("-d{}s", options.seconds.ceil());
    move || {
        let report = Command::new("wrk")
            .args(["-t1", "-c64", &duration, &url])
            .output()
            .expect("wrk is installed");
        let report = String::from_utf8(report.stdout).unwrap();
        assert_eq!(!report.contains("Non-2xx"), passes, "{report}");
        report
            .lines()
            .find_map(|line| line.strip_prefix("Requests/sec:")?.trim().parse().ok())
            .unwrap()
    }
}

pub(crate) fn run(options: &Options) {
    let table = Table::start(options, "Over a socket");
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let serve = |passes, app| served(&runtime, options, passes, app);
    table.rows("the default layer", |row| {
        let layered = ours(one_rule(Rule::new(PLENTY, "1h")));
        let thrice = Options { rounds: 3 * options.rounds, ..options.clone() };
        let [ours, unprotected, peer] = medians(
            &thrice,
            [
                &mut serve(true, layered),
                &mut serve(true, bare()),
                &mut serve(true, tower_governor(PLENTY)),
            ],
        );
        row.versus("/s", ours, "no limiter", unprotected, None);
        row.versus("/s", ours, "tower_governor, 2 headers", peer, None);
    });
    table.rows("refusing", |row| {
        let layered = ours(one_rule(Rule::of(Algorithm::SlidingLog, 1, "366d")));
        let [ours, peer] =
            medians(options, [&mut serve(false, layered), &mut serve(false, tower_governor(1))]);
        row.versus("/s", ours, "tower_governor", peer, None);
    });
    table.rows("the layer on Redis", |row| {
        let redis = Redis::start();
        let limiter =
            limiter(Rule::new(PLENTY, "1h"), RedisStore::connect_lazy(&redis.url()).unwrap());
        let [ours, unprotected] = medians(
            options,
            [
                &mut serve(true, bare().layer(RateLimitLayer::new(limiter))),
                &mut serve(true, bare()),
            ],
        );
        row.versus("/s", ours, "no limiter", unprotected, None);
    });
}
