//! A build without TLS. The workspace's own tests turn it on, so tests/run.sh builds this alone.
#![cfg(not(feature = "tls"))]

use tidegate_core::StoreErrorKind;
use tidegate_vercel_kv::VercelKvStore;

#[test]
fn a_url_that_needs_tls_is_an_error_that_names_the_feature() {
    let error = VercelKvStore::new("https://db.example", "token").unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Config);
    assert!(error.to_string().contains("needs TLS: turn on tidegate's feature"), "{error}");
    assert!(VercelKvStore::new("http://localhost", "token").is_ok());
}
