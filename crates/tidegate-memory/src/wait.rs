//! Waiting on the synchronous limiters.

use std::{
    fmt,
    future::{Future, ready},
    ops::Deref,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tidegate_core::{Ask, BoxFuture, CheckError, Op, Outcome, Reading, micros};

use crate::{TimeSource, WaitLine, Waiters, in_wall_time};

/// A limiter that can be waited on.
pub(crate) trait Waitable: Sync {
    fn waiters(&self) -> (&Waiters, &TimeSource);
    fn run(&self, op: Op, id: u64, ask: Ask) -> Result<Reading, CheckError>;
}

/// The [`Outcome`] of a wait that passed. It is never a refusal, so it may be ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Waited(Outcome);

impl Deref for Waited {
    type Target = Outcome;

    fn deref(&self) -> &Outcome {
        &self.0
    }
}

impl From<Waited> for Outcome {
    fn from(waited: Waited) -> Self {
        waited.0
    }
}

/// A wait for admission. Await it on any executor, or call [`Wait::blocking`].
///
/// The waiters of one key pass in the order in which they were first polled. Dropping a wait
/// spends nothing.
#[must_use = "a wait does nothing until it is awaited or `blocking` is called"]
pub struct Wait<'a> {
    limiter: &'a dyn Waitable,
    line: WaitLine,
    longest: Option<Duration>,
    running: Option<BoxFuture<'a, Result<Waited, CheckError>>>,
}

impl<'a> Wait<'a> {
    pub(crate) fn new(limiter: &'a dyn Waitable, id: u64, ask: Ask) -> Self {
        let line = WaitLine {
            id,
            ask,
            most_waiting: None,
            give_up_at: None,
            changes_at: None,
            is_remote: false,
            misses_refunds: false,
        };
        Self { limiter, line, longest: None, running: None }
    }

    /// Fails with [`CheckError::WaitTooLong`] as soon as it is clear that the wait would be
    /// longer than this.
    pub fn at_most(mut self, longest: Duration) -> Self {
        self.longest = Some(longest);
        self
    }

    /// Blocks this thread for the wait.
    ///
    /// # Errors
    ///
    /// The cost is above the capacity, the wait would be longer than [`Wait::at_most`] allows, or a
    /// full table refuses the key.
    #[cfg(not(all(target_arch = "wasm32", target_os = "unknown")))]
    pub fn blocking(self) -> Result<Waited, CheckError> {
        pollster::block_on(self)
    }
}

impl Future for Wait<'_> {
    type Output = Result<Waited, CheckError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let (limiter, mut line, longest) = (self.limiter, self.line, self.longest);
        let running = self.running.get_or_insert_with(|| {
            let (waiters, time) = limiter.waiters();
            line.give_up_at = longest.map(|longest| time.now() + micros(longest));
            Box::pin(waiters.wait(time, line, move |op, ask| {
                let reading = limiter.run(op, line.id, ask);
                ready(reading.map(|reading| {
                    (
                        reading,
                        ask.quota,
                        Waited(in_wall_time(reading.outcome(&ask.quota, ask.cost))),
                    )
                }))
            }))
        });
        running.as_mut().poll(context)
    }
}

impl fmt::Debug for Wait<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wait").field("ask", &self.line.ask).finish_non_exhaustive()
    }
}
