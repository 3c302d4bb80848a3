//! Which quota a demand gets: an override's, one from code, its plan's, or else the rule's own.

use std::{
    borrow::Cow,
    hint::cold_path,
    net::IpAddr,
    ops::ControlFlow::{self, Break, Continue},
};

use tidegate_core::{Key, Micros, Quota, Reading};
use tidegate_memory::TimeSource;

use super::snapshot::Snapshot;
use crate::{
    active_rule::ActiveRule,
    carry_over::{Counted, History, spent_at, under_new_limit},
    demand::{Demand, FormerCounter},
    rules::{OWN, Scope, ScopeId},
    standing::Source,
};

/// What the caller knows that can change a demand's quota, besides its key.
#[derive(Clone, Copy)]
pub(crate) struct Claims<'a> {
    pub(crate) quota: Option<Quota>,
    pub(crate) plan: Option<&'a str>,
    pub(crate) address: Option<IpAddr>,
    /// Leaves out the overrides of `address`, even if it is the key too.
    pub(crate) ignores_address: bool,
}

impl Claims<'_> {
    pub(crate) const NONE: Self =
        Self { quota: None, plan: None, address: None, ignores_address: false };
}

/// Gives `demand` its quota, once its key is known. If that is an override with an end, returns the end.
#[inline(always)]
pub(crate) fn choose_quota(
    snapshot: &Snapshot,
    demand: &mut Demand,
    claims: &Claims<'_>,
) -> Option<Micros> {
    let rule = &snapshot.rules[demand.rule];
    if rule.is_plain && claims.quota.is_none() && claims.plan.is_none() {
        demand.key.group_ipv6(rule.policy.ipv6_prefix);
        None
    } else {
        choose_among_scopes(snapshot, rule, demand, claims)
    }
}

fn choose_among_scopes(
    snapshot: &Snapshot,
    rule: &ActiveRule,
    demand: &mut Demand,
    claims: &Claims<'_>,
) -> Option<Micros> {
    let time = &snapshot.backend.time;
    let history = rule.live_history(time);
    let address = match claims.ignores_address {
        _ if !rule.scopes.has_ranges() => None,
        true => demand.key.as_address().filter(|&key| Some(key) != claims.address),
        false => claims.address.or_else(|| demand.key.as_address()),
    };
    demand.key.group_ipv6(rule.policy.ipv6_prefix);
    if !rule.policy.enabled {
        demand.source = Source::Disabled;
        return None;
    }
    let mut search = Search {
        rule,
        history,
        time,
        chosen: None,
        until: None,
        hidden_at: 0,
        formers: Vec::new(),
    };
    let mut visited = search.visit_overrides(&demand.key, address);
    let is_override = search.chosen.is_some();
    if visited.is_continue() {
        visited = search.visit_plans(claims);
    }
    if visited.is_continue() {
        _ = search.visit_scope(OWN);
    }
    let Search { chosen, until, formers, .. } = search;
    // The rule's own limit of 0 closes it for plans too.
    let is_open = is_override || rule.policy.limits.own().is_some();
    demand.is_overridden = is_override;
    let Some(quota) = chosen.flatten().filter(|_| is_open) else {
        demand.source = Source::Closed;
        return until;
    };
    demand.ask.quota = *quota;
    if quota.is_in_flight() {
        // Permits start no penalty, even where the rule's own quota does.
        demand.ask.block_for = 0;
    }
    if !formers.is_empty() {
        carry_over(rule, demand, formers, time.now());
    }
    until
}

/// A walk through a request's scopes, from the narrowest to the widest. The first with a limit
/// decides. The walk goes on only if a reload has just put that limit there, for the counter that
/// the key had before.
struct Search<'a> {
    rule: &'a ActiveRule,
    history: Option<&'a History>,
    time: &'a TimeSource,
    /// `Some(None)` is a limit of 0.
    chosen: Option<Option<&'a Quota>>,
    /// When the chosen limit ends.
    until: Option<Micros>,
    /// When the last limit that was visited took the place of the wider ones.
    hidden_at: Micros,
    /// Each with the time at which it stopped applying.
    formers: Vec<(Quota, Micros)>,
}

impl<'a> Search<'a> {
    #[inline(always)]
    fn visit_overrides(&mut self, key: &Key, address: Option<IpAddr>) -> ControlFlow<()> {
        let scopes = &self.rule.scopes;
        if scopes.keys {
            self.visit_scope(Scope::Key(Cow::Borrowed(key)).id())?;
        }
        let Some(address) = address else { return Continue(()) };
        scopes.ranges_of(address).try_for_each(|range| self.visit_scope(Scope::Range(range).id()))
    }

    /// Visits the quota from code, and then the named plan.
    #[inline(always)]
    fn visit_plans(&mut self, claims: &'a Claims<'_>) -> ControlFlow<()> {
        if let Some(quota) = &claims.quota {
            self.rule.note_kind(*quota);
            self.take(Some(quota));
            return Break(());
        }
        let Some(name) = claims.plan else { return Continue(()) };
        let scope = Scope::Plan(name).id();
        if self.rule.policy.limits.get(scope).is_none() {
            self.rule.note_unknown_plan(name, scope);
        }
        self.visit_scope(scope)
    }

    #[inline(always)]
    fn visit_scope(&mut self, scope: ScopeId) -> ControlFlow<()> {
        let mut added_at = None;
        for former in self.history.map_or(&[][..], |history| history.of(scope)) {
            cold_path();
            match former.counted {
                Counted::Under(quota) => self.formers.push((quota, former.ended_at)),
                Counted::InWiderScope => added_at = Some(former.ended_at),
            }
        }
        let Some(limit) = self.rule.policy.limits.get(scope) else { return Continue(()) };
        if let Some(until) = limit.until.filter(|&until| until <= self.time.now()) {
            cold_path();
            self.formers.extend(limit.quota.map(|quota| (quota, until)));
            return Continue(());
        }
        if self.chosen.is_none() {
            self.until = limit.until;
        } else if limit.quota.is_none() {
            // A limit of 0 has no counter, so what the key used before it is in a wider scope's.
            return Continue(());
        }
        self.take(limit.quota.as_ref());
        let Some(added_at) = added_at else { return Break(()) };
        self.hidden_at = added_at;
        Continue(())
    }

    #[inline(always)]
    fn take(&mut self, quota: Option<&'a Quota>) {
        match self.chosen {
            None => self.chosen = Some(quota),
            Some(_) => self.formers.extend(quota.map(|&quota| (quota, self.hidden_at))),
        }
    }
}

/// Adds the former counters that may still hold usage or a penalty.
#[cold]
fn carry_over(
    rule: &ActiveRule,
    demand: &mut Demand,
    mut formers: Vec<(Quota, Micros)>,
    now: Micros,
) {
    let current = demand.ask.quota;
    formers.retain(|(quota, _)| quota.counter_kind() != current.counter_kind());
    formers.sort_by_key(|(quota, ended_at)| (quota.counter_kind(), !spent_at(quota, *ended_at)));
    formers.dedup_by_key(|(quota, _)| quota.counter_kind());
    for (quota, ended_at) in formers {
        let spent_at = spent_at(&quota, ended_at);
        let counted = under_new_limit(quota, current).filter(|_| now < spent_at);
        // With no penalty in force, only one from earlier settings can be left.
        let may_hold_penalty = now < rule.forgets_at(spent_at) && now < rule.forgets_at(now);
        if counted.is_some() || may_hold_penalty {
            let (quota, is_charged) = (counted.unwrap_or(quota), counted.is_some());
            demand.former.push(FormerCounter {
                quota,
                is_charged,
                charged_for: spent_at.saturating_sub(now),
                reading: Reading::untouched(now),
            });
        }
    }
}
