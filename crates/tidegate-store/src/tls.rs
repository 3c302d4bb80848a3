//! TLS for stores, which leaves the app's own alone: no provider is installed for the process.

#[cfg(feature = "tls")]
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier, crypto::CryptoProvider};
use tidegate_core::{StoreError, StoreErrorKind};

/// The error for a URL that needs TLS, in a build that has none.
pub fn missing() -> StoreError {
    StoreError::new(
        StoreErrorKind::Config,
        "this URL needs TLS: turn on tidegate's feature `tls-aws-lc-rs` or `tls-ring`, or turn on \
         `tls` and install a rustls provider first",
    )
}

/// The start of a client's settings, with the provider that the app has installed, or else the one
/// that it chose by a feature. This needs the feature `tls`.
///
/// # Errors
///
/// If there is no provider.
#[cfg(feature = "tls")]
pub fn client_config() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, StoreError> {
    let chosen: &[fn() -> CryptoProvider] = &[
        #[cfg(feature = "tls-aws-lc-rs")]
        rustls::crypto::aws_lc_rs::default_provider,
        #[cfg(feature = "tls-ring")]
        #[allow(deprecated, reason = "the app chose it")]
        rustls::crypto::ring::default_provider,
    ];
    let installed = CryptoProvider::get_default().cloned();
    let provider = installed.or_else(|| Some(chosen.first()?().into())).ok_or_else(missing)?;
    ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().map_err(
        |error| {
            StoreError::new(StoreErrorKind::Config, "the rustls provider has no usable cipher")
                .caused_by(error)
        },
    )
}

/// The system's root certificates, or those that `SSL_CERT_FILE` or `SSL_CERT_DIR` names. This
/// needs the feature `tls`.
#[cfg(feature = "tls")]
pub fn system_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
}
