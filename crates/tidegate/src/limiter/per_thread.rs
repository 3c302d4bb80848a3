//! Reference counts that threads do not share.
//!
//! Each decision holds its rule. If all threads raised one count, moving its cache line between
//! them would cost more than the check.

use std::{
    ops::Deref,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use crate::rules::Policy;

const STRIPES: usize = 32;

/// Fills a cache line, so that its count shares one with no other.
#[repr(align(64))]
pub(crate) struct PolicyHandle(Arc<Policy>);

impl Deref for PolicyHandle {
    type Target = Policy;

    fn deref(&self) -> &Policy {
        &self.0
    }
}

/// A rule and its name, behind counts of their own.
pub(super) struct Handles {
    pub(super) policy: Arc<PolicyHandle>,
    pub(super) name: Arc<str>,
}

#[derive(Default)]
pub(super) struct PerThread([OnceLock<Handles>; STRIPES]);

impl PerThread {
    /// This thread's handles. It allocates them itself, which keeps them apart from the others'.
    #[inline]
    pub(super) fn get(&self, policy: &Arc<Policy>) -> &Handles {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static STRIPE: usize = THREADS.fetch_add(1, Relaxed));
        self.0[STRIPE.with(|stripe| stripe % STRIPES)].get_or_init(|| Handles {
            policy: Arc::new(PolicyHandle(policy.clone())),
            name: (*policy.name).into(),
        })
    }
}
