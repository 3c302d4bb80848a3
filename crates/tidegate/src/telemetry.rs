//! `tracing` events and `metrics`. A client's key is never a field or a label.

use std::fmt::Display;

use tidegate_memory::Table;

use crate::runtime::Instant;

/// What became of a request under one rule.
#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    Allowed,
    Refused,
    ShadowRefused,
    /// A 503.
    Unavailable,
}

/// The label of each [`Verdict`].
const OUTCOMES: [&str; 4] = ["allowed", "refused", "shadow_refused", "unavailable"];

pub(crate) fn unknown_plan(rule: &str, plan: &str) {
    let plan = format!("{plan:.64}");
    tracing::warn!(target: "tidegate", rule, plan, "the rule has no such plan, so its own limit applies");
}

pub(crate) fn reloaded(changes: Option<&impl Display>) {
    if let Some(changes) = changes {
        tracing::info!(target: "tidegate", changes = changes.to_string(), "the rules were reloaded");
    }
    count_reload(if changes.is_some() { "changed" } else { "unchanged" });
}

pub(crate) fn reload_failed(error: &impl Display, is_news: bool) {
    if is_news {
        let error = error.to_string();
        tracing::error!(target: "tidegate", error, "a reload failed, so the rules stay as they were");
    }
    count_reload("failed");
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
fn count_reload(outcome: &'static str) {
    #[cfg(feature = "metrics")]
    metrics::counter!("tidegate_reloads_total", "outcome" => outcome).increment(1);
}

/// One rule's instruments, which take no room until it is used.
#[derive(Default)]
pub(crate) struct RuleTelemetry {
    #[cfg(feature = "metrics")]
    meters: std::sync::LazyLock<Box<meters::RuleMeters>>,
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
impl RuleTelemetry {
    #[inline(always)]
    pub(crate) fn decided(&self, rule: &str, verdict: Verdict, degraded: bool, table: &Table) {
        match verdict {
            Verdict::Allowed => tracing::trace!(target: "tidegate", rule, degraded, "allowed"),
            Verdict::Refused => tracing::debug!(target: "tidegate", rule, degraded, "refused"),
            Verdict::ShadowRefused => {
                tracing::info!(target: "tidegate", rule, degraded, "a shadow rule would have refused");
            }
            Verdict::Unavailable => tracing::debug!(target: "tidegate", rule, "could not decide"),
        }
        #[cfg(feature = "metrics")]
        self.meters.record(rule, verdict, degraded, table);
    }

    /// Notes a decision under an override, which has been counted like any other.
    #[inline]
    pub(crate) fn overridden(&self, rule: &str, verdict: Verdict) {
        let outcome = OUTCOMES[verdict as usize];
        tracing::debug!(target: "tidegate", rule, outcome, "decided under an override");
        #[cfg(feature = "metrics")]
        self.meters.record_override(rule, verdict);
    }
}

/// Counts a refusal whose key is an address that may be a proxy's.
#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) fn count_proxy_refusal(rule: &str) {
    #[cfg(feature = "metrics")]
    metrics::counter!("tidegate_proxy_refusals_total", "rule" => rule.to_owned()).increment(1);
}

/// Moves the gauge, which is the sum of all limiters' backlogs.
#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) fn backlog_grew(counters: f64) {
    #[cfg(feature = "metrics")]
    if counters != 0.0 {
        metrics::gauge!("tidegate_backlog_counters").increment(counters);
    }
}

pub(crate) fn backlog_gave_up(counters: usize, is_news: bool) {
    if is_news {
        tracing::error!(
            target: "tidegate",
            counters,
            "the backlog is full and gave up the counters with least in them; this is logged once a minute",
        );
    }
    count_given_up(counters);
}

pub(crate) fn backlog_dropped(counters: usize) {
    tracing::warn!(target: "tidegate", counters, "a limiter was dropped with a backlog; see `flush`");
    count_given_up(counters);
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
fn count_given_up(counters: usize) {
    #[cfg(feature = "metrics")]
    metrics::counter!("tidegate_backlog_given_up_total").increment(counters as u64);
}

pub(crate) fn count_unanswered() {
    #[cfg(feature = "metrics")]
    metrics::counter!("tidegate_store_unanswered_total").increment(1);
}

/// The instruments of a remote store.
#[derive(Default)]
pub(crate) struct StoreTelemetry {
    #[cfg(feature = "metrics")]
    latency: std::sync::OnceLock<metrics::Histogram>,
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
impl StoreTelemetry {
    #[inline]
    pub(crate) fn start(&self) -> Option<Instant> {
        cfg!(feature = "metrics").then(Instant::now)
    }

    #[inline]
    pub(crate) fn called(&self, started: Option<Instant>, failed: bool) {
        #[cfg(feature = "metrics")]
        if let Some(started) = started {
            let register = || {
                metrics::gauge!("tidegate_breaker_open").increment(0);
                metrics::gauge!("tidegate_backlog_counters").increment(0);
                metrics::histogram!("tidegate_store_seconds")
            };
            self.latency.get_or_init(register).record(started.elapsed());
            if failed {
                metrics::counter!("tidegate_store_errors_total").increment(1);
            }
        }
    }

    pub(crate) fn breaker_moved(&self, is_open: bool) {
        #[cfg(feature = "metrics")]
        metrics::gauge!("tidegate_breaker_open").set(u8::from(is_open));
    }
}

/// Instruments are registered at first use, so the recorder may be installed after the limiter
/// is built.
#[cfg(feature = "metrics")]
mod meters {
    use std::sync::OnceLock;

    use metrics::{Counter, Gauge, counter, gauge};

    use super::{OUTCOMES, Table, Verdict};

    #[derive(Default)]
    pub(super) struct RuleMeters {
        decisions: [[OnceLock<Counter>; 2]; OUTCOMES.len()],
        overridden: [OnceLock<Counter>; OUTCOMES.len()],
        table: OnceLock<(Gauge, Counter)>,
    }

    impl RuleMeters {
        pub(super) fn record_override(&self, rule: &str, verdict: Verdict) {
            let labels =
                || [("rule", rule.to_owned()), ("outcome", OUTCOMES[verdict as usize].into())];
            let register = || counter!("tidegate_override_decisions_total", &labels());
            self.overridden[verdict as usize].get_or_init(register).increment(1);
        }

        #[inline]
        pub(super) fn record(&self, rule: &str, verdict: Verdict, degraded: bool, table: &Table) {
            let decisions =
                self.decisions[verdict as usize][usize::from(degraded)].get_or_init(|| {
                    counter!(
                        "tidegate_decisions_total",
                        "rule" => rule.to_owned(),
                        "outcome" => OUTCOMES[verdict as usize],
                        "degraded" => degraded.to_string(),
                    )
                });
            decisions.increment(1);
            let (keys, evictions) = self.table.get_or_init(|| {
                let labels = [("rule", rule.to_owned())];
                (
                    gauge!("tidegate_table_keys", &labels),
                    counter!("tidegate_evictions_total", &labels),
                )
            });
            keys.set(table.key_count() as f64);
            evictions.absolute(table.evictions());
        }
    }
}
