//! The limiter and the real batcher on a link with random faults, in paused time.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, SystemTime},
};

use fastrand::Rng;
use futures_util::future::{join_all, pending};
use tidegate::{
    Clock, Limiter, MemoryStore, OnStoreError, Rule, Rules,
    store::{BoxFuture, Call, Readings, Store, StoreError, StoreErrorKind},
};
use tidegate_store::batch::{Batcher, Limits, Transport, in_time};
use tokio::time::{Instant, advance, sleep, sleep_until};

use crate::support::PausedClock;

const MILLI: Duration = Duration::from_millis(1);
const DEADLINE: Duration = Duration::from_millis(250);
const QUEUE: usize = 128;
const LIMIT: u32 = 8;
const PLENTY: u32 = 1_000;
const KEYS: u32 = 8;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// The server holds its requests, and then runs them.
    Pause,
    LostRequests,
    LostReplies,
    Refused,
    /// This process does not run.
    Stall,
}

#[derive(Clone, Copy)]
struct World {
    round_trip: Duration,
    fault: Fault,
    fault_ends: Instant,
    stalls: u32,
    stalled_for: Duration,
    /// The checks that have begun and not ended.
    outstanding: usize,
}

/// What passed under the `local` rule, by key and window's end: before that end, and after it.
type Passed = Arc<Mutex<BTreeMap<(u32, SystemTime), [u32; 2]>>>;

#[derive(Clone)]
struct Link {
    server: MemoryStore,
    world: Arc<Mutex<World>>,
    passed: Passed,
    clock: PausedClock,
}

impl Link {
    fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }

    async fn exchange(&self, calls: &[Call]) -> Result<Vec<Answer>, StoreError> {
        let one_way = self.world().round_trip / 2;
        sleep(one_way).await;
        let World { fault, fault_ends, .. } = *self.world();
        match fault {
            Fault::Refused => return Err(StoreError::new(StoreErrorKind::Unavailable, "refused")),
            Fault::LostRequests => pending().await,
            Fault::Pause => sleep_until(fault_ends).await,
            _ => {}
        }
        let answers = join_all(calls.iter().map(|call| self.server.run(call))).await;
        if fault == Fault::LostReplies {
            pending::<()>().await;
        }
        sleep(one_way).await;
        Ok(answers)
    }

    /// Brings on one of `faults` after another, with calm between them.
    async fn misbehave(self, faults: &[Fault], mut rng: Rng) {
        loop {
            sleep(rng.u32(20..600) * MILLI).await;
            let (fault, length) = (*rng.choice(faults).unwrap(), rng.u32(10..700) * MILLI);
            if fault == Fault::Stall {
                self.world().stalls += 1;
                self.world().stalled_for += length;
                advance(length).await;
            } else {
                self.world().fault = fault;
                self.world().fault_ends = Instant::now() + length;
                sleep(length).await;
                self.world().fault = Fault::None;
            }
        }
    }
}

type Answer = Result<Readings, StoreError>;

impl Transport for Link {
    type Job = Call;
    type Error = StoreError;

    const LIMITS: Limits = Limits {
        queue: QUEUE,
        batch_calls: 32,
        batch_work: Duration::from_millis(4),
        in_flight: 2..=16,
        gap: Duration::from_millis(1),
        per_round_trip: 8,
    };

    fn work(_: &Call) -> Duration {
        Duration::from_micros(4)
    }

    async fn send(
        &self,
        calls: &mut [Call],
        deadline: Duration,
    ) -> Result<Vec<Answer>, StoreError> {
        in_time(2 * deadline, self.exchange(calls)).await
    }
}

struct Batched(Batcher<Link>);

impl Store for Batched {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Answer> {
        let job = Call::new(call.op, call.items.clone(), call.now, call.deadline);
        Box::pin(self.0.run(call, job))
    }
}

/// What became of one check.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Passed,
    PassedDegraded,
    Refused,
    Overloaded,
}

fn rules() -> Rules {
    let lenient = || Rule::fixed_window(PLENTY, "366d").on_store_error(OnStoreError::Allow);
    let rules = Rules::builder().rule("local", Rule::fixed_window(LIMIT, "1s"));
    rules.rule("allow", lenient()).rule("once", lenient()).build().unwrap()
}

/// Checks `rule` and `key`, together with a counter that only request `number` charges.
async fn check(limiter: Limiter, link: Link, (rule, key): (&str, u32), number: usize) -> Fate {
    let (started, before) = (Instant::now(), *link.world());
    link.world().outstanding += 1;
    let decided =
        limiter.all([limiter.query(rule, key), limiter.query("once", number)]).check().await;
    link.world().outstanding -= 1;

    let after = *link.world();
    let running = started.elapsed().saturating_sub(after.stalled_for - before.stalled_for);
    let allowed = DEADLINE + (after.stalls - before.stalls) * (DEADLINE / 4 + MILLI);
    assert!(running <= allowed, "a check took {running:?}");
    if let (Ok(decision), "local") = (&decided, rule)
        && decision.is_allowed()
    {
        // It counts as of the window in which it was asked.
        let now = SystemTime::UNIX_EPOCH + link.clock.now();
        let mut end = decision.reset();
        while end - Duration::from_secs(1) > now - started.elapsed() {
            end -= Duration::from_secs(1);
        }
        let is_late = now >= end;
        let mut passed = link.passed.lock().unwrap();
        passed.entry((key, end)).or_default()[usize::from(is_late)] += 1;
    }
    match decided {
        Ok(decision) if !decision.is_allowed() => Fate::Refused,
        Ok(decision) if decision.is_degraded() => Fate::PassedDegraded,
        Ok(_) => Fate::Passed,
        Err(error) => {
            // One client's calls may take half of the queue.
            assert!(rule == "local" && before.outstanding >= QUEUE / 2, "{error}");
            assert_eq!(error.store_error().unwrap().kind(), StoreErrorKind::Overloaded);
            Fate::Overloaded
        }
    }
}

/// Three seconds of open-loop checks, in bursts of at most `burst`.
async fn simulate(seed: u64, faults: &'static [Fault], burst: u32) -> Vec<Fate> {
    let (mut rng, clock) = (Rng::with_seed(seed), PausedClock::start());
    let world = World {
        round_trip: rng.choice([0, 2, 20, 80]).unwrap() * MILLI,
        fault: Fault::None,
        fault_ends: Instant::now(),
        stalls: 0,
        stalled_for: Duration::ZERO,
        outstanding: 0,
    };
    let link = Link {
        server: MemoryStore::new(),
        world: Arc::new(Mutex::new(world)),
        passed: Arc::default(),
        clock,
    };
    let builder = || Limiter::builder(rules()).clock(clock).deadline(DEADLINE);
    let limiter = builder().store(Batched(Batcher::new(link.clone()))).build();
    let mishaps = tokio::spawn(link.clone().misbehave(faults, rng.fork()));
    let mut checks = Vec::new();
    for _ in 0..300 {
        for _ in 0..if rng.u8(..150) == 0 { burst } else { rng.u32(..4) } {
            let counter = (rng.choice(["local", "local", "allow"]).unwrap(), rng.u32(..KEYS));
            checks.push(tokio::spawn(check(limiter.clone(), link.clone(), counter, checks.len())));
        }
        sleep(10 * MILLI).await;
    }
    let fates = Vec::from_iter(join_all(checks).await.into_iter().map(Result::unwrap));
    mishaps.abort();
    sleep(4 * DEADLINE).await;

    // Behind a wrapper, the server's tables are reached by the keys' digests.
    let server = builder().store(Direct(link.server)).build();
    for (number, fate) in fates.iter().enumerate() {
        let charges = PLENTY - server.peek("once", number).await.unwrap().remaining();
        let expected = match fate {
            Fate::Passed => 1..=1,
            Fate::Overloaded => 0..=0,
            Fate::PassedDegraded | Fate::Refused => 0..=1,
        };
        assert!(expected.contains(&charges), "seed {seed}: {fate:?} was charged {charges} times");
    }
    if faults.contains(&Fault::LostRequests) {
        // A charge with no answer is assumed to have run, so the store never hears of a lost one.
        return fates;
    }
    let mut carried = BTreeMap::new();
    for (&(key, end), &[on_time, late]) in &*link.passed.lock().unwrap() {
        // A check whose answer crossed a window's end may count in either window.
        let passed = on_time + carried.get(&(key, end)).unwrap_or(&0);
        assert!(passed <= LIMIT, "seed {seed}: {passed} passed in one window");
        carried.insert((key, end + Duration::from_secs(1)), (passed + late).saturating_sub(LIMIT));
    }
    fates
}

struct Direct(MemoryStore);

impl Store for Direct {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Answer> {
        self.0.run(call)
    }
}

#[tokio::test(start_paused = true)]
async fn faults_cause_no_early_503_no_late_answer_no_double_charge_and_no_fresh_quota() {
    let faults =
        &[Fault::LostRequests, Fault::Pause, Fault::LostReplies, Fault::Refused, Fault::Stall];
    let mut fates = Vec::new();
    for seed in 0..36 {
        let faults = if seed < 24 { &faults[1..] } else { faults };
        fates.extend(simulate(seed, faults, if seed % 3 == 0 { 200 } else { 20 }).await);
    }
    for fate in [Fate::Passed, Fate::PassedDegraded, Fate::Refused, Fate::Overloaded] {
        assert!(fates.contains(&fate), "no check was {fate:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn stalls_alone_leave_every_decision_to_the_store() {
    for seed in 0..8 {
        let fates = simulate(seed, &[Fault::Stall], 20).await;
        assert!(
            fates.iter().all(|fate| matches!(fate, Fate::Passed | Fate::Refused)),
            "seed {seed}"
        );
    }
}
