//! The first contact with an endpoint: can it write, and is it one server?

use std::hash::{BuildHasher, RandomState};

use redis::Value;
use tidegate_core::{Digest, Key, StoreError};

use crate::{
    dial::Connection,
    error::{Failure, code, config, describe},
};

/// Two shards pass for one server once in 2^23 checks.
const KEYS: u8 = 24;
const WRITE_ALL: &str = "for _, key in ipairs(KEYS) do redis.call('SET', key, '', 'PX', 5000) end";

/// Which keys may share a script run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    /// All of them.
    OneServer,
    /// Those with one hash tag. A proxy routes a script by its first key alone, and a clustered
    /// endpoint refuses keys of several slots.
    Sharded,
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

/// Finds the layout with short-lived keys whose names begin with `key_start`.
pub(crate) async fn check(
    connection: &dyn Connection,
    key_start: &str,
) -> Result<Layout, StoreError> {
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
