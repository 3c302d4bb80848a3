//! Quotas that count by the calendar: fixed windows whose edges a time zone and an anchor decide.

mod billing_day;
#[cfg_attr(not(feature = "calendar"), path = "no_zones.rs")]
mod zones;

use std::{cell::RefCell, sync::LazyLock, time::Duration};

pub use billing_day::BillingDay;

use crate::{Algorithm, ConfigError, Micros, Quota, time::DAY};

/// Each thread remembers the current period of up to this many schedules, in 48 KiB.
const REMEMBERED_SCHEDULES: usize = 1 << 10;

/// Looked up once, since an override or a closure may make a calendar quota for each request.
static UTC: LazyLock<Result<u32, String>> = LazyLock::new(|| zones::find("UTC"));

/// How often a calendar quota starts afresh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Period {
    /// Each day, by default at midnight.
    Day,
    /// Each week, by default on Monday.
    Week,
    /// Each month, by default on the 1st.
    Month,
    /// Each year, by default on 1 January.
    Year,
}

impl Period {
    /// Every period.
    pub const ALL: [Self; 4] = [Self::Day, Self::Week, Self::Month, Self::Year];

    /// The name used in the rules file.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
            Self::Year => "year",
        }
    }

    const fn default_anchor(self) -> Micros {
        // 5 January 1970 was a Monday.
        if matches!(self, Self::Week) { 4 * DAY } else { 0 }
    }

    /// The window that stands for the period, in a counter's name among other places.
    const fn usual_length(self) -> Micros {
        match self {
            Self::Day => DAY,
            Self::Week => 7 * DAY,
            Self::Month => 30 * DAY,
            Self::Year => 365 * DAY,
        }
    }
}

/// When a calendar quota's periods start.
#[derive(Clone, Copy, PartialEq)]
struct Schedule {
    period: Period,
    /// The zone's number in this build's database.
    zone: u32,
    /// A local date and time, counted from the local 1970-01-01T00:00.
    anchor: Micros,
}

/// The start and the end of one period, and the end of the next.
type Edges = [Micros; 3];

impl Quota {
    /// `limit` in each day, week, month or year, in UTC. It counts as a fixed window does.
    ///
    /// ```
    /// # #[cfg(feature = "calendar")] {
    /// # use tidegate_core::{Period, Quota};
    /// let monthly = Quota::calendar(100_000, Period::Month)?;
    /// let from_billing_day = monthly.time_zone("Europe/Berlin")?.anchor("2026-01-31")?;
    /// # }
    /// # Ok::<(), tidegate_core::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The limit is 0, or the feature `calendar` is off.
    pub fn calendar(limit: u32, period: Period) -> Result<Self, ConfigError> {
        let zone = UTC.clone().map_err(|reason| ConfigError::new("period", reason))?;
        let anchor = period.default_anchor();
        let window = Self::fixed_window(limit, Duration::from_micros(period.usual_length()))?;
        Ok(Self { algorithm: Algorithm::Calendar, span: anchor, span_extra: zone, ..window })
    }

    /// Sets a calendar quota's time zone, by its IANA name. The database is built in, so that
    /// servers of one build agree whatever their systems have.
    ///
    /// # Errors
    ///
    /// No zone has this name, or this is no calendar quota.
    pub fn time_zone(self, name: &str) -> Result<Self, ConfigError> {
        self.require_period("time_zone")?;
        Ok(self.on_billing_day(&BillingDay::default().time_zone(name)?))
    }

    /// Sets a local date or date-time at which a period starts, such as `"2026-01-31"` or
    /// `"2026-01-31T09:00:00"`.
    ///
    /// Each other period starts a whole number of periods before or after it, so the 31st falls on
    /// 28 February and returns to 31 March, and 29 February is the 28th in a common year. A local
    /// time that is skipped moves forward, and one that is repeated means its first.
    ///
    /// # Errors
    ///
    /// The text is no local date or date-time from 1970 on, or this is no calendar quota.
    pub fn anchor(self, local_time: &str) -> Result<Self, ConfigError> {
        self.require_period("anchor")?;
        Ok(self.on_billing_day(&BillingDay::default().anchor(local_time)?))
    }

    /// The period of a calendar quota.
    pub fn period(&self) -> Option<Period> {
        let is_own = |period: &Period| period.usual_length() == self.window_micros();
        Period::ALL.into_iter().find(is_own).filter(|_| self.algorithm == Algorithm::Calendar)
    }

    /// What [`Quota::time_zone`] and [`Quota::anchor`] take to make this calendar quota again.
    #[doc(hidden)]
    pub fn zone_and_anchor(&self) -> Option<(String, String)> {
        self.schedule().map(zones::describe)
    }

    /// For a calendar quota: the start and the end of the period that holds `now`, and the end of
    /// the next. A store whose clock differs by less than a period finds its own among them.
    pub fn period_edges(&self, now: Micros) -> Option<[Micros; 3]> {
        thread_local! {
            static REMEMBERED: RefCell<Vec<Option<(Schedule, Edges)>>> =
                RefCell::new(vec![None; REMEMBERED_SCHEDULES]);
        }
        let schedule = self.schedule()?;
        let bits = schedule.anchor ^ u64::from(schedule.zone) << 2 ^ schedule.period as u64;
        // Fibonacci hashing: the product's top bits depend on all of its factor's.
        let place = bits.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - REMEMBERED_SCHEDULES.ilog2());
        let recalled = REMEMBERED.try_with(|remembered| {
            let entry = &mut remembered.borrow_mut()[place as usize];
            match *entry {
                Some((known, edges))
                    if known == schedule && (edges[0]..edges[1]).contains(&now) =>
                {
                    edges
                }
                _ => entry.insert((schedule, zones::edges(schedule, now))).1,
            }
        });
        // A thread that is ending has no memory of its own.
        Some(recalled.unwrap_or_else(|_| zones::edges(schedule, now)))
    }

    fn schedule(&self) -> Option<Schedule> {
        Some(Schedule { period: self.period()?, zone: self.span_extra, anchor: self.span })
    }

    fn require_period(&self, field: &str) -> Result<Period, ConfigError> {
        self.period().ok_or_else(|| ConfigError::new(field, "only a quota with a `period` has one"))
    }
}
