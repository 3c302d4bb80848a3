//! The Durable Object.

#![expect(missing_docs, reason = "`durable_object` adds the methods that JavaScript calls")]

use std::{cell::RefCell, fmt, time::Duration};

use tidegate_core::{Micros, StoreError};
use tidegate_memory::TimeSource;
use worker::{
    DurableObject, Env, Request, Response, Result, State, Storage, durable_object,
    js_sys::Uint8Array,
    wasm_bindgen::{self, JsValue},
};

use crate::{ledger::Ledger, wire};

const ROW: &str = "ledger";
/// Covers the rest of a short visit, for which the alarm would otherwise have to be set again.
const ALARM_SLACK: Duration = Duration::from_secs(5);

/// The counters of one client key, under all its rules. It needs the feature `cloudflare`.
///
/// Export it from your Worker with `pub use tidegate::RateLimitObject;`, and name it in
/// `wrangler.toml`:
///
/// ```toml
/// durable_objects.bindings = [{ name = "RATE_LIMITS", class_name = "RateLimitObject" }]
/// migrations = [{ tag = "v1", new_sqlite_classes = ["RateLimitObject"] }]
/// ```
#[durable_object(alarm)]
pub struct RateLimitObject {
    storage: Storage,
    loaded: RefCell<Option<Loaded>>,
}

struct Loaded {
    ledger: std::result::Result<Ledger, StoreError>,
    /// Setting an alarm is billed as a write, so it is set once and moved only when it fires.
    has_alarm: bool,
}

fn now() -> Micros {
    TimeSource::system().now()
}

impl RateLimitObject {
    /// Runs `change` on the state, with no await in it, and so with no other request in between.
    async fn with_state<T>(&self, change: impl FnOnce(&mut Loaded) -> T) -> Result<T> {
        let mut row = JsValue::UNDEFINED;
        if self.loaded.borrow().is_none() {
            row = self.storage.get_multiple(vec![ROW]).await?.get(&ROW.into());
        }
        let mut loaded = self.loaded.borrow_mut();
        Ok(change(loaded.get_or_insert_with(|| {
            let ledger = match row.is_undefined() {
                true => Ok(Ledger::default()),
                false => Ledger::from_bytes(&Uint8Array::new(&row).to_vec()),
            };
            let has_alarm = ledger.as_ref().is_ok_and(|ledger| ledger.stored_until() > now());
            Loaded { ledger, has_alarm }
        })))
    }

    async fn set_alarm(&self, at: Micros) -> Result<()> {
        self.storage.set_alarm(Duration::from_micros(at.saturating_sub(now())) + ALARM_SLACK).await
    }
}

impl DurableObject for RateLimitObject {
    fn new(state: State, _: Env) -> Self {
        Self { storage: state.storage(), loaded: RefCell::new(None) }
    }

    async fn fetch(&self, mut request: Request) -> Result<Response> {
        let call = wire::decode_call(&request.bytes().await?);
        let (Some(call), true) = (call, request.inner().url() == wire::CALL_URL) else {
            return Response::error("the call is not in this release's format", 400);
        };
        let ran = self.with_state(|Loaded { ledger, has_alarm }| {
            let ledger = ledger.as_mut().map_err(|error| error.clone())?;
            let (readings, must_store) = ledger.run(&call, now());
            let row = must_store.then(|| ledger.checkpoint());
            let alarm =
                (must_store && !std::mem::replace(has_alarm, true)).then(|| ledger.stored_until());
            Ok::<_, StoreError>((readings, row, alarm))
        });
        let (readings, row, alarm) = match ran.await? {
            Ok(ran) => ran,
            Err(foreign) => return Response::error(foreign.to_string(), 409),
        };
        // The platform holds the reply until these are durable.
        if let Some(row) = row {
            self.storage.put_raw(ROW, Uint8Array::from(&row[..])).await?;
        }
        if let Some(at) = alarm {
            self.set_alarm(at).await?;
        }
        Response::from_bytes(wire::encode_readings(&readings))
    }

    async fn alarm(&self) -> Result<Response> {
        let stored_until = self.with_state(|Loaded { ledger, has_alarm }| {
            let until = ledger.as_ref().ok().map(Ledger::stored_until)?;
            *has_alarm = until > now();
            Some((until, *has_alarm))
        });
        match stored_until.await? {
            Some((until, true)) => self.set_alarm(until).await?,
            Some((_, false)) => self.storage.delete_all().await?,
            // A row of a later release is that release's to delete.
            None => {}
        }
        Response::empty()
    }
}

impl fmt::Debug for RateLimitObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitObject").finish_non_exhaustive()
    }
}
