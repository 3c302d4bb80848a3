//! What a tool can see of a limiter: its events, its rules, its last reload and its store's health.

use std::time::{Duration, SystemTime};

use tidegate::{EventKind, Key, KeyBy, Limiter, Plan, Quota, RateLimitLayer, Rule, Rules};

use crate::{
    flaky_store::{DOWN, FlakyStore, Health},
    support::{CLIENT, Seen, Site, api, behind, passes, reload, request, statuses},
};

fn watch<T: Send + 'static>(limiter: &Limiter, note: fn(&tidegate::Event<'_>) -> T) -> Seen<T> {
    let seen = Seen::default();
    let record = seen.clone();
    limiter.observe(move |event| record.lock().unwrap().push(note(event)));
    seen
}

fn at(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
}

on_each_store!(the_hook_sees_each_decision_and_correction);

async fn the_hook_sees_each_decision_and_correction(site: Site) {
    let limiter = site.limiter(api(Rule::new(10, "1h")));
    site.at(5.0);
    let seen = watch(&limiter, |event| {
        assert_eq!((event.rule(), event.key(), event.time()), ("api", &Key::new("key"), at(5)));
        assert!(event.is_key_secret() && event.used() == event.decision().used());
        (event.kind(), event.cost(), event.used())
    });
    let query = || limiter.query("api", "key");
    query().cost(8).reserve().await.unwrap().settle(6).await.unwrap();
    assert!(!query().cost(5).check().await.unwrap().is_allowed());
    assert!(query().peek().await.unwrap().is_allowed());
    query().cost(2).reserve().await.unwrap().refund().await.unwrap();
    query().credit(4).await.unwrap();
    query().reset().await.unwrap();
    let expected = [
        (EventKind::Allowed, 8, 8),
        (EventKind::Settled { charged: 8 }, 6, 6),
        (EventKind::Refused, 5, 6),
        (EventKind::Allowed, 2, 8),
        (EventKind::Settled { charged: 2 }, 0, 6),
        (EventKind::Credited, 4, 2),
        (EventKind::Reset, 0, 0),
    ];
    assert_eq!(*seen.lock().unwrap(), expected);
}

#[tokio::test]
async fn a_hook_added_to_a_running_layer_sees_the_rules_that_charge_or_refuse_across_reloads() {
    let rules = || {
        api(Rule::new(2, "1m"))
            .rule("trial", Rule::new(1, "1m").shadow())
            .rule("exempt", Rule::new(9, "1m").exempt_route("/"))
    };
    let limiter = Site::default().limiter(rules());
    let app = behind(RateLimitLayer::new(limiter.clone()));
    assert_eq!(statuses(&app, [request("/")]).await, [200]);
    let seen = watch(&limiter, |event| {
        assert_eq!(event.client(), CLIENT.parse().ok());
        format!("{:?} {} {}", event.kind(), event.rule(), event.request().unwrap().uri)
    });
    let also_seen = watch(&limiter, |_| ());
    assert_eq!(statuses(&app, [request("/")]).await, [200]);
    reload(&limiter, rules().rule("other", Rule::new(9, "1m")));
    assert_eq!(statuses(&app, [request("/")]).await, [429]);
    assert_eq!(*seen.lock().unwrap(), ["Allowed api /", "ShadowRefused trial /", "Refused api /"]);
    assert_eq!(also_seen.lock().unwrap().len(), 3);
}

#[test]
fn the_rules_in_force_can_be_read() {
    let file = r#"
        [rules.api]
        limit = 5
        window = "1m"
        key = ["identity", "ip"]
        routes = ["POST /login"]
        block_for = "1h"
        plans = { pro = { limit = 50 }, staff = { limit = "unlimited" } }
        overrides = [{ key = ["acme", "192.0.2.1"], limit = 7 }]
    "#;
    let keyed = Rule::new(0, "1m").key(KeyBy::header("x-key")).manual().shadow();
    let keyed = keyed.plan_async(|_| async { None });
    let rules = Rules::from_toml(file).unwrap().into_builder().rule("keyed", keyed);
    let [api, keyed] = &Site::default().limiter(rules).rules()[..] else { panic!("two rules") };

    assert_eq!((api.name(), api.routes()), ("api", &["POST /login".to_owned()][..]));
    assert_eq!((api.block_for(), api.override_count()), (Some(Duration::from_secs(3_600)), 1));
    assert!(api.plans().eq(["pro", "staff"]) && api.is_unlimited(&Plan::new("staff")));
    let limit =
        |plan: Option<&str>| api.quota(plan.map(Plan::new).as_ref()).as_ref().map(Quota::limit);
    assert_eq!([None, Some("pro"), Some("staff")].map(limit), [Some(5), Some(50), None]);
    assert_eq!(api.key_sources().unwrap(), ["Identity", "address"]);
    let address: std::net::IpAddr = CLIENT.parse().unwrap();
    assert_eq!(api.key(&[CLIENT, CLIENT]).unwrap(), Key::new((CLIENT, address)));
    assert!(api.key(&["acme"]).is_err() && api.key(&["acme", "acme"]).is_err());

    let flags = |rule: &tidegate::RuleInfo| {
        [rule.is_enabled(), rule.is_manual(), rule.is_shadow(), rule.has_secret_keys()]
    };
    assert_eq!([flags(api), flags(keyed)], [[true, false, false, false], [true; 4]]);
    assert!(keyed.has_quota_from_code() && !api.has_quota_from_code());
    assert_eq!((keyed.quota(None), keyed.block_for()), (None, None));
}

#[test]
fn the_last_reload_is_the_last_that_changed_something_or_failed() {
    let site = Site::default();
    let limiter = site.limiter(api(Rule::new(1, "1m")));
    let _needs_api = limiter.layer("api").unwrap();
    assert!(limiter.last_reload().is_none());
    let after = |seconds: f64, rule: &str| {
        site.at(seconds);
        drop(limiter.reload(Rules::builder().rule(rule, Rule::new(2, "1m")).build().unwrap()));
        let last = limiter.last_reload().unwrap();
        (last.at, last.outcome.map(|changes| changes.changed))
    };
    assert_eq!(after(1.0, "api"), (at(1), Ok(vec!["api".to_owned()])));
    assert_eq!(after(2.0, "api"), (at(1), Ok(vec!["api".to_owned()])));
    let (time, outcome) = after(3.0, "other");
    assert!(time == at(3) && outcome.unwrap_err().contains("api"));
    assert_eq!(after(4.0, "api"), (at(4), Ok(Vec::new())));
    assert_eq!(limiter.now(), at(4));
}

#[tokio::test(start_paused = true)]
async fn the_stores_health_follows_an_outage() {
    assert!(Site::default().limiter(api(Rule::new(1, "1m"))).store_health().is_none());
    let (limiter, store, _) = FlakyStore::behind(api(Rule::new(1_000, "1m")));
    for (health, is_down) in [(Health::Up, false), (DOWN, true), (Health::Up, false)] {
        store.set(health);
        for _ in 0..100 {
            passes(&limiter, 1).await;
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        assert_eq!(limiter.store_health().unwrap().outage.is_some(), is_down);
    }
}
