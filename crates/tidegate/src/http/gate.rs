//! What all clones of a layer share.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use super::Proxies;
use crate::{Error, Limiter, error::Cause, rules::KeyFn};

#[derive(Clone)]
pub(super) struct Gate {
    pub(super) limiter: Limiter,
    /// The one rule of [`Limiter::layer`].
    pub(super) only: Option<usize>,
    pub(super) proxies: Arc<Proxies>,
    pub(super) key: Option<KeyFn>,
    has_logged_no_address: Arc<AtomicBool>,
}

impl Gate {
    pub(super) fn new(limiter: Limiter, only: Option<usize>) -> Self {
        let proxies = limiter.0.rules.0.proxies.clone();
        Self { limiter, only, proxies, key: None, has_logged_no_address: Arc::default() }
    }

    /// Whether this layer was told to trust proxies, other than by the rules that `outer` shares.
    pub(super) fn has_own_proxies(&self, outer: &Self) -> bool {
        self.proxies.trusts_anyone()
            && !Arc::ptr_eq(&self.proxies, &outer.limiter.0.rules.0.proxies)
    }

    #[cold]
    pub(super) fn no_address(&self) -> Error {
        if !self.has_logged_no_address.swap(true, Relaxed) {
            tracing::error!(target: "tidegate", "{}", Cause::NoClientAddress);
        }
        Error::new(Cause::NoClientAddress)
    }
}
