//! A rule in one limiter: its counters in memory, and the demands that it makes of them.

use std::sync::{
    Arc, LazyLock, Mutex, PoisonError, RwLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use smallvec::SmallVec;
use tidegate_core::{Ask, CheckError, Key, Micros, Op, Quota, Reading, ToKey};
use tidegate_memory::{Bounds, Entry, LogThrottle, MemoryStore, Table, TimeSource, lock};

use crate::{
    carry_over::Past,
    charge::{Charge, Demand, Demands, Failure, Source},
    request::Plan,
    rules::{Access, Choice, Claims, Limits, Origin, Policy},
    standing::Standing,
    telemetry::{self, RuleTelemetry, Verdict},
};

/// How many other algorithms and windows a rule's `reset` keeps track of.
const MOST_OTHER_KINDS: usize = 16;
/// How many unknown plans are logged for each rule.
const MOST_UNKNOWN_PLANS: usize = 64;

pub(crate) struct ActiveRule {
    pub(crate) policy: Arc<Policy>,
    pub(crate) table: Arc<Table>,
    pub(crate) seen: Arc<Seen>,
    /// The rule's index in its snapshot.
    index: usize,
    /// Whether the rule's own quota is everyone's, unless code brings another.
    is_plain: bool,
    /// Whether a request's plan or its address can change its quota, present or former.
    pub(crate) reads_plan: bool,
    pub(crate) reads_address: bool,
    pub(crate) past: Past,
    past_ends_at: Micros,
    /// Set by the first request after that, which spares the others the clock.
    has_past_ended: AtomicBool,
    /// [`Seen::reloads`] when these settings came.
    reloads: u32,
}

/// What a rule has seen of requests, through all reloads.
#[derive(Default)]
pub(crate) struct Seen {
    pub(crate) telemetry: RuleTelemetry,
    pub(crate) has_warned_of_missing_key: AtomicBool,
    pub(crate) late_lookups: LogThrottle,
    /// Quotas from code with another algorithm or window than the rule's. Each is another counter.
    other_kinds: Noted<Quota>,
    unknown_plans: Noted<Plan>,
    /// How often the rule was reloaded. Only its newest settings may set the table's bounds.
    reloads: Mutex<u32>,
}

/// A short list that is mostly read, and takes no room until it is.
type Noted<T> = LazyLock<Box<RwLock<Vec<T>>>>;

/// Adds `new` to a list, and says whether it did.
fn note<T: Clone>(
    list: &RwLock<Vec<T>>,
    most: usize,
    new: &T,
    is_same: impl Fn(&T) -> bool,
) -> bool {
    let is_new = |list: &[T]| list.len() < most && !list.iter().any(&is_same);
    if !is_new(&list.read().unwrap_or_else(PoisonError::into_inner)) {
        return false;
    }
    let mut list = list.write().unwrap_or_else(PoisonError::into_inner);
    is_new(&list).then(|| list.push(new.clone())).is_some()
}

impl ActiveRule {
    /// The rule at `index` in its snapshot. It takes over from the `earlier` one of its name.
    pub(crate) fn new(
        index: usize,
        policy: &Arc<Policy>,
        earlier: Option<&Self>,
        memory: &MemoryStore,
        now: Micros,
    ) -> Self {
        let Policy { name, limits, bounds, .. } = &**policy;
        let table = memory.table(name, limits.own, *bounds);
        let (mut past, mut seen, mut reloads) = (Past::new(policy), Arc::default(), 0);
        if let Some(earlier) = earlier {
            past = earlier.past.after(&earlier.policy, policy, &earlier.other_kinds(), now);
            seen = earlier.seen.clone();
            let mut newest = lock(&earlier.seen.reloads);
            reloads = newest.wrapping_add(1);
            *newest = reloads;
            let max_keys = bounds.max_keys.saturating_mul(1 + past.places());
            table.set_bounds(Bounds { max_keys, ..*bounds });
        }
        let any = |has: fn(&Limits) -> bool| has(limits) || past.limits.iter().any(|it| has(&it.0));
        Self {
            reads_plan: policy.plan.is_some()
                || any(|it| it.plans().len() > 0 || it.quotas().any(|it| it.period().is_some())),
            reads_address: any(Limits::has_ranges),
            index,
            is_plain: policy.enabled && limits.is_plain() && past.limits.is_empty(),
            past_ends_at: past.ends_at(),
            has_past_ended: past.limits.is_empty().into(),
            policy: policy.clone(),
            table,
            seen,
            past,
            reloads,
        }
    }

    /// Adds a demand at the rule's own quota, and gives its empty key to fill in, since moving one
    /// that was just written costs as much as deciding it. Then comes [`ActiveRule::choose_quota`].
    #[inline(always)]
    pub(crate) fn add_demand<'a>(&self, cost: u32, demands: &'a mut Demands) -> &'a mut Key {
        demands.push(Demand { key: Key::EMPTY, charge: self.charge(cost) });
        &mut demands.last_mut().expect("it was just added").key
    }

    #[inline(always)]
    fn charge(&self, cost: u32) -> Charge {
        let Policy { limits, shadow, block_for, .. } = &*self.policy;
        Charge::new(
            self.index,
            Ask { quota: limits.own, cost, shadow: *shadow, block_for: *block_for, waited: 0 },
        )
    }

    /// Admits a known key under a rule with one quota for all, with no demand to build. `None` has
    /// changed nothing.
    #[inline(always)]
    pub(crate) fn try_admit(
        &self,
        key: &impl ToKey,
        cost: u32,
        time: &TimeSource,
    ) -> Option<Standing> {
        let quota = &self.policy.limits.own;
        if !self.is_plain || quota.is_in_flight() {
            return None;
        }
        let id = key.as_text().map(|text| self.text_id(text, quota)).unwrap_or_else(|| {
            let mut key = Key::new(key);
            key.group_ipv6(self.policy.ipv6_prefix);
            self.key_id(&key, quota)
        });
        let standing = self.table.try_charge_one(
            id,
            quota,
            cost,
            time.now(),
            #[inline(always)]
            |reading| {
                Standing::of(&Charge { reading, source: Source::Memory, ..self.charge(cost) })
            },
        );
        let standing = standing.filter(|standing| standing.has_room)?;
        self.seen.telemetry.decided(&self.policy.name, Verdict::Allowed, false, &self.table);
        Some(standing)
    }

    /// Adds a demand that passes and is not counted.
    pub(crate) fn add_exempt(&self, demands: &mut Demands, time: &TimeSource) {
        let access = if self.policy.limits.is_closed { Access::Closed } else { Access::Counted };
        let mut charge = Charge { access, ..self.charge(0) };
        charge.exempt(time.now());
        demands.push(Demand { key: Key::EMPTY, charge });
    }

    /// Gives the last demand the quota of its key, and adds one for each of its former counters.
    #[inline(always)]
    pub(crate) fn choose_quota(
        &self,
        demands: &mut Demands,
        claims: &Claims<'_>,
        time: &TimeSource,
    ) {
        match demands.last_mut() {
            Some(demand) if self.is_plain && claims.quota.is_none() && claims.plan.is_none() => {
                demand.key.group_ipv6(self.policy.ipv6_prefix);
            }
            _ => self.choose_among_limits(demands, *claims, time),
        }
    }

    fn choose_among_limits(
        &self,
        demands: &mut Demands,
        mut claims: Claims<'_>,
        time: &TimeSource,
    ) {
        let (Demand { key, charge }, limits) =
            (demands.last_mut().expect("it was just added"), &self.policy.limits);
        let key_address = key.as_address();
        key.group_ipv6(self.policy.ipv6_prefix);
        if claims.is_relayed {
            // Anyone can send a forwarding header, so a proxy's override holds if it is the stricter.
            let address = key_address.filter(|&address| Some(address) != claims.address);
            let choices = [claims, Claims { address, ..claims }];
            let [as_proxy, as_client] =
                choices.map(|it| rate_and_burst(limits.choose(key, &it, || time.now(), |_, _| ())));
            claims = choices[usize::from(as_proxy >= as_client)];
        } else {
            claims.address = claims.address.or(key_address);
        }

        let mut formers = Vec::new();
        let choice =
            limits.choose(key, &claims, || time.now(), |quota, at| formers.push((quota, at)));
        // A plan that set the quota is one that the rule has, which spares a second look-up.
        if choice.origin != Origin::Plan {
            self.note_claims(&claims);
        }
        (charge.quota, charge.ask.quota, charge.until) = (choice.quota, choice.quota, choice.until);
        (charge.access, charge.origin, charge.speaker) =
            (choice.access, choice.origin, choice.speaker);
        if choice.quota.is_in_flight() {
            // Permits start no penalty, even where the rule's own quota does.
            charge.ask.block_for = 0;
        }
        if choice.access == Access::Unlimited || !self.policy.enabled {
            return charge.exempt(time.now());
        } else if choice.access == Access::Closed {
            charge.reading = Reading::untouched(time.now());
        }
        if self.has_live_past(time) {
            for &(ref limits, ended_at) in &self.past.limits {
                let choice =
                    limits.choose(key, &claims, || ended_at, |quota, at| formers.push((quota, at)));
                formers.push((choice.quota, ended_at));
            }
        }
        if !formers.is_empty() {
            self.add_formers(demands, formers, time.now());
        }
    }

    /// Follows the last demand with one for each counter of `formers`: the quotas that its key had,
    /// each with the time at which it ended.
    #[cold]
    fn add_formers(&self, demands: &mut Demands, mut formers: Vec<(Quota, Micros)>, now: Micros) {
        let Demand { key, charge: own } = demands.last().expect("it was just added").clone();
        formers.retain(|(quota, _)| quota.counter_kind() != own.quota.counter_kind());
        formers.sort_by_key(|&(quota, ended_at)| (quota.counter_kind(), !ended_at));
        formers.dedup_by_key(|(quota, _)| quota.counter_kind());
        let charges = formers
            .into_iter()
            .filter_map(|(quota, ended_at)| self.past.charge(&own, quota, ended_at, now));
        demands.extend(charges.map(|charge| Demand { key: key.clone(), charge }));
    }

    /// Whether former counters may hold anything. Once they cannot, the table loses their room.
    fn has_live_past(&self, time: &TimeSource) -> bool {
        if self.has_past_ended.load(Relaxed) {
            return false;
        } else if time.now() < self.past_ends_at {
            return true;
        }
        self.has_past_ended.store(true, Relaxed);
        let newest = lock(&self.seen.reloads);
        if *newest == self.reloads {
            self.table.set_bounds(self.policy.bounds);
        }
        false
    }

    /// Notes a quota from code, so that a reset or a reload knows of its counters, and logs a plan
    /// that the rule lacks.
    fn note_claims(&self, claims: &Claims<'_>) {
        let Policy { name, limits, .. } = &*self.policy;
        if let Some(quota) = claims.quota {
            let is_same = |known: &Quota| known.counter_kind() == quota.counter_kind();
            if !is_same(&limits.own) {
                note(&self.seen.other_kinds, MOST_OTHER_KINDS, &quota, is_same);
            }
        } else if let Some(plan) = claims.plan
            && !limits.has_plan(plan.name())
            // A rule with no plans is given one for its billing day, or for the other rules.
            && limits.plans().len() > 0
            && note(&self.seen.unknown_plans, MOST_UNKNOWN_PLANS, plan, |it| it.name() == plan.name())
        {
            telemetry::unknown_plan(name, plan.name());
        }
    }

    fn other_kinds(&self) -> Vec<Quota> {
        self.seen.other_kinds.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// A quota for each counter that `key` may have under this rule, `also`'s included.
    pub(crate) fn all_kinds(&self, key: &Key, also: Quota, now: Micros) -> Vec<Quota> {
        let (from_code, mut quotas) = (self.other_kinds(), vec![also]);
        for limits in self.past.limits.iter().map(|(limits, _)| limits).chain([&self.policy.limits])
        {
            quotas.extend(limits.quotas().chain(from_code.iter().copied()));
            // An override makes another quota over each plan, and over each quota from code.
            limits.for_each_claim(&from_code, |claims| {
                let claims = Claims { address: key.as_address(), ..claims };
                let choice = limits.choose(key, &claims, || now, |quota, _| quotas.push(quota));
                quotas.push(choice.quota);
            });
        }
        quotas.sort_by_key(Quota::counter_kind);
        quotas.dedup_by_key(|quota| quota.counter_kind());
        quotas
    }

    /// The name of a demand's counter in this process.
    #[inline(always)]
    pub(crate) fn counter_id(&self, demand: &Demand) -> u64 {
        self.key_id(&demand.key, &demand.charge.ask.quota)
    }

    #[inline(always)]
    fn key_id(&self, key: &Key, quota: &Quota) -> u64 {
        match key.as_text() {
            Some(text) => self.text_id(text, quota),
            None => self.table.counter_id(key.as_bytes(), quota),
        }
    }

    /// Bare text is hashed as it is. The flipped bit keeps it apart from another key's encoding.
    #[inline(always)]
    fn text_id(&self, text: &[u8], quota: &Quota) -> u64 {
        self.table.counter_id(text, quota) ^ 1 << 63
    }
}

fn rate_and_burst(Choice { quota, access, .. }: Choice) -> (f64, u32) {
    match access {
        Access::Counted => {
            (f64::from(quota.limit()) / quota.window_micros() as f64, quota.max_cost())
        }
        Access::Closed => (0.0, 0),
        Access::Unlimited => (f64::INFINITY, 0),
    }
}

/// Runs `op` on this process's tables, in one atomic step.
#[inline(always)]
pub(crate) fn run_in_memory(
    op: &Op,
    rules: &[Arc<ActiveRule>],
    demands: &mut [Demand],
    time: &TimeSource,
) -> Result<(), Failure> {
    #[inline(always)]
    fn entry<'a>(rules: &'a [Arc<ActiveRule>], demand: &'a mut Demand) -> Entry<'a> {
        let rule = &rules[demand.charge.rule];
        let (id, Charge { ask, reading, source, .. }) =
            (rule.counter_id(demand), &mut demand.charge);
        *source = Source::Memory;
        Entry { table: &rule.table, id, ask, reading }
    }
    let is_counted = |demand: &&mut Demand| demand.charge.needs_counter(*op);
    let ran = match &mut *demands {
        [one] if one.charge.needs_counter(*op) => {
            Table::run(op, &mut [entry(rules, one)], || time.now())
        }
        several => {
            let mut entries: SmallVec<[Entry<'_>; 4]> = SmallVec::new();
            several.iter_mut().filter(is_counted).for_each(|it| entries.push(entry(rules, it)));
            Table::run(op, &mut entries, || time.now())
        }
    };
    ran.map_err(|full| {
        let demand = demands.iter_mut().filter(is_counted).nth(full).expect("it has an entry");
        (demand.charge.rule, CheckError::TableFull.into())
    })
}
