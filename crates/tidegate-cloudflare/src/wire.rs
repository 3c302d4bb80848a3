//! What a Worker and its object say to each other, in postcard's encoding.
//!
//! The two can run different releases, so no byte here may change its meaning. New variants and
//! algorithms go last, where an older release refuses them.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidegate_core::{
    Algorithm::{self, Calendar, FixedWindow, Gcra, Lease, SlidingLog, SlidingWindow, TokenBucket},
    Ask, Counter, Digest, LogSummary, Micros, Op, Period, Quota, Reading, Readings, Usage,
};
use tidegate_store::{Call, Item};

/// Where calls are posted. The path is the protocol's version.
pub(crate) const CALL_URL: &str = "https://tidegate.invalid/v1";
/// An algorithm is sent as its index here.
const ALGORITHMS: [Algorithm; 7] =
    [FixedWindow, SlidingWindow, SlidingLog, TokenBucket, Gcra, Calendar, Lease];
/// The index for a fixed window from first use. The next algorithm's comes after it.
const FROM_FIRST_USE: usize = 7;

#[derive(Serialize, Deserialize)]
enum WireOp {
    Charge,
    Peek,
    Settle(u32, Micros),
    Reset,
    Credit,
}

#[derive(Serialize, Deserialize)]
enum WireUsage {
    Counter(Micros, u32, u32),
    Log(u32, Micros, Micros, Micros),
}

/// The algorithm, the limit, the window or the lease, and the capacity.
type WireQuota = (usize, u32, Micros, u32);
/// The rule, the key, the quota, and then the rest of the ask.
type WireItem<'a> = (&'a str, [u8; 16], WireQuota, (u32, bool, Micros, Micros));

/// `None` for an operation or an algorithm that the protocol lacks.
pub(crate) fn encode_call(call: &Call) -> Option<Vec<u8>> {
    let op = match call.op {
        Op::Charge => WireOp::Charge,
        Op::Peek => WireOp::Peek,
        Op::Settle { charged, stamp } => WireOp::Settle(charged, stamp),
        Op::Reset => WireOp::Reset,
        Op::Credit => WireOp::Credit,
        _ => return None,
    };
    let items = call.items.iter().map(|Item { rule, key, ask }| {
        let Ask { quota, cost, shadow, block_for, waited } = *ask;
        let algorithm = match quota.is_from_first_use() {
            true => FROM_FIRST_USE,
            false => ALGORITHMS.iter().position(|&known| known == quota.algorithm())?,
        };
        let span = quota.lease_micros().unwrap_or(quota.window_micros());
        let quota = (algorithm, quota.limit(), span, quota.max_cost());
        Some((&**rule, key.0, quota, (cost, shadow, block_for, waited)))
    });
    let items: Vec<WireItem<'_>> = items.collect::<Option<_>>()?;
    let bytes = postcard::to_allocvec(&(op, items, call.now)).ok()?;
    // The zone and the anchor of each calendar quota follow the call, so other calls are unchanged.
    let mut calendars = call.items.iter().filter_map(|item| item.ask.quota.zone_and_anchor());
    calendars.try_fold(bytes, |bytes, calendar| postcard::to_extend(&calendar, bytes).ok())
}

/// Takes a calendar quota's zone and anchor off the front of `calendars`.
fn decode_quota(quota: WireQuota, calendars: &mut &[u8]) -> Option<Quota> {
    let (algorithm, limit, span, capacity) = quota;
    let span = Duration::from_micros(span);
    if algorithm == FROM_FIRST_USE {
        return Quota::fixed_window(limit, span).ok()?.from_first_use().ok();
    }
    match *ALGORITHMS.get(algorithm)? {
        Calendar => {
            let (zone, anchor);
            ((zone, anchor), *calendars) = postcard::take_from_bytes(calendars).ok()?;
            let mut quotas = Period::ALL.into_iter().flat_map(|it| Quota::calendar(limit, it));
            quotas.find(|quota| quota.window() == span)?.time_zone(zone).ok()?.anchor(anchor).ok()
        }
        Lease => Some(Quota::in_flight(limit).ok()?.lease(span).ok()?.for_shared_store()),
        algorithm => Quota::of(algorithm, limit, span).ok()?.with_max_cost(capacity).ok(),
    }
}

pub(crate) fn decode_call(bytes: &[u8]) -> Option<Call> {
    let ((op, items, now), mut calendars): ((_, Vec<WireItem<'_>>, _), _) =
        postcard::take_from_bytes(bytes).ok()?;
    let op = match op {
        WireOp::Charge => Op::Charge,
        WireOp::Peek => Op::Peek,
        WireOp::Settle(charged, stamp) => Op::Settle { charged, stamp },
        WireOp::Reset => Op::Reset,
        WireOp::Credit => Op::Credit,
    };
    let items = items.into_iter().map(|(rule, key, quota, (cost, shadow, block_for, waited))| {
        let quota = decode_quota(quota, &mut calendars)?;
        let ask = Ask { quota, cost, shadow, block_for, waited };
        Some(Item { rule: rule.into(), key: Digest(key), ask })
    });
    Some(Call::new(op, items.collect::<Option<Vec<_>>>()?, now, Duration::ZERO))
}

pub(crate) fn encode_readings(readings: &[Reading]) -> Vec<u8> {
    let readings = readings.iter().map(|reading| {
        let usage = match reading.usage {
            Usage::Counter(Counter { spent_at, first, second }) => {
                WireUsage::Counter(spent_at, first, second)
            }
            Usage::Log(log) => WireUsage::Log(log.used, log.frees_at, log.fits_at, log.empty_at),
        };
        (reading.now, reading.ok, usage, reading.blocked_until)
    });
    postcard::to_allocvec(&Vec::from_iter(readings)).expect("numbers serialize")
}

pub(crate) fn decode_readings(bytes: &[u8]) -> Option<Readings> {
    let readings: Vec<_> = postcard::from_bytes(bytes).ok()?;
    let readings = readings.into_iter().map(|(now, ok, usage, blocked_until)| {
        let usage = match usage {
            WireUsage::Counter(spent_at, first, second) => {
                Usage::Counter(Counter { spent_at, first, second })
            }
            WireUsage::Log(used, frees_at, fits_at, empty_at) => {
                Usage::Log(LogSummary { used, frees_at, fits_at, empty_at })
            }
        };
        Reading { now, ok, usage, blocked_until }
    });
    Some(readings.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_keep_their_bytes() {
        let settle = Op::Settle { charged: 3, stamp: 300 };
        let cases: [(_, &[u8], _, [u8; 5]); 7] = [
            (Op::Charge, &[0], Quota::fixed_window(7, "1ms"), [0, 7, 232, 7, 7]),
            (Op::Peek, &[1], Quota::sliding_window(7, "1ms"), [1, 7, 232, 7, 7]),
            (settle, &[2, 3, 172, 2], Quota::sliding_log(7, "1ms"), [2, 7, 232, 7, 7]),
            (
                Op::Reset,
                &[3],
                Quota::token_bucket(7, "1ms").unwrap().capacity(9),
                [3, 7, 232, 7, 9],
            ),
            (Op::Charge, &[0], Quota::gcra(7, "1ms").unwrap().burst(1), [4, 7, 232, 7, 2]),
            (
                Op::Peek,
                &[1],
                Quota::fixed_window(7, "1ms").unwrap().from_first_use(),
                [7, 7, 232, 7, 7],
            ),
            (Op::Credit, &[4], Quota::fixed_window(7, "1ms"), [0, 7, 232, 7, 7]),
        ];
        for (op, op_bytes, quota, quota_bytes) in cases {
            let ask = Ask { quota: quota.unwrap(), cost: 2, shadow: true, block_for: 4, waited: 5 };
            let items = [Item { rule: "api".into(), key: Digest([200; 16]), ask }];
            let call = Call::new(op, items, Some(6), Duration::ZERO);
            let bytes =
                [op_bytes, b"\x01\x03api", &[200; 16], &quota_bytes, &[2, 1, 4, 5, 1, 6]].concat();
            assert_eq!(encode_call(&call).unwrap(), bytes);
            let read = decode_call(&bytes).unwrap();
            assert_eq!((read.op, read.items, read.now), (op, call.items, Some(6)));
            assert!(decode_call(&bytes[..bytes.len() - 1]).is_none());
        }
    }

    #[test]
    fn leases_keep_their_bytes() {
        let quota = Quota::in_flight(7).unwrap().lease("2s").unwrap().for_shared_store();
        let item = Item { rule: "".into(), key: Digest([9; 16]), ask: Ask::new(quota, 1) };
        let call = Call::new(Op::Charge, [item], None, Duration::ZERO);
        let bytes =
            [&[0, 1, 0][..], &[9; 16], &[6, 7, 128, 137, 122, 7], &[1, 0, 0, 0, 0]].concat();
        assert_eq!(encode_call(&call).unwrap(), bytes);
        assert_eq!(decode_call(&bytes).unwrap().items, call.items);
    }

    #[test]
    fn a_calendars_zone_and_anchor_follow_the_call() {
        let quota = Quota::calendar(7, Period::Day).unwrap().time_zone("asia/tokyo").unwrap();
        let item = Item { rule: "".into(), key: Digest([9; 16]), ask: Ask::new(quota, 1) };
        let call = Call::new(Op::Charge, [item], None, Duration::ZERO);
        let quota_bytes = [5, 7, 128, 192, 221, 238, 193, 2, 7];
        let calendar = b"\x0aAsia/Tokyo\x131970-01-01T00:00:00";
        let bytes = [&[0, 1, 0][..], &[9; 16], &quota_bytes, &[1, 0, 0, 0, 0], calendar].concat();
        assert_eq!(encode_call(&call).unwrap(), bytes);
        assert_eq!(decode_call(&bytes).unwrap().items, call.items);
        assert!(decode_call(&bytes[..bytes.len() - 1]).is_none());
    }

    #[test]
    fn readings_keep_their_bytes() {
        let log = LogSummary { used: 5, frees_at: 6, fits_at: 7, empty_at: 8 };
        let readings = [
            Reading::of_counter(Counter { spent_at: 300, first: 3, second: 4 }, true, 9),
            Reading { now: 9, ok: false, usage: Usage::Log(log), blocked_until: 10 },
        ];
        let bytes = [2, 9, 1, 0, 172, 2, 3, 4, 0, 9, 0, 1, 5, 6, 7, 8, 10];
        assert_eq!(encode_readings(&readings), bytes);
        assert_eq!(decode_readings(&bytes).unwrap()[..], readings);
    }
}
