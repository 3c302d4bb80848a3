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

/// The scope of the rule's own limit.
pub(crate) const OWN: ScopeId = 0;

impl Scope<'_> {
    #[inline(always)]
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
        .max(OWN + 1)
    }
}

/// The limit for one scope.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Limit {
    /// `None` is a limit of 0.
    pub(crate) quota: Option<Quota>,
    pub(crate) until: Option<Micros>,
}

/// Which sorts of scope are in use, so that a request looks for no others.
#[derive(Clone, Default)]
pub(crate) struct ScopesInUse {
    pub(crate) plans: bool,
    pub(crate) keys: bool,
    /// The prefix lengths of the ranges of IPv4 and of IPv6, longest first, if there are any.
    prefix_lengths: Option<Box<[Vec<u8>; 2]>>,
}

impl ScopesInUse {
    fn add_prefix_length(&mut self, is_v6: bool, length: u8) {
        let lengths = &mut self.prefix_lengths.get_or_insert_default()[usize::from(is_v6)];
        if let Err(place) = lengths.binary_search_by(|known| length.cmp(known)) {
            lengths.insert(place, length);
        }
    }

    pub(crate) fn include(&mut self, other: &Self) {
        self.plans |= other.plans;
        self.keys |= other.keys;
        for (is_v6, lengths) in
            [false, true].into_iter().zip(other.prefix_lengths.iter().flat_map(|it| &**it))
        {
            lengths.iter().for_each(|&length| self.add_prefix_length(is_v6, length));
        }
    }

    #[inline]
    pub(crate) fn has_ranges(&self) -> bool {
        self.prefix_lengths.is_some()
    }

    /// The ranges that may have an override for `address`, narrowest first.
    #[inline]
    pub(crate) fn ranges_of(&self, address: IpAddr) -> impl Iterator<Item = IpNet> {
        let lengths =
            self.prefix_lengths.iter().flat_map(move |it| &it[usize::from(address.is_ipv6())]);
        lengths.filter_map(move |&length| IpNet::new(address, length).ok())
    }
}

pub(crate) struct Limits {
    /// Indexes into `distinct`. Most overrides say the same, and this keeps the map in the cache.
    by_scope: HashMap<ScopeId, u32>,
    /// The rule's own limit comes first.
    distinct: Vec<Limit>,
    pub(crate) in_use: ScopesInUse,
}

impl Limits {
    /// The error is the place in `others` of a scope that came before.
    pub(crate) fn new<'a>(
        own: Option<Quota>,
        others: impl ExactSizeIterator<Item = (Scope<'a>, Limit)>,
    ) -> Result<Self, usize> {
        let (mut distinct, mut in_use) =
            (vec![Limit { quota: own, until: None }], ScopesInUse::default());
        let mut by_scope = HashMap::with_capacity_and_hasher(others.len(), Default::default());
        let mut indexes = HashMap::default();
        for (place, (scope, limit)) in others.enumerate() {
            match scope {
                Scope::Plan(_) => in_use.plans = true,
                Scope::Key(_) => in_use.keys = true,
                Scope::Range(range) => {
                    in_use.add_prefix_length(range.addr().is_ipv6(), range.prefix_len())
                }
            }
            let index = *indexes.entry(limit).or_insert_with(|| {
                distinct.push(limit);
                distinct.len() as u32 - 1
            });
            if by_scope.insert(scope.id(), index).is_some() {
                return Err(place);
            }
        }
        Ok(Self { by_scope, distinct, in_use })
    }

    /// The rule's own quota, or `None` if it is closed.
    pub(crate) fn own(&self) -> Option<Quota> {
        self.distinct[0].quota
    }

    /// Whether one quota holds for everyone.
    pub(crate) fn is_plain(&self) -> bool {
        self.by_scope.is_empty() && self.own().is_some()
    }

    #[inline(always)]
    pub(crate) fn get(&self, scope: ScopeId) -> Option<&Limit> {
        let index = if scope == OWN { 0 } else { *self.by_scope.get(&scope)? };
        self.distinct.get(index as usize)
    }

    pub(crate) fn scopes(&self) -> impl Iterator<Item = ScopeId> {
        self.by_scope.keys().copied().chain([OWN])
    }

    pub(crate) fn quotas(&self) -> impl Iterator<Item = Quota> {
        self.distinct.iter().filter_map(|limit| limit.quota)
    }
}
