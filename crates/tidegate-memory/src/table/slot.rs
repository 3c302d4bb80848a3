//! One key and its state in 24 bytes.

use std::ops::Range;

use tidegate_core::{Counter, Micros};

/// How many algorithms and windows the counters of one table can be told apart by.
pub(super) const KINDS: usize = 16;
const FORM_BITS: u32 = 2;
const FORM_MASK: u64 = (1 << FORM_BITS) - 1;
/// The low bits of an id, which are the same throughout a shard. A slot keeps its form and its
/// kind there.
pub(super) const TAG_MASK: u64 = ((KINDS as u64) << FORM_BITS) - 1;

const TIME_BITS: u32 = 55;
const TIME_MASK: u64 = (1 << TIME_BITS) - 1;

/// The bits of an `f64` below its exponent and three leading digits.
const DROPPED_DIGITS: u32 = 49;
/// Makes the code of 1.0 be 1, leaving 0 for "not refused".
const CODE_BIAS: u64 = (1f64.to_bits() >> DROPPED_DIGITS) - 1;

/// Where a key's state is kept.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// A counter, in the slot.
    Counter,
    /// A log of one or two entries, in the slot.
    Pair,
    /// A short log, among the shard's rings.
    Ring,
    /// A long log, or any state with a penalty, among the shard's records.
    Record,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Slot {
    /// The key's fingerprint with the tag in its low bits, or 0 in an empty slot.
    pub(super) id: u64,
    /// From the low end: when the state is spent, and the last refusal's wait.
    word: u64,
    /// Two numbers whose meaning depends on the form; see the `set_` methods.
    first: u32,
    second: u32,
}

impl Slot {
    /// A key with nothing in use. `kind` is below [`KINDS`].
    pub(super) fn new(id: u64, kind: usize) -> Self {
        Self { id: id & !TAG_MASK | (kind as u64) << FORM_BITS, ..Self::default() }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.id == 0
    }

    #[inline]
    pub(super) fn holds(&self, id: u64) -> bool {
        self.id ^ id <= TAG_MASK
    }

    pub(super) fn kind(&self) -> usize {
        ((self.id & TAG_MASK) >> FORM_BITS) as usize
    }

    #[inline]
    pub(super) fn form(&self) -> Form {
        match self.id & FORM_MASK {
            0 => Form::Counter,
            1 => Form::Pair,
            2 => Form::Ring,
            _ => Form::Record,
        }
    }

    #[inline]
    pub(super) fn spent_at(&self) -> Micros {
        self.word & TIME_MASK
    }

    /// Replaces the state, and forgets the last refusal.
    #[inline]
    fn set(&mut self, form: Form, spent_at: Micros, first: u32, second: u32) {
        if self.form() != form {
            self.id = self.id & !FORM_MASK | form as u64;
        }
        (self.word, self.first, self.second) = (spent_at, first, second);
    }

    #[inline]
    pub(super) fn set_counter(&mut self, counter: Counter) {
        self.set(Form::Counter, counter.spent_at, counter.first, counter.second);
    }

    #[inline]
    pub(super) fn counter(&self) -> Counter {
        Counter { spent_at: self.spent_at(), first: self.first, second: self.second }
    }

    #[inline]
    pub(super) fn set_pair(&mut self, [older, newer]: [Micros; 2]) {
        self.set(Form::Pair, newer, older as u32, (older >> 32) as u32);
    }

    #[inline]
    pub(super) fn pair(&self) -> [Micros; 2] {
        [u64::from(self.first) | u64::from(self.second) << 32, self.spent_at()]
    }

    /// `oldest` counts from the start of `span`.
    #[inline]
    pub(super) fn set_ring(&mut self, span: Range<usize>, oldest: usize, newest: Micros) {
        self.set(Form::Ring, newest, span.start as u32, (span.len() << 8 | oldest) as u32);
    }

    #[inline]
    pub(super) fn oldest_in_ring(&self) -> usize {
        self.second as u8 as usize
    }

    #[inline]
    pub(super) fn set_record(&mut self, index: usize, penalty_number: u32, spent_at: Micros) {
        self.set(Form::Record, spent_at, index as u32, penalty_number);
    }

    /// The place of the key's last penalty among all of the table's, or 0.
    #[inline]
    pub(super) fn penalty_number(&self) -> u32 {
        if self.form() == Form::Record { self.second } else { 0 }
    }

    /// Where a ring or a record lies in its shard.
    #[inline]
    pub(super) fn span(&self) -> Range<usize> {
        let len = if self.form() == Form::Ring { self.second >> 8 } else { 1 };
        self.first as usize..self.first as usize + len as usize
    }

    pub(super) fn move_span(&mut self, start: usize) {
        self.first = start as u32;
    }

    /// Notes a refusal. Nine bits hold how long before `spent_at` the wait ends, as a tiny float
    /// that is rounded down: a key may be shielded from eviction too long, never too briefly.
    #[inline]
    pub(super) fn wait_until(&mut self, retry_at: Micros) {
        let lead = self.spent_at().saturating_sub(retry_at) + 1;
        let code = ((lead as f64).to_bits() >> DROPPED_DIGITS) - CODE_BIAS;
        self.word = self.word & TIME_MASK | code << TIME_BITS;
    }

    /// When the wait of the key's last refusal ends, or 0.
    #[inline]
    pub(super) fn waits_until(&self) -> Micros {
        match self.word >> TIME_BITS {
            0 => 0,
            code => {
                let lead = f64::from_bits((code + CODE_BIAS) << DROPPED_DIGITS) as i64 as u64;
                (self.spent_at() + 1).saturating_sub(lead)
            }
        }
    }
}
