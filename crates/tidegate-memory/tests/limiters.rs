//! The synchronous limiters give the exact answers.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use fastrand::Rng;
use tidegate_core::{Algorithm, Ask, CheckError, Op, Quota, Record};
use tidegate_memory::{GlobalLimiter, KeyedLimiter, ManualClock};

const MICROSECOND: Duration = Duration::from_micros(1);

fn keyed(quota: Quota, clock: &ManualClock) -> KeyedLimiter<u32> {
    KeyedLimiter::builder(quota).clock(clock.clone()).build()
}

fn any_quota(rng: &mut Rng, algorithm: Algorithm) -> Quota {
    let most = if algorithm == Algorithm::SlidingLog { 300 } else { u32::MAX >> rng.u32(..32) };
    let window = Duration::from_micros(1_000 + (rng.u64(..31_000_000_000_000) >> rng.u32(..40)));
    let quota = Quota::of(algorithm, rng.u32(1..=most), window).unwrap();
    let size = rng.u32(1..=most);
    quota.capacity(size).or_else(|_| quota.burst(size - 1)).unwrap_or(quota)
}

#[test]
fn a_retry_one_microsecond_early_fails_and_one_on_time_passes() {
    let mut rng = Rng::with_seed(1);
    for algorithm in Algorithm::ALL {
        let mut refusals = 0;
        for _ in 0..200 {
            let clock = ManualClock::new(Duration::from_micros(rng.u64(..2_000_000_000_000_000)));
            let quota = any_quota(&mut rng, algorithm);
            let limiter = keyed(quota, &clock);
            for _ in 0..12 {
                let cost = rng.u32(1..=quota.max_cost());
                clock.advance(Duration::from_micros(rng.u64(..quota.window_micros() / 8)));
                let Some(wait) = limiter.check_n(&0, cost).unwrap().retry_after() else { continue };
                refusals += 1;
                clock.advance(wait - MICROSECOND);
                assert_eq!(
                    limiter.check_n(&0, cost).unwrap().retry_after(),
                    Some(MICROSECOND),
                    "{quota:?}"
                );
                clock.advance(MICROSECOND);
                assert!(limiter.check_n(&0, cost).unwrap().is_allowed(), "{quota:?}");
            }
        }
        assert!(refusals > 500, "{algorithm} was refused only {refusals} times");
    }
}

#[test]
fn the_short_ways_agree_with_the_reference() {
    let mut rng = Rng::with_seed(2);
    for algorithm in Algorithm::ALL.repeat(200) {
        let (quota, clock) = (any_quota(&mut rng, algorithm), ManualClock::default());
        let (limiter, global) =
            (keyed(quota, &clock), GlobalLimiter::new(quota).clock(clock.clone()));
        let mut record = Record::default();
        for _ in 0..50 {
            clock.advance(Duration::from_micros(rng.u64(..quota.window_micros()) >> rng.u32(..20)));
            let cost = if rng.bool() { 1 } else { rng.u32(..=quota.max_cost()) };
            let mut expected = |op, cost| {
                record
                    .apply_one(op, &Ask::new(quota, cost), true, clock.now().as_micros() as u64)
                    .outcome(&quota, cost)
            };
            assert_eq!([limiter.peek(&0), global.peek()], [expected(Op::Peek, 1); 2], "{quota:?}");
            let charged = [limiter.check_n(&0, cost).unwrap(), global.check_n(cost).unwrap()];
            assert_eq!(charged, [expected(Op::Charge, cost); 2], "{quota:?}");
        }
    }
}

/// Each thread makes exactly its share of calls first, so one wrong refusal would show.
fn race(limit: u32, check: impl Fn() -> bool + Sync) {
    let passed = AtomicU32::new(0);
    for calls in [limit / 4, 100] {
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    (0..calls).for_each(|_| _ = passed.fetch_add(check().into(), Relaxed))
                });
            }
        });
        assert_eq!(passed.load(Relaxed), limit);
    }
}

#[test]
fn racing_threads_admit_exactly_the_limit() {
    for algorithm in Algorithm::ALL {
        let quota = Quota::of(algorithm, 8_000, "366d").unwrap();
        let quota = quota.burst(7_999).unwrap_or(quota);
        let (limiter, global) = (KeyedLimiter::<u8>::new(quota), GlobalLimiter::new(quota));
        race(8_000, || limiter.check(&0).unwrap().is_allowed());
        race(8_000, || global.check().is_allowed());
    }
}

#[test]
fn a_key_is_looked_up_by_its_borrowed_form() {
    let limiter = KeyedLimiter::<String>::new(Quota::per_hour(1).unwrap());
    assert!(limiter.check("ada").unwrap().is_allowed());
    assert!(!limiter.check(&String::from("ada")).unwrap().is_allowed());
    assert!(limiter.reset("ada") && !limiter.reset("ada"));
    assert!(limiter.check("ada").unwrap().is_allowed());
}

#[test]
fn an_impossible_cost_is_an_error_and_a_peek_stores_nothing() {
    let quota = Quota::token_bucket(10, "1m").unwrap();
    let (limiter, global) = (keyed(quota, &ManualClock::default()), GlobalLimiter::new(quota));
    let error = Err(CheckError::CostExceedsCapacity { cost: 11, capacity: 10 });
    assert_eq!([limiter.check_n(&0, 11), global.check_n(11)], [error; 2]);
    assert_eq!(limiter.peek(&0).remaining(), 10);
    assert!(limiter.check_n(&0, 0).unwrap().is_allowed());
    assert_eq!(limiter.key_count(), 0);
    assert!(!global.reset() && global.check().is_allowed() && global.reset());
}

#[test]
fn a_clock_that_steps_back_finds_no_fresh_key_in_place_of_a_forgotten_one() {
    for algorithm in Algorithm::ALL {
        let clock = ManualClock::default();
        let limiter = keyed(Quota::of(algorithm, 1, "1m").unwrap(), &clock);
        let passes_at = |second| {
            clock.set(Duration::from_secs(second));
            u32::from(limiter.check(&0).unwrap().is_allowed())
        };
        assert_eq!(passes_at(0), 1);
        clock.set(Duration::from_secs(120));
        assert_eq!(limiter.prune(), 1);
        assert_eq!([1, 1, 61].map(passes_at).iter().sum::<u32>(), 1, "{algorithm}");
    }
}

#[test]
fn the_system_clock_keeps_to_the_wall_clock() {
    let limiter = GlobalLimiter::new(Quota::token_bucket(1, "1s").unwrap());
    let mut latest = SystemTime::UNIX_EPOCH;
    for _ in 0..200_000 {
        // A full bucket's reset is now.
        let (before, now, after) = (SystemTime::now(), limiter.peek().reset(), SystemTime::now());
        let slack = Duration::from_millis(100);
        assert!(before - slack <= now && now <= after + slack && latest <= now + 20 * MICROSECOND);
        latest = now;
    }
}

#[test]
fn a_blocking_wait_ends_when_the_clock_reaches_its_turn() {
    let clock = ManualClock::default();
    let limiter = GlobalLimiter::new(Quota::gcra(1, "1s").unwrap()).clock(clock.clone());
    assert!(limiter.wait().blocking().unwrap().is_allowed());
    let too_long = limiter.wait().at_most(Duration::from_millis(999)).blocking();
    assert_eq!(too_long, Err(CheckError::WaitTooLong { needed: Duration::from_secs(1) }));
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| limiter.wait().blocking().unwrap());
        clock.advance(Duration::from_secs(1));
        assert_eq!(waiter.join().unwrap().reset(), SystemTime::UNIX_EPOCH + Duration::from_secs(2));
    });
}

#[test]
fn a_reset_frees_a_fixed_windows_place_in_the_table() {
    let limiter = KeyedLimiter::<u8>::new(Quota::fixed_window(1, "366d").unwrap());
    assert!(limiter.check(&7).unwrap().is_allowed());
    assert_eq!((limiter.reset(&7), limiter.key_count()), (true, 0));
}
