//! When one customer's periods start.

use super::{UTC, zones};
use crate::{Algorithm, ConfigError, Micros, Quota};

/// An anchor and a time zone, each optional and already parsed, to set on any calendar quota.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BillingDay {
    anchor: Option<Micros>,
    zone: Option<u32>,
}

impl BillingDay {
    /// See [`Quota::anchor`].
    ///
    /// # Errors
    ///
    /// The text is no local date or date-time from 1970 on, or the feature `calendar` is off.
    pub fn anchor(self, local_time: &str) -> Result<Self, ConfigError> {
        let anchor = zones::parse_anchor(local_time);
        let anchor = anchor.map_err(|reason| ConfigError::new("anchor", reason))?;
        Ok(Self { anchor: Some(anchor), ..self })
    }

    /// See [`Quota::time_zone`].
    ///
    /// # Errors
    ///
    /// No zone has this name, or the feature `calendar` is off.
    pub fn time_zone(self, name: &str) -> Result<Self, ConfigError> {
        let zone = zones::find(name).map_err(|reason| ConfigError::new("time_zone", reason))?;
        Ok(Self { zone: Some(zone), ..self })
    }

    /// These settings, with what they leave out taken from `below`.
    #[inline]
    #[must_use]
    pub fn or(self, below: Self) -> Self {
        Self { anchor: self.anchor.or(below.anchor), zone: self.zone.or(below.zone) }
    }
}

impl Quota {
    /// A calendar quota's own anchor and zone.
    #[doc(hidden)]
    #[inline]
    pub fn billing_day(&self) -> Option<BillingDay> {
        let day = BillingDay { anchor: Some(self.span), zone: Some(self.span_extra) };
        (self.algorithm == Algorithm::Calendar).then_some(day)
    }

    /// What a calendar quota has in place of the default anchor and zone.
    #[doc(hidden)]
    pub fn named_billing_day(&self) -> BillingDay {
        let Some(period) = self.period() else { return BillingDay::default() };
        BillingDay {
            anchor: Some(self.span).filter(|&anchor| anchor != period.default_anchor()),
            zone: Some(self.span_extra).filter(|&zone| Ok(zone) != *UTC),
        }
    }

    /// A calendar quota with what `day` names in place of its own. Any other quota is unchanged.
    #[doc(hidden)]
    #[inline]
    pub fn on_billing_day(self, day: &BillingDay) -> Self {
        if self.algorithm != Algorithm::Calendar {
            return self;
        }
        let span = day.anchor.unwrap_or(self.span);
        Self { span, span_extra: day.zone.unwrap_or(self.span_extra), ..self }
    }
}
