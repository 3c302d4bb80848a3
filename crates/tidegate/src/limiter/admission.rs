//! One request's demands, with the snapshot that they belong to.

use std::sync::Arc;

use futures_util::future::join_all;
use smallvec::SmallVec;
use tidegate_core::Op;

use super::{
    decide::{Origin, decide, decide_now},
    decision::Decision,
    error::Error,
    holding,
    permit::Permit,
    receipt::Receipt,
    snapshot::Snapshot,
};
use crate::demand::Demand;

pub(crate) type Demands = SmallVec<[Demand; 1]>;

/// The demands of one request, which pass or fail together, and then their answers.
#[derive(Clone)]
pub(crate) struct Admission {
    pub(crate) snapshot: Arc<Snapshot>,
    pub(crate) demands: Demands,
}

impl Admission {
    #[inline]
    pub(crate) fn new(snapshot: Arc<Snapshot>) -> Self {
        Self { snapshot, demands: SmallVec::new() }
    }

    /// The same request, with only these demands.
    pub(crate) fn with_demands(&self, demands: impl IntoIterator<Item = Demand>) -> Self {
        Self { snapshot: self.snapshot.clone(), demands: demands.into_iter().collect() }
    }

    /// Whether there is no store to wait for.
    pub(crate) fn is_local(&self) -> bool {
        is_local(&self.snapshot, &self.demands)
    }

    /// Charges or peeks at all the demands, and says whether their request is admitted.
    pub(crate) async fn decide(&mut self, op: Op, origin: &Origin<'_>) -> Result<bool, Error> {
        match self.is_local() {
            true => decide_now(&self.snapshot, &op, &mut self.demands, origin),
            false => Box::pin(decide(&self.snapshot, op, &mut self.demands, origin)).await,
        }
    }

    /// Decides, and gives the tightest decision. There must be a demand.
    pub(crate) async fn check(mut self, op: Op, origin: &Origin<'_>) -> Result<Decision, Error> {
        self.decide(op, origin).await?;
        Ok(self.decision())
    }

    /// Charges, and gives the permits that were taken. A refusal is the `Err`.
    pub(crate) async fn admit(&mut self, origin: &Origin<'_>) -> Result<Permit, Error> {
        if let Some(admitted) = self.admit_now(origin) {
            return admitted;
        }
        let permit = match self.demands.iter().any(Demand::takes_permits) {
            true => Box::pin(holding::admit(&self.snapshot, &mut self.demands, origin)).await?,
            false => self.decide(Op::Charge, origin).await?.then(Permit::default),
        };
        permit.ok_or_else(|| refusal(&self.snapshot, &self.demands))
    }

    /// The part of [`Admission::admit`] that needs no future. `None` means that the request may have
    /// to wait for the store or in a queue.
    #[inline(always)]
    pub(crate) fn admit_now(&mut self, origin: &Origin<'_>) -> Option<Result<Permit, Error>> {
        #[inline(never)]
        fn several(
            snapshot: &Arc<Snapshot>,
            demands: &mut [Demand],
            origin: &Origin<'_>,
        ) -> Option<Result<Permit, Error>> {
            admit_now(snapshot, demands, origin)
        }
        // The same code, which the compiler frees of its loops where it knows of one demand.
        match &mut self.demands[..] {
            [one] => admit_now(&self.snapshot, std::slice::from_mut(one), origin),
            demands => several(&self.snapshot, demands, origin),
        }
    }

    /// The admission, for a call that has no permit to return.
    pub(super) fn without_permits(self) -> Result<Self, Error> {
        self.demands
            .iter()
            .try_for_each(|demand| holding::refuse_permits(&self.snapshot, demand))?;
        Ok(self)
    }

    /// Undoes the charge of a request whose caller has left. A failure has been logged, and nobody
    /// is left to tell.
    pub(super) async fn give_back(self) {
        if self.demands.iter().all(Demand::admits) {
            drop(Permit::granted(&self.snapshot, &self.demands));
            join_all(self.receipts().into_iter().map(Receipt::refund)).await;
        }
    }

    /// A receipt for each demand, in their order.
    pub(super) fn receipts(&self) -> Vec<Receipt> {
        self.demands.iter().map(|demand| Receipt(self.with_demands([demand.clone()]))).collect()
    }

    /// The tightest decision. There must be a demand.
    #[inline]
    pub(crate) fn decision(&self) -> Decision {
        self.decision_of(Demand::tightest(&self.demands))
    }

    pub(crate) fn decision_of(&self, demand: &Demand) -> Decision {
        Decision::of(&self.snapshot, demand)
    }

    pub(crate) fn decisions(&self) -> impl Iterator<Item = Decision> {
        self.demands.iter().map(|demand| self.decision_of(demand))
    }
}

#[inline(always)]
fn is_local(snapshot: &Snapshot, demands: &[Demand]) -> bool {
    snapshot.backend.remote.is_none() || demands.is_empty()
}

#[inline(always)]
fn admit_now(
    snapshot: &Arc<Snapshot>,
    demands: &mut [Demand],
    origin: &Origin<'_>,
) -> Option<Result<Permit, Error>> {
    let takes_permits = demands.iter().any(Demand::takes_permits);
    let has_queue = |demand: &Demand| snapshot.policy(demand.rule).queue.is_some();
    if !is_local(snapshot, demands) || (takes_permits && demands.iter().any(has_queue)) {
        return None;
    }
    Some(match decide_now(snapshot, &Op::Charge, demands, origin) {
        Ok(true) if takes_permits => Ok(Permit::granted(snapshot, demands)),
        Ok(true) => Ok(Permit::default()),
        Ok(false) => Err(refusal(snapshot, demands)),
        Err(error) => Err(error),
    })
}

#[inline(never)]
fn refusal(snapshot: &Arc<Snapshot>, demands: &[Demand]) -> Error {
    Error::limited(Decision::of(snapshot, Demand::tightest(demands)))
}
