//! The [`Store`] contract, and the parts that any store can use. Applications depend on `tidegate`,
//! which re-exports what they need from here.
//!
//! | Feature | Adds |
//! |---|---|
//! | `batch` | The module `batch` |
//! | `conformance` | The module `conformance` |
//! | `tls`, `tls-aws-lc-rs`, `tls-ring` | A client's settings in [`tls`] |

#[cfg(feature = "batch")]
pub mod batch;
mod call;
#[cfg(feature = "conformance")]
pub mod conformance;
mod contract;
#[cfg(not(all(target_arch = "wasm32", target_os = "unknown")))]
pub mod deadline;
mod memory;
mod split;
pub mod tls;

pub use call::{Call, Item, LATE_ANSWER_WAIT, SUPPLIED_CLOCK_LIFE, no_answer};
pub use contract::Store;
pub use split::run_split;
pub use tidegate_memory::lock;
