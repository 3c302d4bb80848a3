//! The contract between the limiter and a place that keeps counters.

use std::{sync::Arc, time::Duration};

use tidegate_core::{BoxFuture, Readings, StoreError};
use tidegate_memory::MemoryStore;

use crate::Call;

/// A place that keeps counters.
///
/// [`Record::apply`](tidegate_core::Record::apply) defines every operation, and the `conformance` feature
/// checks a store against it. The limiter adds the deadline, the breaker, the memory of refusals
/// and `on_store_error`, so a store only has to answer.
///
/// ```
/// use std::{collections::HashMap, sync::Mutex};
/// # use tidegate_core::{BoxFuture, Readings, Record, StoreError};
/// # use tidegate_memory::{Clock, SystemClock};
/// # use tidegate_store::{Call, Item, Store};
///
/// /// A real store would also drop each record at its `spent_at`.
/// struct MapStore(Mutex<HashMap<String, Record>>);
///
/// impl Store for MapStore {
///     fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
///         Box::pin(async move {
///             let name = |it: &Item| format!("{}:{}", it.key, it.ask.quota.counter_name(&it.rule));
///             let mut map = self.0.lock().unwrap();
///             let load = |item| map.remove(&name(item)).unwrap_or_default();
///             let mut records: Vec<Record> = call.items.iter().map(load).collect();
///             let now = call.now.unwrap_or(SystemClock.now().as_micros() as u64);
///             let readings = Record::apply(call.op, &call.asks(), &mut records, now);
///             map.extend(call.items.iter().map(name).zip(records));
///             Ok(readings)
///         })
///     }
/// }
/// ```
pub trait Store: Send + Sync + 'static {
    /// Runs the call atomically and returns one reading for each item.
    ///
    /// The future may be polled for [`LATE_ANSWER_WAIT`](crate::LATE_ANSWER_WAIT) past the deadline,
    /// and dropping it must harm no other call. A store sends a call again only if it certainly did
    /// not run, and otherwise its error says that the call [may have](StoreError::may_have_run).
    ///
    /// # Errors
    ///
    /// The error's [kind](tidegate_core::StoreErrorKind) says how the limiter takes it: `Key` and
    /// `Overloaded` fail this call alone, and any other also counts towards opening the breaker.
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>>;

    /// How long a call may take, unless the limiter is given its own deadline.
    fn default_deadline(&self) -> Duration {
        Duration::from_secs(1)
    }

    /// Whether the counters of different keys may live on servers that fail apart. The limiter then
    /// sends each key's items in a call of their own, so that one dead server affects no other's rules.
    fn is_sharded(&self) -> bool {
        false
    }

    /// The tables behind a store that is this process's memory. Such a store answers at once, so
    /// the limiter charges its tables directly, with no future, deadline or breaker.
    fn as_memory(&self) -> Option<&MemoryStore> {
        None
    }
}

impl<S: Store + ?Sized> Store for Arc<S> {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        (**self).run(call)
    }

    fn default_deadline(&self) -> Duration {
        (**self).default_deadline()
    }

    fn is_sharded(&self) -> bool {
        (**self).is_sharded()
    }

    fn as_memory(&self) -> Option<&MemoryStore> {
        (**self).as_memory()
    }
}
