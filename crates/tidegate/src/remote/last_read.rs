//! What the store last said of one counter, and what follows from it. Nothing here reads a clock.

use tidegate_core::{Algorithm, Ask, LogSummary, Micros, Op, Quota, Reading, Record, Usage};

use crate::charge::SPEND;

/// Times are on the limiter's clock, except those inside `reading`, which are on the store's.
pub(super) struct LastRead {
    reading: Reading,
    quota: Quota,
    cost: u32,
    pub(super) asked_at: Micros,
    answered_at: Micros,
}

/// What the store would answer, if no other process has touched the counter.
pub(super) struct Forecast {
    /// A refusal is certain. Room may not be, nor the length of a wait.
    pub(super) reading: Reading,
    pub(super) is_exact: bool,
}

/// How much of `quota` a reading shows in use. Under a penalty it is all of it.
fn used(reading: &Reading, quota: &Quota) -> u32 {
    quota.max_cost() - reading.outcome(quota, 0).remaining()
}

impl LastRead {
    pub(super) fn new(reading: Reading, ask: &Ask, asked_at: Micros, answered_at: Micros) -> Self {
        let answered_at = answered_at.max(asked_at);
        Self { reading, quota: ask.quota, cost: ask.cost, asked_at, answered_at }
    }

    /// Whether the store took this reading before `other`, whose answer overtook it.
    pub(super) fn is_older_than(&self, other: &Self) -> bool {
        let (now, other_now) = (self.reading.now, other.reading.now);
        let is_emptier = || used(&self.reading, &self.quota) < used(&other.reading, &self.quota);
        self.asked_at < other.answered_at && (now < other_now || (now == other_now && is_emptier()))
    }

    /// What the store's clock will show when a call that is sent `now` arrives.
    pub(super) fn store_time(&self, now: Micros) -> Micros {
        self.reading.now.saturating_add(now.saturating_sub(self.asked_at))
    }

    /// Whether all that the counter had in use has certainly come back.
    pub(super) fn is_spent(&self, now: Micros) -> bool {
        let spent_at = match self.reading.usage {
            Usage::Counter(counter) => counter.spent_at,
            Usage::Log(log) => log.empty_at.max(log.fits_at),
        };
        let at_least = self.reading.now.saturating_add(now.saturating_sub(self.answered_at));
        spent_at.max(self.reading.blocked_until) <= at_least
    }

    /// What forgetting the counter would give away: first its wait, and then its share in use.
    pub(super) fn worth(&self, now: Micros) -> (Micros, u64) {
        let reading = Reading { now: self.store_time(now), ..self.reading };
        let outcome = reading.outcome(&self.quota, self.cost);
        let used = u64::from(outcome.limit() - outcome.remaining());
        (outcome.wait_micros(), (used << 32) / u64::from(outcome.limit()).max(1))
    }

    /// The answer to `ask` if it were sent `now`, behind calls that cost `pending` together.
    pub(super) fn forecast(&self, ask: &Ask, pending: u32, now: Micros) -> Forecast {
        let now = self.store_time(now);
        match self.reading.usage {
            Usage::Log(log) => self.forecast_log(log, ask, pending, now),
            Usage::Counter(counter) => {
                let mut record = Record::of_counter(counter, self.reading.blocked_until);
                if pending > 0 {
                    record.apply_one(SPEND, &Ask::new(ask.quota, pending), true, self.reading.now);
                }
                Forecast { reading: record.apply_one(Op::Peek, ask, true, now), is_exact: true }
            }
        }
    }

    /// A summary has the leaving times of only three entries. They bound those of the others.
    fn forecast_log(&self, log: LogSummary, ask: &Ask, pending: u32, now: Micros) -> Forecast {
        let (quota, total) = (&ask.quota, u64::from(pending) + u64::from(ask.cost));
        let capacity = quota.max_cost();
        let excess = (u64::from(log.used.min(capacity)) + total).saturating_sub(capacity.into());
        let was_refused = !self.reading.ok && *quota == self.quota && total >= self.cost.into();
        let is_plain_log = *quota == self.quota && quota.algorithm() == Algorithm::SlidingLog;

        let mut fits_at = if was_refused { log.fits_at } else { 0 };
        if is_plain_log && excess > 0 {
            let empty_at = log.empty_at.min(self.reading.now + quota.window_micros());
            let usage = Usage::Log(LogSummary { empty_at, ..log });
            let wait = Reading { usage, blocked_until: 0, ..self.reading }.least_wait(quota, total);
            fits_at = fits_at.max(self.reading.now.saturating_add(wait));
        }
        let ok = fits_at.max(self.reading.blocked_until) <= now;
        let knows_when_it_fits = excess == 0
            || (is_plain_log && excess == 1)
            || (was_refused && total == u64::from(self.cost));
        let used = log.used.saturating_add(pending);
        let usage = Usage::Log(LogSummary { used, fits_at, ..log });
        Forecast {
            reading: Reading { now, ok, usage, ..self.reading },
            is_exact: knows_when_it_fits && (ok || log.used == 0 || now < log.frees_at),
        }
    }

    /// The counter as a record on the limiter's clock. In doubt, it has more in use than the store.
    pub(super) fn to_record(&self) -> Record {
        let Self { reading, quota, .. } = self;
        let (window, capacity) = (quota.window_micros(), quota.max_cost());
        // If the two clocks agree, this moves no time at all.
        let read_at = reading.now.clamp(self.asked_at, self.answered_at);
        let on_our_clock = |time: Micros| time.saturating_add(read_at).saturating_sub(reading.now);

        let mut record = Record::default();
        let mut spend = |cost, at| record.apply_one(SPEND, &Ask::new(*quota, cost), true, at);
        match (reading.usage, quota.algorithm()) {
            (Usage::Counter(counter), _) if counter.spent_at <= reading.now => {}
            (Usage::Counter(mut counter), algorithm) => {
                counter.spent_at = match reading.now.checked_sub(read_at) {
                    // A window that ended early would leave the rest of ours as an extra one.
                    Some(ahead) if !algorithm.is_bucket() => {
                        counter.spent_at - ahead / window * window
                    }
                    _ => on_our_clock(counter.spent_at),
                };
                record = Record::of_counter(counter, 0);
            }
            (Usage::Log(log), Algorithm::SlidingLog) => {
                // Each entry leaves with the next one whose time is known.
                let mut logged = 0;
                for (count, leaves) in [
                    (log.used.saturating_sub(capacity).saturating_add(1), log.frees_at),
                    (log.used.saturating_add(self.cost).saturating_sub(capacity), log.fits_at),
                    (log.used, log.empty_at),
                ] {
                    if leaves > 0 && count.min(log.used) > logged {
                        let hit_at = on_our_clock(leaves).saturating_sub(window).min(read_at);
                        spend(count.min(log.used) - logged, hit_at);
                        logged = count.min(log.used);
                    }
                }
            }
            (Usage::Log(summary), _) => _ = spend(summary.used, read_at),
        }
        let block_for = reading.blocked_until.saturating_sub(reading.now);
        record.with_penalty(if block_for > 0 { read_at + block_for } else { 0 })
    }
}
