//! The snapshot in force, which every request loads and a reload replaces.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tidegate_memory::Lock;

use super::snapshot::Snapshot;

const STRIPES: usize = 32;

/// Per-thread `Arc`s of one snapshot, so that threads do not contend on one lock or reference
/// count: that would cost more than the check.
pub(super) struct Current([Stripe; STRIPES]);

#[repr(align(64))]
struct Stripe(Lock<Arc<Snapshot>>);

impl Current {
    pub(super) fn new(snapshot: &Snapshot) -> Self {
        Self(std::array::from_fn(|_| Stripe(Lock::new(Arc::new(snapshot.clone())))))
    }

    pub(super) fn store(&self, snapshot: &Snapshot) {
        for stripe in &self.0 {
            let new = Arc::new(snapshot.clone());
            // The old one may be the last of its rules, and is dropped outside the lock.
            let _old = std::mem::replace(&mut *stripe.0.lock(), new);
        }
    }

    #[inline]
    pub(super) fn load(&self) -> Arc<Snapshot> {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Relaxed));
        self.0[THREAD.with(|thread| thread % STRIPES)].0.lock().clone()
    }
}
