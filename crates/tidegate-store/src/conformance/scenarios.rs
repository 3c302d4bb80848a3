//! What single sequences on a forward clock cannot show: races, clocks and the naming of counters.

use futures_util::future::try_join_all;
use tidegate_core::{Algorithm, Ask, Op, Quota};
use tidegate_memory::TimeSource;

use super::{Failure, SECOND, START, Subject, expect};
use crate::Item;

pub(super) async fn run(subject: &Subject<'_>) -> Result<(), Failure> {
    for algorithm in Algorithm::ALL {
        let quota = Quota::of(algorithm, 5, "1s")?;
        let quota = quota.burst(4).unwrap_or(quota);
        racing_calls_admit_the_limit(subject, quota).await?;
        a_clock_that_steps_back_admits_nothing_extra(subject, quota).await?;
        the_stores_own_clock_is_used(subject, algorithm).await?;
        a_refund_lifts_only_a_penalty_that_its_charge_caused(subject, quota).await?;
    }
    a_window_from_first_use_opens_at_a_charge(subject).await?;
    counters_are_kept_apart(subject).await?;
    two_counters_of_one_rule_pass_or_fail_together(subject).await?;
    rules_with_different_keys_pass_or_fail_together(subject).await
}

async fn racing_calls_admit_the_limit(subject: &Subject<'_>, quota: Quota) -> Result<(), Failure> {
    let item = [subject.fresh_item(Ask::new(quota, 1))];
    let passed = try_join_all((0..40).map(|_| subject.passes(&item, 1, START))).await?;
    expect(passed.iter().sum(), 5, || format!("of 40 racing calls under {quota:?}"))
}

async fn a_clock_that_steps_back_admits_nothing_extra(
    subject: &Subject<'_>,
    quota: Quota,
) -> Result<(), Failure> {
    let item = [subject.fresh_item(Ask::new(quota, 1))];
    let mut passed = 0;
    for (count, second) in [(5, 1), (4, 2), (1, 1), (5, 2)] {
        passed += subject.passes(&item, count, START + second * SECOND).await?;
    }
    // A sliding window still carries all of the first second at the start of the next.
    let want = if quota.algorithm() == Algorithm::SlidingWindow { 5 } else { 10 };
    expect(passed, want, || format!("passes with a clock that steps back under {quota:?}"))
}

async fn the_stores_own_clock_is_used(
    subject: &Subject<'_>,
    algorithm: Algorithm,
) -> Result<(), Failure> {
    let item = [subject.fresh_item(Ask::new(Quota::of(algorithm, 1, "1d")?, 1))];
    let first = subject.call(Op::Charge, &item, None).await?[0];
    let second = subject.call(Op::Charge, &item, None).await?[0];
    let is_current = first.now.abs_diff(TimeSource::system().now()) < 600 * SECOND;
    expect(is_current, true, || format!("the store's time, {}, is within ten minutes", first.now))?;
    let outcome = first.outcome(&item[0].ask.quota, 1);
    let want = (true, 0, second.now >= outcome.reset_micros());
    let what = || format!("two charges of 1 a day on the store's clock under {algorithm}");
    expect((first.ok, outcome.remaining(), second.ok), want, what)?;
    subject.call(Op::Reset, &item, None).await.map(drop)
}

async fn a_refund_lifts_only_a_penalty_that_its_charge_caused(
    subject: &Subject<'_>,
    quota: Quota,
) -> Result<(), Failure> {
    let ask = Ask { block_for: 3_600 * SECOND, ..Ask::new(quota, 1) };
    let refused_at = START + 5 * SECOND;
    // The time of the charge that is refunded, the time of its refund, and what passes afterwards.
    for (charged_at, refunded_at, want) in [
        (refused_at, refused_at, 1),
        (refused_at, refused_at + 5 * SECOND, 1),
        (START, refused_at, 0),
        (START, refused_at + 5 * SECOND, 0),
    ] {
        let item = [subject.fresh_item(ask)];
        let stamp = subject.call(Op::Charge, &item, Some(charged_at)).await?[0].stamp(&quota);
        subject.passes(&item, 6, refused_at).await?;
        let refund = [Item { ask: Ask { cost: 0, ..ask }, ..item[0].clone() }];
        subject.call(Op::Settle { charged: 1, stamp }, &refund, Some(refunded_at)).await?;
        expect(subject.passes(&item, 1, refunded_at).await?, want, || {
            format!(
                "passes under {quota:?} after a charge at {charged_at}, a penalty from \
                 {refused_at} and the charge's refund at {refunded_at}"
            )
        })?;
    }
    Ok(())
}

async fn a_window_from_first_use_opens_at_a_charge(subject: &Subject<'_>) -> Result<(), Failure> {
    let on_the_clock = Quota::fixed_window(3, "1m")?;
    let from_first_use = on_the_clock.from_first_use()?;
    let base = subject.fresh_item(Ask::new(from_first_use, 1));
    subject.call(Op::Peek, std::slice::from_ref(&base), Some(START)).await?;
    for (quota, second, sent, want) in [
        (from_first_use, 50, 2, 2),
        (from_first_use, 70, 3, 1),
        (from_first_use, 109, 1, 0),
        (from_first_use, 130, 4, 3),
        (from_first_use, 189, 1, 0),
        (on_the_clock, 190, 2, 2),
        // Turning it on keeps the open window, with its count and its end.
        (from_first_use, 239, 3, 1),
        (from_first_use, 240, 4, 3),
    ] {
        let item = [Item { ask: Ask::new(quota, 1), ..base.clone() }];
        let passed = subject.passes(&item, sent, START + second * SECOND).await?;
        expect(passed, want, || format!("of {sent} charges after {second} s under {quota:?}"))?;
    }
    Ok(())
}

async fn counters_are_kept_apart(subject: &Subject<'_>) -> Result<(), Failure> {
    let base = subject.fresh_item(Ask::new(Quota::fixed_window(1, "1m")?, 1));
    let other = subject.fresh_item(base.ask);
    let with_quota = |quota: Quota| Item { ask: Ask::new(quota, 1), ..base.clone() };
    let mut variants = vec![
        Item { key: other.key, ..base.clone() },
        Item { rule: format!("{} {{x}}:'%", base.rule).into(), ..base.clone() },
        with_quota(Quota::fixed_window(1, "1h")?),
    ];
    for algorithm in Algorithm::ALL {
        variants.push(with_quota(Quota::of(algorithm, 1, "1m")?));
    }
    for want in [1, 0] {
        for item in &variants {
            let passed = subject.passes(std::slice::from_ref(item), 1, START).await?;
            expect(passed, want, || format!("passes on a counter of its own, {item:?}"))?;
        }
    }
    Ok(())
}

async fn two_counters_of_one_rule_pass_or_fail_together(
    subject: &Subject<'_>,
) -> Result<(), Failure> {
    let wide = subject.fresh_item(Ask::new(Quota::sliding_window(30, "1m")?, 1));
    let narrow = Item { ask: Ask::new(Quota::sliding_log(3, "1m")?, 1), ..wide.clone() };
    let together = subject.passes(&[wide.clone(), narrow], 5, START).await?;
    let alone = subject.passes(&[wide], 30, START).await?;
    expect((together, alone), (3, 27), || "passes on two counters of a rule, then on one".into())
}

async fn rules_with_different_keys_pass_or_fail_together(
    subject: &Subject<'_>,
) -> Result<(), Failure> {
    for algorithm in Algorithm::ALL {
        for user_first in [false, true] {
            let quota = Quota::of(algorithm, 10, "1m")?;
            let organisation = subject.fresh_item(Ask::new(quota.burst(9).unwrap_or(quota), 1));
            for (sent, want) in [(8, 5), (5, 5), (2, 0)] {
                let user = subject.fresh_item(Ask::new(Quota::new(5, "1m")?, 1));
                let mut items = [organisation.clone(), user];
                if user_first {
                    items.reverse();
                }
                let passed = subject.passes(&items, sent, START).await?;
                expect(passed, want, || {
                    format!(
                        "of {sent} from a user with 5 in an organisation with 10 under {algorithm}"
                    )
                })?;
            }
        }
    }
    Ok(())
}
