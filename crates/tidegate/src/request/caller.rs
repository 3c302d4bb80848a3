//! What kind of client sent a request.

use http::{
    HeaderName, HeaderValue, Method,
    header::{CONTENT_TYPE, ORIGIN},
    request::Parts,
};

const CONNECT_VERSION: HeaderName = HeaderName::from_static("connect-protocol-version");

/// What the form of a refusal depends on in the request.
#[derive(Clone, Default)]
pub(crate) struct Caller {
    pub(crate) protocol: Protocol,
    pub(crate) is_browser: bool,
}

/// Those with a content type answer in the request's own.
#[derive(Clone, Default)]
pub(crate) enum Protocol {
    #[default]
    Http,
    /// gRPC or gRPC-Web.
    Grpc(HeaderValue),
    ConnectUnary,
    ConnectStream(HeaderValue),
}

impl Caller {
    pub(crate) fn of(request: &Parts) -> Self {
        let Parts { method, headers, uri, .. } = request;
        let posted = if method == Method::POST { headers.get(CONTENT_TYPE) } else { None };
        let protocol = match posted {
            Some(it) if starts_with(it, "application/grpc") => Protocol::Grpc(it.clone()),
            Some(it) if starts_with(it, "application/connect+") => {
                Protocol::ConnectStream(it.clone())
            }
            Some(it)
                if starts_with(it, "application/proto")
                    && it.len() == "application/proto".len() =>
            {
                Protocol::ConnectUnary
            }
            Some(_) if headers.contains_key(CONNECT_VERSION) => Protocol::ConnectUnary,
            None if uri
                .query()
                .is_some_and(|it| it.split('&').any(|pair| pair == "connect=v1")) =>
            {
                Protocol::ConnectUnary
            }
            _ => Protocol::Http,
        };
        Self { protocol, is_browser: headers.contains_key(ORIGIN) }
    }
}

/// Whether a content type starts with `start`, in any case.
pub(crate) fn starts_with(content_type: &HeaderValue, start: &str) -> bool {
    content_type
        .as_bytes()
        .get(..start.len())
        .is_some_and(|it| it.eq_ignore_ascii_case(start.as_bytes()))
}
