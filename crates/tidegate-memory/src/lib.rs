//! Tidegate in one process's memory: the default store, and two
//! synchronous limiters that need no runtime. The store and [`KeyedLimiter`] share one [`Table`].
//!
//! Applications depend on `tidegate`, which re-exports what they need from here.

mod contention;
mod global;
mod keyed;
mod store;
mod table;
mod wait;

pub use global::GlobalLimiter;
pub use keyed::{KeyedLimiter, KeyedLimiterBuilder};
pub use store::MemoryStore;
pub use table::{Bounds, Entry, Table, WhenFull};
pub use wait::Wait;
