//! What a release has stored must keep its meaning.

use std::net::IpAddr;

use tidegate_core::{Ask, Key, Op, Quota, Record};

#[test]
fn keys_keep_their_digests() {
    let address = |text: &str| text.parse::<IpAddr>().unwrap();
    let digests = [
        (Key::new(()), "e3b0c44298fc1c149afbf4c8996fb924"),
        (Key::new(("user", 7)), "103a7b1f161baac010e2962b150bdff8"),
        (Key::new(address("192.0.2.1")), "a9ce92a619b4b088fd6ceaa656767d4e"),
        (Key::new(address("2001:db8:0:1ff::1")), "ea2f957cc2b3a50be34b3ed57df32c04"),
    ];
    for (key, digest) in digests {
        assert_eq!(key.digest().to_string(), digest);
    }
}

#[test]
fn records_keep_their_bytes() {
    let stored: [(Quota, &[u64]); 2] = [
        (Quota::token_bucket(3, "1s").unwrap(), &[666_672, 1 | 3 << 32, 1_005]),
        (Quota::sliding_log(3, "1s").unwrap(), &[0, 0, 1_005, 1_000_005, 1_000_005]),
    ];
    for (quota, words) in stored {
        let (mut record, ask) = (Record::default(), Ask { block_for: 1_000, ..Ask::new(quota, 2) });
        assert_eq!([(); 2].map(|()| record.apply_one(Op::Charge, &ask, true, 5).ok), [true, false]);
        let bytes: Vec<u8> =
            [1].into_iter().chain(words.iter().flat_map(|word| word.to_le_bytes())).collect();
        assert_eq!(record.to_bytes(), bytes);
        assert_eq!(Record::from_bytes(&bytes).unwrap(), record);
    }
}
