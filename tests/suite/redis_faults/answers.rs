//! What the store tells the limiter: late answers, and whether a failed call may have run.

use std::time::Duration;

use tidegate::{
    Key, Quota, RedisStore,
    store::{Ask, Call, Item, Op, Store, StoreError, StoreErrorKind, run_split},
};
use tidegate_store::batch::in_time;
use tidegate_tests::{Redis, Relay, Twemproxy, free_port};
use tokio::time::sleep;

use super::DEADLINE;
use crate::support::PATIENT;

/// Charges one to `key`, and gives how much of it is in use, or whether the failed call may have run.
pub(crate) async fn charge(store: &impl Store, key: u32, deadline: Duration) -> Result<u32, bool> {
    let call = charge_on([key], deadline);
    let readings = store.run(&call).await.map_err(|error| error.may_have_run())?;
    Ok(1_000 - readings[0].outcome(&call.items[0].ask.quota, 1).remaining())
}

pub(super) fn charge_on(keys: impl IntoIterator<Item = u32>, deadline: Duration) -> Call {
    let ask = Ask::new(Quota::token_bucket(1_000, "366d").unwrap(), 1);
    let item = |key| Item { rule: "api".into(), key: Key::new(key).digest(), ask };
    Call::new(Op::Charge, keys.into_iter().map(item), None, deadline)
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn an_answer_that_comes_eight_deadlines_late_reaches_its_caller() {
    let (plain, node) = (Redis::start(), Redis::cluster_of_one(""));
    for (redis, scheme) in [(plain, "redis"), (node, "redis+cluster")] {
        let store = RedisStore::connect(&redis.url().replace("redis", scheme)).await.unwrap();
        redis.run::<()>("CLIENT PAUSE 2000");
        assert_eq!(charge(&store, 0, DEADLINE).await, Ok(1));
        assert_eq!(charge(&store, 0, PATIENT).await, Ok(2));
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_silent_connection_gets_no_new_work_while_its_answers_are_awaited() {
    let (old, new) = (Redis::start(), Redis::start());
    let name = Relay::to(old.port, Duration::ZERO);
    let store = RedisStore::connect(&name.url("redis")).await.unwrap();
    old.process.signal("STOP");
    name.redirect(new.port);
    let overdue = async |turn| {
        sleep(turn * DEADLINE / 10).await;
        charge(&store, turn, DEADLINE).await
    };
    let next = async {
        sleep(3 * DEADLINE).await;
        let answer = tokio::time::timeout(PATIENT / 4, charge(&store, 2, PATIENT)).await;
        old.process.signal("CONT");
        answer
    };
    assert_eq!(tokio::join!(overdue(0), overdue(1), next), (Ok(1), Ok(1), Ok(Ok(1))));
    assert_eq!((old.keys().len(), new.keys().len()), (2, 1));
}

#[tokio::test]
async fn a_call_that_finds_no_connection_did_not_run() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for port in [free_port(), silent.local_addr().unwrap().port()] {
        for scheme in ["redis", "rediss", "redis+cluster"] {
            let store = RedisStore::connect_lazy(&format!("{scheme}://127.0.0.1:{port}")).unwrap();
            assert_eq!(charge(&store, 0, DEADLINE).await, Err(false), "{scheme}");
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_call_that_the_server_turns_away_did_not_run() {
    for fault in [
        "CONFIG SET maxmemory 1",
        "ACL SETUSER default -set",
        &format!("REPLICAOF 127.0.0.1 {}", free_port()),
    ] {
        let redis = Redis::start();
        let store = RedisStore::connect(&redis.url()).await.unwrap();
        redis.run::<()>(fault);
        assert_eq!(charge(&store, 0, PATIENT).await, Err(false), "{fault}");
        assert!(redis.keys().is_empty());
    }
}

#[tokio::test]
#[ignore = "needs redis-server and twemproxy: run tests/run.sh"]
async fn a_call_whose_reply_is_lost_or_unreadable_may_have_run() {
    let redis = Redis::start();
    let relay = Relay::to(redis.port, Duration::ZERO);
    let store = RedisStore::connect(&relay.url("redis")).await.unwrap();
    relay.pause_replies();
    let lose_the_reply = async {
        while redis.keys().is_empty() {
            sleep(Duration::from_millis(5)).await;
        }
        relay.cut();
        relay.resume();
    };
    assert_eq!(tokio::join!(charge(&store, 0, PATIENT), lose_the_reply).0, Err(true));
    assert_eq!(charge(&store, 0, PATIENT).await, Ok(2));
    relay.rewrite_replies(";", "?");
    assert_eq!(charge(&store, 0, PATIENT).await, Err(true));

    let proxy = Twemproxy::with_config("hash_tag: \"{}\"\n  timeout: 1000");
    let store = RedisStore::connect(&proxy.url).await.unwrap();
    proxy.shards.iter().for_each(|shard| shard.process.signal("STOP"));
    assert_eq!(charge(&store, 0, PATIENT).await, Err(true));
}

#[tokio::test(start_paused = true)]
async fn a_split_call_may_have_run_if_any_charge_may_be_left() {
    let memory = tidegate::MemoryStore::new();
    let refused = || StoreError::new(StoreErrorKind::Unavailable, "refused");
    // The second key's part is refused. The first key's may lose an answer.
    let may_have_run = async |is_lost: fn(Op) -> bool| {
        let call = charge_on([0, 1], DEADLINE);
        let run = async |part: Call| match part.items[0] == call.items[1] {
            true => Err(refused()),
            false if is_lost(part.op) => in_time(part.deadline, std::future::pending()).await,
            false => memory.run(&part).await,
        };
        run_split(&call, |item| item.key, &run).await.unwrap_err().may_have_run()
    };
    assert!(!may_have_run(|_| false).await);
    assert!(may_have_run(|op| op == Op::Charge).await);
    assert!(may_have_run(|op| op != Op::Charge).await);
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn a_cause_that_shows_only_after_the_deadline_reaches_later_calls() {
    let redis = Redis::with_config("requirepass s3cret");
    let relay = Relay::to(redis.port, DEADLINE);
    let store = RedisStore::connect_lazy(&relay.url("redis")).unwrap();
    let error = async || store.run(&charge_on([0], DEADLINE)).await.unwrap_err().kind();
    assert_eq!(error().await, StoreErrorKind::Timeout);
    sleep(6 * DEADLINE).await;
    assert_eq!(error().await, StoreErrorKind::Denied);
}
