//! The key and the plan that an operator asks about.

use std::{net::IpAddr, time::Duration};

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::Value;
use tidegate::{ConfigError, Key, KeyPart, Plan, Query, RuleInfo, ToKey};

use crate::{context::Context, problem::Problem, shown_key};

const LONGEST_PLAN_LOOKUP: Duration = Duration::from_secs(3);
const MOST_PARTS: usize = 16;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Body {
    key: Option<Value>,
    /// That of a row in a top list, in place of a key that may be masked.
    id: Option<String>,
    plan: Option<String>,
    pub(crate) amount: Option<u32>,
}

pub(crate) struct Subject {
    parts: Vec<String>,
    listed: Option<Listed>,
    pub(crate) plan: Option<Plan>,
}

/// A key from the top lists. It is exact where text is not: it can hold any bytes, or an address
/// that stood in for a missing header.
struct Listed {
    key: Key,
    is_secret: bool,
    rules: Vec<String>,
}

impl Subject {
    pub(crate) async fn of(body: Body, context: &Context) -> Result<Self, Problem> {
        let (parts, listed) = match (body.key, body.id) {
            (Some(key), None) => (written_parts(key)?, None),
            (None, Some(id)) => {
                let listed = Listed::find(&id, context)?;
                (shown_key::texts(&listed.key), Some(listed))
            }
            _ => return Err(Problem::bad_input("give either a `key` or the `id` of a row")),
        };
        let plan = find_plan(body.plan, &parts, context).await?;
        Ok(Self { parts, listed, plan })
    }

    pub(crate) async fn key(&self, context: &Context, rule: &RuleInfo) -> Result<Key, ConfigError> {
        let written = rule.key(&self.parts);
        if let Some(listed) = &self.listed
            && (written.is_ok() || listed.rules.iter().any(|name| name == rule.name()))
        {
            return Ok(listed.key.clone());
        }
        // A client that lacks a header or an identity is counted by its address, and text never
        // equals an address. So text that reads as one means whichever of the two is in use.
        let (written, addressed) = (written?, with_addresses(&self.parts));
        let means_address = addressed != written
            && self.is_in_use(context, rule, &addressed).await
            && !self.is_in_use(context, rule, &written).await;
        Ok(if means_address { addressed } else { written })
    }

    async fn is_in_use(&self, context: &Context, rule: &RuleInfo, key: &Key) -> bool {
        let peeked = self.query(context, rule, key).peek().await;
        peeked.is_ok_and(|decision| decision.used() > 0 || !decision.is_allowed())
    }

    pub(crate) fn is_secret(&self, rule: &RuleInfo) -> bool {
        rule.has_secret_keys() || self.listed.as_ref().is_some_and(|listed| listed.is_secret)
    }

    pub(crate) fn query<'a>(&self, context: &'a Context, rule: &RuleInfo, key: &Key) -> Query<'a> {
        let query = context.limiter.query(rule.name(), key);
        match &self.plan {
            Some(plan) => query.plan(plan),
            None => query,
        }
    }
}

impl Listed {
    fn find(id: &str, context: &Context) -> Result<Self, Problem> {
        let hash = u64::from_str_radix(id, 16)
            .map_err(|_| Problem::bad_input("id: it is not the id of a row"))?;
        let (now, mut found) = (context.limiter.now(), None);
        for rule in context.limiter.rules() {
            let Some(name) = context.traffic.find(rule.name(), hash, now) else { continue };
            let key = ungrouped(&name.key);
            let listed = found.get_or_insert(Self { key, is_secret: false, rules: Vec::new() });
            listed.is_secret |= name.is_secret;
            listed.rules.push(rule.name().to_owned());
        }
        let cause = "id: the key is not in this process's top lists now; look it up by its text";
        found.ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, cause))
    }
}

/// The key with an address for each network, since each rule groups IPv6 addresses in its own way.
fn ungrouped(key: &Key) -> Key {
    let mut whole = Key::default();
    for part in key.parts() {
        match part {
            KeyPart::Text(text) => text.append_to(&mut whole),
            KeyPart::Address { address, .. } => address.append_to(&mut whole),
            _ => return key.clone(),
        }
    }
    whole
}

fn with_addresses(parts: &[String]) -> Key {
    let mut key = Key::default();
    for part in parts {
        match part.parse::<IpAddr>() {
            Ok(address) => address.append_to(&mut key),
            Err(_) => part.append_to(&mut key),
        }
    }
    key
}

fn written_parts(key: Value) -> Result<Vec<String>, Problem> {
    let parts = if let Value::Array(parts) = key { parts } else { vec![key] };
    if parts.len() > MOST_PARTS {
        return Err(Problem::bad_input(format!("key: it has over {MOST_PARTS} parts")));
    }
    let text = |part| match part {
        Value::String(text) => Ok(network_address(&text).unwrap_or(text)),
        Value::Number(number) if !number.is_f64() => Ok(number.to_string()),
        _ => Err(Problem::bad_input("key: it must be text, a whole number, or a list of them")),
    };
    parts.into_iter().map(text).collect()
}

/// The address in an IPv6 network as the top lists show it.
fn network_address(text: &str) -> Option<String> {
    let (address, prefix) = text.split_once('/')?;
    let is_network = address.parse::<IpAddr>().ok()?.is_ipv6() && prefix.parse::<u8>().is_ok();
    is_network.then(|| address.to_owned())
}

/// The app's plan for the key, which has its billing day, unless the operator names another.
async fn find_plan(
    named: Option<String>,
    parts: &[String],
    context: &Context,
) -> Result<Option<Plan>, Problem> {
    if let Some(name) = &named
        && !context.limiter.rules().iter().any(|rule| rule.plans().any(|plan| plan == name))
    {
        return Err(Problem::bad_input(format!("plan: no rule has one named {name:?}")));
    }
    let mut own = None;
    if let Some(look_up) = context.plan_of.as_ref().filter(|_| !parts.is_empty()) {
        let timed = tokio::time::timeout(LONGEST_PLAN_LOOKUP, look_up(parts.to_vec())).await;
        let cause = "the app's look-up of the key's plan timed out";
        own = timed.map_err(|_| Problem::new(StatusCode::SERVICE_UNAVAILABLE, cause))?;
    }
    Ok(match named {
        Some(name) => own.filter(|plan| plan.name() == name).or_else(|| Some(Plan::new(name))),
        None => own,
    })
}
