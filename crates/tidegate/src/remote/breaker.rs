//! The deadline of each call, and the breaker that stops calls from waiting on a dead store.

use std::{
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tidegate_core::{Op, Readings, StoreError, StoreErrorKind, micros};
use tidegate_memory::{LogThrottle, TimeSource};
use tidegate_store::{Call, Item, Store, lock, no_answer};

use crate::{
    runtime::{self, Instant},
    telemetry::StoreTelemetry,
};

/// The breaker opens after this many failures in a row, once the store has also answered nothing
/// for half a deadline. A busy store, or one with a single dead shard, still answers.
const FAILURES_TO_OPEN: u32 = 3;
const PROBE_PAUSE: Duration = Duration::from_millis(250);
/// Where nothing runs in the background, one request in this time waits as the probe.
const TRIAL_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct GuardedStore {
    deadline: Duration,
    store: Arc<dyn Store>,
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

    /// Runs `op` on `items`, unless the breaker is open.
    pub(super) async fn run(
        self: &Arc<Self>,
        op: Op,
        items: impl IntoIterator<Item = Item>,
    ) -> Result<Readings, StoreError> {
        if self.is_open.load(Relaxed) {
            self.ask_breaker().inspect_err(|error| self.warn(error))?;
        }
        let call = Call::new(op, items, self.time.supplied_now(), self.deadline);
        self.attempt(&call).await.inspect_err(|error| {
            self.warn(error);
            if !matches!(error.kind(), StoreErrorKind::Key | StoreErrorKind::Overloaded) {
                self.failed(error);
            }
        })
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

    async fn attempt(&self, call: &Call) -> Result<Readings, StoreError> {
        let started = self.telemetry.start();
        let answer = match runtime::within(self.deadline, self.store.run(call)).await {
            Some(Ok(readings)) if readings.len() != call.items.len() => {
                let message = "it did not give one reading for each item";
                Err(StoreError::new(StoreErrorKind::Unavailable, message))
            }
            Some(answer) => answer,
            None => Err(no_answer(self.deadline)),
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
        let cause = StoreError::new(error.kind(), format!("the breaker is open after: {error}"));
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
    fn ask_breaker(self: &Arc<Self>) -> Result<(), StoreError> {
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
    async fn probe(&self) {
        let _ =
            self.attempt(&Call::probe(self.age(), self.time.supplied_now(), self.deadline)).await;
    }
}
