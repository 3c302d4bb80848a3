//! The route that tells a client where it stands.

use std::sync::Arc;

use axum::{
    extract::Request,
    response::{IntoResponse, Response},
    routing::{MethodRouter, get},
};
use http::{
    StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE},
    request::Parts,
};
use serde_json::json;
use tidegate_core::{ConfigError, Reading};

use super::{
    RateLimitLayer,
    context::Context,
    draft::Draft,
    gate::Gate,
    report::{mark_reported, refund},
};
use crate::{Decision, Error, limiter::Charge, rules::KeyPart};

impl RateLimitLayer {
    /// A route that answers `GET …?rule=NAME` with the caller's own [`Decision`] as JSON, under
    /// this layer's key and the caller's plan. It spends nothing and is never cached. Any rule but
    /// those in `rules` is a 404.
    ///
    /// Add it after `.layer(…)`, so that a client with no quota left can still ask.
    ///
    /// ```
    /// # use axum::{Router, routing::post};
    /// # use tidegate::{RateLimitLayer, Rule, Rules};
    /// # let rules = Rules::builder().rule("api", Rule::new(100, "1m")).build()?;
    /// let layer = RateLimitLayer::new(rules);
    /// let app: Router = Router::new()
    ///     .route("/messages", post("sent"))
    ///     .layer(layer.clone())
    ///     .route("/rate-limit", layer.status_route(["api"])?);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn status_route<S: Clone + Send + Sync + 'static>(
        &self,
        rules: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<MethodRouter<S>, Error> {
        let gate = self.0.clone();
        let listed = rules.into_iter().map(|name| listable(&gate, name.as_ref()));
        let listed: Arc<[usize]> = listed.collect::<Result<_, _>>()?;
        Ok(get(
            |request: Request| async move { respond(&gate, &listed, request.into_parts().0).await },
        ))
    }
}

fn listable(gate: &Gate, name: &str) -> Result<usize, Error> {
    let rule = gate.limiter.0.find(name)?;
    let policy = gate.limiter.0.policy(rule);
    let reason = if policy.shadow {
        "a shadow rule is not for clients to see"
    } else if policy.key.iter().flatten().any(|part| matches!(part, KeyPart::Route)) {
        "a rule that is keyed by route has no counter for the status route to show"
    } else {
        return Ok(rule);
    };
    Err(ConfigError::new("status_route", reason).in_rule(name).into())
}

async fn respond(gate: &Arc<Gate>, listed: &[usize], request: Parts) -> Response {
    let answer = |status: StatusCode, body: serde_json::Value| {
        let headers = [(CONTENT_TYPE, "application/json"), (CACHE_CONTROL, "no-store")];
        (status, headers, body.to_string()).into_response()
    };
    let mut query = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
    let Some((_, name)) = query.find(|(parameter, _)| parameter == "rule") else {
        return answer(StatusCode::BAD_REQUEST, json!({ "error": "Name a rule with ?rule=NAME" }));
    };
    let Some(rule) = gate.limiter.0.find(&name).ok().filter(|rule| listed.contains(rule)) else {
        return answer(StatusCode::NOT_FOUND, json!({ "error": "No such rule" }));
    };
    match standing(gate, rule, listed, request).await {
        Ok(decision) => {
            let mut response = answer(StatusCode::OK, json!(decision));
            mark_reported(Some(decision), true, response.extensions_mut());
            response
        }
        Err(error) => error.into_response(),
    }
}

async fn standing(
    gate: &Arc<Gate>,
    rule: usize,
    listed: &[usize],
    request: Parts,
) -> Result<Decision, Error> {
    let (engine, mut context) = (&gate.limiter.0, Context::new(gate, &request));
    // Mounted under the layer, asking must still not spend what it asks about.
    let is_listed = |charge: &Charge| listed.contains(&charge.rule);
    refund(context.kin().flat_map(|outer| outer.take_receipts(is_listed, usize::MAX)).collect())
        .await;
    if let Some(strict) =
        context.kin().flat_map(|outer| &outer.charges).find(|charge| charge.ask.block_for > 0)
    {
        let reason = "asking could start this rule's penalty; add the status route \
            after `.layer(…)`, or exempt it";
        return Err(ConfigError::new("status_route", reason)
            .in_rule(&engine.policy(strict.rule).name)
            .into());
    }

    let mut draft = Draft::new(gate, &mut context, &request);
    draft.add_for_status(rule)?;
    let lookups = draft.lookups;
    context.finish(lookups).await?;
    let policy = engine.policy(rule);
    let [charge] = &mut context.charges[..] else {
        let reading = Reading::untouched(engine.time.now());
        return Ok(engine.decision(&Charge { reading, ..Charge::new(rule, policy.ask(0)) }));
    };
    gate.limiter.peek_at(charge).await
}
