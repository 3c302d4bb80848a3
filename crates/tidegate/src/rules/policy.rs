//! A validated rule, in the form that requests use.

use std::{num::NonZeroU32, ops::RangeInclusive, sync::Arc};

use http::{HeaderValue, StatusCode, request, response};
use tidegate_core::{BoxFuture, Micros, Quota};
use tidegate_memory::Bounds;

use super::limits::Limits;
use crate::request::{Client, ClientIp, KeyPart, OfRequest, Ranges, RouteTable};

/// What a rule does when its store fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnStoreError {
    /// Apply the same rule in this process's memory, starting from what it last read in the store.
    #[default]
    Local,
    /// Let the request pass. A store with windows or a log hears of it afterwards.
    Allow,
    /// Answer 503 with `Retry-After`.
    Deny,
}

/// How many requests of one key may wait for a permit, and for how long.
#[derive(Clone, Copy)]
pub(crate) struct Queue {
    pub(crate) length: NonZeroU32,
    pub(crate) wait: Micros,
}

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

/// One rule's settings. They hold no counters, so limiters can share them.
pub(crate) struct Policy {
    pub(crate) name: Arc<str>,
    pub(crate) limits: Arc<Limits>,
    pub(crate) enabled: bool,
    /// How many bits of an IPv6 address in a key count.
    pub(crate) ipv6_prefix: u8,
    pub(crate) shadow: bool,
    pub(crate) block_for: Micros,
    pub(crate) queue: Option<Queue>,
    pub(crate) status: StatusCode,
    pub(crate) on_store_error: OnStoreError,
    pub(crate) bounds: Bounds,

    // The rest concerns HTTP requests alone.
    /// The capacity of the rule's own quota, as a header.
    pub(crate) limit_header: HeaderValue,
    /// `None` leaves the key to the layer.
    pub(crate) key: Option<Box<[KeyPart]>>,
    pub(crate) plan: Option<QuotaFn>,
    pub(crate) cost: Cost,
    /// Whether the rule is off, or has exemptions.
    pub(crate) may_skip: bool,
    pub(crate) exempt_routes: RouteTable,
    pub(crate) exempt_addresses: Ranges,
    pub(crate) exempt_when: Box<[Callback<OfRequest<bool>>]>,
    pub(crate) refund_statuses: Box<[RangeInclusive<u16>]>,
    pub(crate) refund_when: Box<[Callback<ResponseTest>]>,
}

impl Policy {
    pub(crate) fn exempts_client(&self, request: &request::Parts, client: Option<&Client>) -> bool {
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

    pub(crate) fn has_refunds(&self) -> bool {
        !self.refund_statuses.is_empty() || !self.refund_when.is_empty()
    }

    pub(crate) fn refunds_status(&self, status: StatusCode) -> bool {
        self.refund_statuses.iter().any(|range| range.contains(&status.as_u16()))
    }

    /// Whether a closure or a key may look for the [`ClientIp`] extension.
    pub(crate) fn reads_client_ip(&self) -> bool {
        self.key.iter().flatten().any(KeyPart::reads_client_ip)
            || self.plan.is_some()
            || matches!(self.cost, Cost::PerRequest(_))
            || !self.exempt_when.is_empty()
    }
}
