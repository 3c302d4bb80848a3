//! Reading what a customer has used, correcting it, and a cost of 0.

use std::time::Duration;

use axum::{Router, routing::get};
use futures_util::future::{join, join_all};
use tidegate::{
    Algorithm, Error, ErrorKind, Guard, Origin, RateLimitLayer, Receipts, Rule,
    store::StoreErrorKind,
};

use super::{ada, from_ada, from_the_20th, limit, monthly, passes, spend, used, utc};
use crate::{
    flaky_store::{FlakyStore, Health},
    support::{Site, api, behind, reload, request, send, spendable_at_once, statuses},
};

on_each_store!(
    use_is_read_past_the_limit_and_while_suspended,
    a_penalty_shows_its_end_and_outlasts_a_credit,
    a_credit_lets_a_refused_key_in_and_stops_at_0,
    a_credit_loses_no_concurrent_charge,
    a_guards_charge_to_another_key_has_a_receipt,
    work_that_is_charged_afterwards_stops_in_debt,
    a_penalty_bars_the_routes_that_cost_nothing,
    a_cost_of_0_passes_at_the_limit_and_not_above,
    a_reservation_from_before_a_reset_takes_nothing_off_later_use,
);

async fn use_is_read_past_the_limit_and_while_suspended(site: Site) {
    let limiter = site.limiter(api(monthly()));
    let layer = RateLimitLayer::new(limiter.clone());
    let app = behind(layer.clone()).route("/status", layer.status_route(["api"]).unwrap());
    let status = async || send(&app, from_ada("/status?rule=api", "pro")).await.json();
    ada(&limiter, "pro").reserve().await.unwrap().settle(1_200).await.unwrap();
    assert_eq!([&status().await["used"], &status().await["limit"]], [1_200, 1_000]);

    reload(&limiter, api(monthly().override_key("ada", limit(0))));
    let seen = ada(&limiter, "pro").peek().await.unwrap();
    assert_eq!((seen.used(), seen.quota(), seen.origin()), (1_200, None, Origin::Override));
    assert_eq!([&status().await["used"], &status().await["limit"]], [1_200, 0]);
    ada(&limiter, "pro").credit(300).await.unwrap();
    reload(&limiter, api(monthly()));
    assert_eq!(spend(ada(&limiter, "pro"), 1).await.used(), 901);
}

async fn a_penalty_shows_its_end_and_outlasts_a_credit(site: Site) {
    let limiter = site.limiter(api(monthly().block_for("1h")));
    site.on("2027-01-25");
    assert_eq!(spend(ada(&limiter, "pro"), 1_000).await.blocked_until(), None);
    let end = Some(utc("2027-01-25 01:00:00"));
    assert_eq!(ada(&limiter, "pro").check().await.unwrap().blocked_until(), end);
    ada(&limiter, "pro").credit(400).await.unwrap();
    let seen = ada(&limiter, "pro").peek().await.unwrap();
    assert_eq!((seen.is_allowed(), seen.used(), seen.blocked_until()), (false, 600, end));
    site.on("2027-01-25 01:00:00");
    assert_eq!(spend(ada(&limiter, "pro"), 400).await.blocked_until(), None);
}

async fn a_credit_lets_a_refused_key_in_and_stops_at_0(site: Site) {
    let windows = Algorithm::ALL.map(|algorithm| spendable_at_once(algorithm, 100, "1h"));
    for rule in windows.into_iter().chain([monthly()]) {
        let limiter = site.limiter(api(rule));
        let query = || limiter.query("api", "ada");
        query().credit(50).await.unwrap();
        assert!(passes(query(), 100).await && !passes(query(), 1).await);
        query().credit(30).await.unwrap();
        assert!(passes(query(), 30).await && !passes(query(), 1).await);
        query().credit(u32::MAX).await.unwrap();
        assert_eq!(used(query()).await, 0);
        assert!(passes(query(), 100).await && !passes(query(), 1).await);
    }
}

async fn a_credit_loses_no_concurrent_charge(site: Site) {
    let limiter = site.limiter(api(monthly()));
    let query = || ada(&limiter, from_the_20th("pro"));
    assert!(passes(query(), 500).await);
    let credits = join_all((0..50).map(async |_| query().credit(3).await.unwrap()));
    join(credits, join_all((0..50).map(|_| spend(query(), 7)))).await;
    assert_eq!(used(query()).await, 700);
}

#[tokio::test]
async fn a_credit_names_what_it_cannot_do() {
    let limiter = Site::default().limiter(api(Rule::in_flight(2)));
    for (rule, kind) in [("api", ErrorKind::Config), ("other", ErrorKind::UnknownRule)] {
        assert_eq!(limiter.query(rule, "ada").credit(1).await.unwrap_err().kind(), kind);
    }
}

#[tokio::test(start_paused = true)]
async fn a_credit_that_the_store_refuses_is_an_error_and_takes_nothing_off() {
    let (limiter, store, _) = FlakyStore::behind(api(monthly()));
    assert!(passes(ada(&limiter, "pro"), 500).await);
    store.set(Health::Failing(StoreErrorKind::Unavailable));
    assert_eq!(ada(&limiter, "pro").credit(200).await.unwrap_err().kind(), ErrorKind::Store);
    store.set(Health::Up);
    tokio::time::sleep(Duration::from_secs(60)).await;
    let seen = ada(&limiter, "pro").peek().await.unwrap();
    assert_eq!((seen.used(), seen.is_degraded()), (500, false));
}

async fn a_guards_charge_to_another_key_has_a_receipt(site: Site) {
    let limiter = site.limiter(api(monthly().named_plan("max", limit(9_000)).manual()));
    let handler = async |guard: Guard, receipts: Receipts| {
        guard.check_key("api", "team-7", 5_000).await?;
        receipts.take("api").unwrap().settle(120).await?;
        Ok::<_, Error>(receipts.take("api").is_some().to_string())
    };
    let app = Router::new().route("/", get(handler)).layer(RateLimitLayer::new(limiter.clone()));
    assert_eq!(send(&app, from_ada("/", "max")).await.body, "false");
    assert_eq!(used(limiter.query("api", "team-7")).await, 120);
}

async fn work_that_is_charged_afterwards_stops_in_debt(site: Site) {
    let limiter = site.limiter(api(Rule::new(1_000, "1m").cost(0)));
    let handler = async |receipts: Receipts| receipts.take("api").unwrap().settle(1_200).await;
    let app = Router::new().route("/", get(handler)).layer(RateLimitLayer::new(limiter));
    assert_eq!(statuses(&app, ["/"; 5].map(request)).await, [200, 429, 429, 429, 429]);
    let wait = send(&app, request("/")).await.header("retry-after").parse().unwrap();
    site.clock.set(Duration::from_secs(wait));
    assert_eq!(send(&app, request("/")).await.status, 200);
}

async fn a_penalty_bars_the_routes_that_cost_nothing(site: Site) {
    let rule = Rule::new(2, "1m").cost_with(|it| (it.uri.path() == "/login").into());
    let app = site.app(api(rule.block_for("1h")));
    let paths = ["/login", "/login", "/home", "/login", "/home"];
    assert_eq!(statuses(&app, paths.map(request)).await, [200, 200, 200, 429, 429]);
    for (seconds, status) in [(3_599.0, 429), (3_600.0, 200)] {
        site.at(seconds);
        assert_eq!(send(&app, request("/home")).await.status, status);
    }
}

async fn a_cost_of_0_passes_at_the_limit_and_not_above(site: Site) {
    let limiter = site.limiter(api(monthly()));
    let receipt = ada(&limiter, "pro").cost(1_000).reserve().await.unwrap();
    assert!(passes(ada(&limiter, "pro"), 0).await);
    receipt.settle(1_001).await.unwrap();
    assert!(!passes(ada(&limiter, "pro"), 0).await);
}

async fn a_reservation_from_before_a_reset_takes_nothing_off_later_use(site: Site) {
    for rule in [monthly(), Rule::fixed_window(1_000, "30d")] {
        let limiter = site.limiter(api(rule));
        let receipt = ada(&limiter, "pro").cost(900).reserve().await.unwrap();
        assert!(limiter.reset("api", "ada").await.unwrap());
        assert!(passes(ada(&limiter, "pro"), 800).await);
        receipt.settle(100).await.unwrap();
        assert_eq!(used(ada(&limiter, "pro")).await, 800);
    }
}
