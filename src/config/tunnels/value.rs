//! Lets serde read a tunnel's values as ikeep.toml takes them: a number or a flag may be in
//! quotes, a list may be one string with commas, and an error knows its place.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::SeqDeserializer;
use serde::de::{self, Deserialize, Deserializer, IntoDeserializer, Visitor};
use toml::de::DeValue;

use crate::ike::limits;

const MAX_BYTES: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("{message}")]
    Invalid { at: Option<usize>, message: String },
    #[error("{0}: this setting is required, and is missing")]
    Missing(&'static str),
    /// With the keys that there are.
    #[error("unknown key")]
    Unknown(&'static [&'static str]),
}

impl de::Error for Error {
    fn custom<T: fmt::Display>(message: T) -> Self {
        let message = message.to_string();
        Self::Invalid { at: None, message }
    }

    fn missing_field(key: &'static str) -> Self {
        Self::Missing(key)
    }

    fn unknown_field(_: &str, keys: &'static [&'static str]) -> Self {
        Self::Unknown(keys)
    }
}

/// A value as it is written, at an offset in the file.
#[derive(Clone, Copy)]
pub(super) struct Written<'a> {
    pub key: &'static str,
    pub at: usize,
    pub toml: &'a str,
}

/// A single value, or one entry of a list.
struct Item<'a> {
    key: &'static str,
    at: usize,
    text: Option<&'a str>,
}

impl<'a> Written<'a> {
    fn item<'b>(self, offset: usize, text: Option<&'b str>) -> Item<'b> {
        let (key, at) = (self.key, self.at + offset);
        Item { key, at, text }
    }

    fn parse(self) -> Result<toml::Spanned<DeValue<'a>>, Error> {
        DeValue::parse(self.toml).map_err(|error| self.item(0, None).error(error.message()))
    }
}

impl Item<'_> {
    fn error(&self, why: impl fmt::Display) -> Error {
        let (at, message) = (Some(self.at), format!("{}: {why}", self.key));
        Error::Invalid { at, message }
    }
}

fn text<'a>(value: &'a DeValue<'_>) -> Option<&'a str> {
    match value {
        DeValue::String(text) => Some(text),
        DeValue::Integer(number) if number.radix() == 10 => Some(number.as_str()),
        DeValue::Boolean(flag) => Some(if *flag { "true" } else { "false" }),
        _ => None,
    }
}

impl<'de> Deserializer<'de> for Written<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let value = self.parse()?;
        self.item(0, text(value.get_ref())).deserialize_any(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let value = self.parse()?;
        let elements = match value.get_ref() {
            DeValue::Array(array) => array,
            _ => std::slice::from_ref(&value),
        };
        let items = elements.iter().flat_map(|element| {
            let text = text(element.get_ref());
            let parts = text.unwrap_or_default().split(',');
            parts.map(move |part| self.item(element.span().start, text.and(Some(part))))
        });
        let whole = self.item(0, None);
        match items.clone().take(limits::CONNECTIONS + 1).count() {
            0 => Err(whole.error("the list is empty")),
            1..=limits::CONNECTIONS => visitor.visit_seq(SeqDeserializer::new(items)),
            _ => Err(whole.error("a list has at most 65,536 entries")),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl<'de> Deserializer<'de> for Item<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.text.map(str::trim) {
            None => Err(self.error("expected one value, in quotes")),
            Some(text) if text.len() > MAX_BYTES => {
                Err(self.error("a value has at most 4,096 bytes"))
            }
            Some(text) => visitor
                .visit_str(text)
                .map_err(|why: Error| self.error(why)),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct tuple tuple_struct map struct enum identifier ignored_any option seq
    }
}

impl IntoDeserializer<'_, Error> for Written<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl IntoDeserializer<'_, Error> for Item<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// A type that has a spelling in ikeep.toml. The error says what was expected.
pub(super) trait Spelled: Sized {
    fn read(text: &str) -> Result<Self, String>;
}

/// A value that serde reads by its spelling.
pub(super) struct Is<T>(pub T);

impl<'de, T: Spelled> Deserialize<'de> for Is<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Is(PhantomData))
    }
}

impl<T: Spelled> Visitor<'_> for Is<PhantomData<T>> {
    type Value = Is<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("text")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Is<T>, E> {
        T::read(text).map(Is).map_err(E::custom)
    }
}
