//! A message that was given up on, with its fault in its properties.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use handfast_participants::{Message, Source, Value};

use crate::Fault;

// JMS wants property names that are Java identifiers.
const TRIGGER: &str = "handfastTrigger";
const SOURCE: &str = "handfastSource";
const FAULT_TYPE: &str = "handfastFaultType";
const FAULT_MESSAGE: &str = "handfastFaultMessage";
const STACK_TRACE: &str = "handfastStackTrace";
const ATTEMPTS: &str = "handfastAttempts";
const FAILED_AT: &str = "handfastFailedAt";

/// Brokers limit the size of headers, and an error may quote a whole body.
const MAX_TEXT_BYTES: usize = 4096;
pub(crate) const SUFFIX: &str = ".dead";

/// A message from a dead-letter queue, taken apart. A field is `None` if the message was put
/// there by something else, or had no room for it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The message as it was received, less its expiry. Send it to replay it.
    pub message: Message,
    /// The trigger that gave up, as `service/name`.
    pub trigger: Option<String>,
    /// Where the message was taken from.
    pub source: Option<Source>,
    /// The fault's type.
    pub fault_type: Option<String>,
    /// The fault's message, up to 4 KiB.
    pub fault_message: Option<String>,
    /// The fault's stack trace, up to 4 KiB.
    pub stack_trace: Option<String>,
    /// How many attempts the last delivery had.
    pub attempts: Option<i64>,
    /// When it was given up on.
    pub failed_at: Option<SystemTime>,
}

impl DeadLetter {
    /// The dead-letter queue: `q.dead` for the queue `q`, and `t.s.dead` for the subscription `s`
    /// to the topic `t`.
    pub fn queue_for(source: &Source) -> String {
        match source {
            Source::Queue(name) => format!("{name}{SUFFIX}"),
            Source::Subscription { topic, name } => format!("{topic}.{name}{SUFFIX}"),
        }
    }

    /// Takes the fault out of a message's properties.
    pub fn read(mut message: Message) -> Self {
        let mut number = |name| message.properties.remove(name)?.as_i64();
        let (attempts, millis) = (number(ATTEMPTS), number(FAILED_AT));
        let mut text = |name| Some(message.properties.remove(name)?.as_str()?.to_owned());
        Self {
            trigger: text(TRIGGER),
            source: text(SOURCE).and_then(|source| source.parse().ok()),
            fault_type: text(FAULT_TYPE),
            fault_message: text(FAULT_MESSAGE),
            stack_trace: text(STACK_TRACE),
            attempts,
            failed_at: millis.and_then(|millis| {
                UNIX_EPOCH.checked_add(Duration::from_millis(millis.try_into().ok()?))
            }),
            message,
        }
    }
}

pub(crate) fn with_fault(
    mut message: Message,
    trigger: &str,
    source: &Source,
    fault: &Fault,
    attempts: u32,
) -> Message {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
    let properties: [(_, Value); _] = [
        (TRIGGER, trigger.into()),
        (SOURCE, source.to_string().into()),
        (FAULT_TYPE, clipped(fault.type_name().to_owned()).into()),
        (FAULT_MESSAGE, clipped(fault.message()).into()),
        (STACK_TRACE, clipped(fault.stack_trace()).into()),
        (ATTEMPTS, attempts.into()),
        (FAILED_AT, i64::try_from(now).unwrap_or(i64::MAX).into()),
    ];
    (message.properties).extend(properties.map(|(name, value)| (name.to_owned(), value)));
    message
}

pub(crate) fn clipped(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
    text
}
