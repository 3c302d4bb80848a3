//! The body of a response that may be the layer's own.

use std::{
    fmt,
    pin::Pin,
    sync::{Mutex, PoisonError},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http_body::{Body, Frame, SizeHint};
use tidegate_core::BoxFuture;

use super::finish::{LateRefund, refund};
use crate::limiter::Permit;

pin_project_lite::pin_project! {
    /// The body of a [`RateLimit`](crate::RateLimit) response: the inner service's, or a refusal's.
    pub struct ResponseBody<B> {
        #[pin]
        inner: Option<B>,
        own: Option<Own>,
        // Last, so that it outlasts the inner body.
        permit: Permit,
    }
}

/// What the layer has yet to send or do.
enum Own {
    Refusal(Bytes),
    LateRefund(Box<LateRefund>),
    /// Makes that refund, and then gives the frame that earned it. The mutex keeps the body `Sync`.
    Refunding(Mutex<BoxFuture<'static, Frame<Bytes>>>),
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(super) fn passed(inner: B, permit: Permit, late: Option<LateRefund>) -> Self {
        Self { inner: Some(inner), own: late.map(|late| Own::LateRefund(late.into())), permit }
    }

    pub(super) fn refusal(refusal: Bytes) -> Self {
        let own = (!refusal.is_empty()).then_some(Own::Refusal(refusal));
        Self { inner: None, own, permit: Permit::default() }
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::refusal(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> ResponseBody<B> {
    #[inline]
    fn poll_inner(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let mut this = self.project();
        let Some(mut inner) = this.inner.as_mut().as_pin_mut() else { return Poll::Ready(None) };
        if this.permit.is_empty() {
            return inner.poll_frame(context);
        }
        let frame = ready!(inner.as_mut().poll_frame(context));
        // Before the client has the last frame, so that its next request finds the permit.
        // The inner body goes first, with whatever the permit stood for.
        if frame.as_ref().is_none_or(|frame| frame.is_ok() && inner.is_end_stream()) {
            this.inner.set(None);
            *this.permit = Permit::default();
        }
        Poll::Ready(frame)
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let frame = match self.as_mut().project().own {
            None => return self.poll_inner(context),
            Some(Own::Refusal(refusal)) => Frame::data(std::mem::take(refusal)),
            Some(Own::Refunding(refunding)) => {
                ready!(
                    refunding.get_mut().unwrap_or_else(PoisonError::into_inner).poll_unpin(context)
                )
            }
            Some(Own::LateRefund(_)) => {
                let Some(frame) = ready!(self.as_mut().poll_inner(context)?) else {
                    return Poll::Ready(None);
                };
                let own = self.as_mut().project().own;
                let Some(Own::LateRefund(late)) = own else { unreachable!("it was just seen") };
                match late.ending.read(&frame) {
                    None => return Poll::Ready(Some(Ok(frame))),
                    Some(false) => frame,
                    Some(true) => {
                        let refunded = refund(std::mem::take(&mut late.receipts)).map(|_| frame);
                        *own = Some(Own::Refunding(Mutex::new(Box::pin(refunded))));
                        return self.poll_frame(context);
                    }
                }
            }
        };
        *self.project().own = None;
        Poll::Ready(Some(Ok(frame)))
    }

    fn is_end_stream(&self) -> bool {
        let has_frame = matches!(self.own, Some(Own::Refusal(_) | Own::Refunding(_)));
        !has_frame && self.inner.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        match &self.own {
            Some(Own::Refusal(refusal)) => SizeHint::with_exact(refusal.len() as u64),
            Some(Own::Refunding(_)) => SizeHint::default(),
            _ => self.inner.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint),
        }
    }
}

impl<B: fmt::Debug> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").field("inner", &self.inner).finish_non_exhaustive()
    }
}
