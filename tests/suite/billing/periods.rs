//! When a customer's period ends, and what happens to it when their terms change.

use std::time::Duration;

use tidegate::{Period, Plan, Rule, Terms};

use super::{ada, file, from_the_20th, limit, monthly, passes, spend, used, utc};
use crate::support::{self, Site, api, reload};

on_each_store!(
    a_year_runs_from_its_anchor,
    a_year_from_29_february_ends_on_the_28th,
    a_window_from_first_use_has_no_edge_on_the_clock,
    an_upgrade_and_a_downgrade_keep_what_was_used,
    a_new_billing_day_starts_after_the_period_or_a_reset,
    a_settlement_across_the_edge_and_a_reload,
    an_override_that_ends_leaves_the_period_running,
    a_reload_to_another_period_holds_until_the_customers_own_ends,
);

async fn a_year_runs_from_its_anchor(site: Site) {
    let in_code = api(Rule::calendar(100_000, Period::Year).anchor("2026-03-01"));
    for rules in [in_code, file("limit = 100000\nperiod = 'year'\nanchor = 2026-03-01")] {
        let limiter = site.limiter(rules);
        site.on("2027-03-01");
        assert!(passes(limiter.query("api", "ada"), 100_000).await);
        for (time, is_allowed) in
            [("2028-01-01", false), ("2028-02-29 23:59:59", false), ("2028-03-01", true)]
        {
            site.on(time);
            assert_eq!(passes(limiter.query("api", "ada"), 1).await, is_allowed, "{time}");
        }
    }
}

async fn a_year_from_29_february_ends_on_the_28th(site: Site) {
    let limiter = site.limiter(api(Rule::calendar(9, Period::Year)));
    let plan = Plan::new("pro").anchor("2024-02-29").unwrap();
    site.on("2026-06-01");
    for end in ["2027-02-28", "2028-02-29", "2029-02-28"] {
        assert_eq!(spend(ada(&limiter, &plan), 9).await.reset(), utc(end));
        site.on(end);
    }
}

async fn a_window_from_first_use_has_no_edge_on_the_clock(site: Site) {
    let in_code = api(Rule::fixed_window(3, "1h").from_first_use());
    let in_file = "limit = 3\nwindow = '1h'\nalgorithm = 'fixed-window'\nfrom_first_use = true";
    let raised = Rule::fixed_window(1, "1h").from_first_use().override_key("key", limit(3));
    for rules in [in_code, file(in_file), api(raised.named_plan("pro", limit(2)))] {
        let limiter = site.limiter(rules);
        // A peek opens no window.
        assert_eq!(used(limiter.query("api", "key")).await, 0);
        for (seconds, passed) in [(3_590.0, 3), (3_610.0, 0), (7_189.0, 0), (7_190.0, 3)] {
            site.at(seconds);
            assert_eq!(support::passes(&limiter, 4).await, passed, "at {seconds}");
        }
    }
}

async fn an_upgrade_and_a_downgrade_keep_what_was_used(site: Site) {
    let limiter = site.limiter(api(monthly().named_plan("free", Terms::new())));
    let on = |plan| ada(&limiter, from_the_20th(plan));
    site.on("2027-01-25");
    assert!(passes(on("free"), 100).await && !passes(on("free"), 1).await);
    let upgraded = spend(on("pro"), 500).await;
    assert_eq!((upgraded.used(), upgraded.remaining()), (600, 400));
    assert_eq!(upgraded.reset(), utc("2027-02-20"));

    let downgraded = on("free").check().await.unwrap();
    assert_eq!((downgraded.used(), downgraded.limit(), downgraded.remaining()), (600, 100, 0));
    assert_eq!(downgraded.retry_after(), Some(Duration::from_secs(26 * 86_400)));
    site.on("2027-02-20");
    assert_eq!(spend(on("free"), 1).await.used(), 1);
}

async fn a_new_billing_day_starts_after_the_period_or_a_reset(site: Site) {
    let restarted = Plan::new("pro").anchor("2027-01-25").unwrap();
    for (is_reset, used, end) in [(false, 601, "2027-02-20"), (true, 1, "2027-02-25")] {
        let limiter = site.limiter(api(monthly()));
        site.on("2027-01-25");
        assert!(passes(ada(&limiter, from_the_20th("pro")), 600).await);
        if is_reset {
            assert!(ada(&limiter, &restarted).reset().await.unwrap());
        }
        let next = spend(ada(&limiter, &restarted), 1).await;
        assert_eq!((next.used(), next.reset()), (used, utc(end)));
        site.on("2027-02-20");
        assert_eq!(spend(ada(&limiter, &restarted), 1).await.reset(), utc("2027-02-25"));
    }
}

async fn a_settlement_across_the_edge_and_a_reload(site: Site) {
    let limiter = site.limiter(api(monthly()));
    let query = || ada(&limiter, from_the_20th("pro"));
    site.on("2027-02-19 23:59:00");
    let overestimate = query().cost(600).reserve().await.unwrap();
    reload(&limiter, api(monthly().override_key("ada", limit(2_000))));
    let underestimate = query().cost(1_400).reserve().await.unwrap();
    assert!(!passes(query(), 1).await);

    site.on("2027-02-20 00:01:00");
    assert!(passes(query(), 700).await);
    overestimate.settle(100).await.unwrap();
    assert_eq!(used(query()).await, 700);
    underestimate.settle(1_450).await.unwrap();
    let seen = query().peek().await.unwrap();
    assert_eq!((seen.used(), seen.limit(), seen.reset()), (750, 2_000, utc("2027-03-20")));
}

async fn an_override_that_ends_leaves_the_period_running(site: Site) {
    let rule = monthly().override_key("ada", limit(2_000).until(utc("2027-02-05")));
    let limiter = site.limiter(api(rule));
    let query = || ada(&limiter, from_the_20th("pro"));
    site.on("2027-01-25");
    assert!(passes(query(), 1_500).await);
    site.on("2027-02-05");
    let refusal = query().check().await.unwrap();
    assert_eq!((refusal.is_allowed(), refusal.used(), refusal.limit()), (false, 1_500, 1_000));
    assert_eq!(refusal.reset(), utc("2027-02-20"));
}

async fn a_reload_to_another_period_holds_until_the_customers_own_ends(site: Site) {
    let limiter = site.limiter(api(Rule::calendar(100, Period::Month)));
    let query = || ada(&limiter, from_the_20th("pro"));
    site.on("2027-01-25");
    assert!(passes(query(), 100).await);
    reload(&limiter, api(Rule::calendar(100, Period::Year)));
    for (day, is_allowed) in [("2027-01-26", false), ("2027-02-19", false), ("2027-02-20", true)] {
        site.on(day);
        assert_eq!(passes(query(), 1).await, is_allowed, "{day}");
    }
}
