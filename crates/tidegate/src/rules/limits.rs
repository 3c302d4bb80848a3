//! Which quota a key gets: its rule's terms, under a plan's, a quota from code and an override's.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, Hasher},
    net::IpAddr,
    sync::LazyLock,
};

use foldhash::{HashMap, HashSet, quality::RandomState};
use ipnet::IpNet;
use tidegate_core::{ConfigError, Key, Micros, Quota, QuotaFields};

use super::{
    rule::Target,
    terms::Terms,
    tier::{Access, Tier, inherit},
};
use crate::request::{Plan, parse_range};

/// What set a key's quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Origin {
    /// The rule's own terms.
    Rule,
    /// A named plan.
    Plan,
    /// A quota from a closure or a query.
    Code,
    /// An override, by key or by address.
    Override,
}

/// What the caller knows that can change a key's quota.
#[derive(Clone, Copy, Default)]
pub(crate) struct Claims<'a> {
    pub(crate) quota: Option<Quota>,
    pub(crate) plan: Option<&'a Plan>,
    pub(crate) address: Option<IpAddr>,
    /// Whether `address` may be that of a proxy which relays someone else.
    pub(crate) is_relayed: bool,
}

/// The terms that apply to one key.
pub(crate) struct Choice {
    /// Where nothing is counted, this names the counter that the key would have otherwise.
    pub(crate) quota: Quota,
    pub(crate) access: Access,
    pub(crate) origin: Origin,
    /// The tier whose message a refusal has; see [`Limits::message`].
    pub(crate) speaker: u32,
    pub(crate) until: Micros,
}

pub(crate) struct Limits {
    pub(crate) own: Quota,
    pub(crate) is_closed: bool,
    /// The rule's own, then its plans' and its overrides'. Most overrides say the same, and share one.
    tiers: Box<[Tier]>,
    plans: HashMap<Box<str>, u32>,
    overrides: Option<Box<Overrides>>,
}

#[derive(Default)]
struct Overrides {
    /// By the fingerprint of a key or a range, so that a look-up is one read however long the key is.
    tiers: HashMap<u64, u32>,
    /// For each tier, what an override there names, or else the whole terms for one to stack on.
    fields: Vec<QuotaFields>,
    /// Each override's tier over the rule and each plan in turn, as far as [`MOST_STACKED`] goes.
    stacked: Box<[Quota]>,
    has_keys: bool,
    /// The prefix lengths of the ranges of IPv4 and of IPv6, longest first.
    prefix_lengths: [Vec<u8>; 2],
}

/// Overrides times plans has no useful bound, so beyond 2 MB of quotas a request works out its own.
const MOST_STACKED: usize = 1 << 16;

static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::default);

#[inline]
fn key_id(key: &Key) -> u64 {
    let mut hasher = SEED.build_hasher();
    hasher.write(key.as_bytes());
    hasher.finish()
}

fn range_id(range: IpNet) -> u64 {
    SEED.hash_one(range.trunc())
}

impl Overrides {
    /// Notes that an override has such a target, and gives its fingerprint.
    fn add_target(&mut self, target: &Target, ipv6_prefix: u8) -> Result<u64, ConfigError> {
        match target {
            Target::Key(key) => {
                let mut key = key.clone();
                key.group_ipv6(ipv6_prefix);
                self.has_keys = true;
                Ok(key_id(&key))
            }
            Target::Addresses(range) => {
                // The error quotes nothing, since the text may be a key in the wrong field.
                let reason = r#"is not an address or a range such as "10.0.0.0/8""#;
                let range = parse_range("address", range)
                    .map_err(|_| ConfigError::new("address", reason))?;
                let lengths = &mut self.prefix_lengths[usize::from(range.addr().is_ipv6())];
                if let Err(at) = lengths.binary_search_by(|known| range.prefix_len().cmp(known)) {
                    lengths.insert(at, range.prefix_len());
                }
                Ok(range_id(range))
            }
        }
    }
}

impl Limits {
    pub(super) fn new(
        own: &Terms,
        plans: &BTreeMap<String, Terms>,
        overrides: &[(Target, Terms)],
        ipv6_prefix: u8,
    ) -> Result<Self, ConfigError> {
        let (tier, own) = Tier::new(own, &[QuotaFields::default()])?;
        let (mut tiers, mut fields, mut by_name) = (vec![tier], vec![own], HashMap::default());
        for (name, terms) in plans {
            let plan = match terms.until {
                Some(_) => Err(ConfigError::new("until", "only an override has one")),
                None => Tier::new(terms, &fields[..1]),
            };
            let (tier, named) = plan.map_err(|error| in_plan(name, error))?;
            by_name.insert(name.as_str().into(), tiers.len() as u32);
            fields.push(inherit(&named, &fields[0]));
            tiers.push(tier);
        }
        let (bases, mut tier_of) = (tiers.len(), HashMap::default());
        let mut found = Overrides { fields, ..Overrides::default() };
        found.tiers.reserve(overrides.len());
        for (place, (target, terms)) in overrides.iter().enumerate() {
            let id = found.add_target(target, ipv6_prefix).map_err(|it| in_override(place, it))?;
            let next = tiers.len() as u32;
            let tier = *tier_of.entry(terms).or_insert(next);
            if tier == next {
                let (tier, named) = Tier::new(terms, &found.fields[..bases])
                    .map_err(|it| in_override(place, it))?;
                tiers.push(tier);
                found.fields.push(named);
            }
            if found.tiers.insert(id, tier).is_some() {
                let reason =
                    format!("entry {} is for the same key or range as an earlier one", place + 1);
                return Err(ConfigError::new("overrides", reason));
            }
        }
        let (below, named) = found.fields.split_at(bases);
        let over_each =
            |(tier, named)| below.iter().map(move |below| Tier::over(tier, named, below));
        let most = if plans.is_empty() { 0 } else { MOST_STACKED };
        found.stacked = tiers[bases..].iter().zip(named).flat_map(over_each).take(most).collect();
        Ok(Self {
            own: tiers[0].quota,
            is_closed: tiers[0].access == Some(Access::Closed),
            tiers: tiers.into(),
            plans: by_name,
            overrides: (!overrides.is_empty()).then(|| found.into()),
        })
    }

    /// The tier of the override with the fingerprint `id`.
    fn override_of(&self, id: u64) -> Option<u32> {
        self.overrides.as_ref()?.tiers.get(&id).copied()
    }

    fn override_ids(&self) -> impl Iterator<Item = u64> {
        self.overrides.iter().flat_map(|it| it.tiers.keys().copied())
    }

    /// All that the override of tier `top` says.
    fn terms_of(&self, top: Option<u32>) -> Option<(&Tier, &QuotaFields)> {
        Some((&self.tiers[top? as usize], &self.overrides.as_ref()?.fields[top? as usize]))
    }

    /// Whether one quota holds for everyone.
    pub(crate) fn is_plain(&self) -> bool {
        self.tiers.len() == 1 && !self.is_closed
    }

    pub(crate) fn has_ranges(&self) -> bool {
        self.overrides.iter().flat_map(|it| &it.prefix_lengths).any(|lengths| !lengths.is_empty())
    }

    pub(crate) fn plans(&self) -> impl ExactSizeIterator<Item = &str> {
        self.plans.keys().map(|name| &**name)
    }

    pub(crate) fn has_plan(&self, name: &str) -> bool {
        self.plans.contains_key(name)
    }

    pub(crate) fn override_count(&self) -> usize {
        self.overrides.as_ref().map_or(0, |it| it.tiers.len())
    }

    pub(crate) fn message(&self, speaker: u32) -> Option<&str> {
        self.tiers[speaker as usize].message.as_deref()
    }

    /// The terms of `key`. Its override is the one by key, or else that of the narrowest range. One
    /// that has run out is told to `ended`, with its end.
    pub(crate) fn choose(
        &self,
        key: &Key,
        claims: &Claims<'_>,
        now: impl Fn() -> Micros,
        mut ended: impl FnMut(Quota, Micros),
    ) -> Choice {
        let Some(overrides) = &self.overrides else { return self.stack(claims, None) };
        let by_range = claims.address.into_iter().flat_map(|address| {
            let lengths = &overrides.prefix_lengths[usize::from(address.is_ipv6())];
            lengths.iter().filter_map(move |&length| IpNet::new(address, length).ok().map(range_id))
        });
        let mut first = None;
        for id in overrides.has_keys.then(|| key_id(key)).into_iter().chain(by_range) {
            let Some(&tier) = overrides.tiers.get(&id) else { continue };
            let choice = self.stack(claims, Some(tier));
            if choice.until < Micros::MAX && choice.until <= now() {
                ended(choice.quota, choice.until);
            } else if choice.access == Access::Counted {
                return Choice { quota: choice.quota, ..first.unwrap_or(choice) };
            } else {
                // It counts nothing, so the search goes on for the key's counter.
                first = first.or(Some(choice));
            }
        }
        let below = self.stack(claims, None);
        Choice { quota: below.quota, ..first.unwrap_or(below) }
    }

    /// The rule's terms under those that `claims` bring, and under the override of tier `top`.
    pub(crate) fn stack(&self, claims: &Claims<'_>, top: Option<u32>) -> Choice {
        let base = claims.plan.and_then(|plan| self.plans.get(plan.name())).map_or(0, |&at| at);
        let (own, plan) = (&self.tiers[0], &self.tiers[base as usize]);
        let (mut access, mut origin) = (
            plan.access.unwrap_or(Access::Counted),
            if base == 0 { Origin::Rule } else { Origin::Plan },
        );
        let mut quota = if access == Access::Counted { plan.quota } else { own.quota };
        let customers_day = claims.plan.map(Plan::billing_day).unwrap_or_default();
        let mut day = customers_day.or(plan.day).or(own.day);
        if let Some(from_code) = claims.quota {
            (quota, access, origin) = (from_code, Access::Counted, Origin::Code);
            day = from_code.named_billing_day().or(customers_day);
        }
        let (mut speaker, mut until) = (if plan.message.is_some() { base } else { 0 }, Micros::MAX);
        if self.is_closed {
            // The rule's own limit of 0 closes it for plans and code too, and no upgrade would help.
            (access, origin, speaker) = (Access::Closed, Origin::Rule, 0);
        }
        if let Some((top, Overrides { fields, stacked, .. })) = top.zip(self.overrides.as_deref()) {
            let (tier, named) = (&self.tiers[top as usize], &fields[top as usize]);
            quota = match &claims.quota {
                Some(from_code) => tier.over(named, &QuotaFields::of(from_code)),
                None if self.plans.is_empty() => tier.quota,
                None => {
                    let (bases, base) = (1 + self.plans.len(), base as usize);
                    let known = stacked.get((top as usize - bases) * bases + base).copied();
                    known.unwrap_or_else(|| tier.over(named, &fields[base]))
                }
            };
            (access, origin, until) = (tier.access.unwrap_or(access), Origin::Override, tier.until);
            (day, speaker) = (tier.day.or(day), if tier.message.is_some() { top } else { speaker });
        }
        Choice { quota: quota.on_billing_day(&day), access, origin, speaker, until }
    }

    /// Whether some key may have another counter under `new`. `from_code` has the other quotas seen.
    pub(crate) fn moves_a_key(&self, new: &Self, from_code: &[Quota]) -> bool {
        let is_same =
            |&(old, now): &(Option<u32>, Option<u32>)| self.terms_of(old) == new.terms_of(now);
        let ids = self.override_ids().chain(new.override_ids());
        let tiers = ids.map(|id| (self.override_of(id), new.override_of(id)));
        let changed = HashSet::from_iter(tiers.filter(|pair| !is_same(pair)).chain([(None, None)]));
        let mut is_moved = false;
        let mut compare = |claims: Claims<'_>| {
            let kind = |limits: &Self, top: Option<u32>| {
                let top =
                    top.filter(|&top| limits.stack(&claims, Some(top)).access == Access::Counted);
                limits.stack(&claims, top).quota.counter_kind()
            };
            is_moved =
                is_moved || changed.iter().any(|&(old, now)| kind(self, old) != kind(new, now));
        };
        self.for_each_claim(from_code, &mut compare);
        new.for_each_claim(&[], compare);
        is_moved
    }

    /// Calls `visit` with no claim, with each plan, and with each of the quotas `from_code`.
    pub(crate) fn for_each_claim(&self, from_code: &[Quota], mut visit: impl FnMut(Claims<'_>)) {
        visit(Claims::default());
        self.plans()
            .for_each(|name| visit(Claims { plan: Some(&Plan::new(name)), ..Claims::default() }));
        from_code.iter().for_each(|&it| visit(Claims { quota: Some(it), ..Claims::default() }));
    }

    /// The quota of each tier over the rule's own terms.
    pub(crate) fn quotas(&self) -> impl Iterator<Item = Quota> {
        let counted =
            self.tiers[1..].iter().filter(|it| it.access.is_none_or(|it| it == Access::Counted));
        counted.map(|tier| tier.quota).chain([self.own])
    }
}

pub(super) fn in_plan(name: &str, error: ConfigError) -> ConfigError {
    ConfigError::new("plans", format!("{name:?}: {error}"))
}

/// An override is named by its place, since its key may be a secret.
pub(super) fn in_override(place: usize, error: ConfigError) -> ConfigError {
    ConfigError::new("overrides", format!("entry {}: {error}", place + 1))
}
