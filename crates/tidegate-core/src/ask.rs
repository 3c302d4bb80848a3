//! What can be asked of a counter.

use crate::{Micros, Quota};

/// What is done to a counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// Charges every item if all that are not shadows have room, and otherwise none.
    Charge,
    /// Says whether the cost would fit, and writes nothing.
    Peek,
    /// Corrects an earlier charge to the item's cost, which may be above capacity. 0 refunds it.
    /// Giving back the quota whose lack started a penalty lifts that penalty.
    /// Under [`Algorithm::Lease`](crate::Algorithm::Lease) it releases or renews permits.
    Settle {
        /// What was charged.
        charged: u32,
        /// The charge's [`Reading::stamp`](crate::Reading::stamp).
        stamp: Micros,
    },
    /// Forgets the key's use and its penalty. A fixed window or a calendar period keeps a mark until
    /// its end, by which it ignores the refunds of earlier charges.
    Reset,
    /// Takes up to the item's cost off what is in use now, and leaves a penalty as it is. A sliding
    /// log loses its newest entries. Permits for requests in flight are left to their holders.
    Credit,
}

/// What is asked of one counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ask {
    /// The quota to judge by.
    pub quota: Quota,
    /// The cost. Only a settlement's or a credit's is ever above the quota's capacity.
    pub cost: u32,
    /// A shadow item never holds back the others.
    pub shadow: bool,
    /// The penalty that this item's own refusal starts, or 0. A settlement repeats its charge's,
    /// which tells the store when a penalty began.
    pub block_for: Micros,
    /// How long the request has been waiting for this charge, at most a few milliseconds. A bucket
    /// that ran empty within that time is charged as of that moment, so that a timer that fires
    /// late does not lower the rate.
    pub waited: Micros,
}

impl Ask {
    /// A plain ask: enforced, with no penalty.
    #[inline]
    pub const fn new(quota: Quota, cost: u32) -> Self {
        Self { quota, cost, shadow: false, block_for: 0, waited: 0 }
    }
}
