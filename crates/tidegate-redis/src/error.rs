//! Redis's errors in the store's terms, each with its remedy.

use redis::{ErrorKind, RedisError};
use tidegate_core::{StoreError, StoreErrorKind};

/// The codes with which a server turns a script away before it has written anything.
const REFUSALS: [&str; 13] = [
    "BUSY",
    "CLUSTERDOWN",
    "CROSSSLOT",
    "LOADING",
    "MASTERDOWN",
    "MISCONF",
    "NOAUTH",
    "NOPERM",
    "NOREPLICAS",
    "NOSCRIPT",
    "OOM",
    "READONLY",
    "WRONGPASS",
];

/// Why a script run gave no reply.
#[derive(Clone)]
pub(crate) enum Failure {
    /// The slot lives on the node at this `host:port` now.
    Moved(String),
    /// The slot is moving, and these keys are on that node already.
    Ask(String),
    /// The slot is moving, and the keys are on both nodes.
    TryAgain,
    Other(StoreError),
}

impl Failure {
    pub(crate) fn of(error: RedisError) -> Self {
        let node = error.redirect_node().map(|(node, _)| node.to_owned());
        match (error.code(), node) {
            (Some("MOVED"), Some(node)) => Self::Moved(node),
            (Some("ASK"), Some(node)) => Self::Ask(node),
            (Some("TRYAGAIN"), _) => Self::TryAgain,
            _ => Self::Other(describe_sent(error)),
        }
    }

    /// The error for a store that follows no redirects.
    pub(crate) fn into_error(self) -> StoreError {
        match self {
            Self::Other(error) => error,
            _ => config("this Redis is part of a Cluster; use a redis+cluster:// URL"),
        }
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::Other(error)
    }
}

/// The server's code for an error. Inside a script some servers say only `ERR`: before Redis 7 the
/// real code is in the text, and a denied command never has one. Older Redis Enterprise puts `ERR`
/// before the code.
pub(crate) fn code(error: &RedisError) -> Option<&str> {
    let (code, text) = (error.code()?, error.detail().unwrap_or_default());
    if code != "ERR" {
        Some(code)
    } else if let Some(first) = text.split(' ').next().filter(|word| REFUSALS.contains(word)) {
        Some(first)
    } else if text.contains("user executing the script") || text.contains("ACL failure") {
        Some("NOPERM")
    } else {
        text.split_once(": -").map_or(Some(code), |(_, inner)| inner.split(' ').next())
    }
}

/// Whether the error comes from a replica, such as a primary that has been demoted.
pub(crate) fn is_from_replica(error: &RedisError) -> bool {
    matches!(code(error), Some("READONLY" | "MASTERDOWN"))
}

pub(crate) fn describe(error: RedisError) -> StoreError {
    use StoreErrorKind::{Config, Denied, Timeout, Unavailable};
    let text = error.to_string();
    let (kind, remedy) = match (code(&error), error.kind()) {
        (Some("NOAUTH" | "WRONGPASS"), _) | (_, ErrorKind::AuthenticationFailed) => {
            (Denied, "check the user and the password")
        }
        (Some("NOPERM"), _) if text.contains("'role'") => {
            (Denied, "a Sentinel pool asks the primary for its role, so give the user +role")
        }
        (Some("NOPERM"), _) => (
            Denied,
            "let the user run scripts, and read, write and delete the keys under the prefix",
        ),
        _ if is_from_replica(&error) => (Unavailable, "this is a replica; connect to the primary"),
        (Some("OOM"), _) => (Unavailable, "the server is full; raise its maxmemory"),
        (Some("MISCONF"), _) => (Unavailable, "the server cannot save to disk; see its log"),
        (Some("NOREPLICAS"), _) => (Unavailable, "add a replica, or lower min-replicas-to-write"),
        (Some("ERR"), _) if text.contains("refused to switch database") => {
            (Unavailable, "check the database's number in the URL, and let the user run SELECT")
        }
        (Some("ERR"), _) => (Unavailable, "the server must be able to run Lua scripts"),
        (Some(_), _) => (Unavailable, "the server cannot take calls now"),
        (_, ErrorKind::InvalidClientConfig) => (Config, "check the URL"),
        _ if error.is_timeout() => (Timeout, "the server is slow or out of reach"),
        _ => (
            Unavailable,
            "check that it runs and is below its maxclients, the host and port, and rediss:// if it needs TLS",
        ),
    };
    // A server that does not know a command repeats its arguments, which may be the password.
    match text.split_once(", with args beginning with") {
        Some((text, _)) => StoreError::new(kind, format!("Redis: {text}; {remedy}")),
        None => StoreError::new(kind, format!("Redis: {text}; {remedy}")).caused_by(error),
    }
}

/// [`describe`] for a command that has been sent. It may have run unless the error shows otherwise:
/// a script can fail halfway, and a proxy says only `ERR` when it loses its server.
pub(crate) fn describe_sent(error: RedisError) -> StoreError {
    // A `ConnectionManager` that cannot connect reports it as the command's failure.
    let did_not_run = code(&error).is_some_and(|code| REFUSALS.contains(&code))
        || error.is_connection_refusal()
        || error.kind() == ErrorKind::AuthenticationFailed;
    if did_not_run { describe(error).unsent() } else { describe(error).unanswered() }
}

/// Adds the likely causes to a first call's time-out. A server without TLS never answers a handshake.
pub(crate) fn explain_silence(error: StoreError) -> StoreError {
    if error.kind() != StoreErrorKind::Timeout || cause(&error).is_some() {
        return error;
    }
    let remedy = "check the host, the port and any firewall, and use rediss:// only if it has TLS";
    StoreError::new(StoreErrorKind::Timeout, format!("Redis: {error}; {remedy}"))
}

/// The error of the `redis` crate that [`describe`] was given.
pub(crate) fn cause(error: &StoreError) -> Option<&RedisError> {
    error.cause_as()
}

/// Redis has one code for a denied key and a denied command.
pub(crate) fn is_denied_key(error: &RedisError) -> bool {
    error.code() == Some("NOPERM") && error.detail().is_some_and(|text| text.contains("to access"))
}

pub(crate) fn config(message: impl std::fmt::Display) -> StoreError {
    StoreError::new(StoreErrorKind::Config, message)
}

pub(crate) fn unavailable(message: impl std::fmt::Display) -> StoreError {
    StoreError::new(StoreErrorKind::Unavailable, message)
}
