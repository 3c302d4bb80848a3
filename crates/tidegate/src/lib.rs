#![doc = include_str!("lib.md")]

// Each module uses only those above it in this list.
mod runtime;

mod cause;
mod header_values;
mod telemetry;

mod request;

mod rules;

mod charge;

mod carry_over;
mod standing;

mod active_rule;

mod remote;

mod limiter;

mod http;

#[cfg(feature = "pacing")]
pub mod pacing;

pub use limiter::{
    Admitted, All, Decision, Error, ErrorKind, Event, EventKind, Limiter, LimiterBuilder, Permit,
    Query, Receipt, Refusal, Reload,
};
pub use remote::StoreHealth;
pub use request::{ClientIp, Identity, KeyBy, Plan};
pub use rules::{
    BodyStyle, Changes, HeaderStyle, OnStoreError, Origin, Rule, RuleInfo, Rules, RulesBuilder,
    Terms,
};
#[cfg(feature = "cloudflare")]
pub use tidegate_cloudflare::{DurableObjectStore, RateLimitObject};
pub use tidegate_core::{
    Algorithm, CheckError, ConfigError, IntoDuration, Key, KeyPart, Outcome, Period, Quota, ToKey,
};
pub use tidegate_memory::{
    Clock, GlobalLimiter, KeyedLimiter, KeyedLimiterBuilder, ManualClock, MemoryStore, SystemClock,
    Wait, Waited, WhenFull,
};
#[cfg(feature = "postgres")]
pub use tidegate_postgres::PostgresStore;
#[cfg(feature = "redis")]
pub use tidegate_redis::RedisStore;
#[cfg(feature = "vercel-kv")]
pub use tidegate_vercel_kv::VercelKvStore;

#[cfg(feature = "axum")]
pub use crate::http::{Guard, Receipts};
pub use crate::http::{RateLimit, RateLimitLayer, ResponseBody, ResponseFuture};

/// What it takes to write a store of your own. Start with [`Store`](store::Store).
pub mod store {
    pub use tidegate_core::{
        Ask, BoxFuture, Counter, Digest, LogSummary, Micros, Op, Reading, Readings, Record,
        StoreError, StoreErrorKind, Usage,
    };
    #[cfg(feature = "conformance")]
    pub use tidegate_store::conformance;
    pub use tidegate_store::{Call, Item, Store, run_split};
}
