//! The rules file. Each field becomes the builder call that says the same in code.

use std::{net::IpAddr, time::Duration};

use tidegate_core::{
    ConfigError, IntoDuration, Key, QuotaFields, ToKey,
    value::{Fields, Read, expected, flag, number, one_of, span, table, text},
};
use tidegate_memory::WhenFull;
use toml::{Table, Value};
use toml_parser::{
    Source,
    lexer::{Token, TokenKind},
};

use super::{
    builder::{HttpSettings, RulesBuilder},
    limits::{in_override, in_plan},
    policy::OnStoreError,
    rule::{Rule, Target},
    style::{BodyStyle, HeaderStyle},
    terms::Terms,
    value::{at_least_one, instant, list},
};
use crate::request::{Identity, KeyBy, parse_range};

const HTTP_FIELDS: &[&str] =
    &["trusted_proxies", "client_ip_header", "ipv6_prefix", "headers", "body"];
const MESSAGE: &[&str] = &["message"];
const OVERRIDE_FIELDS: &[&str] = &["key", "address", "until"];
const RULE_FIELDS: &[&str] = &[
    "enabled",
    "plans",
    "overrides",
    "routes",
    "manual",
    "key",
    "cost",
    "exempt_routes",
    "exempt_addresses",
    "refund_statuses",
    "block_for",
    "queue",
    "shadow",
    "status",
    "on_store_error",
    "max_keys",
    "when_full",
];

/// The size of the largest rules file. Parsing takes many times as much memory.
pub(super) const MAX_BYTES: usize = 16 << 20;

pub(super) fn check_size(bytes: usize) -> Result<(), ConfigError> {
    if bytes > MAX_BYTES {
        let reason = format!("is larger than the limit of {} MiB", MAX_BYTES >> 20);
        return Err(ConfigError::new("rules file", reason));
    }
    Ok(())
}

/// Fails if `text` would take the parser over a gibibyte. A table of a few bytes takes a kilobyte.
fn check_density(text: &str) -> Result<(), ConfigError> {
    let bytes_to_parse = |token: Token| match token.kind() {
        TokenKind::LeftCurlyBracket | TokenKind::LeftSquareBracket | TokenKind::Dot => 1_200,
        TokenKind::Comma | TokenKind::Newline => 220,
        _ => 48_u64,
    };
    if Source::new(text).lex().map(bytes_to_parse).sum::<u64>() > 900 << 20 {
        let reason = "has too many tables and values to read; about 350,000 overrides fit";
        return Err(ConfigError::new("rules file", reason));
    }
    Ok(())
}

pub(super) fn parse(text: &str) -> Result<Table, ConfigError> {
    check_size(text.len())?;
    check_density(text)?;
    text.parse().map_err(|error: toml::de::Error| {
        let at = error.span().map_or(0, |span| span.start);
        let (before, after) = text.split_at_checked(at).unwrap_or((text, ""));
        let line = before.matches('\n').count() + 1;
        let before = before.rsplit('\n').next().unwrap_or_default();
        let column = before.chars().count();
        let after = after.lines().next().unwrap_or_default().chars();
        let excerpt = before.chars().skip(column.saturating_sub(40)).chain(after.take(40));
        let excerpt = masked(&String::from_iter(excerpt));
        let reason =
            format!("line {line}, column {}: {}, at {excerpt:?}", column + 1, error.message());
        ConfigError::new("rules file", reason)
    })
}

/// `excerpt` with only its punctuation and the names of fields. Any other word may be an override's
/// key, and where the syntax is broken, quotes do not tell which.
fn masked(excerpt: &str) -> String {
    let is_punctuation = |c: char| " \t=,.[]{}\"'#".contains(c);
    let names = [
        &["http", "rules"],
        HTTP_FIELDS,
        QuotaFields::NAMES,
        MESSAGE,
        OVERRIDE_FIELDS,
        RULE_FIELDS,
    ]
    .concat();
    let pieces = excerpt.split_inclusive(is_punctuation).flat_map(|piece| {
        let (word, punctuation) = piece.split_at(piece.find(is_punctuation).unwrap_or(piece.len()));
        [if word.is_empty() || names.contains(&word) { word } else { "…" }, punctuation]
    });
    pieces.collect()
}

pub(super) fn read(file: Table) -> Result<RulesBuilder, ConfigError> {
    let mut file = Fields::new(file, &["http", "rules"])?;
    let http = read_http(file.take("http", table)?.unwrap_or_default())?;
    let mut builder = RulesBuilder { http, ..RulesBuilder::default() };
    for (name, value) in file.take("rules", table)?.unwrap_or_default() {
        let fields = table(value).map_err(|reason| {
            ConfigError::new("rules", format!("{reason}; each rule is a [rules.NAME] table"))
        });
        let rule = fields.and_then(read_rule).map_err(|error| error.in_rule(&name))?;
        builder = builder.rule(name, rule);
    }
    Ok(builder)
}

fn read_http(http: Table) -> Result<HttpSettings, ConfigError> {
    let mut http = Fields::new(http, HTTP_FIELDS)?;
    let header_styles = [
        ("x-ratelimit", HeaderStyle::XRateLimit),
        ("ietf", HeaderStyle::Ietf),
        ("ietf-draft-12", HeaderStyle::IetfDraft12),
        ("ietf-draft-6", HeaderStyle::IetfDraft6),
        ("ratelimit-epoch", HeaderStyle::RateLimitEpoch),
    ];
    let bodies = [
        ("json", BodyStyle::JSON),
        ("envelope", BodyStyle::ENVELOPE),
        ("problem", BodyStyle::PROBLEM),
    ];
    Ok(HttpSettings {
        trusted_proxies: http.take("trusted_proxies", list(text))?,
        ipv6_prefix: http.take("ipv6_prefix", prefix_bits)?,
        client_ip_header: http.take("client_ip_header", text)?,
        headers: http.take("headers", list(one_of(&header_styles)))?,
        body: http.take("body", one_of(&bodies))?.unwrap_or_default(),
    })
}

fn read_rule(fields: Table) -> Result<Rule, ConfigError> {
    let mut fields = Fields::new(fields, &[QuotaFields::NAMES, MESSAGE, RULE_FIELDS].concat())?;
    let on_store_error = [
        ("local", OnStoreError::Local),
        ("allow", OnStoreError::Allow),
        ("deny", OnStoreError::Deny),
    ];
    let when_full = [("evict", WhenFull::Evict), ("refuse", WhenFull::Refuse)];

    let mut rule = Rule {
        terms: read_terms(&mut fields)?,
        enabled: fields.take("enabled", flag)?.unwrap_or(true),
        routes: fields.take("routes", at_least_one(text))?.unwrap_or_default(),
        manual: fields.take("manual", flag)?.unwrap_or_default(),
        key: fields.take("key", at_least_one(key_part))?.into_iter().flatten().reduce(KeyBy::and),
        exempt_routes: fields.take("exempt_routes", list(text))?.unwrap_or_default(),
        exempt_addresses: fields.take("exempt_addresses", list(text))?.unwrap_or_default(),
        refund_statuses: fields.take("refund_statuses", list(text))?.unwrap_or_default(),
        queue: fields.take("queue", queue)?.map(Box::new),
        shadow: fields.take("shadow", flag)?.unwrap_or_default(),
        status: fields.take("status", number)?.map(|code| code.try_into().unwrap_or(u16::MAX)),
        on_store_error: fields.take("on_store_error", one_of(&on_store_error))?.unwrap_or_default(),
        ..Rule::new(0, Duration::ZERO)
    };
    if rule.terms.is_unlimited {
        let reason = "only a plan or an override is unlimited; `enabled = false` turns a rule off";
        return Err(ConfigError::new("limit", reason));
    }
    for (name, plan) in fields.take("plans", table)?.unwrap_or_default() {
        let plan = table(plan).map_err(|reason| ConfigError::new("plan", reason));
        let terms = plan.and_then(|plan| {
            read_terms(&mut Fields::new(plan, &[QuotaFields::NAMES, MESSAGE].concat())?)
        });
        rule = rule.named_plan(&name, terms.map_err(|error| in_plan(&name, error))?);
    }
    let address_parts = rule.key.as_ref().unwrap_or(&KeyBy::ip()).address_parts();
    for (place, entry) in fields.take("overrides", list(Ok))?.into_iter().flatten().enumerate() {
        let read = override_fields(entry).and_then(|entry| read_override(entry, &address_parts));
        rule.overrides.push(read.map_err(|error| in_override(place, error))?);
    }
    rule = fields.take("cost", number)?.into_iter().fold(rule, Rule::cost);
    rule = fields.take("block_for", span)?.into_iter().fold(rule, Rule::block_for);
    rule = fields.take("when_full", one_of(&when_full))?.into_iter().fold(rule, Rule::when_full);
    Ok(fields
        .take("max_keys", number)?
        .map(|max| max as usize)
        .into_iter()
        .fold(rule, Rule::max_keys))
}

fn read_terms(fields: &mut Fields) -> Result<Terms, ConfigError> {
    let is_unlimited =
        ["limit", "in_flight"].map(|it| fields.take_word(it, "unlimited")).contains(&true);
    let message = fields.take("message", text)?;
    Ok(Terms { fields: QuotaFields::take_from(fields)?, is_unlimited, message, until: None })
}

/// The error quotes nothing of an entry of the wrong shape, in which a key may stand anywhere.
fn override_fields(entry: Value) -> Result<Fields, ConfigError> {
    let known = [OVERRIDE_FIELDS, QuotaFields::NAMES, MESSAGE].concat();
    let found = match entry {
        Value::Table(entry) => match Fields::new(entry, &known) {
            Ok(fields) => return Ok(fields),
            Err(_) => format!("an unknown field; accepted: {}", known.join(", ")),
        },
        other => format!("a value of type {}", other.type_str()),
    };
    let reason = format!(r#"expected a table such as {{ key = "…", limit = 5 }}, found {found}"#);
    Err(ConfigError::new("override", reason))
}

fn read_override(
    mut fields: Fields,
    address_parts: &[bool],
) -> Result<(Target, Terms), ConfigError> {
    let target = match (fields.take("key", Ok)?, fields.take("address", text)?) {
        (Some(key), None) => Target::Key(
            override_key(key, address_parts).map_err(|reason| ConfigError::new("key", reason))?,
        ),
        (None, Some(range)) => Target::Addresses(range),
        _ => return Err(ConfigError::new("key", "an override has either a key or an address")),
    };
    match read_terms(&mut fields)? {
        terms if terms == Terms::new() => {
            Err(ConfigError::new("limit", "is missing, so the override changes nothing"))
        }
        terms => Ok((target, Terms { until: fields.take("until", instant)?, ..terms })),
    }
}

/// Text or a number, or a list of them for a key of several parts. `address_parts` says which parts
/// of the rule's key are the client's address.
fn override_key(value: Value, address_parts: &[bool]) -> Read<Key> {
    // Text is not split here, since a key can have commas in it.
    let parts = if value.is_str() { vec![text(value)?] } else { list(text)(value)? };
    let mut key = Key::default();
    for (place, part) in parts.iter().enumerate() {
        if address_parts == [true] && parse_range("key", part).is_ok() {
            return Err(r#"text never equals an address; write address = "…""#.into());
        } else if address_parts.len() > 1 && address_parts.get(place) == Some(&true) {
            let reason = |_| {
                format!(
                    r#"part {} must be one address; for a range, write address = "…""#,
                    place + 1
                )
            };
            part.trim().parse::<IpAddr>().map_err(reason)?.append_to(&mut key);
        } else {
            part.append_to(&mut key);
        }
    }
    Ok(key)
}

fn queue(value: Value) -> Read<(u32, Read<Duration>)> {
    let read = |table| {
        let mut fields = Fields::new(table, &["length", "wait"])?;
        Ok(fields.take("length", number)?.zip(fields.take("wait", span)?))
    };
    let both = read(table(value)?).map_err(|error: ConfigError| error.to_string())?;
    let (length, wait) = both.ok_or(r#"write both fields, as in { length = 10, wait = "5s" }"#)?;
    Ok((length, wait.into_duration()))
}

fn prefix_bits(value: Value) -> Read<u8> {
    let bits = number(value.clone()).ok().and_then(|bits| bits.try_into().ok());
    bits.map_or_else(|| expected("a number of bits from 32 to 128", &value), Ok)
}

fn key_part(value: Value) -> Read<KeyBy> {
    let text = value.as_str().unwrap_or_default();
    let (kind, detail) =
        text.split_once(':').map_or((text, None), |(kind, rest)| (kind, Some(rest)));
    match (&*kind.trim().to_ascii_lowercase(), detail) {
        ("ip", None) => Ok(KeyBy::ip()),
        ("ip", Some(bits)) => prefix_bits(bits.into()).map(|bits| KeyBy::ip().v6_prefix(bits)),
        ("global", None) => Ok(KeyBy::global()),
        ("route", None) => Ok(KeyBy::route()),
        ("identity", None) => Ok(KeyBy::extension::<Identity>()),
        ("header", Some(name)) => Ok(KeyBy::header(name)),
        ("path", Some(name)) => Ok(KeyBy::path(name)),
        ("required", Some(part)) if !part.to_ascii_lowercase().contains("required:") => {
            key_part(part.into()).map(KeyBy::required)
        }
        _ => expected(
            "ip, global, route, identity, header:NAME, path:NAME, required:KEY, or a list of them",
            &value,
        ),
    }
}
