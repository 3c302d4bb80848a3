//! The first contact with an endpoint: can it write, is it one server, and does it keep its keys?

use std::{
    hash::{BuildHasher, RandomState},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use futures_util::future::join;
use redis::Value;
use tidegate_core::{Digest, Key, StoreError};

use crate::{
    dial::Connection,
    error::{Failure, code, config, describe},
};

/// Two shards pass for one server once in 2^23 checks.
const KEYS: u8 = 24;
const WRITE_ALL: &str = "for _, key in ipairs(KEYS) do redis.call('SET', key, '', 'PX', 5000) end";
/// In a script, since twemproxy hangs up on a bare `INFO`.
const READ_MEMORY_INFO: &str = "return redis.call('INFO', 'memory')";

/// Which keys may share a script run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    /// All of them.
    OneServer,
    /// Those with one hash tag. A proxy routes a script by its first key alone, and a clustered
    /// endpoint refuses keys of several slots.
    Sharded,
}

/// What a store has learned of its servers, over all its connections.
#[derive(Default)]
pub(crate) struct Findings {
    is_cluster: bool,
    hides_shards: AtomicBool,
    has_warned: AtomicBool,
}

impl Findings {
    pub(crate) fn of_cluster() -> Self {
        Self { is_cluster: true, ..Self::default() }
    }

    pub(crate) fn layout(&self) -> Layout {
        let is_sharded = self.is_cluster || self.hides_shards.load(Relaxed);
        if is_sharded { Layout::Sharded } else { Layout::OneServer }
    }

    /// Checks a new connection, with short-lived keys whose names begin with `key_start`.
    pub(crate) async fn check(
        &self,
        connection: &dyn Connection,
        key_start: &str,
    ) -> Result<Layout, StoreError> {
        // Sharded is right for any server, and one dead shard must not fail the check for all. So a
        // sharded endpoint is checked only once.
        if self.is_cluster {
            self.warn_of_eviction(connection, &[]).await;
        } else if self.layout() == Layout::OneServer {
            // A proxy needs a key to route the script by.
            let keys = [key_start];
            let warning = self.warn_of_eviction(connection, &keys);
            let (layout, _) = join(find_layout(connection, key_start), warning).await;
            self.hides_shards.fetch_or(layout? == Layout::Sharded, Relaxed);
        }
        Ok(self.layout())
    }

    /// Gives `None` if the server does not tell its policy. Every counter has an expiry, so the
    /// `volatile-` policies evict them too.
    async fn warn_of_eviction(&self, connection: &dyn Connection, keys: &[&str]) -> Option<()> {
        let mut command = redis::pipe();
        command.cmd("EVAL").arg(READ_MEMORY_INFO).arg(keys.len()).arg(keys);
        let reply = connection.send(&command).await.ok()?.pop()?;
        let info: String = redis::from_redis_value(reply).ok()?;
        let field = |name| info.lines().find_map(|line| line.strip_prefix(name));
        let policy = field("maxmemory_policy:")?;
        let evicts = policy != "noeviction" && field("maxmemory:")? != "0";
        if evicts && !self.has_warned.swap(true, Relaxed) {
            tracing::warn!(
                target: "tidegate",
                policy,
                "this Redis evicts keys when it is full, which restarts quotas and lifts penalties; \
                 set its maxmemory-policy to noeviction, or give Tidegate a server of its own",
            );
        }
        Some(())
    }
}

/// Waits for a first reply, since a frozen server still accepts connections. A server that wants a
/// password says so here; it would hang up on a longer command.
pub(crate) async fn greet(connection: &dyn Connection) -> Result<(), StoreError> {
    let reply = connection.send(redis::pipe().cmd("PING")).await.map_err(describe)?.pop();
    match reply.map(Value::extract_error) {
        Some(Err(error)) if error.code() == Some("NOAUTH") => Err(describe(error)),
        _ => Ok(()),
    }
}

async fn find_layout(connection: &dyn Connection, key_start: &str) -> Result<Layout, StoreError> {
    let nonce = RandomState::new().hash_one(());
    // Names that differ little may hash alike in a proxy.
    let word = |index: u8| Key::new((nonce, index)).digest();
    let key = |tag: Digest, index| format!("{key_start}{{{tag}}}:{}", word(index));
    if are_together(connection, (0..KEYS).map(|index| key(word(index), index)).collect()).await? {
        Ok(Layout::OneServer)
    } else if are_together(connection, (0..KEYS).map(|index| key(word(0), index)).collect()).await?
    {
        Ok(Layout::Sharded)
    } else {
        Err(config(
            "this Redis proxy ignores hash tags, so limits would not hold; set hash_tag: \"{}\" in \
             twemproxy, or enable_hashtagging in Envoy",
        ))
    }
}

/// Writes all keys in one script run, and looks for each with a command of its own.
async fn are_together(connection: &dyn Connection, keys: Vec<String>) -> Result<bool, StoreError> {
    let mut commands = redis::pipe();
    commands.cmd("EVAL").arg(WRITE_ALL).arg(keys.len()).arg(&keys);
    for key in &keys {
        commands.cmd("DEL").arg(key);
    }
    let mut found = 0;
    for reply in connection.send(&commands).await.map_err(describe)? {
        match reply.extract_error() {
            Err(error) if code(&error) == Some("CROSSSLOT") => {}
            Err(error) => return Err(Failure::of(error).into_error()),
            Ok(reply) => found += usize::from(reply == Value::Int(1)),
        }
    }
    Ok(found == keys.len())
}
