//! Reading a key's parts back.

use std::net::{IpAddr, Ipv6Addr};

use super::{DEFAULT_IPV6_PREFIX, IPV4, IPV6_56, IPV6_PREFIX, IPV6_WHOLE, Key, TEXT, unwrap_ipv4};

/// One part of a [`Key`]. Keys are often secrets, so take care where it is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyPart<'a> {
    /// Text, a header's value or an integer's digits. It need not be UTF-8.
    Text(&'a [u8]),
    /// An address, or the IPv6 network that a rule has grouped one into.
    Address {
        /// The address, or one that stands for the network.
        address: IpAddr,
        /// How many of its leading bits count: 32 for IPv4, and 128 for a whole IPv6 address.
        prefix: u8,
    },
}

impl Key {
    /// The key's parts, in order. A key made of their text and addresses names the same counter
    /// under the same rule.
    ///
    /// ```
    /// # use tidegate_core::{Key, KeyPart};
    /// let key = Key::new(("user", 7));
    /// assert!(key.parts().eq([KeyPart::Text(b"user"), KeyPart::Text(b"7")]));
    /// ```
    pub fn parts(&self) -> impl Iterator<Item = KeyPart<'_>> {
        self.encoded_parts().map(|(_, tag, body)| match tag {
            TEXT => KeyPart::Text(&body[4..]),
            IPV4 => KeyPart::Address { address: padded::<4>(body).into(), prefix: 32 },
            IPV6_56 => network(body, DEFAULT_IPV6_PREFIX),
            IPV6_PREFIX => network(&body[1..], body[0]),
            _ => network(body, 128),
        })
    }

    /// How many of the key's parts are addresses.
    #[doc(hidden)]
    pub fn address_count(&self) -> usize {
        self.encoded_parts().filter(|&(_, tag, _)| tag != TEXT).count()
    }

    pub(super) fn first_whole_address(&self) -> Option<usize> {
        self.encoded_parts().find(|&(_, tag, _)| tag == IPV6_WHOLE).map(|(at, ..)| at)
    }

    /// Where each part starts, its tag, and the bytes after that.
    fn encoded_parts(&self) -> impl Iterator<Item = (usize, u8, &[u8])> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let (at, (&tag, rest)) = (next, self.bytes.get(next..)?.split_first()?);
            let length = match tag {
                TEXT => 4 + u32::from_le_bytes(*rest.first_chunk()?) as usize,
                IPV4 => 4,
                IPV6_56 => 7,
                IPV6_PREFIX => 17,
                _ => 16,
            };
            next += 1 + length;
            Some((at, tag, rest.get(..length)?))
        })
    }
}

fn padded<const LENGTH: usize>(start: &[u8]) -> [u8; LENGTH] {
    std::array::from_fn(|index| start.get(index).copied().unwrap_or(0))
}

fn network(start: &[u8], prefix: u8) -> KeyPart<'static> {
    let mut address = Ipv6Addr::from(padded(start));
    // The first address of a network around the NAT64 prefix would be read as an IPv4 one.
    if unwrap_ipv4(address.into()).is_ipv4() {
        address |= Ipv6Addr::from_bits(1 << 32);
    }
    KeyPart::Address { address: address.into(), prefix }
}
