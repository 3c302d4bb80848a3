//! The life of one request in the layer.

use std::{
    fmt,
    hint::cold_path,
    pin::Pin,
    sync::Arc,
    task::{Context as TaskContext, Poll, ready},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response, request::Parts};
use http_body::Body;
use pin_project_lite::pin_project;
use tidegate_core::BoxFuture;
use tower_service::Service;

use super::{
    admit::{Admitting, Progress, admit_later, admit_now},
    body::ResponseBody,
    context::{Context, LayerConfig},
    discard::discard_later,
    finish::{
        LateRefund, add_headers, earned_refunds, finish_refusal, may_refund, refund, refund_locally,
    },
};
use crate::limiter::{Error, Permit, Receipt};
use crate::request::Caller;

/// The inner service's response, and what its body is to take over.
type Answered<R> = (R, Permit, Option<Box<LateRefund>>);

pin_project! {
    /// The future of a [`RateLimit`](crate::RateLimit) service.
    pub struct ResponseFuture<S, In> where S: Service<Request<In>> {
        #[pin]
        state: State<S, In>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<S, In> where S: Service<Request<In>> {
        Deciding {
            admitted: Admitting,
            held: Option<Box<(S, In)>>,
        },
        Refused { response: Option<Response<Bytes>> },
        Running {
            #[pin]
            response: S::Future,
            context: Arc<Context>,
            permit: Permit,
        },
        Refunding {
            refunded: BoxFuture<'static, Vec<Receipt>>,
            response: Option<Box<Answered<S::Response>>>,
            context: Arc<Context>,
        },
    }
}

impl<S: Service<Request<In>>, In: Body + Send + 'static> ResponseFuture<S, In> {
    #[inline]
    pub(super) fn start(layer: &LayerConfig, service: &mut S, request: Request<In>) -> Self
    where
        S: Clone,
    {
        let (mut head, body) = request.into_parts();
        match admit_now(layer, &mut head) {
            (context, Progress::Admitted(permit)) => {
                Self::running(context, permit, service, head, body)
            }
            (context, Progress::Refused(error)) => {
                cold_path();
                // Gives back what `poll_ready` reserved, such as a concurrency limit's permit.
                *service = service.clone();
                Self::refused(error, &context, &head, body)
            }
            (context, Progress::Undecided(lookups)) => {
                cold_path();
                // The service that was polled ready goes with the request.
                let held = Some(Box::new((std::mem::replace(service, service.clone()), body)));
                Self {
                    state: State::Deciding { admitted: admit_later(context, head, lookups), held },
                }
            }
        }
    }

    #[inline(never)]
    fn refused(error: Error, context: &Context, request: &Parts, body: In) -> Self {
        context.diagnose_refusal(request);
        // One limiter's rules pass or fail together, even from different layers.
        context.same_limiter().for_each(|outer| outer.ledger().is_undone = true);
        let mut response = error.respond(&Caller::of(request));
        if let Some(decision) = error.0.decision {
            finish_refusal(context, decision, &mut response);
        }
        discard_later(body, request.version, response.extensions_mut());
        Self { state: State::Refused { response: Some(response) } }
    }

    #[inline(always)]
    fn running(
        context: Arc<Context>,
        permit: Permit,
        service: &mut S,
        mut head: Parts,
        body: In,
    ) -> Self {
        head.extensions.insert(context.clone());
        Self {
            state: State::Running {
                response: service.call(Request::from_parts(head, body)),
                context,
                permit,
            },
        }
    }
}

impl<S, In, Out> Future for ResponseFuture<S, In>
where
    S: Service<Request<In>, Response = Response<Out>>,
    In: Body + Send + 'static,
{
    type Output = Result<Response<ResponseBody<Out>>, S::Error>;

    fn poll(mut self: Pin<&mut Self>, task: &mut TaskContext<'_>) -> Poll<Self::Output> {
        const ENDED: &str = "a future is not polled after it has ended";
        loop {
            let next = match self.as_mut().project().state.project() {
                StateProjection::Running { response, context, permit } => {
                    let response = ready!(response.poll(task));
                    let (permit, http) = (std::mem::take(permit), context.rules());
                    let mut response = response?;
                    if !may_refund(context, http) {
                        add_headers(context, &http.style, &[], &[], &mut response);
                        return Poll::Ready(Ok(
                            response.map(|body| ResponseBody::passed(body, permit, None))
                        ));
                    }
                    cold_path();
                    let (head, body) = response.into_parts();
                    let (mut receipts, late) = earned_refunds(context, &head);
                    let permit = permit.and(std::mem::take(&mut context.ledger().permit));
                    let response = (Response::from_parts(head, body), permit, late);
                    if refund_locally(&mut receipts) {
                        return Poll::Ready(Ok(after_refunds(context, &receipts, response)));
                    }
                    let (refunded, response) =
                        (Box::pin(refund(receipts)), Some(Box::new(response)));
                    Self {
                        state: State::Refunding { refunded, response, context: context.clone() },
                    }
                }
                StateProjection::Refused { response } => {
                    return Poll::Ready(Ok(response
                        .take()
                        .expect(ENDED)
                        .map(ResponseBody::refusal)));
                }
                StateProjection::Deciding { admitted, held } => {
                    let (admitted, context, head) = ready!(admitted.poll_unpin(task));
                    let (mut service, body) = *held.take().expect(ENDED);
                    match admitted {
                        Ok(permit) => Self::running(context, permit, &mut service, head, body),
                        Err(error) => Self::refused(error, &context, &head, body),
                    }
                }
                StateProjection::Refunding { refunded, response, context } => {
                    let receipts = ready!(refunded.poll_unpin(task));
                    return Poll::Ready(Ok(after_refunds(
                        context,
                        &receipts,
                        *response.take().expect(ENDED),
                    )));
                }
            };
            self.set(next);
        }
    }
}

#[inline(never)]
fn after_refunds<B>(
    context: &Context,
    refunded: &[Receipt],
    (mut response, permit, late): Answered<Response<B>>,
) -> Response<ResponseBody<B>> {
    add_headers(
        context,
        &context.rules().style,
        &context.ledger().guarded,
        refunded,
        &mut response,
    );
    response.map(|body| ResponseBody::passed(body, permit, late))
}

impl<S: Service<Request<In>>, In> fmt::Debug for ResponseFuture<S, In> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
