//! The line of calls under one limit.

use std::{
    pin::pin,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use futures_util::future::{Either, select};
use tidegate_core::{CheckError, Micros};
use tidegate_memory::TimeSource;
use tidegate_store::lock;
use tokio::sync::{Notify, futures::Notified};

use super::{
    advice::Advice,
    budget::{Budget, Sent, Turn},
    dialects::Buckets,
};

pub(super) struct Lane {
    /// The host's own lane, if this one is for a part of the host.
    pub(super) host: Option<Arc<Lane>>,
    /// Fair, so calls go out in the order in which they came.
    line: tokio::sync::Mutex<()>,
    /// Wakes the head of the line.
    changed: Notify,
    /// Wakes the calls whose reservations have no room behind them any more.
    revoked: Notify,
    state: Mutex<State>,
}

struct State {
    budget: Budget,
    reserved: u64,
    forward: Option<Forward>,
}

/// Where a lane's calls belong, once a response has shown that they are counted apart.
#[derive(Clone)]
pub(super) enum Forward {
    /// From a host's lane to the lanes of its routes.
    ToRoutes(&'static Buckets),
    /// From a route's lane to the buckets of this name.
    ToBucket(String),
}

impl Lane {
    pub(super) fn new(host: Option<Arc<Self>>, probes: u64) -> Self {
        let state = State { budget: Budget::new(probes), reserved: 0, forward: None };
        let (line, changed, revoked) = Default::default();
        Self { host, line, changed, revoked, state: Mutex::new(state) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Changes the state, and wakes the calls that the change concerns.
    fn update<T>(&self, now: Micros, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let result = change(&mut state);
        let is_overbooked = state.reserved > 0 && !self.has_room(&state, now);
        drop(state);
        if is_overbooked {
            self.revoked.notify_waiters();
        }
        self.changed.notify_waiters();
        result
    }

    /// A part's lock is taken before its host's, and never after.
    fn turn(&self, state: &State, ahead: u64, now: Micros) -> Turn {
        match self.host.as_ref().map(|host| host.state().budget.held_until()) {
            Some(held_until) if held_until > now => Turn::At(held_until),
            _ => state.budget.turn(ahead, now),
        }
    }

    fn has_room(&self, state: &State, now: Micros) -> bool {
        state.forward.is_none() && matches!(self.turn(state, 0, now), Turn::Now)
    }

    pub(super) fn forward(&self) -> Option<Forward> {
        self.state().forward.clone()
    }

    pub(super) fn set_forward(&self, forward: Forward, now: Micros) {
        self.update(now, |state| state.forward = Some(forward));
    }

    pub(super) fn is_binding(&self, now: Micros) -> bool {
        self.state().budget.is_binding(now)
    }

    pub(super) fn hold(&self, wait: Micros, longest: Micros, now: Micros) {
        self.update(now, |state| state.budget.hold(wait, longest, now));
    }

    /// Ends a call with its answer. Without `sent`, the call went through another lane.
    pub(super) fn answer(&self, sent: Option<Sent>, advice: &Advice, longest: Micros, now: Micros) {
        self.update(now, |State { budget, .. }| {
            let sent = sent.unwrap_or_else(|| budget.adopt(now));
            budget.answer(sent, advice, longest, now);
        });
    }

    /// Waits in line for room. `None` says that the call belongs in another lane.
    pub(super) async fn reserve(
        self: &Arc<Self>,
        time: &TimeSource,
        give_up_at: Micros,
    ) -> Result<Option<Reservation>, CheckError> {
        let too_long = |wait| CheckError::WaitTooLong { needed: Duration::from_micros(wait) };
        let reserve = async {
            let _head = self.line.lock().await;
            loop {
                let changed = pin!(self.changed.notified());
                let wake_at = {
                    let (mut state, now) = (self.state(), time.now());
                    if state.forward.is_some() {
                        return Ok(None);
                    }
                    match self.turn(&state, state.reserved, now) {
                        Turn::Now => {
                            state.reserved += 1;
                            return Ok(Some(Reservation(Some(self.clone()))));
                        }
                        Turn::At(at) if at <= give_up_at => at,
                        Turn::At(at) | Turn::Closed(at) => return Err(too_long(at - now)),
                        Turn::AfterAnswer(at) => at.min(give_up_at.max(now) + 1),
                    }
                };
                select(changed, time.sleep_until(wake_at)).await;
            }
        };
        match select(pin!(reserve), time.sleep_until(give_up_at + 1)).await {
            Either::Left((reservation, _)) => reservation,
            Either::Right(_) => Err(too_long(0)),
        }
    }

    /// Ends when this lane's reservations are to be given back.
    pub(super) fn revoked(&self) -> Notified<'_> {
        self.revoked.notified()
    }
}

/// Room for a call that has left the line, and has yet to pass the layer's own rule.
pub(super) struct Reservation(Option<Arc<Lane>>);

impl Reservation {
    /// Counts the call as sent, unless an answer has taken the room away meanwhile.
    pub(super) fn send(mut self, now: Micros) -> Option<InFlight> {
        let lane = self.0.take()?;
        let sent = lane.update(now, |state| {
            state.reserved -= 1;
            lane.has_room(state, now).then(|| state.budget.send(now))
        })?;
        Some(InFlight { lane, sent: Some(sent) })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(lane) = &self.0 {
            lane.state().reserved -= 1;
            lane.changed.notify_waiters();
        }
    }
}

/// A call on its way. If it is dropped with no answer, it may still have been counted.
pub(super) struct InFlight {
    pub(super) lane: Arc<Lane>,
    sent: Option<Sent>,
}

impl InFlight {
    /// Ends the call with an answer about the limit of `lane`, which need not be the call's own.
    pub(super) fn answer(
        &mut self,
        lane: &Arc<Lane>,
        advice: &Advice,
        longest: Micros,
        now: Micros,
    ) {
        lane.answer(self.sent.take_if(|_| Arc::ptr_eq(lane, &self.lane)), advice, longest, now);
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        if self.sent.is_some() {
            self.lane.state().budget.lose();
            self.lane.changed.notify_waiters();
        }
    }
}
