//! Seeded sequences of every operation, compared step by step with [`Record::apply`].

use std::time::Duration;

use fastrand::Rng;
use tidegate_core::{Algorithm, Ask, Micros, Op, Quota, Record};

use super::{Failure, Subject, expect};
use crate::Item;

const DAY: Micros = 86_400_000_000;
const STEPS: usize = 60;
const LIMITS: [u32; 9] = [1, 2, 3, 7, 100, 997, 1_000_003, 4_000_000_000, u32::MAX];
const WINDOWS: [Micros; 8] =
    [1_000, 1_001, 250_000, 7_000_000, 60_000_000, DAY, 31 * DAY + 1, 366 * DAY];

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn quota(rng: &mut Rng, algorithm: Algorithm, window: Micros) -> Result<Quota, Failure> {
    let limit = match algorithm {
        Algorithm::SlidingLog => pick(rng, &[1, 2, 3, 7, 100, 10_000]),
        _ => pick(rng, &LIMITS),
    };
    let quota = Quota::of(algorithm, limit, Duration::from_micros(window))?;
    let quota = if rng.bool() { quota.from_first_use().unwrap_or(quota) } else { quota };
    let size = pick(rng, &LIMITS);
    // A size that does not suit the algorithm, or that fills too slowly, leaves the default.
    Ok(quota.capacity(size).or_else(|_| quota.burst(size - 1)).unwrap_or(quota))
}

fn cost(rng: &mut Rng, capacity: u32) -> u32 {
    let any = rng.u32(..=capacity);
    pick(rng, &[0, 1, 1, capacity, capacity / 2 + 1, any, any / 3])
}

pub(super) async fn compare(subject: &Subject<'_>, seed: u64, count: u32) -> Result<(), Failure> {
    let mut rng = Rng::with_seed(seed);
    for sequence in 0..count {
        let window = pick(&mut rng, &WINDOWS);
        let mut items: Vec<Item> = Vec::new();
        for place in 0..rng.usize(1..=3) {
            let algorithm = Algorithm::ALL[(sequence as usize + 2 * place) % Algorithm::ALL.len()];
            let mut item = subject.fresh_item(Ask {
                shadow: place > 0 && rng.u8(..3) == 0,
                block_for: if rng.u8(..4) == 0 { rng.u64(1_000..=window) } else { 0 },
                ..Ask::new(quota(&mut rng, algorithm, window)?, 1)
            });
            // One client's rules: a store may apply rules with different keys in several steps.
            item.key = items.first().map_or(item.key, |first| first.key);
            items.push(item);
        }
        let compared = compare_sequence(subject, &mut rng, items, window).await;
        compared
            .map_err(|failure| Failure(format!("seed {seed}, sequence {sequence}: {failure}")))?;
    }
    Ok(())
}

async fn compare_sequence(
    subject: &Subject<'_>,
    rng: &mut Rng,
    mut items: Vec<Item>,
    window: Micros,
) -> Result<(), Failure> {
    let mut records = vec![Record::default(); items.len()];
    let mut receipts: Vec<(usize, Op)> = Vec::new();
    let mut now = pick(rng, &[0, 1_800_000_000_000_000]) + rng.u64(..window);
    let mut retry_in = 0;
    for step in 0..STEPS {
        let any = rng.u64(..=window);
        now += pick(rng, &[0, 0, 1, any / 50, any / 5, any, retry_in, retry_in.saturating_sub(1)]);
        for item in &mut items {
            if rng.u8(..15) == 0 {
                item.ask.quota = quota(rng, item.ask.quota.algorithm(), window)?;
            }
            item.ask.cost = cost(rng, item.ask.quota.max_cost());
            item.ask.waited = pick(rng, &[0, 0, 0, 300, 5_000]);
        }

        let one = rng.usize(..items.len());
        let (op, range) = match rng.u8(..22) {
            0 => (Op::Reset, one..one + 1),
            1..=3 => (Op::Peek, one..one + 1),
            4..=8 if !receipts.is_empty() => {
                let (index, op) = receipts.swap_remove(rng.usize(..receipts.len()));
                let drawn = items[index].ask.cost;
                items[index].ask.cost = pick(rng, &[0, 0, 0, drawn, drawn, drawn / 2, u32::MAX]);
                (op, index..index + 1)
            }
            9..=11 => (Op::Charge, one..one + 1),
            12..=13 => {
                let drawn = items[one].ask.cost;
                items[one].ask.cost = pick(rng, &[drawn, drawn, drawn / 7, u32::MAX]);
                (Op::Credit, one..one + 1)
            }
            _ => (Op::Charge, 0..items.len()),
        };

        let asks: Vec<Ask> = items[range.clone()].iter().map(|item| item.ask).collect();
        let wanted = Record::apply(op, &asks, &mut records[range.clone()], now);
        let admitted =
            op == Op::Charge && asks.iter().zip(&wanted).all(|(ask, got)| ask.shadow || got.ok);
        let got = subject.call(op, &items[range.clone()], Some(now)).await?;
        for ((index, ask), (got, want)) in range.zip(&asks).zip(got.iter().zip(&wanted)) {
            let what = || format!("step {step}, {op:?} at {now} with {ask:?}");
            let cost = ask.cost.min(ask.quota.max_cost());
            let outcome = want.outcome(&ask.quota, cost);
            expect(got.outcome(&ask.quota, cost), outcome, what)?;
            expect(got.used(&ask.quota), want.used(&ask.quota), what)?;
            if admitted && want.ok && cost > 0 {
                let stamp = want.stamp(&ask.quota);
                expect(got.stamp(&ask.quota), stamp, what)?;
                receipts.push((index, Op::Settle { charged: cost, stamp }));
            }
            retry_in = outcome.wait_micros().min(2 * window);
        }
    }
    Ok(())
}
