//! The suite that every [`Store`] must pass. It needs the feature `conformance`, and no runtime of
//! its own.
//!
//! ```no_run
//! # async fn test(store: impl tidegate_store::Store) {
//! tidegate_store::conformance::run(&store).await.unwrap();
//! # }
//! ```
//!
//! It makes about 7,000 calls, on keys that no other run uses. It covers calendar quotas if the
//! feature `calendar` is on.

mod billing;
mod calendar;
mod cases;
mod leases;
mod random;
mod scenarios;

use std::{
    fmt::Debug,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use tidegate_core::{Ask, ConfigError, Key, Micros, Op, Readings};
use tidegate_memory::TimeSource;

use crate::{Call, Item, Store};

/// Expected values from an independent exact model: one rule and its steps on each line.
pub const DECISIONS: &str = include_str!("decisions.jsonl");

/// Expected ends of calendar periods: a rule, a time and its period's end on each line, in seconds.
pub const CALENDAR: &str = include_str!("calendar.jsonl");

const SECOND: Micros = 1_000_000;
const START: Micros = 1_800_000_000 * SECOND;

/// The first way in which a store differed from the reference.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Failure(String);

impl From<ConfigError> for Failure {
    fn from(error: ConfigError) -> Self {
        Self(error.to_string())
    }
}

/// Runs the whole suite on `store`.
///
/// # Errors
///
/// At the first call that fails, or whose answer is not the reference's.
pub async fn run(store: &dyn Store) -> Result<(), Failure> {
    let subject = Subject::new(store);
    cases::reproduce(&subject).await?;
    scenarios::run(&subject).await?;
    billing::run(&subject).await?;
    calendar::run(&subject).await?;
    leases::run(&subject).await?;
    random::compare(&subject, 1, 60).await
}

/// Compares `store` with the reference on `sequences` further random sequences of operations.
///
/// # Errors
///
/// As for [`run`].
pub async fn run_random(store: &dyn Store, seed: u64, sequences: u32) -> Result<(), Failure> {
    random::compare(&Subject::new(store), seed, sequences).await
}

/// The store under test, and the source of keys that it has never seen.
struct Subject<'a> {
    store: &'a dyn Store,
    started: Micros,
}

impl<'a> Subject<'a> {
    fn new(store: &'a dyn Store) -> Self {
        Self { store, started: TimeSource::system().now() }
    }

    fn fresh_item(&self, ask: Ask) -> Item {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        // A rule of its own, so that one sequence's clock says nothing about another's.
        let rule = format!("conformance-{number}").into();
        Item { rule, key: Key::new((self.started, number)).digest(), ask }
    }

    async fn call(&self, op: Op, items: &[Item], now: Option<Micros>) -> Result<Readings, Failure> {
        let call = Call::new(op, items.iter().cloned(), now, Duration::from_secs(30));
        let readings = self.store.run(&call).await;
        let readings = readings.map_err(|error| Failure(format!("{call:?} failed: {error}")))?;
        expect(readings.len(), items.len(), || format!("readings for {call:?}"))?;
        Ok(readings)
    }

    /// How many of `count` charges, one after another, pass every rule.
    async fn passes(&self, items: &[Item], count: u32, at: Micros) -> Result<u32, Failure> {
        let mut passed = 0;
        for _ in 0..count {
            let readings = self.call(Op::Charge, items, Some(at)).await?;
            passed += u32::from(readings.iter().all(|reading| reading.ok));
        }
        Ok(passed)
    }
}

fn expect<T: PartialEq + Debug>(got: T, want: T, what: impl Fn() -> String) -> Result<(), Failure> {
    if got == want {
        return Ok(());
    }
    Err(Failure(format!("{}: expected {want:?}, got {got:?}", what())))
}
