//! The admin crate's routes.

mod access;
mod traffic;

use std::time::Duration;

use axum::{Router, body::Body};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::request::Builder;
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tidegate::{Identity, KeyBy, Limiter, Plan, RateLimitLayer, Rule, Rules, Terms};
use tidegate_admin::Admin;
use tower::ServiceExt;

use crate::{
    flaky_store::{DOWN, FlakyStore},
    support::{Log, Reply, Site, api, behind, from, passes, reload, request, send, statuses},
};

const PASSWORD: &str = "pass:wörd";

fn basic(password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("anyone:{password}")))
}

fn signed(line: &str) -> Builder {
    request(line).header("authorization", basic(PASSWORD))
}

fn admin(limiter: &Limiter) -> Admin {
    Admin::new(limiter, PASSWORD).unwrap()
}

async fn send_body(app: &Router, request: Builder, body: impl ToString) -> Reply {
    let request = request.body(Body::from(body.to_string())).unwrap();
    let (head, body) = app.clone().oneshot(request).await.unwrap().into_parts();
    let body = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
    Reply { status: head.status.as_u16(), headers: head.headers, body }
}

async fn get(app: &Router, path: &str) -> Value {
    let reply = send(app, signed(&format!("/api/{path}"))).await;
    assert_eq!(reply.status, 200, "{reply:?}");
    reply.json()
}

async fn post(app: &Router, path: &str, body: impl ToString) -> Reply {
    let request = signed(&format!("POST /api/{path}")).header("content-type", "application/json");
    send_body(app, request, body).await
}

async fn usage(app: &Router, body: Value) -> Value {
    post(app, "usage", body).await.json()["rules"].take()
}

/// Some fields of each item of a list.
fn columns(list: &Value, names: &[&str]) -> Value {
    let row = |item: &Value| Value::from_iter(names.iter().map(|&name| item[name].clone()));
    list.as_array().unwrap().iter().map(row).collect()
}

fn by_identity(rule: Rule) -> Rule {
    rule.key(KeyBy::extension::<Identity>())
}

on_each_store!(a_key_is_explained_under_every_rule_and_corrected);

async fn a_key_is_explained_under_every_rule_and_corrected(site: Site) {
    let tokens = Rule::new(100, "1h").named_plan("pro", Terms::new().limit(900));
    let limiter = site.limiter(
        api(by_identity(Rule::new(2, "1m").block_for("10m").message("Slow down.")))
            .rule("tokens", tokens)
            .rule("closed", Rule::new(5, "1m").override_key("key", Terms::new().limit(0)))
            .rule("all", Rule::new(50, "1m").key(KeyBy::global()))
            .rule("address", Rule::new(5, "1m").key(KeyBy::ip())),
    );
    let app = admin(&limiter).router();
    assert_eq!(passes(&limiter, 3).await, 2);
    limiter.query("tokens", "key").plan("pro").cost(300).limit().await.unwrap();
    limiter.limit("all", ()).await.unwrap();

    let body = json!({ "key": "key", "plan": "pro" });
    let before = usage(&app, body.clone()).await;
    assert_eq!(
        columns(&before, &["rule", "allowed", "used", "limit", "origin", "blockedUntil"]),
        json!([
            ["api", false, 2, 2, "rule", 600_000],
            ["tokens", true, 300, 900, "plan", null],
            ["closed", false, 0, 0, "override", null],
            ["all", true, 1, 50, "rule", null],
            ["address", null, null, null, null, null],
        ])
    );
    assert_eq!(before[0]["message"], "Slow down.");
    assert!(before[4]["skipped"].as_str().unwrap().contains("address"));

    let credit = json!({ "key": "key", "plan": "pro", "amount": 120 });
    assert_eq!(post(&app, "rules/tokens/credit", credit).await.status, 200);
    assert_eq!(post(&app, "rules/api/reset", &body).await.json(), json!({ "found": true }));
    assert_eq!(post(&app, "rules/all/reset", json!({ "key": [] })).await.status, 200);
    let after = columns(&usage(&app, body).await, &["used"]);
    assert_eq!(after, json!([[0], [180], [0], [0], [null]]));
    assert_eq!(passes(&limiter, 3).await, 2);
}

#[tokio::test]
async fn the_apps_closure_gives_a_key_its_plan_and_billing_day() {
    let rules =
        "[rules.api]\nlimit = 5\nperiod = 'month'\nplans = { pro = { limit = 70 }, free = {} }";
    let site = Site::default();
    let limiter = site.limiter(Rules::from_toml(rules).unwrap().into_builder());
    site.at(40.0 * 86_400.0);
    let plan = || Plan::new("pro").anchor("1970-01-20").unwrap();
    let app = admin(&limiter).plan_of(move |key| async move { (key == ["7"]).then(plan) }).router();
    limiter.query("api", 7).plan(plan()).cost(30).limit().await.unwrap();

    let seen = async |body| columns(&usage(&app, body).await, &["used", "limit", "reset"]);
    let on_the_twentieth = json!([[30, 70, 50 * 86_400_000_u64]]);
    assert_eq!(seen(json!({ "key": 7 })).await, on_the_twentieth);
    assert_eq!(seen(json!({ "key": "7", "plan": "pro" })).await, on_the_twentieth);
    assert_eq!(seen(json!({ "key": 7, "plan": "free" })).await[0][1], 5);
    post(&app, "rules/api/credit", json!({ "key": 7, "amount": 10 })).await;
    assert_eq!(seen(json!({ "key": 7 })).await[0][0], 20);
}

#[tokio::test(start_paused = true)]
async fn a_plan_that_cannot_be_found_in_time_fails_the_request() {
    let limiter = Site::default().limiter(api(Rule::new(1, "1m")));
    let app = admin(&limiter).plan_of(|_| std::future::pending()).router();
    let reply = post(&app, "usage", json!({ "key": "key" })).await;
    assert!(reply.status == 503 && reply.body.contains("timed out"), "{reply:?}");
}

#[tokio::test]
async fn a_secret_is_masked_yet_its_row_can_be_opened_and_corrected() {
    let log = Log::capture();
    let limiter = Site::default().limiter(api(Rule::new(1, "1m").key(KeyBy::header("x-key"))));
    let (app, open) = (admin(&limiter).router(), admin(&limiter).show_secret_keys().router());
    let site = behind(RateLimitLayer::new(limiter.clone()));
    let keys: [(&[u8], usize); 3] = [(b"sk-hush-\xff-9z7q", 5), (b"abcd", 4), (b"", 3)];
    for (key, count) in keys {
        statuses(&site, (0..count).map(|_| from("2001:db8:0:1ff::9").header("x-key", key))).await;
    }

    let top = get(&app, "rules/api/top?by=refused").await;
    let expected = json!([["…9z7q", 1, 4], ["…", 1, 3], ["2001:db8:0:100::/56", 1, 2]]);
    assert_eq!(columns(&top, &["key", "used", "refused"]), expected);
    let whole = get(&open, "rules/api/top").await;
    assert_eq!(whole[1]["key"], "abcd");
    assert_eq!(usage(&app, json!({ "key": top[2]["key"] })).await[0]["used"], 1);
    for row in top.as_array().unwrap() {
        let id = json!({ "id": row["id"] });
        assert_eq!(usage(&app, id.clone()).await[0]["used"], 1);
        assert_eq!(post(&app, "rules/api/reset", &id).await.json()["found"], true);
        assert_eq!(usage(&app, id).await[0]["used"], 0);
    }
    post(&open, "rules/api/reset", json!({ "id": whole[0]["id"] })).await;
    assert_eq!((log.count("made a reset"), log.count("…9z7q"), log.count("hush")), (4, 2, 0));

    // What was counted as a secret stays one.
    reload(&limiter, api(by_identity(Rule::new(1, "1m"))));
    assert_eq!(get(&app, "rules/api/top").await[0]["key"], "…9z7q");
}

#[tokio::test]
async fn a_key_as_a_list_shows_it_names_the_same_counter() {
    let rule = Rule::new(1, "1m").key(KeyBy::ip().and(KeyBy::path("id"))).route("/{id}");
    let limiter = Site::default().limiter(Rules::builder().rule("GET /a b", rule));
    let (app, site) = (admin(&limiter).router(), behind(RateLimitLayer::new(limiter)));
    statuses(&site, [from("2001:db8::9").uri("/seven"), from("192.0.2.7").uri("/eight")]).await;
    let top = get(&app, "rules/GET%20%2Fa%20b/top?by=used").await;
    let mut keys = Vec::from_iter(top.as_array().unwrap().iter().map(|row| &row["key"]));
    keys.sort_by_key(|key| key.to_string());
    assert_eq!(keys, [&json!(["192.0.2.7", "eight"]), &json!(["2001:db8::/56", "seven"])]);
    for key in keys {
        assert_eq!(usage(&app, json!({ "key": key })).await[0]["used"], 1);
    }
}

#[tokio::test]
async fn a_correction_is_one_line_of_the_log_whatever_its_key() {
    let log = Log::capture();
    let limiter = Site::default().limiter(api(by_identity(Rule::new(9, "1m"))));
    let body = json!({ "key": "a\nforged\u{1b}[31m", "amount": 4 });
    post(&admin(&limiter).router(), "rules/api/credit", body).await;
    let line = r#"an operator made a credit rule="api" key=["a\nforged\u{1b}[31m"] amount=4"#;
    assert_eq!((log.count(line), log.text().lines().count()), (1, 1), "{}", log.text());
}

#[tokio::test]
async fn bad_input_names_its_cause_and_changes_nothing() {
    let limiter = Site::default().limiter(
        api(Rule::new(3, "1m"))
            .rule("address", Rule::new(1, "1m").key(KeyBy::ip()))
            .rule("pair", Rule::new(1, "1m").key(KeyBy::route().and(KeyBy::ip())))
            .rule("all", Rule::new(1, "1m").key(KeyBy::global()))
            .rule("exports", Rule::in_flight(1)),
    );
    let app = admin(&limiter).router();
    passes(&limiter, 3).await;
    let huge = json!({ "key": "k".repeat(200_000) }).to_string();
    for (path, body, status, cause) in [
        ("usage", "{", 400, "JSON"),
        ("usage", "{}", 400, "`key`"),
        ("usage", &huge, 413, "limit"),
        ("usage", r#"{"key":1.5}"#, 400, "key: it must be"),
        ("usage", r#"{"key":[["key"]]}"#, 400, "key: it must be"),
        ("usage", r#"{"id":"zz"}"#, 400, "id:"),
        ("usage", r#"{"id":"00ff"}"#, 404, "top lists"),
        ("rules/none/reset", r#"{"key":"key"}"#, 404, "no rule is named"),
        ("rules/%ff/reset", r#"{"key":"key"}"#, 400, "UTF-8"),
        ("rules/api/reset", r#"{"key":"key","id":"00"}"#, 400, "either"),
        ("rules/api/reset", r#"{"key":"key","plna":"pro"}"#, 422, "plna"),
        ("rules/api/reset", r#"{"key":"key","plan":"gold"}"#, 400, "gold"),
        ("rules/api/reset", r#"{"key":"key","amount":1}"#, 400, "amount"),
        ("rules/api/credit", r#"{"key":"key"}"#, 400, "amount"),
        ("rules/api/credit", r#"{"key":"key","amount":0}"#, 400, "amount"),
        ("rules/api/credit", r#"{"key":"key","amount":-1}"#, 422, "amount"),
        ("rules/api/credit", r#"{"key":"key","amount":4294967296}"#, 422, "amount"),
        ("rules/address/reset", r#"{"key":"key"}"#, 400, "must be one address"),
        ("rules/pair/reset", r#"{"key":"key"}"#, 400, "needs 2"),
        ("rules/all/reset", r#"{"key":"key"}"#, 400, "global"),
        ("rules/exports/credit", r#"{"key":"key","amount":1}"#, 400, "permits"),
    ] {
        let reply = post(&app, path, body).await;
        let error = reply.json()["error"].to_string();
        assert!(reply.status == status && error.contains(cause), "{path} {cause}: {reply:?}");
    }
    for (path, cause) in [
        ("top?by=size", "by:"),
        ("top?sort=used", "sort"),
        ("top?by=used&by=refused", "once"),
        ("what-if", "limit:"),
        ("what-if?limit=-1", "limit:"),
    ] {
        let reply = send(&app, signed(&format!("/api/rules/api/{path}"))).await;
        assert!(reply.status == 400 && reply.body.contains(cause), "{path}: {reply:?}");
    }
    assert_eq!(passes(&limiter, 1).await, 0);
}

#[tokio::test(start_paused = true)]
async fn an_outage_shows_and_fails_a_correction() {
    let (limiter, store, _) = FlakyStore::behind(api(Rule::new(100, "1m")));
    let app = admin(&limiter).router();
    let healthy = json!({ "outage": null, "backlog": 0, "unanswered": 0, "givenUp": 0 });
    assert_eq!(get(&app, "rules").await["store"], healthy);
    store.set(DOWN);
    for _ in 0..20 {
        passes(&limiter, 1).await;
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    assert!(get(&app, "rules").await["store"]["outage"].to_string().contains("out of order"));
    assert_eq!(usage(&app, json!({ "key": "key" })).await[0]["degraded"], true);
    assert_eq!(post(&app, "rules/api/reset", json!({ "key": "key" })).await.status, 503);
}

#[tokio::test]
async fn the_rules_follow_a_reload_under_any_prefix() {
    let limiter = Site::default().limiter(api(Rule::new(3, "1m")));
    let app = Router::new().nest("/{tenant}/limits", admin(&limiter).router());
    reload(&limiter, api(Rule::new(4, "2m").shadow()).rule("new", Rule::in_flight(2)));
    let answer = send(&app, signed("/acme/limits/api/rules")).await.json();
    assert_eq!(answer["lastReload"]["changes"], r#"added ["new"]; changed ["api"]"#);
    let rules = &answer["rules"];
    assert_eq!(columns(rules, &["name", "shadow"]), json!([["api", true], ["new", false]]));
    assert_eq!(
        (&rules[0]["quota"]["window"], &rules[1]["quota"]["limit"]),
        (&json!(120_000), &json!(2))
    );
    let paths = ["/acme/limits", "/acme/limits/api/rules/new/top"];
    assert_eq!(statuses(&app, paths.map(signed)).await, [200, 200]);
}
