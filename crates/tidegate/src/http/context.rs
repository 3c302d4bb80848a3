//! What a layer knows of a request. Inner layers and extractors find it in the extensions.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex, PoisonError},
};

use http::request::Parts;
use smallvec::SmallVec;

use super::gate::Gate;
use crate::{Decision, Receipt, limiter::Charge, rules::KeyFn};

pub(super) struct Context {
    pub(super) gate: Arc<Gate>,
    pub(super) address: Option<IpAddr>,
    pub(super) charges: SmallVec<[Charge; 1]>,
    /// That of the next layer out.
    pub(super) outer: Option<Arc<Context>>,
    /// The rules whose receipts are gone. A charge may be settled only once.
    taken: Mutex<Vec<usize>>,
}

impl Context {
    /// No charges yet. An outer layer's idea of the client holds unless `gate` trusts proxies of
    /// its own: behind a load balancer, a per-route layer would otherwise see only the balancer.
    #[inline]
    pub(super) fn new(gate: &Arc<Gate>, request: &Parts) -> Self {
        let outer = Self::of(request).cloned();
        let address = match &outer {
            Some(outer) if !gate.has_own_proxies(&outer.gate) => outer.address,
            _ => gate.proxies.client_address(request),
        };
        Self {
            gate: gate.clone(),
            address,
            charges: SmallVec::new(),
            outer,
            taken: Mutex::default(),
        }
    }

    /// That of the innermost layer that has admitted `request`.
    #[inline]
    pub(super) fn of(request: &Parts) -> Option<&Arc<Self>> {
        request.extensions.get()
    }

    /// This layer's context and those outside it, innermost first.
    #[inline]
    pub(super) fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |context| context.outer.as_deref())
    }

    /// Those of the chain that share this layer's counters.
    #[inline]
    pub(super) fn kin(&self) -> impl Iterator<Item = &Self> {
        self.chain().filter(|other| Arc::ptr_eq(&other.gate.limiter.0, &self.gate.limiter.0))
    }

    /// The layer's key closure, or else that of an outer layer on the same limiter.
    #[inline]
    pub(super) fn key_fn(&self) -> Option<&KeyFn> {
        self.kin().find_map(|context| context.gate.key.as_ref())
    }

    /// What an outer layer decided under `rule` for the key that this one would use.
    pub(super) fn earlier_decision(&self, rule: usize) -> Option<Decision> {
        let engine = &self.gate.limiter.0;
        let key_of = |context: &Self| context.key_fn().map(|key| Arc::as_ptr(key).cast::<()>());
        self.kin()
            .skip(1)
            .filter(|outer| engine.policy(rule).key.is_some() || key_of(outer) == key_of(self))
            .find_map(|outer| outer.charges.iter().find(|charge| charge.rule == rule))
            .map(|charge| engine.decision(charge))
    }

    #[inline]
    pub(super) fn own_decisions(&self) -> impl Iterator<Item = Decision> {
        self.charges.iter().map(|charge| self.gate.limiter.0.decision(charge))
    }

    /// The receipt of one of this layer's charges, the first time that it is asked for.
    pub(super) fn take_receipt(&self, charge: &Charge) -> Option<Receipt> {
        let mut taken = self.taken.lock().unwrap_or_else(PoisonError::into_inner);
        if taken.contains(&charge.rule) {
            return None;
        }
        taken.push(charge.rule);
        Some(Receipt { limiter: self.gate.limiter.clone(), charge: charge.clone() })
    }
}
