//! The default store.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use tidegate_core::{
    BoxFuture, Call, Quota, Reading, Readings, Store, StoreError, StoreErrorKind, TimeSource,
};

use crate::{Bounds, Entry, Table};

/// Counters in this process's memory: one bounded table for each rule name.
///
/// A limiter has a store of its own by default. Clones share their tables, so two limiters given
/// the same store share the counters of rules with the same name.
#[derive(Clone, Debug, Default)]
pub struct MemoryStore {
    tables: Arc<Mutex<HashMap<Arc<str>, Arc<Table>>>>,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of keys held, over all rules.
    pub fn key_count(&self) -> usize {
        self.sum(|table| table.key_count() as u64) as usize
    }

    /// How many live keys have been evicted, over all rules.
    pub fn evictions(&self) -> u64 {
        self.sum(Table::evictions)
    }

    fn sum(&self, count: impl Fn(&Table) -> u64) -> u64 {
        let tables = self.tables.lock().unwrap_or_else(PoisonError::into_inner);
        tables.values().map(|table| count(table)).sum()
    }

    /// The table of `rule`. `quota` and `bounds` apply if it is new.
    #[doc(hidden)]
    pub fn table(&self, rule: &Arc<str>, quota: Quota, bounds: Bounds) -> Arc<Table> {
        let mut tables = self.tables.lock().unwrap_or_else(PoisonError::into_inner);
        let new = || Arc::new(Table::new(rule, quota, bounds));
        tables.entry(rule.clone()).or_insert_with(new).clone()
    }

    fn run_now(&self, call: &Call) -> Result<Readings, StoreError> {
        let mut tables: Vec<Arc<Table>> = Vec::new();
        for item in &call.items {
            let table = self.table(&item.rule, item.ask.quota, Bounds::default());
            if tables.iter().any(|known| Arc::ptr_eq(known, &table)) {
                let message = format!("one call names the rule {:?} twice", item.rule);
                return Err(StoreError::new(StoreErrorKind::Key, message));
            }
            tables.push(table);
        }
        let entries = call.items.iter().zip(&tables).map(|(item, table)| Entry {
            table,
            id: table.counter_id(&item.key.0, &item.ask.quota),
            ask: item.ask,
        });
        let clock = || call.now.unwrap_or_else(|| TimeSource::system().now());
        let mut readings = Readings::from_elem(Reading::untouched(0), tables.len());
        Table::run(call.op, &Vec::from_iter(entries), clock, |place, reading| {
            readings[place] = reading
        })
        .map_err(|full| StoreError::new(StoreErrorKind::Overloaded, full))?;
        Ok(readings)
    }
}

/// A limiter calls the tables directly. This is for stores that wrap this one.
impl Store for MemoryStore {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        Box::pin(async move { self.run_now(call) })
    }
}
