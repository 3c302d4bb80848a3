//! Calendar quotas: where periods end, and whose clock says so.

use std::collections::HashMap;

use serde::Deserialize;
use tidegate_core::{Ask, Micros, Op, Period, Quota};

use super::{CALENDAR, Failure, SECOND, Subject, expect};
use crate::Item;

#[derive(Debug, Deserialize)]
struct Case {
    rule: Rule,
    at: u64,
    ends: u64,
}

#[derive(Debug, Deserialize)]
struct Rule {
    period: String,
    time_zone: String,
    anchor: Option<String>,
}

pub(super) async fn run(subject: &Subject<'_>) -> Result<(), Failure> {
    // Without the feature `calendar` there is no such quota to give a store.
    let Ok(monthly) = Quota::calendar(5, Period::Month) else { return Ok(()) };
    for line in CALENDAR.lines() {
        let case = serde_json::from_str(line).map_err(|error| Failure(error.to_string()))?;
        a_period_ends_at_its_edge(subject, &case).await?;
    }
    clocks_that_differ_admit_the_limit_in_each_period(subject, monthly).await?;
    a_new_anchor_hands_out_no_fresh_quota(subject, monthly).await?;
    a_reset_and_a_new_anchor_restart_the_cycle(subject, monthly).await?;
    the_stores_own_clock_picks_the_period(subject, monthly.time_zone("Asia/Kolkata")?).await
}

async fn a_period_ends_at_its_edge(subject: &Subject<'_>, case: &Case) -> Result<(), Failure> {
    let Rule { period, time_zone, anchor } = &case.rule;
    let known = Period::ALL.into_iter().find(|known| known.name() == period);
    let period = known.ok_or_else(|| Failure(format!("no period {period}")))?;
    let quota = Quota::calendar(1, period)?.time_zone(time_zone)?;
    let quota = anchor.as_ref().map_or(Ok(quota), |anchor| quota.anchor(anchor))?;
    let (item, ends) = ([subject.fresh_item(Ask::new(quota, 1))], case.ends * SECOND);
    for (at, passes) in [(case.at * SECOND, true), (ends - 1, false)] {
        let got = subject.call(Op::Charge, &item, Some(at)).await?[0].outcome(&quota, 1);
        let got = (got.is_allowed(), got.reset_micros(), got.wait_micros());
        expect(got, (passes, ends, ends - at), || format!("a charge at {at} under {case:?}"))?;
    }
    expect(subject.passes(&item, 2, ends).await?, 1, || format!("passes after {case:?}"))
}

/// 2027-02-01T00:00:00Z.
const FEBRUARY: Micros = 1_801_440_000 * SECOND;
const DAY: Micros = 86_400 * SECOND;

async fn clocks_that_differ_admit_the_limit_in_each_period(
    subject: &Subject<'_>,
    monthly: Quota,
) -> Result<(), Failure> {
    let item = [subject.fresh_item(Ask::new(monthly, 1))];
    let mut passed_by_end: HashMap<Micros, u32> = HashMap::new();
    for slowest in (FEBRUARY - 9 * SECOND..FEBRUARY + 3 * SECOND).step_by(SECOND as usize) {
        for ahead in [0, 6 * SECOND, 3 * SECOND] {
            let reading = subject.call(Op::Charge, &item, Some(slowest + ahead)).await?[0];
            *passed_by_end.entry(reading.stamp(&monthly)).or_default() += u32::from(reading.ok);
        }
    }
    let want = HashMap::from([(FEBRUARY, 5), (FEBRUARY + 28 * DAY, 5)]);
    expect(passed_by_end, want, || "passes by period, on clocks up to 6 s apart".into())
}

async fn a_new_anchor_hands_out_no_fresh_quota(
    subject: &Subject<'_>,
    monthly: Quota,
) -> Result<(), Failure> {
    let first = subject.fresh_item(Ask::new(monthly, 1));
    let moved = [Item { ask: Ask::new(monthly.anchor("2027-02-10")?, 1), ..first.clone() }];
    let passed = [
        subject.passes(&[first], 4, FEBRUARY).await?,
        subject.passes(&moved, 6, FEBRUARY + 9 * DAY).await?,
        subject.passes(&moved, 6, FEBRUARY + 28 * DAY).await?,
        subject.passes(&moved, 6, FEBRUARY + 37 * DAY).await?,
    ];
    expect(passed, [4, 1, 5, 5], || "passes as the anchor moves from the 1st to the 10th".into())
}

async fn a_reset_and_a_new_anchor_restart_the_cycle(
    subject: &Subject<'_>,
    monthly: Quota,
) -> Result<(), Failure> {
    let first = [subject.fresh_item(Ask::new(monthly, 1))];
    let moved = [Item { ask: Ask::new(monthly.anchor("2027-02-10")?, 1), ..first[0].clone() }];
    subject.passes(&first, 4, FEBRUARY).await?;
    subject.call(Op::Reset, &first, Some(FEBRUARY + 9 * DAY)).await?;
    let passed = [
        subject.passes(&moved, 6, FEBRUARY + 9 * DAY).await?,
        subject.passes(&moved, 6, FEBRUARY + 28 * DAY).await?,
        subject.passes(&moved, 6, FEBRUARY + 37 * DAY).await?,
    ];
    expect(passed, [5, 0, 5], || "passes after a reset and a new anchor on the 10th".into())
}

async fn the_stores_own_clock_picks_the_period(
    subject: &Subject<'_>,
    quota: Quota,
) -> Result<(), Failure> {
    let item = [subject.fresh_item(Ask::new(quota, 1))];
    subject.call(Op::Charge, &item, None).await?;
    let stored = subject.call(Op::Peek, &item, None).await?[0];
    let want = quota.period_edges(stored.now).map(|[_, end, _]| end);
    let what = || format!("the end of {quota:?} on the store's clock");
    expect(Some(stored.outcome(&quota, 1).reset_micros()), want, what)?;
    subject.call(Op::Reset, &item, None).await.map(drop)
}
