//! Real time and background work: Tokio's, or JavaScript's where there is no Tokio.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

#[cfg(all(target_arch = "wasm32", target_os = "unknown"))]
pub(crate) use javascript::*;
#[cfg(not(all(target_arch = "wasm32", target_os = "unknown")))]
pub(crate) use native::*;
use tidegate_core::BoxFuture;

/// Awaits `work`. If the caller leaves first, the work ends in the background, and what it gained
/// goes to `undo`.
pub(crate) fn or_if_abandoned<T: Send>(work: BoxFuture<'static, T>, undo: fn(T)) -> Undoable<T> {
    Undoable { work: Some(work), undo }
}

pub(crate) struct Undoable<T: Send + 'static> {
    work: Option<BoxFuture<'static, T>>,
    undo: fn(T),
}

impl<T: Send> Future for Undoable<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<T> {
        let work = self.work.as_mut().expect("a future is not polled after it has ended");
        let ended = ready!(work.as_mut().poll(task));
        self.work = None;
        Poll::Ready(ended)
    }
}

impl<T: Send> Drop for Undoable<T> {
    fn drop(&mut self) {
        if let (Some(work), undo) = (self.work.take(), self.undo) {
            spawn_for_request(async move { undo(work.await) });
        }
    }
}

#[cfg(not(all(target_arch = "wasm32", target_os = "unknown")))]
mod native {
    pub(crate) use tidegate_store::deadline::within;
    pub(crate) use tokio::time::{Instant, sleep};

    pub(crate) const CAN_SPAWN: bool = true;

    pub(crate) fn can_spawn_here() -> bool {
        tokio::runtime::Handle::try_current().is_ok()
    }

    /// Does nothing once the runtime is gone, since it may be called from a `Drop`.
    pub(crate) fn spawn(work: impl Future<Output = ()> + Send + 'static) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(work);
        }
    }

    pub(crate) use spawn as spawn_for_request;
}

#[cfg(all(target_arch = "wasm32", target_os = "unknown"))]
mod javascript {
    use std::{pin::pin, time::Duration};

    use futures_util::future::{Either, select};
    use tidegate_memory::{Clock, SystemClock};

    /// A serverless platform ends a request's work with its response.
    pub(crate) const CAN_SPAWN: bool = false;

    pub(crate) fn can_spawn_here() -> bool {
        CAN_SPAWN
    }

    #[derive(Clone, Copy)]
    pub(crate) struct Instant(Duration);

    impl Instant {
        pub(crate) fn now() -> Self {
            Self(SystemClock.now())
        }

        pub(crate) fn elapsed(&self) -> Duration {
            SystemClock.now().saturating_sub(self.0)
        }
    }

    pub(crate) async fn sleep(span: Duration) {
        SystemClock.sleep_until(SystemClock.now().saturating_add(span)).await;
    }

    pub(crate) async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        match select(pin!(work), pin!(sleep(limit))).await {
            Either::Left((output, _)) => Some(output),
            Either::Right(_) => None,
        }
    }

    pub(crate) fn spawn(_: impl Future<Output = ()> + Send + 'static) {}

    /// Starts work that belongs to the current request, and that the platform may end with it.
    pub(crate) fn spawn_for_request(work: impl Future<Output = ()> + Send + 'static) {
        #[cfg(feature = "cloudflare")]
        tidegate_cloudflare::spawn_past_response(work);
        #[cfg(not(feature = "cloudflare"))]
        js_sys::futures::spawn_local(work);
    }
}
