//! From a request to its quota under one rule.

use std::sync::Arc;

use futures_util::future::{FutureExt, ready};
use http::request::Parts;
use tidegate_core::{Ask, BoxFuture, Quota};

use crate::{
    demand::Demand,
    limiter::{Claims, Snapshot, choose_quota},
    standing::Source,
};
use crate::{
    request::{Client, LONGEST_LOOKUP, Plan},
    rules::{QuotaFn, RuleSet},
};

pub(super) type QuotaLookup = BoxFuture<'static, Option<Quota>>;

/// A request, its client, and both sides of the rules that it began with.
#[derive(Clone, Copy)]
pub(super) struct Incoming<'a> {
    pub(super) request: &'a Parts,
    pub(super) client: Option<&'a Client>,
    pub(super) snapshot: &'a Arc<Snapshot>,
    pub(super) http: &'a RuleSet,
}

impl QuotaFn {
    pub(super) fn look_up(&self, request: &Parts) -> QuotaLookup {
        match self {
            Self::Sync(quota_of) => ready(quota_of.0(request)).boxed(),
            Self::Async(quota_of) => quota_of.0(request),
        }
    }
}

impl Incoming<'_> {
    /// Gives `demand` its quota, once its key is known. `quota` is what a closure gave.
    #[inline(always)]
    pub(super) fn choose_quota(&self, demand: &mut Demand, quota: Option<Quota>) {
        let scopes = &self.snapshot.rules[demand.rule].scopes;
        match quota.is_some() || scopes.plans || scopes.has_ranges() {
            true => self.choose_by_claims(demand, quota),
            false => _ = choose_quota(self.snapshot, demand, &Claims::NONE),
        }
    }

    fn choose_by_claims(&self, demand: &mut Demand, quota: Option<Quota>) {
        let scopes = &self.snapshot.rules[demand.rule].scopes;
        let plan = scopes.plans.then(|| self.request.extensions.get().map(Plan::name)).flatten();
        let client = self.client.filter(|_| scopes.has_ranges());
        let address = client.map(|client| client.address);
        let claims = Claims { quota, plan, address, ignores_address: false };
        match client.is_some_and(|client| client.is_relaying(self.request)) {
            true => self.choose_for_relayed(demand, claims),
            false => _ = choose_quota(self.snapshot, demand, &claims),
        }
    }

    /// A relayed request gets its proxy's override only if that is the stricter. Anyone can send a
    /// forwarding header, so one must not lift a ban.
    #[cold]
    fn choose_for_relayed(&self, demand: &mut Demand, claims: Claims<'_>) {
        let mut as_proxy = demand.clone();
        choose_quota(self.snapshot, &mut as_proxy, &claims);
        choose_quota(self.snapshot, demand, &Claims { ignores_address: true, ..claims });
        let rate_and_burst = |Demand { source, ask: Ask { quota, .. }, .. }: &Demand| match source {
            Source::Closed => (0.0, 0),
            _ => (f64::from(quota.limit()) / quota.window_micros() as f64, quota.max_cost()),
        };
        if rate_and_burst(&as_proxy) < rate_and_burst(demand) {
            *demand = as_proxy;
        }
    }

    /// Applies what a look-up gave, and remembers it.
    pub(super) fn take_plan(&self, demand: &mut Demand, quota: Option<Quota>) {
        self.choose_quota(demand, quota);
        let Demand { rule, key, .. } = demand;
        self.snapshot.backend.last_plans.remember(&self.snapshot.policy(*rule).name, key, quota);
    }

    #[cold]
    pub(super) fn take_last_plan(&self, demand: &mut Demand) {
        let (policy, mut key) = (self.snapshot.policy(demand.rule), demand.key.clone());
        key.group_ipv6(policy.ipv6_prefix);
        let last = self.snapshot.backend.last_plans.recall(&policy.name, &key);
        self.choose_quota(demand, last);
        self.stand_in(demand, "plan", "the key's last known plan, or else the rule's own quota,");
    }

    /// A client may be within its real quota when a guess refuses it, so that starts no penalty.
    #[cold]
    pub(super) fn stand_in(&self, demand: &mut Demand, late: &str, substitute: &str) {
        (demand.is_stand_in, demand.ask.block_for) = (true, 0);
        if self.snapshot.rules[demand.rule]
            .seen
            .late_lookups
            .is_due(self.snapshot.backend.time.now())
        {
            tracing::warn!(
                target: "tidegate",
                rule = &*self.snapshot.policy(demand.rule).name,
                "the look-up of a {late} took over {LONGEST_LOOKUP:?}, so {substitute} stands in and starts no penalty",
            );
        }
    }
}
