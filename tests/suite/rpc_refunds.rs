//! Refunds by status for RPCs, which are HTTP 200s whether or not they succeed.

use std::convert::Infallible;

use axum::{
    Router,
    body::{Body, Bytes},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use futures_util::stream;
use http::HeaderMap;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use tidegate::{Limiter, RateLimitLayer, Rule};
use tower::ServiceExt;

use crate::support::{CLIENT, Site, api, http_client, request, serve, statuses};

on_each_store!(only_a_call_that_ends_in_success_is_refunded,);

fn message(flags: u8, content: &str) -> Vec<u8> {
    [&[flags][..], &(content.len() as u32).to_be_bytes(), content.as_bytes()].concat()
}

/// A call that answers with `data` in frames of `frame_size`, and then with `status` in trailers.
#[derive(Clone, Debug)]
struct Call {
    content_type: &'static str,
    data: Vec<u8>,
    status: Option<&'static str>,
    frame_size: usize,
}

impl Call {
    fn app(self, limiter: &Limiter) -> Router {
        let respond = async move || {
            let data =
                self.data.chunks(self.frame_size).map(|it| Frame::data(Bytes::copy_from_slice(it)));
            let trailers = self.status.map(|code| {
                HeaderMap::from_iter([("grpc-status".parse().unwrap(), code.parse().unwrap())])
            });
            let frames =
                Vec::from_iter(data.chain(trailers.map(Frame::trailers)).map(Ok::<_, Infallible>));
            (
                [("content-type", self.content_type)],
                Body::new(StreamBody::new(stream::iter(frames))),
            )
        };
        Router::new().fallback(respond).layer(RateLimitLayer::new(limiter.clone()))
    }
}

/// Each call, and whether it succeeds.
fn calls(frame_size: usize) -> Vec<(Call, bool)> {
    // An ordinary message that looks like a good ending.
    let first = message(0, "\u{2}\0\0\0\u{2}{}\r\ngrpc-status: 0\r\n");
    let call = |content_type, data, status| Call { content_type, data, status, frame_size };
    let grpc = |status| call("application/grpc+proto", first.clone(), status);
    let ending = |content_type, flags, end| {
        call(content_type, [first.clone(), message(flags, end)].concat(), None)
    };
    let text = |end| {
        let data = STANDARD.encode(&first) + &STANDARD.encode(message(0x80, end));
        call("application/grpc-web-text", data.into(), None)
    };
    vec![
        (grpc(Some("0")), true),
        (grpc(Some("16")), false),
        (grpc(None), false),
        (ending("application/grpc-web+proto", 0x80, "x: y\r\ngrpc-status:0\r\n"), true),
        (ending("Application/gRPC-Web", 0x80, "Grpc-Status: 0\r\n"), true),
        (
            ending(
                "application/grpc-web",
                0x80,
                "grpc-status:10\r\ngrpc-message:grpc-status:0\r\n",
            ),
            false,
        ),
        (ending("application/grpc-web", 0x80, ""), false),
        (ending("application/grpc-web", 0x81, "grpc-status:0\r\n"), false),
        (text("grpc-status:0\r\n"), true),
        (text("grpc-status:7\r\n"), false),
        (call("application/grpc-web-text", b"not Base64".into(), None), false),
        (ending("application/connect+json", 2, r#"{"metadata":{}}"#), true),
        (ending("application/connect+json", 2, r#"{"error":{"code":"unauthenticated"}}"#), false),
        (call("application/connect+proto", vec![2, 255, 255, 255, 255, b'{', b'}'], None), false),
    ]
}

fn refunding() -> tidegate::RulesBuilder {
    api(Rule::new(1_000, "1h").refund_status("2xx"))
}

async fn used(limiter: &Limiter, client: &str) -> u32 {
    1_000
        - limiter
            .peek("api", client.parse::<std::net::IpAddr>().unwrap())
            .await
            .unwrap()
            .remaining()
}

async fn only_a_call_that_ends_in_success_is_refunded(site: Site) {
    let (limiter, mut failures) = (site.limiter(refunding()), 0);
    for (call, succeeds) in [1, 7, 1_000].into_iter().flat_map(calls) {
        let response =
            call.clone().app(&limiter).oneshot(request("/").body(Body::empty()).unwrap());
        let body = response.await.unwrap().into_body();
        assert_eq!(used(&limiter, CLIENT).await, failures + 1, "before the end of {call:?}");
        let body = body.collect().await.unwrap();
        assert_eq!(body.trailers().map(|it| it["grpc-status"].to_str().unwrap()), call.status);
        assert_eq!(body.to_bytes(), call.data);
        failures += u32::from(!succeeds);
        assert_eq!(used(&limiter, CLIENT).await, failures, "{call:?}");
    }
}

#[tokio::test]
async fn a_call_that_fails_in_its_head_keeps_its_charge() {
    let layer = RateLimitLayer::new(api(Rule::new(1, "1m").refund_status("2xx")).build().unwrap());
    let app = Router::new().fallback([("grpc-status", "16")]).layer(layer);
    assert_eq!(statuses(&app, ["/"; 2].map(request)).await, [200, 429]);
}

#[tokio::test]
async fn a_client_that_hangs_up_before_the_status_keeps_its_charge() {
    let limiter = Site::default().limiter(refunding());
    let app = calls(1_000).remove(0).0.app(&limiter);
    let mut body =
        app.oneshot(request("/").body(Body::empty()).unwrap()).await.unwrap().into_body();
    assert!(body.frame().await.unwrap().unwrap().is_data());
    drop(body);
    assert_eq!(used(&limiter, CLIENT).await, 1);
}

#[tokio::test]
async fn an_ending_in_a_body_of_known_length_reaches_the_client_whole() {
    let (limiter, data) = (Site::default().limiter(refunding()), Bytes::from(message(2, "{}")));
    let body = Full::new(data.clone());
    let respond = async move || ([("content-type", "application/connect+json")], Body::new(body));
    let url =
        serve(Router::new().fallback(respond).layer(RateLimitLayer::new(limiter.clone()))).await;
    assert_eq!(http_client().post(url).send().await.unwrap().bytes().await.unwrap(), data);
    assert_eq!(used(&limiter, "127.0.0.1").await, 0);
}
