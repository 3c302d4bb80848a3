//! Tidegate through its public interfaces. Tests that need a program installed are ignored by a
//! bare `cargo test`, each with its reason; tests/run.sh installs those and runs everything.

#[macro_use]
mod support;

mod addresses;
mod admin;
mod algorithms;
mod alone;
mod batching;
mod billing;
mod calendar;
mod clocks;
mod compiler_advice;
mod configuration;
// The example as it was released, which must pass today's conformance suite.
#[allow(dead_code)]
#[path = "../fixtures/custom-store-0.1.0.rs"]
mod custom_store_0_1_0;
mod direct_calls;
mod distance;
mod flaky_store;
mod fuzz;
mod handlers;
mod hook;
mod in_flight;
mod keys;
mod outages;
mod overrides;
mod pacing;
mod penalties;
mod policies;
mod postgres;
mod protocols;
mod proxies;
mod readiness;
mod redis_faults;
mod redis_services;
mod redis_store;
mod refusal_hook;
mod reloads;
mod responses;
mod routes;
mod rpc_refunds;
mod rules_file;
mod script;
mod telemetry;
mod tls;
mod vercel_kv;
mod waiting;
mod workers;
