//! Arguments such as `mq/in`.

use std::fmt;
use std::str::FromStr;

/// A resource's name, and a destination or a source on it.
#[derive(Clone, Debug)]
pub struct Address<T> {
    pub resource: String,
    pub place: T,
}

impl<T: FromStr<Err: fmt::Display>> FromStr for Address<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (resource, place) = text
            .split_once('/')
            .ok_or("expected RESOURCE/QUEUE, as in mq/in")?;
        Ok(Self {
            resource: resource.to_owned(),
            place: place.parse().map_err(|error: T::Err| error.to_string())?,
        })
    }
}

impl<T: fmt::Display> fmt::Display for Address<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.resource, self.place)
    }
}
