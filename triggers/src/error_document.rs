//! Telling a publisher that its message failed.

use handfast_coordinator::Error;
use handfast_participants::{Destination, Message, Source};
use serde::{Deserialize, Serialize};

use crate::Fault;
use crate::dead_letter::{self, clipped};

const QUEUE_PREFIX: &str = "errors.";

/// Whether a trigger publishes error documents, and what they say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ErrorDocuments {
    /// It publishes none.
    Off,
    /// The error text is the fault's message.
    #[default]
    On,
    /// The error text is the fault's stack trace. This shows your code's insides to publishers.
    WithStackTrace,
}

/// What a publisher is sent when its message is dead-lettered. Take it with
/// [`Trigger::from_errors`](crate::Trigger::from_errors). Every field is optional to a reader.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ErrorDocument {
    /// What produced the error: `Handfast`.
    pub adapter_type: Option<String>,
    /// `Application`.
    pub error_category: Option<String>,
    /// The fault's message, or its stack trace, up to 4 KiB.
    pub error_text: Option<String>,
    /// The event id of the message that failed; after a join, of the last to arrive.
    #[serde(rename = "eventID")]
    pub event_id: Option<i64>,
    /// The error document's own envelope.
    #[serde(rename = "_env")]
    pub envelope: Option<ErrorEnvelope>,
    /// The id of the message that failed.
    pub message_id: Option<String>,
    /// The queue or subscription that it was taken from.
    pub queue: Option<String>,
}

/// The `_env` of an [`ErrorDocument`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct ErrorEnvelope {
    /// The error document's id.
    pub uuid: Option<String>,
    /// The service whose trigger failed.
    pub pub_id: Option<String>,
    /// The client to which it is addressed.
    pub dest_id: Option<String>,
    /// The activation id of the message that failed.
    pub activation: Option<String>,
    /// The tag of the message that failed.
    pub tag: Option<i32>,
}

impl ErrorDocument {
    /// The document type that error documents are sent with.
    pub const TYPE: &'static str = "pub.publish.notification:error";

    /// The queue of a client's error documents: `errors.x` for the client `x`. An id is refused if
    /// that would name anything else, such as several queues or a dead-letter queue.
    pub fn queue_for(client: &str) -> Result<String, Error> {
        let queue = format!("{QUEUE_PREFIX}{client}");
        Destination::from(&queue).validate()?;
        if client.split('.').any(str::is_empty) || queue.ends_with(dead_letter::SUFFIX) {
            return Err(Error::Invalid(format!("{client:?} cannot be a client id")));
        }
        Ok(queue)
    }
}

/// An error document, ready to send.
pub(crate) struct Addressed {
    pub(crate) queue: String,
    pub(crate) message: Message,
}

impl ErrorDocuments {
    /// `None` if no document is due, and an error if one is due but has nowhere to go.
    pub(crate) fn about(
        self,
        failed: &Message,
        source: &Source,
        fault: &Fault,
        service: &str,
    ) -> Result<Option<Addressed>, Error> {
        let envelope = &failed.envelope;
        let is_error_document = envelope.document_type.as_deref() == Some(ErrorDocument::TYPE)
            || matches!(source, Source::Queue(name) if name.starts_with(QUEUE_PREFIX));
        let text = match self {
            Self::Off => return Ok(None),
            _ if is_error_document => return Ok(None),
            Self::On => fault.message(),
            Self::WithStackTrace => fault.stack_trace(),
        };
        let mut clients = envelope.errors_to.iter().chain(&envelope.pub_id);
        let client = clients
            .find(|client| !client.is_empty())
            .ok_or_else(|| Error::Invalid("the message has neither errorsTo nor pubId".into()))?;
        let queue = ErrorDocument::queue_for(client)?;
        let id = uuid::Uuid::new_v4().to_string();
        let mut message = Message::json(&ErrorDocument {
            adapter_type: Some("Handfast".into()),
            error_category: Some("Application".into()),
            error_text: Some(clipped(text)),
            event_id: envelope.event_id,
            envelope: Some(ErrorEnvelope {
                uuid: Some(id.clone()),
                pub_id: Some(service.to_owned()),
                dest_id: Some(client.clone()),
                activation: envelope.activation.clone(),
                tag: envelope.tag,
            }),
            message_id: failed.id.clone(),
            queue: Some(source.to_string()),
        })?
        .with_id(id)
        .with_document_type(ErrorDocument::TYPE);
        message.correlation_id = failed.correlation_id.clone();
        message.envelope.activation = envelope.activation.clone();
        message.envelope.tag = envelope.tag;
        Ok(Some(Addressed { queue, message }))
    }
}
