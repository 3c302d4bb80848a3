//! The hook that sees each refusal.

use std::{fmt, net::IpAddr};

use http::request::Parts;
use tidegate_core::Key;

use super::{builder::LimiterBuilder, decision::Decision};

pub(super) type RefusalHook = Box<dyn Fn(&Refusal<'_>) + Send + Sync>;

/// What an [`on_refusal`](LimiterBuilder::on_refusal) hook is told.
#[derive(Clone, Copy)]
pub struct Refusal<'a> {
    pub(super) decision: &'a Decision,
    pub(super) key: &'a Key,
    pub(super) request: Option<&'a Parts>,
    pub(super) client: Option<IpAddr>,
}

impl<'a> Refusal<'a> {
    /// The decision of the rule that refused. If several did, it is the one with the longest wait.
    pub fn decision(&self) -> &'a Decision {
        self.decision
    }

    /// The key that was refused, which [`Limiter::reset`](crate::Limiter::reset) takes.
    pub fn key(&self) -> &'a Key {
        self.key
    }

    /// The request, if a layer or a guard refused it.
    pub fn request(&self) -> Option<&'a Parts> {
        self.request
    }

    /// The address of that request's client, through trusted proxies.
    pub fn client(&self) -> Option<IpAddr> {
        self.client
    }
}

/// It shows neither the request nor the client.
impl fmt::Debug for Refusal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refusal").field("decision", self.decision).finish_non_exhaustive()
    }
}

impl LimiterBuilder {
    /// Calls `hook` once for each request that a rule refuses, in a layer, a guard or a direct call.
    /// It also sees what a shadow rule would have refused; see [`Decision::is_shadow_refusal`].
    /// Peeks, waits that go on and store failures are no refusals.
    ///
    /// The hook runs on the request's path, as often as a flood asks, so it must be quick.
    ///
    /// ```
    /// # use tidegate::{Limiter, Rule, Rules};
    /// # let rules = Rules::builder().rule("api", Rule::new(100, "1m")).build()?;
    /// let limiter = Limiter::builder(rules)
    ///     .on_refusal(|refusal| eprintln!("{} refused {:?}", refusal.decision().rule(), refusal.client()))
    ///     .build();
    /// # Ok::<(), tidegate::ConfigError>(())
    /// ```
    pub fn on_refusal(mut self, hook: impl Fn(&Refusal<'_>) + Send + Sync + 'static) -> Self {
        self.on_refusal = Some(Box::new(hook));
        self
    }
}
