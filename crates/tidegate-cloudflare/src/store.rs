//! The store that calls the Durable Objects.

use std::{
    collections::HashMap,
    fmt,
    pin::pin,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use futures_util::future::{Either, join_all, select};
use tidegate_core::{Ask, BoxFuture, Op, Reading, Readings, StoreError, StoreErrorKind};
use tidegate_memory::{Clock, SystemClock};
use tidegate_store::{Call, Item, Store, no_answer, run_split};
use worker::{
    Env, Method, ObjectNamespace, Request, RequestInit,
    js_sys::{Math, Uint8Array},
    send::SendFuture,
};

use crate::{
    overload::{LastAnswers, is_overload},
    share::{MOST_PARTS, Share},
    wire,
};

/// Counters in Durable Objects: one [`RateLimitObject`](crate::RateLimitObject) for each client
/// key, holding all of that client's rules. It needs the feature `cloudflare`.
///
/// Build the limiter once and keep it between requests, since its memory of refusals is what
/// keeps a flood from being billed.
///
/// ```no_run
/// # fn store(env: &worker::Env) -> Result<(), tidegate_core::StoreError> {
/// # use tidegate_cloudflare::DurableObjectStore;
/// let store = DurableObjectStore::new(env, "RATE_LIMITS")?.split("overall", 8)?;
/// # Ok(()) }
/// ```
pub struct DurableObjectStore {
    objects: ObjectNamespace,
    splits: HashMap<String, Split>,
    last_answers: LastAnswers,
}

#[derive(Debug)]
struct Split {
    parts: u32,
    turn: AtomicU32,
}

impl DurableObjectStore {
    /// A store over the objects that `wrangler.toml` binds under the name `binding`.
    ///
    /// # Errors
    ///
    /// If no Durable Object has that binding.
    pub fn new(env: &Env, binding: &str) -> Result<Self, StoreError> {
        let objects = env.durable_object(binding).map_err(|error| {
            StoreError::new(
                StoreErrorKind::Config,
                format!("no Durable Object is bound as {binding:?}: {error}"),
            )
        })?;
        Ok(Self { objects, splits: HashMap::new(), last_answers: LastAnswers::default() })
    }

    /// Spreads a hot rule, such as a global one, over 1 to 1,024 objects that take turns. One
    /// object serves about 1,000 requests a second.
    ///
    /// Each object holds an equal share of the limit, so the rule never admits more than its
    /// limit. It may refuse while another object has room, it refuses a cost above one share, and
    /// `remaining` is an estimate. A penalty holds on the object that refused, and a credit is
    /// shared out equally, whatever each object has in use. No more objects are used than the rule's
    /// limit or capacity, so give GCRA a burst.
    ///
    /// # Errors
    ///
    /// If `objects` is not in that range.
    pub fn split(mut self, rule: &str, objects: u32) -> Result<Self, StoreError> {
        if !(1..=MOST_PARTS).contains(&objects) {
            let message =
                format!("rule {rule:?} can be split over 1 to {MOST_PARTS} objects, not {objects}");
            return Err(StoreError::new(StoreErrorKind::Config, message));
        }
        // Each instance of the Worker starts somewhere else.
        let turn = AtomicU32::new((Math::random() * f64::from(objects)) as u32);
        self.splits.insert(rule.to_owned(), Split { parts: objects, turn });
        Ok(self)
    }

    async fn run_call(&self, call: &Call) -> Result<Readings, StoreError> {
        let is_split = |item: &Item| self.splits.contains_key(&*item.rule);
        if matches!(call.op, Op::Reset | Op::Credit) && call.items.iter().any(is_split) {
            let items = call.items.iter().map(|item| self.run_on_every_part(call, item));
            return Ok(all_of(items).await?.into());
        }
        self.run_in_turn(call, |split| {
            split.turn.fetch_add((call.op == Op::Charge).into(), Relaxed)
        })
        .await
    }

    /// Runs one item of `call` on each object that holds a part of it, with its share of the cost.
    async fn run_on_every_part(&self, call: &Call, item: &Item) -> Result<Reading, StoreError> {
        let parts = self.splits.get(&*item.rule).map_or(1, |split| split.parts);
        let run = async |turn: u32, share: Share| {
            let ask = Ask { cost: share.of(item.ask.cost), ..item.ask };
            let part = Call::new(call.op, [Item { ask, ..item.clone() }], call.now, call.deadline);
            Ok(self.run_in_turn(&part, |_| turn).await?[0])
        };
        let shares = (0..).zip(Share::all(parts, &item.ask.quota));
        let readings = all_of(shares.map(|(turn, share)| run(turn, share))).await?;
        Ok(Reading { ok: readings.iter().any(|reading| reading.ok), ..readings[0] })
    }

    async fn run_in_turn(
        &self,
        call: &Call,
        turn: impl Fn(&Split) -> u32,
    ) -> Result<Readings, StoreError> {
        // Two counters of one rule take one turn, or each would visit only every other object.
        let (mut op, mut turns) = (call.op, HashMap::new());
        let share_of = |item: &Item| {
            let (split, quota) = (self.splits.get(&*item.rule)?, &item.ask.quota);
            let Op::Settle { stamp, .. } = &mut op else {
                let turn = *turns.entry(item.rule.clone()).or_insert_with(|| turn(split));
                return Some(Share::at_turn(turn, split.parts, quota));
            };
            let share;
            (share, *stamp) = Share::of_stamp(*stamp, split.parts, quota);
            Some(share)
        };
        let shares: Vec<Option<Share>> = call.items.iter().map(share_of).collect();
        let items = call.items.iter().zip(&shares);
        let items =
            items.map(|(item, share)| share.map_or_else(|| item.clone(), |share| share.item(item)));
        let shared = Call::new(op, items, call.now, call.deadline);

        let mut readings =
            run_split(&shared, |item| item.key, |part| self.ask_in_time(part)).await?;
        for (place, share) in shares.into_iter().enumerate() {
            if let Some(share) = share {
                let (part, whole) = (&shared.items[place].ask, &call.items[place].ask.quota);
                readings[place] = share.scale_up(readings[place], part, whole);
            }
        }
        Ok(readings)
    }

    /// Runs a call whose items all have one key, and gives up at its deadline.
    async fn ask_in_time(&self, call: Call) -> Result<Readings, StoreError> {
        let (object, sent) = (call.items[0].key, SystemClock.now());
        let give_up = async {
            // Just ahead of the limiter's own timer, to which any silence is an outage.
            SystemClock.sleep_until(sent.saturating_add(call.deadline / 10 * 9)).await;
            if self.last_answers.since(object, sent.saturating_add(call.deadline / 3)) {
                let message = "Durable Object: too many calls are queued ahead of this one";
                return StoreError::new(StoreErrorKind::Overloaded, message).unanswered();
            }
            SystemClock.sleep_until(sent.saturating_add(call.deadline)).await;
            no_answer(call.deadline)
        };
        match select(pin!(self.ask_object(&call)), pin!(give_up)).await {
            Either::Left((answer, _)) => {
                answer.inspect(|_| self.last_answers.note(object, SystemClock.now()))
            }
            Either::Right((error, _)) => Err(error),
        }
    }

    async fn ask_object(&self, call: &Call) -> Result<Readings, StoreError> {
        let failed = |kind, cause: &str| StoreError::new(kind, format!("Durable Object: {cause}"));
        let body = wire::encode_call(call)
            .ok_or_else(|| failed(StoreErrorKind::Key, "the protocol has no such call"))?;
        let thrown = |error: worker::Error| match error.to_string() {
            cause if is_overload(&cause) => failed(StoreErrorKind::Overloaded, &cause),
            cause => failed(StoreErrorKind::Unavailable, &cause),
        };
        let mut init = RequestInit::new();
        init.with_method(Method::Post).with_body(Some(Uint8Array::from(&body[..]).into()));
        let request = Request::new_with_init(wire::CALL_URL, &init).map_err(thrown)?;
        // A stub is of no use after an error, so each call has its own.
        let id = self.objects.id_from_name(&format!("1:{}", call.items[0].key));
        let stub = id.and_then(|id| id.get_stub()).map_err(thrown)?;
        let exchange = async {
            let mut response = stub.fetch_with_request(request).await?;
            Ok((response.status_code(), response.bytes().await?))
        };
        // The platform does not say whether the object had the call when it failed, even of overload.
        let (status, body) = exchange.await.map_err(|error| thrown(error).unanswered())?;
        let unexpected = || {
            let cause = format!("HTTP {status}; is the binding's class `RateLimitObject`?");
            failed(StoreErrorKind::Unavailable, &cause)
        };
        match (status, wire::decode_readings(&body)) {
            (200, Some(readings)) if readings.len() == call.items.len() => Ok(readings),
            // The object answers with these two before it runs anything.
            (409, _) => Err(failed(StoreErrorKind::Key, &String::from_utf8_lossy(&body))),
            (400, _) => Err(unexpected()),
            _ => Err(unexpected().unanswered()),
        }
    }
}

/// The results of all of `calls`, or the first error. That says if any of them may have run.
async fn all_of<T>(
    calls: impl Iterator<Item = impl Future<Output = Result<T, StoreError>>>,
) -> Result<Vec<T>, StoreError> {
    let results = join_all(calls).await;
    let may_have_run =
        results.iter().any(|it| it.as_ref().err().is_none_or(StoreError::may_have_run));
    let all: Result<_, _> = results.into_iter().collect();
    all.map_err(|error| if may_have_run { error.unanswered() } else { error })
}

impl Store for DurableObjectStore {
    fn run<'a>(&'a self, call: &'a Call) -> BoxFuture<'a, Result<Readings, StoreError>> {
        Box::pin(SendFuture::new(self.run_call(call)))
    }
}

impl fmt::Debug for DurableObjectStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DurableObjectStore").field("splits", &self.splits).finish_non_exhaustive()
    }
}
