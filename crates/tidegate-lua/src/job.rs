//! A call with its keys named as the server stores them.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use smallvec::SmallVec;
use tidegate_core::{Ask, Digest, Micros, Op, StoreError, StoreErrorKind};
use tidegate_store::{Call, Item};

/// The version of the key names and of the values that the script stores.
const FORMAT_VERSION: &str = "1";
/// The script's index of keys has two digits, which a full batch of such calls must fit.
const MOST_ITEMS: usize = 1_024;

/// What every stored key starts with.
#[derive(Clone, Debug)]
pub struct Prefix(Arc<str>);

impl Default for Prefix {
    fn default() -> Self {
        Self("tidegate".into())
    }
}

impl Prefix {
    /// Checks `prefix`.
    ///
    /// # Errors
    ///
    /// If it is empty or has a brace.
    pub fn new(prefix: &str) -> Result<Self, StoreError> {
        if prefix.is_empty() || prefix.contains(['{', '}']) {
            let message = format!(
                "the key prefix {prefix:?} must not be empty or have braces, which would put every \
                 client in one Cluster slot"
            );
            return Err(StoreError::new(StoreErrorKind::Config, message));
        }
        Ok(Self(prefix.into()))
    }

    /// Such as `tidegate:1:{DIGEST}:s15m:login`, for a sliding window of 15 minutes. The braces keep
    /// all of one client's rules in one Cluster slot.
    fn key(&self, item: &Item) -> String {
        let tag = hash_tag(&item.key);
        let tag = str::from_utf8(&tag).expect("base64 is ASCII");
        let mut name = String::with_capacity(self.0.len() + item.rule.len() + 32);
        name.extend([&self.0, ":", FORMAT_VERSION, ":{", tag, "}:"]);
        item.ask.quota.push_short_counter_name(&item.rule, &mut name);
        name
    }
}

/// The part of a key's name that chooses its Cluster slot: 96 bits of the digest.
pub fn hash_tag(key: &Digest) -> [u8; 16] {
    let mut tag = [0; 16];
    URL_SAFE_NO_PAD.encode_slice(&key.0[..12], &mut tag).expect("12 bytes make 16 digits");
    tag
}

/// A call, ready to be queued and sent.
#[derive(Debug)]
pub struct Job {
    pub(crate) op: Op,
    pub(crate) now: Option<Micros>,
    pub(crate) items: SmallVec<[(String, Ask); 1]>,
}

impl Job {
    /// Names the keys of `call`.
    ///
    /// # Errors
    ///
    /// If it has no items, or more than 1,024.
    pub fn new(prefix: &Prefix, call: &Call) -> Result<Self, StoreError> {
        if !(1..=MOST_ITEMS).contains(&call.items.len()) {
            let message = format!("a call has 1 to {MOST_ITEMS} rules, not {}", call.items.len());
            return Err(StoreError::new(StoreErrorKind::Key, message));
        }
        let items = call.items.iter().map(|item| (prefix.key(item), item.ask)).collect();
        Ok(Self { op: call.op, now: call.now, items })
    }

    /// Gives the job the time `now`, unless its call brought one.
    pub fn or_at(&mut self, now: Option<Micros>) -> &Self {
        self.now = self.now.or(now);
        self
    }

    /// What the names of the job's keys have before their hash tag.
    pub fn key_start(&self) -> &str {
        self.items[0].0.split('{').next().unwrap_or_default()
    }
}
