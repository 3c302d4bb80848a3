//! One script run in Upstash's REST protocol.

use serde::Deserialize;
use tidegate_core::{StoreError, StoreErrorKind};
use tidegate_lua::{Run, Script};

use crate::endpoint::Endpoint;

const EXHAUSTED: [&str; 3] =
    ["max requests limit exceeded", "max daily request limit exceeded", "capacity quota exceeded"];

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply {
    Result(String),
    Error(String),
}

/// Runs the script through `post`, which sends a body and returns the status and the reply.
pub(crate) async fn evaluate<Posted>(
    endpoint: &Endpoint,
    run: &Run<'_>,
    post: impl Fn(String) -> Posted,
) -> Result<String, StoreError>
where
    Posted: Future<Output = Result<(u16, String), StoreError>>,
{
    let script = Script::upstash();
    let (mut status, mut body) = post(command("EVALSHA", &script.sha, run)).await?;
    if matches!(parse(&body), Some(Reply::Error(error)) if error.contains("NOSCRIPT")) {
        (status, body) = post(command("EVAL", &script.text, run)).await?;
    }
    let (kind, ours, theirs) = match parse(&body) {
        Some(Reply::Result(reply)) if status == 200 => return Ok(reply),
        Some(Reply::Error(error)) => explain(status, error),
        _ if status == 401 => explain(status, "HTTP 401".into()),
        _ if (300..400).contains(&status) => (
            StoreErrorKind::Config,
            "the URL redirects, and the token follows no redirect",
            format!("HTTP {status}"),
        ),
        _ => (
            StoreErrorKind::Unavailable,
            "the reply is not the REST API's JSON; check the URL",
            format!("HTTP {status}"),
        ),
    };
    Err(endpoint.error(kind, ours, &theirs))
}

fn command(name: &str, script: &str, run: &Run<'_>) -> String {
    let key_count = run.keys.len().to_string();
    let words = [name, script, &key_count].into_iter().chain(run.keys.iter().copied());
    let words: Vec<&str> = words.chain(run.args.iter().map(String::as_str)).collect();
    serde_json::to_string(&words).expect("a list of text serializes")
}

fn parse(body: &str) -> Option<Reply> {
    #[derive(Deserialize)]
    struct WithOtherFields {
        #[serde(flatten)]
        reply: Reply,
    }
    serde_json::from_str::<WithOtherFields>(body).ok().map(|parsed| parsed.reply)
}

fn explain(status: u16, error: String) -> (StoreErrorKind, &'static str, String) {
    let (kind, ours) = if error.contains("NOPERM") {
        (StoreErrorKind::Denied, "the token is read-only; use the one that may write")
    } else if status == 401 || error.contains("WRONGPASS") {
        (StoreErrorKind::Denied, "the token is wrong")
    } else if EXHAUSTED.iter().any(|limit| error.contains(limit)) {
        (StoreErrorKind::Denied, "the database's plan is exhausted")
    } else {
        (StoreErrorKind::Unavailable, "the script failed")
    };
    (kind, ours, error)
}
