//! Checking a named rule inside a handler.

use std::{fmt, sync::Arc};

use axum::extract::FromRequestParts;
use futures_util::lock::Mutex;
use http::request::Parts;
use tidegate_core::{Key, ToKey};

use super::{
    draft::{Draft, diagnose_refusal},
    extract::ledger,
    ledger::{Entry, Kind, Ledger, enclosing},
};
use crate::{
    charge::{Demand, Source},
    limiter::{Admitted, Decision, Error, admitted},
    request::Caller,
    standing::Standing,
};

/// Extracts a way to check a named rule inside a handler. `?` gives the layer's own 429.
/// This needs the feature `axum`.
///
/// ```
/// use tidegate::{Error, Guard};
///
/// async fn export(guard: Guard) -> Result<&'static str, Error> {
///     guard.check("exports").await?;
///     Ok("started")
/// }
/// ```
pub struct Guard {
    ledger: Ledger,
    request: Parts,
    turn: Turn,
}

/// A request's guards check one at a time, so that each sees what another has charged.
#[derive(Clone, Default)]
struct Turn(Arc<Mutex<()>>);

impl Guard {
    /// Applies `rule` to this request as a layer would, with its key, plan, cost, refunds and
    /// headers. A request is charged once under a rule, however many layers and guards name it.
    /// `None` means that the rule is off or exempts the request. A permit is held until the
    /// response's body has ended.
    ///
    /// # Errors
    ///
    /// A refusal, and whatever else would make the layer answer in place of the handler.
    pub async fn check(&self, rule: &str) -> Result<Option<Decision>, Error> {
        self.apply(rule).await.map_err(|error| self.addressed(error))
    }

    /// Charges `cost` to `key` under `rule`, at the quota of the request's plan. The rule's refunds
    /// apply, and [`Receipts`](crate::Receipts) has its receipt. The key may be someone else's, so
    /// its numbers are sent only if the handler returns them.
    ///
    /// # Errors
    ///
    /// As for [`Guard::check`].
    pub async fn check_key(
        &self,
        rule: &str,
        key: impl ToKey,
        cost: u32,
    ) -> Result<Admitted, Error> {
        self.apply_to_key(rule, Key::new(key), cost).await.map_err(|error| self.addressed(error))
    }

    async fn apply(&self, name: &str) -> Result<Option<Decision>, Error> {
        let _turn = self.turn.0.lock().await;
        let (ledger, mut entry, rule) = self.begin(name, Kind::Guard)?;
        let mut draft = Draft::new(&mut entry, &self.request, Some(&self.ledger));
        draft.add(rule, None)?;
        let admitted = draft.admit().await;
        entry.permit = admitted.inspect_err(|_| diagnose_refusal(&entry, &self.request))?;
        let snapshot = entry.admission.snapshot.clone();
        ledger.add(entry);
        let is_charge = |it: &Demand| it.charge.rule == rule && it.charge.source != Source::Exempt;
        let demands = self.ledger.find(&snapshot, is_charge);
        Ok((!demands.is_empty()).then(|| Decision::of(&snapshot, Standing::tightest(&demands).0)))
    }

    async fn apply_to_key(&self, name: &str, key: Key, cost: u32) -> Result<Admitted, Error> {
        let (ledger, mut entry, rule) = self.begin(name, Kind::OtherKey)?;
        *entry.admission.snapshot.rules[rule].add_demand(cost, &mut entry.admission.demands) = key;
        let mut draft = Draft::new(&mut entry, &self.request, None);
        draft.find_quota(rule);
        entry.permit = draft.admit().await?;
        let decision = entry.admission.decision();
        ledger.add_for_other_key(entry);
        admitted(decision)
    }

    /// The nearest layer whose limiter has the rule `name`, an empty entry for it, and the rule.
    fn begin(&self, name: &str, kind: Kind) -> Result<(Ledger, Entry, usize), Error> {
        let entries = self.ledger.entries.lock();
        let mut layers = enclosing(&entries, self.ledger.layer);
        let found =
            layers.find_map(|at| Some((at, entries[at].admission.snapshot.set.find(name)?)));
        let (layer, rule) = found.ok_or_else(|| Error::unknown_rule(name))?;
        let Entry { admission, client, key_fn, .. } = &entries[layer];
        let mut entry = Entry::new(admission.snapshot.clone(), kind);
        (entry.client, entry.key_fn) = (*client, key_fn.clone());
        Ok((Ledger { layer, ..self.ledger.clone() }, entry, rule))
    }

    fn addressed(&self, mut error: Error) -> Error {
        error.0.caller = Caller::of(&self.request);
        error
    }
}

impl<S: Sync> FromRequestParts<S> for Guard {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Error> {
        let ledger = ledger(request, "Guard")?.clone();
        let turn = request.extensions.get_or_insert_default::<Turn>().clone();
        Ok(Self { ledger, request: request.clone(), turn })
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").finish_non_exhaustive()
    }
}
