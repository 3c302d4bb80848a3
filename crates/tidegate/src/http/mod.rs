//! The Tower layer: from a request to demands, and from an admission to a response.

mod admit;
mod body;
mod context;
mod discard;
mod draft;
#[cfg(feature = "axum")]
mod extract;
mod find_quota;
mod finish;
mod future;
mod header_values;
mod headers;
mod layer;
mod refusal;
mod rpc_ending;
#[cfg(feature = "axum")]
mod status;

pub use body::ResponseBody;
#[cfg(feature = "axum")]
pub use extract::{Guard, Receipts};
pub use future::ResponseFuture;
pub use layer::{RateLimit, RateLimitLayer};
