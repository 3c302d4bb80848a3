//! The batcher on a simulated link, in paused time.

use std::{
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use tidegate::{
    Key, Quota,
    store::{Ask, Call, Item, Op, Readings, StoreError, StoreErrorKind},
};
use tidegate_store::{
    batch::{Batcher, Limits, Transport},
    deadline::within,
};
use tokio::{
    task::JoinHandle,
    time::{Instant, advance, sleep, sleep_until, timeout},
};

use crate::support::PATIENT;

const LIGHT: Duration = Duration::from_micros(4);
const HEAVY: Duration = Duration::from_millis(1);
const DEADLINE: Duration = Duration::from_millis(200);
const QUEUE: usize = 4_096;

/// A server that works on one batch at a time. A job is its own amount of work.
struct Server(Mutex<State>);

struct State {
    round_trip: Duration,
    busy_until: Instant,
    /// The calls and the work of each batch so far.
    batches: Vec<(usize, Duration)>,
}

impl Transport for Server {
    type Job = Duration;
    type Error = StoreError;

    const LIMITS: Limits = Limits {
        queue: QUEUE,
        batch_calls: 128,
        batch_work: Duration::from_millis(4),
        in_flight: 2..=256,
        gap: Duration::from_micros(100),
        per_round_trip: 16,
    };

    fn work(job: &Duration) -> Duration {
        *job
    }

    async fn send(
        &self,
        jobs: &mut [Duration],
        _: Duration,
    ) -> Result<Vec<Result<Readings, StoreError>>, StoreError> {
        let answered = {
            let (mut state, work) = (self.0.lock().unwrap(), jobs.iter().sum());
            state.batches.push((jobs.len(), work));
            state.busy_until = state.busy_until.max(Instant::now()) + work;
            state.busy_until + state.round_trip
        };
        sleep_until(answered).await;
        Ok(vec![Ok(Readings::new()); jobs.len()])
    }
}

#[derive(Clone)]
struct Client(Arc<Batcher<Server>>);

impl Client {
    /// A client that has had one answer.
    async fn at(millis: u64) -> Self {
        let round_trip = Duration::from_millis(millis);
        let state = State { round_trip, busy_until: Instant::now(), batches: Vec::new() };
        let client = Self(Arc::new(Batcher::new(Server(Mutex::new(state)))));
        client.call(0, Duration::ZERO).await.unwrap();
        client.batches();
        client
    }

    fn server(&self) -> std::sync::MutexGuard<'_, State> {
        self.0.transport().0.lock().unwrap()
    }

    /// The batches since this was last asked.
    fn batches(&self) -> Vec<(usize, Duration)> {
        std::mem::take(&mut self.server().batches)
    }

    /// Makes a call in a task of its own, and gives the milliseconds that it took.
    fn call(&self, key: usize, work: Duration) -> impl Future<Output = Took> + use<> {
        let (client, started) = (self.clone(), Instant::now());
        let task = tokio::spawn(async move {
            let answer = client.0.run(&call_on(key), work).await;
            answer.map(|_| started.elapsed().as_millis()).map_err(|error| error.kind())
        });
        async { task.await.unwrap() }
    }

    /// A call as the limiter makes it: polled by a timer until [`DEADLINE`], and then still heard.
    /// Gives the milliseconds that it took, and whether a failed one may have run.
    fn hurried_call(&self) -> JoinHandle<(u128, Result<(), bool>)> {
        let (client, started) = (self.clone(), Instant::now());
        tokio::spawn(async move {
            let mut answer = pin!(client.0.run(&Call { deadline: DEADLINE, ..call_on(0) }, LIGHT));
            let answer = match within(DEADLINE, &mut answer).await {
                Some(answer) => answer,
                None => answer.await,
            };
            (started.elapsed().as_millis(), answer.map(drop).map_err(|error| error.may_have_run()))
        })
    }

    /// Pauses the server for two seconds, and takes both places in flight.
    async fn fill_a_paused_server(&self) -> Vec<JoinHandle<(u128, Result<(), bool>)>> {
        self.server().busy_until = Instant::now() + Duration::from_secs(2);
        let mut calls = Vec::new();
        for _ in 0..2 {
            calls.push(self.hurried_call());
            sleep(Duration::from_millis(1)).await;
        }
        assert_eq!(self.batches().len(), 2);
        calls
    }

    /// The longest of `per_milli` calls each millisecond.
    async fn longest_in_stream(&self, millis: usize, per_milli: usize) -> u128 {
        let mut calls = Vec::new();
        for _ in 0..millis {
            calls.extend((0..per_milli).map(|key| self.call(key, LIGHT)));
            sleep(Duration::from_millis(1)).await;
        }
        longest(calls).await
    }
}

type Took = Result<u128, StoreErrorKind>;

fn call_on(key: usize) -> Call {
    let ask = Ask::new(Quota::per_second(1).unwrap(), 1);
    let item = Item { rule: "api".into(), key: Key::new(key).digest(), ask };
    Call::new(Op::Charge, [item], None, PATIENT)
}

async fn longest(calls: impl IntoIterator<Item = impl Future<Output = Took>>) -> u128 {
    join_all(calls).await.into_iter().map(Result::unwrap).max().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_stream_of_calls_takes_one_round_trip_each_in_few_batches() {
    for (round_trip, most) in [(5, 7), (20, 23), (80, 87), (150, 163)] {
        let client = Client::at(round_trip).await;
        let took = client.longest_in_stream(400, 20).await;
        assert!(took <= most, "{took} ms at a round trip of {round_trip}");
        let batches = client.batches().len() as u64;
        assert!(batches <= 2 + 8_000 / 128 + 16 * 400 / round_trip, "{batches} batches");
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_takes_one_round_trip_and_its_own_work() {
    let client = Client::at(20).await;
    assert!(longest((0..2_000).map(|key| client.call(key, LIGHT))).await <= 20 + 8 + 2);
}

#[tokio::test(start_paused = true)]
async fn batches_follow_a_link_that_grows_longer() {
    let client = Client::at(0).await;
    client.server().round_trip = Duration::from_millis(40);
    client.longest_in_stream(1_500, 5).await;
    assert!(client.longest_in_stream(100, 5).await <= 45);
}

#[tokio::test(start_paused = true)]
async fn heavy_calls_go_in_short_batches_and_behind_light_ones() {
    let client = Client::at(0).await;
    let heavy: Vec<_> = (0..128).map(|key| client.call(key, HEAVY)).collect();
    sleep(Duration::from_millis(1)).await;
    assert!(client.call(999, LIGHT).await.unwrap() <= 12);
    assert!(longest(heavy).await >= 128);
    assert!(client.batches().iter().all(|&(_, work)| work <= 4 * HEAVY));
}

#[tokio::test(start_paused = true)]
async fn only_a_full_queue_is_overload_however_slow_the_server() {
    let client = Client::at(0).await;
    client.server().busy_until = Instant::now() + Duration::from_secs(5);
    let results = join_all((0..2 * QUEUE).map(|key| client.call(key, LIGHT))).await;
    let answered = results.iter().take_while(|result| result.is_ok()).count();
    assert!((QUEUE..=QUEUE + 2 * 128).contains(&answered), "{answered}");
    assert!(results[answered..].iter().all(|&result| result == Err(StoreErrorKind::Overloaded)));
}

#[tokio::test(start_paused = true)]
async fn one_keys_flood_neither_fills_the_queue_for_others_nor_holds_them_up() {
    let client = Client::at(0).await;
    let flood: Vec<_> = (0..2 * QUEUE).map(|_| client.call(0, LIGHT)).collect();
    assert!(longest((1..100).map(|key| client.call(key, LIGHT))).await <= 3);
    let answered = join_all(flood).await.iter().flatten().count();
    assert!((QUEUE / 2..QUEUE).contains(&answered), "{answered}");
}

#[tokio::test(start_paused = true)]
async fn calls_that_were_given_up_are_not_sent_and_free_their_places() {
    let client = Client::at(0).await;
    client.server().busy_until = Instant::now() + Duration::from_secs(5);
    for _ in 0..3 {
        let give_up = async |key| timeout(HEAVY, client.0.run(&call_on(key), LIGHT)).await.is_err();
        assert!(join_all((0..QUEUE).map(give_up)).await.into_iter().all(|timed_out| timed_out));
    }
    let sent = client.batches();
    assert!(client.call(0, LIGHT).await.is_ok());
    assert_eq!((sent.len(), client.batches()), (2, vec![(1, LIGHT)]));
}

#[tokio::test(start_paused = true)]
async fn an_overdue_batch_gives_up_its_place_and_is_still_answered() {
    let client = Client::at(0).await;
    let mut calls = client.fill_a_paused_server().await;
    sleep(DEADLINE * 3 / 2).await;
    calls.push(client.hurried_call());
    sleep(DEADLINE / 4).await;
    assert_eq!(client.batches().len(), 0);
    sleep(DEADLINE / 2).await;
    assert_eq!(client.batches().len(), 1);
    for call in calls {
        let (took, answer) = call.await.unwrap();
        assert!(took > 1_500 && answer.is_ok(), "{answer:?} after {took} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_still_queued_at_its_deadline_is_never_sent() {
    let client = Client::at(0).await;
    let sent = client.fill_a_paused_server().await;
    assert_eq!(client.hurried_call().await.unwrap(), (DEADLINE.as_millis(), Err(false)));
    join_all(sent).await;
    assert_eq!(client.batches(), []);
}

#[tokio::test(start_paused = true)]
async fn a_stall_of_this_process_does_not_expire_a_queued_call() {
    let client = Client::at(0).await;
    let _sent = client.fill_a_paused_server().await;
    let queued = client.hurried_call();
    sleep(Duration::from_millis(1)).await;
    advance(Duration::from_secs(3)).await;
    assert_eq!(queued.await.unwrap().1, Ok(()));
}
