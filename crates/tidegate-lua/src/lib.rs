//! The one Lua script behind Tidegate's Redis and Vercel KV stores,
//! its wire format, and the batching that they share. Applications depend on `tidegate`.

#[cfg(not(all(target_arch = "wasm32", target_os = "unknown")))]
mod batch;
mod job;
mod script;
mod wire;

#[cfg(not(all(target_arch = "wasm32", target_os = "unknown")))]
pub use batch::{Batcher, Transport};
pub use job::{Job, Prefix, hash_tag};
pub use script::Script;
pub use wire::Run;
