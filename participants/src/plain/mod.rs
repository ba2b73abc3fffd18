//! What the client of a broker that cannot prepare implements.
//!
//! Such a client only publishes, delivers and acknowledges. [`Broker::from_plain`] puts a wrapper
//! around it that makes sends and acknowledgements transactional. The wrapper is built from the
//! triggers, whose crate depends on this one, so it is handed over at link time as a [`Wrap`].
//! There is no way to get a [`Broker`] without it.

#[cfg(any(feature = "nats", feature = "rabbitmq"))]
pub(crate) mod wire;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use handfast_coordinator::admin::Finding;
use handfast_coordinator::{Error, ResourceError};

use crate::transport::Transport;
use crate::{Broker, ConsumerOptions, Destination, MAX_DELAY, Message, Source};

/// A client for one broker. It connects when first used, and again after any failure. Any of its
/// futures may be dropped.
#[async_trait]
pub trait Plain: Send + Sync + 'static {
    /// Fails unless the broker answers.
    async fn ping(&self) -> Result<(), ResourceError>;

    /// Publishes in order, creating the destination if it is missing, and marks each parcel that
    /// the broker has stored. It fails unless all are. [`ErrorKind::Permanent`] means that one of
    /// them is refused, or has nowhere to go.
    ///
    /// [`ErrorKind::Permanent`]: handfast_coordinator::ErrorKind::Permanent
    async fn publish(&self, to: &Destination, parcels: &mut [Parcel]) -> Result<(), ResourceError>;

    /// Starts consuming, and creates the queue or the subscription if it is missing.
    async fn consume(
        &self,
        source: &Source,
        options: &ConsumerOptions,
    ) -> Result<Box<dyn PlainReceiver>, ResourceError>;

    /// See [`Transport::unsubscribe`].
    async fn unsubscribe(&self, topic: &str, name: &str) -> Result<(), ResourceError>;

    /// See [`Transport::browse`].
    async fn browse(&self, queue: &str, limit: usize) -> Result<Vec<Message>, ResourceError>;

    /// See [`Transport::has_consumer`].
    async fn has_consumer(&self, queue: &str) -> Result<Option<bool>, ResourceError>;

    /// Checks the broker's settings, for the doctor.
    async fn diagnose(&self) -> Result<Vec<Finding>, ResourceError>;

    /// See [`Transport::close`].
    async fn close(&self);
}

/// One consumer, on the terms of [`Receiver`](crate::transport::Receiver).
#[async_trait]
pub trait PlainReceiver: Send + Sync {
    /// Waits up to `wait` for a message, and returns it with those that wait behind it.
    async fn receive(&mut self, max: usize, wait: Duration) -> Result<Vec<Arrival>, ResourceError>;

    /// Whether nothing waits and nothing is held, as far as the broker can tell.
    async fn is_drained(&mut self) -> Result<bool, ResourceError>;
}

/// A message on its way to the broker.
#[derive(Debug)]
pub struct Parcel {
    /// Tells one send from any other. It comes back as [`Arrival::key`].
    pub key: String,
    /// The message.
    pub message: Message,
    /// Whether the broker has stored it.
    pub is_confirmed: bool,
}

/// A message from the broker.
pub struct Arrival {
    /// What is the same in each delivery and each copy of this message, if anything is.
    pub key: Option<String>,
    /// The message.
    pub message: Message,
    /// How often it was delivered before, if the broker counts.
    pub redeliveries: Option<u32>,
    /// Whether it may have been delivered before.
    pub is_redelivered: bool,
    /// The means to acknowledge it.
    pub hold: Box<dyn Hold>,
}

/// A client's hold on one message. Dropping it unacknowledged gives the message back.
#[async_trait]
pub trait Hold: Send + Sync {
    /// False once it is acknowledged, or known to have been taken back.
    fn is_held(&self) -> bool;

    /// Sends the acknowledgement, without waiting for an answer.
    async fn acknowledge(&self) -> Result<(), ResourceError>;

    /// Waits until the broker has this acknowledgement, and this consumer's earlier ones.
    async fn confirm(&self) -> Result<(), ResourceError>;
}

/// Makes a transport from a resource's name, its client and its history's window.
#[doc(hidden)]
pub struct Wrap(pub WrapFn);

type WrapFn = fn(&str, Arc<dyn Plain>, Duration) -> Arc<dyn Transport>;

inventory::collect!(Wrap);

impl Broker {
    /// Wraps a client of your own for a broker that cannot prepare. A message that took effect is
    /// remembered for `history`, which is between a second and ten years.
    pub fn from_plain(
        name: &str,
        client: Arc<dyn Plain>,
        history: Duration,
    ) -> Result<Self, Error> {
        let mistake = |problem| Error::Config(format!("resource {name}: {problem}"));
        if !(Duration::from_secs(1)..=MAX_DELAY).contains(&history) {
            return Err(mistake("the history lasts between a second and ten years"));
        }
        let Wrap(wrap) = (inventory::iter::<Wrap>.into_iter().next())
            .ok_or_else(|| mistake("this broker must be opened through the `handfast` crate"))?;
        Ok(Self::from_transport(wrap(name, client, history)))
    }
}

/// Takes the wrapper's setting out of a URL, and leaves the rest to `client`.
#[cfg(any(feature = "nats", feature = "rabbitmq"))]
pub(crate) fn open(
    name: &str,
    url: &str,
    client: fn(url::Url) -> Result<Arc<dyn Plain>, String>,
) -> Result<Broker, Error> {
    let mistake = |problem: String| Error::Config(format!("resource {name}: {problem}"));
    let mut url = url::Url::parse(url.trim())
        .map_err(|error| mistake(format!("the URL is not valid: {error}")))?;
    if url.host_str().is_none_or(str::is_empty) {
        return Err(mistake("the URL names no host".into()));
    }
    let mut history_seconds = 7 * 24 * 3600;
    let settings: Vec<_> = url.query_pairs().into_owned().collect();
    url.set_query(None);
    for (key, value) in settings {
        match key.to_ascii_lowercase().as_str() {
            "history_seconds" => {
                let not_a_number = |_| mistake("history_seconds is a whole number".into());
                history_seconds = value.parse().map_err(not_a_number)?;
            }
            other => drop(url.query_pairs_mut().append_pair(other, &value)),
        }
    }
    let client = client(url).map_err(mistake)?;
    Broker::from_plain(name, client, Duration::from_secs(history_seconds))
}
