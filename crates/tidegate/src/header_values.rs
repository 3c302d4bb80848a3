//! Header values with as few allocations as may be, since each costs as much as a check.

use std::{cell::RefCell, collections::BTreeMap, sync::Mutex};

use http::HeaderValue;
use tidegate_memory::lock;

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
pub(crate) fn number(value: u64) -> HeaderValue {
    if value >= 10_000 {
        return HeaderValue::from_str(itoa::Buffer::new().format(value)).expect("digits are valid");
    }
    let (end, length) = (4 * value as usize + 4, value.checked_ilog10().unwrap_or(0) as usize + 1);
    HeaderValue::from_static(&SMALL_NUMBERS[end - length..end])
}

/// [`number`], for one that requests in a row often share, such as the end of a window. Its text is
/// kept from the second time, since sharing a value costs an allocation of its own.
pub(crate) fn recurring_number(value: u64) -> HeaderValue {
    thread_local!(static LAST: RefCell<(u64, Option<HeaderValue>)> = const { RefCell::new((0, None)) });
    let recalled = LAST.try_with(|last| match &mut *last.borrow_mut() {
        (known, text) if *known == value => Some(text.get_or_insert_with(|| number(value)).clone()),
        last => {
            *last = (value, None);
            None
        }
    });
    recalled.ok().flatten().unwrap_or_else(|| number(value))
}

/// The value of a rule's limit. Its text is kept for good, so that cloning it takes no atomic
/// operation. A process keeps at most 10 KB of them.
pub(crate) fn lasting_number(value: u32) -> HeaderValue {
    static KEPT: Mutex<BTreeMap<u32, &str>> = Mutex::new(BTreeMap::new());
    let mut kept = lock(&KEPT);
    if value >= 10_000 && kept.len() < 256 {
        kept.entry(value).or_insert_with(|| value.to_string().leak());
    }
    kept.get(&value).map_or_else(|| number(value.into()), |text| HeaderValue::from_static(text))
}
