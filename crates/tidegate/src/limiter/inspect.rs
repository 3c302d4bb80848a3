//! What a tool can read of a limiter: its rules, its last reload and its store's health.

use std::time::SystemTime;

use tidegate_core::system_time;
use tidegate_memory::lock;

use super::Limiter;
use crate::{
    remote::StoreHealth,
    rules::{Changes, RuleInfo},
};

/// The last reload that changed the rules or failed, or that succeeded after a failure.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reload {
    /// When it happened, on the limiter's clock.
    pub at: SystemTime,
    /// What it changed, or why the rules stayed as they were.
    pub outcome: Result<Changes, String>,
}

impl Limiter {
    /// The rules in force, in their order.
    pub fn rules(&self) -> Vec<RuleInfo> {
        RuleInfo::all(&self.snapshot().set)
    }

    /// The last reload, if there has been one.
    pub fn last_reload(&self) -> Option<Reload> {
        lock(&self.0.last_reload).clone()
    }

    /// How the shared store is doing, or `None` if the counters are in memory.
    pub fn store_health(&self) -> Option<StoreHealth> {
        self.snapshot().backend.remote.as_ref().map(|remote| remote.health())
    }

    /// The time on the limiter's clock.
    pub fn now(&self) -> SystemTime {
        system_time(self.snapshot().backend.time.now())
    }
}
