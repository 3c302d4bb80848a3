//! What stands in for `tls.rs` in a build without TLS.

use redis::{AsyncConnectionConfig, ConnectionInfo, aio::MultiplexedConnection};
use tidegate_core::StoreError;

use crate::target::{Address, TlsFiles};

#[derive(Clone)]
pub(crate) enum Tls {}

impl Tls {
    pub(crate) fn new(_: TlsFiles, _: &[Address]) -> Result<Self, StoreError> {
        Err(tidegate_store::tls::missing())
    }

    pub(crate) async fn connect(
        &self,
        _: &ConnectionInfo,
        _: AsyncConnectionConfig,
    ) -> Result<MultiplexedConnection, StoreError> {
        match *self {}
    }
}
