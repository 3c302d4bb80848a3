//! Which counter a quota uses, in each form that a store needs.
//!
//! A counter is named by its rule, its client's key and its kind: the algorithm and the window. The
//! limit is no part of the name, so a change of limit keeps what was used. The two forms in text
//! are stored, and cannot change without a migration.

use crate::{Algorithm, Micros, Quota};

/// The short form gives the window in the largest of these units that divides it.
const UNITS: [(Micros, &str); 4] =
    [(3_600_000_000, "h"), (60_000_000, "m"), (1_000_000, "s"), (1_000, "ms")];

impl Quota {
    /// The counter's kind as a number. A rule's quotas of one kind share what a key has used,
    /// whatever their limits.
    #[inline]
    pub fn counter_kind(&self) -> u64 {
        self.window_micros() << 3 | self.algorithm as u64
    }

    /// The name of a key's counter under `rule`, such as `sliding-window:900000000:login`.
    pub fn counter_name(&self, rule: &str) -> String {
        format!("{}:{}:{rule}", self.algorithm, self.window_micros())
    }

    /// Appends the short form of [`Quota::counter_name`], such as `s15m:login`.
    #[doc(hidden)]
    pub fn push_short_counter_name(&self, rule: &str, name: &mut String) {
        let window = self.window_micros();
        let unit = UNITS.into_iter().find(|&(length, _)| matches!(window % length, 0));
        let (length, unit) = unit.unwrap_or((1, "us"));
        name.push(self.algorithm.initial());
        name.extend([itoa::Buffer::new().format(window / length), unit, ":", rule]);
    }
}

impl Algorithm {
    /// The algorithm's letter in a counter's short name.
    #[doc(hidden)]
    pub const fn initial(self) -> char {
        match self {
            Self::FixedWindow => 'f',
            Self::SlidingWindow => 's',
            Self::SlidingLog => 'l',
            Self::TokenBucket => 't',
            Self::Gcra => 'g',
            Self::Calendar => 'c',
            Self::InFlight | Self::Lease => 'i',
        }
    }
}
