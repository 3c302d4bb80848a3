//! One run of the script: its arguments and its reply. Both are ASCII, so they pass through JSON.
//!
//! - `KEYS` has each key once.
//! - `ARGV[1]` has four digits for each item, in base 64 from `0` up: two for its key's place in
//!   `KEYS`, and two for its ask's place in the rest of `ARGV`.
//! - Each further argument is a distinct ask: the operation (`c`, `p`, `s`, `r`), the algorithm
//!   (`f`, `s`, `l`, `b`), `s` for a shadow, `+` if the call goes on, then
//!   ` limit capacity window cost[ block_for waited charged stamp[ now]]`.
//! - The reply is a list with commas: the server's time; for each item a verdict (`y`, `n`, or `x`
//!   for a value that is not ours) and the key's state; then the place of each key that turned out
//!   to hold another type.

use foldhash::{HashMap, HashMapExt};
use tidegate_core::{
    Algorithm, Ask, Counter, LogSummary, Micros, Op, Reading, Readings, StoreError, StoreErrorKind,
    Usage,
};

use crate::Job;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Spec {
    op: Op,
    ask: Ask,
    now: Option<Micros>,
    goes_on: bool,
}

/// The jobs of one script run, encoded.
#[derive(Debug)]
pub struct Run<'a> {
    /// The script's `KEYS`.
    pub keys: Vec<&'a str>,
    /// The script's `ARGV`.
    pub args: Vec<String>,
    jobs: Vec<&'a Job>,
}

fn push_place(program: &mut String, place: usize) {
    program.extend([place / 64, place % 64].map(|digit| char::from(b'0' + digit as u8)));
}

impl<'a> Run<'a> {
    /// Encodes `jobs`, which have at most 4,096 items together.
    pub fn new(jobs: Vec<&'a Job>) -> Self {
        let (mut keys, mut args) = (Vec::with_capacity(jobs.len()), vec![String::new()]);
        let mut key_places = HashMap::with_capacity(jobs.len());
        let mut ask_places = HashMap::new();
        let mut program = String::with_capacity(4 * jobs.len());
        for job in &jobs {
            for (index, (key, ask)) in job.items.iter().enumerate() {
                let key_place = *key_places.entry(key.as_str()).or_insert_with(|| {
                    keys.push(key.as_str());
                    keys.len() - 1
                });
                let spec = Spec {
                    op: job.op,
                    ask: *ask,
                    now: job.now,
                    goes_on: index + 1 < job.items.len(),
                };
                let ask_place = *ask_places.entry(spec).or_insert_with(|| {
                    args.push(spec.encode());
                    args.len() - 2
                });
                push_place(&mut program, key_place);
                push_place(&mut program, ask_place);
            }
        }
        args[0] = program;
        Self { keys, args, jobs }
    }

    /// The result of each job, in order, from the script's reply.
    pub fn decode(&self, reply: &str) -> Result<Vec<Result<Readings, StoreError>>, StoreError> {
        self.try_decode(reply).ok_or_else(|| {
            StoreError::new(StoreErrorKind::Unavailable, "the script's reply is not in its format")
        })
    }

    fn try_decode(&self, reply: &str) -> Option<Vec<Result<Readings, StoreError>>> {
        let mut fields = reply.split(',');
        let server_now = time(fields.next()?.parse().ok()?)?;
        let mut results = Vec::with_capacity(self.jobs.len());
        for job in &self.jobs {
            let mut readings = Readings::new();
            for (_, ask) in &job.items {
                let (verdict, state) = (fields.next()?, fields.next()?);
                let ok = match verdict {
                    "y" | "n" => verdict == "y",
                    "x" => continue,
                    _ => return None,
                };
                readings.extend(reading(ask, state, ok, job.now.unwrap_or(server_now)));
            }
            results.push(if readings.len() == job.items.len() {
                Ok(readings)
            } else {
                Err(foreign())
            });
        }
        for place in fields {
            let taken = *self.keys.get(place.parse::<usize>().ok()?)?;
            for (job, result) in self.jobs.iter().zip(&mut results) {
                if job.items.iter().any(|(key, _)| key == taken) {
                    *result = Err(foreign());
                }
            }
        }
        Some(results)
    }
}

fn foreign() -> StoreError {
    let message = "a key under the store's prefix holds a value that Tidegate did not write";
    StoreError::new(StoreErrorKind::Key, message)
}

fn time(micros: Micros) -> Option<Micros> {
    (micros < 1 << 53).then_some(micros)
}

fn reading(ask: &Ask, state: &str, ok: bool, now: Micros) -> Option<Reading> {
    let mut numbers = state.as_bytes().split(|&byte| byte == b' ').map(|digits| {
        let add =
            |sum: u64, digit: &u8| time(sum * 10 + u64::from(char::from(*digit).to_digit(10)?));
        digits.iter().try_fold(0, add)
    });
    let mut next = || numbers.next().flatten();
    let usage = match ask.quota.algorithm() {
        Algorithm::SlidingLog => Usage::Log(LogSummary {
            used: next()?.try_into().ok()?,
            frees_at: next()?,
            fits_at: next()?,
            empty_at: next()?,
        }),
        _ => Usage::Counter(Counter {
            spent_at: next()?,
            first: next()?.try_into().ok()?,
            second: next()?.try_into().ok()?,
        }),
    };
    Some(Reading { now, ok, usage, blocked_until: next().unwrap_or(0) })
}

impl Spec {
    fn encode(&self) -> String {
        let Ask { quota, cost, shadow, block_for, waited } = self.ask;
        let (op, charged, stamp) = match self.op {
            Op::Charge => ('c', 0, 0),
            Op::Peek => ('p', 0, 0),
            Op::Settle { charged, stamp } => ('s', charged, stamp),
            Op::Reset => ('r', 0, 0),
        };
        let algorithm = match quota.algorithm() {
            Algorithm::FixedWindow => 'f',
            Algorithm::SlidingWindow => 's',
            Algorithm::SlidingLog => 'l',
            Algorithm::TokenBucket | Algorithm::Gcra => 'b',
        };
        let mut text = String::with_capacity(64);
        text.extend([
            op,
            algorithm,
            if shadow { 's' } else { '-' },
            if self.goes_on { '+' } else { '.' },
        ]);
        let usual =
            [quota.limit().into(), quota.max_cost().into(), quota.window_micros(), cost.into()];
        let rare = [block_for, waited, charged.into(), stamp];
        let rare = (rare != [0; 4] || self.now.is_some()).then_some(rare).into_iter().flatten();
        for number in usual.into_iter().chain(rare).chain(self.now) {
            text.push(' ');
            text.push_str(itoa::Buffer::new().format(number));
        }
        text
    }
}
