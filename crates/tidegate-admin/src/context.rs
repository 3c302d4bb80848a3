//! What the routes share.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use axum::{
    extract::{FromRequestParts, Path},
    http::{StatusCode, request::Parts},
};
use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tidegate::{Limiter, Plan, Quota, RuleInfo};

use crate::{problem::Problem, traffic::Traffic};

pub(crate) type PlanLookup =
    Box<dyn Fn(Vec<String>) -> BoxFuture<'static, Option<Plan>> + Send + Sync>;

pub(crate) struct Context {
    pub(crate) limiter: Limiter,
    pub(crate) traffic: Arc<Traffic>,
    pub(crate) started: SystemTime,
    pub(crate) plan_of: Option<PlanLookup>,
    pub(crate) shows_secret_keys: bool,
}

/// The rule that a route's path names.
pub(crate) struct NamedRule(pub(crate) RuleInfo);

impl FromRequestParts<Arc<Context>> for NamedRule {
    type Rejection = Problem;

    async fn from_request_parts(
        parts: &mut Parts,
        context: &Arc<Context>,
    ) -> Result<Self, Problem> {
        // The prefix that the app nests the routes under may have parameters of its own.
        let path = Path::<Vec<(String, String)>>::from_request_parts(parts, context).await;
        let Path(mut parameters) = path.map_err(|error| Problem::bad_input(error.body_text()))?;
        let (_, name) = parameters.pop().unwrap_or_default();
        let rule = context.limiter.rules().into_iter().find(|rule| rule.name() == name);
        let unknown = || Problem::new(StatusCode::NOT_FOUND, format!("no rule is named {name:?}"));
        rule.map(Self).ok_or_else(unknown)
    }
}

pub(crate) fn millis(span: Duration) -> u64 {
    span.as_millis() as u64
}

pub(crate) fn epoch_millis(time: SystemTime) -> u64 {
    millis(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

pub(crate) fn describe_quota(quota: Quota) -> Value {
    let has_window = quota.period().is_none() && !quota.is_in_flight();
    json!({
        "algorithm": quota.algorithm().name(),
        "limit": quota.limit(),
        "capacity": quota.max_cost(),
        "window": has_window.then(|| millis(quota.window())),
        "period": quota.period().map(|period| period.name()),
        "inFlight": quota.is_in_flight(),
    })
}
