//! The result of a check under a named rule.

use std::{
    cmp::Reverse,
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::HeaderMap;
use serde::{Serialize, Serializer, ser::SerializeStruct};
use tidegate_core::{Micros, Outcome, Quota};

use crate::limiter::{PolicyHandle, Source};

/// Whether a request passed, and where its key now stands under the tightest rule.
///
/// It serializes as `{allowed, limit, remaining, reset, retryAfter}`, with `reset` in epoch
/// milliseconds and `retryAfter` in seconds or null, both rounded up.
#[derive(Clone)]
pub struct Decision {
    pub(crate) policy: Arc<PolicyHandle>,
    pub(crate) quota: Quota,
    pub(crate) outcome: Outcome,
    pub(crate) source: Source,
}

/// A wait as `Retry-After` gives it.
pub(crate) fn whole_seconds(wait: Micros) -> u64 {
    wait.div_ceil(1_000_000).max(1)
}

impl Decision {
    /// Whether the request passed. Under a shadow rule it always does.
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.outcome.is_allowed() || self.policy.shadow
    }

    /// The rule's name.
    pub fn rule(&self) -> &str {
        &self.policy.name
    }

    /// The capacity: the most that can be spent at once.
    pub fn limit(&self) -> u32 {
        self.outcome.limit()
    }

    /// What is left of the capacity, rounded down.
    pub fn remaining(&self) -> u32 {
        self.outcome.remaining()
    }

    /// See [`Outcome::reset`].
    pub fn reset(&self) -> SystemTime {
        self.outcome.reset()
    }

    /// For a refusal, the least wait after which the same request passes.
    pub fn retry_after(&self) -> Option<Duration> {
        self.outcome.retry_after().filter(|_| !self.policy.shadow)
    }

    /// Whether the rule is a shadow that would have refused the request.
    pub fn is_shadow_refusal(&self) -> bool {
        self.policy.shadow && !self.outcome.is_allowed()
    }

    /// Whether the store had failed, so that the rule's `on_store_error` decided.
    pub fn is_degraded(&self) -> bool {
        self.source.is_degraded()
    }

    /// The headers that the layer would send, in the rules' header styles. A shadow rule has
    /// none, and neither has a request that `on_store_error = "allow"` let through uncounted.
    pub fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        crate::http::write_headers(self, &self.policy.style, &mut headers);
        if !self.is_allowed() {
            crate::http::write_retry_headers(Some(self.outcome.wait_micros()), &mut headers);
        }
        headers
    }

    #[inline]
    pub(crate) fn has_headers(&self) -> bool {
        !self.policy.shadow && self.source != Source::Uncounted
    }

    /// Of two decisions, the one to report: the longer wait, or else the less left.
    #[inline]
    pub(crate) fn tighter(self, other: Self) -> Self {
        let rank = |decision: &Self| {
            let Self { outcome, .. } = decision;
            let left = Reverse(outcome.remaining());
            let wait = (!decision.is_allowed()).then(|| outcome.wait_micros());
            (wait, decision.has_headers(), left, outcome.reset_micros())
        };
        if rank(&other) > rank(&self) { other } else { self }
    }
}

impl Serialize for Decision {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let retry_after = (!self.is_allowed()).then(|| whole_seconds(self.outcome.wait_micros()));
        let mut fields = serializer.serialize_struct("Decision", 5)?;
        fields.serialize_field("allowed", &self.is_allowed())?;
        fields.serialize_field("limit", &self.limit())?;
        fields.serialize_field("remaining", &self.remaining())?;
        fields.serialize_field("reset", &self.outcome.reset_micros().div_ceil(1_000))?;
        fields.serialize_field("retryAfter", &retry_after)?;
        fields.end()
    }
}

impl fmt::Debug for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decision")
            .field("rule", &self.rule())
            .field("allowed", &self.is_allowed())
            .field("limit", &self.limit())
            .field("remaining", &self.remaining())
            .field("reset", &self.reset())
            .field("retry_after", &self.retry_after())
            .field("degraded", &self.is_degraded())
            .finish()
    }
}
