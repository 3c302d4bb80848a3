//! All-or-nothing charges across places that share no transaction.

use futures_util::future::join_all;
use tidegate_core::{Ask, Op, Reading, Readings, StoreError};

use crate::{Call, Item};

/// Runs `call` on a store whose items may live in different places, such as Cluster slots.
///
/// `place_of` says where an item lives, and `run` runs a call whose items all live in one place.
/// It must give up at that call's deadline, which leaves time to give back.
///
/// The parts run at the same time. If one refuses or fails, what the others took is given back, so
/// the store may admit too little for an instant but never too much.
///
/// # Errors
///
/// A failed part's, unless another part refused the call. It says that the call
/// [may have run](StoreError::may_have_run) if any part's charge may be left.
pub async fn run_split<Place: PartialEq, Run>(
    call: &Call,
    place_of: impl Fn(&Item) -> Place,
    run: impl Fn(Call) -> Run,
) -> Result<Readings, StoreError>
where
    Run: Future<Output = Result<Readings, StoreError>>,
{
    let parts = group(&call.items, place_of);
    if parts.len() == 1 {
        return run(Call::new(call.op, call.items.iter().cloned(), call.now, call.deadline)).await;
    }
    let run_part =
        |op: Op, items: Vec<Item>| run(Call::new(op, items, call.now, call.deadline / 3 * 2));
    let items_of = |part: &[usize]| part.iter().map(|&index| call.items[index].clone()).collect();
    let replies = join_all(parts.iter().map(|part| run_part(call.op, items_of(part)))).await;

    let mut answered: Vec<(usize, Reading)> = Vec::new();
    let mut charged: Vec<usize> = Vec::new();
    let mut failure = None;
    let mut may_have_run = false;
    let mut admitted = true;
    for (part, reply) in parts.iter().zip(replies) {
        may_have_run |= reply.as_ref().is_err_and(StoreError::may_have_run);
        let Ok(readings) = reply.map_err(|error| failure = Some(error)) else { continue };
        let start = answered.len();
        answered.extend(part.iter().copied().zip(readings));
        if answered[start..]
            .iter()
            .all(|(index, reading)| reading.ok || call.items[*index].ask.shadow)
        {
            charged.extend((start..answered.len()).filter(|&at| answered[at].1.ok));
        } else {
            admitted = false;
        }
    }

    if call.op == Op::Charge && (!admitted || failure.is_some()) {
        let refunds = charged.iter().map(|&at| {
            let (index, reading) = &answered[at];
            let item = &call.items[*index];
            let op = Op::Settle { charged: item.ask.cost, stamp: reading.stamp(&item.ask.quota) };
            run_part(op, vec![Item { ask: Ask { cost: 0, ..item.ask }, ..item.clone() }])
        });
        let refunded = join_all(refunds).await;
        for (at, reply) in charged.into_iter().zip(refunded) {
            // A refund that fails leaves the charge, which only admits less.
            match reply.as_deref() {
                Ok([reading]) => answered[at].1 = *reading,
                _ => may_have_run = true,
            }
        }
    }

    let Some(failure) = failure else {
        answered.sort_unstable_by_key(|(index, _)| *index);
        return Ok(answered.into_iter().map(|(_, reading)| reading).collect());
    };
    if admitted {
        return Err(if may_have_run { failure.unanswered() } else { failure });
    }
    // A refusal stands whatever the failed part would have said; its items count as untouched.
    let now = answered.first().map_or(0, |(_, reading)| reading.now);
    let reading_of = |index: usize| answered.iter().find(|(at, _)| *at == index).map(|(_, r)| *r);
    let untouched = Reading::untouched(now);
    Ok((0..call.items.len()).map(|index| reading_of(index).unwrap_or(untouched)).collect())
}

/// The indexes of `items`, grouped by place.
fn group<Place: PartialEq>(items: &[Item], place_of: impl Fn(&Item) -> Place) -> Vec<Vec<usize>> {
    let mut parts: Vec<(Place, Vec<usize>)> = Vec::new();
    for (index, item) in items.iter().enumerate() {
        let place = place_of(item);
        match parts.iter_mut().find(|(known, _)| *known == place) {
            Some((_, part)) => part.push(index),
            None => parts.push((place, vec![index])),
        }
    }
    parts.into_iter().map(|(_, part)| part).collect()
}
