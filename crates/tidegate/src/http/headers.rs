//! Rate-limit headers.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::quality::FixedState;
use http::{
    HeaderMap, HeaderName, HeaderValue, Response, StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER},
};
use tidegate_core::{Micros, Outcome};

use super::header_values::{Recent, number, text};
use crate::{
    limiter::{Decision, Snapshot, whole_seconds},
    standing::Standing,
};
use crate::{
    request::starts_with,
    rules::{HeaderStyle, Style},
};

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

/// Writes the IETF draft's two RFC 9651 lists, with an item for each rule's name and standing.
pub(super) fn write_lists(rules: &[(&str, Standing)], style: HeaderStyle, to: &mut HeaderMap) {
    let (left, until) =
        if style == HeaderStyle::IetfDraft12 { (";a=", ";w=") } else { (";r=", ";t=") };
    let policies = || {
        list(rules, |standing @ Standing { quota, .. }, text| {
            push_parameter(
                text,
                ";q=",
                if standing.limit() == 0 { 0 } else { quota.limit().into() },
            );
            match quota.is_in_flight() {
                true => text.push_str(r#";qu="concurrent-requests""#),
                false => push_parameter(text, ";w=", whole_seconds(quota.window_micros())),
            }
        })
    };
    let standings = list(rules, |standing, text| {
        let outcome = standing.outcome();
        push_parameter(text, left, outcome.remaining().min(standing.limit()).into());
        // This is the time until more quota, and `Retry-After` must not be earlier.
        let more_in = match outcome.is_allowed() && outcome.remaining() > 0 {
            true => reset_delay(&outcome),
            // A cost that can never fit has no wait of its own.
            false if standing.is_too_costly() => reset_delay(&outcome),
            false => whole_seconds(outcome.wait_micros()),
        };
        // Under a limit of 0 there never is more.
        if standing.limit() > 0 {
            push_parameter(text, until, more_in);
        }
    });
    let mut id = FixedState::default().build_hasher();
    rules.iter().for_each(|(name, it)| {
        (name, it.limit(), it.quota.limit(), it.quota.counter_kind()).hash(&mut id)
    });
    // No number in a header has the top bit.
    Recent::with(|recent| insert(to, POLICY, recent.get(id.finish() | 1 << 63, policies)));
    insert(to, RATELIMIT, standings);
}

/// Each rule's name, with what `parameters` adds to it.
#[inline(always)]
fn list(rules: &[(&str, Standing)], parameters: impl Fn(&Standing, &mut String)) -> HeaderValue {
    text(|text| {
        for (name, standing) in rules {
            text.push_str(if text.is_empty() { "\"" } else { ", \"" });
            text.push_str(name);
            text.push('"');
            parameters(standing, text);
        }
    })
}

#[inline(always)]
fn push_parameter(text: &mut String, name: &str, value: u64) {
    text.push_str(name);
    text.push_str(itoa::Buffer::new().format(value));
}

#[inline]
fn reset_delay(outcome: &Outcome) -> u64 {
    (outcome.reset_micros() - outcome.now_micros()).div_ceil(1_000_000)
}

/// Whether a response that the layer let through is itself a refusal, such as an upstream's. Our
/// numbers would tell its client that there is quota left.
#[inline]
pub(super) fn is_another_refusal<B>(response: &Response<B>) -> bool {
    let headers = response.headers();
    let has_numbers =
        || [X_REMAINING, REMAINING, RATELIMIT].iter().any(|name| headers.contains_key(name));
    match response.status() {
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
    /// none, and neither has a request that `on_store_error = "allow"` let through uncounted.
    pub fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        let style = &self.snapshot.set.style;
        write_headers(&self.snapshot, &self.standing, style, &mut headers);
        if !self.is_allowed() {
            write_retry_headers(self.standing.wait(), &mut headers);
        }
        headers
    }
}

/// Writes `standing` in each of `style`'s families, replacing what is there.
#[inline(always)]
pub(super) fn write_headers(
    snapshot: &Snapshot,
    standing: &Standing,
    style: &Style,
    to: &mut HeaderMap,
) {
    write_numbers(standing, style, to);
    if let Some(list) = style.list.filter(|_| standing.is_enforced()) {
        write_lists(&[(&snapshot.policy(standing.rule).name, *standing)], list, to);
    }
}

/// Writes the limit, what remains and the reset, in those of `style`'s families that have them.
#[inline(always)]
pub(super) fn write_numbers(standing: &Standing, style: &Style, to: &mut HeaderMap) {
    // Clients read the three numbers as a rate, which free permits are not.
    if !standing.is_enforced() || (standing.quota.is_in_flight() && standing.reading.ok) {
        return;
    }
    let (outcome, limit) = (standing.outcome_for_client(), standing.limit());
    let reset_epoch = outcome.reset_micros().div_ceil(1_000_000);
    let remaining = outcome.remaining().min(limit);
    if style.has_x_headers {
        insert_numbers([X_LIMIT, X_REMAINING, X_RESET], limit, remaining, reset_epoch, to);
    }
    if let Some(family) = style.plain {
        let reset =
            if family == HeaderStyle::IetfDraft6 { reset_delay(&outcome) } else { reset_epoch };
        insert_numbers([LIMIT, REMAINING, RESET], limit, remaining, reset, to);
    }
}

#[inline(always)]
fn insert_numbers(
    names: [HeaderName; 3],
    limit: u32,
    remaining: u32,
    reset: u64,
    to: &mut HeaderMap,
) {
    let [limit_name, remaining_name, reset_name] = names;
    Recent::with(
        #[inline(always)]
        |recent| {
            insert(to, limit_name, recent.number(limit.into()));
            insert(to, remaining_name, number(remaining.into()));
            insert(to, reset_name, recent.number(reset));
        },
    );
}

/// Writes what every refusal has. `wait` is `None` if no wait would help.
pub(super) fn write_retry_headers(wait: Option<Micros>, headers: &mut HeaderMap) {
    if let Some(wait) = wait {
        headers.insert(RETRY_AFTER, number(whole_seconds(wait)));
    }
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
}
