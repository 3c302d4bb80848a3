//! Where connections come from: a URL, or the settings of the app's pool.

use std::env;

use sqlx::{
    ConnectOptions, Error, PgConnection, PgPool,
    postgres::{PgConnectOptions, PgSslMode},
};
use tidegate_core::{StoreError, StoreErrorKind};
use url::Url;

/// The names that sqlx accepts for the file of root certificates.
const ROOT_CERTIFICATE_KEYS: [&str; 3] = ["sslrootcert", "ssl-root-cert", "ssl-ca"];

const MALFORMED: &str = "is not postgres://user:password@host[:port]/database; percent-encode any \
    punctuation in a password";
const SEVERAL_HOSTS: &str = "lists several hosts, which sqlx cannot use; give one name or proxy \
    that leads to the primary";

#[derive(Clone)]
pub(crate) enum Source {
    Url(Box<PgConnectOptions>),
    Pool(PgPool),
}

impl Source {
    pub(crate) fn from_url(text: &str) -> Result<Self, StoreError> {
        // The URL may hold a password, so no message repeats it.
        let invalid =
            |why: &str| StoreError::new(StoreErrorKind::Config, format!("the Postgres URL {why}"));
        let text = text.trim();
        let rest = text.strip_prefix("postgres://").or_else(|| text.strip_prefix("postgresql://"));
        if lists_several_hosts(rest.ok_or_else(|| invalid(MALFORMED))?) {
            return Err(invalid(SEVERAL_HOSTS));
        }
        let url = Url::parse(text).map_err(|_| invalid(MALFORMED))?;
        if url.query_pairs().any(|(key, value)| key.starts_with("host") && value.contains(',')) {
            return Err(invalid(SEVERAL_HOSTS));
        }
        let options = PgConnectOptions::from_url(&url)
            .map_err(|error| invalid(&format!("has a bad parameter: {error}")))?;
        let names_roots = env::var_os("PGSSLROOTCERT").is_some()
            || url.query_pairs().any(|(key, _)| ROOT_CERTIFICATE_KEYS.contains(&&*key));
        let options = match options.get_ssl_mode() {
            // libpq checks the certificate in this case, and sqlx by itself does not.
            PgSslMode::Require if names_roots => options.ssl_mode(PgSslMode::VerifyCa),
            _ => options,
        };
        #[cfg(feature = "tls")]
        let options = crate::tls::prepare(options, names_roots)?;
        // PgBouncer refuses a connection that sets `extra_float_digits`.
        Ok(Self::Url(Box::new(options.extra_float_digits(None).disable_statement_logging())))
    }

    pub(crate) async fn connect(&self) -> Result<PgConnection, Error> {
        match self {
            Self::Url(options) => options.connect().await,
            // Only a pool can run the `after_connect` hook, so this makes an empty copy of the
            // app's. Its settings are read each time, since an app may rotate its password.
            Self::Pool(pool) => {
                let settings = PgConnectOptions::clone(&pool.connect_options());
                let copy = pool.options().clone().min_connections(0).max_connections(1);
                Ok(copy.connect_lazy_with(settings).acquire().await?.detach())
            }
        }
    }
}

/// Whether a URL, given from after its scheme, is in libpq's form `host1:5432,host2:5432`.
fn lists_several_hosts(url: &str) -> bool {
    let before_query = url.split('?').next().unwrap_or_default();
    let after_user = before_query.rsplit('@').next().unwrap_or_default();
    after_user.split('/').next().is_some_and(|hosts| hosts.contains(','))
}
