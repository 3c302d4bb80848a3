//! Keys from paths and headers, and keys that are missing.

use axum::{Router, routing::get};
use http::HeaderValue;
use tidegate::{Identity, Key, KeyBy, RateLimitLayer, Rule, Rules};

use crate::{
    alone::is_alone_with,
    support::{Log, Site, api, behind, request, send, statuses},
};

fn keyed(key: KeyBy) -> Rule {
    Rule::new(1, "1m").key(key)
}

#[tokio::test]
async fn a_path_parameter_is_one_key_however_it_is_spelled() {
    let limiter = Site::default().limiter(api(keyed(KeyBy::path("tenant")).route("/t/{tenant}/*")));
    let app = behind(RateLimitLayer::new(limiter.clone()));
    assert_eq!(statuses(&app, ["/t/acme", "/t/other/acme"].map(request)).await, [200, 200]);
    let spellings = ["/t/acme/x", "/t/%61cme/", "//t//acme", "/t/./acme/y", "/x/../t/acme"];
    assert_eq!(statuses(&app, spellings.map(request)).await, [429; 5]);
    let ambiguous = ["/t/1/../acme", "/t/2/../acme", "/t/acme/../3"];
    assert_eq!(statuses(&app, ambiguous.map(request)).await, [200, 429, 429]);
    assert!(limiter.reset("api", "acme").await.unwrap());
}

#[tokio::test]
async fn a_path_parameter_comes_from_the_route_that_serves_the_request() {
    let rules = "[rules.api]\nlimit = 1\nwindow = '1m'\nkey = 'required:path:tenantId'";
    let layer = RateLimitLayer::new(Rules::from_toml(rules).unwrap());
    let orders = Router::new().route("/orders/{id}", get("ok")).layer(layer.clone());
    let files = get("ok").layer(layer);
    let app = Router::new().nest("/{tenantId}", orders).route("/files/t-{tenantId}/{*rest}", files);
    let lines = ["/a/orders/1", "/b/orders/1", "/a/orders/2", "/files/t-b/x/y", "/files/t-c/x/y"];
    assert_eq!(statuses(&app, lines.map(request)).await, [200, 200, 429, 429, 200]);
}

#[tokio::test]
async fn a_required_key_that_is_missing_is_a_400_that_names_the_rule() {
    for (key, lacking) in [
        (KeyBy::ip().and(KeyBy::header("x-key")), "x-key header"),
        (KeyBy::extension::<Identity>(), "Identity"),
        (KeyBy::with_async(|_| async { None::<u8> }), "key"),
    ] {
        let rule = keyed(key.required());
        let reply = send(&Site::default().app(api(rule.clone())), request("/")).await;
        assert_eq!((reply.status, &reply.json()["rule"]), (400, &"api".into()));
        assert_eq!(reply.json()["message"], format!("the request has no {lacking}"));
        assert_eq!(send(&Site::default().app(api(rule.shadow())), request("/")).await.status, 200);
    }
}

#[tokio::test]
async fn a_key_that_fell_back_to_the_address_is_logged_by_its_first_refusal() {
    let rules = |key| api(keyed(key)).build().unwrap();
    let keyless = RateLimitLayer::new(api(Rule::new(1, "1m")).build().unwrap());
    for (layer, lacking) in [
        (RateLimitLayer::new(rules(KeyBy::extension::<Identity>())), "Identity"),
        (RateLimitLayer::new(rules(KeyBy::ip().and(KeyBy::header("x-key")))), "x-key header"),
        (RateLimitLayer::new(rules(KeyBy::path("tenat"))), "path parameter \"tenat\""),
        (keyless.key(|request| request.extensions.get::<Identity>().cloned()), "key"),
    ] {
        let log = Log::capture();
        assert_eq!(statuses(&behind(layer), ["/"; 3].map(request)).await, [200, 429, 429]);
        assert_eq!(log.count(&format!("a request had no {lacking}, so")), 1, "{}", log.text());
    }

    let log = Log::capture();
    let by_address = KeyBy::with(|request| request.extensions.get::<tidegate::ClientIp>().copied());
    for key in [KeyBy::ip(), by_address, KeyBy::ip().and(KeyBy::extension::<Identity>())] {
        let requests = ["/"; 2].map(|line| request(line).extension(Identity::new(7)));
        assert_eq!(statuses(&Site::default().app(api(keyed(key))), requests).await, [200, 429]);
    }
    assert_eq!(log.count("WARN"), 0);
}

#[tokio::test]
async fn a_headers_value_is_the_same_key_in_every_form() {
    for key in [
        KeyBy::header("x-key"),
        KeyBy::with(|request| request.headers.get("x-key").cloned()),
        KeyBy::with(|request| request.headers.get("x-key")?.to_str().ok().map(Key::new)),
    ] {
        let limiter = Site::default().limiter(api(keyed(key)));
        send(&behind(RateLimitLayer::new(limiter.clone())), request("/").header("x-key", "k"))
            .await;
        assert!(!limiter.peek("api", &HeaderValue::from_static("k")).await.unwrap().is_allowed());
        assert!(limiter.reset("api", "k").await.unwrap());
    }
}

#[test]
fn a_path_parameter_in_braces_is_refused_with_advice() {
    assert!(api(keyed(KeyBy::path("{id}"))).build().unwrap_err().to_string().contains("bare name"));
}

#[test]
fn a_key_that_the_client_writes_is_an_error_in_the_log() {
    if is_alone_with("a_key_that_the_client_writes", [&[][..]]) {
        let log = Log::capture();
        for _reload in 0..2 {
            api(keyed(KeyBy::header("X-Forwarded-For"))).build().unwrap();
        }
        assert_eq!(log.count("list your proxies in `trusted_proxies`"), 1);
    }
}
