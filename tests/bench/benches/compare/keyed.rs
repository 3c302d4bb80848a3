//! The synchronous limiters and `Limiter::check`, in memory.

use std::{
    hash::Hash,
    hint::black_box,
    net::{IpAddr, Ipv6Addr},
    num::NonZeroU32,
    ops::Range,
    time::{Duration, Instant},
};

use governor::{RateLimiter, clock::DefaultClock, middleware::StateInformationMiddleware};
use tidegate::{
    Algorithm, GlobalLimiter, KeyedLimiter, Limiter, ManualClock, Quota, Rule, Rules, WhenFull,
};

use crate::{
    Options, heap,
    measure::{Load, address, at_once, medians, time_each},
    report::{Row, Table, figure},
};

/// More than any key spends in a run.
const PLENTY: u32 = 4_000_000_000;
/// The algorithms that the targets hold for.
pub(crate) const TARGETED: [Algorithm; 2] = [Algorithm::SlidingWindow, Algorithm::TokenBucket];

type FoldMap<K> = dashmap::DashMap<K, governor::state::InMemoryState, foldhash::fast::RandomState>;

fn plenty(algorithm: Algorithm) -> Quota {
    match algorithm {
        Algorithm::SlidingLog => Quota::sliding_log(10_000, "1ms").unwrap(),
        // Slow to drain, so that every key stays in use.
        Algorithm::TokenBucket => {
            Quota::token_bucket(50_000, "1h").unwrap().capacity(PLENTY).unwrap()
        }
        Algorithm::Gcra => Quota::gcra(50_000, "1h").unwrap().burst(PLENTY).unwrap(),
        _ => Quota::of(algorithm, PLENTY, "1h").unwrap(),
    }
}

pub(crate) fn governor_quota(per_hour: u32, burst: u32) -> governor::Quota {
    governor::Quota::per_hour(NonZeroU32::new(per_hour).unwrap())
        .allow_burst(NonZeroU32::new(burst).unwrap())
}

fn governor_plenty() -> governor::Quota {
    governor_quota(50_000, PLENTY)
}

fn ours<K: Hash + Eq>(quota: Quota, keys: u32) -> KeyedLimiter<K> {
    KeyedLimiter::builder(quota).max_keys(1_000_000.max(keys as usize)).build()
}

fn with_foldhash<K: Hash + Eq + Clone>(
    quota: governor::Quota,
) -> RateLimiter<K, FoldMap<K>, DefaultClock> {
    RateLimiter::new(quota, FoldMap::default(), DefaultClock::default())
}

/// Distinct for each index, at any `length` from 8 up.
fn text_key(index: u32, length: usize) -> String {
    format!("{:0>length$x}", index.wrapping_mul(0x9e37_79b9))
}

/// Warms up with every key once, and returns the timed round.
fn warmed(load: Load, check: impl Fn(u32) -> bool + Sync) -> impl FnMut() -> f64 {
    (0..load.keys).for_each(|index| _ = check(index));
    move || load.time(&check)
}

/// Ours beside governor with its default hasher and with foldhash.
fn keyed<K: Hash + Eq + Clone + Send + Sync, R: std::borrow::Borrow<K>>(
    row: &Row<'_>,
    options: &Options,
    load: Load,
    (quota, theirs): (Quota, governor::Quota),
    target: Option<f64>,
    key: impl Fn(u32) -> R + Sync,
) {
    let (limiter, default, folded) =
        (ours::<K>(quota, load.keys), RateLimiter::keyed(theirs), with_foldhash(theirs));
    let [ours, default, folded] = medians(
        options,
        [
            &mut warmed(load, |index| {
                limiter.check(key(index).borrow()).is_ok_and(|outcome| outcome.is_allowed())
            }),
            &mut warmed(load, |index| default.check_key(key(index).borrow()).is_ok()),
            &mut warmed(load, |index| folded.check_key(key(index).borrow()).is_ok()),
        ],
    );
    row.versus("ns", ours, "governor", default, target);
    row.versus("ns", ours, "governor with foldhash", folded, None);
}

pub(crate) fn run(options: &Options) {
    let table = Table::start(options, "In memory");
    let Options { keys, large, threads, .. } = *options;
    let small = Load::hits(options, keys);
    for algorithm in TARGETED {
        let quotas = (plenty(algorithm), governor_plenty());
        let addresses = [
            (format!("{keys} addresses"), small),
            (format!("{large} addresses"), Load::hits(options, large)),
            (format!("{keys} addresses, {threads} threads"), Load { threads, ..small }),
        ];
        for (name, load) in addresses {
            table.rows(&format!("{algorithm}: {name}"), |row| {
                keyed::<IpAddr, _>(row, options, load, quotas, Some(2.0), address)
            });
        }
        table.rows(&format!("{algorithm}: {keys} text keys of 32 bytes"), |row| {
            let texts: Vec<String> = (0..keys).map(|index| text_key(index, 32)).collect();
            keyed::<String, _>(row, options, small, quotas, Some(2.0), |index| {
                &texts[index as usize]
            });
        });
        for threads in [1, threads] {
            table.rows(&format!("{algorithm}: global, {threads} thread(s)"), |row| {
                let (load, limiter) = (Load { threads, ..small }, GlobalLimiter::new(quotas.0));
                let peer = RateLimiter::direct(quotas.1);
                let [ours, theirs] = medians(
                    options,
                    [&mut || load.time(|_| limiter.check().is_allowed()), &mut || {
                        load.time(|_| peer.check().is_ok())
                    }],
                );
                row.versus("ns", ours, "governor", theirs, None);
            });
        }
        growth(&table, options, algorithm);
    }
    short_logs(&table, options);
    heap_by_size(&Table::start(options, "Heap for each key"), options);
    heap_of_rules_and_records(&Table::start(options, "Heap of rules and records"), options);
    untuned(&Table::start(options, "In memory, other inputs"), options);
}

fn growth(table: &Table<'_>, options: &Options, algorithm: Algorithm) {
    let Options { large, huge, .. } = *options;
    // Slow enough that no key is spent, and so dropped, during the run.
    let quota = Quota::of(algorithm, 30, "30d").unwrap();
    table.rows(&format!("{algorithm}: heap for each of {large} text keys"), |row| {
        heap_per_key(row, quota, large, 1, |index| text_key(index, 32));
    });
    table.rows(&format!("{algorithm}: longest call on the way to {huge} keys"), |row| {
        let longest = |check: &dyn Fn(IpAddr)| {
            let timed = |index| {
                let started = Instant::now();
                check(address(index));
                started.elapsed()
            };
            (0..huge).map(timed).max().unwrap_or_default().as_secs_f64() * 1e3
        };
        let [ours, theirs] = medians(
            &Options { rounds: 3, ..options.clone() },
            [
                &mut || {
                    let limiter = ours::<IpAddr>(quota, huge);
                    longest(&|key| _ = black_box(limiter.check(&key)))
                },
                &mut || {
                    let peer = RateLimiter::keyed(governor_plenty());
                    longest(&|key| _ = black_box(peer.check_key(&key)))
                },
            ],
        );
        row.versus("ms", ours, "governor", theirs, None);
    });
}

/// The default algorithm for a limit of 20, with a window in which no hit leaves during the run.
fn short_logs(table: &Table<'_>, options: &Options) {
    let keys = options.keys;
    let (quota, theirs) = (Quota::new(20, "1h").unwrap(), governor_quota(20, 20));
    for (name, hits, target) in
        [("half full", 5..15, Some(1.25)), ("from empty to full", 0..20, None)]
    {
        table.rows(&format!("sliding-log: {keys} addresses, {name}"), |row| {
            let [ours, theirs] = medians(
                options,
                [
                    &mut filling(options, hits.clone(), || {
                        let limiter = ours::<IpAddr>(quota, keys);
                        move |key| limiter.check(&key).is_ok_and(|outcome| outcome.is_allowed())
                    }),
                    &mut filling(options, hits.clone(), || {
                        let peer = RateLimiter::keyed(theirs);
                        move |key| peer.check_key(&key).is_ok()
                    }),
                ],
            );
            row.versus("ns", ours, "governor", theirs, target);
        });
    }
    table.rows(&format!("sliding-log: {keys} addresses, half full, reading every field"), |row| {
        let [ours, theirs] = medians(
            options,
            [
                &mut filling(options, 5..15, || {
                    let limiter = ours::<IpAddr>(quota, keys);
                    move |key| black_box(limiter.check(&key).unwrap()).is_allowed()
                }),
                &mut filling(options, 5..15, || {
                    let peer =
                        RateLimiter::keyed(theirs).with_middleware::<StateInformationMiddleware>();
                    move |key| {
                        black_box(
                            peer.check_key(&key).map(|state| state.remaining_burst_capacity()),
                        )
                        .is_ok()
                    }
                }),
            ],
        );
        row.versus("ns", ours, "governor, remaining only", theirs, None);
    });
    table.rows(&format!("sliding-log: {keys} addresses, full and refusing"), |row| {
        let load = Load { passes: false, ..Load::hits(options, keys) };
        let (limiter, peer) = (ours::<IpAddr>(quota, keys), RateLimiter::keyed(theirs));
        for key in (0..20 * keys).map(|index| address(index % keys)) {
            assert!(limiter.check(&key).unwrap().is_allowed() && peer.check_key(&key).is_ok());
        }
        let [ours, theirs] = medians(
            options,
            [
                &mut warmed(load, |index| {
                    limiter.check(&address(index)).is_ok_and(|outcome| outcome.is_allowed())
                }),
                &mut warmed(load, |index| peer.check_key(&address(index)).is_ok()),
            ],
        );
        row.versus("ns", ours, "governor", theirs, None);
    });
}

/// A round that takes each key of new limiters from `hits.start` hits to `hits.end`, in random order.
pub(crate) fn filling<Check: Fn(IpAddr) -> bool>(
    options: &Options,
    hits: Range<u32>,
    new_limiter: impl Fn() -> Check,
) -> impl FnMut() -> f64 {
    let keys = options.keys;
    let mut order: Vec<u32> = (hits.start * keys..hits.end * keys).map(|hit| hit % keys).collect();
    fastrand::shuffle(&mut order);
    let load = Load { checks: order.len() as u32, ..Load::hits(options, keys) };
    let limiters = options.checks.div_ceil(load.checks);
    move || {
        let time_one = |_| {
            let check = new_limiter();
            assert!((0..hits.start * keys).all(|hit| check(address(hit % keys))));
            let mut order = order.iter();
            load.time_here(|_| order.next().is_some_and(|&index| check(address(index))))
        };
        (0..limiters).map(time_one).sum::<f64>() / f64::from(limiters)
    }
}

/// Both tables grow in steps, so one size can flatter either. governor's doubles at 917,504 keys.
fn heap_by_size(table: &Table<'_>, options: &Options) {
    let (counter, log) = (Quota::new(30, "30d").unwrap(), Quota::new(10, "30d").unwrap());
    for percent in [1, 10, 30, 50, 70, 90, 100, 150] {
        let keys = (options.large / 100 * percent).max(1);
        table.rows(&format!("sliding-window: heap for each of {keys} addresses"), |row| {
            heap_per_key(row, counter, keys, 1, address);
        });
    }
    for keys in [options.large / 10 * 9, options.large] {
        for hits in [1, 2, 5, 10] {
            let name = format!("sliding-log, {hits} of 10 hits: heap for each of {keys} addresses");
            table.rows(&name, |row| heap_per_key(row, log, keys, hits, address));
        }
    }
}

/// The sizes that docs/stores.md gives.
fn heap_of_rules_and_records(table: &Table<'_>, options: &Options) {
    // A limiter of `rules` rules, in each of which `keys` keys have had `hits` hits.
    let heap = |rule: &Rule, rules: u32, keys: u32, hits: u32| {
        let names = Vec::from_iter((0..rules).map(|index| format!("r{index}")));
        heap::of(|| {
            let add = |rules: tidegate::RulesBuilder, name| rules.rule(name, rule.clone());
            let limiter = Limiter::new(names.iter().fold(Rules::builder(), add).build().unwrap());
            for name in &names {
                (0..keys * hits).for_each(|hit| _ = at_once(limiter.check(name, hit % keys)));
            }
            limiter
        })
    };
    let keys = options.large / 10;
    for (name, rule, [rules, keys, hits]) in [
        ("a rule with no key", Rule::new(100, "30d"), [1_000, 0, 0]),
        ("a rule with one key", Rule::new(100, "30d"), [1_000, 1, 1]),
        ("a full log of 20", Rule::new(20, "30d"), [1, keys, 20]),
        ("a full log of 20 with a penalty", Rule::new(20, "30d").block_for("1h"), [1, keys, 21]),
    ] {
        table.rows(&format!("heap for {name}"), |row| {
            row.alone(&figure(heap(&rule, rules, keys, hits) / f64::from(rules.max(keys)), "B"));
        });
    }
}

fn heap_per_key<K: Hash + Eq + Clone>(
    row: &Row<'_>,
    quota: Quota,
    keys: u32,
    hits: u32,
    key: impl Fn(u32) -> K,
) {
    let ours = heap::of(|| {
        let limiter = ours::<K>(quota, keys);
        (0..keys * hits).for_each(|hit| _ = limiter.check(&key(hit % keys)));
        assert_eq!(limiter.key_count(), keys as usize);
        limiter
    });
    let theirs = heap::of(|| {
        let peer = RateLimiter::keyed(governor_plenty());
        (0..keys).for_each(|index| _ = peer.check_key(&key(index)));
        peer
    });
    let (ours, theirs) = (ours / f64::from(keys), theirs / f64::from(keys));
    row.versus("B", ours, "governor", theirs, None);
    // Small tables are kept sparse, for speed.
    if hits <= 2 && keys >= 500_000 {
        row.at_most("B", ours, 40.0);
    }
}

fn untuned(table: &Table<'_>, options: &Options) {
    let Options { keys, large, huge, threads, .. } = *options;
    let small = Load::hits(options, keys);
    let window = (plenty(Algorithm::SlidingWindow), governor_plenty());
    let addresses = |name: &str, load: Load, quotas| {
        table.rows(name, |row| keyed::<IpAddr, _>(row, options, load, quotas, None, address));
    };
    for algorithm in [Algorithm::FixedWindow, Algorithm::SlidingLog, Algorithm::Gcra] {
        addresses(&format!("{algorithm}: {keys} addresses"), small, (plenty(algorithm), window.1));
    }
    for algorithm in [Algorithm::SlidingWindow, Algorithm::SlidingLog, Algorithm::TokenBucket] {
        let quotas = (Quota::of(algorithm, 1, "366d").unwrap(), governor_quota(1, 1));
        addresses(&format!("{algorithm}: refusals"), Load { passes: false, ..small }, quotas);
    }
    let light = (Quota::token_bucket(1_000_000_000, "1s").unwrap(), governor_quota(PLENTY, PLENTY));
    addresses("token-bucket: clients far below their limit", small, light);
    addresses("one address", Load::hits(options, 1), window);
    addresses(
        &format!("one address, {threads} threads"),
        Load { threads, ..Load::hits(options, 1) },
        window,
    );
    addresses(&format!("{} addresses", large / 10), Load::hits(options, large / 10), window);
    addresses(&format!("{huge} addresses"), Load::hits(options, huge), window);
    table.rows(&format!("{large} addresses, skewed"), |row| {
        // Half of all checks go to the first 0.4% of the keys.
        let skewed = |index: u32| {
            address(((f64::from(index) / f64::from(large)).powi(8) * f64::from(large)) as u32)
        };
        keyed::<IpAddr, _>(row, options, Load::hits(options, large), window, None, skewed);
    });
    table.rows(&format!("{keys} IPv6 addresses"), |row| {
        let v6 = |index: u32| {
            IpAddr::from(Ipv6Addr::from(0x2001_0db8 << 96 | u128::from(index) << 72 | 1))
        };
        keyed::<IpAddr, _>(row, options, small, window, None, v6);
    });
    table.rows("1000 text keys of 4 KiB", |row| {
        let texts: Vec<String> = (0..1_000).map(|index| text_key(index, 4_096)).collect();
        let load = Load { checks: options.checks / 20, ..Load::hits(options, 1_000) };
        keyed::<String, _>(row, options, load, window, None, |index| &texts[index as usize]);
    });
    table.rows("reading every field of the result", |row| {
        let limiter = ours::<IpAddr>(window.0, keys);
        let peer = RateLimiter::keyed(window.1).with_middleware::<StateInformationMiddleware>();
        let [ours, theirs] = medians(
            options,
            [
                &mut warmed(small, |index| {
                    black_box(limiter.check(&address(index)).unwrap()).is_allowed()
                }),
                &mut warmed(small, |index| {
                    peer.check_key(&address(index))
                        .is_ok_and(|s| black_box(s.remaining_burst_capacity()) > 0)
                }),
            ],
        );
        row.versus("ns", ours, "governor, remaining only", theirs, None);
    });
    by_name(table, options);
    new_keys(table, options);
}

fn by_name(table: &Table<'_>, options: &Options) {
    for (length, threads) in [(8, 1), (30, 1), (30, options.threads)] {
        let on_threads = if threads == 1 { String::new() } else { format!(", {threads} threads") };
        table.rows(&format!("`Limiter::check`, keys of {length} bytes{on_threads}"), |row| {
            let texts = Vec::from_iter((0..options.keys).map(|index| text_key(index, length)));
            let load = Load { threads, ..Load::hits(options, options.keys) };
            let limiter = Limiter::new(
                Rules::builder().rule("api", Rule::new(PLENTY, "1h")).build().unwrap(),
            );
            let peer = tokio_rate_limit::RateLimiter::builder()
                .requests_per_second(50)
                .burst(1_000_000_000)
                .build()
                .unwrap();
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
            let _entered = runtime.enter();
            let governor = RateLimiter::keyed(governor_plenty());
            let [ours, theirs, governor] = medians(
                options,
                [
                    &mut warmed(load, |index| {
                        at_once(limiter.check("api", &texts[index as usize])).unwrap().is_allowed()
                    }),
                    &mut warmed(load, |index| peer.check(&texts[index as usize]).permitted),
                    &mut warmed(load, |index| governor.check_key(&texts[index as usize]).is_ok()),
                ],
            );
            row.versus("ns", ours, "governor", governor, (threads == 1).then_some(1.0));
            row.versus("ns", ours, "tokio-rate-limit", theirs, None);
        });
    }
}

fn new_keys(table: &Table<'_>, options: &Options) {
    let large = options.large;
    let quota = Quota::new(100, "1h").unwrap();
    let add = |limiter: &KeyedLimiter<IpAddr>, from: u32| {
        time_each(large, |index| _ = black_box(limiter.check(&address(from + index))))
    };
    for (name, quota) in
        [("new keys", quota), ("sliding-log: new keys", Quota::new(10, "1h").unwrap())]
    {
        table.rows(&format!("{name}, up to {large}"), |row| {
            let [ours, theirs] = medians(
                options,
                [&mut || add(&ours(quota, large), 0), &mut || {
                    let peer = RateLimiter::keyed(governor_plenty());
                    time_each(large, |index| _ = black_box(peer.check_key(&address(index))))
                }],
            );
            row.versus("ns", ours, "governor", theirs, None);
        });
    }
    for (name, when_full) in [("evicting", WhenFull::Evict), ("refusing", WhenFull::Refuse)] {
        table.rows(&format!("new keys at a full table, {name}"), |row| {
            let limiter =
                KeyedLimiter::builder(quota).max_keys(large as usize).when_full(when_full).build();
            add(&limiter, 0);
            let mut from = 0;
            let [ours] = medians(
                options,
                [&mut || {
                    from += large;
                    add(&limiter, from)
                }],
            );
            row.alone(&figure(ours, "ns"));
        });
    }
    table.rows(&format!("pruning {large} spent keys, for each"), |row| {
        let [ours, theirs] = medians(
            options,
            [
                &mut || {
                    let clock = ManualClock::default();
                    let limiter = KeyedLimiter::builder(quota)
                        .max_keys(large as usize)
                        .clock(clock.clone())
                        .build();
                    add(&limiter, 0);
                    clock.advance(Duration::from_secs(7_200));
                    time_each(1, |_| assert_eq!(limiter.prune(), large as usize)) / f64::from(large)
                },
                &mut || {
                    let clock = governor::clock::FakeRelativeClock::default();
                    let peer =
                        RateLimiter::dashmap_with_clock(governor_quota(100, 100), clock.clone());
                    (0..large).for_each(|index| _ = peer.check_key(&address(index)));
                    clock.advance(Duration::from_secs(7_200));
                    let prune = |_| {
                        peer.retain_recent();
                        peer.shrink_to_fit();
                    };
                    time_each(1, prune) / f64::from(large)
                },
            ],
        );
        row.versus("ns", ours, "governor", theirs, None);
    });
}
