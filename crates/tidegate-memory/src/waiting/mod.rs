//! Waiting in line for a quota, for every limiter.
//!
//! Only the waiter at the head of a key's line asks the limiter and sleeps on a timer. So waiters
//! pass in order, a large cost is not overtaken, and one token wakes one task. Nothing is reserved
//! ahead of time, so a waiter that leaves has spent nothing. On a shared store, each
//! waiter that passes also gives turns to the next ones, so that their round trips overlap.

mod line;
mod pace;

use std::{num::NonZeroU32, pin::pin, time::Duration};

use futures_util::future::{Either, select};
pub use line::Waiters;
use pace::Pace;
use tidegate_core::{Ask, CheckError, Micros, Op, Quota, Reading};

use crate::TimeSource;

/// The most timer lateness that a waiter is credited; see [`Ask::waited`]. A process that stalls
/// for longer does not make up for it with a burst.
const LATENESS_FORGIVEN: Micros = 5_000;
/// A waiter that may not hear of a refund or a reset, such as another process's, asks again this often.
const LONGEST_SHARED_SLEEP: Micros = 1_000_000;
/// Nobody knows when a permit will be freed, and another process frees one unseen.
const PERMIT_POLL: Micros = 100_000;
/// On Workers one request may not wake another, and a cancelled one is never dropped. There each
/// waiter stands alone, on a timer of its own.
const SHARES_LINES: bool = !cfg!(all(target_arch = "wasm32", target_os = "unknown"));

/// One wait: which line to stand in, for what, and for how long at most.
#[derive(Clone, Copy, Debug)]
pub struct WaitLine {
    /// A hash of the rule and key.
    pub id: u64,
    /// What to ask for at the head of the line.
    pub ask: Ask,
    /// How many may stand in the line. One more gives up at once.
    pub most_waiting: Option<NonZeroU32>,
    /// The end of the longest wait that the caller accepts.
    pub give_up_at: Option<Micros>,
    /// When another quota takes the place of the ask's. No wait is reckoned to go past that.
    pub changes_at: Option<Micros>,
    /// Whether each try is a round trip to a shared store.
    pub is_remote: bool,
    /// Whether quota can come back with no nudge to this line.
    pub misses_refunds: bool,
}

impl Waiters {
    /// Waits until `attempt` admits the ask, and returns what that attempt gave beside its reading.
    /// An attempt also says which quota it judged by, since limits can change during a wait.
    ///
    /// # Errors
    ///
    /// The cost is above the capacity, the wait would be too long, or an attempt failed.
    pub async fn wait<T, E: From<CheckError>, Tried>(
        &self,
        time: &TimeSource,
        line: WaitLine,
        attempt: impl Fn(Op, Ask) -> Tried,
    ) -> Result<T, E>
    where
        Tried: Future<Output = Result<(Reading, Quota, T), E>>,
    {
        let WaitLine { id, ask, most_waiting, give_up_at, changes_at, is_remote, misses_refunds } =
            line;
        ask.quota.check_cost(ask.cost)?;
        let arrived = time.now();
        let too_long =
            |wait: Micros| CheckError::WaitTooLong { needed: Duration::from_micros(wait) };
        let within_limit = |from: Micros, wait: Micros| {
            let wait = changes_at.map_or(wait, |at| wait.min(at.saturating_sub(from)));
            match give_up_at {
                Some(at) if from.saturating_add(wait) > at => Err(too_long(wait)),
                _ => Ok(wait),
            }
        };

        let own = Self::default();
        let waiters = if SHARES_LINES { self } else { &own };
        let mut place = waiters.join(id, ask.cost, most_waiting).ok_or(too_long(0))?;
        let mut has_waited = place.cost_ahead() > 0;
        if has_waited && give_up_at.is_some() {
            let (reading, quota, _) = attempt(Op::Peek, ask).await?;
            // Those ahead may have passed while the store answered, and must not count twice.
            let total = place.cost_ahead() + u64::from(ask.cost);
            within_limit(
                arrived,
                if ask.quota.is_in_flight() { 0 } else { reading.least_wait(&quota, total) },
            )?;
        }

        loop {
            match give_up_at {
                None => place.turn().await,
                Some(at) => {
                    if let Either::Right(_) =
                        select(pin!(place.turn()), time.sleep_until(at + 1)).await
                    {
                        return Err(too_long(time.now().saturating_sub(arrived)).into());
                    }
                }
            }
            if let Some(turn_at) = place.turn_at().filter(|&at| at > time.now()) {
                let turn_at = turn_at.min(give_up_at.unwrap_or(Micros::MAX));
                select(pin!(place.nudged()), time.sleep_until(turn_at)).await;
            }
            let asked_at = time.now();
            let waited = if has_waited { asked_at.saturating_sub(arrived) } else { 0 };
            let (reading, quota, passed) =
                attempt(Op::Charge, Ask { waited: waited.min(LATENESS_FORGIVEN), ..ask }).await?;
            if reading.ok {
                let pace = || Pace { reading, quota, asked_at, answered_at: time.now() };
                place.pace = is_remote.then(pace);
                return Ok(passed);
            }
            place.fall_back_in_line();
            // A store's own clock may differ from ours, so only the length of its wait carries over.
            let now = time.now();
            let from = if (asked_at..=now).contains(&reading.now) && !ask.quota.is_in_flight() {
                reading.now
            } else {
                now
            };
            let wait = match give_up_at.filter(|_| ask.quota.is_in_flight()) {
                Some(at) => at.saturating_sub(now).clamp(1, PERMIT_POLL),
                None => reading.outcome(&quota, ask.cost).wait_micros(),
            };
            let wait = within_limit(from, wait)?;
            let sleep = if misses_refunds { wait.min(LONGEST_SHARED_SLEEP) } else { wait };
            select(pin!(place.nudged()), time.sleep_until(from.saturating_add(sleep))).await;
            has_waited = true;
        }
    }
}
