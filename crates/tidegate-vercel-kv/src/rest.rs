//! One script run in Upstash's REST protocol.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde::Deserialize;
use tidegate_core::{Readings, StoreError, StoreErrorKind};
use tidegate_lua::{Job, Run, Server};

use crate::endpoint::Endpoint;

const EXHAUSTED: [&str; 3] =
    ["max requests limit exceeded", "max daily request limit exceeded", "capacity quota exceeded"];
/// How Redis turns a script away before it has written anything.
const REFUSALS: [&str; 9] = [
    "BUSY",
    "LOADING",
    "MASTERDOWN",
    "MISCONF",
    "NOPERM",
    "NOREPLICAS",
    "OOM",
    "READONLY",
    "WRONGPASS",
];
/// How Redis 7 and Redis 6 reject the first line of Upstash's script.
const FIRST_LINE_REJECTED: [&str; 2] = ["script shebang", "user_script:1: unexpected symbol"];

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply {
    Result(String),
    Error(String),
}

/// A database, and what its replies have shown of it.
pub(crate) struct Database {
    pub(crate) endpoint: Endpoint,
    /// Whether it is an emulator or another front for Redis itself.
    is_plain_redis: AtomicBool,
    server: Server,
}

impl Database {
    pub(crate) fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, is_plain_redis: false.into(), server: Server::default() }
    }

    /// Runs the jobs through `post`, which sends a body and returns the status and the reply. They
    /// are sent again only after a reply that says they did not run.
    pub(crate) async fn evaluate<Posted>(
        &self,
        jobs: &mut [Job],
        post: impl Fn(String) -> Posted,
    ) -> Result<Vec<Result<Readings, StoreError>>, StoreError>
    where
        Posted: Future<Output = Result<(u16, String), StoreError>>,
    {
        loop {
            let (is_plain, now) = (self.is_plain_redis.load(Relaxed), self.server.spare_time());
            let run = Run::new(jobs.iter_mut().map(|job| job.or_at(now)).collect());
            let script = run.script(!is_plain);
            let (mut status, mut body) = post(command(self.server.command(script), &run)).await?;
            let mut reply = parse(&body);
            if says(&reply, &["NOSCRIPT"]) {
                (status, body) = post(command(script.eval(), &run)).await?;
                reply = parse(&body);
            }
            match reply {
                Some(Reply::Result(reply))
                    if now.is_none() && self.server.asks_for_time(&reply) => {}
                Some(Reply::Result(reply)) if status == 200 => {
                    return run.decode(&reply).map_err(StoreError::unanswered);
                }
                _ if !is_plain && says(&reply, &FIRST_LINE_REJECTED) => {
                    self.is_plain_redis.store(true, Relaxed);
                }
                _ => {
                    let was_refused = was_refused(status, &reply);
                    let (kind, ours, theirs) = explain(status, reply);
                    let error = self.endpoint.error(kind, ours, &theirs);
                    return Err(if was_refused { error } else { error.unanswered() });
                }
            }
        }
    }
}

fn command([name, script]: [&str; 2], run: &Run<'_>) -> String {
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

/// Whether the reply is an error with any of these texts. REST gives no code apart from the text.
fn says(reply: &Option<Reply>, texts: &[&str]) -> bool {
    matches!(reply, Some(Reply::Error(error)) if texts.iter().any(|text| error.contains(text)))
}

/// Whether a failure shows that the script did not run. A 400 may come from a script that failed
/// halfway, and a 5xx from a gateway that lost the answer.
fn was_refused(status: u16, reply: &Option<Reply>) -> bool {
    matches!(status, 300..=399 | 401..=499) || says(reply, &REFUSALS) || says(reply, &EXHAUSTED)
}

/// The kind of a failure, our words for it, and the server's.
fn explain(status: u16, reply: Option<Reply>) -> (StoreErrorKind, &'static str, String) {
    use StoreErrorKind::{Config, Denied, Unavailable};
    let (kind, ours) = if says(&reply, &["NOPERM"]) {
        (Denied, "the token is read-only; use the one that may write")
    } else if status == 401 || says(&reply, &["WRONGPASS"]) {
        (Denied, "the token is wrong")
    } else if says(&reply, &EXHAUSTED) {
        (Denied, "the database's plan is exhausted")
    } else if says(&reply, &["READONLY"]) {
        (Unavailable, "the database is a replica; use the primary")
    } else if matches!(reply, Some(Reply::Error(_))) {
        (Unavailable, "the script failed")
    } else if (300..400).contains(&status) {
        (Config, "the URL redirects, and the token follows no redirect")
    } else {
        (Unavailable, "the reply is not the REST API's JSON; check the URL")
    };
    match reply {
        Some(Reply::Error(error)) => (kind, ours, error),
        _ => (kind, ours, format!("HTTP {status}")),
    }
}
