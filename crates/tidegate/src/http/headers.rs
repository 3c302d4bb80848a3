//! Rate-limit headers.

use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER},
};
use smallvec::SmallVec;
use tidegate_core::{Micros, Outcome};

use crate::{
    charge::Charge,
    header_values::number,
    limiter::{Decision, Snapshot, whole_seconds},
    request::starts_with,
    rules::{HeaderStyle, Style},
};

/// Keeps both IETF lists inside the 4 KB that nginx allows the head of a response.
const MOST_LISTED: usize = 16;

const X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
const LIMIT: HeaderName = HeaderName::from_static("ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("ratelimit-reset");
const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");

// gRPC's counterparts of 403, 429 and 503.
const PERMISSION_DENIED: &[u8] = b"7";
const RESOURCE_EXHAUSTED: &[u8] = b"8";
const UNAVAILABLE: &[u8] = b"14";

/// A map that is at its largest size already goes without the header, rather than panic.
#[inline(always)]
fn insert(to: &mut HeaderMap, name: HeaderName, value: HeaderValue) {
    _ = to.try_insert(name, value);
}

/// Writes the IETF draft's two RFC 9651 lists, with one item for each rule. Some clients read only
/// the first, so the caller puts the tightest there.
pub(super) fn write_lists<'a>(
    charges: impl Iterator<Item = (&'a Snapshot, &'a Charge)>,
    style: HeaderStyle,
    to: &mut HeaderMap,
) {
    let (left, until) =
        if style == HeaderStyle::IetfDraft12 { (";a=", ";w=") } else { (";r=", ";t=") };
    let (mut policies, mut standings, mut names) =
        (List::new(), List::new(), SmallVec::<[&str; 4]>::new());
    for (snapshot, charge @ Charge { quota, .. }) in charges {
        let name = &*snapshot.policy(charge.rule).name;
        if !charge.is_enforced() || names.contains(&name) || names.len() == MOST_LISTED {
            continue;
        }
        for list in [&mut policies, &mut standings] {
            push(list, [if names.is_empty() { "\"" } else { ", \"" }, name, "\""]);
        }
        names.push(name);
        push_parameter(
            &mut policies,
            ";q=",
            if charge.is_closed { 0 } else { quota.limit().into() },
        );
        match quota.is_in_flight() {
            true => push(&mut policies, [r#";qu="concurrent-requests""#]),
            false => push_parameter(&mut policies, ";w=", whole_seconds(quota.window_micros())),
        }
        let outcome = charge.outcome();
        push_parameter(&mut standings, left, outcome.remaining().min(charge.limit()).into());
        // This is the time until more quota, and `Retry-After` must not be earlier. A cost that can
        // never fit has no wait of its own, and under a limit of 0 there never is more.
        let more_in =
            match (outcome.is_allowed() && outcome.remaining() > 0) || charge.is_too_costly() {
                true => reset_delay(&outcome),
                false => whole_seconds(charge.wait().unwrap_or(outcome.wait_micros())),
            };
        if !charge.is_closed {
            push_parameter(&mut standings, until, more_in);
        }
    }
    for (name, list) in
        [(POLICY, policies), (RATELIMIT, standings)].into_iter().filter(|_| !names.is_empty())
    {
        insert(to, name, HeaderValue::from_bytes(&list).expect("a rule's name is printable ASCII"));
    }
}

type List = SmallVec<[u8; 64]>;

fn push<const N: usize>(list: &mut List, pieces: [&str; N]) {
    pieces.iter().for_each(|piece| list.extend_from_slice(piece.as_bytes()));
}

fn push_parameter(list: &mut List, name: &str, value: u64) {
    push(list, [name, itoa::Buffer::new().format(value)]);
}

#[inline]
fn reset_delay(outcome: &Outcome) -> u64 {
    (outcome.reset_micros() - outcome.now_micros()).div_ceil(1_000_000)
}

/// Whether a response that the layer let through is itself a refusal, such as an upstream's. Our
/// numbers would tell its client that there is quota left. Only a POST can be a gRPC call.
#[inline]
pub(super) fn is_another_refusal(is_post: bool, status: StatusCode, headers: &HeaderMap) -> bool {
    let has_numbers =
        || [X_REMAINING, REMAINING, RATELIMIT].iter().any(|name| headers.contains_key(name));
    match status {
        StatusCode::OK if is_post => match grpc_status(headers) {
            Some(RESOURCE_EXHAUSTED) => true,
            Some(PERMISSION_DENIED | UNAVAILABLE) => has_numbers(),
            _ => false,
        },
        StatusCode::TOO_MANY_REQUESTS => true,
        StatusCode::FORBIDDEN | StatusCode::SERVICE_UNAVAILABLE => has_numbers(),
        _ => false,
    }
}

/// The status in the head of a gRPC response. A standard name is the quicker one to look up.
fn grpc_status(headers: &HeaderMap) -> Option<&[u8]> {
    headers.get(CONTENT_TYPE).filter(|it| starts_with(it, "application/grpc"))?;
    Some(headers.get("grpc-status")?.as_bytes())
}

impl Decision {
    /// The headers that the layer would send, in the rules' header styles. A shadow rule has
    /// none, and neither has a request that `on_store_error = "allow"` let through uncounted.
    pub fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        self.write_headers(&mut headers);
        if !self.is_allowed() {
            write_retry_headers(self.charge.wait(), &mut headers);
        }
        headers
    }

    pub(super) fn write_headers(&self, to: &mut HeaderMap) {
        let style = &self.snapshot.set.style;
        write_numbers(&self.snapshot, &self.charge, style, to);
        if let Some(list) = style.list {
            write_lists([(&*self.snapshot, &self.charge)].into_iter(), list, to);
        }
    }
}

/// Writes the limit, what remains and the reset, in those of `style`'s families that have them.
#[inline]
pub(super) fn write_numbers(
    snapshot: &Snapshot,
    charge: &Charge,
    style: &Style,
    to: &mut HeaderMap,
) {
    // Clients read the three numbers as a rate, which free permits are not.
    if !charge.is_enforced() || (charge.quota.is_in_flight() && charge.reading.ok) {
        return;
    }
    let (outcome, limit) = (charge.outcome(), charge.limit());
    let reset_epoch = outcome.reset_micros().div_ceil(1_000_000);
    let remaining = outcome.remaining().min(limit);
    let policy = snapshot.policy(charge.rule);
    let limit = || {
        if limit == policy.limits.own.max_cost() {
            policy.limit_header.clone()
        } else {
            number(limit.into())
        }
    };
    if style.has_x_headers {
        insert_numbers([X_LIMIT, X_REMAINING, X_RESET], limit(), remaining, reset_epoch, to);
    }
    if let Some(family) = style.plain {
        let reset =
            if family == HeaderStyle::IetfDraft6 { reset_delay(&outcome) } else { reset_epoch };
        insert_numbers([LIMIT, REMAINING, RESET], limit(), remaining, reset, to);
    }
}

#[inline(always)]
fn insert_numbers(
    names: [HeaderName; 3],
    limit: HeaderValue,
    remaining: u32,
    reset: u64,
    to: &mut HeaderMap,
) {
    let [limit_name, remaining_name, reset_name] = names;
    insert(to, limit_name, limit);
    insert(to, remaining_name, number(remaining.into()));
    insert(to, reset_name, number(reset));
}

/// Writes what every refusal has. `wait` is `None` if no wait would help.
pub(super) fn write_retry_headers(wait: Option<Micros>, headers: &mut HeaderMap) {
    if let Some(wait) = wait {
        headers.insert(RETRY_AFTER, number(whole_seconds(wait)));
    }
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
}
