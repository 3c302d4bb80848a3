//! Route patterns.
//!
//! A router picks one route and rejects overlaps. Here every matching pattern counts, so this is
//! a tree of segments that is walked along all its matching branches at once. The time depends on
//! the path and on the patterns that match, not on those that do not.

use std::borrow::Cow;

use foldhash::HashMap;
use http::{Method, request::Parts};
use percent_encoding::percent_decode;
use smallvec::SmallVec;
use tidegate_core::ConfigError;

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

pub(crate) struct RouteTable {
    spelling: Spelling,
    /// The root is first. Empty while there are no patterns.
    nodes: Vec<Node>,
    /// The most segments in any pattern.
    depth: usize,
}

/// Most nodes have one child or one route, and there are a few nodes for each rule.
#[derive(Default)]
struct Node {
    /// Boxed, since an empty map is five times this size.
    literals: Option<Box<HashMap<Box<[u8]>, u32>>>,
    parameters: Vec<(Parameter, u32)>,
    /// The patterns that end here.
    routes: Vec<Route>,
}

#[derive(PartialEq)]
struct Parameter {
    prefix: Box<[u8]>,
    suffix: Box<[u8]>,
}

pub(crate) struct Route {
    pub(crate) rule: usize,
    /// The pattern without its method.
    pub(crate) path: Box<str>,
    /// One of [`METHODS`].
    method: Option<&'static &'static str>,
    reach: Reach,
}

/// Which paths a pattern takes, from the node where it ends.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    Here,
    /// `/{*rest}`.
    Below,
    /// `/*`.
    HereAndBelow,
}

enum Segment {
    Literal(Vec<u8>),
    Parameter(Parameter),
    Rest(Reach),
}

/// The path that the client asked for, even inside a nested router.
fn whole_path(request: &Parts) -> &[u8] {
    #[cfg(feature = "axum")]
    if let Some(original) = request.extensions.get::<axum::extract::OriginalUri>() {
        return original.path().as_bytes();
    }
    request.uri.path().as_bytes()
}

fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.strip_prefix(b"/").unwrap_or(path).split(|&byte| byte == b'/')
}

/// The path as a file server reads it, if decoding and `..` give it other segments.
fn resolved(path: &[u8]) -> Option<Vec<Vec<u8>>> {
    let decoded: Cow<'_, [u8]> = percent_decode(path).into();
    let has_parent = segments(&decoded).any(|segment| segment == b"..");
    if !has_parent && segments(&decoded).count() == segments(path).count() {
        return None;
    }
    let mut kept = Vec::new();
    for segment in segments(&decoded) {
        match segment {
            b"" | b"." => {}
            b".." => drop(kept.pop()),
            _ => kept.push(segment.to_vec()),
        }
    }
    Some(kept)
}

/// The decoded value that the request's path gives the parameter `name` of `pattern`. There is none
/// if servers could read the path in ways that give different values, as with `/a/../b`.
pub(super) fn parameter(
    request: &Parts,
    pattern: &str,
    name: &str,
    spelling: Spelling,
) -> Option<Vec<u8>> {
    [whole_path(request), request.uri.path().as_bytes()].into_iter().find_map(|path| {
        let decoded = segments(path).map(|raw| Cow::from(percent_decode(raw)));
        if spelling == Spelling::Exact {
            return capture(pattern, name, decoded);
        }
        let tidied = capture(pattern, name, decoded.filter(|it| !matches!(&**it, b"" | b".")));
        match (tidied, resolved(path).and_then(|path| capture(pattern, name, path.into_iter()))) {
            (Some(tidied), Some(resolved)) => (tidied == resolved).then_some(tidied),
            (tidied, resolved) => tidied.or(resolved),
        }
    })
}

/// The value of `name`, if `path` fits `pattern` segment by segment.
fn capture(
    pattern: &str,
    name: &str,
    mut path: impl Iterator<Item: AsRef<[u8]>>,
) -> Option<Vec<u8>> {
    let mut value = None;
    for text in pattern.split('/').filter(|text| !text.is_empty()) {
        let is_wanted =
            text.split(['{', '}']).nth(1).is_some_and(|it| it.trim_start_matches('*') == name);
        match parse_segment(text, Spelling::Any).ok()? {
            Segment::Literal(literal) => _ = path.next().filter(|it| it.as_ref() == literal)?,
            Segment::Parameter(Parameter { prefix, suffix }) => {
                let segment = path.next()?;
                let inner = segment.as_ref().strip_prefix(&*prefix)?.strip_suffix(&*suffix)?;
                value = value.or(is_wanted.then(|| inner.to_vec()));
            }
            Segment::Rest(_) => {
                let rest = Vec::from_iter(path.by_ref().map(|segment| segment.as_ref().to_vec()));
                value = value.or(is_wanted.then(|| rest.join(&b'/')));
            }
        }
    }
    value.filter(|value| !value.is_empty() && path.all(|left| left.as_ref().is_empty()))
}

/// Gives a first item no room for three more.
fn push_tightly<T>(list: &mut Vec<T>, item: T) {
    list.reserve_exact(usize::from(list.is_empty()));
    list.push(item);
}

impl RouteTable {
    pub(crate) fn new(spelling: Spelling) -> Self {
        Self { spelling, nodes: Vec::new(), depth: 0 }
    }

    pub(crate) fn add_all(
        &mut self,
        field: &str,
        patterns: &[String],
        rule: usize,
    ) -> Result<(), ConfigError> {
        patterns.iter().try_for_each(|pattern| {
            let added = self.add(pattern, rule);
            added.map_err(|reason| ConfigError::new(field, format!("{pattern:?} {reason}")))
        })
    }

    fn add(&mut self, pattern: &str, rule: usize) -> Result<(), String> {
        let (method, path) = split_method(pattern)?;
        let mut route = Route { rule, path: path.into(), method, reach: Reach::Here };
        if self.nodes.is_empty() {
            self.nodes.push(Node::default());
        }
        self.depth = self.depth.max(path.split('/').count());
        let mut at = 0;
        let mut texts = path[1..].split('/').peekable();
        while let Some(text) = texts.next() {
            let fresh = self.nodes.len() as u32;
            let node = &mut self.nodes[at];
            let next = match parse_segment(text, self.spelling)? {
                Segment::Literal(text) if text.is_empty() && self.spelling == Spelling::Any => {
                    continue;
                }
                Segment::Literal(text) => {
                    *node.literals.get_or_insert_default().entry(text.into()).or_insert(fresh)
                }
                Segment::Parameter(parameter) => {
                    let known = node.parameters.iter().find(|(known, _)| *known == parameter);
                    known.map(|(_, next)| *next).unwrap_or_else(|| {
                        push_tightly(&mut node.parameters, (parameter, fresh));
                        fresh
                    })
                }
                Segment::Rest(_) if texts.peek().is_some() => {
                    return Err(
                        "has a wildcard before its end; write {name} for one segment".into()
                    );
                }
                Segment::Rest(reach) => {
                    route.reach = reach;
                    break;
                }
            };
            if next == fresh {
                self.nodes.push(Node::default());
            }
            at = next as usize;
        }
        push_tightly(&mut self.nodes[at].routes, route);
        Ok(())
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        self.nodes.shrink_to_fit();
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub(crate) fn matches_any(&self, request: &Parts) -> bool {
        let mut found = false;
        self.for_each_match(request, |_| found = true);
        found
    }

    /// Calls `found` with every route that matches, perhaps more than once.
    #[inline]
    pub(crate) fn for_each_match<'a>(&'a self, request: &Parts, mut found: impl FnMut(&'a Route)) {
        if !self.is_empty() {
            self.search(request, &mut found);
        }
    }

    fn search<'a>(&'a self, request: &Parts, found: &mut dyn FnMut(&'a Route)) {
        let mut report = |route: &'a Route| {
            if route.allows(&request.method) {
                found(route);
            }
        };
        let (whole, nested) = (whole_path(request), request.uri.path().as_bytes());
        self.search_path(whole, &mut report);
        // An exemption for `/health` must not spread to `/admin/health` with its layer.
        if self.spelling == Spelling::Any && nested.len() != whole.len() {
            self.search_path(nested, &mut report);
        }
    }

    fn search_path<'a>(&'a self, path: &[u8], mut report: impl FnMut(&'a Route)) {
        let is_plain = !path.iter().any(|byte| matches!(byte, b'%' | b'.'));
        let resolved = if is_plain { None } else { resolved(path) };
        if self.spelling == Spelling::Exact && resolved.is_some() {
            return;
        }
        if is_plain || self.spelling == Spelling::Exact {
            self.walk(segments(path), &mut report);
        } else {
            self.walk(segments(path).map(|raw| Cow::from(percent_decode(raw))), &mut report);
        }
        if let Some(resolved) = resolved {
            self.walk(resolved.iter(), &mut report);
        }
    }

    fn walk<'a>(
        &'a self,
        path: impl Iterator<Item: AsRef<[u8]>>,
        report: &mut impl FnMut(&'a Route),
    ) {
        let (mut reached, mut next) = (SmallVec::<[u32; 8]>::from_elem(0, 1), SmallVec::new());
        let (mut path, mut skippable_in_a_row) = (path.peekable(), 0);
        while let Some(segment) = path.next() {
            let segment = segment.as_ref();
            let is_trailing_slash = segment.is_empty() && path.peek().is_none();
            let may_skip = self.spelling == Spelling::Any && matches!(segment, b"" | b".");
            skippable_in_a_row = if may_skip { skippable_in_a_row + 1 } else { 0 };
            if skippable_in_a_row > self.depth {
                // Every branch has gone as far as such segments can take it.
                continue;
            }
            for &at in &reached {
                let node = &self.nodes[at as usize];
                for route in &node.routes {
                    if route.reach == Reach::HereAndBelow
                        || (route.reach == Reach::Below && !is_trailing_slash)
                    {
                        report(route);
                    }
                }
                if let Some(&child) =
                    node.literals.as_ref().and_then(|literals| literals.get(segment))
                {
                    next.push(child);
                }
                if may_skip {
                    next.push(at);
                }
                if !is_trailing_slash {
                    let taken =
                        node.parameters.iter().filter(|(parameter, _)| parameter.takes(segment));
                    taken.for_each(|(_, child)| next.push(*child));
                }
            }
            if next.is_empty() {
                return;
            }
            if may_skip {
                next.sort_unstable();
                next.dedup();
            }
            std::mem::swap(&mut reached, &mut next);
            next.clear();
        }
        let ending = reached.iter().flat_map(|&at| &self.nodes[at as usize].routes);
        ending.filter(|route| route.reach != Reach::Below).for_each(report);
    }
}

impl Route {
    fn allows(&self, method: &Method) -> bool {
        self.method
            .is_none_or(|&own| own == method.as_str() || (own == "GET" && method == Method::HEAD))
    }
}

impl Parameter {
    fn takes(&self, segment: &[u8]) -> bool {
        // Comparing with an empty slice is slow in some C libraries, and is the usual case.
        (self.prefix.is_empty() && self.suffix.is_empty())
            || segment.strip_prefix(&*self.prefix).is_some_and(|rest| rest.ends_with(&self.suffix))
    }
}

fn split_method(pattern: &str) -> Result<(Option<&'static &'static str>, &str), String> {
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

fn parse_segment(text: &str, spelling: Spelling) -> Result<Segment, String> {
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
