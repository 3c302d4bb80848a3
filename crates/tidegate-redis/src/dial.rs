//! Where connections come from: a URL, the app's own connection, or its pool.

use std::{any::Any, time::Duration};

use deadpool_redis::{Pool, PoolError};
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, Pipeline, RedisResult, Value,
    aio::{ConnectionLike, MultiplexedConnection},
};
use tidegate_core::{BoxFuture, StoreError};

use crate::{
    error::{describe, unavailable},
    target::Address,
    tls::Tls,
};

/// Any of the `redis` crate's cloneable connections.
pub(crate) trait Connection: Send + Sync {
    fn send<'a>(&'a self, commands: &'a Pipeline) -> BoxFuture<'a, RedisResult<Vec<Value>>>;
}

impl<C: ConnectionLike + Clone + Send + Sync> Connection for C {
    fn send<'a>(&'a self, commands: &'a Pipeline) -> BoxFuture<'a, RedisResult<Vec<Value>>> {
        Box::pin(async move { self.clone().req_packed_commands(commands, 0, commands.len()).await })
    }
}

pub(crate) type Dialing<'a> = BoxFuture<'a, Result<Box<dyn Connection>, StoreError>>;

/// Makes connections to one server.
pub(crate) trait Dialer: Send + Sync + 'static {
    fn dial(&self) -> Dialing<'_>;

    /// The last connection led to a replica, so the next must be a new one.
    fn leave_replica(&self) {}

    /// How often the primary has moved. A connection from before a move leads to the wrong server.
    fn moves(&self) -> u64 {
        0
    }

    /// How long a dial may spend on finding the server, beside the time to connect to it.
    fn time_to_find(&self) -> Duration {
        Duration::ZERO
    }
}

/// Calls have the limiter's deadline, which may be longer than a connection's own.
pub(crate) fn without_timeout(mut connection: MultiplexedConnection) -> Box<dyn Connection> {
    connection.set_response_timeout(Duration::from_secs(3_600));
    Box::new(connection)
}

/// A server named by a URL.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) info: ConnectionInfo,
    pub(crate) tls: Option<Tls>,
}

impl Endpoint {
    /// Another server, with the same credentials and TLS settings.
    pub(crate) fn at(&self, (host, port): &Address) -> Self {
        let Self { info, tls } = self.clone();
        Self { info: info.set_addr(ConnectionAddr::Tcp(host.clone(), *port)), tls }
    }
}

impl Dialer for Endpoint {
    fn dial(&self) -> Dialing<'_> {
        Box::pin(async move {
            let config = AsyncConnectionConfig::new()
                .set_connection_timeout(None)
                .set_response_timeout(None);
            let connection = match &self.tls {
                Some(tls) => tls.connect(&self.info, config).await?,
                None => Client::open(self.info.clone())
                    .map_err(describe)?
                    .get_multiplexed_async_connection_with_config(&config)
                    .await
                    .map_err(describe)?,
            };
            Ok(Box::new(connection) as _)
        })
    }
}

/// The app's own connection.
pub(crate) struct Lent<C>(pub(crate) C);

impl<C: ConnectionLike + Clone + Send + Sync + 'static> Dialer for Lent<C> {
    fn dial(&self) -> Dialing<'_> {
        Box::pin(async { Ok(Box::new(self.0.clone()) as _) })
    }

    /// A `ConnectionManager` connects again only once the server hangs up. A bare connection would
    /// stay closed, for the app too.
    fn leave_replica(&self) {
        if !(&self.0 as &dyn Any).is::<MultiplexedConnection>() {
            let connection = self.0.clone();
            tokio::spawn(async move { connection.send(redis::pipe().cmd("QUIT")).await });
        }
    }
}

impl Dialer for Pool {
    fn dial(&self) -> Dialing<'_> {
        Box::pin(async move {
            let pooled = self.get().await.map_err(|error| match error {
                PoolError::Backend(error) => describe(error),
                other => unavailable(format!("the Redis pool: {other}")).caused_by(other),
            })?;
            Ok(without_timeout(deadpool_redis::Connection::take(pooled)))
        })
    }

    /// The pool's idle connections lead to that replica too.
    fn leave_replica(&self) {
        self.retain(|_, _| false);
    }
}
