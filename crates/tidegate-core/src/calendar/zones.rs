//! Time zones and dates, from jiff and the database that it bundles.

use std::sync::{LazyLock, OnceLock};

use jiff::{
    SignedDuration, Span,
    civil::{self, DateTime},
    fmt::temporal::Pieces,
    tz::{TimeZone, TimeZoneDatabase},
};

use super::{Edges, Period, Schedule};
use crate::{Micros, time::DAY};

const LOCAL_EPOCH: DateTime = civil::datetime(1970, 1, 1, 0, 0, 0, 0);
/// Over the 400 years after which the calendar repeats.
const MEAN_MONTH: Micros = DAY * 146_097 / 4_800;

/// Every zone's name in lower case, in order, and its rules once they have been needed.
static ZONES: LazyLock<Vec<(String, OnceLock<TimeZone>)>> = LazyLock::new(|| {
    let database = TimeZoneDatabase::bundled();
    let mut names = Vec::from_iter(database.available().map(|name| name.as_str().to_lowercase()));
    names.sort();
    names.into_iter().map(|name| (name, OnceLock::new())).collect()
});

pub(super) fn find(name: &str) -> Result<u32, String> {
    let wanted = || name.bytes().map(|byte| byte.to_ascii_lowercase());
    let found = ZONES.binary_search_by(|(known, _)| known.bytes().cmp(wanted()));
    found.map(|number| number as u32).map_err(|_| {
        format!(r#"{name:?} is not the IANA name of a zone, such as "Europe/Berlin" or "UTC""#)
    })
}

fn zone(number: u32) -> &'static TimeZone {
    let (name, zone) = &ZONES[number as usize];
    zone.get_or_init(|| TimeZoneDatabase::bundled().get(name).expect("the database lists the zone"))
}

pub(super) fn parse_anchor(text: &str) -> Result<Micros, String> {
    const ACCEPTED: &str = r#"write a local date or date-time from 1970 on, such as "2026-01-31" or "2026-01-31T09:00:00""#;
    let pieces = Pieces::parse(text).map_err(|_| format!("{text:?} is not a date; {ACCEPTED}"))?;
    if pieces.offset().is_some() || pieces.time_zone_annotation().is_some() {
        return Err(format!("{text:?} has a zone, which belongs in `time_zone`; {ACCEPTED}"));
    }
    let anchor = pieces.date().to_datetime(pieces.time().unwrap_or_default());
    let since_epoch = anchor.duration_since(LOCAL_EPOCH).as_micros();
    Micros::try_from(since_epoch).map_err(|_| format!("{text:?} is too early; {ACCEPTED}"))
}

fn local_time(anchor: Micros) -> DateTime {
    LOCAL_EPOCH + SignedDuration::from_micros(anchor.cast_signed())
}

pub(super) fn describe(schedule: Schedule) -> (String, String) {
    let name = zone(schedule.zone).iana_name().unwrap_or("UTC");
    (name.to_owned(), local_time(schedule.anchor).to_string())
}

#[cold]
pub(super) fn edges(schedule: Schedule, now: Micros) -> Edges {
    let (zone, anchor) = (zone(schedule.zone), local_time(schedule.anchor));
    let (period, mean_length) = match schedule.period {
        Period::Month => (Span::new().months(1), MEAN_MONTH),
        Period::Year => (Span::new().years(1), 12 * MEAN_MONTH),
        other => (Span::new().days((other.usual_length() / DAY) as i64), other.usual_length()),
    };
    // Always counted from the anchor, so that a short month does not move the later edges.
    let edge = |periods: i64| {
        let time = zone.to_timestamp(anchor + period * periods);
        time.expect("the year is within jiff's range").as_microsecond()
    };
    let now = now.min(1 << 53).cast_signed();
    let mut periods = (now - schedule.anchor.cast_signed()).div_euclid(mean_length.cast_signed());
    let mut start = edge(periods);
    while start > now {
        periods -= 1;
        start = edge(periods);
    }
    let mut later = (periods + 1..).map(edge);
    let end = later.by_ref().find(|&edge| {
        start = if edge <= now { edge } else { start };
        edge > now
    });
    // Two edges coincide where a zone has skipped a whole day.
    let next_end = later.find(|&edge| Some(edge) > end);
    [Some(start), end, next_end].map(|edge| edge.unwrap_or_default().max(0).cast_unsigned())
}
