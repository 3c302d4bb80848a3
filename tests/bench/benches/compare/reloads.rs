//! What overrides and reloads cost.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use axum::body::Body;
use http::{HeaderValue, Request};
use tidegate::{Algorithm, KeyBy, Limiter, Rule, Rules, Terms};

use crate::{
    Options, heap,
    layer::{Bench, PLENTY, one_rule, ours, request},
    measure::{Load, address, at_once, medians},
    report::{Table, figure},
};

const OVERRIDES: u32 = 100_000;

fn tenant(index: u32) -> String {
    format!("tenant-{index}")
}

fn with_overrides(count: u32, limit: u32) -> Rule {
    let terms = |index| Terms::new().limit(limit + index % 100);
    let rule = Rule::new(PLENTY, "1h").key(KeyBy::header("x-tenant"));
    (0..count).fold(rule, |rule, index| rule.override_key(tenant(index), terms(index)))
}

pub(crate) fn run(options: &Options) {
    let table = Table::start(options, "Overrides and reloads");
    let load = Load { checks: options.checks / 40, ..Load::hits(options, options.keys) };
    for (name, first) in [("its key has one", 0), ("its key has none", OVERRIDES)] {
        table.rows(&format!("{OVERRIDES} overrides, added to a request: {name}"), |row| {
            let name = |index| HeaderValue::try_from(tenant(first + index)).unwrap();
            let names = Vec::from_iter((0..load.keys).map(name));
            let keyed = |index: u32| -> Request<Body> {
                let mut request = request(address(index));
                request.headers_mut().insert("x-tenant", names[index as usize].clone());
                request
            };
            let routers = [OVERRIDES, 0].map(|count| ours(one_rule(with_overrides(count, PLENTY))));
            let [with, without] = Bench { options, load, request: &keyed }.time(routers);
            row.alone(&figure(with - without, "ns"));
        });
    }
    table.rows(&format!("{OVERRIDES} overrides: building the rules and reloading"), |row| {
        let (limiter, mut limit) = (Limiter::new(Rules::default()), PLENTY);
        let mut reload = || {
            let started = Instant::now();
            limit += 1;
            limiter.reload(one_rule(with_overrides(OVERRIDES, limit)).build().unwrap()).unwrap();
            started.elapsed().as_secs_f64() * 1e3
        };
        row.alone(&figure(medians(options, [&mut reload])[0], "ms"));
    });
    table.rows(&format!("{OVERRIDES} overrides: reading them from a rules file"), |row| {
        let entries =
            (0..OVERRIDES).map(|index| format!("{{ key = '{}', limit = 500 }},\n", tenant(index)));
        let file = format!(
            "[rules.api]\nlimit = 100\nwindow = '1m'\noverrides = [\n{}]",
            String::from_iter(entries)
        );
        let mut read = || {
            let started = Instant::now();
            Rules::from_toml(&file).unwrap();
            started.elapsed().as_secs_f64() * 1e3
        };
        row.alone(&figure(medians(options, [&mut read])[0], "ms"));
    });
    table.rows("8 threads under 1,000 reloads a second", |row| row.alone(&churn(options)));
}

/// Reloads that change the algorithm and the window, while 8 threads check.
fn churn(options: &Options) -> String {
    let rules = |turn: usize| {
        let rule =
            Rule::of(Algorithm::ALL[turn % 5], 100 + turn as u32 % 7, ["1h", "2h"][turn % 2]);
        one_rule(rule).rule(format!("passing-{}", turn % 50), Rule::new(1, "1s")).build().unwrap()
    };
    let (limiter, checks, is_over) =
        (Limiter::new(rules(0)), AtomicU64::new(0), AtomicBool::new(false));
    let (reloads, mut held) = ((5_000.0 * options.seconds) as usize, Vec::new());
    heap::start();
    let started = Instant::now();
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    let _ = at_once(limiter.check("default", fastrand::u32(..1_000))).unwrap();
                    checks.fetch_add(1, Relaxed);
                }
            });
        }
        for turn in 1..=reloads {
            std::thread::sleep(
                Duration::from_millis(turn as u64).saturating_sub(started.elapsed()),
            );
            limiter.reload(rules(turn)).unwrap();
            held.extend(turn.is_multiple_of(reloads / 5).then(heap::held));
        }
        is_over.store(true, Relaxed);
    });
    heap::stop();
    let rate = |count: f64| figure(count / started.elapsed().as_secs_f64(), "/s");
    let heap = Vec::from_iter(held.iter().map(|bytes| format!("{:.2}", bytes / 1e6))).join(", ");
    let (checks, reloads) = (rate(checks.into_inner() as f64), rate(reloads as f64));
    format!("checks {checks}, reloads {reloads}, no error; heap after each fifth {heap} MB")
}
