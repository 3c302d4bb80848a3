//! The plain result of one check.

use std::time::{Duration, SystemTime};

use crate::{Micros, system_time};

/// Whether a request passed, and where its key now stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a refusal is an `Outcome` too: ask `is_allowed`, or nothing is limited"]
pub struct Outcome {
    pub(crate) limit: u32,
    pub(crate) remaining: u32,
    pub(crate) now: Micros,
    pub(crate) reset_at: Micros,
    /// Until the same request passes again, or for one that passed, until one more can.
    pub(crate) wait: Micros,
    pub(crate) allowed: bool,
}

impl Outcome {
    /// Whether the request passed.
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.allowed
    }

    /// The capacity: the most that can be spent at once.
    #[inline]
    pub fn limit(&self) -> u32 {
        self.limit
    }

    /// What is left of the capacity, rounded down.
    #[inline]
    pub fn remaining(&self) -> u32 {
        self.remaining
    }

    /// When the window ends, the oldest hit leaves the log, or the bucket is full again; but never
    /// before the retry time, nor before one more request can pass.
    #[inline]
    pub fn reset(&self) -> SystemTime {
        system_time(self.reset_at)
    }

    /// For a refusal, the least wait after which the same request passes.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        (!self.allowed).then(|| Duration::from_micros(self.wait))
    }

    /// The same outcome, told on a clock that is `span` behind the one that made it.
    #[doc(hidden)]
    #[inline]
    pub fn earlier_by(self, span: Micros) -> Self {
        Self { now: self.now - span, reset_at: self.reset_at - span, ..self }
    }

    /// The time of the decision, on the clock that made it.
    #[doc(hidden)]
    #[inline]
    pub fn now_micros(&self) -> Micros {
        self.now
    }

    /// [`Outcome::reset`] as a number.
    #[doc(hidden)]
    #[inline]
    pub fn reset_micros(&self) -> Micros {
        self.reset_at
    }

    /// [`Outcome::retry_after`] as a number; for a request that passed, the wait until one more can.
    #[doc(hidden)]
    #[inline]
    pub fn wait_micros(&self) -> Micros {
        self.wait
    }
}
