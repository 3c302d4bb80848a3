//! One run of the script: its arguments and its reply. Both are ASCII, so they pass through JSON.
//!
//! - `KEYS` has each key once: first those that are read whole, then the logs that may be long.
//! - `ARGV[1]` is the program, whose digits are in base 64 from `0` up. It starts with two digits for
//!   the number of keys that are read whole, and two for the number of distinct asks.
//! - Each ask is then its algorithm's initial, six digits for the capacity, six for the cost and
//!   eight for the window or the lease.
//! - Each item is then seven characters: its operation, two digits for its key's index in `KEYS`,
//!   two for its ask's index, `1` if it is the last of its call, and how its key is used: `0` again
//!   later, `1` for the last time, or `2` by this call alone.
//!   The operations are `c` (charge), `g` (give credit), `p` (peek), `r` (reset), `s` (settle) and
//!   `t` (test).
//!   Several rules pass or fail together, so such a call tests all its items before it charges any.
//! - Each ask has a further argument, in decimal:
//!   `[limit | 1 | edges],[block_for shadow waited charged stamp[ now]]`. A bucket has the limit, a
//!   window from first use the 1, and a calendar quota its [`Quota::period_edges`]. Those at the end
//!   that say nothing are left out.
//! - Where calendar quotas differ in their anchors or zones, the edges are each item's, so that
//!   customers with different billing days can share an ask. One last argument then has 51 characters
//!   for each item but the tests, and no argument is left out.
//! - The reply is `seconds microseconds;verdicts;summaries;values`, starting with the server's time.
//!   - Each item but the tests has a verdict: `y`, `n`, or `x` if its call met a value that is not
//!     ours. Those left out at the end are `y`.
//!   - The values are a list with commas: what each key held before the run, `x` if it turned out to
//!     hold another type, or only `L` for a log that is too long to show.
//!   - Each item on such a log has a summary in the other list:
//!     `used frees_at empty_at[ fits_at blocked_until]`.
//!
//! So the script reports a key once, however many items share it, and what each item left of it is
//! worked out again here. Making text is what costs a script most.

use foldhash::{HashMap, HashMapExt};
use tidegate_core::{
    Ask, BillingDay, Counter, LogSummary, Micros, Op, Quota, Reading, Readings, Record, StoreError,
    StoreErrorKind, Usage,
};
use tidegate_memory::TimeSource;

use crate::{Job, Script};

/// A log with a higher limit is read in parts, so that a charge need not copy all of it.
const LONGEST_WHOLE_LOG: u32 = 128;
/// The length of each time in a stored log.
const LOG_DIGITS: usize = 16;
/// The room for one item's edges: three times, each with a space.
const EDGES_LENGTH: usize = 51;

/// The jobs of one script run, encoded.
///
/// ```
/// # use tidegate_lua::{Job, Prefix, Run};
/// # let call = tidegate_store::Call::probe(7, None, std::time::Duration::ZERO);
/// let job = Job::new(&Prefix::default(), &call)?;
/// let run = Run::new(vec![&job]);
/// // The server gets `run.script(false).eval()`, the number of keys, `run.keys` and `run.args`.
/// let results = run.decode("1800000000 0;;;")?;
/// assert!(results[0].as_ref().is_ok_and(|readings| readings[0].ok));
/// # Ok::<(), tidegate_core::StoreError>(())
/// ```
#[derive(Debug)]
pub struct Run<'a> {
    /// The script's `KEYS`.
    pub keys: Vec<&'a str>,
    /// The script's `ARGV`.
    pub args: Vec<String>,
    jobs: Vec<&'a Job>,
    key_of_item: Vec<usize>,
}

impl<'a> Run<'a> {
    /// Encodes `jobs`, which have fewer than 4,096 items together.
    pub fn new(jobs: Vec<&'a Job>) -> Self {
        let items = || jobs.iter().flat_map(|&job| &job.items);
        let mut keys = Vec::with_capacity(jobs.len());
        let mut key_places = HashMap::with_capacity(jobs.len());
        let mut key_of_item = vec![0; items().count()];
        let mut place_keys = |long_logs: bool| {
            for ((key, ask), place) in items().zip(&mut key_of_item) {
                if is_long_log(&ask.quota) == long_logs {
                    *place = *key_places.entry(key.as_str()).or_insert_with(|| {
                        keys.push(key.as_str());
                        keys.len() - 1
                    });
                }
            }
            keys.len()
        };
        let read_whole = place_keys(false);
        place_keys(true);

        let mut run = Self { keys, args: Vec::new(), jobs, key_of_item };
        run.args = run.encode(read_whole);
        run
    }

    /// The script that this run needs, for Upstash or for any other server.
    pub fn script(&self, is_upstash: bool) -> &'static Script {
        let asks = self.jobs.iter().flat_map(|job| &job.items).map(|(_, ask)| ask);
        let has_credits = self.jobs.iter().any(|job| job.op == Op::Credit);
        Script::of(asks.map(|ask| ask.quota.algorithm()), has_credits, is_upstash)
    }

    fn encode(&self, read_whole: usize) -> Vec<String> {
        // The first and the last item of each key.
        let mut uses = vec![(usize::MAX, 0); self.keys.len()];
        for (item, &key) in self.key_of_item.iter().enumerate() {
            uses[key] = (uses[key].0.min(item), item);
        }
        let (mut args, mut ask_places, mut done) = (vec![String::new()], HashMap::new(), 0);
        let (mut asks, mut steps) =
            (String::new(), String::with_capacity(7 * self.key_of_item.len()));
        let shared_day = self.stand_in_billing_day();
        for &Job { op, now, items } in &self.jobs {
            let letter = match op {
                Op::Charge => 'c',
                Op::Peek => 'p',
                Op::Settle { .. } => 's',
                Op::Reset => 'r',
                Op::Credit => 'g',
                _ => unreachable!("the script has every operation of its own release"),
            };
            let tests = (*op == Op::Charge && items.len() > 1).then_some('t');
            let places = done..done + items.len();
            done = places.end;
            for pass in tests.into_iter().chain([letter]) {
                for (item, (_, ask)) in places.clone().zip(items) {
                    let quota = shared_day.map_or(ask.quota, |day| ask.quota.on_billing_day(&day));
                    let ask = Ask { quota, ..*ask };
                    let ask_place = *ask_places.entry((op, ask, now)).or_insert_with(|| {
                        args.push(encode_ask(*op, &ask, *now, shared_day.is_none(), &mut asks));
                        args.len() - 1
                    });
                    let key = self.key_of_item[item];
                    let key_use = match uses[key] {
                        (first, last) if first == last => '2',
                        (_, last) if last == item && pass == letter => '1',
                        _ => '0',
                    };
                    steps.push(pass);
                    steps.extend([key + 1, ask_place].into_iter().flat_map(index));
                    steps.extend([if item + 1 == done { '1' } else { '0' }, key_use]);
                }
            }
        }
        args[0].extend([read_whole, ask_places.len()].into_iter().flat_map(index));
        args[0].extend([asks, steps]);
        args.extend(shared_day.map(|_| self.edges_of_items()));
        while args.pop_if(|rest| rest == ",").is_some() {}
        args
    }

    /// The billing day that stands for all of the run's in its asks, if there are several.
    fn stand_in_billing_day(&self) -> Option<BillingDay> {
        let items = self.jobs.iter().flat_map(|job| &job.items);
        let mut days = items.filter_map(|(_, ask)| ask.quota.billing_day());
        days.next().filter(|first| days.any(|day| day != *first))
    }

    fn edges_of_items(&self) -> String {
        let own_now = TimeSource::system().now();
        let mut text = String::with_capacity(EDGES_LENGTH * self.key_of_item.len());
        for Job { now, items, .. } in &self.jobs {
            for (_, ask) in items {
                let end = text.len() + EDGES_LENGTH;
                for edge in ask.quota.period_edges(now.unwrap_or(own_now)).into_iter().flatten() {
                    text.extend([itoa::Buffer::new().format(edge), " "]);
                }
                text.extend(std::iter::repeat_n(' ', end - text.len()));
            }
        }
        text
    }

    /// The result of each job, in order, from the script's reply.
    ///
    /// # Errors
    ///
    /// If the reply is not the script's. A job that met a value which is not ours fails alone.
    pub fn decode(&self, reply: &str) -> Result<Vec<Result<Readings, StoreError>>, StoreError> {
        self.try_decode(reply).ok_or_else(|| {
            StoreError::new(StoreErrorKind::Unavailable, "the script's reply is not in its format")
        })
    }

    fn try_decode(&self, reply: &str) -> Option<Vec<Result<Readings, StoreError>>> {
        let mut parts = reply.as_bytes().splitn(4, |&byte| byte == b';');
        let [seconds, microseconds, ..] = numbers(parts.next()?)?;
        let server_now = seconds.checked_mul(1_000_000)?.checked_add(microseconds)?;
        let verdicts = parts.next()?;
        let verdict = |item: usize| verdicts.get(item).copied().unwrap_or(b'y');
        let mut summaries = parts.next()?.split(|&byte| byte == b',');
        let mut values = Vec::with_capacity(self.keys.len());
        values.extend(parts.next()?.split(|&byte| byte == b',').map(Value::parse));
        if values.len() != self.keys.len() {
            return None;
        }

        let (mut results, mut done) = (Vec::with_capacity(self.jobs.len()), 0);
        for Job { op, now, items } in &self.jobs {
            let (now, places) = (now.unwrap_or(server_now), done..done + items.len());
            done = places.end;
            let asks = || places.clone().zip(items.iter().map(|(_, ask)| ask));
            let met_foreign = places.clone().any(|item| verdict(item) == b'x');
            let admitted = asks().all(|(item, ask)| ask.shadow || verdict(item) == b'y');
            let mut readings = Readings::new();
            for (item, ask) in asks() {
                let ok = verdict(item) == b'y';
                let reading = match &mut values[self.key_of_item[item]] {
                    Value::LongLog => log_reading(summaries.next()?, ok, now)?,
                    Value::Shown(record) if !met_foreign => {
                        record.apply_one(*op, ask, admitted, now)
                    }
                    _ => continue,
                };
                // The script and `Record` differ only on numbers that the script never wrote.
                if reading.ok == ok && !met_foreign {
                    readings.push(reading);
                }
            }
            results.push(if readings.len() == items.len() { Ok(readings) } else { Err(foreign()) });
        }
        Some(results)
    }
}

fn foreign() -> StoreError {
    let message = "a key under the store's prefix holds a value that Tidegate did not write";
    StoreError::new(StoreErrorKind::Key, message)
}

/// Up to five numbers below 2^53, separated by spaces. Those left out are 0.
fn numbers(text: &[u8]) -> Option<[u64; 5]> {
    let (mut numbers, mut place) = ([0; 5], 0);
    for &byte in text {
        let number = numbers.get_mut(place)?;
        match byte {
            b' ' => place += 1,
            b'0'..=b'9' if *number < (1 << 53) / 10 => {
                *number = *number * 10 + u64::from(byte - b'0')
            }
            _ => return None,
        }
    }
    Some(numbers)
}

/// What the script reports of a key.
enum Value {
    Shown(Record),
    LongLog,
    Foreign,
}

impl Value {
    fn parse(text: &[u8]) -> Self {
        let record = match text {
            b"L" => return Self::LongLog,
            [b'L', times @ ..] => log(times),
            _ => counter(text),
        };
        record.map_or(Self::Foreign, Self::Shown)
    }
}

fn counter(text: &[u8]) -> Option<Record> {
    let [spent_at, first, second, blocked_until, _] = numbers(text)?;
    let counter =
        Counter { spent_at, first: first.try_into().ok()?, second: second.try_into().ok()? };
    Some(Record::of_counter(counter, blocked_until))
}

fn log(times: &[u8]) -> Option<Record> {
    let mut times = times.chunks(LOG_DIGITS).map(|time| Some(numbers(time)?[0]));
    let blocked_until = times.next()??;
    Some(Record::of_log(times.collect::<Option<_>>()?).with_penalty(blocked_until))
}

fn log_reading(summary: &[u8], ok: bool, now: Micros) -> Option<Reading> {
    let [used, frees_at, empty_at, fits_at, blocked_until] = numbers(summary)?;
    let summary = LogSummary { used: used.try_into().ok()?, frees_at, fits_at, empty_at };
    Some(Reading { now, ok, usage: Usage::Log(summary), blocked_until })
}

fn is_long_log(quota: &Quota) -> bool {
    quota.algorithm().keeps_log() && quota.limit() > LONGEST_WHOLE_LOG
}

fn index(place: usize) -> [char; 2] {
    digits(place as u64)
}

fn digits<const COUNT: usize>(number: u64) -> [char; COUNT] {
    let digit = |place| (number >> (6 * (COUNT - 1 - place))) as u8 % 64;
    std::array::from_fn(|place| char::from(b'0' + digit(place)))
}

/// Adds the ask's digits to `text`, and returns its further argument.
fn encode_ask(
    op: Op,
    ask: &Ask,
    now: Option<Micros>,
    has_edges: bool,
    text: &mut String,
) -> String {
    let Ask { quota, cost, shadow, block_for, waited } = *ask;
    let span = quota.lease_micros().unwrap_or(quota.window_micros());
    let limit = quota.algorithm().is_bucket().then(|| quota.limit().into());
    let first_use = quota.is_from_first_use().then_some(1);
    let around = || now.unwrap_or_else(|| TimeSource::system().now());
    let edges = quota.period().filter(|_| has_edges).and_then(|_| quota.period_edges(around()));
    let rare = match op {
        Op::Settle { charged, stamp } => [block_for, shadow.into(), 0, charged.into(), stamp],
        _ => [block_for, shadow.into(), waited, 0, 0],
    };
    let rare = (rare != [0; 5] || now.is_some()).then_some(rare).into_iter().flatten().chain(now);

    text.push(quota.algorithm().initial());
    text.extend([quota.max_cost(), cost].into_iter().flat_map(|it| digits::<6>(it.into())));
    text.extend(digits::<8>(span));
    [decimal(limit.or(first_use).into_iter().chain(edges.into_iter().flatten())), decimal(rare)]
        .join(",")
}

fn decimal(numbers: impl Iterator<Item = u64>) -> String {
    Vec::from_iter(numbers.map(|number| number.to_string())).join(" ")
}
