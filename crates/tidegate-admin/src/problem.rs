//! A route's error.

use axum::{
    Json,
    extract::rejection::JsonRejection,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use tidegate::{ConfigError, ErrorKind};

pub(crate) type Answer = Result<Json<Value>, Problem>;

/// It is sent as `{"error": cause}`.
pub(crate) struct Problem {
    status: StatusCode,
    cause: String,
}

impl Problem {
    pub(crate) fn new(status: StatusCode, cause: impl ToString) -> Self {
        Self { status, cause: cause.to_string() }
    }

    pub(crate) fn bad_input(cause: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, cause)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.status, Json(json!({ "error": self.cause }))).into_response()
    }
}

impl From<JsonRejection> for Problem {
    fn from(rejection: JsonRejection) -> Self {
        Self::new(rejection.status(), rejection.body_text())
    }
}

impl From<ConfigError> for Problem {
    fn from(error: ConfigError) -> Self {
        Self::bad_input(error)
    }
}

impl From<tidegate::Error> for Problem {
    fn from(error: tidegate::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Store | ErrorKind::TableFull => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::UnknownRule => StatusCode::NOT_FOUND,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, error)
    }
}
