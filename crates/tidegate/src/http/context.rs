//! What a layer knows of a request. Inner layers and extractors find it in the extensions.

use std::sync::{Arc, Mutex, PoisonError, atomic::AtomicBool};

use http::request::Parts;
use smallvec::SmallVec;

use super::{address::Client, gate::Gate};
use crate::{Decision, Receipt, limiter::Charge, rules::KeyFn};

pub(super) struct Context {
    pub(super) gate: Arc<Gate>,
    pub(super) client: Option<Client>,
    pub(super) charges: SmallVec<[Charge; 1]>,
    /// That of the next layer out.
    pub(super) outer: Option<Arc<Context>>,
    /// Whether an inner layer of the same limiter refused the request, which undoes these charges.
    pub(super) is_refused_within: AtomicBool,
    pub(super) has_adopted: AtomicBool,
    receipts: Mutex<Receipts>,
}

#[derive(Default)]
struct Receipts {
    /// The places in `charges` whose receipts are gone. A charge may be settled only once.
    taken: Vec<usize>,
    /// What guards inside this layer have charged.
    adopted: Vec<Charge>,
}

impl Context {
    /// No charges yet. An outer layer's idea of the client holds unless `gate` trusts proxies of
    /// its own: behind a load balancer, a per-route layer would otherwise see only the balancer.
    #[inline]
    pub(super) fn new(gate: &Arc<Gate>, request: &Parts) -> Self {
        let outer = Self::of(request).cloned();
        let client = match &outer {
            Some(outer) if !gate.has_own_proxies(&outer.gate) => outer.client,
            _ => gate.proxies.client(request),
        };
        Self {
            gate: gate.clone(),
            client,
            charges: SmallVec::new(),
            outer,
            is_refused_within: false.into(),
            has_adopted: false.into(),
            receipts: Mutex::default(),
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

    /// What outer layers on the same limiter have charged under `rule`.
    pub(super) fn outer_charges(&self, rule: usize) -> impl Iterator<Item = &Charge> {
        self.kin()
            .skip(1)
            .flat_map(|outer| &outer.charges)
            .filter(move |charge| charge.rule == rule)
    }

    #[inline]
    pub(super) fn own_decisions(&self) -> impl Iterator<Item = Decision> {
        self.charges.iter().map(|charge| self.gate.limiter.0.decision(charge))
    }

    /// Takes on a guard's charge, so that it is refunded or settled like this layer's own.
    #[cfg(feature = "axum")]
    pub(super) fn adopt(&self, charge: Charge) {
        self.receipts.lock().unwrap_or_else(PoisonError::into_inner).adopted.push(charge);
        self.has_adopted.store(true, std::sync::atomic::Ordering::Release);
    }

    /// Up to `most` receipts of the charges that are `wanted` and were not taken before.
    pub(super) fn take_receipts(
        &self,
        wanted: impl Fn(&Charge) -> bool,
        most: usize,
    ) -> Vec<Receipt> {
        let mut receipts = self.receipts.lock().unwrap_or_else(PoisonError::into_inner);
        let Receipts { taken, adopted } = &mut *receipts;
        let is_due = |place: &usize| !taken.contains(place) && wanted(&self.charges[*place]);
        let own: Vec<usize> = (0..self.charges.len()).filter(is_due).take(most).collect();
        taken.extend(&own);
        let own = own.into_iter().map(|place| self.charges[place].clone());
        let charges = own.chain(adopted.extract_if(.., |charge| wanted(charge))).take(most);
        charges.map(|charge| Receipt { limiter: self.gate.limiter.clone(), charge }).collect()
    }
}
