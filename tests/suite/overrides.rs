//! Plans and overrides as data.

mod closed;

use std::{
    net::IpAddr,
    time::{Duration, UNIX_EPOCH},
};

use axum::{Router, routing::get};
use serde_json::json;
use tidegate::{
    Error, Guard, Identity, KeyBy, Plan, Quota, RateLimitLayer, Rule, Rules, RulesBuilder, Terms,
};

use crate::support::{Log, Site, api, behind, from, passes, reload, request, send, statuses};

on_each_store!(
    an_override_comes_before_a_quota_from_code_and_that_before_a_plan,
    an_override_applies_wherever_its_key_does,
    the_narrowest_range_applies,
    an_override_that_comes_ends_or_goes_hands_out_no_fresh_quota,
    a_plan_that_comes_changes_or_goes_hands_out_no_fresh_quota,
    an_exception_to_a_ban_hands_out_no_fresh_quota,
);

const FILE: &str = r#"
[rules.api]
limit = 100
window = "1m"
key = "identity"
enabled = true
plans = { pro = { limit = 5000 }, trial = { limit = 10, window = "1h" } }
overrides = [
  { key = "tenant-7", limit = 20000, until = "2027-03-01T00:00:00Z" },
  { key = 8, limit = 80, until = 2027-03-01T01:00:00+01:00 },
  { key = ["tenant-9", "/export"], limit = 90 },
  { address = "203.0.113.0/24", limit = 0 },
]
"#;
const FIRST_OF_MARCH: f64 = 1_803_859_200.0;

fn from_file() -> RulesBuilder {
    Rules::from_toml(FILE).unwrap().into_builder()
}

fn limit(limit: u32) -> Terms {
    Terms::new().limit(limit)
}

fn tenant(path: &str, name: &str) -> http::request::Builder {
    request(path).extension(Identity::new(name))
}

async fn an_override_comes_before_a_quota_from_code_and_that_before_a_plan(site: Site) {
    let from_code = |request: &http::request::Parts| {
        Quota::new(777, "1m").ok().filter(|_| request.uri == "/code")
    };
    let (log, limiter) =
        (Log::capture(), site.limiter(from_file().adjust("api", |it| it.plan(from_code))));
    let app = behind(RateLimitLayer::new(limiter.clone()));
    for (second, name, path, plan, expected) in [
        (0.0, "tenant-7", "/code", "pro", 20_000),
        (0.0, "tenant-1", "/code", "pro", 777),
        (0.0, "tenant-1", "/", "pro", 5_000),
        (0.0, "tenant-1", "/", "trial", 10),
        (0.0, "tenant-1", "/", "gold\n", 100),
        (FIRST_OF_MARCH - 1e-3, "tenant-7", "/", "pro", 20_000),
        (FIRST_OF_MARCH - 1e-3, "8", "/", "pro", 80),
        (FIRST_OF_MARCH, "tenant-7", "/", "pro", 5_000),
        (FIRST_OF_MARCH, "8", "/", "gold\n", 100),
    ] {
        site.at(second);
        let reply = send(&app, tenant(path, name).extension(Plan::new(plan))).await;
        let query = limiter.query("api", name).plan(plan);
        let query =
            if path == "/code" { query.quota(Quota::new(777, "1m").unwrap()) } else { query };
        let limits =
            (reply.header("x-ratelimit-limit").parse(), query.check().await.unwrap().limit());
        assert_eq!(limits, (Ok(expected), expected), "{name} on {plan:?} at {second}");
    }
    assert_eq!(limiter.peek("api", ("tenant-9", "/export")).await.unwrap().limit(), 90);
    assert_eq!((log.count(r#"no such plan"#), log.count(r#""gold\n""#)), (1, 1));
    assert!(
        log.count("under an override") == 6 && !log.text().contains("tenant"),
        "{}",
        log.text()
    );
}

async fn an_override_applies_wherever_its_key_does(site: Site) {
    let rule = Rule::new(1, "1m").manual().key(KeyBy::extension::<Identity>());
    let limiter = site.limiter(api(rule.override_key("vip", limit(6))));
    let by_key = async |guard: Guard| Ok::<_, Error>((guard.check_key("api", "vip", 1).await?, ()));
    let layer = RateLimitLayer::new(limiter.clone());
    let app = Router::new()
        .route("/layer", get("ok").route_layer(limiter.layer("api").unwrap()))
        .route("/guard", get(async |guard: Guard| Ok::<_, Error>((guard.check("api").await?, ()))))
        .route("/key", get(by_key))
        .layer(layer.clone())
        .route("/status", layer.status_route(["api"]).unwrap());
    for (path, remaining) in [("/layer", "5"), ("/guard", "4"), ("/key", "3")] {
        assert_eq!(
            send(&app, tenant(path, "vip")).await.limit_remaining_reset()[..2],
            ["6", remaining]
        );
    }
    assert_eq!(limiter.wait("api", "vip").await.unwrap().remaining(), 2);
    assert_eq!(limiter.all([limiter.query("api", "vip")]).limit().await.unwrap().remaining(), 1);
    let status = send(&app, tenant("/status?rule=api", "vip")).await.json();
    assert_eq!((&status["limit"], &status["remaining"]), (&json!(6), &json!(1)));
    assert_eq!(statuses(&app, ["/layer"; 2].map(|path| tenant(path, "other"))).await, [200, 429]);
}

async fn the_narrowest_range_applies(site: Site) {
    let ranges =
        [("192.0.2.77/24", 2), ("192.0.2.0/30", 3), ("::ffff:192.0.2.2", 4), ("2001:db8::/32", 5)];
    let add = |rule: Rule, (range, size)| rule.override_address(range, limit(size));
    let keyed = "192.0.2.3".parse::<IpAddr>().unwrap();
    let limiter = site.limiter(api(ranges
        .into_iter()
        .fold(Rule::new(1, "1m"), add)
        .override_key(keyed, limit(6))));
    let app = behind(RateLimitLayer::new(limiter.clone()));
    for (address, expected) in [
        ("192.0.3.1", 1),
        ("192.0.2.9", 2),
        ("::ffff:192.0.2.1", 3),
        ("192.0.2.2", 4),
        ("2001:db8:7::1", 5),
        ("192.0.2.3", 6),
    ] {
        let direct = limiter.peek("api", address.parse::<IpAddr>().unwrap()).await.unwrap().limit();
        let reply = send(&app, from(address)).await;
        assert_eq!(
            (direct, reply.header("x-ratelimit-limit").parse()),
            (expected, Ok(expected)),
            "{address}"
        );
    }
}

async fn an_override_that_comes_ends_or_goes_hands_out_no_fresh_quota(site: Site) {
    let own = || Rule::new(10, "1h");
    let raised = |terms: Terms| api(own().override_key("key", terms)).build().unwrap();
    for is_removed in [false, true] {
        let limiter = site.limiter(api(own()));
        assert_eq!(passes(&limiter, 4).await, 4);
        limiter.reload(raised(limit(30).until(UNIX_EPOCH + Duration::from_secs(7_300)))).unwrap();
        assert_eq!(passes(&limiter, 40).await, 26);
        site.at(7_200.0);
        assert_eq!(passes(&limiter, 7).await, 7);
        if is_removed {
            reload(&limiter, api(own()));
        } else {
            site.at(7_300.0);
        }
        assert_eq!(passes(&limiter, 10).await, 3);
        assert!(limiter.check_n("api", "other", 10).await.unwrap().is_allowed());
    }
}

async fn a_plan_that_comes_changes_or_goes_hands_out_no_fresh_quota(site: Site) {
    let own = || Rule::new(15, "1h");
    let limiter = site.limiter(api(own()));
    let spend =
        async || limiter.query("api", "key").plan("pro").cost(4).limit().await.unwrap().remaining();
    assert_eq!(spend().await, 11);
    for (plan, remaining) in [(Some(limit(50)), 42), (Some(limit(60).window("1d")), 48)] {
        let rule = plan.into_iter().fold(own(), |rule, terms| rule.named_plan("pro", terms));
        reload(&limiter, api(rule));
        assert_eq!(spend().await, remaining);
    }
    reload(&limiter, api(own()));
    assert_eq!(limiter.query("api", "key").plan("pro").peek().await.unwrap().remaining(), 3);
}

async fn an_exception_to_a_ban_hands_out_no_fresh_quota(site: Site) {
    let limiter = site.limiter(api(Rule::new(10, "1h")));
    let app = behind(RateLimitLayer::new(limiter.clone()));
    assert_eq!(statuses(&app, ["/"; 4].map(request)).await, [200; 4]);
    let banned = Rule::new(10, "1h").override_address("192.0.2.0/24", limit(0));
    reload(&limiter, api(banned.clone()));
    reload(&limiter, api(banned.override_address("192.0.2.1", limit(30))));
    assert_eq!(send(&app, request("/")).await.limit_remaining_reset()[..2], ["30", "25"]);
}

#[test]
fn a_bad_plan_or_override_is_named_and_its_key_is_not() {
    for (fields, words) in [
        ("plans = { pro = { limt = 5 } }", r#"plans: "pro": limt: unknown field"#),
        ("plans = { pro = { window = '1 fortnight' } }", r#"plans: "pro": window"#),
        ("plans = { pro = { until = '2027-03-01T00:00:00Z' } }", "until"),
        ("plans = { pro = 5 }", "a table"),
        ("overrides = [{ limit = 1 }]", "entry 1: key"),
        ("overrides = [{ address = 's3cret', limit = 1 }]", "not an address"),
        ("overrides = ['s3cret']", "found a value of type string"),
        ("overrides = { s3cret = { limit = 1 } }", "unknown field; accepted: key, address"),
        ("overrides = [{ key = 's3cret' }]", "changes nothing"),
        ("overrides = [{ key = 's3cret', address = '::1', limit = 1 }]", "either"),
        ("overrides = [{ key = '192.0.2.1', limit = 1 }]", "address = "),
        ("overrides = [{ key = '192.0.2.0/24', limit = 1 }]", "address = "),
        ("overrides = [{ address = '10.0.0.0/33', limit = 1 }]", "not an address"),
        ("overrides = [{ key = 's3cret', limit = 1, burst = 2 }]", "entry 1: burst"),
        (
            "overrides = [{ key = 's3cret', limit = 1, until = '2027-03-01' }]",
            "2027-03-01T00:00:00Z",
        ),
        ("overrides = [{ key = 's3cret', limit = 1, until = 2027-03-01T00:00:00 }]", "offset"),
        (
            "overrides = [{ key = 's3cret', limit = 1 }, { key = 's3cret', limit = 2 }]",
            "entry 2 is for the same",
        ),
    ] {
        let error = Rules::from_toml(&format!("[rules.api]\nlimit = 9\nwindow = '1m'\n{fields}"))
            .unwrap_err();
        let text = format!("{error} {error:?}");
        assert!(text.contains(words) && !text.contains("s3cret"), "{fields}: {error}");
        assert_eq!(error.rule(), Some("api"));
    }
}

#[test]
fn a_syntax_error_shows_its_place_and_no_key() {
    for (entry, excerpt) in [
        ("{ key = 's3cret' limit = 0 }", "key = '…' limit = …"),
        ("{ key = s3cret, limit = 0 }", "key = …, limit"),
        ("{ key = s3cret', limit = 0 }", "key = …', limit"),
    ] {
        let error = Rules::from_toml(&format!("[rules.api]\noverrides = [{entry}]")).unwrap_err();
        let text = format!("{error} {error:?}");
        assert!(text.contains("line 2, column") && text.contains(excerpt), "{text}");
        assert!(!text.contains("s3cret"), "{text}");
    }
}

#[test]
fn an_override_does_not_excuse_a_cost_above_the_rules_limit() {
    let rule = Rule::new(10, "1m").cost(50).override_key("key", limit(0));
    assert_eq!(api(rule).build().unwrap_err().field(), "cost");
}

#[tokio::test]
async fn an_override_from_a_file_reaches_a_key_that_has_an_address_in_it() {
    let file = |key| {
        let rule = "[rules.api]\nlimit = 9\nwindow = '1m'\nkey = ['identity', 'ip']";
        Rules::from_toml(&format!("{rule}\noverrides = [{{ key = {key}, limit = 0 }}]"))
    };
    for (key, name, address) in [
        ("['ada', '192.0.2.1']", "ada", "192.0.2.1"),
        ("['10.0.0.1', '2001:db8::1']", "10.0.0.1", "2001:db8::2"),
        // As numbered variables of the environment give it.
        ("{ 0 = 'ada', 1 = '192.0.2.1' }", "ada", "192.0.2.1"),
    ] {
        let app = Site::default().app(file(key).unwrap().into_builder());
        let requests = [address, "192.0.2.2"].map(|it| from(it).extension(Identity::new(name)));
        assert_eq!(statuses(&app, requests).await, [429, 200], "{key}");
    }
    let error = file("['ada', '192.0.2.0/24']").unwrap_err();
    assert!(error.to_string().contains("address = "), "{error}");
}
