//! One rule's decisions over about the last hour, kept in periods that expire whole.

use std::collections::VecDeque;

use serde::Serialize;
use tidegate::{Event, EventKind};

use super::{
    histogram::Histogram,
    sketch::{Name, Sketch},
};

/// Time is counted in steps, which are the chart's bars.
pub(crate) const STEP_SECONDS: u64 = 10;
const STEPS_A_PERIOD: u64 = 90;
/// With the period that is running, these cover 60 to 75 minutes.
const PAST_PERIODS: u64 = 4;

#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Counts {
    pub(crate) allowed: u64,
    pub(crate) refused: u64,
    pub(crate) shadow_refused: u64,
}

impl Counts {
    pub(super) fn add(&mut self, other: &Self) {
        self.allowed += other.allowed;
        self.refused += other.refused;
        self.shadow_refused += other.shadow_refused;
    }
}

/// A key, the cost that it was charged, and how often it was refused.
#[derive(Clone)]
pub(crate) struct Row {
    pub(crate) name: Name,
    pub(crate) used: u64,
    pub(crate) refused: u64,
}

pub(super) struct Period {
    pub(super) first_step: u64,
    pub(super) steps: [Counts; STEPS_A_PERIOD as usize],
    pub(super) histogram: Histogram,
    /// Once the period is over, its top keys.
    rows: Vec<Row>,
}

impl Period {
    fn around(step: u64) -> Self {
        Self {
            first_step: step - step % STEPS_A_PERIOD,
            steps: [Counts::default(); STEPS_A_PERIOD as usize],
            histogram: Histogram::default(),
            rows: Vec::new(),
        }
    }

    fn is_recent(&self, now: u64) -> bool {
        (now / STEPS_A_PERIOD).abs_diff(self.first_step / STEPS_A_PERIOD) <= PAST_PERIODS
    }
}

pub(super) struct Tally {
    pub(super) rule: Box<str>,
    current: Period,
    used: Sketch,
    refused: Sketch,
    past: VecDeque<Period>,
}

impl Tally {
    pub(super) fn new(rule: &str, now: u64) -> Self {
        let (used, refused, past) = Default::default();
        Self { rule: rule.into(), current: Period::around(now), used, refused, past }
    }

    /// `hash` is the key's, and `buckets` the size of a sketch.
    pub(super) fn record(&mut self, event: &Event<'_>, now: u64, hash: u64, buckets: usize) {
        // A thread may bring a time from just before the period began.
        if (now + 1).wrapping_sub(self.current.first_step) > STEPS_A_PERIOD {
            self.start_period(now);
        }
        let counts = &mut self.current.steps[now.saturating_sub(self.current.first_step) as usize];
        let cost = u64::from(event.cost());
        match event.kind() {
            EventKind::Allowed => {
                counts.allowed += 1;
                self.current.histogram.record(event.used());
                self.used.add(hash, cost, event, buckets);
            }
            EventKind::Refused => {
                counts.refused += 1;
                self.refused.add(hash, 1, event, buckets);
            }
            EventKind::ShadowRefused => {
                counts.shadow_refused += 1;
                self.refused.add(hash, 1, event, buckets);
            }
            EventKind::Settled { charged } if event.cost() > charged => {
                self.used.add(hash, cost - u64::from(charged), event, buckets);
            }
            _ => {}
        }
    }

    /// Takes up to `amount` off what the key was charged, and gives what it could not.
    pub(super) fn refund(&mut self, hash: u64, amount: u64) -> u64 {
        self.used.subtract(hash, amount)
    }

    #[cold]
    fn start_period(&mut self, now: u64) {
        self.used.keep_heaviest_names();
        self.refused.keep_heaviest_names();
        let mut rows = Vec::from_iter(self.current_names().map(|name| {
            let (used, refused) = self.current_counts(name.hash);
            Row { name: name.clone(), used, refused }
        }));
        rows.sort_by_key(|row| row.name.hash);
        rows.dedup_by_key(|row| row.name.hash);
        let ended = std::mem::replace(&mut self.current, Period::around(now));
        self.past.push_front(Period { rows, ..ended });
        self.past.truncate(PAST_PERIODS as usize);
        (self.used, self.refused) = Default::default();
    }

    fn current_names(&self) -> impl Iterator<Item = &Name> {
        self.used.names().iter().chain(self.refused.names())
    }

    /// What the key has used in the running period, and how often it was refused.
    pub(super) fn current_counts(&self, hash: u64) -> (u64, u64) {
        (self.used.count(hash), self.refused.count(hash))
    }

    pub(super) fn is_recent(&self, now: u64) -> bool {
        self.current.is_recent(now)
    }

    pub(super) fn periods(&self, now: u64) -> impl Iterator<Item = &Period> {
        self.past.iter().chain([&self.current]).filter(move |period| period.is_recent(now))
    }

    pub(super) fn past_rows(&self, now: u64) -> impl Iterator<Item = &Row> {
        self.periods(now).flat_map(|period| &period.rows)
    }

    pub(super) fn names(&self, now: u64) -> impl Iterator<Item = &Name> {
        self.current_names().chain(self.past_rows(now).map(|row| &row.name))
    }
}
