//! A direct call with one demand and no receipt: the most common, so it moves the least.

use std::{slice, sync::Arc};

use tidegate_core::{BoxFuture, Micros, Op, ToKey};

use super::{
    choice::{Claims, choose_quota},
    current::Current,
    decide::{Origin, decide, decide_now},
    decision::Decision,
    error::Error,
    holding::refuse_permits,
    snapshot::Snapshot,
};
use crate::demand::Demand;

/// A call's decision from memory, or the wait for a store's.
pub(super) enum Check {
    Decided(Decision),
    Pending(BoxFuture<'static, Result<Decision, Error>>),
}

/// Charges or peeks at one rule. This is no `async fn`, which would keep the demand in its state.
#[inline(always)]
pub(super) fn check(
    limiter: &Current,
    op: &Op,
    rule: &str,
    key: impl ToKey,
    cost: u32,
    claims: &Claims<'_>,
) -> Result<Check, Error> {
    // The key comes first, so that writing it is over by the time that it is hashed.
    let mut demand = Demand::BLANK;
    key.append_to(&mut demand.key);
    let snapshot = limiter.load();
    fill(&mut demand, &snapshot, rule, cost, claims)?;
    if *op == Op::Charge {
        refuse_permits(&snapshot, &demand)?;
    }
    if snapshot.backend.remote.is_some() {
        return Ok(Check::Pending(Box::pin(ask_store(snapshot, *op, demand))));
    }
    decide_now(&snapshot, op, slice::from_mut(&mut demand), &Origin::DIRECT)?;
    Ok(Check::Decided(Decision { snapshot, standing: demand.standing() }))
}

/// Makes `demand`, which has only its key, one under the rule of this name. Returns the end of its
/// override, if there is one.
#[inline(always)]
pub(super) fn fill(
    demand: &mut Demand,
    snapshot: &Snapshot,
    rule: &str,
    cost: u32,
    claims: &Claims<'_>,
) -> Result<Option<Micros>, Error> {
    let rule = snapshot.set.find(rule).ok_or_else(|| Error::unknown_rule(rule))?;
    snapshot.rules[rule].fill(demand, rule, cost);
    Ok(choose_quota(snapshot, demand, claims))
}

async fn ask_store(snapshot: Arc<Snapshot>, op: Op, mut demand: Demand) -> Result<Decision, Error> {
    decide(&snapshot, op, slice::from_mut(&mut demand), &Origin::DIRECT).await?;
    Ok(Decision { snapshot, standing: demand.standing() })
}
