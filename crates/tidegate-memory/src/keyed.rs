//! One quota for each key, without a runtime.

use std::{borrow::Borrow, fmt, hash::Hash, marker::PhantomData, time::Duration};

use tidegate_core::{Ask, CheckError, Op, Outcome, Quota, Reading, micros};

use crate::{
    Bounds, Clock, Entry, Table, TimeSource, Wait, Waiters, WhenFull, in_wall_time, wait::Waitable,
};

/// A synchronous, thread-safe limiter with one quota for each key.
///
/// It holds a million keys at most by default and reclaims spent ones by itself. Keys are told
/// apart by what their `Hash` writes, and are never stored, so `Hash` must cover all that `Eq`
/// compares, as derived implementations do.
///
/// ```
/// # use tidegate_core::Quota;
/// # use tidegate_memory::KeyedLimiter;
/// let limiter = KeyedLimiter::<String>::new(Quota::per_minute(1)?);
/// assert!(limiter.check("ada")?.is_allowed());
/// assert!(!limiter.check("ada")?.is_allowed());
/// assert!(limiter.check("bob")?.is_allowed());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct KeyedLimiter<K> {
    keys: Keys,
    key: PhantomData<fn(&K)>,
}

/// The part that does not depend on the key's type.
#[derive(Debug)]
struct Keys {
    quota: Quota,
    time: TimeSource,
    table: Table,
    waiters: Waiters,
}

impl<K: Hash + Eq> KeyedLimiter<K> {
    /// A limiter with the default bounds and the system's clock.
    pub fn new(quota: Quota) -> Self {
        Self::builder(quota).build()
    }

    /// A limiter with other bounds or another clock.
    pub fn builder(quota: Quota) -> KeyedLimiterBuilder<K> {
        let (bounds, time) = (Bounds::default(), TimeSource::system());
        KeyedLimiterBuilder { quota: quota.without_permits(), bounds, time, key: PhantomData }
    }

    /// Charges 1 if it fits. A refusal is an `Ok`.
    ///
    /// # Errors
    ///
    /// The key is new, and the table is full and set to [`WhenFull::Refuse`].
    #[inline(always)]
    pub fn check<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Result<Outcome, CheckError>
    where
        K: Borrow<Q>,
    {
        self.keys.charge(self.keys.table.id_of(key), 1)
    }

    /// Charges `cost` if all of it fits.
    ///
    /// # Errors
    ///
    /// The cost is above the capacity, or as for [`KeyedLimiter::check`].
    #[inline(always)]
    pub fn check_n<Q: Hash + Eq + ?Sized>(&self, key: &Q, cost: u32) -> Result<Outcome, CheckError>
    where
        K: Borrow<Q>,
    {
        self.keys.quota.check_cost(cost)?;
        self.keys.charge(self.keys.table.id_of(key), cost)
    }

    /// Says whether 1 would pass. It charges and stores nothing.
    pub fn peek<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Outcome
    where
        K: Borrow<Q>,
    {
        let reading = self.keys.read(Op::Peek, self.keys.table.id_of(key));
        in_wall_time(reading.outcome(&self.keys.quota, 1))
    }

    /// Forgets `key`, and says whether it had anything in use.
    pub fn reset<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        let id = self.keys.table.id_of(key);
        let Reading { ok: found, now, .. } = self.keys.read(Op::Reset, id);
        // Nothing is ever refunded here, so the mark that a reset leaves need not hold a place.
        self.keys.table.remove_unused(id, now);
        self.keys.waiters.nudge(id);
        found
    }

    /// Waits until 1 passes, and charges it.
    pub fn wait<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Wait<'_>
    where
        K: Borrow<Q>,
    {
        self.wait_n(key, 1)
    }

    /// Waits until `cost` passes, and charges it. A cost above the capacity fails at once.
    pub fn wait_n<Q: Hash + Eq + ?Sized>(&self, key: &Q, cost: u32) -> Wait<'_>
    where
        K: Borrow<Q>,
    {
        Wait::new(&self.keys, self.keys.table.id_of(key), Ask::new(self.keys.quota, cost))
    }

    /// Drops all spent state now, and returns the number of keys dropped. Checks do the same in
    /// small steps, so this is only for giving memory back when no more checks will come.
    pub fn prune(&self) -> usize {
        self.keys.table.prune(self.keys.time.now())
    }

    /// The number of keys held.
    pub fn key_count(&self) -> usize {
        self.keys.table.key_count()
    }

    /// How many live keys have been evicted from the full table.
    pub fn evictions(&self) -> u64 {
        self.keys.table.evictions()
    }
}

impl Keys {
    #[inline(always)]
    fn charge(&self, id: u64, cost: u32) -> Result<Outcome, CheckError> {
        let (quota, now) = (&self.quota, self.time.now());
        match self.table.try_charge_one(
            id,
            quota,
            cost,
            now,
            #[inline(always)]
            |reading| reading.outcome(quota, cost),
        ) {
            // Converted after the arms have met, an outcome is computed whole, read or not.
            Some(outcome) => Ok(in_wall_time(outcome)),
            None => self.charge_any(id, cost),
        }
    }

    #[cold]
    #[inline(never)]
    fn charge_any(&self, id: u64, cost: u32) -> Result<Outcome, CheckError> {
        let reading = self.run(Op::Charge, id, Ask::new(self.quota, cost))?;
        Ok(in_wall_time(reading.outcome(&self.quota, cost)))
    }

    fn read(&self, op: Op, id: u64) -> Reading {
        self.run(op, id, Ask::new(self.quota, 1)).expect("a peek or a reset needs no room")
    }
}

impl Waitable for Keys {
    fn waiters(&self) -> (&Waiters, &TimeSource) {
        (&self.waiters, &self.time)
    }

    #[inline]
    fn run(&self, op: Op, id: u64, ask: Ask) -> Result<Reading, CheckError> {
        let mut reading = Reading::untouched(0);
        let entry = Entry { table: &self.table, id, ask: &ask, reading: &mut reading };
        Table::run_general(op, &mut [entry], &|| self.time.now())
            .map_err(|_| CheckError::TableFull)?;
        Ok(reading)
    }
}

impl<K> fmt::Debug for KeyedLimiter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Keys { quota, table, .. } = &self.keys;
        f.debug_struct("KeyedLimiter").field("quota", quota).field("table", table).finish()
    }
}

/// The settings of a [`KeyedLimiter`].
#[derive(Debug)]
#[must_use]
pub struct KeyedLimiterBuilder<K> {
    quota: Quota,
    bounds: Bounds,
    time: TimeSource,
    key: PhantomData<fn(&K)>,
}

impl<K> KeyedLimiterBuilder<K> {
    /// The most keys to hold: a million by default, and at least 1. A sliding log counts as one
    /// key for each 20 entries.
    pub fn max_keys(mut self, max_keys: usize) -> Self {
        self.bounds.max_keys = max_keys;
        self
    }

    /// What a new key meets when the table is full.
    pub fn when_full(mut self, when_full: WhenFull) -> Self {
        self.bounds.when_full = when_full;
        self
    }

    /// Reserves memory for this many keys, up to `max_keys`.
    pub fn initial_capacity(mut self, keys: usize) -> Self {
        self.bounds.initial_capacity = keys;
        self
    }

    /// Keeps a key for this long after it has nothing in use, unless the table is full. By
    /// default a prune drops it at once, and checks drop it after 5 s. A key with anything in use
    /// is never idle.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.bounds.idle_timeout = micros(timeout);
        self
    }

    /// Reads time from `clock`.
    pub fn clock(mut self, clock: impl Clock) -> Self {
        self.time = TimeSource::supplied(clock);
        self
    }

    /// The limiter.
    pub fn build(self) -> KeyedLimiter<K> {
        let Self { quota, bounds, time, key } = self;
        let table = Table::new("KeyedLimiter", quota, bounds);
        KeyedLimiter { keys: Keys { quota, time, table, waiters: Waiters::default() }, key }
    }
}
