//! Header values with as few allocations as may be, since each costs as much as a check.

use std::cell::RefCell;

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

#[inline]
pub(super) fn number(value: u64) -> HeaderValue {
    if value >= 10_000 {
        return value.into();
    }
    let (end, length) = (4 * value as usize + 4, value.checked_ilog10().unwrap_or(0) as usize + 1);
    HeaderValue::from_static(&SMALL_NUMBERS[end - length..end])
}

/// A number that many responses have, such as a limit or a reset time. Each thread keeps the last
/// few, since cloning one costs less than making it.
#[inline]
pub(super) fn shared_number(value: u64) -> HeaderValue {
    // A prime, so that round numbers do not share a slot.
    const SLOTS: usize = 61;
    thread_local! {
        static KEPT: RefCell<[Option<(u64, HeaderValue)>; SLOTS]> = const { RefCell::new([const { None }; SLOTS]) };
    }
    let kept = |slots: &RefCell<[_; SLOTS]>| match &mut slots.borrow_mut()[value as usize % SLOTS] {
        Some((known, kept)) if *known == value => HeaderValue::clone(kept),
        slot => Option::insert(slot, (value, number(value))).1.clone(),
    };
    // A thread that is ending has no memory of its own.
    KEPT.try_with(kept).unwrap_or_else(|_| number(value))
}
