//! Who can use the routes.

use axum::Router;
use tidegate::{Limiter, Rule};
use tidegate_admin::Admin;

use super::{PASSWORD, admin, basic, send_body, signed};
use crate::support::{Site, api, from, passes, request, send, statuses};

const ROUTES: [&str; 8] = [
    "/",
    "/api/rules",
    "/api/rules/api/chart",
    "/api/rules/api/top",
    "/api/rules/api/what-if?limit=1",
    "POST /api/usage",
    "POST /api/rules/api/reset",
    "POST /api/rules/api/credit",
];
const BODY: &str = r#"{"key":"key"}"#;

/// A limiter under which `key` has nothing left, and its routes.
async fn spent() -> (Limiter, Router) {
    let limiter = Site::default().limiter(api(Rule::new(1, "1m")));
    let app = admin(&limiter).router();
    passes(&limiter, 2).await;
    (limiter, app)
}

#[tokio::test]
async fn a_blank_password_is_refused() {
    let (limiter, _) = spent().await;
    for password in ["", " \n"] {
        assert_eq!(Admin::new(&limiter, password).unwrap_err().field(), "password");
    }
}

#[tokio::test]
async fn a_stranger_can_neither_read_nor_change() {
    let bearer = basic(PASSWORD).replace("Basic", "Bearer");
    for route in ROUTES {
        let (limiter, app) = spent().await;
        for credentials in ["", "Basic", "Basic !", &basic(""), &basic("pass"), &bearer] {
            let request = request(route).header("content-type", "application/json");
            let reply = send_body(&app, request.header("authorization", credentials), BODY).await;
            assert_eq!(reply.status, 401, "{route} {credentials}");
            assert_eq!(reply.body, r#"{"error":"the password is missing or wrong"}"#);
            assert!(reply.header("www-authenticate").starts_with("Basic "));
            assert_eq!(reply.header("set-cookie"), "");
        }
        assert_eq!(passes(&limiter, 1).await, 0);
    }
}

#[tokio::test]
async fn another_sites_page_can_neither_read_nor_change_with_a_remembered_password() {
    let (limiter, app) = spent().await;
    for route in ROUTES {
        for (name, value) in [
            ("sec-fetch-site", "cross-site"),
            ("sec-fetch-site", "same-site"),
            ("origin", "http://ours.example:81"),
            ("origin", "null"),
        ] {
            let request = signed(route).header("host", "ours.example").header(name, value);
            let request = request.header("content-type", "application/json");
            assert_eq!(send_body(&app, request, BODY).await.status, 403, "{route} {value}");
        }
    }
    // A browser that names no origin still cannot make a form send JSON.
    for form in ["text/plain", "application/x-www-form-urlencoded", "multipart/form-data"] {
        let request = signed("POST /api/rules/api/reset").header("content-type", form);
        assert_eq!(send_body(&app, request, BODY).await.status, 415);
    }
    assert_eq!(send(&app, signed("/api/rules/api/reset")).await.status, 405);
    assert_eq!(passes(&limiter, 1).await, 0);

    let link =
        signed("/").header("sec-fetch-site", "cross-site").header("sec-fetch-dest", "document");
    let page = send(&app, link).await;
    assert_eq!((page.status, page.header("cache-control")), (200, "no-store"));
    assert!(page.header("content-security-policy").contains("frame-ancestors 'none'"));
    let own = signed("POST /api/rules/api/reset").header("content-type", "application/json");
    let own = own.header("host", "ours.example").header("origin", "http://ours.example");
    assert_eq!(send_body(&app, own, BODY).await.status, 200);
}

#[tokio::test]
async fn wrong_guesses_are_limited_and_lock_no_signed_in_browser_out() {
    let (_, app) = spent().await;
    let guess = |host: u32, password: &str| {
        from(&format!("192.0.2.{host}")).header("authorization", basic(password))
    };
    let welcome = send(&app, guess(1, PASSWORD)).await;
    let cookie = welcome.header("set-cookie").split(';').next().unwrap();
    assert_eq!(statuses(&app, (0..20).map(|_| from("192.0.2.1"))).await, [401; 20]);

    assert_eq!(statuses(&app, (0..10).map(|_| guess(1, "wrong"))).await, [401; 10]);
    let right_but_late = send(&app, guess(1, PASSWORD)).await;
    assert_eq!(right_but_late.status, 429);
    assert!(right_but_late.header("retry-after").parse::<u32>().unwrap() > 0);
    assert_eq!(send(&app, guess(2, PASSWORD)).await.status, 200);

    let from_many = statuses(&app, (10..250).map(|host| guess(host, "wrong"))).await;
    let heard = from_many.iter().filter(|&&status| status == 401).count();
    assert!((90..120).contains(&heard), "{heard}");
    let with_cookie = |password| guess(1, password).header("cookie", format!("a=b; {cookie}"));
    assert_eq!(statuses(&app, [PASSWORD, "wrong"].map(with_cookie)).await, [200, 401]);
    let forged = guess(1, PASSWORD).header("cookie", "tidegate-admin=forged");
    assert_eq!(send(&app, forged).await.status, 429);
}
