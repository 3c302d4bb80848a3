//! Events and metrics.

use metrics_util::debugging::DebuggingRecorder;
use tidegate::{KeyBy, Limiter, OnStoreError, RateLimitLayer, Rule, Rules, Terms};

use crate::{
    flaky_store::{DOWN, FlakyStore, Health},
    support::{CLIENT, Log, api, behind, metric_values, passes, request, statuses},
};

#[tokio::test(start_paused = true)]
async fn decisions_are_counted_by_rule_and_outcome_and_never_by_key() {
    let (log, recorder) = (Log::capture(), DebuggingRecorder::new());
    let _installed = metrics::set_default_local_recorder(&recorder);
    let rules = api(Rule::new(2, "1m").key(KeyBy::header("x-key")).max_keys(2))
        .rule("trial", Rule::new(1, "1m").shadow())
        .rule("strict", Rule::new(9, "1m").route("/strict").on_store_error(OnStoreError::Deny));
    let (limiter, store, _) = FlakyStore::behind(rules);
    let app = behind(RateLimitLayer::new(limiter.clone()));
    let keyed = |key: u8| request("/").header("x-key", format!("secret-{key}"));
    assert_eq!(statuses(&app, [0, 0, 0].map(keyed)).await, [200, 200, 429]);
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    store.set(DOWN);
    assert_eq!(
        statuses(&app, [keyed(1), keyed(2), keyed(3), request("/strict")]).await,
        [200, 200, 200, 503]
    );

    let seen = metric_values(&recorder);
    let expected = [
        ("decisions_total api allowed false", 2),
        ("decisions_total api refused false", 1),
        ("decisions_total api allowed true", 3),
        ("decisions_total trial shadow_refused false", 1),
        ("decisions_total strict unavailable true", 1),
        ("store_seconds", 6),
        ("store_errors_total", 3),
        ("breaker_open", 1),
        ("table_keys api", 2),
        ("evictions_total api", 1),
    ];
    for (name, value) in expected {
        assert_eq!(seen.get(&format!("tidegate_{name}")), Some(&value), "{name} in {seen:#?}");
    }
    assert_eq!((log.count("refused rule=\"api\""), log.count("the key table is full")), (1, 1));

    let query = limiter.query("api", "secret-9");
    let everything = format!(
        "{seen:?} {} {limiter:?} {query:?} {:?}",
        log.text(),
        limiter.query("api", "secret-9").reserve().await
    );
    assert!(!everything.contains("secret") && !everything.contains(CLIENT), "{everything}");
}

#[tokio::test]
async fn reloads_and_decisions_under_an_override_are_counted() {
    let recorder = DebuggingRecorder::new();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let limiter = Limiter::new(api(Rule::new(2, "1m")).build().unwrap());
    let _layer = limiter.layer("api").unwrap();
    let suspended =
        || api(Rule::new(2, "1m").override_key(7, Terms::new().limit(0))).build().unwrap();
    let reloads = [suspended(), suspended(), Rules::default()];
    assert_eq!(reloads.map(|rules| limiter.reload(rules).is_ok()), [true, true, false]);
    assert!(limiter.limit("api", 7).await.is_err() && limiter.limit("api", 8).await.is_ok());

    let seen = metric_values(&recorder);
    for outcome in ["changed", "unchanged", "failed"] {
        assert_eq!(seen[&format!("tidegate_reloads_total {outcome}")], 1);
    }
    let overridden = seen.iter().filter(|(name, _)| name.contains("override_decisions"));
    assert_eq!(
        Vec::from_iter(overridden),
        [(&"tidegate_override_decisions_total api refused".into(), &1)]
    );
}

#[tokio::test(start_paused = true)]
async fn the_backlog_is_a_gauge_and_what_it_loses_is_counted() {
    let (log, recorder) = (Log::capture(), DebuggingRecorder::new());
    let _installed = metrics::set_default_local_recorder(&recorder);
    let (limiter, store, _) = FlakyStore::behind(api(Rule::new(2, "1h")));
    for (key, health) in [Health::Hung, DOWN, DOWN, DOWN].into_iter().enumerate() {
        store.set(health);
        assert!(limiter.check("api", key).await.unwrap().is_degraded());
    }
    tokio::time::sleep(std::time::Duration::from_secs(11)).await;
    let seen = metric_values(&recorder);
    assert_eq!(
        (seen["tidegate_backlog_counters"], seen["tidegate_store_unanswered_total"]),
        (3, 1)
    );
    drop(limiter);
    assert_eq!(metric_values(&recorder)["tidegate_backlog_given_up_total"], 3);
    assert_eq!(log.count("a limiter was dropped with a backlog"), 1);
}

#[tokio::test(start_paused = true)]
async fn an_outage_whose_cause_changes_gives_the_present_one() {
    let log = Log::capture();
    let (limiter, store, _) = FlakyStore::behind(api(Rule::new(9, "1h")));
    store.set(Health::Hung);
    assert_eq!(passes(&limiter, 4).await, 4);
    store.set(DOWN);
    tokio::time::sleep(std::time::Duration::from_secs(5)).await;
    let cause = limiter.store_health().unwrap().outage.unwrap().to_string();
    assert!(cause.contains("out of order"), "{cause}");
    assert_eq!(log.count("the store fails for another reason now"), 1);
}
