//! The default store.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use tidegate_core::{Micros, Quota};

use crate::{Bounds, Table, lock};

/// Counters in this process's memory: one bounded table for each rule name.
///
/// A limiter has a store of its own by default. Clones share their tables, so two limiters given
/// the same store share the counters of rules with the same name.
#[derive(Clone, Debug, Default)]
pub struct MemoryStore {
    tables: Arc<Mutex<Tables>>,
}

#[derive(Debug, Default)]
struct Tables {
    by_rule: HashMap<Arc<str>, Arc<Table>>,
    /// The evictions of tables that were dropped, so that the total never falls.
    past_evictions: u64,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of keys held, over all rules.
    pub fn key_count(&self) -> usize {
        lock(&self.tables).by_rule.values().map(|table| table.key_count()).sum()
    }

    /// How many live keys have been evicted, over all rules.
    pub fn evictions(&self) -> u64 {
        let tables = lock(&self.tables);
        tables.by_rule.values().map(|table| table.evictions()).sum::<u64>() + tables.past_evictions
    }

    /// The table of `rule`. `quota` and `bounds` apply if it is new.
    #[doc(hidden)]
    pub fn table(&self, rule: &Arc<str>, quota: Quota, bounds: Bounds) -> Arc<Table> {
        let new = || Arc::new(Table::new(rule, quota, bounds));
        lock(&self.tables).by_rule.entry(rule.clone()).or_insert_with(new).clone()
    }

    /// Drops the tables that nobody else holds and whose keys are all spent at `now`.
    #[doc(hidden)]
    pub fn drop_unused_tables(&self, now: Micros) {
        let Tables { by_rule, past_evictions } = &mut *lock(&self.tables);
        let unused = by_rule
            .extract_if(|_, table| Arc::get_mut(table).is_some_and(|table| table.is_spent(now)));
        *past_evictions += unused.map(|(_, table)| table.evictions()).sum::<u64>();
    }
}
