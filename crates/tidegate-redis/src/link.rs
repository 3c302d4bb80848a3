//! One checked connection to one server, made again after it fails.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    time::Duration,
};

use futures_util::{FutureExt, TryFutureExt, future::Shared};
use redis::{Pipeline, Value};
use tidegate_core::{BoxFuture, StoreError};
use tidegate_store::{LATE_ANSWER_WAIT, batch::in_time, deadline::within, lock, no_answer};
use tokio::time::Instant;

use crate::{
    check::{Findings, Layout, greet},
    dial::{Connection, Dialer},
    error::{cause, describe_sent, is_from_replica, unavailable},
};

/// Connecting takes several round trips, so it gets this many deadlines.
const DEADLINES_TO_CONNECT: u32 = 4;
const SHORTEST_TIME_TO_CONNECT: Duration = Duration::from_secs(1);
/// After this long without a call, the server may have closed the connection.
const IDLE: Duration = Duration::from_millis(100);

/// A connection that has passed its check.
pub(crate) struct Session {
    connection: Box<dyn Connection>,
    pub(crate) layout: Layout,
}

type Connecting = Shared<BoxFuture<'static, Result<Arc<Session>, StoreError>>>;

pub(crate) struct Link {
    server: Arc<Server>,
    state: Mutex<State>,
}

/// What the link shares with the task that connects.
struct Server {
    dialer: Arc<dyn Dialer>,
    findings: Arc<Findings>,
    is_checked: AtomicBool,
    /// Why the server is out of reach. The flag spares a healthy call the lock.
    fault: Mutex<Option<StoreError>>,
    has_fault: AtomicBool,
}

#[derive(Default)]
struct State {
    current: Option<Connecting>,
    last_used: Option<Instant>,
    /// The dialer's count when `current` began.
    moves: u64,
}

impl Link {
    pub(crate) fn new(dialer: Arc<dyn Dialer>, findings: Arc<Findings>) -> Self {
        let server = Server {
            dialer,
            findings,
            is_checked: false.into(),
            fault: Mutex::default(),
            has_fault: false.into(),
        };
        Self { server: Arc::new(server), state: Mutex::default() }
    }

    /// Why the last attempt to connect failed, or that the server has gone silent since.
    pub(crate) fn fault(&self) -> Option<StoreError> {
        self.server.has_fault.load(Relaxed).then(|| lock(&self.server.fault).clone())?
    }

    /// What the last check found.
    pub(crate) fn layout(&self) -> Option<Layout> {
        self.server.is_checked.load(Acquire).then(|| self.server.findings.layout())
    }

    /// The connection. A new one is checked with keys whose names begin with `key_start`.
    pub(crate) async fn session(
        &self,
        key_start: &str,
        deadline: Duration,
    ) -> Result<Arc<Session>, StoreError> {
        let connecting = {
            let (mut state, now) = (lock(&self.state), Instant::now());
            let was_idle = state.last_used.replace(now).is_some_and(|last| now - last >= IDLE);
            let moves = self.server.dialer.moves();
            let has_moved = std::mem::replace(&mut state.moves, moves) != moves;
            let current = state.current.take().filter(|_| !has_moved).filter(|current| {
                current.clone().now_or_never().is_none_or(|connected| {
                    connected.is_ok_and(|session| !was_idle || !session.is_closed())
                })
            });
            let current = current.unwrap_or_else(|| self.start_connecting(key_start, deadline));
            state.current.insert(current).clone()
        };
        // Where every attempt takes longer than a call can wait, the last one has the cause.
        let too_slow = || Err(self.fault().unwrap_or_else(|| no_answer(deadline)));
        within(deadline, connecting).await.unwrap_or_else(too_slow).map_err(StoreError::unsent)
    }

    /// Connects in a task of its own, which outlives the deadline of the call that needed it.
    fn start_connecting(&self, key_start: &str, deadline: Duration) -> Connecting {
        let limit = deadline.saturating_mul(DEADLINES_TO_CONNECT).max(SHORTEST_TIME_TO_CONNECT);
        let (server, key_start) = (self.server.clone(), key_start.to_owned());
        let task = tokio::spawn(async move {
            let connected = server.connect(&key_start, limit).await;
            server.set_fault(connected.as_ref().err().cloned());
            if connected.as_ref().err().and_then(cause).is_some_and(is_from_replica) {
                server.dialer.leave_replica();
            }
            connected
        });
        let ended = |error| Err(unavailable("Redis: connecting was cut short").caused_by(error));
        task.map(move |joined| joined.unwrap_or_else(ended)).boxed().shared()
    }

    /// Sends `commands` once, and never again: after a lost reply they may have run.
    pub(crate) async fn send(
        &self,
        session: &Arc<Session>,
        commands: &Pipeline,
        deadline: Duration,
    ) -> Result<Vec<Value>, StoreError> {
        let mut exchange = session.connection.send(commands).map_err(describe_sent);
        // A silent connection is retired before the batcher frees this batch's place, at two
        // deadlines, so that the next batch takes a new one.
        let patience = deadline.saturating_mul(3) / 2;
        let replies = match within(patience, &mut exchange).await {
            Some(replies) => replies,
            None => {
                if self.retire(session) {
                    self.server.set_fault(Some(no_answer(patience)));
                }
                let late = Box::pin(in_time(LATE_ANSWER_WAIT, exchange)).await;
                late.inspect(|_| self.server.set_fault(None))
            }
        };
        // A demoted primary keeps answering, so only a new connection can find the new one.
        let is_demoted = replies.iter().flatten().any(
            |reply| matches!(reply, Value::ServerError(error) if is_from_replica(&error.clone().into())),
        );
        let was_retired = (replies.is_err() || is_demoted) && self.retire(session);
        if was_retired && is_demoted {
            self.server.dialer.leave_replica();
        }
        replies
    }

    /// Gives `session` no more work, and says whether it was the present one. Its connection stays
    /// open for the replies that it owes.
    fn retire(&self, session: &Arc<Session>) -> bool {
        let is_this = |current: &mut Connecting| matches!(current.peek(), Some(Ok(current)) if Arc::ptr_eq(current, session));
        lock(&self.state).current.take_if(is_this).is_some()
    }
}

impl Server {
    fn set_fault(&self, fault: Option<StoreError>) {
        let mut known = lock(&self.fault);
        self.has_fault.store(fault.is_some(), Relaxed);
        *known = fault;
    }

    /// Reaching the server, greeting it and checking it get `limit` each.
    async fn connect(&self, key_start: &str, limit: Duration) -> Result<Arc<Session>, StoreError> {
        let time_to_dial = limit.saturating_add(self.dialer.time_to_find());
        let connection = in_time(time_to_dial, self.dialer.dial()).await?;
        in_time(limit, greet(&*connection)).await?;
        let layout = in_time(limit, self.findings.check(&*connection, key_start)).await?;
        self.is_checked.store(true, Release);
        Ok(Arc::new(Session { connection, layout }))
    }
}

impl Session {
    /// A connection that has seen its end fails at the first poll. A live one drops the `PING`, so
    /// this costs no round trip.
    fn is_closed(&self) -> bool {
        matches!(self.connection.send(redis::pipe().cmd("PING")).now_or_never(), Some(Err(_)))
    }
}
