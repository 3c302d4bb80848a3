//! Tidegate in one process: its clock, the bounded [`Table`] behind the default store and
//! [`KeyedLimiter`], and the lines in which callers wait. None of it needs a runtime.
//!
//! Applications depend on `tidegate`, which re-exports what they need from here.

mod clock;
mod contention;
mod global;
mod keyed;
mod lock;
mod log_throttle;
mod store;
mod table;
mod wait;
mod waiting;

pub use clock::{Clock, ManualClock, SystemClock, TimeSource, in_wall_time};
pub use contention::Lock;
pub use global::GlobalLimiter;
pub use keyed::{KeyedLimiter, KeyedLimiterBuilder};
pub use lock::lock;
pub use log_throttle::LogThrottle;
pub use store::MemoryStore;
pub use table::{Bounds, Entry, Table, WhenFull};
pub use wait::{Wait, Waited};
pub use waiting::{WaitLine, Waiters};
