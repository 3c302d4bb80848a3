//! One key and its state in 24 bytes.

use tidegate_core::{Counter, Micros};

const TIME_BITS: u32 = 54;
const TIME_MASK: u64 = (1 << TIME_BITS) - 1;
const IS_RECORD: u64 = 1 << TIME_BITS;
const WAIT_SHIFT: u32 = TIME_BITS + 1;

/// The bits of an `f64` below its exponent and three leading digits.
const DROPPED_DIGITS: u32 = 49;
/// Makes the code of 1.0 be 1, leaving 0 for "not refused".
const CODE_BIAS: u64 = (1f64.to_bits() >> DROPPED_DIGITS) - 1;

#[derive(Clone, Copy, Default)]
pub(super) struct Slot {
    /// The key's fingerprint, or 0 in an empty slot.
    pub(super) id: u64,
    /// From the low end: when the state is spent, [`IS_RECORD`], and the refusal's wait.
    word: u64,
    first: u32,
    second: u32,
}

impl Slot {
    #[inline(always)]
    pub(super) fn of_counter(id: u64, counter: Counter) -> Self {
        Self { id, word: counter.spent_at, first: counter.first, second: counter.second }
    }

    #[inline(always)]
    pub(super) fn set_counter(&mut self, counter: Counter) {
        (self.word, self.first, self.second) = (counter.spent_at, counter.first, counter.second);
    }

    /// A slot whose log or penalty lives at `index` among its shard's records.
    pub(super) fn of_record(id: u64, index: usize, spent_at: Micros) -> Self {
        Self { id, word: spent_at | IS_RECORD, first: index as u32, second: 0 }
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.id == 0
    }

    #[inline(always)]
    pub(super) fn spent_at(&self) -> Micros {
        self.word & TIME_MASK
    }

    #[inline(always)]
    pub(super) fn record_index(&self) -> Option<usize> {
        (self.word & IS_RECORD != 0).then_some(self.first as usize)
    }

    pub(super) fn move_record(&mut self, index: usize) {
        self.first = index as u32;
    }

    /// Meaningful only without a [`Slot::record_index`].
    #[inline(always)]
    pub(super) fn counter(&self) -> Counter {
        Counter { spent_at: self.spent_at(), first: self.first, second: self.second }
    }

    /// Notes a refusal. Nine bits hold how long before `spent_at` the wait ends, as a tiny float
    /// that is rounded down: a key may be shielded from eviction too long, never too briefly.
    #[inline]
    pub(super) fn wait_until(&mut self, retry_at: Micros) {
        let lead = self.spent_at().saturating_sub(retry_at) + 1;
        let code = ((lead as f64).to_bits() >> DROPPED_DIGITS) - CODE_BIAS;
        self.word = self.word & (TIME_MASK | IS_RECORD) | code << WAIT_SHIFT;
    }

    /// When the wait of the key's last refusal ends, or 0.
    #[inline]
    pub(super) fn waits_until(&self) -> Micros {
        match self.word >> WAIT_SHIFT {
            0 => 0,
            code => {
                let lead = f64::from_bits((code + CODE_BIAS) << DROPPED_DIGITS) as i64 as u64;
                (self.spent_at() + 1).saturating_sub(lead)
            }
        }
    }
}
