//! Quotas to bill by: plans, billing days, overrides and corrections, alone and together.

mod dropped;
mod model;
mod periods;
mod stacking;
mod usage;

use std::time::{Duration, SystemTime};

use http::request::Builder;
use tidegate::{
    Decision, Identity, KeyBy, Limiter, Period, Plan, Query, Rule, Rules, RulesBuilder, Terms,
};

use crate::support::{Site, request};

/// A time in UTC, such as `"2027-01-20"` or `"2027-01-20 15:00:00"`.
fn utc(time: &str) -> SystemTime {
    let midnight = if time.contains(' ') { "" } else { " 00:00:00" };
    humantime::parse_rfc3339_weak(&format!("{time}{midnight}")).unwrap()
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap()
}

impl Site {
    fn on(&self, time: &str) {
        self.clock.set(since_epoch(utc(time)));
    }
}

/// The rule `api`, from these lines of a rules file.
fn file(fields: &str) -> RulesBuilder {
    Rules::from_toml(&format!("[rules.api]\nkey = 'identity'\n{fields}")).unwrap().into_builder()
}

fn limit(limit: u32) -> Terms {
    Terms::new().limit(limit)
}

/// 100 a month, and 1,000 on the plan `pro`.
fn monthly() -> Rule {
    let rule = Rule::calendar(100, Period::Month).key(KeyBy::extension::<Identity>());
    rule.named_plan("pro", limit(1_000))
}

fn from_the_20th(plan: &str) -> Plan {
    Plan::new(plan).anchor("2026-01-20").unwrap()
}

/// A query for the customer `ada`.
fn ada(limiter: &Limiter, plan: impl Into<Plan>) -> Query<'_> {
    limiter.query("api", "ada").plan(plan)
}

/// A request from the customer `ada`.
fn from_ada(line: &str, plan: impl Into<Plan>) -> Builder {
    request(line).extension(Identity::new("ada")).extension(plan.into())
}

async fn spend(query: Query<'_>, cost: u32) -> Decision {
    query.cost(cost).limit().await.unwrap().into()
}

async fn passes(query: Query<'_>, cost: u32) -> bool {
    query.cost(cost).check().await.unwrap().is_allowed()
}

async fn used(query: Query<'_>) -> u64 {
    query.peek().await.unwrap().used()
}
