//! The one error of the limiter and the layer.

use std::{fmt, sync::Arc};

use http::StatusCode;
use tidegate_core::{CheckError, ConfigError, StoreError};

use crate::{Decision, http::Caller, rules::Policy};

/// Why a request did not pass. In an Axum handler, `?` turns it into the layer's own response.
#[derive(Clone)]
pub struct Error(pub(crate) Box<Details>);

#[derive(Clone)]
pub(crate) struct Details {
    pub(crate) cause: Cause,
    pub(crate) policy: Option<Arc<Policy>>,
    /// Where the key stands, for a refusal.
    pub(crate) decision: Option<Decision>,
    pub(crate) caller: Caller,
}

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("rate limit exceeded")]
    Limited,
    #[error(transparent)]
    Config(ConfigError),
    #[error("no rule is named {0:?}")]
    UnknownRule(Box<str>),
    #[error(transparent)]
    Check(CheckError),
    #[error("the store failed: {0}")]
    Store(StoreError),
    #[error(
        "the request has no client address; serve the app with \
         `into_make_service_with_connect_info::<SocketAddr>()`, or set `trusted_proxies` to \
         \"platform\" where there is no socket"
    )]
    NoClientAddress,
}

/// The kinds of [`Error`], with the HTTP status of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// 429: a rule refused the request; see [`Error::decision`].
    Limited,
    /// 429, with no `Retry-After`: the cost is above the rule's capacity and can never fit.
    CostExceedsCapacity,
    /// 429: the request cannot pass within the longest wait that was allowed.
    WaitTooLong,
    /// 503: the rule's key table is full and set to refuse new keys.
    TableFull,
    /// 503: the store failed or is overloaded, and nothing stood in for it.
    Store,
    /// 500: a rule or a setting cannot be used.
    Config,
    /// 500: no rule has that name.
    UnknownRule,
    /// 500: a rule needs the client's address, and the request has none.
    NoClientAddress,
}

impl Error {
    pub(crate) fn new(cause: Cause) -> Self {
        Self(Box::new(Details { cause, policy: None, decision: None, caller: Caller::default() }))
    }

    pub(crate) fn limited(decision: Decision) -> Self {
        Self::new(Cause::Limited).with_decision(decision)
    }

    pub(crate) fn with_decision(mut self, decision: Decision) -> Self {
        self.0.decision = Some(decision);
        self
    }

    /// Says which rule the error is about, unless that is known already.
    pub(crate) fn in_rule(mut self, policy: &Arc<Policy>) -> Self {
        self.0.policy.get_or_insert_with(|| policy.clone());
        self
    }

    pub(crate) fn for_caller(mut self, caller: Caller) -> Self {
        self.0.caller = caller;
        self
    }

    pub(crate) fn policy(&self) -> Option<&Policy> {
        self.decision().map(|decision| &**decision.policy).or(self.0.policy.as_deref())
    }

    /// What kind of error this is.
    pub fn kind(&self) -> ErrorKind {
        match self.0.cause {
            Cause::Limited => ErrorKind::Limited,
            Cause::Config(_) => ErrorKind::Config,
            Cause::UnknownRule(_) => ErrorKind::UnknownRule,
            Cause::Check(CheckError::CostExceedsCapacity { .. }) => ErrorKind::CostExceedsCapacity,
            Cause::Check(CheckError::TableFull) => ErrorKind::TableFull,
            Cause::Check(CheckError::WaitTooLong { .. }) => ErrorKind::WaitTooLong,
            Cause::Store(_) => ErrorKind::Store,
            Cause::NoClientAddress => ErrorKind::NoClientAddress,
        }
    }

    /// The HTTP status of this error.
    pub fn status(&self) -> StatusCode {
        use ErrorKind::*;
        match self.kind() {
            Limited | CostExceedsCapacity | WaitTooLong => StatusCode::TOO_MANY_REQUESTS,
            TableFull | Store => StatusCode::SERVICE_UNAVAILABLE,
            Config | UnknownRule | NoClientAddress => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    /// The name of the rule that the error is about.
    pub fn rule(&self) -> Option<&str> {
        self.policy().map(|policy| &*policy.name)
    }

    /// Where the key stands. Every [`ErrorKind::Limited`] has one.
    pub fn decision(&self) -> Option<&Decision> {
        self.0.decision.as_ref()
    }

    /// The store's own error, for [`ErrorKind::Store`].
    pub fn store_error(&self) -> Option<&StoreError> {
        match &self.0.cause {
            Cause::Store(error) => Some(error),
            _ => None,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(rule) = self.rule() {
            write!(f, "rule {rule:?}: ")?;
        }
        self.0.cause.fmt(f)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<ConfigError> for Error {
    fn from(error: ConfigError) -> Self {
        Self::new(Cause::Config(error))
    }
}

impl From<CheckError> for Error {
    fn from(error: CheckError) -> Self {
        Self::new(Cause::Check(error))
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self::new(Cause::Store(error))
    }
}
