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
use tidegate_core::{ConfigError, Op, Usage};

use super::{
    draft::Draft,
    finish::refund,
    layer::RateLimitLayer,
    ledger::{Entry, Kind, LayerConfig, Ledger},
};
use crate::{
    charge::{Charge, Demand},
    limiter::{Decision, Error, Limiter, Need, Snapshot},
    request::KeyPart,
    rules::Cost,
};

impl RateLimitLayer {
    /// A route that answers `GET …?rule=NAME` with the caller's own [`Decision`] as JSON, with
    /// `used`, under this layer's key and the caller's plan. It spends nothing and is never cached.
    /// Any rule but those in `rules` is a 404.
    ///
    /// Add it after `.layer(…)`, so that a client with no quota left can still ask. This needs the
    /// feature `axum`.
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
    ///
    /// # Errors
    ///
    /// A rule is unknown, a shadow, or keyed by route or path.
    pub fn status_route<S: Clone + Send + Sync + 'static>(
        &self,
        rules: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<MethodRouter<S>, Error> {
        let layer = self.0.clone();
        let listed = rules.into_iter().map(|name| listable(&layer.limiter, name.as_ref()));
        let listed: Arc<[Arc<str>]> = listed.collect::<Result<_, _>>()?;
        Ok(get(async move |request: Request| {
            respond(&layer, &listed, request.into_parts().0).await
        }))
    }
}

fn listable(limiter: &Limiter, name: &str) -> Result<Arc<str>, Error> {
    let (held, snapshot) = (limiter.require_rule(name, Need::AnyRule)?, limiter.snapshot());
    match snapshot.set.find(name).and_then(|rule| why_unlisted(&snapshot, rule)) {
        Some(reason) => Err(ConfigError::new("status_route", reason).in_rule(name).into()),
        None => Ok(held),
    }
}

fn why_unlisted(snapshot: &Snapshot, rule: usize) -> Option<&'static str> {
    let mut key = snapshot.policy(rule).key.iter().flatten();
    if snapshot.policy(rule).shadow {
        Some("a shadow rule is not for clients to see")
    } else if key.any(KeyPart::depends_on_path) {
        Some("a rule that is keyed by route or path has no counter for the status route to show")
    } else {
        None
    }
}

async fn respond(layer: &LayerConfig, listed: &[Arc<str>], mut request: Parts) -> Response {
    let answer = |status: StatusCode, body: serde_json::Value| {
        let headers = [(CONTENT_TYPE, "application/json"), (CACHE_CONTROL, "no-store")];
        (status, headers, body.to_string()).into_response()
    };
    let outer = request.extensions.get::<Ledger>().cloned();
    let mut entry = Entry::new(layer.limiter.snapshot(), Kind::Answer);
    entry.begin(layer, outer.as_ref(), &mut request);
    let mut query = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
    let Some((_, name)) = query.find(|(parameter, _)| parameter == "rule") else {
        return answer(StatusCode::BAD_REQUEST, json!({ "error": "Name a rule with ?rule=NAME" }));
    };
    let snapshot = entry.admission.snapshot.clone();
    // A reload may have made a listed rule one that cannot be shown.
    let is_shown = |&rule: &usize| {
        listed.contains(&snapshot.policy(rule).name) && why_unlisted(&snapshot, rule).is_none()
    };
    let Some(rule) = snapshot.set.find(&name).filter(is_shown) else {
        return answer(StatusCode::NOT_FOUND, json!({ "error": "No such rule" }));
    };
    let decision = match standing(&mut entry, outer.as_ref(), rule, listed, &request).await {
        Ok(decision) => decision,
        Err(error) => return error.into_response(),
    };
    if let Some(outer) = outer {
        outer.add(Entry::new(snapshot, Kind::Answer));
    }
    let mut body = json!(decision);
    body["used"] = decision.used().into();
    let mut response = answer(StatusCode::OK, body);
    response.extensions_mut().insert(decision);
    response
}

async fn standing(
    entry: &mut Entry,
    outer: Option<&Ledger>,
    rule: usize,
    listed: &[Arc<str>],
    request: &Parts,
) -> Result<Decision, Error> {
    let (snapshot, mut receipts) = (entry.admission.snapshot.clone(), Vec::new());
    // Mounted under the layer, asking must still not spend what it asks about.
    let charged = outer.map_or_else(Vec::new, |outer| {
        outer.for_each(|entry| {
            if entry.is_of(&snapshot) && entry.kind != Kind::OtherKey {
                receipts.extend(
                    entry.take_receipts(|rule| listed.contains(&snapshot.policy(rule).name)),
                );
            }
        });
        outer.find(&snapshot, |_| true)
    });
    refund(receipts).await;
    if let Some(strict) = charged.iter().find(|it| it.charge.ask.block_for > 0) {
        let reason = "asking could start this rule's penalty; add the status route \
            after `.layer(…)`, or exempt it";
        return Err(ConfigError::new("status_route", reason)
            .in_rule(&snapshot.policy(strict.charge.rule).name)
            .into());
    }

    // This request's path and cost are not those of the requests that the rule counts.
    let policy = snapshot.policy(rule);
    if !policy.enabled || policy.exempts_client(request, entry.client.as_ref()) {
        snapshot.rules[rule].add_exempt(&mut entry.admission.demands, &snapshot.backend.time);
    } else {
        let mut draft = Draft::new(entry, request, None);
        draft.add_at_cost(
            rule,
            if let Cost::Fixed(cost) = policy.cost { cost } else { 1 },
            None,
        )?;
        draft.complete().await?;
    }
    let is_own = |it: &&Demand| it.charge.rule == rule && it.key == entry.admission.demands[0].key;
    let own = charged.iter().find(is_own).filter(|it| it.charge.takes_permits());
    let decided = entry.admission.decide(Op::Peek).await;
    if let Some(own) = own {
        leave_out_permits(&mut entry.admission.demands[0].charge, own.charge.ask.cost);
    }
    entry.admission.conclude(Op::Peek, decided)
}

/// The asking request's own permits cannot go back before its answer, but will be free after it.
fn leave_out_permits(charge: &mut Charge, permits: u32) {
    let cap = charge.quota.max_cost();
    let held = match &mut charge.reading.usage {
        Usage::Counter(counter) => &mut counter.first,
        Usage::Log(leases) => &mut leases.used,
    };
    *held = held.saturating_sub(permits);
    charge.reading.ok |= charge.ask.cost <= cap.saturating_sub(*held);
}
