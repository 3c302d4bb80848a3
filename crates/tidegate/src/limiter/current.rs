//! The snapshot in force, which every request loads and a reload replaces.

use std::{
    cell::RefCell,
    sync::{
        Arc, Weak,
        atomic::{
            AtomicUsize,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use tidegate_memory::Lock;

use super::snapshot::Snapshot;

const STRIPES: usize = 32;

/// Per-thread `Arc`s of one snapshot, so that threads do not contend on one lock or reference
/// count: that would cost more than the check.
pub(super) struct Current {
    stripes: [Stripe; STRIPES],
    /// Names the snapshot among those of all limiters.
    version: AtomicUsize,
}

#[repr(align(64))]
struct Stripe(Lock<Arc<Snapshot>>);

thread_local! {
    /// What this thread has lately loaded, by version. It spares a request the stripe's lock, and
    /// keeps no limiter alive.
    static LOADED: RefCell<[(usize, Weak<Snapshot>); 4]> = const { RefCell::new([const { (0, Weak::new()) }; 4]) };
}

fn next_version() -> usize {
    static VERSIONS: AtomicUsize = AtomicUsize::new(1);
    VERSIONS.fetch_add(1, Relaxed)
}

impl Current {
    pub(super) fn new(snapshot: &Snapshot) -> Self {
        let stripes = std::array::from_fn(|_| Stripe(Lock::new(Arc::new(snapshot.clone()))));
        Self { stripes, version: next_version().into() }
    }

    pub(super) fn store(&self, snapshot: &Snapshot) {
        for stripe in &self.stripes {
            let new = Arc::new(snapshot.clone());
            // The old one may be the last of its rules, and is dropped outside the lock.
            let _old = std::mem::replace(&mut *stripe.0.lock(), new);
        }
        self.version.store(next_version(), Release);
    }

    #[inline]
    pub(super) fn load(&self) -> Arc<Snapshot> {
        let version = self.version.load(Acquire);
        let loaded = LOADED.try_with(|loaded| {
            let (known, snapshot) = &loaded.borrow()[version % 4];
            if *known == version { snapshot.upgrade() } else { None }
        });
        loaded.ok().flatten().unwrap_or_else(|| self.load_from_stripe(version))
    }

    #[cold]
    fn load_from_stripe(&self, version: usize) -> Arc<Snapshot> {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Relaxed));
        let snapshot = self.stripes[THREAD.with(|thread| thread % STRIPES)].0.lock().clone();
        _ = LOADED.try_with(|loaded| {
            loaded.borrow_mut()[version % 4] = (version, Arc::downgrade(&snapshot))
        });
        snapshot
    }
}
