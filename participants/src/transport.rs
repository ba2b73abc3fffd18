//! What a broker's client implements. [`Broker`](crate::Broker) checks names and limits, stamps
//! messages and names the resource in errors, so a transport need not.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use handfast_coordinator::participant::Participant;
use handfast_coordinator::{Error, ResourceError, Transaction};

use crate::{ConsumerOptions, Delivery, Destination, Message, Source};

/// A client for one broker. It connects when first used, and again after any failure.
#[async_trait]
pub trait Transport: Send + Sync + 'static {
    /// The broker as an XA resource.
    fn participant(&self) -> Arc<dyn Participant>;

    /// The session inside the [work](handfast_coordinator::participant::Branch::work) of one of
    /// that participant's branches.
    fn session<'t>(&self, work: &'t (dyn Any + Send + Sync)) -> Option<&'t dyn Session>;

    /// For a broker that cannot prepare: the session that stands in for its branch.
    fn indirect(&self) -> Option<&dyn IndirectSession> {
        None
    }

    /// See [`Broker::flush`](crate::Broker::flush).
    async fn flush(&self) -> Result<(), ResourceError> {
        Ok(())
    }

    /// Starts consuming, and creates the queue or the subscription if it is missing.
    async fn consume(
        &self,
        source: &Source,
        options: &ConsumerOptions,
    ) -> Result<Box<dyn Receiver>, ResourceError>;

    /// Deletes a durable subscription and the messages that wait in it.
    async fn unsubscribe(&self, topic: &str, name: &str) -> Result<(), ResourceError>;

    /// Reads up to `limit` of a queue's messages, oldest first, without delivering them.
    async fn browse(&self, queue: &str, limit: usize) -> Result<Vec<Message>, ResourceError>;

    /// Whether anyone consumes from this queue, or `None` if the broker cannot tell.
    async fn has_consumer(&self, _queue: &str) -> Result<Option<bool>, ResourceError> {
        Ok(None)
    }

    /// After how many deliveries the broker, as it is shipped, takes a message out of its queue.
    fn delivery_limit(&self) -> Option<u32> {
        None
    }

    /// Passes on what is still on its way to the broker, such as wake-ups and deliveries that
    /// were given back, and closes idle connections. It takes a few seconds at most.
    async fn close(&self);
}

/// The messaging side of one branch. Nothing done here shows until the branch commits, and a
/// send or an acknowledgement that the broker refuses makes the branch vote no.
///
/// Work should be buffered, and written together with the prepare. Past a few megabytes it goes
/// out early, so that a large transaction takes flat memory.
#[async_trait]
pub trait Session: Send + Sync {
    /// Sends a message.
    async fn send(&self, to: Destination, message: Message) -> Result<(), ResourceError>;

    /// Consumes a message that one of this transport's receivers delivered. The branch keeps a
    /// clone of the delivery until it ends, and votes no if the delivery is no longer held.
    async fn acknowledge(&self, delivery: &Delivery) -> Result<(), ResourceError>;
}

/// A [`Session`] that does its work through other resources of the transaction.
#[async_trait]
pub trait IndirectSession: Send + Sync {
    /// See [`Session::send`].
    async fn send(&self, tx: &Transaction, to: Destination, message: Message) -> Result<(), Error>;

    /// See [`Session::acknowledge`].
    async fn acknowledge(&self, tx: &Transaction, delivery: &Delivery) -> Result<(), Error>;
}

/// One consumer. It holds no open transaction while it waits.
///
/// After an error it stays usable: the next call reconnects. Deliveries may outlive it. Whatever
/// it has prefetched goes back to the broker when it is dropped.
#[async_trait]
pub trait Receiver: Send + Sync {
    /// Waits up to `wait` for a message, and returns it with any others that are already
    /// waiting, up to `max`. Dropping the future loses nothing.
    ///
    /// Messages of one group come in order, and go to no other consumer while one is held. The
    /// caller keeps that order by handling a group's deliveries in turn, and by giving back the
    /// later ones whenever it gives back an earlier one.
    async fn receive(&mut self, max: usize, wait: Duration)
    -> Result<Vec<Delivery>, ResourceError>;

    /// Consumes messages outside any global transaction, and waits for the broker to confirm.
    async fn acknowledge(&mut self, deliveries: &[Delivery]) -> Result<(), ResourceError>;

    /// Whether the source is empty: nothing waits, and nothing is held by any consumer, live or
    /// dead, as far as the broker can tell. Messages that are still delayed do not count.
    async fn is_drained(&mut self) -> Result<bool, ResourceError>;
}

/// A transport's hold on one delivered message. Dropping it while it is still held gives the
/// message back, to be delivered again with a higher count.
pub trait Receipt: Any + Send + Sync {
    /// See [`Delivery::is_held`].
    fn is_held(&self) -> bool;

    /// Asks that this delivery not be counted when it is given back.
    fn uncount(&self);
}
