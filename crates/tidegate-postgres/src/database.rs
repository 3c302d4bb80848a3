//! One transaction for each batch: lock the rows, apply the calls, write what changed.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use sqlx::Error;
use tidegate_core::{Ask, Readings, StoreError};
use tidegate_store::{
    LATE_ANSWER_WAIT,
    batch::{Limits, Transport},
    deadline::within,
    lock,
};

use crate::{
    connections::{Connections, MAX_CONNECTIONS},
    error::{LOCK_TIMEOUT, UNDEFINED_TABLE, code, describe, describe_commit, timed_out},
    rows::{Change, Id, Job, Rows},
    source::Source,
    sql::{self, Connection, Sweep},
};

/// How long past its deadline a call may still start to commit. It lets the server's own timeout
/// arrive first, so that a locked table or a short pause costs no connection.
pub(crate) const GRACE: Duration = Duration::from_secs(1);

/// Each new row pays for a look at four, so at most about a quarter of the table is spent. Each
/// commit pays for one, so the table also shrinks when no new keys come.
const ROWS_SWEPT_PER_NEW_ROW: usize = 4;
const SMALLEST_SWEEP: usize = 256;
const LARGEST_SWEEP: usize = 4_096;

const ROW_NANOS: u64 = 30_000;
const LOG_ENTRY_NANOS: u64 = 250;

pub(crate) struct Database {
    connections: Arc<Connections>,
    /// Where the next sweep starts, and the rows that it has been paid for.
    owed: Mutex<Sweep>,
}

type Results = Vec<Result<Readings, StoreError>>;

impl Database {
    pub(crate) fn new(source: Source) -> Self {
        // The first commit sweeps, so that processes with short lives do their share.
        let owed = Sweep { from: fastrand::u128(..), rows: SMALLEST_SWEEP };
        Self { connections: Arc::new(Connections::new(source)), owed: Mutex::new(owed) }
    }

    /// Nothing is committed yet, so this tries a second time: an idle connection may have died,
    /// or lead to what is now a standby.
    async fn begin(
        &self,
        jobs: &[Job],
        deadline: Duration,
    ) -> Result<(Connection, Rows), StoreError> {
        let mut may_retry = true;
        loop {
            let taken = within(time_left(jobs, Duration::ZERO), self.connections.take(deadline));
            let mut connection = taken.await.ok_or_else(|| timed_out("a connection"))??;
            let locking = lock_rows(&mut connection, jobs, deadline);
            match within(time_left(jobs, GRACE), locking).await {
                Some(Ok(rows)) => return Ok((connection, rows)),
                Some(Err(error)) if code(&error) == LOCK_TIMEOUT => {
                    self.roll_back(connection, jobs).await;
                    return Err(describe(error));
                }
                Some(Err(_)) if may_retry => may_retry = false,
                Some(Err(error)) => return Err(describe(error)),
                None => {
                    self.connections.close_idle();
                    return Err(timed_out("the rows"));
                }
            }
            self.connections.close_idle();
        }
    }

    /// If this fails the connection is closed, which rolls back too.
    async fn roll_back(&self, mut connection: Connection, jobs: &[Job]) {
        if let Some(Ok(())) = within(time_left(jobs, GRACE), sql::roll_back(&mut connection)).await
        {
            self.connections.put_back(connection);
        }
    }

    async fn commit(
        &self,
        connection: &mut Connection,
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

/// The time until the last of the jobs' deadlines, plus `extra`.
fn time_left(jobs: &[Job], extra: Duration) -> Duration {
    jobs.iter()
        .map(|job| job.time_left(Duration::ZERO))
        .max()
        .unwrap_or_default()
        .saturating_add(extra)
}

/// Begins a transaction that holds the jobs' rows, and creates the table if there is none.
async fn lock_rows(
    connection: &mut Connection,
    jobs: &[Job],
    deadline: Duration,
) -> Result<Rows, Error> {
    let ids = || jobs.iter().flat_map(|job| &job.ids).copied().collect::<Vec<Id>>();
    let longest_wait = time_left(jobs, Duration::ZERO);
    match sql::lock(connection, ids(), longest_wait, deadline).await {
        Err(error) if code(&error) == UNDEFINED_TABLE => {
            sql::roll_back(connection).await?;
            sql::create_table(connection).await?;
            sql::lock(connection, ids(), longest_wait, deadline).await
        }
        locked => locked,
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
        in_flight: 2..=MAX_CONNECTIONS,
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
        let (mut connection, mut rows) = self.begin(jobs, deadline).await?;
        let apply = |job: &Job| match job.time_left(GRACE) {
            Duration::ZERO => Err(timed_out("the rows")),
            _ => rows.apply(job),
        };
        let mut results: Results = jobs.iter().map(apply).collect();
        let (added, changes) = (rows.added(), rows.changes());
        if changes.is_empty() {
            self.roll_back(connection, jobs).await;
            return Ok(results);
        }
        let commit = self.commit(&mut connection, &changes, added);
        let failure = match within(time_left(jobs, LATE_ANSWER_WAIT), commit).await {
            Some(Ok(())) => {
                self.connections.put_back(connection);
                return Ok(results);
            }
            Some(Err(error)) => describe_commit(error),
            None => timed_out("a commit, as when a synchronous standby is down").unanswered(),
        };
        // A call that has failed already was no part of the commit.
        results.iter_mut().filter(|it| it.is_ok()).for_each(|it| *it = Err(failure.clone()));
        Ok(results)
    }
}
