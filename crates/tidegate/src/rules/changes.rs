//! The difference between two sets of rules.

use std::{collections::HashMap, fmt};

use super::{RuleSet, rule::Rule};

/// What a [reload](crate::Limiter::reload) changed. It displays as one line for a log.
///
/// Closures cannot be compared. The new ones always apply, and count as a change only where one
/// was added or removed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Changes {
    /// The names of the new rules.
    pub added: Vec<String>,
    /// The names of the rules that are gone.
    pub removed: Vec<String>,
    /// The names of the rules with another setting, plan or override.
    pub changed: Vec<String>,
    /// Whether the `[http]` settings changed.
    pub http: bool,
}

impl Changes {
    /// Whether the new rules equal the old.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn between(old: &RuleSet, new: &RuleSet) -> Self {
        let (old, new) = (&old.source, &new.source);
        let mut left: HashMap<&String, &Rule> =
            old.rules.iter().map(|(name, it)| (name, it)).collect();
        let mut changes = Self { http: old.http != new.http, ..Self::default() };
        for (name, rule) in &new.rules {
            match left.remove(name) {
                None => changes.added.push(name.clone()),
                Some(before) if before != rule => changes.changed.push(name.clone()),
                Some(_) => {}
            }
        }
        changes.removed = left.into_keys().cloned().collect();
        changes.removed.sort();
        changes
    }
}

impl fmt::Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lists =
            [("added", &self.added), ("removed", &self.removed), ("changed", &self.changed)];
        let lists = lists.iter().filter(|(_, names)| !names.is_empty());
        let mut parts = Vec::from_iter(lists.map(|(verb, names)| format!("{verb} {names:?}")));
        parts.extend(self.http.then(|| "changed [http]".to_owned()));
        f.write_str(&if parts.is_empty() { "no change".to_owned() } else { parts.join("; ") })
    }
}
