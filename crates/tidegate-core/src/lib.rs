//! The parts of Tidegate that every store shares: quotas, the
//! algorithms as pure functions of state, time and cost, keys, clocks and the [`Store`] contract.
//!
//! Applications depend on `tidegate`, which re-exports what they need from here.

mod algorithm;
mod clock;
#[cfg(feature = "conformance")]
pub mod conformance;
mod error;
mod key;
mod line;
mod outcome;
mod quota;
mod reading;
mod record;
mod seldom;
mod split;
mod store;
mod time;
mod wait;

pub use algorithm::{Counter, LogSummary};
pub use clock::{Clock, ManualClock, SystemClock, TimeSource};
pub use error::{CheckError, ConfigError, StoreError, StoreErrorKind};
pub use key::{Digest, Key, ToKey};
pub use line::Waiters;
pub use outcome::Outcome;
pub use quota::{Algorithm, Quota};
pub use reading::{Reading, Readings, Usage};
pub use record::Record;
pub use seldom::Seldom;
pub use split::run_split;
pub use store::{Ask, BoxFuture, Call, Item, Op, Store};
pub use time::{IntoDuration, MAX_TIME, Micros, micros, parse_window};
pub use wait::WaitLine;
