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

pub(super) fn decoded(path: &[u8]) -> impl Iterator<Item = Cow<'_, [u8]>> {
    segments(path).map(|raw| percent_decode(raw).into())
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

/// The path as a gateway's HTTP client sends it on, if it has `..` or a backslash. A URL parser
/// takes a backslash for a slash, decodes no `%2F`, and lets `..` remove an empty segment.
pub(super) fn as_url(path: &[u8]) -> Option<Vec<u8>> {
    let is = |segment: &[u8], dots: &str| percent_decode(segment).eq(dots.bytes());
    if !path.contains(&b'\\') && !segments(path).any(|segment| is(segment, "..")) {
        return None;
    }
    let mut kept = Vec::new();
    for segment in segments(path).flat_map(|segment| segment.split(|&byte| byte == b'\\')) {
        if is(segment, "..") {
            kept.pop();
        } else if !is(segment, ".") {
            kept.push(segment);
        }
    }
    Some([b"/", &*kept.join(&b'/')].concat())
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
        if spelling == Spelling::Exact {
            return capture(pattern, name, decoded(path));
        }
        let url = as_url(path);
        let values = [path].into_iter().chain(url.as_deref()).flat_map(|path| {
            let tidied = decoded(path).filter(|it| !matches!(&**it, b"" | b"."));
            [
                capture(pattern, name, tidied),
                resolved(path).and_then(|path| capture(pattern, name, path.into_iter())),
            ]
        });
        let mut values = values.flatten();
        values.next().filter(|first| values.all(|other| other == *first))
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
