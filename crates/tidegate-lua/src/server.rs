//! What a store has learned of its server: whether scripts may read its clock, and which it has.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use tidegate_core::Micros;
use tidegate_memory::TimeSource;

use crate::Script;

/// The script's whole reply when `TIME` fails. It has written nothing by then.
const NO_CLOCK: &str = "no clock";

/// One server, as its replies have shown it.
#[derive(Default)]
pub struct Server {
    denies_clock: AtomicBool,
    /// A bit for each script whose text has been sent.
    scripts_sent: AtomicU32,
}

impl Server {
    /// The first two words of the command that runs `script`. The first time they have its text,
    /// which saves a round trip. After `NOSCRIPT` the caller must send the text again.
    pub fn command(&self, script: &'static Script) -> [&'static str; 2] {
        let bit = 1 << script.number;
        match self.scripts_sent.fetch_or(bit, Relaxed) & bit {
            0 => script.eval(),
            _ => ["EVALSHA", &script.sha],
        }
    }

    /// This process's time, for [`Job::or_at`](crate::Job::or_at), once the server has denied its own.
    pub fn spare_time(&self) -> Option<Micros> {
        self.denies_clock.load(Relaxed).then(|| TimeSource::system().now())
    }

    /// Whether `reply` says that the run must be sent again with [`Server::spare_time`].
    pub fn asks_for_time(&self, reply: &str) -> bool {
        if reply == NO_CLOCK && !self.denies_clock.swap(true, Relaxed) {
            tracing::warn!(
                target: "tidegate",
                "the store denies TIME to scripts, so limits follow each process's own clock",
            );
        }
        reply == NO_CLOCK
    }
}
