//! What sqlx needs in order to check a server's certificate with rustls.

use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::{RootCertStore, crypto::CryptoProvider};
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use tidegate_core::StoreError;
use tidegate_store::tls::client_config;

pub(crate) fn prepare(
    options: PgConnectOptions,
    names_roots: bool,
) -> Result<PgConnectOptions, StoreError> {
    let mode = options.get_ssl_mode();
    if matches!(mode, PgSslMode::VerifyCa) {
        // In this mode sqlx has rustls install a provider if the process has none, and rustls
        // panics if it was built with two.
        let _ = CryptoProvider::clone(client_config()?.crypto_provider()).install_default();
    }
    Ok(match mode {
        PgSslMode::VerifyCa | PgSslMode::VerifyFull if !names_roots => {
            options.ssl_root_cert_from_pem(system_roots().into_bytes())
        }
        _ => options,
    })
}

/// The system's root certificates in PEM, without those that rustls rejects: one would make sqlx
/// refuse them all.
fn system_roots() -> String {
    let mut roots = rustls_native_certs::load_native_certs().certs;
    roots.retain(|root| RootCertStore::empty().add(root.clone()).is_ok());
    let pem = |body| format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n");
    roots.iter().map(|root| pem(BASE64_STANDARD.encode(root))).collect()
}
