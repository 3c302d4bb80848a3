//! A charge that can still be corrected.

use std::{fmt, slice, sync::Arc};

use tidegate_core::{Ask, Op};

use super::{
    admission::Admission, decision::Decision, error::Error, hook::EventKind, snapshot::Snapshot,
};
use crate::{
    active_rule::run_in_memory,
    charge::{Demand, Source},
};

/// A charge that can be refunded or settled, once. Dropping the receipt keeps the charge.
///
/// Get one from [`Query::reserve`](crate::Query::reserve), or in a handler from `Receipts`.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tidegate::Error> {
/// # use tidegate::{Limiter, Rule, Rules};
/// let limiter = Limiter::new(Rules::builder().rule("api", Rule::new(10, "1m")).build()?);
/// let receipt = limiter.query("api", "user-7").cost(8).reserve().await?;
/// receipt.settle(3).await?;
/// assert_eq!(limiter.peek("api", "user-7").await?.remaining(), 7);
/// # Ok(()) }
/// ```
pub struct Receipt(pub(crate) Admission);

impl Receipt {
    pub(crate) fn new(snapshot: &Arc<Snapshot>, demands: &[Demand]) -> Self {
        Self(Admission { snapshot: snapshot.clone(), demands: demands.into() })
    }

    /// The decision that admitted the charge.
    pub fn decision(&self) -> Decision {
        self.0.decision()
    }

    /// Gives the charge back: to the window that was charged, or to a bucket less what has
    /// drained since. After a reset of the key, that window holds only later charges, and the
    /// refund comes off those.
    ///
    /// # Errors
    ///
    /// If the store fails, the charge stands.
    pub async fn refund(self) -> Result<(), Error> {
        self.settle(0).await
    }

    /// Corrects the charge to what the work really cost. An excess is spent now, even past the
    /// capacity.
    ///
    /// # Errors
    ///
    /// If the store fails, the original charge stands.
    pub async fn settle(mut self, actual: u32) -> Result<(), Error> {
        self.correct(actual).await
    }

    /// Settles, and leaves [`Receipt::decision`] describing the key afterwards.
    pub(crate) async fn correct(&mut self, actual: u32) -> Result<(), Error> {
        let Admission { snapshot, demands } = &mut self.0;
        // A charge that did not fit took nothing, and permits go back when they are dropped.
        if demands
            .iter()
            .any(|demand| !demand.charge.has_room() || demand.charge.quota.is_in_flight())
        {
            return Ok(());
        }
        let charged = demands[0].charge.ask.cost;
        let (rules, backend) = (&snapshot.rules, &snapshot.backend);
        // A former counter with no end was only read, for a penalty.
        for demand in
            demands.iter_mut().filter(|it| it.charge.until > 0 && it.charge.ask.cost != actual)
        {
            let (Ask { quota, cost: charged, .. }, source) =
                (demand.charge.ask, demand.charge.source);
            let op = Op::Settle { charged, stamp: demand.charge.reading.stamp(&quota) };
            demand.charge.ask.cost = actual;
            let settled = match (source, &backend.remote) {
                (Source::Store, Some(remote)) => {
                    remote.run(op, rules, slice::from_mut(demand)).await
                }
                (Source::Memory | Source::Fallback, _) => {
                    run_in_memory(&op, rules, slice::from_mut(demand), &backend.time)
                }
                _ => Ok(()),
            };
            settled.map_err(|failure| Error::of_failure(snapshot, failure))?;
            demand.charge.source = source;
        }
        if charged != actual {
            self.0.report_correction(EventKind::Settled { charged });
        }
        Ok(())
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt")
            .field("rule", &self.decision().rule())
            .field("cost", &self.0.demands[0].charge.ask.cost)
            .finish_non_exhaustive()
    }
}
