//! Sends charges to memory or to the remote store, and stands in for a store that fails.

use std::sync::{Arc, PoisonError, RwLock};

use smallvec::SmallVec;
use tidegate_core::{
    Ask, CheckError, Item, Key, Op, Quota, Reading, StoreError, StoreErrorKind, TimeSource, Waiters,
};
use tidegate_memory::{Entry, MemoryStore, Table, WhenFull};

use crate::{
    Decision, Error, OnStoreError, Rules,
    error::Cause,
    remote::Remote,
    rules::Policy,
    telemetry::{RuleTelemetry, Verdict},
};

/// How many other algorithms and windows a rule's `reset` keeps track of.
const MOST_SHAPES: usize = 16;

/// What one rule asks for one request.
#[derive(Clone)]
pub(crate) struct Charge {
    pub(crate) rule: usize,
    pub(crate) key: Key,
    pub(crate) ask: Ask,
}

/// Where a charge was decided, and so where its refund must go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Memory,
    Store,
    /// In memory, because the store failed.
    Fallback,
    /// Nowhere, because the store failed.
    Uncounted,
}

#[derive(Clone, Copy)]
pub(crate) struct Answer {
    pub(crate) reading: Reading,
    pub(crate) source: Source,
}

/// One for each charge, in order.
pub(crate) type Answers = SmallVec<[Answer; 1]>;

pub(crate) struct Engine {
    pub(crate) rules: Rules,
    pub(crate) time: TimeSource,
    pub(crate) waiters: Waiters,
    remote: Option<Remote>,
    states: Box<[RuleState]>,
}

struct RuleState {
    policy: Arc<Policy>,
    table: Arc<Table>,
    telemetry: RuleTelemetry,
    /// Plans with another algorithm or window than the rule's, each of which is another counter.
    shapes: RwLock<Vec<Quota>>,
}

fn same_counter(a: &Quota, b: &Quota) -> bool {
    a.algorithm() == b.algorithm() && a.window_micros() == b.window_micros()
}

impl Engine {
    pub(super) fn new(
        rules: Rules,
        memory: &MemoryStore,
        remote: Option<Remote>,
        time: TimeSource,
    ) -> Self {
        let states = rules.0.policies.iter().map(|policy| RuleState {
            table: memory.table(&policy.name, policy.quota, policy.bounds),
            policy: policy.clone(),
            telemetry: RuleTelemetry::default(),
            shapes: RwLock::default(),
        });
        Self { states: states.collect(), rules, time, waiters: Waiters::default(), remote }
    }

    #[inline]
    pub(crate) fn find(&self, rule: &str) -> Result<usize, Error> {
        let found = self.rules.0.by_name.get(rule).copied();
        found.ok_or_else(|| Error::new(Cause::UnknownRule(rule.into())))
    }

    #[inline]
    pub(crate) fn policy(&self, rule: usize) -> &Arc<Policy> {
        &self.states[rule].policy
    }

    #[inline]
    pub(crate) fn is_local(&self) -> bool {
        self.remote.is_none()
    }

    /// Notes a quota that a request brought, so that a reset reaches its counter too.
    pub(crate) fn note_quota(&self, rule: usize, quota: Quota) {
        let RuleState { policy, shapes, .. } = &self.states[rule];
        let is_settled = |shapes: &[Quota]| {
            shapes.len() >= MOST_SHAPES || shapes.iter().any(|known| same_counter(known, &quota))
        };
        if same_counter(&policy.quota, &quota)
            || is_settled(&shapes.read().unwrap_or_else(PoisonError::into_inner))
        {
            return;
        }
        let mut shapes = shapes.write().unwrap_or_else(PoisonError::into_inner);
        if !is_settled(&shapes) {
            shapes.push(quota);
        }
    }

    /// `first`, and a quota for each other counter that a key may have under `rule`.
    pub(super) fn quotas_to_reset(&self, rule: usize, first: Quota) -> Vec<Quota> {
        let RuleState { policy, shapes, .. } = &self.states[rule];
        let mut quotas = shapes.read().unwrap_or_else(PoisonError::into_inner).clone();
        quotas.push(policy.quota);
        quotas.retain(|quota| !same_counter(quota, &first));
        quotas.push(first);
        quotas
    }

    #[inline]
    pub(super) fn entry(&self, charge: &Charge) -> Entry<'_> {
        let table = &*self.states[charge.rule].table;
        Entry {
            table,
            id: table.counter_id(charge.key.as_bytes(), &charge.ask.quota),
            ask: charge.ask,
        }
    }

    /// Runs `op` on one charge in this process's memory.
    #[inline]
    pub(crate) fn run_one_local(&self, op: Op, charge: &Charge) -> Result<Answer, Error> {
        let entry = self.entry(charge);
        let Ask { quota, cost, block_for, waited, .. } = &charge.ask;
        let is_plain = op == Op::Charge && *block_for == 0 && *waited == 0;
        let quick = is_plain.then(|| entry.table.try_charge(entry.id, quota, *cost, &self.time));
        match quick.flatten().map_or_else(|| entry.run(op, || self.time.now()), Ok) {
            Ok(reading) => Ok(Answer { reading, source: Source::Memory }),
            Err(full) => Err(self.table_full(full, [charge])),
        }
    }

    /// Runs `op` in this process's memory.
    #[inline]
    pub(crate) fn run_local(&self, op: Op, charges: &[Charge]) -> Result<Answers, Error> {
        if let [charge] = charges {
            return Ok(Answers::from_buf([self.run_one_local(op, charge)?]));
        }
        let entries: SmallVec<[Entry<'_>; 4]> =
            charges.iter().map(|charge| self.entry(charge)).collect();
        let readings = Table::run(op, &entries, || self.time.now());
        let readings = readings.map_err(|full| self.table_full(full, charges))?;
        Ok(readings.into_iter().map(|reading| Answer { reading, source: Source::Memory }).collect())
    }

    #[cold]
    fn table_full<'a>(
        &self,
        full: CheckError,
        charges: impl IntoIterator<Item = &'a Charge>,
    ) -> Error {
        let refusing =
            charges.into_iter().filter(|charge| !charge.ask.shadow).map(|c| &self.states[c.rule]);
        let refusing = refusing.filter(|state| state.policy.bounds.when_full == WhenFull::Refuse);
        let room = |state: &&RuleState| {
            state.policy.bounds.max_keys.saturating_sub(state.table.key_count())
        };
        match refusing.min_by_key(room) {
            Some(state) => state.unavailable(full.into(), Source::Memory),
            None => full.into(),
        }
    }

    /// Runs `op` on the limiter's store. A charge or a peek that the store fails is decided by
    /// each rule's `on_store_error`.
    pub(crate) async fn run(&self, op: Op, charges: &[Charge]) -> Result<Answers, Error> {
        let (Some(remote), [first, ..]) = (&self.remote, charges) else {
            return self.run_local(op, charges);
        };
        if op == Op::Reset {
            // What was counted here during an outage would come back in the next one.
            self.run_local(op, charges)?;
        }
        let call = remote.call(op, charges.iter().map(|charge| self.item(charge)), &self.time);
        match remote.run(&call, &self.time).await {
            Ok(readings) => Ok(readings
                .into_iter()
                .map(|reading| Answer { reading, source: Source::Store })
                .collect()),
            Err(error) if matches!(op, Op::Charge | Op::Peek) => {
                self.stand_in(op, charges, &call.items, remote, error)
            }
            Err(error) => Err(Error::from(error).in_rule(self.policy(first.rule))),
        }
    }

    fn item(&self, charge: &Charge) -> Item {
        Item {
            rule: self.policy(charge.rule).name.clone(),
            key: charge.key.digest(),
            ask: charge.ask,
        }
    }

    fn stand_in(
        &self,
        op: Op,
        charges: &[Charge],
        items: &[Item],
        remote: &Remote,
        error: StoreError,
    ) -> Result<Answers, Error> {
        let choice = |charge: &Charge| match error.kind() {
            StoreErrorKind::Overloaded => OnStoreError::Deny,
            _ => self.policy(charge.rule).on_store_error,
        };
        if let Some(denied) =
            charges.iter().find(|c| !c.ask.shadow && choice(c) == OnStoreError::Deny)
        {
            return Err(self.states[denied.rule].unavailable(error.into(), Source::Uncounted));
        }

        let now = self.time.now();
        let uncounted = Answer { reading: Reading::untouched(now), source: Source::Uncounted };
        let mut answers = Answers::from_elem(uncounted, charges.len());
        let local: Vec<usize> =
            (0..charges.len()).filter(|&at| choice(&charges[at]) == OnStoreError::Local).collect();
        let mut bound =
            local.iter().filter_map(|&at| Some((at, remote.standing_refusal(&items[at], now)?)));
        let readings: Vec<(usize, Reading)> = match bound.next() {
            Some(refusal) => bound.chain([refusal]).collect(),
            None => {
                let charges: Vec<Charge> = local.iter().map(|&at| charges[at].clone()).collect();
                let answered = self.run_local(op, &charges)?;
                local.iter().copied().zip(answered.iter().map(|answer| answer.reading)).collect()
            }
        };
        for (at, reading) in readings {
            answers[at] = Answer { reading, source: Source::Fallback };
        }
        Ok(answers)
    }

    #[inline]
    pub(crate) fn decision(&self, charge: &Charge, answer: &Answer) -> Decision {
        Decision {
            policy: self.policy(charge.rule).clone(),
            quota: charge.ask.quota,
            outcome: answer.reading.outcome(&charge.ask.quota, charge.ask.cost),
            source: answer.source,
        }
    }

    /// Counts and logs the answers to a charge, and says whether the request was admitted.
    #[inline]
    pub(crate) fn report(&self, charges: &[Charge], answers: &[Answer]) -> bool {
        let pairs = || charges.iter().zip(answers);
        let admitted = pairs().all(|(charge, answer)| answer.reading.ok || charge.ask.shadow);
        for (charge, answer) in pairs() {
            let verdict = match (admitted, answer.reading.ok, charge.ask.shadow) {
                (true, true, _) => Verdict::Allowed,
                (true, false, _) => Verdict::ShadowRefused,
                (false, false, false) => Verdict::Refused,
                (false, ..) => continue,
            };
            self.count(charge.rule, verdict, answer.source);
        }
        admitted
    }

    #[inline]
    pub(crate) fn count(&self, rule: usize, verdict: Verdict, source: Source) {
        self.states[rule].count(verdict, source);
    }
}

impl RuleState {
    #[inline]
    fn count(&self, verdict: Verdict, source: Source) {
        self.telemetry.decided(&self.policy, verdict, source, &self.table);
    }

    fn unavailable(&self, error: Error, source: Source) -> Error {
        self.count(Verdict::Unavailable, source);
        error.in_rule(&self.policy)
    }
}
