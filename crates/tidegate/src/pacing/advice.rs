//! What a response says about a host's limit.

use std::time::SystemTime;

use http::{
    HeaderMap, HeaderName, Response, StatusCode,
    header::{DATE, RETRY_AFTER},
};
use tidegate_core::{MAX_TIME, Micros, micros};

use crate::http::headers::{RATELIMIT, REMAINING, RESET, X_REMAINING, X_RESET};

const SECOND: Micros = 1_000_000;
/// A reset above this is an epoch time in seconds, not a delay of 30 years.
const EPOCH_SECONDS: f64 = 1e9;
const EPOCH_MILLISECONDS: f64 = 1e12;

pub(super) struct Advice {
    /// What is left under the tightest limit, and the wait until there is more.
    pub(super) quota: Option<(u64, Option<Micros>)>,
    /// The `Retry-After` of a 429 or a 503.
    pub(super) retry_after: Option<Micros>,
    pub(super) is_refusal: bool,
}

impl Advice {
    pub(super) fn of<B>(response: &Response<B>, now: Micros) -> Self {
        let headers = response.headers();
        // `Date` has whole seconds only, so it is used just where our clock is clearly off.
        let server_now =
            text(headers, &DATE).and_then(date).filter(|at| at.abs_diff(now) > 2 * SECOND);
        let until = |at: Micros| at.saturating_sub(server_now.unwrap_or(now));

        let reset = |name: &HeaderName| match number(text(headers, name)?)? {
            at if at >= EPOCH_MILLISECONDS => Some(until(seconds(at / 1e3))),
            at if at >= EPOCH_SECONDS => Some(until(seconds(at))),
            delay => Some(seconds(delay)),
        };
        let separate = [(X_REMAINING, X_RESET), (REMAINING, RESET)]
            .into_iter()
            .filter_map(|(left, more)| Some((number(text(headers, &left)?)? as u64, reset(&more))));
        let tightest = |&(left, wait): &(u64, Option<Micros>)| (left, std::cmp::Reverse(wait));

        let is_refusal = response.status() == StatusCode::TOO_MANY_REQUESTS;
        let retry_after = text(headers, &RETRY_AFTER)
            .filter(|_| is_refusal || response.status() == StatusCode::SERVICE_UNAVAILABLE)
            .and_then(|value| number(value).map(seconds).or_else(|| date(value).map(until)));
        Self { quota: separate.chain(ietf(headers)).min_by_key(tightest), retry_after, is_refusal }
    }
}

fn ietf(headers: &HeaderMap) -> impl Iterator<Item = (u64, Option<Micros>)> {
    let lines = headers.get_all(RATELIMIT).into_iter();
    let lists =
        lines.filter_map(|line| sfv::Parser::new(line.as_bytes()).parse::<sfv::List>().ok());
    lists.flatten().filter_map(|entry| {
        let sfv::ListEntry::Item(item) = entry else { return None };
        let parameter =
            |name: &str| u64::try_from(i64::from(item.params.get(name)?.as_integer()?)).ok();
        Some((parameter("r")?, parameter("t").map(|delay| seconds(delay as f64))))
    })
}

fn text<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}

fn number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
}

fn seconds(seconds: f64) -> Micros {
    ((seconds * 1e6).ceil() as Micros).min(MAX_TIME)
}

fn date(text: &str) -> Option<Micros> {
    httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::UNIX_EPOCH).ok().map(micros)
}
