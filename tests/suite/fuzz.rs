//! Seeded fuzzing of the parsers. `FUZZ_ROUNDS` and `FUZZ_SEED` give a longer or another run.

use std::time::Duration;

use axum::{Router, routing::any};
use fastrand::Rng;
use http::{HeaderValue, Response};
use tidegate::{
    ClientIp, KeyBy, Limiter, Quota, RateLimitLayer, Rule, Rules, pacing::PacingLayer,
    store::Record,
};
use tower::{Layer, ServiceExt};

use crate::support::{PausedClock, Site, api, from, request, send};

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// Texts glued together from up to `most` pieces, with a stray byte now and then.
fn texts(pieces: &'static [&str], most: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut rng = Rng::with_seed(setting("FUZZ_SEED", 1));
    (0..setting("FUZZ_ROUNDS", 3_000)).map(move |_| {
        let piece = |_| {
            if rng.u8(..30) == 0 {
                vec![rng.u8(..)]
            } else {
                pieces[rng.usize(..pieces.len())].into()
            }
        };
        (0..most)
            .flat_map(piece)
            .collect::<Vec<_>>()
            .into_iter()
            .take(rng.usize(..12 * most))
            .collect()
    })
}

fn lossy(bytes: Vec<u8>) -> String {
    String::from_utf8_lossy(&bytes).into()
}

#[tokio::test]
async fn nothing_that_a_client_writes_changes_the_address_that_its_proxy_appends() {
    const PIECES: &[&str] = &[
        "for=", "For=", "\"", "\\", ",", ";", " ", "[", "]", ":", "_", "80", "1.2.3.4", "10.0.0.2",
        "::1", "::ffff:", "é",
    ];
    for (header, appended) in [
        ("x-forwarded-for", ", 198.51.100.7"),
        ("forwarded", ", for=\"198.51.100.7:1\";by=a"),
        ("cloudfront-viewer-address", ",198.51.100.7:1"),
    ] {
        let rule = Rule::new(u32::MAX, "1h").key(KeyBy::ip().and(KeyBy::header(header)));
        let rules =
            api(rule).trusted_proxies(["10.0.0.0/8"]).client_ip_header(header).build().unwrap();
        let app = Router::new()
            .fallback(async |ClientIp(client): ClientIp| client.to_string())
            .layer(RateLimitLayer::new(rules));
        for text in texts(PIECES, 8) {
            let Ok(alone) = HeaderValue::from_bytes(&text) else { continue };
            assert_eq!(send(&app, from("10.0.0.1").header(header, alone)).await.status, 200);
            let line = [&text, appended.as_bytes()].concat();
            assert_eq!(
                send(&app, from("10.0.0.1").header(header, line)).await.body,
                "198.51.100.7",
                "{}",
                lossy(text)
            );
        }
    }
}

#[tokio::test]
async fn whatever_path_axum_routes_to_a_handler_is_counted_by_that_routes_rule() {
    const PIECES: &[&str] =
        &["/", "/", "/", "/a", "/b", "/v", "a", ".", "..", "%2F", "%2e", "%61", "%"];
    let patterns = ["/", "/a", "/a/", "/{x}/b", "/v{x}", "/b/{*rest}"];
    let (mut inner, mut rules) = (Router::new(), Rules::builder());
    for pattern in patterns {
        let is_counted = async move |receipts: tidegate::Receipts| {
            format!("{} {pattern}", receipts.take(pattern).is_some())
        };
        inner = inner.route(pattern, any(is_counted));
        rules = rules.rule(pattern, Rule::new(u32::MAX, "1h").route(format!("/a{pattern}")));
    }
    let app =
        Router::new().nest_service("/a", inner).layer(RateLimitLayer::new(rules.build().unwrap()));
    let mut routed = 0;
    for text in texts(PIECES, 3).chain(texts(PIECES, 5)) {
        let Ok(uri) = http::Uri::try_from([b"/a", &text[..]].concat()) else { continue };
        let reply = send(&app, request("/").uri(&uri)).await;
        assert!(
            reply.status == 404 || reply.body.starts_with("true"),
            "{uri} reached {}",
            reply.body
        );
        routed += u32::from(reply.status == 200);
    }
    assert!(routed > 300, "only {routed} paths were routed");
}

/// A path that a valid `pattern` stands for, with `z` for each parameter and wildcard.
fn path_for(pattern: &str) -> String {
    let (mut chars, mut path) = (pattern.trim().chars().peekable(), String::new());
    while let Some(c) = chars.next() {
        let is_escaped_brace = matches!(c, '{' | '}') && chars.next_if_eq(&c).is_some();
        match c {
            '{' if !is_escaped_brace => path.extend(chars.find(|&c| c == '}').and(Some('z'))),
            '*' => path.push('z'),
            '/' | '%' | '0'..='9' | 'a'..='z' | 'A'..='Z' => path.push(c),
            _ => path.extend(c.to_string().bytes().map(|byte| format!("%{byte:02X}"))),
        }
    }
    path
}

#[tokio::test]
async fn any_pattern_is_refused_or_matches_a_path_of_its_shape() {
    const PIECES: &[&str] =
        &["/", "/", "{", "}", "{a}", "{*a}", "*", ":", "a", "é", "%", " ", "GET "];
    let mut accepted = 0;
    for text in texts(PIECES, 4).map(lossy) {
        let pattern = format!("/{text}");
        let rules = api(Rule::new(9, "1m").route(&pattern).exempt_route(format!("/x{pattern}")));
        if let Err(error) = rules.clone().build() {
            assert!(error.field().ends_with("routes"), "{pattern:?}: {error}");
            continue;
        }
        let (app, path) = (Site::default().app(rules), path_for(&pattern));
        let reply = send(&app, request(&path)).await;
        assert_eq!(reply.header("x-ratelimit-remaining"), "8", "{pattern:?} on {path}");
        assert_eq!(send(&app, request("/a//a/%2f")).await.status, 200);
        accepted += 1;
    }
    assert!(accepted > 100, "only {accepted} patterns were accepted");
}

#[test]
fn any_window_is_refused_or_in_range() {
    const PIECES: &[&str] = &[
        "1",
        "0",
        "999999999",
        "18446744073709551615",
        ".",
        " ",
        "-",
        "s",
        "ms",
        "ns",
        "µs",
        "m",
        "M",
        "h",
        "d",
        "w",
        "İ",
    ];
    let (range, mut accepted) = (Duration::from_millis(1)..=Duration::from_secs(366 * 86_400), 0);
    for text in texts(PIECES, 2).chain(texts(PIECES, 4)).chain(texts(PIECES, 8)).map(lossy) {
        match Quota::new(1, &text) {
            Ok(quota) => {
                assert!(range.contains(&quota.window()), "{text}");
                accepted += 1;
            }
            Err(error) => assert_eq!(error.field(), "window", "{text}"),
        }
    }
    assert!(accepted > 20, "only {accepted} windows were accepted");
}

#[tokio::test]
async fn any_rules_file_gives_its_limit_or_an_error_in_one_of_its_fields() {
    const PIECES: &[&str] = &[
        "\nlimit = ",
        "\nwindow = ",
        "\nkey = ",
        "\nroutes = ",
        "\nburst = ",
        "\ncost = ",
        "\nrefund_statuses = ",
        "\n[http]",
        "\n[rules.b]",
        "\ntrusted_proxies = ",
        "4294967295",
        "0",
        "-1",
        "nan",
        "'1m'",
        "'255xx'",
        "'header:'",
        "'::ffff:0:0/95'",
        "['/{']",
        "[[]]",
        "{}",
        "1979-05-27",
    ];
    let (mut accepted, mut faulted) = (0, 0);
    for text in texts(PIECES, 2).chain(texts(PIECES, 4)).map(lossy) {
        for start in ["[rules.a]\nlimit = 1\nwindow = '1s'\nalgorithm = 'gcra'", "[rules.a]", ""] {
            let file = format!("{start}{text}");
            match (Rules::from_toml(&file), file.parse::<toml::Table>()) {
                (Ok(rules), Ok(table)) => {
                    let burst = table["rules"]["a"].get("burst").and_then(toml::Value::as_integer);
                    let decision = Limiter::new(rules).peek("a", ()).await.unwrap();
                    assert_eq!(i64::from(decision.limit()), 1 + burst.unwrap_or(0), "{file}");
                    accepted += 1;
                }
                (Err(error), Ok(_)) => {
                    let is_missing = error.to_string().contains("is missing");
                    let is_empty = error.field() == "rules";
                    assert!(
                        is_empty || file.contains(error.field()) || is_missing,
                        "{file}: {error}"
                    );
                    assert!(error.rule().is_none_or(|rule| file.contains(rule)), "{file}: {error}");
                    faulted += 1;
                }
                (read, Err(_)) => assert_eq!(read.unwrap_err().field(), "rules file", "{file}"),
            }
        }
    }
    assert!(accepted > 100 && faulted > 100, "{accepted} accepted, {faulted} faulted");
}

#[test]
fn any_stored_bytes_are_refused_or_can_be_charged() {
    const WORDS: &[&str] = &[
        "\0\0\0\0\0\0\0\0",
        "\x7f\x7f\x7f\x7f\x7f\x7f\x1f\0",
        "\x01\0\0\0\0\0\0\0",
        "\x7f\x7f\x7f\x7f\0\0\0\0",
        "\0\0\0\0\x01\0\0\0",
    ];
    let mut read = 0;
    for text in texts(WORDS, 5) {
        let Ok(record) = Record::from_bytes(&[&[1], &text[..]].concat()) else { continue };
        assert_eq!(record.to_bytes()[1..], text);
        read += 1;
        for algorithm in tidegate::Algorithm::ALL {
            use tidegate::store::{Ask, Op};
            let ask = Ask::new(Quota::of(algorithm, 3, "366d").unwrap(), 1);
            let run = |op, now| {
                let mut after = record.clone();
                let outcome = after.apply_one(op, &ask, true, now).outcome(&ask.quota, 1);
                assert_eq!(Record::from_bytes(&after.to_bytes()).ok().as_ref(), Some(&after));
                (outcome, after)
            };
            let ((before, _), (charged, after)) = (run(Op::Peek, 5), run(Op::Charge, 5));
            match charged.retry_after() {
                None => assert_eq!(charged.remaining() + 1, before.remaining(), "{record:?}"),
                Some(wait) => {
                    let (retried, _) = run(Op::Peek, 5 + wait.as_micros() as u64);
                    assert!(after == record && retried.is_allowed(), "{algorithm}: {record:?}");
                }
            }
            let [refunded, raised] =
                [2, 0].map(|charged| run(Op::Settle { charged, stamp: 1 }, 5).0.remaining());
            assert!(raised <= before.remaining() && before.remaining() <= refunded, "{record:?}");
        }
    }
    assert!(read > 100);
}

#[tokio::test(start_paused = true)]
async fn any_rate_limit_header_leaves_the_pacers_waits_bounded() {
    const PIECES: &[&str] = &[
        "0",
        "9",
        "1e308",
        "99999999999999999999",
        "-",
        ".",
        "inf",
        "\"a\"",
        ";r=",
        ";t=",
        ",",
        "Fri, 31 Dec 9999 23:59:59 GMT",
    ];
    for text in texts(PIECES, 3) {
        let Ok(value) = HeaderValue::from_bytes(&text) else { continue };
        let name = ["retry-after", "ratelimit", "x-ratelimit-reset", "date"][text.len() % 4];
        let reply = move |_| {
            std::future::ready(
                Response::builder()
                    .status(429)
                    .header("x-ratelimit-remaining", 0)
                    .header(name, &value)
                    .body(()),
            )
        };
        let clock = PausedClock::start();
        let client = PacingLayer::new().clock(clock).max_tries(2).layer(tower::service_fn(reply));
        assert_eq!(client.oneshot(http::Request::new(())).await.unwrap().status(), 429);
        assert!(clock.millis() <= 90_001);
    }
}
