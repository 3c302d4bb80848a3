//! Keys from displayed values, and keys read back.

use std::net::IpAddr;

use tidegate_core::{Key, KeyPart, ToKey};

#[test]
fn a_displayed_value_is_the_key_of_its_text() {
    for width in [0, 36, 50, 51, 65, 5_000] {
        let text = format!("{:é>width$}", "");
        assert_eq!(Key::display(format_args!("{:é>width$}", "")), Key::new(text));
    }
    let address = IpAddr::from([192, 0, 2, 1]);
    assert_eq!(Key::display(address), Key::new("192.0.2.1"));
}

#[test]
fn a_key_shows_the_network_that_its_rule_counts() {
    let address = |text: &str| text.parse::<IpAddr>().unwrap();
    for (client, grouped_by, shown, prefix) in [
        ("::ffff:192.0.2.1", Some(56), "192.0.2.1", 32),
        ("2001:db8:0:1ff::1", None, "2001:db8:0:1ff::1", 128),
        ("2001:db8:0:1ff::1", Some(56), "2001:db8:0:100::", 56),
        ("2001:db8:0:1ff::1", Some(64), "2001:db8:0:1ff::", 64),
    ] {
        let mut key = Key::new((7, address(client), &b"\xff"[..]));
        grouped_by.into_iter().for_each(|prefix| key.group_ipv6(prefix));
        let network = KeyPart::Address { address: address(shown), prefix };
        let parts = Vec::from_iter(key.parts());
        assert_eq!(parts, [KeyPart::Text(b"7"), network, KeyPart::Text(b"\xff")]);
    }
    assert_eq!(Key::new(()).parts().count(), 0);
}

#[test]
fn a_key_rebuilt_from_its_parts_names_the_same_counter() {
    let clients = ["192.0.2.1", "2001:db8::ff:1", "64:ff9b:1::9", "64:ff9b::1:0:9", "::fffe:0:9"];
    for client in clients.map(|text| text.parse::<IpAddr>().unwrap()) {
        for prefix in 1..=128 {
            let (mut key, mut rebuilt) = (Key::new(("", client, "x".repeat(60))), Key::default());
            key.group_ipv6(prefix);
            for part in key.parts() {
                match part {
                    KeyPart::Text(text) => text.append_to(&mut rebuilt),
                    KeyPart::Address { address, .. } => address.append_to(&mut rebuilt),
                    other => panic!("{other:?}"),
                }
            }
            rebuilt.group_ipv6(prefix);
            assert_eq!(rebuilt.digest(), key.digest(), "{client}/{prefix}");
        }
    }
}
