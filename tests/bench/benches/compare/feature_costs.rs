//! What a feature adds: each call beside the same call without it, for few keys and for many.

use std::hint::black_box;

use axum::{Router, routing::get};
use tidegate::{Limiter, Period, Plan, RateLimitLayer, Receipt, Receipts, Rule, Terms};

use crate::{
    Options,
    features::{Call, limiter, plenty, round, sending},
    layer::{PATH, PLENTY, bare, finished, one_rule, request},
    measure::{address, at_once, medians},
    report::Table,
};

const SIZES: [u32; 2] = [10, 100_000];

/// A limiter, and what its callers bring and expect.
struct Setup {
    limiter: Limiter,
    keys: u32,
    plan: Option<Plan>,
    status: u16,
}

impl Setup {
    fn new(rule: Rule, keys: u32) -> Self {
        Self { limiter: limiter(one_rule(rule)), keys, plan: None, status: 200 }
    }

    fn on_plan(rule: Rule, terms: Terms, keys: u32) -> Self {
        Self { plan: Some(Plan::new("pro")), ..Self::new(rule.named_plan("pro", terms), keys) }
    }

    /// With one charge on each key.
    fn charged(self) -> Self {
        for index in 0..self.keys {
            assert!(at_once(self.limiter.limit("default", address(index))).is_ok());
        }
        self
    }

    fn through_the_layer(self) -> Call {
        let Self { limiter, keys, plan, status } = self;
        sending(finished(bare().layer(RateLimitLayer::new(limiter))), status, move |index| {
            let mut request = request(address(index % keys));
            if let Some(plan) = &plan {
                request.extensions_mut().insert(plan.clone());
            }
            request
        })
    }

    fn direct(self) -> Call {
        let Self { limiter, keys, plan, status } = self;
        Box::new(move |index| {
            let query = limiter.query("default", address(index % keys));
            let query = plan.iter().fold(query, |query, plan| query.plan(plan));
            at_once(query.check()).unwrap().is_allowed() == (status == 200)
        })
    }
}

/// A feature, what it is compared with, and what sets either up for a number of keys.
type Pair<Made> = (&'static str, &'static str, fn(u32, bool) -> Made);

const RULES: &[Pair<Setup>] = &[
    ("an override on a plan for each key", "the plan alone", |keys, with| {
        let raise =
            |rule: Rule, index| rule.override_key(address(index), Terms::new().limit(3 * PLENTY));
        let rule = (0..if with { keys } else { 0 }).fold(plenty(), raise);
        Setup::on_plan(rule, Terms::new().limit(2 * PLENTY).window("2h"), keys)
    }),
    ("an unlimited plan", "a plan with a limit", |keys, with| {
        let terms = if with { Terms::new().unlimited() } else { Terms::new().limit(2 * PLENTY) };
        Setup::on_plan(plenty(), terms, keys)
    }),
    ("`from_first_use`", "a window on the clock", |keys, with| {
        let rule = Rule::fixed_window(PLENTY, "1h");
        Setup::new(if with { rule.from_first_use() } else { rule }, keys)
    }),
    ("a year", "a month", |keys, with| {
        Setup::new(Rule::calendar(PLENTY, if with { Period::Year } else { Period::Month }), keys)
    }),
    ("a refusal with a `status`", "a 429", |keys, with| {
        let rule = Rule::new(1, "366d");
        let (rule, status) = if with { (rule.status(503), 503) } else { (rule, 429) };
        Setup { status, ..Setup::new(rule, keys).charged() }
    }),
    ("an `observe` hook that reads `used`", "no hook", |keys, with| {
        let setup = Setup::new(plenty(), keys);
        if with {
            setup.limiter.observe(|event| _ = black_box(event.decision().used()));
        }
        setup
    }),
];

const CALLS: &[Pair<Call>] = &[
    ("`check` and `credit`", "two checks", |keys, with| {
        let Setup { limiter, .. } = Setup::new(plenty(), keys).charged();
        Box::new(move |index| {
            let query = || limiter.query("default", address(index % keys));
            at_once(query().check()).is_ok()
                && if with {
                    at_once(query().credit(1)).is_ok()
                } else {
                    at_once(query().check()).is_ok()
                }
        })
    }),
    ("`settle_on_drop`: a direct call", "`settle`", |keys, with| {
        let Setup { limiter, .. } = Setup::new(plenty(), keys);
        Box::new(move |index| {
            let query = limiter.query("default", address(index % keys));
            settle(at_once(query.cost(10).reserve()).unwrap(), with)
        })
    }),
    ("`settle_on_drop`: a whole request", "`settle`", |keys, with| {
        let Setup { limiter, .. } = Setup::new(plenty().cost(10), keys);
        let handler = move |receipts: Receipts| async move {
            assert!(settle(receipts.take("default").unwrap(), with));
        };
        let router = Router::new().route(PATH, get(handler)).layer(RateLimitLayer::new(limiter));
        sending(finished(router), 200, move |index| request(address(index % keys)))
    }),
    ("`peek` and `used`", "`peek` and `remaining`", |keys, with| {
        let Setup { limiter, .. } = Setup::new(plenty(), keys).charged();
        Box::new(move |index| {
            let seen = at_once(limiter.peek("default", address(index % keys))).unwrap();
            if with { seen.used() > 0 } else { seen.remaining() > 0 }
        })
    }),
];

fn settle(mut receipt: Receipt, on_drop: bool) -> bool {
    if on_drop {
        receipt.settle_on_drop(1);
        return true;
    }
    at_once(receipt.settle(1)).is_ok()
}

pub(crate) fn run(options: &Options) {
    let table = Table::start(options, "What each feature adds");
    let compare = |name: &str, peer: &str, set_up: &dyn Fn(u32, bool) -> Call| {
        for keys in SIZES {
            table.rows(&format!("{name}, {keys} keys"), |row| {
                let [mut with, mut without] =
                    [true, false].map(|with| round(options, set_up(keys, with)));
                let [with, without] = medians(options, [&mut with, &mut without]);
                row.versus("ns", with, peer, without, None);
            });
        }
    };
    for &(name, peer, set_up) in RULES {
        compare(&format!("{name}: a whole request"), peer, &|keys, with| {
            set_up(keys, with).through_the_layer()
        });
        compare(&format!("{name}: a direct call"), peer, &|keys, with| set_up(keys, with).direct());
    }
    for (name, peer, set_up) in CALLS {
        compare(name, peer, set_up);
    }
}
