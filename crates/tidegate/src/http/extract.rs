//! What an Axum handler can take from the layer.

use std::{convert::Infallible, fmt, net::IpAddr, sync::Arc};

use axum::{
    extract::{FromRequestParts, OptionalFromRequestParts},
    response::{IntoResponseParts, ResponseParts},
};
use http::request::Parts;
use tidegate_core::{ConfigError, ToKey};

use super::{Caller, context::Context, draft::Draft, report::mark_reported};
use crate::{Decision, Error, Receipt};

fn context<'a>(request: &'a Parts, extractor: &str) -> Result<&'a Arc<Context>, Error> {
    let reason = "this extractor needs a `RateLimitLayer` around its route";
    Context::of(request).ok_or_else(|| ConfigError::new(extractor, reason).into())
}

fn tightest(context: &Arc<Context>) -> Option<Decision> {
    context.chain().flat_map(Context::own_decisions).reduce(Decision::tighter)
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
        context.client.map(|client| Self(client.address)).ok_or_else(|| context.gate.no_address())
    }
}

/// Extracts the receipts of what the layers charged, to refund or settle after the work.
///
/// A receipt that the handler takes is not refunded by response.
pub struct Receipts(Arc<Context>);

impl Receipts {
    /// The receipt of `rule`, if that rule charged this request and it was not taken before.
    pub fn take(&self, rule: &str) -> Option<Receipt> {
        self.0.chain().find_map(|context| {
            let rule = context.gate.limiter.0.find(rule).ok()?;
            context.take_receipts(|charge| charge.rule == rule, 1).pop()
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
    outer: Arc<Context>,
    request: Parts,
}

impl Guard {
    /// Applies `rule` to this request as a layer would, with its key, plan, cost and refunds. It is
    /// not charged again if a layer has charged it. `None` means that the rule exempts the request.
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
        let query = self.outer.gate.limiter.query(rule, key).cost(cost);
        query.limit().await.map_err(|error| self.addressed(error))
    }

    async fn apply(&self, rule: &str) -> Result<Option<Decision>, Error> {
        let engine = &self.outer.gate.limiter.0;
        let rule = engine.find(rule)?;
        let mut context = Context::new(&self.outer.gate, &self.request);
        let mut draft = Draft::new(&self.outer.gate, &mut context, &self.request);
        draft.add(rule, None)?;
        let lookups = draft.lookups;
        context.admit(lookups).await?;
        let Some(charge) = context.charges.pop() else {
            return Ok(context.outer_charges(rule).next().map(|charge| engine.decision(charge)));
        };
        let decision = engine.decision(&charge);
        self.outer.adopt(charge);
        Ok(Some(decision))
    }

    fn addressed(&self, error: Error) -> Error {
        error.for_caller(Caller::of(&self.request))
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
