//! The settings of a limiter that no reload changes.

use std::{fmt, sync::Arc, time::Duration};

use tidegate_memory::{Clock, MemoryStore, TimeSource};
use tidegate_store::Store;

use super::{Limiter, hook::Hook, live::LiveRules, snapshot::Backend};
use crate::{remote::Remote, rules::Rules};

/// The store and clock of a [`Limiter`].
///
/// ```
/// use tidegate::{Limiter, MemoryStore, Rule, Rules};
///
/// let rules = Rules::builder().rule("api", Rule::new(100, "1m")).build()?;
/// let store = MemoryStore::new(); // or a `RedisStore`, to share counters between servers
/// let limiter = Limiter::builder(rules).store(store.clone()).build();
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
#[must_use]
pub struct LimiterBuilder {
    rules: Rules,
    pub(super) on_refusal: Option<Hook>,
    store: Arc<dyn Store>,
    deadline: Option<Duration>,
    time: TimeSource,
}

impl LimiterBuilder {
    pub(crate) fn new(rules: Rules) -> Self {
        let (store, time) = (Arc::new(MemoryStore::new()), TimeSource::system());
        Self { rules, on_refusal: None, store, deadline: None, time }
    }

    /// Keeps the counters in `store`.
    ///
    /// Any store but [`MemoryStore`] gets a deadline, a breaker, a memory of refusals and each
    /// rule's `on_store_error`. Outside WebAssembly these need a Tokio runtime with its timers.
    pub fn store(mut self, store: impl Store) -> Self {
        self.store = Arc::new(store);
        self
    }

    /// How long a call to the store may take. The default is 250 ms for Redis and 1 s otherwise.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// Reads time from `clock`, in place of this machine's clock and the store's.
    pub fn clock(mut self, clock: impl Clock) -> Self {
        self.time = TimeSource::supplied(clock);
        self
    }

    /// The limiter.
    pub fn build(self) -> Limiter {
        let Self { rules, on_refusal, store, deadline, time } = self;
        let (memory, remote) = match store.as_memory() {
            Some(memory) => (memory.clone(), None),
            None => (MemoryStore::new(), Some(Remote::new(store, deadline, time.clone()).into())),
        };
        let backend = Backend {
            time,
            last_plans: Default::default(),
            waiters: Default::default(),
            diagnosis: Default::default(),
            memory,
            remote,
        };
        Limiter(Arc::new(LiveRules::new(rules.0, backend, on_refusal)))
    }
}

impl fmt::Debug for LimiterBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LimiterBuilder").finish_non_exhaustive()
    }
}
