//! A quota from any format that serde reads.

use std::time::Duration;

use serde::{Deserialize, Deserializer, de::Error};

use crate::{Algorithm, ConfigError, IntoDuration, Period, Quota, QuotaFields};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    limit: Option<OrText<u32>>,
    window: Option<OrText<Duration>>,
    algorithm: Option<String>,
    capacity: Option<OrText<u32>>,
    burst: Option<OrText<u32>>,
    period: Option<String>,
    time_zone: Option<String>,
    anchor: Option<String>,
    in_flight: Option<OrText<u32>>,
    lease: Option<OrText<Duration>>,
}

/// The environment gives every value as text.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a whole number, or a duration such as \"90s\"")]
enum OrText<T> {
    Value(T),
    Text(String),
}

fn number(field: &str, value: Option<OrText<u32>>) -> Result<Option<u32>, ConfigError> {
    let read = |value| match value {
        OrText::Value(number) => Ok(number),
        OrText::Text(text) => {
            text.trim().replace('_', "").parse().map_err(|error| ConfigError::new(field, error))
        }
    };
    value.map(read).transpose()
}

fn span(value: OrText<Duration>) -> Result<Duration, String> {
    match value {
        OrText::Value(span) => Ok(span),
        OrText::Text(text) => text.into_duration(),
    }
}

fn one_of<T: Copy>(
    field: &str,
    word: Option<String>,
    all: &[T],
    name: fn(T) -> &'static str,
) -> Result<Option<T>, ConfigError> {
    let Some(word) = word else { return Ok(None) };
    let dashed = word.trim().replace(['_', ' '], "-");
    let found = all.iter().copied().find(|&it| name(it).eq_ignore_ascii_case(&dashed));
    found.map(Some).ok_or_else(|| {
        let names = Vec::from_iter(all.iter().copied().map(name)).join(", ");
        ConfigError::new(field, format!("{word:?} is not one of {names}"))
    })
}

impl Written {
    fn quota(self) -> Result<Quota, ConfigError> {
        let fields = QuotaFields {
            limit: number("limit", self.limit)?,
            window: self.window.map(span),
            algorithm: one_of("algorithm", self.algorithm, &Algorithm::ALL, Algorithm::name)?,
            capacity: number("capacity", self.capacity)?,
            burst: number("burst", self.burst)?,
            period: one_of("period", self.period, &Period::ALL, Period::name)?,
            time_zone: self.time_zone,
            anchor: self.anchor,
            in_flight: number("in_flight", self.in_flight)?,
            lease: self.lease.map(span),
        };
        fields.quota()
    }
}

/// Reads the fields that a rule has for its quota, such as `{ limit = 100, window = "1m" }`.
impl<'de> Deserialize<'de> for Quota {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Written::deserialize(deserializer)?.quota().map_err(D::Error::custom)
    }
}
