//! From a request's charges to its admission, or to the error that refuses it.

use tidegate_core::{CheckError, Op};

use super::{context::Context, draft::Lookup};
use crate::{Decision, Error, error::Cause, limiter::Charge, telemetry::Verdict};

impl Context {
    /// Whether [`Context::admit_now`] can decide, with no store to wait for.
    #[inline]
    pub(super) fn is_local(&self) -> bool {
        self.gate.limiter.0.is_local() || self.charges.is_empty()
    }

    #[inline]
    pub(super) fn admit_now(&mut self) -> Result<(), Error> {
        let impossible = self.find_impossible_cost();
        self.gate.limiter.0.run_local(op_for(impossible), &mut self.charges)?;
        self.conclude(impossible)
    }

    pub(super) async fn admit(&mut self, lookups: Vec<Lookup>) -> Result<(), Error> {
        if !lookups.is_empty() {
            Box::pin(self.finish(lookups)).await?;
        }
        let impossible = self.find_impossible_cost();
        self.gate.limiter.0.run(op_for(impossible), &mut self.charges).await?;
        self.conclude(impossible)
    }

    /// If a cost can never fit, leaves only that rule, to be peeked at for its headers.
    #[inline]
    fn find_impossible_cost(&mut self) -> Option<CheckError> {
        let error = |charge: &Charge| charge.ask.quota.check_cost(charge.ask.cost).err();
        self.charges.iter().find_map(error)?;
        std::hint::cold_path();
        if let Some(place) =
            self.charges.iter().position(|charge| !charge.ask.shadow && error(charge).is_some())
        {
            self.charges.swap(0, place);
            self.charges.truncate(1);
            let impossible = error(&self.charges[0]);
            self.charges[0].ask.cost = 0;
            return impossible;
        }
        for shadow in self.charges.iter().filter(|charge| error(charge).is_some()) {
            self.gate.limiter.0.count(shadow, Verdict::ShadowRefused);
        }
        self.charges.retain(|charge| error(charge).is_none());
        None
    }

    #[inline]
    fn conclude(&self, impossible: Option<CheckError>) -> Result<(), Error> {
        let engine = &self.gate.limiter.0;
        let error = match impossible {
            None if engine.report(&self.charges) => return Ok(()),
            None => Error::new(Cause::Limited),
            Some(impossible) => {
                engine.count(&self.charges[0], Verdict::Refused);
                impossible.into()
            }
        };
        Err(self
            .own_decisions()
            .reduce(Decision::tighter)
            .into_iter()
            .fold(error, Error::with_decision))
    }
}

#[inline]
fn op_for(impossible: Option<CheckError>) -> Op {
    if impossible.is_some() { Op::Peek } else { Op::Charge }
}
