//! The client's address, and how addresses are grouped into keys.

mod advice;
mod forwarded;
mod relayed;

use std::net::IpAddr;

use axum::Router;
use tidegate::{ClientIp, KeyBy, RateLimitLayer, Rule, RulesBuilder};

use crate::support::{Site, api, behind, from, request, send, statuses};

on_each_store!(the_layer_and_direct_calls_group_ipv6_by_one_prefix);

/// An app that answers with the client's address.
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

type Headers = &'static [(&'static str, &'static str)];

/// A request from `peer` with these headers.
fn sent(peer: &str, headers: Headers) -> http::request::Builder {
    headers.iter().fold(from(peer), |request, (name, value)| request.header(*name, *value))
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

#[tokio::test]
async fn clients_behind_nat64_are_their_ipv4_addresses() {
    let app = Site::default().app(api(Rule::new(1, "1m")));
    let well_known = ["64:ff9b::192.0.2.1", "64:ff9b::198.51.100.2", "198.51.100.2"];
    assert_eq!(statuses(&app, well_known.map(from)).await, [200, 200, 429]);
    let local = ["64:ff9b:1::192.0.2.1", "64:ff9b:1::198.51.100.2", "64:ff9b:1::192.0.2.1"];
    assert_eq!(statuses(&app, local.map(from)).await, [200, 200, 429]);
    assert_clients("x-forwarded-for", &[(&["64:ff9b::c000:201"], "192.0.2.1")]).await;
}

async fn the_layer_and_direct_calls_group_ipv6_by_one_prefix(site: Site) {
    let rule = || Rule::new(1, "1m");
    let from_file = |text: &str| {
        let text = format!("{text}\nrules.api.limit = 1\nrules.api.window = '1m'");
        tidegate::Rules::from_toml(&text).unwrap().into_builder()
    };
    let by_closure = KeyBy::with(|request| request.extensions.get::<ClientIp>().copied());
    let cases = [
        (api(rule()), "2001:db8:0:ff::1", "2001:db8:0:100::1"),
        (api(rule()).ipv6_prefix(64), "2001:db8::ffff:0:0:1", "2001:db8:0:1::1"),
        (api(rule().key(by_closure)).ipv6_prefix(61), "2001:db8:0:7::1", "2001:db8:0:8::1"),
        (
            api(rule().key(KeyBy::ip().v6_prefix(48))).ipv6_prefix(64),
            "2001:db8:0:ffff::",
            "2001:db8:1::",
        ),
        (from_file("http.ipv6_prefix = 128"), "2001:db8::1", "2001:db8::2"),
        (from_file("rules.api.key = 'ip:32'"), "2001:db8:ffff::", "2001:db9::1"),
    ];
    for (rules, same, other) in cases {
        let limiter = site.limiter(rules);
        let app = behind(RateLimitLayer::new(limiter.clone()));
        assert_eq!(statuses(&app, ["2001:db8::1", same, other].map(from)).await, [200, 429, 200]);
        let address: IpAddr = same.parse().unwrap();
        assert!(!limiter.check("api", address).await.unwrap().is_allowed(), "{same}");
        assert!(limiter.reset("api", address).await.unwrap());
        assert_eq!(statuses(&app, ["2001:db8::1", other].map(from)).await, [200, 429]);
    }
    assert_eq!(api(rule()).ipv6_prefix(0).build().unwrap_err().field(), "ipv6_prefix");
    assert_eq!(api(rule().key(KeyBy::ip().v6_prefix(129))).build().unwrap_err().field(), "key");
}

#[tokio::test]
async fn an_address_typed_into_a_form_resets_its_client_once_parsed() {
    let limiter = Site::default().limiter(api(Rule::new(1, "1m").block_for("1h")));
    let app = behind(RateLimitLayer::new(limiter.clone()));
    assert_eq!(statuses(&app, ["192.0.2.1"; 2].map(from)).await, [200, 429]);
    assert!(limiter.reset("api", " 192.0.2.1 ".trim().parse::<IpAddr>().unwrap()).await.unwrap());
    assert_eq!(send(&app, from("192.0.2.1")).await.status, 200);
}
