//! Rate-limit headers.

use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER},
};
use smallvec::SmallVec;
use tidegate_core::Micros;

use crate::{
    header_values::{number, recurring_number},
    limiter::{Decision, Snapshot, whole_seconds},
    request::starts_with,
    rules::{HeaderStyle, Style},
    standing::Standing,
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
    rules: impl Iterator<Item = (&'a Snapshot, Standing)>,
    style: HeaderStyle,
    to: &mut HeaderMap,
) {
    let (left, until) =
        if style == HeaderStyle::IetfDraft12 { (";a=", ";w=") } else { (";r=", ";t=") };
    let (mut policies, mut standings, mut names) =
        (List::new(), List::new(), SmallVec::<[&str; 4]>::new());
    for (snapshot, standing @ Standing { quota, limit, remaining, .. }) in rules {
        let name = &*snapshot.policy(standing.rule).name;
        if !standing.is_enforced || names.contains(&name) || names.len() == MOST_LISTED {
            continue;
        }
        for list in [&mut policies, &mut standings] {
            push(list, [if names.is_empty() { "\"" } else { ", \"" }, name, "\""]);
        }
        names.push(name);
        push_parameter(&mut policies, ";q=", if limit == 0 { 0 } else { quota.limit().into() });
        match quota.is_in_flight() {
            true => push(&mut policies, [r#";qu="concurrent-requests""#]),
            false => push_parameter(&mut policies, ";w=", whole_seconds(quota.window_micros())),
        }
        push_parameter(&mut standings, left, remaining.into());
        // This is the time until more quota, and `Retry-After` must not be earlier. A cost that can
        // never fit has no wait of its own, and under a limit of 0 there never is more.
        let more_in = match (standing.has_room && remaining > 0) || standing.is_hopeless {
            true => reset_delay(&standing),
            false => whole_seconds(standing.wait),
        };
        if limit > 0 {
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
fn reset_delay(standing: &Standing) -> u64 {
    (standing.reset_at - standing.now).div_ceil(1_000_000)
}

/// Whether a response that the layer let through is itself a refusal, such as an upstream's. Our
/// numbers would tell its client that there is quota left.
#[inline]
pub(super) fn is_another_refusal(status: StatusCode, headers: &HeaderMap) -> bool {
    let has_numbers =
        || [X_REMAINING, REMAINING, RATELIMIT].iter().any(|name| headers.contains_key(name));
    match status {
        StatusCode::OK => match grpc_status(headers) {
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
    /// none, and neither has a request that `on_store_error = "allow"` let through.
    pub fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        self.write_headers(&mut headers);
        if !self.is_allowed() {
            write_retry_headers(self.standing.retry_after(), &mut headers);
        }
        headers
    }

    pub(super) fn write_headers(&self, to: &mut HeaderMap) {
        let style = &self.snapshot.set.style;
        write_numbers(&self.snapshot, &self.standing, style, to);
        if let Some(list) = style.list {
            write_lists([(&*self.snapshot, self.standing)].into_iter(), list, to);
        }
    }
}

/// Writes the limit, what remains and the reset, in those of `style`'s families that have them.
#[inline]
pub(super) fn write_numbers(
    snapshot: &Snapshot,
    standing: &Standing,
    style: &Style,
    to: &mut HeaderMap,
) {
    // Clients read the three numbers as a rate, which free permits are not.
    if !standing.is_enforced || (standing.quota.is_in_flight() && standing.has_room) {
        return;
    }
    let Standing { limit, remaining, reset_at, .. } = *standing;
    let reset_epoch = reset_at.div_ceil(1_000_000);
    let policy = snapshot.policy(standing.rule);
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
            if family == HeaderStyle::IetfDraft6 { reset_delay(standing) } else { reset_epoch };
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
    insert(to, reset_name, recurring_number(reset));
}

/// Writes what every refusal has. `wait` is `None` if no wait would help.
pub(super) fn write_retry_headers(wait: Option<Micros>, headers: &mut HeaderMap) {
    if let Some(wait) = wait {
        headers.insert(RETRY_AFTER, number(whole_seconds(wait)));
    }
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
}
