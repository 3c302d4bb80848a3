//! Receipts that are dropped, as when a client hangs up on a stream.

use std::convert::Infallible;

use axum::{Router, body::Body, routing::get};
use futures_util::{StreamExt, stream};
use tidegate::{EventKind, RateLimitLayer, Receipts};
use tower::ServiceExt;

use super::{ada, from_ada, from_the_20th, monthly, passes, used};
use crate::support::{Seen, Site, api};

on_each_store!(
    a_stream_that_is_cut_off_pays_for_what_it_sent,
    only_the_last_word_on_a_receipt_counts,
    a_drop_after_the_periods_end_refunds_nothing_to_the_next,
    a_hook_hears_of_a_drop,
);

async fn a_stream_that_is_cut_off_pays_for_what_it_sent(site: Site) {
    for (reserved, sent) in [(1_000, 3), (1, 499)] {
        let limiter = site.limiter(api(monthly().cost(reserved)));
        let handler = async |receipts: Receipts| {
            let mut receipt = receipts.take("api").unwrap();
            Body::from_stream(stream::iter(1..).map(move |tokens| {
                receipt.settle_on_drop(tokens);
                Ok::<_, Infallible>("token")
            }))
        };
        let app =
            Router::new().route("/", get(handler)).layer(RateLimitLayer::new(limiter.clone()));
        let response =
            app.oneshot(from_ada("/", "pro").body(Body::empty()).unwrap()).await.unwrap();
        assert_eq!(response.into_body().into_data_stream().take(sent).count().await, sent);
        assert_eq!(used(ada(&limiter, "pro")).await, sent as u64);
    }
}

async fn only_the_last_word_on_a_receipt_counts(site: Site) {
    let limiter = site.limiter(api(monthly()));
    let reserve = async || ada(&limiter, "pro").cost(100).reserve().await.unwrap();
    drop(reserve().await);
    assert_eq!(used(ada(&limiter, "pro")).await, 100);

    let mut receipt = reserve().await;
    receipt.settle_on_drop(7);
    assert_eq!(used(ada(&limiter, "pro")).await, 200);
    receipt.settle(20).await.unwrap();
    assert_eq!(used(ada(&limiter, "pro")).await, 120);

    let mut receipt = reserve().await;
    receipt.settle_on_drop(7);
    receipt.settle(100).await.unwrap();
    assert_eq!(used(ada(&limiter, "pro")).await, 220);
}

async fn a_drop_after_the_periods_end_refunds_nothing_to_the_next(site: Site) {
    for (actual, in_next_period) in [(3, 50), (130, 80)] {
        let limiter = site.limiter(api(monthly()));
        let query = || ada(&limiter, from_the_20th("pro"));
        site.on("2027-02-19 23:59:00");
        let mut receipt = query().cost(100).reserve().await.unwrap();
        receipt.settle_on_drop(actual);
        site.on("2027-02-20 00:01:00");
        assert!(passes(query(), 50).await);
        drop(receipt);
        assert_eq!(used(query()).await, in_next_period);
    }
}

async fn a_hook_hears_of_a_drop(site: Site) {
    let (limiter, heard) = (site.limiter(api(monthly())), Seen::default());
    let record = heard.clone();
    limiter.observe(move |it| {
        record.lock().unwrap().push((it.kind(), it.cost(), it.decision().used()))
    });
    let mut receipt = ada(&limiter, "pro").cost(1).reserve().await.unwrap();
    receipt.settle_on_drop(850);
    drop(receipt);
    assert!(passes(ada(&limiter, "pro"), 2).await);
    let [_, dropped, next] = heard.lock().unwrap()[..] else { panic!("not three events") };
    assert_eq!(dropped, (EventKind::Settled { charged: 1 }, 850, 850));
    assert_eq!(next, (EventKind::Allowed, 2, 852));
}
