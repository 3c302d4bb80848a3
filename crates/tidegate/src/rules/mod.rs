//! Named rules, from code or from a file.

mod builder;
mod changes;
mod file;
mod info;
mod limits;
mod policy;
mod rule;
mod style;
mod terms;
mod tier;
mod validate;
mod value;

use std::{
    fmt,
    fs::File,
    io::{self, Read},
    path::Path,
    sync::Arc,
};

pub use builder::RulesBuilder;
pub use changes::Changes;
use foldhash::HashMap;
pub use info::RuleInfo;
pub use limits::Origin;
pub(crate) use limits::{Choice, Claims, Limits};
pub use policy::OnStoreError;
pub(crate) use policy::{Cost, Policy, QuotaFn};
pub use rule::Rule;
pub(crate) use style::{BodyKind, Style};
pub use style::{BodyStyle, HeaderStyle};
pub use terms::Terms;
use tidegate_core::{ConfigError, value::deserialize_table};
pub(crate) use tier::Access;

use crate::request::{Proxies, RouteTable};

/// A validated set of named rules. It is cheap to clone and holds no counters.
///
/// ```
/// use tidegate::{Rule, Rules};
///
/// let rules = Rules::builder()
///     .rule("api", Rule::new(100, "1m")) // no routes: every request
///     .rule("login", Rule::fixed_window(5, "15m").route("POST /login"))
///     .rule("uploads", Rule::token_bucket(10, "1h").manual()) // only where named
///     .build()?;
/// # Ok::<(), tidegate::ConfigError>(())
/// ```
///
/// It also deserializes from any self-describing format, in the shape of the rules file.
#[derive(Clone)]
pub struct Rules(pub(crate) Arc<RuleSet>);

/// What is worked out once for a set of rules. A rule is known by its index in `policies`.
pub(crate) struct RuleSet {
    pub(crate) policies: Box<[Arc<Policy>]>,
    by_name: HashMap<Arc<str>, usize>,
    /// The rules that have no routes and are not manual.
    pub(crate) everywhere: Box<[usize]>,
    pub(crate) routed: RouteTable,
    pub(crate) proxies: Proxies,
    pub(crate) style: Style,
    /// Whether any rule may look for the `ClientIp` extension, which costs an allocation.
    pub(crate) reads_client_ip: bool,
    pub(crate) has_refunds: bool,
    source: RulesBuilder,
}

impl RuleSet {
    #[inline]
    pub(crate) fn find(&self, name: &str) -> Option<usize> {
        match self.policies.len() {
            // Comparing a few names is quicker than hashing one.
            ..=4 => self.policies.iter().position(|policy| *policy.name == *name),
            _ => self.by_name.get(name).copied(),
        }
    }
}

impl Rules {
    /// Starts an empty set.
    pub fn builder() -> RulesBuilder {
        RulesBuilder::default()
    }

    /// Reads the text of a rules file.
    ///
    /// ```
    /// let rules = tidegate::Rules::from_toml(r#"
    ///     [rules.api]
    ///     limit = 100
    ///     window = "1m"
    /// "#)?;
    /// # Ok::<(), tidegate::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The text is no TOML, is over 16 MiB, has an unknown field, or fails [`RulesBuilder::build`].
    pub fn from_toml(text: &str) -> Result<Self, ConfigError> {
        file::read(file::parse(text)?)?.build()
    }

    /// Reads a rules file.
    ///
    /// # Errors
    ///
    /// The file cannot be read or is not UTF-8, or as for [`Rules::from_toml`].
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let unreadable = |error: io::Error| {
            ConfigError::new("rules file", format!("cannot read {}: {error}", path.display()))
        };
        let mut bytes = Vec::new();
        let mut start = File::open(path).map_err(unreadable)?.take(file::MAX_BYTES as u64 + 1);
        file::check_size(start.read_to_end(&mut bytes).map_err(unreadable)?)?;
        Self::from_toml(&io::read_to_string(&bytes[..]).map_err(unreadable)?)
    }

    /// Opens the rules again, to add the closures that a file cannot hold.
    pub fn into_builder(self) -> RulesBuilder {
        Arc::try_unwrap(self.0).map_or_else(|shared| shared.source.clone(), |set| set.source)
    }
}

/// No rules, for a limiter that gets them by a [reload](crate::Limiter::reload).
impl Default for Rules {
    fn default() -> Self {
        RulesBuilder::default().compile().expect("the default settings are valid")
    }
}

impl<'de> serde::Deserialize<'de> for Rules {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let table = deserialize_table(deserializer)?;
        file::read(table).and_then(RulesBuilder::build).map_err(serde::de::Error::custom)
    }
}

impl fmt::Debug for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map()
            .entries(self.0.policies.iter().map(|rule| (&rule.name, rule.limits.own)))
            .finish()
    }
}
