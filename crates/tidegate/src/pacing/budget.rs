//! When the next call under one limit may go: a function of the calls, their answers and the time.

use std::{cmp::Reverse, collections::HashMap};

use tidegate_core::Micros;

use super::{
    SECOND,
    advice::{Advice, Limit},
    dialects::{Refill, Unit},
    meter::Meter,
};

/// The longest that a call waits for the answer to a probe, which may be a long poll.
const PROBE_PATIENCE: Micros = 2 * SECOND;
/// The pause when a host says that nothing is left, but not until when.
const UNKNOWN_RESET: Micros = SECOND;
const FIRST_BACKOFF: Micros = SECOND / 2;
const LONGEST_BACKOFF: Micros = 60 * SECOND;
/// One wrong header must not close a host for good.
const LONGEST_HOLD: Micros = 3_600 * SECOND;
/// How long calls fail at once after a limit of 0, before one finds out whether it still stands.
const CLOSED_FOR: Micros = 10 * SECOND;
/// How long a limit on calls in flight is kept after a response last named it.
const IN_FLIGHT_MEMORY: Micros = 60 * SECOND;
const MOST_METERS: usize = 16;

/// When a call may go.
pub(super) enum Turn {
    Now,
    /// Not before this time, whatever answers come.
    At(Micros),
    /// When an answer makes room, or else at this time.
    AfterAnswer(Micros),
    /// The limit is 0, and is taken to be so until this time.
    Closed(Micros),
}

/// A call's place among the others.
#[derive(Clone, Copy)]
pub(super) struct Sent {
    /// Counting from 1.
    number: u64,
    finished_before: u64,
}

#[derive(Default)]
pub(super) struct Budget {
    /// How many more calls are known to fit.
    calls: u64,
    /// How many probes may be in flight: calls that go, with none known to fit, to find out.
    probes: u64,
    /// Set once the host has shown a limit: the most that `probes` may grow to.
    most_probes: Option<u64>,
    /// The limit on calls in flight, and when it is forgotten.
    most_in_flight: (u64, Micros),
    /// No call goes before this.
    hold_until: Micros,
    closed_until: Micros,
    /// The reset of the tightest limit, or 0 if that is further off than a call would wait.
    reset_at: Micros,
    /// If set, the calls up to this number may have used all that was left, so probes wait for
    /// the reset.
    spent_by: Option<u64>,
    /// Answers to the calls up to this number are older than the news that nothing was left.
    stale_up_to: u64,
    refusals_in_a_row: u32,
    meters: HashMap<String, Meter>,
    last_sent_at: Micros,
    sent: u64,
    finished: u64,
}

impl Budget {
    pub(super) fn new(probes: u64) -> Self {
        Self { probes, ..Self::default() }
    }

    /// The turn of a call that has `ahead` others about to go before it.
    pub(super) fn turn(&self, ahead: u64, now: Micros) -> Turn {
        let in_flight = self.sent - self.finished;
        let is_probe = self.calls <= ahead;
        let is_spent = is_probe && self.spent_by.is_some();
        let (most_in_flight, forgotten_at) = self.most_in_flight;
        let probe_at = if !is_probe {
            0
        } else if in_flight + ahead < self.probes {
            if is_spent || in_flight + ahead > 0 { self.reset_at } else { 0 }
        } else if ahead == 0 {
            self.reset_at.max(self.last_sent_at + PROBE_PATIENCE)
        } else {
            Micros::MAX
        };
        if self.closed_until > now {
            Turn::Closed(self.closed_until)
        } else if self.hold_until > now {
            Turn::At(self.hold_until)
        } else if probe_at > now {
            if in_flight + ahead == 0 { Turn::At(probe_at) } else { Turn::AfterAnswer(probe_at) }
        } else if forgotten_at > now && in_flight + ahead >= most_in_flight.max(1) {
            Turn::AfterAnswer(forgotten_at)
        } else {
            Turn::Now
        }
    }

    /// When the hold ends, if there is one.
    pub(super) fn held_until(&self) -> Micros {
        self.hold_until
    }

    /// Whether forgetting this budget could send a call into a limit.
    pub(super) fn is_binding(&self, now: Micros) -> bool {
        self.hold_until.max(self.closed_until).max(self.reset_at) > now
    }

    pub(super) fn send(&mut self, now: Micros) -> Sent {
        self.calls = self.calls.saturating_sub(1);
        self.last_sent_at = now;
        self.sent += 1;
        Sent { number: self.sent, finished_before: self.finished }
    }

    /// Counts a call that was not known to be under this limit until its answer came.
    pub(super) fn adopt(&mut self, now: Micros) -> Sent {
        // Any other call may have overlapped it.
        Sent { finished_before: 0, ..self.send(now) }
    }

    /// Ends a call that says nothing of this limit, though it may have been counted under it.
    pub(super) fn lose(&mut self) {
        self.finished += 1;
        self.spent_by = Some(self.sent);
    }

    /// Holds all calls for `wait`. Calls wait for `longest` at most.
    pub(super) fn hold(&mut self, wait: Micros, longest: Micros, now: Micros) {
        if wait > 0 {
            self.hold_until = self.hold_until.max(now + wait.min(LONGEST_HOLD.max(longest)));
        }
    }

    /// Ends a call with its answer.
    pub(super) fn answer(&mut self, call: Sent, advice: &Advice, longest: Micros, now: Micros) {
        // Any call that had not finished when this one left may have been counted after it.
        let overlapping = self.sent - 1 - call.finished_before;
        let is_stale = call.number <= self.stale_up_to;
        self.finished += 1;
        if let Some(most) = advice.most_in_flight {
            self.most_in_flight = (most, now + IN_FLIGHT_MEMORY);
        }
        if !is_stale {
            self.refusals_in_a_row =
                if advice.calls_for_retry() { self.refusals_in_a_row + 1 } else { 0 };
        }

        let limits = advice.limits.iter().map(|limit| self.in_calls(limit, overlapping == 0, now));
        let limits: Vec<_> = limits.collect();
        let tightest = limits.iter().min_by_key(|limit| (limit.left, Reverse(limit.reset_in)));
        if tightest.is_some() || advice.is_refusal {
            let capacity = tightest.and_then(|limit| limit.capacity);
            self.most_probes = capacity.or(self.most_probes).or(Some(u64::MAX));
            self.probes = 1;
        }
        let reset_in = tightest.and_then(|limit| limit.reset_in).filter(|&wait| wait <= longest);
        let reset_at = reset_in.map_or(0, |wait| now + wait);
        // A limit that is spent only by the meter's estimate is no ground for a hold.
        let spent = advice.limits.iter().zip(&limits).filter(|(told, _)| told.left == 0);
        let least_wait = spent.map(|(_, limit)| least_wait(limit, advice.is_refusal)).max();

        if advice.is_refusal || least_wait.is_some() {
            (self.calls, self.stale_up_to, self.spent_by) = (0, self.sent, Some(self.sent));
            let awaits_reset =
                advice.retry_after.is_none() && tightest.is_some_and(|limit| limit.left == 0);
            let known = if is_stale { self.reset_at } else { 0 };
            self.reset_at = if awaits_reset { reset_at.max(known) } else { known };
        } else if let Some(&Limit { left, .. }) = tightest {
            if !is_stale {
                self.calls = left.saturating_sub(overlapping).max(self.calls).min(left);
                self.reset_at = reset_at;
                let unaccounted = self.spent_by.filter(|&last| last >= call.number);
                self.spent_by = if left == 0 { Some(self.sent) } else { unaccounted };
            }
        } else {
            self.hear_nothing(advice, is_stale);
        }

        let least_wait = least_wait.unwrap_or(0);
        if advice.is_closed() {
            self.closed_until = now + least_wait.clamp(CLOSED_FOR, LONGEST_HOLD);
        } else {
            let backoff = if advice.calls_for_retry() { self.backoff(longest) } else { 0 };
            self.hold(advice.retry_after.unwrap_or(least_wait.max(backoff)), longest, now);
        }
    }

    /// A host need not name its limit in each response, so silence does not lift a known one.
    fn hear_nothing(&mut self, advice: &Advice, is_stale: bool) {
        if !advice.is_cached {
            self.spent_by = Some(self.sent);
        }
        if self.most_probes.is_none() && advice.status.is_success() && !advice.is_cached {
            self.probes = u64::MAX;
        } else if !is_stale && !advice.status.is_server_error() {
            // One more for each answer doubles them each round trip.
            let most = self.most_probes.unwrap_or(u64::MAX);
            self.probes = self.probes.saturating_add(1).min(most).max(1);
        }
    }

    fn in_calls(&mut self, limit: &Limit, is_alone: bool, now: Micros) -> Limit {
        if limit.unit == Unit::Calls {
            return limit.clone();
        }
        if self.meters.len() > MOST_METERS {
            self.meters.clear();
        }
        let cost = self.meters.entry(limit.name.clone()).or_default().cost(limit, is_alone, now);
        let capacity = limit.capacity.map(|capacity| capacity.div_ceil(cost));
        Limit { left: limit.left / cost, capacity, unit: Unit::Calls, ..limit.clone() }
    }

    /// With jitter, so that clients that were refused together do not return together.
    fn backoff(&self, longest: Micros) -> Micros {
        let doublings = self.refusals_in_a_row.saturating_sub(1).min(32);
        let ceiling = (FIRST_BACKOFF << doublings).min(LONGEST_BACKOFF).min(longest);
        fastrand::u64(ceiling / 2..=ceiling)
    }
}

/// How soon a limit with nothing left can have room for one call.
fn least_wait(limit: &Limit, is_refusal: bool) -> Micros {
    let Some(reset_in) = limit.reset_in else { return UNKNOWN_RESET };
    match limit.refill {
        Refill::AtReset => reset_in,
        Refill::Unknown if is_refusal => reset_in,
        Refill::Steadily | Refill::Unknown => reset_in.div_ceil(limit.capacity.unwrap_or(1).max(1)),
    }
}
