//! Decisions through `Limiter`.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tidegate::{Algorithm, ErrorKind, Quota, Rule, Rules, store::conformance::DECISIONS};

use crate::support::{Site, api, assert_bad_field, passes};

fn micros(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_micros() as u64
}

on_each_store!(
    the_expected_values_are_reproduced,
    a_client_that_keeps_to_the_default_rule_always_passes,
    a_sliding_window_promises_the_true_wait,
    a_bucket_refills_to_its_capacity_and_no_further,
    a_cost_fits_whole_or_not_at_all,
    a_greedy_client_gets_a_bucket_and_its_refill_but_only_a_logs_limit,
    a_limit_of_one_admits_one,
    no_interval_is_rounded,
    gcra_admits_one_and_its_burst,
    a_clock_that_steps_back_admits_nothing_extra,
    a_window_from_first_use_spans_the_clocks_edge,
    peeks_spend_nothing,
    a_changed_limit_keeps_what_was_used,
    a_bucket_drains_at_its_stored_rate_until_its_next_charge,
    a_refund_goes_to_the_window_that_was_charged,
    a_bucket_refunds_the_cost_less_what_has_drained,
    settling_may_go_past_the_capacity,
    keys_are_told_apart_by_kind_and_part,
);

async fn the_expected_values_are_reproduced(site: Site) {
    for line in DECISIONS.lines() {
        let mut case: Value = serde_json::from_str(line).unwrap();
        let window = case["rule"].as_object_mut().unwrap().remove("window_ms").unwrap();
        case["rule"]["window"] = json!(format!("{window}ms"));
        let rules: Rules =
            serde_json::from_value(json!({ "rules": { "api": case["rule"] } })).unwrap();
        let limiter = site.limiter(rules.into_builder());
        for step in case["steps"].as_array().unwrap() {
            site.clock.set(Duration::from_micros(step["at_us"].as_u64().unwrap()));
            let decision = match step["op"].as_str().unwrap() {
                "peek" => limiter.peek("api", "key").await,
                _ => {
                    limiter
                        .check_n("api", "key", step["cost"].as_u64().unwrap().try_into().unwrap())
                        .await
                }
            };
            if step.get("error").is_some() {
                assert_eq!(decision.unwrap_err().kind(), ErrorKind::CostExceedsCapacity);
                continue;
            }
            let decision = decision.unwrap();
            let retry = decision.retry_after().map(|wait| wait.as_micros() as u64);
            assert_eq!(
                json!([
                    decision.is_allowed(),
                    decision.remaining(),
                    micros(decision.reset()),
                    retry,
                    decision.is_degraded()
                ]),
                json!([
                    step["allowed"],
                    step["remaining"],
                    step["reset_us"],
                    step["retry_after_us"],
                    false
                ]),
                "{} at {step}",
                case["rule"],
            );
        }
    }
}

async fn a_client_that_keeps_to_the_default_rule_always_passes(site: Site) {
    for (limit, every) in [(10, 6.0), (1, 60.0), (2, 30.0)] {
        let limiter = site.limiter(api(Rule::new(limit, "1m")));
        for turn in 0..=100 {
            site.at(f64::from(turn) * every);
            assert_eq!(passes(&limiter, 1).await, 1);
        }
    }
}

async fn a_sliding_window_promises_the_true_wait(site: Site) {
    let limiter = site.limiter(api(Rule::sliding_window(10, "1m")));
    assert_eq!(passes(&limiter, 10).await, 10);
    site.at(30.0);
    assert_eq!(limiter.check("api", "key").await.unwrap().headers()["retry-after"], "36");
    for (second, passed) in [(65.0, 0), (66.0, 1)] {
        site.at(second);
        assert_eq!(passes(&limiter, 1).await, passed);
    }
}

async fn a_bucket_refills_to_its_capacity_and_no_further(site: Site) {
    let limiter = site.limiter(api(Rule::token_bucket(5, "1m")));
    assert_eq!(passes(&limiter, 6).await, 5);
    site.at(60.0);
    assert_eq!(limiter.check("api", "key").await.unwrap().remaining(), 4);

    let limiter = site.limiter(api(Rule::token_bucket(1, "1s").capacity(5)));
    assert_eq!(passes(&limiter, 1).await, 1);
    site.at(100.0);
    assert_eq!(passes(&limiter, 10).await, 5);
}

async fn a_cost_fits_whole_or_not_at_all(site: Site) {
    for algorithm in [
        Algorithm::FixedWindow,
        Algorithm::SlidingWindow,
        Algorithm::SlidingLog,
        Algorithm::TokenBucket,
    ] {
        let limiter = site.limiter(api(Rule::of(algorithm, 10, "1m").block_for("1h")));
        let charge = async |cost| limiter.check_n("api", "key", cost).await;
        assert_eq!(charge(8).await.unwrap().remaining(), 2);
        assert_eq!(charge(1_000_000).await.unwrap_err().kind(), ErrorKind::CostExceedsCapacity);
        assert!(!limiter.query("api", "key").cost(5).peek().await.unwrap().is_allowed());
        assert!(charge(2).await.unwrap().is_allowed(), "neither started a penalty");
        assert!(charge(0).await.unwrap().is_allowed());
        assert!(!charge(1).await.unwrap().is_allowed());
        assert!(!charge(0).await.unwrap().is_allowed(), "the penalty bars every cost");
    }
    let limiter = site.limiter(api(Rule::token_bucket(10, "1m")));
    for (cost, is_allowed) in [(8, true), (5, false), (2, true)] {
        assert_eq!(limiter.check_n("api", "key", cost).await.unwrap().is_allowed(), is_allowed);
    }
}

async fn a_greedy_client_gets_a_bucket_and_its_refill_but_only_a_logs_limit(site: Site) {
    for (rule, expected) in [(Rule::token_bucket(60, "1m"), 119), (Rule::sliding_log(60, "1m"), 60)]
    {
        let (limiter, mut passed) = (site.limiter(api(rule)), 0);
        for tenth in 0..600 {
            site.at(f64::from(tenth) / 10.0);
            passed += passes(&limiter, 1).await;
        }
        assert_eq!(passed, expected);
    }
}

async fn a_limit_of_one_admits_one(site: Site) {
    for algorithm in Algorithm::ALL {
        let limiter = site.limiter(api(Rule::of(algorithm, 1, "10s")));
        for is_allowed in [true, false] {
            let decision = limiter.check("api", "key").await.unwrap();
            assert_eq!(
                (decision.is_allowed(), decision.remaining()),
                (is_allowed, 0),
                "{algorithm}"
            );
        }
    }
}

async fn no_interval_is_rounded(site: Site) {
    let limiter = site.limiter(api(Rule::token_bucket(6_000, "1s")));
    for second in [0.0, 1.0] {
        site.at(second);
        assert_eq!(passes(&limiter, 6_100).await, 6_000);
    }

    let (limiter, mut passed) = (site.limiter(api(Rule::gcra(100, "1s"))), 0);
    for attempt in 0..12_000 {
        site.at(f64::from(attempt) * 0.005);
        passed += passes(&limiter, 1).await;
    }
    assert_eq!(passed, 6_000);
}

async fn gcra_admits_one_and_its_burst(site: Site) {
    let limiter = site.limiter(api(Rule::gcra(5, "1s").burst(2)));
    for wait in [None, None, None, Some(200), Some(200)] {
        assert_eq!(
            limiter.check("api", "key").await.unwrap().retry_after(),
            wait.map(Duration::from_millis)
        );
    }
}

async fn a_clock_that_steps_back_admits_nothing_extra(site: Site) {
    let (limiter, mut passed) = (site.limiter(api(Rule::token_bucket(5, "1s"))), 0);
    for (second, count) in [(1.0, 5), (2.0, 4), (1.0, 1), (2.0, 5)] {
        site.at(second);
        passed += passes(&limiter, count).await;
    }
    assert_eq!(passed, 10);
}

async fn a_window_from_first_use_spans_the_clocks_edge(site: Site) {
    let fields = "limit = 3\nwindow = '1h'\nalgorithm = 'fixed-window'\nfrom_first_use = true";
    let rules = Rules::from_toml(&format!("[rules.api]\n{fields}")).unwrap();
    let limiter = site.limiter(rules.into_builder());
    for (second, passed) in [(3_590.0, 3), (3_610.0, 0), (7_189.0, 0), (7_190.0, 3)] {
        site.at(second);
        assert_eq!(passes(&limiter, 6).await, passed, "at {second}");
    }
}

#[test]
fn only_a_fixed_window_runs_from_first_use_and_it_does_so_under_any_limit() {
    for fields in ["limit = 3\nwindow = '1h'", "limit = 3\nperiod = 'day'", "in_flight = 3"] {
        let fields = format!("{fields}\nfrom_first_use = true");
        assert_bad_field(&fields, "from_first_use", r#"algorithm = "fixed-window""#);
    }
    let quota = |limit| Quota::fixed_window(limit, "1h").unwrap().from_first_use();
    assert_eq!(quota(3).unwrap().with_limit(5), quota(5));
}

#[test]
fn a_setting_in_another_limiters_words_gets_the_line_to_write() {
    for (algorithm, fields, field, line) in [
        ("token-bucket", "window = '1s'\nburst = 20", "burst", "`capacity = 20`"),
        ("gcra", "window = '1s'\ncapacity = 20", "capacity", "`burst = 19`"),
        ("gcra", "window = '100us'", "window", r#"`limit = 20` and `window = "1ms"`"#),
        ("gcra", "window = '333us'", "window", r#"`limit = 2000` and `window = "333ms"`"#),
        ("gcra", "period = '5ms'", "period", r#"`window = "5ms"`"#),
    ] {
        assert_bad_field(&format!("limit = 2\nalgorithm = '{algorithm}'\n{fields}"), field, line);
    }
    let error = Quota::gcra(u32::MAX, "1ns").unwrap_err().to_string();
    assert!(error.ends_with("is not from 1 ms to 366 days"), "no limit gives that rate: {error}");
}

async fn peeks_spend_nothing(site: Site) {
    let limiter = site.limiter(api(Rule::new(5, "1m")));
    assert_eq!(passes(&limiter, 2).await, 2);
    for _ in 0..100 {
        assert_eq!(limiter.peek("api", "key").await.unwrap().remaining(), 3);
    }
    assert_eq!(passes(&limiter, 10).await, 3);
}

async fn a_changed_limit_keeps_what_was_used(site: Site) {
    let limiter = site.limiter(api(Rule::fixed_window(10, "1m")));
    assert_eq!(passes(&limiter, 11).await, 10);
    for (limit, expected) in [(100, (true, 89)), (5, (false, 0))] {
        let plan = limiter.query("api", "key").quota(Quota::fixed_window(limit, "1m").unwrap());
        let decision = plan.check().await.unwrap();
        assert_eq!((decision.is_allowed(), decision.remaining()), expected);
    }
}

async fn a_bucket_drains_at_its_stored_rate_until_its_next_charge(site: Site) {
    let limiter = site.limiter(api(Rule::token_bucket(10, "10s")));
    assert_eq!(passes(&limiter, 10).await, 10);
    let faster = || limiter.query("api", "key").quota(Quota::token_bucket(20, "10s").unwrap());
    site.at(4.0);
    assert_eq!(faster().check().await.unwrap().remaining(), 13);
    site.at(5.0);
    assert_eq!(faster().peek().await.unwrap().remaining(), 15);
}

async fn a_refund_goes_to_the_window_that_was_charged(site: Site) {
    let limiter = site.limiter(api(Rule::fixed_window(2, "1m")));
    site.at(59.0);
    let receipt = limiter.query("api", "key").reserve().await.unwrap();
    site.at(61.0);
    assert_eq!(passes(&limiter, 1).await, 1);
    receipt.refund().await.unwrap();
    assert_eq!(passes(&limiter, 5).await, 1);

    for algorithm in [Algorithm::SlidingWindow, Algorithm::SlidingLog] {
        let limiter = site.limiter(api(Rule::of(algorithm, 2, "1m")));
        site.at(59.0);
        let receipt = limiter.query("api", "key").cost(2).reserve().await.unwrap();
        site.at(61.0);
        assert_eq!(passes(&limiter, 1).await, 0);
        receipt.refund().await.unwrap();
        assert_eq!(passes(&limiter, 5).await, 2);
    }
}

async fn a_bucket_refunds_the_cost_less_what_has_drained(site: Site) {
    let limiter = site.limiter(api(Rule::token_bucket(1, "1s").capacity(100)));
    let receipt = limiter.query("api", "key").cost(10).reserve().await.unwrap();
    site.at(4.0);
    assert_eq!(limiter.check_n("api", "key", 50).await.unwrap().remaining(), 44);
    receipt.refund().await.unwrap();
    assert_eq!(limiter.peek("api", "key").await.unwrap().remaining(), 50);
}

async fn settling_may_go_past_the_capacity(site: Site) {
    let limiter = site.limiter(api(Rule::fixed_window(1_000, "1m")));
    limiter.query("api", "key").cost(100).reserve().await.unwrap().settle(1_500).await.unwrap();
    site.at(1.0);
    assert_eq!(
        limiter.check("api", "key").await.unwrap().retry_after(),
        Some(Duration::from_secs(59))
    );
    site.at(60.0);
    drop(limiter.query("api", "key").cost(100).reserve().await.unwrap());
    assert_eq!(limiter.peek("api", "key").await.unwrap().remaining(), 900);
}

async fn keys_are_told_apart_by_kind_and_part(site: Site) {
    let limiter = site.limiter(api(Rule::new(1, "1m")));
    let address: std::net::IpAddr = "192.0.2.1".parse().unwrap();
    let distinct = [
        limiter.check("api", 7).await,
        limiter.check("api", address).await,
        limiter.check("api", "192.0.2.1").await,
        limiter.check("api", ("ab", "c")).await,
        limiter.check("api", ("a", "bc")).await,
        limiter.check("api", "").await,
        limiter.check("api", ()).await,
    ];
    assert!(distinct.into_iter().all(|decision| decision.unwrap().is_allowed()));
    assert_eq!(limiter.limit("api", "7").await.unwrap_err().kind(), ErrorKind::Limited);
    assert!(limiter.reset("api", 7_u8).await.unwrap() && !limiter.reset("api", "7").await.unwrap());
    assert_eq!(limiter.check("apy", 7).await.unwrap_err().to_string(), r#"no rule is named "apy""#);
}
