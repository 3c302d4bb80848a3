//! The real rate of waiters, on the real clock.

use std::{num::NonZeroU32, sync::Arc, time::Instant};

use cpu_time::ProcessTime;
use futures_util::future::try_join_all;
use tidegate::{GlobalLimiter, Limiter, Quota, Rule, Rules};
use tokio::runtime::Runtime;

use crate::{Options, measure::median, report::Table};

const WAITERS: u32 = 1_000;
const RATE: u32 = 500;

/// The rate that the waiters reach, and the processor time that they use in milliseconds.
fn pace<Waited: Future<Output = ()> + Send + 'static>(
    runtime: &Runtime,
    wait: impl Fn() -> Waited,
) -> [f64; 2] {
    let round = |_| {
        let (started, cpu) = (Instant::now(), ProcessTime::now());
        runtime.block_on(try_join_all((0..WAITERS).map(|_| runtime.spawn(wait())))).unwrap();
        let figures = (
            f64::from(WAITERS - 1) / started.elapsed().as_secs_f64(),
            cpu.elapsed().as_secs_f64() * 1e3,
        );
        // So that the next round's first waiter passes at once, as this one's did.
        std::thread::sleep(std::time::Duration::from_millis(20));
        figures
    };
    let (rates, cpu): (Vec<_>, Vec<_>) = (0..3).map(round).unzip();
    [median(rates), median(cpu)]
}

pub(crate) fn run(options: &Options) {
    let table = Table::start(options, "Waiting");
    let runtime = Runtime::new().unwrap();
    let beside_governor = |row: &crate::report::Row<'_>, [rate, cpu]: [f64; 2]| {
        let quota = governor::Quota::per_second(NonZeroU32::new(RATE).unwrap())
            .allow_burst(NonZeroU32::MIN);
        let peer = Arc::new(governor::RateLimiter::direct(quota));
        let [their_rate, their_cpu] = pace(&runtime, || {
            let peer = peer.clone();
            async move { peer.until_ready().await }
        });
        row.versus("/s", rate, "the rule", RATE.into(), None);
        row.versus("/s", rate, "governor's `until_ready`", their_rate, None);
        row.versus("ms of CPU", cpu, "governor's `until_ready`", their_cpu, None);
    };
    table.rows(&format!("{WAITERS} waiters at {RATE}/s, `GlobalLimiter`"), |row| {
        let limiter = Arc::new(GlobalLimiter::new(Quota::gcra(RATE, "1s").unwrap()));
        beside_governor(
            row,
            pace(&runtime, || {
                let limiter = limiter.clone();
                async move { assert!(limiter.wait().await.is_ok()) }
            }),
        );
    });
    table.rows(&format!("{WAITERS} waiters at {RATE}/s, `Limiter`"), |row| {
        let limiter =
            Limiter::new(Rules::builder().rule("api", Rule::gcra(RATE, "1s")).build().unwrap());
        beside_governor(
            row,
            pace(&runtime, || {
                let limiter = limiter.clone();
                async move { assert!(limiter.wait("api", ()).await.is_ok()) }
            }),
        );
    });
}
