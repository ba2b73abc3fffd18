//! The typed values of properties and map bodies.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// How deep maps and lists may nest in a [`Value`].
pub const MAX_VALUE_DEPTH: usize = 32;

/// A property's value, or an entry's in a map body. The types are those of JMS.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Value {
    /// No value.
    Null,
    /// A boolean.
    Bool(bool),
    /// An 8-bit integer.
    Byte(i8),
    /// A 16-bit integer.
    Short(i16),
    /// A 32-bit integer.
    Int(i32),
    /// A 64-bit integer.
    Long(i64),
    /// A 32-bit float.
    Float(#[serde(with = "as_text")] f32),
    /// A 64-bit float.
    Double(#[serde(with = "as_text")] f64),
    /// One UTF-16 code unit: a Java `char`.
    Char(u16),
    /// Text.
    String(String),
    /// Binary data.
    Bytes(Vec<u8>),
    /// A list of values.
    List(Vec<Value>),
    /// Values by name.
    Map(BTreeMap<String, Value>),
}

impl Value {
    /// The text, if this is a string.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }

    /// The number, if this is an integer of any width.
    pub fn as_i64(&self) -> Option<i64> {
        match *self {
            Self::Byte(number) => Some(number.into()),
            Self::Short(number) => Some(number.into()),
            Self::Int(number) => Some(number.into()),
            Self::Long(number) => Some(number),
            _ => None,
        }
    }

    /// Roughly the bytes that the value takes, or `None` if it nests deeper than `depth`.
    pub(crate) fn size(&self, depth: usize) -> Option<usize> {
        match self {
            Self::String(text) => Some(text.len()),
            Self::Bytes(bytes) => Some(bytes.len()),
            Self::List(items) => {
                let depth = depth.checked_sub(1)?;
                items.iter().map(|item| Some(1 + item.size(depth)?)).sum()
            }
            Self::Map(entries) => map_size(entries, depth.checked_sub(1)?),
            _ => Some(8),
        }
    }
}

pub(crate) fn map_size(entries: &BTreeMap<String, Value>, depth: usize) -> Option<usize> {
    let sizes = entries
        .iter()
        .map(|(key, value)| Some(key.len() + value.size(depth)?));
    sizes.sum()
}

macro_rules! value_from {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

value_from!(
    bool => Bool, i8 => Byte, i16 => Short, i32 => Int, i64 => Long, u32 => Long, f32 => Float,
    f64 => Double, String => String, &str => String, Vec<u8> => Bytes
);

/// JSON numbers cannot hold NaN or the infinities.
mod as_text {
    use std::fmt::{Debug, Display};
    use std::str::FromStr;

    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(number: &impl Debug, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&format_args!("{number:?}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
        from: D,
    ) -> Result<T, D::Error> {
        String::deserialize(from)?
            .parse()
            .map_err(de::Error::custom)
    }
}
