//! What can go wrong below the limiter.

use std::{error::Error, fmt, sync::Arc, time::Duration};

type Source = Option<Arc<dyn Error + Send + Sync>>;

/// `source`, unless `message` quotes it already: a printed chain would then say it twice.
fn unquoted<'a>(source: &'a Source, message: &str) -> Option<&'a (dyn Error + 'static)> {
    Some(source.as_deref().filter(|source| !message.contains(&source.to_string()))?)
}

/// A rule, quota or setting that cannot be used. The message names the rule, the field and what
/// is accepted.
#[derive(Clone, Debug)]
pub struct ConfigError {
    rule: Option<Box<str>>,
    field: Box<str>,
    reason: Box<str>,
    source: Source,
}

impl ConfigError {
    /// An error in `field`, where `reason` says what is wrong and what is accepted.
    pub fn new(field: &str, reason: impl fmt::Display) -> Self {
        Self {
            rule: None,
            field: shortened(field, 40),
            reason: shortened(&reason.to_string(), 300),
            source: None,
        }
    }

    /// The same error, said of one rule.
    #[must_use]
    pub fn in_rule(self, rule: &str) -> Self {
        Self { rule: Some(shortened(rule, 40)), ..self }
    }

    /// The same error, with `source` as its [`Error::source`], unless the reason quotes it.
    #[must_use]
    pub fn caused_by(self, source: impl Error + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(source)), ..self }
    }

    /// The rule at fault, if the error is about one.
    pub fn rule(&self) -> Option<&str> {
        self.rule.as_deref()
    }

    /// The field or setting at fault.
    pub fn field(&self) -> &str {
        &self.field
    }
}

/// Keeps `each_end` bytes at either end: a reason quotes its input first, and advises last.
fn shortened(text: &str, each_end: usize) -> Box<str> {
    if text.len() <= 2 * each_end {
        return text.into();
    }
    let start = (0..=each_end).rev().find_map(|end| text.get(..end)).unwrap_or_default();
    let end = (text.len() - each_end..).find_map(|start| text.get(start..)).unwrap_or_default();
    format!("{start}…{end}").into()
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(rule) = &self.rule {
            write!(f, "rule {rule:?}: ")?;
        }
        write!(f, "{}: {}", self.field.escape_debug(), self.reason)
    }
}

impl Error for ConfigError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        unquoted(&self.source, &self.reason)
    }
}

/// Two errors are equal if they say the same.
impl PartialEq for ConfigError {
    fn eq(&self, other: &Self) -> bool {
        (&self.rule, &self.field, &self.reason) == (&other.rule, &other.field, &other.reason)
    }
}

impl Eq for ConfigError {}

/// Why a synchronous limiter could not decide. A refusal is an [`Outcome`](crate::Outcome), not
/// an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CheckError {
    /// No wait would let this cost pass.
    #[error("a cost of {cost} can never fit in a capacity of {capacity}")]
    CostExceedsCapacity {
        /// What was asked for.
        cost: u32,
        /// The most that the quota holds.
        capacity: u32,
    },
    /// The table holds `max_keys` live keys and is set to refuse new ones.
    #[error("the key table is full and set to refuse new keys")]
    TableFull,
    /// The request cannot pass within the longest wait that the caller allowed.
    #[error("the request needs a wait of at least {needed:?}, which is longer than allowed")]
    WaitTooLong {
        /// The least further wait, counting the waiters ahead.
        needed: Duration,
    },
}

/// A store could not answer. The message never holds a client's key or a credential.
#[derive(Clone, Debug)]
pub struct StoreError {
    kind: StoreErrorKind,
    message: Arc<str>,
    may_have_run: bool,
    source: Source,
}

/// The kinds of [`StoreError`], which decide what the limiter does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreErrorKind {
    /// The store's address, prefix or environment is not usable.
    Config,
    /// The store turned us away: wrong or read-only credentials, or an exhausted plan.
    Denied,
    /// The store is unreachable, cannot write, or gave a reply that makes no sense.
    Unavailable,
    /// No answer came before the deadline. The call may have run.
    Timeout,
    /// The store answers, but more calls arrive than it can take. The request gets a 503, unless
    /// its rule's `on_store_error` is `allow`: a local quota would reward a flood.
    Overloaded,
    /// Something is wrong with one key only. This does not count toward the breaker.
    Key,
}

impl StoreError {
    /// An error of the given kind. Any kind but a timeout says that the call did not run.
    pub fn new(kind: StoreErrorKind, message: impl fmt::Display) -> Self {
        let may_have_run = kind == StoreErrorKind::Timeout;
        Self { kind, message: message.to_string().into(), may_have_run, source: None }
    }

    /// The same error, for a call that was sent and got no answer, as when a connection is lost.
    #[must_use]
    pub fn unanswered(self) -> Self {
        Self { may_have_run: true, ..self }
    }

    /// The same error, for a call that certainly did not run, such as a timeout while connecting.
    #[must_use]
    pub fn unsent(self) -> Self {
        Self { may_have_run: false, ..self }
    }

    /// Whether the store may have run the call. If not, the limiter can safely send it again.
    pub fn may_have_run(&self) -> bool {
        self.may_have_run
    }

    /// The same error, with `source` as its [`Error::source`], unless the message quotes it. It must
    /// not show a credential either.
    #[must_use]
    pub fn caused_by(self, source: impl Error + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(source)), ..self }
    }

    /// The client library's own error, if it is of type `E`.
    pub fn cause_as<E: Error + 'static>(&self) -> Option<&E> {
        self.source.as_deref()?.downcast_ref()
    }

    /// Whether the store is failing, and not only this one call.
    #[doc(hidden)]
    pub fn is_outage(&self) -> bool {
        !matches!(self.kind, StoreErrorKind::Key | StoreErrorKind::Overloaded)
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> StoreErrorKind {
        self.kind
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Error for StoreError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        unquoted(&self.source, &self.message)
    }
}
