//! The HTTP client on WebAssembly: the platform's `fetch`, one for each call.
//!
//! Nothing is batched, because a Worker may not do one request's I/O for another.

use std::{sync::Arc, time::Duration};

use js_sys::Promise;
use send_wrapper::SendWrapper;
use tidegate_core::{Readings, StoreError, StoreErrorKind};
use tidegate_lua::Job;
use tidegate_store::Call;
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;
use web_sys::{AbortSignal, Headers, RequestInit, RequestRedirect, Response};

use crate::{endpoint::Endpoint, rest::Database};

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(catch)]
    fn fetch(url: &str, init: &RequestInit) -> Result<Promise, JsValue>;
}

#[derive(Clone)]
pub(crate) struct Client(Arc<Database>);

impl Client {
    pub(crate) fn new(endpoint: Endpoint) -> Result<Self, StoreError> {
        Ok(Self(Arc::new(Database::new(endpoint))))
    }

    pub(crate) async fn run(&self, job: Job, call: &Call) -> Result<Readings, StoreError> {
        let post = |body: String| {
            SendWrapper::new(async move {
                self.post(&body, call.deadline).await.map_err(|error| {
                    let cause =
                        error.dyn_ref::<js_sys::Error>().map(|error| String::from(error.message()));
                    let (kind, cause) = (StoreErrorKind::Unavailable, cause.unwrap_or_default());
                    // `fetch` does not say whether the request had left.
                    self.0.endpoint.error(kind, "the request failed", &cause).unanswered()
                })
            })
        };
        self.0.evaluate(&mut [job], post).await?.remove(0)
    }

    async fn post(&self, body: &str, deadline: Duration) -> Result<(u16, String), JsValue> {
        let headers = Headers::new()?;
        headers.set("authorization", &self.0.endpoint.authorization())?;
        headers.set("content-type", "application/json")?;
        let init = RequestInit::new();
        init.set_method("POST");
        init.set_headers(&headers);
        init.set_body(&body.into());
        init.set_redirect(RequestRedirect::Manual);
        let millis = deadline.as_millis().try_into().unwrap_or(u32::MAX);
        init.set_signal(Some(&AbortSignal::timeout_with_u32(millis)));
        let response: Response =
            JsFuture::from(fetch(&self.0.endpoint.url, &init)?).await?.unchecked_into();
        let text = JsFuture::from(response.text()?).await?;
        Ok((response.status(), text.as_string().unwrap_or_default()))
    }
}
