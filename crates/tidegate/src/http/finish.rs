//! What is left to do once the inner service has answered: refunds, and the headers.

use futures_util::future::join_all;
use http::{HeaderMap, StatusCode, header::CONTENT_LENGTH, response};

use super::{
    body::Extra,
    headers::{is_another_refusal, write_lists, write_numbers},
    ledger::{Entry, Kind, Ledger, own},
    rpc_ending::{RpcEnding, grpc_succeeded},
};
use crate::{
    charge::{Source, by_rule},
    limiter::{Decision, Permit, Receipt, Snapshot},
    standing::Standing,
};

/// A request that is inside a layer. If it never comes back out, its permits are freed.
pub(super) struct Visit(pub(super) Option<Ledger>);

/// The receipts that an RPC earns back if its body ends in success.
pub(super) struct LateRefund {
    pub(super) ending: RpcEnding,
    pub(super) receipts: Vec<Receipt>,
}

impl Visit {
    /// Writes the headers, and hands over the permits. It does neither if the response may have
    /// earned a refund, or if a shared store has its permits. `shown` is the decision that an inner layer or the handler put in the response.
    pub(super) fn finish_now(
        &mut self,
        status: StatusCode,
        shown: Option<&Decision>,
        headers: &mut HeaderMap,
    ) -> Option<Option<Box<Extra>>> {
        let (ledger, mut locked) = (self.0.as_mut()?, None);
        let layer = ledger.layer;
        let entries = match ledger.entries.is_unique() {
            true => ledger.unshared()?,
            false => &mut **locked.insert(ledger.entries.lock()),
        };
        let Entry { admission, is_undone, .. } = &entries[layer];
        if *is_undone
            || (admission.snapshot.backend.remote.is_some()
                && own(entries, layer).any(|at| entries[at].permit.is_leased()))
            || (admission.snapshot.set.has_refunds
                && own(entries, layer).any(|at| entries[at].may_refund(status)))
        {
            return None;
        }
        let permit = close(entries, layer, status, shown, headers);
        drop(locked);
        self.0 = None;
        Some(Extra::of(permit, None))
    }

    /// [`Visit::finish_now`], after the refunds that `response` has earned. The response waits for
    /// them, so that the client's next request finds its quota back. One with no body waits for the
    /// release of its permits too.
    pub(super) async fn finish(
        self,
        mut response: response::Parts,
    ) -> (response::Parts, Option<Box<Extra>>) {
        let Ledger { entries, layer } = self.0.as_ref().expect("a visit is finished once");
        let (earned, late) = earned_refunds(&mut entries.lock(), *layer, &response);
        let (places, receipts): (Vec<_>, Vec<_>) = earned.into_iter().unzip();
        let refunded = refund(receipts).await;
        let (mut permit, is_head) = {
            let mut entries = entries.lock();
            places.into_iter().zip(&refunded).for_each(|(at, receipt)| entries[at].update(receipt));
            let (status, shown) = (response.status, response.extensions.get());
            (
                close(&mut entries, *layer, status, shown, &mut response.headers),
                entries[*layer].is_head,
            )
        };
        let has_no_body = is_head
            || matches!(response.status.as_u16(), 100..200 | 204 | 304)
            || response.headers.get(CONTENT_LENGTH).is_some_and(|length| length == "0");
        if has_no_body && permit.is_leased() {
            std::mem::take(&mut permit).release().await;
        }
        (response, Extra::of(permit, late))
    }
}

impl Drop for Visit {
    #[inline]
    fn drop(&mut self) {
        if let Some(Ledger { entries, layer }) = &self.0 {
            let permit = take_permits(&mut entries.lock(), *layer);
            drop(permit);
        }
    }
}

/// The receipts that `response` earns back now, each with its entry, and those that it may earn later.
fn earned_refunds(
    entries: &mut [Entry],
    layer: usize,
    response: &response::Parts,
) -> (Vec<(usize, Receipt)>, Option<LateRefund>) {
    let (ending, has_failed) =
        (RpcEnding::of(response), grpc_succeeded(&response.headers) == Some(false));
    let (mut earned, mut later) = (Vec::new(), Vec::new());
    for at in Vec::from_iter(own(entries, layer)) {
        let (snapshot, is_undone) = (entries[at].admission.snapshot.clone(), entries[at].is_undone);
        let has_status =
            |rule: usize| !has_failed && snapshot.policy(rule).refunds_status(response.status);
        let is_free = |rule: usize| {
            is_undone
                || (ending.is_none() && has_status(rule))
                || snapshot.policy(rule).refund_when.iter().any(|is_free| is_free.0(response))
        };
        earned.extend(entries[at].take_receipts(is_free).into_iter().map(|receipt| (at, receipt)));
        later.extend(entries[at].take_receipts(has_status));
    }
    (
        earned,
        ending.filter(|_| !later.is_empty()).map(|ending| LateRefund { ending, receipts: later }),
    )
}

/// Makes the refunds together.
pub(super) async fn refund(mut receipts: Vec<Receipt>) -> Vec<Receipt> {
    join_all(receipts.iter_mut().map(|receipt| receipt.correct(0))).await;
    receipts
}

#[inline]
fn take_permits(entries: &mut [Entry], layer: usize) -> Permit {
    let mut permit = std::mem::take(&mut entries[layer].permit);
    for guard in entries[layer + 1..]
        .iter_mut()
        .filter(|it| it.parent == Some(layer) && it.kind != Kind::Layer)
    {
        permit.add(std::mem::take(&mut guard.permit));
    }
    permit
}

/// Writes the tightest of the request's charges as headers, and gives the layer's permits.
#[inline(always)]
fn close(
    entries: &mut [Entry],
    layer: usize,
    status: StatusCode,
    shown: Option<&Decision>,
    headers: &mut HeaderMap,
) -> Permit {
    let has_charges = own(entries, layer)
        .any(|at| entries[at].kind != Kind::OtherKey && !entries[at].admission.demands.is_empty());
    if has_charges && (shown.is_some() || !is_another_refusal(status, headers)) {
        write_tightest(entries, layer, shown, headers);
    }
    let permit = take_permits(entries, layer);
    if status == StatusCode::SWITCHING_PROTOCOLS && permit.is_unshared() {
        entries[layer].admission.snapshot.backend.diagnosis.note_uncapped_upgrade();
    }
    permit
}

#[inline(always)]
fn write_tightest(
    entries: &mut [Entry],
    layer: usize,
    shown: Option<&Decision>,
    headers: &mut HeaderMap,
) {
    // A refusal or a status keeps its own numbers, even if another rule has less left.
    let is_answered = shown.is_some() && entries.iter().any(|entry| entry.kind == Kind::Answer);
    for Entry { admission, standing, kind, .. } in &mut *entries {
        if standing.is_none()
            && matches!(kind, Kind::Layer | Kind::Guard)
            && !admission.demands.is_empty()
        {
            *standing = Some(Standing::tightest(&admission.demands).0);
        }
    }
    let shown = shown.map(|decision| (&*decision.snapshot, &decision.standing));
    let mut best = shown;
    for (at, entry) in entries.iter().enumerate().filter(|_| !is_answered) {
        if let Some(standing) = &entry.standing
            && best.is_none_or(|(_, best)| standing.is_tighter_than(best))
            // An enclosing layer may yet refund its charges, and then writes them itself.
            && (at >= layer || !entry.has_refunds())
        {
            best = Some((&entry.admission.snapshot, standing));
        }
    }
    let (Some(best), style) = (best, &entries[layer].admission.snapshot.set.style) else { return };
    write_numbers(best.0, best.1, style, headers);
    if let Some(list) = style.list {
        let copied = |(snapshot, standing): (_, &Standing)| (snapshot, *standing);
        let rules = [copied(best)].into_iter().chain(listed(&entries[layer..]));
        write_lists(rules.chain(shown.map(copied)), list, headers);
    }
}

/// Each rule of `entries` whose counter was read, for the header styles that list them all.
pub(super) fn listed(entries: &[Entry]) -> impl Iterator<Item = (&Snapshot, Standing)> {
    entries.iter().filter(|entry| entry.kind != Kind::OtherKey).flat_map(
        |Entry { admission, .. }| {
            let read = by_rule(&admission.demands)
                .map(Standing::tightest)
                .filter(|(_, it)| it.charge.source != Source::Unread);
            read.map(|(standing, _)| (&*admission.snapshot, standing))
        },
    )
}
