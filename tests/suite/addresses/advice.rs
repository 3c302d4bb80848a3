//! What the log and the 500 say when the settings cannot find the client.

use std::net::SocketAddr;

use axum::extract::connect_info::MockConnectInfo;
use http::Request;
use tidegate::{KeyBy, Limiter, MemoryStore, RateLimitLayer, Rule};

use super::{Headers, sent};
use crate::support::{Log, Site, api, behind, from, metric_values, request, send, statuses};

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
async fn a_forwarding_header_from_anyone_else_is_ignored_and_a_private_peers_is_warned_of() {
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
        assert_eq!((store.key_count(), log.count("WARN")), (1, warnings));
    }
}

#[tokio::test]
async fn a_refused_private_peer_is_warned_of_once_unless_there_is_said_to_be_no_proxy() {
    let rules = || api(Rule::new(1, "1h"));
    for (rules, warnings) in [(rules(), 1), (rules().trusted_proxies([""; 0]), 0)] {
        let (log, app) = (Log::capture(), Site::default().app(rules));
        assert_eq!(statuses(&app, ["172.17.0.1"; 3].map(from)).await, [200, 429, 429]);
        assert_eq!((log.count("WARN"), log.count("ERROR")), (warnings, 0));
    }
}

#[tokio::test]
async fn refusals_under_a_proxys_address_keep_logging_the_setting_that_fixes_them() {
    let recorder = metrics_util::debugging::DebuggingRecorder::new();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let cases: [(&str, Headers, &str); 7] = [
        ("10.0.0.1", &[("x-real-ip", "198.51.100.7")], r#"set `client_ip_header = "x-real-ip"`"#),
        ("10.0.0.1", &[], "put the client's address in x-forwarded-for"),
        (
            "10.0.0.1",
            &[("x-forwarded-for", "unknown")],
            "put the client's address in x-forwarded-for",
        ),
        (
            "203.0.113.9",
            &[("x-forwarded-for", "198.51.100.7")],
            r#"`trusted_proxies = ["203.0.113.9"]`"#,
        ),
        (
            "10.9.9.9",
            &[("forwarded", "for=198.51.100.7")],
            r#"and set `client_ip_header = "forwarded"`"#,
        ),
        // Google's load balancer appends its own address.
        (
            "35.191.0.1",
            &[("x-forwarded-for", "198.51.100.7,203.0.113.9")],
            r#"`trusted_proxies = ["203.0.113.9"]`"#,
        ),
        (
            "10.0.0.1",
            &[("x-forwarded-for", "203.0.113.9"), ("cf-connecting-ip", "198.51.100.7")],
            r#""cf-connecting-ip""#,
        ),
    ];
    let rules = || api(Rule::new(1, "1h")).trusted_proxies(["10.0.0.1", "35.191.0.0/16"]);
    for (peer, headers, fix) in cases {
        let (log, site) = (Log::capture(), Site::default());
        let app = site.app(rules());
        assert_eq!(statuses(&app, [peer; 3].map(|it| sent(it, headers))).await, [200, 429, 429]);
        site.at(60.0);
        send(&app, sent(peer, headers)).await;
        assert_eq!((log.count("ERROR"), log.count(fix)), (2, 2), "{}", log.text());
    }

    let (log, app) = (Log::capture(), Site::default().app(rules()));
    let correct: Headers = &[("x-forwarded-for", "198.51.100.7"), ("x-real-ip", "198.51.100.7")];
    let requests =
        [sent("10.0.0.1", correct), sent("10.0.0.1", correct), request("/"), request("/")];
    assert_eq!(statuses(&app, requests).await, [200, 429, 200, 429]);
    assert_eq!(log.count("ERROR") + log.count("WARN"), 0);

    assert_eq!(metric_values(&recorder)["tidegate_proxy_refusals_total api"], 21);
}
