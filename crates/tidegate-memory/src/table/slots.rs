//! An open-addressed array of slots.
//!
//! A general hash map doubles when it grows and leaves tombstones under eviction; either would
//! break the bound of 40 bytes a key. This one grows by a quarter, deletes by shifting back, and
//! can be sampled from any position.

use super::slot::Slot;

/// Small arrays are kept sparse, which shortens probes and costs little memory.
const SPARE_SLOTS: usize = 256;

#[derive(Default)]
pub(super) struct Slots {
    slots: Box<[Slot]>,
    len: usize,
}

impl Slots {
    /// Moves the keys to an array that `len` keys fill to at most 64%.
    pub(super) fn resize(&mut self, len: usize) {
        let size = (len * 6).min((len + SPARE_SLOTS) * 25 / 16);
        let old =
            std::mem::replace(self, Self { slots: vec![Slot::default(); size].into(), len: 0 });
        old.occupied_from(0).for_each(|slot| _ = self.insert(*slot));
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn size(&self) -> usize {
        self.slots.len()
    }

    /// The most keys that this array should hold: at most 80% of its size.
    pub(super) fn room(&self) -> usize {
        (self.size() / 3).max((self.size() * 4 / 5).saturating_sub(SPARE_SLOTS))
    }

    /// The position at which the search for `id` starts.
    #[inline]
    pub(super) fn home(&self, id: u64) -> usize {
        ((u128::from(id) * self.size() as u128) >> 64) as usize
    }

    #[inline]
    fn after(&self, position: usize) -> usize {
        if position + 1 == self.size() { 0 } else { position + 1 }
    }

    #[inline(always)]
    pub(super) fn find(&self, id: u64) -> Option<usize> {
        let mut position = self.home(id);
        loop {
            match self.slots.get(position)? {
                slot if slot.holds(id) => return Some(position),
                slot if slot.is_empty() => return None,
                _ => position = self.after(position),
            }
        }
    }

    /// Adds a key that is absent, while `len` is below [`Slots::room`]. Returns its position.
    #[inline]
    pub(super) fn insert(&mut self, slot: Slot) -> usize {
        let mut position = self.home(slot.id);
        while !self.slots[position].is_empty() {
            position = self.after(position);
        }
        self.slots[position] = slot;
        self.len += 1;
        position
    }

    /// Empties `position`, then closes the gap so that every later key is still found.
    pub(super) fn remove(&mut self, position: usize) -> Slot {
        let removed = self.slots[position];
        let distance = |from: usize, to: usize, size: usize| {
            if to >= from { to - from } else { to + size - from }
        };
        let (mut gap, mut next, size) = (position, self.after(position), self.size());
        while !self.slots[next].is_empty() {
            if distance(self.home(self.slots[next].id), next, size) >= distance(gap, next, size) {
                self.slots[gap] = self.slots[next];
                gap = next;
            }
            next = self.after(next);
        }
        self.slots[gap] = Slot::default();
        self.len -= 1;
        removed
    }

    /// Every occupied slot, going round from `start`.
    pub(super) fn occupied_from(&self, start: usize) -> impl Iterator<Item = &Slot> {
        let start = start.checked_rem(self.size()).unwrap_or(0);
        let (before, rest) = self.slots.split_at(start);
        rest.iter().chain(before).filter(|slot| !slot.is_empty())
    }
}

impl std::ops::Index<usize> for Slots {
    type Output = Slot;

    #[inline]
    fn index(&self, position: usize) -> &Slot {
        &self.slots[position]
    }
}

impl std::ops::IndexMut<usize> for Slots {
    #[inline]
    fn index_mut(&mut self, position: usize) -> &mut Slot {
        &mut self.slots[position]
    }
}
