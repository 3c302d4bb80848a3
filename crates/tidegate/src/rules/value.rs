//! The values that only a rules file has: instants and lists.

use std::time::{Duration, SystemTime};

use tidegate_core::value::{Read, expected};
use toml::{Value, value::Offset};

/// A date and time with its offset from UTC, as text or as TOML's own.
pub(super) fn instant(value: Value) -> Read<SystemTime> {
    let read = || {
        let written =
            value.as_datetime().copied().or_else(|| value.as_str()?.trim().parse().ok())?;
        let (date, time) = (written.date?, written.time?);
        let (hour, minute, second) = (time.hour, time.minute, time.second.unwrap_or(0));
        let local =
            humantime::parse_rfc3339(&format!("{date}T{hour:02}:{minute:02}:{second:02}Z")).ok()?;
        let minutes = if let Offset::Custom { minutes } = written.offset? { minutes } else { 0 };
        let ahead = Duration::from_secs(u64::from(minutes.unsigned_abs()) * 60);
        if minutes < 0 { local.checked_add(ahead) } else { local.checked_sub(ahead) }
    };
    let accepted = r#"a date and a time with an offset, such as "2027-03-01T00:00:00Z""#;
    read().map_or_else(|| expected(accepted, &value), Ok)
}

/// A list, or what the environment has in place of one: text with commas, numbered variables
/// (`ROUTES__0`), or a single value.
pub(super) fn list<T>(read: impl Fn(Value) -> Read<T>) -> impl Fn(Value) -> Read<Vec<T>> {
    let place = |name: &String| name.parse::<usize>().ok();
    move |value| {
        let values = match value {
            Value::Array(values) => values,
            Value::String(text) => split_at_commas(&text).into_iter().map(Value::from).collect(),
            Value::Table(table)
                if !table.is_empty() && table.keys().all(|name| place(name).is_some()) =>
            {
                let mut numbered: Vec<_> = table.into_iter().collect();
                numbered.sort_by_key(|(name, _)| place(name));
                numbered.into_iter().map(|(_, value)| value).collect()
            }
            single => vec![single],
        };
        values.into_iter().map(&read).collect()
    }
}

/// A comma inside a route's path stays, unless another route follows it.
fn split_at_commas(text: &str) -> Vec<String> {
    let mut items: Vec<(String, bool)> = Vec::new();
    for piece in text.split(',') {
        let is_route = piece.split_whitespace().any(|word| word.starts_with('/'));
        match items.last_mut() {
            _ if piece.trim().is_empty() => {}
            Some((route, true)) if !is_route && !piece.starts_with(' ') => {
                route.extend([",", piece])
            }
            _ => items.push((piece.trim().to_owned(), is_route)),
        }
    }
    items.into_iter().map(|(item, _)| item).collect()
}

pub(super) fn at_least_one<T>(read: impl Fn(Value) -> Read<T>) -> impl Fn(Value) -> Read<Vec<T>> {
    let read_all = list(read);
    move |value| match read_all(value)? {
        none if none.is_empty() => Err("the list is empty; fill it, or leave the field out".into()),
        values => Ok(values),
    }
}
