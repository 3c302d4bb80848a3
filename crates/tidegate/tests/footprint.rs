//! What rules cost in memory. This counts allocations, so it is a program of its own.

use std::time::Duration;

use futures_util::FutureExt;
use tidegate::{Algorithm, Limiter, ManualClock, RateLimitLayer, Rule, Rules, Terms};

#[test]
fn a_rule_takes_under_2_kb_before_its_first_key() {
    let rule =
        |n| format!("[rules.r{n}]\nlimit = 100\nwindow = '1m'\nroutes = ['POST /r{n}/{{id}}']\n");
    let (file, mut kept) = (String::from_iter((0..10_000).map(rule)), None);
    let heap = allocation_counter::measure(|| {
        kept = Some(RateLimitLayer::new(Rules::from_toml(&file).unwrap()))
    });
    assert!(heap.bytes_current < 10_000 * 2_000, "{heap:?}");
}

#[test]
fn memory_stays_flat_through_reloads() {
    let clock = ManualClock::default();
    let limiter = Limiter::builder(Rules::default()).clock(clock.clone()).build();
    let reloads = |turns: std::ops::Range<u32>| {
        allocation_counter::measure(|| {
            for turn in turns {
                let own = Rule::of(
                    Algorithm::ALL[turn as usize % 5],
                    5,
                    Duration::from_secs(1 + u64::from(turn % 40)),
                );
                let (own, name) =
                    (own.override_key(turn, Terms::new().window("9s")), turn.to_string());
                let rules = Rules::builder().rule("api", own).rule(&name, Rule::new(1, "10s"));
                limiter.reload(rules.build().unwrap()).unwrap();
                for rule in ["api", &name] {
                    assert!(limiter.check(rule, 0).now_or_never().unwrap().is_ok());
                }
                clock.advance(Duration::from_secs(1));
            }
        })
    };
    let (settled, later) = (reloads(0..400).bytes_current, reloads(400..1_600).bytes_current);
    assert!(later < settled / 4, "{settled} bytes, then {later} more");
}

#[test]
fn a_dense_rules_file_is_an_error_within_a_gibibyte() {
    for item in ["{a=1},", "{a.a.a.a=1},", "[[]],", "1,"] {
        // The second size is close to the most that is parsed at all.
        let items = [(15 << 20) / item.len(), (850 << 20) / if item == "1," { 268 } else { 6_000 }];
        for count in items {
            let file = format!("x = [{}]", item.repeat(count));
            let heap = allocation_counter::measure(|| drop(Rules::from_toml(&file).unwrap_err()));
            assert!(heap.bytes_max < 1 << 30, "{count} of {item} {heap:?}");
        }
    }
}

#[test]
fn a_reload_takes_no_more_work_for_the_overrides_that_came_before() {
    let limiter = Limiter::builder(Rules::default()).clock(ManualClock::default()).build();
    let reload = |turn: u32| {
        let other = || Terms::new().algorithm(Algorithm::Gcra);
        let rule =
            (0..20).fold(Rule::new(100, "1h"), |rule, n| rule.override_key((turn, n), other()));
        let rules = Rules::builder().rule("api", rule).build().unwrap();
        allocation_counter::measure(|| drop(limiter.reload(rules).unwrap())).bytes_total
    };
    let allocated = Vec::from_iter((0..2_000).map(reload));
    assert_eq!(allocated[1_999], allocated[10]);
}
