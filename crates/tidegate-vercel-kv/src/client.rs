//! The native HTTP client: kept-alive connections behind the batching queue.

use std::{error::Error, sync::Arc, time::Duration};

use http::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use tidegate_core::{Readings, StoreError, StoreErrorKind};
use tidegate_lua::Job;
use tidegate_store::{
    Call, LATE_ANSWER_WAIT,
    batch::{Batcher, Limits, PerRuntime, Transport, in_time},
    tls,
};

use crate::{endpoint::Endpoint, rest::Database};

/// Shorter than the wait for an answer, so that a request that never left is known as such.
const TIME_TO_CONNECT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Client(Arc<PerRuntime<Result<Batcher<Http>, StoreError>>>);

struct Http {
    database: Arc<Database>,
    url: reqwest::Url,
    client: reqwest::Client,
}

impl Client {
    pub(crate) fn new(endpoint: Endpoint) -> Result<Self, StoreError> {
        let database = Arc::new(Database::new(endpoint));
        // Settings that cannot work are an error here, and not at the first call.
        Http::new(database.clone())?;
        Ok(Self(Arc::new(PerRuntime::new(move || Http::new(database.clone()).map(Batcher::new)))))
    }

    pub(crate) async fn run(&self, job: Job, call: &Call) -> Result<Readings, StoreError> {
        let batcher = self.0.get()?;
        Result::as_ref(&batcher).map_err(Clone::clone)?.run(call, job).await
    }
}

/// An error with all that lies behind it, which is where `reqwest` names the cause.
fn causes(error: &dyn Error) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

impl Http {
    fn new(database: Arc<Database>) -> Result<Self, StoreError> {
        let endpoint = &database.endpoint;
        let config = |error: &dyn Error| {
            endpoint.error(StoreErrorKind::Config, "cannot start", &causes(error))
        };
        let mut authorization =
            HeaderValue::try_from(endpoint.authorization()).map_err(|e| config(&e))?;
        authorization.set_sensitive(true);
        let json = HeaderValue::from_static("application/json");
        let url = reqwest::Url::parse(&endpoint.url).map_err(|error| config(&error))?;

        let mut builder = reqwest::Client::builder()
            .default_headers(HeaderMap::from_iter([
                (AUTHORIZATION, authorization),
                (CONTENT_TYPE, json),
            ]))
            .connect_timeout(TIME_TO_CONNECT)
            .redirect(reqwest::redirect::Policy::none());
        if url.scheme() == "http" {
            // Without TLS, a proxy from the environment would see the token.
            builder = builder.no_proxy();
        } else if cfg!(not(feature = "tls")) {
            return Err(tls::missing());
        }
        #[cfg(feature = "tls")]
        let builder = builder.tls_backend_preconfigured(
            tls::client_config()?.with_root_certificates(tls::system_roots()).with_no_client_auth(),
        );
        let client = builder.build().map_err(|error| config(&error))?;
        Ok(Self { database, url, client })
    }

    async fn post(&self, body: String, deadline: Duration) -> Result<(u16, String), StoreError> {
        let exchange = async {
            let response = self.client.post(self.url.clone()).body(body).send().await?;
            Ok((response.status().as_u16(), response.text().await?))
        };
        let failed = |error: reqwest::Error| {
            let (endpoint, kind) = (&self.database.endpoint, StoreErrorKind::Unavailable);
            let failure = endpoint.error(kind, "the request failed", &causes(&error));
            if error.is_connect() { failure } else { failure.unanswered() }.caused_by(error)
        };
        let limit = deadline.saturating_add(LATE_ANSWER_WAIT);
        in_time(limit, async { exchange.await.map_err(failed) }).await
    }
}

impl Transport for Http {
    type Job = Job;
    type Error = StoreError;

    /// Each batch is billed three fixed commands and needs a connection, so there are few of them.
    const LIMITS: Limits = Limits {
        queue: 32_768,
        batch_calls: 128,
        batch_work: Job::BATCH_WORK,
        in_flight: 4..=64,
        gap: Duration::from_millis(1),
        per_round_trip: 6,
    };

    fn work(job: &Job) -> Duration {
        job.work()
    }

    async fn send(
        &self,
        jobs: &mut [Job],
        deadline: Duration,
    ) -> Result<Vec<Result<Readings, StoreError>>, StoreError> {
        self.database.evaluate(jobs, |body| self.post(body, deadline)).await
    }
}
