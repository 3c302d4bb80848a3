//! What the store has yet to hear, by counter. Nothing here reads a clock or does I/O.

use std::sync::{
    Arc, Mutex, Weak,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use foldhash::HashMap;
use futures_util::lock::{Mutex as AsyncMutex, OwnedMutexGuard};
use smallvec::SmallVec;
use tidegate_core::{Ask, Micros, Record, StoreError};
use tidegate_memory::LogThrottle;
use tidegate_store::{Item, lock};

use super::{correction::Correction, lease::Stamp};
use crate::telemetry;

/// About 30 MB.
const MOST_COUNTERS: usize = 1 << 17;
const SWEEP_INTERVAL: Micros = 1_000_000;

pub(super) type Corrections = SmallVec<[Correction; 1]>;

/// A counter in the store, with its name in this process.
#[derive(Clone)]
pub(super) struct Target {
    pub(super) id: u64,
    pub(super) item: Item,
}

#[derive(Default)]
pub(super) struct Backlog {
    state: Mutex<State>,
    /// The number of counters, which a healthy call reads without the lock.
    len: AtomicUsize,
    pub(super) given_up: AtomicU64,
    full_warning: LogThrottle,
}

#[derive(Default)]
struct State {
    counters: HashMap<u64, Box<Owed>>,
    next_sweep_at: Micros,
    /// Alive as long as the draining task is, which may end with its runtime.
    drainer: Weak<()>,
}

struct Owed {
    item: Item,
    unsent: Corrections,
    jobs: Vec<(Done, Work)>,
}

/// What is under way on a counter.
pub(super) enum Work {
    /// Calls that carry these corrections, or that release a lease. Other calls go after them.
    Sending(Corrections),
    /// The wait for a late answer. If it is for permits, their number and where their stamp goes.
    Listening(Option<(u32, Arc<Stamp>)>),
}

/// Keeps its [`Work`] in the backlog until it is dropped.
pub(super) struct Job {
    backlog: Arc<Backlog>,
    id: u64,
    pub(super) done: Done,
    failure: OwnedMutexGuard<Option<StoreError>>,
}

/// The end of a [`Job`], which holds this mutex while it lives.
#[derive(Clone, Default)]
pub(crate) struct Done(Arc<AsyncMutex<Option<StoreError>>>);

impl Done {
    /// Gives the job's failure, if it had one.
    pub(crate) async fn wait(self) -> Option<StoreError> {
        self.0.lock().await.clone()
    }
}

impl Job {
    pub(super) fn end(mut self, failure: Option<StoreError>) {
        *self.failure = failure;
    }
}

impl Owed {
    fn is_empty(&self) -> bool {
        self.unsent.is_empty() && self.jobs.is_empty()
    }

    /// The share of its quota that giving the counter up would get wrong.
    fn worth(&self) -> u64 {
        let amount = self.unsent.iter().fold(0_u32, |sum, it| sum.saturating_add(it.amount()));
        (u64::from(amount) << 32) / u64::from(self.item.ask.quota.max_cost())
    }
}

impl State {
    fn entry(&mut self, Target { id, item }: &Target) -> &mut Owed {
        let new = || Owed { item: item.clone(), unsent: SmallVec::new(), jobs: Vec::new() };
        self.counters.entry(*id).or_insert_with(|| new().into())
    }

    fn sweep(&mut self, now: Micros) {
        self.next_sweep_at = now + SWEEP_INTERVAL;
        self.counters.retain(|_, owed| {
            owed.unsent.retain(|correction| now < correction.expires_at);
            !owed.is_empty()
        });
        self.counters.shrink_to(2 * self.counters.len());
    }

    /// Leaves a quarter of the places free, and says how many counters that cost.
    fn make_room(&mut self, now: Micros) -> usize {
        self.sweep(now);
        let idle = self.counters.iter().filter(|(_, owed)| owed.jobs.is_empty());
        let mut ranks = Vec::from_iter(idle.map(|(&id, owed)| (owed.worth(), id)));
        let excess = self.counters.len().saturating_sub(MOST_COUNTERS / 4 * 3).min(ranks.len());
        if excess > 0 {
            ranks.select_nth_unstable(excess - 1);
        }
        ranks[..excess].iter().for_each(|(_, id)| _ = self.counters.remove(id));
        excess
    }
}

impl Backlog {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    /// Changes the state, and then forgets the counter `id` if nothing is left of it.
    fn change<T>(&self, id: Option<u64>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let changed = change(&mut state);
        if let Some(id) = id.filter(|id| state.counters.get(id).is_some_and(|it| it.is_empty())) {
            state.counters.remove(&id);
        }
        let len = state.counters.len();
        telemetry::backlog_grew(len as f64 - self.len.swap(len, Relaxed) as f64);
        changed
    }

    fn change_counter<T>(&self, id: u64, change: impl FnOnce(&mut Owed) -> T) -> Option<T> {
        if self.len() == 0 {
            return None;
        }
        self.change(Some(id), |state| state.counters.get_mut(&id).map(|owed| change(owed)))
    }

    /// Adds `correction`. If no task drains the backlog, gives the token that a new one must hold.
    pub(super) fn add(
        &self,
        target: &Target,
        correction: Correction,
        now: Micros,
    ) -> Option<Arc<()>> {
        let (given_up, token) = self.change(Some(target.id), |state| {
            let is_full = state.counters.len() >= MOST_COUNTERS;
            let given_up = if is_full { state.make_room(now) } else { 0 };
            let Owed { item, unsent, .. } = state.entry(target);
            // A bucket drains at the newest limit.
            item.ask = target.item.ask;
            if !unsent.iter_mut().any(|it| it.absorb(&correction, &item.ask.quota)) {
                unsent.push(correction);
            }
            unsent.retain(|it| it.amount() > 0 && now < it.expires_at);
            let token = (state.drainer.strong_count() == 0).then(Arc::default);
            token.iter().for_each(|token| state.drainer = Arc::downgrade(token));
            (given_up, token)
        });
        if given_up > 0 {
            self.given_up.fetch_add(given_up as u64, Relaxed);
            telemetry::backlog_gave_up(given_up, self.full_warning.is_due(now));
        }
        token
    }

    /// Drops what has expired. If that leaves nothing, it says so and takes the drainer for ended.
    pub(super) fn is_drained(&self, now: Micros) -> bool {
        self.change(None, |state| {
            if now >= state.next_sweep_at || state.counters.is_empty() {
                state.sweep(now);
            }
            state.counters.is_empty().then(|| state.drainer = Weak::new()).is_some()
        })
    }

    /// The counters that have something to send.
    pub(super) fn unsent(&self) -> Vec<u64> {
        let counters = &lock(&self.state).counters;
        counters.iter().filter(|(_, owed)| !owed.unsent.is_empty()).map(|(&id, _)| id).collect()
    }

    /// Takes what can be sent of the counter `id`. It stays in the backlog until the job ends.
    pub(super) fn take(
        self: &Arc<Self>,
        id: u64,
        now: Micros,
    ) -> Option<(Job, Target, Corrections)> {
        self.change_counter(id, |owed| {
            owed.unsent.retain(|it| now < it.expires_at);
            let (held, taken): (Corrections, Corrections) =
                owed.unsent.iter().copied().partition(|it| it.is_credit() && !owed.jobs.is_empty());
            owed.unsent = held;
            let target = Target { id, item: owed.item.clone() };
            (!taken.is_empty())
                .then(|| (self.start(id, owed, Work::Sending(taken.clone())), target, taken))
        })?
    }

    /// Notes `work` on a counter.
    pub(super) fn job(self: &Arc<Self>, target: &Target, work: Work) -> Job {
        self.change(None, |state| self.start(target.id, state.entry(target), work))
    }

    fn start(self: &Arc<Self>, id: u64, owed: &mut Owed, work: Work) -> Job {
        let done = Done::default();
        owed.jobs.push((done.clone(), work));
        let failure =
            done.0.try_lock_owned().expect("the backlog is locked, so nobody has seen it");
        Job { backlog: self.clone(), id, failure, done }
    }

    /// The ends of the counter's jobs that a call must go after.
    pub(super) fn sending(&self, id: u64) -> Vec<Done> {
        let ends = |owed: &mut Owed| {
            let sending = owed.jobs.iter().filter(|(_, work)| matches!(work, Work::Sending(_)));
            sending.map(|(done, _)| done.clone()).collect()
        };
        self.change_counter(id, ends).unwrap_or_default()
    }

    /// Where a late answer will put the stamp of a call for `permits`. Any such call will do.
    pub(super) fn late_stamp(&self, id: u64, permits: u32) -> Option<Arc<Stamp>> {
        self.change_counter(id, |owed| {
            owed.jobs.iter_mut().find_map(|(_, work)| match work {
                Work::Listening(late) => Some(late.take_if(|late| late.0 == permits)?.1),
                Work::Sending(_) => None,
            })
        })?
    }

    /// Applies to `record` what the store has yet to hear of the counter, and says if any is spending.
    pub(super) fn apply(&self, id: u64, record: &mut Record, now: Micros) -> bool {
        let apply = |Owed { item, unsent, jobs }: &mut Owed| {
            let sent = jobs.iter().flat_map(|(_, work)| match work {
                Work::Sending(corrections) => &corrections[..],
                Work::Listening(_) => &[],
            });
            let mut has_spending = false;
            for correction in sent.chain(&*unsent).filter(|it| now < it.expires_at) {
                let ((op, cost), at) = (correction.op(), correction.spent_at());
                record.apply_one(op, &Ask { cost, ..item.ask }, true, at.unwrap_or(now));
                has_spending |= at.is_some();
            }
            has_spending
        };
        self.change_counter(id, apply).unwrap_or(false)
    }

    pub(super) fn forget(&self, id: u64) {
        self.change_counter(id, |owed| owed.unsent.clear());
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let is_other = |(done, _): &(Done, Work)| !Arc::ptr_eq(&done.0, &self.done.0);
        self.backlog.change_counter(self.id, |owed| owed.jobs.retain(is_other));
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        let len = self.len();
        if len > 0 {
            telemetry::backlog_grew(-(len as f64));
            telemetry::backlog_dropped(len);
        }
    }
}
