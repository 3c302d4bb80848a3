//! Sets of addresses.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};
use tidegate_core::{ConfigError, unwrap_ipv4};

/// The first and last address of each range, in order and without overlaps.
#[derive(Clone, Default)]
pub(crate) struct Ranges(Box<[(IpAddr, IpAddr)]>);

/// Reads a range or one address. One that only wraps IPv4 addresses becomes their range.
pub(crate) fn parse_range(field: &str, text: &str) -> Result<IpNet, ConfigError> {
    let text = text.trim();
    let range = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    let reason = || format!(r#"{text:?} is not an address or a range such as "10.0.0.0/8""#);
    let range: IpNet = range.map_err(|_| ConfigError::new(field, reason()))?;
    Ok(match (unwrap_ipv4(range.addr()), range.prefix_len().checked_sub(96)) {
        (IpAddr::V4(wrapped), Some(length)) => Ipv4Net::new_assert(wrapped, length).into(),
        _ => range,
    })
}

impl Ranges {
    pub(crate) fn parse(field: &str, texts: &[impl AsRef<str>]) -> Result<Self, ConfigError> {
        let ranges = texts.iter().map(|text| parse_range(field, text.as_ref()));
        let merged = IpNet::aggregate(&ranges.collect::<Result<_, _>>()?);
        Ok(Self(merged.iter().map(|range| (range.network(), range.broadcast())).collect()))
    }

    #[inline]
    pub(crate) fn contains(&self, address: IpAddr) -> bool {
        let next = self.0.partition_point(|&(_, last)| last < address);
        self.0.get(next).is_some_and(|&(first, _)| first <= address)
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether this is all of IPv4 or all of IPv6.
    pub(super) fn has_everyone(&self) -> bool {
        let everyone = [Ipv4Net::default().into(), IpNet::V6(Default::default())];
        everyone.iter().any(|all| self.0.contains(&(all.network(), all.broadcast())))
    }
}

#[inline]
pub(super) fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => {
            let is_carrier_grade = matches!(v4.octets(), [100, 64..128, ..]);
            v4.is_private() || v4.is_loopback() || v4.is_link_local() || is_carrier_grade
        }
        IpAddr::V6(v6) => v6.is_loopback() || v6.is_unique_local() || v6.is_unicast_link_local(),
    }
}
