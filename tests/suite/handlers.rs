//! Extractors, the guard, receipts and the status route.

use axum::{
    Router,
    extract::{Path, State},
    routing::get,
};
use serde_json::json;
use tidegate::{
    BodyStyle, Decision, Error, ErrorKind, Guard, HeaderStyle, KeyBy, Limiter, Quota,
    RateLimitLayer, Receipts, Rule,
};

use crate::support::{Site, api, peer, request, send, statuses};

on_each_store!(
    a_handler_sees_the_decision,
    the_guard_and_limit_give_the_layers_own_refusal,
    a_receipt_is_settled_once_and_after_the_response,
    the_status_route_shows_the_callers_own_standing,
    the_status_route_spends_nothing_under_the_layer_either,
    a_guards_charge_is_refunded_by_response_or_through_its_receipt,
    a_guards_rule_is_in_the_headers_as_a_layers_is,
    a_charge_to_another_key_is_refunded_by_response,
);

async fn a_handler_sees_the_decision(site: Site) {
    let layer =
        RateLimitLayer::new(site.limiter(api(Rule::fixed_window(5, "1m").route("/limited"))));
    let optional = async |decision: Option<Decision>| axum::Json(decision);
    let app = Router::new().route("/limited", get(optional)).route("/free", get(optional));
    let app = app
        .route("/wrong", get(async |_: Decision| ()))
        .layer(layer)
        .route("/outside", get(async |_: Guard| ()));
    let expected =
        json!({ "allowed": true, "limit": 5, "remaining": 4, "reset": 60_000, "retryAfter": null });
    assert_eq!(send(&app, request("/limited")).await.json(), expected);
    assert_eq!(send(&app, request("/free")).await.body, "null");
    for (path, advice) in [("/wrong", "Option<Decision>"), ("/outside", "RateLimitLayer")] {
        let reply = send(&app, request(path)).await;
        assert!(reply.status == 500 && reply.body.contains(advice), "{reply:?}");
    }
}

async fn the_guard_and_limit_give_the_layers_own_refusal(site: Site) {
    let rules = api(Rule::fixed_window(50, "1m"))
        .rule("export", Rule::fixed_window(2, "1m").manual().message("Later."));
    let limiter = site.limiter(rules.body(BodyStyle::ENVELOPE));
    let guarded = async |guard: Guard| {
        Ok::<_, Error>((guard.check("api").await?, guard.check("export").await?, "ok"))
    };
    let keyed = async |guard: Guard, Path(key): Path<String>| {
        guard.check_key("export", key, 2).await.map(drop)
    };
    let direct =
        async |State(limiter): State<Limiter>| limiter.limit("export", "a").await.map(drop);
    let app = Router::new()
        .route("/guard", get(guarded))
        .route("/layer", get("ok").layer(limiter.layer("export").unwrap()))
        .route("/key/{key}", get(keyed))
        .route("/direct", get(direct))
        .layer(RateLimitLayer::new(limiter.clone()))
        .with_state(limiter);
    assert_eq!(send(&app, request("/guard")).await.limit_remaining_reset(), ["2", "1", "60"]);
    assert_eq!(send(&app, request("/key/a")).await.limit_remaining_reset(), ["50", "48", "60"]);
    assert_eq!(statuses(&app, ["/layer", "/key/b"].map(request)).await, [200, 200]);
    let layers = send(&app, request("/layer")).await;
    assert_eq!((layers.status, &layers.json()["error"]["message"]), (429, &json!("Later.")));
    for path in ["/guard", "/key/a", "/direct"] {
        let reply = send(&app, request(path)).await;
        assert_eq!(
            (reply.status, &reply.headers, &reply.body),
            (429, &layers.headers, &layers.body),
            "{path}"
        );
    }
}

async fn a_receipt_is_settled_once_and_after_the_response(site: Site) {
    let limiter = site.limiter(api(Rule::fixed_window(100, "1m")
        .key(KeyBy::global())
        .cost(50)
        .refund_status("200")));
    let (sender, mut receipts) = tokio::sync::mpsc::unbounded_channel();
    let handler = async move |taken: Receipts, again: Receipts| {
        sender.send((taken.take("api"), again.take("api"))).unwrap();
    };
    let app = Router::new().route("/", get(handler)).layer(RateLimitLayer::new(limiter.clone()));
    assert_eq!(send(&app, request("/")).await.header("x-ratelimit-remaining"), "50");
    let (Some(receipt), None) = receipts.recv().await.unwrap() else { panic!("one receipt") };
    tokio::spawn(receipt.settle(7)).await.unwrap().unwrap();
    assert_eq!(limiter.peek("api", ()).await.unwrap().remaining(), 93);
}

async fn the_status_route_shows_the_callers_own_standing(site: Site) {
    let paid = |request: &http::request::Parts| {
        request.headers.contains_key("x-paid").then(|| Quota::fixed_window(9, "1m").unwrap())
    };
    let rule = Rule::fixed_window(1, "1m").plan(paid).exempt_address("10.0.0.1").block_for("1h");
    let layer = RateLimitLayer::new(site.limiter(api(rule).rule("secret", Rule::new(50, "1m"))))
        .key(|request| Some(request.headers.get("x-user")?.as_bytes().to_vec()));
    let app = Router::new()
        .route("/", get("ok"))
        .layer(layer.clone())
        .route("/status", layer.status_route(["api"]).unwrap());
    let status = |user| request("/status?x=1&rule=%61pi").header("x-user", user);
    assert_eq!(send(&app, request("/").header("x-user", "a")).await.status, 200);
    site.at(0.5);
    for _ in 0..3 {
        let reply = send(&app, status("a")).await;
        assert_eq!((reply.status, reply.header("cache-control")), (200, "no-store"));
        assert_eq!(
            reply.json(),
            json!({ "allowed": false, "limit": 1, "remaining": 0, "used": 1, "reset": 60_000, "retryAfter": 60 })
        );
        assert_eq!(send(&app, status("b")).await.json()["remaining"], 1);
        assert_eq!(send(&app, status("a").header("x-paid", "1")).await.json()["remaining"], 8);
        assert_eq!(
            send(&app, status("a").extension(peer("10.0.0.1"))).await.json()["allowed"],
            true
        );
    }
    assert_eq!(
        statuses(&app, ["/status?rule=secret", "/status?rule=none", "/status"].map(request)).await,
        [404, 404, 400]
    );
}

async fn the_status_route_spends_nothing_under_the_layer_either(site: Site) {
    let layer = RateLimitLayer::new(site.limiter(api(Rule::new(2, "1m"))));
    let app = Router::new().route("/status", layer.status_route(["api"]).unwrap()).layer(layer);
    for _ in 0..5 {
        let reply = send(&app, request("/status?rule=api")).await;
        assert_eq!(
            (&reply.json()["remaining"], reply.header("x-ratelimit-remaining")),
            (&json!(2), "2")
        );
    }

    let layer = RateLimitLayer::new(site.limiter(api(Rule::new(2, "1m").block_for("1h"))));
    let app = Router::new().route("/status", layer.status_route(["api"]).unwrap()).layer(layer);
    let reply = send(&app, request("/status?rule=api")).await;
    assert!(reply.status == 500 && reply.body.contains("penalty"), "{reply:?}");
}

#[test]
fn only_rules_with_a_standing_can_be_listed() {
    let rules =
        api(Rule::new(1, "1m").shadow()).rule("each", Rule::new(1, "1m").key(KeyBy::route()));
    let layer = RateLimitLayer::new(rules.build().unwrap());
    let kinds =
        ["api", "each", "none"].map(|rule| layer.status_route::<()>([rule]).unwrap_err().kind());
    assert_eq!(kinds, [ErrorKind::Config, ErrorKind::Config, ErrorKind::UnknownRule]);
}

async fn a_guards_charge_is_refunded_by_response_or_through_its_receipt(site: Site) {
    let limiter = site.limiter(api(Rule::new(2, "1m").manual().refund_status("2xx")));
    let handler = async |guard: Guard, receipts: Receipts, Path(status): Path<u16>| {
        guard.check("api").await?;
        if status == 404 {
            receipts.take("api").unwrap().refund().await?;
        }
        Ok::<_, Error>(http::StatusCode::from_u16(status).unwrap())
    };
    let app = Router::new().route("/{status}", get(handler)).layer(RateLimitLayer::new(limiter));
    let paths = ["/200", "/200", "/200", "/404", "/404", "/401", "/401", "/200"];
    assert_eq!(statuses(&app, paths.map(request)).await, [200, 200, 200, 404, 404, 401, 401, 429]);
}

async fn a_guards_rule_is_in_the_headers_as_a_layers_is(site: Site) {
    let rules = api(Rule::fixed_window(100, "1m").route("/both"))
        .rule("exports", Rule::fixed_window(5, "1m").manual().refund_status("404"))
        .headers([HeaderStyle::XRateLimit, HeaderStyle::Ietf]);
    let export = async |guard: Guard| guard.check("exports").await.map(drop);
    let missing =
        async |guard: Guard| guard.check("exports").await.map(|_| http::StatusCode::NOT_FOUND);
    let app = Router::new().route("/both", get(export)).route("/alone", get(export));
    let app = app.route("/missing", get(missing)).layer(RateLimitLayer::new(site.limiter(rules)));
    for (path, remaining, listed) in [
        ("/both", "4", r#""exports";r=4;t=60, "api";r=99;t=60"#),
        ("/alone", "3", r#""exports";r=3;t=60"#),
        ("/missing", "3", r#""exports";r=3;t=60"#),
    ] {
        let reply = send(&app, request(path)).await;
        assert_eq!(reply.limit_remaining_reset()[..2], ["5", remaining], "{path}");
        assert_eq!(reply.header("ratelimit"), listed);
    }
}

async fn a_charge_to_another_key_is_refunded_by_response(site: Site) {
    let rule = Rule::new(2, "15m").manual().refund_status("2xx").block_for("1h");
    let log_in = async |guard: Guard, Path(status): Path<u16>| {
        guard.check_key("api", "ada", 1).await?;
        Ok::<_, Error>(http::StatusCode::from_u16(status).unwrap())
    };
    let layer = RateLimitLayer::new(site.limiter(api(rule)));
    let app = Router::new().route("/{status}", get(log_in)).layer(layer);
    assert_eq!(statuses(&app, ["/200"; 3].map(request)).await, [200; 3]);
    assert_eq!(statuses(&app, ["/401"; 3].map(request)).await, [401, 401, 429]);
}

#[tokio::test]
async fn a_guard_finds_its_rule_in_any_limiter_around_it() {
    let site = Site::default();
    let outer = site.limiter(api(Rule::new(1, "1m").manual().refund_status("404")));
    let inner = site.limiter(tidegate::Rules::builder().rule("inner", Rule::new(9, "1m")));
    let handler = async |guard: Guard, Path(status): Path<u16>| {
        guard.check("api").await?;
        guard.check("api").await?;
        Ok::<_, Error>(http::StatusCode::from_u16(status).unwrap())
    };
    let app = Router::new().route("/{status}", get(handler)).layer(RateLimitLayer::new(inner));
    let app = app.layer(RateLimitLayer::new(outer));
    assert_eq!(statuses(&app, ["/404", "/200", "/200"].map(request)).await, [404, 200, 429]);
}

#[tokio::test]
async fn the_clients_address_is_an_extension_to_key_by() {
    let key = KeyBy::extension::<tidegate::ClientIp>().required();
    let app = Site::default().app(api(Rule::new(1, "1m").key(key)));
    let requests = [request("/"), request("/"), request("/").extension(peer("192.0.2.9"))];
    assert_eq!(statuses(&app, requests).await, [200, 429, 200]);
}

#[tokio::test]
async fn each_request_that_a_handler_splits_off_is_charged_by_an_inner_layer() {
    use tower::ServiceExt;
    let limiter = Site::default().limiter(api(Rule::new(2, "1m").manual()));
    let inner = crate::support::behind(limiter.layer("api").unwrap());
    let split = async move |head: http::request::Parts| {
        let part = || http::Request::from_parts(head.clone(), axum::body::Body::empty());
        let replies =
            futures_util::future::join_all([(); 3].map(|()| inner.clone().oneshot(part())));
        format!("{:?}", Vec::from_iter(replies.await.into_iter().map(|it| it.unwrap().status())))
    };
    let app = Router::new().route("/", get(split)).layer(RateLimitLayer::new(limiter));
    assert_eq!(send(&app, request("/")).await.body, "[200, 200, 429]");
}

#[tokio::test]
async fn an_upgrade_that_keeps_no_permit_is_warned_of_once() {
    const UPGRADED: http::StatusCode = http::StatusCode::SWITCHING_PROTOCOLS;
    let sockets = crate::support::Seen::default();
    let keep = move |permit: tidegate::Permit| {
        sockets.lock().unwrap().push(permit);
        std::future::ready(UPGRADED)
    };
    for (rule, handler, expected, warnings) in [
        (Rule::in_flight(2), get(UPGRADED), [101, 101, 101], 1),
        (Rule::in_flight(2), get(keep), [101, 101, 429], 0),
        (Rule::in_flight(2), get("ok"), [200, 200, 200], 0),
        (Rule::new(9, "1m"), get(UPGRADED), [101, 101, 101], 0),
    ] {
        let (log, limiter) = (crate::support::Log::capture(), Site::default().limiter(api(rule)));
        let app = Router::new().route("/", handler).layer(RateLimitLayer::new(limiter));
        assert_eq!(statuses(&app, ["/"; 3].map(request)).await, expected);
        assert_eq!([log.count("WARN"), log.count("the `Permit` extractor")], [warnings; 2]);
    }
}
