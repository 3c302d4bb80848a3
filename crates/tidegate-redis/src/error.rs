//! Redis's errors in the store's terms.

use std::time::Duration;

use redis::{ErrorKind, RedisError};
use tidegate_core::{StoreError, StoreErrorKind};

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
    pub(crate) fn of(error: &RedisError) -> Self {
        let node = error.redirect_node().map(|(node, _)| node.to_owned());
        match (error.code(), node) {
            (Some("MOVED"), Some(node)) => Self::Moved(node),
            (Some("ASK"), Some(node)) => Self::Ask(node),
            (Some("TRYAGAIN"), _) => Self::TryAgain,
            (Some("CROSSSLOT"), _) => Self::Other(not_a_single_node()),
            _ => Self::Other(describe(error)),
        }
    }

    /// The error for a store that follows no redirects.
    pub(crate) fn into_error(self) -> StoreError {
        match self {
            Self::Other(error) => error,
            _ => not_a_single_node(),
        }
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::Other(error)
    }
}

fn not_a_single_node() -> StoreError {
    StoreError::new(
        StoreErrorKind::Config,
        "this Redis is part of a Cluster; use a redis+cluster:// URL",
    )
}

pub(crate) fn describe(error: &RedisError) -> StoreError {
    let kind = match (error.kind(), error.code()) {
        (ErrorKind::AuthenticationFailed, _) | (_, Some("NOAUTH" | "WRONGPASS" | "NOPERM")) => {
            StoreErrorKind::Denied
        }
        (ErrorKind::InvalidClientConfig, _) => StoreErrorKind::Config,
        _ if error.is_timeout() => StoreErrorKind::Timeout,
        _ => StoreErrorKind::Unavailable,
    };
    let message = error.to_string();
    // A server that does not know a command repeats its arguments, which may be the password.
    let message = message.split(", with args beginning with").next().unwrap_or_default();
    StoreError::new(kind, format!("Redis: {message}"))
}

pub(crate) fn is_about_key_permissions(error: &StoreError) -> bool {
    let message = error.to_string().to_lowercase();
    message.contains("noperm") && message.contains(" key")
}

pub(crate) fn timed_out(after: Duration) -> StoreError {
    StoreError::new(StoreErrorKind::Timeout, format!("Redis did not answer in {after:?}"))
}
