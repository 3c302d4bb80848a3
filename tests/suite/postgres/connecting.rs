//! URLs, TLS and the app's pool, and what an error says of each.

use std::{env, fs, process::Command};

use sqlx::postgres::PgPoolOptions;
use tidegate::{
    PostgresStore,
    store::StoreErrorKind::{self, Config, Denied},
};
use tidegate_tests::{PgBouncer, Postgres, repository};

use super::{charge, number};
use crate::tls::Certificates;

async fn assert_refused(url: &str, kind: StoreErrorKind, words: &str) {
    let error = PostgresStore::connect(url).await.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    assert!(!format!("{error:?}").contains("s3cret"), "{error:?}");
}

#[tokio::test]
#[ignore = "needs postgresql: run tests/run.sh"]
async fn a_pool_that_is_all_in_use_still_lends_its_settings_and_its_hook() {
    let postgres = Postgres::start();
    postgres.run("CREATE SCHEMA limits");
    let options = PgPoolOptions::new().max_connections(1).after_connect(|connection, _| {
        Box::pin(async {
            sqlx::raw_sql("SET search_path = limits").execute(connection).await.map(drop)
        })
    });
    let pool = options.connect(&postgres.url()).await.unwrap();
    let _apps_own = pool.acquire().await.unwrap();
    assert_eq!(charge(&PostgresStore::from_pool(pool), 0).await.unwrap(), 1);
    assert_eq!(number(&postgres, "SELECT count(*) FROM limits.tidegate_counters"), 1);
}

#[test]
fn a_url_that_cannot_be_used_says_why() {
    for (rest, words) in [
        ("127.0.0.1:1,127.0.0.1:2/shop?target_session_attrs=read-write", "several hosts"),
        ("localhost,localhost/shop", "several hosts"),
        ("localhost/shop?host=127.0.0.1,localhost", "several hosts"),
        ("localhost/shop?sslmode=always", "always"),
    ] {
        let error = PostgresStore::connect_lazy(&format!("postgres://app:s3cret@{rest}"));
        let error = format!("{:?}", error.unwrap_err());
        assert!(error.contains(words) && !error.contains("s3cret"), "{error}");
    }
    PostgresStore::connect_lazy("postgres://app:a,b@localhost/a,b?application_name=a,b").unwrap();
}

#[tokio::test]
#[ignore = "needs postgresql and pgbouncer: run tests/run.sh"]
async fn pgbouncers_refusals_name_their_cause() {
    let postgres = Postgres::start();
    let bouncer = PgBouncer::before(&postgres);
    assert_refused(&bouncer.url.replace("s3cret", "s3cret2"), Denied, "auth_file").await;
    assert_refused(&bouncer.url.replacen("postgres:s3", "app:s3", 1), Denied, "auth_file").await;
    assert_refused(&format!("{}2", bouncer.url), Config, "PgBouncer lists").await;
}

/// It has a process to itself, since it sets the system's roots and installs a rustls provider.
#[tokio::test]
#[ignore = "needs postgresql and openssl: run tests/run.sh"]
async fn a_certificate_is_checked_as_the_manual_says() {
    let Ok(system_roots) = env::var("TIDEGATE_TEST_ROOTS") else {
        let roots = tempfile::NamedTempFile::new().unwrap();
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["a_certificate_is_checked_as_the_manual_says", "--ignored"]);
        child.envs(["TIDEGATE_TEST_ROOTS", "SSL_CERT_FILE"].map(|name| (name, roots.path())));
        let output = child.output().unwrap();
        return assert!(
            String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"),
            "{output:?}"
        );
    };
    let certificates = Certificates::new();
    let read = |file| fs::read_to_string(certificates.path(file)).unwrap();
    let mut postgres = Postgres::start();
    postgres.serve_tls(&read("localhost.pem"), &read("localhost.key"));
    let by_address = |mode: &str| format!("{}?sslmode={mode}", postgres.url());
    let by_name = |mode| by_address(mode).replace("127.0.0.1", "localhost");
    let trusting = |url: String, file| format!("{url}&sslrootcert={}", certificates.path(file));

    for url in [
        by_name("verify-full"),
        trusting(by_address("verify-full"), "ca.pem"),
        trusting(by_address("require"), "own.pem"),
    ] {
        assert_refused(&url, Config, "signed by a CA").await;
    }
    assert_refused(&trusting(by_name("verify-full"), "absent.pem"), Config, "paths").await;
    PostgresStore::connect(&by_address("require")).await.unwrap();
    PostgresStore::connect(&trusting(by_address("require"), "ca.pem")).await.unwrap();

    fs::write(system_roots, read("ca.pem")).unwrap();
    PostgresStore::connect(&by_name("verify-full")).await.unwrap();
    // The app's own sqlx keeps its roots, which are the bundled ones.
    let apps_own = PgPoolOptions::new().connect(&by_name("verify-full")).await.unwrap_err();
    assert!(apps_own.to_string().contains("UnknownIssuer"), "{apps_own}");
}

#[test]
#[ignore = "may download crates: run tests/run.sh"]
fn no_tls_feature_overrides_the_roots_that_the_app_chose_for_sqlx() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(
        "tree --locked -p tidegate-postgres --all-features -e normal --prefix none".split(' '),
    );
    let tree = cargo.args(["--format", "{p} {f}"]).current_dir(repository()).output().unwrap();
    let tree = String::from_utf8(tree.stdout).unwrap();
    let sqlx = tree.lines().find(|line| line.starts_with("sqlx-core ")).unwrap();
    assert!(sqlx.contains("_tls-rustls") && !sqlx.contains("native"), "{sqlx}");
}
