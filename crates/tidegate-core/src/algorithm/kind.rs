//! The list of algorithms.

use std::fmt;

#[cfg(doc)]
use crate::Quota;

/// How spending is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// What was spent in this window. Windows are aligned to the Unix epoch, unless they run
    /// [from first use](Quota::from_first_use).
    FixedWindow,
    /// This window's count, plus the previous one's times the share of this window still to run.
    SlidingWindow,
    /// Exactly what was spent in the last window's length of time.
    SlidingLog,
    /// A level that drains at limit/window, with room for `capacity`.
    TokenBucket,
    /// The same level, with room for 1 + `burst`.
    Gcra,
    /// What was spent in this day, week, month or year; see [`Quota::calendar`].
    Calendar,
    /// The permits that are held; see [`Quota::in_flight`]. A store is given [`Algorithm::Lease`].
    InFlight,
    /// How a shared store counts requests in flight: a log whose entries leave after
    /// [`Quota::lease_micros`]. A settlement ends the leases that were charged, and starts as many
    /// new ones as its cost, whatever the limit. So it releases permits, or renews them.
    Lease,
}

impl Algorithm {
    /// Every algorithm that counts in a window of a fixed length.
    pub const ALL: [Self; 5] =
        [Self::FixedWindow, Self::SlidingWindow, Self::SlidingLog, Self::TokenBucket, Self::Gcra];

    /// The name used in the rules file.
    pub const fn name(self) -> &'static str {
        match self {
            Self::FixedWindow => "fixed-window",
            Self::SlidingWindow => "sliding-window",
            Self::SlidingLog => "sliding-log",
            Self::TokenBucket => "token-bucket",
            Self::Gcra => "gcra",
            Self::Calendar => "calendar",
            Self::InFlight => "in-flight",
            Self::Lease => "lease",
        }
    }

    /// Whether it is a level that drains, with a capacity apart from its limit.
    #[inline]
    pub const fn is_bucket(self) -> bool {
        matches!(self, Self::TokenBucket | Self::Gcra)
    }

    /// Whether a key's state is a log of leaving times, rather than a [`Counter`](crate::Counter).
    #[inline]
    pub const fn keeps_log(self) -> bool {
        matches!(self, Self::SlidingLog | Self::Lease)
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
