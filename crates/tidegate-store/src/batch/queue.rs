//! Which calls may wait, and when a batch of them leaves. Nothing here reads a clock or does I/O.

use std::{
    collections::{VecDeque, hash_map::Entry},
    ops::RangeInclusive,
    time::Duration,
};

use foldhash::HashMap;
use tokio::time::Instant;

use super::round_trip::RoundTrip;

/// A flow with more work than this waiting goes behind all other flows.
const FAIR_WORK: Duration = Duration::from_micros(512);

/// The bounds of a [`Batcher`](super::Batcher).
#[derive(Clone, Debug)]
pub struct Limits {
    /// The calls that may wait. Calls with the same keys get at most half of the places that other
    /// calls leave, so a flood from one client never fills the queue for the others.
    pub queue: usize,
    /// The calls in one batch.
    pub batch_calls: usize,
    /// The [work](super::Transport::work) in one batch, unless it has a single call.
    pub batch_work: Duration,
    /// The batches in flight: one for each `gap` in the link's round trip, kept within this range.
    pub in_flight: RangeInclusive<usize>,
    /// The least time between batches that are not full, once the fewest of `in_flight` are out.
    pub gap: Duration,
    /// The most of those batches in one round trip. More shorten a call's wait, and fewer spread a
    /// batch's fixed cost.
    pub per_round_trip: u32,
}

/// A call whose caller may stop waiting.
pub(super) trait Abandon {
    fn is_abandoned(&self) -> bool;
}

pub(super) struct Queue<C> {
    limits: Limits,
    /// The calls of ordinary flows, and those that go only when no ordinary call waits.
    lanes: [VecDeque<Place<C>>; 2],
    /// How many calls have left each lane.
    departures: [u64; 2],
    /// How many calls each flow has waiting. A flow is all calls with the same keys.
    flows: HashMap<u64, u32>,
    work_waiting: Duration,
    work_in_flight: Duration,
    batches_in_flight: usize,
    last_sent: Instant,
    round_trip: RoundTrip,
    /// The batches that may be in flight, and the time between them, at the present round trip.
    window: usize,
    gap: Duration,
}

struct Place<C> {
    flow: u64,
    work: Duration,
    call: C,
}

/// A call's turn in its lane.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    lane: usize,
    number: u64,
}

pub(super) struct Batch<C> {
    pub(super) calls: Vec<C>,
    pub(super) receipt: Receipt,
}

/// What [`Queue::finish`] needs to know of a batch.
#[derive(Clone, Copy)]
pub(super) struct Receipt {
    sent: Instant,
    work: Duration,
    /// Of this batch and those ahead of it.
    work_in_flight: Duration,
}

impl<C: Abandon> Queue<C> {
    pub(super) fn new(limits: Limits, now: Instant) -> Self {
        Self {
            window: *limits.in_flight.start(),
            gap: limits.gap,
            limits,
            lanes: Default::default(),
            departures: [0; 2],
            flows: HashMap::default(),
            work_waiting: Duration::ZERO,
            work_in_flight: Duration::ZERO,
            batches_in_flight: 0,
            last_sent: now,
            round_trip: RoundTrip::default(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.lanes.iter().map(VecDeque::len).sum()
    }

    /// Adds a call, if there is a place for it.
    pub(super) fn push(&mut self, flow: u64, work: Duration, call: C) -> Option<Ticket> {
        // No flow is over its share of a queue that is less than half full.
        if self.len() >= self.limits.queue / 2 {
            // Callers give up oldest first.
            for lane in 0..self.lanes.len() {
                while self.pop_if(lane, |place| place.call.is_abandoned()).is_some() {}
            }
            let held = self.flows.get(&flow).map_or(0, |&held| held as usize);
            if held >= self.limits.queue - self.len() {
                return None;
            }
        }
        let held = self.flows.entry(flow).or_default();
        *held += 1;
        let is_bulk = work.saturating_mul(*held) > FAIR_WORK;
        let lane = usize::from(is_bulk);
        let number = self.departures[lane] + self.lanes[lane].len() as u64;
        self.lanes[lane].push_back(Place { flow, work, call });
        self.work_waiting += work;
        Some(Ticket { lane, number })
    }

    /// Whether the call with this ticket has yet to leave.
    pub(super) fn holds(&self, ticket: Ticket) -> bool {
        ticket.number >= self.departures[ticket.lane]
    }

    fn pop_if(&mut self, lane: usize, test: impl FnOnce(&Place<C>) -> bool) -> Option<Place<C>> {
        self.lanes[lane].front().filter(|place| test(place))?;
        let place = self.lanes[lane].pop_front()?;
        self.departures[lane] += 1;
        self.work_waiting -= place.work;
        if let Entry::Occupied(mut held) = self.flows.entry(place.flow) {
            *held.get_mut() -= 1;
            if *held.get() == 0 {
                held.remove();
            }
        }
        Some(place)
    }

    /// When the next batch may leave, or `None` until a call arrives or a batch finishes.
    pub(super) fn due(&self) -> Option<Instant> {
        let Limits { batch_calls, batch_work, in_flight, .. } = &self.limits;
        if self.len() == 0 || self.batches_in_flight >= self.window {
            return None;
        }
        let is_full = self.len() >= *batch_calls || self.work_waiting >= *batch_work;
        let must_wait = !is_full && self.batches_in_flight >= *in_flight.start();
        Some(if must_wait { self.last_sent + self.gap } else { self.last_sent })
    }

    /// How many batches the waiting calls make, up to the number that may still be in flight.
    pub(super) fn batches_waiting(&self) -> usize {
        let room = self.window.saturating_sub(self.batches_in_flight);
        self.len().div_ceil(self.limits.batch_calls).min(room)
    }

    /// The next batch, if one is due. A call whose caller has gone is dropped, and so not charged.
    pub(super) fn take(&mut self, now: Instant) -> Option<Batch<C>> {
        self.due().filter(|&due| due <= now)?;
        let Limits { batch_calls, batch_work, .. } = self.limits;
        let (mut calls, mut work) =
            (Vec::with_capacity(self.len().min(batch_calls)), Duration::ZERO);
        for lane in 0..self.lanes.len() {
            while calls.len() < batch_calls
                && let Some(place) =
                    self.pop_if(lane, |place| calls.is_empty() || work + place.work <= batch_work)
            {
                if !place.call.is_abandoned() {
                    work += place.work;
                    calls.push(place.call);
                }
            }
        }
        if calls.is_empty() {
            return None;
        }
        self.last_sent = now;
        self.batches_in_flight += 1;
        self.work_in_flight += work;
        Some(Batch {
            calls,
            receipt: Receipt { sent: now, work, work_in_flight: self.work_in_flight },
        })
    }

    /// Frees the place of a batch that was answered at the given time, or that failed or is overdue.
    pub(super) fn finish(&mut self, batch: Receipt, answered_at: Option<Instant>) {
        self.batches_in_flight -= 1;
        self.work_in_flight -= batch.work;
        let Some(answered_at) = answered_at else { return };
        self.round_trip.record(answered_at - batch.sent, batch.work_in_flight);
        let Limits { in_flight, gap, per_round_trip, .. } = &self.limits;
        let gaps = self.round_trip.get().div_duration_f64(*gap) as usize;
        self.window = gaps.clamp(*in_flight.start(), *in_flight.end());
        self.gap = (self.round_trip.get() / *per_round_trip).max(*gap);
    }
}
