//! Calls that are waiting go to a server together. A lone call never waits for company.
//!
//! A store implements [`Transport`] and calls [`Batcher::run`]. What is sent, and when, is decided
//! from events and Tokio's clock alone, so a test can use a fake transport and pause time.
//!
//! This module needs the feature `batch`.

mod per_runtime;
mod queue;
mod round_trip;

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard},
    task::Poll,
    time::Duration,
};

use futures_util::FutureExt;
pub use per_runtime::PerRuntime;
pub use queue::Limits;
use queue::{Abandon, Batch, Queue, Ticket};
use tidegate_core::{Readings, StoreError, StoreErrorKind};
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, timeout_at},
};

use crate::{Call, deadline::within, lock, no_answer};

/// A batch with no answer for this many deadlines gives up its place in flight.
const DEADLINES_IN_FLIGHT: u32 = 2;

/// The way to one server.
pub trait Transport: Send + Sync + 'static {
    /// A call, ready to be sent.
    type Job: Send + Sync;
    /// Why a job, or a whole batch, failed.
    type Error: From<StoreError> + Clone + Send;

    /// The bounds of the queue and of its batches.
    const LIMITS: Limits;

    /// Roughly the longest that `job` keeps the server busy.
    fn work(job: &Self::Job) -> Duration;

    /// Sends the jobs together, and returns each one's result. After two deadlines the batch
    /// gives up its place in flight, but its callers still get a late answer. Nothing cancels this
    /// future, so it must give up by itself, [`LATE_ANSWER_WAIT`](crate::LATE_ANSWER_WAIT) past the
    /// `deadline`.
    ///
    /// # Errors
    ///
    /// The outer error fails every job, and an inner one its own job.
    fn send(
        &self,
        jobs: &mut [Self::Job],
        deadline: Duration,
    ) -> impl Future<Output = Result<Vec<Result<Readings, Self::Error>>, Self::Error>> + Send;
}

/// The bounded queue in front of one server.
///
/// Batches are sent by tasks of their own, so a caller that goes away harms no other. A batcher
/// serves one runtime; see [`PerRuntime`].
///
/// ```
/// # use tidegate_core::{BoxFuture, Readings, StoreError};
/// # use tidegate_store::{Call, Store, batch::{Batcher, PerRuntime, Transport}};
/// struct Batched<T: Transport>(PerRuntime<Batcher<T>>);
///
/// impl<T: Transport<Job = String, Error = StoreError>> Store for Batched<T> {
///     fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
///         Box::pin(async move { self.0.get()?.run(call, format!("{call:?}")).await })
///     }
/// }
/// ```
pub struct Batcher<T: Transport>(Arc<Shared<T>>);

struct Shared<T: Transport> {
    transport: T,
    state: Mutex<State<T>>,
    /// Wakes a collector before its timer does.
    is_due: Notify,
}

struct State<T: Transport> {
    queue: Queue<Waiting<T>>,
    /// The tasks that are on their way to take a batch. Each batch that could leave has its own,
    /// since on a busy runtime a task can wait long for its turn.
    collectors: usize,
}

struct Waiting<T: Transport> {
    job: T::Job,
    deadline: Duration,
    answer: oneshot::Sender<Answer<T>>,
}

type Answer<T> = Result<Readings, <T as Transport>::Error>;

impl<T: Transport> Abandon for Waiting<T> {
    fn is_abandoned(&self) -> bool {
        self.answer.is_closed()
    }
}

impl<T: Transport> Batcher<T> {
    /// An empty queue.
    pub fn new(transport: T) -> Self {
        let state = State { queue: Queue::new(T::LIMITS, Instant::now()), collectors: 0 };
        Self(Arc::new(Shared { transport, state: Mutex::new(state), is_due: Notify::new() }))
    }

    /// The way to the server.
    pub fn transport(&self) -> &T {
        &self.0.transport
    }

    /// Queues the `job` of `call` at once, and gives its result. A job whose future is
    /// dropped while it waits is not sent. Nor is one that still waits at the call's deadline,
    /// provided that the caller's own timer polls the future, as [`in_time`] does.
    ///
    /// # Errors
    ///
    /// The transport's, or at once [`StoreErrorKind::Overloaded`] if the queue has no place for
    /// this call's keys, or an [unsent](StoreError::unsent) timeout.
    pub fn run<'a>(
        &'a self,
        call: &Call,
        job: T::Job,
    ) -> impl Future<Output = Result<Readings, T::Error>> + use<'a, T> {
        let (answer, mut answered) = oneshot::channel();
        let flow = call
            .items
            .iter()
            .fold(0, |flow: u128, item| flow.rotate_left(1) ^ u128::from_le_bytes(item.key.0));
        let deadline = call.deadline;
        let (work, waiting) = (T::work(&job), Waiting { job, deadline, answer });
        let mut state = lock(&self.0.state);
        let ticket = state.queue.push(flow as u64, work, waiting);
        self.0.dispatch(state);
        async move {
            let Some(ticket) = ticket else {
                let message = "too many calls are waiting for the store";
                return Err(StoreError::new(StoreErrorKind::Overloaded, message).into());
            };
            // A usual call has no timer of its own. It gets one if a poll finds it slow.
            let mut started = None;
            let answered_or_slow = poll_fn(|context| {
                if let Poll::Ready(answer) = answered.poll_unpin(context) {
                    return Poll::Ready(Ok(answer));
                }
                let now = Instant::now();
                let waited = now - *started.get_or_insert(now);
                if waited >= deadline / 8 { Poll::Ready(Err(waited)) } else { Poll::Pending }
            });
            let answer = match answered_or_slow.await {
                Ok(answer) => answer,
                Err(waited) => Box::pin(self.0.expire(ticket, answered, deadline, waited)).await,
            };
            answer.unwrap_or_else(|_| {
                let error = StoreError::new(StoreErrorKind::Unavailable, "the call got no reply");
                Err(error.unanswered().into())
            })
        }
    }
}

impl<T: Transport> Shared<T> {
    /// Waits for a slow call's answer, and withdraws the call if it is still queued at its deadline.
    async fn expire(
        &self,
        ticket: Ticket,
        mut answered: oneshot::Receiver<Answer<T>>,
        deadline: Duration,
        waited: Duration,
    ) -> Result<Answer<T>, oneshot::error::RecvError> {
        // A first poll that comes very late shows that this process stalled, and not the server.
        let left = deadline.saturating_sub(waited).max(deadline / 4);
        if let Some(answer) = within(left, &mut answered).await {
            return answer;
        }
        {
            let state = lock(&self.state);
            if state.queue.holds(ticket) {
                // Under the lock, so that no batch takes the call in between.
                answered.close();
                return Ok(Err(no_answer(deadline).unsent().into()));
            }
        }
        answered.await
    }

    /// Follows each change to the queue, and sees that a task will take the next batch.
    fn dispatch(self: &Arc<Self>, mut state: MutexGuard<'_, State<T>>) {
        let Some(due) = state.queue.due() else { return };
        let needs_collector = state.collectors < state.queue.batches_waiting();
        state.collectors += usize::from(needs_collector);
        drop(state);
        if needs_collector {
            let shared = self.clone();
            tokio::spawn(async move {
                if let Some(batch) = shared.collect().await {
                    shared.send(batch).await;
                }
            });
        } else if due <= Instant::now() {
            // Tokio's timers are a millisecond coarse.
            self.is_due.notify_one();
        }
    }

    /// Waits until the next batch is due, or gives `None` if all its callers have gone.
    async fn collect(self: &Arc<Self>) -> Option<Batch<Waiting<T>>> {
        loop {
            let due = {
                let mut state = lock(&self.state);
                let batch = state.queue.take(Instant::now());
                match state.queue.due() {
                    Some(due) if batch.is_none() => due,
                    _ => {
                        state.collectors -= 1;
                        self.dispatch(state);
                        return batch;
                    }
                }
            };
            let _ = timeout_at(due, self.is_due.notified()).await;
        }
    }

    async fn send(self: &Arc<Self>, Batch { calls, receipt }: Batch<Waiting<T>>) {
        let deadline = calls.iter().map(|waiting| waiting.deadline).max().unwrap_or_default();
        let (mut jobs, answers): (Vec<_>, Vec<_>) =
            calls.into_iter().map(|waiting| (waiting.job, waiting.answer)).unzip();
        let count = jobs.len();
        let mut sending = pin!(
            self.transport
                .send(&mut jobs, deadline)
                .map(|results| results.unwrap_or_else(|error| vec![Err(error); count]))
        );
        let finish = |answered_at| {
            let mut state = lock(&self.state);
            state.queue.finish(receipt, answered_at);
            self.dispatch(state);
        };
        let limit = deadline.saturating_mul(DEADLINES_IN_FLIGHT);
        let Some(results) = within(limit, &mut sending).await else {
            finish(None);
            return hand_out(answers, sending.await);
        };
        // A failure may be much quicker or slower than the link.
        let answered_at = results.iter().any(Result::is_ok).then(Instant::now);
        // A next batch of a fair size leaves first, so that the server works while these answers
        // are handed out. A small one waits for the callers who get them, who may call again.
        let is_next_ready = 2 * lock(&self.state).queue.len() >= count;
        if is_next_ready {
            finish(answered_at);
        }
        hand_out(answers, results);
        if !is_next_ready {
            if count > 1 {
                tokio::task::yield_now().await;
            }
            finish(answered_at);
        }
    }
}

fn hand_out<A>(callers: Vec<oneshot::Sender<A>>, answers: Vec<A>) {
    for (caller, answer) in callers.into_iter().zip(answers) {
        // The caller may have gone.
        let _ = caller.send(answer);
    }
}

/// [`within`], for work that can fail.
///
/// # Errors
///
/// The work's, or [`StoreErrorKind::Timeout`].
pub async fn in_time<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    within(limit, work).await.unwrap_or_else(|| Err(no_answer(limit)))
}
