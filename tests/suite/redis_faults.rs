//! `RedisStore` under load while its servers fail. These run in real time.

pub(crate) mod answers;
mod frozen_node;
mod sentinel;

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::join_all};
use tidegate::{Algorithm, ErrorKind, KeyBy, Limiter, RateLimitLayer, RedisStore, Rule};
use tidegate_tests::{Redis, RedisCluster, RedisSentinel, Relay, wait_until};
use tokio::runtime::Runtime;

use crate::{
    redis_store::limiter_at,
    support::{Log, PATIENT, api, behind, from, statuses},
};

const CALLERS: usize = 24;
const PLENTY: u32 = 1_000_000_000;
const DEADLINE: Duration = Duration::from_millis(250);

/// What one caller, with a key of its own, has seen.
#[derive(Clone, Copy, Debug, Default)]
struct Seen {
    from_redis: u32,
    degraded: u32,
    /// Degraded calls since Redis last answered.
    in_doubt: u32,
    used: u32,
    charged_twice: bool,
    slowest: Duration,
}

/// Callers that check without pause, for a minute at most.
struct Load {
    seen: Arc<Mutex<[Seen; CALLERS]>>,
    /// Beside the callers' rule, it has one named `few`, with a limit of 5.
    limiter: Limiter,
    runtime: Runtime,
}

impl Load {
    fn start(store: RedisStore, deadline: Duration) -> Self {
        let rules = api(Rule::fixed_window(PLENTY, "366d")).rule("few", Rule::new(5, "366d"));
        let limiter =
            Limiter::builder(rules.build().unwrap()).store(store).deadline(deadline).build();
        let load = Self { seen: Arc::default(), limiter, runtime: Runtime::new().unwrap() };
        let started = Instant::now();
        for caller in 0..CALLERS {
            let (seen, limiter) = (load.seen.clone(), load.limiter.clone());
            load.runtime.spawn(async move {
                while started.elapsed() < Duration::from_secs(60) {
                    let asked = Instant::now();
                    let decision = limiter
                        .check("api", caller)
                        .await
                        .ok()
                        .filter(|decision| !decision.is_degraded());
                    seen.lock().unwrap()[caller].note(
                        decision.map(|decision| PLENTY - decision.remaining()),
                        asked.elapsed(),
                    );
                    tokio::time::sleep(Duration::from_millis(2)).await;
                }
            });
        }
        load.until_all_use_redis();
        load
    }

    fn on(url: &str, deadline: Duration) -> Self {
        Self::start(RedisStore::connect_lazy(url).unwrap(), deadline)
    }

    fn seen(&self) -> [Seen; CALLERS] {
        *self.seen.lock().unwrap()
    }

    /// How long it takes until each caller has had a few more answers from Redis.
    fn until_all_use_redis(&self) -> Duration {
        let (started, before) = (Instant::now(), self.seen());
        wait_until("all use Redis", || {
            self.seen()
                .iter()
                .zip(before)
                .all(|(now, before)| now.from_redis > before.from_redis + 3)
        });
        started.elapsed()
    }

    /// Waits for a run of degraded answers that would take minutes if each waited for its deadline.
    fn until_no_call_waits(&self) {
        wait_until("no call waits", || {
            self.seen().iter().any(|seen| seen.in_doubt > 200)
                && self.seen().iter().all(|seen| seen.in_doubt == 0 || seen.in_doubt > 200)
        });
    }

    fn assert_recovers(&self) {
        let took = self.until_all_use_redis();
        assert!(took < Duration::from_secs(2), "the return took {took:?}");
        for seen in self.seen() {
            assert!(!seen.charged_twice && seen.slowest < 10 * DEADLINE, "{seen:?}");
        }
    }

    fn assert_untroubled(&self) {
        self.until_all_use_redis();
        for seen in self.seen() {
            assert_eq!((seen.degraded, seen.used), (0, seen.from_redis), "{seen:?}");
        }
    }
}

impl Seen {
    fn note(&mut self, used: Option<u32>, took: Duration) {
        self.slowest = self.slowest.max(took);
        let Some(used) = used else {
            (self.degraded, self.in_doubt) = (self.degraded + 1, self.in_doubt + 1);
            return;
        };
        self.charged_twice |= used > self.from_redis + 1 + self.degraded;
        (self.from_redis, self.in_doubt, self.used) = (self.from_redis + 1, 0, used);
    }
}

#[test]
#[ignore = "needs redis-server: run tests/run.sh"]
fn script_flush() {
    let redis = Redis::start();
    let load = Load::on(&redis.url(), PATIENT);
    for _ in 0..10 {
        redis.run::<()>("SCRIPT FLUSH");
        load.assert_untroubled();
    }
    assert!(redis.calls_of(&["eval"]) >= 10);
}

#[test]
#[ignore = "needs redis-server: run tests/run.sh"]
fn kill_and_restart() {
    let mut redis = Redis::start();
    let pool = deadpool_redis::Config::from_url(redis.url())
        .create_pool(Some(deadpool_redis::Runtime::Tokio1))
        .unwrap();
    for store in [RedisStore::connect_lazy(&redis.url()).unwrap(), RedisStore::from_pool(pool)] {
        redis.run::<()>("FLUSHALL");
        let load = Load::start(store, DEADLINE);
        redis.process.kill();
        load.until_no_call_waits();
        redis.restart();
        load.assert_recovers();
    }
}

#[test]
#[ignore = "needs redis-server: run tests/run.sh"]
fn a_frozen_server() {
    let redis = Redis::start();
    let load = Load::on(&redis.url(), DEADLINE);
    redis.process.signal("STOP");
    load.until_no_call_waits();
    redis.process.signal("CONT");
    load.assert_recovers();
}

#[test]
#[ignore = "needs redis-server: run tests/run.sh"]
fn maxmemory_reached() {
    let redis = Redis::start();
    let load = Load::on(&redis.url(), DEADLINE);
    redis.run::<()>("CONFIG SET maxmemory 1");
    load.until_no_call_waits();
    redis.run::<()>("CONFIG SET maxmemory 0");
    load.assert_recovers();
    assert!(load.seen().iter().all(|seen| seen.used == seen.from_redis + seen.degraded));
}

#[test]
#[ignore = "needs redis-server: run tests/run.sh"]
fn a_sentinel_failover() {
    for signal in ["KILL", "STOP"] {
        let group = RedisSentinel::start();
        let load = Load::start(sentinel::pooled(&group, None), DEADLINE);
        group.primary.process.signal(signal);
        wait_until("the replica has taken over", || group.sentinels_switched() > 0);
        load.assert_recovers();
    }
}

#[test]
#[ignore = "needs redis-server: run tests/run.sh"]
fn a_slot_migration() {
    let cluster = RedisCluster::start();
    let load = Load::on(&cluster.url(), PATIENT);
    let [source, target, _] = &cluster.nodes[..] else { unreachable!() };
    let (source_id, target_id): (String, String) =
        (source.run("CLUSTER MYID"), target.run("CLUSTER MYID"));
    let keys = source.keys();
    assert!(keys.len() > 2);
    for key in keys {
        let slot: u16 = source.run(&format!("CLUSTER KEYSLOT {key}"));
        target.run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"));
        source.run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"));
        load.assert_untroubled();
        source.run::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", target.port));
        load.assert_untroubled();
        for node in [target, source] {
            node.run::<()>(&format!("CLUSTER SETSLOT {slot} NODE {target_id}"));
        }
        load.assert_untroubled();
    }
    assert!(source.keys().is_empty() && source.info("errorstat_ASK").is_some());
}

#[test]
#[ignore = "needs redis-server: run tests/run.sh"]
fn a_frozen_cluster_node_holds_up_only_its_own_clients_until_its_replica_takes_over() {
    let mut cluster = RedisCluster::start();
    cluster.add_replica(0);
    let load = Load::on(&cluster.url(), DEADLINE);
    let own_clients = cluster.nodes[0].keys().len();
    cluster.nodes[3].run::<()>("CONFIG SET cluster-replica-no-failover yes");
    cluster.nodes[0].process.signal("STOP");
    load.until_no_call_waits();
    wait_until("the others use Redis", || {
        load.seen().iter().filter(|seen| seen.in_doubt > 0).count() == own_clients
    });
    cluster.nodes[3].run::<()>("CONFIG SET cluster-replica-no-failover no");
    wait_until("the replica has taken over", || {
        cluster.nodes[3].info("role").as_deref() == Some("master")
    });
    load.assert_recovers();
}

#[test]
#[ignore = "needs redis-server: run tests/run.sh"]
fn a_foreign_value_fails_its_own_key_alone_and_is_left_as_it_is() {
    let redis = Redis::start();
    let load = Load::on(&redis.url(), PATIENT);
    let foreign: [&[&str]; 6] = [
        &["SET", "a,b\u{fffd}"],
        &["SET", ""],
        &["SET", "99999999999999999999 1 1"],
        &["SET", "Lnot-a-log-at-all"],
        &["SET", "L0000000000000000sixteen,not,time"],
        &["HSET", "a", "b"],
    ];
    for algorithm in [Algorithm::SlidingWindow, Algorithm::SlidingLog] {
        let rules = api(Rule::of(algorithm, 100, "1h")).build().unwrap();
        let limiter = Limiter::builder(rules)
            .store(RedisStore::connect_lazy(&redis.url()).unwrap())
            .deadline(PATIENT)
            .build();
        let degraded = || {
            load.runtime.block_on(join_all(
                ["victim", "other"]
                    .map(async |key| limiter.check("api", key).await.unwrap().is_degraded()),
            ))
        };
        let before = redis.keys();
        assert!(load.runtime.block_on(limiter.check("api", "victim")).is_ok());
        let key = redis.keys().into_iter().find(|key| !before.contains(key)).unwrap();
        for words in foreign {
            redis.run::<()>(&format!("DEL {key}"));
            redis.try_run::<()>(&[&[words[0], &key], &words[1..]].concat()).unwrap();
            (0..5).for_each(|_| assert_eq!(degraded(), [true, false], "{words:?}"));
            assert_eq!(redis.run::<i64>(&format!("PTTL {key}")), -1);
            assert!(!load.runtime.block_on(limiter.reset("api", "victim")).unwrap());
            assert_eq!(degraded(), [false, false]);
        }
    }
    load.assert_untroubled();
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_charge_whose_reply_is_lost_is_not_sent_again() {
    let redis = Redis::start();
    let relay = Relay::to(redis.port, Duration::from_millis(2));
    let limiter = limiter_at(&relay.url("redis"), api(Rule::new(5, "1h"))).await;
    let writes = redis.calls_of(&["set"]);
    relay.pause_replies();
    let lose_the_reply = async {
        while redis.calls_of(&["set"]) == writes {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        relay.cut();
        relay.resume();
    };
    let (lost, ()) = tokio::join!(limiter.check("api", "key"), lose_the_reply);
    assert!(lost.unwrap().is_degraded());
    let decision = limiter.peek("api", "key").await.unwrap();
    assert_eq!((decision.remaining(), decision.is_degraded()), (4, false));
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_connection_that_was_closed_while_idle_costs_no_call() {
    let redis = Redis::start();
    let limiter = limiter_at(&redis.url(), api(Rule::new(5, "1h"))).await;
    assert_eq!(redis.run::<u32>("CLIENT KILL TYPE normal"), 1);
    tokio::time::sleep(Duration::from_millis(150)).await;
    assert!(!limiter.check("api", "key").await.unwrap().is_degraded());
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_flood_that_fills_the_queue_gets_503s_and_never_a_local_quota() {
    let (redis, log) = (Redis::start(), Log::capture());
    let limiter = limiter_at(&redis.url(), api(Rule::new(PLENTY, "1h"))).await;
    let mut calls: Vec<_> = (0..40_000).map(|key| Box::pin(limiter.check("api", key))).collect();
    // Nothing is sent while this loop has the runtime's one thread.
    calls.retain_mut(|call| match call.now_or_never() {
        Some(result) => {
            assert_eq!(result.unwrap_err().kind(), ErrorKind::Store);
            false
        }
        None => true,
    });
    assert_eq!(calls.len(), 32_768);
    let results = tokio::task::unconstrained(join_all(calls)).await;
    assert!(results.into_iter().all(|result| !result.unwrap().is_degraded()));
    assert_eq!(log.count("the store is down"), 0);
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn with_one_slot_frozen_the_other_keeps_its_count_and_its_refusal_stands() {
    let cluster = RedisCluster::start();
    let rules = api(Rule::new(2, "1h")).rule("all", Rule::new(99, "1h").key(KeyBy::global()));
    let store = RedisStore::connect(&cluster.url()).await.unwrap();
    let [limiter, elsewhere] = [(); 2].map(|()| {
        let builder = Limiter::builder(rules.clone().build().unwrap());
        builder.store(store.clone()).deadline(4 * DEADLINE).build()
    });
    assert!(limiter.limit("all", ()).await.is_ok());
    let frozen = cluster.nodes.iter().find(|node| !node.keys().is_empty()).unwrap();
    let mut clients = Vec::new();
    for address in (0..20).map(|host| std::net::IpAddr::from([192, 0, 2, host])) {
        let before = frozen.keys().len();
        assert!(limiter.limit("api", address).await.is_ok());
        clients.extend((frozen.keys().len() == before).then_some(address));
    }
    assert!(limiter.limit("api", clients[1]).await.is_ok());

    frozen.process.signal("STOP");
    let app = behind(RateLimitLayer::new(limiter.clone()));
    assert_eq!(
        statuses(&app, clients[..2].iter().map(|client| from(&client.to_string()))).await,
        [200, 429]
    );
    let decision = elsewhere.peek("api", clients[0]).await.unwrap();
    assert_eq!((decision.remaining(), decision.is_degraded()), (0, false));
}

#[test]
#[ignore = "needs redis-server: run tests/run.sh"]
fn a_server_that_denies_scripts_its_clock_works_with_ours_even_after_an_outage() {
    let (mut redis, runtime) =
        (Redis::with_config("user default on nopass ~* +@all -time"), Runtime::new().unwrap());
    let store = runtime.block_on(RedisStore::connect(&redis.url())).unwrap();
    let limiter = Limiter::builder(api(Rule::new(PLENTY, "1h")).build().unwrap());
    let limiter = limiter.store(store).clock(tidegate::SystemClock).build();
    let error =
        || runtime.block_on(limiter.reset("api", "key")).err().map(|error| error.to_string());
    redis.process.kill();
    wait_until("the breaker opens", || error().is_some_and(|error| error.contains("breaker")));
    redis.restart();
    wait_until("the breaker closes", || error().is_none());
}
