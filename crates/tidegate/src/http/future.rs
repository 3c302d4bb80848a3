//! The life of one request in the layer.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response, request::Parts, response};
use http_body::Body;
use pin_project_lite::pin_project;
use tidegate_core::BoxFuture;
use tower_service::Service;

use super::{
    body::{Extra, ResponseBody},
    discard::discard_later,
    draft::{Draft, Lookup, diagnose_refusal},
    finish::{Visit, listed},
    headers::write_lists,
    ledger::{Entry, Kind, LayerConfig, Ledger},
};
use crate::{
    limiter::{Decision, Error},
    request::Caller,
};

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
        Running {
            #[pin]
            response: S::Future,
            visit: Visit,
        },
        // Boxed, so that the common future is small to move.
        Rare { rare: Option<Box<Rare<S, In, S::Response>>> },
    }
}

enum Rare<S, In, Answer> {
    /// With the service that was polled ready, and the request's body.
    Deciding(BoxFuture<'static, (Parts, Verdict)>, S, In),
    Refused(Response<Bytes>),
    /// With the response, whose head the future has.
    Finishing(BoxFuture<'static, (response::Parts, Option<Box<Extra>>)>, Answer),
}

const NEW: &str = "a ledger is shared only once its request is admitted";

/// The ledger of a request that passes, or else its refusal.
type Verdict = Result<Ledger, Box<Response<Bytes>>>;

/// What a request that has to wait does once it is given its head.
type Later = Box<dyn FnOnce(Parts) -> BoxFuture<'static, (Parts, Verdict)>>;

/// Decides the request if that needs no wait. Nothing here is generic, so it is compiled once.
fn admit(layer: &LayerConfig, head: &mut Parts) -> Result<Verdict, Later> {
    let outer = head.extensions.get::<Ledger>().cloned();
    // The entry is filled in where it will stay, since moving it costs as much as the check.
    let mut own = Ledger::new(layer.limiter.snapshot());
    let entry = &mut own.unshared().expect(NEW)[0];
    entry.begin(layer, outer.as_ref(), head);
    let mut draft = Draft::new(entry, head, outer.as_ref());
    let added = draft.add_matching(layer.only.as_deref());
    let Some(admitted) = added.map_or_else(|error| Some(Err(error)), |()| draft.admit_now()) else {
        return Err(admit_later(draft.lookups, own, outer));
    };
    drop(draft);
    let admitted = admitted.map(|permit| entry.permit = permit);
    Ok(record(own, outer, admitted, head))
}

#[cold]
fn admit_later(lookups: Vec<Lookup>, mut own: Ledger, outer: Option<Ledger>) -> Later {
    Box::new(move |mut head| {
        Box::pin(async move {
            let entry = &mut own.unshared().expect(NEW)[0];
            let draft = Draft { lookups, ..Draft::new(entry, &head, outer.as_ref()) };
            let admitted = draft.admit().await.map(|permit| entry.permit = permit);
            let verdict = record(own, outer, admitted, &mut head);
            (head, verdict)
        })
    })
}

/// Makes `own`, which has one decided entry, the request's ledger, or adds to the one that it has.
#[inline(always)]
fn record(
    own: Ledger,
    outer: Option<Ledger>,
    admitted: Result<(), Error>,
    head: &mut Parts,
) -> Verdict {
    let ledger = match (admitted, outer) {
        (Ok(()), None) => own,
        (Ok(()), Some(outer)) => outer.add(own.entries.lock().remove(0)),
        (Err(error), outer) => {
            return Err(refuse(own.entries.lock().remove(0), outer, &error, head).into());
        }
    };
    head.extensions.insert(ledger.clone());
    Ok(ledger)
}

#[cold]
fn refuse(mut entry: Entry, outer: Option<Ledger>, error: &Error, head: &Parts) -> Response<Bytes> {
    diagnose_refusal(&entry, head);
    let mut response = error.respond(&Caller::of(head));
    let snapshot = Arc::clone(&entry.admission.snapshot);
    if let Some((Decision { standing, .. }, style)) = error.decision().zip(snapshot.set.style.list)
    {
        let rules =
            [(&*snapshot, *standing)].into_iter().chain(listed(std::slice::from_ref(&entry)));
        write_lists(rules, style, response.headers_mut());
    }
    if let Some(outer) = outer {
        // One limiter's rules pass or fail together, even from different layers.
        outer.for_each(|enclosing| enclosing.is_undone |= enclosing.is_of(&snapshot));
        entry.kind = Kind::Answer;
        outer.add(entry);
    }
    response
}

impl<S: Service<Request<In>>, In: Body + Send + 'static> ResponseFuture<S, In> {
    #[inline]
    pub(super) fn start(layer: &LayerConfig, service: &mut S, request: Request<In>) -> Self
    where
        S: Clone,
    {
        let (mut head, body) = request.into_parts();
        match admit(layer, &mut head) {
            Ok(Ok(ledger)) => Self::running(ledger, service, Request::from_parts(head, body)),
            Ok(Err(refusal)) => {
                // Gives back what `poll_ready` reserved, such as a concurrency limit's permit.
                *service = service.clone();
                Self::refused(*refusal, &head, body)
            }
            Err(later) => Self::rare(Rare::Deciding(
                later(head),
                std::mem::replace(service, service.clone()),
                body,
            )),
        }
    }

    #[inline]
    fn running(ledger: Ledger, service: &mut S, request: Request<In>) -> Self {
        let visit = Visit(Some(ledger));
        Self { state: State::Running { response: service.call(request), visit } }
    }

    #[cold]
    fn refused(mut response: Response<Bytes>, request: &Parts, body: In) -> Self {
        discard_later(body, request, &mut response);
        Self::rare(Rare::Refused(response))
    }

    #[cold]
    fn rare(rare: Rare<S, In, S::Response>) -> Self {
        Self { state: State::Rare { rare: Some(Box::new(rare)) } }
    }
}

impl<S, In, Out> Future for ResponseFuture<S, In>
where
    S: Service<Request<In>, Response = Response<Out>>,
    In: Body + Send + 'static,
{
    type Output = Result<Response<ResponseBody<Out>>, S::Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        if let StateProjection::Running { response, visit } =
            self.as_mut().project().state.project()
        {
            let mut response = ready!(response.poll(task)).inspect_err(|_| *visit = Visit(None))?;
            let shown = response.extensions().get::<Decision>().cloned().map(Box::new);
            if let Some(extra) =
                visit.finish_now(response.status(), shown.as_deref(), response.headers_mut())
            {
                return Poll::Ready(Ok(response.map(|body| ResponseBody::passed(body, extra))));
            }
            let (head, body) = response.into_parts();
            let finishing = Box::pin(Visit(visit.0.take()).finish(head));
            self.set(Self::rare(Rare::Finishing(finishing, Response::new(body))));
        }
        self.poll_rare(task)
    }
}

impl<S, In, Out> ResponseFuture<S, In>
where
    S: Service<Request<In>, Response = Response<Out>>,
    In: Body + Send + 'static,
{
    #[inline(never)]
    fn poll_rare(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
    ) -> Poll<<Self as Future>::Output> {
        let StateProjection::Rare { rare: slot } = self.as_mut().project().state.project() else {
            unreachable!("the caller polls the running state")
        };
        let pending = match *slot.take().expect("a future is not polled after it has ended") {
            Rare::Refused(response) => return Poll::Ready(Ok(response.map(ResponseBody::refusal))),
            Rare::Finishing(mut finishing, rest) => match finishing.poll_unpin(task) {
                Poll::Pending => Rare::Finishing(finishing, rest),
                Poll::Ready((head, extra)) => {
                    let body = ResponseBody::passed(rest.into_body(), extra);
                    return Poll::Ready(Ok(Response::from_parts(head, body)));
                }
            },
            Rare::Deciding(mut deciding, mut service, body) => match deciding.poll_unpin(task) {
                Poll::Pending => Rare::Deciding(deciding, service, body),
                Poll::Ready((head, verdict)) => {
                    self.set(match verdict {
                        Ok(ledger) => {
                            Self::running(ledger, &mut service, Request::from_parts(head, body))
                        }
                        Err(refusal) => Self::refused(*refusal, &head, body),
                    });
                    return self.poll(task);
                }
            },
        };
        *slot = Some(Box::new(pending));
        Poll::Pending
    }
}

impl<S: Service<Request<In>>, In> fmt::Debug for ResponseFuture<S, In> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
