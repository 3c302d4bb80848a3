//! Who sent a request.

use std::net::{IpAddr, SocketAddr};

use http::{Extensions, HeaderMap, HeaderName, header::HOST, request::Parts};
use tidegate_core::{ConfigError, Key, ToKey, unwrap_ipv4};

use super::{
    forwarded::Syntax,
    platform::Platform,
    ranges::{Ranges, is_private},
};

/// The headers in which proxies commonly name a client. Advice names the first that a request has.
pub(crate) const ADDRESS_HEADERS: [&str; 11] = [
    "x-forwarded-for",
    "x-real-ip",
    "forwarded",
    "cf-connecting-ip",
    "fly-client-ip",
    "true-client-ip",
    "cloudfront-viewer-address",
    "x-azure-socketip",
    "x-envoy-external-address",
    "fastly-client-ip",
    "x-client-ip",
];
/// Headers that show a proxy, and name no client.
const OTHER_PROXY_HEADERS: [&str; 3] = ["x-forwarded-proto", "x-forwarded-host", "via"];

/// The client's address as the layer found it, through trusted proxies.
///
/// With the feature `axum` it is an extractor. Key, plan, cost and exemption closures find it in
/// the extensions:
///
/// ```
/// use tidegate::{ClientIp, Rule};
///
/// let rule = Rule::new(100, "1m")
///     .exempt_when(|request| request.extensions.get().is_some_and(|ClientIp(ip)| ip.is_loopback()));
/// ```
///
/// An exemption closure grants nothing by the address of a proxy that relays someone else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientIp(pub IpAddr);

impl ToKey for ClientIp {
    fn append_to(&self, key: &mut Key) {
        self.0.append_to(key);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Client {
    pub(crate) address: IpAddr,
    pub(crate) found: Found,
}

/// Where the search for a client ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Found {
    /// At a peer that is not trusted.
    Peer,
    /// At a peer, where the settings or the platform leave no other proxy to ask about.
    PeerAsIntended,
    /// At a trusted peer that did not send the header.
    SilentProxy,
    /// At a trusted proxy whose entry has no address.
    Unreadable,
    /// At the header's first entry, which is not trusted.
    FirstEntry,
    /// At the header's first entry, which is trusted like all after it.
    TrustedFirstEntry,
    /// At an entry that is not trusted, and has others before it.
    LaterEntry,
}

impl Client {
    /// Whether the address may be that of a proxy which relays someone else. Such a request gets
    /// none of the address's privileges. This reads every header, so ask only when it matters.
    pub(crate) fn is_relaying(&self, request: &Parts) -> bool {
        match self.found {
            Found::Peer | Found::PeerAsIntended | Found::SilentProxy => {
                shows_a_proxy(&request.headers)
            }
            Found::Unreadable | Found::LaterEntry => true,
            Found::TrustedFirstEntry => self.header_naming_another(request).is_some(),
            Found::FirstEntry => false,
        }
    }

    /// A header with a single address that is public and not this client's.
    pub(crate) fn header_naming_another<'a>(&self, request: &'a Parts) -> Option<&'a str> {
        let mut headers = request.headers.iter();
        let (name, _) = headers.find(|&(name, value)| {
            let is_another = |other: IpAddr| other != self.address && !is_private(other);
            ADDRESS_HEADERS.contains(&name.as_str())
                && !Syntax::of(name).has_hops()
                && Syntax::of(name).parse(value.as_bytes()).is_some_and(is_another)
        })?;
        Some(name.as_str())
    }
}

pub(crate) fn shows_a_proxy(headers: &HeaderMap) -> bool {
    let mut names = headers.keys().map(HeaderName::as_str);
    names.any(|name| ADDRESS_HEADERS.contains(&name) || OTHER_PROXY_HEADERS.contains(&name))
}

/// A list of `trusted_proxies`.
#[derive(Clone, Default)]
pub(crate) struct Trust {
    ranges: Ranges,
    /// Whether the header counts when there is no peer at all.
    without_peer: bool,
    /// If so, only the last entry of a header is sure to be a proxy's work.
    has_everyone: bool,
}

impl Trust {
    #[inline]
    pub(crate) fn has_anyone(&self) -> bool {
        self.without_peer || !self.ranges.is_empty()
    }
}

/// Whose word about the client's address counts, and where to read it.
pub(crate) struct Proxies {
    /// `None` if `trusted_proxies` is not set.
    pub(crate) trust: Option<Trust>,
    pub(crate) header: HeaderName,
    syntax: Syntax,
    platform: Option<&'static Platform>,
}

impl Proxies {
    pub(crate) fn new(
        header: Option<&str>,
        trusted: Option<&[String]>,
    ) -> Result<Self, ConfigError> {
        let name = header.unwrap_or(ADDRESS_HEADERS[0]);
        let invalid =
            |_| ConfigError::new("client_ip_header", format!("{name:?} is not a header name"));
        let header = HeaderName::try_from(name.trim()).map_err(invalid)?;
        let proxies = Self {
            trust: None,
            syntax: Syntax::of(&header),
            header,
            platform: Platform::current(),
        };
        Ok(Self { trust: trusted.map(|peers| proxies.parse_trust(peers)).transpose()?, ..proxies })
    }

    /// Reads a list of `trusted_proxies`, for use with this header.
    pub(crate) fn parse_trust(&self, peers: &[impl AsRef<str>]) -> Result<Trust, ConfigError> {
        let is_platform = |peer: &&str| peer.trim().eq_ignore_ascii_case("platform");
        let (platform, ranges): (Vec<&str>, Vec<&str>) =
            peers.iter().map(AsRef::as_ref).partition(is_platform);
        let ranges = Ranges::parse("trusted_proxies", &ranges)?;
        let has_everyone = ranges.has_everyone();
        if has_everyone && self.syntax.has_hops() {
            let reason = format!(
                "trusting every address lets any client choose its own in {}; list your proxies' \
                 ranges, or set `client_ip_header` to a header that your proxy overwrites",
                self.header,
            );
            return Err(ConfigError::new("trusted_proxies", reason));
        }
        Ok(Trust { ranges, without_peer: !platform.is_empty(), has_everyone })
    }

    /// Puts the request's client in `client`. `trust` is a layer's own list, in place of the rules'.
    #[inline(always)]
    pub(crate) fn find_client(
        &self,
        trust: Option<&Trust>,
        request: &Parts,
        client: &mut Option<Client>,
    ) {
        // Written in place, since copying an address that was just written stalls the processor.
        match peer(&request.extensions) {
            Some(SocketAddr::V4(peer)) => {
                *client = Some(Client { address: IpAddr::V4(*peer.ip()), found: Found::Peer })
            }
            peer => {
                *client =
                    peer.map(|peer| Client { address: unwrap_ipv4(peer.ip()), found: Found::Peer })
            }
        }
        let trust = trust.or(self.trust.as_ref());
        if trust.is_some() || self.platform.is_some() {
            *client = self.look_behind(client.map(|peer| peer.address), trust, request);
        }
    }

    fn look_behind(
        &self,
        peer: Option<IpAddr>,
        trust: Option<&Trust>,
        request: &Parts,
    ) -> Option<Client> {
        let direct = |found| peer.map(|address| Client { address, found });
        match (trust, peer, self.platform) {
            (Some(trust), Some(address), _) if trust.ranges.contains(address) => {
                self.walk(trust, request, peer)
            }
            (Some(trust), None, _) if trust.without_peer && !self.is_written_by_caller(request) => {
                self.walk(trust, request, None)
            }
            (Some(trust), ..) if !trust.has_anyone() => direct(Found::PeerAsIntended),
            (None, _, Some(platform)) if peer.is_none_or(|peer| platform.may_be_proxy(peer)) => {
                named_by(platform, request).or(direct(Found::PeerAsIntended))
            }
            _ => direct(Found::Peer),
        }
    }

    /// Reads from the right, where our own proxies wrote, up to the first address that is not
    /// one of them. An entry that does not parse ends the walk at the last trusted hop.
    fn walk(&self, trust: &Trust, request: &Parts, peer: Option<IpAddr>) -> Option<Client> {
        let lines = request.headers.get_all(&self.header).iter().rev();
        let mut entries = lines.flat_map(|line| self.syntax.entries_from_right(line.as_bytes()));
        let mut nearest = peer.map(|address| Client { address, found: Found::SilentProxy });
        while let Some(entry) = entries.next() {
            let Some(address) = self.syntax.parse(entry) else {
                return nearest.map(|proxy| Client { found: Found::Unreadable, ..proxy });
            };
            if !self.syntax.has_hops() {
                return Some(Client { address, found: Found::FirstEntry });
            } else if trust.has_everyone || !trust.ranges.contains(address) {
                let found = entries.next().map_or(Found::FirstEntry, |_| Found::LaterEntry);
                return Some(Client { address, found });
            }
            nearest = Some(Client { address, found: Found::TrustedFirstEntry });
        }
        nearest
    }

    /// A Lambda function URL keeps only the first entry of `X-Forwarded-For`.
    fn is_written_by_caller(&self, request: &Parts) -> bool {
        let host = || request.uri.host().or_else(|| request.headers.get(HOST)?.to_str().ok());
        self.syntax.has_hops()
            && host().is_some_and(|host| {
                host.split('.').any(|label| label.eq_ignore_ascii_case("lambda-url"))
            })
    }
}

fn named_by(platform: &Platform, request: &Parts) -> Option<Client> {
    let line = request.headers.get_all(&platform.header).iter().next_back()?;
    let address =
        Syntax::Single.parse(Syntax::Single.entries_from_right(line.as_bytes()).next()?)?;
    platform.announce();
    Some(Client { address, found: Found::FirstEntry })
}

#[inline(always)]
fn peer(extensions: &Extensions) -> Option<&SocketAddr> {
    #[cfg(all(feature = "axum", not(all(target_arch = "wasm32", target_os = "unknown"))))]
    {
        use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
        if let Some(ConnectInfo(peer)) = extensions.get() {
            return Some(peer);
        }
        if let Some(MockConnectInfo(peer)) = extensions.get() {
            return Some(peer);
        }
    }
    #[cfg(feature = "tonic")]
    {
        use tonic::transport::server::{Connected, TcpConnectInfo};
        // tonic exports this type by name only when it has a TLS provider.
        type Tls =
            <tokio_rustls::server::TlsStream<tokio::net::TcpStream> as Connected>::ConnectInfo;
        let behind_tls = || extensions.get::<Tls>().map(Tls::get_ref);
        if let Some(info) = extensions.get::<TcpConnectInfo>().or_else(behind_tls) {
            return info.remote_addr.as_ref();
        }
    }
    extensions.get()
}
