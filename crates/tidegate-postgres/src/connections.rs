//! A bounded set of connections.
//!
//! Closing a socket does not end a backend that waits for a standby, is stopped, or lies behind a
//! dead link. So a closed connection keeps its place until the server shows its backend gone. Each
//! new connection first terminates such backends, and closes again if that frees no place for it.
//! Connections open one at a time, so the server has at most one backend more than the places.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex},
    time::Duration,
};

use sqlx::Error;
use tidegate_core::StoreError;
use tidegate_store::lock;
use tokio::{
    sync::{Mutex as AsyncMutex, OwnedMutexGuard, watch},
    time::{sleep, timeout},
};

use crate::{
    error::{INSUFFICIENT_PRIVILEGE, code, describe, timed_out},
    source::Source,
    sql::{self, Connection},
};

pub(crate) const MAX_CONNECTIONS: usize = 4;

/// How long past a call's deadline an attempt to connect goes on. Each attempt that gets no answer
/// doubles this, since the server may keep it waiting for a login until `authentication_timeout`.
const SHORTEST_CONNECT_WAIT: Duration = Duration::from_secs(2);
const LONGEST_CONNECT_WAIT: Duration = Duration::from_secs(10);

/// The time that a terminated backend gets to exit.
const EXIT_WAIT: Duration = Duration::from_millis(50);
/// The pause after a connection that found no place.
const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct Connections {
    source: Source,
    /// A connection returns here only between transactions. One that fails or is given up is
    /// closed.
    idle: Mutex<Vec<Connection>>,
    /// Locked by the task that is opening a connection.
    places: Arc<AsyncMutex<Places>>,
    /// Wakes those who wait for a connection, with the error if an attempt to open one failed.
    news: watch::Sender<Result<(), StoreError>>,
}

struct Places {
    /// The tag of each connection that may have a backend. An open connection shares its tag.
    tags: Vec<Arc<str>>,
    connect_wait: Duration,
}

impl Connections {
    pub(crate) fn new(source: Source) -> Self {
        let places = Places { tags: Vec::new(), connect_wait: SHORTEST_CONNECT_WAIT };
        let places = Arc::new(AsyncMutex::new(places));
        Self { source, idle: Mutex::default(), places, news: watch::Sender::new(Ok(())) }
    }

    /// Waits for a connection, be it a new one or one that is put back.
    pub(crate) async fn take(
        self: &Arc<Self>,
        deadline: Duration,
    ) -> Result<Connection, StoreError> {
        let mut news = self.news.subscribe();
        loop {
            if let Some(connection) = lock(&self.idle).pop() {
                return Ok(connection);
            }
            if let Ok(places) = self.places.clone().try_lock_owned()
                && places.tags.len() - places.closed().count() < MAX_CONNECTIONS
            {
                // On a task of its own, an attempt outlives the callers who give up on it.
                tokio::spawn(self.clone().add(places, deadline));
            }
            news.changed().await.expect("`self` holds the sender");
            news.borrow_and_update().clone()?;
        }
    }

    pub(crate) fn put_back(&self, connection: Connection) {
        lock(&self.idle).push(connection);
        self.news.send_modify(|news| *news = Ok(()));
    }

    /// For when one connection has failed. The others have probably met the same fate, and each
    /// would cost a batch to find out.
    pub(crate) fn close_idle(&self) {
        lock(&self.idle).clear();
    }

    async fn add(self: Arc<Self>, mut places: OwnedMutexGuard<Places>, deadline: Duration) {
        let limit = deadline.saturating_add(places.connect_wait);
        let opened = timeout(limit, places.open(&self.source)).await;
        places.connect_wait = match opened {
            Ok(_) => SHORTEST_CONNECT_WAIT,
            Err(_) => (2 * places.connect_wait).min(LONGEST_CONNECT_WAIT),
        };
        let news = match opened {
            Ok(Ok(Some(connection))) => {
                lock(&self.idle).push(connection);
                Ok(())
            }
            Ok(Ok(None)) => {
                sleep(RETRY_PAUSE).await;
                Ok(())
            }
            Ok(Err(error)) => Err(describe(error)),
            Err(_) => Err(timed_out("a connection")),
        };
        // Those who wake may need to open the next connection.
        drop(places);
        self.news.send_modify(|last| *last = news);
    }
}

impl Places {
    fn closed(&self) -> impl Iterator<Item = &Arc<str>> {
        self.tags.iter().filter(|tag| Arc::strong_count(tag) == 1)
    }

    /// Gives `None` if backends that will not exit leave no place.
    async fn open(&mut self, source: &Source) -> Result<Option<Connection>, Error> {
        // Not `fastrand`, which an app may seed alike in all its processes.
        let tag: Arc<str> = format!("{:016x}", RandomState::new().hash_one(())).into();
        let mut connection = Connection { inner: source.connect().await?, tag: tag.clone() };
        self.tags.push(tag);
        sql::announce(&mut connection).await?;
        let lingering = self.forget_exited(&mut connection).await?;
        if !lingering.is_empty() {
            unless_denied(sql::terminate_backends(&mut connection, &lingering).await)?;
            sleep(EXIT_WAIT).await;
            self.forget_exited(&mut connection).await?;
        }
        Ok((self.tags.len() <= MAX_CONNECTIONS).then_some(connection))
    }

    /// Frees the places of closed connections that have no backend, and returns the others' tags.
    async fn forget_exited(&mut self, connection: &mut Connection) -> Result<Vec<String>, Error> {
        let closed: Vec<String> = self.closed().map(|tag| tag.to_string()).collect();
        if closed.is_empty() {
            return Ok(closed);
        }
        let lingering = unless_denied(sql::find_backends(connection, &closed).await)?;
        let is_in = |tags: &[String], tag: &str| tags.iter().any(|other| other == tag);
        self.tags.retain(|tag| !is_in(&closed, tag) || is_in(&lingering, tag));
        Ok(lingering)
    }
}

/// A role that may not see or terminate backends must still be able to connect again.
fn unless_denied<T: Default>(result: Result<T, Error>) -> Result<T, Error> {
    match result {
        Err(error) if code(&error) == INSUFFICIENT_PRIVILEGE => Ok(T::default()),
        result => result,
    }
}
