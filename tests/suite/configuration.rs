//! Rules from configuration crates, from the environment and from computed values.

use std::{collections::HashMap, error::Error, time::Duration};

use config::{Config, Environment, File, FileFormat};
use figment::{Figment, providers::Serialized};
use serde::Deserialize;
use serde_json::json;
use tidegate::{Quota, Rules};

use crate::support::{Site, request, send, statuses};

#[derive(Deserialize)]
struct Settings {
    limits: Rules,
}

const VARIABLES: [(&str, &str); 9] = [
    ("HTTP__TRUSTED_PROXIES", "10.0.0.0/8, 192.0.2.1"),
    ("HTTP__HEADERS", "x-ratelimit,ietf"),
    ("RULES__API__LIMIT", "2"),
    ("RULES__API__SHADOW", "false"),
    ("RULES__API__ROUTES", "/a,GET /tile/1,2, POST /b"),
    ("RULES__API__EXEMPT_ADDRESSES", ""),
    ("RULES__API__REFUND_STATUSES__0", "304"),
    ("RULES__API__REFUND_STATUSES__1", "5xx"),
    ("RULES__API__MAX_KEYS", "10_000"),
];

async fn assert_follows_the_variables(settings: Settings) {
    let app = Site::default().app(settings.limits.into_builder());
    let lines = ["/a", "/tile/1,2", "/b", "POST /b"];
    assert_eq!(statuses(&app, lines.map(request)).await, [200, 200, 200, 429]);
    let other = send(&app, request("/a").header("x-forwarded-for", "203.0.113.1")).await;
    assert_eq!(other.header("ratelimit-policy"), r#""api";q=2;w=60"#);
    assert_eq!(other.header("x-ratelimit-remaining"), "1");
}

#[tokio::test]
async fn the_config_crate_lays_the_environment_over_a_file() {
    let file =
        r#"{ "limits": { "rules": { "api": { "limit": 100, "window": "1m", "key": null } } } }"#;
    for parses in [false, true] {
        let variables: HashMap<_, _> =
            VARIABLES.map(|(name, value)| (format!("APP__LIMITS__{name}"), value.into())).into();
        let environment = Environment::with_prefix("APP").separator("__").try_parsing(parses);
        let config = Config::builder()
            .add_source(File::from_str(file, FileFormat::Json))
            .add_source(environment.source(Some(variables)));
        assert_follows_the_variables(config.build().unwrap().try_deserialize().unwrap()).await;
    }
}

#[tokio::test]
async fn figment_lays_the_environment_over_serialized_defaults() {
    let api = json!({ "limit": 100.0, "window": Duration::from_secs(60), "message": null });
    let mut figment = Figment::from(Serialized::default("limits.rules.api", api));
    // What figment's `Env` does with each variable, without changing this process's environment.
    for (name, value) in VARIABLES {
        let path = format!("limits.{}", name.to_lowercase().replace("__", "."));
        figment = figment.merge((path, value.parse::<figment::value::Value>().unwrap()));
    }
    assert_follows_the_variables(figment.extract().unwrap()).await;
}

#[test]
fn a_computed_window_is_rounded_to_the_stricter_microsecond() {
    let window = |span| Quota::gcra(1, span).unwrap().window();
    assert_eq!(window(Duration::from_secs(1) / 3), Duration::from_micros(333_334));
    assert_eq!(window(Duration::from_secs_f32(0.1)), Duration::from_micros(100_001));
    assert_eq!(window(Duration::from_millis(250)), Duration::from_millis(250));
}

#[test]
fn a_file_past_the_size_limit_is_refused_unread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(1 << 30).unwrap();
    for result in [Rules::from_file(file.path()), Rules::from_toml(&"#".repeat(20 << 20))] {
        assert!(result.unwrap_err().to_string().contains("16 MiB"));
    }
}

#[test]
fn an_error_quotes_only_an_excerpt_of_long_input() {
    let long = "é".repeat(100_000);
    let rule = "[rules.api]\nlimit = 1\nwindow = '1m'";
    for (text, cause) in [
        (format!("{rule}\nmessage = '{long}' oops"), "line 4, column 100014"),
        (format!("{rule}\nroutes = '{long}'"), "METHOD /path"),
        (format!("{rule}\n'{long}' = 1"), "unknown field"),
        (rule.replace("api", &format!("'{long}'")), "1 to 64"),
    ] {
        let error = Rules::from_toml(&text).unwrap_err();
        let shown = format!("{error} {error:?} {:?}", error.source().map(ToString::to_string));
        assert!(shown.len() < 2_000 && error.to_string().contains(cause), "{shown:.500}");
    }
}

#[test]
fn a_quota_deserializes_as_a_rule_writes_it() {
    let read = |value| serde_json::from_value::<Quota>(value).map_err(|error| error.to_string());
    assert_eq!(read(json!({ "limit": 5, "window": "15 min" })).ok(), Quota::new(5, "15m").ok());
    let bucket =
        json!({ "limit": "7", "window": "1s", "algorithm": "token-bucket", "capacity": 9 });
    assert_eq!(read(bucket).ok(), Quota::token_bucket(7, "1s").unwrap().capacity(9).ok());
    let loose = json!({ "limit": "1_000", "window": "1s", "algorithm": " Token_Bucket" });
    assert_eq!(read(loose).ok(), Quota::token_bucket(1_000, "1s").ok());
    let permits = json!({ "in_flight": 2, "lease": { "secs": 5, "nanos": 0 } });
    assert_eq!(read(permits).ok(), Quota::in_flight(2).unwrap().lease("5s").ok());
    let monthly = toml::from_str::<Quota>("limit = 9\nperiod = 'month'\nanchor = 2026-01-31");
    assert_eq!(
        monthly.ok(),
        Quota::calendar(9, tidegate::Period::Month).unwrap().anchor("2026-01-31").ok()
    );
    for (value, field) in [
        (json!({ "limit": 1, "in_flight": 1 }), "`in_flight` takes its place"),
        (json!({ "limit": 0, "window": "1m" }), "limit"),
        (json!({ "limit": 1 }), "window"),
        (json!({ "limit": 1, "window": "1m", "brust": 1 }), "brust"),
    ] {
        assert!(read(value).unwrap_err().contains(field), "{field}");
    }
}

#[test]
fn a_span_that_overflows_is_an_error_wherever_it_is_read() {
    for span in ["18446744073709551615s 1000ms", "30500568904943w 25215s 500ms 500ms"] {
        assert_eq!(Quota::new(1, span).unwrap_err().field(), "window");
        for (fields, field) in [
            ("limit = 1\nwindow = 'SPAN'", "window"),
            ("limit = 1\nwindow = '1m'\nblock_for = 'SPAN'", "block_for"),
            ("in_flight = 1\nlease = 'SPAN'", "lease"),
            ("in_flight = 1\nqueue = { length = 1, wait = 'SPAN' }", "queue"),
        ] {
            crate::support::assert_bad_field(
                &fields.replace("SPAN", span),
                field,
                "not a duration",
            );
        }
    }
}
