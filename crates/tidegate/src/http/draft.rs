//! From a request to its charges: which rules apply, to what key, at what quota and cost.

use std::{net::IpAddr, time::Duration};

use futures_util::future::{Either, FutureExt, join, join_all, ready};
use http::request::Parts;
use smallvec::SmallVec;
use tidegate_core::{BoxFuture, Key, Quota, ToKey};

use super::{context::Context, gate::Gate};
use crate::{
    Error,
    limiter::Charge,
    rules::{Cost, KeyPart, Plan, Policy},
    runtime,
};

/// A look-up that takes longer has failed.
const LONGEST_LOOKUP: Duration = Duration::from_secs(1);

/// What the charge at `place` is still waiting for.
pub(super) struct Lookup {
    place: usize,
    /// Gives `None` if the key needs an address that is not there.
    key: Option<BoxFuture<'static, Option<Key>>>,
    plan: Option<BoxFuture<'static, Option<Quota>>>,
}

/// Adds charges to a context. They are written where they will stay, since moving them costs as
/// much as deciding them.
pub(super) struct Draft<'a> {
    gate: &'a Gate,
    context: &'a mut Context,
    request: &'a Parts,
    pub(super) lookups: Vec<Lookup>,
}

impl<'a> Draft<'a> {
    #[inline]
    pub(super) fn new(gate: &'a Gate, context: &'a mut Context, request: &'a Parts) -> Self {
        Self { gate, context, request, lookups: Vec::new() }
    }

    /// Adds the rules that the layer applies to the request.
    #[inline]
    pub(super) fn add_matching(&mut self) -> Result<(), Error> {
        let rules = &self.gate.limiter.0.rules.0;
        if let Some(rule) = self.gate.only {
            return self.add(rule, None);
        }
        let mut routed: SmallVec<[(usize, &str); 4]> = SmallVec::new();
        rules.routed.for_each_match(self.request, |route| {
            if routed.iter().all(|(rule, _)| *rule != route.rule) {
                routed.push((route.rule, &route.path));
            }
        });
        self.context.charges.reserve(rules.everywhere.len() + routed.len());
        rules.everywhere.iter().try_for_each(|&rule| self.add(rule, None))?;
        routed.iter().try_for_each(|&(rule, path)| self.add(rule, Some(path)))
    }

    /// Adds `rule`, unless it exempts the request or an outer layer has applied it.
    pub(super) fn add(&mut self, rule: usize, route: Option<&str>) -> Result<(), Error> {
        let policy = self.gate.limiter.0.policy(rule);
        if (policy.key.is_some() && self.context.outer_charges(rule).next().is_some())
            || policy.exempts_route(self.request)
            || self.is_client_exempt(policy)
        {
            return Ok(());
        }
        let cost = match &policy.cost {
            Cost::Fixed(cost) => *cost,
            Cost::PerRequest(cost_of) => cost_of(self.request),
        };
        let place = self.context.charges.len();
        self.add_at_cost(rule, cost, route)?;
        // Two layers with different key closures may still arrive at one key.
        if let (Some(_), Some(own)) = (&self.context.outer, self.context.charges.get(place))
            && self.context.outer_charges(rule).any(|outer| outer.key == own.key)
        {
            self.context.charges.pop();
            self.lookups.retain(|lookup| lookup.place != place);
        }
        Ok(())
    }

    #[inline]
    fn is_client_exempt(&self, policy: &Policy) -> bool {
        let known = self.context.client.filter(|client| client.is_known);
        policy.exempts_client(self.request, known.map(|client| client.address))
    }

    /// Adds `rule` for the caller of the status route, whose path and cost are not those of the
    /// requests that the rule counts.
    #[cfg(feature = "axum")]
    pub(super) fn add_for_status(&mut self, rule: usize) -> Result<(), Error> {
        let policy = self.gate.limiter.0.policy(rule);
        if self.is_client_exempt(policy) {
            return Ok(());
        }
        self.add_at_cost(rule, if let Cost::Fixed(cost) = policy.cost { cost } else { 1 }, None)
    }

    #[inline]
    fn add_at_cost(&mut self, rule: usize, cost: u32, route: Option<&str>) -> Result<(), Error> {
        let Self { gate, context, request, lookups } = self;
        let (engine, address, place) =
            (&gate.limiter.0, context.client.map(|client| client.address), context.charges.len());
        let policy = engine.policy(rule);
        let layers_key = if policy.key.is_none() {
            context.key_fn().and_then(|key_of| key_of(request))
        } else {
            None
        };
        context.charges.push(Charge::new(rule, policy.ask(cost)));
        let charge = &mut context.charges[place];

        let mut lookup = Lookup { place, key: None, plan: None };
        let has_key = match &policy.key {
            None => append(layers_key, address, &mut charge.key),
            Some(parts) if parts.iter().any(|part| matches!(part, KeyPart::Later(_))) => {
                lookup.key = Some(look_up_key(parts, request, route, address));
                true
            }
            Some(parts) => parts
                .iter()
                .all(|part| append(find(part, request, route), address, &mut charge.key)),
        };
        if !has_key {
            return context.drop_keyless(place);
        }
        match &policy.plan {
            None => {}
            Some(Plan::Now(quota_of)) => engine.apply_plan(charge, quota_of(request)),
            Some(Plan::Later(quota_of)) => lookup.plan = Some(quota_of(request)),
        }
        if lookup.key.is_some() || lookup.plan.is_some() {
            lookups.push(lookup);
        }
        Ok(())
    }
}

impl Context {
    /// Waits for all `lookups` at once, and completes their charges.
    pub(super) async fn finish(&mut self, lookups: Vec<Lookup>) -> Result<(), Error> {
        let wait = |Lookup { place, key, plan }| async move {
            let key = async { Some(key?.await) };
            let plan = async { runtime::within(LONGEST_LOOKUP, plan?).await? };
            (place, join(key, plan).await)
        };
        for (place, (key, plan)) in join_all(lookups.into_iter().map(wait)).await.into_iter().rev()
        {
            self.gate.limiter.0.apply_plan(&mut self.charges[place], plan);
            match key {
                None => {}
                Some(Some(key)) => self.charges[place].key = key,
                Some(None) => self.drop_keyless(place)?,
            }
        }
        Ok(())
    }

    /// A rule whose key needs an address that is not there fails the request, unless it is a shadow.
    #[cold]
    fn drop_keyless(&mut self, place: usize) -> Result<(), Error> {
        let (charge, error) = (self.charges.remove(place), self.gate.no_address());
        if charge.ask.shadow {
            Ok(())
        } else {
            Err(error.in_rule(self.gate.limiter.0.policy(charge.rule)))
        }
    }
}

/// Appends a part of a key, or the address in its place. `false` means that neither is there.
#[inline]
fn append(part: Option<Key>, address: Option<IpAddr>, key: &mut Key) -> bool {
    match (part, address) {
        (Some(part), _) if key.as_bytes().is_empty() => *key = part,
        (Some(part), _) => part.append_to(key),
        (None, Some(address)) => address.append_to(key),
        (None, None) => return false,
    }
    true
}

/// A part that needs no look-up.
#[inline]
fn find(part: &KeyPart, request: &Parts, route: Option<&str>) -> Option<Key> {
    match part {
        KeyPart::Address | KeyPart::Later(_) => None,
        KeyPart::Route => served_route(request).or(route).map(Key::new),
        KeyPart::Now(key_of) => key_of(request),
    }
}

fn look_up_key(
    parts: &[KeyPart],
    request: &Parts,
    route: Option<&str>,
    address: Option<IpAddr>,
) -> BoxFuture<'static, Option<Key>> {
    let found = join_all(parts.iter().map(|part| match part {
        KeyPart::Later(key_of) => {
            Either::Left(runtime::within(LONGEST_LOOKUP, key_of(request)).map(Option::flatten))
        }
        _ => Either::Right(ready(find(part, request, route))),
    }));
    Box::pin(async move {
        let mut key = Key::default();
        found.await.into_iter().all(|part| append(part, address, &mut key)).then_some(key)
    })
}

#[cfg(feature = "axum")]
fn served_route(request: &Parts) -> Option<&str> {
    request.extensions.get::<axum::extract::MatchedPath>().map(axum::extract::MatchedPath::as_str)
}

#[cfg(not(feature = "axum"))]
fn served_route(_: &Parts) -> Option<&str> {
    None
}
