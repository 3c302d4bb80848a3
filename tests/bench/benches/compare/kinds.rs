//! What calendar rules and rules on requests in flight cost.

use std::hint::black_box;

use tidegate::{KeyedLimiter, Period, Quota, Rule};
use tower::limit::ConcurrencyLimitLayer;

use crate::{
    Options,
    layer::{Bench, PLENTY, bare, one_rule, ours, request},
    measure::{Load, address, medians},
    report::Table,
};

pub(crate) fn run(options: &Options) {
    let table = Table::start(options, "Calendar quotas and requests in flight");
    let load = Load { checks: options.checks / 40, ..Load::hits(options, options.keys) };
    let bench = Bench { options, load, request: &|index| request(address(index)) };
    table.rows("in flight: added to a request", |row| {
        let theirs = bare().layer(ConcurrencyLimitLayer::new(100)).with_state(());
        let [ours, theirs] = bench.time([ours(one_rule(Rule::in_flight(100))), theirs]);
        row.versus("ns", ours, "tower's `ConcurrencyLimit`, no keys", theirs, None);
    });
    table.rows("calendar: added to a request", |row| {
        let monthly = Rule::calendar(PLENTY, Period::Month).time_zone("Europe/Berlin");
        let rules = [monthly, Rule::fixed_window(PLENTY, "30d")];
        let [calendar, fixed] = bench.time(rules.map(|rule| ours(one_rule(rule))));
        row.versus("ns", calendar, "Tidegate's fixed window", fixed, None);
    });

    let monthly = Quota::calendar(PLENTY, Period::Month).unwrap().time_zone("Europe/Berlin");
    let quotas = [monthly.unwrap(), Quota::fixed_window(PLENTY, "30d").unwrap()];
    let known = Load::hits(options, options.keys);
    let new = Load { keys: u32::MAX, checks: known.checks / 10, ..known };
    for (name, load) in [("known", known), ("new", new)] {
        table.rows(&format!("calendar: `KeyedLimiter::check`, {name} keys"), |row| {
            let round = |quota: Quota| {
                let limiter = KeyedLimiter::<u32>::new(quota);
                load.time(|key| black_box(limiter.check(&key)).unwrap().is_allowed())
            };
            let [calendar, fixed] =
                medians(options, [&mut || round(quotas[0]), &mut || round(quotas[1])]);
            row.versus("ns", calendar, "Tidegate's fixed window", fixed, None);
        });
    }
}
