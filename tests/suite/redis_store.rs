//! `RedisStore` on healthy servers.

use std::time::Duration;

use futures_util::{future::join_all, poll};
use tidegate::{
    Algorithm, KeyBy, Limiter, ManualClock, RateLimitLayer, RedisStore, Rule, RulesBuilder,
    store::{StoreErrorKind, conformance},
};
use tidegate_tests::{Redis, RedisCluster};

use crate::support::{Log, PATIENT, api, behind, from, passes, request, statuses};

pub(crate) async fn limiter_at(url: &str, rules: RulesBuilder) -> Limiter {
    let store = RedisStore::connect(url).await.unwrap();
    Limiter::builder(rules.build().unwrap()).store(store).deadline(PATIENT).build()
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn one_node_conforms_alone_and_in_batches() {
    let redis = Redis::start();
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    conformance::run(&store).await.unwrap();
    for compared in join_all((100..130).map(|seed| conformance::run_random(&store, seed, 20))).await
    {
        compared.unwrap();
    }
    assert_eq!(
        redis
            .info("db0")
            .unwrap()
            .split(',')
            .take(2)
            .map(|part| part.split('=').nth(1))
            .collect::<std::collections::HashSet<_>>()
            .len(),
        1,
        "every key expires"
    );
}

/// Calls that share a key and a script run see each other, whatever they are.
#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_batch_on_one_key_equals_its_calls_one_by_one() {
    use tidegate::store::{Ask, Call, Item, Op, Record, Store};
    let (redis, mut rng) = (Redis::start(), fastrand::Rng::with_seed(6));
    let store = RedisStore::connect(&redis.url()).await.unwrap();
    for algorithm in Algorithm::ALL {
        let (quota, mut record, mut now) =
            (tidegate::Quota::of(algorithm, 7, "1s").unwrap(), Record::default(), 0);
        for _ in 0..20 {
            let mut call = |_| {
                now += rng.u64(..60_000);
                let ops = [
                    Op::Charge,
                    Op::Charge,
                    Op::Charge,
                    Op::Peek,
                    Op::Settle { charged: 0, stamp: 0 },
                    Op::Reset,
                ];
                let ask = Ask {
                    block_for: rng.u64(..2) * 200_000,
                    ..Ask::new(quota, rng.u32(1..=quota.max_cost()))
                };
                Call::new(
                    ops[rng.usize(..6)],
                    [Item { rule: "api".into(), key: tidegate::Key::new(1).digest(), ask }],
                    Some(now),
                    PATIENT,
                )
            };
            let calls: Vec<Call> = (0..25).map(&mut call).collect();
            for (call, got) in
                calls.iter().zip(join_all(calls.iter().map(|call| store.run(call))).await)
            {
                let ask = call.items[0].ask;
                let expected = record.apply_one(call.op, &ask, true, call.now.unwrap());
                assert_eq!(
                    got.unwrap()[0].outcome(&quota, ask.cost),
                    expected.outcome(&quota, ask.cost),
                    "{call:?}"
                );
            }
        }
    }
    assert!(redis.calls_of(&["evalsha"]) <= 102);
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_cluster_conforms_and_keeps_a_clients_rules_together() {
    let cluster = RedisCluster::start();
    let first_node = cluster.url().split(',').next().unwrap().to_owned();
    let app = behind(RateLimitLayer::new(
        limiter_at(&first_node, api(Rule::new(5, "1m")).rule("b", Rule::gcra(1, "1h"))).await,
    ));
    assert_eq!(
        statuses(&app, (0..90).map(|host| from(&format!("192.0.2.{host}")))).await,
        [200; 90]
    );
    for node in &cluster.nodes {
        let keys = node.keys();
        assert!(
            keys.len() >= 30
                && keys.iter().filter(|key| key.ends_with(":b")).count() * 2 == keys.len(),
            "{keys:?}"
        );
    }
    conformance::run(&RedisStore::connect(&cluster.url()).await.unwrap()).await.unwrap();

    let error = RedisStore::connect(&cluster.nodes[0].url()).await.unwrap_err();
    assert!(error.to_string().contains("redis+cluster://"), "{error}");
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn the_callers_connection_or_pool_shares_the_counters() {
    let redis = Redis::start();
    let client = redis::Client::open(redis.url()).unwrap();
    let mut config = deadpool_redis::Config::from_url(redis.url());
    config.pool = Some(deadpool_redis::PoolConfig::new(1));
    let pool = config.create_pool(Some(deadpool_redis::Runtime::Tokio1)).unwrap();
    let stores = [
        RedisStore::from_connection(client.get_multiplexed_async_connection().await.unwrap()),
        RedisStore::from_connection(client.get_connection_manager().await.unwrap()),
        RedisStore::from_pool(pool.clone()),
        RedisStore::from_pool(pool.clone()).prefix("another app").unwrap(),
    ];
    for (store, remaining) in stores.into_iter().zip([4, 3, 2, 4]) {
        let limiter = Limiter::builder(api(Rule::new(5, "1m")).build().unwrap())
            .store(store)
            .deadline(PATIENT)
            .build();
        let decision = limiter.check("api", "key").await.unwrap();
        assert_eq!((decision.remaining(), decision.is_degraded()), (remaining, false));
        assert!(pool.get().await.is_ok(), "the pool is not starved");
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn credentials_and_keys_are_used_and_never_shown() {
    let log = Log::capture();
    let redis = Redis::with_config(
        "user app on >s3cret@pw ~shop:* +@scripting +time +mget +set +del +select",
    );
    let url = |password: &str| format!("redis://app:{password}@127.0.0.1:{}/3", redis.port);
    let store = RedisStore::connect(&url("s3cret%40pw")).await.unwrap().prefix("shop").unwrap();
    let limiter = Limiter::builder(api(Rule::new(5, "1m")).build().unwrap())
        .store(store.clone())
        .deadline(PATIENT)
        .build();
    assert!(!limiter.check("api", "s3cret-key").await.unwrap().is_degraded());
    assert!(redis.info("db3").unwrap().starts_with("keys=1,expires=1"));
    redis.run::<()>("SWAPDB 0 3");
    let stored = redis.keys().remove(0);

    let wrong = RedisStore::connect(&url("s3cret-wrong")).await.unwrap_err();
    assert_eq!(wrong.kind(), StoreErrorKind::Denied);
    let lazy = RedisStore::connect_lazy(&url("s3cret-wrong")).unwrap();
    let lazy = Limiter::builder(api(Rule::new(5, "1m")).build().unwrap()).store(lazy).build();
    assert!(lazy.check("api", "s3cret-key").await.unwrap().is_degraded());
    let malformed = ["redis://:s3cret@host:port", "redis+cluster://:s3cret@", "http://s3cret@host"];
    let malformed = malformed.map(|url| RedisStore::connect_lazy(url).unwrap_err());
    assert!(malformed.iter().all(|error| error.kind() == StoreErrorKind::Config));

    let value: String = redis.run(&format!("GET {stored}"));
    let everything =
        format!("{stored} {value} {store:?} {limiter:?} {wrong:?} {malformed:?} {}", log.text());
    assert!(log.count("store failed") == 1 && !everything.contains("s3cret"), "{everything}");
}

#[tokio::test]
async fn connect_reports_a_wrong_address_and_connect_lazy_starts_anyway() {
    let url = format!("redis://127.0.0.1:{}", tidegate_tests::free_port());
    assert!(RedisStore::connect(&url).await.unwrap_err().to_string().contains("refused"));
    let store = RedisStore::connect_lazy(&url).unwrap();
    assert!(store.clone().prefix("a{b}").is_err());
    assert_eq!(
        passes(&Limiter::builder(api(Rule::new(2, "1m")).build().unwrap()).store(store).build(), 5)
            .await,
        2
    );
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn every_key_expires_and_peeks_and_refusals_write_nothing() {
    let redis = Redis::start();
    for algorithm in Algorithm::ALL {
        let limiter = limiter_at(&redis.url(), api(Rule::of(algorithm, 3, "1h"))).await;
        limiter.query("api", "refunded").reserve().await.unwrap().refund().await.unwrap();
        while passes(&limiter, 1).await == 1 {}
        let other = limiter_at(&redis.url(), api(Rule::of(algorithm, 3, "1h"))).await;
        let writes = redis.calls_of(&["set", "del"]);
        assert!(limiter.peek("api", "new").await.unwrap().is_allowed());
        assert_eq!(passes(&other, 1).await, 0);
        assert_eq!(redis.calls_of(&["set", "del"]), writes);
    }
    for key in redis.keys() {
        let life: i64 = redis.run(&format!("PTTL {key}"));
        assert!(life != -1 && life <= 7_201_002, "{key} lives {life} ms");
    }
}

/// What a released version stored must keep its meaning.
#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn format_1_is_written_and_read() {
    let redis = Redis::start();
    let clock = ManualClock::new(Duration::from_secs(1_800_000_000));
    let stored = [
        (Rule::fixed_window(7, "1m"), "f1m", "1800000060000000 2 0"),
        (Rule::sliding_window(7, "90s"), "s90s", "1800000180000000 2 0"),
        (Rule::sliding_log(7, "1d"), "l24h", "L000000000000000018000864000000001800086400000000"),
        (Rule::token_bucket(7, "1500ms"), "t1500ms", "1800000000428572 4 7"),
        (Rule::gcra(7, "1h").burst(6), "g1h", "1800001028571429 3 7"),
    ];
    for (rule, shape, value) in stored {
        let store = RedisStore::connect(&redis.url()).await.unwrap();
        let limiter = Limiter::builder(api(rule).build().unwrap())
            .store(store)
            .clock(clock.clone())
            .deadline(PATIENT)
            .build();
        let key = format!("tidegate:1:{{igkDnMuVNpfm4TIr}}:{shape}:api");
        assert!(limiter.check_n("api", "user-7", 2).await.unwrap().is_allowed());
        assert_eq!(
            (redis.keys(), redis.run::<String>(&format!("GET {key}"))),
            (vec![key.clone()], value.to_owned())
        );
        assert!(
            redis.run::<i64>(&format!("PTTL {key}")) > 50_000,
            "a supplied clock may stand still"
        );
        assert_eq!(limiter.peek("api", "user-7").await.unwrap().remaining(), 5);
        redis.run::<()>("FLUSHALL");
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_request_is_one_script_run_and_a_dropped_one_harms_no_other() {
    let redis = Redis::start();
    let rules = api(Rule::new(1_000, "1h"))
        .rule("b", Rule::new(9, "1h"))
        .rule("c", Rule::new(99, "1h").key(KeyBy::global()));
    let limiter = limiter_at(&redis.url(), rules).await;
    let runs = redis.calls_of(&["evalsha", "eval"]);
    assert_eq!(
        statuses(&behind(RateLimitLayer::new(limiter.clone())), [request("/")]).await,
        [200]
    );
    assert_eq!(redis.calls_of(&["evalsha", "eval"]), runs + 1);

    let mut calls: Vec<_> = (0..600).map(|turn| Box::pin(limiter.check("api", turn % 2))).collect();
    for call in &mut calls {
        assert!(poll!(tokio::task::unconstrained(call)).is_pending());
    }
    tokio::task::yield_now().await;
    let kept = join_all(calls.into_iter().step_by(2).collect::<Vec<_>>()).await;
    assert_eq!(
        Vec::from_iter(kept.into_iter().map(|kept| kept.unwrap().remaining())),
        Vec::from_iter((700..1_000).rev())
    );
    assert!(redis.calls_of(&["evalsha", "eval"]) <= runs + 8);
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn four_instances_with_a_thousand_calls_admit_exactly_the_limit() {
    let redis = Redis::start();
    let instance = async |_| {
        let limiter = limiter_at(&redis.url(), api(Rule::sliding_log(100, "1 day"))).await;
        join_all((0..250).map(|_| passes(&limiter, 1))).await.iter().sum::<u32>()
    };
    assert_eq!(join_all((0..4).map(instance)).await.iter().sum::<u32>(), 100);
}
