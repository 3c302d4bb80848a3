//! Which rules apply to a request.

use axum::{
    Router,
    routing::{get, post},
};
use tidegate::{KeyBy, RateLimitLayer, Rule, Rules};

use crate::support::{CLIENT, Site, api, behind, request, send, statuses};

async fn assert_applies(rule: Rule, counted: &[&str], not_counted: &[&str]) {
    let app = Site::default().app(api(rule));
    for line in counted.iter().chain(not_counted) {
        let is_counted = !send(&app, request(line)).await.header("x-ratelimit-limit").is_empty();
        assert_eq!(is_counted, counted.contains(line), "{line}");
    }
}

fn on(pattern: &str) -> Rule {
    Rule::new(100, "1m").route(pattern)
}

#[tokio::test]
async fn patterns_match_as_axums_do() {
    assert_applies(
        on("POST /login"),
        &["POST /login", "POST /login?next=/"],
        &["/login", "POST /logins", "POST /login/x"],
    )
    .await;
    assert_applies(on("get /"), &["/", "HEAD /"], &["POST /", "/a"]).await;
    assert_applies(
        on("/users/{id}"),
        &["/users/7", "DELETE /users/a%2Fb"],
        &["/users", "/users/", "/users/7/posts"],
    )
    .await;
    assert_applies(on("/api/*"), &["/api", "/api/", "/api/a/b"], &["/apis", "/"]).await;
    assert_applies(on("/api/{*rest}"), &["/api/a", "/api/a/b/"], &["/api", "/api/"]).await;
    assert_applies(on("/*"), &["/", "/a/b", "OPTIONS *"], &[]).await;
    assert_applies(on("/v{number}/{name}.json"), &["/v2/a.json"], &["/2/a.json", "/v2/a.xml"])
        .await;
    assert_applies(on("/{{a}}/café"), &["/%7Ba%7D/caf%C3%A9"], &["/a/caf%C3%A9"]).await;
}

#[tokio::test]
async fn no_spelling_gets_past_a_rule() {
    let spellings = [
        "/api//login",
        "//api/login",
        "/api/login/",
        "/api/./login",
        "/api/%6Cogin",
        "/api%2Flogin",
        "/api/x/../login",
        "/x/%2e%2E/api/login",
        "/api//../login",
        "/api/x%2Fy/../login",
        r"/api\login",
        r"/x\..\api%2Flogin",
        "http://example.com/api/login",
    ];
    assert_applies(on("/api/login"), &spellings, &["/api/log/in"]).await;
    assert_applies(
        on("/api/a/{x}/b"),
        &["/api/a//b", "/api//a//b", "/api/a/../b", "/api/a/./b"],
        &["/api/a/b"],
    )
    .await;

    let inner = Router::new().route("/login", post("in"));
    let layer =
        RateLimitLayer::new(api(Rule::new(1, "1m").route("POST /api/login")).build().unwrap());
    let app = Router::new().nest_service("/api", inner).layer(layer);
    assert_eq!(
        statuses(&app, ["POST /api//login", "POST /api//login", "POST /api/login"].map(request))
            .await,
        [200, 429, 429]
    );
}

/// A gateway hands the path to an HTTP client, whose URL parser has rules of its own.
#[tokio::test]
async fn no_spelling_that_a_url_parser_tidies_gets_past_a_rule() {
    let limited = Site::default().app(api(on("/a/b")));
    let exempting = Site::default().app(api(Rule::new(100_000, "1m").exempt_route("/b/*")));
    let pieces = ["/a", "/b", "/", "/.", "/..", "/%2e%2E", "/a%2Fb", r"\b", r"\.."];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..5_000 {
        let mut path = String::from(pieces[random.usize(..2)]);
        (0..random.usize(..6)).for_each(|_| path.push_str(pieces[random.usize(..pieces.len())]));
        let url = reqwest::Url::parse(&format!("http://localhost{path}")).unwrap();
        if url.path() == "/a/b" {
            for app in [&limited, &exempting] {
                assert_ne!(
                    send(app, request(&path)).await.header("x-ratelimit-limit"),
                    "",
                    "{path}"
                );
            }
        }
    }
}

#[tokio::test]
async fn a_path_that_servers_read_in_two_ways_spends_neither_tenants_quota() {
    let rule = on("/t/{tenant}/*").key(KeyBy::path("tenant").required());
    let lines = ["/t/a/x", "/t/a/x/../y", "/t/a//../../t/../b", r"/t/a/..\b", r"/t/a\1/x"];
    assert_eq!(
        statuses(&Site::default().app(api(rule)), lines.map(request)).await,
        [200, 200, 400, 400, 400]
    );
}

#[tokio::test]
async fn only_the_exact_spelling_is_exempt() {
    let rule = Rule::new(100, "1m").exempt_route("GET /health").exempt_route("/static/*");
    let counted = [
        "POST /health",
        "//health",
        "/health/",
        "/%68ealth",
        "/x/../health",
        "/static/../a",
        "/static/%2e%2e%2fa",
        r"/static/..\a",
    ];
    assert_applies(
        rule,
        &counted,
        &["/health", "HEAD /health?x", "/static/a%20b.css", "/static", "/static/"],
    )
    .await;
}

#[tokio::test]
async fn a_rules_routes_share_one_counter_and_it_applies_once() {
    let app =
        Site::default().app(api(Rule::new(2, "1m").route("/verify/{code}").route("/verify/*")));
    assert_eq!(
        statuses(&app, ["/verify/a", "/verify/b", "/verify/c", "/other"].map(request)).await,
        [200, 200, 429, 200]
    );
}

#[tokio::test]
async fn every_rule_that_matches_applies() {
    let rules = Rules::builder()
        .rule("all", on("/a/*"))
        .rule("any", on("/{x}/{y}"))
        .rule("one", on("/a/b"));
    let limiter = Site::default()
        .limiter(rules.rule("other", on("/a/c")).rule("manual", Rule::new(100, "1m").manual()));
    send(&behind(RateLimitLayer::new(limiter.clone())), request("/a/b")).await;
    for (rule, remaining) in
        [("all", 99), ("any", 99), ("one", 99), ("other", 100), ("manual", 100)]
    {
        let client: std::net::IpAddr = CLIENT.parse().unwrap();
        assert_eq!(limiter.peek(rule, client).await.unwrap().remaining(), remaining, "{rule}");
    }
}

#[tokio::test]
async fn a_nested_router_matches_the_whole_path() {
    let layer =
        RateLimitLayer::new(api(Rule::new(1, "1m").route("/v1/users/{id}")).build().unwrap());
    let app = Router::new().nest("/v1", Router::new().route("/users/{id}", get("ok")).layer(layer));
    assert_eq!(statuses(&app, ["/v1/users/1", "/v1/users/2"].map(request)).await, [200, 429]);
}

#[tokio::test]
async fn a_rule_in_two_layers_is_charged_once_for_one_key() {
    let limiter = Site::default().limiter(api(Rule::new(3, "1m").plan_async(|_| async { None })));
    let by_user = limiter.layer("api").unwrap().key(|_| Some("user"));
    let app = Router::new()
        .route("/same", get("ok").layer(limiter.layer("api").unwrap()))
        .route("/user", get("ok").layer(by_user))
        .route("/nobody", get("ok").layer(limiter.layer("api").unwrap().key(|_| None::<u8>)))
        .layer(RateLimitLayer::new(limiter.clone()));
    assert_eq!(
        statuses(&app, ["/same", "/user", "/nobody", "/same"].map(request)).await,
        [200, 200, 200, 429]
    );
    assert_eq!(limiter.peek("api", "user").await.unwrap().remaining(), 2);
}

#[tokio::test]
async fn layers_built_from_the_same_rules_have_their_own_counters() {
    let rules = api(Rule::new(1, "1m")).build().unwrap();
    let route = || get("ok").layer(RateLimitLayer::new(rules.clone()));
    let app = Router::new().route("/a", route()).route("/b", route());
    assert_eq!(statuses(&app, ["/a", "/b", "/a"].map(request)).await, [200, 200, 429]);
}

#[tokio::test]
async fn a_limit_matches_the_nested_path_too_and_an_exemption_does_not() {
    let rule = Rule::new(1, "1m").route("POST /login").exempt_route("/login");
    let layer = RateLimitLayer::new(api(rule).build().unwrap());
    let inner = || Router::new().route("/login", post("in")).layer(layer.clone());
    let app = Router::new().nest("/api", inner()).nest_service("/v2", inner());
    let lines = ["POST /api/login", "POST /api/login", "POST /v2/login"];
    assert_eq!(statuses(&app, lines.map(request)).await, [200, 429, 429]);
}

#[tokio::test]
async fn a_long_run_of_slashes_matches_as_a_short_one_does() {
    let slashes = "/".repeat(60_000);
    let rules = (0..100).fold(Rules::builder(), |rules, n| rules.rule(n.to_string(), on("/api/*")));
    let reply = send(&Site::default().app(rules), request(&format!("/api{slashes}"))).await;
    assert_eq!(reply.header("x-ratelimit-remaining"), "99");
    let (counted, other) = (format!("/a{slashes}b"), format!("/a{slashes}c"));
    assert_applies(on("/a/{x}/{y}/{z}/b"), &[&counted], &[&other]).await;
}
