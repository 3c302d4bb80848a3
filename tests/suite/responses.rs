//! Headers and bodies.

use axum::{
    Router,
    routing::{get, post},
};
use http::HeaderValue;
use serde_json::json;
use tidegate::{
    BodyStyle, Decision, Error, HeaderStyle, KeyBy, RateLimitLayer, Rule, Rules, WhenFull,
};
use tower::ServiceExt;
use tower_http::cors::CorsLayer;

use crate::support::{Reply, Site, api, assert_bad_field, from, request, send, statuses};

const AWKWARD: &str = "Say \"stop\"\\\r\nX-Evil: 1\0 größe 100% \u{2028}";

/// The refusal of a second request, 12.5 s after the first.
async fn refusal(rules: tidegate::RulesBuilder, request: http::request::Builder) -> Reply {
    let site = Site::default();
    let app = site.app(rules);
    site.at(1_800_000_000.25);
    assert_eq!(send(&app, from("192.0.2.1")).await.status, 200);
    site.at(1_800_000_012.75);
    send(&app, request).await
}

#[tokio::test]
async fn the_default_refusal() {
    let reply = refusal(api(Rule::new(1, "1m")), request("/")).await;
    assert_eq!(
        (reply.status, &*reply.body),
        (429, r#"{"error":"Too Many Requests","rule":"api","retryAfter":48}"#)
    );
    assert_eq!(reply.limit_remaining_reset(), ["1", "0", "1800000061"]);
    let others = ["retry-after", "cache-control", "content-type"].map(|name| reply.header(name));
    assert_eq!(others, ["48", "no-store", "application/json"]);
}

#[tokio::test]
async fn a_rules_status_is_that_of_its_refusal_in_every_protocol() {
    for (status, title, grpc, connect) in [
        (402, "Payment Required", "8", "resource_exhausted"),
        (403, "Forbidden", "7", "permission_denied"),
        (429, "Too Many Requests", "8", "resource_exhausted"),
        (503, "Service Unavailable", "14", "unavailable"),
        (599, "Refused", "8", "resource_exhausted"),
    ] {
        let file = format!("[rules.api]\nlimit = 1\nwindow = '1m'\nstatus = {status}");
        let in_file = Rules::from_toml(&file).unwrap().into_builder();
        for rules in [api(Rule::new(1, "1m").status(status)), in_file] {
            let reply = refusal(rules.clone(), request("/")).await;
            assert_eq!((reply.status, reply.header("retry-after")), (status, "48"));
            assert_eq!(reply.json(), json!({ "error": title, "rule": "api", "retryAfter": 48 }));
            let problem =
                refusal(rules.clone().body(BodyStyle::PROBLEM), request("/")).await.json();
            assert_eq!((&problem["status"], &problem["title"]), (&json!(status), &json!(title)));

            let call = request("POST /a.B/C").header("content-type", "application/grpc");
            let reply = refusal(rules.clone(), call).await;
            assert_eq!((reply.status, reply.header("grpc-status")), (200, grpc));
            assert_eq!(reply.header("grpc-retry-pushback-ms"), "47500");
            let call = request("POST /a.B/C").header("content-type", "application/json");
            let reply = refusal(rules, call.header("connect-protocol-version", "1")).await;
            assert_eq!((reply.status, &reply.json()["code"]), (status, &json!(connect)));
        }
    }
}

#[tokio::test]
async fn a_rules_status_is_for_its_refusals_alone() {
    let keyed = Rule::new(1, "1m").status(403).key(KeyBy::header("x-api-key").required());
    assert_eq!(send(&Site::default().app(api(keyed)), request("/")).await.status, 400);
    let limiter = Site::default().limiter(api(Rule::new(1, "1m").status(403)));
    assert_eq!(limiter.check_n("api", "key", 2).await.unwrap_err().status(), 403);
}

#[test]
fn a_rules_status_is_an_error_status() {
    for status in [0, 200, 399, 600, 65_536 + 429] {
        let fields = format!("limit = 1\nwindow = '1m'\nstatus = {status}");
        assert_bad_field(&fields, "status", "from 400 to 599");
    }
    assert_eq!(api(Rule::new(1, "1m").status(302)).build().unwrap_err().field(), "status");
}

#[tokio::test]
async fn numbers_of_every_length_are_written_whole() {
    for limit in [1, 10, 11, 100, 1_000, 9_999, 10_000, 10_001, u32::MAX] {
        let reply =
            send(&Site::default().app(api(Rule::fixed_window(limit, "1m"))), request("/")).await;
        assert_eq!(
            reply.limit_remaining_reset(),
            [limit.to_string(), (limit - 1).to_string(), "60".into()]
        );
        assert_eq!(reply.header("retry-after"), "");
    }
}

#[tokio::test]
async fn a_wait_is_rounded_up() {
    let site = Site::default();
    let app = site.app(api(Rule::fixed_window(2, "20s")));
    assert_eq!(statuses(&app, [request("/"), request("/")]).await, [200, 200]);
    for (second, wait) in [(18.0, 2), (18.5, 2), (19.0, 1), (19.8, 1)] {
        site.at(second);
        let reply = send(&app, request("/")).await;
        assert_eq!(
            (reply.header("retry-after"), &reply.json()["retryAfter"]),
            (&*wait.to_string(), &json!(wait))
        );
    }
}

#[tokio::test]
async fn each_header_style() {
    let styled =
        async |style| refusal(api(Rule::new(1, "1m")).headers([style]), request("/")).await;
    let separate = |reply: &Reply| {
        ["limit", "remaining", "reset"]
            .map(|name| reply.header(&format!("ratelimit-{name}")).to_owned())
    };
    assert_eq!(separate(&styled(HeaderStyle::IetfDraft6).await), ["1", "0", "48"]);
    assert_eq!(separate(&styled(HeaderStyle::RateLimitEpoch).await), ["1", "0", "1800000061"]);
    let ietf = styled(HeaderStyle::Ietf).await;
    assert_eq!(
        [ietf.header("ratelimit-policy"), ietf.header("ratelimit")],
        [r#""api";q=1;w=60"#, r#""api";r=0;t=48"#]
    );
    assert_eq!(ietf.limit_remaining_reset(), ["", "", ""]);
    let none = refusal(api(Rule::new(1, "1m")).headers([]), request("/")).await;
    assert_eq!((none.limit_remaining_reset(), none.header("retry-after")), (["", "", ""], "48"));
}

#[tokio::test]
async fn an_independent_parser_reads_the_ietf_headers() {
    let name = "a, b;q=9 (c) ~'{}";
    let rules = Rules::builder().rule(name, Rule::new(120, "500ms")).headers([HeaderStyle::Ietf]);
    let reply = send(&Site::default().app(rules), request("/")).await;
    for (header, expected) in
        [("ratelimit-policy", [("q", 120), ("w", 1)]), ("ratelimit", [("r", 119), ("t", 1)])]
    {
        let list: sfv::List = sfv::Parser::new(reply.header(header)).parse().unwrap();
        let [sfv::ListEntry::Item(item)] = &list[..] else { panic!("{list:?}") };
        assert_eq!(item.bare_item.as_string().unwrap().as_str(), name);
        let parameters = item
            .params
            .iter()
            .map(|(key, value)| (key.as_str(), i64::from(value.as_integer().unwrap())));
        assert_eq!(Vec::from_iter(parameters), expected);
    }
}

#[tokio::test]
async fn each_body_style_keeps_a_message_as_text() {
    let styled = async |style| {
        refusal(api(Rule::new(1, "1m").message(AWKWARD)).body(style), request("/")).await
    };
    assert_eq!(styled(BodyStyle::JSON).await.json()["message"], AWKWARD);
    let error = json!({ "code": "RATE_LIMIT_EXCEEDED", "message": AWKWARD, "retryAfter": "2027-01-15T08:01:00.250Z" });
    assert_eq!(
        styled(BodyStyle::ENVELOPE).await.json(),
        json!({ "success": false, "error": error })
    );

    let problem = styled(BodyStyle::PROBLEM).await;
    assert_eq!(problem.header("content-type"), "application/problem+json");
    let kind = "https://iana.org/assignments/http-problem-types#quota-exceeded";
    let expected = json!({ "type": kind, "title": "Too Many Requests", "status": 429, "detail": AWKWARD, "violated-policies": ["api"] });
    assert_eq!(problem.json(), expected);

    let render = |error: &Error| format!("{:?}", error.decision().unwrap().retry_after());
    let custom = styled(BodyStyle::custom(HeaderValue::from_static("text/plain"), render)).await;
    assert_eq!(
        (custom.status, custom.header("content-type"), &*custom.body),
        (429, "text/plain", "Some(47.5s)")
    );
}

#[tokio::test]
async fn a_grpc_refusal_has_a_status_a_pushback_and_no_body() {
    let grpc = request("POST /").header("content-type", "application/grpc+proto");
    let reply = refusal(api(Rule::new(1, "1m").message(AWKWARD)), grpc).await;
    assert_eq!((reply.status, &*reply.body), (200, ""));
    assert_eq!(
        [reply.header("grpc-status"), reply.header("grpc-retry-pushback-ms")],
        ["8", "47500"]
    );
    assert_eq!(tonic::Status::from_header_map(&reply.headers).unwrap().message(), AWKWARD);
}

#[tokio::test]
async fn a_cost_that_can_never_fit_is_a_429_with_no_wait() {
    let cost = |request: &http::request::Parts| request.uri.path()[1..].parse().unwrap();
    let app = Site::default()
        .app(api(Rule::fixed_window(10, "1m").cost_with(cost)).rule("other", Rule::new(2, "1m")));
    assert_eq!(send(&app, request("/4")).await.status, 200);
    let reply = send(&app, request("/11")).await;
    assert_eq!(
        (reply.status, reply.header("retry-after"), reply.limit_remaining_reset()),
        (429, "", ["10", "6", "60"])
    );
    assert_eq!(reply.json()["message"], "a cost of 11 can never fit in a capacity of 10");
    assert_eq!(send(&app, request("/6")).await.status, 200);
}

#[tokio::test]
async fn a_full_table_that_refuses_is_a_503_unless_it_is_a_shadows() {
    let full = || Rule::new(5, "1m").max_keys(1).when_full(WhenFull::Refuse);
    let app = Site::default()
        .app(api(full()).rule("all", Rule::new(3, "1m").key(tidegate::KeyBy::global())));
    assert_eq!(send(&app, from("192.0.2.1")).await.status, 200);
    let reply = send(&app, from("192.0.2.2")).await;
    assert_eq!(
        (reply.status, reply.header("retry-after"), &reply.json()["rule"]),
        (503, "1", &json!("api"))
    );
    assert_eq!(statuses(&app, ["192.0.2.1"; 3].map(from)).await, [200, 200, 429]);

    let app = Site::default().app(api(full().shadow()));
    assert_eq!(statuses(&app, ["192.0.2.1", "192.0.2.2"].map(from)).await, [200, 200]);
}

#[tokio::test]
async fn the_headers_describe_the_tightest_rule_and_the_longest_wait() {
    let site = Site::default();
    let app =
        site.app(api(Rule::fixed_window(1, "10s")).rule("hourly", Rule::fixed_window(2, "1h")));
    assert_eq!(send(&app, request("/")).await.limit_remaining_reset(), ["1", "0", "10"]);
    site.at(10.0);
    assert_eq!(send(&app, request("/")).await.limit_remaining_reset(), ["2", "0", "3600"]);
    let reply = send(&app, request("/")).await;
    assert_eq!((reply.header("retry-after"), &reply.json()["rule"]), ("3590", &json!("hourly")));
}

#[tokio::test]
async fn nested_layers_send_each_header_once_for_the_tightest() {
    let site = Site::default();
    let layer = |limit| RateLimitLayer::new(site.limiter(api(Rule::fixed_window(limit, "1m"))));
    for limits in [[1, 5, 9], [5, 1, 9], [9, 5, 1]] {
        let app = limits
            .into_iter()
            .fold(Router::new().route("/", get("ok")), |app, limit| app.layer(layer(limit)));
        for status in [200, 429] {
            let reply = send(&app, request("/")).await;
            assert_eq!(
                (reply.status, reply.limit_remaining_reset()),
                (status, ["1", "0", "60"]),
                "{limits:?}"
            );
        }
    }
}

#[tokio::test]
async fn with_cors_outside_preflights_are_free_and_a_browser_can_read_the_wait() {
    let layer = RateLimitLayer::new(api(Rule::new(2, "1m")).build().unwrap());
    let cors = CorsLayer::new().allow_origin(HeaderValue::from_static("https://shop.example"));
    let app = Router::new().route("/", post("ok")).layer(layer).layer(cors);
    let browser = |line| {
        request(line)
            .header("origin", "https://shop.example")
            .header("access-control-request-method", "POST")
    };
    assert_eq!(
        statuses(&app, ["OPTIONS /", "POST /", "OPTIONS /", "POST /"].map(browser)).await,
        [200; 4]
    );
    let reply = send(&app, browser("POST /")).await;
    assert_eq!(
        (reply.status, reply.header("access-control-allow-origin")),
        (429, "https://shop.example")
    );
    assert!(reply.header("access-control-expose-headers").contains("retry-after"));
}

#[tokio::test]
async fn only_a_post_is_taken_for_grpc() {
    let claim = request("GET /").header("content-type", "application/grpc");
    assert_eq!(refusal(api(Rule::new(1, "1m")), claim).await.status, 429);
}

#[tokio::test]
async fn an_empty_buckets_ietf_wait_is_until_its_next_token() {
    let app =
        Site::default().app(api(Rule::token_bucket(3, "1h").cost(3)).headers([HeaderStyle::Ietf]));
    assert_eq!(send(&app, request("/")).await.header("ratelimit"), r#""api";r=0;t=1200"#);
}

#[tokio::test]
async fn the_ietf_time_after_an_impossible_cost_is_until_the_reset() {
    let rule = Rule::new(5, "1m").cost_with(|request| request.uri.path()[1..].parse().unwrap());
    let app = Site::default().app(api(rule).headers([HeaderStyle::Ietf]));
    for (spend, standing) in [("/3", r#""api";r=2;t=60"#), ("/2", r#""api";r=0;t=60"#)] {
        send(&app, request(spend)).await;
        assert_eq!(send(&app, request("/9")).await.header("ratelimit"), standing);
    }
}

#[tokio::test]
async fn both_ietf_lists_name_every_rule_that_applied_with_the_tightest_first() {
    for (style, left, until) in
        [(HeaderStyle::Ietf, "r", "t"), (HeaderStyle::IetfDraft12, "a", "w")]
    {
        let site = Site::default();
        let rules = Rules::builder()
            .rule("monthly", Rule::fixed_window(900, "30d"))
            .rule("trial", Rule::new(1, "1m").shadow())
            .rule("burst", Rule::fixed_window(1, "10s").route("/"))
            .rule("exports", Rule::fixed_window(5, "1h").manual());
        let limiter = site.limiter(rules.headers([style]));
        let exports = get("ok").layer(limiter.layer("exports").unwrap());
        let app = Router::new().route("/", get("ok")).route("/export", exports);
        let app = app.layer(RateLimitLayer::new(limiter));
        for status in [200, 429] {
            let reply = send(&app, request("/")).await;
            let standing =
                format!(r#""burst";{left}=0;{until}=10, "monthly";{left}=899;{until}=2592000"#);
            assert_eq!((reply.status, reply.header("ratelimit")), (status, &*standing));
            assert_eq!(
                reply.header("ratelimit-policy"),
                r#""burst";q=1;w=10, "monthly";q=900;w=2592000"#
            );
        }
        let nested = send(&app, request("/export")).await;
        assert_eq!(
            nested.header("ratelimit-policy"),
            r#""exports";q=5;w=3600, "monthly";q=900;w=2592000"#
        );
        let list: sfv::List = sfv::Parser::new(nested.header("ratelimit")).parse().unwrap();
        assert_eq!(list.len(), 2);
    }
    let both = "http.headers = ['ietf', 'ietf-draft-12']\nrules.api = { limit = 1, window = '1m' }";
    assert!(Rules::from_toml(both).unwrap_err().to_string().contains("two meanings"));
}

#[tokio::test]
async fn an_upstreams_grpc_refusal_keeps_its_headers() {
    let relay = async |axum::extract::Path(code): axum::extract::Path<String>| {
        let headers = [("content-type", "application/grpc"), ("x-ratelimit-remaining", "0")];
        (headers, [("grpc-status", code)])
    };
    let layer = RateLimitLayer::new(Site::default().limiter(api(Rule::fixed_window(100, "1m"))));
    let app = Router::new().route("/{code}", get(relay)).layer(layer);
    for (code, remaining) in [(0, "99"), (5, "98"), (7, "0"), (8, "0"), (14, "0")] {
        let reply = send(&app, request(&format!("/{code}"))).await;
        assert_eq!(reply.header("x-ratelimit-remaining"), remaining, "{code}");
    }
}

#[tokio::test]
async fn an_upstreams_refusal_keeps_its_headers() {
    let relay = async |axum::extract::Path(status): axum::extract::Path<u16>| {
        let headers = [("x-ratelimit-limit", "10"), ("x-ratelimit-remaining", "0")];
        (http::StatusCode::from_u16(status).unwrap(), headers)
    };
    let layer = || RateLimitLayer::new(Site::default().limiter(api(Rule::fixed_window(100, "1m"))));
    let app = Router::new().route("/{status}", get(relay)).layer(layer());
    for app in [app.clone(), app.layer(layer())] {
        for line in ["/429", "/403", "/503"] {
            assert_eq!(send(&app, request(line)).await.limit_remaining_reset(), ["10", "0", ""]);
        }
        assert_eq!(send(&app, request("/200")).await.header("x-ratelimit-limit"), "100");
    }
}

#[tokio::test]
async fn a_connect_client_reads_resource_exhausted() {
    let rules = || api(Rule::new(1, "1m").message(AWKWARD));
    let error = json!({ "code": "resource_exhausted", "message": AWKWARD });
    let posted = |content_type| request("POST /a.B/C").header("content-type", content_type);
    for unary in [
        posted("application/json").header("connect-protocol-version", "1"),
        posted("application/proto"),
        request("/a.B/C?connect=v1&encoding=json&message=%7B%7D"),
    ] {
        let reply = refusal(rules(), unary).await;
        assert_eq!(
            (reply.status, reply.header("retry-after"), reply.json()),
            (429, "48", error.clone())
        );
    }

    let stream =
        refusal(api(Rule::new(1, "1m").message("Wait.")), posted("application/connect+proto"))
            .await;
    assert_eq!((stream.status, stream.header("content-type")), (200, "application/connect+proto"));
    let (envelope, message) = stream.body.as_bytes().split_at(5);
    assert_eq!(envelope, [2, 0, 0, 0, message.len() as u8]);
    let end = json!({ "error": { "code": "resource_exhausted", "message": "Wait." } });
    assert_eq!(serde_json::from_slice::<serde_json::Value>(message).unwrap(), end);
}

#[tokio::test]
async fn a_script_on_another_origin_can_read_a_grpc_web_status() {
    let call = request("POST /").header("content-type", "application/grpc-web+proto");
    let reply =
        refusal(api(Rule::new(1, "1m")), call.header("origin", "https://shop.example")).await;
    let exposed = Vec::from_iter(reply.header("access-control-expose-headers").split(", "));
    assert_eq!(reply.header("grpc-status"), "8");
    assert!(exposed.contains(&"grpc-status") && exposed.contains(&"grpc-message"));
}

#[tokio::test]
async fn a_refusal_carries_its_decision_and_a_custom_body_can_read_the_message() {
    let render = |error: &Error| error.message().unwrap().into_owned();
    let body = BodyStyle::custom(HeaderValue::from_static("text/plain"), render);
    let app = Site::default().app(api(Rule::new(0, "1m").message("Closed.")).body(body));
    let response = app.clone().oneshot(request("/").body(String::new()).unwrap()).await.unwrap();
    assert_eq!(response.extensions().get::<Decision>().unwrap().rule(), "api");
    assert_eq!(send(&app, request("/")).await.body, "Closed.");
}
