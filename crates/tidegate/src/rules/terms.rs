//! The numbers of a rule, a plan or an override.

use std::time::SystemTime;

#[cfg(doc)]
use tidegate_core::Quota;
use tidegate_core::{Algorithm, IntoDuration, Period, QuotaFields};

/// What a plan or an override changes. Terms stack, and each changes only what it names. From the
/// bottom: the rule, its named plan, the customer's billing day, a quota from code, an override.
///
/// ```
/// use tidegate::{Rule, Terms};
///
/// let api = Rule::new(100, "1m")
///     .named_plan("pro", Terms::new().limit(5_000))
///     .named_plan("trial", Terms::new().limit(10).window("1h"))
///     .override_address("203.0.113.0/24", Terms::new().limit(0));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Terms {
    pub(super) fields: QuotaFields,
    pub(super) is_unlimited: bool,
    pub(super) message: Option<String>,
    pub(super) until: Option<SystemTime>,
}

impl Terms {
    /// Terms that change nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The limit. 0 refuses every request.
    pub fn limit(mut self, limit: u32) -> Self {
        (self.fields.limit, self.is_unlimited) = (Some(limit), false);
        self
    }

    /// No limit: the key is exempt from the rule, and nothing is counted.
    pub fn unlimited(mut self) -> Self {
        (self.fields.limit, self.is_unlimited) = (None, true);
        self
    }

    /// What a refusal says, in place of the rule's message.
    pub fn message(self, message: impl Into<String>) -> Self {
        Self { message: Some(message.into()), ..self }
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

    /// How much a token bucket holds. 0 refuses every request.
    pub fn capacity(mut self, capacity: u32) -> Self {
        self.fields.capacity = Some(capacity);
        self
    }

    /// How many requests GCRA admits ahead of their turn.
    pub fn burst(mut self, burst: u32) -> Self {
        self.fields.burst = Some(burst);
        self
    }

    /// Whether a fixed window opens at a key's first charge; see [`Quota::from_first_use`].
    pub fn from_first_use(mut self, from_first_use: bool) -> Self {
        self.fields.from_first_use = Some(from_first_use);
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
}
