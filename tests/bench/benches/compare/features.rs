//! Each feature through each interface, at one size and at ten times that size.

use std::{hint::black_box, net::Ipv6Addr};

use axum::{Router, body::Body, routing::get};
use http::{HeaderValue, Request, Uri};
use tidegate::{
    Decision, Error, Guard, HeaderStyle, KeyBy, Limiter, Period, Plan, Quota, RateLimitLayer, Rule,
    Rules, RulesBuilder, Terms,
};
use tower::Service;

use crate::{
    Options, feature_costs,
    layer::{PATH, PLENTY, bare, finished, one_rule, ours, request},
    measure::{Load, address, at_once, medians},
    report::Table,
};

/// One call for the key with this index, which says whether it went as intended.
pub(crate) type Call = Box<dyn Fn(u32) -> bool + Sync>;

/// A name with `N` for the size, the smaller size, and what sets the work up.
type Case = (&'static str, u32, fn(u32) -> Call);

pub(crate) fn plenty() -> Rule {
    Rule::new(PLENTY, "1h")
}

pub(crate) fn limiter(rules: RulesBuilder) -> Limiter {
    Limiter::new(rules.build().unwrap())
}

fn many_rules(count: u32, rule: impl Fn() -> Rule) -> RulesBuilder {
    (0..count).fold(Rules::builder(), |rules, index| rules.rule(format!("r{index}"), rule()))
}

fn with_plans(count: u32) -> RulesBuilder {
    let add = |rule: Rule, index| {
        rule.named_plan(format!("p{index}"), Terms::new().limit(PLENTY + index))
    };
    one_rule((0..count).fold(plenty(), add))
}

fn names(prefix: &str, count: u32) -> Vec<String> {
    (0..count).map(|index| format!("{prefix}{index}")).collect()
}

/// A limiter whose rule has just changed its window, so that each charge goes to two counters.
fn just_reloaded() -> Limiter {
    let limiter = limiter(one_rule(Rule::new(PLENTY, "2h")));
    limiter.reload(one_rule(plenty()).build().unwrap()).unwrap();
    limiter
}

fn billing_days(count: u32) -> Vec<Quota> {
    let monthly =
        Quota::calendar(PLENTY, Period::Month).unwrap().time_zone("Europe/Berlin").unwrap();
    (0..count)
        .map(|index| {
            monthly
                .anchor(&format!("2026-01-{:02}T{:02}:00:00", 1 + index % 31, index % 24))
                .unwrap()
        })
        .collect()
}

pub(crate) fn sending(
    router: Router,
    status: u16,
    request: impl Fn(u32) -> Request<Body> + Sync + 'static,
) -> Call {
    Box::new(move |index| {
        black_box(at_once(router.clone().call(request(index))).unwrap()).status() == status
    })
}

/// Requests that pass, from `clients` addresses.
fn from_clients(router: Router, clients: u32) -> Call {
    sending(finished(router), 200, move |index| request(address(index % clients)))
}

fn to_path(path: &Uri, index: u32) -> Request<Body> {
    let mut request = request(address(index));
    *request.uri_mut() = path.clone();
    request
}

const LAYER: &[Case] = &[
    ("no layer, N clients", 10_000, |n| from_clients(bare(), n)),
    ("one rule, N clients", 10_000, |n| from_clients(ours(one_rule(plenty())), n)),
    ("N rules", 4, |n| from_clients(ours(many_rules(n, plenty)), 1_000)),
    ("N rules in the IETF lists", 4, |n| {
        from_clients(ours(many_rules(n, plenty).headers([HeaderStyle::Ietf])), 1_000)
    }),
    ("N nested layers", 2, |n| {
        let limiter = limiter(many_rules(n, plenty));
        let nest = |router: Router, name: &String| router.layer(limiter.layer(name).unwrap());
        from_clients(names("r", n).iter().fold(bare(), nest), 1_000)
    }),
    ("N IPv6 clients", 10_000, |n| {
        sending(ours(one_rule(plenty())), 200, move |index| {
            request(Ipv6Addr::from_bits(0x2001 << 112 | u128::from(index % n) << 72).into())
        })
    }),
    ("a key closure, N keys", 10_000, |n| {
        let layer = RateLimitLayer::new(limiter(one_rule(plenty())))
            .key(|it| it.headers.get("x-key").cloned());
        sending(finished(bare().layer(layer)), 200, move |index| {
            let mut request = request(address(index));
            request.headers_mut().insert("x-key", HeaderValue::from(index % n));
            request
        })
    }),
    ("keyed by a path parameter of N bytes", 20, |n| {
        let path = format!("/api/users/{}", "7".repeat(n as usize)).parse().unwrap();
        sending(
            ours(one_rule(Rule::new(u32::MAX, "1h").key(KeyBy::path("id")))),
            200,
            move |index| to_path(&path, index),
        )
    }),
    ("100 routed rules, and a path of N slashes", 6_000, |n| {
        let path = format!("/api{}", "/".repeat(n as usize)).parse().unwrap();
        sending(ours(many_rules(100, || plenty().route("/api/*"))), 404, move |index| {
            to_path(&path, index % 100)
        })
    }),
    ("N named plans", 10, |n| {
        let plans = Vec::from_iter(names("p", n).into_iter().map(Plan::new));
        sending(ours(with_plans(n)), 200, move |index| {
            let mut request = request(address(index % 10_000));
            request.extensions_mut().insert(plans[(index % n) as usize].clone());
            request
        })
    }),
    ("N overrides of ranges, in 16 lengths", 10_000, |n| {
        let range =
            |index: u32| format!("{}/{}", std::net::Ipv4Addr::from(index << 15), 17 + index % 16);
        let add =
            |rule: Rule, index| rule.override_address(range(index), Terms::new().limit(PLENTY + 1));
        from_clients(ours(one_rule((0..n).fold(plenty(), add))), 10_000)
    }),
    ("N exempt ranges", 1_000, |n| {
        let add =
            |rule: Rule, index: u32| rule.exempt_address(address(u32::MAX - index).to_string());
        from_clients(ours(one_rule((0..n).fold(plenty(), add))), 10_000)
    }),
    ("just after a change of window, N clients", 10_000, |n| {
        from_clients(bare().layer(RateLimitLayer::new(just_reloaded())), n)
    }),
    ("in flight, N clients", 10_000, |n| from_clients(ours(one_rule(Rule::in_flight(2))), n)),
    ("in flight with a queue, N clients", 10_000, |n| {
        from_clients(ours(one_rule(Rule::in_flight(2).queue(10, "5s"))), n)
    }),
    ("a refund by status, N clients", 10_000, |n| {
        from_clients(ours(one_rule(plenty().refund_status("2xx"))), n)
    }),
    ("a refusal, N clients", 10_000, |n| {
        let limiter = Limiter::builder(one_rule(Rule::new(1, "366d")).build().unwrap())
            .on_refusal(|it| _ = black_box(it.client()))
            .build();
        (0..n).for_each(|index| _ = at_once(limiter.check("default", address(index))));
        sending(finished(bare().layer(RateLimitLayer::new(limiter))), 429, move |index| {
            request(address(index % n))
        })
    }),
    ("the `Decision` extractor, N clients", 10_000, |n| {
        let router = Router::new()
            .route(PATH, get(async |decision: Decision| _ = black_box(decision.remaining())));
        from_clients(router.layer(RateLimitLayer::new(limiter(one_rule(plenty())))), n)
    }),
    ("a guard, N clients", 10_000, |n| {
        let guarded =
            async |guard: Guard| -> Result<(), Error> { guard.check("default").await.map(drop) };
        let router = Router::new().route(PATH, get(guarded));
        from_clients(router.layer(RateLimitLayer::new(limiter(one_rule(plenty().manual())))), n)
    }),
    ("the status route, N clients", 10_000, |n| {
        let status =
            RateLimitLayer::new(limiter(one_rule(plenty()))).status_route(["default"]).unwrap();
        let path = Uri::from_static("/status?rule=default");
        sending(finished(Router::new().route("/status", status)), 200, move |index| {
            to_path(&path, index % n)
        })
    }),
];

const DIRECT: &[Case] = &[
    ("`check`, N keys", 10_000, |n| {
        let limiter = limiter(one_rule(plenty()));
        Box::new(move |index| at_once(limiter.check("default", index % n)).unwrap().is_allowed())
    }),
    ("`check` among N rules", 1_000, |n| {
        let (limiter, names) = (limiter(many_rules(n, plenty)), names("r", n));
        Box::new(move |index| {
            at_once(limiter.check(&names[(index % n) as usize], 7)).unwrap().is_allowed()
        })
    }),
    ("`peek`, N keys", 10_000, |n| {
        let limiter = limiter(one_rule(plenty()));
        (0..n).for_each(|index| _ = at_once(limiter.check("default", index)));
        Box::new(move |index| at_once(limiter.peek("default", index % n)).unwrap().is_allowed())
    }),
    ("`wait` with room, N keys", 10_000, |n| {
        let limiter = limiter(one_rule(plenty()));
        Box::new(move |index| at_once(limiter.wait("default", index % n)).is_ok())
    }),
    ("a query with one of N plans", 10, |n| {
        let (limiter, plans) = (limiter(with_plans(n)), names("p", n));
        Box::new(move |index| {
            at_once(
                limiter.query("default", index % 10_000).plan(&plans[(index % n) as usize]).limit(),
            )
            .is_ok()
        })
    }),
    ("a query with the billing day of one of N customers", 10_000, |n| {
        let (limiter, quotas) =
            (limiter(one_rule(Rule::calendar(PLENTY, Period::Month))), billing_days(n));
        Box::new(move |index| {
            at_once(limiter.query("default", index % n).quota(quotas[(index % n) as usize]).limit())
                .is_ok()
        })
    }),
    ("`reserve` and `settle`, N keys", 10_000, |n| {
        let limiter = limiter(one_rule(plenty()));
        Box::new(move |index| {
            let receipt = at_once(limiter.query("default", index % n).cost(10).reserve());
            at_once(receipt.unwrap().settle(1)).is_ok()
        })
    }),
    ("`all` of N queries", 20, |n| {
        let (limiter, names) = (limiter(many_rules(n, plenty)), names("r", n));
        Box::new(move |index| {
            at_once(limiter.all(names.iter().map(|name| limiter.query(name, index % 100))).limit())
                .is_ok()
        })
    }),
    ("`hold` and a drop, N keys", 10_000, |n| {
        let limiter = limiter(one_rule(Rule::in_flight(2)));
        Box::new(move |index| at_once(limiter.query("default", index % n).hold()).is_ok())
    }),
    ("`check` just after a change of window, N keys", 10_000, |n| {
        let limiter = just_reloaded();
        Box::new(move |index| at_once(limiter.check("default", index % n)).unwrap().is_allowed())
    }),
    ("`reload` of N rules", 100, |n| {
        let limiter = limiter(many_rules(n, plenty));
        Box::new(move |index| {
            limiter.reload(many_rules(n, || Rule::new(100 + index, "1h")).build().unwrap()).is_ok()
        })
    }),
];

pub(crate) fn run(options: &Options) {
    // Look-ups and queues take their timers from it.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _entered = runtime.enter();
    for (title, cases) in
        [("Features: a whole Axum request", LAYER), ("Features: direct calls", DIRECT)]
    {
        let table = Table::start(options, title);
        for &(name, size, set_up) in cases {
            table.rows(&name.replace('N', &(10 * size).to_string()), |row| {
                let [large, small] = [10 * size, size].map(|size| round(options, set_up(size)));
                let [large, small] = medians(options, [&mut { large }, &mut { small }]);
                row.versus("ns", large, &format!("Tidegate with {size}"), small, None);
            });
        }
    }
    feature_costs::run(options);
}

/// Warms `call` up for a while, and gives a round of about a fifth of that time.
pub(crate) fn round(options: &Options, call: Call) -> impl FnMut() -> f64 {
    let (keys, started) = (100_000, std::time::Instant::now());
    let is_warming = |_: &u32| started.elapsed().as_secs_f64() < options.seconds / 2.0;
    let calls = (0..3 * keys).take_while(is_warming).filter(|index| call(index % keys)).count();
    move || Load { checks: 1 + calls as u32 / 5, ..Load::hits(options, keys) }.time(&call)
}
