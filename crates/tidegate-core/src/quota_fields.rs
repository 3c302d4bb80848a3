//! A quota as people write it: in a rule, a plan, an override or their own configuration.

use std::time::Duration;

use serde::{Deserialize, Deserializer, de::Error};

use crate::{
    Algorithm, ConfigError, IntoDuration, Period, Quota,
    value::{Fields, Read, deserialize_table, flag, local_time, number, one_of, span, text},
};

/// The fields that were written, not yet checked. A span that did not parse holds the reason.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "each is the field of that name in the rules file")]
pub struct QuotaFields {
    pub limit: Option<u32>,
    pub window: Option<Result<Duration, String>>,
    pub algorithm: Option<Algorithm>,
    pub capacity: Option<u32>,
    pub burst: Option<u32>,
    pub from_first_use: Option<bool>,
    pub period: Option<Period>,
    pub time_zone: Option<String>,
    pub anchor: Option<String>,
    pub in_flight: Option<u32>,
    pub lease: Option<Result<Duration, String>>,
}

impl QuotaFields {
    /// The fields' names.
    pub const NAMES: &[&str] = &[
        "limit",
        "window",
        "algorithm",
        "capacity",
        "burst",
        "from_first_use",
        "period",
        "time_zone",
        "anchor",
        "in_flight",
        "lease",
    ];

    /// The fields that would make `quota`, but for its anchor and zone.
    pub fn of(quota: &Quota) -> Self {
        let (limit, algorithm, capacity) =
            (Some(quota.limit()), quota.algorithm(), quota.max_cost());
        if let Some(lease) = quota.lease_micros() {
            return Self {
                in_flight: limit,
                lease: Some(Ok(Duration::from_micros(lease))),
                ..Self::default()
            };
        } else if let period @ Some(_) = quota.period() {
            return Self { limit, period, ..Self::default() };
        }
        Self {
            limit,
            window: Some(Ok(quota.window())),
            algorithm: Some(algorithm),
            capacity: (algorithm == Algorithm::TokenBucket && Some(capacity) != limit)
                .then_some(capacity),
            burst: (algorithm == Algorithm::Gcra).then_some(capacity - 1),
            from_first_use: quota.is_from_first_use().then_some(true),
            ..Self::default()
        }
    }

    /// Takes these fields out of `fields`.
    ///
    /// # Errors
    ///
    /// A value has the wrong type.
    pub fn take_from(fields: &mut Fields) -> Result<Self, ConfigError> {
        let algorithms = Algorithm::ALL.map(|algorithm| (algorithm.name(), algorithm));
        Ok(Self {
            limit: fields.take("limit", number)?,
            window: fields.take("window", span)?.map(IntoDuration::into_duration),
            algorithm: fields.take("algorithm", one_of(&algorithms))?,
            capacity: fields.take("capacity", number)?,
            burst: fields.take("burst", number)?,
            from_first_use: fields.take("from_first_use", flag)?,
            period: fields.take("period", period)?,
            time_zone: fields.take("time_zone", text)?,
            anchor: fields.take("anchor", local_time)?,
            in_flight: fields.take("in_flight", number)?,
            lease: fields.take("lease", span)?.map(IntoDuration::into_duration),
        })
    }

    /// The quota that the fields describe.
    ///
    /// # Errors
    ///
    /// A field is missing, is out of range, or does not go with another.
    pub fn quota(&self) -> Result<Quota, ConfigError> {
        let missing = |field: &str, example: &str| {
            ConfigError::new(field, format!("is missing; write for example {field} = {example}"))
        };
        let span = |field: &str, span: &Result<Duration, String>| {
            span.as_ref().copied().map_err(|reason| ConfigError::new(field, reason))
        };
        let limit = || self.limit.ok_or_else(|| missing("limit", "100"));
        let mut quota = if let Some(cap) = self.in_flight {
            self.refuse_beside("in_flight", &["limit", "window", "algorithm", "period"])?;
            Quota::in_flight(cap)?
        } else if let Some(period) = self.period {
            self.refuse_beside("period", &["window", "algorithm"])?;
            Quota::calendar(limit()?, period)?
        } else {
            let limit = limit()?;
            let window = self.window.as_ref().ok_or_else(|| missing("window", r#""1m""#))?;
            let window = span("window", window)?;
            match self.algorithm {
                Some(algorithm) => Quota::of(algorithm, limit, window)?,
                None => Quota::new(limit, window)?,
            }
        };
        if let Some(zone) = &self.time_zone {
            quota = quota.time_zone(zone)?;
        }
        if let Some(anchor) = &self.anchor {
            quota = quota.anchor(anchor)?;
        }
        if let Some(lease) = &self.lease {
            quota = quota.lease(span("lease", lease)?)?;
        }
        if self.from_first_use == Some(true) {
            quota = quota.from_first_use()?;
        }
        if let Some(capacity) = self.capacity {
            quota = quota.capacity(capacity)?;
        }
        if let Some(burst) = self.burst {
            quota = quota.burst(burst)?;
        }
        Ok(quota)
    }

    /// Fails if one of `others` is set, since `field` takes their place.
    fn refuse_beside(&self, field: &str, others: &[&str]) -> Result<(), ConfigError> {
        let set = [
            ("limit", self.limit.is_some()),
            ("window", self.window.is_some()),
            ("algorithm", self.algorithm.is_some()),
            ("period", self.period.is_some()),
        ];
        match set.into_iter().find(|(name, is_set)| *is_set && others.contains(name)) {
            Some((name, _)) => Err(ConfigError::new(name, format!("`{field}` takes its place"))),
            None => Ok(()),
        }
    }
}

/// Other limiters call the time between two requests a period.
fn period(value: toml::Value) -> Read<Period> {
    if let Some(span) = value.as_str().filter(|text| text.into_duration().is_ok()) {
        return Err(format!(
            "{span:?} is a span, and not a day, week, month or year; write `window = {span:?}`"
        ));
    }
    one_of(&Period::ALL.map(|period| (period.name(), period)))(value)
}

/// Reads the fields that a rule has for its quota, such as `{ limit = 100, window = "1m" }`.
impl<'de> Deserialize<'de> for Quota {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = Fields::new(deserialize_table(deserializer)?, QuotaFields::NAMES);
        let quota = fields.and_then(|mut fields| QuotaFields::take_from(&mut fields)?.quota());
        quota.map_err(D::Error::custom)
    }
}
