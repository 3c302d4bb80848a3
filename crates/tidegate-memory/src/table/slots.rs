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
    /// An array that `len` keys fill to at most 64%.
    pub(super) fn sized_for(len: usize) -> Self {
        let size = (len * 6).min((len + SPARE_SLOTS) * 25 / 16);
        Self { slots: vec![Slot::default(); size].into(), len: 0 }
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
    #[inline(always)]
    pub(super) fn home(&self, id: u64) -> usize {
        ((u128::from(id) * self.size() as u128) >> 64) as usize
    }

    #[inline(always)]
    fn after(&self, position: usize) -> usize {
        if position + 1 == self.size() { 0 } else { position + 1 }
    }

    #[inline(always)]
    pub(super) fn find(&self, id: u64) -> Option<usize> {
        let mut position = self.home(id);
        loop {
            match self.slots.get(position)?.id {
                found if found == id => return Some(position),
                0 => return None,
                _ => position = self.after(position),
            }
        }
    }

    /// [`Slots::find`], giving the slot itself.
    #[inline(always)]
    pub(super) fn get_mut(&mut self, id: u64) -> Option<&mut Slot> {
        self.find(id).and_then(|position| self.slots.get_mut(position))
    }

    /// Adds a key that is absent, while `len` is below [`Slots::room`].
    #[inline]
    pub(super) fn insert(&mut self, slot: Slot) {
        let mut position = self.home(slot.id);
        while !self.slots[position].is_empty() {
            position = self.after(position);
        }
        self.slots[position] = slot;
        self.len += 1;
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

    /// Every occupied position, going round from `start`.
    pub(super) fn occupied_from(&self, start: usize) -> impl Iterator<Item = (usize, &Slot)> {
        let start = start.checked_rem(self.size()).unwrap_or(0);
        let (before, rest) = self.slots.split_at(start);
        (start..).zip(rest).chain((0..).zip(before)).filter(|(_, slot)| !slot.is_empty())
    }
}

impl std::ops::Index<usize> for Slots {
    type Output = Slot;

    #[inline(always)]
    fn index(&self, position: usize) -> &Slot {
        &self.slots[position]
    }
}

impl std::ops::IndexMut<usize> for Slots {
    #[inline(always)]
    fn index_mut(&mut self, position: usize) -> &mut Slot {
        &mut self.slots[position]
    }
}
