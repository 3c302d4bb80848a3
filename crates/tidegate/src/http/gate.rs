//! From a request to its charges, and on to an admission or an error.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::{Either, join_all, ready};
use http::request::Parts;
use smallvec::SmallVec;
use tidegate_core::{BoxFuture, CheckError, Key, Op, Quota, ToKey};

use super::{
    Proxies,
    context::{Charges, Context},
};
use crate::{
    Decision, Error, Limiter,
    error::Cause,
    limiter::{Answers, Charge, Source},
    rules::{Cost, KeyFn, KeyPart, Plan},
    runtime,
    telemetry::Verdict,
};

/// A plan look-up that takes longer has failed.
const LONGEST_PLAN_LOOKUP: Duration = Duration::from_secs(1);

/// What all clones of a layer share.
#[derive(Clone)]
pub(super) struct Gate {
    pub(super) limiter: Limiter,
    /// The one rule of [`Limiter::layer`].
    pub(super) only: Option<usize>,
    pub(super) proxies: Arc<Proxies>,
    pub(super) key: Option<KeyFn>,
    pub(super) has_logged_no_address: Arc<AtomicBool>,
}

/// The charges of one request, before the limiter has seen them.
pub(super) struct Draft {
    pub(super) context: Context,
    /// Each gives the key and quota of the charge at its place.
    lookups: Vec<(usize, BoxFuture<'static, Found>)>,
}

/// A key, unless it needed an address that is not there, and a plan's quota.
type Found = (Option<Key>, Option<Quota>);

impl Draft {
    /// No charges yet. An outer layer's idea of the client holds unless `gate` trusts proxies of
    /// its own: behind a load balancer, a per-route layer would otherwise see only the balancer.
    #[inline]
    pub(super) fn new(gate: Arc<Gate>, request: &Parts, outer: Option<Box<Context>>) -> Self {
        let address = match &outer {
            Some(outer) if !gate.has_own_proxies(outer) => outer.address,
            _ => gate.proxies.client_address(request),
        };
        Self { context: Context::new(gate, address, outer), lookups: Vec::new() }
    }

    /// Adds the rules that the layer applies to `request`.
    #[inline]
    pub(super) fn add_matching(&mut self, gate: &Gate, request: &Parts) -> Result<(), Error> {
        let rules = &gate.limiter.0.rules.0;
        if let Some(rule) = gate.only {
            return self.add_once(gate, rule, None, request);
        }
        for &rule in &rules.everywhere {
            self.add_once(gate, rule, None, request)?;
        }
        let mut routed: SmallVec<[(usize, &str); 4]> = SmallVec::new();
        rules.routed.for_each_match(request, |route| {
            if routed.iter().all(|(rule, _)| *rule != route.rule) {
                routed.push((route.rule, &route.path));
            }
        });
        routed
            .into_iter()
            .try_for_each(|(rule, path)| self.add_once(gate, rule, Some(path), request))
    }

    /// Adds `rule`, unless an outer layer has already applied it to the same key.
    #[inline]
    fn add_once(
        &mut self,
        gate: &Gate,
        rule: usize,
        route: Option<&str>,
        request: &Parts,
    ) -> Result<(), Error> {
        if self.context.outer.is_some() && self.context.earlier_decision(rule).is_some() {
            return Ok(());
        }
        self.add(gate, rule, route, request)
    }

    /// Adds `rule`, unless it exempts the request.
    #[inline]
    pub(super) fn add(
        &mut self,
        gate: &Gate,
        rule: usize,
        route: Option<&str>,
        request: &Parts,
    ) -> Result<(), Error> {
        let policy = gate.limiter.0.policy(rule);
        if policy.exempts_route(request) || policy.exempts_client(request, self.context.address) {
            return Ok(());
        }
        let cost = match &policy.cost {
            Cost::Fixed(cost) => *cost,
            Cost::PerRequest(cost_of) => cost_of(request),
        };
        self.add_at_cost(gate, rule, cost, route, request)
    }

    /// Adds `rule` for the caller of the status route, whose path and cost are not those of the
    /// requests that the rule counts.
    #[cfg(feature = "axum")]
    pub(super) fn add_for_status(
        &mut self,
        gate: &Gate,
        rule: usize,
        request: &Parts,
    ) -> Result<(), Error> {
        let policy = gate.limiter.0.policy(rule);
        if policy.exempts_client(request, self.context.address) {
            return Ok(());
        }
        let cost = if let Cost::Fixed(cost) = policy.cost { cost } else { 1 };
        self.add_at_cost(gate, rule, cost, None, request)
    }

    #[inline]
    fn add_at_cost(
        &mut self,
        gate: &Gate,
        rule: usize,
        cost: u32,
        route: Option<&str>,
        request: &Parts,
    ) -> Result<(), Error> {
        let (policy, address) = (gate.limiter.0.policy(rule), self.context.address);
        let key = match (&policy.key, self.context.key_fn()) {
            (Some(parts), _) => find_key(parts, request, route, address),
            (None, Some(key_of)) => Either::Left(key_of(request).or_else(|| address.map(Key::new))),
            (None, None) => Either::Left(address.map(Key::new)),
        };
        let plan = match &policy.plan {
            None => Either::Left(None),
            Some(Plan::Now(quota_of)) => Either::Left(quota_of(request)),
            Some(Plan::Later(quota_of)) => Either::Right(quota_of(request)),
        };
        let mut charge = Charge { rule, key: Key::default(), ask: policy.ask(policy.quota, cost) };
        match (key, plan) {
            (Either::Left(key), Either::Left(plan)) => {
                if !gate.complete(&mut charge, (key, plan))? {
                    return Ok(());
                }
            }
            (key, plan) => self.lookups.push((self.context.charges.len(), look_up(key, plan))),
        }
        self.context.charges.push(charge);
        Ok(())
    }

    /// Whether [`Draft::charge_now`] can decide, with no waiting.
    #[inline]
    pub(super) fn is_immediate(&self) -> bool {
        let Context { gate, charges, .. } = &self.context;
        self.lookups.is_empty() && (gate.limiter.0.is_local() || charges.is_empty())
    }

    #[inline]
    pub(super) fn charge_now(&mut self) -> Result<(), Error> {
        let op = self.choose_op();
        let Context { gate, charges, .. } = &self.context;
        if charges.is_empty() {
            return Ok(());
        }
        let answers = gate.limiter.0.run_local(op.unwrap_or(Op::Peek), charges)?;
        self.conclude(op, answers)
    }

    pub(super) async fn charge(mut self) -> Result<Context, Error> {
        self.finish_lookups().await?;
        let op = self.choose_op();
        let Context { gate, charges, .. } = &self.context;
        let answers = gate.limiter.0.run(op.unwrap_or(Op::Peek), charges).await?;
        self.conclude(op, answers)?;
        Ok(self.context)
    }

    pub(super) async fn finish_lookups(&mut self) -> Result<(), Error> {
        if self.lookups.is_empty() {
            return Ok(());
        }
        let (places, lookups): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.lookups).into_iter().unzip();
        let Context { gate, charges, .. } = &mut self.context;
        for (place, found) in places.into_iter().zip(join_all(lookups).await).rev() {
            if !gate.complete(&mut charges[place], found)? {
                charges.remove(place);
            }
        }
        Ok(())
    }

    /// A charge, unless a cost can never fit. Then that rule alone is left, to be peeked at for
    /// its headers, and this is the error.
    #[inline]
    fn choose_op(&mut self) -> Result<Op, CheckError> {
        let Context { gate, charges, .. } = &mut self.context;
        let verdict = |charge: &Charge| charge.ask.quota.check_cost(charge.ask.cost);
        if charges.iter().all(|charge| verdict(charge).is_ok()) {
            return Ok(Op::Charge);
        }
        if let Some(mut charge) =
            charges.iter().find(|c| !c.ask.shadow && verdict(c).is_err()).cloned()
        {
            let error = verdict(&charge);
            charge.ask.cost = 0;
            *charges = Charges::from_buf([charge]);
            return error.map(|()| Op::Peek);
        }
        for charge in charges.iter().filter(|charge| verdict(charge).is_err()) {
            gate.limiter.0.count(charge.rule, Verdict::ShadowRefused, Source::Memory);
        }
        charges.retain(|charge| verdict(charge).is_ok());
        Ok(Op::Charge)
    }

    #[inline]
    fn conclude(&mut self, op: Result<Op, CheckError>, answers: Answers) -> Result<(), Error> {
        let context = &mut self.context;
        context.answers = answers;
        let engine = &context.gate.limiter.0;
        let error = match op {
            Ok(_) if engine.report(&context.charges, &context.answers) => return Ok(()),
            Ok(_) => Error::new(Cause::Limited),
            Err(impossible) => {
                engine.count(context.charges[0].rule, Verdict::Refused, context.answers[0].source);
                impossible.into()
            }
        };
        Err(context
            .own_decisions()
            .reduce(Decision::tighter)
            .into_iter()
            .fold(error, Error::with_decision))
    }
}

impl Gate {
    pub(super) fn new(limiter: Limiter, only: Option<usize>) -> Self {
        let proxies = limiter.0.rules.0.proxies.clone();
        Self { limiter, only, proxies, key: None, has_logged_no_address: Arc::default() }
    }

    /// Whether this layer was told to trust proxies, other than by the rules that `outer` shares.
    fn has_own_proxies(&self, outer: &Context) -> bool {
        self.proxies.trusts_anyone()
            && !Arc::ptr_eq(&self.proxies, &outer.gate.limiter.0.rules.0.proxies)
    }

    /// Fills in a charge's key and quota. `false` means that it is a shadow with no key.
    #[inline]
    fn complete(&self, charge: &mut Charge, (key, plan): Found) -> Result<bool, Error> {
        if let Some(quota) = plan {
            self.limiter.0.note_quota(charge.rule, quota);
            charge.ask.quota = quota;
        }
        match key {
            Some(key) => charge.key = key,
            None => {
                let error = self.no_address().in_rule(self.limiter.0.policy(charge.rule));
                return if charge.ask.shadow { Ok(false) } else { Err(error) };
            }
        }
        Ok(true)
    }

    #[cold]
    pub(super) fn no_address(&self) -> Error {
        if !self.has_logged_no_address.swap(true, Relaxed) {
            tracing::error!(target: "tidegate", "{}", Cause::NoClientAddress);
        }
        Error::new(Cause::NoClientAddress)
    }
}

/// A value, or the look-up that will give it.
type Maybe<T> = Either<Option<T>, BoxFuture<'static, Option<T>>>;

fn find_key(
    parts: &[KeyPart],
    request: &Parts,
    route: Option<&str>,
    address: Option<IpAddr>,
) -> Maybe<Key> {
    let find = |part: &KeyPart| match part {
        KeyPart::Address => Either::Left(None),
        KeyPart::Route => Either::Left(served_route(request).or(route).map(Key::new)),
        KeyPart::Now(key_of) => Either::Left(key_of(request)),
        KeyPart::Later(key_of) => Either::Right(key_of(request)),
    };
    if parts.iter().any(|part| matches!(part, KeyPart::Later(_))) {
        let found = join_all(parts.iter().map(find).map(into_future));
        return Either::Right(Box::pin(async move { join_key(found.await, address) }));
    }
    let found =
        parts.iter().map(find).map(|part| if let Either::Left(key) = part { key } else { None });
    Either::Left(join_key(found, address))
}

/// Joins the parts of a key, with the address in place of each that is missing.
fn join_key(parts: impl IntoIterator<Item = Option<Key>>, address: Option<IpAddr>) -> Option<Key> {
    let mut parts = parts.into_iter().map(|part| part.or_else(|| address.map(Key::new)));
    let mut key = parts.next().unwrap_or(Some(Key::default()))?;
    for part in parts {
        part?.append_to(&mut key);
    }
    Some(key)
}

fn into_future<T>(maybe: Maybe<T>) -> impl Future<Output = Option<T>> {
    match maybe {
        Either::Left(known) => Either::Left(ready(known)),
        Either::Right(lookup) => Either::Right(lookup),
    }
}

fn look_up(key: Maybe<Key>, plan: Maybe<Quota>) -> BoxFuture<'static, Found> {
    let plan = async {
        match plan {
            Either::Left(known) => known,
            Either::Right(lookup) => runtime::within(LONGEST_PLAN_LOOKUP, lookup).await.flatten(),
        }
    };
    Box::pin(futures_util::future::join(into_future(key), plan))
}

#[cfg(feature = "axum")]
fn served_route(request: &Parts) -> Option<&str> {
    request.extensions.get::<axum::extract::MatchedPath>().map(axum::extract::MatchedPath::as_str)
}

#[cfg(not(feature = "axum"))]
fn served_route(_: &Parts) -> Option<&str> {
    None
}
