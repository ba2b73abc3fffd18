//! A message in a consumer's hands.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use crate::transport::Receipt;
use crate::{Message, Source};

/// How often the broker had delivered a message before.
///
/// Brokers also count a message that was only prefetched by a consumer that then died.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Redeliveries {
    /// The broker keeps no count. It is shown as -1.
    Unknown,
    /// 0 on the first delivery.
    Count(u32),
}

impl fmt::Display for Redeliveries {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown => f.write_str("-1"),
            Self::Count(count) => count.fmt(f),
        }
    }
}

/// A received message. It dereferences to its [`Message`], and is cheap to clone.
///
/// The message leaves the broker when a transaction that
/// [acknowledges](crate::Messaging::acknowledge) it commits. If that transaction rolls back, the
/// delivery can be acknowledged in another, for as long as it [is held](Self::is_held). When the
/// last clone is dropped without that, the broker delivers the message again.
#[derive(Clone)]
pub struct Delivery(Arc<Parts>);

struct Parts {
    message: Arc<Message>,
    source: Arc<Source>,
    redeliveries: Redeliveries,
    is_redelivered: bool,
    receipt: Box<dyn Receipt>,
}

impl Delivery {
    /// For transports: a delivery from a broker that counts redeliveries.
    pub fn counted(
        message: Message,
        source: impl Into<Arc<Source>>,
        count: u32,
        receipt: impl Receipt,
    ) -> Self {
        Self::new(
            message,
            source,
            Redeliveries::Count(count),
            count > 0,
            receipt,
        )
    }

    /// For transports: a delivery from a broker that only flags redeliveries.
    pub fn flagged(
        message: Message,
        source: impl Into<Arc<Source>>,
        flag: bool,
        receipt: impl Receipt,
    ) -> Self {
        Self::new(message, source, Redeliveries::Unknown, flag, receipt)
    }

    fn new(
        message: Message,
        source: impl Into<Arc<Source>>,
        redeliveries: Redeliveries,
        is_redelivered: bool,
        receipt: impl Receipt,
    ) -> Self {
        Self(Arc::new(Parts {
            message: message.into(),
            source: source.into(),
            redeliveries,
            is_redelivered,
            receipt: Box::new(receipt),
        }))
    }

    /// The message.
    pub fn message(&self) -> &Message {
        &self.0.message
    }

    /// Where the message was taken from.
    pub fn source(&self) -> &Source {
        &self.0.source
    }

    /// The message and its source, for keeping without the hold on them.
    #[doc(hidden)]
    pub fn share(&self) -> (Arc<Message>, Arc<Source>) {
        (self.0.message.clone(), self.0.source.clone())
    }

    /// How often the broker had delivered the message before.
    pub fn redeliveries(&self) -> Redeliveries {
        self.0.redeliveries
    }

    /// Whether the message may have been delivered before: JMS's `JMSRedelivered`.
    pub fn is_redelivered(&self) -> bool {
        self.0.is_redelivered
    }

    /// False once it is known that this delivery can no longer be acknowledged: it has been, or
    /// the broker took it back, after a lost connection for instance.
    pub fn is_held(&self) -> bool {
        self.0.receipt.is_held()
    }

    /// Gives the message back without counting this delivery, where the broker allows that.
    /// It is for a message that was not tried, or that failed through no fault of its own.
    pub fn put_back(self) {
        self.0.receipt.uncount();
    }

    /// For transports: the receipt, if it is of this type.
    pub fn receipt<R: Receipt>(&self) -> Option<&R> {
        (&*self.0.receipt as &dyn std::any::Any).downcast_ref()
    }
}

impl Deref for Delivery {
    type Target = Message;

    fn deref(&self) -> &Message {
        self.message()
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery")
            .field("message", self.message())
            .field("source", self.source())
            .field("redeliveries", &self.redeliveries())
            .finish_non_exhaustive()
    }
}
