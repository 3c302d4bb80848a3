//! How much may be spent, over what time, counted how.

use std::{
    fmt,
    num::{NonZeroU32, NonZeroU64},
    time::Duration,
};

use crate::{
    Algorithm, CheckError, ConfigError, IntoDuration, Micros,
    algorithm::{MAX_DRAIN, MAX_LOG_LEN},
    time::parse_rate,
};

/// Above this limit the default algorithm weighs two counters instead of logging each hit.
/// Weighting is too coarse below it: it refuses half the calls of a client that keeps to 1 or 2 a
/// minute.
const LARGEST_DEFAULT_LOG: u32 = 20;

/// A validated limit, window and algorithm.
///
/// A limit runs from 1 to `u32::MAX` (10,000 for a sliding log) and a window from 1 ms to 366
/// days. A bucket must fill within 10 years.
///
/// ```
/// # use tidegate_core::Quota;
/// let steady = Quota::gcra(5, "1s")?.burst(2)?; // one each 200 ms, three at once
/// assert_eq!(steady.max_cost(), 3);
/// assert!(Quota::per_minute(0).is_err());
/// # Ok::<(), tidegate_core::ConfigError>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Quota {
    pub(crate) algorithm: Algorithm,
    pub(crate) limit: NonZeroU32,
    pub(crate) capacity: u32,
    pub(crate) window: NonZeroU64,
    /// Two numbers whose meaning depends on the algorithm, since a quota is copied with each request:
    ///
    /// | Algorithm | `span` | `span_extra` |
    /// |---|---|---|
    /// | token bucket, GCRA | window/limit, which spares most charges a division | its remainder |
    /// | calendar | the anchor | the zone's number |
    /// | in flight, lease | the lease | 0 |
    pub(crate) span: Micros,
    pub(crate) span_extra: u32,
    /// Whether a fixed window opens at a key's first charge.
    pub(crate) from_first_use: bool,
}

const _: () = assert!(size_of::<Quota>() == 32);

impl Quota {
    /// A constant that holds the place of a real quota.
    #[doc(hidden)]
    pub const PLACEHOLDER: Self = Self {
        algorithm: Algorithm::FixedWindow,
        limit: NonZeroU32::MIN,
        capacity: 1,
        window: NonZeroU64::MIN,
        span: 0,
        span_extra: 0,
        from_first_use: false,
    };

    /// `limit` in a window that slides: a sliding log up to a limit of 20, a sliding window above.
    ///
    /// # Errors
    ///
    /// The limit or the window is out of the range that [`Quota`] gives.
    pub fn new(limit: u32, window: impl IntoDuration) -> Result<Self, ConfigError> {
        if limit <= LARGEST_DEFAULT_LOG {
            Self::sliding_log(limit, window)
        } else {
            Self::sliding_window(limit, window)
        }
    }

    /// [`Quota::new`] with a window of one second.
    ///
    /// # Errors
    ///
    /// The limit is 0.
    pub fn per_second(limit: u32) -> Result<Self, ConfigError> {
        Self::new(limit, Duration::from_secs(1))
    }

    /// [`Quota::new`] with a window of one minute.
    ///
    /// # Errors
    ///
    /// The limit is 0.
    pub fn per_minute(limit: u32) -> Result<Self, ConfigError> {
        Self::new(limit, Duration::from_secs(60))
    }

    /// [`Quota::new`] with a window of one hour.
    ///
    /// # Errors
    ///
    /// The limit is 0.
    pub fn per_hour(limit: u32) -> Result<Self, ConfigError> {
        Self::new(limit, Duration::from_secs(3_600))
    }

    /// `limit` in each window of the clock; see [`Algorithm::FixedWindow`].
    ///
    /// # Errors
    ///
    /// The limit or the window is out of the range that [`Quota`] gives.
    pub fn fixed_window(limit: u32, window: impl IntoDuration) -> Result<Self, ConfigError> {
        Self::of(Algorithm::FixedWindow, limit, window)
    }

    /// About `limit` in any window, from two counters; see [`Algorithm::SlidingWindow`].
    ///
    /// # Errors
    ///
    /// The limit or the window is out of the range that [`Quota`] gives.
    pub fn sliding_window(limit: u32, window: impl IntoDuration) -> Result<Self, ConfigError> {
        Self::of(Algorithm::SlidingWindow, limit, window)
    }

    /// At most `limit` in any window; see [`Algorithm::SlidingLog`].
    ///
    /// # Errors
    ///
    /// The limit or the window is out of the range that [`Quota`] gives.
    pub fn sliding_log(limit: u32, window: impl IntoDuration) -> Result<Self, ConfigError> {
        Self::of(Algorithm::SlidingLog, limit, window)
    }

    /// A bucket that holds `limit` and refills once a window; see [`Quota::capacity`].
    ///
    /// # Errors
    ///
    /// The limit or the window is out of the range that [`Quota`] gives.
    pub fn token_bucket(limit: u32, window: impl IntoDuration) -> Result<Self, ConfigError> {
        Self::of(Algorithm::TokenBucket, limit, window)
    }

    /// `limit` a window, evenly spaced; see [`Quota::burst`].
    ///
    /// # Errors
    ///
    /// The limit or the window is out of the range that [`Quota`] gives.
    pub fn gcra(limit: u32, window: impl IntoDuration) -> Result<Self, ConfigError> {
        Self::of(Algorithm::Gcra, limit, window)
    }

    /// A quota whose algorithm, one of [`Algorithm::ALL`], is chosen at run time.
    ///
    /// # Errors
    ///
    /// The limit or the window is out of the range that [`Quota`] gives, or the algorithm takes no
    /// window.
    pub fn of(
        algorithm: Algorithm,
        limit: u32,
        window: impl IntoDuration,
    ) -> Result<Self, ConfigError> {
        if !Algorithm::ALL.contains(&algorithm) {
            return Err(ConfigError::new("algorithm", format!("{algorithm} takes no window")));
        }
        let Some(limit) = NonZeroU32::new(limit) else {
            return Err(ConfigError::new("limit", format!("0 is not from 1 to {}", u32::MAX)));
        };
        if algorithm == Algorithm::SlidingLog && limit.get() as usize > MAX_LOG_LEN {
            let reason = format!(
                "{limit} is more than the {MAX_LOG_LEN} that a sliding log holds; use sliding-window"
            );
            return Err(ConfigError::new("limit", reason));
        }
        let window = NonZeroU64::new(parse_rate(limit.get(), window)?).unwrap_or(NonZeroU64::MIN);
        let capacity = if algorithm == Algorithm::Gcra { 1 } else { limit.get() };
        let divisor = NonZeroU64::from(limit);
        let (span, span_extra) = (window.get() / divisor, (window.get() % divisor) as u32);
        Ok(Self { algorithm, limit, capacity, window, span, span_extra, from_first_use: false })
    }

    /// The same counter under another limit. A bucket gets its default capacity.
    #[doc(hidden)]
    pub fn with_limit(self, limit: u32) -> Result<Self, ConfigError> {
        let Self { limit, capacity, .. } = match self.algorithm {
            Algorithm::Calendar => Self::fixed_window(limit, self.window())?,
            Algorithm::InFlight | Algorithm::Lease => Self::in_flight(limit)?,
            algorithm => {
                let from_first_use = self.from_first_use;
                return Ok(Self { from_first_use, ..Self::of(algorithm, limit, self.window())? });
            }
        };
        Ok(Self { limit, capacity, ..self })
    }

    /// Opens a fixed window at a key's first charge, and the next at its first charge after that
    /// window's end. A window that is open when this is turned on or off runs to its end.
    ///
    /// # Errors
    ///
    /// This is no fixed window.
    pub fn from_first_use(self) -> Result<Self, ConfigError> {
        let advice = match self.algorithm {
            Algorithm::FixedWindow => return Ok(Self { from_first_use: true, ..self }),
            Algorithm::Calendar => " and a `window` in place of `period`",
            Algorithm::InFlight | Algorithm::Lease => {
                ", a `limit` and a `window` in place of `in_flight`"
            }
            _ => "",
        };
        let reason = format!(
            "only a fixed window opens at first use, and the algorithm is {}; write \
             `algorithm = \"fixed-window\"`{advice}",
            self.algorithm
        );
        Err(ConfigError::new("from_first_use", reason))
    }

    /// Whether [`Quota::from_first_use`] is set.
    #[doc(hidden)]
    #[inline]
    pub fn is_from_first_use(&self) -> bool {
        self.from_first_use
    }

    /// Sets how much a token bucket holds. The default is its limit.
    ///
    /// # Errors
    ///
    /// This is no token bucket, or it would hold nothing or take over 10 years to fill.
    pub fn capacity(self, capacity: u32) -> Result<Self, ConfigError> {
        self.resized("capacity", Algorithm::TokenBucket, capacity.into())
    }

    /// Sets how many requests GCRA admits ahead of their turn. The default is 0.
    ///
    /// # Errors
    ///
    /// This is no GCRA, or the burst would take over 10 years to come back.
    pub fn burst(self, burst: u32) -> Result<Self, ConfigError> {
        self.resized("burst", Algorithm::Gcra, u64::from(burst) + 1)
    }

    /// Sets a token bucket's capacity, or GCRA's. Any other algorithm's capacity is its limit.
    #[doc(hidden)]
    pub fn with_max_cost(self, capacity: u32) -> Result<Self, ConfigError> {
        match self.algorithm.is_bucket() {
            true => self.resized("capacity", self.algorithm, capacity.into()),
            false => Ok(self),
        }
    }

    fn resized(self, field: &str, owner: Algorithm, capacity: u64) -> Result<Self, ConfigError> {
        if self.algorithm != owner {
            let instead = match self.algorithm {
                // Elsewhere a bucket's "burst" is its size.
                Algorithm::TokenBucket => format!("; write `capacity = {}`", (capacity - 1).max(1)),
                Algorithm::Gcra => format!("; write `burst = {}`", capacity.saturating_sub(1)),
                _ => String::new(),
            };
            let algorithm = self.algorithm;
            let reason = format!("only {owner} has one, and the algorithm is {algorithm}{instead}");
            return Err(ConfigError::new(field, reason));
        }
        let Ok(capacity @ 1..) = u32::try_from(capacity) else {
            let reason = format!("gives room for {capacity}, which is not from 1 to {}", u32::MAX);
            return Err(ConfigError::new(field, reason));
        };
        if self.scaled(capacity.into()) > u128::from(MAX_DRAIN) * u128::from(self.limit.get()) {
            let reason =
                format!("a bucket of {capacity} would not fill within 10 years at this rate");
            return Err(ConfigError::new(field, reason));
        }
        Ok(Self { capacity, ..self })
    }

    /// How spending is counted.
    #[inline]
    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// What may be spent in each window.
    #[inline]
    pub fn limit(&self) -> u32 {
        self.limit.get()
    }

    /// The window's length. A calendar quota gives 1, 7, 30 or 365 days, and one on requests in
    /// flight 1 s.
    #[inline]
    pub fn window(&self) -> Duration {
        Duration::from_micros(self.window_micros())
    }

    /// The window's length in microseconds.
    #[inline]
    pub fn window_micros(&self) -> Micros {
        self.window.get()
    }

    /// The capacity: the most that can be spent at once.
    #[inline]
    pub fn max_cost(&self) -> u32 {
        self.capacity
    }

    /// Checks that some wait would let `cost` pass.
    ///
    /// # Errors
    ///
    /// The cost is above the capacity.
    #[inline]
    pub fn check_cost(&self, cost: u32) -> Result<(), CheckError> {
        if cost > self.capacity {
            return Err(CheckError::CostExceedsCapacity { cost, capacity: self.capacity });
        }
        Ok(())
    }

    /// An amount times the window: the unit in which every share of a window is whole.
    #[inline]
    pub(crate) fn scaled(&self, amount: u64) -> u128 {
        u128::from(amount) * u128::from(self.window.get())
    }
}

impl fmt::Debug for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { algorithm, limit, capacity, .. } = self;
        if let Some((period, (zone, anchor))) = self.period().zip(self.zone_and_anchor()) {
            write!(f, "Quota({limit} a {}, from {anchor} in {zone})", period.name())
        } else if let Some(lease) = self.lease_micros().map(Duration::from_micros) {
            write!(f, "Quota({algorithm}, {limit} at a time, lease {lease:?})")
        } else if self.from_first_use {
            write!(f, "Quota({algorithm}, {limit} in {:?} from first use)", self.window())
        } else {
            write!(f, "Quota({algorithm}, {limit} in {:?}, capacity {capacity})", self.window())
        }
    }
}
