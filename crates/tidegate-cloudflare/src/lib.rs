//! Tidegate on Cloudflare Workers: a Durable Object that runs the core algorithms, and the store
//! that calls it. Applications depend on `tidegate` with its `cloudflare` feature.

mod background;
mod ledger;
mod object;
mod overload;
mod share;
mod store;
mod wire;

#[doc(hidden)]
pub use background::spawn_past_response;
pub use object::RateLimitObject;
pub use store::DurableObjectStore;
