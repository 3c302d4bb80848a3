//! The values of a rules file or a quota, in the forms that files and the environment give them.
//!
//! `tidegate` reads its rules with these too. They are not part of the supported API.

use serde::{Deserialize, Deserializer, de::Error};
use toml::{Table, Value};

use crate::ConfigError;

pub type Read<T> = Result<T, String>;

/// A table from any self-describing format. A null, which TOML lacks, is a field left out.
pub fn deserialize_table<'de, D: Deserializer<'de>>(source: D) -> Result<Table, D::Error> {
    fn drop_nulls(value: &mut serde_json::Value) {
        if let Some(fields) = value.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        value.as_array_mut().into_iter().flatten().for_each(drop_nulls);
    }
    let mut value = serde_json::Value::deserialize(source)?;
    drop_nulls(&mut value);
    Table::deserialize(value).map_err(D::Error::custom)
}

/// A table with no unknown field.
pub struct Fields(Table);

impl Fields {
    pub fn new(table: Table, known: &[&str]) -> Result<Self, ConfigError> {
        match table.keys().find(|field| !known.contains(&field.as_str())) {
            Some(unknown) => Err(ConfigError::new(
                unknown,
                format!("unknown field; accepted: {}", known.join(", ")),
            )),
            None => Ok(Self(table)),
        }
    }

    /// Takes `field` if it is this word, and says whether it was.
    pub fn take_word(&mut self, field: &str, wanted: &str) -> bool {
        self.0.get(field).is_some_and(|value| word(value) == wanted)
            && self.0.remove(field).is_some()
    }

    pub fn take<T>(
        &mut self,
        field: &str,
        read: impl Fn(Value) -> Read<T>,
    ) -> Result<Option<T>, ConfigError> {
        self.0.remove(field).map(read).transpose().map_err(|reason| ConfigError::new(field, reason))
    }
}

pub fn expected<T>(what: &str, found: &Value) -> Read<T> {
    let found = match found {
        Value::String(text) => format!("the text {text:?}"),
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => format!("{number:?}"),
        Value::Boolean(flag) => flag.to_string(),
        other => format!("a value of type {}", other.type_str()),
    };
    Err(format!("expected {what}, found {found}"))
}

pub fn table(value: Value) -> Read<Table> {
    match value {
        Value::Table(table) => Ok(table),
        other => expected("a table", &other),
    }
}

pub fn text(value: Value) -> Read<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Integer(digits) => Ok(digits.to_string()),
        other => expected("text in quotes", &other),
    }
}

/// Text such as `"90s"`, or the table that serde makes of a `Duration`.
pub fn span(value: Value) -> Read<String> {
    let part = |name| value.get(name).and_then(Value::as_integer);
    match (part("secs").zip(part("nanos")), value) {
        (Some((seconds, nanos)), _) => Ok(format!("{seconds}s {nanos}ns")),
        (_, Value::String(text)) => Ok(text),
        (_, other) => {
            expected(r#"a number and a unit in quotes, such as "90s" or "15 min""#, &other)
        }
    }
}

/// A date or a date-time, as text or as TOML's own. The quota that takes it checks it.
pub fn local_time(value: Value) -> Read<String> {
    value.as_datetime().map(ToString::to_string).map_or_else(|| text(value), Ok)
}

pub fn flag(value: Value) -> Read<bool> {
    match &*word(&value) {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => expected("true or false", &value),
    }
}

pub fn number(value: Value) -> Read<u32> {
    let number = word(&value).replace('_', "").parse();
    number.or_else(|_| expected(&format!("a whole number up to {}", u32::MAX), &value))
}

/// A single value as lower-case text, whichever type its source gave it.
fn word(value: &Value) -> String {
    match value {
        Value::String(text) => text.trim().to_ascii_lowercase(),
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        Value::Boolean(flag) => flag.to_string(),
        _ => String::new(),
    }
}

/// Letter case, surrounding spaces and the choice of `-`, `_` or a space do not matter.
pub fn one_of<'a, T: Clone>(choices: &'a [(&str, T)]) -> impl Fn(Value) -> Read<T> + 'a {
    move |value| {
        let word = word(&value).replace(['_', ' '], "-");
        match choices.iter().find(|(name, _)| *name == word) {
            Some((_, choice)) => Ok(choice.clone()),
            None => {
                let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
                expected(&format!("one of {}", names.join(", ")), &value)
            }
        }
    }
}
