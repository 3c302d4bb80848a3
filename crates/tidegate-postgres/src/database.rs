//! One transaction for each batch: lock the rows, apply the calls, write what changed.

use std::{sync::Mutex, time::Duration};

use sqlx::{ConnectOptions, Error, PgConnection, PgPool, postgres::PgConnectOptions};
use tidegate_core::{Ask, Readings, StoreError};
use tidegate_store::{
    batch::{Limits, Transport, outlasting},
    lock,
};

use crate::{
    error::{LOCK_TIMEOUT, UNDEFINED_TABLE, code, describe},
    rows::{Change, Id, Job, Rows},
    sql::{self, Sweep},
};

/// Each new row pays for a look at four, so at most about a quarter of the table is spent. Each
/// commit pays for one, so the table also shrinks when no new keys come.
const ROWS_SWEPT_PER_NEW_ROW: usize = 4;
const SMALLEST_SWEEP: usize = 256;
const LARGEST_SWEEP: usize = 4_096;

const ROW_NANOS: u64 = 30_000;
const LOG_ENTRY_NANOS: u64 = 250;

/// Where connections come from.
#[derive(Clone)]
pub(crate) enum Source {
    Url(Box<PgConnectOptions>),
    Pool(PgPool),
}

pub(crate) struct Database {
    source: Source,
    /// A connection returns here only between transactions. One that fails or is given up is
    /// closed, which rolls back what it had begun.
    idle: Mutex<Vec<PgConnection>>,
    /// Where the next sweep starts, and the rows that it has been paid for.
    owed: Mutex<Sweep>,
}

type Results = Vec<Result<Readings, StoreError>>;

impl Database {
    pub(crate) fn new(source: Source) -> Self {
        // The first commit sweeps, so that processes with short lives do their share.
        let owed = Sweep { from: fastrand::u128(..), rows: SMALLEST_SWEEP };
        Self { source, idle: Mutex::default(), owed: Mutex::new(owed) }
    }

    async fn transact(&self, jobs: &[Job], deadline: Duration) -> Result<Results, Error> {
        let ids: Vec<Id> = jobs.iter().flat_map(|job| &job.ids).copied().collect();
        let (mut connection, mut rows) = self.begin(ids, deadline).await?;
        let results = jobs.iter().map(|job| rows.apply(job)).collect();
        let added = rows.added();
        match &rows.changes()[..] {
            [] => sql::roll_back(&mut connection).await?,
            // After a failure here the charges may stand, so they are never sent again.
            changes => self.commit(&mut connection, changes, added).await?,
        }
        lock(&self.idle).push(connection);
        Ok(results)
    }

    /// Nothing is committed yet, so this may try again: on a new connection if an idle one has
    /// died or now leads to a standby, and after creating the table.
    async fn begin(&self, ids: Vec<Id>, deadline: Duration) -> Result<(PgConnection, Rows), Error> {
        let (mut idle, mut may_create) = (lock(&self.idle).pop(), true);
        loop {
            let was_idle = idle.is_some();
            let mut connection = match idle.take() {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            match sql::lock(&mut connection, ids.clone(), deadline).await {
                Ok(rows) => return Ok((connection, rows)),
                Err(error) if may_create && code(&error) == UNDEFINED_TABLE => {
                    sql::roll_back(&mut connection).await?;
                    sql::create_table(&mut connection).await?;
                    (idle, may_create) = (Some(connection), false);
                }
                Err(error) if was_idle && code(&error) != LOCK_TIMEOUT => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn connect(&self) -> Result<PgConnection, Error> {
        match &self.source {
            Source::Url(options) => options.connect().await,
            Source::Pool(pool) => Ok(pool.acquire().await?.detach()),
        }
    }

    async fn commit(
        &self,
        connection: &mut PgConnection,
        changes: &[Change],
        added: usize,
    ) -> Result<(), Error> {
        let sweep = {
            let mut owed = lock(&self.owed);
            owed.rows = (owed.rows + 1 + ROWS_SWEPT_PER_NEW_ROW * added).min(LARGEST_SWEEP);
            (owed.rows >= SMALLEST_SWEEP).then_some(*owed)
        };
        let next = sql::commit(connection, changes, sweep).await?;
        let mut owed = lock(&self.owed);
        // Another batch may have swept the same stretch meanwhile, and that counts only once.
        if let Some(sweep) = sweep.filter(|sweep| sweep.from == owed.from) {
            *owed = Sweep { from: next, rows: owed.rows.saturating_sub(sweep.rows) };
        }
        Ok(())
    }
}

impl Transport for Database {
    type Job = Job;
    type Error = StoreError;

    const LIMITS: Limits = Limits {
        queue: 16_384,
        batch_calls: 256,
        batch_work: Duration::from_millis(16),
        // Each batch in flight has a connection.
        in_flight: 2..=4,
        gap: Duration::from_micros(500),
        per_round_trip: 4,
    };

    fn work(job: &Job) -> Duration {
        let nanos = |Ask { quota, .. }: &Ask| match quota.algorithm().keeps_log() {
            true => ROW_NANOS + LOG_ENTRY_NANOS * u64::from(quota.limit()),
            false => ROW_NANOS,
        };
        Duration::from_nanos(job.asks.iter().map(nanos).sum())
    }

    async fn send(&self, jobs: &mut [Job], deadline: Duration) -> Result<Results, StoreError> {
        let transaction = async { self.transact(jobs, deadline).await.map_err(describe) };
        outlasting(deadline, transaction).await
    }
}
