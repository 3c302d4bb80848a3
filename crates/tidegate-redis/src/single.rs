//! One endpoint: a server, or a proxy or managed service that hides several.

use std::sync::Arc;

use futures_util::TryFutureExt;
use tidegate_core::{Readings, StoreError};
use tidegate_lua::{Job, Prefix};
use tidegate_store::{
    Call, Item,
    batch::{Batcher, in_time},
    run_split,
};

use crate::{
    check::{Findings, Layout},
    dial::Dialer,
    error::Failure,
    link::Link,
    node::{Node, Route},
};

pub(crate) struct Single(Batcher<Node>);

impl Single {
    pub(crate) fn new(dialer: Arc<dyn Dialer>, findings: Arc<Findings>) -> Self {
        Self(Batcher::new(Node::new(Link::new(dialer, findings))))
    }

    /// Queues a call whose items are all one client's.
    pub(crate) fn run(
        &self,
        prefix: &Prefix,
        call: &Call,
    ) -> Result<impl Future<Output = Result<Readings, StoreError>> + use<'_>, StoreError> {
        let job = Job::new(prefix, call)?;
        Ok(self.run_at(Some(client_of(&call.items[0])), call, job))
    }

    /// Runs a call with several clients' items, which may live on different servers.
    pub(crate) async fn run_mixed(
        &self,
        prefix: &Prefix,
        call: &Call,
    ) -> Result<Readings, StoreError> {
        let job = Job::new(prefix, call)?;
        let link = &self.0.transport().link;
        let layout = match link.layout() {
            Some(layout) => layout,
            None => link.session(job.key_start(), call.deadline).await?.layout,
        };
        if layout == Layout::OneServer {
            return self.run_at(None, call, job).await;
        }
        let run_part =
            |part: Call| async move { in_time(part.deadline, self.run(prefix, &part)?).await };
        run_split(call, client_of, run_part).await
    }

    fn run_at(
        &self,
        place: Option<u128>,
        call: &Call,
        job: Job,
    ) -> impl Future<Output = Result<Readings, StoreError>> + use<'_> {
        self.0.run(call, (Route { place, is_asking: false }, job)).map_err(Failure::into_error)
    }
}

fn client_of(item: &Item) -> u128 {
    u128::from_le_bytes(item.key.0)
}
