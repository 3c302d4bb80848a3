//! The client that a trusted proxy or a platform names.

use axum::{Router, routing::get};
use http::Request;
use tidegate::{ClientIp, KeyBy, RateLimitLayer, Rule};

use super::{Headers, assert_clients, echo, sent};
use crate::{
    alone::is_alone_with,
    support::{Log, Site, api, from, send, statuses},
};

#[tokio::test]
async fn x_forwarded_for_is_read_from_the_right() {
    assert_clients(
        "X-Forwarded-For",
        &[
            (&[], "10.0.0.1"),
            (&["6.6.6.6, 198.51.100.7"], "198.51.100.7"),
            (&["6.6.6.6,198.51.100.7 ,\t10.0.0.2, fd00::1"], "198.51.100.7"),
            (&["6.6.6.6", "198.51.100.7, 10.0.0.3", "10.0.0.2"], "198.51.100.7"),
            (&["198.51.100.7:5050"], "198.51.100.7"),
            (&["[2001:db8::9]:5050"], "2001:db8::9"),
            (&["::ffff:c633:6407, ::ffff:10.0.0.2"], "198.51.100.7"),
            (&["\"größe, 198.51.100.7"], "198.51.100.7"),
            (&["6.6.6.6, unknown, 10.0.0.2"], "10.0.0.2"),
            (&["6.6.6.6, 198.51.100.7:port"], "10.0.0.1"),
            (&["6.6.6.6,"], "10.0.0.1"),
            (&["10.0.0.3, 10.0.0.2"], "10.0.0.3"),
        ],
    )
    .await;
}

#[tokio::test]
async fn forwarded_is_read_from_the_right() {
    assert_clients(
        "forwarded",
        &[
            (&["for=6.6.6.6, for=198.51.100.7;proto=https"], "198.51.100.7"),
            (&[r#"For="[2001:db8::9]:5050", for=10.0.0.2"#], "2001:db8::9"),
            (&[r#";by=x;;for="198.51.100.7:_p1""#], "198.51.100.7"),
            (&["for=6.6.6.6, for=198.51.100.7,, for=10.0.0.2 ,", ""], "198.51.100.7"),
            (&[r#"for="198.51.100\.7""#], "198.51.100.7"),
            (&["for=2001:db8::9"], "2001:db8::9"),
            (&[r#"for=198.51.100.7;note="a, for=6.6.6.6;\"for=6.6.6.6""#], "198.51.100.7"),
            (&[r#"for=6.6.6.6;open=", for=198.51.100.7"#], "198.51.100.7"),
            (&["for=6.6.6.6, for=unknown"], "10.0.0.1"),
            (&["for=6.6.6.6, for=_edge1, for=10.0.0.2"], "10.0.0.2"),
            (&["for=6.6.6.6, proto=https"], "10.0.0.1"),
            (&["for=6.6.6.6;for=198.51.100.7"], "10.0.0.1"),
        ],
    )
    .await;
}

#[tokio::test]
async fn a_single_address_header_is_the_proxys_last_word() {
    assert_clients(
        "cf-connecting-ip",
        &[(&["6.6.6.6", "10.0.0.9"], "10.0.0.9"), (&["2001:db8::9"], "2001:db8::9")],
    )
    .await;
    let cloudfront: &[(&[&str], &str)] =
        &[(&["2001:db8::9:443"], "2001:db8::9"), (&["198.51.100.7:443"], "198.51.100.7")];
    assert_clients("cloudfront-viewer-address", cloudfront).await;
}

#[tokio::test]
async fn the_platform_is_trusted_only_where_there_is_no_peer() {
    let app = echo(api(Rule::new(9, "1m")).trusted_proxies(["platform"]));
    let claim = |request: http::request::Builder| {
        request.header("x-forwarded-for", "6.6.6.6, 198.51.100.7")
    };
    assert_eq!(send(&app, claim(Request::get("/"))).await.body, "198.51.100.7");
    assert_eq!(send(&app, claim(from("192.0.2.1"))).await.body, "192.0.2.1");
    assert_eq!(send(&app, Request::get("/")).await.status, 500);
}

#[tokio::test]
async fn a_lambda_function_urls_caller_cannot_choose_its_address() {
    let app = echo(api(Rule::new(9, "1m")).trusted_proxies(["platform"]));
    let request = Request::get("https://abc.lambda-url.eu-west-1.on.aws/");
    let reply = send(&app, request.header("x-forwarded-for", "6.6.6.6")).await;
    assert!(reply.status == 500 && reply.body.contains("request context"), "{reply:?}");
}

#[tokio::test]
async fn a_platform_that_announces_itself_is_believed_from_a_private_or_absent_peer() {
    let environments: [&[_]; 5] = [
        &[("FLY_APP_NAME", "shop"), ("BELIEVED", "fly-client-ip")],
        &[("RAILWAY_ENVIRONMENT_ID", "7"), ("BELIEVED", "x-real-ip")],
        &[("VERCEL", "1"), ("BELIEVED", "x-real-ip")],
        &[("FLY_APP_NAME", "shop"), ("VERCEL", "1")],
        &[("DYNO", "web.1"), ("RENDER", "true"), ("AWS_LAMBDA_FUNCTION_NAME", "shop")],
    ];
    if !is_alone_with("a_platform_that_announces_itself", environments) {
        return;
    }
    let header = std::env::var("BELIEVED").unwrap_or_default();
    let claim = |request: http::request::Builder| {
        ["fly-client-ip", "x-real-ip", "x-forwarded-for"].iter().fold(request, |request, &name| {
            request.header(name, if name == header { "198.51.100.7" } else { "6.6.6.6" })
        })
    };
    let (log, rules) = (Log::capture(), api(Rule::new(9, "1m")));
    let app = echo(rules.clone());
    let private = send(&app, claim(from("172.16.0.2"))).await;
    let absent = send(&app, claim(Request::get("/"))).await;
    if header.is_empty() {
        assert_eq!((&*private.body, absent.status), ("172.16.0.2", 500));
        let is_lambda = std::env::var("AWS_LAMBDA_FUNCTION_NAME").is_ok();
        return assert_eq!(absent.body.contains("platform"), !is_lambda);
    }
    assert_eq!([private.body, absent.body], ["198.51.100.7"; 2]);
    assert_eq!(log.count(&format!("is read from {header}")), 1);
    assert_eq!(send(&app, claim(from("192.0.2.1"))).await.body, "192.0.2.1");
    assert_eq!(send(&app, from("172.16.0.2")).await.body, "172.16.0.2");
    // Railway's proxies are anywhere in 100.0.0.0/8, most of which is public.
    let is_railway = std::env::var("RAILWAY_ENVIRONMENT_ID").is_ok();
    for peer in ["100.12.0.2", "::ffff:100.12.0.2"] {
        let client = if is_railway { "198.51.100.7" } else { "100.12.0.2" };
        assert_eq!(send(&app, claim(from(peer))).await.body, client);
    }
    assert_eq!(send(&app, claim(from("101.0.0.1"))).await.body, "101.0.0.1");
    let turned_off = echo(rules.trusted_proxies([""; 0]));
    assert_eq!(send(&turned_off, claim(from("172.16.0.2"))).await.body, "172.16.0.2");
}

#[tokio::test]
async fn a_layer_on_one_route_sees_the_client_that_the_outer_layer_found() {
    let limiter = Site::default()
        .limiter(api(Rule::new(9, "1m")).rule("uploads", Rule::new(1, "1m").manual()));
    let outer =
        RateLimitLayer::new(limiter.clone()).trusted_proxies(["::ffff:10.0.0.0/104"]).unwrap();
    let app =
        Router::new().route("/", get("ok").layer(limiter.layer("uploads").unwrap())).layer(outer);
    let requests = ["1.1.1.1", "2.2.2.2", "1.1.1.1"]
        .map(|client| from("10.0.0.1").header("x-forwarded-for", client));
    assert_eq!(statuses(&app, requests).await, [200, 200, 429]);
}

#[tokio::test]
async fn a_layers_own_proxies_follow_a_reloaded_header_and_stay_safe() {
    let rules = |header| api(Rule::new(9, "1m")).client_ip_header(header).build().unwrap();
    let layer = RateLimitLayer::new(rules("x-real-ip")).trusted_proxies(["0.0.0.0/0"]).unwrap();
    let app = Router::new().fallback(async |ClientIp(address): ClientIp| address.to_string());
    let app = app.layer(layer.clone());
    let headers: Headers = &[("x-real-ip", "192.0.2.1"), ("x-forwarded-for", "6.6.6.6, 192.0.2.2")];
    assert_eq!(send(&app, sent("10.0.0.1", headers)).await.body, "192.0.2.1");
    layer.limiter().reload(rules("x-forwarded-for")).unwrap();
    assert_eq!(send(&app, sent("10.0.0.1", headers)).await.body, "192.0.2.2");
}

#[tokio::test]
async fn every_kind_of_closure_reads_the_address_behind_the_proxy() {
    fn is_office(request: &http::request::Parts) -> bool {
        request.extensions.get() == Some(&ClientIp([198, 51, 100, 7].into()))
    }
    let rule = || Rule::new(2, "1m");
    for (rule, remaining) in [
        (rule().cost_with(|request| 1 + u32::from(is_office(request))), "0"),
        (
            rule()
                .plan(|request| tidegate::Quota::per_minute(9).ok().filter(|_| is_office(request))),
            "8",
        ),
        (rule().exempt_when(is_office), ""),
        (rule().key(KeyBy::with(|request| is_office(request).then_some("office")).required()), "1"),
    ] {
        let app = Site::default().app(api(rule).trusted_proxies(["10.0.0.1"]));
        let reply = send(&app, from("10.0.0.1").header("x-forwarded-for", "198.51.100.7")).await;
        assert_eq!((reply.status, reply.header("x-ratelimit-remaining")), (200, remaining));
    }
}
