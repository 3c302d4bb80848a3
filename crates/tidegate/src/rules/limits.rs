//! A rule's limits as data: its own, its plans' and its overrides'.

use std::{
    borrow::Cow,
    hash::{BuildHasher, Hasher},
    net::IpAddr,
    sync::LazyLock,
};

use foldhash::{HashMap, quality::RandomState};
use ipnet::IpNet;
use tidegate_core::{Key, Micros, Quota};

/// Whom a limit is for.
pub(crate) enum Scope<'a> {
    Plan(&'a str),
    Key(Cow<'a, Key>),
    Range(IpNet),
}

/// A [`Scope`]'s fingerprint under a seed of this process. Like the table's, it keeps a look-up to
/// one read of memory however long the key is.
pub(crate) type ScopeId = u64;

impl Scope<'_> {
    #[inline]
    pub(crate) fn id(&self) -> ScopeId {
        static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::default);
        let tagged = |tag: u8, bytes: &[u8]| {
            let mut hasher = SEED.build_hasher();
            hasher.write(bytes);
            hasher.write_u8(tag);
            hasher.finish()
        };
        match self {
            Self::Plan(name) => tagged(0, name.as_bytes()),
            Self::Key(key) => tagged(1, key.as_bytes()),
            Self::Range(range) => SEED.hash_one(range.trunc()),
        }
    }
}

/// The limit for one scope.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Limit {
    /// `None` is a limit of 0.
    pub(crate) quota: Option<Quota>,
    pub(crate) until: Option<Micros>,
}

/// What the caller knows that can change a key's quota.
#[derive(Clone, Copy, Default)]
pub(crate) struct Claims<'a> {
    pub(crate) quota: Option<Quota>,
    pub(crate) plan: Option<&'a str>,
    pub(crate) address: Option<IpAddr>,
    /// Whether `address` may be that of a proxy which relays someone else.
    pub(crate) is_relayed: bool,
}

/// The limit that applies to one key.
pub(crate) struct Choice {
    /// Under a limit of 0, this names the counter that the key would have without it.
    pub(crate) quota: Quota,
    pub(crate) is_closed: bool,
    pub(crate) is_override: bool,
    pub(crate) until: Micros,
}

pub(crate) struct Limits {
    /// Under a limit of 0, this only names the algorithm and the window.
    pub(crate) own: Quota,
    pub(crate) is_closed: bool,
    /// Indexes into `distinct`. Most overrides say the same, and this keeps the map in the cache.
    by_scope: HashMap<ScopeId, u32>,
    distinct: Vec<Limit>,
    // Which sorts of scope are in use, so that a request looks for no others.
    pub(crate) has_plans: bool,
    has_keys: bool,
    /// The prefix lengths of the ranges of IPv4 and of IPv6, longest first.
    prefix_lengths: [Vec<u8>; 2],
}

impl Limits {
    /// The error is the place in `others` of a scope that came before.
    pub(crate) fn new<'a>(
        own: Quota,
        is_closed: bool,
        others: impl ExactSizeIterator<Item = (Scope<'a>, Limit)>,
    ) -> Result<Self, usize> {
        let by_scope = HashMap::with_capacity_and_hasher(others.len(), Default::default());
        let (distinct, has_plans, has_keys, prefix_lengths) = Default::default();
        let mut limits =
            Self { own, is_closed, by_scope, distinct, has_plans, has_keys, prefix_lengths };
        let mut indexes = HashMap::default();
        for (place, (scope, limit)) in others.enumerate() {
            match scope {
                Scope::Plan(_) => limits.has_plans = true,
                Scope::Key(_) => limits.has_keys = true,
                Scope::Range(range) => {
                    let lengths = &mut limits.prefix_lengths[usize::from(range.addr().is_ipv6())];
                    if let Err(at) = lengths.binary_search_by(|known| range.prefix_len().cmp(known))
                    {
                        lengths.insert(at, range.prefix_len());
                    }
                }
            }
            let index = *indexes.entry(limit).or_insert_with(|| {
                limits.distinct.push(limit);
                limits.distinct.len() as u32 - 1
            });
            if limits.by_scope.insert(scope.id(), index).is_some() {
                return Err(place);
            }
        }
        Ok(limits)
    }

    /// Whether one quota holds for everyone.
    pub(crate) fn is_plain(&self) -> bool {
        self.by_scope.is_empty() && !self.is_closed
    }

    pub(crate) fn has_ranges(&self) -> bool {
        self.prefix_lengths.iter().any(|lengths| !lengths.is_empty())
    }

    #[inline]
    pub(crate) fn get(&self, scope: ScopeId) -> Option<&Limit> {
        self.distinct.get(*self.by_scope.get(&scope)? as usize)
    }

    /// The first of: an override by key, one by the narrowest range, the quota from code, the plan,
    /// and the rule's own. An override that has run out is told to `ended`, with its end.
    pub(crate) fn choose(
        &self,
        key: &Key,
        claims: &Claims<'_>,
        now: impl Fn() -> Micros,
        mut ended: impl FnMut(Quota, Micros),
    ) -> Choice {
        let plan = claims
            .plan
            .filter(|_| claims.quota.is_none())
            .and_then(|name| self.get(Scope::Plan(name).id()));
        let mut choice = Choice {
            quota: claims.quota.or(plan.and_then(|plan| plan.quota)).unwrap_or(self.own),
            // The rule's own limit of 0 closes it for plans too.
            is_closed: self.is_closed || plan.is_some_and(|plan| plan.quota.is_none()),
            is_override: false,
            until: Micros::MAX,
        };
        let by_key = self.has_keys.then(|| Scope::Key(Cow::Borrowed(key)).id());
        let by_range = claims.address.into_iter().flat_map(|address| {
            let lengths = &self.prefix_lengths[usize::from(address.is_ipv6())];
            lengths.iter().filter_map(move |&length| {
                Some(Scope::Range(IpNet::new(address, length).ok()?).id())
            })
        });
        for limit in by_key.into_iter().chain(by_range).filter_map(|scope| self.get(scope)) {
            if let Some(until) = limit.until.filter(|&until| until <= now()) {
                limit.quota.into_iter().for_each(|quota| ended(quota, until));
                continue;
            }
            if !choice.is_override {
                let until = limit.until.unwrap_or(Micros::MAX);
                choice =
                    Choice { is_closed: limit.quota.is_none(), is_override: true, until, ..choice };
            }
            if let Some(quota) = limit.quota {
                return Choice { quota, ..choice };
            }
        }
        choice
    }

    /// Whether some key may have another counter under `new`. `from_code` has the other quotas seen.
    pub(crate) fn moves_a_key(&self, new: &Self, from_code: &[Quota]) -> bool {
        let own = new.own.counter_kind();
        let mut all = self.quotas().chain(new.quotas()).chain(from_code.iter().copied());
        let kind = |limits: &Self, scope| Some(limits.get(scope)?.quota?.counter_kind());
        let mut scopes = self.by_scope.keys().chain(new.by_scope.keys());
        self.own.counter_kind() != own
            || (all.any(|quota| quota.counter_kind() != own)
                && scopes.any(|&scope| kind(self, scope) != kind(new, scope)))
    }

    pub(crate) fn quotas(&self) -> impl Iterator<Item = Quota> {
        self.distinct.iter().filter_map(|limit| limit.quota).chain([self.own])
    }
}
