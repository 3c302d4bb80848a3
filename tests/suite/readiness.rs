//! The layer keeps Tower's contract for `poll_ready`.

use std::{convert::Infallible, future::ready, pin::pin, task::Poll};

use futures_util::poll;
use http::{Request, Response};
use tidegate::{RateLimitLayer, Rule};
use tower::{Layer, Service, ServiceExt, limit::ConcurrencyLimit, service_fn};

use crate::support::{Site, api, request};

on_each_store!(
    a_concurrency_limit_inside_the_layer_keeps_its_permits_straight,
    an_error_in_readiness_is_the_inner_services_own,
);

fn empty() -> Request<String> {
    request("/").body(String::new()).unwrap()
}

/// `ConcurrencyLimit` panics if the clone that is called is not the one that was polled ready.
async fn a_concurrency_limit_inside_the_layer_keeps_its_permits_straight(site: Site) {
    let rule = || Rule::new(2, "1m");
    for rule in [rule(), rule().plan_async(|_| async { None })] {
        // Not an async closure, on which rustc 1.95 crashes in incremental builds.
        let inner = service_fn(|_: Request<String>| ready(Ok::<_, Infallible>(Response::new(()))));
        let layer = RateLimitLayer::new(site.limiter(api(rule)));
        let mut service = layer.layer(ConcurrencyLimit::new(inner, 1));
        for status in [200, 200, 429, 429] {
            let response = service.ready().await.unwrap().call(empty());
            let mut other = service.clone();
            if status == 200 {
                assert!(poll!(other.ready()).is_pending(), "the request holds the one permit");
            }
            assert_eq!(response.await.unwrap().status(), status);
            let is_free = poll!(pin!(other.ready_oneshot())).is_ready();
            assert!(is_free, "the permit is back after a {status}");
        }
    }
}

async fn an_error_in_readiness_is_the_inner_services_own(site: Site) {
    #[derive(Clone)]
    struct Closed;

    impl Service<Request<String>> for Closed {
        type Response = Response<()>;
        type Error = &'static str;
        type Future = std::future::Pending<Result<Response<()>, &'static str>>;

        fn poll_ready(&mut self, _: &mut std::task::Context<'_>) -> Poll<Result<(), &'static str>> {
            Poll::Ready(Err("closed"))
        }

        fn call(&mut self, _: Request<String>) -> Self::Future {
            unreachable!("it is never ready")
        }
    }

    let limiter = site.limiter(api(Rule::new(1, "1m").key(tidegate::KeyBy::global())));
    let service = RateLimitLayer::new(limiter.clone()).layer(Closed);
    assert_eq!(service.oneshot(empty()).await.unwrap_err(), "closed");
    assert_eq!(limiter.peek("api", ()).await.unwrap().remaining(), 1);
}
