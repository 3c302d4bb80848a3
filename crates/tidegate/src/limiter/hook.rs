//! The hook that sees each decision and correction.

use std::{fmt, net::IpAddr, sync::Arc, time::SystemTime};

use http::request::Parts;
use tidegate_core::{Key, system_time};

use super::{
    Limiter, admission::Asker, builder::LimiterBuilder, decision::Decision, snapshot::Snapshot,
};
use crate::{
    charge::{Demand, Source},
    standing::Standing,
};

pub(super) type Hook = Arc<dyn Fn(&Event<'_>) + Send + Sync>;

/// One decision or correction under one rule; see [`Limiter::observe`].
#[derive(Clone, Copy)]
pub struct Event<'a> {
    pub(super) kind: EventKind,
    pub(super) snapshot: &'a Arc<Snapshot>,
    pub(super) demand: &'a Demand,
    pub(super) asker: Asker<'a>,
    /// Of the rules that refused one request, whether this has the longest wait.
    pub(super) is_tightest: bool,
}

/// What happened in an [`Event`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// The cost was charged.
    Allowed,
    /// This rule refused the cost.
    Refused,
    /// This shadow rule would have refused the cost.
    ShadowRefused,
    /// An earlier charge was corrected to the cost, which is 0 for a refund.
    Settled {
        /// What had been charged.
        charged: u32,
    },
    /// Up to the cost was taken off what the key had in use.
    Credited,
    /// The key was forgotten.
    Reset,
}

impl<'a> Event<'a> {
    /// What happened.
    pub fn kind(&self) -> EventKind {
        self.kind
    }

    /// The rule's name.
    pub fn rule(&self) -> &'a str {
        &self.snapshot.policy(self.demand.charge.rule).name
    }

    /// The key, which a direct call takes. [`Key::parts`] shows it.
    pub fn key(&self) -> &'a Key {
        &self.demand.key
    }

    /// Whether text in the key may be a secret; see
    /// [`RuleInfo::has_secret_keys`](crate::RuleInfo::has_secret_keys).
    pub fn is_key_secret(&self) -> bool {
        self.snapshot.policy(self.demand.charge.rule).has_secret_keys()
    }

    /// The cost; see [`EventKind`].
    pub fn cost(&self) -> u32 {
        self.demand.charge.ask.cost
    }

    /// [`Decision::used`], without the work of a whole decision.
    #[inline]
    pub fn used(&self) -> u64 {
        self.demand.charge.reading.used(&self.demand.charge.ask.quota)
    }

    /// Where the key stands afterwards.
    #[inline]
    pub fn decision(&self) -> Decision {
        Decision::of(self.snapshot, Standing::of(&self.demand.charge))
    }

    /// When it happened, on the clock of [`Limiter::now`].
    #[inline]
    pub fn time(&self) -> SystemTime {
        // A charge in memory has just read that clock. A store has a clock of its own.
        let now = match (self.kind, self.demand.charge.source) {
            (EventKind::Allowed, Source::Memory) => self.demand.charge.reading.now,
            _ => self.snapshot.backend.time.now(),
        };
        system_time(now)
    }

    /// The request, if a layer or a guard decided it.
    pub fn request(&self) -> Option<&'a Parts> {
        self.asker.request
    }

    /// The address of that request's client, through trusted proxies.
    pub fn client(&self) -> Option<IpAddr> {
        self.asker.client.copied()
    }
}

/// It shows neither the key nor the request.
impl fmt::Debug for Event<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("kind", &self.kind)
            .field("rule", &self.rule())
            .finish_non_exhaustive()
    }
}

impl Limiter {
    /// Calls `hook` from now on for each rule that charges or refuses a request, in a layer, a guard
    /// or a direct call, and for each settlement, refund, credit and reset. Peeks, exempt requests,
    /// waits that go on and store failures are no events.
    ///
    /// The hook runs on the request's path, so it must be quick. It stays for the limiter's life,
    /// and should not own a clone of it.
    ///
    /// ```
    /// # use tidegate::{EventKind, Limiter, Rule, Rules};
    /// # let limiter = Limiter::new(Rules::builder().rule("api", Rule::new(100, "1m")).build()?);
    /// limiter.observe(|event| {
    ///     if event.kind() == EventKind::Allowed {
    ///         println!("{}: {} used", event.rule(), event.decision().used());
    ///     }
    /// });
    /// # Ok::<(), tidegate::ConfigError>(())
    /// ```
    pub fn observe(&self, hook: impl Fn(&Event<'_>) + Send + Sync + 'static) {
        self.0.add_hook(Arc::new(hook));
    }
}

/// What an [`on_refusal`](LimiterBuilder::on_refusal) hook is told.
#[derive(Clone, Copy, Debug)]
pub struct Refusal<'a> {
    event: &'a Event<'a>,
    decision: &'a Decision,
}

impl<'a> Refusal<'a> {
    /// The decision of the rule that refused. If several did, it is the one with the longest wait.
    pub fn decision(&self) -> &'a Decision {
        self.decision
    }

    /// The key that was refused, which [`Limiter::reset`](crate::Limiter::reset) takes.
    pub fn key(&self) -> &'a Key {
        self.event.key()
    }

    /// The request, if a layer or a guard refused it.
    pub fn request(&self) -> Option<&'a Parts> {
        self.event.request()
    }

    /// The address of that request's client, through trusted proxies.
    pub fn client(&self) -> Option<IpAddr> {
        self.event.client()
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
        self.on_refusal = Some(Arc::new(move |event| {
            if event.kind == EventKind::ShadowRefused
                || (event.kind == EventKind::Refused && event.is_tightest)
            {
                hook(&Refusal { event, decision: &event.decision() });
            }
        }));
        self
    }
}
