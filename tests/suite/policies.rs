//! Keys, plans, costs, exemptions, refunds and shadows over HTTP.

use std::time::Duration;

use axum::{Router, extract::Path, routing::get};
use http::{StatusCode, request::Parts};
use tidegate::{Identity, KeyBy, Quota, RateLimitLayer, Rule, Rules};

use crate::support::{CLIENT, Log, Site, api, behind, from, passes, peer, request, send, statuses};

on_each_store!(
    rules_pass_or_fail_together,
    every_kind_of_key_falls_back_to_the_address,
    a_combined_key_counts_each_combination,
    a_plan_sets_the_quota_and_a_failed_lookup_gets_the_rules_own,
    a_request_can_have_a_cost_or_be_exempt,
    only_failures_count_with_a_refund_by_response,
    a_shadow_rule_reports_and_never_refuses,
    one_limiters_layers_pass_or_fail_together_and_two_limiters_do_not,
);

fn user(name: &str) -> http::request::Builder {
    request("/").header("x-user", name)
}

fn user_of(request: &Parts) -> Option<String> {
    Some(request.headers.get("x-user")?.to_str().ok()?.to_owned())
}

fn passed(statuses: Vec<u16>) -> usize {
    statuses.iter().filter(|&&status| status == 200).count()
}

async fn rules_pass_or_fail_together(site: Site) {
    let organisation = ("organisation", Rule::new(10, "1m").key(KeyBy::global()));
    let member = ("user", Rule::new(5, "1m").key(KeyBy::header("x-user")));
    for order in [[organisation.clone(), member.clone()], [member, organisation]] {
        let app = site.app(
            order.into_iter().fold(Rules::builder(), |rules, (name, rule)| rules.rule(name, rule)),
        );
        for (name, sent, expected) in [("a", 8, 5), ("b", 5, 5), ("c", 1, 0)] {
            assert_eq!(passed(statuses(&app, (0..sent).map(|_| user(name))).await), expected);
        }
    }
}

async fn every_kind_of_key_falls_back_to_the_address(site: Site) {
    let looked_up = KeyBy::with_async(|request| {
        let user = user_of(request);
        async {
            tokio::task::yield_now().await;
            user
        }
    });
    for key in [
        Some(KeyBy::header("X-User")),
        Some(KeyBy::with(user_of)),
        Some(looked_up),
        Some(KeyBy::extension::<Identity>()),
        None,
    ] {
        let has_own = key.is_some();
        let limiter = site.limiter(api(key.into_iter().fold(Rule::new(1, "1m"), Rule::key)));
        let layer = RateLimitLayer::new(limiter.clone())
            .key(move |request| if has_own { Some("unused".into()) } else { user_of(request) });
        let known = |name: &str| user(name).extension(Identity::new(name));
        let requests = [
            known("a"),
            known("b"),
            known("a").extension(peer("192.0.2.9")),
            known(CLIENT),
            request("/"),
            request("/"),
            from("192.0.2.9"),
        ];
        assert_eq!(statuses(&behind(layer), requests).await, [200, 200, 429, 200, 200, 429, 200]);
        assert!(limiter.reset("api", "a").await.unwrap());
    }
}

async fn a_combined_key_counts_each_combination(site: Site) {
    let limiter = site.limiter(api(Rule::new(1, "1m").key(KeyBy::ip().and(KeyBy::route()))));
    let app = Router::new()
        .route("/a/{id}", get("ok"))
        .route("/b", get("ok"))
        .layer(RateLimitLayer::new(limiter.clone()));
    let requests = [
        request("/a/1"),
        request("/a/2"),
        request("/b"),
        request("/a/1").extension(peer("192.0.2.9")),
    ];
    assert_eq!(statuses(&app, requests).await, [200, 429, 200, 200]);
    assert!(
        limiter
            .reset("api", (CLIENT.parse::<std::net::IpAddr>().unwrap(), "/a/{id}"))
            .await
            .unwrap()
    );
}

async fn a_plan_sets_the_quota_and_a_failed_lookup_gets_the_rules_own(site: Site) {
    let plan = |request: &Parts| {
        (user_of(request)? == "paid").then(|| Quota::token_bucket(4, "1h").unwrap())
    };
    let rule = || Rule::new(1, "1m").key(KeyBy::header("x-user"));
    for rule in
        [rule().plan(plan), rule().plan_async(move |request| std::future::ready(plan(request)))]
    {
        let limiter = site.limiter(api(rule));
        let app = behind(RateLimitLayer::new(limiter.clone()));
        for (name, expected) in [("paid", 4), ("free", 1)] {
            assert_eq!(passed(statuses(&app, [name; 6].map(user)).await), expected);
        }
        assert!(limiter.reset("api", "paid").await.unwrap(), "a reset reaches the plan's counter");
        assert_eq!(send(&app, user("paid")).await.limit_remaining_reset()[..2], ["4", "3"]);
    }
}

async fn a_request_can_have_a_cost_or_be_exempt(site: Site) {
    let rule = Rule::new(5, "1m")
        .cost(2)
        .exempt_address("198.51.100.0/24")
        .exempt_when(|request| user_of(request).is_some());
    let app = site.app(api(rule));
    assert_eq!(statuses(&app, ["/"; 3].map(request)).await, [200, 200, 429]);
    for exempt in [user("admin"), from("198.51.100.7"), from("::ffff:198.51.100.7")] {
        let reply = send(&app, exempt).await;
        assert_eq!((reply.status, reply.header("x-ratelimit-limit")), (200, ""));
    }
}

async fn only_failures_count_with_a_refund_by_response(site: Site) {
    let rule = || Rule::new(2, "1m");
    for rule in
        [rule().refund_status("2xx"), rule().refund_when(|response| response.status.is_success())]
    {
        let answer = async |Path(status): Path<u16>| StatusCode::from_u16(status).unwrap();
        let app = Router::new()
            .route("/{status}", get(answer))
            .layer(RateLimitLayer::new(site.limiter(api(rule))));
        for (path, status, remaining) in [
            ("/204", 204, "2"),
            ("/401", 401, "1"),
            ("/200", 200, "1"),
            ("/401", 401, "0"),
            ("/200", 429, "0"),
        ] {
            let reply = send(&app, request(path)).await;
            assert_eq!((reply.status, reply.header("x-ratelimit-remaining")), (status, remaining));
        }
    }
}

async fn a_shadow_rule_reports_and_never_refuses(site: Site) {
    let log = Log::capture();
    let app = site.app(api(Rule::new(4, "1m")).rule("trial", Rule::new(2, "1m").shadow()));
    for (status, remaining, reports) in
        [(200, "3", 0), (200, "2", 0), (200, "1", 1), (200, "0", 2), (429, "0", 2)]
    {
        let reply = send(&app, request("/")).await;
        assert_eq!(
            (reply.status, reply.header("x-ratelimit-remaining"), log.count("would have refused")),
            (status, remaining, reports)
        );
    }

    let limiter = site.limiter(api(Rule::new(1, "1m").shadow()));
    for would_refuse in [false, true] {
        let decision = limiter.limit("api", "key").await.unwrap();
        assert_eq!((decision.is_shadow_refusal(), decision.headers().len()), (would_refuse, 0));
    }
    let too_dear = site.app(api(Rule::new(1, "1m").shadow().cost_with(|_| 9)));
    assert_eq!(send(&too_dear, request("/")).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_plan_lookup_that_hangs_gets_the_rules_own_quota() {
    let app = Site::default().app(api(Rule::new(7, "1m").plan_async(|_| std::future::pending())));
    assert_eq!(send(&app, request("/")).await.header("x-ratelimit-limit"), "7");
}

async fn one_limiters_layers_pass_or_fail_together_and_two_limiters_do_not(site: Site) {
    let rules = || api(Rule::new(2, "1m")).rule("inner", Rule::new(1, "1s").manual());
    let (limiter, other) = (site.limiter(rules()), site.limiter(rules()));
    for (outer, expected) in [(limiter.clone(), 200), (other, 429)] {
        let app = Router::new().route("/", get("ok").layer(limiter.layer("inner").unwrap()));
        let app = app.layer(RateLimitLayer::new(outer));
        site.clock.advance(Duration::from_secs(1));
        assert_eq!(statuses(&app, ["/"; 2].map(request)).await, [200, 429]);
        site.clock.advance(Duration::from_secs(1));
        assert_eq!(send(&app, request("/")).await.status, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_lookup_that_hangs_gets_the_address() {
    let key = KeyBy::with_async(|_| std::future::pending::<Option<u8>>());
    let app = Site::default().app(api(Rule::new(1, "1m").key(key)));
    assert_eq!(statuses(&app, [CLIENT, CLIENT, "192.0.2.9"].map(from)).await, [200, 429, 200]);
}

#[tokio::test]
async fn a_shadows_full_table_loses_a_hit_and_not_its_count() {
    let rule =
        Rule::sliding_log(30, "1m").shadow().max_keys(1).when_full(tidegate::WhenFull::Refuse);
    let limiter = Site::default().limiter(api(rule));
    assert_eq!(passes(&limiter, 21).await, 21);
    assert_eq!(limiter.peek("api", "key").await.unwrap().remaining(), 10);
}
