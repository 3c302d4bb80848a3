//! The plan that each key's last look-up gave, for when the next one runs out of time.

use std::{
    hash::BuildHasher,
    sync::{Mutex, MutexGuard},
};

use foldhash::{HashMap, quality::RandomState};
use tidegate_core::{Key, Quota};
use tidegate_store::lock;

const SHARDS: usize = 16;
/// So about the last 50,000 keys with a plan are remembered, and at most twice as many.
const GENERATION: usize = 3_584;

#[derive(Default)]
pub(crate) struct LastPlans {
    hasher: RandomState,
    shards: [Mutex<Generations>; SHARDS],
}

/// When `young` is full it replaces `old`, which forgets the keys that have not come back.
#[derive(Default)]
struct Generations {
    young: HashMap<u64, Quota>,
    old: HashMap<u64, Quota>,
}

impl LastPlans {
    fn shard(&self, rule: &str, key: &Key) -> (u64, MutexGuard<'_, Generations>) {
        let id = self.hasher.hash_one((rule, key.as_bytes()));
        (id, lock(&self.shards[id as usize % SHARDS]))
    }

    /// Keys without a plan take no room, so a flood of them pushes no customer out. Returns `plan`.
    pub(crate) fn remember(&self, rule: &str, key: &Key, plan: Option<Quota>) -> Option<Quota> {
        let (id, mut shard) = self.shard(rule, key);
        let Some(plan) = plan else {
            shard.young.remove(&id);
            shard.old.remove(&id);
            return None;
        };
        shard.young.insert(id, plan);
        if shard.young.len() >= GENERATION {
            shard.old = std::mem::take(&mut shard.young);
        }
        Some(plan)
    }

    pub(crate) fn recall(&self, rule: &str, key: &Key) -> Option<Quota> {
        let (id, shard) = self.shard(rule, key);
        shard.young.get(&id).or(shard.old.get(&id)).copied()
    }
}
