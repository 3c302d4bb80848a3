//! The Tower layer: from a request to charges, and from a decision to a response.

mod address;
mod admit;
mod body;
mod context;
mod draft;
#[cfg(feature = "axum")]
mod extract;
mod forwarded;
mod future;
mod gate;
pub(crate) mod headers;
mod layer;
mod refusal;
mod report;
#[cfg(feature = "axum")]
mod status;
mod style;

pub(crate) use address::{Proxies, Ranges};
pub use body::ResponseBody;
#[cfg(feature = "axum")]
pub use extract::{ClientIp, Guard, Receipts};
pub use future::ResponseFuture;
pub(crate) use headers::{write_headers, write_retry_headers};
pub use layer::{RateLimit, RateLimitLayer};
pub(crate) use refusal::Caller;
pub(crate) use style::Style;
pub use style::{BodyStyle, HeaderStyle};
