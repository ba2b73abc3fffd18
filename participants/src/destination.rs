//! Where messages go, and where they are taken from.

use std::fmt;
use std::str::FromStr;

use handfast_coordinator::Error;
use serde::{Deserialize, Serialize};

/// The most bytes in the name of a queue, a topic or a subscription.
pub const MAX_NAME_BYTES: usize = 200;

/// Where a message is sent. A string converts to a queue; [`str::parse`] also reads
/// `topic:NAME`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Destination {
    /// Each message goes to one consumer.
    Queue(String),
    /// Each message goes to every subscription that exists when it is sent.
    Topic(String),
    /// A JMS client's temporary queue, as found in a message's reply-to.
    TemporaryQueue(String),
    /// A JMS client's temporary topic, as found in a message's reply-to.
    TemporaryTopic(String),
}

impl Destination {
    /// A topic.
    pub fn topic(name: impl Into<String>) -> Self {
        Self::Topic(name.into())
    }

    /// Checks that the name is one destination on every broker: letters, digits and `. _ - /`,
    /// up to [`MAX_NAME_BYTES`]. That rules out the brokers' wildcards, lists and options.
    pub fn validate(&self) -> Result<(), Error> {
        match self {
            Self::Queue(name) | Self::Topic(name) => validate_name(name, ""),
            Self::TemporaryQueue(name) | Self::TemporaryTopic(name) => validate_name(name, ":"),
        }
    }
}

/// Where a consumer takes messages from. A string converts to a queue; [`str::parse`] also reads
/// `topic:NAME:SUBSCRIPTION`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// A queue.
    Queue(String),
    /// A durable subscription, which collects a topic's messages while nobody consumes.
    Subscription {
        /// The topic.
        topic: String,
        /// The subscription's name.
        name: String,
    },
}

impl Source {
    /// A durable subscription to a topic.
    pub fn subscription(topic: impl Into<String>, name: impl Into<String>) -> Self {
        Self::Subscription {
            topic: topic.into(),
            name: name.into(),
        }
    }

    /// The destination whose messages arrive here.
    pub fn destination(&self) -> Destination {
        match self {
            Self::Queue(name) => Destination::Queue(name.clone()),
            Self::Subscription { topic, .. } => Destination::Topic(topic.clone()),
        }
    }

    /// Checks the names, as [`Destination::validate`] does.
    pub fn validate(&self) -> Result<(), Error> {
        match self {
            Self::Queue(name) => validate_name(name, ""),
            Self::Subscription { topic, name } => {
                validate_name(topic, "").and(validate_name(name, ""))
            }
        }
    }
}

fn validate_name(name: &str, also_allowed: &str) -> Result<(), Error> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES {
        return Err(Error::Invalid(format!(
            "the name of a queue, topic or subscription has 1 to {MAX_NAME_BYTES} bytes, not {}",
            name.len()
        )));
    }
    let is_allowed =
        |c: char| c.is_alphanumeric() || "._-/".contains(c) || also_allowed.contains(c);
    match name.chars().find(|&c| !is_allowed(c)) {
        None => Ok(()),
        Some(c) => Err(Error::Invalid(format!(
            "{name:?} cannot name a queue, topic or subscription: it contains {c:?}; \
             use letters, digits and . _ - /"
        ))),
    }
}

macro_rules! strings_are_queues {
    ($($type:ty),*) => {$(
        impl From<&str> for $type {
            fn from(name: &str) -> Self {
                Self::Queue(name.to_owned())
            }
        }

        impl From<&String> for $type {
            fn from(name: &String) -> Self {
                Self::Queue(name.clone())
            }
        }

        impl From<String> for $type {
            fn from(name: String) -> Self {
                Self::Queue(name)
            }
        }

        impl From<&$type> for $type {
            fn from(other: &$type) -> Self {
                other.clone()
            }
        }
    )*};
}

strings_are_queues!(Destination, Source);

impl FromStr for Destination {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let destination = text
            .strip_prefix("topic:")
            .map_or_else(|| text.into(), Self::topic);
        destination.validate().map(|()| destination)
    }
}

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let source = match text.strip_prefix("topic:").map(|rest| rest.split_once(':')) {
            None => text.into(),
            Some(Some((topic, name))) => Self::subscription(topic, name),
            Some(None) => {
                return Err(Error::Invalid(format!(
                    "{text:?} names no subscription; write topic:NAME:SUBSCRIPTION"
                )));
            }
        };
        source.validate().map(|()| source)
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queue(name) => f.write_str(name),
            Self::Topic(name) => write!(f, "topic:{name}"),
            Self::TemporaryQueue(name) => write!(f, "temporary-queue:{name}"),
            Self::TemporaryTopic(name) => write!(f, "temporary-topic:{name}"),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queue(name) => f.write_str(name),
            Self::Subscription { topic, name } => write!(f, "topic:{topic}:{name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn broker_syntax_is_refused_in_names() {
        for name in [
            "", "a,b", "a.>", "a.*", "a.#", "a?x=1", "a::b", "a b", "a'b", "a\n",
        ] {
            assert!(Destination::from(name).validate().is_err(), "{name:?}");
            assert!(
                Source::subscription("t", name).validate().is_err(),
                "{name:?}"
            );
        }
        assert!(
            Destination::from("commandes/payées.v2_a-b")
                .validate()
                .is_ok()
        );
    }

    #[test]
    fn text_forms_round_trip() {
        for text in ["in", "topic:prices"] {
            assert_eq!(text.parse::<Destination>().unwrap().to_string(), text);
        }
        for text in ["in", "topic:prices:audit"] {
            assert_eq!(text.parse::<Source>().unwrap().to_string(), text);
        }
        assert!("topic:prices".parse::<Source>().is_err());
    }
}
