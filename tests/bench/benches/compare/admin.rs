//! What the admin crate's counting costs the layer.

use axum::Router;
use tidegate::{Limiter, RateLimitLayer, Rule};
use tidegate_admin::Admin;

use crate::{
    Options,
    layer::{Bench, PLENTY, bare, finished, one_rule, request},
    measure::{Load, address},
    report::Table,
};

fn app(has_admin: bool) -> Router {
    let limiter = Limiter::new(one_rule(Rule::new(PLENTY, "1h")).build().unwrap());
    if has_admin {
        // The counting goes on without the routes, so both apps route alike.
        drop(Admin::new(&limiter, "password").unwrap().router());
    }
    finished(bare().layer(RateLimitLayer::new(limiter)))
}

pub(crate) fn run(options: &Options) {
    let table = Table::start(options, "The admin page");
    for (threads, name) in
        [(1, "one thread".into()), (options.threads, format!("{} threads", options.threads))]
    {
        table.rows(&format!("added to a request with the admin attached, {name}"), |row| {
            let load =
                Load { checks: options.checks / 40, threads, ..Load::hits(options, options.keys) };
            let bench = Bench { options, load, request: &|index| request(address(index)) };
            let [attached, alone] = bench.time([app(true), app(false)]);
            row.versus("ns", attached, "the layer alone", alone, Some(0.8));
        });
    }
}
