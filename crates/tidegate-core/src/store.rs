//! The contract between the limiter and a place that keeps counters.

use std::{
    future::Future,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use smallvec::SmallVec;

use crate::{Digest, Key, Micros, Quota, Readings, StoreError, StoreErrorKind, ToKey};

/// A future that a trait object can return.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// A place that keeps counters.
///
/// [`Record::apply`](crate::Record::apply) defines every operation, and the `conformance` feature
/// checks a store against it. The limiter adds the deadline, the breaker, the memory of refusals
/// and `on_store_error`, so a store only has to answer.
pub trait Store: Send + Sync + 'static {
    /// Runs the call atomically and returns one reading for each item.
    ///
    /// The future is dropped at the deadline, which must harm no other call. A store sends a call
    /// again only if it certainly did not run.
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>>;

    /// How long a call may take, unless the limiter is given its own deadline.
    fn default_deadline(&self) -> Duration {
        Duration::from_secs(1)
    }
}

impl<S: Store + ?Sized> Store for Arc<S> {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        (**self).run(call)
    }

    fn default_deadline(&self) -> Duration {
        (**self).default_deadline()
    }
}

/// One operation on one or more counters.
#[derive(Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Call {
    /// What to do.
    pub op: Op,
    /// The counters, each of a different rule. Only [`Op::Charge`] has more than one.
    pub items: SmallVec<[Item; 1]>,
    /// The time to use. Without one the store reads its own clock. With one, stored state must
    /// last at least a real minute, because the supplied clock may stand still.
    pub now: Option<Micros>,
    /// How long the limiter waits for the answer.
    #[cfg_attr(feature = "serde", serde(skip))]
    pub deadline: Duration,
    #[cfg_attr(feature = "serde", serde(skip))]
    backlogged: AtomicBool,
}

impl Call {
    /// A call of `op` on `items`.
    pub fn new(
        op: Op,
        items: impl IntoIterator<Item = Item>,
        now: Option<Micros>,
        deadline: Duration,
    ) -> Self {
        Self { op, items: items.into_iter().collect(), now, deadline, backlogged: false.into() }
    }

    /// A charge on a counter that no rule can name, to see whether a store works. A peek would not
    /// do: a store that is full or read-only still answers it.
    pub fn probe(key: impl ToKey, now: Option<Micros>, deadline: Duration) -> Self {
        let quota = Quota::token_bucket(1, Duration::from_secs(1)).expect("this quota is valid");
        let item = Item { rule: "".into(), key: Key::new(key).digest(), ask: Ask::new(quota, 1) };
        Self::new(Op::Charge, [item], now, deadline)
    }

    /// The ask of each item, for [`Record::apply`](crate::Record::apply).
    pub fn asks(&self) -> Vec<Ask> {
        self.items.iter().map(|item| item.ask).collect()
    }

    /// Says that the call is held up by other calls rather than by a dead store. If it then misses
    /// its deadline, the error is [`Overloaded`](StoreErrorKind::Overloaded). The limiter
    /// looks after it has dropped the store's future.
    pub fn mark_backlogged(&self) {
        self.backlogged.store(true, Ordering::Relaxed);
    }

    /// The error of this call when it has had no answer for `waited`.
    pub fn missed(&self, waited: Duration) -> StoreError {
        if self.backlogged.load(Ordering::Relaxed) {
            let message = format!("too many calls were ahead for an answer in {waited:?}");
            return StoreError::new(StoreErrorKind::Overloaded, message);
        }
        StoreError::new(StoreErrorKind::Timeout, format!("no answer in {waited:?}"))
    }
}

/// What a [`Call`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Op {
    /// Charges every item if all that are not shadows have room, and otherwise none.
    Charge,
    /// Says whether the cost would fit, and writes nothing.
    Peek,
    /// Corrects an earlier charge to the item's cost, which may be above capacity. 0 refunds it.
    Settle {
        /// What was charged.
        charged: u32,
        /// The charge's [`Reading::stamp`](crate::Reading::stamp).
        stamp: Micros,
    },
    /// Forgets the key and its penalty.
    Reset,
}

/// One counter of a [`Call`]. Rule, key, algorithm and window together name what is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Item {
    /// The rule's name: printable ASCII, at most 64 bytes.
    pub rule: Arc<str>,
    /// The digest of the client's key. A store never sees the key itself.
    pub key: Digest,
    /// What is asked of the counter.
    pub ask: Ask,
}

/// What is asked of one counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Ask {
    /// The quota to judge by.
    pub quota: Quota,
    /// The cost. Only a settlement's is ever above the quota's capacity.
    pub cost: u32,
    /// A shadow item never holds back the others.
    pub shadow: bool,
    /// The penalty that this item's own refusal starts, or 0.
    pub block_for: Micros,
    /// How long the request has been waiting for this charge, at most a few milliseconds. A bucket
    /// that ran empty within that time is charged as of that moment, so that a timer that fires
    /// late does not lower the rate.
    pub waited: Micros,
}

impl Ask {
    /// A plain ask: enforced, with no penalty.
    #[inline]
    pub fn new(quota: Quota, cost: u32) -> Self {
        Self { quota, cost, shadow: false, block_for: 0, waited: 0 }
    }
}
