//! Tidegate's store for Vercel KV, which is now Upstash Redis, over its REST API. Applications
//! depend on `tidegate` with its `vercel-kv` feature.

#[cfg_attr(all(target_arch = "wasm32", target_os = "unknown"), path = "fetch.rs")]
mod client;
mod endpoint;
mod rest;

use std::{fmt, time::Duration};

use client::Client;
use endpoint::Endpoint;
use tidegate_core::{BoxFuture, Readings, StoreError};
use tidegate_lua::{Job, Prefix};
use tidegate_memory::TimeSource;
use tidegate_store::{Call, Store};

/// Counters in Vercel KV or Upstash Redis. It needs the feature `vercel-kv`. Clones share their
/// connections.
///
/// Natively it needs a Tokio runtime, and calls that are waiting share one request. On
/// WebAssembly each call is one `fetch`.
///
/// ```no_run
/// # use tidegate_vercel_kv::VercelKvStore;
/// let store = VercelKvStore::from_env()?.prefix("shop")?;
/// # Ok::<(), tidegate_core::StoreError>(())
/// ```
#[derive(Clone)]
pub struct VercelKvStore {
    client: Client,
    prefix: Prefix,
}

impl VercelKvStore {
    /// A store at the database's REST URL, with a token that may write. Nothing is sent yet.
    ///
    /// # Errors
    ///
    /// If the URL is not `https`, unless its host is this machine. Natively, `https` needs the
    /// feature `tls-aws-lc-rs`, `tls-ring` or `tls`.
    pub fn new(url: &str, token: &str) -> Result<Self, StoreError> {
        Self::at(Endpoint::new(url, token, false)?)
    }

    /// [`VercelKvStore::new`] that also takes an `http` URL of another host, such as an emulator's
    /// container. The token then travels in the clear.
    ///
    /// # Errors
    ///
    /// If the URL or the token is malformed.
    pub fn over_plain_http(url: &str, token: &str) -> Result<Self, StoreError> {
        Self::at(Endpoint::new(url, token, true)?)
    }

    fn at(endpoint: Endpoint) -> Result<Self, StoreError> {
        Ok(Self { client: Client::new(endpoint)?, prefix: Prefix::default() })
    }

    /// A store from `UPSTASH_REDIS_REST_URL` and `UPSTASH_REDIS_REST_TOKEN`, or else from
    /// `KV_REST_API_URL` and `KV_REST_API_TOKEN`.
    ///
    /// # Errors
    ///
    /// If neither pair is set, and as for [`VercelKvStore::new`].
    pub fn from_env() -> Result<Self, StoreError> {
        Self::from_vars(|name| std::env::var(name).ok())
    }

    /// [`VercelKvStore::from_env`] where variables come from elsewhere, such as a Worker's `Env`.
    ///
    /// # Errors
    ///
    /// As for [`VercelKvStore::from_env`].
    pub fn from_vars(get: impl Fn(&str) -> Option<String>) -> Result<Self, StoreError> {
        let (url, token) = endpoint::credentials(get)?;
        Self::new(&url, &token)
    }

    /// Makes one small write, so that a wrong URL or token is an error here. Without this it shows
    /// as an outage: in the log, while each rule's `on_store_error` decides.
    ///
    /// # Errors
    ///
    /// If the database is out of reach, the token is wrong or read-only, or the plan is exhausted.
    pub async fn verified(self) -> Result<Self, StoreError> {
        let now = TimeSource::system().now();
        self.run(&Call::probe(now, None, Duration::from_secs(5))).await.map(|_| self)
    }

    /// Starts every key with `prefix` in place of `tidegate`, so that apps that share a database
    /// do not share counters.
    ///
    /// # Errors
    ///
    /// If the prefix is empty or has a brace.
    pub fn prefix(self, prefix: &str) -> Result<Self, StoreError> {
        Ok(Self { prefix: Prefix::new(prefix)?, ..self })
    }
}

impl Store for VercelKvStore {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        Box::pin(async move { self.client.run(Job::new(&self.prefix, call)?, call).await })
    }
}

impl fmt::Debug for VercelKvStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VercelKvStore").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
