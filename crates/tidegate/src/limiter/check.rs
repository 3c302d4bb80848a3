//! A direct call with one rule and no receipt: the most common, so it moves the least.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tidegate_core::{Op, Quota, ToKey};

use super::{
    admission::{Admission, Asking},
    current::Current,
    decision::Decision,
    error::Error,
    snapshot::Snapshot,
};
use crate::{request::Plan, rules::Claims};

/// What a direct call asks. A [`Query`](super::Query) owns its rule's name and its key.
pub(super) struct Question<'a, Name, K> {
    pub(super) limiter: &'a Current,
    /// Looked up when the call runs, in the rules of that moment.
    pub(super) rule: Name,
    key: K,
    pub(super) cost: u32,
    pub(super) quota: Option<Quota>,
    pub(super) plan: Option<Plan>,
}

impl<'a, Name: AsRef<str>, K: ToKey> Question<'a, Name, K> {
    #[inline]
    pub(super) fn new(limiter: &'a Current, rule: Name, key: K, cost: u32) -> Self {
        Self { limiter, rule, key, cost, quota: None, plan: None }
    }

    pub(super) fn add_to(&self, admission: &mut Admission) -> Result<(), Error> {
        let Admission { snapshot, demands } = admission;
        let rule = &snapshot.rules[snapshot.find(self.rule.as_ref())?];
        let claims = Claims { quota: self.quota, plan: self.plan.as_ref(), ..Claims::default() };
        self.key.append_to(rule.add_demand(self.cost, demands));
        rule.choose_quota(demands, &claims, &snapshot.backend.time);
        Ok(())
    }

    /// Runs a charge or a peek.
    #[inline]
    pub(super) fn check(self, op: Op) -> Check<'a, Name, K> {
        Check { question: self, op, pending: None }
    }
}

/// Unlike an `async` block this is inlined, so the caller pays only for the numbers that it reads.
pub(super) struct Check<'a, Name, K> {
    question: Question<'a, Name, K>,
    op: Op,
    pending: Option<Asking>,
}

impl<Name, K> Unpin for Check<'_, Name, K> {}

impl<Name: AsRef<str>, K: ToKey> Future for Check<'_, Name, K> {
    type Output = Result<Decision, Error>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        let Question { limiter, rule, key, cost, quota, plan } = &self.question;
        let snapshot = limiter.load();
        if self.op == Op::Charge
            && quota.is_none()
            && plan.is_none()
            && snapshot.backend.remote.is_none()
            && !snapshot.is_observed
            && let Some(rule) = snapshot.set.find(rule.as_ref())
            && let Some(standing) =
                snapshot.rules[rule].try_admit(key, *cost, &snapshot.backend.time)
        {
            return Poll::Ready(Ok(Decision { snapshot, standing }));
        }
        // Returned as it is, the other path's result would keep this one's in memory too.
        let Decision { snapshot, standing } = ready!(self.poll_admission(snapshot, task))?;
        Poll::Ready(Ok(Decision { snapshot, standing }))
    }
}

impl<Name: AsRef<str>, K: ToKey> Check<'_, Name, K> {
    #[inline(never)]
    fn poll_admission(
        &mut self,
        snapshot: Arc<Snapshot>,
        task: &mut Context<'_>,
    ) -> Poll<Result<Decision, Error>> {
        if let Some(pending) = &mut self.pending {
            return poll_store(pending, self.op, task);
        }
        let (mut admission, op) = (Admission::new(snapshot), self.op);
        self.question.add_to(&mut admission)?;
        if op == Op::Charge {
            admission.refuse_permits()?;
        }
        if let Some(sent) = admission.for_store(op) {
            return poll_store(self.pending.insert(admission.ask_store(sent)), op, task);
        }
        let decided = admission.decide_now(op);
        Poll::Ready(admission.conclude(op, decided))
    }
}

fn poll_store(
    asking: &mut Asking,
    op: Op,
    task: &mut Context<'_>,
) -> Poll<Result<Decision, Error>> {
    Pin::new(asking).poll(task).map(|(admission, decided)| admission.conclude(op, decided))
}
