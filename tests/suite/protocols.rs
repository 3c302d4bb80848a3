//! Real clients over real sockets.

mod json_rpc;

use std::{net::SocketAddr, sync::Arc};

use axum::{Router, routing::get};
use futures_util::future::join_all;
use http::Request;
use hyper::body::Incoming;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tidegate::{RateLimitLayer, Rule};
use tonic::transport::{Channel, Server, server::TcpIncoming};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower::{Layer, ServiceExt};

use crate::support::{Site, api, behind, http_client, recorded, serve};

on_each_store!(tonics_successes_are_refunded_and_its_failures_are_not, http_and_grpc_share_a_limit,);

/// A client of tonic's health service, which runs behind `layer`.
fn health_behind(layer: RateLimitLayer) -> HealthClient<Channel> {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let channel = Channel::from_shared(format!("http://{}", incoming.local_addr().unwrap()))
        .unwrap()
        .connect_lazy();
    let (_reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(Server::builder().layer(layer).serve_with_incoming(health, incoming));
    HealthClient::new(channel)
}

async fn tonics_successes_are_refunded_and_its_failures_are_not(site: Site) {
    let limiter = site.limiter(api(Rule::new(1, "1m").refund_status("2xx")));
    let mut client = health_behind(RateLimitLayer::new(limiter));
    for _ in 0..5 {
        client.check(HealthCheckRequest::default()).await.unwrap();
    }
    for code in [tonic::Code::NotFound, tonic::Code::ResourceExhausted] {
        let unknown = HealthCheckRequest { service: "unknown".into() };
        assert_eq!(client.check(unknown).await.unwrap_err().code(), code);
    }
}

async fn http_and_grpc_share_a_limit(site: Site) {
    let layer = RateLimitLayer::new(site.limiter(api(Rule::new(3, "1m").message("Größe zählt"))));
    let url = serve(behind(layer.clone())).await;
    let mut client = health_behind(layer.clone());

    for _ in 0..2 {
        assert_eq!(http_client().get(&url).send().await.unwrap().status(), 200);
    }
    client.check(HealthCheckRequest::default()).await.unwrap();
    let from_layer = client.check(HealthCheckRequest::default()).await.unwrap_err();
    let from_handler =
        layer.limiter().limit("api", std::net::Ipv4Addr::LOCALHOST).await.unwrap_err().into();
    for status in [from_layer, from_handler] {
        assert_eq!(
            (status.code(), status.message()),
            (tonic::Code::ResourceExhausted, "Größe zählt")
        );
        assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "60000");
    }
}

#[tokio::test]
async fn one_layer_over_two_routes_and_a_hundred_connections_is_one_limit() {
    let layer = RateLimitLayer::new(api(Rule::new(5, "1m")).build().unwrap());
    let url = serve(Router::new().route("/0", get("ok")).route("/1", get("ok")).layer(layer)).await;
    let client = reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).build().unwrap();
    let replies =
        join_all((0..100).map(|turn| client.get(format!("{url}/{}", turn % 2)).send())).await;
    assert_eq!(replies.iter().filter(|reply| reply.as_ref().unwrap().status() == 200).count(), 5);
}

#[tokio::test]
async fn a_plain_hyper_service_is_limited_and_keeps_its_error_type() {
    let echo = tower::service_fn(async |request: Request<Incoming>| {
        Ok::<_, std::io::Error>(http::Response::new(request.into_body()))
    });
    let service = RateLimitLayer::new(api(Rule::new(1, "1m")).build().unwrap())
        .layer(echo)
        .map_err(|error: std::io::Error| error);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let (stream, peer) = listener.accept().await.unwrap();
        let service = service.map_request(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert::<SocketAddr>(peer);
            request
        });
        hyper::server::conn::http1::Builder::new()
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service))
            .await
    });
    let client = http_client();
    assert_eq!(client.post(&url).body("echo").send().await.unwrap().text().await.unwrap(), "echo");
    let refused = client.get(&url).send().await.unwrap();
    assert_eq!((refused.status().as_u16(), refused.content_length()), (429, Some(58)));
}

#[tokio::test]
#[ignore = "needs curl: run tests/run.sh"]
async fn curl_succeeds_after_exactly_one_wait() {
    let (app, seen) =
        recorded(behind(RateLimitLayer::new(api(Rule::new(1, "2500ms")).build().unwrap())));
    let url = serve(app).await;
    let mut curl = tokio::process::Command::new("curl");
    assert!(
        curl.args(["-sf", "--noproxy", "*", "--retry", "5", &url, &url])
            .output()
            .await
            .unwrap()
            .status
            .success()
    );
    assert_eq!(*seen.lock().unwrap(), [200, 429, 200]);
}

#[tokio::test]
#[ignore = "needs openssl: run tests/run.sh"]
async fn tonic_behind_a_tls_acceptor_of_its_own_has_a_peer() {
    use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

    let certificates = crate::tls::Certificates::new();
    let read = |file| CertificateDer::from_pem_file(certificates.path(file)).unwrap();
    let key = PrivateKeyDer::from_pem_file(certificates.path("localhost.key")).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let server = rustls::ServerConfig::builder_with_provider(provider.clone());
    let server = server.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let server = server.with_single_cert(vec![read("localhost.pem")], key).unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(server));
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = incoming.local_addr().unwrap();
    let incoming = futures_util::TryStreamExt::and_then(incoming, move |tcp| acceptor.accept(tcp));
    let layer = RateLimitLayer::new(api(Rule::new(1, "1m")).build().unwrap());
    let (_reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(Server::builder().layer(layer).serve_with_incoming(health, incoming));

    let mut roots = rustls::RootCertStore::empty();
    roots.add(read("ca.pem")).unwrap();
    let client = rustls::ClientConfig::builder_with_provider(provider);
    let client = client
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let connector = tokio_rustls::TlsConnector::from(Arc::new(client));
    let connect = tower::service_fn(move |_| {
        let connector = connector.clone();
        async move {
            let tcp = tokio::net::TcpStream::connect(address).await?;
            connector.connect("localhost".try_into().unwrap(), tcp).await.map(TokioIo::new)
        }
    });
    let channel = Channel::from_static("http://localhost").connect_with_connector_lazy(connect);
    let mut client = HealthClient::new(channel);
    client.check(HealthCheckRequest::default()).await.unwrap();
    let refused = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(refused.code(), tonic::Code::ResourceExhausted);
}
