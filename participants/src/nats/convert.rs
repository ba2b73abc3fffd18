//! Between a [`Message`] and NATS's headers, which are all text.

use async_nats::{HeaderMap, HeaderName, HeaderValue};
use bytes::Bytes;
use handfast_coordinator::ResourceError;

use crate::plain::Parcel;
use crate::plain::wire::{self, Headers};
use crate::{Message, Value};

const SEND_ID: &str = "Nats-Msg-Id";
const DOCUMENT_TYPE: &str = "documentType";

pub(super) fn outgoing(parcel: &Parcel) -> Result<(HeaderMap, Bytes), ResourceError> {
    let (mut headers, body) = wire::write(&parcel.message)?;
    // These are orders to the server. One of them purges the stream.
    headers.retain(|name, _| !name.to_ascii_lowercase().contains("nats-"));
    let document_type = parcel.message.envelope.document_type.as_deref();
    headers.extend(document_type.map(|name| (DOCUMENT_TYPE.into(), name.into())));
    let ordinary = headers.into_iter().filter_map(|(name, value)| {
        let text = match value {
            Value::String(text) => text,
            Value::Bool(flag) => flag.to_string(),
            Value::Float(number) => number.to_string(),
            Value::Double(number) => number.to_string(),
            other => other.as_i64()?.to_string(),
        };
        // The server finds its orders by searching the headers' whole text. JSON may escape a dash.
        let text = match name.as_str() {
            wire::WHOLE => text
                .replace("Nats-", "Nats\\u002d")
                .replace('\u{7f}', "\\u007f"),
            _ if text.contains("Nats-") => return None,
            _ => text,
        };
        Some((
            name.parse::<HeaderName>().ok()?,
            text.parse::<HeaderValue>().ok()?,
        ))
    });
    let mut headers: HeaderMap = ordinary.collect();
    let id: HeaderValue = parcel.key.parse().map_err(ResourceError::permanent)?;
    headers.insert(SEND_ID, id);
    Ok((headers, body.into_owned().into()))
}

/// The message, and the id that its publisher gave it.
pub(super) fn incoming<'a>(
    headers: impl Iterator<Item = (&'a str, &'a str)>,
    body: Vec<u8>,
) -> (Message, Option<String>) {
    let headers = headers.map(|(name, value)| (name.to_owned(), value.trim().into()));
    let mut headers: Headers = headers.collect();
    let mut take = |name| {
        let value = headers.remove(name)?;
        value
            .as_str()
            .filter(|text| !text.is_empty())
            .map(str::to_owned)
    };
    let (id, document_type) = (take(SEND_ID), take(DOCUMENT_TYPE));
    let message = wire::read(headers, body, |message| {
        message.id = id.clone();
        message.envelope.document_type = document_type;
    });
    (message, id)
}
