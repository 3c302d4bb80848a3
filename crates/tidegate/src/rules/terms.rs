//! The numbers of a rule, a plan or an override.

use std::time::SystemTime;

use tidegate_core::{Algorithm, ConfigError, IntoDuration, Period, Quota, QuotaFields};

/// What a plan or an override changes. It takes the rest from its rule.
///
/// ```
/// use tidegate::{Rule, Terms};
///
/// let api = Rule::new(100, "1m")
///     .named_plan("pro", Terms::new().limit(5_000))
///     .named_plan("trial", Terms::new().limit(10).window("1h"))
///     .override_address("203.0.113.0/24", Terms::new().limit(0));
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Terms {
    pub(super) fields: QuotaFields,
    pub(super) until: Option<SystemTime>,
}

#[derive(Clone, Copy, PartialEq)]
enum Measure {
    Window,
    Period,
    InFlight,
}

impl Terms {
    /// Terms that change nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The limit. 0 refuses every request.
    pub fn limit(mut self, limit: u32) -> Self {
        self.fields.limit = Some(limit);
        self
    }

    /// The window.
    pub fn window(mut self, window: impl IntoDuration) -> Self {
        self.fields.window = Some(window.into_duration());
        self
    }

    /// The algorithm. With another than the rule's, the rule's capacity or burst does not apply.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.fields.algorithm = Some(algorithm);
        self
    }

    /// How much a token bucket holds.
    pub fn capacity(mut self, capacity: u32) -> Self {
        self.fields.capacity = Some(capacity);
        self
    }

    /// How many requests GCRA admits ahead of their turn.
    pub fn burst(mut self, burst: u32) -> Self {
        self.fields.burst = Some(burst);
        self
    }

    /// A period of the calendar, in place of a window.
    pub fn period(mut self, period: Period) -> Self {
        self.fields.period = Some(period);
        self
    }

    /// See [`Quota::time_zone`].
    pub fn time_zone(mut self, name: impl Into<String>) -> Self {
        self.fields.time_zone = Some(name.into());
        self
    }

    /// See [`Quota::anchor`].
    pub fn anchor(mut self, local_time: impl Into<String>) -> Self {
        self.fields.anchor = Some(local_time.into());
        self
    }

    /// A cap on requests in flight, in place of a limit and a window.
    pub fn in_flight(mut self, cap: u32) -> Self {
        self.fields.in_flight = Some(cap);
        self
    }

    /// See [`Quota::lease`].
    pub fn lease(mut self, lease: impl IntoDuration) -> Self {
        self.fields.lease = Some(lease.into_duration());
        self
    }

    /// When an override ends, on the limiter's clock. By default it does not.
    pub fn until(self, until: SystemTime) -> Self {
        Self { until: Some(until), ..self }
    }

    /// The quota under these terms, with what they leave out taken from `rule`. `None` is a limit of 0.
    pub(super) fn quota_over(&self, rule: &Self) -> Result<Option<Quota>, ConfigError> {
        let fields = inherit(&self.fields, &rule.fields);
        let is_closed = is_closed(&fields);
        Ok(Some(counted_quota(fields)?).filter(|_| !is_closed))
    }

    /// A rule's own quota. Under a limit of 0 it only names the algorithm and the window.
    pub(super) fn quota(&self) -> Result<Quota, ConfigError> {
        counted_quota(self.fields.clone())
    }
}

fn is_closed(fields: &QuotaFields) -> bool {
    fields.in_flight.or(fields.limit) == Some(0)
}

/// A limit of 0 has no quota, so it gets the one for a limit of 1.
fn counted_quota(mut fields: QuotaFields) -> Result<Quota, ConfigError> {
    if is_closed(&fields) {
        [fields.limit, fields.in_flight] =
            [fields.limit, fields.in_flight].map(|it| it.and(Some(1)));
        // A size that suits the usual limit may never fill at a limit of 1.
        (fields.capacity, fields.burst) = (None, None);
    }
    fields.quota()
}

/// What the fields count by, if they say.
fn measure(fields: &QuotaFields) -> Option<Measure> {
    let has_window = fields.window.is_some() || fields.algorithm.is_some();
    (fields.in_flight.map(|_| Measure::InFlight))
        .or(fields.period.map(|_| Measure::Period))
        .or(has_window.then_some(Measure::Window))
}

/// `own`, with what it leaves out taken from `rule`.
fn inherit(own: &QuotaFields, rule: &QuotaFields) -> QuotaFields {
    let counts_by = measure(own).or(measure(rule));
    if counts_by != measure(rule) {
        // Only a limit means the same under both.
        let limit = own.limit.or(rule.limit.filter(|_| own.in_flight.is_none()));
        return QuotaFields { limit, ..own.clone() };
    } else if counts_by == Some(Measure::InFlight) {
        // Under such a rule a limit is a cap.
        return QuotaFields {
            limit: own.in_flight.and(own.limit),
            in_flight: own.in_flight.or(own.limit).or(rule.in_flight),
            lease: own.lease.as_ref().or(rule.lease.as_ref()).cloned(),
            ..own.clone()
        };
    }
    let keeps_algorithm = own.algorithm.is_none() || own.algorithm == rule.algorithm;
    QuotaFields {
        limit: own.limit.or(rule.limit),
        window: own.window.as_ref().or(rule.window.as_ref()).cloned(),
        algorithm: own.algorithm.or(rule.algorithm),
        capacity: own.capacity.or(rule.capacity.filter(|_| keeps_algorithm)),
        burst: own.burst.or(rule.burst.filter(|_| keeps_algorithm)),
        from_first_use: own.from_first_use.or(rule.from_first_use.filter(|_| keeps_algorithm)),
        period: own.period.or(rule.period),
        time_zone: own.time_zone.as_ref().or(rule.time_zone.as_ref()).cloned(),
        anchor: own.anchor.as_ref().or(rule.anchor.as_ref()).cloned(),
        in_flight: None,
        lease: own.lease.clone(),
    }
}
