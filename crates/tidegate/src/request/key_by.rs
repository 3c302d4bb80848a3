//! Whom a rule counts.

use std::{
    any::{TypeId, type_name},
    fmt,
    sync::Arc,
};

use http::{HeaderName, request::Parts};
use tidegate_core::{BoxFuture, ConfigError, Key, ToKey};

pub(crate) type OfRequest<T> = Arc<dyn Fn(&Parts) -> T + Send + Sync>;
pub(crate) type KeyFn = OfRequest<Option<Key>>;

/// Makes the compiler quote the bound that names it, with the advice beside it, to a closure that
/// returns a reference. Both implementations then apply, which is an error before the borrow
/// checker's "lifetime may not live long enough". A `&str` is left to that, since it may be static.
pub trait Owned<Choice> {}
impl<T> Owned<()> for T {}
impl<T> Owned<u8> for &T {}

pub(crate) fn key_fn<K: ToKey>(
    key_of: impl Fn(&Parts) -> Option<K> + Send + Sync + 'static,
) -> KeyFn {
    Arc::new(move |request| key_of(request).map(Key::new))
}

#[derive(Clone, PartialEq)]
pub(crate) struct KeyPart {
    pub(crate) source: KeySource,
    pub(crate) is_required: bool,
}

#[derive(Clone)]
pub(crate) enum KeySource {
    Address,
    Route,
    Header(HeaderName),
    Path(Arc<str>),
    Extension { id: TypeId, name: &'static str, read: fn(&Parts) -> Option<Key> },
    Sync(KeyFn),
    Async(OfRequest<BoxFuture<'static, Option<Key>>>),
}

impl PartialEq for KeySource {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Address, Self::Address) | (Self::Route, Self::Route) => true,
            (Self::Header(a), Self::Header(b)) => a == b,
            (Self::Path(a), Self::Path(b)) => a == b,
            (Self::Extension { id: a, .. }, Self::Extension { id: b, .. }) => a == b,
            // Closures cannot be compared, so a reload takes any two for equal.
            (Self::Sync(_), Self::Sync(_)) | (Self::Async(_), Self::Async(_)) => true,
            _ => false,
        }
    }
}

/// What a request lacks when this part is missing.
impl fmt::Display for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address => f.write_str("address"),
            Self::Route => f.write_str("route"),
            Self::Header(name) => write!(f, "{name} header"),
            Self::Path(name) => write!(f, "path parameter {name:?}"),
            Self::Extension { name, .. } => {
                write!(f, "{}", name.rsplit("::").next().unwrap_or(name))
            }
            Self::Sync(_) | Self::Async(_) => f.write_str("key"),
        }
    }
}

/// How a rule finds the key of a request. A part that is missing becomes the client's address,
/// unless it is [`required`](Self::required).
///
/// **A client that can invent its key has no limit.** Key by a header only behind
/// authentication, or put an address rule beside that rule. Never key by `authorization` itself:
/// one token has many spellings. Have authentication insert an [`Identity`].
///
/// ```
/// use tidegate::{KeyBy, Rule};
///
/// let each_endpoint = Rule::new(100, "1m").key(KeyBy::ip().and(KeyBy::route()));
/// ```
#[derive(Clone, PartialEq)]
#[must_use]
pub struct KeyBy {
    parts: Result<Vec<KeyPart>, Box<str>>,
    pub(crate) v6_prefix: Option<u8>,
}

impl KeyBy {
    fn part(source: KeySource) -> Self {
        Self { parts: Ok(vec![KeyPart { source, is_required: false }]), v6_prefix: None }
    }

    /// For each part of the key, whether it is the client's address.
    pub(crate) fn address_parts(&self) -> Vec<bool> {
        self.parts.iter().flatten().map(KeyPart::is_address).collect()
    }

    fn invalid(reason: String) -> Self {
        Self { parts: Err(reason.into()), v6_prefix: None }
    }

    /// The client's address.
    pub fn ip() -> Self {
        Self::part(KeySource::Address)
    }

    /// One counter for everyone. In a direct call, its key is `()`.
    pub fn global() -> Self {
        Self { parts: Ok(Vec::new()), v6_prefix: None }
    }

    /// The first value of a request header.
    pub fn header(name: &str) -> Self {
        match HeaderName::try_from(name.trim()) {
            Ok(name) => Self::part(KeySource::Header(name)),
            Err(_) => Self::invalid(format!("{name:?} is not a header name")),
        }
    }

    /// The decoded value of a path parameter, such as `tenant` in `/{tenant}/orders`. It is looked
    /// for in the Axum route that serves the request, and then in the rule's own route that matched.
    pub fn path(name: &str) -> Self {
        let name = name.trim();
        if name.is_empty() || name.contains(['{', '}', '/', '*', ':']) {
            return Self::invalid(format!(
                r#"{name:?} is not a parameter's bare name, such as "tenant""#
            ));
        }
        Self::part(KeySource::Path(name.into()))
    }

    /// The request extension of type `T`, as set by an authentication layer outside this one.
    /// A rules file says `key = "identity"` for `KeyBy::extension::<Identity>()`.
    pub fn extension<T: ToKey + Send + Sync + 'static>() -> Self {
        let read = |request: &Parts| request.extensions.get::<T>().map(Key::new);
        Self::part(KeySource::Extension { id: TypeId::of::<T>(), name: type_name::<T>(), read })
    }

    /// The pattern of the Axum route that serves the request, such as `/users/{id}`, or else the
    /// rule's own pattern that matched.
    pub fn route() -> Self {
        Self::part(KeySource::Route)
    }

    /// What a closure returns. It cannot borrow from the request, so end it with `.cloned()`, or
    /// with `.map(Key::new)`, which suits any key:
    ///
    /// ```
    /// use tidegate::{Key, KeyBy};
    ///
    /// let whole = KeyBy::with(|request| request.headers.get("x-api-key").cloned());
    /// let tenant = KeyBy::with(|request| {
    ///     let host = request.headers.get("host")?.to_str().ok()?;
    ///     host.split('.').next().map(Key::new)
    /// });
    /// ```
    pub fn with<K, Inferred>(key_of: impl Fn(&Parts) -> Option<K> + Send + Sync + 'static) -> Self
    where
        K: ToKey + Owned<Inferred>, // A key cannot borrow: end the closure with `.cloned()`.
    {
        Self::part(KeySource::Sync(key_fn(key_of)))
    }

    /// What a look-up returns. The closure copies what the future needs from the request. One
    /// that takes over a second counts as missing.
    pub fn with_async<K: ToKey, Lookup>(
        key_of: impl Fn(&Parts) -> Lookup + Send + Sync + 'static,
    ) -> Self
    where
        Lookup: Future<Output = Option<K>> + Send + 'static,
    {
        Self::part(KeySource::Async(Arc::new(move |request| {
            let lookup = key_of(request);
            Box::pin(async move { lookup.await.map(Key::new) })
        })))
    }

    /// One counter for each combination. In a direct call, the key is the tuple of the parts.
    pub fn and(self, other: Self) -> Self {
        let parts = self.parts.and_then(|parts| Ok([parts, other.parts?].concat()));
        Self { parts, v6_prefix: other.v6_prefix.or(self.v6_prefix) }
    }

    /// Answers 400 where a part of this key is missing, in place of counting the address.
    pub fn required(mut self) -> Self {
        self.parts.iter_mut().flatten().for_each(|part| part.is_required = true);
        self
    }

    /// Groups this rule's IPv6 addresses by their first 32 to 128 bits, in direct calls too. The
    /// default is the rules' [`ipv6_prefix`](crate::RulesBuilder::ipv6_prefix).
    pub fn v6_prefix(self, bits: u8) -> Self {
        Self { v6_prefix: Some(bits), ..self }
    }

    pub(crate) fn validated(&self) -> Result<Box<[KeyPart]>, ConfigError> {
        self.parts.clone().map(Into::into).map_err(|reason| ConfigError::new("key", reason))
    }
}

impl fmt::Debug for KeyBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyBy").finish_non_exhaustive()
    }
}

/// A request extension that says who the caller is, for rules with `key = "identity"`.
/// An authentication layer inserts it.
#[derive(Clone, Debug)]
pub struct Identity(Key);

impl Identity {
    /// The identity whose key is `key`, such as a user's id.
    pub fn new(key: impl ToKey) -> Self {
        Self(Key::new(key))
    }
}

impl ToKey for Identity {
    fn append_to(&self, key: &mut Key) {
        self.0.append_to(key);
    }
}
