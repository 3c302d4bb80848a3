//! The REST store on a local front, and the Durable Object in `workerd`.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
};

use tidegate::{Algorithm, VercelKvStore};
use tidegate_tests::{RestFront, TOKEN, Workerd, repository};
use tokio::runtime::{Builder, Runtime};

use crate::{
    Options,
    keyed::TARGETED,
    measure::{median, medians},
    redis::{Callers, check, limiter, plenty},
    report::Table,
};

const REST_CALLERS: Callers = Callers { count: 64, keys: 100_000, passes: true };

/// One thread, as Node has.
fn one_thread() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Decisions a second and billed commands a decision, of Upstash's own limiter.
fn upstash(front: &RestFront, options: &Options, algorithm: Algorithm) -> [f64; 2] {
    let mut node = Command::new("node")
        .args(["upstash-bench.js", &front.url, TOKEN, algorithm.name()])
        .args([
            REST_CALLERS.count.to_string(),
            REST_CALLERS.keys.to_string(),
            options.seconds.to_string(),
        ])
        .current_dir(repository().join("tests/node"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(node.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().as_deref(), Some("warm"), "run tests/run.sh first");
    let before = front.billed_commands();
    writeln!(node.stdin.take().unwrap()).unwrap();
    let figures: Vec<f64> =
        lines.next().unwrap().split(' ').map(|word| word.parse().unwrap()).collect();
    node.wait().unwrap();
    [figures[0] / figures[1], (front.billed_commands() - before) as f64 / figures[0]]
}

pub(crate) fn run(options: &Options) {
    let table = Table::start(options, "Serverless");
    for algorithm in TARGETED {
        table.rows(&format!("{algorithm}: REST, {} callers", REST_CALLERS.count), |row| {
            let (front, runtime) = (RestFront::start(), one_thread());
            let limiter =
                limiter(plenty(algorithm), VercelKvStore::new(&front.url, TOKEN).unwrap());
            let round = |_| {
                let (before, limiter) = (front.billed_commands(), limiter.clone());
                let ours = REST_CALLERS
                    .run(&runtime, options, &[], move |index| check(limiter.clone(), index));
                let billed = (front.billed_commands() - before) as f64 / ours.decisions as f64;
                let [their_rate, their_billed] = upstash(&front, options, algorithm);
                [ours.per_second, their_rate, billed, their_billed]
            };
            let rounds: Vec<[f64; 4]> = (0..options.rounds.max(1)).map(round).collect();
            let figure = |place: usize| median(rounds.iter().map(|round| round[place]).collect());
            row.versus("/s", figure(0), "@upstash/ratelimit", figure(1), Some(3.0));
            row.versus("billed commands", figure(2), "@upstash/ratelimit", figure(3), None);
        });
    }
    for count in [1, 32] {
        table.rows(&format!("one Durable Object, {count} caller(s)"), |row| {
            let objects = [("LIMITS", "RateLimitObject"), ("BARE", "BareCounter")];
            let (workerd, runtime) = (Workerd::start("tests/worker", &objects, &[]), one_thread());
            let client = reqwest::Client::builder().no_proxy().build().unwrap();
            let rate = |path: &str| {
                let (client, url) = (client.clone(), format!("{}{path}", workerd.url));
                let get = move |_| {
                    let sent = client.get(&url).send();
                    async {
                        sent.await
                            .unwrap()
                            .error_for_status()
                            .unwrap()
                            .text()
                            .await
                            .is_ok_and(|text| !text.contains("false"))
                    }
                };
                Callers { count, keys: 1, passes: true }.run(&runtime, options, &[], get).per_second
            };
            let [ours, bare] = medians(
                options,
                [&mut || rate("/durable/check/plenty/a"), &mut || rate("/bare/a")],
            );
            row.versus("/s", ours, "a bare SQLite counter object", bare, None);
        });
    }
}
