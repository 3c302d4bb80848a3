//! Instants and spans as whole microseconds, and spans as people type them.

use std::time::{Duration, SystemTime};

use crate::ConfigError;

/// Whole microseconds: since the Unix epoch for an instant, or the length of a span.
pub type Micros = u64;

pub(crate) const DAY: Micros = 86_400_000_000;

/// The latest instant a clock can report, in the year 2223. Any span added to it stays below
/// 2^53, so Lua and JavaScript hold every time exactly.
pub const MAX_TIME: Micros = 8_000_000_000_000_000;

/// A duration in whole microseconds, at most [`MAX_TIME`].
#[inline]
pub fn micros(duration: Duration) -> Micros {
    duration.as_micros().min(MAX_TIME.into()) as Micros
}

/// The instant `time`, counted from the Unix epoch.
#[inline]
pub fn system_time(time: Micros) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(time)
}

/// A span of time: a [`Duration`], or text such as `"90s"`, `"15 min"`, `"1h 30m"` or `"1 day"`.
pub trait IntoDuration {
    /// The span.
    ///
    /// # Errors
    ///
    /// Why the text names no span.
    fn into_duration(self) -> Result<Duration, String>;
}

impl IntoDuration for Duration {
    fn into_duration(self) -> Result<Duration, String> {
        Ok(self)
    }
}

impl IntoDuration for &str {
    fn into_duration(self) -> Result<Duration, String> {
        const ACCEPTED: &str =
            r#"write a number and a unit, such as "500ms", "90s", "15 min", "1h 30m" or "1 day""#;
        // A word is cut at its first digit, so "1h30M" yields both of its units.
        for unit in self.split(|c: char| !c.is_alphabetic()) {
            if unit == "M" {
                return Err(format!(
                    r#"{self:?} could mean minutes or months; write "min", or days such as "30d""#
                ));
            }
            let (period, days) = match unit.to_lowercase() {
                unit if unit.starts_with("month") => ("month", 30),
                unit if unit.starts_with('y') => ("year", 365),
                _ => continue,
            };
            return Err(format!(
                "{self:?} has no fixed length; in place of a window write `period = \"{period}\"`, \
                 with the feature `calendar`, or for a span that ignores the calendar \"{days}d\""
            ));
        }
        sum_of_terms(&self.trim().to_lowercase())
            .ok_or_else(|| format!("{self:?} is not a duration; {ACCEPTED}"))
    }
}

/// Adds the terms of "1h 30m" here, since `humantime` panics where its own sum overflows.
fn sum_of_terms(text: &str) -> Option<Duration> {
    let is_same_term = |a: &u8, b: &u8| !a.is_ascii_alphabetic() || b.is_ascii_alphabetic();
    let terms = text.as_bytes().chunk_by(is_same_term);
    let spans = terms.map(|term| humantime::parse_duration(str::from_utf8(term).ok()?).ok());
    spans.reduce(|sum, span| sum?.checked_add(span?))?
}

impl IntoDuration for &String {
    fn into_duration(self) -> Result<Duration, String> {
        self.as_str().into_duration()
    }
}

impl IntoDuration for String {
    fn into_duration(self) -> Result<Duration, String> {
        self.as_str().into_duration()
    }
}

/// Reads a span of 1 ms to 366 days, rounded up to a whole microsecond: a longer window or
/// penalty is the stricter one.
///
/// # Errors
///
/// The span is out of that range, or is text that names none. The error names `field`.
pub fn parse_window(field: &'static str, span: impl IntoDuration) -> Result<Micros, ConfigError> {
    let span = span.into_duration().map_err(|reason| ConfigError::new(field, reason))?;
    let rounded = micros(span.saturating_add(Duration::from_nanos(999)));
    if (1_000..=366 * DAY).contains(&rounded) {
        return Ok(rounded);
    }
    Err(ConfigError::new(field, format!("{span:?} is not from 1 ms to 366 days")))
}

/// Reads the window of `limit`. For one that is too short, the error gives the same rate in whole
/// milliseconds.
pub(crate) fn parse_rate(limit: u32, window: impl IntoDuration) -> Result<Micros, ConfigError> {
    const MILLISECOND: u128 = 1_000_000;
    let span = window.into_duration().map_err(|reason| ConfigError::new("window", reason))?;
    parse_window("window", span).map_err(|error| {
        let nanos = span.as_nanos();
        let mut factors = (1..=6).map(|zeros| 10_u32.pow(zeros));
        let factor = factors.find(|&factor| nanos * u128::from(factor) % MILLISECOND == 0);
        let same_rate = factor
            .filter(|_| (1..MILLISECOND).contains(&nanos))
            .and_then(|factor| Some((limit.checked_mul(factor)?, (span * factor).as_millis())));
        same_rate.map_or(error, |(limit, millis)| {
            let lines = format!(r#"`limit = {limit}` and `window = "{millis}ms"`"#);
            ConfigError::new(
                "window",
                format!("{span:?} is under 1 ms; for that rate write {lines}"),
            )
        })
    })
}
