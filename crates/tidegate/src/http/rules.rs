//! The layer's side of the rules: which requests they apply to, and how a refusal looks.

use std::{
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use http::{request, response};
use tidegate_core::{BoxFuture, Key, Quota};
use tidegate_memory::LogThrottle;

use super::{
    address::{Client, ClientIp, Proxies},
    diagnosis::{Diagnosis, is_first_time, take_over},
    key_by::{KeyFn, KeyPart, OfRequest},
    ranges::Ranges,
    routes::RouteTable,
    style::Style,
};
use crate::{limiter::Snapshot, policy::Policy};

pub(crate) type ResponseTest = Arc<dyn Fn(&response::Parts) -> bool + Send + Sync>;

/// A user's closure. Closures cannot be compared, so a reload takes any two for equal.
#[derive(Clone)]
pub(crate) struct Callback<F>(pub(crate) F);

impl<F> PartialEq for Callback<F> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

#[derive(Clone, PartialEq)]
pub(crate) enum Cost {
    Fixed(u32),
    PerRequest(Callback<OfRequest<u32>>),
}

/// Chooses a quota for each request.
#[derive(Clone, PartialEq)]
pub(crate) enum QuotaFn {
    Sync(Callback<OfRequest<Option<Quota>>>),
    Async(Callback<OfRequest<BoxFuture<'static, Option<Quota>>>>),
}

/// It travels as the attachment of the limiter's snapshot, so both sides change together.
pub(crate) struct HttpRules {
    /// In the order of the snapshot's rules.
    pub(crate) rules: Box<[HttpRule]>,
    /// The rules that have no routes and are not manual.
    pub(crate) everywhere: Box<[usize]>,
    pub(crate) routed: RouteTable,
    pub(crate) proxies: Proxies,
    pub(crate) style: Style,
    /// Whether any rule has a closure, which may want the request's [`ClientIp`].
    pub(crate) has_closures: bool,
    /// Whether any rule refunds by response.
    pub(crate) has_refunds: bool,
    pub(crate) diagnosis: Diagnosis,
}

impl HttpRules {
    #[inline]
    pub(super) fn of(snapshot: &Snapshot) -> &Self {
        snapshot.attachment.downcast_ref().expect("every snapshot is made from `Rules`")
    }

    /// Keeps these rules, which are `policies`' other side, from logging what `earlier` has logged.
    pub(crate) fn take_over_logs(&self, policies: &[Policy], earlier: &Snapshot) {
        let Self { diagnosis, rules, .. } = Self::of(earlier);
        self.diagnosis.take_over(diagnosis);
        for (rule, policy) in self.rules.iter().zip(policies) {
            let Some(earlier) = earlier.find(&policy.name).map(|it| &rules[it]) else { continue };
            take_over(&rule.has_warned_of_missing_key, &earlier.has_warned_of_missing_key);
            rule.late_lookups.take_over(&earlier.late_lookups);
        }
    }
}

pub(crate) struct HttpRule {
    /// `None` leaves the key to the layer.
    pub(crate) key: Option<Box<[KeyPart]>>,
    pub(crate) plan: Option<QuotaFn>,
    pub(crate) cost: Cost,
    /// Whether the rule is off, or has exemptions.
    pub(crate) may_skip: bool,
    pub(crate) exempt_routes: RouteTable,
    pub(crate) exempt_addresses: Ranges,
    pub(crate) exempt_when: Vec<Callback<OfRequest<bool>>>,
    pub(crate) refund_statuses: Box<[RangeInclusive<u16>]>,
    pub(crate) refund_when: Vec<Callback<ResponseTest>>,
    pub(crate) has_warned_of_missing_key: AtomicBool,
    pub(crate) late_lookups: LogThrottle,
}

impl HttpRule {
    pub(super) fn exempts_client(&self, request: &request::Parts, client: Option<&Client>) -> bool {
        let is_listed = client.is_some_and(|client| self.exempt_addresses.contains(client.address));
        if !is_listed && !self.exempt_when.iter().any(|is_exempt| is_exempt.0(request)) {
            return false;
        }
        !client.is_some_and(|client| client.is_relaying(request))
            || self.exempts_without_address(request)
    }

    /// A request that a proxy relays is exempt only for reasons other than the proxy's address.
    fn exempts_without_address(&self, request: &request::Parts) -> bool {
        self.exempt_when.iter().any(|is_exempt| {
            let mut request = request.clone();
            request.extensions.remove::<ClientIp>();
            is_exempt.0(&request)
        })
    }

    /// Warns, once, if the rule refused `request` by an address that stood in for a part of its key.
    /// That key has `addresses` in all.
    pub(super) fn note_missing_key(
        &self,
        rule: &str,
        addresses: usize,
        layers_key: Option<&KeyFn>,
        request: &request::Parts,
    ) {
        let is_missing = |part: &&KeyPart| {
            !part.is_address() && !part.append_value(request, None, &mut Key::default())
        };
        let missing = match (&self.key, layers_key) {
            _ if self.has_warned_of_missing_key.load(Relaxed) => None,
            (Some(parts), _) if addresses > parts.iter().filter(|it| it.is_address()).count() => {
                parts.iter().find(is_missing).map(|part| part.source.to_string())
            }
            (None, Some(key_of)) if key_of(request).is_none() => Some("key".into()),
            _ => None,
        };
        if let Some(missing) = missing.filter(|_| is_first_time(&self.has_warned_of_missing_key)) {
            tracing::warn!(
                target: "tidegate",
                rule,
                "a request had no {missing}, so it was counted and refused by its address. If it \
                 should have had one, check that this layer is inside the one that authenticates \
                 or routes; a `required` key makes this an error",
            );
        }
    }

    pub(crate) fn has_refunds(&self) -> bool {
        !self.refund_statuses.is_empty() || !self.refund_when.is_empty()
    }

    pub(crate) fn has_closures(&self) -> bool {
        self.key.iter().flatten().any(KeyPart::is_closure)
            || self.plan.is_some()
            || matches!(self.cost, Cost::PerRequest(_))
            || !self.exempt_when.is_empty()
    }
}
