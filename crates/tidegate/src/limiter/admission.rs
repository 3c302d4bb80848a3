//! The one operation behind every way of asking: decide a request's demands together.

use std::{net::IpAddr, sync::Arc};

use http::request::Parts;
use tidegate_core::{ConfigError, Op};

use super::{
    decision::Decision,
    error::Error,
    hook::{Event, EventKind},
    permit::Permit,
    receipt::Receipt,
    snapshot::Snapshot,
    waiting,
};
use crate::{
    active_rule::run_in_memory,
    charge::{Charge, Demand, Demands, Failure, Source, by_rule},
    runtime,
    standing::Standing,
    telemetry::Verdict,
};

/// Who is asking, for the hook. The default is a direct call, which has no request.
#[derive(Clone, Copy, Default)]
pub(crate) struct Asker<'a> {
    pub(crate) request: Option<&'a Parts>,
    pub(crate) client: Option<&'a IpAddr>,
}

/// An admission that is on its way to the store and back.
pub(super) type Asking = runtime::Undoable<(Admission, Result<(), Failure>)>;

/// The demands of one request, which pass or fail together, and the snapshot that they belong to.
#[derive(Clone)]
pub(crate) struct Admission {
    pub(crate) snapshot: Arc<Snapshot>,
    pub(crate) demands: Demands,
}

impl Admission {
    #[inline]
    pub(crate) fn new(snapshot: Arc<Snapshot>) -> Self {
        Self { snapshot, demands: Demands::new() }
    }

    #[inline]
    pub(crate) fn charges(&self) -> impl Iterator<Item = &Charge> + Clone {
        self.demands.iter().map(|demand| &demand.charge)
    }

    /// Whether the request passes, once it is decided.
    #[inline]
    pub(crate) fn admits(&self) -> bool {
        self.charges().all(Charge::admits)
    }

    /// Whether there is no store to wait for.
    #[inline]
    pub(crate) fn is_local(&self, op: Op) -> bool {
        self.snapshot.backend.remote.is_none() || !self.charges().any(|it| it.needs_counter(op))
    }

    /// Fails if a demand is for permits, which a call that returns none would free at once.
    #[inline]
    pub(super) fn refuse_permits(&self) -> Result<(), Error> {
        let Some(charge) = self.charges().find(|charge| charge.quota.is_in_flight()) else {
            return Ok(());
        };
        let reason = "this call has no permit to return; use `hold`, a guard or a layer";
        Err(ConfigError::new("in_flight", reason)
            .in_rule(&self.snapshot.policy(charge.rule).name)
            .into())
    }

    /// What to run on the counters in place of `op`. A request that can never pass charges nothing:
    /// a limit of 0 refuses it unread, and after too high a cost its counters are read for the headers.
    #[inline]
    fn screen(&self, op: Op) -> Option<Op> {
        let mut hopeless =
            self.charges().filter(|it| it.is_hopeless() && !it.ask.shadow).peekable();
        match op == Op::Charge && hopeless.peek().is_some() {
            true => hopeless.all(|charge| !charge.is_closed()).then_some(Op::Peek),
            false => Some(op),
        }
    }

    /// Runs `op` on the counters, if they [are local](Admission::is_local).
    #[inline(always)]
    pub(super) fn decide_now(&mut self, op: Op) -> Result<(), Failure> {
        let Some(op) = self.screen(op) else { return Ok(()) };
        let Snapshot { rules, backend, .. } = &*self.snapshot;
        run_in_memory(&op, rules, &mut self.demands, &backend.time)
    }

    /// What the store must run for `op`, unless there is no need to ask it.
    #[inline]
    pub(super) fn for_store(&self, op: Op) -> Option<Op> {
        if self.is_local(op) { None } else { self.screen(op) }
    }

    /// Runs `op` on the counters, wherever they are.
    pub(crate) async fn decide(&mut self, op: Op) -> Result<(), Failure> {
        let Some(op) = self.for_store(op) else { return self.decide_now(op) };
        let (answered, decided) = self.clone().ask_store(op).await;
        decided.map(|()| self.demands = answered.demands)
    }

    /// If the caller leaves while the store is answering, a charge is given back. The work is boxed,
    /// so that the futures of calls in memory stay small.
    pub(super) fn ask_store(mut self, op: Op) -> Asking {
        let asking = Box::pin(async move {
            let Snapshot { rules, backend, .. } = &*self.snapshot;
            let remote = backend.remote.as_ref().expect("the counters are not local");
            let decided = remote.run(op, rules, &mut self.demands).await;
            (self, decided)
        });
        runtime::or_if_abandoned(asking, if op == Op::Charge { Self::give_back } else { drop })
    }

    /// Undoes the charge of a request whose caller has left.
    fn give_back((own, decided): (Self, Result<(), Failure>)) {
        if decided.is_ok() && own.admits() {
            drop(Permit::granted(&own.snapshot, &own.demands));
            own.receipts().for_each(|mut receipt| receipt.settle_on_drop(0));
        }
    }

    /// Reports what was decided for a direct call, and gives the tightest decision.
    pub(crate) fn conclude(&self, op: Op, decided: Result<(), Failure>) -> Result<Decision, Error> {
        self.report(op, decided, Asker::default())?;
        Ok(self.decision())
    }

    /// Charges, and gives the permits that were taken. A refusal is the `Err`.
    pub(crate) async fn admit(&mut self, asker: Asker<'_>) -> Result<Permit, Error> {
        let decided = match self.may_queue() {
            true => Box::pin(waiting::queue(self)).await,
            false => self.decide(Op::Charge).await,
        };
        self.permit(decided, asker)
    }

    /// [`Admission::admit`], unless the request may have to wait for the store or in a queue.
    #[inline(always)]
    pub(crate) fn admit_now(&mut self, asker: Asker<'_>) -> Option<Result<Permit, Error>> {
        if !self.is_local(Op::Charge) || self.may_queue() {
            return None;
        }
        let decided = self.decide_now(Op::Charge);
        Some(self.permit(decided, asker))
    }

    #[inline]
    fn may_queue(&self) -> bool {
        self.charges().any(|it| it.takes_permits() && self.snapshot.policy(it.rule).queue.is_some())
    }

    #[inline(always)]
    fn permit(&self, decided: Result<(), Failure>, asker: Asker<'_>) -> Result<Permit, Error> {
        match self.report(Op::Charge, decided, asker)? {
            true if self.charges().any(Charge::takes_permits) => {
                Ok(Permit::granted(&self.snapshot, &self.demands))
            }
            true => Ok(Permit::default()),
            false => Err(Error::limited(self.decision())),
        }
    }

    /// Counts and logs what was decided, and says whether the request is admitted.
    #[inline(always)]
    pub(super) fn report(
        &self,
        op: Op,
        decided: Result<(), Failure>,
        asker: Asker<'_>,
    ) -> Result<bool, Error> {
        if decided.is_err() || self.snapshot.is_observed || !self.charges().all(Charge::has_room) {
            return self.report_each(op, decided, asker);
        }
        for charge in self.charges().filter(|charge| op == Op::Charge && !charge.is_former) {
            self.snapshot.count(charge, Verdict::Allowed);
        }
        Ok(true)
    }

    /// [`Admission::report`] where a hook listens, or some rule had no room or could not be decided.
    #[inline(never)]
    fn report_each(
        &self,
        op: Op,
        decided: Result<(), Failure>,
        asker: Asker<'_>,
    ) -> Result<bool, Error> {
        let (snapshot, is_admitted) = (&self.snapshot, self.admits());
        if let Err(failure) = decided {
            snapshot.count_failure(failure.0);
            return Err(Error::of_failure(snapshot, failure));
        }
        let tightest = (!is_admitted && !snapshot.hooks.is_empty())
            .then(|| Standing::tightest(&self.demands).1);
        for demands in by_rule(&self.demands).filter(|_| op == Op::Charge) {
            let demand = demands.get(1).map_or(&demands[0], |_| Standing::tightest(demands).1);
            let (verdict, kind) = match (is_admitted, demand.charge.has_room()) {
                (true, true) => (Verdict::Allowed, EventKind::Allowed),
                (true, false) => (Verdict::ShadowRefused, EventKind::ShadowRefused),
                (false, _) if demand.charge.admits() => continue,
                (false, _) => (Verdict::Refused, EventKind::Refused),
            };
            snapshot.count(&demand.charge, verdict);
            self.tell_hooks(
                kind,
                demand,
                asker,
                tightest.is_some_and(|it| std::ptr::eq(it, demand)),
            );
        }
        for charge in self.charges().filter(|charge| charge.is_too_costly() && !charge.admits()) {
            let error = |error| {
                Error::from(error).with_decision(Decision::of(snapshot, Standing::of(charge)))
            };
            charge.quota.check_cost(charge.ask.cost).map_err(error)?;
        }
        Ok(is_admitted)
    }

    #[inline]
    fn tell_hooks(&self, kind: EventKind, demand: &Demand, asker: Asker<'_>, is_tightest: bool) {
        let event = Event { kind, snapshot: &self.snapshot, demand, asker, is_tightest };
        self.snapshot
            .hooks
            .iter()
            .filter(|_| demand.charge.source != Source::Exempt)
            .for_each(|hook| hook(&event));
    }

    /// Tells the hooks, and those who wait, of a correction to the one key of this admission.
    pub(super) fn report_correction(&self, kind: EventKind) {
        self.tell_hooks(kind, &self.demands[0], Asker::default(), false);
        self.demands
            .iter()
            .for_each(|it| self.snapshot.backend.waiters.nudge(self.snapshot.counter_id(it)));
    }

    /// The tightest decision. There must be a demand.
    pub(crate) fn decision(&self) -> Decision {
        Decision::of(&self.snapshot, Standing::tightest(&self.demands).0)
    }

    /// A receipt for each rule and key, in their order.
    pub(crate) fn receipts(&self) -> impl Iterator<Item = Receipt> {
        by_rule(&self.demands).map(|demands| Receipt::new(&self.snapshot, demands))
    }
}
