//! Compiles and runs the Rust in the README and in docs/.

macro_rules! pages {
    ($($name:ident $path:literal)+) => {$(
        #[doc = include_str!(concat!("../../", $path))]
        mod $name {}
    )+};
}

pages! {
    readme "README.md"
    admin "docs/admin.md"
    algorithms "docs/algorithms.md"
    architecture "docs/architecture.md"
    benchmarks "docs/benchmarks.md"
    billing "docs/billing.md"
    clients "docs/clients.md"
    from_tower_governor "docs/from-tower-governor.md"
    in_flight "docs/in-flight.md"
    keys_and_proxies "docs/keys-and-proxies.md"
    observability "docs/observability.md"
    operating "docs/operating.md"
    postgres "docs/postgres.md"
    redis "docs/redis.md"
    responses "docs/responses.md"
    rpc "docs/rpc.md"
    rules "docs/rules.md"
    serverless "docs/serverless.md"
    stores "docs/stores.md"
    testing "docs/testing.md"
}
