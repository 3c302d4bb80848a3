//! One request's demands on a remote store, and what becomes of them if it fails.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use smallvec::SmallVec;
use tidegate_core::{Ask, Micros, Op, Reading, Readings, StoreError};
use tidegate_store::no_answer;

use super::{
    Part, Remote,
    backlog::{Done, Target, Work},
    breaker::{Heard, Missed},
    correction::Correction,
    fallback::Fallback,
    item,
};
use crate::{
    active_rule::{ActiveRule, run_in_memory},
    charge::{Charge, Demand, Failure, Source},
    runtime::{self, Instant},
};

impl Remote {
    /// Runs `op` on at least one demand. If the store fails a charge or a peek, the fallback decides.
    pub(crate) async fn run(
        self: &Arc<Self>,
        op: Op,
        rules: &[Arc<ActiveRule>],
        demands: &mut [Demand],
    ) -> Result<(), Failure> {
        if demands.iter().all(|demand| demand.charge.needs_counter(op)) {
            return self.ask(op, rules, demands).await;
        }
        let mut counted =
            Vec::from_iter(demands.iter().filter(|it| it.charge.needs_counter(op)).cloned());
        self.ask(op, rules, &mut counted).await?;
        demands
            .iter_mut()
            .filter(|it| it.charge.needs_counter(op))
            .zip(counted)
            .for_each(|(it, answered)| *it = answered);
        Ok(())
    }

    async fn ask(
        self: &Arc<Self>,
        op: Op,
        rules: &[Arc<ActiveRule>],
        demands: &mut [Demand],
    ) -> Result<(), Failure> {
        let ids: SmallVec<[u64; 4]> =
            demands.iter().map(|demand| rules[demand.charge.rule].counter_id(demand)).collect();
        let (time, fallback) = (&self.store.time, Fallback { rules, ids: &ids, remote: self });
        let asked_at = time.now();
        let mut flight = self.cache.flight(&ids, asked_at);
        if op == Op::Charge && flight.recall(demands) {
            return Ok(());
        } else if op == Op::Reset {
            // Even if the store fails, so that a reset works in an outage too.
            self.backlog.forget(ids[0]);
            run_in_memory(&op, rules, demands, time)?;
        }

        let parts = self.parts(demands);
        let call = |part| self.call(op, rules, demands, part);
        let answers: SmallVec<[_; 1]> = match &parts[..] {
            [whole] => [call(whole).await].into(),
            parts => join_all(parts.iter().map(call)).await.into(),
        };
        let (now, mut missed) = (time.now(), Vec::new());
        for (part, answer) in parts.iter().zip(answers) {
            take_in(op, demands, part, answer.as_deref().ok(), now);
            missed.extend(answer.err().map(|it| (part, it)));
        }
        flight.end(op, demands.iter().map(|it| answer(&it.charge)), now);
        fallback.forget_answered(demands, now);
        match (op, missed.first()) {
            (Op::Charge, _) => {}
            (_, None) => return Ok(()),
            (Op::Peek, _) => return fallback.decide(op, demands, &missed),
            (_, Some((_, missed))) => {
                return Err((demands[0].charge.rule, missed.error.clone().into()));
            }
        }

        // The store has charged each part that it admitted, whatever became of the others.
        let admits = |part: &&Part| part.iter().all(|&place| demands[place].charge.admits());
        let is_charged = |&place: &usize| answer(&demands[place].charge).is_some_and(|it| it.1.ok);
        let charged: Part =
            parts.iter().filter(admits).flatten().copied().filter(is_charged).collect();
        let is_refused = !parts.iter().all(|part| admits(&part));
        let objection = if is_refused { None } else { fallback.objection(demands, now) };
        let decided = match is_refused || objection.is_some() || missed.is_empty() {
            true => Ok(()),
            false => fallback.decide(op, demands, &missed),
        };
        let is_admitted =
            decided.is_ok() && objection.is_none() && demands.iter().all(|it| it.charge.admits());
        for (part, missed) in missed {
            self.reconcile(rules, part.iter().map(|&at| &demands[at]), missed, is_admitted);
        }
        if !is_admitted && !charged.is_empty() {
            let own = demands.iter_mut().enumerate().filter(|(at, _)| charged.contains(at));
            let refunds = join_all(own.map(|(_, demand)| self.give_back(rules, demand)));
            let spent = Duration::from_micros(now.saturating_sub(asked_at));
            runtime::within(self.store.deadline.saturating_sub(spent), refunds).await;
        }
        objection.inspect(|&(place, refusal)| demands[place].charge.reading = refusal);
        decided
    }

    /// Which demands go together: all, or on a sharded store those of each key.
    fn parts(&self, demands: &[Demand]) -> SmallVec<[Part; 1]> {
        let mut parts: SmallVec<[Part; 1]> = SmallVec::new();
        for (place, demand) in demands.iter().enumerate() {
            let fits = |it: &&mut Part| !self.store.is_sharded || demands[it[0]].key == demand.key;
            match parts.iter_mut().find(fits) {
                Some(part) => part.push(place),
                None => parts.push([place].into_iter().collect()),
            }
        }
        parts
    }

    /// One call to the store, after what the backlog has for its counters.
    async fn call(
        self: &Arc<Self>,
        op: Op,
        rules: &[Arc<ActiveRule>],
        demands: &[Demand],
        part: &Part,
    ) -> Result<Readings, Missed> {
        self.store.ask_breaker()?;
        let (demands, deadline) = (part.iter().map(|&place| &demands[place]), self.store.deadline);
        let run =
            |wait| self.store.run(op, demands.clone().map(|it| item(op, rules, it)), None, wait);
        if self.backlog.len() == 0 {
            return run(deadline).await;
        }
        let (mut before, mut releases, started) = (Vec::new(), Vec::new(), Instant::now());
        for demand in demands.clone() {
            let ends = if demand.charge.quota.is_in_flight() { &mut releases } else { &mut before };
            ends.extend(self.send(rules[demand.charge.rule].counter_id(demand)));
        }
        let all =
            |ends: Vec<Done>| runtime::within(deadline, join_all(ends.into_iter().map(Done::wait)));
        let failures = all(before).await.ok_or_else(|| no_answer(deadline).unsent())?;
        // A correction that the store will not take must not stop the counter's other calls.
        if let Some(error) = failures.into_iter().flatten().find(StoreError::is_outage) {
            return Err(error.unsent().into());
        }
        let readings = run(deadline.saturating_sub(started.elapsed())).await?;
        // A busy counter always has releases on their way, so only a refusal waits for them.
        let lacks_permits = |(demand, reading): (&Demand, &Reading)| {
            !reading.ok && demand.charge.takes_permits() && !demand.charge.ask.shadow
        };
        let may_pass = !releases.is_empty() && demands.clone().zip(&readings).any(lacks_permits);
        match may_pass && all(releases).await.is_some() {
            true => run(deadline).await,
            false => Ok(readings),
        }
    }

    /// Once it is known what the store did with a missed charge of `demands`, makes its counts
    /// agree with what was decided without it.
    fn reconcile<'a>(
        self: &Arc<Self>,
        rules: &[Arc<ActiveRule>],
        demands: impl Iterator<Item = &'a Demand>,
        missed: Missed,
        is_admitted: bool,
    ) {
        let (mut jobs, mut charges) = (Vec::new(), Vec::new());
        for demand @ Demand { charge, .. } in demands {
            let (target, is_taken) = (Target::of(rules, demand), is_admitted && charge.has_room());
            let is_leased = is_taken && charge.takes_permits() && charge.source == Source::Fallback;
            let stamp = is_leased.then(Arc::default);
            if missed.late.is_some() {
                let late = stamp.clone().map(|stamp| (charge.ask.cost, stamp));
                jobs.push(self.backlog.job(&target, Work::Listening(late)));
            }
            charges.push((target, *charge, is_taken && Correction::is_owed(charge), stamp));
        }
        self.hear(missed, jobs, move |remote, heard| {
            let mut readings = match heard {
                Heard::Ran(readings) => readings,
                Heard::NotRun => Readings::new(),
                Heard::Nothing => return,
            };
            if charges.iter().zip(&readings).any(|(it, read)| !read.ok && !it.1.ask.shadow) {
                readings.clear();
            }
            for (place, (target, charge, is_owed, stamp)) in charges.into_iter().enumerate() {
                match (readings.get(place).filter(|reading| reading.ok), stamp) {
                    _ if target.item.ask.cost == 0 => {}
                    (None, _) if is_owed => remote.owe(&target, Correction::spending(&charge)),
                    (Some(reading), Some(stamp)) => {
                        remote.hand_over(&target, &stamp, reading.stamp(&charge.quota));
                    }
                    (Some(&reading), None) if !is_owed => {
                        let charge = Charge { reading, source: Source::Store, ..charge };
                        remote.owe_now(&target, remote.settling(&charge, 0));
                    }
                    _ => {}
                }
            }
        });
    }
}

/// Gives the demands of `part` the store's `readings`. Without any, they are unread.
fn take_in(op: Op, demands: &mut [Demand], part: &Part, readings: Option<&[Reading]>, now: Micros) {
    for (index, &place) in part.iter().enumerate() {
        let charge = &mut demands[place].charge;
        let can_fit = !(matches!(op, Op::Charge | Op::Peek) && charge.is_too_costly());
        (charge.reading, charge.source) = match readings.map(|readings| readings[index]) {
            Some(reading) => (Reading { ok: reading.ok && can_fit, ..reading }, Source::Store),
            None => (Reading::untouched(now), Source::Unread),
        };
    }
}

/// If the store answered for `charge`: the ask, its reading, and whether it admits.
fn answer(charge: &Charge) -> Option<(&Ask, &Reading, bool)> {
    (charge.source == Source::Store).then(|| (&charge.ask, &charge.reading, charge.admits()))
}
