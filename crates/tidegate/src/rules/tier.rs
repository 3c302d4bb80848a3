//! The terms of a rule, a plan or an override, validated and ready to stack.

use std::{sync::Arc, time::UNIX_EPOCH};

use tidegate_core::{BillingDay, ConfigError, Micros, Quota, QuotaFields, micros};

use super::terms::Terms;

/// A gRPC message travels in a header, at up to three times this size.
const LONGEST_MESSAGE: usize = 1_024;

/// What a limit lets through.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Counted,
    /// A limit of 0.
    Closed,
    Unlimited,
}

#[derive(PartialEq)]
pub(crate) struct Tier {
    pub(super) day: BillingDay,
    /// `None` if the tier names no limit.
    pub(super) access: Option<Access>,
    /// The quota over the rule's own terms. Where nothing is counted, it only names a counter.
    pub(crate) quota: Quota,
    pub(super) message: Option<Arc<str>>,
    pub(super) until: Micros,
}

impl Tier {
    /// `terms`, which must make a quota over one of `below`. The rule's own fields come first there.
    /// Gives what they name too, but for their billing day.
    pub(super) fn new(
        terms: &Terms,
        below: &[QuotaFields],
    ) -> Result<(Self, QuotaFields), ConfigError> {
        let Terms { fields, is_unlimited, message, until } = terms;
        if message.as_ref().is_some_and(|message| message.len() > LONGEST_MESSAGE) {
            return Err(ConfigError::new(
                "message",
                format!("must be at most {LONGEST_MESSAGE} bytes"),
            ));
        }
        let mut fields = fields.clone();
        let access = match fields.in_flight.or(fields.limit) {
            _ if *is_unlimited => Some(Access::Unlimited),
            limit if limit == Some(0) || fields.capacity == Some(0) => Some(Access::Closed),
            limit => limit.map(|_| Access::Counted),
        };
        fields.capacity = fields.capacity.filter(|&capacity| capacity > 0);
        let quotas = below.iter().map(|below| counted_quota(inherit(&fields, below)));
        let quota = quotas.reduce(|first, next| first.or_else(|error| next.or(Err(error))));
        let (quota, mut day) = (quota.expect("the rule is below")?, BillingDay::default());
        day = fields.time_zone.take().map_or(Ok(day), |zone| day.time_zone(&zone))?;
        day = fields.anchor.take().map_or(Ok(day), |anchor| day.anchor(&anchor))?;
        let until = until
            .map_or(Micros::MAX, |it| micros(it.duration_since(UNIX_EPOCH).unwrap_or_default()));
        Ok((
            Self { day, access, quota, message: message.as_deref().map(Into::into), until },
            fields,
        ))
    }

    /// The quota of an override that has `named`, over `below` and with no billing day. What cannot
    /// apply there, such as a bucket's capacity over a window, is left out.
    pub(super) fn over(&self, named: &QuotaFields, below: &QuotaFields) -> Quota {
        let rate_over_below = || inherit(&rate(named.clone()), below);
        counted_quota(inherit(named, below))
            .or_else(|_| counted_quota(rate_over_below()))
            // The algorithm below cannot count that rate, as when a sliding log would be too long.
            .or_else(|_| counted_quota(rate(rate_over_below())))
            .unwrap_or(self.quota)
    }
}

/// `fields` without the algorithm and its settings.
fn rate(QuotaFields { limit, window, period, in_flight, .. }: QuotaFields) -> QuotaFields {
    QuotaFields { limit, window, period, in_flight, ..QuotaFields::default() }
}

/// A limit of 0 has no quota, so it gets the one for a limit of 1.
fn counted_quota(mut fields: QuotaFields) -> Result<Quota, ConfigError> {
    if fields.in_flight.or(fields.limit) == Some(0) {
        [fields.limit, fields.in_flight] =
            [fields.limit, fields.in_flight].map(|it| it.and(Some(1)));
        // A size that suits the usual limit may never fill at a limit of 1.
        (fields.capacity, fields.burst) = (None, None);
    }
    fields.quota()
}

#[derive(Clone, Copy, PartialEq)]
enum Measure {
    Window,
    Period,
    InFlight,
}

/// What the fields count by, if they say.
fn measure(fields: &QuotaFields) -> Option<Measure> {
    let has_window = fields.window.is_some() || fields.algorithm.is_some();
    (fields.in_flight.map(|_| Measure::InFlight))
        .or(fields.period.map(|_| Measure::Period))
        .or(has_window.then_some(Measure::Window))
}

/// `own`, with what it leaves out taken from `below`.
pub(super) fn inherit(own: &QuotaFields, below: &QuotaFields) -> QuotaFields {
    let counts_by = measure(own).or(measure(below));
    if counts_by != measure(below) {
        // Only a limit means the same under both.
        let limit = own.limit.or(below.limit.filter(|_| own.in_flight.is_none()));
        return QuotaFields { limit, ..own.clone() };
    } else if counts_by == Some(Measure::InFlight) {
        // Under such a rule a limit is a cap.
        return QuotaFields {
            limit: own.in_flight.and(own.limit),
            in_flight: own.in_flight.or(own.limit).or(below.in_flight),
            lease: own.lease.as_ref().or(below.lease.as_ref()).cloned(),
            ..own.clone()
        };
    }
    let keeps_algorithm = own.algorithm.is_none() || own.algorithm == below.algorithm;
    QuotaFields {
        limit: own.limit.or(below.limit),
        window: own.window.as_ref().or(below.window.as_ref()).cloned(),
        algorithm: own.algorithm.or(below.algorithm),
        capacity: own.capacity.or(below.capacity.filter(|_| keeps_algorithm)),
        burst: own.burst.or(below.burst.filter(|_| keeps_algorithm)),
        from_first_use: own.from_first_use.or(below.from_first_use.filter(|_| keeps_algorithm)),
        period: own.period.or(below.period),
        time_zone: own.time_zone.as_ref().or(below.time_zone.as_ref()).cloned(),
        anchor: own.anchor.as_ref().or(below.anchor.as_ref()).cloned(),
        in_flight: None,
        lease: own.lease.clone(),
    }
}
