//! What a request holds for as long as it is in flight.

use std::{fmt, slice, sync::Arc};

use futures_util::future::join_all;
use smallvec::SmallVec;
use tidegate_core::Micros;

use super::snapshot::Snapshot;
use crate::{
    active_rule::run_in_memory,
    charge::{Demand, SPEND, Source},
    remote::{Done, Lease},
};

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
pub struct Permit(SmallVec<[Arc<Held>; 1]>);

/// What one layer, guard or direct call was granted.
struct Held {
    snapshot: Arc<Snapshot>,
    counted: SmallVec<[Counted; 1]>,
    leases: Vec<Lease>,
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
        let mut held =
            Held { snapshot: snapshot.clone(), counted: SmallVec::new(), leases: Vec::new() };
        for demand in demands.iter().filter(|it| it.charge.takes_permits() && it.charge.has_room())
        {
            let id = snapshot.rules[demand.charge.rule].counter_id(demand);
            let taken_at = match demand.charge.source {
                Source::Memory | Source::Fallback => Some(demand.charge.reading.now),
                Source::Store => count_in_memory_too(snapshot, demand),
                _ => continue,
            };
            if let Some(taken_at) = taken_at {
                held.counted.push(Counted {
                    rule: demand.charge.rule,
                    id,
                    permits: demand.charge.ask.cost,
                    taken_at,
                });
            }
            if let Some(remote) = &snapshot.backend.remote {
                let backend = snapshot.backend.clone();
                let released = move || backend.waiters.nudge(id);
                held.leases.push(Lease::start(remote, &snapshot.rules, demand, released));
            }
        }
        Self(SmallVec::from_buf([Arc::new(held)]))
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it holds something that no clone does.
    pub(crate) fn is_unshared(&self) -> bool {
        self.0.iter().any(|held| Arc::strong_count(held) == 1)
    }

    /// Whether a shared store has to be told of its end.
    #[inline]
    pub(crate) fn is_leased(&self) -> bool {
        self.0.iter().any(|held| !held.leases.is_empty())
    }

    /// Holds `other` too.
    pub(crate) fn add(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Drops the permit and, if that frees it, waits until a shared store has been told. If the store
    /// fails, the release stays in the backlog; see [`Limiter::flush`](crate::Limiter::flush).
    pub async fn release(self) {
        let freed = self.0.into_iter().filter_map(Arc::into_inner);
        let leases = freed.flat_map(|mut held| std::mem::take(&mut held.leases));
        join_all(leases.map(Lease::end).map(Done::wait)).await;
    }
}

/// So that in an outage `on_store_error = "local"` starts from what this process holds. Gives the
/// time, unless the table has no room.
fn count_in_memory_too(snapshot: &Snapshot, demand: &Demand) -> Option<Micros> {
    let mut copy = demand.clone();
    let (rules, time) = (&snapshot.rules, &snapshot.backend.time);
    run_in_memory(&SPEND, rules, slice::from_mut(&mut copy), time).ok()?;
    Some(copy.charge.reading.now)
}

impl Drop for Held {
    fn drop(&mut self) {
        let Snapshot { rules, backend, .. } = &*self.snapshot;
        self.leases.drain(..).for_each(|lease| _ = lease.end());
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
