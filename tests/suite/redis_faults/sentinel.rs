//! Redis under three Sentinels, from a URL and from the app's pool.

use std::time::{Duration, Instant};

use deadpool_redis::{
    RedisConnectionInfo, Runtime,
    sentinel::{Config, SentinelNodeConnectionInfo, SentinelServerType},
};
use tidegate::{Limiter, RedisStore, Rule, store::StoreErrorKind};
use tidegate_tests::{Redis, RedisSentinel, free_port, wait_until};
use tokio::time::sleep;

use super::{DEADLINE, Load, answers::charge};
use crate::support::{PATIENT, api};

const MANUALS_ACL: &str = "user app on >s3cret ~tidegate:* +@scripting +time +mget +set +del";

/// A store on a pool, with the password of the user `app` or as the default user.
pub(super) fn pooled(group: &RedisSentinel, password: Option<&str>) -> RedisStore {
    let urls = Vec::from_iter(group.sentinels.iter().map(Redis::url));
    let mut config = Config::from_urls(urls, "main".into(), SentinelServerType::Master);
    config.node_connection_info = password.map(|password| SentinelNodeConnectionInfo {
        tls_mode: None,
        redis_connection_info: Some(RedisConnectionInfo {
            username: Some("app".into()),
            password: Some(password.into()),
            ..Default::default()
        }),
    });
    RedisStore::from_sentinel_pool(config.create_pool(Some(Runtime::Tokio1)).unwrap())
}

fn by_url(group: &RedisSentinel) -> RedisStore {
    RedisStore::connect_lazy(&group.url()).unwrap()
}

/// Whether the two loads' limiters share the limit of a new key exactly, on `primary`.
fn are_exact(loads: &[Load; 2], primary: &Redis) -> bool {
    let counters = || primary.run::<Vec<String>>("KEYS *:few").len();
    let (key, before) = (fastrand::u64(..), counters());
    let is_right = |(load, turn): (&Load, u32)| {
        let decision = load.runtime.block_on(load.limiter.check("few", key)).unwrap();
        decision.is_allowed() == (turn < 5) && !decision.is_degraded()
    };
    loads.iter().cycle().zip(0..8).all(is_right) && counters() > before
}

/// Runs `fail` under the load of two processes, and gives the time from the switch to exact counts.
fn fail_over(store: fn(&RedisSentinel) -> RedisStore, fail: impl Fn(&RedisSentinel)) -> Duration {
    let group = RedisSentinel::start();
    let loads = [(); 2].map(|()| Load::start(store(&group), DEADLINE));
    assert!(are_exact(&loads, &group.primary));
    fail(&group);
    wait_until("a Sentinel has switched", || group.sentinels_switched() > 0);
    let switch = Instant::now();
    wait_until("the counts are exact", || are_exact(&loads, &group.replica));
    let took = switch.elapsed();
    for load in &loads {
        load.until_all_use_redis();
    }
    assert!(are_exact(&loads, &group.replica));
    println!("exact {took:?} after the switch");
    took
}

#[test]
#[ignore = "needs redis-server: run tests/run.sh"]
fn a_planned_failover_is_followed_within_a_second() {
    for store in [by_url, |group: &RedisSentinel| pooled(group, None)] {
        let took = fail_over(store, |group| group.sentinels[1].run("SENTINEL FAILOVER main"));
        assert!(took < Duration::from_secs(1), "{took:?}");
    }
}

#[test]
#[ignore = "needs redis-server: run tests/run.sh"]
fn an_unplanned_failover_ends_in_exact_counts_within_two_seconds() {
    for signal in ["KILL", "STOP"] {
        let took = fail_over(by_url, |group| group.primary.process.signal(signal));
        assert!(took < Duration::from_secs(2), "{signal}: {took:?}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn silent_sentinels_cost_a_url_nothing_and_a_pool_about_a_second_each() {
    let group = RedisSentinel::start();
    for silent in 1..=2 {
        group.sentinels[silent - 1].process.signal("STOP");
        let started = Instant::now();
        RedisStore::connect(&group.url()).await.unwrap();
        assert!(started.elapsed() < Duration::from_millis(900), "{:?}", started.elapsed());

        let limiter = Limiter::builder(api(Rule::new(1_000, "1h")).build().unwrap());
        let (limiter, started) = (limiter.store(pooled(&group, None)).build(), Instant::now());
        while limiter.check("api", "key").await.unwrap().is_degraded() {
            assert!(started.elapsed() < Duration::from_secs(silent as u64 + 2));
            sleep(Duration::from_millis(20)).await;
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn the_primary_stays_in_use_when_every_sentinel_is_gone() {
    let mut group = RedisSentinel::start();
    let store = RedisStore::connect(&group.url()).await.unwrap();
    group.sentinels.iter_mut().for_each(|sentinel| sentinel.process.kill());
    group.primary.run::<()>("CLIENT KILL TYPE normal");
    sleep(Duration::from_secs(1)).await;
    assert_eq!(charge(&store, 0, PATIENT).await, Ok(1));
    let error = RedisStore::connect(&group.url()).await.unwrap_err().to_string();
    assert!(error.contains("the Sentinel at 127.0.0.1") && error.contains("refused"), "{error}");
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_sentinel_that_missed_a_failover_is_outranked() {
    let (old, new) = (Redis::start(), Redis::start());
    let sentinels = [(&old, 0), (&new, 1), (&old, 0)].map(|(primary, epoch)| {
        Redis::sentinel(primary.port, &format!("sentinel config-epoch main {epoch}"))
    });
    let group = RedisSentinel { primary: old, replica: new, sentinels };
    let store = RedisStore::connect(&group.url()).await.unwrap();
    sleep(Duration::from_secs(1)).await;
    for used in 1..=10 {
        assert_eq!(charge(&store, 0, PATIENT).await, Ok(used));
        sleep(Duration::from_millis(50)).await;
    }
    let counters = |redis: &Redis| redis.run::<Vec<String>>("KEYS *:api").len();
    assert_eq!((counters(&group.primary), counters(&group.replica)), (0, 1));
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn the_manuals_acl_serves_a_url_and_a_pool_is_told_to_add_role() {
    let group = RedisSentinel::with_config(MANUALS_ACL);
    RedisStore::connect(&group.url().replace("//", "//app:s3cret@")).await.unwrap();
    let error = pooled(&group, Some("s3cret")).verified().await.unwrap_err();
    assert!(error.to_string().contains("+role"), "{error}");
    group.primary.run::<()>("ACL SETUSER app +role");
    pooled(&group, Some("s3cret")).verified().await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn the_url_gives_a_database_and_each_login_and_a_wrong_part_is_named() {
    let primary = Redis::with_config(&format!("{MANUALS_ACL} +select"));
    let sentinels = [(); 2].map(|()| Redis::sentinel(primary.port, "requirepass s3cret@too"));
    let hosts = [free_port(), sentinels[0].port, sentinels[1].port];
    let hosts = hosts.map(|port| format!("127.0.0.1:{port}")).join(",");
    let url = format!("redis+sentinel://app:s3cret@{hosts}/main/3?sentinel_password=s3cret%40too");
    let store = RedisStore::connect(&url).await.unwrap();
    assert_eq!(charge(&store, 0, PATIENT).await, Ok(1));
    assert!(primary.info("db3").unwrap().starts_with("keys=1,"));
    RedisStore::connect(&format!("{url}&sentinel_username=default")).await.unwrap();

    let not_a_sentinel = format!("redis+sentinel://127.0.0.1:{}/main", primary.port);
    for (url, kind, words) in [
        (url.replace("%40too", ""), StoreErrorKind::Denied, "sentinel_password"),
        (url.replace("sentinel_password", "other"), StoreErrorKind::Denied, "sentinel_password"),
        (format!("{url}&sentinel_username=other"), StoreErrorKind::Denied, "sentinel_username"),
        (url.replace("app:", "other:"), StoreErrorKind::Denied, "check the user"),
        (url.replace("main", "other"), StoreErrorKind::Config, "no primary \"other\""),
        (url.replace("/main/3", ""), StoreErrorKind::Config, "/NAME"),
        ("redis+sentinel://localhost:1/s3cret@127.0.0.1".into(), StoreErrorKind::Config, "/NAME"),
        (not_a_sentinel, StoreErrorKind::Config, "the port is a Sentinel's"),
    ] {
        let error = RedisStore::connect(&url).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
        assert!(!format!("{error:?}").contains("s3cret"), "{error:?}");
    }
}
