//! Tidegate's store for PostgreSQL. Applications depend on `tidegate` with its `postgres` feature.

mod connections;
mod database;
mod error;
mod rows;
mod source;
mod sql;
#[cfg(feature = "tls")]
mod tls;

use std::{fmt, sync::Arc, time::Duration};

use database::{Database, GRACE};
use rows::Job;
use source::Source;
use sqlx::PgPool;
use tidegate_core::{BoxFuture, Readings, StoreError};
use tidegate_store::{
    Call, Store,
    batch::{Batcher, PerRuntime, in_time},
};

const FIRST_CALL_DEADLINE: Duration = Duration::from_secs(10);

/// Counters in the table `tidegate_counters`, which is created on first use. A charge is answered
/// once it has been committed.
///
/// The store needs the feature `postgres` and a Tokio runtime. Its clones on one runtime share up to
/// four connections, and open a fifth only to check on those that were lost.
///
/// ```no_run
/// # async fn connect() -> Result<(), tidegate_core::StoreError> {
/// # use tidegate_postgres::PostgresStore;
/// let store = PostgresStore::connect("postgres://app:password@127.0.0.1/shop").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct PostgresStore {
    batcher: Arc<PerRuntime<Batcher<Database>>>,
    prefix: Arc<str>,
}

impl PostgresStore {
    /// Connects, and makes one charge to prove that charges work.
    ///
    /// # Errors
    ///
    /// Those of [`PostgresStore::connect_lazy`] and [`PostgresStore::verified`].
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        Self::connect_lazy(url)?.verified().await
    }

    /// Connects at the first call, so that the app starts even while Postgres is down.
    ///
    /// # Errors
    ///
    /// If the URL cannot be read.
    pub fn connect_lazy(url: &str) -> Result<Self, StoreError> {
        Source::from_url(url).map(Self::over)
    }

    /// Opens connections of its own with your pool's settings and `after_connect` hook. So requests
    /// are still decided while the app has all of the pool's connections in use.
    pub fn from_pool(pool: PgPool) -> Self {
        Self::over(Source::Pool(pool))
    }

    /// Keeps these counters apart from those of apps that share the table under another prefix.
    #[must_use]
    pub fn prefix(self, prefix: &str) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Makes one charge now. Without this, a store that cannot charge shows as an outage: in the
    /// log, while each rule's `on_store_error` decides.
    ///
    /// # Errors
    ///
    /// With the cause and its remedy, if the server is out of reach or read-only, the password is
    /// wrong, or the role lacks a privilege.
    pub async fn verified(self) -> Result<Self, StoreError> {
        let probe = Call::probe(fastrand::u64(..), None, FIRST_CALL_DEADLINE);
        in_time(probe.deadline + GRACE, self.run(&probe)).await?;
        Ok(self)
    }

    fn over(source: Source) -> Self {
        let batcher = PerRuntime::new(move || Batcher::new(Database::new(source.clone())));
        Self { batcher: Arc::new(batcher), prefix: "tidegate".into() }
    }
}

impl Store for PostgresStore {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        Box::pin(async move { self.batcher.get()?.run(call, Job::new(&self.prefix, call)?).await })
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
