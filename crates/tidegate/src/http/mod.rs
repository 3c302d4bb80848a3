//! The Tower layer: from a request to demands, and from an admission to a response.

mod address;
mod admit;
mod body;
mod caller;
mod context;
mod diagnosis;
mod discard;
mod draft;
#[cfg(feature = "axum")]
mod extract;
mod find_key;
mod find_quota;
mod finish;
mod forwarded;
mod future;
mod header_values;
mod headers;
mod hook;
mod key_by;
mod layer;
mod plan;
mod platform;
mod ranges;
mod refusal;
mod routes;
mod rpc_ending;
mod rules;
#[cfg(feature = "axum")]
mod status;
mod style;

pub use address::ClientIp;
pub(crate) use address::Proxies;
pub use body::ResponseBody;
pub(crate) use diagnosis::check_key;
#[cfg(feature = "axum")]
pub use extract::{Guard, Receipts};
pub use future::ResponseFuture;
pub use hook::Refusal;
pub(crate) use key_by::OfRequest;
pub use key_by::{Identity, KeyBy};
pub use layer::{RateLimit, RateLimitLayer};
pub use plan::Plan;
pub(crate) use ranges::{Ranges, parse_range};
pub(crate) use routes::{RouteTable, Spelling};
pub(crate) use rules::{Callback, Cost, HttpRule, HttpRules, QuotaFn, ResponseTest};
pub(crate) use style::Style;
pub use style::{BodyStyle, HeaderStyle};
