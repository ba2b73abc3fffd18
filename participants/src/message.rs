//! A message, the same on every broker.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use handfast_coordinator::Error;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::value::map_size;
use crate::{Destination, MAX_VALUE_DEPTH, Value};

/// The most bytes in a message's body. A broker may have a lower limit of its own.
pub const MAX_BODY_BYTES: usize = 100 << 20;
/// The most bytes in a message's headers and properties together.
pub const MAX_HEADER_BYTES: usize = 1 << 20;
/// The most bytes in a group's name.
pub const MAX_GROUP_BYTES: usize = 1024;
/// The longest delay: ten years.
pub const MAX_DELAY: Duration = Duration::from_secs(3653 * 24 * 3600);

/// What a message carries.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Body {
    /// Nothing.
    #[default]
    Empty,
    /// Text.
    Text(String),
    /// Binary data.
    Bytes(Bytes),
    /// Typed values by name: a JMS map message.
    Map(BTreeMap<String, Value>),
    /// A body that Handfast forwards but never reads, such as a serialized Java object.
    Opaque {
        /// What the broker that delivered it needs in order to send it on unchanged.
        kind: String,
        /// The content, as it came.
        data: Bytes,
    },
}

impl Body {
    /// The content of an empty, text or binary body.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Empty => Some(&[]),
            Self::Text(text) => Some(text.as_bytes()),
            Self::Bytes(bytes) => Some(bytes),
            Self::Map(_) | Self::Opaque { .. } => None,
        }
    }

    /// The content of an empty or text body, or of a binary one that is valid UTF-8.
    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            other => str::from_utf8(other.as_bytes()?).ok(),
        }
    }

    fn size(&self) -> Option<usize> {
        match self {
            Self::Map(entries) => map_size(entries, MAX_VALUE_DEPTH),
            Self::Opaque { data, .. } => Some(data.len()),
            plain => plain.as_bytes().map(<[u8]>::len),
        }
    }
}

/// Who published a message, and what it belongs to. On a JMS broker each field is the header or
/// the property named in its description.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Envelope {
    /// The type of document in the body (`JMSType`).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub document_type: Option<String>,
    /// A number for this publication (`eventID`). Sending sets it if it is unset.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub event_id: Option<i64>,
    /// The publisher (`pubId`). Sending sets it to the service's name if it is unset.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pub_id: Option<String>,
    /// Who gets the error document if the message fails, instead of the publisher (`errorsTo`).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub errors_to: Option<String>,
    /// The id by which messages are joined (`activation`).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub activation: Option<String>,
    /// A number that matches a reply to its request (`tag`).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<i32>,
}

/// A message.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// The id, which stays the same through redelivery and forwarding. Sending sets it to a UUID
    /// if it is unset. On a JMS broker it is the property `uuid`, or else `JMSMessageID`.
    pub id: Option<String>,
    /// The content.
    pub body: Body,
    /// The application's own headers.
    pub properties: BTreeMap<String, Value>,
    /// Ties a reply to its request.
    pub correlation_id: Option<String>,
    /// Where replies should go.
    pub reply_to: Option<Destination>,
    /// From 0 to 9, higher first. The default is 4.
    pub priority: u8,
    /// When the broker may discard the message, if it has not been delivered.
    pub expires_at: Option<SystemTime>,
    /// How long the broker holds the message back. It is unset on a received message.
    pub delay: Option<Duration>,
    /// Messages of one group are delivered in order, to one consumer at a time.
    pub group: Option<String>,
    /// Who published the message, and what it belongs to.
    pub envelope: Envelope,
}

impl Message {
    /// A message with this body.
    pub fn new(body: Body) -> Self {
        Self {
            id: None,
            body,
            properties: BTreeMap::new(),
            correlation_id: None,
            reply_to: None,
            priority: 4,
            expires_at: None,
            delay: None,
            group: None,
            envelope: Envelope::default(),
        }
    }

    /// A text message.
    pub fn text(text: impl Into<String>) -> Self {
        Self::new(Body::Text(text.into()))
    }

    /// A binary message.
    pub fn bytes(bytes: impl Into<Bytes>) -> Self {
        Self::new(Body::Bytes(bytes.into()))
    }

    /// A text message that holds `value` as JSON.
    pub fn json(value: &(impl Serialize + ?Sized)) -> Result<Self, Error> {
        serde_json::to_string(value)
            .map(Self::text)
            .map_err(|error| Error::Invalid(format!("cannot write the body as JSON: {error}")))
    }

    /// Reads a text or binary body as JSON.
    pub fn parse_json<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let bytes = self.body.as_bytes();
        let bytes = bytes.ok_or_else(|| Error::Invalid("the body is not text or bytes".into()))?;
        serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
            .map_err(|error| Error::Invalid(format!("the body is not the expected JSON: {error}")))
    }

    /// Sets the [id](Self::id).
    pub fn with_id(mut self, id: impl Into<String>) -> Self {
        self.id = Some(id.into());
        self
    }

    /// Sets a [property](Self::properties).
    pub fn with_property(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.properties.insert(name.into(), value.into());
        self
    }

    /// Sets the [correlation id](Self::correlation_id).
    pub fn with_correlation_id(mut self, id: impl Into<String>) -> Self {
        self.correlation_id = Some(id.into());
        self
    }

    /// Sets where [replies](Self::reply_to) should go.
    pub fn with_reply_to(mut self, destination: impl Into<Destination>) -> Self {
        self.reply_to = Some(destination.into());
        self
    }

    /// Sets the [priority](Self::priority).
    pub fn with_priority(mut self, priority: u8) -> Self {
        self.priority = priority;
        self
    }

    /// Makes the message [expire](Self::expires_at) this long from now.
    pub fn with_time_to_live(mut self, time_to_live: Duration) -> Self {
        self.expires_at = SystemTime::now().checked_add(time_to_live);
        self
    }

    /// Sets the [delay](Self::delay).
    pub fn with_delay(mut self, delay: Duration) -> Self {
        self.delay = Some(delay);
        self
    }

    /// Sets the [group](Self::group).
    pub fn with_group(mut self, group: impl Into<String>) -> Self {
        self.group = Some(group.into());
        self
    }

    /// Sets the [document type](Envelope::document_type).
    pub fn with_document_type(mut self, document_type: impl Into<String>) -> Self {
        self.envelope.document_type = Some(document_type.into());
        self
    }

    /// Sets who gets the [error document](Envelope::errors_to).
    pub fn with_errors_to(mut self, client: impl Into<String>) -> Self {
        self.envelope.errors_to = Some(client.into());
        self
    }

    /// Sets the [activation id](Envelope::activation).
    pub fn with_activation(mut self, activation: impl Into<String>) -> Self {
        self.envelope.activation = Some(activation.into());
        self
    }

    /// Fills in what every sent message has.
    pub(crate) fn stamp(&mut self, service: &str) {
        self.id
            .get_or_insert_with(|| uuid::Uuid::new_v4().to_string());
        let envelope = &mut self.envelope;
        // 53 bits, so that a reader of JSON gets the number exactly.
        envelope
            .event_id
            .get_or_insert_with(|| rand::random_range(1..1 << 53));
        envelope.pub_id.get_or_insert_with(|| service.to_owned());
    }

    /// Checks the limits that hold on every broker.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        let too_deep = || Error::Invalid(format!("values nest more than {MAX_VALUE_DEPTH} deep"));
        let Envelope {
            document_type,
            pub_id,
            errors_to,
            activation,
            ..
        } = &self.envelope;
        let texts = [
            &self.id,
            &self.correlation_id,
            document_type,
            pub_id,
            errors_to,
            activation,
        ];
        let header_bytes = map_size(&self.properties, MAX_VALUE_DEPTH).ok_or_else(too_deep)?
            + texts.into_iter().flatten().map(String::len).sum::<usize>();
        let seconds = |delay: Duration| usize::try_from(delay.as_secs()).unwrap_or(usize::MAX);
        let limits = [
            (
                "the body's size in bytes",
                self.body.size().ok_or_else(too_deep)?,
                MAX_BODY_BYTES,
            ),
            ("the headers' size in bytes", header_bytes, MAX_HEADER_BYTES),
            (
                "the group's size in bytes",
                self.group.as_ref().map_or(0, String::len),
                MAX_GROUP_BYTES,
            ),
            ("the priority", self.priority.into(), 9),
            (
                "the delay in seconds",
                self.delay.map_or(0, seconds),
                seconds(MAX_DELAY),
            ),
        ];
        match limits.into_iter().find(|(_, actual, limit)| actual > limit) {
            None => Ok(()),
            Some((what, actual, limit)) => Err(Error::Invalid(format!(
                "cannot send the message: {what} is {actual}, and the limit is {limit}"
            ))),
        }
    }
}
