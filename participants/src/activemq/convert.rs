//! Between Handfast's messages and JMS's.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use handfast_coordinator::ResourceError;

use super::failure::unsendable;
use super::openwire::body::{self, Content};
use super::openwire::value::{Map, Primitive, decode_map, encode_map};
use super::openwire::{Address, Dispatch, Packed, WireMessage, message_type};
use super::settings::Kind;
use crate::{Body, Destination, Envelope, Message, Value};

const ID: &str = "uuid";
const EVENT_ID: &str = "eventID";
const PUB_ID: &str = "pubId";
const ERRORS_TO: &str = "errorsTo";
const ACTIVATION: &str = "activation";
const TAG: &str = "tag";
const DELAY: &str = "AMQ_SCHEDULED_DELAY";
/// Holds the raw properties of a message when they are corrupt or past the decoder's limits.
const UNREADABLE: &str = "unreadableProperties";

/// Whether Classic's scheduler would take a message with this property.
fn is_scheduling(name: &str) -> bool {
    name.starts_with("AMQ_SCHEDULED_")
}

/// Encodes a send, or refuses what this kind of broker would lose or change.
pub(super) fn to_send(
    kind: Kind,
    to: &Destination,
    message: Message,
) -> Result<Packed, ResourceError> {
    let delay = message.delay.filter(|delay| !delay.is_zero());
    check_fit(kind, delay, &message.properties)?;
    let Envelope {
        document_type,
        event_id,
        pub_id,
        errors_to,
        activation,
        tag,
    } = message.envelope;
    let own = [
        (ID, message.id.map(Value::String)),
        (EVENT_ID, event_id.map(Value::Long)),
        (PUB_ID, pub_id.map(Value::String)),
        (ERRORS_TO, errors_to.map(Value::String)),
        (ACTIVATION, activation.map(Value::String)),
        (TAG, tag.map(Value::Int)),
        (DELAY, delay.map(|delay| Value::Long(millis(delay)))),
    ];
    let mut properties = to_map(message.properties);
    for (name, value) in own {
        if let Some(value) = value {
            properties.retain(|(other, _)| other != name);
            properties.push((name.to_owned(), to_primitive(value)));
        }
    }

    let (message_type, compressed, content) = encode_body(message.body)?;
    let wire = WireMessage {
        kind: message_type,
        group: message.group,
        correlation_id: message.correlation_id,
        // 0 would mean never.
        expiration: message
            .expires_at
            .map_or(0, |time| epoch_millis(time).max(1)),
        priority: message.priority,
        reply_to: message.reply_to.as_ref().map(to_address).transpose()?,
        timestamp: epoch_millis(SystemTime::now()),
        jms_type: document_type,
        content,
        properties: Some(encode_map(&properties).map_err(unsendable)?),
        compressed,
    };
    Packed::new(&to_address(to)?, &wire).map_err(unsendable)
}

fn check_fit(
    kind: Kind,
    delay: Option<Duration>,
    properties: &BTreeMap<String, Value>,
) -> Result<(), ResourceError> {
    if kind == Kind::Classic
        && (delay.is_some() || properties.keys().any(|name| is_scheduling(name)))
    {
        return Err(ResourceError::permanent(
            "ActiveMQ Classic cannot delay a message in a transaction: it would lose the message \
             if it restarted between the prepare and the commit",
        ));
    }
    let is_mangled = |(name, value): &(&String, &Value)| {
        name.is_empty() || matches!(value, Value::Bytes(_) | Value::List(_) | Value::Map(_))
    };
    match properties.iter().find(is_mangled) {
        Some((name, _)) if kind == Kind::Artemis => Err(ResourceError::permanent(format!(
            "Artemis would not deliver the property {name:?} unchanged: a property needs a name, \
             and cannot hold bytes, a list or a map"
        ))),
        _ => Ok(()),
    }
}

/// The type of message, whether it is compressed, and its content.
fn encode_body(body: Body) -> Result<(u8, bool, Option<Bytes>), ResourceError> {
    let (kind, content) = match body {
        Body::Empty => return Ok((message_type::PLAIN, false, None)),
        Body::Text(text) => (message_type::TEXT, body::encode_text(&text)),
        Body::Bytes(bytes) => (message_type::BYTES, Ok(bytes)),
        Body::Map(entries) => (message_type::MAP, encode_map(&to_map(entries))),
        Body::Opaque { kind, data } => {
            let (kind, compressed) = (message_type::PLAIN..=message_type::BLOB)
                .flat_map(|kind| [(kind, false), (kind, true)])
                .find(|&(candidate, compressed)| opaque_kind(candidate, compressed) == kind)
                .ok_or_else(|| {
                    ResourceError::permanent(format!(
                        "ActiveMQ cannot carry a body of the kind {kind:?}"
                    ))
                })?;
            return Ok((kind, compressed, Some(data).filter(|data| !data.is_empty())));
        }
    };
    Ok((kind, false, Some(content.map_err(unsendable)?)))
}

fn opaque_kind(kind: u8, compressed: bool) -> String {
    let name = match kind {
        message_type::BYTES => "bytes",
        message_type::MAP => "map",
        message_type::OBJECT => "object",
        message_type::STREAM => "stream",
        message_type::TEXT => "text",
        message_type::BLOB => "blob",
        _ => "plain",
    };
    format!("openwire/{name}{}", if compressed { "+zlib" } else { "" })
}

/// Reads a delivery. This cannot fail: a body that is unreadable, or inflates past `limit`, stays
/// opaque, so that the message can still be forwarded or dead-lettered whole.
pub(super) fn received(dispatch: &Dispatch, limit: usize) -> Message {
    let wire = &dispatch.message;
    let data = wire.content.clone().unwrap_or_default();
    let mut message = Message::new(match body::decode(wire, limit.min(crate::MAX_BODY_BYTES)) {
        Ok(Some(Content::Text(text))) => Body::Text(text),
        Ok(Some(Content::Bytes(bytes))) => Body::Bytes(bytes),
        Ok(Some(Content::Map(map))) => Body::Map(from_map(map)),
        Ok(None) if wire.kind == message_type::PLAIN && data.is_empty() => Body::Empty,
        Ok(None) | Err(_) => {
            let kind = opaque_kind(wire.kind, wire.compressed);
            Body::Opaque { kind, data }
        }
    });
    let mut properties = wire.properties.as_ref().map_or_else(BTreeMap::new, |raw| {
        let unreadable = |_| [(UNREADABLE.to_owned(), Value::Bytes(raw.to_vec()))].into();
        decode_map(raw.clone()).map_or_else(unreadable, from_map)
    });
    // These describe the way here, and would mislead the next broker.
    properties.retain(|name, _| {
        !is_scheduling(name) && !matches!(&**name, "__AMQ_CID" | "JMSXDeliveryCount")
    });

    let text = |value: &Value| value.as_str().map(str::to_owned);
    // JMS lets a number travel as its text.
    let number = |value: &Value| value.as_i64().or_else(|| value.as_str()?.parse().ok());
    message.id = take(&mut properties, ID, text).or_else(|| Some(dispatch.id.clone()));
    message.envelope = Envelope {
        document_type: wire.jms_type.clone(),
        event_id: take(&mut properties, EVENT_ID, number),
        pub_id: take(&mut properties, PUB_ID, text),
        errors_to: take(&mut properties, ERRORS_TO, text),
        activation: take(&mut properties, ACTIVATION, text),
        tag: take(&mut properties, TAG, |value| number(value)?.try_into().ok()),
    };
    message.properties = properties;
    message.correlation_id = wire.correlation_id.clone();
    message.reply_to = wire.reply_to.clone().map(from_address);
    message.priority = wire.priority.min(9);
    message.expires_at = expiry(wire);
    message.group = wire.group.clone();
    message
}

pub(super) fn expiry(wire: &WireMessage) -> Option<SystemTime> {
    let millis = u64::try_from(wire.expiration)
        .ok()
        .filter(|&millis| millis > 0)?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis))
}

/// Removes a property, if `read` can make sense of it.
fn take<T>(
    properties: &mut BTreeMap<String, Value>,
    name: &str,
    read: impl Fn(&Value) -> Option<T>,
) -> Option<T> {
    let value = read(properties.get(name)?)?;
    properties.remove(name);
    Some(value)
}

fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

fn epoch_millis(time: SystemTime) -> i64 {
    millis(
        time.duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default(),
    )
}

fn to_address(destination: &Destination) -> Result<Address, ResourceError> {
    let (name, topic, temporary) = match destination {
        Destination::Queue(name) => (name, false, false),
        Destination::Topic(name) => (name, true, false),
        Destination::TemporaryQueue(name) => (name, false, true),
        Destination::TemporaryTopic(name) => (name, true, true),
    };
    // A reply-to may be any name that a JMS client chose, but the broker hangs up on these.
    if name.trim().is_empty() || name.contains('?') {
        return Err(ResourceError::permanent(format!(
            "{name:?} cannot name a destination"
        )));
    }
    let name = name.clone();
    Ok(Address {
        topic,
        temporary,
        name,
    })
}

fn from_address(
    Address {
        topic,
        temporary,
        name,
    }: Address,
) -> Destination {
    match (topic, temporary) {
        (false, false) => Destination::Queue(name),
        (true, false) => Destination::Topic(name),
        (false, true) => Destination::TemporaryQueue(name),
        (true, true) => Destination::TemporaryTopic(name),
    }
}

fn to_map(entries: BTreeMap<String, Value>) -> Map {
    entries
        .into_iter()
        .map(|(name, value)| (name, to_primitive(value)))
        .collect()
}

fn from_map(map: Map) -> BTreeMap<String, Value> {
    map.into_iter()
        .map(|(name, value)| (name, from_primitive(value)))
        .collect()
}

macro_rules! convert_values {
    ($($same:ident),*) => {
        fn to_primitive(value: Value) -> Primitive {
            match value {
                Value::Null => Primitive::Null,
                $(Value::$same(value) => Primitive::$same(value),)*
                Value::Bytes(bytes) => Primitive::Bytes(bytes.into()),
                Value::List(items) => Primitive::List(items.into_iter().map(to_primitive).collect()),
                Value::Map(entries) => Primitive::Map(to_map(entries)),
            }
        }

        fn from_primitive(value: Primitive) -> Value {
            match value {
                Primitive::Null => Value::Null,
                $(Primitive::$same(value) => Value::$same(value),)*
                Primitive::Bytes(bytes) => Value::Bytes(bytes.into()),
                Primitive::List(items) => Value::List(items.into_iter().map(from_primitive).collect()),
                Primitive::Map(map) => Value::Map(from_map(map)),
            }
        }
    };
}

convert_values!(Bool, Byte, Char, Short, Int, Long, Float, Double, String);
