//! What a quota that is billed by needs of a store: debts, credits and exact refunds.

use futures_util::future::try_join_all;
use tidegate_core::{Algorithm, Ask, Micros, Op, Period, Quota, Reading};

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
            use_is_read_in_debt_and_during_a_penalty(subject, quota).await?;
            a_credit_takes_off_what_is_in_use(subject, quota).await?;
            racing_credits_and_charges_all_count(subject, quota).await?;
        }
    }
    a_credit_lowers_a_sliding_windows_weighted_use(subject).await?;
    a_credit_takes_a_logs_newest_entries(subject).await?;
    a_credit_frees_no_permit(subject).await?;
    let fixed = Quota::fixed_window(1_000, "1m")?;
    let quotas = [fixed, fixed.from_first_use()?, Quota::sliding_log(1_000, "1m")?];
    for quota in quotas.into_iter().chain(Quota::calendar(1_000, Period::Month)) {
        a_charge_from_before_a_reset_is_not_refunded(subject, quota).await?;
    }
    a_reset_ends_a_window_from_first_use(subject, fixed.from_first_use()?).await?;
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

    async fn remaining(&self, at: Micros) -> Result<u32, Failure> {
        Ok(self.call(Op::Peek, 0, at).await?.outcome(&self.item.ask.quota, 0).remaining())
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

async fn use_is_read_in_debt_and_during_a_penalty(
    subject: &Subject<'_>,
    quota: Quota,
) -> Result<(), Failure> {
    let (mut account, limit) = (Account::new(subject, quota), quota.limit());
    account.item.ask.block_for = 600 * SECOND;
    // The second charge is refused, and starts the penalty.
    for (op, cost, want) in
        [(Op::Charge, 3, 3), (Op::Charge, limit, 3), (OVERSPEND, limit, limit + 3)]
    {
        let used = account.call(op, cost, START).await?.used(&quota);
        expect(used, want.into(), || format!("use after {op:?} of {cost} under {quota:?}"))?;
    }
    Ok(())
}

async fn a_credit_takes_off_what_is_in_use(
    subject: &Subject<'_>,
    quota: Quota,
) -> Result<(), Failure> {
    let (mut account, limit) = (Account::new(subject, quota), quota.limit());
    let what = |when: &'static str| move || format!("a credit {when} under {quota:?}");
    expect(account.call(Op::Credit, 3, START).await?.ok, true, what("on a new key"))?;
    expect(account.call(Op::Reset, 0, START).await?.ok, false, what("has left state"))?;
    account.call(Op::Charge, limit, START).await?;
    for (amount, want) in [(3, 3), (0, 3), (u32::MAX, limit)] {
        account.call(Op::Credit, amount, START).await?;
        expect(account.remaining(START).await?, want, what("leaves room"))?;
    }
    account.item.ask.block_for = 600 * SECOND;
    for want in [true, false] {
        expect(account.call(Op::Charge, limit, START).await?.ok, want, what("is not saved up"))?;
    }
    let credited = account.call(Op::Credit, limit, START).await?;
    expect((credited.ok, credited.blocked_until), (true, START + 600 * SECOND), what("in a ban"))?;
    expect(account.call(Op::Peek, 1, START).await?.ok, false, what("has lifted a ban"))
}

async fn racing_credits_and_charges_all_count(
    subject: &Subject<'_>,
    quota: Quota,
) -> Result<(), Failure> {
    let account = Account::new(subject, quota);
    account.call(Op::Charge, 5, START).await?;
    let ops = [Op::Charge, Op::Credit].into_iter().cycle().take(9);
    try_join_all(ops.map(|op| account.call(op, 1, START))).await?;
    let what = || format!("room after 5, then 5 charges racing 4 credits under {quota:?}");
    expect(account.remaining(START).await?, quota.limit() - 6, what)
}

async fn a_credit_lowers_a_sliding_windows_weighted_use(
    subject: &Subject<'_>,
) -> Result<(), Failure> {
    // A third of the previous window's 100 still counts, which is 34.
    let (quota, now) = (Quota::sliding_window(100, "1m")?, START + 100 * SECOND);
    for (charged, credited, used) in [(0, 10, 24), (5, 3, 36), (5, 15, 24), (5, 38, 1), (5, 50, 0)]
    {
        let account = Account::new(subject, quota);
        account.call(Op::Charge, 100, START).await?;
        account.call(Op::Charge, charged, now).await?;
        account.call(Op::Credit, credited, now).await?;
        let what = || format!("room with 34 carried, {charged} charged and {credited} credited");
        expect(account.remaining(now).await?, 100 - used, what)?;
    }
    Ok(())
}

async fn a_credit_takes_a_logs_newest_entries(subject: &Subject<'_>) -> Result<(), Failure> {
    let account = Account::new(subject, Quota::sliding_log(10, "1m")?);
    account.call(Op::Charge, 4, START).await?;
    account.call(Op::Charge, 4, START + 30 * SECOND).await?;
    account.call(Op::Credit, 3, START + 30 * SECOND).await?;
    let what = || "room in a log of 10 after 4 have left, and 3 of a later 4 were credited".into();
    expect(account.remaining(START + 60 * SECOND).await?, 9, what)
}

async fn a_credit_frees_no_permit(subject: &Subject<'_>) -> Result<(), Failure> {
    let account = Account::new(subject, Quota::in_flight(3)?.for_shared_store());
    account.call(Op::Charge, 2, START).await?;
    account.call(Op::Credit, 2, START).await?;
    expect(account.remaining(START).await?, 1, || "free permits after a credit".into())
}

async fn a_charge_from_before_a_reset_is_not_refunded(
    subject: &Subject<'_>,
    quota: Quota,
) -> Result<(), Failure> {
    let account = Account::new(subject, quota);
    let what = |when: &'static str| move || format!("{when} under {quota:?}");
    let reserve = async |charged: u32, at: Micros| {
        let stamp = account.call(Op::Charge, charged, at).await?.stamp(&quota);
        Ok::<_, Failure>(Op::Settle { charged, stamp })
    };
    let mut earlier = Vec::new();
    for at in [START, START + SECOND] {
        earlier.push(reserve(900, at).await?);
        for want in [true, false] {
            expect(account.call(Op::Reset, 0, at).await?.ok, want, what("state for a reset"))?;
        }
    }
    let now = START + 2 * SECOND;
    let (later, _) = (reserve(800, now).await?, reserve(200, now).await?);
    for settle in earlier {
        let used = account.call(settle, 100, now).await?.used(&quota);
        expect(used, 1_000, what("use after settling a charge from before a reset"))?;
    }
    let used = account.call(later, 100, now).await?.used(&quota);
    expect(used, 300, what("use after settling a charge from after a reset"))
}

async fn a_reset_ends_a_window_from_first_use(
    subject: &Subject<'_>,
    quota: Quota,
) -> Result<(), Failure> {
    let account = Account::new(subject, quota);
    account.call(Op::Charge, 1, START).await?;
    account.call(Op::Reset, 0, START + 10 * SECOND).await?;
    account.call(Op::Charge, 1, START + 20 * SECOND).await?;
    let ends = account.call(Op::Peek, 1, START + 70 * SECOND).await?.outcome(&quota, 1);
    expect(ends.reset_micros(), START + 80 * SECOND, || "the window after a reset".into())
}
