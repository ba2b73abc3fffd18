//! How a message is laid out in a row. This is a stored format: fields may only be added.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use handfast_coordinator::ResourceError;
use serde::{Deserialize, Serialize};
use sqlx::Row;
use sqlx::postgres::PgRow;

use crate::{Body, Destination, Envelope, Message, Value};

const USUAL_HEADER_BYTES: usize = 256;
/// The last millisecond of the year 9999.
const LATEST_EXPIRY: u64 = 253_402_300_799_999;

#[derive(Serialize, Deserialize)]
struct Headers<'a> {
    kind: Kind,
    priority: u8,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    id: Option<Cow<'a, str>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    properties: Cow<'a, BTreeMap<String, Value>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    correlation_id: Option<Cow<'a, str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    reply_to: Option<Cow<'a, Destination>>,
    /// Milliseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    expires_at: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    group: Option<Cow<'a, str>>,
    envelope: Cow<'a, Envelope>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Empty,
    Text,
    Bytes,
    /// The body is JSON.
    Map,
    Opaque(String),
}

pub(super) fn expiry_millis(time: SystemTime) -> u64 {
    let millis = time
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_millis();
    u64::try_from(millis).unwrap_or(u64::MAX).min(LATEST_EXPIRY)
}

/// The `headers` and `body` columns.
pub fn encode(message: &Message) -> serde_json::Result<(Vec<u8>, Cow<'_, [u8]>)> {
    let (kind, body) = match &message.body {
        Body::Empty => (Kind::Empty, Cow::default()),
        Body::Text(text) => (Kind::Text, text.as_bytes().into()),
        Body::Bytes(bytes) => (Kind::Bytes, bytes[..].into()),
        Body::Map(entries) => (Kind::Map, serde_json::to_vec(entries)?.into()),
        Body::Opaque { kind, data } => (Kind::Opaque(kind.clone()), data[..].into()),
    };
    let headers = Headers {
        kind,
        priority: message.priority,
        id: message.id.as_deref().map(Cow::from),
        properties: Cow::Borrowed(&message.properties),
        correlation_id: message.correlation_id.as_deref().map(Cow::from),
        reply_to: message.reply_to.as_ref().map(Cow::Borrowed),
        expires_at: message.expires_at.map(expiry_millis),
        group: message.group.as_deref().map(Cow::from),
        envelope: Cow::Borrowed(&message.envelope),
    };
    let mut json = Vec::with_capacity(USUAL_HEADER_BYTES);
    serde_json::to_writer(&mut json, &headers)?;
    Ok((json, body))
}

/// The reverse of [`encode`].
pub fn decode(headers: &[u8], body: Vec<u8>) -> Result<Message, handfast_coordinator::BoxError> {
    let headers: Headers = serde_json::from_slice(headers)?;
    Ok(Message {
        id: headers.id.map(Cow::into_owned),
        body: match headers.kind {
            Kind::Empty => Body::Empty,
            Kind::Text => Body::Text(String::from_utf8(body)?),
            Kind::Bytes => Body::Bytes(body.into()),
            Kind::Map => Body::Map(serde_json::from_slice(&body)?),
            Kind::Opaque(kind) => Body::Opaque {
                kind,
                data: body.into(),
            },
        },
        properties: headers.properties.into_owned(),
        correlation_id: headers.correlation_id.map(Cow::into_owned),
        reply_to: headers.reply_to.map(Cow::into_owned),
        priority: headers.priority,
        expires_at: headers
            .expires_at
            .and_then(|millis| UNIX_EPOCH.checked_add(Duration::from_millis(millis))),
        delay: None,
        group: headers.group.map(Cow::into_owned),
        envelope: headers.envelope.into_owned(),
    })
}

/// Reads a row with the columns `id`, `headers` and `body`.
pub(super) fn read(row: &PgRow) -> Result<Message, ResourceError> {
    let id: i64 = row.try_get("id")?;
    // sqlx's own reading of hex would take a sixth of a consumer's time.
    let bytes = |column| -> Result<_, handfast_coordinator::BoxError> {
        let text: &str = row.try_get_unchecked(column)?;
        Ok(hex::decode(
            text.strip_prefix("\\x").ok_or("bytea_output must be hex")?,
        )?)
    };
    let read = || decode(&bytes("headers")?, bytes("body")?);
    read().map_err(|error| {
        ResourceError::setup(format!(
            "the row of messages with id {id} is malformed: {error}"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed() {
        let stored = concat!(
            r#"{"kind":"text","priority":7,"id":"m1","properties":{"n":{"int":1},"x":{"double":"NaN"}},"#,
            r#""correlation_id":"c","reply_to":{"topic":"t"},"expires_at":1800000000000,"group":"g","#,
            r#""envelope":{"document_type":"d","event_id":5,"pub_id":"p","errors_to":"e","activation":"a","tag":2}}"#
        );
        let message = decode(stored.as_bytes(), b"hello".to_vec()).unwrap();
        assert_eq!(message.body, Body::Text("hello".into()));
        assert_eq!(
            str::from_utf8(&encode(&message).unwrap().0).unwrap(),
            stored
        );
    }
}
