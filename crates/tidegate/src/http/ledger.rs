//! The one record of what layers and guards have charged a request.

use std::sync::Arc;

use http::{Method, StatusCode, request::Parts};
use smallvec::SmallVec;
use tidegate_memory::Lock;

use crate::{
    charge::{Demand, by_rule},
    limiter::{Admission, Limiter, Permit, Receipt, Snapshot},
    request::{Client, ClientIp, KeyFn, Trust},
    standing::Standing,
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

pub(super) type Entries = SmallVec<[Entry; 1]>;

/// A request's ledger, seen from one layer. The innermost layer's is in the request's extensions.
#[derive(Clone)]
pub(super) struct Ledger {
    /// An `Arc` with no weak count can tell that it is unique without an atomic operation, so the
    /// outermost layer needs no lock.
    pub(super) entries: triomphe::Arc<Lock<Entries>>,
    /// The index of that layer's entry.
    pub(super) layer: usize,
}

/// What one layer, or one check by a guard, has made of a request.
pub(super) struct Entry {
    pub(super) admission: Admission,
    pub(super) client: Option<Client>,
    /// The layer's key closure, or else that of an enclosing layer on the same limiter.
    pub(super) key_fn: Option<KeyFn>,
    pub(super) kind: Kind,
    pub(super) is_head: bool,
    /// The enclosing layer. A request that is retried or split passes an inner layer several times.
    pub(super) parent: Option<usize>,
    /// Held here until the response's body takes it over.
    pub(super) permit: Permit,
    /// Whether an inner layer of the same limiter refused the request, which undoes every charge.
    pub(super) is_undone: bool,
    /// Under the tightest rule, once a layer has needed it for the headers.
    pub(super) standing: Option<Standing>,
    /// Whether a guard has added an entry right inside this one.
    has_guards: bool,
    /// The rules whose receipts are gone.
    taken: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Layer,
    Guard,
    /// A guard's charge to a key that the handler named. It may be someone else's, so it is not shown.
    OtherKey,
    /// A layer's refusal, or the status route's answer. Nothing was charged.
    Answer,
}

impl Entry {
    /// Finds the client and the key closure, for `layer` inside the `outer` one.
    #[inline(always)]
    pub(super) fn begin(
        &mut self,
        layer: &LayerConfig,
        outer: Option<&Ledger>,
        request: &mut Parts,
    ) {
        self.is_head = request.method == Method::HEAD;
        self.key_fn.clone_from(&layer.key);
        let has_client = outer.is_some_and(|outer| self.inherit(layer, outer));
        let Snapshot { set, backend, .. } = &*self.admission.snapshot;
        if !has_client {
            set.proxies.find_client(layer.trusted_proxies.as_ref(), request, &mut self.client);
        }
        if let Some(client) = &self.client {
            backend.diagnosis.note_request(client, &set.proxies.header, request);
            if set.reads_client_ip || self.key_fn.is_some() {
                request.extensions.insert(ClientIp(client.address));
            }
        }
    }

    #[inline(always)]
    pub(super) fn new(snapshot: Arc<Snapshot>, kind: Kind) -> Self {
        let (admission, permit, taken) = (Admission::new(snapshot), Permit::default(), Vec::new());
        Self {
            admission,
            client: None,
            key_fn: None,
            kind,
            is_head: false,
            parent: None,
            permit,
            is_undone: false,
            standing: None,
            has_guards: false,
            taken,
        }
    }

    /// Takes the rules and the key closure from an enclosing layer of the same limiter, and says
    /// whether the client that the enclosing layer found holds. It does unless this layer trusts
    /// proxies of its own: behind a load balancer, a per-route layer would see only the balancer.
    fn inherit(&mut self, layer: &LayerConfig, outer: &Ledger) -> bool {
        let entries = outer.entries.lock();
        let mut enclosing = enclosing(&entries, outer.layer).map(|at| &entries[at]);
        if let Some(same) = enclosing.find(|it| it.is_of(&self.admission.snapshot)) {
            self.admission.snapshot = same.admission.snapshot.clone();
            self.key_fn = self.key_fn.take().or_else(|| same.key_fn.clone());
        }
        let (set, nearest) = (&self.admission.snapshot.set, &entries[outer.layer]);
        self.client = nearest.client;
        match &layer.trusted_proxies {
            Some(trust) => !trust.has_anyone(),
            None => {
                !set.proxies.trust.as_ref().is_some_and(Trust::has_anyone)
                    || Arc::ptr_eq(set, &nearest.admission.snapshot.set)
            }
        }
    }

    /// Whether the entry is of `snapshot`'s limiter.
    pub(super) fn is_of(&self, snapshot: &Snapshot) -> bool {
        Arc::ptr_eq(&self.admission.snapshot.backend, &snapshot.backend)
    }

    pub(super) fn has_refunds(&self) -> bool {
        self.admission
            .charges()
            .any(|charge| self.admission.snapshot.policy(charge.rule).has_refunds())
    }

    /// Whether a response with `status` can earn a refund.
    pub(super) fn may_refund(&self, status: StatusCode) -> bool {
        let mut policies =
            self.admission.charges().map(|it| self.admission.snapshot.policy(it.rule));
        policies.any(|it| !it.refund_when.is_empty() || it.refunds_status(status))
    }

    /// The receipts of the rules that are `wanted`. Each can be taken once. Permits have none.
    pub(super) fn take_receipts(&mut self, wanted: impl Fn(usize) -> bool) -> Vec<Receipt> {
        let mut receipts = Vec::new();
        for demands in by_rule(&self.admission.demands) {
            let charge = &demands[0].charge;
            if !self.taken.contains(&charge.rule)
                && !charge.quota.is_in_flight()
                && wanted(charge.rule)
            {
                self.taken.push(charge.rule);
                receipts.push(Receipt::new(&self.admission.snapshot, demands));
            }
        }
        receipts
    }

    /// Replaces charges with what `receipt` says of them after its refund.
    pub(super) fn update(&mut self, receipt: &Receipt) {
        let refunded = &receipt.admission.demands;
        let is_same =
            |it: &Demand| it.charge.rule == refunded[0].charge.rule && it.key == refunded[0].key;
        let own = self.admission.demands.iter_mut().filter(|it| is_same(it));
        own.zip(refunded).for_each(|(own, refunded)| own.charge = refunded.charge);
        self.standing = None;
    }
}

/// `layer` and the layers around it, innermost first.
pub(super) fn enclosing(entries: &[Entry], layer: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(layer), |&at| entries[at].parent)
}

/// The entries of `layer` and of the guards right inside it.
pub(super) fn own(entries: &[Entry], layer: usize) -> impl Iterator<Item = usize> + Clone {
    let is_guard = move |it: &Entry| {
        it.parent == Some(layer) && matches!(it.kind, Kind::Guard | Kind::OtherKey)
    };
    let end = if entries[layer].has_guards { entries.len() } else { layer + 1 };
    (layer..end).filter(move |&at| at == layer || is_guard(&entries[at]))
}

impl Ledger {
    /// A ledger with one empty entry.
    #[inline(always)]
    pub(super) fn new(snapshot: Arc<Snapshot>) -> Self {
        let entries = SmallVec::from_buf([Entry::new(snapshot, Kind::Layer)]);
        Self { entries: triomphe::Arc::new(Lock::new(entries)), layer: 0 }
    }

    /// The entries, if nothing else holds the ledger.
    #[inline]
    pub(super) fn unshared(&mut self) -> Option<&mut Entries> {
        triomphe::Arc::get_mut(&mut self.entries).map(Lock::get_mut)
    }

    /// Adds `entry` inside this layer, and gives the ledger as seen from there.
    pub(super) fn add(self, entry: Entry) -> Self {
        let mut entries = self.entries.lock();
        entries[self.layer].has_guards |= entry.kind == Kind::Guard;
        entries.push(Entry { parent: Some(self.layer), ..entry });
        let layer = entries.len() - 1;
        drop(entries);
        Self { layer, ..self }
    }

    /// Adds a guard's charge to a key that the handler named. A handler may make them for as long as
    /// it runs, so this takes the place of one that has nothing left to correct, if it can.
    #[cfg(feature = "axum")]
    pub(super) fn add_for_other_key(&self, entry: Entry) {
        /// Past this many entries, a receipt that the handler has not taken is forgotten.
        const MOST_ENTRIES: usize = 1_024;
        let (entry, mut entries) =
            (Entry { parent: Some(self.layer), ..entry }, self.entries.lock());
        entries[self.layer].has_guards = true;
        let is_full = entries.len() >= MOST_ENTRIES;
        let is_spent = |it: &Entry| !it.taken.is_empty() || (is_full && !it.has_refunds());
        match entries.iter_mut().find(|it| {
            it.kind == Kind::OtherKey
                && it.parent == entry.parent
                && it.permit.is_empty()
                && is_spent(it)
        }) {
            Some(spent) => *spent = entry,
            None => entries.push(entry),
        }
    }

    /// Calls `visit` with the entries of this layer, of those around it and of their guards.
    pub(super) fn for_each(&self, mut visit: impl FnMut(&mut Entry)) {
        let entries = &mut *self.entries.lock();
        let places: SmallVec<[usize; 8]> =
            enclosing(entries, self.layer).flat_map(|layer| own(entries, layer)).collect();
        places.into_iter().for_each(|at| visit(&mut entries[at]));
    }

    /// The `wanted` demands that `snapshot`'s limiter has made of the request's own keys.
    pub(super) fn find(
        &self,
        snapshot: &Snapshot,
        wanted: impl Fn(&Demand) -> bool,
    ) -> Vec<Demand> {
        let mut found = Vec::new();
        self.for_each(|entry| {
            if entry.is_of(snapshot) && entry.kind != Kind::OtherKey {
                found.extend(entry.admission.demands.iter().filter(|it| wanted(it)).cloned());
            }
        });
        found
    }
}
