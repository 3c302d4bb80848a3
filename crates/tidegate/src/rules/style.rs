//! The choice of headers and bodies.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use http::HeaderValue;
use tidegate_core::ConfigError;

// The one name from a later module: a custom body is made from an error, which knows its rules.
use crate::Error;

/// A family of rate-limit headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HeaderStyle {
    /// `X-RateLimit-Limit`, `-Remaining` and `-Reset`, the last in epoch seconds.
    XRateLimit,
    /// `RateLimit` and `RateLimit-Policy` as in the IETF draft's revisions 8 to 11, with `r` and `t`.
    /// They list every rule that applied, the tightest first.
    Ietf,
    /// The same lists as in revision 12, which has `a` and `w` in place of `r` and `t`.
    IetfDraft12,
    /// Draft 6's `RateLimit-Limit`, `-Remaining` and `-Reset`, the last in seconds from now.
    IetfDraft6,
    /// The same names as draft 6, with the reset in epoch seconds.
    RateLimitEpoch,
}

/// The body of a refusal.
#[derive(Clone, Default)]
pub struct BodyStyle(pub(crate) BodyKind);

#[derive(Clone, Default)]
pub(crate) enum BodyKind {
    #[default]
    Json,
    Envelope,
    Problem,
    Custom(HeaderValue, Arc<dyn Fn(&Error) -> Bytes + Send + Sync>),
}

impl BodyStyle {
    /// `{"error":"Too Many Requests","rule":"api","retryAfter":12}`, with the rule's `message` if
    /// it has one.
    pub const JSON: Self = Self(BodyKind::Json);

    /// `{"success":false,"error":{"code":"RATE_LIMIT_EXCEEDED","message":"…","retryAfter":"2027-01-15T10:30:00.000Z"}}`.
    pub const ENVELOPE: Self = Self(BodyKind::Envelope);

    /// RFC 9457 problem details, with the IETF draft's `violated-policies`.
    pub const PROBLEM: Self = Self(BodyKind::Problem);

    /// What `render` returns. The status and the other headers stay the layer's, and `render`
    /// also sees its 503s and 500s.
    ///
    /// ```
    /// use http::HeaderValue;
    /// use tidegate::BodyStyle;
    ///
    /// let plain = HeaderValue::from_static("text/plain");
    /// let style = BodyStyle::custom(plain, |error| error.status().to_string());
    /// ```
    pub fn custom<B: Into<Bytes>>(
        content_type: HeaderValue,
        render: impl Fn(&Error) -> B + Send + Sync + 'static,
    ) -> Self {
        Self(BodyKind::Custom(content_type, Arc::new(move |error| render(error).into())))
    }
}

/// Closures cannot be compared, so custom styles are equal if their content types are.
impl PartialEq for BodyStyle {
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (BodyKind::Custom(own, _), BodyKind::Custom(other, _)) => own == other,
            (own, other) => std::mem::discriminant(own) == std::mem::discriminant(other),
        }
    }
}

impl fmt::Debug for BodyStyle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            BodyKind::Json => "JSON",
            BodyKind::Envelope => "ENVELOPE",
            BodyKind::Problem => "PROBLEM",
            BodyKind::Custom(..) => "custom",
        })
    }
}

/// How one set of rules answers.
pub(crate) struct Style {
    pub(crate) has_x_headers: bool,
    /// The style that writes `RateLimit-Limit`, `-Remaining` and `-Reset`, if any does.
    pub(crate) plain: Option<HeaderStyle>,
    /// The style that lists every rule, if any does.
    pub(crate) list: Option<HeaderStyle>,
    /// How many headers those styles write.
    pub(crate) header_count: usize,
    pub(crate) body: BodyStyle,
}

impl Style {
    pub(crate) fn new(
        headers: Option<&[HeaderStyle]>,
        body: BodyStyle,
    ) -> Result<Self, ConfigError> {
        use HeaderStyle::*;
        let headers = headers.unwrap_or(&[XRateLimit]);
        let one_of =
            |pair: [HeaderStyle; 2], clash: &str| match pair.map(|it| headers.contains(&it)) {
                [true, true] => {
                    Err(ConfigError::new("headers", format!("{clash} two meanings; choose one")))
                }
                _ => Ok(pair.into_iter().find(|it| headers.contains(it))),
            };
        let has_x_headers = headers.contains(&XRateLimit);
        let plain = one_of(
            [IetfDraft6, RateLimitEpoch],
            "ietf-draft-6 and ratelimit-epoch give RateLimit-Reset",
        )?;
        let list = one_of([Ietf, IetfDraft12], "ietf and ietf-draft-12 give RateLimit")?;
        let header_count =
            3 * usize::from(has_x_headers) + plain.map_or(0, |_| 3) + list.map_or(0, |_| 2);
        Ok(Self { has_x_headers, plain, list, header_count, body })
    }
}
