//! The Lua script: on Lua 5.4, on long logs, on a clock that steps, and beside its last release.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use tidegate::{
    Algorithm, Key, Period, Quota, RedisStore,
    store::{
        Ask, BoxFuture, Call, Item, Micros, Op, Reading, Readings, Record, Store, StoreError,
        conformance,
    },
};
use tidegate_lua::{Job, Prefix, Run};
use tidegate_tests::Redis;

use crate::support::PATIENT;

const SECOND: Micros = 1_000_000;
const MINUTE: Micros = 60 * SECOND;
const HOUR: Micros = 60 * MINUTE;
const START: Micros = 1_800_000_000 * SECOND;

/// A store that hands each call's keys and arguments to a function, which runs the script.
struct Evaluator<F>(Mutex<F>);

impl<F: FnMut(&Run<'_>) -> String + Send + 'static> Store for Evaluator<F> {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        Box::pin(async move {
            let job = Job::new(&Prefix::default(), call)?;
            let run = Run::new(vec![&job]);
            let reply = self.0.lock().unwrap()(&run);
            run.decode(&reply)?.remove(0)
        })
    }
}

fn connection(redis: &Redis) -> redis::Connection {
    redis::Client::open(redis.url()).unwrap().get_connection().unwrap()
}

fn call(op: Op, ask: Ask, now: Option<Micros>) -> Call {
    Call::new(op, [Item { rule: "api".into(), key: Key::new(1).digest(), ask }], now, PATIENT)
}

async fn run(store: &impl Store, op: Op, ask: Ask, now: Option<Micros>) -> Reading {
    store.run(&call(op, ask, now)).await.unwrap()[0]
}

/// How many of `count` charges pass, on the store's own clock.
async fn passes(store: &impl Store, ask: Ask, count: u32) -> u32 {
    let mut passed = 0;
    for _ in 0..count {
        passed += u32::from(run(store, Op::Charge, ask, None).await.ok);
    }
    passed
}

/// `limit` in `window`, all of which can be spent at once.
fn at_once(algorithm: Algorithm, limit: u32, window: &str) -> Quota {
    let quota = Quota::of(algorithm, limit, window).unwrap();
    quota.burst(limit - 1).unwrap_or(quota)
}

#[tokio::test]
#[ignore = "needs lua5.4: run tests/run.sh"]
async fn lua_5_4_gives_the_same_answers() {
    let mut lua = Command::new("lua5.4")
        .arg(tidegate_tests::repository().join("tests/fixtures/lua-host.lua"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut input = lua.stdin.take().unwrap();
    let mut replies = BufReader::new(lua.stdout.take().unwrap()).lines();
    let store = Evaluator(Mutex::new(move |run: &Run<'_>| {
        let (count, keys, args) = (run.keys.len(), run.keys.join("\t"), run.args.join("\t"));
        let script = run.script(false).eval()[1];
        let size = script.len();
        input.write_all(format!("{size}\t{count}\t{keys}\t{args}\n{script}").as_bytes()).unwrap();
        replies.next().expect("the script runs").unwrap()
    }));

    // The level times the window is above 2^63 here.
    let everything = Ask::new(Quota::token_bucket(4_000_000, "30d").unwrap(), 4_000_000);
    assert_eq!(passes(&store, everything, 3).await, 1);
    conformance::run(&store).await.unwrap();
    conformance::run_random(&store, 54, 200).await.unwrap();
    drop(store);
    assert!(lua.wait().unwrap().success());
}

/// Whether the script of release 0.1.0 lets a call of one item through.
fn released_script_passes(redis: &mut redis::Connection, call: &Call) -> bool {
    let Ask { quota, cost, block_for, .. } = call.items[0].ask;
    let algorithm = match quota.algorithm() {
        Algorithm::TokenBucket | Algorithm::Gcra => 'b',
        other => other.initial(),
    };
    let (op, charged, stamp) = match call.op {
        Op::Settle { charged, stamp } => ('s', charged, stamp),
        Op::Peek => ('p', 0, 0),
        _ => ('c', 0, 0),
    };
    let (limit, capacity, window) = (quota.limit(), quota.max_cost(), quota.window_micros());
    let now = call.now.map_or(String::new(), |now| format!(" {now}"));
    let ask = format!(
        "{op}{algorithm}-. {limit} {capacity} {window} {cost} {block_for} 0 {charged} {stamp}{now}"
    );
    let job = Job::new(&Prefix::default(), call).unwrap();
    let words = [include_str!("../fixtures/script-0.1.0.lua"), "1", Run::new(vec![&job]).keys[0]];
    let reply: String = redis::cmd("EVAL").arg(&words).arg("0000").arg(ask).query(redis).unwrap();
    let verdict = reply.split(',').nth(1).unwrap();
    assert_ne!(verdict, "x", "the released script reads what this one wrote");
    verdict.starts_with('y')
}

/// Runs seeded calls on one key and compares each with the reference. One call in `released_share`
/// goes to the released script.
async fn compare_on_one_key(redis: &Redis, quota: Quota, steps: u32, released_share: u32) {
    let (store, mut released) =
        (RedisStore::connect(&redis.url()).await.unwrap(), connection(redis));
    let (mut rng, mut record, mut now) = (fastrand::Rng::with_seed(7), Record::default(), START);
    let (mut receipts, mut refusals) = (Vec::new(), 0);
    let (window, limit) = (quota.window_micros(), quota.limit());
    for step in 0..steps {
        let is_idle = rng.u32(..4 * limit) == 0;
        now += rng.u64(..if is_idle { window } else { window / u64::from(limit) });
        let block_for = if rng.u8(..40) == 0 { window / 20 } else { 0 };
        let cost = if rng.u8(..30) == 0 { rng.u32(1..=limit / 2) } else { 1 };
        let (op, cost) = match rng.u8(..20) {
            0 => (Op::Peek, cost),
            1 if !receipts.is_empty() => {
                (receipts.swap_remove(rng.usize(..receipts.len())), rng.u32(..3))
            }
            _ => (Op::Charge, cost),
        };
        let ask = Ask { block_for, ..Ask::new(quota, cost) };
        // The released script's refunds lift no penalty.
        let is_alike = record.blocked_until() <= now || op == Op::Charge;
        let want = record.apply_one(op, &ask, true, now);
        if is_alike && rng.u32(..released_share) == 0 {
            assert_eq!(released_script_passes(&mut released, &call(op, ask, Some(now))), want.ok);
        } else {
            let got = run(&store, op, ask, Some(now)).await;
            assert_eq!(got.outcome(&quota, cost), want.outcome(&quota, cost), "{quota:?}, {step}");
        }
        if op == Op::Charge && want.ok {
            receipts.push(Op::Settle { charged: cost, stamp: want.stamp(&quota) });
        }
        refusals += u32::from(!want.ok);
    }
    assert!((steps / 20..steps * 4 / 5).contains(&refusals), "{quota:?}: {refusals} refusals");
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn the_released_script_and_this_one_share_a_limit() {
    let redis = Redis::start();
    let (store, mut released) =
        (RedisStore::connect(&redis.url()).await.unwrap(), connection(&redis));
    for algorithm in Algorithm::ALL {
        compare_on_one_key(&redis, at_once(algorithm, 10, "1m"), 300, 2).await;

        // On the server's clock, and with a log long enough to be appended to.
        let (ask, mut passed) = (Ask::new(at_once(algorithm, 200, "366d"), 1), 0);
        for _ in 0..80 {
            passed +=
                u32::from(released_script_passes(&mut released, &call(Op::Charge, ask, None)));
            passed += passes(&store, ask, 2).await;
        }
        assert_eq!(passed, 200, "{algorithm}");

        // A penalty on the server's clock holds for a cost that would fit.
        let ask = Ask { block_for: HOUR, ..Ask::new(at_once(algorithm, 3, "365d"), 2) };
        assert_eq!(passes(&store, ask, 2).await, 1);
        let small = call(Op::Charge, Ask::new(ask.quota, 1), None);
        assert!(!released_script_passes(&mut released, &small), "{algorithm}");
    }
    compare_on_one_key(&redis, Quota::sliding_log(400, "1h").unwrap(), 2_000, 100).await;
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_long_log_gives_the_references_answers() {
    let redis = Redis::start();
    compare_on_one_key(&redis, Quota::sliding_log(400, "1h").unwrap(), 5_000, u32::MAX).await;
    assert!(redis.calls_of(&["append"]) > 500);
}

#[test]
#[ignore = "needs redis-server: run tests/run.sh"]
fn calls_that_share_keys_and_a_run_see_each_other() {
    let (redis, mut rng) = (Redis::start(), fastrand::Rng::with_seed(8));
    let mut connection = connection(&redis);
    let quotas = Algorithm::ALL.map(|algorithm| at_once(algorithm, 300, "1m"));
    let (mut records, mut now) = (quotas.map(|_| Record::default()), START);
    let mut receipts: Vec<(usize, Op)> = Vec::new();
    for _ in 0..150 {
        let (mut jobs, mut wanted) = (Vec::new(), Vec::new());
        for _ in 0..rng.usize(1..30) {
            now += rng.u64(..2 * SECOND);
            let first = rng.usize(..quotas.len());
            let (op, places) = match rng.u8(..60) {
                0 => (Op::Reset, first..first + 1),
                1..=5 => (Op::Peek, first..first + 1),
                11..=13 => (Op::Credit, first..first + 1),
                6..=10 if !receipts.is_empty() => {
                    let (place, op) = receipts.pop().unwrap();
                    (op, place..place + 1)
                }
                _ => (Op::Charge, first..rng.usize(first..quotas.len()) + 1),
            };
            let ask = |&quota: &Quota| Ask {
                shadow: rng.u8(..8) == 0,
                block_for: u64::from(rng.u8(..4) == 0) * 3 * SECOND,
                ..Ask::new(quota, rng.u32(..40))
            };
            let asks: Vec<Ask> = quotas[places.clone()].iter().map(ask).collect();
            let readings = Record::apply(op, &asks, &mut records[places.clone()], now);
            if op == Op::Charge && readings.iter().all(|reading| reading.ok) {
                let stamp = readings[0].stamp(&asks[0].quota);
                receipts.push((places.start, Op::Settle { charged: asks[0].cost, stamp }));
            }
            let items = asks.iter().flat_map(|&ask| call(op, ask, None).items);
            let call = Call::new(op, items, Some(now), PATIENT);
            jobs.push(Job::new(&Prefix::default(), &call).unwrap());
            wanted.push((asks, readings));
        }

        let run = Run::new(jobs.iter().collect());
        let mut eval = redis::Cmd::new();
        eval.arg(&run.script(false).eval()).arg(run.keys.len()).arg(&run.keys).arg(&run.args);
        let results = run.decode(&eval.query::<String>(&mut connection).unwrap()).unwrap();
        for (got, (asks, want)) in results.into_iter().zip(wanted) {
            for ((got, want), Ask { quota, cost, .. }) in got.unwrap().iter().zip(want).zip(asks) {
                assert_eq!(got.outcome(&quota, cost), want.outcome(&quota, cost), "{quota:?}");
            }
        }
    }
    assert!(redis.calls_of(&["strlen"]) > 20, "the log was long");
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn charges_on_a_long_log_rarely_copy_it_and_it_stays_bounded() {
    let redis = Redis::start();
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    let quota = Quota::sliding_log(10_000, "9000s").unwrap();
    let entries = (1..=9_000).map(|second| (START + second * SECOND).to_string());
    let job = Job::new(&Prefix::default(), &call(Op::Peek, Ask::new(quota, 1), None)).unwrap();
    let key = Run::new(vec![&job]).keys[0];
    redis.run::<()>(&format!("SET {key} L{:016}{}", 0, entries.collect::<String>()));
    redis.run::<()>("CONFIG RESETSTAT");

    // Each charge takes the place of one entry that leaves.
    for second in 1..=640 {
        let charged = run(&store, Op::Charge, Ask::new(quota, 1), Some(START + second * SECOND));
        assert_eq!(charged.await.outcome(&quota, 1).remaining(), 1_000);
    }
    assert_eq!(redis.calls_of(&["mget", "set"]), 10, "one rewrite in 64 charges");
    assert!(redis.calls_of(&["getrange"]) <= 3 * 640);
    assert_eq!(redis.run::<usize>(&format!("STRLEN {key}")), 17 + 16 * 9_000);
    assert!(redis.run::<i64>(&format!("PTTL {key}")) > 8_900_000);
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_user_who_may_read_only_whole_values_can_keep_a_long_log() {
    let redis = Redis::with_config("user app on >pw ~tidegate:* +@scripting +time +mget +set +del");
    let url = format!("redis://app:pw@127.0.0.1:{}", redis.port);
    let ask = Ask::new(Quota::sliding_log(1_000, "1h").unwrap(), 100);
    assert_eq!(passes(&RedisStore::connect(&url).await.unwrap(), ask, 12).await, 10);
}

/// Runs the script after the Lua in `first`, where `TIME` gives `now`.
fn evaluate_at(
    connection: &mut redis::Connection,
    first: &str,
    run: &Run<'_>,
    now: Micros,
) -> String {
    let prelude = "local time = { table.remove(ARGV), table.remove(ARGV) }
        local function timed(call)
          return function(name, ...) if name == 'TIME' then return time end return call(name, ...) end
        end
        local redis = { call = timed(redis.call), pcall = timed(redis.pcall) }
    ";
    let mut eval = redis::cmd("EVAL");
    eval.arg([first, prelude, run.script(false).eval()[1]].concat());
    eval.arg(run.keys.len()).arg(&run.keys).arg(&run.args);
    eval.arg(now % SECOND).arg(now / SECOND).query(connection).unwrap()
}

/// The script on `redis`, where `TIME` gives what `clock` holds.
fn with_server_clock(redis: &Redis, clock: Arc<AtomicU64>) -> impl Store {
    let mut connection = connection(redis);
    Evaluator(Mutex::new(move |run: &Run<'_>| {
        evaluate_at(&mut connection, "", run, clock.load(Relaxed))
    }))
}

/// A run does the work for keys that are alike only once.
#[test]
#[ignore = "needs redis-server: run tests/run.sh"]
fn keys_that_share_a_run_are_written_as_if_each_were_alone() {
    // Keeps the script's writes, with no expiry that real time could reach.
    const RECORD_WRITES: &str = "local real = redis
        local function recorded(name, ...)
          if name ~= 'SET' then return real.call(name, ...) end
          real.call('APPEND', 'writes', table.concat({ ... }, ' ') .. ';')
          return real.call('MSET', unpack({ ... }, 1, 2))
        end
        local redis = { pcall = real.pcall, call = recorded }
    ";
    let (servers, mut rng) = ([Redis::start(), Redis::start()], fastrand::Rng::with_seed(9));
    let [mut together, mut alone] = servers.each_ref().map(connection);
    let (mut now, mut refusals) = (START, 0);
    let uneven = Quota::token_bucket(7, "20s").unwrap();
    let fast = Quota::token_bucket(60, "3s").unwrap();
    for quota in Algorithm::ALL.map(|it| at_once(it, 6, "12s")).into_iter().chain([uneven, fast]) {
        for round in 0..60 {
            let quota = quota.from_first_use().ok().filter(|_| round >= 30).unwrap_or(quota);
            now += rng.u64(..quota.window_micros() / 5);
            now -= if rng.u8(..25) == 0 { 90 * SECOND } else { 0 };
            let quota = quota.with_limit(quota.limit() + u32::from(rng.u8(..10) == 0));
            let quota = quota.and_then(|it| it.with_max_cost(it.limit())).unwrap();
            let block_for = u64::from(rng.u8(..6) == 0) * SECOND;
            let ask = Ask { block_for, ..Ask::new(quota, rng.u32(..quota.max_cost() / 3) + 1) };
            let refund = Op::Settle { charged: quota.max_cost() / 2, stamp: now };
            let op =
                [Op::Peek, refund, Op::Reset].get(rng.usize(..16)).copied().unwrap_or(Op::Charge);
            // Some calls have further rules: a tight one, a shadow, and one that all clients share.
            let others = [
                (
                    "tight",
                    Ask { block_for, ..Ask::new(at_once(Algorithm::FixedWindow, 2, "9s"), 1) },
                ),
                ("trial", Ask { shadow: true, ..Ask::new(uneven, 3) }),
                ("shared", Ask::new(at_once(Algorithm::SlidingWindow, 40, "12s"), 1)),
            ];
            let others = others.into_iter().filter(|_| op == Op::Charge && rng.u8(..3) == 0);
            let mut asks = Vec::from_iter(others.chain([("api", ask)]));
            rng.shuffle(&mut asks);
            let job = |key: u32| {
                let items = asks.iter().map(|&(rule, ask)| {
                    let key = Key::new(if rule == "shared" { 0 } else { key }).digest();
                    Item { rule: rule.into(), key, ask }
                });
                Job::new(&Prefix::default(), &Call::new(op, items, None, PATIENT)).unwrap()
            };
            let jobs = Vec::from_iter((0..24).filter(|_| rng.u8(..3) > 0).map(job));
            let results = |connection: &mut _, jobs: &[Job]| {
                let run = Run::new(jobs.iter().collect());
                let reply = evaluate_at(connection, RECORD_WRITES, &run, now);
                run.decode(&reply).unwrap().into_iter().flat_map(Result::unwrap)
            };
            let got = Vec::from_iter(results(&mut together, &jobs));
            let want = Vec::from_iter(jobs.chunks(1).flat_map(|job| results(&mut alone, job)));
            // A run writes the shared key once, so only what later calls read of it is compared.
            let [got_writes, want_writes] = servers.each_ref().map(|server| {
                let writes = server.run::<Option<String>>("GETDEL writes").unwrap_or_default();
                let own = writes.split(';').filter(|write| !write.contains(":shared "));
                Vec::from_iter(own.map(str::to_owned))
            });
            assert_eq!((&got, got_writes), (&want, want_writes), "{quota:?}");
            refusals += got.iter().filter(|reading| !reading.ok).count();
        }
    }
    assert!((500..4_000).contains(&refusals), "{refusals} refusals");
}

#[test]
#[ignore = "needs redis-server: run tests/run.sh"]
fn customers_with_different_billing_days_share_an_ask_and_keep_their_own_periods() {
    let (redis, mut rng) = (Redis::start(), fastrand::Rng::with_seed(11));
    let (mut connection, mut now) = (connection(&redis), START);
    let monthly = Quota::calendar(5, Period::Month).unwrap();
    let rate = Ask::new(Quota::fixed_window(3, "10d").unwrap(), 1);
    let mut records = vec![[Record::default(), Record::default()]; 28];
    for _ in 0..60 {
        now += rng.u64(..100 * HOUR);
        let (mut jobs, mut wanted) = (Vec::new(), Vec::new());
        for _ in 0..20 {
            let customer = rng.usize(..records.len());
            let quota = monthly.anchor(&format!("2026-01-{:02}", customer + 1)).unwrap();
            let (asks, from) = ([rate, Ask::new(quota, 1)], rng.usize(..2));
            let op = if rng.u8(..10) == 0 { Op::Reset } else { Op::Charge };
            wanted.push(Record::apply(op, &asks[from..], &mut records[customer][from..], now));
            let key = Key::new(customer).digest();
            let items = asks[from..].iter().map(|&ask| Item { rule: "api".into(), key, ask });
            let call = Call::new(op, items, Some(now), PATIENT);
            jobs.push(Job::new(&Prefix::default(), &call).unwrap());
        }
        let run = Run::new(jobs.iter().collect());
        assert!(run.args.len() <= 6, "the program, two asks for each operation, and the edges");
        let got = run.decode(&evaluate_at(&mut connection, "", &run, now)).unwrap();
        assert_eq!(Vec::from_iter(got.into_iter().map(Result::unwrap)), wanted);
    }
}

#[test]
fn a_run_gets_only_the_algorithms_that_it_uses() {
    let steps = |algorithms: &[Algorithm]| {
        let job = |&algorithm: &Algorithm| {
            let ask = Ask::new(at_once(algorithm, 2, "1m"), 1);
            Job::new(&Prefix::default(), &call(Op::Charge, ask, None)).unwrap()
        };
        let jobs = Vec::from_iter(algorithms.iter().map(job));
        let [_, text] = Run::new(jobs.iter().collect()).script(false).eval();
        ["window_step", "bucket_step", "log_step"].map(|name| text.contains(name))
    };
    assert_eq!(steps(&[Algorithm::FixedWindow, Algorithm::SlidingWindow]), [true, false, false]);
    assert_eq!(steps(&[Algorithm::Gcra]), [false, true, false]);
    assert_eq!(steps(&[Algorithm::SlidingLog, Algorithm::TokenBucket]), [false, true, true]);
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_sliding_window_is_exact_where_its_products_differ_by_less_than_a_double_shows() {
    let (redis, mut rng) = (Redis::start(), fastrand::Rng::with_seed(10));
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    let quota = Quota::sliding_window(u32::MAX, "366d").unwrap();
    let window = quota.window_micros();
    let (mut near_ties, mut passed) = (0, 0);
    while near_ties < 40 {
        let (previous, room) = (rng.u32(1 << 31..), rng.u32(1 << 30..1 << 31));
        let allowed = u128::from(room) * u128::from(window);
        let left = (allowed / u128::from(previous)) as u64 + rng.u64(..2);
        let carried = u128::from(left) * u128::from(previous);
        if carried as f64 != allowed as f64 {
            continue;
        }
        run(&store, Op::Reset, Ask::new(quota, 0), Some(0)).await;
        run(&store, Op::Charge, Ask::new(quota, previous), Some(0)).await;
        let peek = run(&store, Op::Peek, Ask::new(quota, u32::MAX - room), Some(2 * window - left));
        assert_eq!(peek.await.ok, carried <= allowed);
        (near_ties, passed) = (near_ties + 1, passed + u32::from(carried <= allowed));
    }
    assert!((5..35).contains(&passed), "{passed}");
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_server_clock_that_steps_back_locks_nobody_out_and_grants_nothing() {
    let (redis, clock) = (Redis::start(), Arc::new(AtomicU64::default()));
    let store = with_server_clock(&redis, clock.clone());
    let quotas = Algorithm::ALL.map(|algorithm| at_once(algorithm, 10, "10m"));
    for quota in quotas.into_iter().chain([Quota::sliding_log(300, "10m").unwrap()]) {
        for used in [6, 10] {
            let ask = Ask::new(quota, quota.limit() / 10);
            redis.run::<()>("FLUSHALL");
            clock.store(START, Relaxed);
            assert_eq!(passes(&store, ask, used).await, used);

            clock.store(START - HOUR, Relaxed);
            let mut passed = passes(&store, ask, 10).await;
            // A bucket knows the time of its last charge to a second only.
            clock.store(START - HOUR + SECOND, Relaxed);
            passed += passes(&store, ask, 10).await;
            assert_eq!(passed, 10 - used, "{quota:?} with {used} used");

            clock.store(START - HOUR + 1_200 * SECOND, Relaxed);
            assert_eq!(passes(&store, ask, 11).await, 10, "{quota:?} two windows later");
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_client_that_only_peeks_does_not_wait_out_a_step_of_the_servers_clock() {
    let (redis, clock) = (Redis::start(), Arc::new(AtomicU64::default()));
    let store = with_server_clock(&redis, clock.clone());
    for algorithm in Algorithm::ALL {
        let ask = Ask::new(at_once(algorithm, 2, "1m"), 1);
        clock.store(START, Relaxed);
        assert_eq!(passes(&store, ask, 3).await, 2);

        let (writes, stepped) = (redis.calls_of(&["set"]), START - HOUR);
        for (time, has_room) in [(START, false), (stepped, false), (stepped + 2 * MINUTE, true)] {
            clock.store(time, Relaxed);
            assert_eq!(
                run(&store, Op::Peek, ask, None).await.ok,
                has_room,
                "{algorithm} at {time}"
            );
        }
        assert_eq!(redis.calls_of(&["set"]), writes + 1, "only the step is written");
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_penalty_moves_back_with_the_servers_clock() {
    let (redis, clock) = (Redis::start(), Arc::new(AtomicU64::default()));
    let store = with_server_clock(&redis, clock.clone());
    for algorithm in Algorithm::ALL {
        let ask = Ask { block_for: 10 * MINUTE, ..Ask::new(at_once(algorithm, 2, "1m"), 1) };
        let stepped = START - HOUR;
        for (time, passed) in
            [(START, 2), (stepped, 0), (stepped + 10 * MINUTE - 1, 0), (stepped + 11 * MINUTE, 2)]
        {
            clock.store(time, Relaxed);
            assert_eq!(passes(&store, ask, 3).await, passed, "{algorithm} at {time}");
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_debt_or_a_long_penalty_is_not_taken_for_a_step_of_the_clock() {
    let (redis, clock) = (Redis::start(), Arc::new(AtomicU64::new(START)));
    let store = with_server_clock(&redis, clock.clone());
    let quota = Quota::token_bucket(10, "10m").unwrap();
    run(&store, Op::Settle { charged: 0, stamp: 0 }, Ask::new(quota, 70), None).await;
    for (minutes, passed) in [(0, 0), (60, 0), (61, 1)] {
        clock.store(START + minutes * MINUTE, Relaxed);
        assert_eq!(passes(&store, Ask::new(quota, 1), 2).await, passed, "after {minutes} min");
    }

    // The same debt under a short penalty.
    redis.run::<()>("FLUSHALL");
    clock.store(START, Relaxed);
    run(&store, Op::Settle { charged: 0, stamp: 0 }, Ask::new(quota, 70), None).await;
    for (minutes, passed) in [(0, 0), (0, 0), (59, 0), (61, 1)] {
        clock.store(START + minutes * MINUTE, Relaxed);
        let ask = Ask { block_for: MINUTE, ..Ask::new(quota, 1) };
        assert_eq!(passes(&store, ask, 2).await, passed, "after {minutes} min, with a penalty");
    }

    for algorithm in Algorithm::ALL {
        let ask = Ask { block_for: HOUR, ..Ask::new(at_once(algorithm, 2, "1m"), 1) };
        for (time, passed) in [(START, 2), (START + HOUR - 1, 0), (START + HOUR, 2)] {
            clock.store(time, Relaxed);
            assert_eq!(passes(&store, ask, 3).await, passed, "{algorithm}");
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_buckets_key_outlives_its_level_by_a_minute_at_most() {
    let redis = Redis::start();
    let (store, mut released) =
        (RedisStore::connect(&redis.url()).await.unwrap(), connection(&redis));
    let quota = Quota::token_bucket(1, "7s").unwrap().capacity(1_000).unwrap();
    let ask = Ask::new(quota, 1);
    for charge in 0..60 {
        if charge % 13 == 12 {
            assert!(released_script_passes(&mut released, &call(Op::Charge, ask, None)));
        }
        run(&store, Op::Charge, ask, None).await;
        let key = redis.keys().into_iter().find(|key| key.ends_with(":api")).unwrap();
        let life = redis.run::<u64>(&format!("PTTL {key}")) * 1_000;
        let level = run(&store, Op::Peek, ask, None).await.outcome(&quota, 1);
        let to_drain = level.reset_micros() - level.now_micros();
        assert!((to_drain..to_drain + 70 * SECOND).contains(&life), "{life} for {to_drain}");
    }
}
