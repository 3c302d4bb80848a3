//! The page. It is one document, so it works under any prefix, with or without a final slash.

use std::sync::LazyLock;

use axum::{
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, X_CONTENT_TYPE_OPTIONS},
    response::{Html, IntoResponse, Response},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");

static PAGE: LazyLock<String> = LazyLock::new(|| {
    include_str!("page.html").replacen("/* page.css */", STYLE, 1).replacen(
        "/* page.js */",
        SCRIPT,
        1,
    )
});

/// Only the page's own script and style run, it calls no other host, and no site can frame it.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    // A browser hashes the text with its line ends normalized, whatever a checkout made of them.
    let [style, script] = [STYLE, SCRIPT]
        .map(|text| BASE64_STANDARD.encode(Sha256::digest(text.replace("\r\n", "\n"))));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; \
         connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; \
         frame-ancestors 'none'"
    )
});

pub(crate) async fn serve() -> Html<&'static str> {
    Html(&PAGE)
}

pub(crate) async fn protect(response: Response) -> Response {
    let headers = [
        (CONTENT_SECURITY_POLICY, POLICY.as_str()),
        (CACHE_CONTROL, "no-store"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, response).into_response()
}
