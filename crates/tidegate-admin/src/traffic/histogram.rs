//! Allowed requests by what their key then had in use, which says what a lower limit would refuse.

/// Each value up to this has its own bin. Above it, bins end at numbers of two significant digits,
/// since those are the limits that people choose.
const EXACT: u32 = 100;
const BINS_A_DECADE: u32 = 90;

#[derive(Default)]
pub(crate) struct Histogram(Vec<u64>);

fn bin(used: u64) -> usize {
    let (mut rest, mut skipped) = (u32::try_from(used).unwrap_or(u32::MAX), 0);
    while rest > EXACT {
        (rest, skipped) = (rest.div_ceil(10), skipped + BINS_A_DECADE);
    }
    (rest + skipped) as usize
}

/// The largest value in a bin.
fn end(bin: usize) -> u64 {
    let decades = (bin as u32).saturating_sub(EXACT - BINS_A_DECADE + 1) / BINS_A_DECADE;
    u64::from(bin as u32 - decades * BINS_A_DECADE) * 10_u64.pow(decades)
}

impl Histogram {
    pub(super) fn record(&mut self, used: u64) {
        self.add(bin(used), 1);
    }

    fn add(&mut self, bin: usize, count: u64) {
        if self.0.len() <= bin {
            self.0.resize(bin + 1, 0);
        }
        self.0[bin] += count;
    }

    pub(super) fn merge(&mut self, other: &Self) {
        other.0.iter().enumerate().for_each(|(bin, &count)| self.add(bin, count));
    }

    /// `limit` rounded up to the end of its bin, and how many requests went above that.
    pub(crate) fn above(&self, limit: u32) -> (u64, u64) {
        let bin = bin(limit.into());
        (end(bin), self.0.iter().skip(bin + 1).sum())
    }

    /// The most that any key had in use, rounded up likewise.
    pub(crate) fn peak(&self) -> u64 {
        end(self.0.len().saturating_sub(1))
    }
}
