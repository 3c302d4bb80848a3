//! A batch's calls, applied to its rows.

use std::{collections::BTreeMap, mem, time::Duration};

use tidegate_core::{Ask, Key, Micros, Op, Readings, Record, StoreError, StoreErrorKind};
use tidegate_store::{Call, Item, SUPPLIED_CLOCK_LIFE};
use tokio::time::Instant;

/// The version of the rows' IDs. A row's state has a version of its own.
const FORMAT_VERSION: u8 = 1;

/// The digest of a prefix, a client's key and a counter's name.
pub(crate) type Id = u128;

/// A call, with the ID of each item's row.
pub(crate) struct Job {
    op: Op,
    now: Option<Micros>,
    pub(crate) ids: Vec<Id>,
    pub(crate) asks: Vec<Ask>,
    made_at: Instant,
    deadline: Duration,
}

impl Job {
    pub(crate) fn new(prefix: &str, call: &Call) -> Result<Self, StoreError> {
        let id = |Item { rule, key, ask }: &Item| {
            let name = (FORMAT_VERSION, prefix, &key.0[..], ask.quota.counter_name(rule));
            Id::from_be_bytes(Key::new(name).digest().0)
        };
        let ids: Vec<Id> = call.items.iter().map(id).collect();
        if (1..ids.len()).any(|index| ids[..index].contains(&ids[index])) {
            return Err(StoreError::new(StoreErrorKind::Key, "one call names a counter twice"));
        }
        let Call { op, now, deadline, .. } = *call;
        Ok(Self { op, now, ids, asks: call.asks(), made_at: Instant::now(), deadline })
    }

    /// The time until `extra` past the call's deadline.
    pub(crate) fn time_left(&self, extra: Duration) -> Duration {
        self.deadline.saturating_add(extra).saturating_sub(self.made_at.elapsed())
    }
}

/// The locked rows of a batch.
pub(crate) struct Rows {
    rows: BTreeMap<Id, Row>,
    /// The database's time, after the last lock was granted.
    now: Micros,
}

struct Row {
    stored: Vec<u8>,
    record: Result<Record, StoreError>,
    /// The supplied time of the last call on the row, if it had one.
    supplied_now: Option<Micros>,
}

/// A row to be written.
pub(crate) struct Change {
    pub(crate) id: Id,
    pub(crate) state: Vec<u8>,
    pub(crate) expires_at: Micros,
}

impl Rows {
    /// A row that was just inserted has an empty state.
    pub(crate) fn new(states: Vec<(Id, Vec<u8>)>, now: Micros) -> Self {
        let row = |(id, stored): (Id, Vec<u8>)| {
            let record =
                if stored.is_empty() { Ok(Record::default()) } else { Record::from_bytes(&stored) };
            (id, Row { stored, record, supplied_now: None })
        };
        Self { rows: states.into_iter().map(row).collect(), now }
    }

    /// A row that Tidegate did not write fails its own calls alone, until it is reset.
    pub(crate) fn apply(&mut self, job: &Job) -> Result<Readings, StoreError> {
        for id in &job.ids {
            match self.rows.get(id).map(|row| &row.record) {
                Some(Err(error)) if job.op != Op::Reset => return Err(error.clone()),
                Some(_) => {}
                None => return Err(StoreError::new(StoreErrorKind::Key, "Postgres hid a row")),
            }
        }
        let mut take = |id| Some(mem::take(self.rows.get_mut(id)?.record.as_mut().ok()?));
        let mut records: Vec<_> = job.ids.iter().map(|id| take(id).unwrap_or_default()).collect();
        let readings = Record::apply(job.op, &job.asks, &mut records, job.now.unwrap_or(self.now));
        for (&id, record) in job.ids.iter().zip(records) {
            let put_back = |row: &mut Row| (row.record, row.supplied_now) = (Ok(record), job.now);
            self.rows.entry(id).and_modify(put_back);
        }
        Ok(readings)
    }

    /// The rows that a commit adds to the table, including those of peeks and refusals.
    pub(crate) fn added(&self) -> usize {
        self.rows.values().filter(|row| row.stored.is_empty()).count()
    }

    pub(crate) fn changes(self) -> Vec<Change> {
        let change = |(id, row): (Id, Row)| {
            let record = row.record.ok()?;
            let state = if record == Record::default() { Vec::new() } else { record.to_bytes() };
            let expires_at = row.supplied_now.map_or(record.spent_at(), |supplied| {
                self.now + record.spent_at().saturating_sub(supplied).max(SUPPLIED_CLOCK_LIFE)
            });
            (state != row.stored).then_some(Change { id, state, expires_at })
        };
        self.rows.into_iter().filter_map(change).collect()
    }
}
