//! What a quota that is billed by needs of a store: debts, credits and exact refunds.

use tidegate_core::{Algorithm, Ask, Micros, Op, Quota, Reading};

use super::{Failure, SECOND, START, Subject, expect};
use crate::Item;

/// A settlement of nothing, which charges its cost whether that fits or not.
const OVERSPEND: Op = Op::Settle { charged: 0, stamp: 0 };

pub(super) async fn run(subject: &Subject<'_>) -> Result<(), Failure> {
    for algorithm in Algorithm::ALL {
        // A store may keep a long log in another way than a short one.
        for limit in [10, 200] {
            let quota = Quota::of(algorithm, limit, "1m")?.with_max_cost(limit)?;
            a_cost_of_0_is_refused_in_debt(subject, quota).await?;
            a_cost_of_0_starts_a_penalty_and_waits_it_out(subject, quota).await?;
        }
    }
    a_cost_of_0_is_refused_in_debt(subject, Quota::in_flight(10)?.for_shared_store()).await
}

/// One fresh counter.
struct Account<'a> {
    subject: &'a Subject<'a>,
    item: Item,
}

impl<'a> Account<'a> {
    fn new(subject: &'a Subject<'a>, quota: Quota) -> Self {
        Self { subject, item: subject.fresh_item(Ask::new(quota, 1)) }
    }

    async fn call(&self, op: Op, cost: u32, at: Micros) -> Result<Reading, Failure> {
        let item = Item { ask: Ask { cost, ..self.item.ask }, ..self.item.clone() };
        Ok(self.subject.call(op, &[item], Some(at)).await?[0])
    }
}

async fn a_cost_of_0_is_refused_in_debt(
    subject: &Subject<'_>,
    quota: Quota,
) -> Result<(), Failure> {
    let (account, limit) = (Account::new(subject, quota), quota.limit());
    let what = |when: &'static str| move || format!("a cost of 0 {when} under {quota:?}");
    expect(account.call(Op::Charge, 0, START).await?.ok, true, what("on a new key"))?;
    expect(account.call(Op::Reset, 0, START).await?.ok, false, what("has left state"))?;
    account.call(Op::Charge, limit, START).await?;
    expect(account.call(Op::Charge, 0, START).await?.ok, true, what("at the limit"))?;

    account.call(OVERSPEND, limit / 2, START).await?;
    let refusal = account.call(Op::Charge, 0, START).await?.outcome(&quota, 0);
    let wait = match quota.algorithm() {
        Algorithm::SlidingWindow => 80 * SECOND,
        Algorithm::FixedWindow | Algorithm::SlidingLog => 60 * SECOND,
        _ => 30 * SECOND,
    };
    expect((refusal.is_allowed(), refusal.wait_micros()), (false, wait), what("in debt"))?;
    for (at, want) in [(START + wait - 1, false), (START + wait, true)] {
        expect(account.call(Op::Charge, 0, at).await?.ok, want, what("as the debt ends"))?;
    }
    Ok(())
}

async fn a_cost_of_0_starts_a_penalty_and_waits_it_out(
    subject: &Subject<'_>,
    quota: Quota,
) -> Result<(), Failure> {
    let mut account = Account::new(subject, quota);
    account.item.ask.block_for = 600 * SECOND;
    account.call(OVERSPEND, quota.limit() + 1, START).await?;
    for (second, wait) in [(0, Some(600)), (599, Some(1)), (600, None)] {
        let got = account.call(Op::Charge, 0, START + second * SECOND).await?.outcome(&quota, 0);
        expect(got.retry_after().map(|wait| wait.as_secs()), wait, || {
            format!("the wait for a cost of 0, {second} s into a penalty under {quota:?}")
        })?;
    }
    Ok(())
}
