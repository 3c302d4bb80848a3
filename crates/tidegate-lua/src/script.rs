//! The script's text, with only the algorithms that a run uses. Lua makes each function anew in each
//! run, so on a Cluster, where a run has one call, the whole text would cost half as much again.

use std::sync::OnceLock;

use tidegate_core::Algorithm;

const SOURCE: &str = concat!(
    include_str!("script/prelude.lua"),
    include_str!("script/window.lua"),
    include_str!("script/bucket.lua"),
    include_str!("script/log.lua"),
    include_str!("script/credit.lua"),
    include_str!("script/asks.lua"),
    include_str!("script/run.lua"),
);

/// A script's number has a bit for each family of algorithms in it, one if it can give credits, and
/// one if it is for Upstash.
const WINDOWS: usize = 1;
const BUCKETS: usize = 2;
const LOGS: usize = 4;
const CREDITS: usize = 8;
const FOR_UPSTASH: usize = 16;
/// The families as the source's `--#if` lines name them.
const FAMILIES: [(&str, usize); 4] =
    [("windows", WINDOWS), ("buckets", BUCKETS), ("logs", LOGS), ("credits", CREDITS)];
/// Without this line Upstash locks the whole database for each run. Redis rejects the flag. It gets
/// no `#!lua` line at all, so that a server that is out of memory still refuses whom it should.
const UPSTASH_FIRST_LINE: &str = "#!lua flags=allow-key-locking\n";

/// The script as one run on one kind of server needs it.
#[derive(Debug)]
pub struct Script {
    text: String,
    pub(crate) sha: String,
    pub(crate) number: usize,
}

impl Script {
    /// The first two words of the command that runs it on a server that does not have it.
    pub fn eval(&self) -> [&str; 2] {
        ["EVAL", &self.text]
    }

    pub(crate) fn of(
        algorithms: impl Iterator<Item = Algorithm>,
        has_credits: bool,
        is_upstash: bool,
    ) -> &'static Self {
        static SCRIPTS: [OnceLock<Script>; 2 * FOR_UPSTASH] =
            [const { OnceLock::new() }; 2 * FOR_UPSTASH];
        let family = |algorithm: Algorithm| match algorithm {
            _ if algorithm.keeps_log() => LOGS,
            _ if algorithm.is_bucket() => BUCKETS,
            _ => WINDOWS,
        };
        let server = if is_upstash { FOR_UPSTASH } else { 0 };
        let credits = if has_credits { CREDITS } else { 0 };
        let number =
            algorithms.fold(server | credits, |number, algorithm| number | family(algorithm));
        SCRIPTS[number].get_or_init(|| Self::build(number))
    }

    /// Leaves out the comments, and each `--#if` block that names no family of this script.
    fn build(number: usize) -> Self {
        let is_used = |name| FAMILIES.iter().any(|&(it, bit)| it == name && number & bit != 0);
        let mut text =
            String::from(if number & FOR_UPSTASH == 0 { "" } else { UPSTASH_FIRST_LINE });
        let mut open_blocks = Vec::new();
        for line in SOURCE.lines().map(str::trim) {
            if let Some(families) = line.strip_prefix("--#if ") {
                open_blocks.push(families.split(' ').any(is_used));
            } else if line == "--#end" {
                open_blocks.pop();
            } else if !open_blocks.contains(&false) && !line.starts_with("--") {
                text.extend([line, "\n"]);
            }
        }
        Self { sha: sha1_smol::Sha1::from(&text).digest().to_string(), text, number }
    }
}
