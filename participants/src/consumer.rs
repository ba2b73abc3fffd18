//! Taking messages from any broker.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use handfast_coordinator::{Error, ResourceError};

use crate::Delivery;
use crate::transport::Receiver;

/// The most messages that one call returns.
pub const MAX_BATCH: usize = 10_000;

/// The longest single wait. It keeps deadlines far from overflowing.
const MAX_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

/// How a [`Consumer`] takes messages.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConsumerOptions {
    /// How many messages the broker may push ahead, or `None` for the transport's small default.
    /// A batch is no larger than this. The built-in broker pushes none.
    pub prefetch: Option<usize>,
    /// A JMS selector. The built-in broker refuses one.
    pub selector: Option<String>,
    /// Whether only one consumer at a time, in any process, may hold this source's messages.
    pub exclusive: bool,
    /// Whether the caller enters each delivery in the history before it works on it, as a trigger
    /// does. A broker that cannot prepare then looks only its redeliveries up beforehand.
    #[doc(hidden)]
    pub finds_repeats: bool,
}

impl ConsumerOptions {
    /// Sets the [prefetch](Self::prefetch).
    pub fn with_prefetch(mut self, messages: usize) -> Self {
        self.prefetch = Some(messages);
        self
    }

    /// Sets the [selector](Self::selector).
    pub fn with_selector(mut self, selector: impl Into<String>) -> Self {
        self.selector = Some(selector.into());
        self
    }

    /// Sets whether the consumer is [exclusive](Self::exclusive).
    pub fn with_exclusive(mut self, exclusive: bool) -> Self {
        self.exclusive = exclusive;
        self
    }
}

/// Takes messages from one queue or subscription, in competition with its other consumers.
///
/// It holds no open transaction while it waits. After an error it stays usable: the next call
/// reconnects. Dropping any of its futures loses nothing.
pub struct Consumer {
    resource: Arc<str>,
    receiver: Box<dyn Receiver>,
}

impl Consumer {
    pub(crate) fn new(resource: Arc<str>, receiver: Box<dyn Receiver>) -> Self {
        Self { resource, receiver }
    }

    /// Waits for the next message.
    pub async fn receive(&mut self) -> Result<Delivery, Error> {
        loop {
            if let Some(delivery) = self.receive_batch(1, MAX_WAIT).await?.pop() {
                return Ok(delivery);
            }
        }
    }

    /// Waits up to `wait` for a message, and returns it with any others that are already
    /// waiting, up to `max` or [`MAX_BATCH`].
    ///
    /// To keep a group in order, handle its deliveries in turn, and give back the later ones
    /// whenever you give back an earlier one.
    pub async fn receive_batch(
        &mut self,
        max: usize,
        wait: Duration,
    ) -> Result<Vec<Delivery>, Error> {
        if max == 0 {
            return Err(Error::Invalid("a batch has at least one message".into()));
        }
        let result = self
            .receiver
            .receive(max.min(MAX_BATCH), wait.min(MAX_WAIT))
            .await;
        self.named(result)
    }

    /// Consumes messages outside any global transaction, and waits for the broker to confirm.
    pub async fn acknowledge(&mut self, deliveries: &[Delivery]) -> Result<(), Error> {
        let result = self.receiver.acknowledge(deliveries).await;
        self.named(result)
    }

    /// Whether the source is empty: nothing waits, and nothing is held by any consumer, live or
    /// dead, as far as the broker can tell. Messages that are still delayed do not count.
    pub async fn is_drained(&mut self) -> Result<bool, Error> {
        let result = self.receiver.is_drained().await;
        self.named(result)
    }

    fn named<T>(&self, result: Result<T, ResourceError>) -> Result<T, Error> {
        result.map_err(|cause| Error::resource(&self.resource, cause))
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Consumer").field(&self.resource).finish()
    }
}
