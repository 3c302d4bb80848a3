//! A change of rules hands out no fresh quota, and lifts no penalty.

use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use tidegate::{Algorithm, Limiter, RateLimitLayer, Rule, Rules, WhenFull};
use tokio::time::sleep;

use crate::{
    flaky_store::{FlakyStore, Health},
    support::{
        PATIENT, Site, api, behind, passes, reload, request, send, spendable_at_once, statuses,
    },
};

on_each_store!(
    usage_stays_through_any_change_and_other_keys_get_the_new_limit,
    a_shorter_window_scales_the_former_counters_limit,
    a_former_counter_asks_for_no_wait_past_its_own_end,
    a_penalty_stays_through_any_change_and_is_not_extended,
    a_penalty_on_a_former_counter_outlasts_an_equal_reload,
    a_penalty_outlasts_its_setting_and_then_its_counter,
    a_rule_that_leaves_the_shadow_brings_usage_and_no_penalty,
    a_former_penalty_is_reported_beside_the_other_rules,
    a_removed_rule_comes_back_with_its_counters,
    a_receipt_and_a_reset_reach_the_former_counter,
    a_limiter_that_reloaded_shares_its_counter_with_one_that_restarted,
    no_change_hands_out_fresh_quota,
);

async fn usage_stays_through_any_change_and_other_keys_get_the_new_limit(site: Site) {
    let mut changes = vec![
        (Rule::new(10, "1m"), Rule::new(30, "1m"), 30),
        (Rule::new(30, "1m"), Rule::new(10, "1m"), 10),
        (Rule::new(30, "1m"), Rule::new(40, "1m"), 40),
        (Rule::new(10, "1m"), Rule::new(12, "1h"), 12),
    ];
    for old in Algorithm::ALL {
        changes
            .extend(Algorithm::ALL.map(|new| {
                (spendable_at_once(old, 9, "1m"), spendable_at_once(new, 12, "1m"), 12)
            }));
    }
    for (old, new, limit) in changes {
        let (limiter, change) = (site.limiter(api(old.clone())), format!("{old:?} to {new:?}"));
        assert_eq!(passes(&limiter, 8).await, 8);
        reload(&limiter, api(new));
        let standing = limiter.peek("api", "key").await.unwrap();
        assert_eq!((standing.limit(), standing.remaining()), (limit, limit - 8), "{change}");
        assert_eq!(passes(&limiter, 50).await, limit - 8, "{change}");
        assert!(limiter.check_n("api", "other", limit).await.unwrap().is_allowed(), "{change}");

        let wait = limiter.check("api", "key").await.unwrap().retry_after().unwrap();
        site.clock.advance(wait - Duration::from_micros(1));
        assert_eq!(passes(&limiter, 1).await, 0, "{change}");
        site.clock.advance(Duration::from_micros(1));
        assert_eq!(passes(&limiter, 1).await, 1, "{change}");
    }
}

async fn a_shorter_window_scales_the_former_counters_limit(site: Site) {
    let limiter = site.limiter(api(Rule::fixed_window(100, "1h")));
    assert!(limiter.check_n("api", "key", 100).await.unwrap().is_allowed());
    reload(&limiter, api(Rule::fixed_window(35, "20m")));
    for (minute, passed) in [(0.0, 5), (20.0, 0), (60.0, 35)] {
        site.at(minute * 60.0);
        assert_eq!(passes(&limiter, 40).await, passed, "at minute {minute}");
    }
}

async fn a_former_counter_asks_for_no_wait_past_its_own_end(site: Site) {
    let limiter = site.limiter(api(Rule::sliding_log(10, "1h")));
    reload(&limiter, api(Rule::token_bucket(10, "1h")));
    site.at(3_000.0);
    assert_eq!(passes(&limiter, 11).await, 10);
    let wait = limiter.check("api", "key").await.unwrap().retry_after();
    assert_eq!(wait, Some(Duration::from_secs(600)));
    site.at(3_600.0);
    assert_eq!(passes(&limiter, 2).await, 1);
}

async fn a_penalty_stays_through_any_change_and_is_not_extended(site: Site) {
    let strict = |rule: Rule| rule.block_for("1h");
    for new in [
        strict(Rule::new(5, "1m")),
        strict(Rule::new(30, "1m")),
        strict(Rule::gcra(1, "1s")),
        Rule::new(1_000_000, "1s"),
    ] {
        let limiter = site.limiter(api(strict(Rule::new(2, "1m"))));
        assert_eq!(passes(&limiter, 3).await, 2);
        reload(&limiter, api(new.clone()));
        for second in [1, 600, 3_599] {
            site.at(second as f64);
            assert_eq!(passes(&limiter, 40).await, 0, "{new:?} at {second}");
            let wait = limiter.check("api", "key").await.unwrap().retry_after();
            assert_eq!(wait, Some(Duration::from_secs(3_600 - second)), "{new:?}");
        }
        site.at(3_600.0);
        assert_eq!(passes(&limiter, 1).await, 1, "{new:?}");
    }
}

async fn a_penalty_on_a_former_counter_outlasts_an_equal_reload(site: Site) {
    let limiter = site.limiter(api(Rule::new(100, "1m")));
    passes(&limiter, 50).await;
    reload(&limiter, api(Rule::new(10, "1m")));
    let strict = || api(Rule::new(10, "1m").block_for("10m"));
    reload(&limiter, strict());
    assert_eq!(passes(&limiter, 1).await, 0);
    for (seconds, passed) in [(125.0, 0), (599.0, 0), (600.0, 1)] {
        site.at(seconds);
        assert!(reload(&limiter, strict()).is_empty());
        assert_eq!(passes(&limiter, 1).await, passed, "at {seconds} s");
    }
}

async fn a_penalty_outlasts_its_setting_and_then_its_counter(site: Site) {
    for is_removed_meanwhile in [false, true] {
        site.at(0.0);
        let limiter = site.limiter(api(Rule::new(2, "1m").block_for("1h")));
        passes(&limiter, 3).await;
        reload(&limiter, api(Rule::new(2, "1m")));
        for seconds in [120.0, 300.0].into_iter().filter(|_| is_removed_meanwhile) {
            site.at(seconds);
            limiter.reload(Rules::default()).unwrap();
        }
        site.at(400.0);
        reload(&limiter, api(Rule::new(30, "1m")));
        site.at(3_599.0);
        assert_eq!(passes(&limiter, 1).await, 0);
        site.at(3_600.0);
        assert_eq!(passes(&limiter, 1).await, 1);
    }
}

async fn a_rule_that_leaves_the_shadow_brings_usage_and_no_penalty(site: Site) {
    let limiter = site.limiter(api(Rule::new(2, "1m").block_for("1h").shadow()));
    assert_eq!(passes(&limiter, 3).await, 3);
    reload(&limiter, api(Rule::new(5, "1m").block_for("1h")));
    assert_eq!(passes(&limiter, 5).await, 3);
}

async fn a_former_penalty_is_reported_beside_the_other_rules(site: Site) {
    let rules = |limit| {
        api(Rule::new(limit, "1m").block_for("10m")).rule("day", Rule::fixed_window(2, "24h"))
    };
    let limiter = site.limiter(rules(2));
    let app = behind(RateLimitLayer::new(limiter.clone()));
    assert_eq!(statuses(&app, (0..3).map(|_| request("/"))).await, [200, 200, 429]);
    reload(&limiter, rules(30));
    site.at(100.0);
    for _ in 0..2 {
        assert_eq!(send(&app, request("/")).await.header("retry-after"), "86300");
    }
}

async fn a_removed_rule_comes_back_with_its_counters(site: Site) {
    let interruptions = [
        Rules::builder().rule("other", Rule::new(1, "1m")),
        api(Rule::new(0, "1m")),
        api(Rule::new(5, "1m").enabled(false)),
    ];
    for interruption in interruptions {
        for limit in [5, 25] {
            let limiter = site.limiter(api(Rule::new(5, "1m")));
            assert_eq!(passes(&limiter, 4).await, 4);
            (0..3).for_each(|_| drop(reload(&limiter, interruption.clone())));
            reload(&limiter, api(Rule::new(limit, "1m")));
            assert_eq!(passes(&limiter, 30).await, limit - 4, "{interruption:?}");
        }
    }
}

async fn a_receipt_and_a_reset_reach_the_former_counter(site: Site) {
    let limiter = site.limiter(
        Rules::builder().rule("first", Rule::new(1, "1m")).rule("api", Rule::new(10, "1m")),
    );
    let left = async || limiter.peek("api", "key").await.unwrap().remaining();
    let before = limiter.query("api", "key").cost(6).reserve().await.unwrap();
    reload(&limiter, api(Rule::new(30, "1m")));
    let after = limiter.query("api", "key").cost(9).reserve().await.unwrap();
    assert_eq!((left().await, after.decision().remaining()), (15, 15));
    after.settle(2).await.unwrap();
    assert_eq!(left().await, 22);
    before.settle(1).await.unwrap();
    assert_eq!(left().await, 27);
    assert!(limiter.reset("api", "key").await.unwrap());
    assert_eq!(left().await, 30);
}

async fn a_limiter_that_reloaded_shares_its_counter_with_one_that_restarted(site: Site) {
    let memory = tidegate::MemoryStore::new();
    let start = |limit| {
        let builder = Limiter::builder(api(Rule::new(limit, "1m")).build().unwrap());
        let builder = builder.clock(site.clock.clone()).deadline(PATIENT);
        match &site.redis {
            Some(redis) => builder.store(tidegate::RedisStore::connect_lazy(&redis.url()).unwrap()),
            None => builder.store(memory.clone()),
        }
        .build()
    };
    let (reloaded, restarted) = (start(10), start(30));
    reload(&reloaded, api(Rule::new(30, "1m")));
    assert_eq!([passes(&reloaded, 20).await, passes(&restarted, 20).await], [20, 10]);
}

/// While the clock stands still nothing is spent, so each rule can admit only what all the earlier
/// ones have left of its limit. A shorter window scales that limit for what a longer one counted.
async fn no_change_hands_out_fresh_quota(site: Site) {
    let mut rng = Rng::with_seed(13);
    for _ in 0..80 {
        let mut any_rule = || {
            let (limit, seconds) = (rng.u32(..45), [10, 15, 20][rng.usize(..3)]);
            let window = format!("{seconds}s");
            let algorithm = Algorithm::ALL.get(rng.usize(..7));
            let own = algorithm
                .map_or(Rule::new(limit, &window), |&it| spendable_at_once(it, limit, &window));
            (own, limit, seconds, rng.u32(..25))
        };
        let steps = [(); 3].map(|()| any_rule());
        let limiter = site.limiter(api(steps[0].0.clone()));
        // For each rule so far: its window, and what has been admitted since it began.
        let mut since: Vec<(u32, u32)> = Vec::new();
        for (own, limit, seconds, sent) in &steps {
            reload(&limiter, api(own.clone()));
            since.extend((*limit > 0).then_some((*seconds, 0)));
            let room = |&(window, used): &(u32, u32)| {
                (limit * window.max(*seconds)).div_ceil(*seconds).saturating_sub(used)
            };
            let expected = since.iter().map(room).min().unwrap_or(0).min(*sent);
            assert_eq!(passes(&limiter, *sent).await, expected, "{own:?} in {steps:#?}");
            since.iter_mut().for_each(|(_, used)| *used += expected);
        }
    }
}

/// With time passing, a greedy client gets no more than the loosest of the rules would give it.
#[tokio::test]
async fn changes_admit_no_more_than_the_loosest_rule() {
    let (site, mut rng) = (Site::default(), Rng::with_seed(14));
    let limiter = site.limiter(api(Rule::new(30, "1m")));
    let mut admitted = Vec::new();
    for second in 0..1_200 {
        let algorithm = Algorithm::ALL[rng.usize(..5)];
        let (limit, window) = [(30, "1m"), (15, "1m"), (10, "20s"), (25, "2m")][rng.usize(..4)];
        if second % 120 == 7 {
            reload(&limiter, api(spendable_at_once(algorithm, limit, window)));
        }
        admitted.push(passes(&limiter, 40).await);
        site.clock.advance(Duration::from_secs(1));
    }
    let most = admitted.windows(60).map(|minute| minute.iter().sum::<u32>()).max().unwrap();
    let total: u32 = admitted.iter().sum();
    assert!(most <= 60 && (200..=630).contains(&total), "{most} in a minute, {total} in twenty");
}

#[tokio::test]
async fn a_table_has_room_for_former_counters_until_they_are_spent() {
    for when_full in [WhenFull::Refuse, WhenFull::Evict] {
        let rule = |limit| api(Rule::new(limit, "1m").max_keys(100).when_full(when_full));
        let site = Site::default();
        let limiter = site.limiter(rule(30));
        let passing = async |keys: u32, cost| {
            let mut passed = 0;
            for key in 0..keys {
                passed += u32::from(limiter.query("api", key).cost(cost).limit().await.is_ok());
            }
            passed
        };
        assert_eq!(passing(90, 10).await, 90);
        reload(&limiter, rule(15));
        assert_eq!([passing(90, 5).await, passing(90, 1).await], [90, 0]);
        site.at(600.0);
        let room = if when_full == WhenFull::Refuse { 100 } else { 150 };
        assert_eq!(passing(150, 1).await, room);
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_stays_off_the_store_while_a_former_counter_may_hold_a_penalty() {
    for is_on_former_counter in [false, true] {
        let rule = |limit| api(Rule::new(limit, "1m").block_for("10m"));
        let (limiter, store, clock) = FlakyStore::behind(rule(30));
        passes(&limiter, if is_on_former_counter { 31 } else { 1 }).await;
        reload(&limiter, rule(10));
        sleep(Duration::from_secs(130)).await;
        passes(&limiter, 12).await;
        store.calls();
        store.set(Health::Slow(20));
        let flood = async |_| {
            while clock.millis() < 140_000 {
                assert_eq!(passes(&limiter, 1).await, 0);
                sleep(Duration::from_millis(50)).await;
            }
        };
        join_all((0..10).map(flood)).await;
        // Each of the two counters is read about once a second.
        let calls = store.calls();
        assert!((10..=24).contains(&calls), "{calls}");
        limiter.reset("api", "key").await.unwrap();
        assert_eq!(passes(&limiter, 1).await, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_log_does_not_grow_to_a_far_higher_limit() {
    let bounded = |rule: Rule| api(rule.max_keys(100).when_full(WhenFull::Refuse));
    for raised in [Rule::new(100, "1m"), Rule::new(120, "1h")] {
        let site = Site::default();
        let limiter = site.limiter(bounded(Rule::new(20, "1h")));
        reload(&limiter, bounded(raised));
        for _ in 0..600 {
            for key in (0..10).chain(0..100) {
                let _ = limiter.check("api", key).await.expect("the table has room");
            }
            site.clock.advance(Duration::from_secs(1));
        }
    }

    // A store sizes its batches by the limits of the logs in them.
    let (limiter, store, _) = FlakyStore::behind(api(Rule::new(20, "1h")));
    reload(&limiter, api(Rule::new(100, "1m")));
    passes(&limiter, 1).await;
    assert_eq!(store.largest_limit(), 100);
}
