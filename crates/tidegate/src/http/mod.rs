//! The Tower layer: from a request to demands, and from their charges to a response.

mod body;
mod discard;
mod draft;
#[cfg(feature = "axum")]
mod extract;
mod finish;
mod future;
#[cfg(feature = "axum")]
mod guard;
mod headers;
mod layer;
mod ledger;
mod refusal;
mod rpc_ending;
#[cfg(feature = "axum")]
mod status;

pub use body::ResponseBody;
#[cfg(feature = "axum")]
pub use extract::Receipts;
pub use future::ResponseFuture;
#[cfg(feature = "axum")]
pub use guard::Guard;
pub use layer::{RateLimit, RateLimitLayer};
