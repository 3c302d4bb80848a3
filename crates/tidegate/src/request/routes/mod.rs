//! Route patterns.
//!
//! A router picks one route and rejects overlaps. Here every matching pattern counts, so this is
//! a tree of segments that is walked along all its matching branches at once. The time depends on
//! the path and on the patterns that match, not on those that do not.

mod path;
mod pattern;

use foldhash::HashMap;
use http::{Method, request::Parts};
pub(crate) use path::parameter;
use path::{as_url, decoded, resolved, segments, whole_path};
pub(crate) use pattern::Spelling;
use pattern::{Parameter, Reach, Segment, parse_segment, split_method};
use smallvec::SmallVec;
use tidegate_core::ConfigError;

pub(crate) struct RouteTable {
    spelling: Spelling,
    /// The root is first. Empty while there are no patterns.
    nodes: Vec<Node>,
    /// The most segments in any pattern.
    depth: u32,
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

pub(crate) struct Route {
    pub(crate) rule: usize,
    /// The pattern without its method.
    pub(crate) path: Box<str>,
    /// A thin reference into the list of known methods, which keeps a route small.
    method: Option<&'static &'static str>,
    reach: Reach,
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
        self.depth = self.depth.max(path.split('/').count().try_into().unwrap_or(u32::MAX));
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
    pub(crate) fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub(crate) fn matches_any(&self, request: &Parts) -> bool {
        let mut found = false;
        self.for_each_match(request, |_| found = true);
        found
    }

    /// Calls `found` with every route that matches, perhaps more than once.
    pub(crate) fn for_each_match<'a>(&'a self, request: &Parts, mut found: impl FnMut(&'a Route)) {
        if self.is_empty() {
            return;
        }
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

    fn search_path<'a>(&'a self, path: &[u8], report: &mut impl FnMut(&'a Route)) {
        if !path.iter().any(|byte| matches!(byte, b'%' | b'.' | b'\\')) {
            return self.walk(segments(path), report);
        }
        let resolved = resolved(path);
        let is_ambiguous = resolved.is_some() || path.contains(&b'\\');
        if self.spelling == Spelling::Exact {
            if !is_ambiguous {
                self.walk(segments(path), report);
            }
            return;
        }
        self.walk(decoded(path), report);
        if let Some(resolved) = resolved {
            self.walk(resolved.iter(), report);
        }
        // The server behind a gateway reads the result in its own way. It has no URL form in turn.
        if is_ambiguous && let Some(url) = as_url(path) {
            self.search_path(&url, report);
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
