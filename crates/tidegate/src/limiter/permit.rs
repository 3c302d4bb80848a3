//! What a request holds for as long as it is in flight.

use std::{
    fmt, slice,
    sync::{Arc, Weak},
};

use smallvec::SmallVec;
use tidegate_core::{Micros, Op};

use super::{
    lease::{Lease, Release},
    snapshot::Snapshot,
};
use crate::{active_rule::run_in_memory, demand::Demand, standing::Source};

/// A place among a rule's requests in flight. It is freed when the last clone is dropped.
///
/// Get one from [`Query::hold`](crate::Query::hold). An Axum handler can take the request's own, to
/// keep it for a WebSocket or a task that outlives the response:
///
/// ```
/// use tidegate::Permit;
///
/// async fn export(permit: Permit) -> &'static str {
///     tokio::spawn(async move {
///         // ... the work ...
///         drop(permit);
///     });
///     "started"
/// }
/// ```
///
/// The default permit holds nothing, like that of a request which no such rule counts.
#[derive(Clone, Default)]
#[must_use = "a permit is freed as soon as it is dropped"]
pub struct Permit(Option<Arc<Held>>);

/// Finds a [`Permit`] for as long as someone else holds it.
#[derive(Default)]
pub(crate) struct WeakPermit(#[cfg_attr(not(feature = "axum"), expect(dead_code))] Weak<Held>);

impl WeakPermit {
    #[cfg(feature = "axum")]
    pub(crate) fn upgrade(&self) -> Permit {
        Permit(self.0.upgrade())
    }
}

/// What the clones of a [`Permit`] share.
struct Held {
    snapshot: Arc<Snapshot>,
    counted: SmallVec<[Counted; 1]>,
    leases: Vec<Lease>,
    /// Those of the same request from other layers, or from guards.
    others: Vec<Permit>,
}

/// Permits on one counter in this process's memory.
struct Counted {
    rule: usize,
    id: u64,
    permits: u32,
    taken_at: Micros,
}

impl Permit {
    /// Takes charge of what the rules on requests in flight gave `demands`, which were admitted.
    #[inline(never)]
    pub(super) fn granted(snapshot: &Arc<Snapshot>, demands: &[Demand]) -> Self {
        let mut held = Held::new(snapshot);
        for demand in demands.iter().filter(|it| it.takes_permits() && it.reading.ok) {
            let id = snapshot.rules[demand.rule].counter_id(demand);
            let taken_at = match demand.source {
                Source::Memory | Source::Fallback => Some(demand.reading.now),
                Source::Store => count_in_memory_too(snapshot, demand),
                _ => continue,
            };
            if let Some(taken_at) = taken_at {
                held.counted.push(Counted {
                    rule: demand.rule,
                    id,
                    permits: demand.ask.cost,
                    taken_at,
                });
            }
            if demand.source != Source::Memory {
                held.leases.push(Lease::start(snapshot, demand, id));
            }
        }
        Self(Some(Arc::new(held)))
    }

    #[inline]
    pub(crate) fn downgrade(&self) -> WeakPermit {
        WeakPermit(self.0.as_ref().map(Arc::downgrade).unwrap_or_default())
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// A permit that holds both.
    pub(crate) fn and(self, other: Self) -> Self {
        let Some(own) = self.0.as_ref().filter(|_| other.0.is_some()) else {
            return Self(self.0.or(other.0));
        };
        let mut both = Held::new(&own.snapshot);
        both.others = vec![self, other];
        Self(Some(Arc::new(both)))
    }

    /// Drops the permit and, if that frees it, waits until a shared store has been told. A process
    /// that is about to end should call this. If the store fails, the lease runs out by itself.
    pub async fn release(self) {
        let (mut permits, mut releases) = (vec![self], Vec::<Release>::new());
        while let Some(permit) = permits.pop() {
            if let Some(mut held) = permit.0.and_then(Arc::into_inner) {
                releases.extend(held.leases.iter().map(Lease::release));
                permits.append(&mut held.others);
            }
        }
        for release in releases {
            release.done().await;
        }
    }
}

/// So that in an outage `on_store_error = "local"` starts from what this process holds. Gives the
/// time, unless the table has no room.
fn count_in_memory_too(snapshot: &Snapshot, demand: &Demand) -> Option<Micros> {
    let (whatever_the_limit, mut copy) = (Op::Settle { charged: 0, stamp: 0 }, demand.clone());
    let (rules, time) = (&snapshot.rules, &snapshot.backend.time);
    run_in_memory(&whatever_the_limit, rules, slice::from_mut(&mut copy), time).ok()?;
    Some(copy.reading.now)
}

impl Held {
    #[inline]
    fn new(snapshot: &Arc<Snapshot>) -> Self {
        let (counted, leases, others) = Default::default();
        Self { snapshot: snapshot.clone(), counted, leases, others }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let Snapshot { rules, backend, .. } = &*self.snapshot;
        while let Some(lease) = self.leases.pop() {
            lease.end(&backend.releases);
        }
        for &Counted { rule, id, permits, taken_at } in &self.counted {
            rules[rule].table.release_permits(id, permits, taken_at);
            backend.waiters.nudge(id);
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}
