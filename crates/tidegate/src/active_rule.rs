//! A rule in one limiter: its counters in memory, and what it keeps through reloads.

use std::sync::{
    Arc, LazyLock, Mutex, PoisonError, RwLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use smallvec::SmallVec;
use tidegate_core::{Ask, CheckError, Micros, Op, Quota};
use tidegate_memory::{Bounds, Entry, LogThrottle, MemoryStore, Table, TimeSource};
use tidegate_store::lock;

use crate::{
    carry_over::History,
    demand::{Demand, Failure},
    rules::{Policy, ScopeId, ScopesInUse},
    standing::Source,
    telemetry::{self, RuleTelemetry, Verdict},
};

/// How many other algorithms and windows a rule's `reset` keeps track of.
const MOST_OTHER_KINDS: usize = 16;
/// How many unknown plans are logged for each rule.
const MOST_UNKNOWN_PLANS: usize = 64;

/// A rule in one limiter, with its counters in memory.
#[derive(Clone)]
pub(crate) struct ActiveRule {
    /// Whether one quota holds for everyone, and has for long enough that no former one matters.
    pub(crate) is_plain: bool,
    pub(crate) policy: Arc<Policy>,
    pub(crate) table: Arc<Table>,
    history: Arc<History>,
    /// The scopes of the rule's limits, present and former.
    pub(crate) scopes: ScopesInUse,
    pub(crate) seen: Arc<Seen>,
    /// [`Seen::reloads`] when these settings came.
    reloads: u32,
}

/// What a rule has seen of requests, through all reloads.
#[derive(Default)]
pub(crate) struct Seen {
    pub(crate) has_warned_of_missing_key: AtomicBool,
    pub(crate) late_lookups: LogThrottle,
    telemetry: RuleTelemetry,
    /// Quotas from code with another algorithm or window than the rule's. Each is another counter.
    other_kinds: RwLock<Vec<Quota>>,
    unknown_plans: RwLock<Vec<ScopeId>>,
    /// How often the rule was reloaded. Only its newest settings may set the table's bounds.
    reloads: Mutex<u32>,
}

/// Adds `new` to a short list that is mostly read, and says whether it did.
fn note<T>(list: &RwLock<Vec<T>>, most: usize, new: T, is_same: impl Fn(&T) -> bool) -> bool {
    let is_new = |list: &[T]| list.len() < most && !list.iter().any(&is_same);
    if !is_new(&list.read().unwrap_or_else(PoisonError::into_inner)) {
        return false;
    }
    let mut list = list.write().unwrap_or_else(PoisonError::into_inner);
    is_new(&list).then(|| list.push(new)).is_some()
}

impl ActiveRule {
    pub(crate) fn new(policy: &Arc<Policy>, memory: &MemoryStore) -> Self {
        let table = memory.table(&policy.name, policy.quota, policy.bounds);
        Self::with(policy, table, History::default(), Arc::default())
    }

    /// The same rule under new settings.
    pub(crate) fn followed_by(&self, policy: &Arc<Policy>, now: Micros) -> Self {
        let limits = [&*self.policy.limits, &policy.limits];
        let penalties = [self.policy.block_for, policy.block_for];
        let history = self.history.after_change(limits, penalties, &self.other_kinds(), now);
        // A key takes a place for each of its counters.
        let max_keys = policy.bounds.max_keys.saturating_mul(1 + history.most_formers());
        let mut reloads = lock(&self.seen.reloads);
        *reloads = reloads.wrapping_add(1);
        self.table.set_bounds(Bounds { max_keys, ..policy.bounds });
        Self {
            reloads: *reloads,
            ..Self::with(policy, self.table.clone(), history, self.seen.clone())
        }
    }

    /// The former limits, while their counters may hold anything.
    #[inline]
    pub(crate) fn live_history(&self, time: &TimeSource) -> Option<&History> {
        let history = &*self.history;
        if history.is_empty() || history.has_ended.load(Relaxed) {
            return None;
        } else if time.now() < history.ends_at {
            return Some(history);
        }
        history.has_ended.store(true, Relaxed);
        let reloads = lock(&self.seen.reloads);
        if *reloads == self.reloads {
            self.table.set_bounds(self.policy.bounds);
        }
        None
    }

    fn with(policy: &Arc<Policy>, table: Arc<Table>, history: History, seen: Arc<Seen>) -> Self {
        let is_plain = policy.enabled && policy.limits.is_plain() && history.is_empty();
        let mut scopes = policy.limits.in_use.clone();
        scopes.include(&history.in_use);
        // Most rules have no past, and share one value that says so.
        static NO_HISTORY: LazyLock<Arc<History>> = LazyLock::new(Arc::default);
        let history = if history.is_blank() { NO_HISTORY.clone() } else { Arc::new(history) };
        Self { is_plain, policy: policy.clone(), table, history, scopes, seen, reloads: 0 }
    }

    /// A demand at the rule's own quota, with an empty key. `index` is the rule's in its snapshot.
    #[inline(always)]
    pub(crate) fn demand(&self, index: usize, cost: u32) -> Demand {
        let mut demand = Demand::BLANK;
        self.fill(&mut demand, index, cost);
        demand
    }

    /// Makes a [`Demand::BLANK`] into [`ActiveRule::demand`] in place.
    #[inline(always)]
    pub(crate) fn fill(&self, demand: &mut Demand, index: usize, cost: u32) {
        let Policy { quota, shadow, block_for, .. } = *self.policy;
        (demand.rule, demand.ask) = (index, Ask { shadow, block_for, ..Ask::new(quota, cost) });
    }

    /// The demand of a request that the rule does not count. It always passes.
    #[cold]
    pub(crate) fn idle_demand(&self, index: usize) -> Demand {
        Demand {
            ask: Ask::new(self.policy.quota, 0),
            source: Source::Disabled,
            ..self.demand(index, 0)
        }
    }

    /// The name of a demand's counter in this process.
    #[inline]
    pub(crate) fn counter_id(&self, demand: &Demand) -> u64 {
        self.table.counter_id(demand.key.as_bytes(), &demand.ask.quota)
    }

    /// Logs and counts what became of a demand.
    #[inline(always)]
    pub(crate) fn count(&self, demand: &Demand, verdict: Verdict) {
        if demand.source != Source::Disabled {
            let is_degraded = demand.standing().is_degraded();
            self.seen.telemetry.decided(&self.policy.name, verdict, is_degraded, &self.table);
        }
        if demand.is_overridden {
            self.seen.telemetry.overridden(&self.policy.name, verdict);
        }
    }

    pub(crate) fn count_failure(&self, is_degraded: bool) {
        self.seen.telemetry.decided(
            &self.policy.name,
            Verdict::Unavailable,
            is_degraded,
            &self.table,
        );
    }

    /// Notes that a quota from code is in use, so that a reset or a reload knows of its counters.
    pub(crate) fn note_kind(&self, quota: Quota) {
        let is_same = |known: &Quota| known.counter_kind() == quota.counter_kind();
        if !is_same(&self.policy.quota) {
            note(&self.seen.other_kinds, MOST_OTHER_KINDS, quota, is_same);
        }
    }

    pub(crate) fn note_unknown_plan(&self, name: &str, id: ScopeId) {
        if note(&self.seen.unknown_plans, MOST_UNKNOWN_PLANS, id, |known| *known == id) {
            telemetry::unknown_plan(&self.policy.name, name);
        }
    }

    fn other_kinds(&self) -> Vec<Quota> {
        self.seen.other_kinds.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// When a counter whose usage is spent at `spent_at` can hold no penalty either.
    pub(crate) fn forgets_at(&self, spent_at: Micros) -> Micros {
        self.history.forgets_at(spent_at, self.policy.block_for)
    }

    /// A quota for each counter that a key may have under this rule, `also`'s included.
    pub(crate) fn all_kinds(&self, also: Quota) -> Vec<Quota> {
        let mut quotas = self.other_kinds();
        quotas.extend(self.policy.limits.quotas().chain(self.history.quotas()).chain([also]));
        quotas.sort_by_key(Quota::counter_kind);
        quotas.dedup_by_key(|quota| quota.counter_kind());
        quotas
    }
}

/// Runs `op` on this process's tables, in one atomic step.
#[inline(always)]
pub(crate) fn run_in_memory(
    op: &Op,
    rules: &[ActiveRule],
    demands: &mut [Demand],
    time: &TimeSource,
) -> Result<(), Failure> {
    #[inline(always)]
    fn entry<'a>(rules: &'a [ActiveRule], demand: &'a mut Demand) -> Entry<'a> {
        let rule = &rules[demand.rule];
        let id = rule.counter_id(demand);
        Entry { table: &rule.table, id, ask: &demand.ask, reading: &mut demand.reading }
    }
    let ran = match &mut *demands {
        [one] => Table::run(op, &mut [entry(rules, one)], || time.now()),
        several => {
            let mut entries: SmallVec<[Entry<'_>; 4]> = SmallVec::new();
            several.iter_mut().for_each(|demand| entries.push(entry(rules, demand)));
            Table::run(op, &mut entries, || time.now())
        }
    };
    match ran {
        Ok(()) => Ok(()),
        Err(full) => Err((demands[full].rule, CheckError::TableFull.into())),
    }
}
