//! Swapping a limiter's rules while it runs.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, Weak},
};

use tidegate_core::{ConfigError, Micros};
use tidegate_store::lock;

use super::{
    current::Current,
    snapshot::{Backend, Snapshot},
};
use crate::{
    active_rule::ActiveRule,
    carry_over::spent_at,
    rules::{Policy, RuleSet},
};

/// How many removed rules are remembered, in case they come back with other settings.
const MOST_REMOVED: usize = 1_024;

/// The snapshot in force, and what it takes to make the next one.
pub(super) struct LiveRules {
    pub(super) current: Current,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The names that layers and status routes hold.
    required: Vec<Weak<str>>,
    /// Oldest first, each with the time of its removal.
    removed: VecDeque<(Micros, ActiveRule)>,
}

impl LiveRules {
    pub(super) fn new(set: Arc<RuleSet>, backend: Backend) -> Self {
        let rules =
            set.policies.iter().map(|policy| ActiveRule::new(policy, &backend.memory)).collect();
        let snapshot = Snapshot { set, rules, backend: Arc::new(backend) };
        Self { current: Current::new(&snapshot), state: Mutex::default() }
    }

    /// The name of `rule`, if there is one. No swap can drop the rule while the name is held.
    pub(super) fn require(&self, rule: &str) -> Option<Arc<str>> {
        let mut state = self.state();
        self.current.load().set.find(rule)?;
        let mut held = state.required.iter().filter_map(Weak::upgrade);
        held.find(|name| **name == *rule).or_else(|| {
            let name = Arc::from(rule);
            state.required.retain(|name| name.strong_count() > 0);
            state.required.push(Arc::downgrade(&name));
            Some(name)
        })
    }

    /// Puts `set` in force, and returns the one that it replaces.
    pub(super) fn swap(&self, set: Arc<RuleSet>) -> Result<Arc<RuleSet>, ConfigError> {
        let mut state = self.state();
        let mut required = state.required.iter().filter_map(Weak::upgrade);
        if let Some(name) = required.find(|name| set.find(name).is_none()) {
            let reason = "a layer or a status route names this rule, so it must stay; \
                `enabled = false` turns it off";
            return Err(ConfigError::new("rules", reason).in_rule(&name));
        }

        let old = self.current.load();
        let (Backend { memory, time, .. }, removed) = (&*old.backend, &mut state.removed);
        let now = time.now();
        let successor = |policy: &Arc<Policy>| match old.set.find(&policy.name) {
            Some(rule) => old.rules[rule].followed_by(policy, now),
            None => match removed.iter().position(|(_, rule)| rule.policy.name == policy.name) {
                Some(place) => {
                    removed.remove(place).expect("it was just found").1.followed_by(policy, now)
                }
                None => ActiveRule::new(policy, memory),
            },
        };
        let rules = set.policies.iter().map(successor).collect();
        let dropped = old.rules.iter().filter(|rule| set.find(&rule.policy.name).is_none());
        removed.extend(dropped.map(|rule| (now, rule.clone())));
        removed.retain(|(removed_at, rule)| {
            let spent =
                rule.all_kinds(rule.policy.quota).into_iter().map(|it| spent_at(&it, *removed_at));
            spent.max().is_some_and(|spent_at| now < rule.forgets_at(spent_at))
        });
        removed.drain(..removed.len().saturating_sub(MOST_REMOVED));
        memory.drop_unused_tables(now);

        self.current.store(&Snapshot { set, rules, backend: old.backend.clone() });
        old.backend.waiters.nudge_all();
        Ok(old.set.clone())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}
