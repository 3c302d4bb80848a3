//! A Cluster with one node frozen.

use std::time::Duration;

use futures_util::{FutureExt, future::join_all};
use tidegate::{
    KeyBy, Limiter, RateLimitLayer, RedisStore, Rule,
    store::{Store, StoreErrorKind},
};
use tidegate_tests::{Redis, RedisCluster};
use tokio::time::{sleep, timeout};

use super::{
    DEADLINE, PLENTY,
    answers::{charge, charge_on},
};
use crate::support::{Log, PATIENT, api, behind, from, statuses};

fn only_node_with_keys(cluster: &RedisCluster) -> &Redis {
    cluster.nodes.iter().find(|node| !node.keys().is_empty()).unwrap()
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn its_calls_fail_at_once_and_spare_the_breaker_until_it_answers_again() {
    let cluster = RedisCluster::start();
    let store = RedisStore::connect(&cluster.url()).await.unwrap();
    assert_eq!(charge(&store, 0, PATIENT).await, Ok(1));
    let frozen = only_node_with_keys(&cluster);
    frozen.process.signal("STOP");
    let meanwhile = async {
        sleep(3 * DEADLINE).await;
        for _ in 0..8 {
            let call = charge_on([0], DEADLINE);
            let error = store.run(&call).now_or_never().expect("it fails at once").unwrap_err();
            assert_eq!((error.kind(), error.may_have_run()), (StoreErrorKind::Key, false));
            sleep(DEADLINE).await;
        }
        frozen.process.signal("CONT");
    };
    assert_eq!(tokio::join!(charge(&store, 0, DEADLINE), meanwhile).0, Ok(2));
    let next_answer = async {
        loop {
            match charge(&store, 0, PATIENT).await {
                Ok(used) => break used,
                Err(_) => sleep(Duration::from_millis(10)).await,
            }
        }
    };
    assert_eq!(timeout(PATIENT, next_answer).await, Ok(3));
}

#[tokio::test]
#[ignore = "needs redis-server: run tests/run.sh"]
async fn rules_on_other_nodes_stay_exact_beside_its_global_rule() {
    let (cluster, log) = (RedisCluster::start(), Log::capture());
    let rules = api(Rule::new(4, "366d")).rule("all", Rule::new(PLENTY, "1h").key(KeyBy::global()));
    let limiters = [(); 2].map(|()| {
        let store = RedisStore::connect_lazy(&cluster.url()).unwrap();
        Limiter::builder(rules.clone().build().unwrap()).store(store).deadline(2 * DEADLINE).build()
    });
    for limiter in &limiters {
        assert!(limiter.limit("all", ()).await.is_ok());
    }
    let frozen = only_node_with_keys(&cluster);
    let mut clients = Vec::new();
    for address in (0..30).map(|host| std::net::IpAddr::from([192, 0, 2, host])) {
        let before = frozen.keys().len();
        assert!(limiters[0].limit("api", address).await.is_ok());
        clients.extend((frozen.keys().len() == before).then(|| address.to_string()));
    }

    frozen.process.signal("STOP");
    let apps = limiters.map(|limiter| behind(RateLimitLayer::new(limiter)));
    let meet_the_node = |app| statuses(app, [from(&clients[0])]);
    assert_eq!(join_all(apps.iter().map(meet_the_node)).await, [[200]; 2]);
    sleep(4 * DEADLINE).await;
    for client in &clients[1..] {
        let mut seen = Vec::new();
        for app in apps.iter().cycle().take(6) {
            seen.extend(statuses(app, [from(client)]).await);
        }
        assert_eq!(seen, [200, 200, 200, 429, 429, 429], "{client}");
        sleep(Duration::from_millis(100)).await;
    }
    assert_eq!(log.count("the breaker is open"), 0, "{}", log.text());
}
