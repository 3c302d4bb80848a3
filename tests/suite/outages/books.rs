//! Several processes keep books on a store that pauses, loses messages and restarts, in paused time.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use fastrand::Rng;
use futures_util::future::{join_all, pending};
use tidegate::{
    Limiter, MemoryStore, OnStoreError, Period, Rule, Rules,
    store::{BoxFuture, Call, Op, Readings, Store, StoreError, StoreErrorKind},
};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::support::PausedClock;

const MILLI: Duration = Duration::from_millis(1);
const RULES: [&str; 4] = ["ample", "tight", "monthly", "strict"];
const KEYS: usize = 3;
const PERMITS: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    Pause,
    /// Calls on their way lose their answers, and new ones are refused.
    Restart,
    LostReplies,
    LostRequests,
}

struct World {
    fault: Fault,
    fault_ends: Instant,
    rng: Rng,
    /// The calls that the store did not answer, and the most by which they can have moved a count.
    unanswered: u64,
    in_doubt: u64,
    /// What was admitted and settled, by rule and key.
    books: [[u64; KEYS]; RULES.len()],
}

#[derive(Clone)]
struct Server {
    memory: MemoryStore,
    world: Arc<Mutex<World>>,
}

impl Server {
    fn with<T>(&self, change: impl FnOnce(&mut World) -> T) -> T {
        change(&mut self.world.lock().unwrap())
    }

    fn leave_unanswered(&self, call: &Call) {
        let charged = if let Op::Settle { charged, .. } = call.op { charged } else { 0 };
        let amount: u32 = call.items.iter().map(|item| item.ask.cost.abs_diff(charged)).sum();
        let is_probe = call.items[0].rule.is_empty();
        self.with(|world| {
            world.unanswered += u64::from(!is_probe);
            world.in_doubt += u64::from(if is_probe { 0 } else { amount });
        });
    }

    async fn misbehave(self, faults: &[Fault]) {
        for _ in 0..5 {
            sleep(self.with(|it| it.rng.u32(50..900)) * MILLI).await;
            let ends = Instant::now() + self.with(|it| it.rng.u32(10..1_500)) * MILLI;
            self.with(|it| (it.fault, it.fault_ends) = (*it.rng.choice(faults).unwrap(), ends));
            sleep_until(ends).await;
            self.with(|it| it.fault = Fault::None);
        }
    }
}

impl Store for Server {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        Box::pin(async move {
            let one_way = || sleep(self.with(|it| it.rng.u32(..15)) * MILLI);
            let down = || StoreError::new(StoreErrorKind::Unavailable, "it is restarting");
            one_way().await;
            let (fault, ends) = self.with(|it| (it.fault, it.fault_ends));
            match fault {
                Fault::Restart => return Err(down()),
                Fault::Pause => sleep_until(ends + self.with(|it| it.rng.u32(..30)) * MILLI).await,
                Fault::LostRequests => {
                    self.leave_unanswered(call);
                    pending().await
                }
                _ => {}
            }
            let readings = self.memory.run(call).await;
            one_way().await;
            let fault = self.with(|it| it.fault);
            if matches!(fault, Fault::Restart | Fault::LostReplies) {
                self.leave_unanswered(call);
                return if fault == Fault::Restart {
                    Err(down().unanswered())
                } else {
                    pending().await
                };
            }
            readings
        })
    }
}

fn rules() -> Rules {
    let ample = || Rule::fixed_window(1_000_000, "366d");
    let rules = Rules::builder()
        .rule("ample", ample())
        .rule("tight", Rule::sliding_window(300, "366d"))
        .rule("monthly", Rule::calendar(9_000, Period::Month).on_store_error(OnStoreError::Allow))
        .rule("strict", ample().on_store_error(OnStoreError::Deny));
    rules.rule("permits", Rule::in_flight(PERMITS)).build().unwrap()
}

/// One request, which ends in any of the ways that a request can.
async fn act(limiter: Limiter, server: Server, mut rng: Rng) {
    let (rule, key, cost) = (rng.usize(..RULES.len()), rng.usize(..KEYS), rng.u32(1..20));
    let (work, actual) = (rng.u32(..600) * MILLI, rng.u32(..30));
    let patience = if rng.u8(..8) == 0 { rng.u32(..300) } else { 9_999 } * MILLI;
    if rng.u8(..4) == 0 {
        let _permit = timeout(patience, limiter.query("permits", key).hold()).await;
        return sleep(work * rng.choice([1, 1, 1, 40]).unwrap()).await;
    }
    let reserving = timeout(patience, limiter.query(RULES[rule], key).cost(cost).reserve());
    let Ok(Ok(mut receipt)) = reserving.await else { return };
    sleep(work).await;
    let billed = match rng.u8(..5) {
        0 => cost,
        1 => receipt.refund().await.map(|()| 0).unwrap(),
        2 => receipt.settle(actual).await.map(|()| actual).unwrap(),
        3 => timeout(patience / 40, receipt.settle(actual)).await.map_or(actual, |_| actual),
        _ => {
            receipt.settle_on_drop(actual);
            actual
        }
    };
    server.with(|world| world.books[rule][key] += u64::from(billed));
}

/// Gives the number of unanswered calls.
async fn simulate(seed: u64, faults: &'static [Fault]) -> u64 {
    let (mut rng, clock) = (Rng::with_seed(seed), PausedClock::start());
    let world = World {
        fault: Fault::None,
        fault_ends: Instant::now(),
        rng: rng.fork(),
        unanswered: 0,
        in_doubt: 0,
        books: Default::default(),
    };
    let server = Server { memory: MemoryStore::new(), world: Arc::new(Mutex::new(world)) };
    let start = |()| {
        let builder = Limiter::builder(rules()).store(server.clone()).clock(clock);
        builder.deadline(250 * MILLI).build()
    };
    let processes = [(); 3].map(start);
    let mut tasks = vec![tokio::spawn(server.clone().misbehave(faults))];
    for _ in 0..500 {
        let limiter = rng.choice(&processes).unwrap().clone();
        tasks.push(tokio::spawn(act(limiter, server.clone(), rng.fork())));
        sleep(rng.u32(..24) * MILLI).await;
    }
    join_all(tasks).await.into_iter().for_each(Result::unwrap);
    sleep(Duration::from_secs(12)).await;

    let healths = processes.each_ref().map(|it| it.store_health().unwrap());
    assert!(
        healths.iter().all(|it| it.backlog == 0 && it.given_up == 0),
        "seed {seed}: {healths:?}"
    );
    let (books, unanswered, in_doubt) = server.with(|it| (it.books, it.unanswered, it.in_doubt));
    assert_eq!(healths.iter().map(|it| it.unanswered).sum::<u64>(), unanswered, "seed {seed}");
    let (auditor, mut error) = (start(()), 0);
    for key in 0..KEYS {
        for (rule, books) in RULES.into_iter().zip(books) {
            error += auditor.peek(rule, key).await.unwrap().used().abs_diff(books[key]);
        }
        error += auditor.peek("permits", key).await.unwrap().used();
    }
    assert!(error <= in_doubt, "seed {seed}: off by {error}, with {in_doubt} in doubt");
    sleep(Duration::from_secs(30)).await;
    for key in 0..KEYS {
        assert_eq!(auditor.peek("permits", key).await.unwrap().remaining(), PERMITS, "seed {seed}");
    }
    unanswered
}

#[tokio::test(start_paused = true)]
async fn pauses_leave_every_count_exact_and_no_permit_taken() {
    for seed in 0..25 {
        assert_eq!(simulate(seed, &[Fault::Pause]).await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn counts_are_off_only_by_the_calls_that_are_reported_unanswered() {
    let all = &[Fault::Pause, Fault::Restart, Fault::LostReplies, Fault::LostRequests];
    for faults in [&all[..2], &all[..3], all] {
        let mut unanswered = 0;
        for seed in 0..12 {
            unanswered += simulate(seed, faults).await;
        }
        assert!(unanswered > 0);
    }
}
