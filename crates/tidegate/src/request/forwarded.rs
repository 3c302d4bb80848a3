//! The syntax of forwarding headers.
//!
//! Lines are read from the right only. The left end is the client's to write, and an open quote
//! there must not swallow what a proxy appended.

use std::{
    borrow::Cow,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use http::HeaderName;
use tidegate_core::unwrap_ipv4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Syntax {
    /// `X-Forwarded-For`.
    List,
    /// RFC 7239.
    Forwarded,
    /// One address, such as `CF-Connecting-IP`.
    Single,
    /// CloudFront's one address, which has a port even after IPv6 without brackets.
    AlwaysWithPort,
}

impl Syntax {
    pub(super) fn of(header: &HeaderName) -> Self {
        match header.as_str() {
            "x-forwarded-for" => Self::List,
            "forwarded" => Self::Forwarded,
            "cloudfront-viewer-address" => Self::AlwaysWithPort,
            _ => Self::Single,
        }
    }

    pub(super) fn has_hops(self) -> bool {
        matches!(self, Self::List | Self::Forwarded)
    }

    /// The entries of one header line.
    #[inline]
    pub(super) fn entries_from_right(self, line: &[u8]) -> impl Iterator<Item = &[u8]> {
        // RFC 9110 has empty elements ignored. In the headers without an RFC, an empty entry is
        // a proxy's unset variable, and what stands left of it is the client's to write.
        let is_standard = self == Self::Forwarded;
        split_from_right(line, b',', is_standard).filter(move |it| !(is_standard && it.is_empty()))
    }

    /// The address in an entry, if it has one.
    #[inline]
    pub(super) fn parse(self, entry: &[u8]) -> Option<IpAddr> {
        match self {
            Self::List | Self::Single => parse_node(entry),
            Self::Forwarded => parse_node(&for_parameter(entry)?),
            Self::AlwaysWithPort => {
                parse_node(&entry[..entry.iter().rposition(|&byte| byte == b':')?])
            }
        }
        .map(unwrap_ipv4)
    }
}

fn split_from_right(
    text: &[u8],
    separator: u8,
    honours_quotes: bool,
) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(text);
    std::iter::from_fn(move || {
        let text = rest.take()?;
        let mut is_quoted = false;
        for (at, &byte) in text.iter().enumerate().rev() {
            if byte == separator && !is_quoted {
                rest = Some(&text[..at]);
                return Some(text[at + 1..].trim_ascii());
            } else if byte == b'"' && honours_quotes {
                let backslashes =
                    text[..at].iter().rev().take_while(|&&byte| byte == b'\\').count();
                is_quoted ^= backslashes % 2 == 0;
            }
        }
        Some(text.trim_ascii())
    })
}

/// The one `for` of a `Forwarded` element, without its quotes and escapes.
fn for_parameter(element: &[u8]) -> Option<Cow<'_, [u8]>> {
    let mut values = split_from_right(element, b';', true).filter_map(|pair| {
        let (name, value) = pair.split_at_checked(4)?;
        name.eq_ignore_ascii_case(b"for=").then_some(value)
    });
    match (values.next()?, values.next()) {
        ([b'"', value @ .., b'"'], None) if value.contains(&b'\\') => {
            let mut bytes = value.iter().copied();
            let unescaped =
                || bytes.next().and_then(|it| if it == b'\\' { bytes.next() } else { Some(it) });
            Some(std::iter::from_fn(unescaped).collect())
        }
        ([b'"', value @ .., b'"'] | value, None) => Some(value.into()),
        _ => None,
    }
}

/// An address with or without a port, which may be obfuscated (`_name`).
fn parse_node(node: &[u8]) -> Option<IpAddr> {
    let node = str::from_utf8(node).ok()?;
    if let Ok(address) = node.parse::<IpAddr>() {
        return Some(address);
    }
    let is_port = |port: &str| port.starts_with('_') || port.parse::<u16>().is_ok();
    let host =
        node.rsplit_once(':').filter(|(_, port)| is_port(port)).map_or(node, |(host, _)| host);
    match host.strip_prefix('[') {
        Some(v6) => v6.strip_suffix(']')?.parse::<Ipv6Addr>().ok().map(IpAddr::V6),
        None => host.parse::<Ipv4Addr>().ok().map(IpAddr::V4),
    }
}
