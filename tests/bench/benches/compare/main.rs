//! Tidegate beside its peers, on equal work in one run. docs/benchmarks.md has the method.

mod admin;
mod backlog;
mod billing;
mod comparison;
mod distance;
mod feature_costs;
mod features;
mod heap;
mod keyed;
mod kinds;
mod layer;
mod measure;
mod pacing;
mod pictures;
mod postgres;
mod redis;
mod reloads;
mod report;
mod serverless;
mod soak;
mod socket;
mod waiting;

use clap::{Parser, ValueEnum};

/// Prints Tidegate beside its peers, with ratios.
#[derive(Clone, Parser)]
struct Options {
    /// What to measure; all but the soak by default
    sections: Vec<Section>,
    /// Keys in a small table
    #[arg(long, default_value_t = 10_000)]
    keys: u32,
    /// Keys in a large table
    #[arg(long, default_value_t = 1_000_000)]
    large: u32,
    /// Keys in the largest table
    #[arg(long, default_value_t = 10_000_000)]
    huge: u32,
    /// Checks in one round, in memory
    #[arg(long, default_value_t = 2_000_000)]
    checks: u32,
    /// Threads that check at once
    #[arg(long, default_value_t = 2)]
    threads: u32,
    /// Seconds of one round against a server
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
    /// Rounds for each figure, of which the median counts
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// The length of the soak
    #[arg(long, default_value_t = 10)]
    minutes: u64,
    /// Measure only what docs/benchmarks.md and the README quote, and update their tables and pictures
    #[arg(long, conflicts_with_all = ["sections", "only", "keys", "large"])]
    comparison: bool,
    /// Measure only the rows whose name has this text
    #[arg(long, default_value = "")]
    only: String,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Section {
    Memory,
    Layer,
    Admin,
    Kinds,
    Reloads,
    Features,
    Socket,
    Redis,
    Distance,
    Backlog,
    Postgres,
    Serverless,
    Waiting,
    Pacing,
    Soak,
}

fn main() {
    let options = Options::parse();
    for &section in Section::value_variants() {
        if options.sections.contains(&section)
            || (options.sections.is_empty() && section != Section::Soak)
        {
            match section {
                Section::Memory => keyed::run(&options),
                Section::Layer => layer::run(&options),
                Section::Admin => admin::run(&options),
                Section::Kinds => kinds::run(&options),
                Section::Reloads => reloads::run(&options),
                Section::Features => features::run(&options),
                Section::Socket => socket::run(&options),
                Section::Redis => redis::run(&options),
                Section::Distance => distance::run(&options),
                Section::Backlog => backlog::run(&options),
                Section::Postgres => postgres::run(&options),
                Section::Serverless => serverless::run(&options),
                Section::Waiting => waiting::run(&options),
                Section::Pacing => pacing::run(&options),
                Section::Soak => soak::run(&options),
            }
        }
    }
    if options.comparison {
        let measured = report::MEASURED.lock().unwrap();
        let rows = comparison::rows(&measured);
        let docs = tidegate_tests::repository().join("docs");
        comparison::update(&docs.join("benchmarks.md"), &rows).unwrap();
        comparison::update(&docs.join("../README.md"), &rows).unwrap();
        pictures::algorithms(&docs.join("algorithms.svg")).unwrap();
        pictures::ratios(&docs.join("benchmarks.svg"), &rows).unwrap();
    }
}
