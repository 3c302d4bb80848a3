//! Hosting platforms that announce themselves in the environment.

use std::{
    net::IpAddr,
    sync::{LazyLock, Once},
};

use http::HeaderName;

use super::ranges::is_private;

/// Each platform's name, its variable, and the header in which its makers say that it names the
/// client.
const PLATFORMS: [(&str, &str, &str); 3] = [
    ("Fly.io", "FLY_APP_NAME", "fly-client-ip"),
    ("Railway", "RAILWAY_ENVIRONMENT_ID", "x-real-ip"),
    ("Vercel", "VERCEL", "x-real-ip"),
];

pub(super) struct Platform {
    name: &'static str,
    pub(super) header: HeaderName,
    announcement: Once,
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}

/// Lambda has no header that a caller cannot write.
pub(super) fn is_lambda() -> bool {
    is_set("AWS_LAMBDA_FUNCTION_NAME")
}

impl Platform {
    /// The platform that this process runs on. If two claim it, one of them is a copied variable,
    /// and believing the wrong header would let clients choose their address.
    pub(super) fn current() -> Option<&'static Self> {
        static CURRENT: LazyLock<Option<Platform>> = LazyLock::new(|| {
            let mut claims = PLATFORMS.into_iter().filter(|(_, variable, _)| is_set(variable));
            let (name, _, header) = claims.next().filter(|_| claims.next().is_none())?;
            Some(Platform {
                name,
                header: HeaderName::from_static(header),
                announcement: Once::new(),
            })
        });
        CURRENT.as_ref()
    }

    /// Whether `peer` may be the platform's proxy. Railway's are anywhere in 100.0.0.0/8.
    pub(super) fn may_be_proxy(&self, peer: IpAddr) -> bool {
        is_private(peer)
            || (self.name == "Railway" && matches!(peer, IpAddr::V4(v4) if v4.octets()[0] == 100))
    }

    /// Logs, once, that the platform's header is believed.
    pub(super) fn announce(&self) {
        self.announcement.call_once(|| {
            tracing::info!(
                target: "tidegate",
                "on {}, the client's address is read from {}; `trusted_proxies = []` turns this off",
                self.name,
                self.header,
            );
        });
    }
}
