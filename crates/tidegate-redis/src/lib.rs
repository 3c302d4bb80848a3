//! Tidegate's store for Redis and Valkey. Applications depend on `tidegate` with its `redis`
//! feature.

mod check;
mod cluster;
mod dial;
mod error;
mod link;
mod node;
mod sentinel;
mod sentinel_pool;
mod single;
mod target;
#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
mod tls;

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use check::{Findings, Layout};
use cluster::Cluster;
use dial::{Dialer, Lent};
use redis::aio::ConnectionLike;
use sentinel::Sentinels;
use sentinel_pool::SentinelPool;
use single::Single;
use target::Target;
use tidegate_core::{BoxFuture, Op, Readings, StoreError};
use tidegate_lua::Prefix;
use tidegate_store::{
    Call, Store,
    batch::{PerRuntime, in_time},
};

const FIRST_CALL_DEADLINE: Duration = Duration::from_secs(5);

/// Counters in Redis or Valkey, shared by every process that uses the same server and prefix.
/// It needs the feature `redis` and a Tokio runtime. Clones on one runtime share their connections.
///
/// ```no_run
/// # async fn connect() -> Result<(), tidegate_core::StoreError> {
/// # use tidegate_redis::RedisStore;
/// let store = RedisStore::connect("redis://127.0.0.1").await?.prefix("shop")?;
/// # Ok(()) }
/// ```
///
/// | URL | Server |
/// |---|---|
/// | `redis://user:password@host:6379/2` | One endpoint; all but the host is optional |
/// | `redis+cluster://user:password@host:port,host:port` | A Cluster, from any of its nodes |
/// | `redis+sentinel://user:password@host:port,host:port/NAME/2` | The primary that these Sentinels call `NAME`; the user and the database are the primary's |
/// | `redis+sentinel://…?sentinel_username=…&sentinel_password=…` | The same, where the Sentinels want a login |
/// | `rediss://…`, `rediss+cluster://…`, `rediss+sentinel://…` | The same over TLS, with the system's root certificates |
/// | `rediss://…?cacert=/etc/redis/ca.pem` | The same with a private CA or a self-signed certificate |
/// | `rediss://…?cert=/etc/redis/app.pem&key=/etc/redis/app.key` | The same with a client certificate |
///
/// TLS needs the feature `tls-aws-lc-rs`, `tls-ring` or `tls`.
#[derive(Clone)]
pub struct RedisStore {
    servers: Arc<PerRuntime<Servers>>,
    findings: Arc<Findings>,
    prefix: Prefix,
}

enum Servers {
    Single(Single),
    Cluster(Arc<Cluster>),
}

impl RedisStore {
    /// Connects, and makes one charge to prove that charges work.
    ///
    /// # Errors
    ///
    /// Those of [`RedisStore::connect_lazy`] and [`RedisStore::verified`]. A user who is denied the
    /// keys under the default prefix is no error, since the [prefix](RedisStore::prefix) comes later.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        let store = Self::connect_lazy(url)?;
        match store.clone().verified().await {
            Err(error) if error::cause(&error).is_some_and(error::is_denied_key) => Ok(store),
            verified => verified,
        }
    }

    /// Connects at the first call, so that the app starts even while Redis is down.
    ///
    /// # Errors
    ///
    /// If the URL or a file that it names cannot be read, or it needs TLS and the build has none.
    pub fn connect_lazy(url: &str) -> Result<Self, StoreError> {
        Ok(match Target::parse(url)? {
            Target::Single(endpoint) => Self::over(move || endpoint.clone()),
            Target::Sentinel(group) => Self::over(move || Sentinels::watch(group.clone())),
            Target::Cluster(template, seeds) => Self::on(Findings::of_cluster(), move |findings| {
                Servers::Cluster(Cluster::new(template.clone(), seeds.clone(), findings))
            }),
        })
    }

    /// Uses your own connection to one endpoint. A `ConnectionManager` comes back after an outage,
    /// and the store closes its connection if that leads to a replica, so that it finds the new
    /// primary. A bare `MultiplexedConnection` does neither.
    ///
    /// For a Cluster, use a `redis+cluster://` URL: the `redis` crate's cluster connection sends
    /// again after a lost reply, which would charge twice.
    pub fn from_connection(
        connection: impl ConnectionLike + Clone + Send + Sync + 'static,
    ) -> Self {
        Self::over(move || Lent(connection.clone()))
    }

    /// Takes one connection out of your pool for good, and another whenever that one fails. If it
    /// leads to a replica, the pool's idle connections are closed too.
    pub fn from_pool(pool: deadpool_redis::Pool) -> Self {
        Self::over(move || pool.clone())
    }

    /// Asks your pool's Sentinels for the primary, and follows a failover. The user needs `+role`.
    /// A `redis+sentinel://` URL needs no pool, and does not wait for a silent Sentinel.
    pub fn from_sentinel_pool(pool: deadpool_redis::sentinel::Pool) -> Self {
        Self::over(move || SentinelPool::new(pool.clone()))
    }

    /// Starts every key with `prefix` in place of `tidegate`, so that apps that share a server do
    /// not share counters.
    ///
    /// # Errors
    ///
    /// If the prefix is empty or has a brace.
    pub fn prefix(self, prefix: &str) -> Result<Self, StoreError> {
        Ok(Self { prefix: Prefix::new(prefix)?, ..self })
    }

    /// Makes one charge under the store's prefix now. Without this, a store that cannot charge
    /// shows as an outage: in the log, while each rule's `on_store_error` decides.
    ///
    /// # Errors
    ///
    /// With the cause and its remedy, if the server is out of reach, denies the user, is a replica,
    /// cannot write, is a Cluster node under a plain URL, or is a proxy that ignores hash tags.
    pub async fn verified(self) -> Result<Self, StoreError> {
        let mut probe = Call::probe(RandomState::new().hash_one(()), None, FIRST_CALL_DEADLINE);
        for op in [Op::Charge, Op::Reset] {
            probe.op = op;
            in_time(probe.deadline, self.run(&probe)).await.map_err(error::explain_silence)?;
        }
        Ok(self)
    }

    /// One endpoint, with a dialer for each runtime.
    fn over<D: Dialer>(dialer: impl Fn() -> D + Send + Sync + 'static) -> Self {
        Self::on(Findings::default(), move |findings| {
            Servers::Single(Single::new(Arc::new(dialer()), findings))
        })
    }

    fn on(
        findings: Findings,
        servers: impl Fn(Arc<Findings>) -> Servers + Send + Sync + 'static,
    ) -> Self {
        let findings = Arc::new(findings);
        let shared = findings.clone();
        let servers = Arc::new(PerRuntime::new(move || servers(shared.clone())));
        Self { servers, findings, prefix: Prefix::default() }
    }
}

impl Store for RedisStore {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        // The larger futures are boxed again, so that a usual call waits in a few bytes.
        Box::pin(async move {
            let prefix = &self.prefix;
            let is_one_client = call.items.iter().all(|item| item.key == call.items[0].key);
            match &*self.servers.get()? {
                Servers::Single(single) if is_one_client => {
                    let answer = single.run(prefix, call)?;
                    answer.await
                }
                Servers::Single(single) => Box::pin(single.run_mixed(prefix, call)).await,
                Servers::Cluster(cluster) if is_one_client => {
                    Box::pin(cluster.run(prefix, call)).await
                }
                Servers::Cluster(cluster) => Box::pin(cluster.run_mixed(prefix, call)).await,
            }
        })
    }

    fn default_deadline(&self) -> Duration {
        Duration::from_millis(250)
    }

    fn is_sharded(&self) -> bool {
        self.findings.layout() == Layout::Sharded
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
