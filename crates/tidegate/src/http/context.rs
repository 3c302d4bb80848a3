//! What a layer knows of a request. Inner layers and extractors find it in the extensions.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use http::request::Parts;
use tidegate_store::lock;

use crate::{
    request::{Client, ClientIp, KeyFn, Trust, warn_of_missing_key},
    rules::RuleSet,
};

use crate::{
    demand::Demand,
    limiter::{Admission, Decision, Limiter, Origin, Permit, Receipt, Snapshot, WeakPermit},
};

/// What all clones of a layer share.
#[derive(Clone)]
pub(super) struct LayerConfig {
    pub(super) limiter: Limiter,
    /// The one rule of [`Limiter::layer`].
    pub(super) only: Option<Arc<str>>,
    /// In place of those in the rules.
    pub(super) trusted_proxies: Option<Trust>,
    pub(super) key: Option<KeyFn>,
}

pub(super) struct Context {
    pub(super) admission: Admission,
    pub(super) client: Option<Client>,
    /// The layer's key closure, or else that of an enclosing layer on the same limiter.
    pub(super) key_fn: Option<KeyFn>,
    /// The enclosing layer's context.
    pub(super) outer: Option<Arc<Context>>,
    /// For the extractor. The response's future holds the permit, and then its body.
    pub(super) permit: WeakPermit,
    /// Most requests never need one.
    ledger: OnceLock<Box<Mutex<Ledger>>>,
}

/// What has become of the charges since the layer admitted the request.
#[derive(Default)]
pub(super) struct Ledger {
    /// What guards inside the layer have charged.
    pub(super) guarded: Vec<Demand>,
    /// What they have charged to keys that the handler named, if the response may earn it back.
    pub(super) keyed: Vec<Demand>,
    /// The permits that those guards took, until the response's body takes them over.
    pub(super) permit: Permit,
    #[cfg(feature = "axum")]
    pub(super) guard_lock: Arc<futures_util::lock::Mutex<()>>,
    /// Whether an inner layer of the same limiter refused the request, which undoes every charge.
    pub(super) is_undone: bool,
    /// The charges whose receipts are gone, by their place among the layer's and then the guards'.
    taken: Vec<usize>,
}

impl Context {
    /// No client and no demands yet.
    #[inline(always)]
    pub(super) fn new(layer: &LayerConfig, request: &Parts) -> Self {
        let (mut snapshot, mut key_fn) = (layer.limiter.snapshot(), layer.key.clone());
        let outer = Self::of(request).cloned();
        let same = outer.as_deref().and_then(|outer| same_limiter(Some(outer), &snapshot).next());
        if let Some(same) = same {
            std::hint::cold_path();
            snapshot = same.admission.snapshot.clone();
            key_fn = key_fn.or_else(|| same.key_fn.clone());
        }
        Self {
            admission: Admission::new(snapshot),
            client: None,
            key_fn,
            outer,
            permit: WeakPermit::default(),
            ledger: OnceLock::new(),
        }
    }

    /// The client that an enclosing layer found holds unless this layer trusts proxies of its own:
    /// behind a load balancer, a per-route layer would see only the balancer.
    #[inline(always)]
    pub(super) fn find_client(&mut self, layer: &LayerConfig, request: &mut Parts) {
        let RuleSet { proxies, has_closures, .. } = &*self.admission.snapshot.set;
        let trust = layer.trusted_proxies.as_ref().or(proxies.trust.as_ref());
        match &self.outer {
            Some(outer)
                if !trust.is_some_and(Trust::has_anyone)
                    || (layer.trusted_proxies.is_none()
                        && std::ptr::eq(proxies, &outer.rules().proxies)) =>
            {
                self.client = outer.client;
            }
            _ => self.client = proxies.find_client(trust, request),
        }
        if let Some(client) = &self.client {
            self.admission.snapshot.backend.diagnosis.note_request(
                client,
                &proxies.header,
                request,
            );
            if *has_closures || self.key_fn.is_some() {
                request.extensions.insert(ClientIp(client.address));
            }
        }
    }

    /// The context of a guard inside this layer.
    #[cfg(feature = "axum")]
    pub(super) fn nested(self: &Arc<Self>) -> Self {
        Self {
            admission: self.admission.with_demands([]),
            client: self.client,
            key_fn: self.key_fn.clone(),
            outer: Some(self.clone()),
            permit: WeakPermit::default(),
            ledger: OnceLock::new(),
        }
    }

    /// The context of the innermost layer that has admitted `request`.
    #[inline]
    pub(super) fn of(request: &Parts) -> Option<&Arc<Self>> {
        request.extensions.get()
    }

    #[inline]
    pub(super) fn rules(&self) -> &RuleSet {
        &self.admission.snapshot.set
    }

    /// Logs what may be wrong with the set-up, for each rule that refused `request` by its address.
    pub(super) fn diagnose_refusal(&self, request: &Parts) {
        let Some(client) = self.client else { return };
        let Admission { snapshot, demands } = &self.admission;
        for demand in demands.iter().filter(|it| !it.reading.ok && it.key.address_count() > 0) {
            let (rule, header) = (&snapshot.rules[demand.rule], &snapshot.set.proxies.header);
            let (name, parts) = (&rule.policy.name, rule.policy.key.as_deref());
            snapshot.backend.diagnosis.note_refusal(
                name,
                demand.reading.now,
                client,
                header,
                request,
            );
            let has_warned = &rule.seen.has_warned_of_missing_key;
            warn_of_missing_key(
                has_warned,
                name,
                &demand.key,
                parts,
                self.key_fn.as_ref(),
                request,
            );
        }
    }

    /// This context and the enclosing ones, innermost first.
    #[inline]
    pub(super) fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |context| context.outer.as_deref())
    }

    /// The enclosing contexts of the same limiter. They all have this context's snapshot.
    #[inline]
    pub(super) fn same_limiter(&self) -> impl Iterator<Item = &Self> {
        same_limiter(self.outer.as_deref(), &self.admission.snapshot)
    }

    /// The tightest decision among this layer's charges, and its guards', that are `wanted`.
    pub(super) fn find_charge(&self, wanted: impl Fn(&Demand) -> bool) -> Option<Decision> {
        let ledger = self.has_ledger().then(|| self.ledger());
        let guarded = ledger.iter().flat_map(|ledger| &ledger.guarded);
        let charges = self.admission.demands.iter().chain(guarded).filter(|demand| wanted(demand));
        charges.map(|demand| self.admission.decision_of(demand)).reduce(Decision::tighter)
    }

    #[inline]
    pub(super) fn has_ledger(&self) -> bool {
        self.ledger.get().is_some()
    }

    pub(super) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(self.ledger.get_or_init(Box::default))
    }

    /// The receipts of the rules that are `wanted`. Each can be taken once. Permits have none.
    pub(super) fn take_receipts(&self, wanted: impl Fn(usize) -> bool) -> Vec<Receipt> {
        let Ledger { guarded, taken, .. } = &mut *self.ledger();
        let mut receipts = Vec::new();
        for (place, demand) in self.admission.demands.iter().chain(&*guarded).enumerate() {
            if !taken.contains(&place) && !demand.ask.quota.is_in_flight() && wanted(demand.rule) {
                taken.push(place);
                receipts.push(Receipt(self.admission.with_demands([demand.clone()])));
            }
        }
        receipts
    }

    /// [`Context::take_receipts`], and the receipts for keys that the handler named.
    pub(super) fn take_refunds(&self, wanted: impl Fn(usize) -> bool) -> Vec<Receipt> {
        let mut receipts = self.take_receipts(&wanted);
        for demand in self.ledger().keyed.extract_if(.., |demand| wanted(demand.rule)) {
            receipts.push(Receipt(self.admission.with_demands([demand])));
        }
        receipts
    }
}

/// `innermost` and the contexts that enclose it, as far as they are of `snapshot`'s limiter.
#[inline]
pub(super) fn same_limiter<'a, 's>(
    innermost: Option<&'a Context>,
    snapshot: &'s Snapshot,
) -> impl Iterator<Item = &'a Context> + use<'a, 's> {
    innermost
        .into_iter()
        .flat_map(Context::chain)
        .filter(|context| context.admission.snapshot.is_same_limiter(snapshot))
}

/// Who is asking, for the limiter.
#[inline]
pub(super) fn origin<'a>(client: &'a Option<Client>, request: &'a Parts) -> Origin<'a> {
    let client = client.as_ref().map(|client| &client.address);
    Origin { request: Some(request), client, is_waiting: false }
}
