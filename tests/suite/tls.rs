//! Stores over TLS, and what their features leave to the app.

use std::process::Command;

use tempfile::TempDir;
use tidegate::{PostgresStore, RedisStore, store::StoreErrorKind};
use tidegate_tests::{Postgres, Redis, free_port, repository};

/// `ca.pem` has signed `localhost.pem`, which names no address. `own.pem` is self-signed.
pub(crate) struct Certificates(TempDir);

impl Certificates {
    pub(crate) fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE \
            -addext subjectAltName=DNS:localhost";
        for (name, more) in [("ca", ""), ("own", ""), ("localhost", signed)] {
            let arguments = format!(
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
                 -subj /CN={name} -keyout {name}.key -out {name}.pem {more}"
            );
            let mut openssl = Command::new("openssl");
            let made = openssl.args(arguments.split_whitespace()).current_dir(&directory).output();
            assert!(made.as_ref().unwrap().status.success(), "{made:?}");
        }
        Self(directory)
    }

    pub(crate) fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    /// Redis's settings to show the certificate `name` on `port`.
    fn settings(&self, name: &str, port: u16) -> String {
        let name = self.path(name);
        format!(
            "tls-port {port}\ntls-cert-file {name}.pem\ntls-key-file {name}.key\n\
             tls-ca-cert-file {name}.pem\ntls-auth-clients no\n"
        )
    }

    /// The same for `localhost.pem`, on a server that wants a client certificate from `ca.pem`.
    fn mutual_settings(&self, port: u16) -> String {
        let settings = self.settings("localhost", port);
        format!("{settings}tls-ca-cert-file {}\ntls-auth-clients yes\n", self.path("ca.pem"))
    }

    /// `url` with `ca.pem` as its `cacert`, and these files as its `cert` and `key`.
    fn mutual_url(&self, url: &str, cert: &str, key: &str) -> String {
        let [ca, cert, key] = ["ca.pem", cert, key].map(|file| self.path(file));
        format!("{url}?cacert={ca}&cert={cert}&key={key}")
    }

    async fn connect(&self, url: &str, trusted: &str) -> Result<(), String> {
        let url = format!("{url}?cacert={}", self.path(trusted));
        RedisStore::connect(&url).await.map(drop).map_err(|error| error.to_string())
    }
}

fn assert_rejected(connected: Result<(), String>) {
    let error = connected.unwrap_err();
    assert!(error.contains("invalid peer certificate") && error.contains("cacert"), "{error}");
}

#[tokio::test]
#[ignore = "needs redis-server and openssl: run tests/run.sh"]
async fn a_private_ca_is_trusted_when_named_and_the_host_is_checked() {
    let (certificates, port) = (Certificates::new(), free_port());
    let _redis = Redis::with_config(&certificates.settings("localhost", port));
    let url = format!("rediss://localhost:{port}");
    certificates.connect(&url, "ca.pem").await.unwrap();
    assert_rejected(certificates.connect(&url, "own.pem").await);
    assert_rejected(certificates.connect(&format!("rediss://127.0.0.1:{port}"), "ca.pem").await);
    assert_rejected(RedisStore::connect(&url).await.map(drop).map_err(|error| error.to_string()));
    assert!(certificates.connect(&url, "absent.pem").await.unwrap_err().contains("absent.pem"));
    assert!(certificates.connect(&url, "ca.key").await.unwrap_err().contains("no root"));
    let plain = RedisStore::connect(&url.replace("rediss", "redis")).await.unwrap_err();
    assert!(plain.to_string().contains("rediss://"), "{plain}");
    assert!(rustls::crypto::CryptoProvider::get_default().is_none(), "a provider was installed");
}

#[tokio::test]
#[ignore = "needs redis-server and openssl: run tests/run.sh"]
async fn a_self_signed_certificate_is_trusted_when_named() {
    let (certificates, port) = (Certificates::new(), free_port());
    let _redis = Redis::with_config(&certificates.settings("own", port));
    let url = format!("rediss://127.0.0.1:{port}");
    certificates.connect(&url, "own.pem").await.unwrap();
    assert_rejected(certificates.connect(&url, "ca.pem").await);
}

#[tokio::test]
#[ignore = "needs redis-server and openssl: run tests/run.sh"]
async fn a_cluster_that_announces_addresses_is_checked_under_the_name_in_its_url() {
    let (certificates, port) = (Certificates::new(), free_port());
    let settings = certificates.settings("localhost", port);
    let _node =
        Redis::cluster_of_one(&format!("{settings}tls-cluster yes\ncluster-announce-ip 127.0.0.1"));
    certificates.connect(&format!("rediss+cluster://localhost:{port}"), "ca.pem").await.unwrap();
    assert_rejected(
        certificates.connect(&format!("rediss+cluster://127.0.0.1:{port}"), "ca.pem").await,
    );
}

#[tokio::test]
#[ignore = "needs redis-server and openssl: run tests/run.sh"]
async fn a_client_certificate_is_shown_and_a_missing_or_wrong_one_is_named() {
    let certificates = Certificates::new();
    let [plain, old, guarded, node, sentinels @ ..] = [(); 7].map(|()| free_port());
    let settings = |port, more| format!("{}{more}", certificates.mutual_settings(port));
    let _servers = [
        Redis::with_config(&settings(plain, "")),
        Redis::with_config(&settings(old, "tls-protocols TLSv1.2")),
        Redis::with_config(&settings(guarded, "requirepass pw")),
        Redis::cluster_of_one(&settings(node, "tls-cluster yes\ncluster-announce-ip 127.0.0.1")),
    ];
    let _sentinels =
        sentinels.map(|port| Redis::sentinel(plain, &settings(port, "tls-replication yes")));
    let sentinels = sentinels.map(|port| format!("localhost:{port}")).join(",");
    for url in [
        format!("rediss://localhost:{plain}"),
        format!("rediss://localhost:{old}"),
        format!("rediss://:pw@localhost:{guarded}"),
        format!("rediss+cluster://localhost:{node}"),
        format!("rediss+sentinel://{sentinels}/main"),
    ] {
        let connect = async |cert, key| {
            let store = RedisStore::connect(&certificates.mutual_url(&url, cert, key)).await;
            store.map(drop).map_err(|error| error.to_string())
        };
        connect("localhost.pem", "localhost.key").await.unwrap();
        assert_rejected(certificates.connect(&url, "own.pem").await);
        for (connected, words) in [
            (certificates.connect(&url, "ca.pem").await, "?cert=PATH&key=PATH"),
            (connect("own.pem", "own.key").await, "a CA that the server trusts"),
            (connect("localhost.pem", "own.key").await, "not a certificate and its key"),
            (connect("localhost.pem", "localhost.pem").await, "no unencrypted private key"),
            (connect("absent.pem", "own.key").await, "absent.pem"),
        ] {
            let error = connected.unwrap_err();
            assert!(error.contains(words), "{url}: {error}");
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server and openssl: run tests/run.sh"]
async fn renewed_files_are_read_at_the_next_connection_and_errors_give_the_present_cause() {
    let (certificates, renewed, port) = (Certificates::new(), Certificates::new(), free_port());
    let mut redis = Redis::with_config(&certificates.mutual_settings(port));
    let url = format!("rediss://localhost:{port}");
    let url = certificates.mutual_url(&url, "localhost.pem", "localhost.key");
    let store = RedisStore::connect(&url).await.unwrap();
    let assert_cause = async |words| {
        let error = store.clone().verified().await.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    };
    let renew = |file| std::fs::copy(renewed.path(file), certificates.path(file)).unwrap();

    redis.process.kill();
    store.clone().verified().await.unwrap_err();
    assert_cause("refused").await;
    let _redis = Redis::with_config(&renewed.mutual_settings(port));
    assert_cause("invalid peer certificate").await;
    renew("ca.pem");
    assert_cause("client certificate").await;
    renew("localhost.pem");
    renew("localhost.key");
    store.verified().await.unwrap();
}

#[tokio::test]
#[ignore = "needs postgresql and openssl: run tests/run.sh"]
async fn postgres_checks_its_certificate_when_the_url_asks() {
    let (certificates, mut postgres) = (Certificates::new(), Postgres::start());
    let read = |file| std::fs::read_to_string(certificates.path(file)).unwrap();
    postgres.serve_tls(&read("localhost.pem"), &read("localhost.key"));
    let url = format!("{}?sslmode=verify-full", postgres.url().replace("127.0.0.1", "localhost"));
    let untrusted = PostgresStore::connect(&url).await.unwrap_err();
    assert!(untrusted.to_string().contains("certificate"), "{untrusted}");
    let trusting = format!("{url}&sslrootcert={}", certificates.path("ca.pem"));
    PostgresStore::connect(&trusting).await.unwrap();
    assert!(rustls::crypto::CryptoProvider::get_default().is_none(), "a provider was installed");
}

#[test]
fn a_certificate_on_a_plain_url_is_refused() {
    let error = RedisStore::connect_lazy("redis://localhost?cacert=ca.pem").unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Config);
    for (url, words) in
        [("redis://localhost?cert=a&key=b", "rediss://"), ("rediss://localhost?cert=a", "both")]
    {
        assert!(RedisStore::connect_lazy(url).unwrap_err().to_string().contains(words));
    }
}

#[test]
#[ignore = "may download crates: run tests/run.sh"]
fn only_the_apps_own_choice_brings_a_tls_crate() {
    let tls_crates = |feature: &str| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args("tree --locked -p tidegate -e normal --prefix none --features".split(' '));
        let tree = cargo
            .arg(format!("postgres,redis,vercel-kv,{feature}"))
            .current_dir(repository())
            .output();
        let tree = String::from_utf8(tree.unwrap().stdout).unwrap();
        assert!(tree.contains("tidegate-redis"));
        let is_built = |name: &&str| tree.contains(&format!("\n{name} v"));
        Vec::from_iter(["rustls", "ring", "aws-lc-rs"].into_iter().filter(is_built))
    };
    assert_eq!(tls_crates(""), [""; 0]);
    assert_eq!(tls_crates("tls"), ["rustls"]);
    assert_eq!(tls_crates("tls-ring"), ["rustls", "ring"]);
    assert_eq!(tls_crates("tls-aws-lc-rs"), ["rustls", "aws-lc-rs"]);
}
