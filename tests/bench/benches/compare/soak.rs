//! Key churn and Redis restarts for minutes on end: memory must stay flat and limits must hold.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use tidegate::{Decision, Limiter, RedisStore, Rule, Rules};
use tidegate_tests::Redis;
use tokio::runtime::Runtime;

use crate::{Options, heap, report::figure};

const LIMIT: u32 = 30;
const CALLERS: u32 = 32;
const RESTART_EVERY: Duration = Duration::from_secs(30);
const OUTAGE: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Tally {
    decisions: u64,
    degraded: u64,
    errors: u64,
    /// For each greedy client and each place that counts: its current window, and what that admitted.
    windows: HashMap<(u32, &'static str), (SystemTime, u32)>,
    most_admitted: u32,
}

impl Tally {
    fn note(
        &mut self,
        store: &'static str,
        greedy: Option<u32>,
        decision: Result<Decision, tidegate::Error>,
    ) {
        self.decisions += 1;
        let Ok(decision) = decision.map_err(|_| self.errors += 1) else { return };
        self.degraded += u64::from(decision.is_degraded());
        if let (Some(client), true) = (greedy, decision.is_allowed()) {
            let place = if decision.is_degraded() { "fallback" } else { store };
            let window = self.windows.entry((client, place)).or_insert((decision.reset(), 0));
            *window =
                (decision.reset(), if window.0 == decision.reset() { window.1 + 1 } else { 1 });
            self.most_admitted = self.most_admitted.max(window.1);
        }
    }
}

pub(crate) fn run(options: &Options) {
    // With its log of writes, Redis keeps its counters through a kill.
    let mut redis = Redis::with_config("appendonly yes\nauto-aof-rewrite-min-size 8mb");
    let rules = Rules::builder()
        .rule("greedy", Rule::fixed_window(LIMIT, "10s"))
        .rule("churn", Rule::new(1, "5s").max_keys(20_000).block_for("2s"))
        .build()
        .unwrap();
    heap::start();
    let shared = Limiter::builder(rules.clone())
        .store(RedisStore::connect_lazy(&redis.url()).unwrap())
        .build();
    let limiters = [("memory", Limiter::new(rules)), ("Redis", shared)];
    let (runtime, tally) = (Runtime::new().unwrap(), Arc::new(Mutex::new(Tally::default())));
    let ends = Instant::now() + Duration::from_secs(60 * options.minutes);
    for caller in 0..CALLERS {
        let (limiters, tally) = (limiters.clone(), tally.clone());
        runtime.spawn(async move {
            while Instant::now() < ends {
                let newcomer = fastrand::u64(..);
                for (store, limiter) in &limiters {
                    for greedy in [Some(caller), None, None] {
                        let decision = match greedy {
                            Some(client) => limiter.check("greedy", client).await,
                            None => limiter.check("churn", newcomer).await,
                        };
                        tally.lock().unwrap().note(store, greedy, decision);
                    }
                }
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        });
    }

    println!(
        "\n### Soak\n\n| Restarts | Decisions | Degraded | Errors | Most admitted of {LIMIT} | Heap | Keys in Redis |\n|--:|--:|--:|--:|--:|--:|--:|"
    );
    let mut heaps = Vec::new();
    while Instant::now() + RESTART_EVERY / 2 < ends {
        std::thread::sleep(RESTART_EVERY / 3);
        redis.process.kill();
        std::thread::sleep(OUTAGE);
        redis.restart();
        std::thread::sleep(RESTART_EVERY * 2 / 3 - OUTAGE);
        heaps.push(heap::held() / 1e6);
        let (heap, keys) = (figure(heap::held() / 1e6, "MB"), redis.run::<u64>("DBSIZE"));
        let Tally { decisions, degraded, errors, most_admitted, .. } = *tally.lock().unwrap();
        println!(
            "| {} | {decisions} | {degraded} | {errors} | {most_admitted} | {heap} | {keys} |",
            heaps.len()
        );
        assert_eq!(most_admitted, LIMIT, "the most that a window admitted");
    }
    let (early, late) = heaps.split_at(heaps.len() / 2);
    let most = |heaps: &[f64]| heaps.iter().copied().fold(0.0, f64::max);
    assert!(most(late) <= 1.15 * most(early), "the heap grew");
}
