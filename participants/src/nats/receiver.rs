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
use super::streams::{Durable, name_for};
use crate::plain::{Arrival, Hold, PlainReceiver};
use crate::{ConsumerOptions, Source};

/// A pull that nobody waits for any more can take a message for this long.
const LONGEST_PULL: Duration = Duration::from_secs(1);
const SHORTEST_PULL: Duration = Duration::from_millis(5);
/// A server cuts off a client that has 64 MiB waiting.
const BATCH_BYTES: usize = 16 << 20;
/// How often a consumer is compared with its stream, besides after a failure or a restart.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// How late the server's timer may be.
const TIMER_SLACK: Duration = Duration::from_millis(500);

pub(super) struct NatsReceiver {
    puller: Arc<Puller>,
    /// A pull whose caller went away. The next call picks it up.
    pulling: Option<JoinHandle<Result<Vec<Arrival>, ResourceError>>>,
    surplus: VecDeque<Arrival>,
}

/// One delivery: the server's run, the message's place in the stream, and its count.
type Entry = (Arc<str>, u64, u32);

struct Puller {
    client: Arc<Client>,
    source: Source,
    durable: Durable,
    /// When the consumer was last found sound, and in which run of the server.
    checked: Mutex<Option<(Instant, Arc<str>)>>,
    is_exclusive: bool,
    /// Where to acknowledge each message.
    held: Mutex<BTreeMap<Entry, Subject>>,
    /// Whether messages may be out that nobody holds, so that later ones would overtake them.
    may_have_strays: AtomicBool,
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
            checked: Mutex::default(),
            is_exclusive: options.exclusive,
            held: Mutex::default(),
            may_have_strays: true.into(),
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
        let held = puller.held.lock().clone();
        for (entry, subject) in held {
            if puller.tell(&entry, subject, "+WPI").await.is_err() {
                break;
            }
        }
    }
}

impl Puller {
    /// A server that has restarted may have given the place to another message, so it is told
    /// nothing of earlier deliveries. They come again.
    async fn connection_for(
        &self,
        (run, ..): &Entry,
    ) -> Result<Option<async_nats::Client>, ResourceError> {
        let connection = self.client.connection().await?;
        Ok((self.client.server_run() == *run).then_some(connection))
    }

    async fn tell(
        &self,
        entry: &Entry,
        subject: Subject,
        word: &'static str,
    ) -> Result<(), ResourceError> {
        match self.connection_for(entry).await? {
            Some(connection) => (connection.publish(subject, word.into()).await).map_err(failure),
            None => Ok(()),
        }
    }

    async fn info(&self) -> Result<Json, ResourceError> {
        let call = format!("CONSUMER.INFO.{}", self.durable.path);
        self.client.ask(&call, Json::Null).await
    }

    async fn check(&self) -> Result<(), ResourceError> {
        let run = self.client.server_run();
        let durable = self.client.ensure_consumer(&self.source).await?;
        match &self.source {
            Source::Queue(subject) => self.client.mend(&durable, subject).await?,
            other if durable.stream == name_for(&other.destination()) => {
                self.client.trim(&durable.stream)
            }
            _ => {}
        }
        *self.checked.lock() = Some((Instant::now(), run));
        Ok(())
    }

    async fn check_if_due(&self) -> Result<(), ResourceError> {
        self.client.connection().await?;
        let checked = self.checked.lock().clone();
        match checked {
            Some((at, run)) if at.elapsed() < CHECK_INTERVAL && run == self.client.server_run() => {
                Ok(())
            }
            _ => self.check().await,
        }
    }

    async fn pull(
        self: Arc<Self>,
        max: usize,
        wait: Duration,
    ) -> Result<Vec<Arrival>, ResourceError> {
        let mut arrivals = Vec::new();
        let pulled = async {
            self.check_if_due().await?;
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
            *self.checked.lock() = None;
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
        let connection = self.client.connection().await?;
        let (run, max) = (self.client.server_run(), max.min(self.durable.max_batch));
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
                _ if reply.reply.is_some() => arrivals.push(self.deliver(reply, &run)?),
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
                            "JetStream counts messages that it does not deliver: the consumer \
                             may be at its max_ack_pending"
                        );
                    }
                    return Ok(reply);
                }
                Err(_) => {}
            }
        }
    }

    fn deliver(
        self: &Arc<Self>,
        reply: async_nats::Message,
        run: &Arc<str>,
    ) -> Result<Arrival, ResourceError> {
        let malformed = || failure("a delivery has no valid subject for its acknowledgement");
        let subject = reply.reply.ok_or_else(malformed)?;
        // Newer servers put a domain and an account in front of the stream's name.
        let words: Vec<_> = subject.split('.').collect();
        let skipped = if words.len() > 9 { 4 } else { 2 };
        let Some([stream, _, deliveries, place, _, stored_at, ..]) = words.get(skipped..) else {
            return Err(malformed());
        };
        let deliveries: u32 = deliveries.parse().map_err(|_| malformed())?;
        let entry = (
            run.clone(),
            place.parse().map_err(|_| malformed())?,
            deliveries,
        );
        let headers = reply.headers.iter().flat_map(|headers| headers.iter());
        let headers =
            headers.filter_map(|(name, values)| Some((name.as_ref(), values.first()?.as_str())));
        let (mut message, id) = convert::incoming(headers, reply.payload.into());
        // The time tells apart messages of a stream that was deleted and made again.
        let key = id.unwrap_or_else(|| format!("{stream}.{place}.{stored_at}"));
        message.id.get_or_insert_with(|| key.clone());
        self.held.lock().insert(entry.clone(), subject.clone());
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
        let is_idle = |info: Json| info["num_pending"] == 0 && info["num_ack_pending"] == 0;
        self.puller.check_if_due().await?;
        if !is_idle(self.puller.info().await?) {
            return Ok(false);
        }
        // A damaged consumer does not count what it has passed over.
        self.puller.check().await?;
        Ok(is_idle(self.puller.info().await?))
    }
}

struct Pending {
    puller: Arc<Puller>,
    entry: Entry,
    subject: Subject,
}

#[async_trait]
impl Hold for Pending {
    fn is_held(&self) -> bool {
        self.puller.held.lock().contains_key(&self.entry)
    }

    async fn acknowledge(&self) -> Result<(), ResourceError> {
        self.puller.held.lock().remove(&self.entry);
        self.puller
            .tell(&self.entry, self.subject.clone(), "+ACK")
            .await
    }

    async fn confirm(&self) -> Result<(), ResourceError> {
        let Some(connection) = self.puller.connection_for(&self.entry).await? else {
            return Ok(());
        };
        let subject = self.subject.to_string();
        let again = (self.puller.client).request(&connection, subject, "+ACK".into());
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
        let entry = self.entry.clone();
        let give_back = async move { puller.tell(&entry, subject, "-NAK").await };
        (self.puller.client.errands).spawn_on(give_back, &self.puller.runtime);
    }
}
