//! From a request's head to its admission. Nothing here is generic, so it is compiled once.

use std::{hint::cold_path, sync::Arc};

use http::request::Parts;
use tidegate_core::BoxFuture;

use super::{
    context::{Context, LayerConfig, origin},
    draft::{Draft, Lookup},
};
use crate::limiter::{Error, Permit};

const UNSHARED: &str = "a context is shared only once its request is admitted";

/// How far a request gets without waiting.
pub(super) enum Progress {
    Admitted(Permit),
    Refused(Error),
    /// It needs these look-ups, the store or a place in a queue; see [`admit_later`].
    Undecided(Vec<Lookup>),
}

pub(super) fn admit_now(layer: &LayerConfig, head: &mut Parts) -> (Arc<Context>, Progress) {
    // Filled in where it will stay, since moving it afterwards costs as much as the check.
    let mut shared = Arc::new(Context::new(layer, head));
    let context = Arc::get_mut(&mut shared).expect(UNSHARED);
    context.find_client(layer, head);
    let mut draft = Draft::new(context, head);
    let progress = match draft.add_matching(layer.only.as_deref()) {
        Ok(()) if draft.lookups.is_empty() => {
            drop(draft);
            decide_now(context, head)
        }
        Ok(()) => {
            cold_path();
            Progress::Undecided(draft.lookups)
        }
        Err(error) => {
            cold_path();
            drop(draft);
            Progress::Refused(error)
        }
    };
    (shared, progress)
}

#[inline(always)]
fn decide_now(context: &mut Context, head: &Parts) -> Progress {
    match context.admission.admit_now(&origin(&context.client, head)) {
        Some(Ok(permit)) => {
            if !permit.is_empty() {
                context.permit = permit.downgrade();
            }
            Progress::Admitted(permit)
        }
        Some(Err(error)) => Progress::Refused(error),
        None => Progress::Undecided(Vec::new()),
    }
}

pub(super) type Admitting = BoxFuture<'static, (Result<Permit, Error>, Arc<Context>, Parts)>;

/// Goes on with a request that is [`Progress::Undecided`].
pub(super) fn admit_later(
    mut shared: Arc<Context>,
    head: Parts,
    lookups: Vec<Lookup>,
) -> Admitting {
    Box::pin(async move {
        let context = Arc::get_mut(&mut shared).expect(UNSHARED);
        let mut draft = Draft::new(context, &head);
        draft.lookups = lookups;
        let admitted = match draft.complete().await {
            Ok(()) => context.admission.admit(&origin(&context.client, &head)).await,
            Err(error) => Err(error),
        };
        context.permit = admitted.as_ref().map(Permit::downgrade).unwrap_or_default();
        (admitted, shared, head)
    })
}
