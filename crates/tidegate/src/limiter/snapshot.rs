//! A limiter's rules at one moment. A request keeps the snapshot that it began with.

use std::sync::Arc;

use tidegate_core::Op;
use tidegate_memory::{MemoryStore, TimeSource, Waiters};

use super::{hook::RefusalHook, last_plans::LastPlans, lease::Releases};
use crate::{
    active_rule::{ActiveRule, run_in_memory},
    demand::{Demand, Failure},
    remote::Remote,
    request::Diagnosis,
    rules::{Policy, RuleSet},
};

/// What a limiter keeps whatever its rules.
pub(crate) struct Backend {
    pub(crate) time: TimeSource,
    pub(crate) waiters: Waiters,
    pub(crate) releases: Releases,
    pub(crate) last_plans: LastPlans,
    pub(crate) diagnosis: Diagnosis,
    pub(crate) memory: MemoryStore,
    /// With none, the counters are those in `memory`.
    pub(crate) remote: Option<Remote>,
    pub(crate) on_refusal: Option<RefusalHook>,
}

/// Aligned, so that the reference count of each `Arc<Snapshot>` has a cache line to itself.
#[derive(Clone)]
#[repr(align(64))]
pub(crate) struct Snapshot {
    pub(crate) set: Arc<RuleSet>,
    /// In the order of the set's policies.
    pub(crate) rules: Arc<[ActiveRule]>,
    pub(crate) backend: Arc<Backend>,
}

impl Snapshot {
    #[inline]
    pub(crate) fn policy(&self, rule: usize) -> &Policy {
        &self.rules[rule].policy
    }

    /// Runs `op` on the limiter's store, exactly as asked and with no telemetry.
    pub(super) async fn run(&self, op: Op, demands: &mut [Demand]) -> Result<(), Failure> {
        match self.backend.remote.as_ref().filter(|_| !demands.is_empty()) {
            Some(remote) => remote.run(op, &self.rules, demands).await,
            None => run_in_memory(&op, &self.rules, demands, &self.backend.time),
        }
    }

    /// Tells those who wait on a demand's counter that quota has come back.
    pub(super) fn wake_waiters(&self, demand: &Demand) {
        self.backend.waiters.nudge(self.rules[demand.rule].counter_id(demand));
    }

    /// Whether both are snapshots of one limiter.
    #[inline]
    pub(crate) fn is_same_limiter(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.backend, &other.backend)
    }
}
