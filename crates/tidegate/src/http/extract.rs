//! What an Axum handler can take from the layer.

use std::{convert::Infallible, fmt};

use axum::{
    extract::{FromRequestParts, OptionalFromRequestParts},
    response::{IntoResponseParts, ResponseParts},
};
use http::request::Parts;
use tidegate_core::ConfigError;

use super::ledger::{Kind, Ledger};
use crate::{
    limiter::{Admitted, Decision, Error, Permit, Receipt},
    request::ClientIp,
};

pub(super) fn ledger<'a>(request: &'a Parts, extractor: &str) -> Result<&'a Ledger, Error> {
    let reason = "this extractor needs a `RateLimitLayer` around its route";
    request.extensions.get().ok_or_else(|| ConfigError::new(extractor, reason).into())
}

fn tightest(ledger: &Ledger) -> Option<Decision> {
    let mut best: Option<Decision> = None;
    ledger.for_each(|entry| {
        if entry.kind == Kind::Layer && !entry.admission.demands.is_empty() {
            let own = entry.admission.decision();
            best = best
                .take()
                .filter(|best| !own.standing.is_tighter_than(&best.standing))
                .or(Some(own));
        }
    });
    best
}

/// The tightest decision of the layers around the handler. Take `Option<Decision>` where a
/// request may be exempt or match no rule.
impl<S: Sync> FromRequestParts<S> for Decision {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Error> {
        let reason = "no rule applied to this request; take an `Option<Decision>`";
        tightest(ledger(request, "Decision")?)
            .ok_or_else(|| ConfigError::new("Decision", reason).into())
    }
}

impl<S: Sync> OptionalFromRequestParts<S> for Decision {
    type Rejection = Infallible;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Option<Self>, Infallible> {
        Ok(request.extensions.get().and_then(tightest))
    }
}

/// Returning `(decision, body)` sends the decision's headers, unless a layer's is tighter.
impl IntoResponseParts for Decision {
    type Error = Infallible;

    fn into_response_parts(self, mut response: ResponseParts) -> Result<ResponseParts, Infallible> {
        response.headers_mut().extend(self.headers());
        response.extensions_mut().insert(self);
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
        let Ledger { entries, layer } = ledger(request, "ClientIp")?;
        let entry = &entries.lock()[*layer];
        let missing = || Error::new(entry.admission.snapshot.backend.diagnosis.no_address());
        entry.client.map(|client| Self(client.address)).ok_or_else(missing)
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
pub struct Receipts(Ledger);

impl Receipts {
    /// The receipt of `rule`, if that rule charged this request and it was not taken before.
    pub fn take(&self, rule: &str) -> Option<Receipt> {
        let mut receipt = None;
        self.0.for_each(|entry| {
            if receipt.is_none()
                && let Some(wanted) = entry.admission.snapshot.set.find(rule)
            {
                receipt = entry.take_receipts(|rule| rule == wanted).pop();
            }
        });
        receipt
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
        Ok(Self(ledger(request, "Receipts")?.clone()))
    }
}

/// The permits that the layers around the handler hold for this request, and those that guards have
/// taken so far. They are freed once the response has ended and this is dropped too.
impl<S: Sync> FromRequestParts<S> for Permit {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Error> {
        let mut permit = Self::default();
        ledger(request, "Permit")?.for_each(|entry| permit.add(entry.permit.clone()));
        Ok(permit)
    }
}
