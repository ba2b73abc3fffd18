//! One consumer, which pulls what it is asked for and no more.
//!
//! The server takes a message back after `ack_wait`, whether or not its consumer is alive. So a
//! task tells it that each held message is still being worked on.

use std::collections::{BTreeMap, VecDeque};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_nats::{StatusCode, Subject};
use async_trait::async_trait;
use futures_util::{FutureExt, StreamExt};
use handfast_coordinator::ResourceError;
use parking_lot::Mutex;
use serde_json::json;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::client::{Client, Json, failure};
use super::convert;
use super::streams::Durable;
use crate::plain::{Arrival, Hold, PlainReceiver};
use crate::{ConsumerOptions, Source};

/// A pull that nobody waits for any more can take a message for this long.
const LONGEST_PULL: Duration = Duration::from_secs(1);
const SHORTEST_PULL: Duration = Duration::from_millis(5);
/// A server cuts off a client that has 64 MiB waiting.
const BATCH_BYTES: usize = 16 << 20;
/// How late the server's timer may be.
const TIMER_SLACK: Duration = Duration::from_millis(500);

pub(super) struct NatsReceiver {
    puller: Arc<Puller>,
    /// A pull whose caller went away. The next call picks it up.
    pulling: Option<JoinHandle<Result<Vec<Arrival>, ResourceError>>>,
    surplus: VecDeque<Arrival>,
}

struct Puller {
    client: Arc<Client>,
    source: Source,
    durable: Durable,
    is_exclusive: bool,
    /// Where to acknowledge each message, by its place in the stream and its delivery.
    held: Mutex<BTreeMap<(u64, u32), Subject>>,
    /// Whether messages may be out that nobody holds, so that later ones would overtake them.
    may_have_strays: AtomicBool,
    has_failed: AtomicBool,
    has_warned: AtomicBool,
    runtime: Handle,
}

impl NatsReceiver {
    pub(super) async fn open(
        client: &Arc<Client>,
        source: &Source,
        options: &ConsumerOptions,
    ) -> Result<Self, ResourceError> {
        let durable = client.ensure_consumer(source).await?;
        let interval = (durable.ack_wait / 4).max(SHORTEST_PULL);
        let puller = Arc::new(Puller {
            client: client.clone(),
            source: source.clone(),
            durable,
            is_exclusive: options.exclusive,
            held: Mutex::default(),
            may_have_strays: true.into(),
            has_failed: false.into(),
            has_warned: false.into(),
            runtime: Handle::current(),
        });
        tokio::spawn(keep_holding(Arc::downgrade(&puller), interval));
        Ok(Self {
            puller,
            pulling: None,
            surplus: VecDeque::new(),
        })
    }
}

async fn keep_holding(puller: Weak<Puller>, interval: Duration) {
    loop {
        sleep(interval).await;
        let Some(puller) = puller.upgrade() else {
            return;
        };
        let held: Vec<_> = puller.held.lock().values().cloned().collect();
        for subject in held {
            if puller.tell(subject, "+WPI").await.is_err() {
                break;
            }
        }
    }
}

impl Puller {
    async fn tell(&self, subject: Subject, word: &'static str) -> Result<(), ResourceError> {
        let connection = self.client.connection().await?;
        connection
            .publish(subject, word.into())
            .await
            .map_err(failure)
    }

    async fn info(&self) -> Result<Json, ResourceError> {
        let call = format!("CONSUMER.INFO.{}", self.durable.path);
        self.client.ask(&call, Json::Null).await
    }

    async fn pull(
        self: Arc<Self>,
        max: usize,
        wait: Duration,
    ) -> Result<Vec<Arrival>, ResourceError> {
        let mut arrivals = Vec::new();
        let pulled = async {
            if self.has_failed.swap(false, Ordering::Relaxed) {
                self.client.ensure_consumer(&self.source).await?;
            }
            if self.is_exclusive && self.may_have_strays.swap(false, Ordering::Relaxed) {
                self.await_strays().await?;
            }
            self.fetch(max, None, &mut arrivals).await?;
            if arrivals.is_empty() && !wait.is_zero() {
                let wait = wait.clamp(SHORTEST_PULL, LONGEST_PULL);
                self.fetch(1, Some(wait), &mut arrivals).await?;
                if !arrivals.is_empty() && max > 1 {
                    self.fetch(max - 1, None, &mut arrivals).await?;
                }
            }
            Ok(())
        };
        pulled.await.map(|()| arrivals).inspect_err(|_| {
            self.has_failed.store(true, Ordering::Relaxed);
            self.may_have_strays.store(true, Ordering::Relaxed);
        })
    }

    /// Messages that have timed out come before any other, in order.
    async fn await_strays(&self) -> Result<(), ResourceError> {
        let out = self.info().await?["num_ack_pending"].as_u64();
        if out.unwrap_or_default() > self.held.lock().len() as u64 {
            sleep(self.durable.ack_wait + TIMER_SLACK).await;
        }
        Ok(())
    }

    async fn fetch(
        self: &Arc<Self>,
        max: usize,
        wait: Option<Duration>,
        arrivals: &mut Vec<Arrival>,
    ) -> Result<(), ResourceError> {
        let (connection, max) = (
            self.client.connection().await?,
            max.min(self.durable.max_batch),
        );
        let request = json!({
            "batch": max,
            "max_bytes": BATCH_BYTES.max(2 * connection.max_payload()),
            "no_wait": wait.is_none(),
            "expires": wait.unwrap_or_default().as_nanos(),
        });
        let inbox = connection.new_inbox();
        let mut replies = connection.subscribe(inbox.clone()).await.map_err(failure)?;
        let next = format!("$JS.API.CONSUMER.MSG.NEXT.{}", self.durable.path);
        let asked = connection.publish_with_reply(next, inbox, request.to_string().into());
        asked.await.map_err(failure)?;
        for _ in 0..max {
            let reply = self.client.reply_on(&connection, replies.next());
            let Some(reply) = self.unless_silent(reply, wait).await? else {
                self.may_have_strays.store(true, Ordering::Relaxed);
                break;
            };
            let reply = reply?.ok_or_else(|| failure("the connection closed"))?;
            let reason = reply.description.as_deref().unwrap_or_default();
            match reply.status {
                // A publisher can set a status too, but not the subject for an acknowledgement.
                _ if reply.reply.is_some() => arrivals.push(self.deliver(reply)?),
                Some(StatusCode::NOT_FOUND | StatusCode::TIMEOUT) => break,
                _ if reason == "Message Size Exceeds MaxBytes" || reason == "Batch Completed" => {
                    break;
                }
                _ => return Err(failure(format!("JetStream ended a pull: {reason}"))),
            }
        }
        Ok(())
    }

    /// A server says nothing of a pull that expires just as a message comes. It also shelves one
    /// that should not wait, if it counts messages that it cannot deliver.
    async fn unless_silent<T>(
        &self,
        reply: impl Future<Output = T>,
        wait: Option<Duration>,
    ) -> Result<Option<T>, ResourceError> {
        let mut reply = pin!(reply);
        loop {
            match timeout(wait.unwrap_or_default() + TIMER_SLACK, &mut reply).await {
                Ok(reply) => return Ok(Some(reply)),
                // The answer to this question comes behind a message that was merely slow.
                Err(_) if wait.is_some() || self.info().await?["num_waiting"] != 0 => {
                    let reply = reply.now_or_never();
                    let is_shelved = reply.is_none() && wait.is_none();
                    if is_shelved && !self.has_warned.swap(true, Ordering::Relaxed) {
                        tracing::warn!(
                            consumer = self.durable.path,
                            "JetStream counts messages that it does not deliver: the consumer is \
                             at its max_ack_pending, or a crash of the server has damaged its state"
                        );
                    }
                    return Ok(reply);
                }
                Err(_) => {}
            }
        }
    }

    fn deliver(self: &Arc<Self>, reply: async_nats::Message) -> Result<Arrival, ResourceError> {
        let malformed = || failure("a delivery has no valid subject for its acknowledgement");
        let subject = reply.reply.ok_or_else(malformed)?;
        // Newer servers put a domain and an account in front of the stream's name.
        let words: Vec<_> = subject.split('.').collect();
        let skipped = if words.len() > 9 { 4 } else { 2 };
        let Some([stream, _, deliveries, place, _, stored_at, ..]) = words.get(skipped..) else {
            return Err(malformed());
        };
        let deliveries: u32 = deliveries.parse().map_err(|_| malformed())?;
        let entry = (place.parse().map_err(|_| malformed())?, deliveries);
        let headers = reply.headers.iter().flat_map(|headers| headers.iter());
        let headers =
            headers.filter_map(|(name, values)| Some((name.as_ref(), values.first()?.as_str())));
        let (mut message, id) = convert::incoming(headers, reply.payload.into());
        // The time tells apart messages of a stream that was deleted and made again.
        let key = id.unwrap_or_else(|| format!("{stream}.{place}.{stored_at}"));
        message.id.get_or_insert_with(|| key.clone());
        self.held.lock().insert(entry, subject.clone());
        Ok(Arrival {
            key: Some(key),
            message,
            redeliveries: Some(deliveries.saturating_sub(1)),
            is_redelivered: deliveries > 1,
            hold: Box::new(Pending {
                puller: self.clone(),
                entry,
                subject,
            }),
        })
    }
}

#[async_trait]
impl PlainReceiver for NatsReceiver {
    async fn receive(&mut self, max: usize, wait: Duration) -> Result<Vec<Arrival>, ResourceError> {
        let deadline = Instant::now() + wait;
        while self.surplus.is_empty() {
            let left = deadline.saturating_duration_since(Instant::now());
            let start = || tokio::spawn(self.puller.clone().pull(max, left));
            let pulled = self.pulling.get_or_insert_with(start).await;
            self.pulling = None;
            self.surplus.extend(pulled.map_err(failure)??);
            if Instant::now() >= deadline {
                break;
            }
        }
        Ok(self.surplus.drain(..max.min(self.surplus.len())).collect())
    }

    async fn is_drained(&mut self) -> Result<bool, ResourceError> {
        let info = self.puller.info().await?;
        Ok(info["num_pending"] == 0 && info["num_ack_pending"] == 0)
    }
}

struct Pending {
    puller: Arc<Puller>,
    entry: (u64, u32),
    subject: Subject,
}

#[async_trait]
impl Hold for Pending {
    fn is_held(&self) -> bool {
        self.puller.held.lock().contains_key(&self.entry)
    }

    async fn acknowledge(&self) -> Result<(), ResourceError> {
        self.puller.held.lock().remove(&self.entry);
        self.puller.tell(self.subject.clone(), "+ACK").await
    }

    async fn confirm(&self) -> Result<(), ResourceError> {
        let again = (self.puller.client).request(self.subject.to_string(), "+ACK".into());
        again.await.map(drop)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let puller = self.puller.clone();
        let Some(subject) = puller.held.lock().remove(&self.entry) else {
            return;
        };
        if puller.is_exclusive {
            // Refused messages return in the order of their refusals, so these time out instead.
            puller.may_have_strays.store(true, Ordering::Relaxed);
            return;
        }
        // If this fails, the message times out.
        let give_back = async move { puller.tell(subject, "-NAK").await };
        (self.puller.client.errands).spawn_on(give_back, &self.puller.runtime);
    }
}
