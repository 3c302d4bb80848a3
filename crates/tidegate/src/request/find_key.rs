//! From a request to its key under one rule.

use std::{any::TypeId, net::IpAddr, time::Duration};

use futures_util::future::{Either, FutureExt, join_all, ready};
use http::request::Parts;
use tidegate_core::{BoxFuture, Key, ToKey};

use super::{
    address::ClientIp,
    key_by::{Identity, KeyFn, KeyPart, KeySource},
    routes::{self, Spelling},
};
use crate::runtime;

/// A look-up of a key or a plan that takes longer has failed.
pub(crate) const LONGEST_LOOKUP: Duration = Duration::from_secs(1);

/// Why a request has no key.
pub(crate) enum Keyless {
    NoAddress,
    /// A required part is missing.
    Lacks(Box<str>),
}

/// Gives the key, and whether the address stands in for a part whose look-up ran out of time.
pub(crate) type KeyLookup = BoxFuture<'static, Result<(Key, bool), Keyless>>;

/// Appends `value` if there is one, and says whether there was.
#[inline]
fn append(value: Option<impl ToKey>, key: &mut Key) -> bool {
    value.map(|value| value.append_to(key)).is_some()
}

/// Appends the address, in place of a part of a key.
#[inline(always)]
fn append_address(address: Option<&IpAddr>, key: &mut Key) -> Result<(), Keyless> {
    if append(address, key) { Ok(()) } else { Err(Keyless::NoAddress) }
}

/// Appends the key of a rule that has none of its own: the layer's, or else the address.
#[inline(always)]
pub(crate) fn append_layers_key(
    key_fn: Option<&KeyFn>,
    request: &Parts,
    address: Option<&IpAddr>,
    key: &mut Key,
) -> Result<(), Keyless> {
    match key_fn.is_some_and(|key_of| append(key_of(request).as_ref(), key)) {
        true => Ok(()),
        false => append_address(address, key),
    }
}

/// Appends the key of a rule whose `parts` need no look-up.
#[inline(never)]
pub(crate) fn append_parts(
    parts: &[KeyPart],
    request: &Parts,
    route: Option<&str>,
    address: Option<&IpAddr>,
    key: &mut Key,
) -> Result<(), Keyless> {
    parts.iter().try_for_each(|part| match part.append_value(request, route, key) {
        true => Ok(()),
        false => part.append_substitute(address, key),
    })
}

impl KeyPart {
    /// Appends the part's value if the request has one that needs no look-up, and says whether it
    /// did. `route` is the rule's own pattern that matched.
    #[inline]
    pub(crate) fn append_value(&self, request: &Parts, route: Option<&str>, key: &mut Key) -> bool {
        match &self.source {
            KeySource::Address | KeySource::Async(_) => false,
            KeySource::Route => append(served_route(request).or(route), key),
            KeySource::Header(name) => {
                let value = request.headers.get(name).map(|it| it.as_bytes().trim_ascii());
                append(value.filter(|value| !value.is_empty()), key)
            }
            KeySource::Path(name) => {
                let served = served_route(request)
                    .and_then(|it| routes::parameter(request, it, name, Spelling::Exact));
                append(
                    served.or_else(|| routes::parameter(request, route?, name, Spelling::Any)),
                    key,
                )
            }
            KeySource::Extension { read, .. } => append(read(request).as_ref(), key),
            KeySource::Sync(key_of) => append(key_of(request).as_ref(), key),
        }
    }

    /// Appends the address for a part that has no value, unless the part is required.
    fn append_substitute(&self, address: Option<&IpAddr>, key: &mut Key) -> Result<(), Keyless> {
        if self.is_required && !self.is_address() {
            return Err(Keyless::Lacks(self.source.to_string().into()));
        }
        append_address(address, key)
    }

    pub(crate) fn is_address(&self) -> bool {
        matches!(self.source, KeySource::Address)
    }

    /// Whether the part's value is certainly no secret.
    pub(crate) fn is_public(&self) -> bool {
        match self.source {
            KeySource::Extension { id, .. } => {
                [TypeId::of::<Identity>(), TypeId::of::<ClientIp>()].contains(&id)
            }
            ref source => {
                matches!(source, KeySource::Address | KeySource::Route | KeySource::Path(_))
            }
        }
    }

    #[inline]
    pub(crate) fn needs_lookup(&self) -> bool {
        matches!(self.source, KeySource::Async(_))
    }

    pub(crate) fn reads_client_ip(&self) -> bool {
        match self.source {
            KeySource::Extension { id, .. } => id == TypeId::of::<ClientIp>(),
            ref source => matches!(source, KeySource::Sync(_) | KeySource::Async(_)),
        }
    }

    #[cfg(feature = "axum")]
    pub(crate) fn depends_on_path(&self) -> bool {
        matches!(self.source, KeySource::Route | KeySource::Path(_))
    }
}

pub(crate) fn look_up(
    parts: &[KeyPart],
    request: &Parts,
    route: Option<&str>,
    address: Option<IpAddr>,
) -> KeyLookup {
    let found = join_all(parts.iter().map(|part| {
        let value = match &part.source {
            KeySource::Async(key_of) => {
                Either::Left(runtime::within(LONGEST_LOOKUP, key_of(request)))
            }
            _ => {
                let mut value = Key::default();
                Either::Right(ready(Some(
                    part.append_value(request, route, &mut value).then_some(value),
                )))
            }
        };
        let part = part.clone();
        value.map(|value| (part, value))
    }));
    Box::pin(async move {
        let (mut key, mut is_late) = (Key::default(), false);
        for (part, value) in found.await {
            is_late |= value.is_none();
            if !append(value.flatten(), &mut key) {
                part.append_substitute(address.as_ref(), &mut key)?;
            }
        }
        Ok((key, is_late))
    })
}

#[cfg(feature = "axum")]
fn served_route(request: &Parts) -> Option<&str> {
    request.extensions.get::<axum::extract::MatchedPath>().map(axum::extract::MatchedPath::as_str)
}

#[cfg(not(feature = "axum"))]
fn served_route(_: &Parts) -> Option<&str> {
    None
}
