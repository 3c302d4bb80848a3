//! The body of a response that may be the layer's own.

use std::{
    fmt,
    pin::Pin,
    sync::{Mutex, PoisonError},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::join};
use http_body::{Body, Frame, SizeHint};
use tidegate_core::BoxFuture;

use super::finish::{LateRefund, refund};
use crate::limiter::Permit;

pin_project_lite::pin_project! {
    /// The body of a [`RateLimit`](crate::RateLimit) response: the inner service's, or a refusal's.
    pub struct ResponseBody<B> {
        #[pin]
        inner: Option<B>,
        // Last, so that a permit outlasts the inner body. Boxed, since most responses have none.
        extra: Option<Box<Extra>>,
    }
}

/// What the layer has yet to send or do.
#[derive(Default)]
pub(super) struct Extra {
    permit: Permit,
    late_refund: Option<LateRefund>,
    refusal: Option<Bytes>,
    /// Makes the late refund and the release, and then gives the frame that waited for them. The mutex
    /// keeps the body `Sync`.
    ending: Option<Mutex<BoxFuture<'static, Option<Frame<Bytes>>>>>,
}

impl Extra {
    #[inline]
    pub(super) fn of(permit: Permit, late_refund: Option<LateRefund>) -> Option<Box<Self>> {
        (!permit.is_empty() || late_refund.is_some())
            .then(|| Box::new(Self { permit, late_refund, ..Self::default() }))
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(super) fn passed(inner: B, extra: Option<Box<Extra>>) -> Self {
        Self { inner: Some(inner), extra }
    }

    pub(super) fn refusal(refusal: Bytes) -> Self {
        let refusal = Some(refusal).filter(|refusal| !refusal.is_empty());
        Self { inner: None, extra: Some(Box::new(Extra { refusal, ..Extra::default() })) }
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::refusal(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let mut this = self.project();
        let Some(extra) = this.extra else {
            return this.inner.as_pin_mut().map_or(Poll::Ready(None), |it| it.poll_frame(context));
        };
        if let Some(mut inner) = this.inner.as_mut().as_pin_mut().filter(|_| extra.ending.is_none())
        {
            let frame = ready!(inner.as_mut().poll_frame(context)?);
            // Before the client has the last frame, so that its next request finds the permit.
            // The inner body goes first, with whatever the permit stood for.
            let mut permit = Permit::default();
            if frame.is_none() || inner.is_end_stream() {
                this.inner.set(None);
                permit = std::mem::take(&mut extra.permit);
            }
            let has_succeeded = extra.late_refund.as_mut().zip(frame.as_ref());
            let has_succeeded = has_succeeded.and_then(|(late, frame)| late.ending.read(frame));
            let late = extra.late_refund.take_if(|_| has_succeeded.is_some());
            let receipts = late.filter(|_| has_succeeded == Some(true)).map(|late| late.receipts);
            if receipts.is_none() && !permit.is_leased() {
                return Poll::Ready(frame.map(Ok));
            }
            let ending = join(refund(receipts.unwrap_or_default()), permit.release());
            extra.ending = Some(Mutex::new(Box::pin(ending.map(|_| frame))));
        }
        let Some(ending) = &mut extra.ending else {
            return Poll::Ready(extra.refusal.take().map(|refusal| Ok(Frame::data(refusal))));
        };
        let frame =
            ready!(ending.get_mut().unwrap_or_else(PoisonError::into_inner).poll_unpin(context));
        extra.ending = None;
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        let goes_on =
            |it: &Extra| it.refusal.is_some() || it.ending.is_some() || it.permit.is_leased();
        !self.extra.as_deref().is_some_and(goes_on)
            && self.inner.as_ref().is_none_or(Body::is_end_stream)
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match self.extra.as_deref() {
            Some(Extra { refusal: Some(refusal), .. }) => {
                SizeHint::with_exact(refusal.len() as u64)
            }
            Some(Extra { ending: Some(_), .. }) => SizeHint::default(),
            extra => match self.inner.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint) {
                // A server never polls a body that it knows to be empty.
                size if size.upper() == Some(0)
                    && extra.is_some_and(|it| it.permit.is_leased()) =>
                {
                    SizeHint::default()
                }
                size => size,
            },
        }
    }
}

impl<B: fmt::Debug> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").field("inner", &self.inner).finish_non_exhaustive()
    }
}
