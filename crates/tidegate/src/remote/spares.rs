//! Charges that are kept for the next request in place of being refunded.
//!
//! When an inner layer refuses a flood from memory, an enclosing layer would still charge and
//! refund each request. It cannot refuse in the inner layer's place, since what lies between them
//! may change the key or answer first. So it passes one real charge from request to request.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashMap;
use tidegate_core::{Algorithm, Ask, Micros};
use tidegate_store::lock;

use crate::{active_rule::ActiveRule, demand::Demand};

/// A spare that lies untaken through a whole period of this length is refunded.
pub(super) const IDLE: Duration = Duration::from_secs(1);
/// Older charges would report too stale a reading.
const OLDEST: Micros = 5_000_000;

#[derive(Default)]
pub(super) struct Spares {
    by_counter: Mutex<HashMap<u64, Pile>>,
    /// Lets calls skip the lock while there is no flood.
    counters: AtomicUsize,
}

#[derive(Default)]
struct Pile {
    /// The last one added is taken first, so that those which the flood does not need fall idle.
    spares: Vec<Spare>,
    /// How many, from the bottom, have not been taken in this period.
    untaken: usize,
    has_grown: bool,
}

pub(super) struct Spare {
    /// The counter that was charged.
    pub(super) id: u64,
    pub(super) rules: Arc<[ActiveRule]>,
    pub(super) charge: Demand,
    /// On the limiter's clock.
    pub(super) expires_at: Micros,
}

/// Until when, on the store's clock, `charge` can stand for a new one.
pub(super) fn usable_until(charge: &Demand) -> Micros {
    let (charged_at, quota) = (charge.reading.now, &charge.ask.quota);
    let until = match quota.algorithm() {
        // Here a charge counts from its own time, so an old one comes back early by its age.
        Algorithm::SlidingLog | Algorithm::TokenBucket | Algorithm::Gcra => {
            charged_at + quota.window_micros() / 10
        }
        Algorithm::InFlight => 0,
        _ => charge.outcome().reset_micros(),
    };
    until.min(charged_at + OLDEST)
}

impl Spares {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.counters.load(Relaxed) == 0
    }

    pub(super) fn has_counter(&self, id: u64) -> bool {
        !self.is_empty() && lock(&self.by_counter).contains_key(&id)
    }

    /// Adds a spare, and says whether its counter is new here. The caller must then call
    /// [`Spares::take_idle`] in each [`IDLE`], for as long as that says so.
    pub(super) fn add(&self, spare: Spare) -> bool {
        let mut piles = lock(&self.by_counter);
        let before = piles.len();
        let pile = piles.entry(spare.id).or_default();
        pile.spares.push(spare);
        pile.has_grown = true;
        self.counters.store(piles.len(), Relaxed);
        piles.len() > before
    }

    /// A spare that can stand for a charge of `ask`. Those that cannot go to `unusable`.
    pub(super) fn take(
        &self,
        id: u64,
        ask: Option<&Ask>,
        now: Micros,
        unusable: &mut Vec<Spare>,
    ) -> Option<Spare> {
        let mut piles = lock(&self.by_counter);
        let pile = piles.get_mut(&id)?;
        while let Some(spare) = pile.spares.pop() {
            pile.untaken = pile.untaken.min(pile.spares.len());
            if ask == Some(&spare.charge.ask) && now < spare.expires_at {
                return Some(spare);
            }
            unusable.push(spare);
        }
        None
    }

    /// Ends a period. Gives the spares that nobody took in it, and whether the counter stays.
    pub(super) fn take_idle(&self, id: u64) -> (Vec<Spare>, bool) {
        let mut piles = lock(&self.by_counter);
        let pile = piles.entry(id).or_default();
        let idle = pile.spares.drain(..pile.untaken).collect();
        pile.untaken = pile.spares.len();
        let stays = std::mem::take(&mut pile.has_grown);
        if !stays {
            piles.remove(&id);
            self.counters.store(piles.len(), Relaxed);
        }
        (idle, stays)
    }
}
