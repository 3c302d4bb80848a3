//! How corrections reach the store: at once if it answers, and otherwise from the backlog. Each is
//! sent again only if it certainly did not run.

use std::{slice, sync::Arc, time::Duration};

use futures_util::future::{join, join_all};
use tidegate_core::{Ask, Micros, Op, Reading, StoreError, StoreErrorKind};
use tidegate_store::Item;

use super::{
    Remote,
    backlog::{Done, Job, Target, Work},
    breaker::{Heard, Missed},
    correction::Correction,
};
use crate::runtime;

/// The backlog drains in rounds of this many counters, one round at a time, so that live calls
/// never queue behind more.
const ROUND: usize = 256;
const SHORTEST_ROUND: Duration = Duration::from_millis(4);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const FLUSH_PAUSE: Duration = Duration::from_millis(10);

impl Remote {
    /// Runs `op` on one counter, as of `at` if that is given.
    pub(super) async fn run_one(
        &self,
        op: Op,
        Target { id, item }: &Target,
        cost: u32,
        at: Option<Micros>,
    ) -> Result<Reading, Missed> {
        let (time, ask) = (&self.store.time, Ask { cost, ..item.ask });
        let flight = self.cache.flight(slice::from_ref(id), time.now());
        let items = [Item { ask, ..item.clone() }];
        let answer = self.store.run(op, items, at, self.store.deadline).await;
        let reading = answer.map(|readings| match at {
            Some(_) => Reading { now: self.store.time_there(time.now()), ..readings[0] },
            None => readings[0],
        });
        flight.end(op, [reading.as_ref().ok().map(|reading| (&ask, reading, true))], time.now());
        reading
    }

    /// Applies `correction` now, or else leaves it in the backlog.
    pub(super) async fn correct(
        self: Arc<Self>,
        target: Target,
        correction: Correction,
    ) -> Option<Reading> {
        if self.store.ask_breaker().is_err() {
            self.owe(&target, correction);
            return None;
        }
        self.deliver(&target, correction, None).await.ok()
    }

    async fn deliver(
        self: &Arc<Self>,
        target: &Target,
        correction: Correction,
        at: Option<Micros>,
    ) -> Result<Reading, StoreError> {
        let (op, cost) = correction.op();
        let retry = |missed: Missed| {
            let error = missed.error.clone();
            let (job, target) = (self.backlog.job(target, Work::Listening(None)), target.clone());
            self.hear(missed, vec![job], move |remote, heard| {
                if let Heard::NotRun = heard {
                    remote.owe(&target, correction);
                }
            });
            error
        };
        self.run_one(op, target, cost, at).await.map_err(retry)
    }

    /// Calls `then` once it is known what became of a missed call, and then ends `jobs`.
    pub(super) fn hear(
        self: &Arc<Self>,
        missed: Missed,
        jobs: Vec<Job>,
        then: impl FnOnce(&Arc<Self>, Heard) + Send + 'static,
    ) {
        let Some(late) = missed.late else {
            return then(self, self.store.heard(Some(Err(missed.error))));
        };
        let remote = self.clone();
        runtime::spawn_for_request(async move {
            then(&remote, remote.store.listen(late).await);
            drop(jobs);
        });
    }

    /// Leaves `correction` in the backlog.
    pub(super) fn owe(self: &Arc<Self>, target: &Target, correction: Correction) {
        let Some(token) = self.backlog.add(target, correction, self.store.time.now()) else {
            return;
        };
        // Weak, so that the task ends with the limiter even if the store never comes back.
        let remote = Arc::downgrade(self);
        runtime::spawn(async move {
            let _token = token;
            loop {
                runtime::sleep(RETRY_PAUSE).await;
                match remote.upgrade() {
                    Some(it) if !it.backlog.is_drained(it.store.time.now()) => it.drain().await,
                    _ => return,
                }
            }
        });
    }

    /// [`Remote::owe`], and starts to send it unless the store is down.
    pub(super) fn owe_now(self: &Arc<Self>, target: &Target, correction: Correction) {
        self.owe(target, correction);
        if self.store.ask_breaker().is_ok() {
            self.send(target.id);
        }
    }

    /// Starts to send the counter's backlog, and gives the ends of all that is on its way.
    pub(super) fn send(self: &Arc<Self>, id: u64) -> Vec<Done> {
        let can_send = self.backlog.len() > 0 && (runtime::can_spawn_here() || !runtime::CAN_SPAWN);
        let taken = can_send.then(|| self.backlog.take(id, self.store.time.now())).flatten();
        let own = taken.map(|(job, target, corrections)| {
            let (remote, done) = (self.clone(), job.done.clone());
            runtime::spawn_for_request(async move {
                let deliver = |it: &Correction| remote.deliver(&target, *it, it.spent_at());
                let answers = join_all(corrections.iter().map(deliver)).await;
                job.end(answers.into_iter().find_map(Result::err));
            });
            done
        });
        // On Workers one request may not wait for another's work.
        if runtime::CAN_SPAWN { self.backlog.sending(id) } else { Vec::from_iter(own) }
    }

    /// Sends what the backlog holds now, for as long as the breaker stays closed.
    async fn drain(self: &Arc<Self>) {
        let ids = self.store.ask_breaker().map_or(Vec::new(), |()| self.backlog.unsent());
        for round in ids.chunks(ROUND).take_while(|_| self.store.outage().is_none()) {
            let sent = join_all(round.iter().flat_map(|&id| self.send(id)).map(Done::wait));
            join(sent, runtime::sleep(SHORTEST_ROUND)).await;
        }
    }

    /// Waits until the backlog is empty, for a deadline at most.
    pub(crate) async fn flush(self: &Arc<Self>) -> Result<(), StoreError> {
        let emptying = async {
            while self.backlog.len() > 0 {
                if self.store.outage().is_some() {
                    self.store.probe().await;
                }
                self.drain().await;
                if self.backlog.len() > 0 {
                    runtime::sleep(FLUSH_PAUSE).await;
                }
            }
        };
        runtime::within(self.store.deadline, emptying).await.ok_or_else(|| {
            let cause = self.store.outage().map_or(String::new(), |cause| format!("; {cause}"));
            let message = format!("it has yet to hear of {} counters{cause}", self.backlog.len());
            StoreError::new(StoreErrorKind::Timeout, message)
        })
    }
}
