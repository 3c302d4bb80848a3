//! One request to a store.

use std::{sync::Arc, time::Duration};

use smallvec::SmallVec;
use tidegate_core::{Ask, Digest, Key, Micros, Op, Quota, StoreError, StoreErrorKind, ToKey};

/// A supplied clock may stand still, so what is stored under it lasts at least this long in real time.
pub const SUPPLIED_CLOCK_LIFE: Micros = 60_000_000;

/// How long past a call's deadline the limiter still listens for its answer.
pub const LATE_ANSWER_WAIT: Duration = Duration::from_secs(10);

/// One operation on one or more counters.
///
/// ```
/// # use std::time::Duration;
/// # use tidegate_core::{Ask, Key, Op, Quota};
/// # use tidegate_memory::MemoryStore;
/// # use tidegate_store::{Call, Item, Store};
/// # pollster::block_on(async {
/// let ask = Ask::new(Quota::per_minute(5)?, 2);
/// let item = Item { rule: "login".into(), key: Key::new("user-7").digest(), ask };
/// let call = Call::new(Op::Charge, [item], None, Duration::from_secs(1));
/// let readings = MemoryStore::new().run(&call).await?;
/// assert_eq!(readings[0].outcome(&ask.quota, ask.cost).remaining(), 3);
/// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
/// ```
#[derive(Debug)]
pub struct Call {
    /// What to do.
    pub op: Op,
    /// The counters, all different; two may be of one rule. Only a charge or a peek has several.
    pub items: SmallVec<[Item; 1]>,
    /// The time to use. Without one the store reads its own clock. With one, stored state must
    /// last at least a real minute, because the supplied clock may stand still.
    pub now: Option<Micros>,
    /// How long the limiter waits for the answer.
    pub deadline: Duration,
}

impl Call {
    /// A call of `op` on `items`.
    pub fn new(
        op: Op,
        items: impl IntoIterator<Item = Item>,
        now: Option<Micros>,
        deadline: Duration,
    ) -> Self {
        Self { op, items: items.into_iter().collect(), now, deadline }
    }

    /// A charge on a counter that no rule can name, to see whether a store works. A peek would not
    /// do: a store that is full or read-only still answers it.
    pub fn probe(key: impl ToKey, now: Option<Micros>, deadline: Duration) -> Self {
        let quota = Quota::token_bucket(1, Duration::from_secs(1)).expect("this quota is valid");
        let item = Item { rule: "".into(), key: Key::new(key).digest(), ask: Ask::new(quota, 1) };
        Self::new(Op::Charge, [item], now, deadline)
    }

    /// The ask of each item, for [`Record::apply`](tidegate_core::Record::apply).
    pub fn asks(&self) -> Vec<Ask> {
        self.items.iter().map(|item| item.ask).collect()
    }
}

/// The error of a store that has given no answer for `waited`.
pub fn no_answer(waited: Duration) -> StoreError {
    StoreError::new(StoreErrorKind::Timeout, format!("no answer in {waited:?}"))
}

/// One counter of a [`Call`]. The rule, the key and the quota's [`Quota::counter_kind`] together name
/// what is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    /// The rule's name: printable ASCII, at most 64 bytes.
    pub rule: Arc<str>,
    /// The digest of the client's key. A store never sees the key itself.
    pub key: Digest,
    /// What is asked of the counter.
    pub ask: Ask,
}
