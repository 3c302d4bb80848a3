//! One direct call on a limiter.

use std::{fmt, time::Duration};

use tidegate_core::{Ask, ConfigError, Key, Op, Quota, ToKey};

use super::{
    admission::{Admission, Asker},
    check::Question,
    current::Current,
    decision::{Admitted, Decision},
    error::{Error, admitted},
    hook::EventKind,
    permit::Permit,
    receipt::Receipt,
    waiting,
};
use crate::{charge::Charge, request::Plan};

/// One call on a [`Limiter`](crate::Limiter), with its own cost, quota or longest wait.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tidegate::Error> {
/// # use tidegate::{Limiter, Quota, Rule, Rules};
/// # let limiter = Limiter::new(Rules::builder().rule("tokens", Rule::new(100, "1m")).build()?);
/// let paid = Quota::per_minute(5_000)?;
/// let receipt = limiter.query("tokens", "user-7").quota(paid).cost(1_000).reserve().await?;
/// // ... the work turns out to cost 120 ...
/// receipt.settle(120).await?;
/// # assert_eq!(limiter.query("tokens", "user-7").quota(paid).peek().await?.remaining() / 10, 488);
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Every way of running it fails for an unknown rule, a cost above the capacity, a full table that
/// refuses new keys, or a store failure that nothing stands in for. On a rule that limits requests
/// in flight, every way of charging but [`Query::hold`] fails, since it has no permit to return.
#[must_use = "a query does nothing until it is run and awaited"]
pub struct Query<'a> {
    pub(super) question: Question<'a, Box<str>, Key>,
    longest_wait: Option<Duration>,
}

impl<'a> Query<'a> {
    #[inline]
    pub(super) fn new(limiter: &'a Current, rule: &str, key: impl ToKey) -> Self {
        Self { question: Question::new(limiter, rule.into(), Key::new(key), 1), longest_wait: None }
    }

    /// The cost. The default is 1. A cost of 0 passes unless the key is in debt or under a penalty.
    #[inline]
    pub fn cost(mut self, cost: u32) -> Self {
        self.question.cost = cost;
        self
    }

    /// A quota in place of the rule's own. What the key has used carries over between quotas
    /// with the same algorithm and window.
    #[inline]
    pub fn quota(mut self, quota: Quota) -> Self {
        self.question.quota = Some(quota);
        self
    }

    /// The customer's [`Plan`], or a plan's name. A name that the rule lacks is logged, and leaves
    /// the rule's own terms. [`Query::quota`] and an override go on top of it.
    pub fn plan(mut self, plan: impl Into<Plan>) -> Self {
        self.question.plan = Some(plan.into());
        self
    }

    /// Makes [`Query::wait`] fail as soon as it is clear that it would take longer than this.
    pub fn longest_wait(self, longest: Duration) -> Self {
        Self { longest_wait: Some(longest), ..self }
    }

    /// Charges the cost if all of it fits. A refusal is an `Ok`.
    ///
    /// # Errors
    ///
    /// Those of every [`Query`].
    #[inline]
    pub fn check(self) -> impl Future<Output = Result<Decision, Error>> + use<'a> {
        self.question.check(Op::Charge)
    }

    /// Says whether the cost would pass. It charges and stores nothing.
    ///
    /// # Errors
    ///
    /// Those of every [`Query`].
    #[inline]
    pub fn peek(self) -> impl Future<Output = Result<Decision, Error>> + use<'a> {
        self.question.check(Op::Peek)
    }

    /// Charges the cost.
    ///
    /// # Errors
    ///
    /// A refusal, and those of every [`Query`].
    pub async fn limit(self) -> Result<Admitted, Error> {
        admitted(self.check().await?)
    }

    /// [`Query::limit`], for a charge that may be refunded or settled later.
    ///
    /// # Errors
    ///
    /// A refusal, and those of every [`Query`].
    pub async fn reserve(self) -> Result<Receipt, Error> {
        let mut admission = self.admission()?;
        admission.refuse_permits()?;
        admission.admit(Asker::default()).await.map(|_| Receipt::of(admission))
    }

    /// Takes a permit of a rule on requests in flight, after a wait if the rule has a queue. Any
    /// other rule is charged as by [`Query::limit`].
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tidegate::Error> {
    /// # use tidegate::{Limiter, Rule, Rules};
    /// let limiter = Limiter::new(Rules::builder().rule("exports", Rule::in_flight(1)).build()?);
    /// let permit = limiter.query("exports", "tenant-7").hold().await?;
    /// assert!(limiter.query("exports", "tenant-7").hold().await.is_err());
    /// drop(permit);
    /// assert!(limiter.query("exports", "tenant-7").hold().await.is_ok());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// A refusal, and those of every [`Query`].
    pub async fn hold(self) -> Result<Permit, Error> {
        self.admission()?.admit(Asker::default()).await
    }

    /// Waits until the cost passes, and charges it.
    ///
    /// In one process the waiters of a key pass in order, so a large cost is not overtaken. A cost
    /// that can never fit fails at once. A wait starts no penalty, and one that is dropped spends
    /// nothing. A wait follows a reload, and the end of an override. On WebAssembly, waiters pass in
    /// no set order.
    ///
    /// # Errors
    ///
    /// The wait would be longer than [`Query::longest_wait`], the rule's limit is 0, or one of
    /// every [`Query`].
    pub async fn wait(self) -> Result<Admitted, Error> {
        admitted(waiting::wait(|| self.admission(), self.longest_wait).await?)
    }

    /// Forgets the key and lifts its penalty, and says whether there was anything.
    ///
    /// It reaches the counters of the rule's plans and overrides, of this query's quota, and of up
    /// to 16 other algorithms and windows that code has brought to the rule in this limiter. It frees
    /// no permit.
    ///
    /// # Errors
    ///
    /// No rule has this name, or the store failed.
    pub async fn reset(self) -> Result<bool, Error> {
        let mut own = self.admission()?;
        let (Charge { rule, quota, .. }, mut found) = (own.demands[0].charge, false);
        let (mut counter, now) = (own.clone(), own.snapshot.backend.time.now());
        counter.demands.truncate(1);
        let kinds = own.snapshot.rules[rule].all_kinds(&own.demands[0].key, quota, now);
        for quota in kinds.into_iter().filter(|quota| !quota.is_in_flight()) {
            counter.demands[0].charge = Charge::new(rule, Ask::new(quota, 0));
            counter.decide(Op::Reset).await.map_err(|it| Error::of_failure(&own.snapshot, it))?;
            found |= counter.demands[0].charge.reading.ok;
            own.snapshot.backend.waiters.nudge(own.snapshot.counter_id(&counter.demands[0]));
        }
        (own.demands[0].charge.ask.cost, own.demands[0].charge.reading.now) = (0, now);
        own.report_correction(EventKind::Reset);
        Ok(found)
    }

    /// Takes up to `amount` off what the key has in use now, never below 0. It lifts no penalty.
    ///
    /// # Errors
    ///
    /// No rule has this name, the rule limits requests in flight, or the store failed.
    pub async fn credit(self, amount: u32) -> Result<(), Error> {
        let mut admission = self.cost(amount).admission()?;
        if admission.demands[0].charge.quota.is_in_flight() {
            let rule = &admission.snapshot.policy(admission.demands[0].charge.rule).name;
            let reason = "permits cannot be credited; they come back when they are dropped";
            return Err(ConfigError::new("in_flight", reason).in_rule(rule).into());
        }
        // A store takes a credit for one counter at a time.
        for demand in admission.demands.iter_mut().filter(|it| it.charge.ask.cost > 0) {
            let mut counter = Admission {
                snapshot: admission.snapshot.clone(),
                demands: [demand.clone()].into(),
            };
            counter
                .decide(Op::Credit)
                .await
                .map_err(|it| Error::of_failure(&counter.snapshot, it))?;
            demand.charge = counter.demands[0].charge;
        }
        admission.report_correction(EventKind::Credited);
        Ok(())
    }

    fn admission(&self) -> Result<Admission, Error> {
        let mut admission = Admission::new(self.question.limiter.load());
        self.question.add_to(&mut admission).map(|()| admission)
    }
}

impl fmt::Debug for Query<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Query")
            .field("rule", &self.question.rule)
            .field("cost", &self.question.cost)
            .finish_non_exhaustive()
    }
}
