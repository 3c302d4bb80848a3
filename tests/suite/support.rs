//! What the tests share.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, Once},
    time::Duration,
};

use axum::{Router, body::Body, extract::ConnectInfo, response::Response};
use http::{HeaderMap, Request, request::Builder};
use http_body_util::BodyExt;
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use tidegate::{
    Algorithm, Changes, Clock, Limiter, ManualClock, RateLimitLayer, RedisStore, Rule, Rules,
    RulesBuilder,
    store::{BoxFuture, Call, Readings, Store, StoreError},
};
use tidegate_tests::Redis;
use tower::ServiceExt;

/// Runs each `async fn(Site)` on memory and on Redis.
macro_rules! on_each_store {
    ($($name:ident),+ $(,)?) => {
        mod in_memory {$(
            #[tokio::test]
            async fn $name() {
                super::$name(crate::support::Site::default()).await;
            }
        )+}
        mod on_redis {$(
            #[tokio::test]
            #[ignore = "needs redis-server: run tests/run.sh"]
            async fn $name() {
                super::$name(crate::support::Site::on_redis()).await;
            }
        )+}
    };
}

/// Long enough that a busy test machine is never taken for a store that is down.
pub(crate) const PATIENT: Duration = Duration::from_secs(20);
/// The address that [`request`] comes from.
pub(crate) const CLIENT: &str = "192.0.2.1";

/// Where a test's limiters keep their counters, in memory or in Redis, and a clock that starts at 0.
#[derive(Default)]
pub(crate) struct Site {
    pub(crate) clock: ManualClock,
    pub(crate) redis: Option<Redis>,
}

impl Site {
    pub(crate) fn on_redis() -> Self {
        Self { redis: Some(Redis::start()), ..Self::default() }
    }

    /// A limiter with counters of its own, with the clock back at 0.
    pub(crate) fn limiter(&self, rules: RulesBuilder) -> Limiter {
        self.clock.set(Duration::ZERO);
        let builder =
            Limiter::builder(rules.build().unwrap()).clock(self.clock.clone()).deadline(PATIENT);
        let Some(redis) = &self.redis else { return builder.build() };
        let prefix = format!("test-{}", fastrand::u64(..));
        let store = RedisStore::connect_lazy(&redis.url()).unwrap().prefix(&prefix).unwrap();
        builder.store(MustAnswer(store)).build()
    }

    /// An app that answers 200 on every path.
    pub(crate) fn app(&self, rules: RulesBuilder) -> Router {
        behind(RateLimitLayer::new(self.limiter(rules)))
    }

    /// Sets the clock.
    pub(crate) fn at(&self, seconds: f64) {
        self.clock.set(Duration::from_micros((seconds * 1e6).round() as u64));
    }
}

/// Panics where the store fails. The fallback would give the same answers, and so hide the failure.
struct MustAnswer(RedisStore);

impl Store for MustAnswer {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        Box::pin(async { Ok(self.0.run(call).await.expect("Redis answers")) })
    }
}

/// An app behind `layer` that answers 200 on every path.
pub(crate) fn behind(layer: RateLimitLayer) -> Router {
    Router::new().fallback("ok").layer(layer)
}

/// One rule, named `api`.
pub(crate) fn api(rule: Rule) -> RulesBuilder {
    Rules::builder().rule("api", rule)
}

/// A rule whose whole limit can be spent at once, under any algorithm.
pub(crate) fn spendable_at_once(algorithm: Algorithm, limit: u32, window: &str) -> Rule {
    let rule = Rule::of(algorithm, limit, window);
    if algorithm == Algorithm::Gcra { rule.burst(limit.max(1) - 1) } else { rule }
}

/// Asserts that a rule with these `fields` fails with an error about `field` that contains `words`.
pub(crate) fn assert_bad_field(fields: &str, field: &str, words: &str) {
    let error = Rules::from_toml(&format!("[rules.api]\n{fields}")).unwrap_err();
    assert_eq!((error.rule(), error.field()), (Some("api"), field), "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

pub(crate) fn reload(limiter: &Limiter, rules: RulesBuilder) -> Changes {
    limiter.reload(rules.build().unwrap()).unwrap()
}

/// How many of `count` checks of the rule `api` and the key `key` pass.
pub(crate) async fn passes(limiter: &Limiter, count: u32) -> u32 {
    let mut passed = 0;
    for _ in 0..count {
        passed += u32::from(limiter.check("api", "key").await.unwrap().is_allowed());
    }
    passed
}

/// The extension by which Axum tells of a connection from `address`.
pub(crate) fn peer(address: &str) -> ConnectInfo<SocketAddr> {
    ConnectInfo(SocketAddr::new(address.parse::<IpAddr>().unwrap(), fastrand::u16(..)))
}

/// A request from [`CLIENT`], given as `"/path"` or `"METHOD /path"`.
pub(crate) fn request(line: &str) -> Builder {
    let (method, path) = line.split_once(' ').unwrap_or(("GET", line));
    Request::builder().method(method).uri(path).extension(peer(CLIENT))
}

/// A request for `/` from `address`.
pub(crate) fn from(address: &str) -> Builder {
    request("/").extension(peer(address))
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: String,
}

impl Reply {
    /// A header that appears at most once, or `""`.
    pub(crate) fn header(&self, name: &str) -> &str {
        assert!(self.headers.get_all(name).iter().count() <= 1, "{name} appears twice");
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub(crate) fn limit_remaining_reset(&self) -> [&str; 3] {
        ["limit", "remaining", "reset"].map(|name| self.header(&format!("x-ratelimit-{name}")))
    }

    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }
}

pub(crate) async fn send(app: &Router, request: Builder) -> Reply {
    let (head, body) =
        app.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap().into_parts();
    let body = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
    Reply { status: head.status.as_u16(), headers: head.headers, body }
}

/// Sends the requests one after the other.
pub(crate) async fn statuses(
    app: &Router,
    requests: impl IntoIterator<Item = Builder>,
) -> Vec<u16> {
    let mut statuses = Vec::new();
    for request in requests {
        statuses.push(send(app, request).await.status);
    }
    statuses
}

/// What a server has noted of its requests, in their order.
pub(crate) type Seen<T> = Arc<Mutex<Vec<T>>>;

/// `app`, and the status of each response that it gives.
pub(crate) fn recorded(app: Router) -> (Router, Seen<u16>) {
    let seen = Seen::default();
    let record = seen.clone();
    let record = move |response: Response| {
        record.lock().unwrap().push(response.status().as_u16());
        std::future::ready(response)
    };
    (app.layer(axum::middleware::map_response(record)), seen)
}

/// Serves `app` on loopback until the test's runtime ends, and returns its URL.
pub(crate) async fn serve(app: Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async {
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
    });
    url
}

pub(crate) fn http_client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

/// Tokio's time, which a test can pause, starting at [`PausedClock::EPOCH`].
#[derive(Clone, Copy)]
pub(crate) struct PausedClock(tokio::time::Instant);

impl PausedClock {
    pub(crate) const EPOCH: Duration = Duration::from_secs(1_800_000_000);

    pub(crate) fn start() -> Self {
        Self(tokio::time::Instant::now())
    }

    /// A limiter in memory on this clock.
    pub(crate) fn limiter(self, rules: RulesBuilder) -> Limiter {
        Limiter::builder(rules.build().unwrap()).clock(self).build()
    }

    /// The milliseconds since the start.
    pub(crate) fn millis(&self) -> u64 {
        self.0.elapsed().as_millis() as u64
    }
}

impl Clock for PausedClock {
    fn now(&self) -> Duration {
        Self::EPOCH + self.0.elapsed()
    }

    fn sleep_until(&self, time: Duration) -> BoxFuture<'_, ()> {
        Box::pin(tokio::time::sleep_until(self.0 + time.saturating_sub(Self::EPOCH)))
    }
}

/// Each instrument's value, by its name and label values joined with spaces. A histogram's is its
/// number of samples.
pub(crate) fn metric_values(recorder: &DebuggingRecorder) -> BTreeMap<String, u64> {
    let mut values = BTreeMap::new();
    for (key, _, _, value) in recorder.snapshotter().snapshot().into_vec() {
        let labels = key.key().labels().map(|label| label.value());
        let name = Vec::from_iter([key.key().name()].into_iter().chain(labels)).join(" ");
        let value = match value {
            DebugValue::Counter(count) => count,
            DebugValue::Gauge(level) => level.0 as u64,
            DebugValue::Histogram(samples) => samples.len() as u64,
        };
        values.insert(name, value);
    }
    values
}

thread_local!(static LOG: RefCell<Option<Vec<u8>>> = const { RefCell::new(None) });

/// What this thread logs from now on, at every level.
pub(crate) struct Log;

impl Log {
    pub(crate) fn capture() -> Self {
        static SUBSCRIBE: Once = Once::new();
        SUBSCRIBE.call_once(|| {
            use tracing_subscriber::{
                filter::{LevelFilter, Targets},
                prelude::*,
            };
            let ours = Targets::new().with_target("tidegate", LevelFilter::TRACE);
            tracing_subscriber::registry()
                .with(tracing_subscriber::fmt::layer().with_writer(|| Log))
                .with(ours)
                .init();
        });
        LOG.set(Some(Vec::new()));
        Self
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8(LOG.with_borrow(Clone::clone).unwrap()).unwrap()
    }

    pub(crate) fn count(&self, words: &str) -> usize {
        self.text().lines().filter(|line| line.contains(words)).count()
    }
}

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LOG.with_borrow_mut(|log| log.iter_mut().for_each(|log| log.extend(bytes)));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
