//! The plan that a request names.

use std::sync::Arc;

/// A request extension that names the caller's plan, for rules that have plans. An authentication
/// layer inserts it.
///
/// ```
/// let mut request = http::Request::new(());
/// request.extensions_mut().insert(tidegate::Plan::new("pro"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan(Arc<str>);

impl Plan {
    /// The plan of this name. A rule that has none such applies its own limit.
    pub fn new(name: impl AsRef<str>) -> Self {
        Self(name.as_ref().into())
    }

    /// The plan's name.
    pub fn name(&self) -> &str {
        &self.0
    }
}
