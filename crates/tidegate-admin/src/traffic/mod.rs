//! What this process has decided lately, in memory that does not grow with the number of keys.
//!
//! Each rule has a tally in each of a few lanes, and a thread writes to one lane. So threads seldom
//! share a lock or a cache line, and the work of adding up falls on the reader.

mod histogram;
mod sketch;
mod tally;

use std::{
    hash::BuildHasher,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::SystemTime,
};

use foldhash::{HashMap, quality::RandomState};
use histogram::Histogram;
pub(crate) use sketch::Name;
use tally::Tally;
pub(crate) use tally::{Counts, Row, STEP_SECONDS};
use tidegate::{Event, EventKind};

/// A busy tally takes about 170 KB. With many rules there are fewer lanes, and then smaller sketches.
const FULL_SIZE_TALLIES: usize = 24;
const FULL_SIZE_BUCKETS: usize = 1_024;
const FEWEST_BUCKETS: usize = 64;
const MOST_LANES: usize = 8;
const STRIPES: usize = 64;
const CHART_STEPS: usize = 360;

/// A lock, on cache lines of its own, and the tallies that hash to it.
#[derive(Default)]
#[repr(align(128))]
struct Stripe(Mutex<Vec<Tally>>);

pub(crate) struct Traffic {
    stripes: Box<[Stripe; STRIPES]>,
    /// A power of two, as `buckets` is.
    lanes: usize,
    buckets: usize,
    hasher: RandomState,
}

static THREADS: AtomicUsize = AtomicUsize::new(0);
thread_local!(static THREAD: usize = THREADS.fetch_add(1, Relaxed));

fn step(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs() / STEP_SECONDS
}

impl Traffic {
    pub(crate) fn new(rules: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let lanes = (FULL_SIZE_TALLIES / rules.max(1)).clamp(1, MOST_LANES);
        let buckets = FULL_SIZE_TALLIES * FULL_SIZE_BUCKETS / rules.max(1);
        Self {
            stripes: Box::new(std::array::from_fn(|_| Stripe::default())),
            lanes: cores.next_power_of_two().min(1 << lanes.ilog2()),
            buckets: 1 << buckets.clamp(FEWEST_BUCKETS, FULL_SIZE_BUCKETS).ilog2(),
            hasher: RandomState::default(),
        }
    }

    fn lock(&self, rule: &str, lane: usize) -> MutexGuard<'_, Vec<Tally>> {
        let stripe = (self.hasher.hash_one(rule) as usize).wrapping_add(lane) % STRIPES;
        self.stripes[stripe].0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn record(&self, event: &Event<'_>) {
        let (rule, now, hash) =
            (event.rule(), step(event.time()), self.hasher.hash_one(event.key()));
        if let EventKind::Settled { charged } = event.kind()
            && charged > event.cost()
        {
            // Another thread may have counted the charge.
            let mut amount = u64::from(charged - event.cost());
            return self.visit(rule, now, |tally| amount = tally.refund(hash, amount));
        }
        let mut tallies = self.lock(rule, THREAD.with(|thread| thread & (self.lanes - 1)));
        let at = tallies.iter().position(|tally| *tally.rule == *rule);
        let at = at.unwrap_or_else(|| add_tally(&mut tallies, rule, now));
        tallies[at].record(event, now, hash, self.buckets);
    }

    fn visit(&self, rule: &str, now: u64, mut visit: impl FnMut(&mut Tally)) {
        for lane in 0..self.lanes {
            let mut tallies = self.lock(rule, lane);
            let own = tallies.iter_mut().find(|tally| *tally.rule == *rule && tally.is_recent(now));
            own.map(&mut visit);
        }
    }

    /// Calls `visit` with each recent step's number and counts, once for each lane.
    fn visit_steps(&self, rule: &str, now: u64, mut visit: impl FnMut(u64, &Counts)) {
        self.visit(rule, now, |tally| {
            for period in tally.periods(now) {
                (period.first_step..).zip(&period.steps).for_each(|(at, counts)| visit(at, counts));
            }
        });
    }

    pub(crate) fn totals(&self, rule: &str, now: SystemTime) -> Counts {
        let mut totals = Counts::default();
        self.visit_steps(rule, step(now), |_, counts| totals.add(counts));
        totals
    }

    /// The steps of the last hour, oldest first, and the epoch second at which the last one ends.
    pub(crate) fn chart(&self, rule: &str, now: SystemTime) -> (Vec<Counts>, u64) {
        let (mut chart, now) = (vec![Counts::default(); CHART_STEPS], step(now));
        self.visit_steps(rule, now, |at, counts| {
            let bar = now.checked_sub(at).and_then(|age| chart.iter_mut().nth_back(age as usize));
            bar.into_iter().for_each(|bar| bar.add(counts));
        });
        (chart, (now + 1) * STEP_SECONDS)
    }

    pub(crate) fn histogram(&self, rule: &str, now: SystemTime) -> Histogram {
        let (mut histogram, now) = (Histogram::default(), step(now));
        self.visit(rule, now, |tally| {
            tally.periods(now).for_each(|period| histogram.merge(&period.histogram));
        });
        histogram
    }

    /// Every key that has a name in some lane, with its counts from all lanes.
    pub(crate) fn rows(&self, rule: &str, now: SystemTime) -> Vec<Row> {
        let (mut rows, now) = (HashMap::default(), step(now));
        self.visit(rule, now, |tally| {
            for name in tally.names(now) {
                let unseen = || Row { name: name.clone(), used: 0, refused: 0 };
                rows.entry(name.hash).or_insert_with(unseen).name.is_secret |= name.is_secret;
            }
        });
        let add = |row: &mut Row, (used, refused): (u64, u64)| {
            (row.used, row.refused) = (row.used.saturating_add(used), row.refused + refused);
        };
        self.visit(rule, now, |tally| {
            rows.values_mut().for_each(|row| add(row, tally.current_counts(row.name.hash)));
            for past in tally.past_rows(now) {
                rows.entry(past.name.hash).and_modify(|row| add(row, (past.used, past.refused)));
            }
        });
        rows.into_values().collect()
    }

    /// The whole key that has this hash in the rule's lists.
    pub(crate) fn find(&self, rule: &str, hash: u64, now: SystemTime) -> Option<Name> {
        let (mut found, now) = (None, step(now));
        self.visit(rule, now, |tally| {
            let names = tally.names(now).filter(|name| name.hash == hash && !name.is_cut).cloned();
            found = names.chain(found.take()).max_by_key(|name| name.is_secret);
        });
        found
    }
}

#[cold]
fn add_tally(tallies: &mut Vec<Tally>, rule: &str, now: u64) -> usize {
    // Rules that reloads have removed would pile up otherwise.
    tallies.retain(|tally| tally.is_recent(now));
    tallies.reserve_exact(1);
    tallies.push(Tally::new(rule, now));
    tallies.len() - 1
}
