//! A direct call with one rule and no receipt: the most common, so it moves the least.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tidegate_core::{BoxFuture, Op, ToKey};

use super::{
    admission::Admission, current::Current, decision::Decision, error::Error, snapshot::Snapshot,
};
use crate::rules::Claims;

/// Unlike an `async` block this is inlined, so the caller pays only for the numbers that it reads.
pub(super) struct Check<'a, 'r, K> {
    pub(super) limiter: &'a Current,
    pub(super) rule: &'r str,
    pub(super) key: K,
    pub(super) cost: u32,
    pub(super) pending: Option<BoxFuture<'static, Result<Decision, Error>>>,
}

impl<K> Unpin for Check<'_, '_, K> {}

impl<K: ToKey> Future for Check<'_, '_, K> {
    type Output = Result<Decision, Error>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        let snapshot = self.limiter.load();
        if let Some(rule) = snapshot
            .set
            .find(self.rule)
            .filter(|_| snapshot.backend.remote.is_none() && !snapshot.is_observed)
            && let Some(standing) =
                snapshot.rules[rule].try_admit(&self.key, self.cost, &snapshot.backend.time)
        {
            return Poll::Ready(Ok(Decision { snapshot, standing }));
        }
        // Returned as it is, the other path's result would keep this one's in memory too.
        let Decision { snapshot, standing } = ready!(self.poll_admission(snapshot, task))?;
        Poll::Ready(Ok(Decision { snapshot, standing }))
    }
}

impl<K: ToKey> Check<'_, '_, K> {
    #[inline(never)]
    fn poll_admission(
        &mut self,
        snapshot: Arc<Snapshot>,
        task: &mut Context<'_>,
    ) -> Poll<Result<Decision, Error>> {
        if let Some(pending) = &mut self.pending {
            return pending.as_mut().poll(task);
        }
        let mut admission = Admission::new(snapshot);
        admission.add(self.rule, &self.key, self.cost, &Claims::default())?;
        admission.refuse_permits()?;
        if !admission.is_local(Op::Charge) {
            return self.pending.insert(Box::pin(admission.check(Op::Charge))).as_mut().poll(task);
        }
        let decided = admission.decide_now(Op::Charge);
        Poll::Ready(admission.conclude(Op::Charge, decided))
    }
}
