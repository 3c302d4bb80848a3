//! `RedisStore` on servers that are set up as managed services and proxies are.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tidegate::{
    Limiter, OnStoreError, RedisStore, Rule, RulesBuilder,
    store::{Store, StoreErrorKind, conformance},
};
use tidegate_tests::{Redis, Relay, Twemproxy};

use crate::support::{Log, PATIENT, api, passes};

/// A rule under which a call that the store does not answer is an error.
fn strict(limit: u32) -> Rule {
    Rule::new(limit, "366d").on_store_error(OnStoreError::Deny)
}

fn limiter(rules: RulesBuilder, store: RedisStore) -> Limiter {
    Limiter::builder(rules.build().unwrap()).store(store).deadline(PATIENT).build()
}

fn pool(url: &str) -> deadpool_redis::Pool {
    let mut config = deadpool_redis::Config::from_url(url);
    config.pool = Some(deadpool_redis::PoolConfig::new(32));
    config.create_pool(Some(deadpool_redis::Runtime::Tokio1)).unwrap()
}

/// `connect` fails with these words, and so does the first contact of a lazy store.
async fn assert_refused(url: &str, words: &str) {
    let at_start = RedisStore::connect(url).await.unwrap_err();
    let lazy = limiter(api(strict(5)), RedisStore::connect_lazy(url).unwrap());
    let at_first_call = lazy.check("api", "key").await.unwrap_err();
    for error in [&at_start, at_first_call.store_error().unwrap()] {
        assert!(error.to_string().contains(words), "{error}");
    }
}

/// 64 clients at once each get exactly their limit, under one rule and beside a shared one.
async fn assert_exact(store: RedisStore) {
    let rules = api(strict(20)).rule("own", strict(20)).rule("shared", strict(1_000_000));
    let limiter = limiter(rules, store);
    let client = async |key: u32| {
        let mut passed = [0; 2];
        for _ in 0..30 {
            let both = limiter.all([limiter.query("own", key), limiter.query("shared", ())]);
            passed[0] += u32::from(both.limit().await.is_ok());
            passed[1] += u32::from(limiter.check("api", key).await.unwrap().is_allowed());
        }
        passed
    };
    assert_eq!(join_all((0..64).map(client)).await, [[20; 2]; 64]);
    assert_eq!(limiter.peek("shared", ()).await.unwrap().remaining(), 1_000_000 - 64 * 20);
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_server_that_cannot_take_a_charge_is_named_with_the_remedy() {
    let primary = Redis::start();
    let replica = Redis::replica_of(&primary);
    assert_refused(&replica.url(), "this is a replica; connect to the primary").await;
    for (setting, remedy) in [
        ("maxmemory 1", "raise its maxmemory"),
        ("min-replicas-to-write 1", "lower min-replicas-to-write"),
        ("requirepass s3cret", "check the user and the password"),
        ("user default on nopass ~* +@all -@scripting", "let the user run scripts"),
        ("user default on nopass ~* +@all -set", "read, write and delete"),
        ("user default on nopass ~* +@all -mget", "read, write and delete"),
        ("rename-command eval \"\"", "must be able to run Lua scripts"),
    ] {
        assert_refused(&Redis::with_config(setting).url(), remedy).await;
    }

    let error = RedisStore::from_pool(pool(&replica.url())).verified().await.unwrap_err();
    let cause = error.cause_as::<redis::RedisError>();
    assert!(cause.unwrap().code().is_some(), "{error}");
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_database_that_cannot_be_selected_is_named_with_the_remedy() {
    let in_database =
        |redis: &Redis, number| format!("{}/{number}", redis.url().trim_end_matches('/'));
    assert_refused(&in_database(&Redis::start(), 99), "check the database's number").await;
    let no_select = Redis::with_config("user default on nopass ~* +@all -select");
    assert_refused(&in_database(&no_select, 2), "let the user run SELECT").await;
}

#[tokio::test(start_paused = true)]
async fn a_server_that_stays_silent_at_the_start_is_named_with_the_remedy() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for scheme in ["redis", "rediss", "redis+cluster"] {
        let url = format!("{scheme}://{}", silent.local_addr().unwrap());
        let error = RedisStore::connect(&url).await.unwrap_err();
        assert_eq!(error.kind(), StoreErrorKind::Timeout);
        assert!(error.to_string().contains("rediss:// only if it has TLS"), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn verified_checks_the_keys_under_the_stores_own_prefix() {
    let redis = Redis::with_config("user default on nopass ~shop:* +@all");
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    assert_eq!(store.clone().verified().await.unwrap_err().kind(), StoreErrorKind::Denied);
    store.prefix("shop").unwrap().verified().await.unwrap();
    assert!(redis.keys().is_empty(), "the check leaves nothing behind");
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn peeks_at_a_replica_do_not_pass_for_a_store_that_works() {
    let primary = Redis::start();
    let replica = Redis::replica_of(&primary);
    let connections =
        || replica.info("total_connections_received").unwrap().parse::<u32>().unwrap();
    let rules = api(Rule::new(1_000, "1h")).build().unwrap();
    let limiter = Limiter::builder(rules).store(RedisStore::connect_lazy(&replica.url()).unwrap());
    let (limiter, before) = (limiter.build(), connections());
    for _ in 0..200 {
        assert!(limiter.peek("api", "key").await.unwrap().is_degraded());
        assert!(limiter.check("api", "key").await.unwrap().is_degraded());
    }
    assert!(connections() - before < 50);
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn where_only_the_clock_is_denied_the_store_uses_its_own() {
    let log = Log::capture();
    let denied = "user default on nopass ~* +@all -time";
    let (plain, renamed) =
        (Redis::with_config(denied), Redis::with_config("rename-command time \"\""));
    let clustered = Redis::cluster_of_one(denied);
    for url in [plain.url(), renamed.url(), clustered.url().replace("redis", "redis+cluster")] {
        assert_exact(RedisStore::connect_lazy(&url).unwrap()).await;
    }
    assert_eq!(log.count("denies TIME"), 3);
    RedisStore::connect(&plain.url()).await.unwrap();
}

/// The old primary keeps its connections open, and the name leads to the new one.
#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn after_a_failover_every_kind_of_store_finds_the_new_primary() {
    for serves_stale_data in ["yes", "no"] {
        let old = Redis::with_config(&format!("replica-serve-stale-data {serves_stale_data}"));
        let (new, name) = (Redis::start(), Relay::to(old.port, Duration::ZERO));
        let (url, pool) = (name.url("redis"), pool(&name.url("redis")));
        drop(join_all((0..32).map(|_| pool.get())).await);
        let manager = redis::Client::open(&*url).unwrap().get_connection_manager().await.unwrap();
        let limiters = [
            RedisStore::connect_lazy(&url).unwrap(),
            RedisStore::from_pool(pool),
            RedisStore::from_connection(manager),
        ]
        .map(|store| limiter(api(strict(1_000)), store));
        assert_eq!(join_all(limiters.iter().map(|limiter| passes(limiter, 1))).await, [1; 3]);

        name.redirect(new.port);
        // A primary that never answers leaves the replica stale.
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        old.run::<()>(&format!("REPLICAOF 127.0.0.1 {}", silent.local_addr().unwrap().port()));
        let failures = async |limiter: &Limiter| {
            let (started, mut failures) = (Instant::now(), 0);
            while limiter.check("api", "key").await.is_err() && started.elapsed() < PATIENT {
                failures += 1;
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            failures
        };
        let failures = join_all(limiters.iter().map(failures)).await;
        assert!(failures.iter().all(|count| (1..20).contains(count)), "{failures:?}");
        assert_eq!(limiters[0].peek("api", "key").await.unwrap().remaining(), 997);
    }
}

#[tokio::test]
#[ignore = "needs redis-server and twemproxy: run tests/run.sh"]
async fn limits_hold_behind_a_sharding_proxy() {
    let proxy = Twemproxy::with_config("hash_tag: \"{}\"");
    assert_exact(RedisStore::connect_lazy(&proxy.url).unwrap()).await;
    assert!(proxy.shards.iter().all(|shard| shard.keys().iter().any(|key| key.ends_with(":api"))));
    conformance::run(&RedisStore::connect(&proxy.url).await.unwrap()).await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server and twemproxy: run tests/run.sh"]
async fn a_proxy_that_ignores_hash_tags_is_refused() {
    assert_refused(&Twemproxy::with_config("").url, "hash_tag").await;
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn one_endpoint_that_refuses_scripts_across_slots_works_under_a_plain_url() {
    let redis = Redis::cluster_of_one("");
    redis.run::<()>("ACL SETUSER default -cluster");
    assert_exact(RedisStore::connect(&redis.url()).await.unwrap()).await;
    redis.run::<()>("FLUSHALL");
    assert_exact(RedisStore::from_pool(pool(&redis.url()))).await;
    assert_refused(&redis.url().replace("redis", "redis+cluster"), "use a redis:// URL").await;
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn an_endpoint_that_puts_err_before_crossslot_works_too() {
    let redis = Redis::cluster_of_one("");
    let relay = Relay::to(redis.port, Duration::ZERO);
    relay.rewrite_replies("-CROSSSLOT", "-ERR CROSSSLOT");
    assert_exact(RedisStore::connect(&relay.url("redis")).await.unwrap()).await;
}

#[tokio::test]
#[ignore = "needs redis-server and twemproxy: run tests/run.sh"]
async fn a_cluster_and_an_endpoint_that_hides_several_servers_are_sharded() {
    let (plain, node) = (Redis::start(), Redis::cluster_of_one(""));
    let proxy = Twemproxy::with_config("hash_tag: \"{}\"");
    for (url, is_sharded) in [(plain.url(), false), (node.url(), true), (proxy.url.clone(), true)] {
        assert_eq!(RedisStore::connect(&url).await.unwrap().is_sharded(), is_sharded);
    }
    assert!(RedisStore::connect_lazy("redis+cluster://127.0.0.1:1").unwrap().is_sharded());
}

#[tokio::test]
#[ignore = "needs redis-server and twemproxy: run tests/run.sh"]
async fn a_server_that_evicts_gets_one_warning_if_it_tells_its_policy() {
    let evicting = "maxmemory 1gb\nmaxmemory-policy volatile-lru";
    for (redis, scheme, warnings) in [
        (Redis::with_config(evicting), "redis", 1),
        (Redis::cluster_of_one(evicting), "redis+cluster", 1),
        (Redis::with_config("maxmemory 1gb"), "redis", 0),
        (Redis::with_config("maxmemory-policy allkeys-lru"), "redis", 0),
        (
            Redis::with_config(&format!("{evicting}\nuser default on nopass ~* +@all -info")),
            "redis",
            0,
        ),
    ] {
        let log = Log::capture();
        let store = RedisStore::connect(&redis.url().replace("redis", scheme)).await.unwrap();
        redis.run::<()>("CLIENT KILL TYPE normal");
        tokio::time::sleep(Duration::from_millis(150)).await;
        store.verified().await.unwrap();
        assert_eq!(log.count("maxmemory-policy to noeviction"), warnings, "{}", log.text());
    }

    let (log, proxy) = (Log::capture(), Twemproxy::with_config("hash_tag: \"{}\""));
    for shard in &proxy.shards {
        evicting.lines().for_each(|setting| shard.run(&format!("CONFIG SET {setting}")));
    }
    RedisStore::connect(&proxy.url).await.unwrap();
    assert_eq!(log.count("volatile-lru"), 1);
}
