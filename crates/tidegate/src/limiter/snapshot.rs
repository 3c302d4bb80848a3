//! A limiter's rules at one moment. A request keeps the snapshot that it began with.

use std::sync::Arc;

use tidegate_memory::{MemoryStore, TimeSource, Waiters};

use super::{error::Error, hook::Hook, last_plans::LastPlans};
use crate::{
    active_rule::ActiveRule,
    charge::{Charge, Demand, Source},
    remote::Remote,
    request::Diagnosis,
    rules::{Origin, Policy, RuleSet},
    telemetry::Verdict,
};

/// What a limiter keeps whatever its rules.
pub(crate) struct Backend {
    pub(crate) time: TimeSource,
    pub(crate) waiters: Waiters,
    pub(crate) last_plans: LastPlans,
    pub(crate) diagnosis: Diagnosis,
    pub(crate) memory: MemoryStore,
    /// With none, the counters are those in `memory`.
    pub(crate) remote: Option<Arc<Remote>>,
}

/// Aligned, so that the reference count of each `Arc<Snapshot>` has a cache line to itself.
#[derive(Clone)]
#[repr(align(64))]
pub(crate) struct Snapshot {
    pub(crate) set: Arc<RuleSet>,
    /// In the order of the set's policies.
    pub(crate) rules: Arc<[Arc<ActiveRule>]>,
    pub(crate) backend: Arc<Backend>,
    pub(super) hooks: Arc<[Hook]>,
    /// Whether a hook wants to hear of requests that pass.
    pub(super) is_observed: bool,
}

impl Snapshot {
    #[inline]
    pub(crate) fn policy(&self, rule: usize) -> &Policy {
        &self.rules[rule].policy
    }

    /// The index of the rule of this name.
    #[inline]
    pub(crate) fn find(&self, name: &str) -> Result<usize, Error> {
        self.set.find(name).ok_or_else(|| Error::unknown_rule(name))
    }

    /// The name of a demand's counter in this process.
    pub(crate) fn counter_id(&self, demand: &Demand) -> u64 {
        self.rules[demand.charge.rule].counter_id(demand)
    }

    /// Logs and counts what became of a charge.
    #[inline]
    pub(super) fn count(&self, charge: &Charge, verdict: Verdict) {
        let ActiveRule { policy, seen, table, .. } = &*self.rules[charge.rule];
        if charge.source != Source::Exempt {
            seen.telemetry.decided(&policy.name, verdict, charge.is_degraded(), table);
        }
        if charge.origin == Origin::Override {
            seen.telemetry.overridden(&policy.name, verdict);
        }
    }

    pub(super) fn count_failure(&self, rule: usize) {
        let ActiveRule { policy, seen, table, .. } = &*self.rules[rule];
        seen.telemetry.decided(
            &policy.name,
            Verdict::Unavailable,
            self.backend.remote.is_some(),
            table,
        );
    }
}
