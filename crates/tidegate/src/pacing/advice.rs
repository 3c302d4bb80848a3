//! What one response says about a host's limits.

use std::time::SystemTime;

use http::{HeaderMap, StatusCode};
use sfv::{BareItem, Dictionary, FieldType, Item, List, ListEntry, Parser};
use tidegate_core::{IntoDuration, MAX_TIME, Micros, micros};

use super::{
    SECOND,
    dialects::{
        BUCKETS, Buckets, FAMILIES, IETF_PARAMETERS, RESETS, RETRY_AFTERS, Refill, SCOPES, Unit,
    },
};

/// A reset above this is an epoch time in seconds, not a delay of 30 years.
const EPOCH_SECONDS: f64 = 1e9;
const EPOCH_MILLISECONDS: f64 = 1e12;

/// One limit, as a response describes it.
#[derive(Clone)]
pub(super) struct Limit {
    pub(super) name: String,
    pub(super) unit: Unit,
    pub(super) refill: Refill,
    pub(super) capacity: Option<u64>,
    pub(super) left: u64,
    pub(super) reset_in: Option<Micros>,
}

pub(super) struct Advice {
    pub(super) status: StatusCode,
    pub(super) is_cached: bool,
    /// Whether a limit kept the request from being served.
    pub(super) is_refusal: bool,
    /// Whether trying again is of no use, as with an empty balance.
    pub(super) is_final: bool,
    pub(super) limits: Vec<Limit>,
    pub(super) most_in_flight: Option<u64>,
    /// How long no call should be sent. It takes precedence over the limits' resets.
    pub(super) retry_after: Option<Micros>,
    /// The bucket that the limits are of, on a host that has several.
    pub(super) bucket: Option<(&'static Buckets, String)>,
    /// Whether `retry_after` holds for the host's other buckets too.
    pub(super) is_host_wide: bool,
}

impl Advice {
    pub(super) fn of(status: StatusCode, headers: &HeaderMap, now: Micros) -> Self {
        let fields = Fields::new(headers, now);
        let bucket = BUCKETS
            .iter()
            .find_map(|buckets| Some((buckets, fields.text(buckets.header)?.to_owned())));

        let is_cached = fields.text("age").and_then(number).is_some_and(|age| age > 0.0);
        let (mut limits, mut most_in_flight) = (Vec::new(), None);
        if !is_cached {
            let policies = fields.items("ratelimit-policy");
            limits.extend(fields.families(bucket.is_some()).chain(fields.draft_7()));
            limits.extend(fields.items("ratelimit").iter().filter_map(|it| listed(it, &policies)));
            let in_flight = policies.iter().filter(|policy| unit(policy) == "concurrent-requests");
            most_in_flight = in_flight.filter_map(|policy| parameter(policy, "q")?).min();
        }

        let is_spent = limits.iter().any(|limit| limit.left == 0);
        let retry_after = fields.retry_after();
        // GitHub refuses with 403, which only these signs tell from a lack of permission.
        let is_refusal = status == StatusCode::TOO_MANY_REQUESTS
            || (status == StatusCode::FORBIDDEN && (is_spent || retry_after.is_some()));
        let default_wait = bucket.as_ref().and_then(|(buckets, _)| buckets.default_wait);
        // GitHub's GraphQL API reports a secondary limit in a 200.
        let is_limited_ok = status == StatusCode::OK && bucket.is_some() && !is_cached;
        // Elsewhere, as on a 202, `Retry-After` is about one resource and not about a limit.
        let retry_after = retry_after
            .filter(|_| is_refusal || is_spent || is_limited_ok || status.is_server_error())
            .or(default_wait.filter(|_| is_refusal && !is_spent));
        let scope = SCOPES.into_iter().find(|(name, value, _)| fields.text(name) == Some(value));
        let is_host_wide = scope.map_or(!is_spent, |(.., is_host_wide)| is_host_wide);
        Self {
            status,
            is_cached,
            is_refusal,
            is_final: fields.text("x-should-retry") == Some("false"),
            limits,
            most_in_flight,
            retry_after,
            bucket,
            is_host_wide,
        }
    }

    /// Whether the request was refused, and may pass after a wait.
    pub(super) fn calls_for_retry(&self) -> bool {
        self.is_refusal && !self.is_final
    }

    /// Whether the request was refused under a limit of 0, which no wait would help with.
    pub(super) fn is_closed(&self) -> bool {
        let has_no_quota = self.most_in_flight == Some(0)
            || self.limits.iter().any(|limit| limit.capacity == Some(0));
        self.is_refusal && self.retry_after.is_none() && has_no_quota
    }
}

/// A response's headers, of which each reader ignores what is malformed.
struct Fields<'a> {
    headers: &'a HeaderMap,
    server_now: Micros,
}

impl<'a> Fields<'a> {
    fn new(headers: &'a HeaderMap, now: Micros) -> Self {
        let fields = Self { headers, server_now: now };
        // `Date` has whole seconds only, so our clock is the better one while the two agree.
        let disagrees = |date: &Micros| !(*date..date + SECOND).contains(&now);
        let date = fields.text("date").and_then(date).filter(disagrees);
        Self { server_now: date.unwrap_or(now), ..fields }
    }

    fn text(&self, name: &str) -> Option<&'a str> {
        self.headers.get(name)?.to_str().ok().map(str::trim)
    }

    fn until(&self, time: Micros) -> Micros {
        time.saturating_sub(self.server_now)
    }

    fn retry_after(&self) -> Option<Micros> {
        RETRY_AFTERS.into_iter().find_map(|(name, unit)| {
            let text = self.text(name)?;
            number(text).map(|count| times(count, unit)).or_else(|| Some(self.until(date(text)?)))
        })
    }

    /// The wait until a reset that is written as seconds, an epoch time, a date or `6m0s`.
    fn reset_in(&self, text: &str) -> Option<Micros> {
        match number(text) {
            Some(time) if time >= EPOCH_MILLISECONDS => Some(self.until(times(time, 1_000))),
            Some(time) if time >= EPOCH_SECONDS => Some(self.until(times(time, SECOND))),
            Some(delay) => Some(times(delay, SECOND)),
            None => date(text).map(|time| self.until(time)).or_else(|| duration(text)),
        }
    }

    fn families(&self, is_bucket: bool) -> impl Iterator<Item = Limit> {
        FAMILIES.iter().filter_map(move |family| {
            let text = |word| self.text(&family.pattern.replace('*', word));
            let count = |word| Some(number(text(word)?)? as u64);
            Some(Limit {
                left: count("remaining")?,
                capacity: count("limit"),
                reset_in: RESETS.into_iter().find_map(|word| self.reset_in(text(word)?)),
                name: family.pattern.into(),
                unit: family.unit,
                refill: if is_bucket { Refill::AtReset } else { family.refill },
            })
        })
    }

    /// An RFC 9651 field, whose lines are valid or invalid together.
    fn structured<T: FieldType>(&self, name: &str) -> Option<T> {
        let lines: Vec<_> = self.headers.get_all(name).iter().map(|line| line.as_bytes()).collect();
        Parser::new(&lines.join(&b',')).parse().ok()
    }

    fn items(&self, name: &str) -> Vec<Item> {
        let entries = self.structured::<List>(name).unwrap_or_default();
        entries.iter().filter_map(item).cloned().collect()
    }

    /// `RateLimit: limit=100, remaining=17, reset=42`
    fn draft_7(&self) -> Option<Limit> {
        let members: Dictionary = self.structured("ratelimit")?;
        let member = |name: &str| integer(&item(members.get(name)?)?.bare_item);
        Some(Limit {
            left: member("remaining")?,
            capacity: member("limit"),
            reset_in: member("reset").map(|seconds| times(seconds as f64, SECOND)),
            name: String::new(),
            unit: Unit::Calls,
            refill: Refill::AtReset,
        })
    }
}

/// An item of `RateLimit: "api";r=17;t=42`. What is left of a limit on calls in flight is out of
/// date on arrival, so only that limit's policy counts.
fn listed(item: &Item, policies: &[Item]) -> Option<Limit> {
    let name = text(&item.bare_item)?;
    let policy = policies
        .iter()
        .find(|policy| text(&policy.bare_item).is_some_and(|it| it.eq_ignore_ascii_case(name)));
    let (left, window) =
        IETF_PARAMETERS.into_iter().find(|(left, _)| item.params.contains_key(*left))?;
    let cost = parameter(item, "c")?;
    let unit = match policy.map_or("requests", unit) {
        "concurrent-requests" => return None,
        unit if unit == "requests" || cost.is_some() => Unit::Calls,
        _ => Unit::Volume,
    };
    // The next calls are taken to cost what this one did, and at least 1.
    let cost = cost.unwrap_or(1).max(1);
    Some(Limit {
        left: parameter(item, left)?? / cost,
        capacity: policy.and_then(|policy| Some(parameter(policy, "q")??.div_ceil(cost))),
        reset_in: parameter(item, window)?.map(|seconds| times(seconds as f64, SECOND)),
        name: name.into(),
        unit,
        refill: Refill::AtReset,
    })
}

fn unit(policy: &Item) -> &str {
    policy.params.get("qu").and_then(text).unwrap_or("requests")
}

/// `None` if the parameter is malformed, and `Some(None)` if it is absent.
fn parameter(item: &Item, name: &str) -> Option<Option<u64>> {
    item.params.get(name).map_or(Some(None), |value| integer(value).map(Some))
}

fn item(entry: &ListEntry) -> Option<&Item> {
    match entry {
        ListEntry::Item(item) => Some(item),
        ListEntry::InnerList(_) => None,
    }
}

fn integer(value: &BareItem) -> Option<u64> {
    i64::from(value.as_integer()?).try_into().ok()
}

fn text(value: &BareItem) -> Option<&str> {
    value.as_string().map(|text| text.as_str()).or(value.as_token().map(|token| token.as_str()))
}

/// A decimal number without a sign. Early drafts put parameters or policies after it.
fn number(text: &str) -> Option<f64> {
    let digits = text.split([';', ',']).next()?;
    digits.parse().ok().filter(|_| digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.')))
}

fn times(count: f64, unit: Micros) -> Micros {
    ((count * unit as f64).ceil() as Micros).min(MAX_TIME)
}

fn duration(text: &str) -> Option<Micros> {
    text.into_duration().ok().map(micros)
}

/// An HTTP date or an RFC 3339 time in UTC.
fn date(text: &str) -> Option<Micros> {
    let time = httpdate::parse_http_date(text).or_else(|_| humantime::parse_rfc3339(text)).ok()?;
    time.duration_since(SystemTime::UNIX_EPOCH).ok().map(micros)
}
