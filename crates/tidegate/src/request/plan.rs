//! The plan that a customer is on.

use std::sync::Arc;

use tidegate_core::{BillingDay, ConfigError};

/// A customer's plan, and the day on which their periods start. An authentication layer inserts it
/// as a request extension, and a direct call gives it to [`Query::plan`](crate::Query::plan).
///
/// It is cheap to clone, so build it once and keep it with the account.
///
/// ```
/// let mut request = http::Request::new(());
/// request.extensions_mut().insert(tidegate::Plan::new("pro"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    name: Arc<str>,
    day: BillingDay,
}

impl Plan {
    /// The plan of this name. A rule that has none such applies its own limit.
    pub fn new(name: impl AsRef<str>) -> Self {
        Self { name: name.as_ref().into(), day: BillingDay::default() }
    }

    /// A local date or date-time at which one of the customer's periods starts, such as `"2026-01-20"`.
    /// Only calendar rules read it; see [`Quota::anchor`](crate::Quota::anchor).
    ///
    /// # Errors
    ///
    /// The text is no local date or date-time from 1970 on, or the feature `calendar` is off.
    pub fn anchor(self, local_time: impl AsRef<str>) -> Result<Self, ConfigError> {
        Ok(Self { day: self.day.anchor(local_time.as_ref())?, ..self })
    }

    /// The customer's time zone, by its IANA name. Only calendar rules read it.
    ///
    /// # Errors
    ///
    /// No zone has this name, or the feature `calendar` is off.
    pub fn time_zone(self, name: impl AsRef<str>) -> Result<Self, ConfigError> {
        Ok(Self { day: self.day.time_zone(name.as_ref())?, ..self })
    }

    /// The plan's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    #[inline]
    pub(crate) fn billing_day(&self) -> BillingDay {
        self.day
    }
}

/// A name is the plan of that name.
impl<Name: AsRef<str>> From<Name> for Plan {
    fn from(name: Name) -> Self {
        Self::new(name)
    }
}

impl From<&Plan> for Plan {
    fn from(plan: &Plan) -> Self {
        plan.clone()
    }
}
