//! The demo as a program.

use std::process::{Command, Stdio};

use futures_util::future::join_all;
use reqwest::RequestBuilder;
use tidegate_tests::{
    Postgres, Process, Redis, RedisCluster, RedisSentinel, RestFront, TOKEN, free_port,
};

const PASSWORD: &str = "open sesame";

struct Demo {
    _process: Process,
    url: String,
    client: reqwest::Client,
}

fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_demo"));
    command.args(arguments).current_dir(env!("CARGO_MANIFEST_DIR")).stdout(Stdio::null());
    command.env("TIDEGATE_ADMIN_PASSWORD", PASSWORD);
    command
}

impl Demo {
    fn start(command: &mut Command) -> Self {
        let port = free_port();
        let process =
            Process::listening(command.args(["--listen", &format!("127.0.0.1:{port}")]), port);
        Self {
            _process: process,
            url: format!("http://127.0.0.1:{port}"),
            client: reqwest::Client::builder().no_proxy().build().unwrap(),
        }
    }

    fn post(&self, path: &str) -> RequestBuilder {
        self.client.post(format!("{}{path}", self.url))
    }

    /// The body of a POST to one of the admin routes.
    async fn admin(&self, route: &str, body: &'static str) -> String {
        let request = self.post(&format!("/_tidegate/api/{route}")).basic_auth("", Some(PASSWORD));
        let request = request.header("content-type", "application/json").body(body);
        request.send().await.unwrap().text().await.unwrap()
    }
}

async fn passed(requests: impl Iterator<Item = RequestBuilder>) -> usize {
    let statuses =
        join_all(requests.map(async |request| request.send().await.unwrap().status().as_u16()))
            .await;
    assert!(statuses.iter().all(|status| [200, 429].contains(status)), "{statuses:?}");
    statuses.iter().filter(|&&status| status == 200).count()
}

#[tokio::test]
async fn ten_of_twelve_donations_pass() {
    let demo = Demo::start(&mut command(&[]));
    assert_eq!(passed((0..12).map(|_| demo.post("/donations"))).await, 10);
    let refused = demo.post("/donations/send").send().await.unwrap();
    assert_eq!(refused.headers()["ratelimit-reset"], refused.headers()["x-ratelimit-reset"]);
    assert!(
        refused
            .text()
            .await
            .unwrap()
            .starts_with(r#"{"success":false,"error":{"code":"RATE_LIMIT_EXCEEDED""#)
    );
    assert_eq!(passed((0..35).map(|_| demo.post("/donations/verify"))).await, 30);
    assert_eq!(
        passed((0..35).map(|_| demo.client.get(format!("{}/donations", demo.url)))).await,
        35
    );
}

#[tokio::test]
async fn a_replay_spends_nothing_and_a_fresh_key_always_counts() {
    let demo = Demo::start(&mut command(&[]));
    let donate = |key: u32| demo.post("/donations").header("idempotency-key", key);
    assert_eq!(passed((0..20).map(|_| donate(0))).await, 20);
    assert_eq!(passed((1..20).map(donate)).await, 9);
    assert_eq!(donate(0).send().await.unwrap().text().await.unwrap(), r#"{"id":1,"success":true}"#);
    assert_eq!(passed([donate(99), donate(99)].into_iter()).await, 0);
}

#[tokio::test]
async fn a_rules_file_guards_every_path_and_a_bad_one_is_named() {
    let demo = Demo::start(&mut command(&["--config", "rules.toml"]));
    assert_eq!(passed((0..110).map(|turn| demo.post(&format!("/any/{turn}")))).await, 100);
    for (arguments, cause) in [
        (["--config", "Cargo.toml"], "unknown field"),
        (["--store", "mysql://localhost"], "--store is"),
    ] {
        let output = command(&arguments).output().unwrap();
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn the_admin_page_is_outside_the_limits_and_opens_with_the_printed_password() {
    let output = tempfile::NamedTempFile::new().unwrap();
    let mut command = command(&["--config", "rules.toml"]);
    let demo =
        Demo::start(command.env_remove("TIDEGATE_ADMIN_PASSWORD").stdout(output.reopen().unwrap()));
    assert_eq!(passed((0..110).map(|_| demo.post("/"))).await, 100);

    let printed = std::fs::read_to_string(&output).unwrap();
    let page = format!("{}/_tidegate", demo.url);
    assert!(printed.contains(&page), "{printed}");
    let password = printed.split_whitespace().last();
    let pages = [page.clone(), format!("{page}/")];
    let opened = pages.iter().map(|page| demo.client.get(page).basic_auth("anyone", password));
    assert_eq!(passed(opened).await, 2);
    assert_eq!(demo.client.get(&page).send().await.unwrap().status(), 401);
}

#[tokio::test]
async fn a_rules_file_may_have_calendar_quotas() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let rules = "[rules.api]\nlimit = 3\nperiod = 'month'\ntime_zone = 'Asia/Tokyo'";
    std::fs::write(&file, rules).unwrap();
    let demo = Demo::start(command(&["--config"]).arg(file.path()));
    assert_eq!(passed((0..5).map(|_| demo.post("/"))).await, 3);
}

#[test]
#[ignore = "needs redis-server: run tests/run.sh"]
fn a_redis_user_who_may_not_write_its_keys_stops_the_start() {
    let redis = Redis::with_config("user default on nopass ~shop:* +@all");
    // An address that is taken ends a demo that gets as far as listening.
    let taken = format!("127.0.0.1:{}", redis.port);
    let output = command(&["--store", &redis.url(), "--listen", &taken]).output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && error.contains("keys under the prefix"), "{error}");
}

#[tokio::test]
#[ignore = "needs redis-server and postgresql: run tests/run.sh"]
async fn four_processes_racing_on_one_key_admit_exactly_the_limit() {
    let (redis, cluster, front) = (Redis::start(), RedisCluster::start(), RestFront::start());
    let (postgres, group) = (Postgres::start(), RedisSentinel::start());
    for store in [&redis.url(), &cluster.url(), &group.url(), &postgres.url(), "vercel-kv"] {
        let start = |()| {
            Demo::start(
                command(&["--store", store])
                    .env("UPSTASH_REDIS_REST_URL", &front.url)
                    .env("UPSTASH_REDIS_REST_TOKEN", TOKEN),
            )
        };
        let demos = [(); 4].map(start);
        assert_eq!(
            passed((0..120).map(|turn| demos[turn % 4].post("/donations/verify"))).await,
            30,
            "{store}"
        );
        let key = r#"{"key":"127.0.0.1"}"#;
        assert!(demos[0].admin("usage", key).await.contains(r#""used":30"#), "{store}");
        assert_eq!(demos[1].admin("rules/verification/reset", key).await, r#"{"found":true}"#);
        assert!(!demos[2].admin("usage", key).await.contains(r#""used":30"#), "{store}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server and openssl: run tests/run.sh"]
async fn tls_trusts_only_the_known_certificates() {
    let (folder, port) = (tempfile::TempDir::new().unwrap(), free_port());
    let [certificate, key] =
        ["certificate", "key"].map(|name| folder.path().join(name).display().to_string());
    let made = Command::new("openssl")
        .args(
            "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
                .split(' '),
        )
        .args(["-addext", "basicConstraints=CA:FALSE", "-out", &certificate, "-keyout", &key])
        .output();
    assert!(made.unwrap().status.success());
    let redis = Redis::with_config(&format!(
        "tls-port {port}\ntls-cert-file {certificate}\ntls-key-file {key}\ntls-auth-clients no"
    ));
    let store = ["--store", &format!("rediss://127.0.0.1:{port}")];

    let untrusted = command(&store).output().unwrap();
    assert!(String::from_utf8_lossy(&untrusted.stderr).contains("certificate"), "{untrusted:?}");
    let demo = Demo::start(command(&store).env("SSL_CERT_FILE", &certificate));
    assert_eq!(
        (passed((0..12).map(|_| demo.post("/donations"))).await, redis.keys().len()),
        (10, 1)
    );
}

#[cfg(unix)]
#[tokio::test]
async fn the_config_file_is_followed_however_it_is_replaced() {
    use std::fs;
    let folder = tempfile::tempdir().unwrap();
    let [config, next, target, log] =
        ["rules.toml", "next", "target", "log"].map(|name| folder.path().join(name));
    let file = |limit: u32| format!("[rules.api]\nlimit = {limit}\nwindow = '1m'");
    fs::write(&config, file(1_000)).unwrap();
    let mut command = command(&["--config", config.to_str().unwrap()]);
    let demo = Demo::start(command.stderr(fs::File::create(&log).unwrap()));
    let logged = |words: &str| fs::read_to_string(&log).unwrap().matches(words).count();
    let assert_limit = async |limit: &str, reloads: usize| {
        tidegate_tests::wait_until("the demo has reloaded", || {
            logged("the rules were reloaded") == reloads
        });
        assert_eq!(demo.post("/").send().await.unwrap().headers()["x-ratelimit-limit"], limit);
    };

    fs::write(&config, file(2_000)).unwrap();
    assert_limit("2000", 1).await;
    fs::write(&next, file(3_000)).and_then(|()| fs::rename(&next, &config)).unwrap();
    assert_limit("3000", 2).await;
    fs::write(&target, file(4_000))
        .and_then(|()| std::os::unix::fs::symlink(&target, &next))
        .unwrap();
    fs::rename(&next, &config).unwrap();
    assert_limit("4000", 3).await;
    fs::write(&target, "[rules.api]\nlimit = 'many'").unwrap();
    tidegate_tests::wait_until("the bad file is logged", || logged("many") == 1);
    assert_limit("4000", 3).await;
}
