//! Named rules and the HTTP settings that they share.

mod file;
mod reload;
mod rule;
mod terms;
mod validate;
mod value;

use std::{
    collections::HashSet,
    fmt,
    fs::File,
    io::{self, Read},
    path::Path,
    sync::Arc,
};

pub use reload::Changes;
pub use rule::Rule;
pub use terms::Terms;
use tidegate_core::{ConfigError, DEFAULT_IPV6_PREFIX};

use crate::{
    http::{BodyStyle, HeaderStyle, HttpRule, HttpRules, Proxies, RouteTable, Spelling, Style},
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
                .caused_by(error)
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
        let table = value::deserialize_table(deserializer)?;
        file::read(table).and_then(RulesBuilder::build).map_err(serde::de::Error::custom)
    }
}

impl fmt::Debug for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.policies.iter().map(|rule| (&rule.name, rule.quota))).finish()
    }
}

/// Collects rules and settings. Nothing is validated before [`RulesBuilder::build`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RulesBuilder {
    rules: Vec<(String, Rule)>,
    http: HttpSettings,
    unknown_adjustment: Option<String>,
}

/// The `[http]` table.
#[derive(Clone, Debug, Default, PartialEq)]
struct HttpSettings {
    trusted_proxies: Option<Vec<String>>,
    ipv6_prefix: Option<u8>,
    client_ip_header: Option<String>,
    headers: Option<Vec<HeaderStyle>>,
    body: BodyStyle,
}

impl RulesBuilder {
    /// Adds a rule. Its name is 1 to 64 printable ASCII characters, without `"` or `\`.
    pub fn rule(mut self, name: impl Into<String>, rule: Rule) -> Self {
        self.rules.push((name.into(), rule));
        self
    }

    /// Changes a rule that is already there, such as one read from a file.
    pub fn adjust(mut self, name: &str, change: impl FnOnce(Rule) -> Rule) -> Self {
        match self.rules.iter_mut().find(|(known, _)| known == name) {
            Some((_, rule)) => *rule = change(rule.clone()),
            None => self.unknown_adjustment = Some(name.to_owned()),
        }
        self
    }

    /// The peers whose forwarding header counts; see
    /// [`RateLimitLayer::trusted_proxies`](crate::RateLimitLayer::trusted_proxies).
    ///
    /// Unless this is set, even to an empty list, Fly.io, Railway and Vercel are believed there.
    pub fn trusted_proxies(mut self, ranges: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.http.trusted_proxies =
            Some(ranges.into_iter().map(|range| range.as_ref().to_owned()).collect());
        self
    }

    /// The header in which trusted proxies name the client: `x-forwarded-for` (the default),
    /// `forwarded`, or any header that holds one address, such as `cf-connecting-ip`.
    pub fn client_ip_header(mut self, name: impl Into<String>) -> Self {
        self.http.client_ip_header = Some(name.into());
        self
    }

    /// How many bits of an IPv6 address name a client: 32 to 128, and 56 by default.
    pub fn ipv6_prefix(mut self, bits: u8) -> Self {
        self.http.ipv6_prefix = Some(bits);
        self
    }

    /// The rate-limit headers to send. The default is [`HeaderStyle::XRateLimit`]. With none, a
    /// refusal still has `Retry-After`.
    pub fn headers(mut self, styles: impl IntoIterator<Item = HeaderStyle>) -> Self {
        self.http.headers = Some(styles.into_iter().collect());
        self
    }

    /// The body of a refusal. The default is [`BodyStyle::JSON`].
    pub fn body(mut self, style: BodyStyle) -> Self {
        self.http.body = style;
        self
    }

    /// Validates everything.
    ///
    /// # Errors
    ///
    /// There is no rule, or a setting cannot be used. The error names the rule, the field and what
    /// is accepted.
    pub fn build(self) -> Result<Rules, ConfigError> {
        if let Some(name) = &self.unknown_adjustment {
            return Err(ConfigError::new("adjust", "no rule has this name").in_rule(name));
        }
        if self.rules.is_empty() {
            let reason =
                "there are none, so nothing would be limited; a file needs a [rules.NAME] table";
            return Err(ConfigError::new("rules", reason));
        }
        self.compile()
    }

    fn compile(mut self) -> Result<Rules, ConfigError> {
        let style = Style::new(self.http.headers.as_deref(), self.http.body.clone())?;
        let proxies = Proxies::new(
            self.http.client_ip_header.as_deref(),
            self.http.trusted_proxies.as_deref(),
        )?;
        let ipv6_prefix =
            validate::ipv6_prefix("ipv6_prefix", self.http.ipv6_prefix, DEFAULT_IPV6_PREFIX)?;

        let (mut policies, mut rules, mut everywhere) = (Vec::new(), Vec::new(), Vec::new());
        let (mut names, mut routed) = (HashSet::new(), RouteTable::new(Spelling::Any));
        for (index, (name, rule)) in self.rules.iter().enumerate() {
            let in_rule = |error: ConfigError| error.in_rule(name);
            let (policy, http) = validate::validate(name, rule, ipv6_prefix).map_err(in_rule)?;
            if !names.insert(name) {
                return Err(in_rule(ConfigError::new("name", "two rules have this name")));
            }
            routed.add_all("routes", &rule.routes, index).map_err(in_rule)?;
            if rule.routes.is_empty() && !rule.manual {
                everywhere.push(index);
            }
            policies.push(policy);
            rules.push(http);
        }
        self.rules.iter_mut().for_each(|(_, rule)| rule.routes.shrink_to_fit());
        self.rules.shrink_to_fit();
        routed.shrink_to_fit();
        let http = Arc::new(HttpRules {
            has_closures: rules.iter().any(HttpRule::has_closures),
            has_refunds: rules.iter().any(HttpRule::has_refunds),
            rules: rules.into(),
            everywhere: everywhere.into(),
            routed,
            proxies,
            style,
            diagnosis: Default::default(),
        });
        Ok(Rules { policies: policies.into(), http, source: Arc::new(self) })
    }
}
