//! The life of one request in the layer.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context as TaskContext, Poll, ready},
};

use futures_util::{FutureExt, future::join_all};
use http::{Extensions, HeaderMap, Request, Response, response};
use pin_project_lite::pin_project;
use tidegate_core::BoxFuture;
use tower_service::Service;

use super::{Caller, ResponseBody, Style, context::Context, gate::Draft, write_headers};
use crate::{Decision, Error, Receipt};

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
            decided: BoxFuture<'static, Result<Context, Error>>,
            held: Option<Box<(S, Request<In>)>>,
            is_nested: bool,
        },
        Refused { error: Option<Error>, is_nested: bool },
        Running {
            #[pin]
            response: S::Future,
            report: Report,
        },
        Refunding {
            refunded: BoxFuture<'static, Report>,
            response: Option<Box<S::Response>>,
        },
    }
}

/// What is left to do once the inner service has answered.
#[derive(Default)]
struct Report {
    tightest: Option<Decision>,
    /// The charges of rules that refund by response.
    receipts: Vec<Receipt>,
    /// This layer's style, if there is an outer layer, whose decisions have another.
    nested_style: Option<Arc<Style>>,
}

/// A response extension by which inner layers and handlers tell outer layers what they decided.
#[derive(Clone)]
struct Reported {
    decision: Decision,
    /// A refusal's headers must stay its own, even if it has quota left.
    is_refusal: bool,
}

pub(super) fn mark_reported(
    decision: Option<Decision>,
    is_refusal: bool,
    extensions: &mut Extensions,
) {
    if let Some(decision) = decision {
        extensions.insert(Reported { decision, is_refusal });
    }
}

impl<S: Service<Request<In>>, In> ResponseFuture<S, In> {
    pub(super) fn deciding(draft: Draft, service: S, request: Request<In>) -> Self {
        let (is_nested, held) = (draft.context.outer.is_some(), Some(Box::new((service, request))));
        Self { state: State::Deciding { decided: Box::pin(draft.charge()), held, is_nested } }
    }

    pub(super) fn refused(error: Error, request: &HeaderMap, is_nested: bool) -> Self {
        Self {
            state: State::Refused { error: Some(error.for_caller(Caller::of(request))), is_nested },
        }
    }

    #[inline]
    pub(super) fn admitted(
        mut context: Context,
        service: &mut S,
        mut request: Request<In>,
    ) -> Self {
        let report = Report::new(&mut context);
        request.extensions_mut().insert(context);
        Self { state: State::Running { response: service.call(request), report } }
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
                StateProjection::Running { response, report } => {
                    let mut response = ready!(response.poll(task))?;
                    let mut due = Vec::new();
                    if !report.receipts.is_empty() {
                        let (head, body) = response.into_parts();
                        due = report.take_refunds(&head);
                        response = Response::from_parts(head, body);
                    }
                    if due.is_empty() {
                        report.write(&mut response);
                        return Poll::Ready(Ok(response.map(ResponseBody::passed)));
                    }
                    let response = Some(Box::new(response));
                    let refunded = std::mem::take(report).refund(due);
                    Self { state: State::Refunding { refunded: Box::pin(refunded), response } }
                }
                StateProjection::Refused { error, is_nested } => {
                    let error = error.take().expect(ENDED);
                    let mut response = error.to_response().map(ResponseBody::refusal);
                    if *is_nested {
                        mark_reported(error.0.decision, true, response.extensions_mut());
                    }
                    return Poll::Ready(Ok(response));
                }
                StateProjection::Deciding { decided, held, is_nested } => {
                    let decided = ready!(decided.poll_unpin(task));
                    let (mut service, request) = *held.take().expect(ENDED);
                    match decided {
                        Ok(context) => Self::admitted(context, &mut service, request),
                        Err(error) => Self::refused(error, request.headers(), *is_nested),
                    }
                }
                StateProjection::Refunding { refunded, response } => {
                    let mut report = ready!(refunded.poll_unpin(task));
                    let mut response = *response.take().expect(ENDED);
                    report.write(&mut response);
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

impl Report {
    #[inline]
    fn new(context: &mut Context) -> Self {
        let mut report = Self::default();
        for place in 0..context.answers.len() {
            if context.gate.limiter.0.policy(context.charges[place].rule).refunds_by_response() {
                report.receipts.extend(context.take_receipt(place));
            } else {
                report.include(context.decision_at(place));
            }
        }
        if let (Some(outer), false) = (&context.outer, context.answers.is_empty()) {
            report.nested_style = Some(context.gate.limiter.0.rules.0.style.clone());
            let is_final = |decision: &Decision| !decision.policy.refunds_by_response();
            let outer = outer.chain().flat_map(Context::own_decisions).filter(is_final);
            outer.for_each(|decision| report.include(decision));
        }
        report
    }

    #[inline]
    fn include(&mut self, decision: Decision) {
        self.tightest = Some(match self.tightest.take() {
            Some(known) => known.tighter(decision),
            None => decision,
        });
    }

    /// Refunds in memory what `response` earns there, and returns what the store must refund.
    fn take_refunds(&mut self, response: &response::Parts) -> Vec<Receipt> {
        let mut remote = Vec::new();
        for mut receipt in std::mem::take(&mut self.receipts) {
            let is_due = receipt.limiter.0.policy(receipt.charge.rule).refunds(response);
            if is_due && !receipt.is_local() {
                remote.push(receipt);
                continue;
            } else if is_due {
                receipt.correct(0).now_or_never();
            }
            self.include(receipt.decision());
        }
        remote
    }

    /// The response waits for its refunds, so that the client's next request finds them made.
    async fn refund(mut self, mut receipts: Vec<Receipt>) -> Self {
        // A refund that fails has been logged, and leaves the charge.
        join_all(receipts.iter_mut().map(|receipt| receipt.correct(0))).await;
        receipts.iter().for_each(|receipt| self.include(receipt.decision()));
        self
    }

    #[inline]
    fn write<B>(&mut self, response: &mut Response<B>) {
        let Some(own) = self.tightest.take() else { return };
        let Some(inner) = response.extensions().get::<Reported>().cloned() else {
            write_headers(
                &own,
                self.nested_style.as_ref().unwrap_or(&own.policy.style),
                response.headers_mut(),
            );
            if self.nested_style.is_some() {
                mark_reported(Some(own), false, response.extensions_mut());
            }
            return;
        };
        let style = self.nested_style.take().unwrap_or_else(|| own.policy.style.clone());
        let tightest = if inner.is_refusal { inner.decision } else { inner.decision.tighter(own) };
        write_headers(&tightest, &style, response.headers_mut());
        mark_reported(Some(tightest), inner.is_refusal, response.extensions_mut());
    }
}
