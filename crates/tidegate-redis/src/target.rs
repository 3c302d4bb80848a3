//! The store's URL.

use std::sync::Arc;

use percent_encoding::percent_decode_str;
use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo};
use tidegate_core::StoreError;
use url::Url;

use crate::{dial::Endpoint, error::config, sentinel::Group, tls::Tls};

const SENTINEL_PORT: u16 = 26_379;

/// A host and a port.
pub(crate) type Address = (String, u16);

pub(crate) enum Target {
    Single(Endpoint),
    /// The credentials and TLS settings for every node, and the nodes that the URL names.
    Cluster(Endpoint, Vec<Address>),
    Sentinel(Arc<Group>),
}

/// The paths of the PEM files that a URL names.
#[derive(Clone)]
#[cfg_attr(not(feature = "tls"), expect(dead_code))]
pub(crate) struct TlsFiles {
    pub(crate) ca: Option<String>,
    /// The client's certificate and its key.
    pub(crate) identity: Option<(String, String)>,
}

/// The URL may hold a password, so the message does not repeat it.
fn malformed() -> StoreError {
    config(
        "the Redis URL is not redis://[user:password@]host[:port][/database], \
         redis+cluster://host:port,host:port or redis+sentinel://host:port,host:port/NAME, or the \
         same with rediss for TLS; percent-encode any punctuation in a password",
    )
}

impl Target {
    pub(crate) fn parse(url: &str) -> Result<Self, StoreError> {
        let (scheme, rest) = url.trim().split_once(':').ok_or_else(malformed)?;
        let scheme = scheme.to_ascii_lowercase();
        let (scheme, topology) = match scheme.rsplit_once('+') {
            Some((scheme, topology @ ("cluster" | "sentinel"))) => (scheme, topology),
            _ => (&*scheme, ""),
        };
        // TLS is ours, so the `redis` crate sees a plain URL.
        let (scheme, has_tls) = match scheme {
            "rediss" | "valkeys" => ("redis", true),
            scheme => (scheme, false),
        };
        let urls = match topology {
            "" => vec![rest.to_owned()],
            _ => node_urls(rest).ok_or_else(malformed)?,
        };
        let urls = urls.iter().map(|rest| redis::parse_redis_url(&format!("{scheme}:{rest}")));
        let mut urls = urls.collect::<Option<Vec<_>>>().ok_or_else(malformed)?;
        let name = (topology == "sentinel").then(|| take_primary_name(&mut urls)).transpose()?;

        let nodes = urls.iter().cloned().map(IntoConnectionInfo::into_connection_info);
        let mut nodes = nodes.collect::<Result<Vec<_>, _>>().map_err(|_| malformed())?;
        let addresses: Vec<_> = nodes.iter().filter_map(address).collect();
        if !topology.is_empty() && addresses.is_empty() {
            return Err(config("a Cluster's nodes and Sentinels must be host:port"));
        }
        let files = TlsFiles::named_in(&urls[0], has_tls)?;
        let tls = has_tls.then(|| Tls::new(files, &addresses)).transpose()?;
        let info = nodes.swap_remove(0);
        let tcp = info.tcp_settings().clone().set_nodelay(true);
        // twemproxy hangs up on `CLIENT SETINFO`.
        let settings = info.redis_settings().clone().set_skip_set_lib_name();
        let info = info.set_tcp_settings(tcp).set_redis_settings(settings);
        let endpoint = Endpoint { info, tls };

        Ok(match name {
            Some(name) => {
                let mut sentinel = endpoint.clone();
                sentinel.info = sentinel.info.set_redis_settings(sentinel_login(&urls[0]));
                let sentinels = addresses.iter().map(|address| sentinel.at(address)).collect();
                Self::Sentinel(Arc::new(Group { name, sentinels, primary: endpoint }))
            }
            None if topology == "cluster" => Self::Cluster(endpoint, addresses),
            None => Self::Single(endpoint),
        })
    }
}

impl TlsFiles {
    fn named_in(url: &Url, has_tls: bool) -> Result<Self, StoreError> {
        let paths = ["cacert", "cert", "key"].map(|name| parameter(url, name));
        if !has_tls && paths.iter().any(Option::is_some) {
            return Err(config("cacert, cert and key need a rediss:// URL; redis:// has no TLS"));
        }
        let [ca, cert, key] = paths;
        if cert.is_some() != key.is_some() {
            return Err(config("a client certificate needs both ?cert=PATH and &key=PATH"));
        }
        Ok(Self { ca, identity: cert.zip(key) })
    }
}

fn parameter(url: &Url, name: &str) -> Option<String> {
    url.query_pairs().find(|(known, _)| known == name).map(|(_, value)| value.into_owned())
}

/// Takes the name out of the path `/NAME/database`, and gives each Sentinel its default port.
fn take_primary_name(urls: &mut [Url]) -> Result<String, StoreError> {
    let path = urls.last().map_or("", Url::path).trim_start_matches('/').to_owned();
    let (name, database) = path.split_once('/').unwrap_or((&path, ""));
    // An `@` here ends a password with a slash, and errors quote the name.
    if name.is_empty() || name.contains('@') {
        return Err(malformed());
    }
    for url in urls {
        url.set_path(database);
        url.set_port(url.port().or(Some(SENTINEL_PORT))).map_err(|()| malformed())?;
    }
    Ok(percent_decode_str(name).decode_utf8_lossy().into_owned())
}

/// Sentinels have users of their own, and no database.
fn sentinel_login(url: &Url) -> RedisConnectionInfo {
    let mut login = RedisConnectionInfo::default().set_skip_set_lib_name();
    if let Some(user) = parameter(url, "sentinel_username") {
        login = login.set_username(user);
    }
    if let Some(password) = parameter(url, "sentinel_password") {
        login = login.set_password(password);
    }
    login
}

/// From `//user:password@a:1,b:2?query`, the same for each host alone.
fn node_urls(list: &str) -> Option<Vec<String>> {
    let (list, query) =
        list.strip_prefix("//").map(|list| list.split_once('?').unwrap_or((list, "")))?;
    let (credentials, hosts) = list.split_at(list.rfind('@').map_or(0, |at| at + 1));
    Some(hosts.split(',').map(|host| format!("//{credentials}{}?{query}", host.trim())).collect())
}

/// `None` for a Unix socket.
fn address(info: &ConnectionInfo) -> Option<Address> {
    match info.addr() {
        ConnectionAddr::Tcp(host, port) => Some((host.clone(), *port)),
        _ => None,
    }
}
