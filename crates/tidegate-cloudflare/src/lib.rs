//! Tidegate on Cloudflare Workers: a Durable Object that runs the core
//! algorithms, and the store that calls it. Applications depend on `tidegate` with its
//! `cloudflare` feature.

mod ledger;
mod object;
mod share;
mod store;

pub use object::RateLimitObject;
pub use store::DurableObjectStore;

/// A Worker and its objects can briefly run different releases, so the protocol has a version.
const CALL_URL: &str = "https://tidegate.invalid/v1";
