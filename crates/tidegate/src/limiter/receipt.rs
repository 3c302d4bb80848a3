//! A charge that can still be corrected.

use std::{fmt, slice, sync::Arc};

use super::{
    admission::Admission, decision::Decision, error::Error, hook::EventKind, snapshot::Snapshot,
};
use crate::{
    active_rule::run_in_memory,
    charge::{Demand, Failure, Source},
};

/// A charge that can be refunded or settled, once. Dropping the receipt keeps the charge, unless
/// [`Receipt::settle_on_drop`] says otherwise.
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
pub struct Receipt {
    pub(crate) admission: Admission,
    /// What was charged and what it is to be, until it is settled.
    settlement: Option<(u32, u32)>,
}

impl Receipt {
    pub(super) fn of(admission: Admission) -> Self {
        Self { admission, settlement: None }
    }

    pub(crate) fn new(snapshot: &Arc<Snapshot>, demands: &[Demand]) -> Self {
        Self::of(Admission { snapshot: snapshot.clone(), demands: demands.into() })
    }

    /// The decision that admitted the charge.
    pub fn decision(&self) -> Decision {
        self.admission.decision()
    }

    /// Gives the charge back: to the window that was charged, or to a bucket less what has
    /// drained since.
    ///
    /// # Errors
    ///
    /// As for [`Receipt::settle`].
    pub fn refund(self) -> impl Future<Output = Result<(), Error>> + Send {
        self.settle(0)
    }

    /// Corrects the charge to what the work really cost. An excess is spent now, even past the
    /// capacity. If a shared store fails, or this future is dropped, the backlog has the correction.
    ///
    /// # Errors
    ///
    /// An excess needs a place in a table that is full, and set to refuse new keys.
    pub fn settle(mut self, actual: u32) -> impl Future<Output = Result<(), Error>> + Send {
        self.settle_on_drop(actual);
        async move { self.correct(actual).await }
    }

    /// Sets what the charge is settled at if the receipt is dropped, as when a client hangs up in
    /// the middle of a stream. The last call counts.
    pub fn settle_on_drop(&mut self, actual: u32) {
        let demands = &self.admission.demands;
        let charged = demands[0].charge.ask.cost;
        // A charge that did not fit took nothing, and permits go back when they are dropped.
        let took = |it: &Demand| it.charge.has_room() && !it.charge.quota.is_in_flight();
        self.settlement = demands.iter().all(took).then_some((charged, actual));
    }

    /// Settles, and leaves [`Receipt::decision`] describing the key afterwards.
    pub(crate) async fn correct(&mut self, actual: u32) -> Result<(), Error> {
        self.settle_on_drop(actual);
        let Admission { snapshot, demands } = &mut self.admission;
        if let Some(remote) = snapshot.backend.remote.as_ref().filter(|_| self.settlement.is_some())
        {
            for demand in unsettled(demands, actual) {
                remote.settle(&snapshot.rules, demand, actual).await;
            }
        }
        self.settle_now().map_err(|failure| Error::of_failure(&self.admission.snapshot, failure))
    }

    /// Settles what is left with no wait, and reports the settlement.
    fn settle_now(&mut self) -> Result<(), Failure> {
        let Some((charged, actual)) = self.settlement.take() else { return Ok(()) };
        let Admission { snapshot, demands } = &mut self.admission;
        let (rules, backend) = (&snapshot.rules, &snapshot.backend);
        for demand in unsettled(demands, actual) {
            if let Some(remote) = &backend.remote {
                remote.settle_later(rules, demand, actual);
                continue;
            }
            let op = demand.charge.settlement();
            demand.charge.ask.cost = actual;
            run_in_memory(&op, rules, slice::from_mut(demand), &backend.time)?;
        }
        if charged != actual {
            self.admission.report_correction(EventKind::Settled { charged });
        }
        Ok(())
    }
}

/// The demands that have yet to cost `actual`. A former counter with no end was only read.
fn unsettled(demands: &mut [Demand], actual: u32) -> impl Iterator<Item = &mut Demand> {
    demands.iter_mut().filter(move |Demand { charge, .. }| {
        charge.until > 0 && charge.ask.cost != actual && charge.source != Source::Exempt
    })
}

impl Drop for Receipt {
    fn drop(&mut self) {
        // A full table has logged itself, and there is no caller to tell.
        _ = self.settle_now();
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt")
            .field("rule", &self.decision().rule())
            .field("cost", &self.admission.demands[0].charge.ask.cost)
            .finish_non_exhaustive()
    }
}
