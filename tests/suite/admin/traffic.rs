//! Counts, charts, top lists and what another limit would do.

use futures_util::FutureExt;
use serde_json::{Value, json};
use tidegate::{Algorithm, Limiter, Rule};

use super::{admin, by_identity, columns, get};
use crate::support::{Site, api, passes};

fn check(limiter: &Limiter, key: impl tidegate::ToKey) {
    drop(limiter.check("api", key).now_or_never().unwrap().unwrap());
}

#[tokio::test]
async fn the_top_ten_of_a_million_keys_are_the_true_top_ten() {
    let limiter = Site::default().limiter(api(by_identity(Rule::new(100_000, "1h"))));
    let app = admin(&limiter).router();
    // Zipf's law for the first thousand keys, and one request from each of the rest.
    let requests = |rank: u32| (10_000 / rank).max(1);
    let ranks = (1..=1_000).flat_map(|rank| std::iter::repeat_n(rank, requests(rank) as usize));
    let mut traffic = Vec::from_iter(ranks.chain(1_001..=1_000_000));
    fastrand::Rng::with_seed(7).shuffle(&mut traffic);
    std::thread::scope(|scope| {
        for half in traffic.chunks(traffic.len().div_ceil(2)) {
            scope.spawn(|| half.iter().for_each(|rank| check(&limiter, rank)));
        }
    });

    let top = get(&app, "rules/api/top?by=used").await;
    for (rank, row) in (1..=10).zip(top.as_array().unwrap()) {
        let (used, truth) = (row["used"].as_u64().unwrap() as u32, requests(rank));
        assert_eq!(row["key"], rank.to_string(), "{top}");
        assert!((truth * 9 / 10..=truth).contains(&used), "{row} of {truth}");
    }
    assert_eq!(get(&app, "rules").await["rules"][0]["counts"]["allowed"], traffic.len());
}

#[tokio::test]
async fn a_flood_neither_hides_an_earlier_key_nor_keeps_a_later_one_out() {
    let limiter = Site::default().limiter(api(by_identity(Rule::new(0, "1h"))));
    let app = admin(&limiter).router();
    (0..30).for_each(|_| check(&limiter, "early"));
    (0..50_000).for_each(|key| check(&limiter, key));
    (0..20).for_each(|_| check(&limiter, "late"));
    let top = columns(&get(&app, "rules/api/top?by=refused").await, &["key", "refused"]);
    assert_eq!([&top[0], &top[1]], [&json!(["early", 30]), &json!(["late", 20])]);
}

#[tokio::test]
async fn used_is_the_cost_after_settlements_and_a_long_key_is_cut() {
    let limiter = Site::default().limiter(api(by_identity(Rule::new(1_000, "1h"))));
    let app = admin(&limiter).router();
    let long = "k".repeat(5_000);
    for (key, reserved, actual) in [("a", 500, 20), ("b", 10, 70), ("c", 300, 0), (&long, 5, 5)] {
        let receipt = limiter.query("api", key).cost(reserved).reserve().await.unwrap();
        let settle = move || receipt.settle(actual).now_or_never().unwrap().unwrap();
        std::thread::spawn(settle).join().unwrap();
    }
    let top = get(&app, "rules/api/top?by=used").await;
    let cut = format!("…{}", &long[..32]);
    assert_eq!(columns(&top, &["key", "used"]), json!([["b", 70], ["a", 20], [cut, 5]]));
    assert_eq!(top[2]["id"], Value::Null);
}

on_each_store!(counts_cover_about_the_last_hour);

async fn counts_cover_about_the_last_hour(site: Site) {
    let limiter = site.limiter(api(by_identity(Rule::new(2, "1m"))));
    let app = admin(&limiter).router();
    let seen = async || {
        let counts = columns(&get(&app, "rules").await["rules"], &["counts"]);
        let top = columns(&get(&app, "rules/api/top").await, &["used", "refused"]);
        json!([counts[0][0]["allowed"], counts[0][0]["refused"], top])
    };
    passes(&limiter, 5).await;
    site.at(3_595.0);
    passes(&limiter, 3).await;
    assert_eq!(seen().await, json!([4, 4, [[4, 4]]]));
    let chart = get(&app, "rules/api/chart").await;
    let ends = |name: &str| json!([chart[name][0], chart[name][1], chart[name][359]]);
    assert_eq!([ends("allowed"), ends("refused")], [json!([2, 0, 2]), json!([3, 0, 1])]);
    assert_eq!(chart["end"], 3_600_000);

    site.at(4_500.0);
    assert_eq!(seen().await, json!([2, 1, [[2, 1]]]));
    site.at(9_000.0);
    assert_eq!(seen().await, json!([0, 0, []]));
}

#[tokio::test]
async fn a_shadow_rule_lists_whom_it_would_refuse() {
    let limiter = Site::default().limiter(api(by_identity(Rule::new(2, "1m").shadow())));
    let app = admin(&limiter).router();
    passes(&limiter, 5).await;
    let counts = json!({ "allowed": 2, "refused": 0, "shadowRefused": 3 });
    assert_eq!(get(&app, "rules").await["rules"][0]["counts"], counts);
    assert_eq!(get(&app, "rules/api/top").await[0]["refused"], 3);
}

#[tokio::test]
async fn what_if_agrees_with_a_limiter_that_has_that_limit() {
    let run = |limit| {
        let limiter = Site::default().limiter(api(Rule::of(Algorithm::FixedWindow, limit, "1h")));
        let app = admin(&limiter).router();
        for requests in [1, 7, 100, 101, 260, 1_500, 2_100] {
            (0..requests).for_each(|_| check(&limiter, requests));
        }
        app
    };
    let app = run(2_000);
    for (asked, limit) in [(0, 0), (7, 7), (100, 100), (101, 110), (250, 250), (1_234, 1_300)] {
        let truth = get(&run(limit), "rules").await["rules"][0]["counts"]["refused"].take();
        assert_eq!(
            get(&app, &format!("rules/api/what-if?limit={asked}")).await,
            json!({ "limit": limit, "requests": 4_069, "refused": 100, "wouldRefuse": truth, "peak": 2_000 })
        );
    }
    assert_eq!(get(&app, "rules/api/what-if?limit=4294967295").await["wouldRefuse"], 100);
}
