//! Terms that stack: the rule, its plan, the billing day, a quota from code and an override.

use std::{fmt, time::Duration};

use serde_json::json;
use tidegate::{Algorithm, Key, Origin, Period, Plan, Quota, RateLimitLayer, Rule, Rules, Terms};

use super::{ada, file, from_ada, from_the_20th, limit, monthly, passes, spend, used, utc};
use crate::support::{Site, api, assert_bad_field, behind, reload, request, send};

on_each_store!(
    raising_a_limit_keeps_the_billing_day,
    an_override_keeps_what_it_does_not_name,
    an_override_leaves_out_what_cannot_apply_over_a_plan,
    each_level_changes_only_its_part_of_the_billing_day,
    a_rule_with_no_plans_reads_the_billing_day_and_a_window_does_not,
    an_unlimited_plan_or_override_is_not_counted,
    the_topmost_message_is_sent,
    a_cost_that_never_fits_is_explained_beside_the_message,
    an_override_with_no_capacity_closes_only_its_key,
    a_displayed_key_meets_the_override_of_its_text,
);

async fn raising_a_limit_keeps_the_billing_day(site: Site) {
    let from_code = Quota::calendar(1_000, Period::Month).unwrap().anchor("2026-01-20").unwrap();
    for is_from_code in [true, false] {
        let limiter = site.limiter(api(monthly()));
        let query = || match is_from_code {
            true => limiter.query("api", "ada").quota(from_code),
            false => ada(&limiter, from_the_20th("pro")),
        };
        reload(&limiter, api(monthly().override_key("ada", limit(2_000))));
        site.on("2027-01-25");
        let spent = spend(query(), 2_000).await;
        assert_eq!((spent.reset(), spent.origin()), (utc("2027-02-20"), Origin::Override));
        site.on("2027-02-01");
        assert!(!passes(query(), 1).await);
        site.on("2027-02-20");
        assert!(passes(query(), 2_000).await);
    }
}

async fn an_override_keeps_what_it_does_not_name(site: Site) {
    let in_code = Rule::fixed_window(100, "1h")
        .named_plan("pro", limit(1_000).window("1m"))
        .named_plan("daily", Terms::new().period(Period::Day))
        .override_key("ada", limit(2_000))
        .override_key("bob", Terms::new().window("1s"));
    let in_file = file(
        "limit = 100\nwindow = '1h'\nalgorithm = 'fixed-window'
        plans = { pro = { limit = 1000, window = '1m' }, daily = { period = 'day' } }
        overrides = [{ key = 'ada', limit = 2000 }, { key = 'bob', window = '1s' }]",
    );
    let bucket = |limit| Quota::token_bucket(limit, "10s").unwrap().capacity(7);
    for rules in [api(in_code), in_file] {
        let limiter = site.limiter(rules);
        for (key, plan, from_code, quota, origin) in [
            ("eve", "", None, Quota::fixed_window(100, "1h"), Origin::Rule),
            ("eve", "pro", None, Quota::fixed_window(1_000, "1m"), Origin::Plan),
            ("eve", "pro", bucket(5).ok(), bucket(5), Origin::Code),
            ("ada", "", None, Quota::fixed_window(2_000, "1h"), Origin::Override),
            ("ada", "pro", None, Quota::fixed_window(2_000, "1m"), Origin::Override),
            ("ada", "daily", None, Quota::calendar(2_000, Period::Day), Origin::Override),
            ("ada", "pro", bucket(5).ok(), bucket(2_000), Origin::Override),
            ("bob", "pro", None, Quota::fixed_window(1_000, "1s"), Origin::Override),
        ] {
            let query = from_code.into_iter().fold(limiter.query("api", key), |it, q| it.quota(q));
            let decision = spend(query.plan(plan), 1).await;
            assert_eq!((decision.quota(), decision.origin()), (Some(quota.unwrap()), origin));
        }
        site.at(60.0);
        assert!(
            passes(ada(&limiter, "pro"), 2_000).await && !passes(ada(&limiter, "pro"), 1).await
        );
        site.at(120.0);
        assert!(passes(ada(&limiter, "pro"), 2_000).await);
    }
}

async fn an_override_leaves_out_what_cannot_apply_over_a_plan(site: Site) {
    let rule = Rule::token_bucket(100, "1h")
        .named_plan("fixed", limit(500).algorithm(Algorithm::FixedWindow))
        .named_plan("log", limit(500).algorithm(Algorithm::SlidingLog))
        .named_plan("daily", limit(500).period(Period::Day))
        .override_key("ada", limit(20_000).capacity(50))
        .override_key("bob", Terms::new().algorithm(Algorithm::Gcra));
    let limiter = site.limiter(api(rule));
    for (key, plan, quota) in [
        ("ada", "fixed", Quota::fixed_window(20_000, "1h")),
        ("ada", "log", Quota::sliding_window(20_000, "1h")),
        ("ada", "daily", Quota::calendar(20_000, Period::Day)),
        ("bob", "daily", Quota::calendar(500, Period::Day)),
    ] {
        let decision = spend(limiter.query("api", key).plan(plan), 1).await;
        assert_eq!(decision.quota(), Some(quota.unwrap()), "{key} on {plan}");
    }
}

async fn each_level_changes_only_its_part_of_the_billing_day(site: Site) {
    let limiter = site.limiter(file(
        "limit = 100\nperiod = 'month'\nanchor = 2026-01-05\ntime_zone = 'Europe/Berlin'
        plans.late = { anchor = 2026-01-10 }
        overrides = [{ key = 'moved', anchor = 2026-01-28 }, { key = 'raised', limit = 500 }]",
    ));
    site.on("2027-02-01");
    let in_tokyo = |plan: Plan| plan.time_zone("Asia/Tokyo").unwrap();
    let plain = Quota::calendar(7, Period::Month).unwrap();
    let dated = plain.anchor("2026-01-25").ok();
    for (key, plan, from_code, end) in [
        ("eve", Plan::new("none"), None, "2027-02-04 23:00:00"),
        ("eve", Plan::new("late"), None, "2027-02-09 23:00:00"),
        ("eve", from_the_20th("late"), None, "2027-02-19 23:00:00"),
        ("eve", in_tokyo(Plan::new("late")), None, "2027-02-09 15:00:00"),
        ("eve", in_tokyo(from_the_20th("late")), Some(plain), "2027-02-19 15:00:00"),
        ("eve", in_tokyo(from_the_20th("late")), dated, "2027-02-24 15:00:00"),
        ("raised", Plan::new("late"), None, "2027-02-09 23:00:00"),
        ("raised", from_the_20th("none"), None, "2027-02-19 23:00:00"),
        ("moved", in_tokyo(from_the_20th("late")), dated, "2027-02-27 15:00:00"),
    ] {
        let query = from_code.into_iter().fold(limiter.query("api", key), |it, q| it.quota(q));
        assert_eq!(query.plan(&plan).peek().await.unwrap().reset(), utc(end), "{key}: {plan:?}");
    }
}

async fn a_rule_with_no_plans_reads_the_billing_day_and_a_window_does_not(site: Site) {
    for (fields, end) in [
        ("period = 'month'", "2027-02-20"),
        ("window = '1d'\nalgorithm = 'fixed-window'", "2027-02-02"),
    ] {
        let app = site.app(file(&format!("limit = 100\n{fields}")));
        site.on("2027-02-01");
        let reply = send(&app, from_ada("/", from_the_20th("pro"))).await;
        let end = super::since_epoch(utc(end)).as_secs().to_string();
        assert_eq!(reply.limit_remaining_reset(), ["100", "99", &end]);
    }
}

async fn an_unlimited_plan_or_override_is_not_counted(site: Site) {
    let in_code = monthly()
        .named_plan("internal", Terms::new().unlimited())
        .override_key("ops", Terms::new().unlimited().until(utc("1970-01-02")))
        .override_key("intern", limit(5));
    let in_file = file(
        "limit = 100\nperiod = 'month'\nplans.internal = { limit = 'unlimited' }
        overrides = [
          { key = 'ops', limit = 'unlimited', until = '1970-01-02T00:00:00Z' },
          { key = 'intern', limit = 5 },
        ]",
    );
    for rules in [api(in_code), in_file] {
        let limiter = site.limiter(rules);
        let ops = || limiter.query("api", "ops");
        for (query, origin) in
            [(ada(&limiter, "internal"), Origin::Plan), (ops(), Origin::Override)]
        {
            let receipt = query.cost(u32::MAX).reserve().await.unwrap();
            let decision = receipt.decision();
            assert_eq!((decision.quota(), decision.origin()), (None, origin));
            assert_eq!([decision.limit(), decision.remaining()], [u32::MAX; 2]);
            receipt.settle(5_000).await.unwrap();
        }
        let app = behind(RateLimitLayer::new(limiter.clone()));
        let reply = send(&app, from_ada("/", "internal")).await;
        assert_eq!((reply.status, reply.limit_remaining_reset()), (200, [""; 3]));
        assert_eq!(used(limiter.query("api", "ada")).await, 0);
        assert_eq!(spend(limiter.query("api", "intern").plan("internal"), 1).await.limit(), 5);

        site.on("1970-01-02");
        assert_eq!(spend(ops(), 1).await.remaining(), 99);
    }
}

async fn the_topmost_message_is_sent(site: Site) {
    let rules = |limit: u32| {
        file(&format!(
            "limit = {limit}\nperiod = 'month'\nmessage = 'Rule.'
            plans = {{ free = {{ message = 'Upgrade.' }}, pro = {{ limit = 1 }} }}
            overrides = [{{ key = 'ada', limit = 0, message = 'Unpaid.' }}, {{ key = 'bob', limit = 0 }}]"
        ))
    };
    for (limit, key, plan, message) in [
        (1, "eve", "pro", "Rule."),
        (1, "eve", "free", "Upgrade."),
        (1, "bob", "free", "Upgrade."),
        (1, "ada", "free", "Unpaid."),
        // No upgrade helps while the rule is closed.
        (0, "eve", "free", "Rule."),
    ] {
        let app = site.app(rules(limit));
        let ask =
            || request("/").extension(tidegate::Identity::new(key)).extension(Plan::new(plan));
        send(&app, ask()).await;
        assert_eq!(send(&app, ask()).await.json()["message"], message, "{key} on {plan}");
    }
}

async fn a_cost_that_never_fits_is_explained_beside_the_message(site: Site) {
    let rule =
        monthly().cost(500).message("Rule.").named_plan("free", Terms::new().message("Upgrade."));
    let app = site.app(api(rule));
    for (plan, own) in [("none", "Rule."), ("free", "Upgrade.")] {
        let reply = send(&app, from_ada("/", plan)).await;
        assert_eq!((reply.status, &reply.json()["retryAfter"]), (429, &json!(null)));
        assert!([own, "500", "100"].iter().all(|words| reply.body.contains(words)), "{reply:?}");
    }
}

async fn an_override_with_no_capacity_closes_only_its_key(site: Site) {
    let bucket = "limit = 1\nwindow = '10m'\nalgorithm = 'token-bucket'\ncapacity = 5";
    let limiter = site.limiter(file(bucket));
    reload(&limiter, file(&format!("{bucket}\noverrides = [{{ key = 'ada', capacity = 0 }}]")));
    let refusal = limiter.check("api", "ada").await.unwrap();
    assert_eq!((refusal.is_allowed(), refusal.limit(), refusal.retry_after()), (false, 0, None));
    assert!(passes(limiter.query("api", "bob"), 5).await);
}

async fn a_displayed_key_meets_the_override_of_its_text(site: Site) {
    struct Uuid(u128);

    impl fmt::Display for Uuid {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            let hex = format!("{:032x}", self.0);
            write!(
                f,
                "{}-{}-{}-{}-{}",
                &hex[..8],
                &hex[8..12],
                &hex[12..16],
                &hex[16..20],
                &hex[20..]
            )
        }
    }

    let text = "67e55044-10b1-426f-9247-bb680e5fe0c8";
    let id = Uuid(0x67e55044_10b1_426f_9247_bb680e5fe0c8);
    let rules = format!("limit = 1\nwindow = '1h'\noverrides = [{{ key = '{text}', limit = 9 }}]");
    let limiter = site.limiter(file(&rules));
    assert_eq!(spend(limiter.query("api", Key::display(&id)), 4).await.limit(), 9);
    assert_eq!(used(limiter.query("api", text)).await, 4);
    assert_eq!(spend(limiter.query("api", Key::display(Uuid(7))), 1).await.limit(), 1);
}

#[test]
fn a_mistake_gives_the_line_to_write() {
    for (fields, field, words) in [
        (
            "limit = 5\nwindow = '1s'\nalgorithm = 'token-bucket'\nburst = 9",
            "burst",
            "`capacity = 9`",
        ),
        ("limit = 5\nwindow = '1s'\nalgorithm = 'gcra'\ncapacity = 9", "capacity", "`burst = 8`"),
        (
            "limit = 1\nwindow = '500us'\nalgorithm = 'gcra'",
            "window",
            r#"`limit = 10` and `window = "5ms"`"#,
        ),
        ("limit = 3\nwindow = '1h'\nfrom_first_use = true", "from_first_use", "fixed-window"),
        ("limit = 'unlimited'\nwindow = '1h'", "limit", "enabled = false"),
    ] {
        assert_bad_field(fields, field, words);
    }
    let long = Rule::new(1, Duration::from_secs(1))
        .named_plan("free", Terms::new().message("x".repeat(1_025)));
    let error = Rules::builder().rule("api", long).build().unwrap_err().to_string();
    assert!(error.contains("free") && error.contains("1024 bytes"), "{error}");
    assert_eq!(Plan::new("pro").anchor("2026-02-30").unwrap_err().field(), "anchor");
    assert_eq!(Plan::new("pro").time_zone("Asia/Tokio").unwrap_err().field(), "time_zone");
}

#[tokio::test]
async fn each_of_many_overrides_keeps_the_window_of_each_of_many_plans() {
    let window = |plan: u32| Duration::from_secs(u64::from(1 + plan));
    let rule = (0..300).fold(Rule::fixed_window(100, "1h"), |rule, n| {
        rule.named_plan(n.to_string(), Terms::new().window(window(n))).override_key(n, limit(1 + n))
    });
    let limiter = tidegate::Limiter::new(api(rule).build().unwrap());
    for (key, plan) in (0..300).flat_map(|key| (0..300).step_by(23).map(move |plan| (key, plan))) {
        let seen = limiter.query("api", key).plan(plan.to_string()).peek().await.unwrap();
        assert_eq!(seen.quota(), Quota::fixed_window(1 + key, window(plan)).ok());
    }
}
