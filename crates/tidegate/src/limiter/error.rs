//! The one error of the limiter and the layer.

use std::{fmt, sync::Arc};

use tidegate_core::{CheckError, ConfigError, StoreError};

use super::{
    decision::{Admitted, Decision},
    snapshot::Snapshot,
};
use crate::{cause::Cause, charge::Failure, request::Caller, rules::Policy};

/// Why a request did not pass. In an Axum handler, `?` turns it into the layer's own response.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tidegate::Error> {
/// # use tidegate::{ErrorKind, Limiter, Rule, Rules};
/// let limiter = Limiter::new(Rules::builder().rule("api", Rule::new(0, "1m")).build()?);
/// let error = limiter.limit("api", "user-7").await.unwrap_err();
/// assert_eq!((error.kind(), error.rule()), (ErrorKind::Limited, Some("api")));
/// assert_eq!(error.to_response().status(), 429);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Error(pub(crate) Box<Details>);

#[derive(Clone)]
pub(crate) struct Details {
    pub(crate) cause: Cause,
    /// The rule that the error is about, by its index in that snapshot.
    pub(crate) rule: Option<(Arc<Snapshot>, usize)>,
    /// Where the key stands, for a refusal.
    pub(crate) decision: Option<Decision>,
    /// Who sent the request, which decides the form of the response.
    pub(crate) caller: Caller,
}

/// Turns a refusal into the `Err`.
pub(crate) fn admitted(decision: Decision) -> Result<Admitted, Error> {
    if decision.is_allowed() { Ok(Admitted(decision)) } else { Err(Error::limited(decision)) }
}

/// The kinds of [`Error`], with the HTTP status of each. A rule's `status` takes the place of 429.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// 429: a rule refused the request; see [`Error::decision`]. Under a limit of 0 it has no
    /// `Retry-After`.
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
    /// 400: the request lacks a key that the rule [requires](crate::KeyBy::required).
    MissingKey,
}

impl Error {
    pub(crate) fn new(cause: Cause) -> Self {
        Self(Box::new(Details { cause, rule: None, decision: None, caller: Caller::default() }))
    }

    #[cold]
    pub(super) fn of_failure(snapshot: &Arc<Snapshot>, (rule, cause): Failure) -> Self {
        Self::new(cause).in_rule(snapshot, rule)
    }

    #[cold]
    pub(crate) fn unknown_rule(name: &str) -> Self {
        Self::new(Cause::UnknownRule(name.into()))
    }

    pub(crate) fn limited(decision: Decision) -> Self {
        Self::new(Cause::Limited).with_decision(decision)
    }

    pub(super) fn with_decision(self, decision: Decision) -> Self {
        let mut error = self.in_rule(&decision.snapshot, decision.standing.rule);
        error.0.decision = Some(decision);
        error
    }

    /// Says which rule the error is about, unless that is known already.
    pub(crate) fn in_rule(mut self, snapshot: &Arc<Snapshot>, rule: usize) -> Self {
        self.0.rule.get_or_insert_with(|| (snapshot.clone(), rule));
        self
    }

    pub(crate) fn policy(&self) -> Option<&Policy> {
        self.0.rule.as_ref().map(|(snapshot, rule)| snapshot.policy(*rule))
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
            Cause::NoClientAddress(_) => ErrorKind::NoClientAddress,
            Cause::MissingKey(_) => ErrorKind::MissingKey,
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

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        // The message has the cause already, so the chain goes on from below it.
        self.0.cause.source()?.source()
    }
}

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
