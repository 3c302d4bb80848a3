//! A rule in force, as a tool reads it.

use std::{fmt, net::IpAddr, sync::Arc, time::Duration};

use tidegate_core::{ConfigError, Key, Quota, ToKey};

use super::{Access, Claims, Policy, RuleSet};
use crate::request::{KeyPart, Plan};

/// One rule of [`Limiter::rules`](crate::Limiter::rules).
#[derive(Clone)]
pub struct RuleInfo {
    set: Arc<RuleSet>,
    index: usize,
}

impl RuleInfo {
    pub(crate) fn all(set: &Arc<RuleSet>) -> Vec<Self> {
        (0..set.policies.len()).map(|index| Self { set: set.clone(), index }).collect()
    }

    fn policy(&self) -> &Policy {
        &self.set.policies[self.index]
    }

    /// The rule's name.
    pub fn name(&self) -> &str {
        &self.policy().name
    }

    /// The quota under `plan`, or with none the rule's own. `None` is a limit of 0, or no limit.
    pub fn quota(&self, plan: Option<&Plan>) -> Option<Quota> {
        let choice = self.policy().limits.stack(&Claims { plan, ..Claims::default() }, None);
        (choice.access == Access::Counted).then_some(choice.quota)
    }

    /// Whether `plan` has no limit.
    pub fn is_unlimited(&self, plan: &Plan) -> bool {
        let claims = Claims { plan: Some(plan), ..Claims::default() };
        self.policy().limits.stack(&claims, None).access == Access::Unlimited
    }

    /// The names of its plans, in order.
    pub fn plans(&self) -> impl Iterator<Item = &str> {
        self.set.source.rules[self.index].1.plans.keys().map(String::as_str)
    }

    /// Whether a closure can give a request another quota, which a query does not see.
    pub fn has_quota_from_code(&self) -> bool {
        self.policy().plan.is_some()
    }

    /// How many overrides it has.
    pub fn override_count(&self) -> usize {
        self.policy().limits.override_count()
    }

    /// Its routes. With none it applies to every request, unless it is manual.
    pub fn routes(&self) -> &[String] {
        &self.set.source.rules[self.index].1.routes
    }

    /// Whether it applies only where it is named.
    pub fn is_manual(&self) -> bool {
        self.set.source.rules[self.index].1.manual
    }

    /// Whether it is turned on.
    pub fn is_enabled(&self) -> bool {
        self.policy().enabled
    }

    /// Whether it only reports what it would refuse.
    pub fn is_shadow(&self) -> bool {
        self.policy().shadow
    }

    /// Its penalty, if it has one.
    pub fn block_for(&self) -> Option<Duration> {
        Some(Duration::from_micros(self.policy().block_for)).filter(|span| !span.is_zero())
    }

    /// Whether text in its keys may be a secret. An identity, a path and a route are not.
    pub fn has_secret_keys(&self) -> bool {
        self.policy().has_secret_keys()
    }

    /// What each part of its key is, in words such as `address`. A global rule has no parts. `None`
    /// is a rule that takes its key from the layer or the call.
    pub fn key_sources(&self) -> Option<Vec<String>> {
        let parts = self.policy().key.as_deref()?;
        Some(parts.iter().map(|part| part.source.to_string()).collect())
    }

    /// The key that an override with these `parts` names. Under a rule that is keyed by address, or
    /// has no key of its own, an address is read as one.
    ///
    /// # Errors
    ///
    /// There are too few parts, the rule is global and there are any, or a part must be an address
    /// and is not.
    pub fn key(&self, parts: &[impl AsRef<str>]) -> Result<Key, ConfigError> {
        let (own, mut key) = (self.policy().key.as_deref(), Key::default());
        let unfit = |reason: String| Err(ConfigError::new("key", reason).in_rule(self.name()));
        match own.map(<[_]>::len) {
            Some(0) if !parts.is_empty() => return unfit("a global rule's key is []".into()),
            // One source, such as an identity, can give several parts.
            Some(least) if parts.len() < least => {
                return unfit(format!("it needs {least} part(s), and has {}", parts.len()));
            }
            _ => {}
        }
        for (place, part) in parts.iter().map(AsRef::as_ref).enumerate() {
            let is_address = own.map(|own| own.get(place).is_some_and(KeyPart::is_address));
            match (part.trim().parse::<IpAddr>(), is_address) {
                (Ok(address), Some(true) | None) => address.append_to(&mut key),
                (Err(_), Some(true)) => {
                    return unfit(format!("part {} must be one address", place + 1));
                }
                _ => part.append_to(&mut key),
            }
        }
        Ok(key)
    }
}

impl Policy {
    pub(crate) fn has_secret_keys(&self) -> bool {
        !self.key.as_ref().is_some_and(|parts| parts.iter().all(KeyPart::is_public))
    }
}

impl fmt::Debug for RuleInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RuleInfo").field("name", &self.name()).finish_non_exhaustive()
    }
}
