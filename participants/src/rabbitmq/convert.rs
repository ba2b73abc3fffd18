//! Between a [`Message`] and AMQP's properties.

use std::borrow::Cow;
use std::time::SystemTime;

use handfast_coordinator::ResourceError;
use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString};

use crate::plain::Parcel;
use crate::plain::wire::{self, Headers};
use crate::{MAX_DELAY, MAX_VALUE_DEPTH, Message, Value};

const SEND_ID: &str = "Handfast-Send-Id";
const DELIVERY_COUNT: &str = "x-delivery-count";
const PERSISTENT: u8 = 2;
/// Headers travel in one frame, of 128 KiB by default. A larger one would end the connection.
const MAX_HEADER_BYTES: usize = 120 << 10;
/// What a header takes beside its name and its value.
const HEADER_OVERHEAD: usize = 6;

pub(super) fn outgoing(parcel: &Parcel) -> Result<(BasicProperties, Cow<'_, [u8]>), ResourceError> {
    let message = &parcel.message;
    let (mut headers, body) = wire::write(message)?;
    // With these the broker would route or count the message by itself.
    headers.retain(|name, _| !matches!(&**name, "CC" | "BCC" | "x-death" | DELIVERY_COUNT));
    headers.insert(SEND_ID.into(), parcel.key.as_str().into());
    let (mut table, mut size) = (FieldTable::default(), 0);
    for (name, value) in headers {
        let bytes = HEADER_OVERHEAD + name.len() + value.size(0).unwrap_or_default();
        if let (Ok(name), Some(value)) = (ShortString::try_new(name), scalar(value)) {
            table.insert(name, value);
            size += bytes;
        }
    }
    if size > MAX_HEADER_BYTES {
        return Err(ResourceError::permanent(format!(
            "the headers take {size} bytes on RabbitMQ, and the limit is {MAX_HEADER_BYTES}"
        )));
    }
    let time_to_live = message.expires_at.map(|time| {
        let left = time.duration_since(SystemTime::now()).unwrap_or_default();
        left.as_millis()
    });
    // The broker refuses more than ten years.
    let time_to_live = time_to_live.filter(|&millis| millis < MAX_DELAY.as_millis() / 2);
    type Setter = fn(BasicProperties, ShortString) -> BasicProperties;
    let texts: [(Setter, _); _] = [
        (BasicProperties::with_message_id, message.id.clone()),
        (
            BasicProperties::with_correlation_id,
            message.correlation_id.clone(),
        ),
        (
            BasicProperties::with_type,
            message.envelope.document_type.clone(),
        ),
        (
            BasicProperties::with_reply_to,
            message.reply_to.as_ref().map(ToString::to_string),
        ),
        (
            BasicProperties::with_expiration,
            time_to_live.map(|millis| millis.to_string()),
        ),
    ];
    let mut properties = BasicProperties::default()
        .with_delivery_mode(PERSISTENT)
        .with_priority(message.priority)
        .with_headers(table);
    for (set, text) in texts {
        if let Some(text) = text.and_then(|text| ShortString::try_new(text).ok()) {
            properties = set(properties, text);
        }
    }
    Ok((properties, body))
}

fn scalar(value: Value) -> Option<AMQPValue> {
    Some(match value {
        Value::Bool(flag) => AMQPValue::Boolean(flag),
        Value::String(text) => AMQPValue::LongString(text.into()),
        Value::Bytes(bytes) => AMQPValue::ByteArray(bytes.into()),
        Value::Float(number) if number.is_finite() => AMQPValue::Float(number),
        Value::Double(number) if number.is_finite() => AMQPValue::Double(number),
        other => AMQPValue::LongLongInt(other.as_i64()?),
    })
}

pub(super) struct Incoming {
    pub(super) message: Message,
    pub(super) key: Option<String>,
    /// Quorum queues keep one.
    pub(super) count: Option<u32>,
}

pub(super) fn incoming(properties: &BasicProperties, body: Vec<u8>) -> Incoming {
    let table = properties.headers().as_ref();
    let mut headers = table.map_or_else(Headers::new, |table| entries(table, MAX_VALUE_DEPTH));
    let count = (headers.remove(DELIVERY_COUNT)).and_then(|count| count.as_i64()?.try_into().ok());
    let send_id = (headers.remove(SEND_ID)).and_then(|id| id.as_str().map(str::to_owned));
    let text = |text: &Option<ShortString>| {
        let text = text.as_ref().filter(|text| !text.is_empty());
        text.map(ToString::to_string)
    };
    let id = text(properties.message_id());
    let message = wire::read(headers, body, |message| {
        message.id = id.clone();
        message.correlation_id = text(properties.correlation_id());
        message.envelope.document_type = text(properties.kind());
        message.reply_to = text(properties.reply_to()).map(Into::into);
        if let Some(priority) = *properties.priority() {
            message.priority = priority.min(9);
        }
    });
    Incoming {
        message,
        key: send_id.or(id),
        count,
    }
}

fn entries(table: &FieldTable, depth: usize) -> Headers {
    let entries = table.inner().iter();
    entries
        .map(|(name, it)| (name.to_string(), value(it, depth)))
        .collect()
}

/// What nests too deep to be sent on becomes null.
fn value(field: &AMQPValue, depth: usize) -> Value {
    match field {
        AMQPValue::Boolean(flag) => (*flag).into(),
        AMQPValue::ShortShortInt(number) => (*number).into(),
        AMQPValue::ShortShortUInt(number) => Value::Short((*number).into()),
        AMQPValue::ShortInt(number) => (*number).into(),
        AMQPValue::ShortUInt(number) => Value::Int((*number).into()),
        AMQPValue::LongInt(number) => (*number).into(),
        AMQPValue::LongUInt(number) => (*number).into(),
        AMQPValue::LongLongInt(number) => (*number).into(),
        AMQPValue::Timestamp(seconds) => seconds.cast_signed().into(),
        AMQPValue::Float(number) => (*number).into(),
        AMQPValue::Double(number) => (*number).into(),
        AMQPValue::DecimalValue(it) => format!("{}e-{}", it.value, it.scale).into(),
        AMQPValue::ShortString(text) => text.as_str().into(),
        AMQPValue::LongString(text) => String::from_utf8(text.as_bytes().to_vec())
            .map_or_else(|binary| binary.into_bytes().into(), Value::from),
        AMQPValue::ByteArray(bytes) => bytes.as_slice().to_vec().into(),
        AMQPValue::FieldArray(items) if depth > 0 => Value::List(
            items
                .as_slice()
                .iter()
                .map(|it| value(it, depth - 1))
                .collect(),
        ),
        AMQPValue::FieldTable(table) if depth > 0 => Value::Map(entries(table, depth - 1)),
        AMQPValue::FieldArray(_) | AMQPValue::FieldTable(_) | AMQPValue::Void => Value::Null,
    }
}
