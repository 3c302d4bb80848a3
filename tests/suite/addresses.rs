//! Who a request is from.

use std::net::SocketAddr;

use axum::{Router, extract::connect_info::MockConnectInfo, routing::get};
use http::Request;
use tidegate::{ClientIp, KeyBy, Limiter, MemoryStore, RateLimitLayer, Rule, RulesBuilder};

use crate::support::{Log, Site, api, behind, from, request, send, statuses};

fn echo(rules: RulesBuilder) -> Router {
    let echo = async |ClientIp(address): ClientIp| address.to_string();
    Router::new().fallback(echo).layer(RateLimitLayer::new(rules.build().unwrap()))
}

/// What a trusted proxy at 10.0.0.1 is taken to say with these header lines.
async fn assert_clients(header: &str, cases: &[(&[&str], &str)]) {
    let app = echo(
        api(Rule::new(1_000, "1m"))
            .trusted_proxies(["10.0.0.0/8", "fd00::/8"])
            .client_ip_header(header),
    );
    for (lines, client) in cases {
        let request = lines
            .iter()
            .fold(from("10.0.0.1"), |request, line| request.header(header, line.as_bytes()));
        assert_eq!(send(&app, request).await.body, *client, "{lines:?}");
    }
}

#[tokio::test]
async fn a_forwarding_header_from_anyone_else_is_ignored_with_one_warning() {
    let log = Log::capture();
    for (sender, warnings) in [("192.0.2.1", 0), ("10.0.0.1", 1)] {
        let store = MemoryStore::new();
        let limiter =
            Limiter::builder(api(Rule::new(2, "1m")).build().unwrap()).store(store.clone()).build();
        let requests = ["1.1.1.1", "2.2.2.2", "3.3.3.3"]
            .map(|claim| from(sender).header("x-forwarded-for", claim));
        assert_eq!(
            statuses(&behind(RateLimitLayer::new(limiter)), requests).await,
            [200, 200, 429]
        );
        assert_eq!((store.key_count(), log.count("`trusted_proxies`")), (1, warnings));
    }
}

#[tokio::test]
async fn mapped_addresses_are_unwrapped_and_ipv6_is_grouped() {
    let app = Site::default().app(api(Rule::new(1, "1m")));
    assert_eq!(
        statuses(&app, ["::ffff:192.0.2.1", "::ffff:192.0.2.2", "192.0.2.1"].map(from)).await,
        [200, 200, 429]
    );
    let subscribers =
        ["2001:db8:0:100::1", "2001:db8:0:1ff::2", "2001:db8:0:200::1", "2001:db8::192.0.2.1"];
    assert_eq!(statuses(&app, subscribers.map(from)).await, [200, 429, 200, 200]);

    let app = Site::default().app(api(Rule::new(5, "1m")));
    let statuses = statuses(&app, (0..100).map(|host| from(&format!("2001:db8::{host}")))).await;
    assert_eq!(statuses.iter().filter(|&&status| status == 200).count(), 5);
}

#[tokio::test]
async fn no_address_is_a_500_that_names_the_fix() {
    let (log, fix) = (Log::capture(), "into_make_service_with_connect_info");
    let app = Site::default().app(api(Rule::new(5, "1m")));
    for _ in 0..3 {
        let reply = send(&app, Request::get("/").header("x-forwarded-for", "1.1.1.1")).await;
        assert!(reply.status == 500 && reply.body.contains(fix), "{reply:?}");
    }
    assert_eq!(log.count(fix), 1);

    for needs_none in [
        Rule::new(5, "1m").key(KeyBy::global()),
        Rule::new(5, "1m").shadow(),
        Rule::new(5, "1m").route("/a"),
    ] {
        assert_eq!(
            send(&Site::default().app(api(needs_none)), Request::get("/")).await.status,
            200
        );
    }
    let mocked = app.layer(MockConnectInfo(SocketAddr::from(([192, 0, 2, 1], 80))));
    assert_eq!(send(&mocked, Request::get("/")).await.status, 200);
}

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
async fn a_reset_by_address_reaches_what_the_layer_charged() {
    let layer = RateLimitLayer::new(api(Rule::new(1, "1m")).build().unwrap());
    let app = behind(layer.clone());
    assert_eq!(
        statuses(&app, [from("2001:db8::1"), from("2001:db8::2"), request("/")]).await,
        [200, 429, 200]
    );
    assert!(
        layer
            .limiter()
            .reset("api", "2001:db8::3".parse::<std::net::IpAddr>().unwrap())
            .await
            .unwrap()
    );
    assert_eq!(statuses(&app, [from("2001:db8::1"), request("/")]).await, [200, 429]);
}
