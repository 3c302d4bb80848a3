//! One rule, validated and ready to apply.

use std::{net::IpAddr, ops::RangeInclusive, sync::Arc};

use http::{request, response};
use tidegate_core::{Ask, ConfigError, Micros, Quota, parse_window};
use tidegate_memory::Bounds;

use super::{
    Cost, KeyPart, OnStoreError, Plan, RouteTable, Rule, Spelling,
    rule::{OfRequest, ResponseTest},
};
use crate::http::{Ranges, Style};

const LONGEST_NAME: usize = 64;
/// A gRPC message travels in a header, at up to three times this size.
const LONGEST_MESSAGE: usize = 1_024;

pub(crate) struct Policy {
    pub(crate) name: Arc<str>,
    pub(crate) quota: Quota,
    /// `None` leaves the key to the layer.
    pub(crate) key: Option<Box<[KeyPart]>>,
    pub(crate) plan: Option<Plan>,
    pub(crate) cost: Cost,
    pub(crate) shadow: bool,
    pub(crate) message: Option<Box<str>>,
    pub(crate) on_store_error: OnStoreError,
    pub(crate) bounds: Bounds,
    pub(crate) style: Arc<Style>,
    block_for: Micros,
    exempt_routes: RouteTable,
    exempt_addresses: Ranges,
    exempt_when: Vec<OfRequest<bool>>,
    refund_when: Vec<ResponseTest>,
}

fn require(holds: bool, field: &str, reason: impl std::fmt::Display) -> Result<(), ConfigError> {
    if holds { Ok(()) } else { Err(ConfigError::new(field, reason)) }
}

impl Policy {
    pub(super) fn new(name: &str, rule: &Rule, style: &Arc<Style>) -> Result<Self, ConfigError> {
        // These are the characters that need no escape in a header, in JSON or in a stored key.
        let is_plain = |c: char| matches!(c, ' '..='~') && !matches!(c, '"' | '\\');
        require(
            (1..=LONGEST_NAME).contains(&name.len()) && name.chars().all(is_plain),
            "name",
            format_args!(
                r#"must be 1 to {LONGEST_NAME} printable ASCII characters, without " or \"#
            ),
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

        let quota = quota(rule)?;
        if let (Cost::Fixed(cost), None) = (&rule.cost, &rule.plan) {
            quota.check_cost(*cost).map_err(|error| ConfigError::new("cost", error))?;
        }
        let block_for = match rule.block_for.clone() {
            Some(penalty) => {
                parse_window("block_for", penalty.map_err(|e| ConfigError::new("block_for", e))?)?
            }
            None => 0,
        };
        let mut exempt_routes = RouteTable::new(Spelling::Exact);
        exempt_routes.add_all("exempt_routes", &rule.exempt_routes, 0)?;
        let mut refund_when = rule.refund_when.clone();
        for status in &rule.refund_statuses {
            let statuses = statuses(status)?;
            refund_when.push(Arc::new(move |head| {
                // A gRPC call that failed is an HTTP 200 too.
                let has_failed = head.headers.get("grpc-status").is_some_and(|code| code != "0");
                statuses.contains(&head.status.as_u16()) && !has_failed
            }));
        }
        Ok(Self {
            name: name.into(),
            quota,
            key: rule.key.as_ref().map(super::KeyBy::validated).transpose()?,
            plan: rule.plan.clone(),
            cost: rule.cost.clone(),
            shadow: rule.shadow,
            message: rule.message.as_deref().map(Into::into),
            on_store_error: rule.on_store_error,
            bounds: rule.bounds,
            style: style.clone(),
            block_for,
            exempt_routes,
            exempt_addresses: Ranges::parse("exempt_addresses", &rule.exempt_addresses)?,
            exempt_when: rule.exempt_when.clone(),
            refund_when,
        })
    }

    #[inline]
    pub(crate) fn ask(&self, cost: u32) -> Ask {
        Ask { shadow: self.shadow, block_for: self.block_for, ..Ask::new(self.quota, cost) }
    }

    #[inline]
    pub(crate) fn exempts_route(&self, request: &request::Parts) -> bool {
        self.exempt_routes.matches_any(request)
    }

    #[inline]
    pub(crate) fn exempts_client(&self, request: &request::Parts, address: Option<IpAddr>) -> bool {
        address.is_some_and(|address| self.exempt_addresses.contains(address))
            || self.exempt_when.iter().any(|is_exempt| is_exempt(request))
    }

    #[inline]
    pub(crate) fn refunds_by_response(&self) -> bool {
        !self.refund_when.is_empty()
    }

    pub(crate) fn refunds(&self, response: &response::Parts) -> bool {
        self.refund_when.iter().any(|is_free| is_free(response))
    }
}

fn quota(rule: &Rule) -> Result<Quota, ConfigError> {
    let window = rule.window.clone().map_err(|reason| ConfigError::new("window", reason))?;
    let quota = match rule.algorithm {
        Some(algorithm) => Quota::of(algorithm, rule.limit, window)?,
        None => Quota::new(rule.limit, window)?,
    };
    let quota = rule.capacity.map_or(Ok(quota), |capacity| quota.capacity(capacity))?;
    rule.burst.map_or(Ok(quota), |burst| quota.burst(burst))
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
