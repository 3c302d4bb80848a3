//! A build without TLS. The workspace's own tests turn it on, so tests/run.sh builds this alone.
#![cfg(not(feature = "tls"))]

use tidegate_core::StoreErrorKind;
use tidegate_redis::RedisStore;

#[test]
fn a_url_that_needs_tls_is_an_error_that_names_the_feature() {
    for url in ["rediss://db.example", "rediss+cluster://db.example:6379"] {
        let error = RedisStore::connect_lazy(url).unwrap_err();
        assert_eq!(error.kind(), StoreErrorKind::Config);
        assert!(error.to_string().contains("needs TLS: turn on tidegate's feature"), "{error}");
    }
    assert!(RedisStore::connect_lazy("redis://db.example").is_ok());
}
