//! Decisions through a Redis that is far away, with calls that arrive whether or not earlier ones
//! have been answered.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::Arc,
    time::{Duration, Instant},
};

use throttle_kit::RateLimitBackend;
use tidegate::{Algorithm, RedisStore};
use tidegate_tests::{Redis, Relay};
use tokio::runtime::Runtime;

use crate::{
    Options,
    measure::{median, medians},
    redis::{limiter, plenty},
    report::{Row, Table},
};

const KEYS: u32 = 100_000;
/// Tidegate's default, given to the peer too. A call with no answer by then is lost.
const DEADLINE: Duration = Duration::from_millis(250);
const HIGHEST_RATE: f64 = 2_000_000.0;

/// What one round of arrivals met. Times are in milliseconds.
#[derive(Clone, Copy)]
pub(crate) struct Waits {
    pub(crate) p50: f64,
    pub(crate) p99: f64,
    lost: usize,
    calls: usize,
}

impl Waits {
    /// The middle round by p50, with the losses of all rounds.
    pub(crate) fn median(mut rounds: Vec<Self>) -> Self {
        rounds.sort_by(|a, b| a.p50.total_cmp(&b.p50));
        let (lost, calls) =
            rounds.iter().fold((0, 0), |sum, round| (sum.0 + round.lost, sum.1 + round.calls));
        Self { lost, calls, ..rounds[rounds.len() / 2] }
    }
}

/// Poisson arrivals on random keys. `check` says whether the store answered. A wait counts from
/// the time that the call was due, so a generator that falls behind hides nothing.
pub(crate) fn open_loop<Checked: Future<Output = bool> + Send + 'static>(
    runtime: &Runtime,
    options: &Options,
    per_second: f64,
    check: impl Fn(u32) -> Checked,
) -> Waits {
    let count = ((per_second * options.seconds) as usize).max(1);
    let (done, waits) = std::sync::mpsc::channel();
    let mut due = Instant::now();
    for _ in 0..count {
        due += Duration::from_secs_f64(-(1.0 - fastrand::f64()).ln() / per_second);
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        let (checked, done) = (check(fastrand::u32(..KEYS)), done.clone());
        runtime.spawn(async move { done.send(checked.await.then(|| due.elapsed())) });
    }
    let in_time = |wait: Option<Duration>| wait.filter(|wait| *wait <= DEADLINE);
    let in_millis = |wait| in_time(wait).map_or(f64::INFINITY, |wait| wait.as_secs_f64() * 1e3);
    let mut waits: Vec<f64> = waits.iter().take(count).map(in_millis).collect();
    waits.sort_by(f64::total_cmp);
    let lost = waits.iter().filter(|wait| wait.is_infinite()).count();
    Waits { p50: waits[count / 2], p99: waits[count * 99 / 100], lost, calls: count }
}

/// One contestant's round at a URL and a rate.
type Contestant = fn(&Runtime, &Options, &str, f64) -> Waits;

fn ours(runtime: &Runtime, options: &Options, url: &str, per_second: f64) -> Waits {
    let store = runtime.block_on(RedisStore::connect(url)).unwrap();
    let limiter = limiter(plenty(Algorithm::SlidingWindow), store);
    open_loop(runtime, options, per_second, |index| {
        let limiter = limiter.clone();
        async move {
            let decision = limiter.check("api", format!("user-{index}")).await;
            decision.is_ok_and(|decision| !decision.is_degraded())
        }
    })
}

fn theirs(runtime: &Runtime, options: &Options, url: &str, per_second: f64) -> Waits {
    let backend = runtime.block_on(throttle_kit::RedisBackend::connect(url)).unwrap();
    let peer = Arc::new((backend, throttle_kit::Quota::per_minute(30).allow_burst(100_000_000)));
    runtime.block_on(peer.0.check("loads the script", &peer.1));
    open_loop(runtime, options, per_second, |index| {
        let peer = peer.clone();
        async move {
            let key = format!("user-{index}");
            // When Redis fails, the peer admits with nothing remaining.
            let answer = tokio::time::timeout(DEADLINE, peer.0.check(&key, &peer.1)).await;
            answer.is_ok_and(|answer| answer.remaining > 0)
        }
    })
}

struct Link<'a> {
    options: &'a Options,
    runtime: &'a Runtime,
    delay: Duration,
}

impl Link<'_> {
    fn round(&self, contestant: Contestant, per_second: f64) -> Waits {
        let redis = Redis::start();
        let relay = Relay::to(redis.port, self.delay);
        contestant(self.runtime, self.options, &relay.url("redis"), per_second)
    }

    /// The milliseconds of a bare `PING`.
    fn round_trip(&self) -> f64 {
        let redis = Redis::start();
        let relay = Relay::to(redis.port, self.delay);
        let mut socket = TcpStream::connect(("127.0.0.1", relay.port)).unwrap();
        let ping = |_| {
            let started = Instant::now();
            socket.write_all(b"PING\r\n").unwrap();
            socket.read_exact(&mut [0; b"+PONG\r\n".len()]).unwrap();
            started.elapsed().as_secs_f64() * 1e3
        };
        median((0..9).map(ping).collect())
    }

    fn at_rate(&self, row: &Row<'_>, per_second: f64) {
        let round = |_| (self.round(ours, per_second), self.round(theirs, per_second));
        let (ours, theirs) = (0..self.options.rounds.max(1)).map(round).unzip();
        let (ours, theirs) = (Waits::median(ours), Waits::median(theirs));
        // 0.87 is a p50 of 1.15 round trips.
        row.versus("ms p50", ours.p50, "a bare PING", self.round_trip(), Some(0.87));
        row.versus("ms p50", ours.p50, "throttle-kit", theirs.p50, None);
        row.versus("ms p99", ours.p99, "throttle-kit", theirs.p99, None);
        row.alone(&format!("{} of {} lost; throttle-kit {}", ours.lost, ours.calls, theirs.lost));
    }

    /// Found by bisection, to within about 5%.
    fn highest_rate(&self, contestant: Contestant) -> f64 {
        let is_lossless = |rate| self.round(contestant, rate).lost == 0;
        let mut low = 25_000.0;
        while low < HIGHEST_RATE && is_lossless(2.0 * low) {
            low *= 2.0;
        }
        for factor in [2.0, 4.0, 8.0, 16.0].map(|root: f64| 2_f64.powf(1.0 / root)) {
            if is_lossless(low * factor) {
                low *= factor;
            }
        }
        low
    }
}

pub(crate) fn run(options: &Options) {
    let (table, runtime) = (Table::start(options, "Redis at a distance"), Runtime::new().unwrap());
    for millis in [1, 5, 20, 80] {
        let link = Link { options, runtime: &runtime, delay: Duration::from_millis(millis) };
        for per_second in [1_000, 50_000] {
            table.rows(&format!("{per_second}/s at {millis} ms"), |row| {
                link.at_rate(row, per_second.into())
            });
        }
        table.rows(&format!("highest rate without loss at {millis} ms"), |row| {
            let [ours, theirs] = medians(
                options,
                [&mut || link.highest_rate(ours), &mut || link.highest_rate(theirs)],
            );
            row.versus("/s", ours, "throttle-kit", theirs, None);
        });
    }
}
