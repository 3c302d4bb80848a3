//! What a layer leaves on an admitted request, for inner layers and for extractors.

use std::{net::IpAddr, sync::Arc};

use smallvec::SmallVec;

use super::gate::Gate;
use crate::{
    Decision, Receipt,
    limiter::{Answers, Charge},
    rules::KeyFn,
};

pub(super) type Charges = SmallVec<[Charge; 1]>;

pub(super) struct Context {
    pub(super) gate: Arc<Gate>,
    pub(super) address: Option<IpAddr>,
    pub(super) charges: Charges,
    pub(super) answers: Answers,
    /// That of the next layer out.
    pub(super) outer: Option<Box<Context>>,
    /// The rules whose receipts are gone.
    taken: Vec<usize>,
}

/// Extensions must be `Clone`, but a charge may be settled only once: a clone has no receipts.
impl Clone for Context {
    fn clone(&self) -> Self {
        Self {
            gate: self.gate.clone(),
            address: self.address,
            charges: self.charges.clone(),
            answers: self.answers.clone(),
            outer: self.outer.clone(),
            taken: self.charges.iter().map(|charge| charge.rule).collect(),
        }
    }
}

impl Context {
    #[inline]
    pub(super) fn new(gate: Arc<Gate>, address: Option<IpAddr>, outer: Option<Box<Self>>) -> Self {
        Self {
            gate,
            address,
            charges: Charges::new(),
            answers: Answers::new(),
            outer,
            taken: Vec::new(),
        }
    }

    /// This layer's context and those outside it, innermost first.
    #[inline]
    pub(super) fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |context| context.outer.as_deref())
    }

    /// Those of the chain that share this layer's counters.
    #[inline]
    fn kin(&self) -> impl Iterator<Item = &Self> {
        self.chain().filter(|other| Arc::ptr_eq(&other.gate.limiter.0, &self.gate.limiter.0))
    }

    /// The layer's key closure, or else that of an outer layer on the same limiter.
    #[inline]
    pub(super) fn key_fn(&self) -> Option<&KeyFn> {
        self.kin().find_map(|context| context.gate.key.as_ref())
    }

    /// What an outer layer decided under `rule` for the key that this one would use.
    pub(super) fn earlier_decision(&self, rule: usize) -> Option<Decision> {
        let has_own_key = self.gate.limiter.0.policy(rule).key.is_some();
        let key_of = |context: &Self| context.key_fn().map(|key| Arc::as_ptr(key).cast::<()>());
        self.kin()
            .filter(|context| has_own_key || key_of(context) == key_of(self))
            .find_map(|context| Some(context.decision_at(context.place_of(rule)?)))
    }

    fn place_of(&self, rule: usize) -> Option<usize> {
        self.charges[..self.answers.len()].iter().position(|charge| charge.rule == rule)
    }

    #[inline]
    pub(super) fn decision_at(&self, place: usize) -> Decision {
        self.gate.limiter.0.decision(&self.charges[place], &self.answers[place])
    }

    #[inline]
    pub(super) fn own_decisions(&self) -> impl Iterator<Item = Decision> {
        (0..self.answers.len()).map(|place| self.decision_at(place))
    }

    /// The tightest decision of this layer and those outside it.
    pub(super) fn decision(&self) -> Option<Decision> {
        self.chain().flat_map(Self::own_decisions).reduce(Decision::tighter)
    }

    /// The receipt of the charge at `place`, the first time that it is asked for.
    pub(super) fn take_receipt(&mut self, place: usize) -> Option<Receipt> {
        let charge = &self.charges[place];
        if self.taken.contains(&charge.rule) {
            return None;
        }
        self.taken.push(charge.rule);
        Some(Receipt {
            limiter: self.gate.limiter.clone(),
            charge: charge.clone(),
            answer: self.answers[place],
        })
    }

    /// The receipts that are left, of this layer and those outside it.
    #[cfg(feature = "axum")]
    pub(super) fn take_receipts(&mut self) -> Vec<Receipt> {
        let mut receipts: Vec<_> =
            (0..self.answers.len()).filter_map(|at| self.take_receipt(at)).collect();
        receipts.extend(self.outer.iter_mut().flat_map(|outer| outer.take_receipts()));
        receipts
    }
}
