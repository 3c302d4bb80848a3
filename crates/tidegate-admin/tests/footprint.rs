//! What the counting allocates.

use std::time::Duration;

use allocation_counter::measure;
use tidegate::{Limiter, ManualClock, Rule, Rules};
use tidegate_admin::Admin;

/// The most that the admin adds to the heap while each of `rules` rules allows and then refuses ever
/// new keys of `key_length` bytes, for three hours.
fn peak_bytes(rules: usize, keys: usize, key_length: usize) -> u64 {
    let names = Vec::from_iter((0..rules).map(|rule| rule.to_string()));
    let flood = |has_admin: bool| {
        let rule = || Rule::new(1, "1h").max_keys(100);
        let rules = names.iter().fold(Rules::builder(), |rules, name| rules.rule(name, rule()));
        let clock = ManualClock::default();
        let limiter = Limiter::builder(rules.build().unwrap()).clock(clock.clone()).build();
        let _admin = has_admin.then(|| Admin::new(&limiter, "password").unwrap().router());
        for index in 0..keys {
            clock.set(Duration::from_secs(3 * 3_600) * index as u32 / keys as u32);
            let key = "k".repeat(key_length - 8) + &format!("{index:08}");
            for name in names.iter().chain(&names) {
                drop(pollster::block_on(limiter.check(name, &key)).unwrap());
            }
        }
    };
    let [with, without] = [true, false].map(|has_admin| measure(|| flood(has_admin)).bytes_max);
    with - without
}

#[test]
fn a_flood_of_keys_takes_bounded_memory() {
    for (keys, key_length) in [(100_000, 20), (5_000, 2_000), (500, 60_000)] {
        let bytes = peak_bytes(1, keys, key_length);
        assert!(bytes < 500_000, "{bytes} bytes for {keys} keys of {key_length} bytes");
    }
}

#[test]
fn a_flood_of_many_rules_takes_a_few_megabytes() {
    let bytes = peak_bytes(50, 1_500, 20);
    assert!(bytes < 6_000_000, "{bytes} bytes");
}
