//! The parts of Tidegate that every store shares: quotas, keys, and the algorithms as pure functions
//! of state, time and cost. Nothing here reads a clock, takes a lock or does I/O.
//!
//! Applications depend on `tidegate`, which re-exports what they need from here.

mod algorithm;
mod ask;
mod calendar;
mod counter_name;
mod error;
mod in_flight;
mod key;
mod outcome;
mod quota;
mod quota_fields;
mod reading;
mod record;
mod time;
#[doc(hidden)]
pub mod value;

pub use algorithm::{Algorithm, Counter, Hits, LogSummary};
pub use ask::{Ask, Op};
pub use calendar::{BillingDay, Period};
pub use error::{CheckError, ConfigError, StoreError, StoreErrorKind};
pub use in_flight::WHILE_HELD;
pub use key::{DEFAULT_IPV6_PREFIX, Digest, Key, KeyPart, ToKey, unwrap_ipv4};
pub use outcome::Outcome;
pub use quota::Quota;
pub use quota_fields::QuotaFields;
pub use reading::{Reading, Readings, Usage};
pub use record::Record;
pub use time::{IntoDuration, MAX_TIME, Micros, micros, parse_window, system_time};

/// A future that a trait object can return.
pub type BoxFuture<'a, T> = std::pin::Pin<Box<dyn Future<Output = T> + Send + 'a>>;
