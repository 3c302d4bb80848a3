#![doc = include_str!("lib.md")]

mod decision;
mod error;
mod http;
mod limiter;
#[cfg(feature = "pacing")]
pub mod pacing;
mod remote;
mod rules;
mod runtime;
mod telemetry;

pub use decision::Decision;
pub use error::{Error, ErrorKind};
pub use limiter::{Limiter, LimiterBuilder, Query, Receipt};
pub use rules::{Identity, KeyBy, OnStoreError, Rule, Rules, RulesBuilder};
#[cfg(feature = "cloudflare")]
pub use tidegate_cloudflare::{DurableObjectStore, RateLimitObject};
pub use tidegate_core::{
    Algorithm, CheckError, Clock, ConfigError, IntoDuration, Key, ManualClock, Outcome, Quota,
    SystemClock, ToKey,
};
pub use tidegate_memory::{
    GlobalLimiter, KeyedLimiter, KeyedLimiterBuilder, MemoryStore, Wait, WhenFull,
};
#[cfg(feature = "redis")]
pub use tidegate_redis::RedisStore;
#[cfg(feature = "vercel-kv")]
pub use tidegate_vercel_kv::VercelKvStore;

pub use crate::http::{
    BodyStyle, HeaderStyle, RateLimit, RateLimitLayer, ResponseBody, ResponseFuture,
};
#[cfg(feature = "axum")]
pub use crate::http::{ClientIp, Guard, Receipts};

/// What it takes to write a store of your own. Start with [`Store`](store::Store).
pub mod store {
    #[cfg(feature = "conformance")]
    pub use tidegate_core::conformance;
    pub use tidegate_core::{
        Ask, BoxFuture, Call, Counter, Digest, Item, LogSummary, Micros, Op, Reading, Readings,
        Record, Store, StoreError, StoreErrorKind, Usage, run_split,
    };
}
