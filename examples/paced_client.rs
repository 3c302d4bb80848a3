//! A `reqwest` client that stays within a server's limit, knowing only what its headers say.
//!
//! Start the demo with `cargo run --release -p demo`, then run
//! `cargo run -p examples --example paced_client`. Ten donations pass at once, and the last two
//! wait a minute instead of getting a 429.

use std::time::Instant;

use tidegate::pacing::PacingLayer;
use tokio::task::JoinSet;
use tower::{BoxError, Layer, ServiceExt, service_fn};

/// Use it in place of `request.send()`. It waits for its turn, and sends again after a 429.
///
/// The layer reads `http`'s types, so reqwest's own request and response travel through it as
/// bodies, and keep their timeout and URL. A streamed body cannot be copied, and is sent once.
async fn send_paced(
    pacing: &PacingLayer,
    request: reqwest::RequestBuilder,
) -> Result<reqwest::Response, BoxError> {
    let (client, request) = request.build_split();
    let request = request?;
    let mut head = http::Request::builder().method(request.method()).uri(request.url().as_str());
    for (name, value) in request.headers() {
        head = head.header(name, value);
    }

    let send = service_fn(move |request: http::Request<reqwest::Request>| {
        let sending = client.execute(request.into_body());
        async move {
            let response = sending.await?;
            let (mut head, ()) = http::Response::new(()).into_parts();
            (head.status, head.headers) = (response.status(), response.headers().clone());
            Ok::<_, reqwest::Error>(http::Response::from_parts(head, response))
        }
    });
    let paced = pacing.clone().replay_with(reqwest::Request::try_clone).layer(send);
    Ok(paced.oneshot(head.body(request)?).await?.into_body())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::args().nth(1).unwrap_or("http://127.0.0.1:3000/donations".into());
    let client = reqwest::Client::new();
    // Make one and clone it: the clones share the pace.
    let pacing = PacingLayer::new();

    let started = Instant::now();
    let mut donations = JoinSet::new();
    for _ in 0..12 {
        let (pacing, request) = (pacing.clone(), client.post(&url));
        donations.spawn(async move { send_paced(&pacing, request).await });
    }
    while let Some(response) = donations.join_next().await {
        println!("{:5.1} s  {}", started.elapsed().as_secs_f64(), response??.status());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use axum::{Router, middleware::map_response, response::Response, routing::post};
    use tidegate::{KeyBy, RateLimitLayer, Rule, Rules};

    use super::*;

    /// A server that echoes bodies behind `rule`: its URL, and each status that it has sent.
    async fn serve(rule: Rule) -> (String, Arc<Mutex<Vec<u16>>>) {
        let rules = Rules::builder().rule("api", rule.key(KeyBy::global())).build().unwrap();
        let statuses = Arc::new(Mutex::new(Vec::new()));
        let log = statuses.clone();
        let app = Router::new()
            .route("/echo", post(async |body: String| body))
            .layer(RateLimitLayer::new(rules))
            .layer(map_response(move |response: Response| {
                log.lock().unwrap().push(response.status().as_u16());
                async { response }
            }));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/echo", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, app).into_future());
        (url, statuses)
    }

    fn client() -> reqwest::Client {
        reqwest::Client::builder().no_proxy().build().unwrap()
    }

    #[tokio::test]
    async fn tasks_share_the_pace_and_meet_no_429() {
        let (url, statuses) = serve(Rule::new(4, "1s")).await;
        let (client, pacing, mut tasks) = (client(), PacingLayer::new(), JoinSet::new());
        for _ in 0..12 {
            let (pacing, request) = (pacing.clone(), client.post(&url));
            tasks.spawn(async move { send_paced(&pacing, request).await.unwrap() });
        }
        tasks.join_all().await;
        assert_eq!(*statuses.lock().unwrap(), [200; 12]);
    }

    #[tokio::test]
    async fn a_429_is_sent_again_with_its_body() {
        let (url, statuses) = serve(Rule::gcra(1, "3s")).await;
        let client = client();
        client.post(&url).send().await.unwrap(); // spends the quota, unknown to the layer
        let request = client.post(&url).body("Hello");
        let response = send_paced(&PacingLayer::new(), request).await.unwrap();
        assert_eq!(response.url().as_str(), url);
        assert_eq!(response.text().await.unwrap(), "Hello");
        assert_eq!(*statuses.lock().unwrap(), [200, 429, 200]);
    }

    #[tokio::test]
    async fn a_streamed_body_is_sent_once() {
        let (url, statuses) = serve(Rule::gcra(1, "1m")).await;
        let client = client();
        client.post(&url).send().await.unwrap();
        let request = client.post(&url).body(reqwest::Body::wrap(String::from("Hello")));
        assert_eq!(send_paced(&PacingLayer::new(), request).await.unwrap().status(), 429);
        assert_eq!(*statuses.lock().unwrap(), [200, 429]);
    }
}
