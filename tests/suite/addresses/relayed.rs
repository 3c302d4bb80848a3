//! A request that a proxy relays gets none of the privileges of the proxy's address.

use tidegate::{ClientIp, KeyBy, Rule, Terms};

use super::{Headers, sent};
use crate::support::{Site, api, from, send, statuses};

#[tokio::test]
async fn a_forwarded_request_never_gets_its_proxys_exemption() {
    let by_closure = Rule::new(9, "1m").exempt_when(|request| {
        request.extensions.get().is_some_and(|ClientIp(ip)| ip.to_string().starts_with("10."))
    });
    let cases: [(&str, Headers, bool); 10] = [
        ("10.0.0.1", &[("x-real-ip", "198.51.100.7")], false),
        ("10.0.0.1", &[("x-forwarded-proto", "https")], false),
        ("10.0.0.1", &[("x-forwarded-for", "198.51.100.7, 10.9.9.9")], false),
        ("10.0.0.1", &[("x-forwarded-for", "10.0.0.2"), ("x-real-ip", "198.51.100.7")], false),
        ("10.9.9.9", &[("x-forwarded-for", "198.51.100.7")], false),
        ("10.9.9.9", &[("forwarded", "for=unknown")], false),
        ("10.0.0.1", &[("x-forwarded-for", "10.9.9.9"), ("x-real-ip", "10.9.9.9")], true),
        ("10.0.0.1", &[("x-forwarded-for", "10.0.0.3, 10.0.0.2"), ("x-real-ip", "10.0.0.2")], true),
        ("10.0.0.1", &[], true),
        ("10.9.9.9", &[], true),
    ];
    for rule in [Rule::new(9, "1m").exempt_address("10.0.0.0/8"), by_closure] {
        let rule = rule.exempt_when(|request| request.headers.contains_key("x-admin"));
        let app = Site::default().app(api(rule).trusted_proxies(["10.0.0.0/24"]));
        for (peer, headers, is_exempt) in cases {
            let reply = send(&app, sent(peer, headers)).await;
            assert_eq!(
                reply.header("x-ratelimit-limit").is_empty(),
                is_exempt,
                "{peer} {headers:?}"
            );
            let admin = send(&app, sent(peer, headers).header("x-admin", "1")).await;
            assert_eq!(admin.header("x-ratelimit-limit"), "");
        }
    }
}

#[tokio::test]
async fn a_client_that_its_proxy_cannot_name_does_not_share_the_proxys_exemption() {
    let rule = Rule::new(1, "1m").exempt_address("10.0.0.0/8");
    let app = Site::default().app(api(rule).trusted_proxies(["10.0.0.0/8"]));
    let via = |client| from("10.0.0.1").header("x-forwarded-for", client);
    let requests = [via("unknown"), via("unknown"), via("10.0.0.7"), from("10.0.0.1")];
    assert_eq!(statuses(&app, requests).await, [200, 429, 200, 200]);
}

#[tokio::test]
async fn a_forwarding_header_costs_an_address_its_raise_and_lifts_no_ban() {
    for key in [KeyBy::ip(), KeyBy::header("x-api-key"), KeyBy::global()] {
        let rule =
            Rule::new(100, "1m").key(key).override_address("203.0.113.0/24", Terms::new().limit(0));
        let rule = rule.override_address("192.0.2.0/24", Terms::new().limit(500));
        let app = Site::default().app(api(rule));
        for (header, raised) in [("accept", "500"), ("via", "100"), ("x-forwarded-for", "100")] {
            let sent =
                |address| from(address).header("x-api-key", "k").header(header, "198.51.100.1");
            let banned = send(&app, sent("203.0.113.9")).await;
            assert_eq!((banned.status, banned.header("x-ratelimit-limit")), (429, "0"), "{header}");
            assert_eq!(send(&app, sent("192.0.2.9")).await.header("x-ratelimit-limit"), raised);
        }
    }
}

#[tokio::test]
async fn a_forwarding_header_lifts_no_override_that_only_cuts_the_burst() {
    for (rule, cut) in [
        (Rule::token_bucket(100, "1m"), Terms::new().capacity(2)),
        (Rule::gcra(100, "1m").burst(50), Terms::new().burst(1)),
        (Rule::fixed_window(120, "1m"), Terms::new().limit(2).window("1s")),
    ] {
        let app = Site::default().app(api(rule.override_address("203.0.113.0/24", cut)));
        let relayed = (0..3).map(|_| from("203.0.113.9").header("via", "1.1 proxy"));
        assert_eq!(statuses(&app, relayed).await, [200, 200, 429]);
    }
}
