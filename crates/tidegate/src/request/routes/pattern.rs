//! The syntax of a route pattern.

use percent_encoding::percent_decode;

/// An unknown method is far more likely a typing mistake, and would never match.
static METHODS: [&str; 19] = [
    "GET",
    "HEAD",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
    "OPTIONS",
    "CONNECT",
    "TRACE",
    "QUERY",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "REPORT",
    "PURGE",
];

/// Which spellings of a path match a pattern.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Spelling {
    /// For limits: any that some router or file server would take for it, such as `//login/`,
    /// `/%6Cogin` and `/a/../login`.
    Any,
    /// For exemptions: only the path as written.
    Exact,
}

#[derive(PartialEq)]
pub(super) struct Parameter {
    pub(super) prefix: Box<[u8]>,
    pub(super) suffix: Box<[u8]>,
}

/// Which paths a pattern takes, from the node where it ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    Here,
    /// `/{*rest}`.
    Below,
    /// `/*`.
    HereAndBelow,
}

pub(super) enum Segment {
    Literal(Vec<u8>),
    Parameter(Parameter),
    Rest(Reach),
}

impl Parameter {
    pub(super) fn takes(&self, segment: &[u8]) -> bool {
        // Comparing with an empty slice is slow in some C libraries, and is the usual case.
        (self.prefix.is_empty() && self.suffix.is_empty())
            || segment.strip_prefix(&*self.prefix).is_some_and(|rest| rest.ends_with(&self.suffix))
    }
}

pub(super) fn split_method(pattern: &str) -> Result<(Option<&'static &'static str>, &str), String> {
    let (method, path) = match pattern.split_whitespace().collect::<Vec<_>>()[..] {
        [path] if path.starts_with('/') => (None, path),
        [method, path] if path.starts_with('/') => (Some(method.to_ascii_uppercase()), path),
        _ => return Err(r#"is not "/path" or "METHOD /path""#.into()),
    };
    if path.contains(['?', '#']) {
        return Err("has a query or a fragment, and routes match only the path".into());
    }
    let known = |name: String| {
        let method = METHODS.iter().find(|known| **known == name);
        method.ok_or_else(|| format!("has an unknown method; accepted: {}", METHODS.join(", ")))
    };
    Ok((method.map(known).transpose()?, path))
}

pub(super) fn parse_segment(text: &str, spelling: Spelling) -> Result<Segment, String> {
    if text == "*" {
        return Ok(Segment::Rest(Reach::HereAndBelow));
    } else if let Some(name) = text.strip_prefix(':') {
        return Err(format!(
            "has a parameter in the old syntax; write {{{}}}",
            name.escape_debug()
        ));
    }
    let (mut literals, mut name) = (vec![String::new()], String::new());
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        let last = literals.len() - 1;
        match c {
            '{' | '}' if chars.next_if_eq(&c).is_some() => literals[last].push(c),
            '{' if last == 0 => {
                name = std::iter::from_fn(|| chars.next_if(|c| !matches!(c, '{' | '}'))).collect();
                if chars.next() != Some('}') || name.trim_start_matches('*').is_empty() {
                    return Err("has a parameter that is not {name} or {*name}".into());
                }
                literals.push(String::new());
            }
            '{' | '}' => return Err("has a stray brace, or two parameters in one segment".into()),
            '*' => return Err("has a * inside a segment; write /* or /{*name} at the end".into()),
            _ => literals[last].push(c),
        }
    }
    let mut literals = literals.into_iter().map(|text| match spelling {
        Spelling::Any => percent_decode(text.as_bytes()).collect(),
        Spelling::Exact => text.into_bytes(),
    });
    let prefix = literals.next().unwrap_or_default();
    match literals.next() {
        None => Ok(Segment::Literal(prefix)),
        Some(suffix) if !name.starts_with('*') => {
            Ok(Segment::Parameter(Parameter { prefix: prefix.into(), suffix: suffix.into() }))
        }
        Some(suffix) if prefix.is_empty() && suffix.is_empty() => Ok(Segment::Rest(Reach::Below)),
        Some(_) => Err("has a wildcard that is not a whole segment".into()),
    }
}
