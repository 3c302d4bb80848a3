//! From a rule as the user describes it to its [`Policy`].

use std::{borrow::Cow, num::NonZeroU32, ops::RangeInclusive, sync::Arc, time::UNIX_EPOCH};

use tidegate_core::{ConfigError, Quota, micros, parse_window};

use super::{
    limits::{Limit, Limits, Scope},
    policy::{Cost, Policy, Queue},
    rule::{Rule, Target},
    terms::Terms,
};
use crate::{
    header_values::lasting_number,
    request::{KeyBy, Ranges, RouteTable, Spelling, check_key, parse_range},
    runtime,
};

const LONGEST_NAME: usize = 64;
/// A gRPC message travels in a header, at up to three times this size.
const LONGEST_MESSAGE: usize = 1_024;

fn require(holds: bool, field: &str, reason: impl std::fmt::Display) -> Result<(), ConfigError> {
    if holds { Ok(()) } else { Err(ConfigError::new(field, reason)) }
}

pub(super) fn ipv6_prefix(field: &str, bits: Option<u8>, default: u8) -> Result<u8, ConfigError> {
    let bits = bits.unwrap_or(default);
    let reason = format_args!("an IPv6 prefix of {bits} bits is not from 32 to 128");
    require((32..=128).contains(&bits), field, reason).map(|()| bits)
}

pub(super) fn validate(name: &str, rule: &Rule, default_prefix: u8) -> Result<Policy, ConfigError> {
    // These are the characters that need no escape in a header, in JSON or in a stored key.
    let is_plain = |c: char| matches!(c, ' '..='~') && !matches!(c, '"' | '\\');
    require(
        (1..=LONGEST_NAME).contains(&name.len()) && name.chars().all(is_plain),
        "name",
        format_args!(r#"must be 1 to {LONGEST_NAME} printable ASCII characters, without " or \"#),
    )?;
    require(
        !rule.manual || rule.routes.is_empty(),
        "manual",
        "a manual rule applies only where it is named, so it cannot have routes",
    )?;
    require(rule.bounds.max_keys > 0, "max_keys", "must be at least 1")?;
    require(
        rule.message.as_ref().is_none_or(|message| message.len() <= LONGEST_MESSAGE),
        "message",
        format_args!("must be at most {LONGEST_MESSAGE} bytes"),
    )?;

    let ipv6_prefix =
        ipv6_prefix("key", rule.key.as_ref().and_then(|key| key.v6_prefix), default_prefix)?;
    let limits = limits(rule, ipv6_prefix)?;
    let quota = limits.own;
    // A cost that only some plans can afford is a way to reserve a route for them.
    let has_plans = rule.plan.is_some() || limits.has_plans;
    if let (Cost::Fixed(cost), false) = (&rule.cost, limits.is_closed || has_plans) {
        quota.check_cost(*cost).map_err(|error| ConfigError::new("cost", error))?;
    }
    let block_for = match rule.block_for.clone() {
        Some(penalty) => {
            parse_window("block_for", penalty.map_err(|e| ConfigError::new("block_for", e))?)?
        }
        None => 0,
    };
    if quota.is_in_flight() {
        let reason =
            "does not apply to a rule with `in_flight`, whose permits come back by themselves";
        require(block_for == 0, "block_for", reason)?;
        require(rule.refund_statuses.is_empty(), "refund_statuses", reason)?;
        require(rule.refund_when.is_empty(), "refund_when", reason)?;
    }
    let mut exempt_routes = RouteTable::new(Spelling::Exact);
    exempt_routes.add_all("exempt_routes", &rule.exempt_routes, 0)?;
    let exemptions =
        rule.exempt_routes.len() + rule.exempt_addresses.len() + rule.exempt_when.len();
    let policy = Policy {
        name: name.into(),
        limits: Arc::new(limits),
        enabled: rule.enabled,
        ipv6_prefix,
        shadow: rule.shadow,
        // A stored penalty would bind once the rule is enforced, on a client that saw no refusal.
        block_for: if rule.shadow { 0 } else { block_for },
        queue: queue(rule, &quota)?,
        message: rule.message.as_deref().map(Into::into),
        on_store_error: rule.on_store_error,
        bounds: rule.bounds,
        limit_header: lasting_number(quota.max_cost()),
        key: rule.key.as_ref().map(KeyBy::validated).transpose()?,
        plan: rule.plan.clone(),
        cost: rule.cost.clone(),
        may_skip: !rule.enabled || exemptions > 0,
        exempt_routes,
        exempt_addresses: Ranges::parse("exempt_addresses", &rule.exempt_addresses)?,
        exempt_when: rule.exempt_when.clone(),
        refund_statuses: rule
            .refund_statuses
            .iter()
            .map(|it| statuses(it))
            .collect::<Result<_, _>>()?,
        refund_when: rule.refund_when.clone(),
    };
    check_key(name, policy.key.as_deref().unwrap_or_default());
    Ok(policy)
}

fn queue(rule: &Rule, quota: &Quota) -> Result<Option<Queue>, ConfigError> {
    let Some((length, wait)) = rule.queue.clone() else { return Ok(None) };
    let invalid = |reason: &str| ConfigError::new("queue", reason);
    require(quota.is_in_flight(), "queue", "only a rule with `in_flight` has one")?;
    require(runtime::CAN_SPAWN, "queue", "on WebAssembly one request cannot wait for another")?;
    let length = NonZeroU32::new(length).ok_or_else(|| invalid("its length must be at least 1"))?;
    let wait = parse_window("queue", wait.map_err(|reason| invalid(&reason))?)?;
    Ok(Some(Queue { length, wait }))
}

fn limits(rule: &Rule, ipv6_prefix: u8) -> Result<Limits, ConfigError> {
    let limit = |terms: &Terms| {
        let until =
            terms.until.map(|until| micros(until.duration_since(UNIX_EPOCH).unwrap_or_default()));
        Ok(Limit { quota: terms.quota_over(&rule.terms)?, until })
    };
    let (own, is_closed) = (rule.terms.quota()?, limit(&Terms::new())?.quota.is_none());
    let mut others = Vec::with_capacity(rule.plans.len() + rule.overrides.len());
    for (name, terms) in &rule.plans {
        let checked = require(terms.until.is_none(), "until", "only an override has one");
        let limit = checked.and_then(|()| limit(terms));
        others.push((Scope::Plan(name), limit.map_err(|error| in_plan(name, error))?));
    }
    for (place, (target, terms)) in rule.overrides.iter().enumerate() {
        let scope = match target {
            Target::Key(key) => {
                let mut key = key.clone();
                key.group_ipv6(ipv6_prefix);
                Ok(Scope::Key(Cow::Owned(key)))
            }
            Target::Addresses(range) => {
                parse_range("address", range).map(Scope::Range).map_err(|_| {
                    // The text may be a key in the wrong field.
                    ConfigError::new(
                        "address",
                        r#"is not an address or a range such as "10.0.0.0/8""#,
                    )
                })
            }
        };
        let read = scope.and_then(|scope| Ok((scope, limit(terms)?)));
        others.push(read.map_err(|error| in_override(place, error))?);
    }
    Limits::new(own, is_closed, others.into_iter()).map_err(|place| {
        let reason = format!(
            "entry {} is for the same key or range as an earlier one",
            place - rule.plans.len() + 1
        );
        ConfigError::new("overrides", reason)
    })
}

pub(super) fn in_plan(name: &str, error: ConfigError) -> ConfigError {
    ConfigError::new("plans", format!("{name:?}: {error}"))
}

/// An override is named by its place, since its key may be a secret.
pub(super) fn in_override(place: usize, error: ConfigError) -> ConfigError {
    ConfigError::new("overrides", format!("entry {}: {error}", place + 1))
}

fn statuses(text: &str) -> Result<RangeInclusive<u16>, ConfigError> {
    let digits = text.trim().to_ascii_lowercase();
    let range = match digits.strip_suffix("xx") {
        Some(class) => {
            class.parse::<u8>().map(u16::from).map(|class| class * 100..=class * 100 + 99)
        }
        None => digits.parse().map(|status| status..=status),
    };
    range.ok().filter(|range| (100..600).contains(range.start())).ok_or_else(|| {
        let reason = format!(r#"{text:?} is not a status such as 304 or a class such as "2xx""#);
        ConfigError::new("refund_statuses", reason)
    })
}
