//! What an Axum handler can take from the layer.

use std::{convert::Infallible, fmt, sync::Arc};

use axum::{
    extract::{FromRequestParts, OptionalFromRequestParts},
    response::{IntoResponseParts, ResponseParts},
};
use http::request::Parts;
use tidegate_core::{ConfigError, Key, ToKey};

use super::{
    context::{Context, origin},
    draft::Draft,
    finish::tell_outer_layers,
};
use crate::request::{Caller, ClientIp};
use crate::{
    demand::Demand,
    limiter::{Admitted, Decision, Error, Permit, Receipt, admitted},
    standing::Source,
};

fn context<'a>(request: &'a Parts, extractor: &str) -> Result<&'a Arc<Context>, Error> {
    let reason = "this extractor needs a `RateLimitLayer` around its route";
    Context::of(request).ok_or_else(|| ConfigError::new(extractor, reason).into())
}

fn tightest(context: &Arc<Context>) -> Option<Decision> {
    context.chain().flat_map(|context| context.admission.decisions()).reduce(Decision::tighter)
}

/// The tightest decision of the layers around the handler. Take `Option<Decision>` where a
/// request may be exempt or match no rule.
impl<S: Sync> FromRequestParts<S> for Decision {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Error> {
        let reason = "no rule applied to this request; take an `Option<Decision>`";
        tightest(context(request, "Decision")?)
            .ok_or_else(|| ConfigError::new("Decision", reason).into())
    }
}

impl<S: Sync> OptionalFromRequestParts<S> for Decision {
    type Rejection = Infallible;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Option<Self>, Infallible> {
        Ok(Context::of(request).and_then(tightest))
    }
}

/// Returning `(decision, body)` sends the decision's headers, unless a layer's is tighter.
impl IntoResponseParts for Decision {
    type Error = Infallible;

    fn into_response_parts(self, mut response: ResponseParts) -> Result<ResponseParts, Infallible> {
        response.headers_mut().extend(self.headers());
        tell_outer_layers(Some(self), false, response.extensions_mut());
        Ok(response)
    }
}

impl IntoResponseParts for Admitted {
    type Error = Infallible;

    fn into_response_parts(self, response: ResponseParts) -> Result<ResponseParts, Infallible> {
        Decision::from(self).into_response_parts(response)
    }
}

impl<S: Sync> FromRequestParts<S> for ClientIp {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Error> {
        let context = context(request, "ClientIp")?;
        context
            .client
            .map(|client| Self(client.address))
            .ok_or_else(|| Error::new(context.admission.snapshot.backend.diagnosis.no_address()))
    }
}

/// Extracts the receipts of what the layers charged, to refund or settle after the work.
///
/// A receipt that the handler takes is not refunded by response. This needs the feature `axum`.
///
/// ```
/// use tidegate::{Error, Receipts};
///
/// async fn complete(receipts: Receipts) -> Result<&'static str, Error> {
///     if let Some(receipt) = receipts.take("tokens") {
///         receipt.settle(120).await?; // what the work really cost
///     }
///     Ok("done")
/// }
/// ```
pub struct Receipts(Arc<Context>);

impl Receipts {
    /// The receipt of `rule`, if that rule charged this request and it was not taken before.
    pub fn take(&self, rule: &str) -> Option<Receipt> {
        self.0.chain().find_map(|context| {
            let wanted = context.admission.snapshot.set.find(rule)?;
            context.take_receipts(|rule| rule == wanted).pop()
        })
    }
}

impl fmt::Debug for Receipts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipts").finish_non_exhaustive()
    }
}

impl<S: Sync> FromRequestParts<S> for Receipts {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Error> {
        Ok(Self(context(request, "Receipts")?.clone()))
    }
}

/// The permits that the layers around the handler hold for this request, and those that guards have
/// taken so far. They are freed once the response has ended and this is dropped too.
impl<S: Sync> FromRequestParts<S> for Permit {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Error> {
        let of_layer = |layer: &Context| layer.permit.upgrade().and(layer.ledger().permit.clone());
        Ok(context(request, "Permit")?.chain().map(of_layer).fold(Self::default(), Self::and))
    }
}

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
    outer: Arc<Context>,
    request: Parts,
}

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
    /// apply. The key may be someone else's, so its numbers are sent only if the handler returns them.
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
        // One at a time, so that a check sees what another has charged.
        let guards = self.outer.ledger().guard_lock.clone();
        let _turn = guards.lock().await;
        let (mut context, rule) = (self.outer.nested(), self.find(name)?);
        let mut draft = Draft::new(&mut context, &self.request);
        draft.add_matching(Some(name))?;
        draft.complete().await?;
        let admitted = context.admission.admit(&origin(&self.outer.client, &self.request)).await;
        self.keep(admitted.inspect_err(|_| context.diagnose_refusal(&self.request))?);
        self.outer.ledger().guarded.extend(context.admission.demands.drain(..));
        let is_charge = |it: &Demand| it.rule == rule && it.source != Source::Disabled;
        Ok(context.same_limiter().find_map(|outer| outer.find_charge(is_charge)))
    }

    async fn apply_to_key(&self, name: &str, key: Key, cost: u32) -> Result<Admitted, Error> {
        let (mut context, rule) = (self.outer.nested(), self.find(name)?);
        let mut draft = Draft::new(&mut context, &self.request);
        draft.add_with_key(rule, cost, key);
        draft.complete().await?;
        self.keep(context.admission.admit(&origin(&self.outer.client, &self.request)).await?);
        if context.rules().policies[rule].has_refunds() {
            self.outer.ledger().keyed.extend(context.admission.demands.iter().cloned());
        }
        admitted(context.admission.decision())
    }

    /// Holds `permit` until the response's body has ended.
    fn keep(&self, permit: Permit) {
        if !permit.is_empty() {
            let kept = &mut self.outer.ledger().permit;
            *kept = std::mem::take(kept).and(permit);
        }
    }

    fn find(&self, name: &str) -> Result<usize, Error> {
        self.outer.admission.snapshot.set.find(name).ok_or_else(|| Error::unknown_rule(name))
    }

    fn addressed(&self, mut error: Error) -> Error {
        error.0.caller = Caller::of(&self.request);
        error
    }
}

impl<S: Sync> FromRequestParts<S> for Guard {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Error> {
        Ok(Self { outer: context(request, "Guard")?.clone(), request: request.clone() })
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").finish_non_exhaustive()
    }
}
