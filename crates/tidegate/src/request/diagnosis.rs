//! What the log says when a refusal may be the fault of the set-up: many clients on one key.
//!
//! A forwarding header can be a proxy's or a lying client's, so none of this changes a decision.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::{HeaderName, Version, request::Parts};
use tidegate_core::{Key, Micros};
use tidegate_memory::LogThrottle;

use super::{
    address::{ADDRESS_HEADERS, Client, Found, shows_a_proxy},
    forwarded::Syntax,
    key_by::{KeyFn, KeyPart, KeySource},
    platform,
    ranges::is_private,
};
use crate::{cause::Cause, telemetry};

const NO_ADDRESS: &str = "the request has no client address. Over TCP, serve the app with \
    `into_make_service_with_connect_info::<SocketAddr>()`. On a Unix socket or on Cloudflare \
    Workers, set `trusted_proxies = [\"platform\"]`, and `client_ip_header` to the header that the \
    proxy sets (in nginx: `proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;`). On AWS \
    Lambda, trust no header: insert the request context's source address as a `SocketAddr` extension";
const NO_ADDRESS_ON_LAMBDA: &str = "the request has no client address. On AWS Lambda a caller can \
    write the forwarding headers, so insert the request context's source address as a `SocketAddr` \
    extension, in a layer outside this one";

/// Remembers what a limiter has logged.
#[derive(Default)]
pub(crate) struct Diagnosis {
    has_logged_no_address: AtomicBool,
    has_warned_of_header: AtomicBool,
    has_warned_of_upgrade: AtomicBool,
    has_warned_of_private_peer: AtomicBool,
    /// One for each [`Found`], so that a client that lies cannot hide another kind of fault.
    throttles: [LogThrottle; Found::LaterEntry as usize + 1],
}

pub(crate) fn is_first_time(has_happened: &AtomicBool) -> bool {
    !has_happened.load(Relaxed) && !has_happened.swap(true, Relaxed)
}

impl Diagnosis {
    #[cold]
    pub(crate) fn no_address(&self) -> Cause {
        let advice = if platform::is_lambda() { NO_ADDRESS_ON_LAMBDA } else { NO_ADDRESS };
        if is_first_time(&self.has_logged_no_address) {
            tracing::error!(target: "tidegate", "{advice}");
        }
        Cause::NoClientAddress(advice)
    }

    #[cold]
    pub(crate) fn note_uncapped_upgrade(&self) {
        if is_first_time(&self.has_warned_of_upgrade) {
            tracing::warn!(
                target: "tidegate",
                "a connection was upgraded under an `in_flight` rule, which frees its permit; to cap \
                 WebSockets, take the `Permit` extractor in the handler and move it into the socket's task",
            );
        }
    }

    /// Warns of the commonest mistake before anyone is refused.
    #[inline]
    pub(crate) fn note_request(&self, client: &Client, header: &HeaderName, request: &Parts) {
        if client.found == Found::Peer
            && is_private(client.address)
            && !self.has_warned_of_header.load(Relaxed)
            && request.headers.contains_key(header)
            && is_first_time(&self.has_warned_of_header)
        {
            tracing::warn!(
                target: "tidegate",
                header = header.as_str(),
                "a peer on a private address sent a forwarding header, which is ignored; if it is \
                 your proxy, all its clients share one limit until it is in `trusted_proxies`",
            );
        }
    }

    /// Speaks up if `rule` refused the request under what may be a proxy's address.
    /// `header` is the `client_ip_header`.
    pub(crate) fn note_refusal(
        &self,
        rule: &str,
        now: Micros,
        client: Client,
        header: &HeaderName,
        request: &Parts,
    ) {
        let Client { address, found } = client;
        let is_private_peer = found == Found::Peer && is_private(address);
        let is_suspect = match found {
            Found::PeerAsIntended => false,
            // Unless told otherwise, nginx adds no header and speaks HTTP/1.0.
            Found::Peer => {
                shows_a_proxy(&request.headers)
                    || (is_private_peer && request.version == Version::HTTP_10)
            }
            Found::SilentProxy | Found::Unreadable | Found::LaterEntry => true,
            Found::TrustedFirstEntry => client.header_naming_another(request).is_some(),
            Found::FirstEntry => client.header_naming_another(request) == Some("cf-connecting-ip"),
        };
        if is_suspect {
            telemetry::count_proxy_refusal(rule);
            if self.throttles[found as usize].is_due(now) {
                let fix = fix(client, header.as_str(), request);
                tracing::error!(
                    target: "tidegate",
                    rule,
                    "a request was refused under the address {address}. If that is your proxy, all \
                     its clients share one limit: {fix}",
                );
            }
        } else if is_private_peer && is_first_time(&self.has_warned_of_private_peer) {
            let fix = fix(client, header.as_str(), request);
            tracing::warn!(
                target: "tidegate",
                rule,
                "a peer on a private address was refused. If it is a proxy, all its clients share \
                 one limit: {fix}. If there is no proxy, say so with `trusted_proxies = []`",
            );
        }
    }
}

/// The settings that would find the client behind `proxy`.
fn fix(proxy: Client, header: &str, request: &Parts) -> String {
    let trust =
        format!("add `trusted_proxies = [\"{}\"]` to [http], or extend that list", proxy.address);
    let read = |other: &str| format!("set `client_ip_header = \"{other}\"`");
    let mut sent = [header]
        .into_iter()
        .chain(ADDRESS_HEADERS)
        .filter(|&name| request.headers.contains_key(name));
    let send = || format!("have the proxy put the client's address in {header}");
    match proxy.found {
        Found::Peer | Found::PeerAsIntended => match sent.next() {
            Some(name) if name == header => trust,
            Some(other) => format!("{trust}, and {}", read(other)),
            None => format!("{trust}, and {}", send()),
        },
        Found::LaterEntry => trust,
        Found::SilentProxy => sent.next().map_or_else(send, read),
        Found::Unreadable => send(),
        Found::FirstEntry | Found::TrustedFirstEntry => {
            let other = proxy.header_naming_another(request).unwrap_or(header);
            format!(
                "if it is the only way in, {} and list the peers in `trusted_proxies`",
                read(other)
            )
        }
    }
}

/// Warns of a rule that is keyed by a list of hops, whose first entry the client writes. It does so
/// once in a process, since rules are built again for each reload.
pub(crate) fn check_key(rule: &str, parts: &[KeyPart]) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    for part in parts {
        if let KeySource::Header(name) = &part.source
            && Syntax::of(name).has_hops()
            && is_first_time(&HAS_WARNED)
        {
            tracing::error!(
                target: "tidegate",
                rule,
                "the rule is keyed by {name}, in which a client can write a new key for each \
                 request; key by \"ip\", and list your proxies in `trusted_proxies`",
            );
        }
    }
}

/// Warns, once, if `rule` refused `request` under a `key` in which the address stood in for a part.
/// `parts` are the rule's own, and `layers_key` applies if it has none.
pub(crate) fn warn_of_missing_key(
    has_warned: &AtomicBool,
    rule: &str,
    key: &Key,
    parts: Option<&[KeyPart]>,
    layers_key: Option<&KeyFn>,
    request: &Parts,
) {
    let is_missing = |part: &&KeyPart| {
        !part.is_address() && !part.append_value(request, None, &mut Key::default())
    };
    let missing = match (parts, layers_key) {
        _ if has_warned.load(Relaxed) => None,
        (Some(parts), _)
            if key.address_count() > parts.iter().filter(|it| it.is_address()).count() =>
        {
            parts.iter().find(is_missing).map(|part| part.source.to_string())
        }
        (None, Some(key_of)) if key_of(request).is_none() => Some("key".into()),
        _ => None,
    };
    if let Some(missing) = missing.filter(|_| is_first_time(has_warned)) {
        tracing::warn!(
            target: "tidegate",
            rule,
            "a request had no {missing}, so it was counted and refused by its address. If it \
             should have had one, check that this layer is inside the one that authenticates \
             or routes; a `required` key makes this an error",
        );
    }
}
