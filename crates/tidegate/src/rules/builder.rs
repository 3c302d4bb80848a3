//! Collecting rules and the HTTP settings that they share.

use std::sync::Arc;

use foldhash::HashMap;
use tidegate_core::{ConfigError, DEFAULT_IPV6_PREFIX};

use super::{
    RuleSet, Rules,
    rule::Rule,
    style::{BodyStyle, HeaderStyle, Style},
    validate,
};
use crate::request::{Proxies, RouteTable, Spelling};

/// Collects rules and settings. Nothing is validated before [`RulesBuilder::build`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RulesBuilder {
    pub(super) rules: Vec<(String, Rule)>,
    pub(super) http: HttpSettings,
    pub(super) unknown_adjustment: Option<String>,
}

/// The `[http]` table.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct HttpSettings {
    pub(super) trusted_proxies: Option<Vec<String>>,
    pub(super) ipv6_prefix: Option<u8>,
    pub(super) client_ip_header: Option<String>,
    pub(super) headers: Option<Vec<HeaderStyle>>,
    pub(super) body: BodyStyle,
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

    pub(super) fn compile(mut self) -> Result<Rules, ConfigError> {
        let style = Style::new(self.http.headers.as_deref(), self.http.body.clone())?;
        let proxies = Proxies::new(
            self.http.client_ip_header.as_deref(),
            self.http.trusted_proxies.as_deref(),
        )?;
        let ipv6_prefix =
            validate::ipv6_prefix("ipv6_prefix", self.http.ipv6_prefix, DEFAULT_IPV6_PREFIX)?;

        let (mut policies, mut everywhere) = (Vec::new(), Vec::new());
        let (mut by_name, mut routed) = (HashMap::default(), RouteTable::new(Spelling::Any));
        for (index, (name, rule)) in self.rules.iter().enumerate() {
            let in_rule = |error: ConfigError| error.in_rule(name);
            let policy = validate::validate(name, rule, ipv6_prefix).map_err(in_rule)?;
            if by_name.insert(policy.name.clone(), index).is_some() {
                return Err(in_rule(ConfigError::new("name", "two rules have this name")));
            }
            routed.add_all("routes", &rule.routes, index).map_err(in_rule)?;
            if rule.routes.is_empty() && !rule.manual {
                everywhere.push(index);
            }
            policies.push(Arc::new(policy));
        }
        self.rules.iter_mut().for_each(|(_, rule)| rule.routes.shrink_to_fit());
        self.rules.shrink_to_fit();
        routed.shrink_to_fit();
        Ok(Rules(Arc::new(RuleSet {
            reads_client_ip: policies.iter().any(|policy| policy.reads_client_ip()),
            has_refunds: policies.iter().any(|policy| policy.has_refunds()),
            policies: policies.into(),
            by_name,
            everywhere: everywhere.into(),
            routed,
            proxies,
            style,
            source: self,
        })))
    }
}
