//! A charge that can still be corrected.

use std::{fmt, slice, sync::Arc};

use tidegate_core::{Ask, Op};

use super::{admission::Admission, decision::Decision, error::Error, snapshot::Snapshot};
use crate::{active_rule::run_in_memory, demand::Demand, standing::Source};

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

    /// Whether [`Receipt::correct`] ends without waiting.
    pub(crate) fn is_local(&self) -> bool {
        self.0.demands[0].source != Source::Store
    }

    /// Settles, and leaves [`Receipt::decision`] describing the key afterwards.
    pub(crate) async fn correct(&mut self, actual: u32) -> Result<(), Error> {
        let Admission { snapshot, demands } = &mut self.0;
        let demand = &mut demands[0];
        // A charge that did not fit took nothing, and one that nobody counted has no counter. Permits
        // go back when they are dropped.
        let is_counted = demand.source.has_counter() && demand.source != Source::Uncounted;
        if !demand.reading.ok
            || !is_counted
            || actual == demand.ask.cost
            || demand.ask.quota.is_in_flight()
        {
            return Ok(());
        }
        let (charged, mut formers) = (demand.ask.cost, std::mem::take(&mut demand.former));
        settle_counter(snapshot, demand, actual).await?;
        for former in formers.iter_mut().filter(|former| former.is_charged) {
            let mut charge =
                Demand { reading: former.reading, ..demand.on_counter(former.quota, charged) };
            settle_counter(snapshot, &mut charge, actual).await?;
            former.reading = charge.reading;
        }
        demand.former = formers;
        demand.tighten_by_former();
        snapshot.wake_waiters(demand);
        Ok(())
    }
}

/// Corrects the charge on one counter, where that charge was made.
async fn settle_counter(
    snapshot: &Arc<Snapshot>,
    charge: &mut Demand,
    actual: u32,
) -> Result<(), Error> {
    let Ask { quota, cost: charged, .. } = charge.ask;
    let op = Op::Settle { charged, stamp: charge.reading.stamp(&quota) };
    charge.ask.cost = actual;
    let ran = match charge.source {
        Source::Store => snapshot.run(op, slice::from_mut(charge)).await,
        _ => run_in_memory(&op, &snapshot.rules, slice::from_mut(charge), &snapshot.backend.time),
    };
    ran.map_err(|failure| Error::of_failure(snapshot, failure))
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt")
            .field("rule", &self.decision().rule())
            .field("cost", &self.0.demands[0].ask.cost)
            .finish_non_exhaustive()
    }
}
