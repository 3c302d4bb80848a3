//! One object's part of a rule that is split over several.

use tidegate_core::{Ask, Key, LogSummary, Micros, Quota, Reading, Usage};
use tidegate_store::Item;

/// A charge's stamp is a time below 2^53. The bits above say which part was charged.
const PART_SHIFT: u32 = 53;
pub(crate) const MOST_PARTS: u32 = 1_024;

#[derive(Clone, Copy)]
pub(crate) struct Share {
    index: u32,
    count: u32,
}

impl Share {
    /// The part whose turn it is, of at most `parts`: each must hold at least 1.
    pub(crate) fn at_turn(turn: u32, parts: u32, quota: &Quota) -> Self {
        let count = parts.min(quota.limit()).min(quota.max_cost());
        Self { index: turn % count, count }
    }

    /// Each part once, in the order of their turns.
    pub(crate) fn all(parts: u32, quota: &Quota) -> impl Iterator<Item = Self> + use<> {
        let Self { count, .. } = Self::at_turn(0, parts, quota);
        (0..count).map(move |index| Self { index, count })
    }

    /// The part that a stamp came from, and the stamp as that part gave it.
    pub(crate) fn of_stamp(stamp: Micros, parts: u32, quota: &Quota) -> (Self, Micros) {
        (Self::at_turn((stamp >> PART_SHIFT) as u32, parts, quota), stamp & ((1 << PART_SHIFT) - 1))
    }

    /// The parts' shares add up to `total` exactly.
    pub(crate) fn of(self, total: u32) -> u32 {
        total / self.count + u32::from(self.index < total % self.count)
    }

    /// `whole` as this part sees it.
    pub(crate) fn item(self, whole: &Item) -> Item {
        let all = whole.ask.quota;
        let quota = all
            .with_limit(self.of(all.limit()))
            .and_then(|quota| quota.with_max_cost(self.of(all.max_cost())))
            .unwrap_or(all);
        let key = Key::new((&whole.key.0[..], self.index)).digest();
        Item { rule: whole.rule.clone(), key, ask: Ask { quota, ..whole.ask } }
    }

    /// This part's reading as an estimate for the whole rule, taking all parts to be alike.
    pub(crate) fn scale_up(self, reading: Reading, part: &Ask, whole: &Quota) -> Reading {
        let outcome = reading.outcome(&part.quota, part.cost.min(part.quota.max_cost()));
        let wait = match part.quota.check_cost(part.cost) {
            Ok(()) => outcome.wait_micros(),
            Err(_) => whole.window_micros(),
        };
        let used = reading.used(&part.quota).saturating_mul(whole.max_cost().into());
        let summary = LogSummary {
            used: used.div_ceil(part.quota.max_cost().into()).try_into().unwrap_or(u32::MAX),
            frees_at: outcome.reset_micros(),
            fits_at: reading.now + wait,
            empty_at: reading.stamp(&part.quota) | u64::from(self.index) << PART_SHIFT,
        };
        Reading { usage: Usage::Log(summary), ..reading }
    }
}

#[cfg(test)]
mod tests {
    use tidegate_core::Counter;

    use super::*;

    #[test]
    fn a_parts_use_is_scaled_to_the_whole_rule_in_debt_and_during_a_penalty() {
        let [whole, part] = [50, 12].map(|limit| Quota::fixed_window(limit, "1m").unwrap());
        for (in_part, in_whole) in [(0, 0), (6, 25), (12, 50), (24, 100)] {
            let counter = Counter { spent_at: 60_000_000, first: in_part, second: 0 };
            let reading = Reading { blocked_until: 9, ..Reading::of_counter(counter, false, 0) };
            let scaled = Share::at_turn(3, 4, &whole).scale_up(reading, &Ask::new(part, 1), &whole);
            assert_eq!(scaled.used(&whole), in_whole);
        }
    }
}
