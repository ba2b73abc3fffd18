//! One consumer, on a channel of its own.
//!
//! The channel lives for as long as the consumer or any of its deliveries. Closing it returns
//! whatever is unacknowledged, in order.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::{FutureExt, StreamExt};
use handfast_coordinator::ResourceError;
use handfast_coordinator::participant::within;
use lapin::message::Delivery;
use lapin::options::{
    BasicAckOptions, BasicCancelOptions, BasicConsumeOptions, BasicRejectOptions, QueueBindOptions,
};
use lapin::types::FieldTable;
use lapin::{Acker, Channel, Consumer};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::client::{ACCESS_REFUSED, Client, failure, find_queue, reply_code, set_prefetch, short};
use super::convert::{Incoming, incoming};
use crate::plain::{Arrival, Hold, PlainReceiver};
use crate::{ConsumerOptions, Source};

const DEFAULT_PREFETCH: u16 = 16;
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// How often a consumer that is shut out by an exclusive one tries again.
const TURN_INTERVAL: Duration = Duration::from_millis(200);
const REQUEUE: BasicRejectOptions = BasicRejectOptions { requeue: true };

pub(super) struct RabbitReceiver {
    client: Arc<Client>,
    source: Source,
    prefetch: u16,
    is_exclusive: bool,
    feed: Option<Feed>,
}

struct Feed {
    link: Arc<Link>,
    consumer: Consumer,
    /// What `is_drained` found.
    peeked: Option<Arrival>,
}

struct Link {
    channel: Channel,
    /// Keeps an exclusive consumer's place until its last delivery is settled.
    _consumer: Consumer,
    is_exclusive: bool,
    held: AtomicUsize,
    /// An exclusive consumer has given a message back, so those behind it must go back too.
    is_out_of_order: AtomicBool,
    runtime: Handle,
}

impl RabbitReceiver {
    pub(super) async fn open(
        client: Arc<Client>,
        source: &Source,
        options: &ConsumerOptions,
    ) -> Result<Self, ResourceError> {
        let prefetch = options.prefetch.map_or(DEFAULT_PREFETCH, |messages| {
            u16::try_from(messages.max(1)).unwrap_or(u16::MAX)
        });
        let receiver = Self {
            client,
            source: source.clone(),
            prefetch,
            is_exclusive: options.exclusive,
            feed: None,
        };
        // Consuming waits for the first `receive`, since whatever is prefetched gets flagged.
        receiver.declare().await?;
        Ok(receiver)
    }

    async fn declare(&self) -> Result<Channel, ResourceError> {
        let (mut channel, queue) = (self.client.channel().await?, self.source.to_string());
        self.client.ensure_queue(&mut channel, &queue).await?;
        if let Source::Subscription { topic, .. } = &self.source {
            self.client.ensure_exchange(&mut channel, topic).await?;
            // Between them these match Handfast's sends on a direct exchange, and all on others.
            for key in [topic.as_str(), "#"] {
                let (options, arguments) = (QueueBindOptions::default(), FieldTable::default());
                let bound = channel.queue_bind(
                    short(&queue)?,
                    short(topic)?,
                    short(key)?,
                    options,
                    arguments,
                );
                bound.await.map_err(failure)?;
            }
        }
        Ok(channel)
    }

    /// `None` while an exclusive consumer has the queue.
    async fn start(&self) -> Result<Option<Feed>, ResourceError> {
        let channel = self.declare().await?;
        set_prefetch(&channel, self.prefetch).await?;
        let options = BasicConsumeOptions {
            exclusive: self.is_exclusive,
            ..Default::default()
        };
        let queue = short(&self.source.to_string())?;
        let consumer = match (channel.basic_consume(
            queue,
            short("")?,
            options,
            FieldTable::default(),
        ))
        .await
        {
            Ok(consumer) => consumer,
            Err(error) if is_shut_out(&error) => return Ok(None),
            Err(error) => return Err(failure(error)),
        };
        let link = Arc::new(Link {
            channel,
            _consumer: consumer.clone(),
            is_exclusive: self.is_exclusive,
            held: 0.into(),
            is_out_of_order: false.into(),
            runtime: Handle::current(),
        });
        Ok(Some(Feed {
            link,
            consumer,
            peeked: None,
        }))
    }

    async fn feed(&mut self) -> Result<Option<&mut Feed>, ResourceError> {
        (self.feed).take_if(|feed| feed.link.is_out_of_order.load(Ordering::Relaxed));
        if self.feed.is_none() {
            self.feed = within(CALL_TIMEOUT, self.start()).await?;
        }
        Ok(self.feed.as_mut())
    }
}

fn is_shut_out(error: &lapin::Error) -> bool {
    reply_code(error) == Some(ACCESS_REFUSED) && error.to_string().contains("exclusive use")
}

impl Feed {
    async fn next(&mut self) -> Result<Arrival, ResourceError> {
        if let Some(arrival) = self.peeked.take() {
            return Ok(arrival);
        }
        let delivery = self.consumer.next().await;
        let cancelled = || ResourceError::unavailable("the broker cancelled the consumer");
        let Delivery {
            properties,
            data,
            redelivered,
            acker,
            ..
        } = (delivery.ok_or_else(cancelled)?).map_err(ResourceError::unavailable)?;
        let Incoming {
            message,
            key,
            count,
        } = incoming(&properties, data);
        self.link.held.fetch_add(1, Ordering::Relaxed);
        Ok(Arrival {
            key,
            message,
            redeliveries: count.filter(|&count| redelivered == (count > 0)),
            is_redelivered: redelivered,
            hold: Box::new(Unacknowledged {
                link: self.link.clone(),
                acker,
                is_settled: false.into(),
            }),
        })
    }

    async fn is_drained(&mut self, queue: &str) -> Result<bool, ResourceError> {
        let found = find_queue(&self.link.channel, queue).await?;
        // A delivery that left the queue before the count arrives before this answer.
        set_prefetch(&self.link.channel, 1).await?;
        self.peeked = self.next().now_or_never().transpose()?;
        let is_empty = found.is_none_or(|queue| queue.message_count() == 0);
        Ok(is_empty && self.link.held.load(Ordering::Relaxed) == 0)
    }
}

impl Drop for Feed {
    /// Deliveries that outlive the consumer keep the channel open, but not what was prefetched.
    fn drop(&mut self) {
        if self.link.is_exclusive || self.link.held.load(Ordering::Relaxed) == 0 {
            return;
        }
        let (link, mut consumer) = (self.link.clone(), self.consumer.clone());
        self.link.runtime.spawn(async move {
            let cancel = (link.channel).basic_cancel(consumer.tag(), BasicCancelOptions::default());
            cancel.await?;
            while let Some(Some(delivery)) = consumer.next().now_or_never() {
                delivery?.acker.reject(REQUEUE).await?;
            }
            lapin::Result::Ok(())
        });
    }
}

#[async_trait]
impl PlainReceiver for RabbitReceiver {
    async fn receive(&mut self, max: usize, wait: Duration) -> Result<Vec<Arrival>, ResourceError> {
        let deadline = Instant::now() + wait;
        let feed = loop {
            match self.feed().await? {
                Some(feed) => break feed,
                None if Instant::now() >= deadline => return Ok(Vec::new()),
                None => sleep_until(deadline.min(Instant::now() + TURN_INTERVAL)).await,
            }
        };
        let mut arrivals = Vec::new();
        let mut next = timeout_at(deadline, feed.next()).await.ok();
        while let Some(arrival) = next {
            match arrival {
                Ok(arrival) => arrivals.push(arrival),
                Err(error) => {
                    self.feed = None;
                    return Err(error);
                }
            }
            next = (arrivals.len() < max)
                .then(|| feed.next().now_or_never())
                .flatten();
        }
        Ok(arrivals)
    }

    async fn is_drained(&mut self) -> Result<bool, ResourceError> {
        let queue = self.source.to_string();
        let Some(feed) = self.feed().await? else {
            return Ok(false);
        };
        let answer = within(CALL_TIMEOUT, feed.is_drained(&queue)).await;
        answer.inspect_err(|_| self.feed = None)
    }
}

struct Unacknowledged {
    link: Arc<Link>,
    acker: Acker,
    is_settled: AtomicBool,
}

#[async_trait]
impl Hold for Unacknowledged {
    fn is_held(&self) -> bool {
        !self.is_settled.load(Ordering::Relaxed) && self.link.channel.status().connected()
    }

    async fn acknowledge(&self) -> Result<(), ResourceError> {
        if !self.is_settled.swap(true, Ordering::Relaxed) {
            self.link.held.fetch_sub(1, Ordering::Relaxed);
            let sent = self.acker.ack(BasicAckOptions::default()).await;
            sent.map_err(ResourceError::unavailable)?;
        }
        Ok(())
    }

    async fn confirm(&self) -> Result<(), ResourceError> {
        set_prefetch(&self.link.channel, 1).await
    }
}

impl Drop for Unacknowledged {
    fn drop(&mut self) {
        if *self.is_settled.get_mut() {
            return;
        }
        let (link, acker) = (self.link.clone(), self.acker.clone());
        if link.is_exclusive {
            link.is_out_of_order.store(true, Ordering::Relaxed);
            return;
        }
        self.link.runtime.spawn(async move {
            // This fails only on a closed channel, which has returned the message.
            let _ = acker.reject(REQUEUE).await;
            link.held.fetch_sub(1, Ordering::Relaxed);
        });
    }
}
