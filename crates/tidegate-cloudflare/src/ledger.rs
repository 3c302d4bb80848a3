//! One client's records, and when they need to be stored.

use std::collections::BTreeMap;

use tidegate_core::{Micros, Readings, Record, StoreError, StoreErrorKind};
use tidegate_store::{Call, SUPPLIED_CLOCK_LIFE};

const FORMAT_VERSION: u8 = 1;
/// An idle object keeps its memory for this long, so state that is spent sooner needs no write.
const IDLE_EVICTION: Micros = 10_000_000;

/// What is stored: the version, then each counter's name, real expiry and [`Record::to_bytes`].
type Row = (u8, Vec<(String, Micros, Vec<u8>)>);

#[derive(Default)]
pub(crate) struct Ledger(BTreeMap<String, Line>);

#[derive(Default)]
struct Line {
    record: Record,
    expires_at: Micros,
    /// The expiry of what storage holds for this counter.
    stored_until: Micros,
}

impl Ledger {
    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self, StoreError> {
        let Ok((FORMAT_VERSION, lines)) = postcard::from_bytes::<Row>(bytes) else {
            return Err(StoreError::new(
                StoreErrorKind::Key,
                "the object holds a row of another format",
            ));
        };
        let read = |(name, expires_at, record): (String, Micros, Vec<u8>)| {
            Ok((
                name,
                Line { record: Record::from_bytes(&record)?, expires_at, stored_until: expires_at },
            ))
        };
        lines.into_iter().map(read).collect::<Result<_, _>>().map(Self)
    }

    /// The one row that holds all of this client's rules, counted as stored from here on.
    pub(crate) fn checkpoint(&mut self) -> Vec<u8> {
        let lines = self.0.iter_mut().map(|(name, line)| {
            line.stored_until = line.expires_at;
            (name.clone(), line.expires_at, line.record.to_bytes())
        });
        let row: Row = (FORMAT_VERSION, lines.collect());
        postcard::to_allocvec(&row).expect("text and numbers serialize")
    }

    /// Runs `call`, and says whether the ledger must be stored before the reply.
    pub(crate) fn run(&mut self, call: &Call, real_now: Micros) -> (Readings, bool) {
        self.0.retain(|_, line| line.expires_at > real_now);
        let names: Vec<String> =
            call.items.iter().map(|item| item.ask.quota.counter_name(&item.rule)).collect();
        let lines: Vec<Line> =
            names.iter().map(|name| self.0.remove(name).unwrap_or_default()).collect();
        let mut records: Vec<Record> = lines.iter().map(|line| line.record.clone()).collect();
        let now = call.now.unwrap_or(real_now);
        let readings = Record::apply(call.op, &call.asks(), &mut records, now);

        let mut must_store = false;
        for ((name, mut line), record) in names.into_iter().zip(lines).zip(records) {
            if record != line.record {
                let least_life = if call.now.is_some() { SUPPLIED_CLOCK_LIFE } else { 0 };
                line.expires_at = real_now + record.spent_at().saturating_sub(now).max(least_life);
                line.record = record;
                // After a refund or a reset, it is the stored state that would outlive an eviction.
                must_store |= line.expires_at.max(line.stored_until) > real_now + IDLE_EVICTION;
            }
            if line.expires_at > real_now {
                self.0.insert(name, line);
            }
        }
        (readings, must_store)
    }

    /// When all that storage holds is spent.
    pub(crate) fn stored_until(&self) -> Micros {
        self.0.values().map(|line| line.stored_until).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tidegate_core::{Ask, Key, Op, Quota};
    use tidegate_store::Item;

    use super::*;

    /// What a release has stored must keep its meaning.
    #[test]
    fn all_of_a_clients_rules_share_one_row_of_format_1() {
        let ask = Ask::new(Quota::fixed_window(1, "1m").unwrap(), 1);
        let items =
            ["a", "b"].map(|rule| Item { rule: rule.into(), key: Key::new(7).digest(), ask });
        let call = Call::new(Op::Charge, items, None, Duration::ZERO);
        let record =
            [&[1][..], &60_000_000_u64.to_le_bytes(), &1_u64.to_le_bytes(), &[0; 8]].concat();
        let line = |rule: &[u8]| {
            [b"\x17fixed-window:60000000:", rule, b"\x80\x8e\xce\x1c\x19", &record].concat()
        };
        let row = [vec![1, 2], line(b"a"), line(b"b")].concat();

        let mut ledger = Ledger::default();
        assert!(ledger.run(&call, 5).1);
        assert_eq!(ledger.checkpoint(), row);
        let (readings, must_store) = Ledger::from_bytes(&row).unwrap().run(&call, 6);
        assert!(readings.iter().all(|reading| !reading.ok) && !must_store);
    }
}
