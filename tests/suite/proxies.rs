//! Refused uploads, and clients behind real proxies.

use std::{
    convert::Infallible,
    net::Ipv4Addr,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::body::{Body, Bytes};
use futures_util::{StreamExt, stream};
use tempfile::TempDir;
use tidegate::{KeyBy, RateLimitLayer, Rule, RulesBuilder};
use tidegate_tests::{Process, free_port};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpStream, UnixListener},
};
use tower::ServiceExt;

use crate::support::{Log, Site, api, behind, http_client, request, send, serve};

/// As in Debian's `proxy_params`.
const PROXY_PARAMS: &str = "proxy_set_header Host $http_host;
    proxy_set_header X-Real-IP $remote_addr;
    proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
    proxy_set_header X-Forwarded-Proto $scheme;";

struct Proxy {
    url: String,
    _process: Process,
    _directory: TempDir,
}

impl Proxy {
    fn start(program: &str, flags: &[&str], settings: impl FnOnce(u16) -> String) -> Self {
        let (directory, port) = (TempDir::new().unwrap(), free_port());
        let file = directory.path().join("proxy.conf");
        std::fs::write(&file, settings(port)).unwrap();
        let mut command = Command::new(program);
        // Debian keeps both programs out of an ordinary user's path.
        command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()));
        let process =
            Process::listening(command.args(flags).arg(file).current_dir(&directory), port);
        Self { url: format!("http://127.0.0.1:{port}"), _process: process, _directory: directory }
    }

    fn nginx(upstream: &str, directives: &str) -> Self {
        Self::start("nginx", &["-p", ".", "-e", "errors.log", "-c"], |port| {
            let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
            let temporary = temporary.map(|kind| format!("{kind}_temp_path .;")).concat();
            format!(
                "daemon off; master_process off; pid nginx.pid; events {{}}
                http {{ access_log off; client_max_body_size 0; {temporary}
                    server {{ listen 127.0.0.1:{port};
                        location / {{ proxy_pass {upstream}; {directives} }} }} }}"
            )
        })
    }

    fn haproxy(upstream: &str) -> Self {
        Self::start("haproxy", &["-f"], |port| {
            format!(
                "global\n maxconn 100\nlisten app\n mode http\n option forwardfor\n \
                 timeout connect 30s\n timeout client 30s\n timeout server 30s\n \
                 bind 127.0.0.1:{port}\n server app {}\n",
                host(upstream),
            )
        })
    }

    /// The statuses of requests from 127.0.0.`n`, each of which also claims another address.
    async fn statuses<const N: usize>(&self, clients: [u8; N]) -> Vec<u16> {
        let mut statuses = Vec::new();
        for n in clients {
            let client = reqwest::Client::builder().no_proxy();
            let client =
                client.local_address(Some(Ipv4Addr::new(127, 0, 0, n).into())).build().unwrap();
            let claim =
                client.get(&self.url).header("true-client-ip", format!("6.6.6.{}", statuses.len()));
            statuses.push(claim.send().await.unwrap().status().as_u16());
        }
        statuses
    }
}

fn host(url: &str) -> &str {
    url.trim_start_matches("http://")
}

async fn served(rules: RulesBuilder) -> String {
    serve(Site::default().app(rules)).await
}

/// The URL of a server whose one rule is spent.
async fn spent() -> String {
    let url = served(api(Rule::new(1, "1h").key(KeyBy::global()))).await;
    assert_eq!(http_client().get(&url).send().await.unwrap().status(), 200);
    url
}

async fn start_upload(url: &str, size: usize, headers: &str) -> BufReader<TcpStream> {
    let mut stream = BufReader::new(TcpStream::connect(host(url)).await.unwrap());
    let head = format!("POST / HTTP/1.1\r\nhost: app\r\ncontent-length: {size}\r\n{headers}\r\n");
    stream.write_all(head.as_bytes()).await.unwrap();
    stream
}

/// Uploads as Python's clients do: the whole body first, and only then the answer.
async fn assert_uploads_see_the_429(url: &str, headers: &str) {
    for size in [1 << 20; 20].into_iter().chain([16 << 20]) {
        let (mut stream, mut status) = (start_upload(url, size, headers).await, String::new());
        stream.write_all(&vec![b'a'; size]).await.unwrap();
        stream.read_line(&mut status).await.unwrap();
        assert!(status.starts_with("HTTP/1.1 429"), "{status}");
    }
}

#[tokio::test]
async fn a_refused_upload_sees_its_429() {
    let url = spent().await;
    for headers in ["", "connection: close\r\n", "expect: 100-continue\r\n"] {
        assert_uploads_see_the_429(&url, headers).await;
    }
}

#[tokio::test]
#[ignore = "needs nginx and haproxy: run tests/run.sh"]
async fn a_refused_upload_sees_its_429_through_a_proxy() {
    let url = spent().await;
    for proxy in [Proxy::nginx(&url, PROXY_PARAMS), Proxy::haproxy(&url)] {
        assert_uploads_see_the_429(&proxy.url, "").await;
    }
}

#[tokio::test]
async fn a_refusal_invites_no_body() {
    let mut stream = start_upload(&spent().await, 1 << 20, "expect: 100-continue\r\n").await;
    let mut answer = Vec::new();
    stream.read_until(b'}', &mut answer).await.unwrap();
    stream.shutdown().await.unwrap();
    stream.read_to_end(&mut answer).await.unwrap();
    assert!(answer.starts_with(b"HTTP/1.1 429") && answer.ends_with(b"}"));
}

#[tokio::test]
async fn a_client_that_may_skip_its_body_is_told_not_to_reuse_the_connection() {
    let url = spent().await;
    for (headers, closes) in [("expect: 100-continue\r\n", true), ("", false)] {
        let mut answer = Vec::new();
        start_upload(&url, 1 << 20, headers).await.read_until(b'}', &mut answer).await.unwrap();
        assert_eq!(String::from_utf8(answer).unwrap().contains("connection: close"), closes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_body_is_read_for_a_bounded_size_and_time() {
    let app = Site::default().app(api(Rule::new(1, "1h")));
    send(&app, request("/")).await;
    for (pause, expected) in [(0, 32), (3, 3)] {
        let megabytes = Arc::new(AtomicUsize::new(0));
        let body = stream::repeat(megabytes.clone()).take(100).then(move |megabytes| async move {
            tokio::time::sleep(Duration::from_secs(pause)).await;
            megabytes.fetch_add(1, Relaxed);
            Ok::<_, Infallible>(Bytes::from(vec![0; 1 << 20]))
        });
        let upload = request("POST /").body(Body::from_stream(body)).unwrap();
        assert_eq!(app.clone().oneshot(upload).await.unwrap().status(), 429);
        tokio::time::sleep(Duration::from_secs(11)).await;
        assert_eq!((megabytes.load(Relaxed), Arc::strong_count(&megabytes)), (expected, 1));
    }
}

#[tokio::test]
#[ignore = "needs nginx and haproxy: run tests/run.sh"]
async fn each_client_behind_a_trusted_proxy_has_its_own_limit() {
    let rules =
        || api(Rule::new(1, "1h").exempt_address("127.0.0.1")).trusted_proxies(["127.0.0.1"]);
    let real_ip = "proxy_set_header X-Real-IP $remote_addr;";
    for proxy in [
        Proxy::nginx(&served(rules()).await, PROXY_PARAMS),
        Proxy::nginx(&served(rules().client_ip_header("x-real-ip")).await, real_ip),
        Proxy::haproxy(&served(rules()).await),
    ] {
        assert_eq!(proxy.statuses([2, 3, 2]).await, [200, 200, 429]);
    }

    let (log, proxy) = (Log::capture(), Proxy::nginx(&served(rules()).await, real_ip));
    assert_eq!(proxy.statuses([2, 3]).await, [200, 429]);
    assert_eq!(log.count(r#"`client_ip_header = "x-real-ip"`"#), 1);
}

#[tokio::test]
#[ignore = "needs nginx: run tests/run.sh"]
async fn nginx_with_no_settings_is_an_error_in_the_log() {
    let (log, proxy) = (Log::capture(), Proxy::nginx(&served(api(Rule::new(1, "1h"))).await, ""));
    for status in [200, 429] {
        assert_eq!(http_client().get(&proxy.url).send().await.unwrap().status(), status);
    }
    assert_eq!(log.count(r#"`trusted_proxies = ["127.0.0.1"]`"#), 1, "{}", log.text());
}

#[tokio::test]
#[ignore = "needs nginx: run tests/run.sh"]
async fn the_advice_for_a_unix_socket_works() {
    let directory = TempDir::new().unwrap();
    let on_socket = |name: &str, rules: RulesBuilder, directives: &str| {
        let path = directory.path().join(name);
        let app = behind(RateLimitLayer::new(rules.build().unwrap()));
        tokio::spawn(axum::serve(UnixListener::bind(&path).unwrap(), app).into_future());
        Proxy::nginx(&format!("http://unix:{}", path.display()), directives)
    };
    let before = on_socket("before", api(Rule::new(1, "1h")), "");
    let answer = http_client().get(&before.url).send().await.unwrap().text().await.unwrap();
    assert!(answer.contains(r#"On a Unix socket"#) && answer.contains("platform"), "{answer}");
    let directive = answer.split('`').find(|code| code.starts_with("proxy_set_header")).unwrap();
    let after =
        on_socket("after", api(Rule::new(1, "1h")).trusted_proxies(["platform"]), directive);
    assert_eq!(after.statuses([2, 3, 2]).await, [200, 200, 429]);
}
