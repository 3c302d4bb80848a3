//! The keys with the largest counts, in fixed memory.
//!
//! Counts are kept by fingerprint in small buckets. A key that finds its bucket full wears the
//! smallest count there down, and takes its place at zero, as in Misra-Gries and HeavyKeeper. So a
//! flood of one-off keys never displaces a heavy one, and no count is too high. Only a key whose
//! count could be among the largest is copied.
//!
//! It is written here because it must take refunds, and cost a request one hash and one cache line.

use std::cmp::Reverse;

use tidegate::{Event, Key, KeyPart};

const WAYS: usize = 4;
/// How many names are kept, and how many bytes of them. A list may grow to twice as much.
const NAMES: usize = 32;
const NAME_BYTES: usize = 12 * LONGEST_KEY;
const LONGEST_KEY: usize = 2_048;
const END_OF_LONG_KEY: usize = 32;

#[derive(Clone, Copy, Default)]
struct Cell {
    fingerprint: u32,
    is_named: bool,
    count: u64,
}

/// One cache line.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Bucket([Cell; WAYS]);

/// The key behind a hash.
#[derive(Clone)]
pub(crate) struct Name {
    pub(crate) hash: u64,
    pub(crate) key: Key,
    /// As the rule was when it counted the key. A reload may since have keyed it otherwise.
    pub(crate) is_secret: bool,
    /// Whether the key was too long to keep, so that `key` is only its end.
    pub(crate) is_cut: bool,
}

fn size(key: &Key) -> usize {
    key.parts().map(|part| if let KeyPart::Text(text) = part { text.len() } else { 0 }).sum()
}

impl Name {
    fn of(hash: u64, event: &Event<'_>) -> Self {
        let is_cut = size(event.key()) > LONGEST_KEY;
        let key = match event.key().parts().last().filter(|_| is_cut) {
            None => event.key().clone(),
            Some(KeyPart::Text(text)) => {
                let end = &text[text.len().saturating_sub(END_OF_LONG_KEY)..];
                Key::display(format_args!("…{}", String::from_utf8_lossy(end)))
            }
            Some(_) => Key::new("…"),
        };
        Self { hash, key, is_secret: event.is_key_secret(), is_cut }
    }
}

#[derive(Default)]
pub(super) struct Sketch {
    /// None until the first count, and then a power of two.
    buckets: Box<[Bucket]>,
    names: Vec<Name>,
    name_bytes: usize,
    /// A count must be above this to get a name.
    floor: u64,
}

impl Sketch {
    /// The bucket and the way that count `hash`.
    fn find(&self, hash: u64) -> Option<(usize, usize)> {
        let bucket = hash as usize & self.buckets.len().wrapping_sub(1);
        let Bucket(cells) = self.buckets.get(bucket)?;
        Some((bucket, cells.iter().position(|cell| cell.fingerprint == fingerprint(hash))?))
    }

    fn cell(&mut self, hash: u64) -> Option<&mut Cell> {
        self.find(hash).map(|(bucket, way)| &mut self.buckets[bucket].0[way])
    }

    pub(super) fn count(&self, hash: u64) -> u64 {
        self.find(hash).map_or(0, |(bucket, way)| self.buckets[bucket].0[way].count)
    }

    pub(super) fn names(&self) -> &[Name] {
        &self.names
    }

    pub(super) fn add(&mut self, hash: u64, amount: u64, event: &Event<'_>, buckets: usize) {
        if self.buckets.is_empty() {
            self.buckets = vec![Bucket::default(); buckets].into();
        }
        let Bucket(cells) = &mut self.buckets[hash as usize & (buckets - 1)];
        // The key's own cell, or else the smallest. Ties go by the hash, so every way turns over.
        // One minimum finds both, without a branch that the processor would have to guess.
        let rank = |(way, cell): (usize, &Cell)| {
            let is_other = u64::from(cell.fingerprint != fingerprint(hash));
            let weight = is_other * (cell.count.min(u64::MAX >> 8) + 1);
            weight * WAYS as u64 + (way as u64 ^ (hash >> 24)) % WAYS as u64
        };
        let least = cells.iter().enumerate().map(rank).fold(u64::MAX, u64::min);
        let cell = &mut cells[((least ^ (hash >> 24)) % WAYS as u64) as usize];
        if cell.fingerprint == fingerprint(hash) {
            cell.count = cell.count.saturating_add(amount);
        } else if cell.count > amount {
            cell.count -= amount;
            return;
        } else {
            *cell = Cell { fingerprint: fingerprint(hash), is_named: false, count: amount };
        }
        if cell.count > self.floor && !cell.is_named {
            cell.is_named = true;
            self.name(hash, event);
        }
    }

    /// Takes up to `amount` off the count, and gives what it could not.
    pub(super) fn subtract(&mut self, hash: u64, amount: u64) -> u64 {
        let Some(cell) = self.cell(hash) else { return amount };
        let taken = amount.min(cell.count);
        cell.count -= taken;
        amount - taken
    }

    #[cold]
    fn name(&mut self, hash: u64, event: &Event<'_>) {
        if self.names.iter().any(|name| name.hash == hash) {
            return;
        }
        let name = Name::of(hash, event);
        self.name_bytes += size(&name.key);
        self.names.push(name);
        if self.names.len() >= 2 * NAMES || self.name_bytes >= 2 * NAME_BYTES {
            self.keep_heaviest_names();
        }
    }

    pub(super) fn keep_heaviest_names(&mut self) {
        let mut names = std::mem::take(&mut self.names);
        names.sort_by_cached_key(|name| Reverse(self.count(name.hash)));
        self.name_bytes = 0;
        for name in names {
            if self.names.len() < NAMES && self.name_bytes < NAME_BYTES {
                self.floor = self.count(name.hash);
                self.name_bytes += size(&name.key);
                self.names.push(name);
            } else if let Some(cell) = self.cell(name.hash) {
                cell.is_named = false;
            }
        }
    }
}

fn fingerprint(hash: u64) -> u32 {
    (hash >> 32) as u32
}
