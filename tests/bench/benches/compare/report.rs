//! Markdown tables.

use std::{cell::Cell, sync::Mutex};

use crate::{Options, comparison};

/// Every row so far that has a peer.
pub(crate) static MEASURED: Mutex<Vec<Measured>> = Mutex::new(Vec::new());

pub(crate) struct Measured {
    pub(crate) work: String,
    pub(crate) unit: String,
    pub(crate) ours: f64,
    pub(crate) peer: String,
    pub(crate) theirs: f64,
}

impl Measured {
    /// Above 1 where Tidegate is better. A figure in `/s` is better when larger, any other when smaller.
    pub(crate) fn ratio(&self) -> f64 {
        if self.unit == "/s" { self.ours / self.theirs } else { self.theirs / self.ours }
    }
}

pub(crate) struct Table<'a> {
    options: &'a Options,
    /// Printed before the first row.
    title: Cell<Option<String>>,
}

impl<'a> Table<'a> {
    pub(crate) fn start(options: &'a Options, title: &str) -> Self {
        Self { options, title: Cell::new(Some(title.into())) }
    }

    /// Measures and prints the rows of `work`, unless the options leave them out.
    pub(crate) fn rows(&self, work: &str, measure: impl FnOnce(&Row<'_>)) {
        if !work.contains(&self.options.only)
            || (self.options.comparison && !comparison::quotes(work))
        {
            return;
        }
        if let Some(title) = self.title.take() {
            println!("\n### {title}\n\n| Work | Tidegate | Peer | Its figure | Ratio | Target |");
            println!("|---|--:|---|--:|--:|--:|");
        }
        measure(&Row(work));
    }
}

pub(crate) struct Row<'a>(&'a str);

/// Three significant digits, or all of a whole number's.
pub(crate) fn figure(value: f64, unit: &str) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&size| value.abs() < size).count();
    format!("{value:.decimals$}{}{unit}", if unit == "/s" { "" } else { " " })
}

impl Row<'_> {
    /// Ours beside a peer's, with the least ratio that we aim for.
    pub(crate) fn versus(
        &self,
        unit: &str,
        ours: f64,
        peer: &str,
        theirs: f64,
        target: Option<f64>,
    ) {
        let row =
            Measured { work: self.0.into(), unit: unit.into(), ours, peer: peer.into(), theirs };
        let ratio = row.ratio();
        MEASURED.lock().unwrap().push(row);
        let verdict = target.map(|target| {
            // To the two decimals that are printed.
            let is_met = (ratio * 100.0).round() >= (target * 100.0).round();
            format!("{target}×{}", if is_met { "" } else { ", missed" })
        });
        let (ours, theirs, verdict) =
            (figure(ours, unit), figure(theirs, unit), verdict.unwrap_or_default());
        println!("| {} | {ours} | {peer} | {theirs} | {ratio:.2}× | {verdict} |", self.0);
    }

    /// Ours, against a target of its own.
    pub(crate) fn at_most(&self, unit: &str, ours: f64, target: f64) {
        let verdict = if ours <= target { "" } else { ", missed" };
        println!("| {} | {} | | | | {target} {unit}{verdict} |", self.0, figure(ours, unit));
    }

    /// Ours, where no peer does the same.
    pub(crate) fn alone(&self, ours: &str) {
        println!("| {} | {ours} | | | | |", self.0);
    }
}
