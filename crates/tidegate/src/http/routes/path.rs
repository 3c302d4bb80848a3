//! A request's path, in each way that a server may read it.

use std::borrow::Cow;

use http::request::Parts;
use percent_encoding::percent_decode;

use super::pattern::{Parameter, Segment, Spelling, parse_segment};

/// The path that the client asked for, even inside a nested router.
pub(super) fn whole_path(request: &Parts) -> &[u8] {
    #[cfg(feature = "axum")]
    if let Some(original) = request.extensions.get::<axum::extract::OriginalUri>() {
        return original.path().as_bytes();
    }
    request.uri.path().as_bytes()
}

pub(super) fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.strip_prefix(b"/").unwrap_or(path).split(|&byte| byte == b'/')
}

/// The path as a file server reads it, if decoding and `..` give it other segments.
pub(super) fn resolved(path: &[u8]) -> Option<Vec<Vec<u8>>> {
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
pub(crate) fn parameter(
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
