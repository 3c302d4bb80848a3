//! From a request to its demands: which rules apply, to what key, at what quota and cost.

use futures_util::future::{FutureExt, join, join_all, ready};
use http::request::Parts;
use smallvec::SmallVec;
use tidegate_core::{BoxFuture, Key, Quota};

use super::ledger::{Entry, Ledger};
use crate::{
    cause::Cause,
    limiter::{Admission, Asker, Error, Permit},
    request::{
        KeyLookup, KeyPart, Keyless, LONGEST_LOOKUP, append_layers_key, append_parts, look_up,
        warn_of_missing_key,
    },
    rules::{Claims, Cost, Policy, QuotaFn},
    runtime,
};

/// A demand that has yet to learn its key or its quota.
pub(super) struct Lookup {
    rule: usize,
    cost: u32,
    key: KeyLookup,
    quota: Option<BoxFuture<'static, Option<Quota>>>,
}

/// Adds one request's demands to an entry.
pub(super) struct Draft<'a> {
    pub(super) entry: &'a mut Entry,
    pub(super) request: &'a Parts,
    pub(super) outer: Option<&'a Ledger>,
    pub(super) lookups: Vec<Lookup>,
}

impl<'a> Draft<'a> {
    #[inline]
    pub(super) fn new(entry: &'a mut Entry, request: &'a Parts, outer: Option<&'a Ledger>) -> Self {
        Self { entry, request, outer, lookups: Vec::new() }
    }

    /// Adds the rule named `only`, or else every rule that matches the request.
    #[inline(always)]
    pub(super) fn add_matching(&mut self, only: Option<&str>) -> Result<(), Error> {
        let Admission { snapshot, demands } = &mut self.entry.admission;
        if let Some(name) = only {
            // A request that began before the rule was added keeps the rules that it began with.
            return snapshot.set.find(name).map_or(Ok(()), |rule| self.add(rule, None));
        }
        let (count, has_routes) = (snapshot.set.everywhere.len(), !snapshot.set.routed.is_empty());
        demands.reserve_exact(count);
        for at in 0..count {
            self.add(self.entry.admission.snapshot.set.everywhere[at], None)?;
        }
        if has_routes { self.add_routed() } else { Ok(()) }
    }

    fn add_routed(&mut self) -> Result<(), Error> {
        let snapshot = self.entry.admission.snapshot.clone();
        let mut matched: SmallVec<[(usize, &str); 4]> = SmallVec::new();
        snapshot.set.routed.for_each_match(self.request, |it| matched.push((it.rule, &it.path)));
        matched.sort_by_key(|(rule, _)| *rule);
        matched.dedup_by_key(|(rule, _)| *rule);
        self.entry.admission.demands.reserve_exact(matched.len());
        matched.iter().try_for_each(|&(rule, path)| self.add(rule, Some(path)))
    }

    /// Adds `rule`, unless it exempts the request or has been charged for it already. `route` is
    /// the rule's own pattern that matched.
    #[inline]
    pub(super) fn add(&mut self, rule: usize, route: Option<&str>) -> Result<(), Error> {
        let policy = self.entry.admission.snapshot.policy(rule);
        if (policy.may_skip || self.outer.is_some()) && self.skips(rule) {
            return Ok(());
        }
        let cost = match &self.entry.admission.snapshot.policy(rule).cost {
            Cost::Fixed(cost) => *cost,
            Cost::PerRequest(cost_of) => cost_of.0(self.request),
        };
        self.add_at_cost(rule, cost, route)
    }

    fn skips(&mut self, rule: usize) -> bool {
        let Entry { admission: Admission { snapshot, demands }, client, key_fn, .. } = self.entry;
        let (policy, request) = (snapshot.policy(rule), self.request);
        if !policy.enabled {
            // A handler that takes a `Decision` must get one.
            snapshot.rules[rule].add_exempt(demands, &snapshot.backend.time);
            return true;
        } else if policy.exempt_routes.matches_any(request)
            || policy.exempts_client(request, client.as_ref())
        {
            return true;
        }
        let charged = self.outer.map(|outer| outer.find(snapshot, |it| it.charge.rule == rule));
        let Some(charged) = charged.filter(|charged| !charged.is_empty()) else { return false };
        // A rule with no key of its own is charged once for each key that the layers give it.
        policy.key.is_some() || {
            let (mut key, address) = (Key::default(), client.as_ref().map(|it| &it.address));
            let has_key = append_layers_key(key_fn.as_ref(), request, address, &mut key).is_ok();
            key.group_ipv6(policy.ipv6_prefix);
            has_key && charged.iter().any(|demand| demand.key == key)
        }
    }

    /// Adds `rule`, with its key and quota for this request.
    #[inline(always)]
    pub(super) fn add_at_cost(
        &mut self,
        rule: usize,
        cost: u32,
        route: Option<&str>,
    ) -> Result<(), Error> {
        let Entry { admission: Admission { snapshot, demands }, client, key_fn, .. } = self.entry;
        let (active, address) = (&snapshot.rules[rule], client.as_ref().map(|it| &it.address));
        let key = active.add_demand(cost, demands);
        let found = match &active.policy.key {
            None => append_layers_key(key_fn.as_ref(), self.request, address, key),
            Some(parts) if parts.iter().any(KeyPart::needs_lookup) => {
                let key = look_up(parts, self.request, route, address.copied());
                self.leave_to_lookup(Some(key));
                return Ok(());
            }
            Some(parts) => append_parts(parts, self.request, route, address, key),
        };
        match found {
            Ok(()) => self.find_quota(rule),
            Err(keyless) => self.drop_keyless(keyless)?,
        }
        Ok(())
    }

    /// Gives the last demand, which is `rule`'s and has its key, its quota: now, or after a look-up.
    #[inline(always)]
    pub(super) fn find_quota(&mut self, rule: usize) {
        match &self.entry.admission.snapshot.policy(rule).plan {
            None => self.choose_quota(rule, None),
            Some(QuotaFn::Sync(quota_of)) => self.choose_quota(rule, quota_of.0(self.request)),
            Some(QuotaFn::Async(_)) => self.leave_to_lookup(None),
        }
    }

    /// `quota` is what a closure gave.
    #[inline(always)]
    fn choose_quota(&mut self, rule: usize, quota: Option<Quota>) {
        let Entry { admission: Admission { snapshot, demands }, client, .. } = self.entry;
        let (active, mut claims) = (&snapshot.rules[rule], Claims { quota, ..Claims::default() });
        if active.reads_plan {
            claims.plan = self.request.extensions.get();
        }
        if let Some(client) = client.as_ref().filter(|_| active.reads_address) {
            (claims.address, claims.is_relayed) =
                (Some(client.address), client.is_relaying(self.request));
        }
        active.choose_quota(demands, &claims, &snapshot.backend.time);
    }

    /// Takes the last demand back, for [`Draft::admit`] to add once its `key` and quota are known.
    #[cold]
    fn leave_to_lookup(&mut self, key: Option<KeyLookup>) {
        let Admission { snapshot, demands } = &mut self.entry.admission;
        let demand = demands.pop().expect("it was just added");
        let (rule, cost) = (demand.charge.rule, demand.charge.ask.cost);
        let quota = snapshot.policy(rule).plan.as_ref().map(|plan| match plan {
            QuotaFn::Sync(quota_of) => ready(quota_of.0(self.request)).boxed(),
            QuotaFn::Async(quota_of) => quota_of.0(self.request),
        });
        let key = key.unwrap_or_else(|| ready(Ok((demand.key, false))).boxed());
        self.lookups.push(Lookup { rule, cost, key, quota });
    }

    /// The last demand has no key, which fails the request unless its rule is a shadow.
    #[cold]
    fn drop_keyless(&mut self, why: Keyless) -> Result<(), Error> {
        let Admission { snapshot, demands } = &mut self.entry.admission;
        let charge = demands.pop().expect("it was just added").charge;
        let cause = match why {
            Keyless::NoAddress => snapshot.backend.diagnosis.no_address(),
            Keyless::Lacks(part) => Cause::MissingKey(part),
        };
        if charge.ask.shadow {
            Ok(())
        } else {
            Err(Error::new(cause).in_rule(snapshot, charge.rule))
        }
    }

    /// Waits for all look-ups at once, and adds their demands.
    pub(super) async fn complete(&mut self) -> Result<(), Error> {
        let wait = async |Lookup { rule, cost, key, quota }| {
            let quota = async { Some(runtime::within(LONGEST_LOOKUP, quota?).await) };
            (rule, cost, join(key, quota).await)
        };
        for (rule, cost, (key, quota)) in join_all(self.lookups.drain(..).map(wait)).await {
            let Admission { snapshot, demands } = &mut self.entry.admission;
            let (active, last_plans) = (&snapshot.rules[rule], &snapshot.backend.last_plans);
            let (own_key, Policy { name, ipv6_prefix, .. }) =
                (active.add_demand(cost, demands), &*active.policy);
            let (mut key, is_key_late) = match key {
                Ok(found) => found,
                Err(keyless) => {
                    self.drop_keyless(keyless)?;
                    continue;
                }
            };
            own_key.clone_from(&key);
            key.group_ipv6(*ipv6_prefix);
            let is_plan_late = matches!(quota, Some(None));
            let quota = quota.and_then(|found| match found {
                Some(quota) => last_plans.remember(name, &key, quota),
                None => last_plans.recall(name, &key),
            });
            if is_plan_late {
                self.stand_in("plan", "the key's last known plan, or else the rule's own quota,");
            }
            if is_key_late {
                self.stand_in("key", "the client's address");
            }
            self.choose_quota(rule, quota);
        }
        Ok(())
    }

    /// Marks the last demand as a guess. The client may be within its real quota when a guess
    /// refuses it, so that starts no penalty.
    fn stand_in(&mut self, late: &str, substitute: &str) {
        let Admission { snapshot, demands } = &mut self.entry.admission;
        let charge = &mut demands.last_mut().expect("it was just added").charge;
        (charge.is_stand_in, charge.ask.block_for) = (true, 0);
        if snapshot.rules[charge.rule].seen.late_lookups.is_due(snapshot.backend.time.now()) {
            tracing::warn!(
                target: "tidegate",
                rule = &*snapshot.policy(charge.rule).name,
                "the look-up of a {late} took over {LONGEST_LOOKUP:?}, so {substitute} stands in and starts no penalty",
            );
        }
    }

    /// Charges the demands, unless the request must wait for a look-up, the store or a queue.
    #[inline(always)]
    pub(super) fn admit_now(&mut self) -> Option<Result<Permit, Error>> {
        let Entry { admission, client, .. } = self.entry;
        let asker =
            Asker { request: Some(self.request), client: client.as_ref().map(|it| &it.address) };
        if self.lookups.is_empty() { admission.admit_now(asker) } else { None }
    }

    /// Completes the demands and charges them.
    pub(super) async fn admit(mut self) -> Result<Permit, Error> {
        self.complete().await?;
        let Entry { admission, client, .. } = self.entry;
        admission
            .admit(Asker {
                request: Some(self.request),
                client: client.as_ref().map(|it| &it.address),
            })
            .await
    }
}

/// Logs what may be wrong with the set-up, for each rule that refused `request` by its address.
pub(super) fn diagnose_refusal(entry: &Entry, request: &Parts) {
    let (Admission { snapshot, demands }, Some(client)) = (&entry.admission, entry.client) else {
        return;
    };
    for demand in demands.iter().filter(|it| !it.charge.has_room() && it.key.address_count() > 0) {
        let (rule, header) = (&snapshot.rules[demand.charge.rule], &snapshot.set.proxies.header);
        let (name, parts) = (&rule.policy.name, rule.policy.key.as_deref());
        snapshot.backend.diagnosis.note_refusal(
            name,
            demand.charge.reading.now,
            client,
            header,
            request,
        );
        let has_warned = &rule.seen.has_warned_of_missing_key;
        warn_of_missing_key(has_warned, name, &demand.key, parts, entry.key_fn.as_ref(), request);
    }
}
