//! The routes about rules and their traffic. None of them calls the store.

use std::{cmp::Reverse, sync::Arc};

use axum::{
    Json,
    extract::{RawQuery, State},
};
use serde_json::{Value, json};
use tidegate::{Plan, RuleInfo};

use crate::{
    context::{Context, NamedRule, describe_quota, epoch_millis, millis},
    problem::{Answer, Problem},
    shown_key,
    traffic::{Row, STEP_SECONDS},
};

const TOP_ROWS: usize = 20;

pub(crate) async fn rules(State(context): State<Arc<Context>>) -> Json<Value> {
    let limiter = &context.limiter;
    let last_reload = limiter.last_reload().map(|reload| {
        json!({
            "at": epoch_millis(reload.at),
            "changes": reload.outcome.as_ref().ok().map(ToString::to_string),
            "error": reload.outcome.err(),
        })
    });
    let store = limiter.store_health().map(|health| {
        json!({
            "outage": health.outage.map(|error| error.to_string()),
            "backlog": health.backlog,
            "unanswered": health.unanswered,
            "givenUp": health.given_up,
        })
    });
    Json(json!({
        "now": epoch_millis(limiter.now()),
        "started": epoch_millis(context.started),
        "store": store,
        "lastReload": last_reload,
        "rules": Vec::from_iter(limiter.rules().iter().map(|rule| describe_rule(rule, &context))),
    }))
}

fn describe_rule(rule: &RuleInfo, context: &Context) -> Value {
    let plans = rule.plans().map(Plan::new).map(|plan| {
        json!({
            "name": plan.name(),
            "quota": rule.quota(Some(&plan)).map(describe_quota),
            "unlimited": rule.is_unlimited(&plan),
        })
    });
    json!({
        "name": rule.name(),
        "quota": rule.quota(None).map(describe_quota),
        "plans": Vec::from_iter(plans),
        "quotaFromCode": rule.has_quota_from_code(),
        "overrides": rule.override_count(),
        "keyedBy": rule.key_sources(),
        "routes": rule.routes(),
        "manual": rule.is_manual(),
        "enabled": rule.is_enabled(),
        "shadow": rule.is_shadow(),
        "blockFor": rule.block_for().map(millis),
        "counts": context.traffic.totals(rule.name(), context.limiter.now()),
    })
}

pub(crate) async fn chart(
    State(context): State<Arc<Context>>,
    NamedRule(rule): NamedRule,
) -> Json<Value> {
    let (steps, end) = context.traffic.chart(rule.name(), context.limiter.now());
    Json(json!({
        "step": STEP_SECONDS * 1_000,
        "end": end * 1_000,
        "allowed": Vec::from_iter(steps.iter().map(|step| step.allowed)),
        "refused": Vec::from_iter(steps.iter().map(|step| step.refused + step.shadow_refused)),
    }))
}

/// The value of the one parameter that a route takes.
fn parameter(RawQuery(query): RawQuery, name: &str) -> Result<Option<String>, Problem> {
    let mut found = None;
    for (given, value) in form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
        if given != name || found.replace(value.into_owned()).is_some() {
            return Err(Problem::bad_input(format!("{given:?}: the route takes `{name}`, once")));
        }
    }
    Ok(found)
}

pub(crate) async fn top(
    State(context): State<Arc<Context>>,
    NamedRule(rule): NamedRule,
    query: RawQuery,
) -> Answer {
    let measure: fn(&Row) -> u64 = match parameter(query, "by")?.as_deref() {
        None | Some("refused") => |row| row.refused,
        Some("used") => |row| row.used,
        Some(_) => return Err(Problem::bad_input("by: it must be `refused` or `used`")),
    };
    let mut rows = context.traffic.rows(rule.name(), context.limiter.now());
    rows.retain(|row| measure(row) > 0);
    rows.sort_by_key(|row| (Reverse((measure(row), row.refused, row.used)), row.name.hash));
    let describe = |Row { name, used, refused }: &Row| {
        json!({
            "key": shown_key::json(&name.key, name.is_secret && !context.shows_secret_keys),
            "id": (!name.is_cut).then(|| format!("{:016x}", name.hash)),
            "used": used,
            "refused": refused,
        })
    };
    Ok(Json(rows.iter().take(TOP_ROWS).map(describe).collect()))
}

/// A refused request is never charged, so nothing says how far its key would have gone. All of
/// them count as refused under any limit, which makes `wouldRefuse` an upper bound, apart from
/// the penalties that another limit would start.
pub(crate) async fn what_if(
    State(context): State<Arc<Context>>,
    NamedRule(rule): NamedRule,
    query: RawQuery,
) -> Answer {
    let limit =
        parameter(query, "limit")?.and_then(|limit| limit.parse().ok()).ok_or_else(|| {
            Problem::bad_input(format!("limit: it must be a whole number from 0 to {}", u32::MAX))
        })?;
    let now = context.limiter.now();
    let histogram = context.traffic.histogram(rule.name(), now);
    let totals = context.traffic.totals(rule.name(), now);
    let ((limit, above), refused) =
        (histogram.above(limit), totals.refused + totals.shadow_refused);
    Ok(Json(json!({
        "limit": limit,
        "requests": totals.allowed + refused,
        "refused": refused,
        "wouldRefuse": refused + above,
        "peak": histogram.peak(),
    })))
}
