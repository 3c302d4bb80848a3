//! A charge that can still be corrected.

use std::fmt;

use tidegate_core::{Ask, Op};

use super::{Charge, Limiter, Source};
use crate::{Decision, Error};

/// A charge that can be refunded or settled, once. Dropping the receipt keeps the charge.
///
/// Get one from [`Query::reserve`](crate::Query::reserve), or in a handler from `Receipts`.
pub struct Receipt {
    pub(crate) limiter: Limiter,
    pub(crate) charge: Charge,
}

impl Receipt {
    /// The decision that admitted the charge.
    pub fn decision(&self) -> Decision {
        self.limiter.0.decision(&self.charge)
    }

    /// Gives the charge back: to the window that was charged, or to a bucket less what has
    /// drained since. After a reset of the key, that window holds only later charges, and the
    /// refund comes off those.
    pub async fn refund(self) -> Result<(), Error> {
        self.settle(0).await
    }

    /// Corrects the charge to what the work really cost. An excess is spent now, even past the
    /// capacity. If the store fails, the original charge stands.
    pub async fn settle(mut self, actual: u32) -> Result<(), Error> {
        self.correct(actual).await
    }

    /// Whether [`Receipt::correct`] ends without waiting.
    pub(crate) fn is_local(&self) -> bool {
        self.charge.source != Source::Store
    }

    /// Settles, and leaves [`Receipt::decision`] describing the key afterwards.
    pub(crate) async fn correct(&mut self, actual: u32) -> Result<(), Error> {
        let Self { limiter, charge } = self;
        // A charge that did not fit took nothing, and one that nobody counted has no place.
        if !charge.reading.ok || charge.source == Source::Uncounted || actual == charge.ask.cost {
            return Ok(());
        }
        let quota = charge.ask.quota;
        let op = Op::Settle { charged: charge.ask.cost, stamp: charge.reading.stamp(&quota) };
        charge.ask = Ask { shadow: charge.ask.shadow, ..Ask::new(quota, actual) };
        match charge.source {
            Source::Store => limiter.run_one(op, charge).await?,
            _ => limiter.0.run_local(op, std::slice::from_mut(charge))?,
        }
        limiter.0.nudge_waiters(charge);
        Ok(())
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt")
            .field("rule", &self.limiter.0.policy(self.charge.rule).name)
            .field("cost", &self.charge.ask.cost)
            .finish_non_exhaustive()
    }
}
