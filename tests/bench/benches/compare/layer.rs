//! What a layer adds to an Axum request, with no socket.

use std::{hint::black_box, net::SocketAddr, num::NonZeroU32, time::Duration};

use axum::{Router, body::Body, extract::ConnectInfo, routing::get};
use axum_governor::extractor::{PeerIp, SmartIp};
use http::{HeaderValue, Request, StatusCode};
use tidegate::{HeaderStyle, KeyBy, RateLimitLayer, Rule, Rules, RulesBuilder};
use tower::Service;
use tower_governor::governor::GovernorConfigBuilder;

use crate::{
    Options,
    keyed::{TARGETED, filling},
    measure::{Load, address, at_once, median, medians},
    report::{Row, Table, figure},
};

pub(crate) const PATH: &str = "/api/users/7";
/// More than any key spends in a run. Numbers this large are also the dearest to put in a header.
pub(crate) const PLENTY: u32 = 1_000_000;

pub(crate) fn bare() -> Router {
    Router::new().route("/api/users/{id}", get(async || "hello"))
}

pub(crate) fn finished(router: Router) -> Router {
    // Turns handlers into routes now, as serving does, rather than for each request.
    router.with_state(())
}

pub(crate) fn ours(rules: RulesBuilder) -> Router {
    finished(bare().layer(RateLimitLayer::new(rules.build().unwrap())))
}

pub(crate) fn one_rule(rule: Rule) -> RulesBuilder {
    Rules::builder().rule("default", rule)
}

pub(crate) fn tower_governor(burst: u32) -> Router {
    with_tower_governor(bare(), burst)
}

fn with_tower_governor(router: Router, burst: u32) -> Router {
    let mut config = GovernorConfigBuilder::default().use_headers();
    let config =
        config.period(Duration::from_secs(3_600) / burst).burst_size(burst).finish().unwrap();
    finished(router.layer(tower_governor::GovernorLayer::new(config)))
}

fn tower_governor_without_headers() -> Router {
    let mut config = GovernorConfigBuilder::default();
    let config =
        config.period(Duration::from_secs(3_600) / PLENTY).burst_size(PLENTY).finish().unwrap();
    finished(bare().layer(tower_governor::GovernorLayer::new(config)))
}

fn axum_governor<E: axum_governor::KeyExtractor<Key = std::net::IpAddr>>(
    extractor: E,
    burst: u32,
) -> Router {
    let quota = axum_governor::Quota::requests_per_hour(NonZeroU32::new(burst).unwrap());
    let config = axum_governor::GovernorConfigBuilder::default().with_extractor(extractor);
    let config = config.expect_connect_info().quota_default(quota).finish().unwrap();
    finished(bare().layer(axum_governor::GovernorLayer::new(config)))
}

pub(crate) fn request(peer: std::net::IpAddr) -> Request<Body> {
    let mut request = Request::new(Body::empty());
    *request.uri_mut() = http::Uri::from_static(PATH);
    request.extensions_mut().insert(ConnectInfo(SocketAddr::new(peer, 443)));
    request
}

pub(crate) struct Bench<'a> {
    pub(crate) options: &'a Options,
    pub(crate) load: Load,
    pub(crate) request: &'a (dyn Fn(u32) -> Request<Body> + Sync),
}

impl Bench<'_> {
    /// The time of a request to each router, less that of one to a router with no layer if it passes.
    pub(crate) fn time<const N: usize>(&self, routers: [Router; N]) -> [f64; N] {
        let round = |router: &Router, load: Load| {
            let serve = |index| at_once(router.clone().call((self.request)(index))).unwrap();
            load.time(|index| black_box(serve(index)).status() == StatusCode::OK)
        };
        for mut router in routers.clone() {
            (0..self.load.keys).for_each(|index| drop(at_once(router.call((self.request)(index)))));
        }
        let (bare, mut figures) = (finished(bare()), [const { Vec::new() }; N]);
        for _ in 0..3 * self.options.rounds.max(1) {
            let base = if self.load.passes { round(&bare, self.load) } else { 0.0 };
            figures
                .iter_mut()
                .zip(&routers)
                .for_each(|(figures, router)| figures.push(round(router, self.load) - base));
        }
        figures.map(median)
    }

    fn versus(&self, row: &Row<'_>, ours: Router, peer: &str, theirs: Router, target: Option<f64>) {
        let [ours, theirs] = self.time([ours, theirs]);
        row.versus("ns", ours, peer, theirs, target);
    }

    fn alone(&self, row: &Row<'_>, ours: Router) {
        row.alone(&figure(self.time([ours])[0], "ns"));
    }
}

pub(crate) fn run(options: &Options) {
    // axum-governor sweeps its keys from a task.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _entered = runtime.enter();
    let table = Table::start(options, "The layer");
    let load = Load { checks: options.checks / 40, ..Load::hits(options, options.keys) };
    let bench = Bench { options, load, request: &|index| request(address(index)) };
    for algorithm in TARGETED {
        let rules = || one_rule(Rule::of(algorithm, PLENTY, "1h"));
        table.rows(&format!("{algorithm}: added to a request, 3 headers"), |row| {
            bench.versus(
                row,
                ours(rules()),
                "tower_governor, 2 headers",
                tower_governor(PLENTY),
                Some(1.0),
            );
        });
        table.rows(&format!("{algorithm}: added to a request, no headers"), |row| {
            let (ours, theirs) = (ours(rules().headers([])), tower_governor_without_headers());
            bench.versus(row, ours, "tower_governor, no headers", theirs, None);
        });
        table.rows(&format!("{algorithm}: added to a request, three rules"), |row| {
            let rule = |window| Rule::of(algorithm, PLENTY, window);
            let rules = rules().rule("minute", rule("1m")).rule("day", rule("1d"));
            let theirs = (0..3).fold(bare(), |router, _| with_tower_governor(router, PLENTY));
            bench.versus(row, ours(rules), "three tower_governor layers", theirs, Some(2.0));
        });
        table.rows(&format!("{algorithm}: added to a request, 5 headers"), |row| {
            let rules = rules().headers([HeaderStyle::XRateLimit, HeaderStyle::Ietf]);
            bench.versus(
                row,
                ours(rules),
                "axum-governor",
                axum_governor(PeerIp::default(), PLENTY),
                None,
            );
        });
        table.rows(&format!("{algorithm}: a whole refused request"), |row| {
            let refused =
                Bench { load: Load { passes: false, checks: load.checks / 10, ..load }, ..bench };
            let rules = one_rule(Rule::of(algorithm, 1, "366d"));
            let [ours, tower, axum] =
                refused.time([ours(rules), tower_governor(1), axum_governor(PeerIp::default(), 1)]);
            row.versus("ns", ours, "tower_governor", tower, None);
            row.versus("ns", ours, "axum-governor", axum, None);
        });
    }
    table.rows("100 routed rules, of which 3 match", |row| {
        let routed = |count: usize| {
            let matching = ["/api/*", "GET /api/users/{id}", "/api/{*rest}"].map(String::from);
            let others = (3..count).map(|n| {
                [
                    format!("/api/v{n}/{{id}}"),
                    format!("POST /api/users/{{id}}/x{n}"),
                    format!("/s{n}/*"),
                ][n % 3]
                    .clone()
            });
            let add = |rules: RulesBuilder, route: String| {
                rules.rule(&route, Rule::new(PLENTY, "1h").route(&route))
            };
            ours(matching.into_iter().chain(others).fold(Rules::builder(), add))
        };
        bench.versus(row, routed(100), "Tidegate with only those 3", routed(3), None);
    });
    crate::billing::rows(&table, &bench);
    untuned(&table, &bench);
}

fn untuned(table: &Table<'_>, bench: &Bench<'_>) {
    let (plenty, peer) = (|| Rule::new(PLENTY, "1h"), "tower_governor, 2 headers");
    table.rows("a limit of 20, on the sliding log: added to a request", |row| {
        let options = Options { checks: bench.load.checks, ..bench.options.clone() };
        let half_full = |router: fn() -> Router| {
            filling(&options, 5..15, move || {
                let router = router();
                move |peer| {
                    black_box(at_once(router.clone().call(request(peer))).unwrap()).status()
                        == StatusCode::OK
                }
            })
        };
        let [base, ours, theirs] = medians(
            bench.options,
            [
                &mut half_full(|| finished(bare())),
                &mut half_full(|| ours(one_rule(Rule::new(20, "1h")))),
                &mut half_full(|| tower_governor(20)),
            ],
        );
        row.versus("ns", ours - base, peer, theirs - base, Some(0.9));
    });
    let Options { threads, large, .. } = *bench.options;
    for (name, load) in [
        (format!("{threads} threads"), Load { threads, ..bench.load }),
        (format!("{large} addresses"), Load { keys: large, ..bench.load }),
    ] {
        table.rows(&format!("added to a request, {name}"), |row| {
            Bench { load, ..*bench }.versus(
                row,
                ours(one_rule(plenty())),
                peer,
                tower_governor(PLENTY),
                None,
            );
        });
    }
    for hops in [1, 30] {
        table.rows(&format!("behind {hops} trusted proxies"), |row| {
            let chain = |index| {
                HeaderValue::try_from(address(index).to_string() + &", 10.0.0.2".repeat(hops - 1))
                    .unwrap()
            };
            let chains: Vec<HeaderValue> = (0..bench.load.keys).map(chain).collect();
            let proxied = |index: u32| {
                let mut request = request([10, 0, 0, 1].into());
                request.headers_mut().insert("x-forwarded-for", chains[index as usize].clone());
                request
            };
            let theirs = axum_governor(
                SmartIp::new().with_trusted_proxies(["10.0.0.0/8".parse().unwrap()]),
                PLENTY,
            );
            let rules = one_rule(plenty())
                .trusted_proxies(["10.0.0.0/8"])
                .headers([HeaderStyle::XRateLimit, HeaderStyle::Ietf]);
            Bench { request: &proxied, ..*bench }.versus(
                row,
                ours(rules),
                "axum-governor",
                theirs,
                None,
            );
        });
    }
    table.rows("keyed by a header of 4 KiB", |row| {
        let keys: Vec<HeaderValue> =
            (0..1_000).map(|index| format!("{index:04096}").try_into().unwrap()).collect();
        let keyed = |index: u32| {
            let mut request = request(address(index));
            request.headers_mut().insert("x-api-key", keys[index as usize].clone());
            request
        };
        let rules = one_rule(plenty().key(KeyBy::header("x-api-key")));
        Bench { request: &keyed, load: Load { keys: 1_000, ..bench.load }, ..*bench }
            .alone(row, ours(rules));
    });
    let paid = tidegate::Quota::new(2 * PLENTY, "1h").unwrap();
    let policies = [
        (
            "a plan looked up asynchronously",
            plenty().plan_async(move |_| async move { Some(paid) }),
        ),
        ("a refund by response", plenty().refund_status("2xx")),
        ("a penalty that is not due", plenty().block_for("1h")),
    ];
    for (name, rule) in policies {
        table.rows(&format!("with {name}"), |row| bench.alone(row, ours(one_rule(rule))));
    }
}
