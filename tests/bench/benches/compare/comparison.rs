//! The rows that docs/benchmarks.md and the README quote.

use std::{fs, io, path::Path};

use crate::report::{Measured, figure};

/// A label for the reader, and the row's work, peer and unit.
type Quoted = (&'static str, [&'static str; 3]);

const TOWER_GOVERNOR: &str = "tower_governor, 2 headers";
const UNEQUAL_WINDOWS: &str = "sliding-window: 256 callers, 100000 keys with unequal counts";

const QUOTED: &[Quoted] = &[
    ("Added to a request", ["sliding-window: added to a request, 3 headers", TOWER_GOVERNOR, "ns"]),
    (
        "Added under a limit of 20",
        ["a limit of 20, on the sliding log: added to a request", TOWER_GOVERNOR, "ns"],
    ),
    (
        "Added with no headers",
        ["sliding-window: added to a request, no headers", "tower_governor, no headers", "ns"],
    ),
    (
        "Added under three rules",
        ["sliding-window: added to a request, three rules", "three tower_governor layers", "ns"],
    ),
    ("A refused request", ["sliding-window: a whole refused request", "tower_governor", "ns"]),
    ("Requests over a socket", ["the default layer", TOWER_GOVERNOR, "/s"]),
    ("`Limiter::check`, 8-byte keys", ["`Limiter::check`, keys of 8 bytes", "governor", "ns"]),
    ("`Limiter::check`, 30-byte keys", ["`Limiter::check`, keys of 30 bytes", "governor", "ns"]),
    ("`KeyedLimiter`, 10,000 keys", ["sliding-window: 10000 addresses", "governor", "ns"]),
    ("`KeyedLimiter`, a million keys", ["sliding-window: 1000000 addresses", "governor", "ns"]),
    ("`KeyedLimiter`, sliding log", ["sliding-log: 10000 addresses, half full", "governor", "ns"]),
    ("`GlobalLimiter`", ["sliding-window: global, 1 thread(s)", "governor", "ns"]),
    (
        "Heap a key, 10,000 keys",
        ["sliding-window: heap for each of 10000 addresses", "governor", "B"],
    ),
    (
        "Heap a key, 900,000 keys",
        ["sliding-window: heap for each of 900000 addresses", "governor", "B"],
    ),
    (
        "Heap a log of 10 hits",
        ["sliding-log, 10 of 10 hits: heap for each of 900000 addresses", "governor", "B"],
    ),
    ("Redis, 256 callers", [UNEQUAL_WINDOWS, "throttle-kit", "/s"]),
    ("Redis, server time a decision", [UNEQUAL_WINDOWS, "throttle-kit", "µs of Redis CPU"]),
    ("Redis, memory", [UNEQUAL_WINDOWS, "throttle-kit", "B a key"]),
    ("Redis, one caller", ["sliding-window: one caller", "throttle-kit", "/s"]),
    (
        "Redis, a refused flood",
        ["sliding-window: 256 callers, one key, refusing", "throttle-kit", "/s"],
    ),
    ("Redis Cluster", ["a Cluster of three", "throttle-kit on one node", "µs of Redis CPU"]),
    ("Redis 5 ms away", ["1000/s at 5 ms", "throttle-kit", "ms p50"]),
    ("Postgres, 256 callers", ["256 callers, 100000 keys", "one upsert a call", "/s"]),
    ("Postgres, one caller", ["one caller", "one upsert a call", "/s"]),
    ("Upstash REST, 64 callers", ["sliding-window: REST, 64 callers", "@upstash/ratelimit", "/s"]),
    (
        "Upstash REST, cost a decision",
        ["sliding-window: REST, 64 callers", "@upstash/ratelimit", "billed commands"],
    ),
];

pub(crate) fn quotes(work: &str) -> bool {
    QUOTED.iter().any(|(_, [quoted, ..])| *quoted == work)
}

/// Each quoted row of a run, with its label.
pub(crate) fn rows(measured: &[Measured]) -> Vec<(&'static str, &Measured)> {
    let find = |&(label, name): &Quoted| {
        let row = measured.iter().find(|row| [&row.work, &row.peer, &row.unit] == name);
        (label, row.unwrap_or_else(|| panic!("the comparison needs the row {name:?}")))
    };
    QUOTED.iter().map(find).collect()
}

/// Replaces each table row of `page` that starts with one of the labels.
pub(crate) fn update(page: &Path, rows: &[(&str, &Measured)]) -> io::Result<()> {
    let mut text = String::new();
    for line in fs::read_to_string(page)?.lines() {
        let measured = rows.iter().find(|(label, _)| line.starts_with(&format!("| {label} |")));
        let new_line = measured.map(|(label, row)| {
            let (ours, theirs) = (figure(row.ours, &row.unit), figure(row.theirs, &row.unit));
            format!("| {label} | {ours} | {} | {theirs} | {:.2}× |", row.peer, row.ratio())
        });
        text.extend([new_line.as_deref().unwrap_or(line), "\n"]);
    }
    fs::write(page, text)
}
