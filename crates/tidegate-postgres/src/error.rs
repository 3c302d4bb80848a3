//! Postgres's errors in the store's terms, each with its remedy.

use std::io::ErrorKind;

use sqlx::{
    Error,
    postgres::{PgDatabaseError, PgSeverity},
};
use tidegate_core::{StoreError, StoreErrorKind};

pub(crate) const UNDEFINED_TABLE: &str = "42P01";
pub(crate) const LOCK_TIMEOUT: &str = "55P03";
pub(crate) const INSUFFICIENT_PRIVILEGE: &str = "42501";
const IDLE_IN_TRANSACTION_TIMEOUT: &str = "25P03";
/// PgBouncer gives this code to every error of its own.
const PROTOCOL_VIOLATION: &str = "08P01";

/// The error's SQLSTATE, or nothing if it did not come from the server.
pub(crate) fn code(error: &Error) -> String {
    error.as_database_error().and_then(|error| error.code()).unwrap_or_default().into()
}

/// A wait for `what` that was given up before any commit was sent.
pub(crate) fn timed_out(what: &str) -> StoreError {
    let message = format!("Postgres: timed out waiting for {what}");
    StoreError::new(StoreErrorKind::Timeout, message).unsent()
}

/// The failure of a commit that was sent. It may stand unless the server itself refused it: a
/// fatal error, or one from PgBouncer, can come after the commit.
pub(crate) fn describe_commit(error: Error) -> StoreError {
    let from_server = error.as_database_error().and_then(|error| error.try_downcast_ref());
    let was_refused = from_server.is_some_and(|error: &PgDatabaseError| match error.code() {
        IDLE_IN_TRANSACTION_TIMEOUT => true,
        PROTOCOL_VIOLATION => false,
        _ => error.severity() == PgSeverity::Error,
    });
    if was_refused { describe(error) } else { describe(error).unanswered() }
}

/// A failure that left nothing committed.
pub(crate) fn describe(error: Error) -> StoreError {
    use StoreErrorKind::{Config, Denied, Timeout, Unavailable};
    let says = |words| error.to_string().contains(words);
    let (kind, remedy) = match (&*code(&error), &error) {
        ("28P01" | "28000", _) => (Denied, "check the user, the password and pg_hba.conf"),
        (PROTOCOL_VIOLATION, _) if says("authentication failed") || says("no such user") => {
            (Denied, "check the user, the password and PgBouncer's auth_file")
        }
        (PROTOCOL_VIOLATION, _) if says("no such database") => {
            (Config, "name a database that PgBouncer lists")
        }
        (INSUFFICIENT_PRIVILEGE, _) => (
            Denied,
            "grant the role SELECT, INSERT, UPDATE and DELETE on tidegate_counters, and CREATE on \
             its schema until that table exists",
        ),
        ("25006", _) => (Unavailable, "the server is read-only; connect to the primary"),
        ("3D000" | "3F000", _) => (Config, "create the database or schema, or name another"),
        ("53300", _) => (Unavailable, "raise max_connections, or connect through PgBouncer"),
        (LOCK_TIMEOUT, _) => (Timeout, "another session holds a lock on tidegate_counters"),
        // This is how rustls reports a failed handshake.
        (_, Error::Io(io)) if io.kind() == ErrorKind::InvalidData && says("certificate") => (
            Config,
            "the server's certificate must be current, name the URL's host, and be signed by a CA \
             that `sslrootcert` names or the system trusts",
        ),
        (_, Error::Io(io)) if io.kind() == ErrorKind::NotFound => {
            (Config, "check the paths of `sslrootcert`, `sslcert`, `sslkey` and any socket")
        }
        (_, Error::Tls(_)) => (
            Config,
            "check the sslmode; TLS needs tidegate's feature `tls-aws-lc-rs` or `tls-ring`",
        ),
        _ => (Unavailable, "check that the server runs, and the URL"),
    };
    StoreError::new(kind, format!("Postgres: {error}; {remedy}")).caused_by(error).unsent()
}
