//! Reading the rest of a refused request.
//!
//! A server that closes an HTTP/1 connection with unread data in it resets the connection, and the
//! reset overtakes the response: the client sees a broken pipe, and a proxy answers 502.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use bytes::{Buf, Bytes};
use http::{
    HeaderValue, Response, Version,
    header::{CONNECTION, EXPECT},
    request::Parts,
};
use http_body::Body;

use crate::runtime;

const MOST_BYTES: usize = 32 << 20;
const LONGEST: Duration = Duration::from_secs(10);
/// What the smallest frame counts as, so that tiny ones cannot multiply the work.
const LEAST_FRAME: usize = 256;

/// A response extension. The server drops it once the response's head is written, and from then on
/// reading the request's body no longer sends `100 Continue`.
struct DiscardOnDrop<B: Body + Send + 'static>(Mutex<Option<B>>);

/// Has the `body` of `request` read and dropped after `response`. HTTP/2 and later can end one stream
/// without a reset of the connection.
pub(super) fn discard_later<B: Body + Send + 'static>(
    body: B,
    request: &Parts,
    response: &mut Response<Bytes>,
) {
    if !runtime::CAN_SPAWN || request.version >= Version::HTTP_2 || body.is_end_stream() {
        return;
    }
    // Such a client may skip its body, and its next request would then be read as that body.
    if request.headers.contains_key(EXPECT) {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response.extensions_mut().insert(Arc::new(DiscardOnDrop(Mutex::new(Some(body)))));
}

impl<B: Body + Send + 'static> Drop for DiscardOnDrop<B> {
    fn drop(&mut self) {
        if let Some(body) = self.0.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            runtime::spawn(async { _ = runtime::within(LONGEST, discard(body)).await });
        }
    }
}

async fn discard(body: impl Body) {
    let (mut body, mut read) = (pin!(body), 0);
    while read < MOST_BYTES
        && let Some(Ok(frame)) = poll_fn(|task| body.as_mut().poll_frame(task)).await
    {
        read += frame.data_ref().map_or(0, Buf::remaining).max(LEAST_FRAME);
    }
}
