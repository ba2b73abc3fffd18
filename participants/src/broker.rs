//! The handle through which applications use any broker.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use handfast_coordinator::participant::{BranchContext, Enlist, Participant};
use handfast_coordinator::{Error, ResourceError, Transaction};

use crate::transport::{IndirectSession, Session, Transport};
use crate::{Consumer, ConsumerOptions, Delivery, Destination, Message, Source};

/// A message broker. It is cheap to clone.
///
/// Register it with the coordinator, enlist it in a transaction to send and to acknowledge, and
/// take messages from a [`Consumer`].
#[derive(Clone)]
pub struct Broker {
    name: Arc<str>,
    transport: Arc<dyn Transport>,
}

impl Broker {
    /// Chooses the broker by the URL's scheme: `postgres://` is the built-in broker,
    /// `activemq://` is ActiveMQ Classic, `artemis://` is ActiveMQ Artemis, `amqp://` and
    /// `amqps://` are RabbitMQ, and `nats://` is NATS JetStream.
    ///
    /// Nothing connects until it is used, so a broker that is down does not stop start-up.
    pub fn open(name: &str, url: &str) -> Result<Self, Error> {
        let scheme = url
            .trim()
            .split_once("://")
            .map(|(scheme, _)| scheme.to_ascii_lowercase());
        match scheme.as_deref() {
            #[cfg(feature = "postgres")]
            Some("postgres" | "postgresql") => Ok(Self::from(&crate::Postgres::open(name, url)?)),
            #[cfg(feature = "activemq")]
            Some("activemq" | "artemis") => {
                crate::activemq::open(name, url).map(Self::from_transport)
            }
            #[cfg(feature = "rabbitmq")]
            Some("amqp" | "amqps") => crate::plain::open(name, url, crate::rabbitmq::open),
            #[cfg(feature = "nats")]
            Some("nats") => crate::plain::open(name, url, crate::nats::open),
            // The rest of the URL may hold a password, so it is never quoted.
            _ => Err(Error::Config(format!(
                "resource {name}: a broker's URL starts with postgres://, activemq://, artemis://, amqp://, amqps:// or nats://"
            ))),
        }
    }

    /// Wraps a transport of your own.
    pub fn from_transport(transport: Arc<dyn Transport>) -> Self {
        Self {
            name: transport.participant().name().into(),
            transport,
        }
    }

    #[doc(hidden)]
    pub fn transport(&self) -> &dyn Transport {
        &*self.transport
    }

    /// The resource's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Starts consuming from a queue or a durable subscription, and creates it if it is missing.
    pub async fn consume(&self, source: impl Into<Source>) -> Result<Consumer, Error> {
        self.consume_with(source, &ConsumerOptions::default()).await
    }

    /// [`Broker::consume`], with options.
    pub async fn consume_with(
        &self,
        source: impl Into<Source>,
        options: &ConsumerOptions,
    ) -> Result<Consumer, Error> {
        let source = source.into();
        source.validate()?;
        let receiver = self.named(self.transport.consume(&source, options).await)?;
        Ok(Consumer::new(self.name.clone(), receiver))
    }

    /// Creates a durable subscription, which collects the topic's messages from now on.
    pub async fn subscribe(&self, topic: &str, name: &str) -> Result<(), Error> {
        self.consume(Source::subscription(topic, name))
            .await
            .map(drop)
    }

    /// Deletes a durable subscription and the messages that wait in it.
    pub async fn unsubscribe(&self, topic: &str, name: &str) -> Result<(), Error> {
        Source::subscription(topic, name).validate()?;
        self.named(self.transport.unsubscribe(topic, name).await)
    }

    /// Reads up to `limit` of a queue's messages, oldest first, without delivering them.
    pub async fn browse(&self, queue: &str, limit: usize) -> Result<Vec<Message>, Error> {
        Source::from(queue).validate()?;
        self.named(self.transport.browse(queue, limit).await)
    }

    /// Whether anyone consumes from this queue, or `None` if the broker cannot tell.
    pub async fn has_consumer(&self, queue: &str) -> Result<Option<bool>, Error> {
        Source::from(queue).validate()?;
        self.named(self.transport.has_consumer(queue).await)
    }

    /// After how many deliveries the broker, as it is shipped, takes a message out of its queue.
    pub fn delivery_limit(&self) -> Option<u32> {
        self.transport.delivery_limit()
    }

    /// Waits until the messages that were committed before this call are on the broker. Only
    /// RabbitMQ and NATS get them after the commit. An error loses nothing: they stay stored.
    pub async fn flush(&self) -> Result<(), Error> {
        self.named(self.transport.flush().await)
    }

    /// Call this before the process exits. Messages that were given back become available at
    /// once, instead of when the broker notices that the process has gone.
    pub async fn close(&self) {
        self.transport.close().await;
    }

    fn named<T>(&self, result: Result<T, ResourceError>) -> Result<T, Error> {
        result.map_err(|cause| Error::resource(&self.name, cause))
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Broker").field(&self.name).finish()
    }
}

impl Enlist for Broker {
    type Guard<'t> = Messaging<'t>;

    fn participant(&self) -> Arc<dyn Participant> {
        self.transport.participant()
    }

    fn access<'t>(
        &self,
        work: &'t (dyn Any + Send + Sync),
        context: &'t BranchContext,
    ) -> BoxFuture<'t, Result<Messaging<'t>, ResourceError>> {
        let messaging = self.transport.session(work).map(|session| Messaging {
            resource: self.name.clone(),
            route: Route::Branch(session, context),
        });
        Box::pin(std::future::ready(messaging.ok_or_else(|| {
            ResourceError::setup("another kind of resource is registered under this name")
        })))
    }

    fn without_branch<'t>(&'t self, tx: &'t Transaction) -> Option<Messaging<'t>> {
        self.transport.indirect().map(|session| Messaging {
            resource: self.name.clone(),
            route: Route::Indirect(session, tx),
        })
    }
}

/// A [`Broker`] inside a transaction. Nothing done here shows until the transaction commits.
///
/// It is not exclusive: several can be alive at once, and beside the SQL guard of the same
/// Postgres resource.
pub struct Messaging<'t> {
    resource: Arc<str>,
    route: Route<'t>,
}

#[derive(Clone, Copy)]
enum Route<'t> {
    Branch(&'t dyn Session, &'t BranchContext),
    Indirect(&'t dyn IndirectSession, &'t Transaction),
}

impl Messaging<'_> {
    /// Sends a message, after filling in its id, event id and publisher where they are unset.
    pub async fn send(
        &self,
        to: impl Into<Destination>,
        mut message: Message,
    ) -> Result<(), Error> {
        let to = to.into();
        to.validate()?;
        message.stamp(match self.route {
            Route::Branch(_, context) => &context.service,
            Route::Indirect(_, tx) => tx.coordinator().service(),
        });
        crate::TraceContext::stamp(&mut message);
        message.validate()?;
        match self.route {
            Route::Branch(session, context) => {
                self.in_time(context, session.send(to, message)).await
            }
            Route::Indirect(session, tx) => session.send(tx, to, message).await,
        }
    }

    /// Consumes a received message.
    pub async fn acknowledge(&self, delivery: &Delivery) -> Result<(), Error> {
        match self.route {
            Route::Branch(session, context) => {
                self.in_time(context, session.acknowledge(delivery)).await
            }
            Route::Indirect(session, tx) => session.acknowledge(tx, delivery).await,
        }
    }

    async fn in_time(
        &self,
        context: &BranchContext,
        work: impl Future<Output = Result<(), ResourceError>>,
    ) -> Result<(), Error> {
        let result = context.in_time(work).await?;
        result.map_err(|cause| Error::resource(&self.resource, cause))
    }
}

impl fmt::Debug for Messaging<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Messaging").field(&self.resource).finish()
    }
}
