//! Named rules, from code or from a file.

mod builder;
mod file;
mod reload;
mod rule;
mod terms;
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
pub use reload::Changes;
pub use rule::Rule;
pub use terms::Terms;
use tidegate_core::{ConfigError, value::deserialize_table};

use crate::{
    http::HttpRules,
    limiter::{Limiter, LimiterBuilder, RuleSet},
    policy::Policy,
};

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
pub struct Rules {
    policies: Arc<[Policy]>,
    http: Arc<HttpRules>,
    source: Arc<RulesBuilder>,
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
        Arc::unwrap_or_clone(self.source)
    }
}

impl Limiter {
    /// A limiter with counters of its own, in memory.
    pub fn new(rules: Rules) -> Self {
        Self::builder(rules).build()
    }

    /// A limiter with another store or clock.
    pub fn builder(rules: Rules) -> LimiterBuilder {
        LimiterBuilder::new(rules.into())
    }
}

/// No rules, for a limiter that gets them by a [reload](Limiter::reload).
impl Default for Rules {
    fn default() -> Self {
        RulesBuilder::default().compile().expect("the default settings are valid")
    }
}

impl From<Rules> for RuleSet {
    fn from(Rules { policies, http, source }: Rules) -> Self {
        Self { policies, attachment: http, source }
    }
}

impl From<Rules> for Limiter {
    fn from(rules: Rules) -> Self {
        Self::new(rules)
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
        f.debug_map().entries(self.policies.iter().map(|rule| (&rule.name, rule.quota))).finish()
    }
}
