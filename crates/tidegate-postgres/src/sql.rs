//! The store's statements.
//!
//! They go as plain text, several in one round trip, which PgBouncer passes in any mode. Every
//! value in them is a number or hexadecimal digits, so no user's text reaches SQL.

use std::{fmt::Display, sync::Arc, time::Duration};

use sqlx::{AssertSqlSafe, Error, PgConnection, Row as _, postgres::PgRow};

use crate::rows::{Change, Id, Rows};

/// The lock lets many processes start at once, which `IF NOT EXISTS` alone does not. The table has
/// no index on the expiry, and room in each page, so that an update touches no index.
const CREATE_TABLE: &str = "
    SELECT pg_advisory_xact_lock(x'7469646567617465'::bigint);
    CREATE TABLE IF NOT EXISTS tidegate_counters (
        id uuid PRIMARY KEY,
        expires_at bigint NOT NULL,
        state bytea NOT NULL
    ) WITH (fillfactor = 70)";

const UPSERT: &str = "INSERT INTO tidegate_counters (id, expires_at, state)";
const NOW: &str = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint";

/// A stretch of the table to clear of spent rows.
#[derive(Clone, Copy)]
pub(crate) struct Sweep {
    pub(crate) from: Id,
    pub(crate) rows: usize,
}

/// A connection whose backend can be found from another connection.
pub(crate) struct Connection {
    pub(crate) inner: PgConnection,
    /// A unique name. Each query starts with it in a comment, which `pg_stat_activity` shows. A
    /// process ID would not do, since PgBouncer picks a backend for each transaction.
    pub(crate) tag: Arc<str>,
}

async fn run(connection: &mut Connection, sql: &str) -> Result<Vec<PgRow>, Error> {
    let sql = format!("/* tidegate {} */ {sql}", connection.tag);
    sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut connection.inner).await
}

/// Shows the tag on a new connection's backend.
pub(crate) async fn announce(connection: &mut Connection) -> Result<(), Error> {
    run(connection, "SELECT").await.map(drop)
}

/// Those of `tags` that still have a backend.
pub(crate) async fn find_backends(
    connection: &mut Connection,
    tags: &[String],
) -> Result<Vec<String>, Error> {
    let rows = run(connection, &select_backends("tag", tags)).await?;
    rows.iter().map(|row| row.try_get(0)).collect()
}

/// Tells the backends with these tags to exit, and does not wait for them.
pub(crate) async fn terminate_backends(
    connection: &mut Connection,
    tags: &[String],
) -> Result<(), Error> {
    run(connection, &select_backends("pg_terminate_backend(pid)", tags)).await.map(drop)
}

/// Only the role that logged in may see and end its backends, hence `ROLE NONE`.
///
/// Behind a pooler an idle backend is the pooler's, and may serve the app next. A pooler shows in
/// that the settings which sqlx sends at login did not reach the server as the client's.
fn select_backends(column: &str, tags: &[String]) -> String {
    let tags = array(tags.iter());
    format!(
        "SET LOCAL ROLE NONE;
         SELECT {column} FROM pg_stat_activity, split_part(query, ' ', 3) AS tag
         WHERE tag = ANY ({tags}::text[]) AND (state <> 'idle' OR EXISTS (
             SELECT FROM pg_settings WHERE name IN ('DateStyle', 'TimeZone') AND source = 'client'
         ))"
    )
}

pub(crate) async fn create_table(connection: &mut Connection) -> Result<(), Error> {
    run(connection, CREATE_TABLE).await.map(drop)
}

/// Begins a transaction and locks the rows, inserting those that are absent. Every process locks
/// in the order of IDs, so none can deadlock. The server ends a process that sits on its locks for
/// `longest_hold`.
pub(crate) async fn lock(
    connection: &mut Connection,
    mut ids: Vec<Id>,
    longest_wait: Duration,
    longest_hold: Duration,
) -> Result<Rows, Error> {
    ids.sort_unstable();
    ids.dedup();
    let ids = array(ids.into_iter().map(uuid));
    let [wait, hold] =
        [longest_wait, longest_hold].map(|span| span.as_millis().clamp(1, i32::MAX as u128));
    // `WHERE false` locks a row without writing a version of it. Versions pile up, and slow every
    // lookup, while any old snapshot is open.
    let sql = format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED;
         SET LOCAL lock_timeout = {wait};
         SET LOCAL idle_in_transaction_session_timeout = {hold};
         SET LOCAL bytea_output = hex;
         {UPSERT} SELECT unnest({ids}::uuid[]), 0, ''::bytea
         ON CONFLICT (id) DO UPDATE SET expires_at = 0 WHERE false;
         SELECT id, state FROM tidegate_counters WHERE id = ANY (ARRAY(SELECT unnest({ids}::uuid[])));
         SELECT {NOW}"
    );
    let mut rows = run(connection, &sql).await?;
    let now: i64 = rows.pop().ok_or(Error::RowNotFound)?.try_get(0)?;
    let states = rows.iter().map(|row| Ok((id_of(row)?, row.try_get(1)?)));
    Ok(Rows::new(states.collect::<Result<_, Error>>()?, now.unsigned_abs()))
}

/// Writes the changes and commits. Returns where the next sweep starts.
pub(crate) async fn commit(
    connection: &mut Connection,
    changes: &[Change],
    sweep: Option<Sweep>,
) -> Result<Id, Error> {
    let ids = array(changes.iter().map(|change| uuid(change.id)));
    let expiries = array(changes.iter().map(|change| change.expires_at));
    let states = array(changes.iter().map(|change| hex::encode(&change.state)));
    // The sweep waits for no lock, so it cannot deadlock either.
    let sweep = sweep.map_or_else(String::new, |Sweep { from, rows }| {
        format!(
            "WITH seen AS (
                 SELECT id, expires_at FROM tidegate_counters WHERE id >= '{from:032x}'
                 ORDER BY id LIMIT {rows}
             ), spent AS (
                 SELECT id FROM tidegate_counters
                 WHERE id = ANY (ARRAY(SELECT id FROM seen WHERE expires_at < (SELECT {NOW})))
                     AND expires_at < (SELECT {NOW})
                 FOR UPDATE SKIP LOCKED
             ), deleted AS (
                 DELETE FROM tidegate_counters WHERE id = ANY (ARRAY(SELECT id FROM spent))
             )
             SELECT id FROM seen ORDER BY id OFFSET {rows} - 1;"
        )
    });
    let sql = format!(
        "{UPSERT} SELECT unnest({ids}::uuid[]), unnest({expiries}::bigint[]),
             decode(unnest({states}::text[]), 'hex')
         ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at, state = excluded.state;
         {sweep} COMMIT"
    );
    run(connection, &sql).await?.first().map_or(Ok(0), id_of)
}

/// Ends a transaction that changed nothing, which waits for no disk.
pub(crate) async fn roll_back(connection: &mut Connection) -> Result<(), Error> {
    run(connection, "ROLLBACK").await.map(drop)
}

fn uuid(id: Id) -> String {
    format!("{id:032x}")
}

fn id_of(row: &PgRow) -> Result<Id, Error> {
    let digits = row.try_get_unchecked::<&str, _>(0)?.replace('-', "");
    Id::from_str_radix(&digits, 16).map_err(|error| Error::Decode(error.into()))
}

fn array(values: impl Iterator<Item = impl Display>) -> String {
    let quoted: Vec<_> = values.map(|value| format!("\"{value}\"")).collect();
    format!("'{{{}}}'", quoted.join(","))
}
