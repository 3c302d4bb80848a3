//! The Lua script behind Tidegate's Redis and Vercel KV stores, and its wire format. Applications
//! depend on `tidegate`.

mod job;
mod script;
mod server;
mod wire;
mod work;

pub use job::{Job, Prefix, hash_tag};
pub use script::Script;
pub use server::Server;
pub use wire::Run;
