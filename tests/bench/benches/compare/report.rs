//! Markdown tables.

use crate::Options;

/// A table whose ratios are above 1 where Tidegate is better.
pub(crate) struct Table<'a>(&'a Options);

impl<'a> Table<'a> {
    pub(crate) fn start(options: &'a Options, title: &str) -> Self {
        println!(
            "\n### {title}\n\n| Work | Tidegate | Peer | Its figure | Ratio | Target |\n|---|--:|---|--:|--:|--:|"
        );
        Self(options)
    }

    /// Measures and prints the rows of `work`, unless `--only` leaves them out.
    pub(crate) fn rows(&self, work: &str, measure: impl FnOnce(&Row<'_>)) {
        if work.contains(&self.0.only) {
            measure(&Row(work));
        }
    }
}

pub(crate) struct Row<'a>(&'a str);

/// Three significant digits, or all of a whole number's.
pub(crate) fn figure(value: f64, unit: &str) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&size| value.abs() < size).count();
    format!("{value:.decimals$} {unit}").trim_end().to_owned()
}

impl Row<'_> {
    /// Ours beside a peer's. A unit that ends in `/s` is better when larger, any other when smaller.
    pub(crate) fn versus(
        &self,
        unit: &str,
        ours: f64,
        peer: &str,
        theirs: f64,
        target: Option<f64>,
    ) {
        let ratio = if unit.ends_with("/s") { ours / theirs } else { theirs / ours };
        let missed = |target: f64| {
            if (ratio * 100.0).round() < (target * 100.0).round() { ", missed" } else { "" }
        };
        let target =
            target.map(|target| format!("{target}×{}", missed(target))).unwrap_or_default();
        let (ours, theirs) = (figure(ours, unit), figure(theirs, unit));
        println!("| {} | {ours} | {peer} | {theirs} | {ratio:.2}× | {target} |", self.0);
    }

    /// Ours, where no peer does the same.
    pub(crate) fn alone(&self, ours: &str) {
        println!("| {} | {ours} | | | | |", self.0);
    }
}
