//! The syntax of forwarding headers.
//!
//! Lines are read from the right only. The left end is the client's to write, and an open quote
//! there must not swallow what a proxy appended.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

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
    pub(super) fn has_hops(self) -> bool {
        matches!(self, Self::List | Self::Forwarded)
    }

    /// Each entry's address, or `None` for one that does not parse.
    pub(super) fn hops_from_right(self, line: &[u8]) -> impl Iterator<Item = Option<IpAddr>> {
        split_from_right(line, b',', self == Self::Forwarded).map(move |entry| match self {
            Self::List | Self::Single => parse_node(entry),
            Self::Forwarded => parse_node(for_parameter(entry)?),
            Self::AlwaysWithPort => {
                parse_node(&entry[..entry.iter().rposition(|&byte| byte == b':')?])
            }
        })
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

/// The one `for` of a `Forwarded` element, without its quotes.
fn for_parameter(element: &[u8]) -> Option<&[u8]> {
    let mut values = split_from_right(element, b';', true).filter_map(|pair| {
        let (name, value) = pair.split_at_checked(4)?;
        name.eq_ignore_ascii_case(b"for=").then_some(value)
    });
    match (values.next()?, values.next()) {
        ([b'"', value @ .., b'"'] | value, None) => Some(value),
        _ => None,
    }
}

/// An address with or without a port, which may be obfuscated (`_name`).
fn parse_node(node: &[u8]) -> Option<IpAddr> {
    let node = str::from_utf8(node).ok()?;
    if let Ok(address) = node.parse::<IpAddr>() {
        return Some(address.to_canonical());
    }
    let is_port = |port: &str| port.starts_with('_') || port.parse::<u16>().is_ok();
    let host =
        node.rsplit_once(':').filter(|(_, port)| is_port(port)).map_or(node, |(host, _)| host);
    match host.strip_prefix('[') {
        Some(v6) => v6.strip_suffix(']')?.parse::<Ipv6Addr>().ok().map(|v6| v6.to_canonical()),
        None => host.parse::<Ipv4Addr>().ok().map(IpAddr::V4),
    }
}
