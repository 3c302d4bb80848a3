//! Swapping a limiter's rules while it runs.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, Weak},
};

use tidegate_core::{ConfigError, Micros};
use tidegate_store::lock;

use super::{
    current::Current,
    error::Error,
    hook::Hook,
    inspect::Reload,
    snapshot::{Backend, Snapshot},
};
use crate::{
    active_rule::ActiveRule,
    rules::{Policy, RuleSet},
};

/// How many removed rules are remembered, in case they come back with other settings.
const MOST_REMOVED: usize = 1_024;

/// The snapshot in force, and what it takes to make the next one.
pub(super) struct LiveRules {
    pub(super) current: Current,
    state: Mutex<State>,
    pub(super) last_reload: Mutex<Option<Reload>>,
}

/// What the holder of a rule's name needs that rule to be.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    AnyRule,
    /// A permit must last until the response's body ends, and the pacing layer leaves bodies alone.
    Rate,
}

impl Need {
    fn check(self, set: &RuleSet, name: &str) -> Result<(), ConfigError> {
        let error = match set.find(name).map(|rule| set.policies[rule].limits.own) {
            None => ConfigError::new(
                "rules",
                "a layer or a status route names this rule, so it must stay; \
                `enabled = false` turns it off",
            ),
            Some(quota) if self == Self::Rate && quota.is_in_flight() => ConfigError::new(
                "in_flight",
                "pacing needs a rate; to cap calls in flight, use `Query::hold` around each",
            ),
            Some(_) => return Ok(()),
        };
        Err(error.in_rule(name))
    }
}

#[derive(Default)]
struct State {
    /// The names that layers and status routes hold.
    required: Vec<(Weak<str>, Need)>,
    /// Oldest first, each with the time at which its counters are spent.
    removed: VecDeque<(Micros, Arc<ActiveRule>)>,
}

impl State {
    fn required(&self) -> impl Iterator<Item = (Arc<str>, Need)> {
        self.required.iter().filter_map(|(name, need)| Some((name.upgrade()?, *need)))
    }
}

impl LiveRules {
    pub(super) fn new(set: Arc<RuleSet>, backend: Backend, on_refusal: Option<Hook>) -> Self {
        let new =
            |(index, policy)| Arc::new(ActiveRule::new(index, policy, None, &backend.memory, 0));
        let rules = set.policies.iter().enumerate().map(new).collect();
        let snapshot = Snapshot {
            set,
            rules,
            backend: Arc::new(backend),
            hooks: on_refusal.into_iter().collect(),
            is_observed: false,
        };
        Self {
            current: Current::new(&snapshot),
            state: Mutex::default(),
            last_reload: Mutex::default(),
        }
    }

    /// The name of `rule`. While it is held, no swap can leave `need` unmet.
    pub(super) fn require(&self, rule: &str, need: Need) -> Result<Arc<str>, Error> {
        let (mut state, snapshot) = (self.state(), self.current.load());
        snapshot.find(rule)?;
        need.check(&snapshot.set, rule)?;
        let held = state.required().find(|(name, its)| **name == *rule && *its == need);
        Ok(held.map(|(name, _)| name).unwrap_or_else(|| {
            let name = Arc::from(rule);
            state.required.retain(|(name, _)| name.strong_count() > 0);
            state.required.push((Arc::downgrade(&name), need));
            name
        }))
    }

    /// Puts `set` in force, and returns the one that it replaces.
    pub(super) fn swap(&self, set: Arc<RuleSet>) -> Result<Arc<RuleSet>, ConfigError> {
        let mut state = self.state();
        state.required().try_for_each(|(name, need)| need.check(&set, &name))?;

        let old = self.current.load();
        let (Backend { memory, time, .. }, removed) = (&*old.backend, &mut state.removed);
        let now = time.now();
        let successor = |(index, policy): (usize, &Arc<Policy>)| {
            let earlier =
                old.set.find(&policy.name).map(|rule| old.rules[rule].clone()).or_else(|| {
                    let place =
                        removed.iter().position(|(_, rule)| rule.policy.name == policy.name);
                    Some(removed.remove(place?)?.1)
                });
            Arc::new(ActiveRule::new(index, policy, earlier.as_deref(), memory, now))
        };
        let rules = set.policies.iter().enumerate().map(successor).collect();
        for rule in old.rules.iter().filter(|rule| set.find(&rule.policy.name).is_none()) {
            let spent_at = rule.past.forgets(&rule.policy.limits, now).max(rule.past.ends_at());
            removed.push_back((spent_at, rule.clone()));
        }
        removed.retain(|(spent_at, _)| now < *spent_at);
        removed.drain(..removed.len().saturating_sub(MOST_REMOVED));
        memory.drop_unused_tables(now);

        self.current.store(&Snapshot { set, rules, ..Snapshot::clone(&old) });
        old.backend.waiters.nudge_all();
        Ok(old.set.clone())
    }

    pub(super) fn add_hook(&self, hook: Hook) {
        let (_no_reload, old) = (self.state(), self.current.load());
        let hooks = old.hooks.iter().cloned().chain([hook]).collect();
        self.current.store(&Snapshot { hooks, is_observed: true, ..Snapshot::clone(&old) });
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}
