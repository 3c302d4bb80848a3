//! The life of one request in the layer.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context as TaskContext, Poll, ready},
};

use futures_util::FutureExt;
use http::{Request, Response, request::Parts};
use pin_project_lite::pin_project;
use tidegate_core::BoxFuture;
use tower_service::Service;

use super::{
    Caller, ResponseBody,
    context::Context,
    draft::{Draft, Lookup},
    gate::Gate,
    report::{mark_reported, refund, refund_locally},
};
use crate::{Error, Receipt};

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
            admitted: BoxFuture<'static, (Result<(), Error>, Arc<Context>)>,
            held: Option<Box<(S, Parts, In)>>,
        },
        Refused { error: Option<Error>, is_nested: bool },
        Running {
            #[pin]
            response: S::Future,
            context: Arc<Context>,
        },
        Refunding {
            refunded: BoxFuture<'static, Vec<Receipt>>,
            response: Option<Box<S::Response>>,
            context: Arc<Context>,
        },
    }
}

impl<S: Service<Request<In>>, In> ResponseFuture<S, In> {
    #[inline]
    pub(super) fn start(gate: &Arc<Gate>, service: &mut S, request: Request<In>) -> Self
    where
        S: Clone,
    {
        let (head, body) = request.into_parts();
        let mut context = Context::new(gate, &head);
        let mut draft = Draft::new(gate, &mut context, &head);
        let (drafted, lookups) = (draft.add_matching(), draft.lookups);
        if drafted.is_ok() && !(lookups.is_empty() && context.is_local()) {
            // The service that was polled ready goes with the request.
            let ready = std::mem::replace(service, service.clone());
            return Self::deciding(context, lookups, Box::new((ready, head, body)));
        }
        match drafted.and_then(|()| context.admit_now()) {
            Ok(()) => Self::running(Arc::new(context), service, head, body),
            Err(error) => Self::refused(error, &context, &head),
        }
    }

    fn deciding(mut context: Context, lookups: Vec<Lookup>, held: Box<(S, Parts, In)>) -> Self {
        let admitted = Box::pin(async move { (context.admit(lookups).await, Arc::new(context)) });
        Self { state: State::Deciding { admitted, held: Some(held) } }
    }

    fn refused(error: Error, context: &Context, request: &Parts) -> Self {
        context.undo_outer_charges();
        let error = Some(error.for_caller(Caller::of(request)));
        Self { state: State::Refused { error, is_nested: context.outer.is_some() } }
    }

    #[inline(always)]
    fn running(context: Arc<Context>, service: &mut S, mut head: Parts, body: In) -> Self {
        head.extensions.insert(context.clone());
        Self {
            state: State::Running {
                response: service.call(Request::from_parts(head, body)),
                context,
            },
        }
    }
}

impl<S, In, Out> Future for ResponseFuture<S, In>
where
    S: Service<Request<In>, Response = Response<Out>>,
{
    type Output = Result<Response<ResponseBody<Out>>, S::Error>;

    fn poll(mut self: Pin<&mut Self>, task: &mut TaskContext<'_>) -> Poll<Self::Output> {
        const ENDED: &str = "a future is not polled after it has ended";
        loop {
            let next = match self.as_mut().project().state.project() {
                StateProjection::Running { response, context } => {
                    let mut response = ready!(response.poll(task))?;
                    let mut receipts = Vec::new();
                    if context.may_refund() {
                        let (head, body) = response.into_parts();
                        receipts = context.earned_refunds(&head);
                        response = Response::from_parts(head, body);
                    }
                    if receipts.is_empty() || refund_locally(&mut receipts) {
                        context.report(&receipts, &mut response);
                        return Poll::Ready(Ok(response.map(ResponseBody::passed)));
                    }
                    let (refunded, response) =
                        (Box::pin(refund(receipts)), Some(Box::new(response)));
                    Self {
                        state: State::Refunding { refunded, response, context: context.clone() },
                    }
                }
                StateProjection::Refused { error, is_nested } => {
                    let error = error.take().expect(ENDED);
                    let mut response = error.to_response().map(ResponseBody::refusal);
                    if *is_nested {
                        mark_reported(error.0.decision, true, response.extensions_mut());
                    }
                    return Poll::Ready(Ok(response));
                }
                StateProjection::Deciding { admitted, held } => {
                    let (admitted, context) = ready!(admitted.poll_unpin(task));
                    let (mut service, head, body) = *held.take().expect(ENDED);
                    match admitted {
                        Ok(()) => Self::running(context, &mut service, head, body),
                        Err(error) => Self::refused(error, &context, &head),
                    }
                }
                StateProjection::Refunding { refunded, response, context } => {
                    let receipts = ready!(refunded.poll_unpin(task));
                    let mut response = *response.take().expect(ENDED);
                    context.report(&receipts, &mut response);
                    return Poll::Ready(Ok(response.map(ResponseBody::passed)));
                }
            };
            self.set(next);
        }
    }
}

impl<S: Service<Request<In>>, In> fmt::Debug for ResponseFuture<S, In> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
