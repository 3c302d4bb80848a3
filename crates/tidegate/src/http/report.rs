//! What is left to do once the inner service has answered: refunds, and the headers.

use std::sync::atomic::Ordering::{Acquire, Release};

use futures_util::{FutureExt, future::join_all};
use http::{Extensions, Response, response};
use tidegate_core::Ask;

use super::{context::Context, headers::write_outcome, write_headers};
use crate::{Decision, Receipt, limiter::Source};

/// A response extension by which inner layers and handlers tell outer layers what they decided.
#[derive(Clone)]
struct Reported {
    decision: Decision,
    /// The headers of a refusal or a status stay its own, even if it has quota left.
    is_final: bool,
}

pub(super) fn mark_reported(
    decision: Option<Decision>,
    is_final: bool,
    extensions: &mut Extensions,
) {
    if let Some(decision) = decision {
        extensions.insert(Reported { decision, is_final });
    }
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

impl Context {
    #[inline]
    pub(super) fn may_refund(&self) -> bool {
        self.is_refused_within.load(Acquire)
            || self.has_adopted.load(Acquire)
            || self
                .charges
                .iter()
                .any(|charge| self.gate.limiter.0.policy(charge.rule).refunds_by_response())
    }

    /// The receipts that `response` earns back, but for those that a handler has taken.
    pub(super) fn earned_refunds(&self, response: &response::Parts) -> Vec<Receipt> {
        let is_undone = self.is_refused_within.load(Acquire);
        self.take_receipts(
            |charge| is_undone || self.gate.limiter.0.policy(charge.rule).refunds(response),
            usize::MAX,
        )
    }

    /// One limiter's rules pass or fail together, even from different layers.
    pub(super) fn undo_outer_charges(&self) {
        self.kin().skip(1).for_each(|outer| outer.is_refused_within.store(true, Release));
    }

    /// Writes the tightest limit of this layer, as it stands after `refunded`, and of the others.
    #[inline]
    pub(super) fn report<B>(&self, refunded: &[Receipt], response: &mut Response<B>) {
        let engine = &self.gate.limiter.0;
        let style = &engine.rules.0.style;
        let inner = response.extensions().get::<Reported>();
        if let ([only], [], None, None) = (&self.charges[..], refunded, &self.outer, inner)
            && let (Ask { quota, cost, shadow: false, .. }, Source::Memory) =
                (&only.ask, only.source)
        {
            let (rule, outcome) =
                (&engine.policy(only.rule).name, only.reading.outcome(quota, *cost));
            return write_outcome(rule, quota, &outcome, style, response.headers_mut());
        } else if self.charges.is_empty() {
            return;
        }

        let own = self.charges.iter().map(|charge| {
            let refund = refunded.iter().find(|receipt| receipt.charge.rule == charge.rule);
            engine.decision(refund.map_or(charge, |receipt| &receipt.charge))
        });
        // An outer rule that may yet be refunded is left to its own layer.
        let outer = self.chain().skip(1).flat_map(Self::own_decisions);
        let outer = outer.filter(|decision| !decision.policy.refunds_by_response());
        let is_final = inner.is_some_and(|inner| inner.is_final);
        let is_shared = inner.is_some() || self.outer.is_some();
        let inner = inner.map(|inner| inner.decision.clone());
        let tightest =
            if is_final { inner } else { own.chain(outer).chain(inner).reduce(Decision::tighter) };
        if let Some(tightest) = &tightest {
            write_headers(tightest, style, response.headers_mut());
        }
        mark_reported(tightest.filter(|_| is_shared), is_final, response.extensions_mut());
    }
}
