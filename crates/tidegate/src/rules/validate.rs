//! From a rule as the user describes it to its [`Policy`].

use std::{num::NonZeroU32, ops::RangeInclusive, sync::Arc};

use http::StatusCode;
use tidegate_core::{ConfigError, Quota, parse_window};

use super::{
    limits::Limits,
    policy::{Cost, Policy, Queue},
    rule::Rule,
};
use crate::{
    header_values::lasting_number,
    request::{KeyBy, Ranges, RouteTable, Spelling, check_key},
    runtime,
};

const LONGEST_NAME: usize = 64;

fn require(holds: bool, field: &str, reason: impl std::fmt::Display) -> Result<(), ConfigError> {
    if holds { Ok(()) } else { Err(ConfigError::new(field, reason)) }
}

pub(super) fn ipv6_prefix(field: &str, bits: Option<u8>, default: u8) -> Result<u8, ConfigError> {
    let bits = bits.unwrap_or(default);
    let is_valid = (32..=128).contains(&bits);
    require(is_valid, field, format_args!("an IPv6 prefix of {bits} bits is not from 32 to 128"))?;
    Ok(bits)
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
    let status = rule.status.map_or(Ok(StatusCode::TOO_MANY_REQUESTS), StatusCode::from_u16).ok();
    let status = status.filter(|status| status.is_client_error() || status.is_server_error());
    let status = status.ok_or_else(|| ConfigError::new("status", "must be from 400 to 599"))?;

    let ipv6_prefix =
        ipv6_prefix("key", rule.key.as_ref().and_then(|key| key.v6_prefix), default_prefix)?;
    let limits = Limits::new(&rule.terms, &rule.plans, &rule.overrides, ipv6_prefix)?;
    let quota = limits.own;
    // A cost that only some plans can afford is a way to reserve a route for them.
    let has_plans = rule.plan.is_some() || !rule.plans.is_empty();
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
        status,
        on_store_error: rule.on_store_error,
        bounds: rule.bounds,
        limit_header: lasting_number(quota.max_cost()),
        key: rule.key.as_ref().map(KeyBy::validated).transpose()?,
        plan: rule.plan.clone(),
        cost: rule.cost.clone(),
        may_skip: !rule.enabled || exemptions > 0,
        exempt_routes,
        exempt_addresses: Ranges::parse("exempt_addresses", &rule.exempt_addresses)?,
        exempt_when: rule.exempt_when.as_slice().into(),
        refund_statuses: rule
            .refund_statuses
            .iter()
            .map(|it| statuses(it))
            .collect::<Result<_, _>>()?,
        refund_when: rule.refund_when.as_slice().into(),
    };
    check_key(name, policy.key.as_deref().unwrap_or_default());
    Ok(policy)
}

fn queue(rule: &Rule, quota: &Quota) -> Result<Option<Queue>, ConfigError> {
    let Some((length, wait)) = rule.queue.as_deref().cloned() else { return Ok(None) };
    let invalid = |reason: &str| ConfigError::new("queue", reason);
    require(quota.is_in_flight(), "queue", "only a rule with `in_flight` has one")?;
    require(runtime::CAN_SPAWN, "queue", "on WebAssembly one request cannot wait for another")?;
    let length = NonZeroU32::new(length).ok_or_else(|| invalid("its length must be at least 1"))?;
    let wait = parse_window("queue", wait.map_err(|reason| invalid(&reason))?)?;
    Ok(Some(Queue { length, wait }))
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
