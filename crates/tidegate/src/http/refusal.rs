//! An [`Error`] as a response.

use std::{
    borrow::Cow,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Response, StatusCode,
    header::{ACCESS_CONTROL_EXPOSE_HEADERS, CONTENT_TYPE},
};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::Serialize;
use serde_json::json;
use tidegate_core::{CheckError, MAX_TIME, Micros, micros};
use tidegate_memory::TimeSource;

use super::{headers::write_retry_headers, rpc_ending::END_OF_STREAM};
use crate::{
    cause::Cause,
    limiter::{Error, ErrorKind, whole_seconds},
};
use crate::{
    request::{Caller, Protocol},
    rules::{BodyKind, BodyStyle, Style},
};

/// What a 503 asks the client to wait.
const OUTAGE_WAIT: Micros = 1_000_000;
const PROBLEM_TYPES: &str = "https://iana.org/assignments/http-problem-types#";
const EXPOSED: &str = "retry-after, x-ratelimit-limit, x-ratelimit-remaining, x-ratelimit-reset, \
    ratelimit, ratelimit-policy, ratelimit-limit, ratelimit-remaining, ratelimit-reset, \
    grpc-status, grpc-message, grpc-retry-pushback-ms";
const JSON: HeaderValue = HeaderValue::from_static("application/json");
const GRPC_ESCAPED: &AsciiSet = &CONTROLS.add(b'%').add(b' ');

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Json<'a> {
    error: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<&'a str>,
}

#[derive(Serialize)]
struct Envelope<'a> {
    success: bool,
    error: Enveloped<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Enveloped<'a> {
    code: &'a str,
    message: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct Problem<'a> {
    r#type: String,
    title: &'a str,
    status: u16,
    detail: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    violated_policies: Option<[&'a str; 1]>,
}

fn json(body: &impl Serialize) -> Bytes {
    serde_json::to_vec(body).expect("text and numbers serialize").into()
}

impl Error {
    /// The HTTP status of this error.
    pub fn status(&self) -> StatusCode {
        use ErrorKind::*;
        match self.kind() {
            Limited | CostExceedsCapacity | WaitTooLong => {
                self.policy().map_or(StatusCode::TOO_MANY_REQUESTS, |policy| policy.status)
            }
            MissingKey => StatusCode::BAD_REQUEST,
            TableFull | Store => StatusCode::SERVICE_UNAVAILABLE,
            Config | UnknownRule | NoClientAddress => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    /// The response that the layer gives for this error, for use outside Axum.
    pub fn to_response(&self) -> Response<Bytes> {
        self.respond(&self.0.caller)
    }

    fn is_refusal(&self) -> bool {
        matches!(
            self.kind(),
            ErrorKind::Limited | ErrorKind::CostExceedsCapacity | ErrorKind::WaitTooLong
        )
    }

    fn style(&self) -> &Style {
        static PLAIN: Style = Style {
            has_x_headers: false,
            plain: None,
            header_count: 0,
            list: None,
            body: BodyStyle::JSON,
        };
        self.0.rule.as_ref().map_or(&PLAIN, |(snapshot, _)| &snapshot.set.style)
    }

    pub(super) fn respond(&self, caller: &Caller) -> Response<Bytes> {
        let mut response = Response::new(Bytes::new());
        *response.headers_mut() = self.headers(caller);
        if let Some(decision) = self.decision() {
            response.extensions_mut().insert(decision.clone());
        }
        let connect_error =
            || json!({ "code": self.rpc_code().1, "message": self.message_or_default() });
        let (status, (content_type, body)) = match &caller.protocol {
            Protocol::Http => (self.status(), self.body(&self.style().body.0)),
            // gRPC clients read a refusal only from a 200 that has no body.
            Protocol::Grpc(content_type) => {
                let message =
                    utf8_percent_encode(&self.message_or_default(), GRPC_ESCAPED).to_string();
                let headers = response.headers_mut();
                headers.insert("grpc-status", self.rpc_code().0.into());
                headers.insert("grpc-message", message.try_into().expect("it is percent-encoded"));
                headers.insert("grpc-retry-pushback-ms", self.grpc_pushback().into());
                (StatusCode::OK, (content_type.clone(), Bytes::new()))
            }
            Protocol::ConnectUnary => (self.status(), (JSON, json(&connect_error()))),
            Protocol::ConnectStream(content_type) => {
                let message = json(&json!({ "error": connect_error() }));
                let length = (message.len() as u32).to_be_bytes();
                let framed = [&[END_OF_STREAM][..], &length, &message].concat();
                (StatusCode::OK, (content_type.clone(), framed.into()))
            }
        };
        response.headers_mut().insert(CONTENT_TYPE, content_type);
        *response.status_mut() = status;
        *response.body_mut() = body;
        response
    }

    fn headers(&self, caller: &Caller) -> HeaderMap {
        let style = self.style();
        let mut headers = HeaderMap::with_capacity(style.header_count + 5);
        if let Some(decision) = self.decision() {
            decision.write_headers(&mut headers);
        }
        write_retry_headers(self.wait(), &mut headers);
        if caller.is_browser {
            // Without this a script on another origin sees the status but not how long to wait.
            headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(EXPOSED));
        }
        headers
    }

    /// How long the client should wait, if waiting can help.
    fn wait(&self) -> Option<Micros> {
        match &self.0.cause {
            Cause::Limited => self.decision()?.standing.retry_after(),
            Cause::Check(CheckError::WaitTooLong { needed }) => Some(micros(*needed)),
            Cause::Check(CheckError::TableFull) | Cause::Store(_) => Some(OUTAGE_WAIT),
            _ => None,
        }
    }

    /// What the built-in bodies tell the client: for a refusal the rule's message, if it has one.
    /// A store's own message stays in the log.
    pub fn message(&self) -> Option<Cow<'_, str>> {
        let own =
            self.decision().map_or_else(|| self.policy()?.limits.message(0), |it| it.message());
        match (self.kind(), own) {
            (ErrorKind::Limited | ErrorKind::WaitTooLong, own) => own.map(Cow::from),
            (ErrorKind::CostExceedsCapacity, Some(own)) => {
                Some(format!("{own} ({})", self.0.cause).into())
            }
            (ErrorKind::TableFull | ErrorKind::Store, _) => {
                Some("The rate limiter is unavailable.".into())
            }
            _ => Some(self.0.cause.to_string().into()),
        }
    }

    fn message_or_default(&self) -> Cow<'_, str> {
        self.message().unwrap_or("Too many requests. Please try again later.".into())
    }

    fn body(&self, kind: &BodyKind) -> (HeaderValue, Bytes) {
        let status = self.status();
        let title = status.canonical_reason().unwrap_or("Refused");
        let (code, problem_type) = match self.kind() {
            ErrorKind::TableFull | ErrorKind::Store => {
                ("RATE_LIMIT_UNAVAILABLE", Some("temporary-reduced-capacity"))
            }
            ErrorKind::MissingKey => ("RATE_LIMIT_KEY_MISSING", None),
            _ if self.is_refusal() => ("RATE_LIMIT_EXCEEDED", Some("quota-exceeded")),
            _ => ("RATE_LIMIT_MISCONFIGURED", None),
        };
        match kind {
            BodyKind::Json => {
                let (retry_after, message) = (self.wait().map(whole_seconds), self.message());
                (
                    JSON,
                    json(&Json {
                        error: title,
                        rule: self.rule(),
                        retry_after,
                        message: message.as_deref(),
                    }),
                )
            }
            BodyKind::Envelope => {
                let retry_after = self.wait().map(|wait| self.retry_date(wait));
                let error = Enveloped { code, message: &self.message_or_default(), retry_after };
                (JSON, json(&Envelope { success: false, error }))
            }
            BodyKind::Problem => {
                let problem = Problem {
                    r#type: problem_type
                        .map_or("about:blank".into(), |name| format!("{PROBLEM_TYPES}{name}")),
                    title,
                    status: status.as_u16(),
                    detail: &self.message_or_default(),
                    violated_policies: self.rule().map(|rule| [rule]),
                };
                (HeaderValue::from_static("application/problem+json"), json(&problem))
            }
            BodyKind::Custom(content_type, render) => (content_type.clone(), render(self)),
        }
    }

    fn retry_date(&self, wait: Micros) -> String {
        let decided_at = self.decision().map(|it| it.standing.now);
        let now = decided_at.unwrap_or_else(|| TimeSource::system().now());
        let at = now.saturating_add(wait).min(MAX_TIME);
        let at = SystemTime::UNIX_EPOCH + Duration::from_millis(at.div_ceil(1_000));
        humantime::format_rfc3339_millis(at).to_string()
    }

    /// The error's number in gRPC, and its name in Connect.
    fn rpc_code(&self) -> (i32, &'static str) {
        match self.status() {
            StatusCode::FORBIDDEN => (7, "permission_denied"),
            StatusCode::SERVICE_UNAVAILABLE => (14, "unavailable"),
            _ if self.is_refusal() => (8, "resource_exhausted"),
            StatusCode::BAD_REQUEST => (3, "invalid_argument"),
            _ => (13, "internal"),
        }
    }

    /// A negative pushback means "do not retry", which also suits a wait too long to express.
    fn grpc_pushback(&self) -> i32 {
        self.wait().and_then(|wait| wait.div_ceil(1_000).try_into().ok()).unwrap_or(-1)
    }
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Error {
    fn into_response(self) -> axum::response::Response {
        self.to_response().map(axum::body::Body::from)
    }
}

#[cfg(feature = "tonic")]
impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        let mut headers = error.headers(&Caller::default());
        headers.insert("grpc-retry-pushback-ms", error.grpc_pushback().into());
        let metadata = tonic::metadata::MetadataMap::from_headers(headers);
        Self::with_metadata(error.rpc_code().0.into(), error.message_or_default(), metadata)
    }
}
