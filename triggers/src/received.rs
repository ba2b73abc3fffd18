//! What a handler is given.

use std::ops::Deref;
use std::sync::Arc;

use handfast_participants::{Message, Redeliveries, Source};
use serde::de::DeserializeOwned;

use crate::Fault;

/// A message, with its JSON body read as a `T`, to which it dereferences. Plain `Received` leaves
/// the body unread.
#[derive(Clone, Debug)]
pub struct Received<T = Raw> {
    body: T,
    pub(crate) message: Arc<Message>,
    pub(crate) source: Arc<Source>,
    redeliveries: Redeliveries,
    is_redelivered: bool,
    pub(crate) attempt: u32,
}

/// Stands for a body that is left as it came. See [`Received::message`].
#[derive(Clone, Copy, Debug)]
pub struct Raw;

impl Received {
    /// It leaves the receipt behind, so that a handler which keeps it does not hold the delivery.
    pub(crate) fn of(delivery: &handfast_participants::Delivery) -> Self {
        let (message, source) = delivery.share();
        Self {
            body: Raw,
            message,
            source,
            redeliveries: delivery.redeliveries(),
            is_redelivered: delivery.is_redelivered(),
            attempt: 1,
        }
    }

    fn parse<T: DeserializeOwned>(self) -> Result<Received<T>, Fault> {
        Ok(Received {
            body: parse(&self.message)?,
            message: self.message,
            source: self.source,
            redeliveries: self.redeliveries,
            is_redelivered: self.is_redelivered,
            attempt: self.attempt,
        })
    }
}

fn parse<T: DeserializeOwned>(message: &Message) -> Result<T, Fault> {
    (message.parse_json()).map_err(|error| Fault::of_runtime(Fault::UNREADABLE, error))
}

impl<T> Received<T> {
    /// Takes the body.
    pub fn into_body(self) -> T {
        self.body
    }

    /// The whole message: headers, properties, envelope and the body as it came.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// Where the message was taken from.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// How often the broker had delivered the message before. Retries do not raise it.
    pub fn redeliveries(&self) -> Redeliveries {
        self.redeliveries
    }

    /// Whether the message may have been delivered before: JMS's `JMSRedelivered`.
    pub fn is_redelivered(&self) -> bool {
        self.is_redelivered
    }

    /// Which attempt at this delivery this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }
}

impl<T> Deref for Received<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.body
    }
}

/// The messages that met a [`Condition`](crate::Condition): one of each type for an All join, and
/// otherwise just one.
#[derive(Clone, Debug)]
pub struct Joined {
    pub(crate) last: Received,
    pub(crate) last_type: Arc<str>,
    pub(crate) earlier: Vec<Part>,
}

/// A message as it waits in a join, or goes to a dead-letter queue.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub(crate) document_type: Arc<str>,
    pub(crate) resource: Arc<str>,
    pub(crate) source: Arc<Source>,
    pub(crate) history_key: Option<Vec<u8>>,
    pub(crate) message: Arc<Message>,
}

impl Joined {
    /// Reads the JSON body of the message of this type.
    pub fn get<T: DeserializeOwned>(&self, document_type: &str) -> Result<T, Fault> {
        let message = self.message(document_type);
        parse(message.ok_or_else(|| format!("no message of type {document_type} is in the join"))?)
    }

    /// The message of this type, if it is here.
    pub fn message(&self, document_type: &str) -> Option<&Message> {
        let earlier = self.earlier.iter();
        let all = earlier.map(|part| (&part.document_type, &*part.message));
        all.chain([(&self.last_type, self.last.message())])
            .find(|(its_type, _)| ***its_type == *document_type)
            .map(|(_, message)| message)
    }

    /// The activation id that the messages share.
    pub fn activation(&self) -> Option<&str> {
        self.last.message.envelope.activation.as_deref()
    }

    /// The last message to arrive. Its redelivery count and attempt are those of the join.
    pub fn last(&self) -> &Received {
        &self.last
    }
}

/// What a handler can take: a [`Received`], a [`Joined`], or a `Vec` of either for a whole batch.
pub trait Input: sealed::Input {}

impl<T: sealed::Input> Input for T {}

pub(crate) mod sealed {
    use super::{DeserializeOwned, Fault, Joined, Raw, Received};

    /// A fault, and the position of the message that caused it where that is known.
    pub struct Blamed {
        pub fault: Fault,
        pub culprit: Option<usize>,
    }

    impl Blamed {
        pub fn on(culprit: usize, fault: Fault) -> Self {
            let culprit = Some(culprit);
            Self { fault, culprit }
        }
    }

    impl<E: Into<Fault>> From<E> for Blamed {
        fn from(cause: E) -> Self {
            let (fault, culprit) = (cause.into(), None);
            Self { fault, culprit }
        }
    }

    /// Messages, each with its position in the batch.
    pub type Positioned = Vec<(usize, Joined)>;

    pub trait Input: Sized + Send + 'static {
        const SEES_JOINS: bool;

        /// The argument for each call of the handler, and whom to blame if that call fails.
        fn calls(messages: Positioned) -> Result<Vec<(Option<usize>, Self)>, Blamed>;
    }

    pub trait One: Sized + Send + 'static {
        const SEES_JOINS: bool = false;

        fn read(joined: Joined) -> Result<Self, Fault>;
    }

    impl One for Joined {
        const SEES_JOINS: bool = true;

        fn read(joined: Joined) -> Result<Self, Fault> {
            Ok(joined)
        }
    }

    impl One for Received<Raw> {
        fn read(joined: Joined) -> Result<Self, Fault> {
            Ok(joined.last)
        }
    }

    impl<T: DeserializeOwned + Send + 'static> One for Received<T> {
        fn read(joined: Joined) -> Result<Self, Fault> {
            joined.last.parse()
        }
    }

    impl<T: One> Input for T {
        const SEES_JOINS: bool = T::SEES_JOINS;

        fn calls(messages: Positioned) -> Result<Vec<(Option<usize>, Self)>, Blamed> {
            let read = messages
                .into_iter()
                .map(|(at, joined)| match T::read(joined) {
                    Ok(input) => Ok((Some(at), input)),
                    Err(fault) => Err(Blamed::on(at, fault)),
                });
            read.collect()
        }
    }

    impl<T: One> Input for Vec<T> {
        const SEES_JOINS: bool = T::SEES_JOINS;

        fn calls(messages: Positioned) -> Result<Vec<(Option<usize>, Self)>, Blamed> {
            let batch = T::calls(messages)?.into_iter().map(|(_, input)| input);
            Ok(vec![(None, batch.collect())])
        }
    }
}
