//! Memory as a store.

use tidegate_core::{BoxFuture, CheckError, Reading, Readings, StoreError, StoreErrorKind};
use tidegate_memory::{Bounds, Entry, MemoryStore, Table, TimeSource, WhenFull};

use crate::{Call, Item, Store};

/// A limiter charges the tables directly. `run` is for stores that wrap this one.
impl Store for MemoryStore {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        Box::pin(async move { run_on_tables(self, call) })
    }

    fn as_memory(&self) -> Option<&MemoryStore> {
        Some(self)
    }
}

fn run_on_tables(store: &MemoryStore, call: &Call) -> Result<Readings, StoreError> {
    let table_of = |Item { rule, ask, .. }: &Item| {
        // To evict a key's leases would be to free its permits.
        let when_full = ask.quota.lease_micros().map_or(WhenFull::Evict, |_| WhenFull::Refuse);
        store.table(rule, ask.quota, Bounds { when_full, ..Bounds::default() })
    };
    let tables: Vec<_> = call.items.iter().map(table_of).collect();
    let mut readings = Readings::from_elem(Reading::untouched(0), tables.len());
    let mut entries: Vec<Entry<'_>> = Vec::new();
    for ((item, table), reading) in call.items.iter().zip(&tables).zip(&mut readings) {
        let id = table.counter_id(&item.key.0, &item.ask.quota);
        if entries.iter().any(|known| known.id == id && std::ptr::eq(known.table, &**table)) {
            let message = format!("one call names a counter of the rule {:?} twice", item.rule);
            return Err(StoreError::new(StoreErrorKind::Key, message));
        }
        entries.push(Entry { table, id, ask: &item.ask, reading });
    }
    let clock = || call.now.unwrap_or_else(|| TimeSource::system().now());
    Table::run(&call.op, &mut entries, clock)
        .map_err(|_| StoreError::new(StoreErrorKind::Overloaded, CheckError::TableFull))?;
    Ok(readings)
}
