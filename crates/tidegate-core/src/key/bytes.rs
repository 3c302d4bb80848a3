//! A key's bytes, with no allocation for a short one.
//!
//! A general small vector keeps its pointer where its first bytes lie. Reading that back just after
//! the bytes were written stalls the processor for a fifth of a check.

use std::ops::Deref;

const INLINE: usize = 55;

#[derive(Clone)]
pub(crate) struct KeyBytes {
    inline: [u8; INLINE],
    inline_length: u8,
    /// All of the bytes, once they do not fit inline.
    spilled: Option<Box<[u8]>>,
}

impl KeyBytes {
    pub(crate) const EMPTY: Self = Self { inline: [0; INLINE], inline_length: 0, spilled: None };

    #[inline(always)]
    pub(crate) fn extend<const N: usize>(&mut self, pieces: [&[u8]; N]) {
        let mut end = usize::from(self.inline_length);
        let added: usize = pieces.iter().map(|piece| piece.len()).sum();
        if self.spilled.is_some() || end + added > INLINE {
            return self.spill(&pieces);
        }
        for piece in pieces {
            self.inline[end..end + piece.len()].copy_from_slice(piece);
            end += piece.len();
        }
        self.inline_length = end as u8;
    }

    #[cold]
    fn spill(&mut self, pieces: &[&[u8]]) {
        let mut all =
            Vec::with_capacity(self.len() + pieces.iter().map(|it| it.len()).sum::<usize>());
        [&**self].iter().chain(pieces).for_each(|piece| all.extend_from_slice(piece));
        self.spilled = Some(all.into());
    }
}

impl Deref for KeyBytes {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        self.spilled.as_deref().unwrap_or_else(|| &self.inline[..self.inline_length.into()])
    }
}
