//! What an Axum handler can take from the layer.

use std::{convert::Infallible, fmt, net::IpAddr};

use axum::{
    extract::{FromRequestParts, OptionalFromRequestParts},
    response::{IntoResponseParts, ResponseParts},
};
use http::request::Parts;
use tidegate_core::{ConfigError, ToKey};

use super::{Caller, context::Context, future::mark_reported, gate::Draft};
use crate::{Decision, Error, Receipt};

fn context<'a>(request: &'a mut Parts, extractor: &str) -> Result<&'a mut Context, Error> {
    let reason = "this extractor needs a `RateLimitLayer` around its route";
    request.extensions.get_mut().ok_or_else(|| ConfigError::new(extractor, reason).into())
}

/// The tightest decision of the layers around the handler. Take `Option<Decision>` where a
/// request may be exempt or match no rule.
impl<S: Sync> FromRequestParts<S> for Decision {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Error> {
        let reason = "no rule applied to this request; take an `Option<Decision>`";
        context(request, "Decision")?
            .decision()
            .ok_or_else(|| ConfigError::new("Decision", reason).into())
    }
}

impl<S: Sync> OptionalFromRequestParts<S> for Decision {
    type Rejection = Infallible;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Option<Self>, Infallible> {
        Ok(request.extensions.get::<Context>().and_then(Context::decision))
    }
}

/// Returning `(decision, body)` sends the decision's headers, unless a layer's is tighter.
impl IntoResponseParts for Decision {
    type Error = Infallible;

    fn into_response_parts(self, mut response: ResponseParts) -> Result<ResponseParts, Infallible> {
        response.headers_mut().extend(self.headers());
        mark_reported(Some(self), false, response.extensions_mut());
        Ok(response)
    }
}

/// Extracts the client's address as the layer found it, through trusted proxies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientIp(pub IpAddr);

impl<S: Sync> FromRequestParts<S> for ClientIp {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Error> {
        let context = context(request, "ClientIp")?;
        context.address.map(Self).ok_or_else(|| context.gate.no_address())
    }
}

/// Extracts the receipts of what the layers charged, to refund or settle after the work.
///
/// A rule that refunds by response keeps its receipt.
#[derive(Debug)]
pub struct Receipts(Vec<Receipt>);

impl Receipts {
    /// The receipt of `rule`, if that rule charged this request and it was not taken before.
    pub fn take(&mut self, rule: &str) -> Option<Receipt> {
        let is_of_rule =
            |receipt: &Receipt| &*receipt.limiter.0.policy(receipt.charge.rule).name == rule;
        self.0.iter().position(is_of_rule).map(|place| self.0.remove(place))
    }
}

impl<S: Sync> FromRequestParts<S> for Receipts {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Error> {
        Ok(Self(context(request, "Receipts")?.take_receipts()))
    }
}

/// Extracts a way to check a named rule inside a handler. `?` gives the layer's own 429.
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
    context: Context,
    request: Parts,
}

impl Guard {
    /// Applies `rule` to this request as a layer would, with its key, plan and cost. It is not
    /// charged again if a layer has charged it. `None` means that the rule exempts the request.
    pub async fn check(&self, rule: &str) -> Result<Option<Decision>, Error> {
        self.apply(rule).await.map_err(|error| self.addressed(error))
    }

    /// Charges `cost` to `key` under `rule`.
    pub async fn check_key(
        &self,
        rule: &str,
        key: impl ToKey,
        cost: u32,
    ) -> Result<Decision, Error> {
        let query = self.context.gate.limiter.query(rule, key).cost(cost);
        query.limit().await.map_err(|error| self.addressed(error))
    }

    async fn apply(&self, rule: &str) -> Result<Option<Decision>, Error> {
        let gate = &self.context.gate;
        let rule = gate.limiter.0.find(rule)?;
        if let Some(decision) = self.context.earlier_decision(rule) {
            return Ok(Some(decision));
        }
        let mut draft =
            Draft::new(gate.clone(), &self.request, Some(Box::new(self.context.clone())));
        draft.add(gate, rule, None, &self.request)?;
        Ok(draft.charge().await?.own_decisions().next())
    }

    fn addressed(&self, error: Error) -> Error {
        error.for_caller(Caller::of(&self.request.headers))
    }
}

impl<S: Sync> FromRequestParts<S> for Guard {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Error> {
        Ok(Self { context: context(request, "Guard")?.clone(), request: request.clone() })
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").finish_non_exhaustive()
    }
}
