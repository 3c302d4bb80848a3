//! The store's URL.

use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo};
use tidegate_core::{StoreError, StoreErrorKind};

pub(crate) enum Target {
    One(Box<ConnectionInfo>),
    /// At least one node, all with the same credentials.
    Cluster(Vec<ConnectionInfo>),
}

impl Target {
    pub(crate) fn parse(url: &str) -> Result<Self, StoreError> {
        let url = url.trim();
        let Some((scheme, rest)) = url.split_once("+cluster://") else {
            return parse_node(url).map(Box::new).map(Self::One);
        };
        let (credentials, hosts) = rest.split_at(rest.rfind('@').map_or(0, |at| at + 1));
        let nodes = hosts
            .split(',')
            .map(|host| parse_node(&format!("{scheme}://{credentials}{}", host.trim())));
        nodes.collect::<Result<_, _>>().map(Self::Cluster)
    }
}

fn parse_node(url: &str) -> Result<ConnectionInfo, StoreError> {
    // The URL may hold a password, so the message does not repeat it.
    let info = url.into_connection_info().map_err(|_| {
        let message = "the Redis URL is not redis://[user:password@]host[:port][/database], the same \
            with rediss:// for TLS, or redis+cluster://host:port,host:port; percent-encode any \
            punctuation in a password";
        StoreError::new(StoreErrorKind::Config, message)
    })?;
    if matches!(info.addr(), ConnectionAddr::TcpTls { .. }) {
        // With two providers in the build and none chosen, the `redis` crate would panic. This
        // does nothing if the app has chosen.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    }
    let settings = info.tcp_settings().clone().set_nodelay(true);
    Ok(info.set_tcp_settings(settings))
}
