//! Tables as a limiter uses them: several counters at once, penalties, plans and changing bounds.

use std::{
    collections::HashMap,
    sync::{Arc, Barrier},
};

use tidegate_core::{Algorithm, Ask, Micros, Op, Quota, Reading, Record};
use tidegate_memory::{Bounds, Entry, MemoryStore, Table, WhenFull};

const SECOND: Micros = 1_000_000;
const HOUR: Micros = 3_600 * SECOND;
/// The start of a day.
const START: Micros = 20_000 * 24 * HOUR;

fn at_most(max_keys: usize) -> Bounds {
    Bounds { max_keys, ..Bounds::default() }
}

fn refusing(max_keys: usize) -> Bounds {
    Bounds { when_full: WhenFull::Refuse, ..at_most(max_keys) }
}

fn hourly(limit: u32) -> Ask {
    Ask::new(Quota::new(limit, "1h").unwrap(), 1)
}

fn run(op: Op, counters: &[(&Table, u32, Ask)], now: Micros) -> Result<Vec<Reading>, usize> {
    let mut readings = vec![Reading::untouched(0); counters.len()];
    let entries = counters.iter().zip(&mut readings).map(|((table, key, ask), reading)| Entry {
        table,
        id: table.counter_id(&key.to_le_bytes(), &ask.quota),
        ask,
        reading,
    });
    Table::run(&op, &mut Vec::from_iter(entries), || now)?;
    Ok(readings)
}

fn passes(table: &Table, key: u32, ask: Ask, now: Micros) -> bool {
    run(Op::Charge, &[(table, key, ask)], now).unwrap()[0].ok
}

fn remaining(table: &Table, key: u32, ask: Ask, now: Micros) -> u32 {
    run(Op::Peek, &[(table, key, ask)], now).unwrap()[0].outcome(&ask.quota, 1).remaining()
}

#[test]
fn any_mix_of_counters_reads_as_their_records_do() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let tables = [at_most(1_000), refusing(1_000)].map(|bounds| {
            // Nothing is forgotten, so that the clock may step back.
            Table::new("rule", hourly(1).quota, Bounds { idle_timeout: HOUR, ..bounds })
        });
        let mut model: HashMap<_, (Record, Micros)> = HashMap::new();
        let (mut now, mut limit) = (START, 5);
        for step in 0..3_000 {
            now = now + rng.u64(..SECOND / 20) - if rng.u8(..50) == 0 { SECOND } else { 0 };
            if rng.u8(..100) == 0 {
                limit = [1, 2, 3, 5, 19, 20, 21, 45][rng.usize(..8)];
            }
            let mut names = Vec::from_iter((0..rng.usize(1..4)).map(|_| {
                let algorithm = if rng.bool() { 2 } else { rng.usize(..5) };
                (rng.usize(..2), rng.u32(..2), algorithm)
            }));
            names.sort_unstable();
            names.dedup();
            let counters = Vec::from_iter(names.iter().map(|&(table, key, algorithm)| {
                let quota = Quota::of(Algorithm::ALL[algorithm], limit, "3s").unwrap();
                let cost = if rng.bool() { 1 } else { rng.u32(..=quota.max_cost().min(3)) };
                let block_for = if seed % 2 == 0 && key == 0 { SECOND / 2 } else { 0 };
                let ask = Ask { shadow: rng.u8(..8) == 0, block_for, ..Ask::new(quota, cost) };
                (&tables[table], key, ask)
            }));
            let stamp = model.get(&names[0]).map_or(0, |(_, stamp)| *stamp);
            let op = match rng.u8(..40) {
                0 => Op::Reset,
                1 | 2 => Op::Peek,
                3 | 4 => Op::Settle { charged: rng.u32(..4), stamp },
                _ => Op::Charge,
            };
            let asks = Vec::from_iter(counters.iter().map(|counter| counter.2));
            let mut records =
                Vec::from_iter(names.iter().map(|name| model.remove(name).unwrap_or_default().0));
            let expected = Record::apply(op, &asks, &mut records, now);
            assert_eq!(run(op, &counters, now).unwrap(), &expected[..], "seed {seed}, step {step}");
            for (index, record) in records.into_iter().enumerate() {
                model.insert(names[index], (record, expected[index].stamp(&asks[index].quota)));
            }
        }
    }
}

#[test]
fn threads_that_name_counters_in_any_order_charge_all_or_none() {
    let tables =
        [at_most(1_000), refusing(1_000)].map(|bounds| Table::new("rule", hourly(1).quota, bounds));
    let admitted: usize = std::thread::scope(|scope| {
        let charge = |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut admits = |key: u32| {
                // Among this many counters of one table, some pairs share a shard.
                let mut counters = Vec::from_iter(
                    (0..12).map(|n| (&tables[n as usize % 2], key * 12 + n, hourly(50 + n))),
                );
                rng.shuffle(&mut counters);
                run(Op::Charge, &counters, START).unwrap().iter().all(|reading| reading.ok)
            };
            (0..2_000).filter(|step| admits(step / 25)).count()
        };
        let threads = [0, 1, 2, 3].map(|seed| scope.spawn(move || charge(seed)));
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert_eq!(admitted, 80 * 50);
    for (key, n) in (0..80 * 12).map(|key| (key, key % 12)) {
        assert_eq!(remaining(&tables[n as usize % 2], key, hourly(50 + n), START), n);
    }
}

#[test]
fn racing_threads_leave_a_table_within_its_bound() {
    for bounds in [at_most(500), refusing(500)] {
        let (table, barrier) = (&Table::new("rule", hourly(5).quota, bounds), &Barrier::new(4));
        std::thread::scope(|scope| {
            for thread in 0..4 {
                scope.spawn(move || {
                    barrier.wait();
                    (0..5_000).for_each(|n| {
                        _ = run(Op::Charge, &[(table, n * 4 + thread, hourly(5))], START)
                    });
                });
            }
        });
        let held = (0..20_000).filter(|&key| remaining(table, key, hourly(5), START) == 4).count();
        assert_eq!(held, table.key_count());
        let least = if bounds.when_full == WhenFull::Refuse { 500 } else { 496 };
        assert!((least..=500).contains(&held), "{held}");
    }
}

#[test]
fn a_full_table_fails_the_whole_operation_unless_its_rule_is_a_shadow() {
    let ask = hourly(5);
    let (roomy, full) =
        (Table::new("a", ask.quota, refusing(1)), Table::new("b", ask.quota, refusing(1)));
    assert!(passes(&full, 0, ask, START));
    assert_eq!(run(Op::Charge, &[(&roomy, 1, ask), (&full, 1, ask)], START), Err(1));
    assert_eq!(roomy.key_count(), 0);
    run(Op::Charge, &[(&roomy, 1, ask), (&full, 1, Ask { shadow: true, ..ask })], START).unwrap();
    assert_eq!((remaining(&roomy, 1, ask, START), remaining(&full, 1, ask, START)), (4, 5));
}

#[test]
fn eviction_ranks_a_counter_by_its_own_algorithm_and_window() {
    let quotas = [
        Quota::token_bucket(100, "1h"),
        Quota::token_bucket(100, "10m"),
        Quota::fixed_window(100, "1d"),
        Quota::sliding_window(100, "1h"),
        Quota::sliding_log(20, "1h"),
    ]
    .map(Result::unwrap);
    for (own, plan) in quotas.iter().flat_map(|&own| quotas.map(|plan| (own, plan))) {
        let table = Table::new("rule", own, at_most(500));
        let (heavy, light) = (Ask::new(plan, 10), Ask::new(own, 3));
        assert!((0..10).all(|key| passes(&table, key, heavy, START)));
        assert!((10..5_000).all(|key| passes(&table, key, light, START)));
        let kept = |key| remaining(&table, key, heavy, START) == plan.limit() - 10;
        assert!((0..10).all(kept), "{plan:?} under {own:?}");
    }
}

#[test]
fn a_flood_of_blocked_keys_lifts_no_older_penalty() {
    for algorithm in Algorithm::ALL {
        let ask = Ask { block_for: HOUR, ..Ask::new(Quota::of(algorithm, 1, "1m").unwrap(), 1) };
        let table = Table::new("rule", ask.quota, at_most(10_000));
        let block = |key| passes(&table, key, ask, START) && !passes(&table, key, ask, START);
        assert!((0..29_000).all(block));
        assert_eq!(table.key_count(), 10_000);
        let later = START + HOUR / 2;
        assert!((0..9_000).all(|key| remaining(&table, key, ask, later) == 0), "{algorithm}");

        // Newcomers are still counted: they do not merely displace each other.
        assert!((30_000..30_100).all(|key| passes(&table, key, ask, later)));
        let counted = (30_000..30_100).filter(|&key| remaining(&table, key, ask, later) == 0);
        assert!(counted.count() > 10, "{algorithm}");
    }
}

#[test]
fn a_table_is_small_until_its_first_key() {
    let (store, ask) = (MemoryStore::new(), hourly(100));
    let heap = allocation_counter::measure(|| {
        for rule in 0..10_000 {
            store.table(&format!("rule-{rule}").into(), ask.quota, Bounds::default());
        }
    });
    assert!(heap.bytes_current < 10_000 * 500, "{heap:?}");
}

#[test]
fn a_log_of_two_hits_takes_no_more_memory_than_a_counter() {
    let heap_of = |ask: Ask, hits: u32| {
        let table = Table::new("rule", ask.quota, Bounds::default());
        let fill = || assert!((0..50_000 * hits).all(|hit| passes(&table, hit / hits, ask, START)));
        allocation_counter::measure(fill).bytes_current
    };
    let counters = heap_of(hourly(100), 1);
    assert!(heap_of(hourly(20), 2) < counters * 11 / 10);
    assert!(heap_of(hourly(20), 3) < counters + 50_000 * 250);
}

#[test]
fn logs_and_penalties_that_come_and_go_leave_memory_flat() {
    let ask = Ask { block_for: HOUR, ..hourly(4) };
    let table = Table::new("rule", ask.quota, at_most(2_000));
    let churn = |keys: std::ops::Range<u32>| {
        // Every other key is blocked.
        let hit = |key| {
            (0..4 + key % 2).for_each(|hit| assert_eq!(passes(&table, key, ask, START), hit < 4))
        };
        allocation_counter::measure(|| keys.for_each(hit)).bytes_current
    };
    let settled = churn(0..10_000);
    assert!(churn(10_000..30_000) < settled / 2);
}

#[test]
fn a_raised_bound_is_used_at_once() {
    for bounds in [at_most, refusing] {
        let ask = hourly(100);
        let table = Table::new("rule", ask.quota, bounds(2));
        assert!((0..2).all(|key| passes(&table, key, ask, START)));
        table.set_bounds(bounds(50_000));
        assert!((2..50_000).all(|key| passes(&table, key, ask, START)));
        assert_eq!((table.key_count(), table.evictions()), (50_000, 0));
        assert_eq!(remaining(&table, 0, ask, START), 99);
    }
}

#[test]
fn a_lowered_bound_takes_effect_in_small_steps() {
    let ask = hourly(100);
    for has_new_keys in [false, true] {
        let table = Table::new("rule", ask.quota, at_most(20_000));
        assert!((0..20_000).all(|key| passes(&table, key, ask, START)));
        table.set_bounds(at_most(100));
        for step in 0..3_000 {
            let before = table.key_count();
            let (key, now) = if has_new_keys {
                (20_000 + step, START)
            } else {
                (0, START + u64::from(step) * SECOND / 100)
            };
            passes(&table, key, ask, now);
            assert!(table.key_count() + 1_100 > before);
        }
        assert_eq!(table.key_count(), 100);
    }
}

#[test]
fn a_refusing_table_keeps_its_keys_under_a_lowered_bound() {
    let ask = hourly(5);
    let table = Table::new("rule", ask.quota, at_most(1_000));
    assert!((0..1_000).all(|key| passes(&table, key, ask, START)));
    table.set_bounds(refusing(10));
    assert_eq!(run(Op::Charge, &[(&table, 1_000, ask)], START), Err(0));
    assert!(
        (0..1_000)
            .all(|key| passes(&table, key, ask, START) && remaining(&table, key, ask, START) == 3)
    );
    assert!((1_000..1_010).all(|key| passes(&table, key, ask, START + HOUR)));
    assert_eq!(run(Op::Charge, &[(&table, 1_010, ask)], START + HOUR), Err(0));
}

#[test]
fn a_table_is_dropped_once_it_is_neither_held_nor_in_use() {
    let (store, ask) = (MemoryStore::new(), hourly(5));
    let table_of = |rule: &str| store.table(&rule.into(), ask.quota, at_most(1));
    let held = table_of("held");
    assert!((0..3).all(|key| passes(&table_of("removed"), key, ask, START)));
    store.drop_unused_tables(START + HOUR - 1);
    assert_eq!(remaining(&table_of("removed"), 2, ask, START + HOUR - 1), 4);
    store.drop_unused_tables(START + HOUR);
    assert_eq!((store.key_count(), store.evictions()), (0, 2));
    assert!(Arc::ptr_eq(&held, &table_of("held")));

    let churn = allocation_counter::measure(|| {
        for hour in 2..500 {
            assert!(passes(&table_of(&format!("rule-{hour}")), 0, ask, START + hour * HOUR));
            store.drop_unused_tables(START + hour * HOUR);
        }
    });
    assert!(churn.bytes_max < 50_000, "{churn:?}");
}
