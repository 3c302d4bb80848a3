//! The lines in which the waiters of each key stand.

use std::{
    collections::{BTreeMap, HashMap},
    future::poll_fn,
    num::NonZeroU32,
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Poll, Waker},
};

use tidegate_core::Micros;

use super::pace::Pace;
use crate::lock;

/// The waiters of one line that may ask at a time. More would only wait in the store's queue, and
/// run into their deadline there.
const MOST_RELEASED: usize = 2_048;

/// The lines of waiters of one limiter.
#[derive(Debug, Default)]
pub struct Waiters {
    lines: Mutex<HashMap<u64, Line>>,
    /// Spares refunds the lock while nobody waits.
    count: AtomicUsize,
}

#[derive(Debug, Default)]
struct Line {
    waiting: BTreeMap<u64, Waiter>,
    next_ticket: u64,
    total_cost: u64,
    /// The cost of all who have passed or given up.
    cost_left: u64,
    /// Every waiter with a ticket below this is released: it may ask without being at the head.
    released_until: u64,
    released_count: usize,
    released_cost: u64,
    last_turn_at: Micros,
    /// Whether quota has come back since the head last asked.
    is_nudged: bool,
}

#[derive(Debug)]
struct Waiter {
    cost: u32,
    waker: Option<Waker>,
    /// When it may ask, if it is released.
    turn_at: Option<Micros>,
}

impl Line {
    fn head_waker(&mut self) -> Option<Waker> {
        self.waiting.values_mut().next()?.waker.take()
    }

    fn nudge(&mut self) -> Option<Waker> {
        self.is_nudged = true;
        self.head_waker()
    }

    /// Takes back the turn of `ticket`, if it has one.
    fn end_turn(&mut self, ticket: u64) {
        if let Some(waiter) = self.waiting.get_mut(&ticket)
            && waiter.turn_at.take().is_some()
        {
            self.released_count -= 1;
            self.released_cost -= u64::from(waiter.cost);
        }
    }

    /// Gives turns to the next waiters, in order, for as long as `pace` has any.
    fn release(&mut self, pace: &Pace, wakers: &mut Vec<Waker>) {
        for (ticket, waiter) in self.waiting.range_mut(self.released_until..) {
            if waiter.turn_at.is_none() {
                let total = self.released_cost + u64::from(waiter.cost);
                let turn = pace.turn(waiter.cost, total, self.last_turn_at);
                let Some(at) = turn.filter(|_| self.released_count < MOST_RELEASED) else { break };
                (waiter.turn_at, self.last_turn_at) = (Some(at), at);
                (self.released_count, self.released_cost) = (self.released_count + 1, total);
                wakers.extend(waiter.waker.take());
            }
            self.released_until = ticket + 1;
        }
    }
}

impl Waiters {
    /// Makes the head of a line ask again at once, after a refund or a reset.
    pub fn nudge(&self, id: u64) {
        if self.count.load(Ordering::SeqCst) == 0 {
            return;
        }
        let waker = self.lines().get_mut(&id).and_then(Line::nudge);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Makes the head of every line ask again at once, after a change of limits.
    pub fn nudge_all(&self) {
        let wakers = Vec::from_iter(self.lines().values_mut().filter_map(Line::nudge));
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Whether anyone waits in this line.
    pub fn has_line(&self, id: u64) -> bool {
        self.count.load(Ordering::SeqCst) > 0 && self.lines().contains_key(&id)
    }

    /// Takes the last place in a line, unless `most` stand there already.
    pub(super) fn join(&self, id: u64, cost: u32, most: Option<NonZeroU32>) -> Option<Place<'_>> {
        let mut lines = self.lines();
        let line = lines.entry(id).or_default();
        if most.is_some_and(|most| line.waiting.len() >= most.get() as usize) {
            return None;
        }
        self.count.fetch_add(1, Ordering::SeqCst);
        let (ticket, passes_after) = (line.next_ticket, line.cost_left + line.total_cost);
        line.next_ticket += 1;
        line.total_cost += u64::from(cost);
        line.waiting.insert(ticket, Waiter { cost, waker: None, turn_at: None });
        Some(Place { waiters: self, id, ticket, passes_after, pace: None })
    }

    fn lines(&self) -> MutexGuard<'_, HashMap<u64, Line>> {
        lock(&self.lines)
    }
}

/// A place in a line, given up on drop.
#[derive(Debug)]
pub(super) struct Place<'a> {
    waiters: &'a Waiters,
    id: u64,
    ticket: u64,
    /// The line's `cost_left` once all who were ahead have gone.
    passes_after: u64,
    /// Set by a waiter that has passed on a shared store, to release the next ones as it leaves.
    pub(super) pace: Option<Pace>,
}

impl Place<'_> {
    fn with_line<T>(&self, look: impl FnOnce(&mut Line) -> T) -> T {
        look(self.waiters.lines().get_mut(&self.id).expect("a line lasts as long as its places"))
    }

    /// At most what those ahead will still spend.
    pub(crate) fn cost_ahead(&self) -> u64 {
        self.with_line(|line| self.passes_after.saturating_sub(line.cost_left))
    }

    fn until(&self, is_due: impl Fn(&mut Line, bool) -> bool) -> impl Future<Output = ()> {
        poll_fn(move |context| {
            self.with_line(|line| {
                if is_due(line, line.waiting.keys().next() == Some(&self.ticket)) {
                    return Poll::Ready(());
                }
                line.waiting
                    .entry(self.ticket)
                    .and_modify(|own| own.waker = Some(context.waker().clone()));
                Poll::Pending
            })
        })
    }

    /// Ends when this waiter may ask.
    pub(super) fn turn(&self) -> impl Future<Output = ()> {
        self.until(|line, is_head| {
            line.is_nudged &= !is_head;
            is_head || line.waiting[&self.ticket].turn_at.is_some()
        })
    }

    /// When this waiter should ask, if it is released.
    pub(super) fn turn_at(&self) -> Option<Micros> {
        self.with_line(|line| line.waiting[&self.ticket].turn_at)
    }

    /// Ends when this waiter is at the head and quota has come back.
    pub(super) fn nudged(&self) -> impl Future<Output = ()> {
        self.until(|line, is_head| is_head && line.is_nudged)
    }

    /// Ends a refused waiter's turn. Nobody behind it gets one before it has another.
    pub(crate) fn fall_back_in_line(&self) {
        self.with_line(|line| {
            line.end_turn(self.ticket);
            line.released_until = line.released_until.min(self.ticket);
        });
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.waiters.count.fetch_sub(1, Ordering::SeqCst);
        let mut lines = self.waiters.lines();
        let Some(line) = lines.get_mut(&self.id) else { return };
        line.end_turn(self.ticket);
        let cost = line.waiting.remove(&self.ticket).map_or(0, |own| u64::from(own.cost));
        (line.total_cost, line.cost_left) = (line.total_cost - cost, line.cost_left + cost);
        let (head, mut released) = (line.head_waker(), Vec::new());
        if let Some(pace) = &self.pace {
            line.release(pace, &mut released);
        }
        if line.waiting.is_empty() {
            lines.remove(&self.id);
        }
        drop(lines);
        head.into_iter().chain(released).for_each(Waker::wake);
    }
}
