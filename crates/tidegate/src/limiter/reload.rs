//! Swapping a limiter's rules while it runs.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, Weak},
};

use foldhash::HashMap;
use tidegate_core::{ConfigError, Micros};
use tidegate_store::lock;

use super::{
    current::Current,
    snapshot::{Attachment, Backend, Snapshot},
};
use crate::{active_rule::ActiveRule, carry_over::spent_at, policy::Policy};

/// How many removed rules are remembered, in case they come back with other settings.
const MOST_REMOVED: usize = 1_024;

/// A set of rules as the limiter takes it.
pub(crate) struct RuleSet {
    pub(crate) policies: Arc<[Policy]>,
    /// The layer's side, which travels with each snapshot.
    pub(crate) attachment: Attachment,
    /// What the set was made from, which a swap hands back for comparison.
    pub(crate) source: Attachment,
}

/// The snapshot in force, and what it takes to make the next one.
pub(super) struct LiveRules {
    pub(super) current: Current,
    state: Mutex<State>,
}

struct State {
    source: Attachment,
    /// The names that layers and status routes hold.
    required: Vec<Weak<str>>,
    /// Oldest first, each with the time of its removal.
    removed: VecDeque<(Micros, ActiveRule)>,
}

impl LiveRules {
    pub(super) fn new(rules: RuleSet, backend: Backend) -> Self {
        let active = rules.policies.iter().map(|policy| ActiveRule::new(policy, &backend.memory));
        let snapshot = Snapshot::new(active.collect(), rules.attachment, Arc::new(backend));
        let state = State { source: rules.source, required: Vec::new(), removed: VecDeque::new() };
        Self { current: Current::new(&snapshot), state: Mutex::new(state) }
    }

    /// The name of `rule`, if there is one. No swap can drop the rule while the name is held.
    pub(super) fn require(&self, rule: &str) -> Option<Arc<str>> {
        let mut state = self.state();
        self.current.load().find(rule)?;
        let mut held = state.required.iter().filter_map(Weak::upgrade);
        held.find(|name| **name == *rule).or_else(|| {
            let name = Arc::from(rule);
            state.required.retain(|name| name.strong_count() > 0);
            state.required.push(Arc::downgrade(&name));
            Some(name)
        })
    }

    /// Puts `rules` in force, and returns the source of those that they replace.
    pub(super) fn swap(&self, rules: RuleSet) -> Result<Attachment, ConfigError> {
        let mut state = self.state();
        let by_name: HashMap<&str, &Policy> =
            rules.policies.iter().map(|it| (&*it.name, it)).collect();
        let mut required = state.required.iter().filter_map(Weak::upgrade);
        if let Some(name) = required.find(|name| !by_name.contains_key(&**name)) {
            let reason = "a layer or a status route names this rule, so it must stay; \
                `enabled = false` turns it off";
            return Err(ConfigError::new("rules", reason).in_rule(&name));
        }

        let old = self.current.load();
        let (Backend { memory, time, .. }, removed) = (&*old.backend, &mut state.removed);
        let now = time.now();
        let successor = |policy: &Policy| match old.find(&policy.name) {
            Some(rule) => old.rules[rule].followed_by(policy, now),
            None => match removed.iter().position(|(_, rule)| rule.policy.name == policy.name) {
                Some(place) => {
                    removed.remove(place).expect("it was just found").1.followed_by(policy, now)
                }
                None => ActiveRule::new(policy, memory),
            },
        };
        let active = rules.policies.iter().map(successor).collect();
        let dropped = old.rules.iter().filter(|rule| !by_name.contains_key(&*rule.policy.name));
        removed.extend(dropped.map(|rule| (now, rule.clone())));
        removed.retain(|(removed_at, rule)| {
            let spent =
                rule.all_kinds(rule.policy.quota).into_iter().map(|it| spent_at(&it, *removed_at));
            spent.max().is_some_and(|spent_at| now < rule.forgets_at(spent_at))
        });
        removed.drain(..removed.len().saturating_sub(MOST_REMOVED));
        memory.drop_unused_tables(now);

        self.current.store(&Snapshot::new(active, rules.attachment, old.backend.clone()));
        old.backend.waiters.nudge_all();
        Ok(std::mem::replace(&mut state.source, rules.source))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}
