//! The bounded table of one rule's keys.
//!
//! A key is kept only as a 64-bit fingerprint under a secret seed, so its cost does not depend on
//! its length. In a full table of a million keys, a new key meets another's fingerprint once in
//! 10^13; the two would then share a counter, which can only admit less.

mod charge;
mod evict;
mod operate;
mod permits;
mod ring;
mod room;
mod seed;
mod shard;
mod slot;
mod slots;

use std::{
    fmt,
    hash::{BuildHasher, Hash, Hasher},
    sync::{
        LazyLock, OnceLock,
        atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use foldhash::{SharedSeed, quality::SeedableRandomState};
use shard::Shard;
use tidegate_core::{Ask, Micros, Op, Quota, Reading};

use crate::{
    LogThrottle,
    contention::{Lock, OwnLine},
};

/// What a table does with a new key when it is full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WhenFull {
    /// Forget the least used key of a small sample. Keys that are waiting out a refusal go last,
    /// and a key that holds a permit never does.
    #[default]
    Evict,
    /// Forget nothing, and give the new key the table-full error.
    Refuse,
}

/// How large a [`Table`] may grow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bounds {
    /// The most keys. A sliding log counts as one key for each 20 entries.
    pub max_keys: usize,
    /// What a new key meets at that size.
    pub when_full: WhenFull,
    /// The keys to reserve memory for.
    pub initial_capacity: usize,
    /// How long spent state stays while there is room.
    pub idle_timeout: Micros,
}

impl Default for Bounds {
    fn default() -> Self {
        Self {
            max_keys: 1_000_000,
            when_full: WhenFull::Evict,
            initial_capacity: 0,
            idle_timeout: 0,
        }
    }
}

/// One counter of an operation.
#[derive(Debug)]
pub struct Entry<'a> {
    /// The rule's table.
    pub table: &'a Table,
    /// The counter's fingerprint in that table.
    pub id: u64,
    /// What is asked of it.
    pub ask: &'a Ask,
    /// Where the answer goes.
    pub reading: &'a mut Reading,
}

/// Keeps an id from being 0. This bit chooses neither the shard nor the slot.
const NOT_EMPTY: u64 = 1 << 16;
/// A table with a small bound has this many shards too, because its bound can be raised.
const LEAST_SHARDS: usize = 128;
// A slot reuses bits of the id that its shard implies.
const _: () = assert!(LEAST_SHARDS as u64 > slot::TAG_MASK);

/// What a table writes to as keys come and go.
#[derive(Default)]
struct Counts {
    /// What the keys count toward `max_keys`.
    units: AtomicUsize,
    keys: AtomicUsize,
    evictions: AtomicU64,
    /// Penalties started, wrapping. Eviction tells their order by it.
    penalties: AtomicU32,
    next_shard_to_sweep: AtomicUsize,
    /// While the table is full, no key is spent before this time.
    full_until: AtomicU64,
}

/// The keys of one rule. The limiters and the store are thin layers over this.
pub struct Table {
    /// Allocated on first use, so that an unused rule costs little.
    shards: OnceLock<Box<[OwnLine<Lock<Shard>>]>>,
    hasher: SeedableRandomState,
    next_sweep_at: AtomicU64,
    name: Box<str>,
    /// The rule's quota when the table was made.
    quota: Quota,
    /// A quota for each other algorithm and window met, by which eviction reads their counters.
    other_kinds: OnceLock<Box<[OnceLock<Quota>; slot::KINDS - 1]>>,
    // The fields of `Bounds`.
    max_keys: AtomicUsize,
    refuses_when_full: AtomicBool,
    initial_capacity: AtomicUsize,
    idle_timeout: AtomicU64,
    counts: OwnLine<Counts>,
    full_warning: LogThrottle,
    /// When the last key would be spent, as [`Table::is_spent`] last found it.
    live_until: Micros,
}

fn secret_hasher() -> SeedableRandomState {
    static SEED: LazyLock<SharedSeed> = LazyLock::new(|| SharedSeed::from_u64(random()));
    fn random() -> u64 {
        getrandom::u64().expect("the platform gives random numbers")
    }
    SeedableRandomState::with_seed(random(), &SEED)
}

impl Table {
    /// An empty table. `name` appears in its log lines.
    pub fn new(name: &str, quota: Quota, bounds: Bounds) -> Self {
        let table = Self {
            shards: OnceLock::new(),
            hasher: secret_hasher(),
            next_sweep_at: AtomicU64::default(),
            name: name.into(),
            quota,
            other_kinds: OnceLock::new(),
            max_keys: AtomicUsize::default(),
            refuses_when_full: AtomicBool::default(),
            initial_capacity: AtomicUsize::default(),
            idle_timeout: AtomicU64::default(),
            counts: OwnLine::default(),
            full_warning: LogThrottle::default(),
            live_until: 0,
        };
        table.set_bounds(bounds);
        table
    }

    /// Changes the bounds. A table that is now too large shrinks in small steps as it is charged:
    /// by eviction, or under [`WhenFull::Refuse`] as its keys are spent.
    pub fn set_bounds(&self, bounds: Bounds) {
        let max_keys = bounds.max_keys.max(1);
        let initial_capacity = bounds.initial_capacity.min(max_keys);
        self.max_keys.store(max_keys, Relaxed);
        self.refuses_when_full.store(bounds.when_full == WhenFull::Refuse, Relaxed);
        self.idle_timeout.store(bounds.idle_timeout, Relaxed);
        self.counts.0.full_until.store(0, Relaxed);
        if self.initial_capacity.swap(initial_capacity, Relaxed) < initial_capacity {
            self.shards_from(0).for_each(|shard| shard.lock().reserve(self.reserved_per_shard()));
        }
    }

    /// Runs `op` on `entries` in one atomic step. They may share tables, but no counter may be
    /// named twice. `op` is a reference because copying one that was just written stalls the
    /// processor.
    ///
    /// # Errors
    ///
    /// The index of an entry whose table is full and set to refuse new keys. Nothing was charged.
    #[inline(always)]
    pub fn run(
        op: &Op,
        entries: &mut [Entry<'_>],
        clock: impl Fn() -> Micros,
    ) -> Result<(), usize> {
        if *op == Op::Charge && charge::try_charge_all(entries, clock()).is_some() {
            return Ok(());
        }
        Self::run_general(*op, entries, &clock)
    }

    /// The fingerprint of `key`.
    #[inline(always)]
    pub fn id_of(&self, key: &(impl Hash + ?Sized)) -> u64 {
        self.hasher.hash_one(key) | NOT_EMPTY
    }

    /// The fingerprint of the counter that `key` has under `quota`'s algorithm and window.
    #[inline(always)]
    pub fn counter_id(&self, key: &[u8], quota: &Quota) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        hasher.write(key);
        hasher.write_u64(quota.counter_kind());
        hasher.finish() | NOT_EMPTY
    }

    /// The number of keys held, spent or not.
    pub fn key_count(&self) -> usize {
        self.counts.0.keys.load(Relaxed)
    }

    /// How many live keys have been evicted.
    pub fn evictions(&self) -> u64 {
        self.counts.0.evictions.load(Relaxed)
    }

    #[inline]
    fn shards(&self) -> &[OwnLine<Lock<Shard>>] {
        self.shards.get_or_init(|| {
            // Few enough keys in each shard to resize it in a millisecond.
            let count = (self.max_keys.load(Relaxed) / 32_768).clamp(LEAST_SHARDS, 4_096);
            (0..count.next_power_of_two()).map(|_| OwnLine::default()).collect()
        })
    }

    /// The low bits of an id choose the shard, and the high bits the slot.
    #[inline(always)]
    fn shard(&self, id: u64) -> &Lock<Shard> {
        let shards = self.shards();
        &shards[id as usize & (shards.len() - 1)].0
    }

    /// Every shard, starting with that of `id`.
    fn shards_from(&self, id: u64) -> impl Iterator<Item = &Lock<Shard>> {
        (0..self.shards().len() as u64).map(move |step| self.shard(id.wrapping_add(step)))
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table")
            .field("keys", &self.key_count())
            .field("max_keys", &self.max_keys)
            .finish_non_exhaustive()
    }
}
