//! Header values with as few allocations as may be, since each costs as much as a check.

use std::cell::Cell;

use http::HeaderValue;

/// "0000" to "9999" in a row. Most numbers in headers are small, and need no allocation this way.
static SMALL_NUMBERS: &str = {
    static DIGITS: [u8; 40_000] = {
        let mut digits = [0; 40_000];
        let mut at = 0;
        while at < digits.len() {
            digits[at] = b'0' + (at / 4 / [1_000, 100, 10, 1][at % 4] % 10) as u8;
            at += 1;
        }
        digits
    };
    match str::from_utf8(&DIGITS) {
        Ok(text) => text,
        Err(_) => panic!("digits are text"),
    }
};

const SLOTS: usize = 256;

/// The values that this thread's responses have lately shared, such as limits and reset times.
/// Cloning one costs less than making it.
pub(super) struct Recent([(u64, Option<HeaderValue>); SLOTS]);

impl Recent {
    #[inline(always)]
    pub(super) fn with(work: impl FnOnce(&mut Self)) {
        thread_local!(static RECENT: Cell<Option<Box<Recent>>> = const { Cell::new(None) });
        // A thread that is ending has no memory of its own.
        let kept = RECENT.try_with(Cell::take).unwrap_or_default();
        let mut recent = kept.unwrap_or_else(Self::empty);
        work(&mut recent);
        _ = RECENT.try_with(|kept| kept.set(Some(recent)));
    }

    #[cold]
    fn empty() -> Box<Self> {
        Box::new(Self([const { (0, None) }; SLOTS]))
    }

    /// What `make` gives, which `id` names. A number is its own id.
    #[inline(always)]
    pub(super) fn get(&mut self, id: u64, make: impl FnOnce() -> HeaderValue) -> HeaderValue {
        // Fibonacci hashing, so that round numbers do not share a slot.
        let slot = id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOTS.ilog2());
        match &mut self.0[slot as usize] {
            (known, Some(value)) if *known == id => value.clone(),
            // Keeping a value costs a second allocation, so it must have been asked for twice.
            (known, kept) if *known == id => kept.insert(make()).clone(),
            slot => {
                *slot = (id, None);
                make()
            }
        }
    }

    #[inline(always)]
    pub(super) fn number(&mut self, value: u64) -> HeaderValue {
        self.get(value, || number(value))
    }
}

#[inline]
pub(super) fn number(value: u64) -> HeaderValue {
    if value >= 10_000 {
        return value.into();
    }
    let (end, length) = (4 * value as usize + 4, value.checked_ilog10().unwrap_or(0) as usize + 1);
    HeaderValue::from_static(&SMALL_NUMBERS[end - length..end])
}

/// What `write` puts in an empty buffer, which must be printable ASCII.
#[inline(always)]
pub(super) fn text(write: impl FnOnce(&mut String)) -> HeaderValue {
    thread_local!(static BUFFER: Cell<String> = const { Cell::new(String::new()) });
    let mut buffer = BUFFER.try_with(Cell::take).unwrap_or_default();
    buffer.clear();
    write(&mut buffer);
    let value = HeaderValue::from_str(&buffer).expect("the text is printable ASCII");
    _ = BUFFER.try_with(|kept| kept.set(buffer));
    value
}
