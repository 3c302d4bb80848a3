//! Everything stored for one key, and the reference meaning of every store operation.

use crate::{
    Algorithm, Ask, Counter, Micros, Op, Quota, Reading, Readings, StoreError, StoreErrorKind,
    Usage,
    algorithm::{Hits, Log, MAX_LOG_LEN},
};

const FORMAT_VERSION: u8 = 1;

/// Everything stored for one key under one rule. An absent key is `Record::default()`.
///
/// A store that can run Rust loads the records of a call, passes them to [`Record::apply`] and
/// saves those that changed, all in one atomic step.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    counter: Counter,
    log: Log,
    blocked_until: Micros,
}

impl Record {
    /// The record of a counter and the end of its penalty, or 0.
    #[inline]
    pub fn of_counter(counter: Counter, blocked_until: Micros) -> Self {
        Self { counter, blocked_until, ..Self::default() }
    }

    /// The record of a sliding log with these leaving times, oldest first.
    #[doc(hidden)]
    pub fn of_log(leaving_times: Vec<Micros>) -> Self {
        Self { log: Log(leaving_times.into()), ..Self::default() }
    }

    /// The same record, with a penalty that ends at `blocked_until`, or none for 0.
    #[doc(hidden)]
    pub fn with_penalty(self, blocked_until: Micros) -> Self {
        Self { blocked_until, ..self }
    }

    /// Runs `op` on `records`, each under the ask at the same place in `asks`.
    pub fn apply(op: Op, asks: &[Ask], records: &mut [Record], now: Micros) -> Readings {
        let admitted = asks.iter().zip(&*records).all(|(ask, record)| record.admits(ask, now));
        asks.iter()
            .zip(records)
            .map(|(ask, record)| record.apply_one(op, ask, admitted, now))
            .collect()
    }

    /// Whether this rule lets the request through: it has room, or is a shadow.
    #[inline]
    pub fn admits(&self, ask: &Ask, now: Micros) -> bool {
        ask.shadow || self.fits(ask, now)
    }

    /// One item's part of [`Record::apply`]. `admitted` says whether all the others admit it.
    #[inline]
    pub fn apply_one(&mut self, op: Op, ask: &Ask, admitted: bool, now: Micros) -> Reading {
        let ok = match op {
            Op::Charge => self.charge(ask, admitted, now),
            Op::Peek => self.fits(ask, now),
            Op::Settle { charged, stamp } => {
                self.settle(ask, charged, stamp, now);
                true
            }
            Op::Credit => {
                self.credit(&ask.quota, ask.cost, now);
                true
            }
            Op::Reset => self.reset(&ask.quota, now),
        };
        let usage = match ask.quota.algorithm.keeps_log() {
            true => Usage::Log(self.log.summary(&ask.quota, ask.cost, now)),
            false => Usage::Counter(self.counter),
        };
        Reading { now, ok, usage, blocked_until: self.blocked_until }
    }

    /// Whether this rule has room for the ask.
    #[inline]
    pub fn fits(&self, ask: &Ask, now: Micros) -> bool {
        let Ask { quota, cost, .. } = ask;
        let has_room = || match quota.algorithm.keeps_log() {
            true => self.log.has_room(quota.capacity, *cost, now),
            false => self.counter.fits(quota, *cost, now),
        };
        self.blocked_until <= now && has_room()
    }

    #[inline]
    fn charge(&mut self, ask: &Ask, admitted: bool, now: Micros) -> bool {
        let fits = self.fits(ask, now);
        if fits && admitted {
            self.add(&ask.quota, ask.cost, now, ask.waited);
        } else if !fits && ask.block_for > 0 && self.blocked_until <= now {
            // A shadow rule sees only the requests that the real rules admit.
            if admitted || !ask.shadow {
                self.blocked_until = now.saturating_add(ask.block_for);
            }
        }
        fits
    }

    #[inline]
    fn add(&mut self, quota: &Quota, cost: u32, now: Micros, waited: Micros) {
        match quota.algorithm.keeps_log() {
            _ if cost == 0 => {}
            true => self.log.add(quota, cost, now),
            false => self.counter = self.counter.add(quota, cost, now, waited),
        }
    }

    fn settle(&mut self, ask: &Ask, charged: u32, stamp: Micros, now: Micros) {
        if ask.quota.algorithm == Algorithm::Lease {
            self.log.refund(charged, stamp, now);
            return self.add(&ask.quota, ask.cost, now, 0);
        }
        if let Some(excess) = ask.cost.checked_sub(charged) {
            // The excess is spent now: in a window that has passed it would cost nothing.
            return self.add(&ask.quota, excess, now, 0);
        }
        if self.blocked_until > now && self.refund_undoes_penalty(ask, charged, stamp, now) {
            self.blocked_until = 0;
        }
        self.refund(ask, charged, stamp, now);
    }

    fn refund(&mut self, ask: &Ask, charged: u32, stamp: Micros, now: Micros) {
        let amount = charged - ask.cost;
        match ask.quota.algorithm {
            Algorithm::SlidingLog => self.log.refund(amount, stamp, now),
            _ => self.counter = self.counter.refund(&ask.quota, amount, charged, stamp, now),
        }
    }

    /// Says whether there was live state.
    fn reset(&mut self, quota: &Quota, now: Micros) -> bool {
        let old = std::mem::replace(self, Self::of_counter(self.counter.reset(quota, now), 0));
        if old.counter.is_reset_mark(quota) {
            old.blocked_until > now
        } else {
            old.spent_at() > now
        }
    }

    fn credit(&mut self, quota: &Quota, amount: u32, now: Micros) {
        match quota.algorithm {
            Algorithm::InFlight | Algorithm::Lease => {}
            Algorithm::SlidingLog => self.log.credit(amount, now),
            _ => self.counter = self.counter.credit(quota, amount, now),
        }
    }

    /// Whether the refund, had it come as the penalty began, would have given quota back and left
    /// room for another such charge. Judging as of then keeps the passing of time out of it: a slow
    /// refund still counts, and a receipt kept from an earlier window does not.
    fn refund_undoes_penalty(&self, ask: &Ask, charged: u32, stamp: Micros, now: Micros) -> bool {
        let began = self.blocked_until.saturating_sub(ask.block_for).min(now);
        let mut refunded = Self { blocked_until: 0, ..self.clone() };
        refunded.refund(ask, charged, stamp, began);
        let gave_back = refunded.counter != self.counter || refunded.log != self.log;
        gave_back && refunded.fits(&Ask::new(ask.quota, charged), began)
    }

    /// From this time on the record is as good as absent, and a store should drop it.
    #[inline]
    pub fn spent_at(&self) -> Micros {
        self.counter.spent_at.max(self.log.nth_newest(0)).max(self.blocked_until)
    }

    /// The counter, if the record holds nothing else.
    #[doc(hidden)]
    #[inline]
    pub fn as_counter(&self) -> Option<Counter> {
        (self.log.0.is_empty() && self.blocked_until == 0).then_some(self.counter)
    }

    /// The log, if the record holds nothing else.
    #[doc(hidden)]
    #[inline]
    pub fn as_log(&self) -> Option<&impl Hits> {
        (self.counter == Counter::default() && self.blocked_until == 0).then_some(&self.log)
    }

    /// The end of the key's last penalty, or 0.
    #[inline]
    pub fn blocked_until(&self) -> Micros {
        self.blocked_until
    }

    /// The number of log entries held, live or not.
    #[doc(hidden)]
    #[inline]
    pub fn log_len(&self) -> usize {
        self.log.0.len()
    }

    /// The number of log entries held after a charge of `cost`.
    #[doc(hidden)]
    #[inline]
    pub fn log_len_after(&self, cost: u32, now: Micros) -> usize {
        self.log.used(now).saturating_add(cost as usize).min(MAX_LOG_LEN)
    }

    /// Roughly what is in use, to rank keys for eviction.
    #[doc(hidden)]
    pub fn used(&self, quota: &Quota, now: Micros) -> u64 {
        self.counter.used(quota, now).saturating_add(self.log.used(now) as u64)
    }

    /// The record in a form that every later release reads: a version byte, then little-endian
    /// 64-bit words (the counter's time, its two numbers, the penalty's end, each log entry).
    pub fn to_bytes(&self) -> Vec<u8> {
        let Counter { spent_at, first, second } = self.counter;
        let head = [spent_at, u64::from(first) | u64::from(second) << 32, self.blocked_until];
        let words = head.iter().chain(&self.log.0).flat_map(|word| word.to_le_bytes());
        std::iter::once(FORMAT_VERSION).chain(words).collect()
    }

    /// Reads what [`Record::to_bytes`] wrote.
    ///
    /// # Errors
    ///
    /// Any other bytes are a [`StoreErrorKind::Key`] error.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, StoreError> {
        Self::decode(bytes).ok_or_else(|| {
            StoreError::new(StoreErrorKind::Key, "the stored value is not a Tidegate record")
        })
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (words, []) = bytes.strip_prefix(&[FORMAT_VERSION])?.as_chunks() else {
            return None;
        };
        let mut words = words.iter().copied().map(u64::from_le_bytes);
        let (spent_at, numbers, blocked_until) = (words.next()?, words.next()?, words.next()?);
        let counter = Counter { spent_at, first: numbers as u32, second: (numbers >> 32) as u32 };
        let record = Self { counter, log: Log(words.collect()), blocked_until };
        let is_sound = record.spent_at() < 1 << 53
            && record.log_len() <= MAX_LOG_LEN
            && record.log.0.iter().is_sorted();
        is_sound.then_some(record)
    }
}
