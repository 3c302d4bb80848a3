//! How long the script takes, so that no batch holds the server for long.

use std::time::Duration;

use tidegate_core::Op;

use crate::Job;

/// An item costs at least this, so a batch within [`Job::BATCH_WORK`] fits the script's indexes.
const ITEM_NANOS: u64 = 4_000;
/// For each entry of a log that is rewritten. A settlement copies the log more often than a charge.
const CHARGED_ENTRY_NANOS: u64 = 60;
const SETTLED_ENTRY_NANOS: u64 = 125;

impl Job {
    /// The most [work](Job::work) for one batch.
    pub const BATCH_WORK: Duration = Duration::from_millis(4);

    /// Roughly the longest that the job keeps the server busy. A log is taken to be full and due for
    /// a rewrite, since other processes may have filled it and some users may only rewrite it.
    pub fn work(&self) -> Duration {
        let entry_nanos =
            if self.op == Op::Charge { CHARGED_ENTRY_NANOS } else { SETTLED_ENTRY_NANOS };
        let nanos = self.items.iter().map(|(_, ask)| match ask.quota.algorithm().keeps_log() {
            true => ITEM_NANOS + entry_nanos * u64::from(ask.quota.limit()),
            false => ITEM_NANOS,
        });
        Duration::from_nanos(nanos.sum())
    }
}
