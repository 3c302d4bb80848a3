//! Who is being limited.

mod bytes;
mod parts;

use std::{
    borrow::Cow,
    fmt,
    hash::{Hash, Hasher},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use bytes::KeyBytes;
pub use parts::KeyPart;
use sha2::{Digest as _, Sha256};
use smallvec::SmallVec;

// Stored keys are digests of this encoding, so it cannot change without a migration.
const TEXT: u8 = b't';
const IPV4: u8 = b'4';
/// The 7 bytes of a /56.
const IPV6_56: u8 = b'6';
/// Any other prefix: its length, and the 16 bytes of its first address.
const IPV6_PREFIX: u8 = b'p';
/// A whole address that no rule has grouped yet. This form is never stored.
const IPV6_WHOLE: u8 = b'w';

/// A subscriber is often given a whole /56 to rotate through.
pub const DEFAULT_IPV6_PREFIX: u8 = 56;

/// The IPv4 address inside an IPv4-mapped or NAT64 address, or else `address` itself.
#[inline(always)]
pub fn unwrap_ipv4(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(v6) if matches!(v6.segments(), [0x64, 0xff9b, 0, 0, 0, 0, _, _]) => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        IpAddr::V6(v6) => v6.to_canonical(),
    }
}

/// A client's key, built from anything that is [`ToKey`]. Keys are often secrets, so `Debug`
/// shows nothing of it.
#[derive(Clone)]
pub struct Key {
    bytes: KeyBytes,
    /// Whether any part is an [`IPV6_WHOLE`].
    is_ungrouped: bool,
}

impl Key {
    /// The key with no parts.
    #[doc(hidden)]
    pub const EMPTY: Self = Self { bytes: KeyBytes::EMPTY, is_ungrouped: false };

    /// The key of `value`.
    #[inline]
    pub fn new(value: impl ToKey) -> Self {
        let mut key = Self::default();
        value.append_to(&mut key);
        key
    }

    /// The key of the text that `value` displays as, such as a `Uuid`'s. It equals the key of that
    /// text, in an override too, and takes no allocation for up to 50 bytes.
    ///
    /// ```
    /// # use tidegate_core::Key;
    /// assert_eq!(Key::display(format_args!("{:04x}", 255)), Key::new("00ff"));
    /// ```
    pub fn display(value: impl fmt::Display) -> Self {
        struct Text(SmallVec<[u8; 64]>);

        impl fmt::Write for Text {
            fn write_str(&mut self, piece: &str) -> fmt::Result {
                self.0.extend_from_slice(piece.as_bytes());
                Ok(())
            }
        }

        let mut text = Text(SmallVec::new());
        // Only `value` itself can fail, and then it has no more to say.
        let _ = fmt::write(&mut text, format_args!("{value}"));
        Self::new(&text.0[..])
    }

    /// The encoding, in which no two different keys are equal.
    #[doc(hidden)]
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// What shared stores keep in place of the key.
    pub fn digest(&self) -> Digest {
        let hash = Sha256::digest(self.grouped_by_default().as_bytes());
        Digest(std::array::from_fn(|index| hash[index]))
    }

    /// Reduces each IPv6 address in the key to its first `prefix` bits, once.
    #[doc(hidden)]
    #[inline(always)]
    pub fn group_ipv6(&mut self, prefix: u8) {
        if self.is_ungrouped {
            self.group_whole_addresses(prefix);
        }
    }

    fn group_whole_addresses(&mut self, prefix: u8) {
        while let Some(at) = self.first_whole_address() {
            let address =
                Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|n| self.bytes[at + 1 + n]));
            // Each address of a local NAT64 prefix (RFC 8215) stands for another IPv4 client.
            let is_translated = matches!(address.segments(), [0x64, 0xff9b, 1, ..]);
            let prefix = if is_translated { 128 } else { prefix };
            let network =
                (address.to_bits() & !u128::MAX.unbounded_shr(prefix.into())).to_be_bytes();
            let (before, after, mut grouped) =
                (&self.bytes[..at], &self.bytes[at + 17..], KeyBytes::EMPTY);
            match prefix {
                DEFAULT_IPV6_PREFIX => grouped.extend([before, &[IPV6_56], &network[..7], after]),
                _ => grouped.extend([before, &[IPV6_PREFIX, prefix], &network, after]),
            }
            self.bytes = grouped;
        }
        self.is_ungrouped = false;
    }

    /// The address that is the whole key, unless [`Key::group_ipv6`] has reduced it.
    #[doc(hidden)]
    #[inline]
    pub fn as_address(&self) -> Option<IpAddr> {
        match self.bytes.split_first()? {
            (&IPV4, octets) => <[u8; 4]>::try_from(octets).ok().map(IpAddr::from),
            (&IPV6_WHOLE, octets) => <[u8; 16]>::try_from(octets).ok().map(IpAddr::from),
            _ => None,
        }
    }

    fn grouped_by_default(&self) -> Cow<'_, Self> {
        let mut key = Cow::Borrowed(self);
        if self.is_ungrouped {
            key.to_mut().group_ipv6(DEFAULT_IPV6_PREFIX);
        }
        key
    }
}

impl Default for Key {
    #[inline]
    fn default() -> Self {
        Self::EMPTY
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.grouped_by_default().as_bytes() == other.grouped_by_default().as_bytes()
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.grouped_by_default().bytes.hash(state);
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// The first 128 bits of the SHA-256 of a [`Key`]. It displays as 32 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Digest(pub [u8; 16]);

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Digest({self})")
    }
}

/// A value that names a client: text, a `HeaderValue`, an integer, an IP address, a tuple of them,
/// or `()` for a global rule. For any other value that is `Display`, use [`Key::display`].
///
/// `7` and `"7"` are one key. Text never equals an address. An IPv4-mapped or NAT64 address is its
/// IPv4 address, and IPv6 addresses are grouped by the rule's prefix, which is /56 by default.
///
/// ```
/// # use tidegate_core::{Key, ToKey};
/// struct UserId(u64);
///
/// impl ToKey for UserId {
///     fn append_to(&self, key: &mut Key) {
///         self.0.append_to(key);
///     }
/// }
/// assert_eq!(Key::new(UserId(7)), Key::new("7"));
/// ```
#[diagnostic::on_unimplemented(
    note = "a key is text, a `HeaderValue`, an integer, an `IpAddr`, a tuple of them, or `()` for a global rule",
    note = "for a value that is `Display`, such as a `Uuid`, write `Key::display(&value)`"
)]
pub trait ToKey {
    /// Adds this value's parts to `key`.
    fn append_to(&self, key: &mut Key);

    /// The text that is the whole key, if it is at hand. It can then be hashed with no copy.
    #[doc(hidden)]
    #[inline]
    fn as_text(&self) -> Option<&[u8]> {
        None
    }
}

impl ToKey for Key {
    #[inline]
    fn append_to(&self, key: &mut Key) {
        key.bytes.extend([&self.bytes]);
        key.is_ungrouped |= self.is_ungrouped;
    }

    #[inline]
    fn as_text(&self) -> Option<&[u8]> {
        let (&[tag, length @ ..], text) = self.bytes.split_first_chunk::<5>()?;
        (tag == TEXT && u32::from_le_bytes(length) as usize == text.len()).then_some(text)
    }
}

impl ToKey for [u8] {
    #[inline(always)]
    fn append_to(&self, key: &mut Key) {
        // The length keeps ("ab", "c") apart from ("a", "bc").
        key.bytes.extend([&[TEXT], &(self.len() as u32).to_le_bytes(), self]);
    }

    #[inline]
    fn as_text(&self) -> Option<&[u8]> {
        Some(self)
    }
}

impl ToKey for IpAddr {
    #[inline(always)]
    fn append_to(&self, key: &mut Key) {
        match unwrap_ipv4(*self) {
            IpAddr::V4(address) => key.bytes.extend([&[IPV4], &address.octets()]),
            IpAddr::V6(address) => {
                key.bytes.extend([&[IPV6_WHOLE], &address.octets()]);
                key.is_ungrouped = true;
            }
        }
    }
}

macro_rules! key_by {
    (|$value:ident| $convert:expr => $($type:ty),+) => {$(
        impl ToKey for $type {
            #[inline(always)]
            fn append_to(&self, key: &mut Key) {
                let $value = self;
                $convert.append_to(key);
            }
        }
    )+};
}

key_by!(|address| IpAddr::from(*address) => Ipv4Addr, Ipv6Addr);
key_by!(|number| itoa::Buffer::new().format(*number) =>
    u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);

/// Types that lend out another key.
macro_rules! key_by_reference {
    ($(impl<$($inner:ident)?> $type:ty: |$value:ident| $lend:expr;)+) => {$(
        impl$(<$inner: ToKey + ?Sized>)? ToKey for $type {
            #[inline(always)]
            fn append_to(&self, key: &mut Key) {
                let $value = self;
                $lend.append_to(key);
            }

            #[inline]
            fn as_text(&self) -> Option<&[u8]> {
                let $value = self;
                $lend.as_text()
            }
        }
    )+};
}

key_by_reference! {
    impl<> str: |text| text.as_bytes();
    impl<> String: |text| text.as_bytes();
    impl<> Cow<'_, str>: |text| text.as_bytes();
    impl<> Vec<u8>: |bytes| bytes[..];
    impl<T> &T: |pointer| **pointer;
    impl<T> Box<T>: |pointer| **pointer;
    impl<T> Arc<T>: |pointer| **pointer;
}
#[cfg(feature = "http")]
key_by_reference!(impl<> http::HeaderValue: |value| value.as_bytes().trim_ascii(););

impl ToKey for () {
    #[inline]
    fn append_to(&self, _: &mut Key) {}
}

macro_rules! key_by_tuple {
    ($($part:ident $index:tt),+) => {
        impl<$($part: ToKey),+> ToKey for ($($part,)+) {
            #[inline]
            fn append_to(&self, key: &mut Key) {
                $(self.$index.append_to(key);)+
            }
        }
    };
}

key_by_tuple!(A 0, B 1);
key_by_tuple!(A 0, B 1, C 2);
key_by_tuple!(A 0, B 1, C 2, D 3);
