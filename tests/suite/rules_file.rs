//! The rules file, and what `build` refuses.

use std::{fs, time::Duration};

use tidegate::{Identity, KeyBy, Quota, Rule, Rules};

use crate::support::{Site, api, assert_bad_field, from, peer, request, send, statuses};

on_each_store!(every_field_takes_effect);

const EVERYTHING: &str = r#"
[http]
trusted_proxies = ["10.0.0.0/8"]
client_ip_header = "x-real-ip"
headers = ["x-ratelimit", "ietf"]
body = "problem"

[rules.api]
limit = 2
window = "1m"
algorithm = "token-bucket"
capacity = 4
cost = 2
key = ["header:x-api-key", "identity"]
exempt_routes = ["GET /health"]
exempt_addresses = ["198.51.100.7"]
on_store_error = "deny"

[rules.login]
limit = 1
window = "15 min"
algorithm = "gcra"
burst = 1
routes = ["POST /login"]
key = "ip"
message = "Too many attempts."
block_for = "1h"
max_keys = 1
when_full = "refuse"

[rules.free]
limit = 1
window = "1h"
routes = "/free"
key = "global"
refund_statuses = [200, "3xx"]

[rules.trial]
limit = 1
window = "1h"
shadow = true

[rules.uploads]
limit = 1
window = "1h"
manual = true
"#;

async fn assert_means_everything(site: &Site, text: &str) {
    let app = site.app(Rules::from_toml(text).unwrap().into_builder());
    let keyed =
        |key: u8| request("/").header("x-api-key", u16::from(key)).extension(Identity::new(7));
    assert_eq!(statuses(&app, [1, 1, 1, 2].map(keyed)).await, [200, 200, 429, 200]);
    let exempt =
        |line| request(line).extension(peer("10.0.0.1")).header("x-real-ip", "198.51.100.7");
    assert_eq!(
        statuses(&app, ["/free", "/free", "/free", "POST /login", "POST /login"].map(exempt)).await,
        [200; 5]
    );
    let refused = send(&app, exempt("POST /login")).await;
    assert_eq!(
        [refused.header("ratelimit"), refused.header("x-ratelimit-limit")],
        [r#""login";r=0;t=3600"#, "2"]
    );
    assert_eq!(refused.json()["detail"], "Too many attempts.");
    assert_eq!(statuses(&app, ["/health"; 3].map(request)).await, [200; 3]);
    let is_in_memory = site.redis.is_none();
    assert_eq!(
        send(&app, request("POST /login")).await.status,
        if is_in_memory { 503 } else { 200 }
    );
}

async fn every_field_takes_effect(site: Site) {
    assert_means_everything(&site, EVERYTHING).await;
}

#[tokio::test]
async fn a_file_as_people_save_and_type_it_means_the_same() {
    let retyped = [
        ("token-bucket", " Token_Bucket "),
        ("gcra", "GCRA"),
        ("POST /login", " post   /login "),
        ("x-real-ip", "X-Real-IP "),
        ("header:x-api-key", "Header: X-API-Key"),
        ("10.0.0.0/8", " 10.0.0.0/8"),
        ("15 min", " 15 Minutes"),
        ("\"1h\"", "'1H'"),
        ("x-ratelimit", "X-RateLimit"),
        ("3xx", "3XX"),
        ("\"ip\"", "\"IP\""),
        (" = ", "\t=  "),
    ];
    let retyped = retyped
        .iter()
        .fold(EVERYTHING.to_owned(), |text, (plain, typed)| text.replace(plain, typed));
    for text in [format!("\u{feff}{EVERYTHING}"), EVERYTHING.replace('\n', " \r\n"), retyped] {
        assert_means_everything(&Site::default(), &text).await;
    }
}

#[tokio::test]
async fn closures_can_be_added_to_a_file() {
    let rules =
        Rules::from_toml("rules.api = { limit = 1, window = '1m' }").unwrap().into_builder();
    assert!(
        rules.clone().adjust("apy", |rule| rule).build().unwrap_err().to_string().contains("apy")
    );
    let app = Site::default()
        .app(rules.adjust("api", |rule| rule.key(KeyBy::with(|_| Some("everyone")))));
    assert_eq!(statuses(&app, ["192.0.2.1", "192.0.2.2"].map(from)).await, [200, 429]);
}

#[test]
fn windows_read_as_people_type_them() {
    let seconds = [
        ("90s", 90.0),
        ("15 min", 900.0),
        ("1h 30m", 5_400.0),
        ("1h30m", 5_400.0),
        ("500ms", 0.5),
        ("1 day", 86_400.0),
        ("1.5h", 5_400.0),
        ("2 Weeks", 1_209_600.0),
        ("1MS", 0.001),
        ("366d", 31_622_400.0),
    ];
    for (text, seconds) in seconds {
        assert_eq!(
            Quota::new(1, text).unwrap().window(),
            Duration::from_secs_f64(seconds),
            "{text}"
        );
    }
    for text in [
        "60",
        "0",
        "",
        "1M",
        "1h 30M",
        "1 month",
        "1y",
        "-1s",
        "0s",
        "999us",
        "367d",
        "m",
        "1 fortnight",
        "99999999999999999999h",
    ] {
        assert_eq!(Quota::new(1, text).unwrap_err().field(), "window", "{text}");
    }
    assert!(Quota::new(1, Duration::MAX).is_err());
}

#[test]
fn a_bad_rule_names_itself_its_field_and_what_is_accepted() {
    let cases = [
        ("limt = 5", "limt", "accepted: limit, window"),
        ("limit = 1.5", "limit", "a whole number"),
        ("window = '100us'", "window", "`limit = 50` and `window = \"1ms\"`"),
        ("limit = -1", "limit", "a whole number"),
        ("limit = 4294967296", "limit", "up to 4294967295"),
        ("limit = 'five'", "limit", "a whole number"),
        ("limit = 10001\nalgorithm = 'sliding-log'", "limit", "use sliding-window"),
        ("window = 60", "window", "\"90s\""),
        ("window = '1M'", "window", "minutes or months"),
        ("algorithm = 'leaky'", "algorithm", "fixed-window, sliding-window"),
        ("burst = 2", "burst", "only gcra"),
        ("algorithm = 'gcra'\nburst = 4000000000", "burst", "10 years"),
        ("cost = 6", "cost", "can never fit"),
        ("routes = []", "routes", "empty"),
        ("routes = ['login']", "routes", "METHOD /path"),
        ("routes = ['PSOT /login']", "routes", "GET, HEAD, POST"),
        ("routes = ['/users/:id']", "routes", "{id}"),
        ("routes = ['/a/*/b']", "routes", "{name}"),
        ("routes = ['/api*']", "routes", "write /*"),
        ("routes = ['/{id']", "routes", "{name}"),
        ("routes = ['/a?b=1']", "routes", "only the path"),
        ("routes = ['/a']\nmanual = true", "manual", "cannot have routes"),
        ("key = 'user'", "key", "header:NAME"),
        ("key = 'header:a b'", "key", "not a header name"),
        ("exempt_addresses = ['10.0.0.0/33']", "exempt_addresses", "10.0.0.0/8"),
        ("refund_statuses = ['ok']", "refund_statuses", "2xx"),
        ("block_for = 'soon'", "block_for", "15 min"),
        ("shadow = 'yes'", "shadow", "true or false"),
        ("on_store_error = 'open'", "on_store_error", "local, allow, deny"),
        ("max_keys = 0", "max_keys", "at least 1"),
    ];
    for (lines, field, advice) in cases {
        let unless_given = |line: &'static str| if lines.contains(&line[..7]) { "" } else { line };
        let required = ["limit = 5", "window = '1m'"].map(unless_given).join("\n");
        assert_bad_field(&format!("{lines}\n{required}"), field, advice);
    }
}

#[test]
fn a_bad_file_says_what_is_wrong() {
    let rule = "\n[rules.api]\nlimit = 1\nwindow = '1m'";
    let cases = [
        (String::new(), "nothing would be limited"),
        ("[rules.api]\nlimit = 1".into(), "window: is missing"),
        ("[rules]\nlimit = 1".into(), "[rules.NAME]"),
        ("[rules.api]\nwindow = 1m".into(), "line 2"),
        (format!("[rule.login]{rule}"), "accepted: http, rules"),
        (format!("http.trusted_proxies = ['lan']{rule}"), "10.0.0.0/8"),
        (
            format!("http.trusted_proxies = ['0.0.0.0/1', '128.0.0.0/1']{rule}"),
            "lets any client choose",
        ),
        (format!("http.headers = ['ietf-draft-6', 'ratelimit-epoch']{rule}"), "two meanings"),
        (format!("http.body = 'xml'{rule}"), "json, envelope, problem"),
    ];
    for (text, cause) in cases {
        let error = Rules::from_toml(&text).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!(Rules::from_file("no/such.toml").unwrap_err().to_string().contains("no/such.toml"));
}

#[test]
fn names_that_would_need_escaping_are_refused() {
    for name in ["", "a\"b", "a\\b", "a\r\nb", "größe", &"a".repeat(65)] {
        let error = Rules::builder().rule(name, Rule::new(1, "1m")).build().unwrap_err();
        assert!(error.field() == "name" && !error.to_string().contains('\n'), "{error}");
    }
    assert_eq!(
        api(Rule::new(1, "1m")).rule("api", Rule::new(2, "1m")).build().unwrap_err().field(),
        "name"
    );
    assert_eq!(
        api(Rule::new(1, "1m").message("a".repeat(1_025))).build().unwrap_err().field(),
        "message"
    );
}

#[test]
fn the_rules_files_in_the_manual_are_valid() {
    let mut files = 0;
    for page in fs::read_dir(tidegate_tests::repository().join("docs")).unwrap() {
        let path = page.unwrap().path();
        if path.extension().is_none_or(|extension| extension != "md") {
            continue;
        }
        let page = fs::read_to_string(&path).unwrap();
        for rest in page.split("```toml\n").skip(1).filter(|it| !it.starts_with("[dependencies]")) {
            let file = rest.split_once("```").unwrap().0;
            Rules::from_toml(file).unwrap_or_else(|error| panic!("{path:?}: {error}"));
            files += 1;
        }
    }
    assert!(files >= 6, "only {files} were found");
}
