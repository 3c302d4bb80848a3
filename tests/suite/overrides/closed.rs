//! Rules and keys under a limit of 0, and rules that are turned off.

use axum::{Router, routing::get};
use serde_json::json;
use tidegate::{
    Decision, Error, ErrorKind, Guard, HeaderStyle, KeyBy, Quota, RateLimitLayer, Rule,
};

use super::{from_file, limit, tenant};
use crate::{
    flaky_store::FlakyStore,
    support::{Site, api, behind, passes, peer, reload, request, send},
};

on_each_store!(
    a_closed_rule_is_listed_alone_and_with_no_time,
    a_rule_that_is_off_counts_nothing_and_can_still_be_named,
    a_handler_gets_a_decision_from_a_rule_that_is_off,
);

#[tokio::test(start_paused = true)]
async fn a_limit_of_0_refuses_with_no_wait_and_no_call_to_the_store() {
    let rules = from_file()
        .rule("all", Rule::new(1, "1m"))
        .rule("shut", Rule::gcra(0, "1m").burst(9).manual());
    let (limiter, store, _) =
        FlakyStore::behind(rules.rule("trial", Rule::new(0, "1m").shadow().manual()));
    let layer = RateLimitLayer::new(limiter.clone());
    let app = behind(layer.clone()).route("/status", layer.status_route(["api"]).unwrap());
    let suspended = |path| tenant(path, "tenant-1").extension(peer("203.0.113.9"));

    let reply = send(&app, suspended("/")).await;
    assert_eq!((reply.status, reply.header("retry-after")), (429, ""));
    assert_eq!(reply.limit_remaining_reset()[..2], ["0", "0"]);
    assert_eq!(reply.json(), json!({ "error": "Too Many Requests", "rule": "api" }));
    let status = send(&app, suspended("/status?rule=api")).await.json();
    assert_eq!(
        [&status["allowed"], &status["limit"], &status["retryAfter"]],
        [&json!(false), &json!(0), &json!(null)]
    );

    let refused = limiter.check_n("shut", "key", 50).await.unwrap();
    assert_eq!((refused.is_allowed(), refused.retry_after()), (false, None));
    assert_eq!(limiter.wait("shut", "key").await.unwrap_err().kind(), ErrorKind::Limited);
    assert!(limiter.limit("trial", "key").await.unwrap().is_shadow_refusal());
    // Only the status route's peek, which reads what the suspended key has used.
    assert_eq!((limiter.quota("shut").unwrap(), store.calls()), (None, 1));
}

#[tokio::test]
async fn a_rules_limit_of_0_closes_it_for_plans_and_code_but_not_for_overrides() {
    let rule = Rule::new(0, "1m").named_plan("pro", limit(5_000)).override_key("ops", limit(5));
    let limiter = Site::default().limiter(api(rule));
    let query = |key| limiter.query("api", key);
    for query in [query("key").plan("pro"), query("key").quota(Quota::per_minute(9).unwrap())] {
        let refused = query.check().await.unwrap();
        assert_eq!((refused.is_allowed(), refused.limit()), (false, 0));
    }
    assert_eq!(query("ops").plan("pro").limit().await.unwrap().limit(), 5);
}

async fn a_closed_rule_is_listed_alone_and_with_no_time(site: Site) {
    let rules = api(Rule::new(10, "1m")).rule("shut", Rule::new(0, "1m").route("/shut"));
    let app = site.app(rules.headers([HeaderStyle::Ietf]));
    send(&app, request("/")).await;
    assert_eq!(send(&app, request("/shut")).await.header("ratelimit"), r#""shut";r=0"#);
}

async fn a_rule_that_is_off_counts_nothing_and_can_still_be_named(site: Site) {
    let limiter = site.limiter(api(Rule::new(1, "1m").enabled(false)));
    let layer = RateLimitLayer::new(limiter.clone());
    let guarded = async |guard: Guard| Ok::<_, Error>(format!("{:?}", guard.check("api").await?));
    let app = Router::new()
        .route("/", get(guarded).route_layer(limiter.layer("api").unwrap()))
        .layer(layer.clone())
        .route("/status", layer.status_route(["api"]).unwrap());
    for _ in 0..3 {
        let reply = send(&app, request("/")).await;
        assert_eq!((&*reply.body, reply.header("x-ratelimit-limit")), ("None", ""));
        assert_eq!(send(&app, request("/status?rule=api")).await.json()["allowed"], true);
        let decision = limiter.wait_n("api", "key", 5).await.unwrap();
        assert!(!decision.is_degraded() && decision.headers().is_empty());
        limiter.query("api", "key").reserve().await.unwrap().settle(9).await.unwrap();
    }
    reload(&limiter, api(Rule::new(1, "1m")));
    assert_eq!(passes(&limiter, 2).await, 1);
}

async fn a_handler_gets_a_decision_from_a_rule_that_is_off(site: Site) {
    let keyed = Rule::new(5, "1m").key(KeyBy::header("x-api-key").required());
    for (rule, limit) in [(keyed, "5"), (Rule::new(0, "1m"), "0"), (Rule::in_flight(3), "3")] {
        let handler = async |decision: Decision| decision.limit().to_string();
        let layer = RateLimitLayer::new(site.limiter(api(rule.enabled(false))));
        let app = Router::new().route("/", get(handler)).layer(layer);
        let reply = send(&app, request("/")).await;
        assert_eq!(
            (reply.status, &*reply.body, reply.header("x-ratelimit-limit")),
            (200, limit, "")
        );
    }
}
