//! What is read from an HTTP request: its client, its route and its key.

mod address;
mod caller;
mod diagnosis;
mod find_key;
mod forwarded;
mod key_by;
mod plan;
mod platform;
mod ranges;
mod routes;

pub use address::ClientIp;
pub(crate) use address::{Client, Proxies, Trust};
pub(crate) use caller::{Caller, Protocol, starts_with};
pub(crate) use diagnosis::{Diagnosis, check_key, warn_of_missing_key};
pub(crate) use find_key::{
    KeyLookup, Keyless, LONGEST_LOOKUP, append_layers_key, append_parts, look_up,
};
pub use key_by::{Identity, KeyBy};
pub(crate) use key_by::{KeyFn, KeyPart, OfRequest, Owned, key_fn};
pub use plan::Plan;
pub(crate) use ranges::{Ranges, parse_range};
pub(crate) use routes::{RouteTable, Spelling};
