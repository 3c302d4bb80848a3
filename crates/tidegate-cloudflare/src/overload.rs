//! Telling an object that has too much to do from one that is down.
//!
//! An outage hands decisions to `on_store_error`, and a flood must not be able to cause one.

use std::{
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use tidegate_core::Digest;
use tidegate_store::lock;

/// Cloudflare's words for the load on one object, and for the load of a whole account.
const OVERLOAD_PHRASES: [&str; 3] =
    ["overloaded", "generating too much load", "too many concurrent storage operations"];

/// Whether the platform's error `message` reports overload.
pub(crate) fn is_overload(message: &str) -> bool {
    OVERLOAD_PHRASES.iter().any(|phrase| message.contains(phrase))
}

/// When objects last answered. An object that answers other calls while one waits is working
/// through a queue. Objects share slots, of which a busy one soon wins its own back.
pub(crate) struct LastAnswers(Box<[Mutex<LastAnswer>; 256]>);

type LastAnswer = Option<(Digest, Duration)>;

impl Default for LastAnswers {
    fn default() -> Self {
        Self(Box::new([const { Mutex::new(None) }; 256]))
    }
}

impl LastAnswers {
    pub(crate) fn note(&self, object: Digest, now: Duration) {
        *self.slot(object) = Some((object, now));
    }

    /// Whether `object` is known to have answered after `time`.
    pub(crate) fn since(&self, object: Digest, time: Duration) -> bool {
        self.slot(object).is_some_and(|(known, answered)| known == object && answered > time)
    }

    fn slot(&self, object: Digest) -> MutexGuard<'_, LastAnswer> {
        lock(&self.0[usize::from(object.0[0])])
    }
}
