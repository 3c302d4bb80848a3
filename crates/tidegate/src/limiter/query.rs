//! One direct call on a limiter.

use std::{fmt, slice, time::Duration};

use tidegate_core::{Ask, BoxFuture, Key, Op, Quota, WaitLine};

use super::{Answer, Charge, Limiter, Receipt, Source};
use crate::{Decision, Error, runtime, telemetry::Verdict};

/// One call on a [`Limiter`], with its own cost, quota or longest wait.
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
#[must_use = "a query does nothing until it is run and awaited"]
pub struct Query<'a> {
    limiter: &'a Limiter,
    rule: Result<usize, Error>,
    key: Key,
    cost: u32,
    quota: Option<Quota>,
    longest_wait: Option<Duration>,
}

impl<'a> Query<'a> {
    #[inline]
    pub(super) fn new(limiter: &'a Limiter, rule: Result<usize, Error>, key: Key) -> Self {
        Self { limiter, rule, key, cost: 1, quota: None, longest_wait: None }
    }

    /// The cost. The default is 1, and 0 always passes.
    #[inline]
    pub fn cost(self, cost: u32) -> Self {
        Self { cost, ..self }
    }

    /// A quota in place of the rule's own. What the key has used carries over between quotas
    /// with the same algorithm and window.
    pub fn quota(self, quota: Quota) -> Self {
        Self { quota: Some(quota), ..self }
    }

    /// Makes [`Query::wait`] fail as soon as it is clear that it would take longer than this.
    pub fn longest_wait(self, longest: Duration) -> Self {
        Self { longest_wait: Some(longest), ..self }
    }

    #[inline]
    fn into_charge(self) -> Result<Charge, Error> {
        let (engine, rule) = (&self.limiter.0, self.rule?);
        let policy = engine.policy(rule);
        let quota =
            self.quota.inspect(|&quota| engine.note_quota(rule, quota)).unwrap_or(policy.quota);
        let mut ask = policy.ask(quota, self.cost);
        if let Err(error) = quota.check_cost(ask.cost) {
            if !policy.shadow {
                return Err(Error::from(error).in_rule(policy));
            }
            engine.count(rule, Verdict::ShadowRefused, Source::Memory);
            ask.cost = 0;
        }
        Ok(Charge { rule, key: self.key, ask })
    }

    /// Charges the cost if all of it fits. A refusal is an `Ok`.
    #[inline]
    pub async fn check(self) -> Result<Decision, Error> {
        let (limiter, charge) = (self.limiter, self.into_charge()?);
        let answer = limiter.charge(&charge).await?;
        Ok(limiter.0.decision(&charge, &answer))
    }

    /// Says whether the cost would pass. It charges and stores nothing.
    pub async fn peek(self) -> Result<Decision, Error> {
        let (limiter, charge) = (self.limiter, self.into_charge()?);
        let answer = limiter.run_one(Op::Peek, &charge).await?;
        Ok(limiter.0.decision(&charge, &answer))
    }

    /// Charges the cost. A refusal is the `Err`.
    pub async fn limit(self) -> Result<Decision, Error> {
        let decision = self.check().await?;
        if decision.is_allowed() { Ok(decision) } else { Err(Error::limited(decision)) }
    }

    /// [`Query::limit`], for a charge that may be refunded or settled later.
    pub async fn reserve(self) -> Result<Receipt, Error> {
        let (limiter, charge) = (self.limiter, self.into_charge()?);
        let answer = limiter.charge(&charge).await?;
        if !answer.reading.ok && !charge.ask.shadow {
            return Err(Error::limited(limiter.0.decision(&charge, &answer)));
        }
        Ok(Receipt { limiter: limiter.clone(), charge, answer })
    }

    /// Waits until the cost passes, and charges it.
    ///
    /// In one process the waiters of a key pass in order, so a large cost is not overtaken. A cost
    /// that can never fit fails at once. A wait starts no penalty, and one that is dropped spends
    /// nothing.
    pub async fn wait(self) -> Result<Decision, Error> {
        let (limiter, longest, mut charge) = (self.limiter, self.longest_wait, self.into_charge()?);
        let engine = &limiter.0;
        charge.ask.block_for = 0;
        let answer = if charge.ask.shadow {
            limiter.run_one(Op::Charge, &charge).await?
        } else {
            let line = WaitLine { id: engine.entry(&charge).id, ask: charge.ask, longest };
            let attempt = |op: Op, ask: Ask| {
                let charge = Charge { ask, ..charge.clone() };
                async move {
                    let answer = limiter.attempt(op, charge).await?;
                    Ok::<_, Error>((answer.reading, answer))
                }
            };
            let waited = engine.waiters.wait(&engine.time, line, attempt).await;
            waited.map_err(|error| error.in_rule(engine.policy(charge.rule)))?
        };
        engine.report(slice::from_ref(&charge), &[answer]);
        Ok(engine.decision(&charge, &answer))
    }

    /// Forgets the key and lifts its penalty, and says whether there was anything.
    ///
    /// It reaches the counters of the rule's own quota, of this query's, and of up to 16 other
    /// algorithms and windows that this limiter has seen under the rule.
    pub async fn reset(self) -> Result<bool, Error> {
        let (limiter, mut charge) = (self.limiter, self.cost(0).into_charge()?);
        let mut found = false;
        for quota in limiter.0.quotas_to_reset(charge.rule, charge.ask.quota) {
            charge.ask.quota = quota;
            found |= limiter.run_one(Op::Reset, &charge).await?.reading.ok;
        }
        Ok(found)
    }
}

impl fmt::Debug for Query<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Query")
            .field("cost", &self.cost)
            .field("quota", &self.quota)
            .finish_non_exhaustive()
    }
}

impl Limiter {
    #[inline]
    pub(super) async fn run_one(&self, op: Op, charge: &Charge) -> Result<Answer, Error> {
        if self.0.is_local() {
            return self.0.run_one_local(op, charge);
        }
        // Boxed, so that a check in memory does not carry the remote call's state.
        Ok(Box::pin(self.0.run(op, slice::from_ref(charge))).await?[0])
    }

    #[inline]
    async fn charge(&self, charge: &Charge) -> Result<Answer, Error> {
        let answer = self.run_one(Op::Charge, charge).await?;
        self.0.report(slice::from_ref(charge), slice::from_ref(&answer));
        Ok(answer)
    }

    /// A waiter's try, which is given back if the waiter leaves while the store is answering.
    async fn attempt(&self, op: Op, charge: Charge) -> Result<Answer, Error> {
        if self.0.is_local() || op != Op::Charge {
            return self.run_one(op, &charge).await;
        }
        let limiter = self.clone();
        let mut in_flight = RefundIfDropped(None);
        let charging = in_flight.0.insert(Box::pin(async move {
            let answer = limiter.run_one(op, &charge).await?;
            Ok(Receipt { limiter, charge, answer })
        }));
        let receipt = charging.await;
        in_flight.0 = None;
        Ok(receipt?.answer)
    }
}

struct RefundIfDropped(Option<BoxFuture<'static, Result<Receipt, Error>>>);

impl Drop for RefundIfDropped {
    fn drop(&mut self) {
        if let Some(charging) = self.0.take() {
            runtime::spawn(async move {
                if let Ok(receipt) = charging.await {
                    // A failure has been logged, and nobody is left to tell.
                    let _ = receipt.refund().await;
                }
            });
        }
    }
}
