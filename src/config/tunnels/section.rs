//! A TOML table whose errors know their line. Keys match in any case, with `-` for `_`.

use std::collections::BTreeMap;

use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use crate::config::Mistake;
use crate::config::values::suggest;

pub(super) type Value<'a> = Spanned<DeValue<'a>>;

/// Where each line starts.
pub(super) struct Lines(Vec<usize>);

impl Lines {
    pub(super) fn new(text: &str) -> Self {
        Self(text.match_indices('\n').map(|(at, _)| at).collect())
    }

    pub(super) fn number(&self, offset: usize) -> usize {
        self.0.partition_point(|&newline| newline < offset) + 1
    }

    pub(super) fn mistake<T>(&self, at: &Spanned<T>, message: String) -> Mistake {
        Mistake {
            line: self.number(at.span().start),
            message,
        }
    }

    pub(super) fn table<'a>(
        &self,
        key: &Spanned<DeString<'_>>,
        value: &'a Value<'a>,
    ) -> Result<&'a DeTable<'a>, Mistake> {
        let message = || {
            format!(
                "expected a heading such as [tunnels.NAME] for {:?}",
                key.get_ref()
            )
        };
        (value.get_ref().as_table()).ok_or_else(|| self.mistake(key, message()))
    }
}

pub(super) struct Section<'a> {
    lines: &'a Lines,
    heading: usize,
    values: BTreeMap<&'static str, &'a Value<'a>>,
}

impl<'a> Section<'a> {
    /// `other_names` pairs what other programs call a setting with its key here.
    pub(super) fn new(
        lines: &'a Lines,
        heading: usize,
        table: &'a DeTable<'a>,
        keys: &[&'static str],
        other_names: &[(&str, &str)],
    ) -> Result<Self, Mistake> {
        let mut values = BTreeMap::new();
        for (written, value) in table {
            let word = written.get_ref().to_ascii_lowercase().replace('-', "_");
            let Some(&key) = keys.iter().find(|key| **key == word) else {
                let meant = other_names.iter().find(|(other, _)| *other == word);
                let hint = suggest(meant.map_or(&word, |(_, key)| key), keys.iter().copied());
                let message = format!("unknown key {:?}; {hint}", written.get_ref());
                return Err(lines.mistake(written, message));
            };
            if values.insert(key, value).is_some() {
                return Err(lines.mistake(written, format!("`{key}` is set twice")));
            }
        }
        Ok(Self {
            lines,
            heading,
            values,
        })
    }

    /// The key's line, or the heading's if it is not set.
    pub(super) fn line(&self, key: &str) -> usize {
        (self.values.get(key)).map_or(self.heading, |value| self.lines.number(value.span().start))
    }

    pub(super) fn mistake(&self, key: &str, message: &str) -> Mistake {
        Mistake {
            line: self.line(key),
            message: format!("{key}: {message}"),
        }
    }

    pub(super) fn optional<T>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Mistake> {
        let value = self.values.get(key);
        value
            .map(|value| self.scalar(key, value, &parse))
            .transpose()
    }

    pub(super) fn required<T>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<T, Mistake> {
        self.optional(key, parse)?.ok_or_else(|| self.missing(key))
    }

    pub(super) fn missing(&self, key: &str) -> Mistake {
        self.mistake(key, "this setting is required, and is missing")
    }

    /// An array, or one string with commas. Empty only if the key is not set.
    pub(super) fn list<T>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Vec<T>, Mistake> {
        let Some(&value) = self.values.get(key) else {
            return Ok(Vec::new());
        };
        let elements = match value.get_ref() {
            DeValue::Array(array) if array.is_empty() => {
                return Err(self.mistake(key, "the list is empty"));
            }
            DeValue::Array(array) => &array[..],
            _ => std::slice::from_ref(value),
        };
        let parts = |text: &str| text.split(',').map(|part| parse(part.trim())).collect();
        let mut list = Vec::new();
        for element in elements {
            list.append(&mut self.scalar(key, element, parts)?);
        }
        Ok(list)
    }

    fn scalar<T>(
        &self,
        key: &str,
        value: &Value<'_>,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<T, Mistake> {
        match value.get_ref() {
            DeValue::String(text) => parse(text.trim()),
            DeValue::Integer(number) if number.radix() == 10 => parse(number.as_str()),
            DeValue::Boolean(flag) => parse(&flag.to_string()),
            _ => Err("expected one value, in quotes".into()),
        }
        .map_err(|why| self.lines.mistake(value, format!("{key}: {why}")))
    }
}
