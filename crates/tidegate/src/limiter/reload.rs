//! Changing a limiter's rules while it runs.

use std::{fmt, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::select};
use tidegate_core::{ConfigError, IntoDuration, micros, parse_window};
use tidegate_memory::{TimeSource, lock};

use super::{Limiter, inspect::Reload};
use crate::{
    rules::{Changes, Rules},
    runtime, telemetry,
};

/// A load that takes longer, and longer than the interval, has failed.
const LONGEST_LOAD: Duration = Duration::from_secs(30);

impl Limiter {
    /// Puts `rules` in force for this limiter, its clones and its layers, and says what changed.
    ///
    /// A request sees the old rules or the new, never a mix. What clients have used stays used,
    /// and their penalties stand, even under another window or algorithm.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tidegate::Error> {
    /// use tidegate::{Limiter, Rule, Rules};
    ///
    /// let api = |limit| Rules::builder().rule("api", Rule::new(limit, "1m")).build();
    /// let limiter = Limiter::new(api(100)?);
    /// limiter.query("api", "user-7").cost(8).limit().await?;
    ///
    /// assert_eq!(limiter.reload(api(10)?)?.changed, ["api"]);
    /// assert_eq!(limiter.peek("api", "user-7").await?.remaining(), 2);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `rules` lacks one that a layer or a status route names, or makes a pacing layer's rule a
    /// cap on requests in flight. Nothing changes then.
    pub fn reload(&self, rules: Rules) -> Result<Changes, ConfigError> {
        self.apply(rules).inspect_err(|error| self.reload_failed(error.to_string(), false))
    }

    fn apply(&self, rules: Rules) -> Result<Changes, ConfigError> {
        let old = self.0.swap(rules.0.clone())?;
        let changes = Changes::between(&old, &rules.0);
        telemetry::reloaded((!changes.is_empty()).then_some(&changes));
        // A loader that finds the same rules every few seconds would hide the last real change.
        let mut last = lock(&self.0.last_reload);
        if !changes.is_empty() || last.as_ref().is_none_or(|last| last.outcome.is_err()) {
            *last = Some(Reload { at: self.now(), outcome: Ok(changes.clone()) });
        }
        Ok(changes)
    }

    /// A loader's failure that `may_repeat` is logged only if it is not the last one again.
    fn reload_failed(&self, reason: String, may_repeat: bool) {
        let last = lock(&self.0.last_reload)
            .replace(Reload { at: self.now(), outcome: Err(reason.clone()) });
        let is_same = last.is_some_and(|last| last.outcome.is_err_and(|last| last == reason));
        telemetry::reload_failed(&reason, !(may_repeat && is_same));
    }

    /// [Reloads](Limiter::reload) what `load` returns, after each `interval`, until the limiter and
    /// its layers are dropped.
    ///
    /// A load that fails, panics or takes over 30 s (or the interval, if that is longer) keeps the
    /// rules as they are. It is logged once, until a load succeeds or fails in another way.
    ///
    /// ```no_run
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tidegate::Error> {
    /// use tidegate::{Limiter, Rules};
    ///
    /// let limiter = Limiter::new(Rules::from_file("rules.toml")?);
    /// limiter.reload_every("5s", || async { Rules::from_file("rules.toml") })?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The interval is not from 1 ms to 366 days, or there is no Tokio runtime to run the task. On
    /// WebAssembly, call [`Limiter::reload`] from a request.
    pub fn reload_every<Loading, E>(
        &self,
        interval: impl IntoDuration,
        mut load: impl FnMut() -> Loading + Send + 'static,
    ) -> Result<(), ConfigError>
    where
        Loading: Future<Output = Result<Rules, E>> + Send,
        E: fmt::Display,
    {
        let interval = Duration::from_micros(parse_window("reload_every", interval)?);
        if !runtime::can_spawn_here() {
            let reason =
                "it needs a Tokio runtime for its task; without one, call `reload` yourself";
            return Err(ConfigError::new("reload_every", reason));
        }
        let (weak, time) = (Arc::downgrade(&self.0), self.snapshot().backend.time.clone());
        let mut due_at = time.now() + micros(interval);
        runtime::spawn(async move {
            loop {
                pause(&time, interval, due_at).await;
                let Some(limiter) = weak.upgrade().map(Self) else { return };
                let loading = AssertUnwindSafe(async { load().await.map_err(|it| it.to_string()) });
                let loaded =
                    match runtime::within(interval.max(LONGEST_LOAD), loading.catch_unwind()).await
                    {
                        Some(loaded) => {
                            loaded.unwrap_or_else(|_| Err("the load panicked".to_owned()))
                        }
                        None => Err("the load timed out".to_owned()),
                    };
                if let Err(reason) =
                    loaded.and_then(|it| limiter.apply(it).map_err(|it| it.to_string()))
                {
                    limiter.reload_failed(reason, true);
                }
                due_at = time.now() + micros(interval);
            }
        });
        Ok(())
    }
}

/// Sleeps for `interval` on the runtime's timer, or until a test's clock is moved to `due_at`.
async fn pause(time: &TimeSource, interval: Duration, due_at: u64) {
    let timer = std::pin::pin!(runtime::sleep(interval));
    match time.supplied_now() {
        Some(_) => drop(select(timer, time.sleep_until(due_at)).await),
        None => timer.await,
    }
}
