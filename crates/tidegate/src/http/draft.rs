//! From a request to its demands: which rules apply, to what key, at what quota and cost.

use std::net::IpAddr;

use futures_util::future::{join, join_all};
use http::request::Parts;
use smallvec::SmallVec;
use tidegate_core::Key;

use super::{
    context::{Context, same_limiter},
    find_quota::{Incoming, QuotaLookup},
};
use crate::{
    cause::Cause,
    demand::Demand,
    limiter::{Admission, Demands, Error},
    runtime,
};
use crate::{
    request::{
        KeyFn, KeyLookup, KeyPart, Keyless, LONGEST_LOOKUP, append_layers_key, append_parts,
        look_up,
    },
    rules::{Cost, Policy, QuotaFn},
};

/// What the demand at `place` is still waiting for.
pub(super) struct Lookup {
    place: usize,
    key: Option<KeyLookup>,
    quota: Option<QuotaLookup>,
}

/// Adds one request's demands to its context.
pub(super) struct Draft<'a> {
    incoming: Incoming<'a>,
    key_fn: Option<&'a KeyFn>,
    outer: Option<&'a Context>,
    demands: &'a mut Demands,
    pub(super) lookups: Vec<Lookup>,
}

impl<'a> Draft<'a> {
    #[inline(always)]
    pub(super) fn new(context: &'a mut Context, request: &'a Parts) -> Self {
        let Context { admission: Admission { snapshot, demands }, client, key_fn, outer, .. } =
            context;
        let (http, client) = (&*snapshot.set, client.as_ref());
        Self {
            incoming: Incoming { request, client, snapshot, http },
            key_fn: key_fn.as_ref(),
            outer: outer.as_deref(),
            demands,
            lookups: Vec::new(),
        }
    }

    /// Adds the rule named `only`, or else every rule that matches the request.
    #[inline(always)]
    pub(super) fn add_matching(&mut self, only: Option<&str>) -> Result<(), Error> {
        let Incoming { snapshot, http, .. } = self.incoming;
        let named;
        let rules = match only {
            // A request that began before the rule was added keeps the rules that it began with.
            Some(name) => {
                named = snapshot.set.find(name);
                named.as_slice()
            }
            None => &http.everywhere,
        };
        self.demands.reserve_exact(rules.len());
        for &rule in rules {
            self.add(rule, None)?;
        }
        if only.is_none() && !http.routed.is_empty() { self.add_routed() } else { Ok(()) }
    }

    #[inline(never)]
    fn add_routed(&mut self) -> Result<(), Error> {
        let Incoming { request, http, .. } = self.incoming;
        let mut matched: SmallVec<[(usize, &str); 4]> = SmallVec::new();
        http.routed.for_each_match(request, |route| matched.push((route.rule, &route.path)));
        if matched.len() > 1 {
            matched.sort_by_key(|(rule, _)| *rule);
            matched.dedup_by_key(|(rule, _)| *rule);
        }
        self.demands.reserve_exact(matched.len());
        matched.iter().try_for_each(|&(rule, path)| self.add(rule, Some(path)))
    }

    /// Adds `rule`, unless it exempts the request or has been charged for it already.
    #[inline(always)]
    fn add(&mut self, rule: usize, route: Option<&str>) -> Result<(), Error> {
        let http = &self.incoming.http.policies[rule];
        if (http.may_skip || self.outer.is_some()) && self.skips(rule, http) {
            return Ok(());
        }
        let cost = match &http.cost {
            Cost::Fixed(cost) => *cost,
            Cost::PerRequest(cost_of) => cost_of.0(self.incoming.request),
        };
        self.add_at_cost(rule, cost, route)
    }

    #[inline(never)]
    fn skips(&mut self, rule: usize, http: &Policy) -> bool {
        let Incoming { request, snapshot, .. } = self.incoming;
        if !snapshot.policy(rule).enabled {
            // A handler that takes a `Decision` must get one.
            self.demands.push(snapshot.rules[rule].idle_demand(rule));
            return true;
        }
        http.exempt_routes.matches_any(request)
            || self.is_client_exempt(rule)
            || self.is_charged_already(rule, http)
    }

    pub(super) fn is_client_exempt(&self, rule: usize) -> bool {
        let Incoming { request, client, http, .. } = self.incoming;
        http.policies[rule].exempts_client(request, client)
    }

    /// A rule with no key of its own is charged once for each key that the layers give it.
    fn is_charged_already(&self, rule: usize, http: &Policy) -> bool {
        let Incoming { request, snapshot, .. } = self.incoming;
        let is_charged = |key: Option<&Key>| {
            let is_same = |it: &Demand| it.rule == rule && key.is_none_or(|key| it.key == *key);
            same_limiter(self.outer, snapshot).any(|outer| outer.find_charge(is_same).is_some())
        };
        let is_charged_to_layers_key = || {
            let mut key = Key::default();
            let has_key = append_layers_key(self.key_fn, request, self.address(), &mut key).is_ok();
            key.group_ipv6(snapshot.policy(rule).ipv6_prefix);
            has_key && is_charged(Some(&key))
        };
        is_charged(None) && (http.key.is_some() || is_charged_to_layers_key())
    }

    #[inline(always)]
    fn address(&self) -> Option<&'a IpAddr> {
        self.incoming.client.map(|client| &client.address)
    }

    /// Adds `rule`, with its key and quota for this request.
    #[inline(always)]
    pub(super) fn add_at_cost(
        &mut self,
        rule: usize,
        cost: u32,
        route: Option<&str>,
    ) -> Result<(), Error> {
        let Incoming { snapshot, http, .. } = self.incoming;
        self.demands.push(Demand::BLANK);
        let demand = self.demands.last_mut().expect("it was just added");
        snapshot.rules[rule].fill(demand, rule, cost);
        self.ask_for_key(&http.policies[rule], route)
    }

    /// Gives the last demand, which is `rule`'s, its key and then its quota: now, or after a look-up.
    #[inline(always)]
    fn ask_for_key(&mut self, rule: &Policy, route: Option<&str>) -> Result<(), Error> {
        let (request, address, place) =
            (self.incoming.request, self.address(), self.demands.len() - 1);
        let key = &mut self.demands[place].key;
        let found = match &rule.key {
            None => append_layers_key(self.key_fn, request, address, key),
            Some(parts) if parts.iter().any(KeyPart::needs_lookup) => {
                self.wait_for(Some(look_up(parts, request, route, address.copied())), rule);
                return Ok(());
            }
            Some(parts) => append_parts(parts, request, route, address, key),
        };
        match found {
            Ok(()) => self.ask_for_plan(rule),
            Err(keyless) => self.drop_keyless(place, keyless)?,
        }
        Ok(())
    }

    /// Adds `rule` for a key that the caller brings.
    #[cfg(feature = "axum")]
    pub(super) fn add_with_key(&mut self, rule: usize, cost: u32, key: Key) {
        let Incoming { snapshot, http, .. } = self.incoming;
        self.demands.push(Demand { key, ..snapshot.rules[rule].demand(rule, cost) });
        self.ask_for_plan(&http.policies[rule]);
    }

    /// Gives the last demand, which is `rule`'s, its quota: now, or after a look-up.
    #[inline(always)]
    fn ask_for_plan(&mut self, rule: &Policy) {
        let quota = match &rule.plan {
            None => None,
            Some(QuotaFn::Sync(quota_of)) => quota_of.0(self.incoming.request),
            Some(QuotaFn::Async(_)) => return self.wait_for(None, rule),
        };
        self.incoming.choose_quota(self.demands.last_mut().expect("it was just added"), quota);
    }

    /// Leaves the last demand, which is `rule`'s, to [`Draft::complete`].
    fn wait_for(&mut self, key: Option<KeyLookup>, rule: &Policy) {
        let quota = rule.plan.as_ref().map(|plan| plan.look_up(self.incoming.request));
        self.lookups.push(Lookup { place: self.demands.len() - 1, key, quota });
    }

    /// A rule that finds no key fails the request, unless it is a shadow.
    #[cold]
    fn drop_keyless(&mut self, place: usize, why: Keyless) -> Result<(), Error> {
        let error = match why {
            Keyless::NoAddress => Error::new(self.incoming.snapshot.backend.diagnosis.no_address()),
            Keyless::Lacks(part) => Error::new(Cause::MissingKey(part)),
        };
        match self.demands.remove(place) {
            demand if demand.ask.shadow => Ok(()),
            demand => Err(error.in_rule(self.incoming.snapshot, demand.rule)),
        }
    }

    /// Waits for all look-ups at once, and completes their demands.
    pub(super) async fn complete(mut self) -> Result<(), Error> {
        if self.lookups.is_empty() {
            return Ok(());
        }
        let wait = |Lookup { place, key, quota }| async move {
            let key = async { Some(key?.await) };
            let quota = async { Some(runtime::within(LONGEST_LOOKUP, quota?).await) };
            (place, join(key, quota).await)
        };
        let found = join_all(self.lookups.drain(..).map(wait)).await;
        // From the back, since a demand with no key leaves the list.
        for (place, (key, quota)) in found.into_iter().rev() {
            let (demand, mut is_key_late) = (&mut self.demands[place], false);
            match key {
                None => {}
                Some(Ok(found)) => (demand.key, is_key_late) = found,
                Some(Err(keyless)) => {
                    self.drop_keyless(place, keyless)?;
                    continue;
                }
            }
            match quota {
                None => self.incoming.choose_quota(demand, None),
                Some(Some(quota)) => self.incoming.take_plan(demand, quota),
                Some(None) => self.incoming.take_last_plan(demand),
            }
            if is_key_late {
                self.incoming.stand_in(demand, "key", "the client's address");
            }
        }
        Ok(())
    }
}
