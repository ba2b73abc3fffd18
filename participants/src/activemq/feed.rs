//! Receivers, and the feeds that keep a consumer open for them.
//!
//! A receiver on a queue has a feed and a connection to itself, since Classic flushes its journal
//! for one command of a connection at a time. A durable subscription can have only one consumer,
//! so its receivers share a feed, and other processes stand by until the client id is free. An
//! exclusive consumer takes turns by its client id in the same way.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use handfast_coordinator::ResourceError;
use handfast_coordinator::participant::{Branch, CommitFailure};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::branch::BrokerBranch;
use super::browse::browse;
use super::client::{Client, backoff};
use super::convert;
use super::link::Link;
use super::openwire::{Address, ConsumerInfo, Subscription, WireXid};
use super::settings::Kind;
use crate::transport::{Receiver, Session};
use crate::{ConsumerOptions, Delivery, MAX_BATCH, Source};

const DEFAULT_PREFETCH: usize = 16;

/// With the topic in the client id, no two subscriptions share one. The brokers delete a
/// subscription's backlog when its client id and name turn up on another topic.
///
/// Dots become tildes, which no name has. Artemis would escape them in the name of the
/// subscription's queue, and OpenWire could then not address it.
pub(super) fn subscription(topic: &str, name: &str) -> Subscription {
    Subscription {
        client_id: format!("handfast:{topic}:{name}").replace('.', "~"),
        name: name.replace('.', "~"),
    }
}

/// The feeds that some receiver or delivery keeps alive.
#[derive(Clone, Default)]
pub(super) struct Feeds(Arc<Mutex<Vec<Weak<Feed>>>>);

pub(super) struct Feed {
    pub client: Arc<Client>,
    source: Arc<Source>,
    options: ConsumerOptions,
    receivers: AtomicUsize,
    link: Mutex<Option<Arc<Link>>>,
    /// Held while a link is opened.
    standby: tokio::sync::Mutex<Standby>,
}

/// How often the client id was found taken, and when to ask again.
struct Standby {
    refusals: u32,
    until: Instant,
}

pub(super) struct FeedReceiver {
    id: u64,
    feed: Arc<Feed>,
    feeds: Feeds,
}

impl Feeds {
    pub async fn join(
        &self,
        client: &Arc<Client>,
        source: &Source,
        options: &ConsumerOptions,
    ) -> Result<FeedReceiver, ResourceError> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        if options.selector.is_some() && matches!(source, Source::Subscription { .. }) {
            return Err(ResourceError::setup(
                "a subscription cannot have a selector: ActiveMQ deletes its waiting messages \
                 whenever the selector changes",
            ));
        }
        let receiver = FeedReceiver {
            id: IDS.fetch_add(1, Ordering::Relaxed),
            feed: self.find_or_add(client, source, options),
            feeds: self.clone(),
        };
        receiver.feed.link().await?;
        Ok(receiver)
    }

    fn find_or_add(
        &self,
        client: &Arc<Client>,
        source: &Source,
        options: &ConsumerOptions,
    ) -> Arc<Feed> {
        let mut feeds = self.0.lock();
        feeds.retain(|feed| feed.strong_count() > 0);
        // A feed that only deliveries keep alive still has its prefetched messages to hand out.
        let found = feeds.iter().filter_map(Weak::upgrade).find(|feed| {
            *feed.source == *source
                && feed.options.selector == options.selector
                && feed.options.exclusive == options.exclusive
                && (matches!(source, Source::Subscription { .. })
                    || feed.receivers.load(Ordering::Relaxed) == 0)
        });
        let feed = found.unwrap_or_else(|| {
            let feed = Arc::new(Feed {
                client: client.clone(),
                source: source.clone().into(),
                options: options.clone(),
                receivers: AtomicUsize::new(0),
                link: Mutex::new(None),
                standby: tokio::sync::Mutex::new(Standby {
                    refusals: 0,
                    until: Instant::now(),
                }),
            });
            feeds.push(Arc::downgrade(&feed));
            feed
        });
        feed.receivers.fetch_add(1, Ordering::Relaxed);
        feed
    }

    /// Whether any feed of the same messages as `like` has one.
    fn have_messages(&self, like: &Feed) -> bool {
        let feeds: Vec<_> = self.0.lock().iter().filter_map(Weak::upgrade).collect();
        feeds.iter().any(|feed| {
            (&feed.source, &feed.options.selector) == (&like.source, &like.options.selector)
                && feed.open_link().is_some_and(|link| !link.is_empty())
        })
    }
}

impl Feed {
    fn open_link(&self) -> Option<Arc<Link>> {
        self.link
            .lock()
            .clone()
            .filter(|link| link.loss().is_none())
    }

    fn client_id(&self) -> Option<String> {
        match &*self.source {
            Source::Subscription { topic, name } => Some(subscription(topic, name).client_id),
            Source::Queue(name) => self.options.exclusive.then(|| format!("handfast:{name}")),
        }
    }

    /// The open link, or a new one, or `None` while another consumer has the client id.
    async fn link(&self) -> Result<Option<Arc<Link>>, ResourceError> {
        if let Some(link) = self.open_link() {
            return Ok(Some(link));
        }
        let mut standby = self.standby.lock().await;
        let link = self.open_link();
        if link.is_some() || Instant::now() < standby.until {
            return Ok(link);
        }
        let old = self
            .link
            .lock()
            .as_ref()
            .map(|link| link.connection.clone());
        let connection = match old.filter(|connection| connection.is_open()) {
            Some(connection) => connection,
            None => {
                // What a dropped consumer had prefetched should be first in line again.
                self.client.await_closing().await;
                match self.client.connect(self.client_id().as_deref()).await {
                    Err(failure) if failure.is_client_id_taken() => {
                        standby.until = Instant::now() + 2 * backoff(standby.refusals);
                        standby.refusals = standby.refusals.saturating_add(1);
                        return Ok(None);
                    }
                    connection => Arc::new(connection?),
                }
            }
        };
        standby.refusals = 0;
        let (address, durable) = match &*self.source {
            Source::Queue(name) => (Address::queue(name), None),
            Source::Subscription { topic, name } => {
                (Address::topic(topic), Some(subscription(topic, name)))
            }
        };
        let prefetch = self
            .options
            .prefetch
            .unwrap_or(DEFAULT_PREFETCH)
            .clamp(1, 3 * MAX_BATCH);
        let info = ConsumerInfo {
            exclusive: self.options.exclusive,
            selector: self.options.selector.as_deref(),
            subscription: durable.as_ref(),
            ..ConsumerInfo::new(connection.consumer_id(), &address, prefetch)
        };
        // Artemis gains nothing by it, and counts each prefetched message against its limit.
        let refills_at_once =
            self.options.prefetch.is_none() && self.client.settings.kind == Kind::Classic;
        let link = Link::open(connection, &info, refills_at_once).await?;
        *self.link.lock() = Some(link.clone());
        Ok(Some(link))
    }

    /// The queue in which the broker keeps the source's messages, if it can be browsed.
    fn queue(&self) -> Option<String> {
        match (&*self.source, self.client.settings.kind) {
            (Source::Queue(name), _) => Some(name.clone()),
            (Source::Subscription { .. }, Kind::Classic) => None,
            (Source::Subscription { topic, name }, Kind::Artemis) => {
                let Subscription { client_id, name } = subscription(topic, name);
                Some(format!("{topic}::{client_id}.{name}"))
            }
        }
    }
}

#[async_trait]
impl Receiver for FeedReceiver {
    async fn receive(
        &mut self,
        max: usize,
        wait: Duration,
    ) -> Result<Vec<Delivery>, ResourceError> {
        let (feed, deadline) = (&self.feed, Instant::now() + wait);
        if let Some(link) = feed.open_link().filter(|link| link.is_swollen()) {
            link.reset();
        }
        loop {
            let Some(link) = feed.link().await? else {
                let until = feed.standby.lock().await.until;
                sleep_until(until.min(deadline)).await;
                match until < deadline {
                    true => continue,
                    false => return Ok(Vec::new()),
                }
            };
            let changed = link.changed.notified();
            let holds = link.take(feed, self.id, max);
            if !holds.is_empty()
                || (link.loss().is_none() && timeout_at(deadline, changed).await.is_err())
            {
                let deliveries = holds.into_iter().map(|hold| {
                    let message = convert::received(&hold.dispatch, feed.client.settings.max_frame);
                    Delivery::counted(message, feed.source.clone(), hold.redeliveries, hold)
                });
                return Ok(deliveries.collect());
            }
            // The same trouble may end each new connection, so the caller has to hear of it.
            if let Some(cause) = link.loss().filter(|_| !link.connection.is_open()) {
                return Err(cause);
            }
        }
    }

    async fn acknowledge(&mut self, deliveries: &[Delivery]) -> Result<(), ResourceError> {
        // In a transaction of their own, they cost one disk flush together, and a refusal shows.
        let xid = WireXid {
            format: 0,
            global: uuid::Uuid::new_v4().to_string().into(),
            branch: "acknowledge".into(),
        };
        let branch = BrokerBranch::new(self.feed.client.clone(), xid, None);
        for delivery in deliveries {
            branch.acknowledge(delivery).await?;
        }
        let committed = branch.commit_one_phase().await;
        committed
            .map_err(|(CommitFailure::RolledBack(cause) | CommitFailure::Unknown(cause))| cause)
    }

    async fn is_drained(&mut self) -> Result<bool, ResourceError> {
        let feed = &self.feed;
        if self.feeds.have_messages(feed) {
            return Ok(false);
        }
        let link = feed.link().await?;
        let lease = match &link {
            Some(link) => link.connection.clone().into(),
            None if matches!(*feed.source, Source::Queue(_)) => feed.client.borrow().await?,
            None => return Ok(false),
        };
        if feed.client.doubt.lingers(&lease.connection).await? {
            return Ok(false);
        }
        if let Some(queue) = feed.queue()
            && !browse(
                &lease.connection,
                &queue,
                feed.options.selector.as_deref(),
                1,
            )
            .await?
            .is_empty()
        {
            return Ok(false);
        }
        // A message that was on its way here shows in neither place.
        lease.connection.settle().await?;
        Ok(!self.feeds.have_messages(feed))
    }
}

impl Drop for FeedReceiver {
    fn drop(&mut self) {
        self.feed.receivers.fetch_sub(1, Ordering::Relaxed);
    }
}
