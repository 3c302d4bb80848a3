//! What a customer's billing day adds to the layer.

use tidegate::{Period, Plan, Rule, Terms};

use crate::{
    layer::{Bench, PLENTY, one_rule, ours, request},
    measure::{Load, address, median},
    report::Table,
};

const ZONES: [&str; 4] = ["Europe/Berlin", "America/New_York", "Asia/Tokyo", "Australia/Sydney"];

/// A schedule that no other customer has.
fn with_billing_day(plan: Plan, customer: u32) -> Plan {
    let (day, second) = (1 + customer % 31, customer / 31 % 3_600);
    let anchor = format!("2026-01-{day:02}T09:{:02}:{:02}", second / 60, second % 60);
    plan.anchor(anchor).unwrap().time_zone(ZONES[customer as usize % ZONES.len()]).unwrap()
}

pub(crate) fn rows(table: &Table<'_>, bench: &Bench<'_>) {
    for customers in [10, 100_000] {
        table.rows(&format!("a plan with a billing day, {customers} customers"), |row| {
            let plain = Vec::from_iter((0..customers).map(|_| Plan::new("pro")));
            let dated =
                Vec::from_iter((0..customers).map(|it| with_billing_day(Plan::new("pro"), it)));
            let time = |plans: &[Plan]| {
                let request = &|customer| {
                    let mut request = request(address(customer));
                    request.extensions_mut().insert(plans[customer as usize].clone());
                    request
                };
                let pro = Terms::new().limit(100 * PLENTY);
                let monthly = Rule::calendar(PLENTY, Period::Month).named_plan("pro", pro);
                let load = Load { keys: customers, ..bench.load };
                Bench { request, load, ..*bench }.time([ours(one_rule(monthly))])[0]
            };
            // They take turns, so that a slow moment falls on both alike.
            let (dated, plain) = (0..3).map(|_| (time(&dated), time(&plain))).unzip();
            row.versus("ns", median(dated), "Tidegate with a plain plan", median(plain), Some(0.8));
        });
    }
}
