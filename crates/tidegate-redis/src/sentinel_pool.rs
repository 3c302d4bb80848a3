//! The primary that the Sentinels of the app's pool name.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use deadpool::managed::Manager as _;
use deadpool_redis::sentinel::Pool;
use redis::{Role, aio::MultiplexedConnection};
use tidegate_store::lock;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use crate::{
    dial::{Dialer, Dialing, without_timeout},
    error::describe,
    sentinel::WATCH_PAUSE,
};

/// The pool waits about a second for each silent Sentinel, under time limits of its own.
const TIME_TO_FIND: Duration = Duration::from_secs(10);
/// By this long after a promotion, the Sentinels have demoted the old primary, which then says so.
const TIME_TO_DEMOTE: Duration = Duration::from_secs(15);

pub(crate) struct SentinelPool {
    pool: Pool,
    moves: Arc<AtomicU64>,
    /// The task that watches the last connection. It ends when this is replaced or dropped.
    watcher: Mutex<JoinSet<()>>,
}

impl SentinelPool {
    pub(crate) fn new(pool: Pool) -> Self {
        Self { pool, moves: Arc::default(), watcher: Mutex::default() }
    }
}

impl Dialer for SentinelPool {
    /// Not a pooled connection: after a failover those still lead to the old primary.
    fn dial(&self) -> Dialing<'_> {
        Box::pin(async {
            *lock(&self.watcher) = JoinSet::new();
            let connection = self.pool.manager().create().await.map_err(describe)?;
            let switch = wait_for_switch(self.pool.clone(), connection.clone());
            let moves = self.moves.clone();
            lock(&self.watcher).spawn(async move {
                switch.await;
                moves.fetch_add(1, Relaxed);
            });
            Ok(without_timeout(connection))
        })
    }

    fn moves(&self) -> u64 {
        self.moves.load(Relaxed)
    }

    fn time_to_find(&self) -> Duration {
        TIME_TO_FIND
    }
}

/// Waits until the Sentinels name another server than `ours`.
///
/// Asking the pool costs several new connections. So it is asked only after our server has lost a
/// replica, as it does when that one is promoted.
async fn wait_for_switch(pool: Pool, mut ours: MultiplexedConnection) {
    let (mut replicas, mut ask_until) = (0, Instant::now());
    loop {
        if let Some(now) = replication(&mut ours).await {
            if now.replicas < replicas {
                ask_until = Instant::now() + TIME_TO_DEMOTE;
            }
            replicas = now.replicas;
        }
        if Instant::now() < ask_until && names_another(&pool, &mut ours).await == Some(true) {
            return;
        }
        sleep(WATCH_PAUSE).await;
    }
}

/// The pool tells no address. But one server's offset only grows, and the offsets of two primaries
/// differ from the first write on.
async fn names_another(pool: &Pool, ours: &mut MultiplexedConnection) -> Option<bool> {
    let mut named = pool.manager().create().await.ok()?;
    let before = replication(ours).await?.offset;
    let between = replication(&mut named).await?.offset;
    let after = replication(ours).await?.offset;
    Some(!(before..=after).contains(&between))
}

struct Replication {
    offset: u64,
    replicas: usize,
}

/// `None` unless the server answers, as a primary.
async fn replication(server: &mut MultiplexedConnection) -> Option<Replication> {
    match redis::cmd("ROLE").query_async(server).await.ok()? {
        Role::Primary { replication_offset, replicas } => {
            Some(Replication { offset: replication_offset, replicas: replicas.len() })
        }
        _ => None,
    }
}
