//! Limits on requests in flight.

mod leases;
mod queue;
mod sockets;

use std::time::Duration;

use axum::{
    Router,
    body::Body,
    response::Response,
    routing::{get, post},
};
use futures_util::{FutureExt, stream};
use http_body_util::BodyExt;
use tidegate::{
    ErrorKind, GlobalLimiter, Guard, HeaderStyle, KeyedLimiter, Limiter, ManualClock, Permit,
    Quota, RateLimitLayer, Rule, Rules, Terms, WhenFull,
};
use tower::ServiceExt;

use crate::support::{Site, api, assert_bad_field, from, reload, request, send};

on_each_store!(
    dropping_a_permit_frees_it_for_the_very_next_call,
    a_cost_takes_as_many_permits,
    a_permit_lasts_until_the_body_ends_or_is_dropped,
    a_handler_can_keep_the_permit,
    only_a_refusal_has_the_limit_headers,
    permits_pass_or_fail_with_the_other_rules,
    guards_and_inner_layers_hold_to_the_end_of_the_body,
    plans_overrides_and_quotas_from_code_set_the_cap,
    a_reload_keeps_the_permits_that_are_held,
    a_shadow_counts_and_never_refuses,
    the_status_route_shows_the_free_permits,
    the_status_route_does_not_count_its_own_permit,
    calls_that_could_not_hold_a_permit_say_so,
);

async fn hold(limiter: &Limiter) -> Option<Permit> {
    match limiter.query("api", "key").hold().await {
        Err(error) if error.kind() == ErrorKind::Limited => None,
        held => Some(held.unwrap()),
    }
}

/// As many permits as can be had, up to 20.
async fn hold_all(limiter: &Limiter) -> Vec<Permit> {
    let mut permits = Vec::new();
    while let Some(permit) = hold(limiter).await.filter(|_| permits.len() < 20) {
        permits.push(permit);
    }
    permits
}

async fn two_chunks() -> Body {
    Body::from_stream(stream::iter(["one ", "two"].map(Ok::<_, std::io::Error>)))
}

/// A response whose body has not been read.
async fn open(app: &Router, request: http::request::Builder) -> Response {
    app.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap()
}

fn streaming(limiter: &Limiter) -> Router {
    Router::new().fallback(two_chunks).layer(RateLimitLayer::new(limiter.clone()))
}

async fn dropping_a_permit_frees_it_for_the_very_next_call(site: Site) {
    let limiter = site.limiter(api(Rule::in_flight(2)));
    let mut permits = hold_all(&limiter).await;
    assert_eq!(permits.len(), 2);
    let refusal = limiter.query("api", "key").hold().await.unwrap_err();
    assert_eq!(refusal.decision().unwrap().retry_after(), Some(Duration::from_secs(1)));
    assert!(limiter.query("api", "other").hold().await.is_ok());

    let clone = permits[1].clone();
    permits.pop();
    assert!(hold(&limiter).await.is_none(), "a clone still holds it");
    drop(clone);
    for _ in 0..50 {
        assert!(hold(&limiter).await.is_some());
    }
    assert!(!limiter.reset("api", "key").await.unwrap());
    assert_eq!(hold_all(&limiter).await.len(), 1, "a reset frees no permit that is held");
}

async fn a_cost_takes_as_many_permits(site: Site) {
    let limiter = site.limiter(api(Rule::in_flight(5)));
    let hold = |cost| limiter.query("api", "key").cost(cost).hold();
    let (three, _none) = (hold(3).await.unwrap(), hold(0).await.unwrap());
    assert_eq!(hold(3).await.unwrap_err().kind(), ErrorKind::Limited);
    assert_eq!(hold(6).await.unwrap_err().kind(), ErrorKind::CostExceedsCapacity);
    three.release().await;
    assert_eq!(limiter.peek("api", "key").await.unwrap().remaining(), 5);
}

async fn a_permit_lasts_until_the_body_ends_or_is_dropped(site: Site) {
    let app = streaming(&site.limiter(api(Rule::in_flight(1))));
    let mut body = open(&app, request("/")).await.into_body();
    for _ in 0..2 {
        assert_eq!(send(&app, request("/")).await.status, 429);
        assert!(body.frame().await.is_some());
    }
    assert_eq!(send(&app, from("192.0.2.9")).await.status, 200);
    assert!(body.frame().await.is_none());
    let unread = open(&app, request("/")).await;
    assert_eq!(unread.status(), 200, "the first body has ended, though it has not been dropped");
    drop(unread);
    assert_eq!(send(&app, request("/")).await.body, "one two");
}

async fn a_handler_can_keep_the_permit(site: Site) {
    let (keep, mut kept) = tokio::sync::mpsc::unbounded_channel();
    let rule = Rule::in_flight(1).exempt_route("/free");
    let app = Router::new()
        .fallback(async move |permit: Permit| keep.send(permit).unwrap())
        .layer(RateLimitLayer::new(site.limiter(api(rule))));
    for _ in 0..2 {
        assert_eq!(send(&app, request("/")).await.status, 200);
        assert_eq!(send(&app, request("/")).await.status, 429);
        kept.recv().await.unwrap().release().await;
    }
    assert_eq!(send(&app, request("/free")).await.status, 200);
}

async fn only_a_refusal_has_the_limit_headers(site: Site) {
    let styles = [HeaderStyle::XRateLimit, HeaderStyle::Ietf];
    let app = streaming(&site.limiter(api(Rule::in_flight(1)).headers(styles)));
    let first = open(&app, request("/")).await;
    assert!(first.headers().keys().all(|name| !name.as_str().starts_with("x-ratelimit")));
    assert_eq!(first.headers()["ratelimit-policy"], r#""api";q=1;qu="concurrent-requests""#);
    let refusal = send(&app, request("/")).await;
    assert_eq!((refusal.status, refusal.header("retry-after")), (429, "1"));
    assert_eq!(refusal.limit_remaining_reset(), ["1", "0", "1"]);
    assert_eq!(refusal.header("ratelimit-policy"), r#""api";q=1;qu="concurrent-requests""#);
    assert_eq!(refusal.header("ratelimit"), r#""api";r=0;t=1"#);

    let rules = api(Rule::in_flight(1)).rule("rate", Rule::fixed_window(9, "1m"));
    let reply = send(&streaming(&site.limiter(rules)), request("/")).await;
    assert_eq!(reply.limit_remaining_reset(), ["9", "8", "60"]);
}

async fn permits_pass_or_fail_with_the_other_rules(site: Site) {
    let rules = || api(Rule::in_flight(1)).rule("rate", Rule::fixed_window(2, "1m"));
    let limiter = site.limiter(rules());
    let both = || limiter.all([limiter.query("api", "key"), limiter.query("rate", "key")]).hold();
    let (permit, mut receipts) = both().await.unwrap();
    assert_eq!(both().await.unwrap_err().decision().unwrap().rule(), "api");
    receipts.remove(0).refund().await.unwrap();
    assert!(hold(&limiter).await.is_none(), "a receipt frees no permit");
    drop(permit);
    drop(both().await.unwrap());
    assert_eq!(both().await.unwrap_err().decision().unwrap().rule(), "rate");
    assert!(hold(&limiter).await.is_some());

    let app = streaming(&site.limiter(rules()));
    let first = open(&app, request("/")).await;
    for _ in 0..3 {
        assert_eq!(send(&app, request("/")).await.header("retry-after"), "1");
    }
    drop(first);
    assert_eq!(send(&app, request("/")).await.status, 200);
    assert_eq!(send(&app, request("/")).await.header("retry-after"), "60");
}

async fn guards_and_inner_layers_hold_to_the_end_of_the_body(site: Site) {
    let rules = api(Rule::in_flight(1).manual()).rule("rate", Rule::fixed_window(99, "1m"));
    let limiter = site.limiter(rules);
    let guarded = async |guard: Guard| {
        guard.check("api").await?;
        guard.check("api").await?;
        Ok::<_, tidegate::Error>(two_chunks().await)
    };
    let keyed = async |guard: Guard| guard.check_key("api", "tenant", 1).await.map(|_| "done");
    let app = Router::new()
        .route("/guard", get(guarded))
        .route("/key", get(keyed))
        .route("/layer", get(two_chunks).route_layer(limiter.layer("api").unwrap()))
        .layer(RateLimitLayer::new(limiter.clone()));
    for path in ["/guard", "/key", "/layer"] {
        let first = open(&app, request(path)).await;
        assert_eq!(first.status(), 200, "{path}");
        assert_eq!(send(&app, request(path)).await.status, 429, "{path}");
        drop(first);
        assert_eq!(send(&app, request(path)).await.status, 200, "{path}");
    }
}

async fn plans_overrides_and_quotas_from_code_set_the_cap(site: Site) {
    let rules = Rules::from_toml(
        "[rules.api]
        in_flight = 1
        plans = { pro = { in_flight = 2 }, team = { limit = 3 }, none = { in_flight = 0 } }
        overrides = [{ key = 'tenant-7', in_flight = 4 }]",
    )
    .unwrap();
    let limiter = site.limiter(rules.into_builder());
    let five = Some(Quota::in_flight(5).unwrap());
    for (key, plan, quota, cap) in [
        ("a", "pro", None, 2),
        ("b", "team", None, 3),
        ("c", "none", None, 0),
        ("tenant-7", "pro", None, 4),
        ("d", "pro", five, 5),
    ] {
        let mut permits = Vec::new();
        for _ in 0..7 {
            let query = limiter.query("api", key).plan(plan);
            permits.extend(quota.into_iter().fold(query, |query, it| query.quota(it)).hold().await);
        }
        assert_eq!(permits.len(), cap, "{key}");
    }
}

async fn a_reload_keeps_the_permits_that_are_held(site: Site) {
    let limiter = site.limiter(api(Rule::in_flight(2)));
    let mut permits = hold_all(&limiter).await;
    reload(&limiter, api(Rule::in_flight(3).lease("5s")));
    permits.extend(hold_all(&limiter).await);
    assert_eq!(permits.len(), 3);
    reload(&limiter, api(Rule::in_flight(1).lease("2m").named_plan("pro", Terms::new().limit(9))));
    while let Some(permit) = permits.pop() {
        assert!(hold(&limiter).await.is_none());
        drop(permit);
    }
    let _last = hold(&limiter).await.unwrap();
    // `hold` serves any rule, so a file can change a rule's kind.
    reload(&limiter, api(Rule::new(4, "1m")));
    assert_eq!(hold_all(&limiter).await.len(), 4);
    reload(&limiter, api(Rule::in_flight(2)));
    assert_eq!(hold_all(&limiter).await.len(), 1);
}

async fn a_shadow_counts_and_never_refuses(site: Site) {
    let limiter = site.limiter(api(Rule::in_flight(2).shadow().queue(1, "1h")));
    let mut permits = hold_all(&limiter).await;
    assert_eq!(permits.len(), 20);
    permits.truncate(2);
    assert!(limiter.peek("api", "key").await.unwrap().is_shadow_refusal());
    permits.remove(0).release().await;
    assert_eq!(limiter.peek("api", "key").await.unwrap().remaining(), 1);
}

async fn the_status_route_shows_the_free_permits(site: Site) {
    let layer = RateLimitLayer::new(site.limiter(api(Rule::in_flight(2).route("POST /"))));
    let app = Router::new()
        .route("/", post(two_chunks))
        .route("/status", layer.status_route(["api"]).unwrap())
        .layer(layer);
    let mut open_responses = Vec::new();
    for (remaining, retry_after) in [(2, None), (1, None), (0, Some(1))] {
        let status = send(&app, request("/status?rule=api")).await.json();
        assert_eq!(status["remaining"], remaining);
        assert_eq!(status["retryAfter"].as_u64(), retry_after);
        open_responses.push(open(&app, request("POST /")).await);
    }
}

async fn the_status_route_does_not_count_its_own_permit(site: Site) {
    let layer = RateLimitLayer::new(site.limiter(api(Rule::in_flight(2))));
    let app = Router::new()
        .route("/", post(two_chunks))
        .route("/status", layer.status_route(["api"]).unwrap())
        .layer(layer);
    let _open_response = open(&app, request("POST /")).await;
    let status = send(&app, request("/status?rule=api")).await.json();
    assert_eq!((status["allowed"].as_bool(), status["remaining"].as_u64()), (Some(true), Some(1)));
}

async fn calls_that_could_not_hold_a_permit_say_so(site: Site) {
    let limiter = site.limiter(api(Rule::in_flight(1)));
    let query = || limiter.query("api", "key");
    for error in [
        limiter.check("api", "key").await.unwrap_err(),
        limiter.limit("api", "key").await.unwrap_err(),
        limiter.wait("api", "key").await.unwrap_err(),
        query().check().await.unwrap_err(),
        query().reserve().await.unwrap_err(),
        limiter.all([query()]).check().await.unwrap_err(),
        limiter.all([query()]).reserve().await.unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains("`hold`"), "{error}");
    }
    assert!(hold(&limiter).await.is_some());
}

#[test]
fn in_memory_a_permit_needs_no_runtime_and_never_runs_out() {
    let clock = ManualClock::default();
    let limiter = Limiter::builder(api(Rule::in_flight(1)).build().unwrap()).clock(clock.clone());
    let limiter = limiter.build();
    let permit = hold(&limiter).now_or_never().unwrap().unwrap();
    clock.advance(Duration::from_secs(86_400 * 999));
    assert!(hold(&limiter).now_or_never().unwrap().is_none());
    std::thread::spawn(|| drop(permit)).join().unwrap();
    assert!(hold(&limiter).now_or_never().unwrap().is_some());

    // Nor does one that was taken while the clock stood behind the key's last permit.
    clock.set(Duration::ZERO);
    let _permit = hold(&limiter).now_or_never().unwrap().unwrap();
    clock.advance(Duration::from_secs(86_400 * 9_999));
    assert!(hold(&limiter).now_or_never().unwrap().is_none());
}

#[tokio::test]
async fn a_key_with_a_live_permit_is_never_evicted() {
    let memory = tidegate::MemoryStore::new();
    let rules = api(Rule::in_flight(1).max_keys(50)).build().unwrap();
    let limiter = Limiter::builder(rules).store(memory.clone()).build();
    let mut permits = Vec::new();
    for key in 0..400 {
        permits.push(limiter.query("api", key).hold().await.unwrap());
    }
    for key in 0..400 {
        assert!(limiter.query("api", key).hold().await.is_err());
    }
    drop(permits);
    for key in 400..4_000 {
        drop(limiter.query("api", key).hold().await.unwrap());
    }
    assert_eq!((memory.evictions(), memory.key_count() <= 50), (0, true));
}

#[tokio::test]
async fn a_table_that_refuses_when_full_has_room_again_once_a_permit_is_dropped() {
    let rule = Rule::in_flight(1).max_keys(1).when_full(WhenFull::Refuse);
    let limiter = Site::default().limiter(api(rule));
    let permit = hold(&limiter).await;
    let other = || limiter.query("api", "other").hold();
    assert_eq!(other().await.unwrap_err().kind(), ErrorKind::TableFull);
    drop(permit);
    assert!(other().await.is_ok());
}

#[test]
fn a_synchronous_check_holds_its_permit_for_a_lease() {
    let (clock, quota) = (ManualClock::default(), Quota::in_flight(1).unwrap());
    let keyed = KeyedLimiter::<u8>::builder(quota).clock(clock.clone()).build();
    let global = GlobalLimiter::new(quota).clock(clock.clone());
    for (second, passes) in [(0, true), (29, false), (30, true)] {
        clock.set(Duration::from_secs(second));
        assert_eq!(
            [keyed.check(&7).unwrap().is_allowed(), global.check().is_allowed()],
            [passes; 2]
        );
    }
}

#[test]
fn a_mistake_names_its_field() {
    for (fields, field, words) in [
        ("in_flight = 10001", "in_flight", "10000"),
        ("in_flight = 2\nlimit = 3", "limit", "in_flight"),
        ("in_flight = 2\nwindow = '1m'", "window", "in_flight"),
        ("in_flight = 2\nperiod = 'day'", "period", "in_flight"),
        ("in_flight = 2\nlease = '10ms'", "lease", "1 s"),
        ("in_flight = 2\nblock_for = '1m'", "block_for", "in_flight"),
        ("in_flight = 2\nrefund_statuses = [304]", "refund_statuses", "in_flight"),
        ("in_flight = 2\nqueue = { length = 0, wait = '1s' }", "queue", "length"),
        ("in_flight = 2\nqueue = { length = 5 }", "queue", "wait"),
        ("in_flight = 2\nqueue = { length = 5, wait = 'soon' }", "queue", "soon"),
        ("limit = 2\nwindow = '1m'\nlease = '5s'", "lease", "in_flight"),
        ("limit = 2\nwindow = '1m'\nqueue = { length = 5, wait = '1s' }", "queue", "in_flight"),
    ] {
        assert_bad_field(fields, field, words);
    }
}
