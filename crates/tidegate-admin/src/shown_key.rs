//! A key as text.

use serde_json::Value;
use tidegate::{Key, KeyPart};

const UNMASKED_CHARACTERS: usize = 4;

/// Each part as an override would have it. A network is an address inside it.
pub(crate) fn texts(key: &Key) -> Vec<String> {
    key.parts().map(text).collect()
}

fn text(part: KeyPart<'_>) -> String {
    match part {
        KeyPart::Text(bytes) => String::from_utf8_lossy(bytes).into_owned(),
        KeyPart::Address { address, .. } => address.to_string(),
        _ => "?".to_owned(),
    }
}

/// Each part for an operator to read.
pub(crate) fn parts(key: &Key, is_masked: bool) -> Vec<String> {
    Vec::from_iter(key.parts().map(|part| match part {
        KeyPart::Address { address, prefix } if address.is_ipv6() && prefix < 128 => {
            format!("{address}/{prefix}")
        }
        KeyPart::Text(_) if is_masked => mask(&text(part)),
        _ => text(part),
    }))
}

/// Text for a key of one part, and otherwise a list.
pub(crate) fn json(key: &Key, is_masked: bool) -> Value {
    let mut parts = parts(key, is_masked);
    if parts.len() == 1 { parts.remove(0).into() } else { parts.into() }
}

/// The last characters, unless they are all that there is.
fn mask(text: &str) -> String {
    let start = text.char_indices().nth_back(UNMASKED_CHARACTERS - 1).map(|(start, _)| start);
    format!("…{}", start.filter(|&start| start > 0).map_or("", |start| &text[start..]))
}
