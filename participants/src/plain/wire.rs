//! A message as a body and headers. This is a stored format.
//!
//! One header holds everything but the body, as the built-in broker stores it, so nothing is lost
//! to a broker's poorer types. The properties and the envelope are repeated as ordinary headers,
//! for programs other than Handfast.

use std::borrow::Cow;
use std::collections::BTreeMap;

use handfast_coordinator::ResourceError;

use crate::{Body, Message, Value, stored};

pub(crate) const WHOLE: &str = "Handfast-Message";

pub(crate) type Headers = BTreeMap<String, Value>;

pub(crate) fn write(message: &Message) -> Result<(Headers, Cow<'_, [u8]>), ResourceError> {
    let (whole, body) = stored::encode(message).map_err(ResourceError::permanent)?;
    let whole = String::from_utf8(whole).map_err(ResourceError::permanent)?;
    let envelope = &message.envelope;
    let text = |text: &Option<String>| text.clone().map(Value::from);
    let own = [
        (WHOLE, Some(whole.into())),
        ("eventID", envelope.event_id.map(Value::from)),
        ("pubId", text(&envelope.pub_id)),
        ("errorsTo", text(&envelope.errors_to)),
        ("activation", text(&envelope.activation)),
        ("tag", envelope.tag.map(Value::from)),
    ];
    let mut headers = message.properties.clone();
    headers.extend((own.into_iter()).filter_map(|(name, value)| Some((name.to_owned(), value?))));
    Ok((headers, body))
}

/// `complete` adds the broker's own fields to a message that another program published.
pub(crate) fn read(
    mut headers: Headers,
    body: Vec<u8>,
    complete: impl FnOnce(&mut Message),
) -> Message {
    if let Some(Value::String(whole)) = headers.get(WHOLE)
        && let Ok(message) = stored::decode(whole.as_bytes(), body.clone())
    {
        return message;
    }
    let mut message = Message::new(match String::from_utf8(body) {
        Ok(text) => Body::Text(text),
        Err(binary) => Body::Bytes(binary.into_bytes().into()),
    });
    let envelope = &mut message.envelope;
    envelope.event_id = take(&mut headers, "eventID", number);
    envelope.tag = take(&mut headers, "tag", |tag| number(tag)?.try_into().ok());
    let mut text = |name| take(&mut headers, name, |it| it.as_str().map(str::to_owned));
    envelope.pub_id = text("pubId");
    envelope.errors_to = text("errorsTo");
    envelope.activation = text("activation");
    message.properties = headers;
    complete(&mut message);
    message
}

/// A header of the wrong type stays a property.
fn take<T>(headers: &mut Headers, name: &str, read: impl Fn(&Value) -> Option<T>) -> Option<T> {
    let value = read(headers.get(name)?)?;
    headers.remove(name);
    Some(value)
}

fn number(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}
