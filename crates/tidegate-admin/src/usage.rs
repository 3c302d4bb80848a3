//! The routes about one key. They read and correct the store.

use std::sync::Arc;

use axum::{
    Json,
    extract::{State, rejection::JsonRejection},
};
use futures_util::future::join_all;
use serde_json::{Value, json};
use tidegate::{Key, Plan, RuleInfo};

use crate::{
    context::{Context, NamedRule, describe_quota, epoch_millis, millis},
    problem::{Answer, Problem},
    shown_key,
    subject::{Body, Subject},
};

type Posted = Result<Json<Body>, JsonRejection>;

fn without_amount(posted: Posted) -> Result<Body, Problem> {
    match posted? {
        Json(body) if body.amount.is_none() => Ok(body),
        _ => Err(Problem::bad_input("amount: only a credit has one")),
    }
}

pub(crate) async fn look_up(State(context): State<Arc<Context>>, posted: Posted) -> Answer {
    let subject = Subject::of(without_amount(posted)?, &context).await?;
    let rules = context.limiter.rules();
    let standings = join_all(rules.iter().map(|rule| standing(&context, rule, &subject))).await;
    Ok(Json(json!({
        "now": epoch_millis(context.limiter.now()),
        "plan": subject.plan.as_ref().map(Plan::name),
        "rules": standings,
    })))
}

async fn standing(context: &Context, rule: &RuleInfo, subject: &Subject) -> Value {
    // A global rule can be why any key is refused, so its one counter is shown for all.
    let is_global = rule.key_sources().is_some_and(|sources| sources.is_empty());
    let key = match if is_global { Ok(Key::default()) } else { subject.key(context, rule).await } {
        Ok(key) => key,
        Err(unfit) => return json!({ "rule": rule.name(), "skipped": unfit.to_string() }),
    };
    match subject.query(context, rule, &key).peek().await {
        Err(error) => json!({ "rule": rule.name(), "error": error.to_string() }),
        Ok(decision) => json!({
            "rule": rule.name(),
            "global": is_global,
            "allowed": decision.is_allowed(),
            "shadowRefused": decision.is_shadow_refusal(),
            "degraded": decision.is_degraded(),
            "used": decision.used(),
            "limit": (decision.quota().is_some() || decision.limit() == 0).then(|| decision.limit()),
            "remaining": decision.remaining(),
            "quota": decision.quota().map(describe_quota),
            "origin": decision.origin(),
            "reset": epoch_millis(decision.reset()),
            "wait": decision.retry_after().map(millis),
            "blockedUntil": decision.blocked_until().map(epoch_millis),
            "message": decision.message(),
        }),
    }
}

pub(crate) async fn reset(
    State(context): State<Arc<Context>>,
    NamedRule(rule): NamedRule,
    posted: Posted,
) -> Answer {
    let subject = Subject::of(without_amount(posted)?, &context).await?;
    let key = subject.key(&context, &rule).await?;
    let outcome = subject.query(&context, &rule, &key).reset().await;
    log("reset", &rule, &subject, &key, None, outcome.as_ref().err());
    Ok(Json(json!({ "found": outcome? })))
}

pub(crate) async fn credit(
    State(context): State<Arc<Context>>,
    NamedRule(rule): NamedRule,
    posted: Posted,
) -> Answer {
    let Json(body) = posted?;
    let amount = body.amount.filter(|&amount| amount > 0);
    let amount = amount.ok_or_else(|| Problem::bad_input("amount: a credit needs one above 0"))?;
    let subject = Subject::of(body, &context).await?;
    let key = subject.key(&context, &rule).await?;
    let outcome = subject.query(&context, &rule, &key).credit(amount).await;
    log("credit", &rule, &subject, &key, Some(amount), outcome.as_ref().err());
    outcome?;
    Ok(Json(json!({ "amount": amount })))
}

/// A failure is logged too, since a store that did not answer may still have made the correction.
fn log(
    correction: &str,
    rule: &RuleInfo,
    subject: &Subject,
    key: &Key,
    amount: Option<u32>,
    failure: Option<&tidegate::Error>,
) {
    // `Debug` quotes text and escapes its control characters, so a key cannot forge a line.
    let (key, rule) = (shown_key::parts(key, subject.is_secret(rule)), rule.name());
    let plan = subject.plan.as_ref().map(Plan::name);
    match failure.map(ToString::to_string) {
        None => tracing::info!(?rule, ?key, plan, amount, "an operator made a {correction}"),
        Some(error) => {
            tracing::warn!(?rule, ?key, plan, amount, ?error, "an operator's {correction} failed");
        }
    }
}
