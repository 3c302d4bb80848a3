//! What is left to do once the inner service has answered: refunds, and the headers.

use futures_util::{FutureExt, future::join_all};
use http::{HeaderMap, Response, response};
use tidegate_core::Reading;

use super::{
    context::Context,
    headers::{is_another_refusal, write_headers, write_lists, write_numbers},
    rpc_ending::{RpcEnding, grpc_succeeded},
};
use crate::rules::{RuleSet, Style};
use crate::{
    demand::Demand,
    limiter::{Admission, Decision, Receipt},
    standing::Source,
};

/// Keeps both IETF lists inside the 4 KB that nginx allows the head of a response.
const MOST_LISTED: usize = 16;

/// A response extension by which inner layers and handlers tell enclosing layers what they decided.
#[derive(Clone)]
struct InnerDecision {
    decision: Decision,
    /// The headers of a refusal or a status stay its own, even if another rule has less left.
    is_final: bool,
    /// Every rule that applied further in, if the header style lists them.
    listed: Vec<Decision>,
}

#[cfg(feature = "axum")]
pub(super) fn tell_outer_layers(
    decision: Option<Decision>,
    is_final: bool,
    to: &mut http::Extensions,
) {
    if let Some(decision) = decision {
        to.insert(InnerDecision { decision, is_final, listed: Vec::new() });
    }
}

/// Whether [`earned_refunds`] could find any.
#[inline(always)]
pub(super) fn may_refund(context: &Context, http: &RuleSet) -> bool {
    let has_refunds = |demand: &Demand| http.policies[demand.rule].has_refunds();
    context.has_ledger() || (http.has_refunds && context.admission.demands.iter().any(has_refunds))
}

/// The receipts that an RPC earns back if its body ends in success.
pub(super) struct LateRefund {
    pub(super) ending: RpcEnding,
    pub(super) receipts: Vec<Receipt>,
}

/// The receipts that `response` earns back, now and later, but for those that a handler has taken.
pub(super) fn earned_refunds(
    context: &Context,
    response: &response::Parts,
) -> (Vec<Receipt>, Option<Box<LateRefund>>) {
    let (rules, is_undone) = (&context.rules().policies, context.ledger().is_undone);
    let (ending, has_failed) =
        (RpcEnding::of(response), grpc_succeeded(&response.headers) == Some(false));
    let has_status = |rule: usize| {
        !has_failed
            && rules[rule].refund_statuses.iter().any(|it| it.contains(&response.status.as_u16()))
    };
    let is_free = |rule: usize| {
        (ending.is_none() && has_status(rule))
            || rules[rule].refund_when.iter().any(|is_free| is_free.0(response))
    };
    let receipts = context.take_refunds(|rule| is_undone || is_free(rule));
    let late =
        ending.map(|ending| LateRefund { ending, receipts: context.take_refunds(has_status) });
    (receipts, late.filter(|late| !late.receipts.is_empty()).map(Box::new))
}

/// Makes the refunds that are not made yet. The response waits for them, so that the client's
/// next request finds its quota back. One that fails has been logged, and leaves the charge.
pub(super) async fn refund(mut receipts: Vec<Receipt>) -> Vec<Receipt> {
    join_all(receipts.iter_mut().map(|receipt| receipt.correct(0))).await;
    receipts
}

/// Makes the refunds that need no store, and says whether that was all of them.
pub(super) fn refund_locally(receipts: &mut [Receipt]) -> bool {
    receipts
        .iter_mut()
        .all(|receipt| receipt.is_local() && receipt.correct(0).now_or_never().is_some())
}

/// Writes the tightest limit of this layer and its guards, as it stands after `refunded`, and of the
/// other layers.
#[inline(always)]
pub(super) fn add_headers<B>(
    context: &Context,
    style: &Style,
    guarded: &[Demand],
    refunded: &[Receipt],
    response: &mut Response<B>,
) {
    let Admission { snapshot, demands } = &context.admission;
    let has_inner = response.extensions().get::<InnerDecision>().is_some();
    let is_alone = !has_inner && context.outer.is_none();
    if (demands.is_empty() && guarded.is_empty())
        || (is_alone && style.header_count == 0)
        || (!has_inner && is_another_refusal(response))
    {
        return;
    }
    let lists_more = style.list.is_some() && demands.len() > 1;
    if !is_alone || !guarded.is_empty() || !refunded.is_empty() || lists_more {
        return add_merged_headers(context, guarded, refunded, response);
    }
    write_headers(snapshot, &Demand::tightest(demands).standing(), style, response.headers_mut());
}

/// [`add_headers`] where this layer's demands alone do not tell it all.
#[inline(never)]
fn add_merged_headers<B>(
    context: &Context,
    guarded: &[Demand],
    refunded: &[Receipt],
    response: &mut Response<B>,
) {
    let (admission, style) = (&context.admission, &context.rules().style);
    let inner = response.extensions_mut().remove::<InnerDecision>();
    let has_others = inner.is_some() || context.outer.is_some();
    let own = admission.demands.iter().chain(guarded).map(|demand| {
        let is_same = |it: &Demand| it.rule == demand.rule && it.key == demand.key;
        let refund = refunded.iter().rfind(|receipt| is_same(&receipt.0.demands[0]));
        refund.map_or_else(|| admission.decision_of(demand), Receipt::decision)
    });
    // Another limiter's enclosing layer may not write these headers. Its rule that may yet be
    // refunded is left to it all the same.
    let outer = context.outer.iter().flat_map(|outer| outer.chain()).map(|outer| &outer.admission);
    let outer = outer.filter(|outer| !outer.snapshot.is_same_limiter(&admission.snapshot));
    let outer = outer.flat_map(Admission::decisions);
    let outer = outer.filter(|it| !it.snapshot.set.policies[it.standing.rule].has_refunds());
    let is_final = inner.as_ref().is_some_and(|inner| inner.is_final);
    let mut listed = Vec::new();
    if style.list.is_some() {
        let further_in = inner.iter().flat_map(|it| it.listed.iter().chain([&it.decision]));
        listed.extend(own.clone().chain(further_in.cloned()));
    }
    let inner = inner.map(|inner| inner.decision);
    let tightest =
        if is_final { inner } else { own.chain(outer).chain(inner).reduce(Decision::tighter) };
    let Some(tightest) = tightest else { return };
    write_numbers(&tightest.standing, style, response.headers_mut());
    list_rules(&tightest, &listed, context, response.headers_mut());
    if has_others {
        response.extensions_mut().insert(InnerDecision { decision: tightest, is_final, listed });
    }
}

/// Adds to the layer's own refusal what its other rules and the enclosing layers need.
pub(super) fn finish_refusal<B>(context: &Context, decision: Decision, response: &mut Response<B>) {
    let (admission, mut listed) = (&context.admission, Vec::new());
    if context.rules().style.list.is_some() {
        // A refusal that was remembered, or a closed rule's, has not read every rule's counter.
        let are_all_read = admission.is_local() && decision.standing.source != Source::Closed;
        let is_read =
            |reading: &Reading| are_all_read || *reading != Reading::untouched(reading.now);
        let demands = admission.demands.iter().filter(|demand| is_read(&demand.reading));
        listed.extend(demands.map(|demand| admission.decision_of(demand)));
        list_rules(&decision, &listed, context, response.headers_mut());
    }
    if context.outer.is_some() {
        response.extensions_mut().insert(InnerDecision { decision, is_final: true, listed });
    }
}

/// Names each rule once in the IETF lists, with `tightest` first for clients that read only one.
fn list_rules(
    tightest: &Decision,
    others: &[Decision],
    context: &Context,
    headers: &mut HeaderMap,
) {
    let Some(style) = context.rules().style.list else { return };
    let mut names = foldhash::HashSet::default();
    let all = [tightest].into_iter().chain(others).map(|it| (it.rule(), it.standing));
    let enforced = all.filter(|(name, standing)| standing.is_enforced() && names.insert(*name));
    let listed = Vec::from_iter(enforced.take(MOST_LISTED));
    if !listed.is_empty() {
        write_lists(&listed, style, headers);
    }
}
