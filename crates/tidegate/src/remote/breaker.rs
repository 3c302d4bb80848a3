//! The deadline of each call, and the breaker that stops calls from waiting on a dead store.

use std::{
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tidegate_core::{BoxFuture, Micros, Op, Readings, StoreError, StoreErrorKind, micros};
use tidegate_memory::{LogThrottle, TimeSource};
use tidegate_store::{Call, Item, LATE_ANSWER_WAIT, Store, lock, no_answer};

use crate::{
    runtime::{self, Instant},
    telemetry::{self, StoreTelemetry},
};

/// The breaker opens after this many failures in a row, once the store has also answered nothing
/// for half a deadline. A busy store, or one with a single dead shard, still answers.
const FAILURES_TO_OPEN: u32 = 3;
const PROBE_PAUSE: Duration = Duration::from_millis(250);
/// Where nothing runs in the background, one request in this time waits as the probe.
const TRIAL_PAUSE: Duration = Duration::from_secs(1);

type Answer = Result<Readings, StoreError>;

/// A call that failed or missed its deadline.
pub(super) struct Missed {
    pub(super) error: StoreError,
    /// The answer that may yet come.
    pub(super) late: Option<BoxFuture<'static, Answer>>,
}

/// What became of a [`Missed`] call.
pub(super) enum Heard {
    Ran(Readings),
    NotRun,
    /// It is assumed to have run.
    Nothing,
}

impl From<StoreError> for Missed {
    fn from(error: StoreError) -> Self {
        Self { error, late: None }
    }
}

pub(super) struct GuardedStore {
    pub(super) deadline: Duration,
    store: Arc<dyn Store>,
    pub(super) is_sharded: bool,
    /// How far the store's clock is ahead of `time`, as far as its answers show.
    lead: AtomicI64,
    pub(super) unanswered: AtomicU64,
    /// The probe reads time as real calls do, since some servers deny scripts their clock.
    pub(super) time: TimeSource,
    is_open: AtomicBool,
    failures_in_a_row: AtomicU32,
    created: Instant,
    /// Microseconds after `created`, plus one; 0 before the first answer.
    last_answer: AtomicU64,
    outage: Mutex<Option<Outage>>,
    telemetry: StoreTelemetry,
    failure_warning: LogThrottle,
}

struct Outage {
    cause: StoreError,
    last_trial: Instant,
    /// Alive as long as the probing task is, which may end with its runtime.
    prober: Weak<()>,
}

impl GuardedStore {
    pub(super) fn new(store: Arc<dyn Store>, deadline: Duration, time: TimeSource) -> Self {
        Self {
            deadline,
            is_sharded: store.is_sharded(),
            lead: AtomicI64::new(0),
            unanswered: AtomicU64::new(0),
            store,
            time,
            is_open: AtomicBool::new(false),
            failures_in_a_row: AtomicU32::new(0),
            created: Instant::now(),
            last_answer: AtomicU64::new(0),
            outage: Mutex::new(None),
            telemetry: StoreTelemetry::default(),
            failure_warning: LogThrottle::default(),
        }
    }

    /// Runs `op` on `items`, as of `at` if that is given, and waits `wait` for the answer. The caller
    /// has [asked the breaker](GuardedStore::ask_breaker).
    pub(super) async fn run(
        self: &Arc<Self>,
        op: Op,
        items: impl IntoIterator<Item = Item>,
        at: Option<Micros>,
        wait: Duration,
    ) -> Result<Readings, Missed> {
        let now = at.map(|at| self.time_there(at)).or_else(|| self.time.supplied_now());
        let (call, asked_at) = (Call::new(op, items, now, self.deadline), self.time.now());
        let answer = self.attempt(call, wait).await;
        match &answer {
            Ok(readings) if at.is_none() => self.compare_clocks(asked_at, readings[0].now),
            Ok(_) => {}
            Err(Missed { error, .. }) => {
                self.warn(error);
                if error.is_outage() {
                    self.failed(error);
                }
            }
        }
        answer
    }

    /// Waits for a late answer.
    pub(super) async fn listen(&self, late: BoxFuture<'static, Answer>) -> Heard {
        self.heard(runtime::within(LATE_ANSWER_WAIT, late).await)
    }

    pub(super) fn heard(&self, answer: Option<Answer>) -> Heard {
        match answer {
            Some(Ok(readings)) => Heard::Ran(readings),
            Some(Err(error)) if !error.may_have_run() => Heard::NotRun,
            _ => {
                self.unanswered.fetch_add(1, Relaxed);
                telemetry::count_unanswered();
                Heard::Nothing
            }
        }
    }

    /// The store read `its_time` after `asked_at`. If that was before now, the two clocks agree.
    fn compare_clocks(&self, asked_at: Micros, its_time: Micros) {
        let ours = its_time.min(self.time.now()).max(asked_at);
        self.lead.store(its_time.wrapping_sub(ours).cast_signed(), Relaxed);
    }

    pub(super) fn lead(&self) -> i64 {
        self.lead.load(Relaxed)
    }

    /// What the store's clock showed at `time` on the limiter's.
    pub(super) fn time_there(&self, time: Micros) -> Micros {
        time.saturating_add_signed(self.lead())
    }

    /// While the breaker is open, why.
    pub(super) fn outage(&self) -> Option<StoreError> {
        lock(&self.outage).as_ref().map(|outage| outage.cause.clone())
    }

    fn warn(&self, error: &StoreError) {
        if self.failure_warning.is_due(self.time.now()) {
            tracing::warn!(
                target: "tidegate",
                kind = ?error.kind(),
                error = error.to_string(),
                "a call to the store failed; this is logged once a minute",
            );
        }
    }

    async fn attempt(&self, call: Call, wait: Duration) -> Result<Readings, Missed> {
        let (started, store) = (self.telemetry.start(), self.store.clone());
        let mut answer: BoxFuture<'static, Answer> = Box::pin(async move {
            let readings = store.run(&call).await?;
            let message = "it did not give one reading for each item";
            let is_whole = readings.len() == call.items.len();
            let error = || StoreError::new(StoreErrorKind::Unavailable, message).unanswered();
            is_whole.then_some(readings).ok_or_else(error)
        });
        let answer = match runtime::within(wait, &mut answer).await {
            Some(answer) => answer.map_err(Missed::from),
            None => Err(Missed { error: no_answer(self.deadline), late: Some(answer) }),
        };
        self.telemetry.called(started, answer.is_err());
        if answer.is_ok() {
            self.answered();
        }
        answer
    }

    fn age(&self) -> u64 {
        micros(self.created.elapsed()) + 1
    }

    fn answered(&self) {
        self.last_answer.store(self.age(), Relaxed);
        self.failures_in_a_row.store(0, Relaxed);
        if !self.is_open.load(Relaxed) {
            return;
        }
        let mut outage = lock(&self.outage);
        if outage.take().is_some() {
            self.is_open.store(false, Relaxed);
            self.telemetry.breaker_moved(false);
            tracing::info!(target: "tidegate", "the store answers again; the breaker is closed");
        }
    }

    fn failed(self: &Arc<Self>, error: &StoreError) {
        let failures = self.failures_in_a_row.fetch_add(1, Relaxed).saturating_add(1);
        let last_answer = self.last_answer.load(Relaxed);
        let is_silent =
            last_answer == 0 || self.age().saturating_sub(last_answer) >= micros(self.deadline / 2);
        if failures < FAILURES_TO_OPEN || !is_silent {
            return;
        }
        let mut outage = lock(&self.outage);
        if outage.is_some() {
            return;
        }
        let cause = open_after(error);
        *outage = Some(Outage { cause, last_trial: Instant::now(), prober: self.start_probing() });
        self.is_open.store(true, Relaxed);
        self.telemetry.breaker_moved(true);
        tracing::error!(
            target: "tidegate",
            error = error.to_string(),
            "the store is down; the breaker is open and each rule's `on_store_error` decides",
        );
    }

    /// Fails while the breaker is open, unless this call is to be the probe.
    #[inline]
    pub(super) fn ask_breaker(self: &Arc<Self>) -> Result<(), StoreError> {
        match self.is_open.load(Relaxed) {
            true => self.ask_open_breaker().inspect_err(|error| self.warn(error)),
            false => Ok(()),
        }
    }

    fn ask_open_breaker(self: &Arc<Self>) -> Result<(), StoreError> {
        let mut outage = lock(&self.outage);
        let Some(outage) = &mut *outage else { return Ok(()) };
        if runtime::CAN_SPAWN {
            if outage.prober.strong_count() == 0 {
                outage.prober = self.start_probing();
            }
        } else if outage.last_trial.elapsed() >= TRIAL_PAUSE {
            outage.last_trial = Instant::now();
            return Ok(());
        }
        Err(outage.cause.clone())
    }

    fn start_probing(self: &Arc<Self>) -> Weak<()> {
        let (store, alive) = (Arc::downgrade(self), Arc::new(()));
        let prober = Arc::downgrade(&alive);
        runtime::spawn(async move {
            let is_mine = |outage: &Outage| outage.prober.ptr_eq(&Arc::downgrade(&alive));
            loop {
                runtime::sleep(PROBE_PAUSE).await;
                match store.upgrade() {
                    Some(store) if lock(&store.outage).as_ref().is_some_and(is_mine) => {
                        store.probe().await
                    }
                    _ => return,
                }
            }
        });
        prober
    }

    /// The key varies, so that one dead shard cannot hold the breaker open.
    pub(super) async fn probe(&self) {
        let call = Call::probe(self.age(), self.time.supplied_now(), self.deadline);
        let asked_at = self.time.now();
        match self.attempt(call, self.deadline).await {
            Ok(readings) => self.compare_clocks(asked_at, readings[0].now),
            // The log and the store's health give the present cause, not the first.
            Err(Missed { error, .. }) => {
                let cause = open_after(&error);
                let mut outage = lock(&self.outage);
                let Some(outage) = outage.as_mut() else { return };
                if std::mem::replace(&mut outage.cause, cause).kind() != error.kind() {
                    let error = error.to_string();
                    tracing::warn!(target: "tidegate", error, "the store fails for another reason now");
                }
            }
        }
    }
}

/// The error of each call that the breaker stops.
fn open_after(error: &StoreError) -> StoreError {
    StoreError::new(error.kind(), format!("the breaker is open after: {error}")).unsent()
}
