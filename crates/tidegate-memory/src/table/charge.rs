//! The short path: charging known keys in place.
//!
//! `None` from any function here means that nothing was changed, and the general path must decide.

use std::sync::atomic::Ordering::Relaxed;

use tidegate_core::{Ask, Hits, Micros, Op, Quota, Reading, Record, Usage};

use super::{
    Entry, Table,
    ring::{Ring, last_hit},
    shard::{Shard, units, units_after},
    slot::{Form, Slot},
};
use crate::Lock;

/// Each entry takes a stack frame, so longer lists are left to the general path.
const MOST_ENTRIES: usize = 16;

#[derive(Clone, Copy)]
struct Charge<'a> {
    id: u64,
    quota: &'a Quota,
    cost: u32,
    block_for: Micros,
    now: Micros,
}

impl Charge<'_> {
    /// Only a repeated refusal is decided here. A first one is noted in the slot and may start a
    /// penalty. It also needs a time read under the lock: another thread may have charged later
    /// than `now`, which makes the key look fuller than it is.
    #[inline(always)]
    fn verdict(self, slot: &Slot, fits: bool, blocked_until: Micros) -> Option<bool> {
        let starts_penalty = self.block_for > 0 && blocked_until <= self.now;
        (fits || (slot.waits_until() > self.now && !starts_penalty)).then_some(fits)
    }
}

impl Table {
    /// Charges one key that the table knows, and gives what `answer` makes of the reading. It starts
    /// no penalty. `None` leaves the charge to [`Table::run`].
    #[inline(always)]
    pub fn try_charge_one<T>(
        &self,
        id: u64,
        quota: &Quota,
        cost: u32,
        now: Micros,
        answer: impl FnOnce(Reading) -> T,
    ) -> Option<T> {
        let charge = Charge { id, quota, cost, block_for: 0, now };
        self.shard_to_charge(id, now)?.lock().try_charge(charge, Some, answer)
    }

    /// The shard of `id`, unless a sweep is due.
    #[inline(always)]
    fn shard_to_charge(&self, id: u64, now: Micros) -> Option<&Lock<Shard>> {
        (now < self.next_sweep_at.load(Relaxed)).then(|| self.shard(id))
    }
}

/// Charges all of `entries` or none, and returns whether they were admitted.
#[inline(always)]
pub(super) fn try_charge_all(entries: &mut [Entry<'_>], now: Micros) -> Option<bool> {
    let (first, rest) = entries.split_first_mut().filter(|(_, rest)| rest.len() < MOST_ENTRIES)?;
    let mut shard = first.table.shard_to_charge(first.id, now)?.lock();
    try_charge_entry(first, &mut shard, rest, true, now)
}

/// The caller holds a lock. Never waiting for a second one is what rules out a deadlock.
#[inline(never)]
fn try_charge_rest(entries: &mut [Entry<'_>], admitted: bool, now: Micros) -> Option<bool> {
    let (next, rest) = entries.split_first_mut()?;
    let mut shard = next.table.shard_to_charge(next.id, now)?.try_lock()?;
    try_charge_entry(next, &mut shard, rest, admitted, now)
}

/// Judges `entry` on the way down the list, and charges it on the way back if all admit.
#[inline(always)]
fn try_charge_entry(
    entry: &mut Entry<'_>,
    shard: &mut Shard,
    rest: &mut [Entry<'_>],
    mut admitted: bool,
    now: Micros,
) -> Option<bool> {
    let Ask { quota, cost, shadow, block_for, waited: 0 } = entry.ask else { return None };
    let charge = Charge { id: entry.id, quota, cost: *cost, block_for: *block_for, now };
    let should_charge = |fits| {
        admitted &= fits || *shadow;
        if !rest.is_empty() {
            admitted = try_charge_rest(rest, admitted, now)?;
        }
        Some(admitted && fits)
    };
    shard.try_charge(charge, should_charge, |reading| *entry.reading = reading)?;
    Some(admitted)
}

impl Shard {
    /// Tells `should_charge` whether the cost fits, and charges it if the answer is yes.
    ///
    /// `answer` is inlined for each form, where the compiler drops what its caller does not read.
    #[inline(always)]
    fn try_charge<T>(
        &mut self,
        charge: Charge<'_>,
        should_charge: impl FnOnce(bool) -> Option<bool>,
        answer: impl FnOnce(Reading) -> T,
    ) -> Option<T> {
        let Charge { id, quota, cost, now, .. } = charge;
        let position = self.slots.find(id).filter(|_| cost > 0)?;
        let slot = &mut self.slots[position];
        if slot.form() == Form::Counter {
            let charged = slot.counter().try_charge(quota, cost, now);
            let charges = should_charge(charge.verdict(slot, charged.is_some(), 0)?)?;
            if let (true, Some(charged)) = (charges, charged) {
                slot.set_counter(charged);
                return Some(answer(Reading::of_counter(charged, true, now)));
            }
            return Some(answer(Reading::of_counter(slot.counter(), charged.is_some(), now)));
        }

        let (span, mut pair) = (slot.span(), slot.pair());
        let mut ring = match slot.form() {
            Form::Ring => {
                Ring { entries: &mut self.rings[span.clone()], oldest: slot.oldest_in_ring() }
            }
            Form::Record => {
                let record = &mut self.records[span.start];
                let ask = Ask::new(*quota, cost);
                let fits = fits_in_place(record, &ask, now)?;
                let charges = should_charge(charge.verdict(slot, fits, record.blocked_until())?)?;
                return Some(answer(charge_record(slot, record, &ask, charges, now)));
            }
            _ => Ring { entries: &mut pair[..], oldest: 0 },
        };
        let fits = ring.has_room(quota.max_cost(), cost, now);
        let must_grow = fits && !ring.has_room(ring.entries.len() as u32, cost, now);
        if must_grow || now < last_hit(slot.spent_at(), quota) {
            return None;
        }
        if should_charge(charge.verdict(slot, fits, 0)?)? {
            // The clock has not stepped back, so this is the newest entry.
            let leaves = now + quota.window_micros();
            (0..cost).for_each(|_| ring.push(leaves));
            match slot.form() {
                Form::Ring => slot.set_ring(span, ring.oldest, leaves),
                _ => slot.set_pair([ring.nth_newest(1), leaves]),
            }
        }
        let usage = Usage::Log(ring.summary(quota, cost, now));
        Some(answer(Reading { now, ok: fits, usage, blocked_until: 0 }))
    }
}

/// Whether the ask fits, or `None` if it would change what the key counts toward the bound.
#[inline(never)]
fn fits_in_place(record: &Record, ask: &Ask, now: Micros) -> Option<bool> {
    let fits = record.fits(ask, now);
    (!fits || units_after(record, &ask.quota, ask.cost, now) == units(record)).then_some(fits)
}

#[inline(never)]
fn charge_record(
    slot: &mut Slot,
    record: &mut Record,
    ask: &Ask,
    charges: bool,
    now: Micros,
) -> Reading {
    let reading = record.apply_one(Op::Charge, ask, charges, now);
    if charges {
        slot.set_record(slot.span().start, slot.penalty_number(), record.spent_at());
    }
    reading
}
