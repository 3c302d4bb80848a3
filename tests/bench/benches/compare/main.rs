//! Tidegate beside its peers, on equal work in one run. docs/benchmarks.md explains each row.

mod heap;
mod keyed;
mod layer;
mod measure;
mod redis;
mod report;

use clap::{Parser, ValueEnum};

/// Prints Tidegate beside its peers, with ratios.
#[derive(Parser)]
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
    Redis,
}

fn main() {
    let options = Options::parse();
    for section in Section::value_variants() {
        if options.sections.contains(section) || options.sections.is_empty() {
            match section {
                Section::Memory => keyed::run(&options),
                Section::Layer => layer::run(&options),
                Section::Redis => redis::run(&options),
            }
        }
    }
}
