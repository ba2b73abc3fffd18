//! RabbitMQ, through AMQP 0-9-1. A queue is a queue, a topic is an exchange, and a subscription
//! is a queue that is bound to one.

mod client;
mod convert;
mod receiver;

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::join_all;
use handfast_coordinator::ResourceError;
use handfast_coordinator::admin::Finding;
use lapin::options::{
    BasicGetOptions, BasicPublishOptions, ConfirmSelectOptions, QueueDeleteOptions,
};
use lapin::uri::AMQPUri;
use lapin::{Channel, Confirmation};
use parking_lot::Mutex;

use self::client::{Client, failure, short};
use self::receiver::RabbitReceiver;
use crate::plain::{Parcel, Plain, PlainReceiver};
use crate::{ConsumerOptions, Destination, Message, Source};

/// A frozen consumer's messages return after two or three of these.
const HEARTBEAT_SECONDS: u16 = 10;

struct RabbitMq {
    consuming: Arc<Client>,
    /// A broker that is short of memory stops reading from connections that publish, and only
    /// acknowledgements can relieve it.
    publishing: Client,
    /// A channel with confirms, none of which is outstanding.
    idle_publisher: Mutex<Option<Channel>>,
}

/// The client for an `amqp://` or `amqps://` URL. Nothing connects yet.
pub(crate) fn open(url: url::Url) -> Result<Arc<dyn Plain>, String> {
    if url.query_pairs().any(|(key, _)| key != "heartbeat") {
        return Err("the URL's only settings are heartbeat and history_seconds".into());
    }
    // The parser's own complaint may quote the URL.
    let mut uri: AMQPUri = (url.as_str().parse())
        .map_err(|_| "expected amqp://USER:PASSWORD@HOST:PORT/VHOST?heartbeat=SECONDS")?;
    uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
    if uri.vhost.is_empty() {
        uri.vhost = "/".into();
    }
    Ok(Arc::new(RabbitMq {
        consuming: Arc::new(Client::new(uri.clone())),
        publishing: Client::new(uri),
        idle_publisher: Mutex::default(),
    }))
}

impl RabbitMq {
    /// A channel with confirms, on which the destination is known to exist.
    async fn publisher(&self, to: &Destination) -> Result<Channel, ResourceError> {
        let idle = self.idle_publisher.lock().take();
        let mut channel = match idle.filter(|channel| channel.status().connected()) {
            Some(channel) => channel,
            None => self.publishing.channel().await?,
        };
        match to {
            Destination::Topic(name) => self.publishing.ensure_exchange(&mut channel, name).await?,
            Destination::Queue(name)
            | Destination::TemporaryQueue(name)
            | Destination::TemporaryTopic(name) => {
                self.publishing.ensure_queue(&mut channel, name).await?;
            }
        }
        if !channel.status().confirm() {
            let selected = channel.confirm_select(ConfirmSelectOptions::default());
            selected.await.map_err(failure)?;
        }
        Ok(channel)
    }
}

#[async_trait]
impl Plain for RabbitMq {
    async fn ping(&self) -> Result<(), ResourceError> {
        self.consuming.ping().await
    }

    async fn publish(&self, to: &Destination, parcels: &mut [Parcel]) -> Result<(), ResourceError> {
        let (exchange, routing_key) = match to {
            Destination::Topic(name) => (short(name)?, short(name)?),
            queue => (short("")?, short(&queue.to_string())?),
        };
        let outgoing: Result<Vec<_>, _> = parcels.iter().map(convert::outgoing).collect();
        let outgoing = outgoing?;
        let channel = self.publisher(to).await?;
        let options = BasicPublishOptions {
            mandatory: true,
            immediate: false,
        };
        let (mut confirms, mut outcome) = (Vec::new(), Ok(()));
        for (properties, body) in outgoing {
            let (exchange, key) = (exchange.clone(), routing_key.clone());
            match (channel.basic_publish(exchange, key, options, &body, properties)).await {
                Ok(confirm) => confirms.push(confirm),
                Err(error) => {
                    outcome = Err(failure(error));
                    break;
                }
            }
        }
        let answers = join_all(confirms).await;
        // The client cannot tell which message a return belongs to, so one voids every confirm.
        let is_return = |answer: &lapin::Result<Confirmation>| {
            matches!(
                answer,
                Ok(Confirmation::Ack(Some(_)) | Confirmation::Nack(Some(_)))
            )
        };
        if answers.iter().any(is_return) {
            return Err(match to {
                Destination::Topic(_) => {
                    ResourceError::permanent(format!("{to} has no subscription"))
                }
                _ => ResourceError::unavailable(format!("the queue {to} was deleted")),
            });
        }
        // Backwards, so that the first failure is the one reported.
        for (parcel, answer) in parcels.iter_mut().zip(answers).rev() {
            match answer {
                Ok(Confirmation::Ack(_)) => parcel.is_confirmed = true,
                Ok(_) => {
                    outcome = Err(ResourceError::unavailable(format!(
                        "{to} is full or failing"
                    )))
                }
                Err(error) => outcome = Err(failure(error)),
            }
        }
        if outcome.is_ok() {
            *self.idle_publisher.lock() = Some(channel);
        }
        outcome
    }

    async fn consume(
        &self,
        source: &Source,
        options: &ConsumerOptions,
    ) -> Result<Box<dyn PlainReceiver>, ResourceError> {
        let receiver = RabbitReceiver::open(self.consuming.clone(), source, options);
        Ok(Box::new(receiver.await?))
    }

    async fn unsubscribe(&self, topic: &str, name: &str) -> Result<(), ResourceError> {
        let queue = short(&Source::subscription(topic, name).to_string())?;
        let channel = self.consuming.channel().await?;
        let deleted = channel.queue_delete(queue, QueueDeleteOptions::default());
        deleted.await.map(drop).map_err(failure)
    }

    /// AMQP has no browsing, so this takes the messages and gives them back.
    async fn browse(&self, queue: &str, limit: usize) -> Result<Vec<Message>, ResourceError> {
        let (channel, mut messages) = (self.consuming.channel().await?, Vec::new());
        if client::find_queue(&channel, queue).await?.is_none() {
            return Ok(messages);
        }
        while messages.len() < limit {
            let got = channel.basic_get(short(queue)?, BasicGetOptions::default());
            let Some(got) = got.await.map_err(failure)? else {
                break;
            };
            messages.push(convert::incoming(&got.delivery.properties, got.delivery.data).message);
        }
        channel.close(200, short("done")?).await.map_err(failure)?;
        Ok(messages)
    }

    async fn has_consumer(&self, queue: &str) -> Result<Option<bool>, ResourceError> {
        let found = client::find_queue(&self.consuming.channel().await?, queue).await?;
        Ok(Some(found.is_some_and(|queue| queue.consumer_count() > 0)))
    }

    /// AMQP discloses none of a queue's settings.
    async fn diagnose(&self) -> Result<Vec<Finding>, ResourceError> {
        Ok(vec![
            Finding::ok(
                "RabbitMQ has no duplicate window: only Handfast's consumers drop a repeated send",
            ),
            Finding::ok(
                "the queues that Handfast creates set no limit; one that exists is used with its \
                 own delivery-limit, max-length and message-ttl, which cannot be read from here",
            ),
        ])
    }

    async fn close(&self) {
        self.idle_publisher.lock().take();
        tokio::join!(self.consuming.close(), self.publishing.close());
    }
}
