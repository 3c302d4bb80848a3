//! Waiting in line for a quota, for every limiter.
//!
//! Only the waiter at the head of a key's line asks the limiter and sleeps on a timer. So waiters
//! pass in order, a large cost is not overtaken, and one token wakes one task. Nothing is reserved
//! ahead of time, so a waiter that leaves has spent nothing.

use std::{
    collections::{BTreeMap, HashMap},
    future::{Future, poll_fn},
    pin::pin,
    sync::{Mutex, MutexGuard, PoisonError},
    task::{Poll, Waker},
    time::Duration,
};

use futures_util::future::{Either, select};

use crate::{Ask, CheckError, Micros, Op, Reading, TimeSource, micros};

/// The most timer lateness that a waiter is credited; see [`Ask::waited`]. A process that stalls
/// for longer does not make up for it with a burst.
const LATENESS_FORGIVEN: Micros = 5_000;

/// On Workers one request may not wake another, and a cancelled one is never dropped. There each
/// waiter stands alone, on a timer of its own.
const SHARES_LINES: bool = !cfg!(all(target_arch = "wasm32", target_os = "unknown"));

/// The lines of waiters of one limiter.
#[derive(Debug, Default)]
pub struct Waiters(Mutex<HashMap<u64, Line>>);

#[derive(Debug, Default)]
struct Line {
    next_ticket: u64,
    total_cost: u64,
    /// The cost of all who have passed or given up.
    cost_left: u64,
    waiting: BTreeMap<u64, Option<Waker>>,
}

/// One wait: which line to stand in, for what, and for how long at most.
#[derive(Clone, Copy, Debug)]
pub struct WaitLine {
    /// A hash of the rule and key.
    pub id: u64,
    /// What to ask for at the head of the line.
    pub ask: Ask,
    /// The longest wait that the caller accepts.
    pub longest: Option<Duration>,
}

/// The limiter's answer to one try: its reading, and what the wait returns if that passed.
pub type Attempt<T> = (Reading, T);

impl Waiters {
    /// Waits until `attempt` admits the ask, and returns what that attempt gave.
    pub async fn wait<T, E: From<CheckError>, Tried>(
        &self,
        time: &TimeSource,
        line: WaitLine,
        attempt: impl Fn(Op, Ask) -> Tried,
    ) -> Result<T, E>
    where
        Tried: Future<Output = Result<Attempt<T>, E>>,
    {
        let WaitLine { id, ask, longest } = line;
        ask.quota.check_cost(ask.cost)?;
        if ask.cost == 0 {
            return Ok(attempt(Op::Charge, ask).await?.1);
        }
        let arrived = time.now();
        let give_up_at = longest.map(|longest| arrived + micros(longest));
        let within_limit = |from: Micros, wait: Micros| match give_up_at {
            Some(at) if from.saturating_add(wait) > at => {
                Err(CheckError::WaitTooLong { needed: Duration::from_micros(wait) })
            }
            _ => Ok(()),
        };

        let own = Self::default();
        let (place, cost_ahead) = if SHARES_LINES { self } else { &own }.join(id, ask.cost);
        let mut has_waited = cost_ahead > 0;
        match give_up_at {
            Some(give_up_at) if has_waited => {
                let (reading, _) = attempt(Op::Peek, ask).await?;
                // Those ahead may have passed while the store answered, and must not count twice.
                let total = place.still_ahead(cost_ahead) + u64::from(ask.cost);
                within_limit(arrived, reading.least_wait(&ask.quota, total))?;
                let timer = time.sleep_until(give_up_at + 1);
                if let Either::Right(_) = select(pin!(place.reach_head()), timer).await {
                    return Err(CheckError::WaitTooLong { needed: Duration::ZERO }.into());
                }
            }
            _ => place.reach_head().await,
        }

        loop {
            let asked_at = time.now();
            let waited = if has_waited { asked_at.saturating_sub(arrived) } else { 0 };
            let ask = Ask { waited: waited.min(LATENESS_FORGIVEN), ..ask };
            let (reading, passed) = attempt(Op::Charge, ask).await?;
            if reading.ok {
                return Ok(passed);
            }
            let wait = reading.outcome(&ask.quota, ask.cost).wait;
            // A store's own clock may differ from ours, so only the length of its wait carries over.
            let now = time.now();
            let from = if (asked_at..=now).contains(&reading.now) { reading.now } else { now };
            within_limit(from, wait)?;
            time.sleep_until(from + wait).await;
            has_waited = true;
        }
    }

    /// Takes the last place in a line. Also returns what those ahead will spend.
    fn join(&self, id: u64, cost: u32) -> (Place<'_>, u64) {
        let mut lines = self.lines();
        let line = lines.entry(id).or_default();
        let (ticket, cost_ahead) = (line.next_ticket, line.total_cost);
        line.next_ticket += 1;
        line.total_cost += u64::from(cost);
        line.waiting.insert(ticket, None);
        let place = Place { waiters: self, id, ticket, cost, left_before: line.cost_left };
        (place, cost_ahead)
    }

    fn lines(&self) -> MutexGuard<'_, HashMap<u64, Line>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A place in a line, given up on drop.
struct Place<'a> {
    waiters: &'a Waiters,
    id: u64,
    ticket: u64,
    cost: u32,
    /// The line's `cost_left` when this place was taken.
    left_before: u64,
}

impl Place<'_> {
    /// `cost_ahead` less all that has left the line since this place was taken.
    fn still_ahead(&self, cost_ahead: u64) -> u64 {
        let left = self.waiters.lines().get(&self.id).map_or(0, |line| line.cost_left);
        cost_ahead.saturating_sub(left.wrapping_sub(self.left_before))
    }

    fn reach_head(&self) -> impl Future<Output = ()> {
        poll_fn(|context| match self.waiters.lines().get_mut(&self.id) {
            Some(line) if line.waiting.keys().next() != Some(&self.ticket) => {
                line.waiting.insert(self.ticket, Some(context.waker().clone()));
                Poll::Pending
            }
            _ => Poll::Ready(()),
        })
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut lines = self.waiters.lines();
        let Some(line) = lines.get_mut(&self.id) else { return };
        line.waiting.remove(&self.ticket);
        line.total_cost -= u64::from(self.cost);
        line.cost_left = line.cost_left.wrapping_add(self.cost.into());
        let Some(head) = line.waiting.values_mut().next() else {
            lines.remove(&self.id);
            return;
        };
        let waker = head.take();
        drop(lines);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}
