//! One consumer on the broker, and the messages that it holds.
//!
//! OpenWire cannot give a single message back, and a rollback leaves a message with its consumer.
//! So a message that is given back is delivered again from here, with a count kept here. The
//! broker gets its messages back, all at once, when the link is closed.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use handfast_coordinator::ResourceError;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::client::Client;
use super::connection::{Connection, Listener};
use super::convert::expiry;
use super::feed::Feed;
use super::openwire::{AckKind, ConsumerInfo, Dispatch, Receipt};
use crate::transport;

pub(super) struct Link {
    pub connection: Arc<Connection>,
    pub consumer: i64,
    pub changed: Notify,
    prefetch: usize,
    /// Whether one receiver at a time may hold messages, as if they were all of one group.
    is_exclusive: bool,
    /// Whether messages that are taken together are replaced together. Otherwise each commit brings
    /// one, which wakes the broker's dispatcher and this process for it alone.
    refills_at_once: bool,
    inbox: Mutex<Inbox>,
}

/// Messages are keyed by the order of their arrival.
#[derive(Default)]
struct Inbox {
    ready: BTreeMap<u64, Entry>,
    held: BTreeMap<u64, Entry>,
    arrivals: u64,
    /// How many of the held messages a branch is acknowledging on the broker.
    claimed: usize,
    /// The credit that the broker has been given beyond the prefetch.
    extension: usize,
    /// For each group with a held message: which receiver holds them, and how many.
    groups: HashMap<String, (u64, usize)>,
    loss: Option<ResourceError>,
}

struct Entry {
    dispatch: Arc<Dispatch>,
    /// How often it was given back here, and counted.
    returns: u32,
    is_claimed: bool,
}

/// The hold on one delivered message.
pub(super) struct Hold {
    pub link: Arc<Link>,
    pub arrival: u64,
    pub dispatch: Arc<Dispatch>,
    pub redeliveries: u32,
    is_counted: AtomicBool,
    /// Keeps the feed, so that a new receiver can take over what it has prefetched.
    feed: Arc<Feed>,
}

impl Link {
    pub async fn open(
        connection: Arc<Connection>,
        info: &ConsumerInfo<'_>,
        refills_at_once: bool,
    ) -> Result<Arc<Self>, ResourceError> {
        let link = Arc::new(Self {
            connection,
            consumer: info.id,
            changed: Notify::new(),
            prefetch: info.prefetch as usize,
            is_exclusive: info.exclusive,
            refills_at_once,
            inbox: Mutex::default(),
        });
        let listener: Weak<Self> = Arc::downgrade(&link);
        let opened = link.connection.write(|wire| wire.listen(info, listener))?;
        link.connection.wait(opened).await?;
        Ok(link)
    }

    /// Why the link is closed, if it is.
    pub fn loss(&self) -> Option<ResourceError> {
        self.inbox.lock().loss.clone()
    }

    pub fn is_empty(&self) -> bool {
        let inbox = self.inbox.lock();
        inbox.ready.is_empty() && inbox.held.is_empty()
    }

    /// Whether the broker has sent far more than the prefetch, and nothing is lost by starting
    /// afresh. Artemis grants credit again for each acknowledgement that follows a rollback.
    pub fn is_swollen(&self) -> bool {
        let inbox = self.inbox.lock();
        inbox.held.is_empty()
            && inbox.ready.len() > 4 * self.prefetch + 64 + inbox.extension
            && inbox.ready.values().all(|entry| entry.returns == 0)
    }

    /// Hands `receiver` up to `max` of the messages that have arrived.
    pub fn take(self: &Arc<Self>, feed: &Arc<Feed>, receiver: u64, max: usize) -> Vec<Hold> {
        let inbox = &mut *self.inbox.lock();
        let (mut holds, mut next) = (Vec::new(), 0);
        while holds.len() < max {
            let is_free = |entry: &Entry| {
                let owner = self.group(entry).and_then(|group| inbox.groups.get(group));
                owner.is_none_or(|&(owner, _)| owner == receiver)
            };
            let found = inbox.ready.range(next..).find(|(_, entry)| is_free(entry));
            let arrival = found.map(|(&arrival, _)| arrival);
            let Some((arrival, entry)) = arrival.and_then(|key| inbox.ready.remove_entry(&key))
            else {
                break;
            };
            next = arrival;
            if expiry(&entry.dispatch.message).is_some_and(|time| time <= SystemTime::now()) {
                self.tell(AckKind::Expired, &entry.dispatch.receipt);
                inbox.extension = inbox.extension.saturating_sub(1);
                continue;
            }
            if let Some(group) = self.group(&entry) {
                inbox
                    .groups
                    .entry(group.to_owned())
                    .or_insert((receiver, 0))
                    .1 += 1;
            }
            holds.push(Hold {
                link: self.clone(),
                arrival,
                dispatch: entry.dispatch.clone(),
                redeliveries: entry.dispatch.redeliveries.saturating_add(entry.returns),
                is_counted: AtomicBool::new(true),
                feed: feed.clone(),
            });
            inbox.held.insert(arrival, entry);
        }
        let unclaimed = inbox.held.len() - inbox.claimed;
        if holds.is_empty()
            && inbox.ready.is_empty()
            && unclaimed >= self.prefetch + inbox.extension
        {
            // Credit comes back only when a transaction ends. A caller that holds all of it and
            // asks for more would wait for ever.
            self.widen(inbox, max.min(self.prefetch));
        } else if holds.len() > 1 && self.refills_at_once {
            self.widen(
                inbox,
                holds
                    .len()
                    .min(inbox.held.len().saturating_sub(inbox.extension)),
            );
        }
        holds
    }

    /// Lets the broker send `more` now. As many later commits then bring no credit back.
    fn widen(&self, inbox: &mut Inbox, more: usize) {
        let unclaimed = inbox.held.values().rev().find(|entry| !entry.is_claimed);
        if let (Some(entry), Ok(credit @ 1..)) = (unclaimed, more.try_into()) {
            self.tell(AckKind::Delivered(credit), &entry.dispatch.receipt);
            inbox.extension += more;
        }
    }

    fn tell(&self, kind: AckKind, receipt: &Receipt) {
        // If this is lost, so is the link. The answer only keeps a refusal from becoming a
        // complaint about some branch's work.
        let _ = self
            .connection
            .ask(|out, reply| out.ack(reply, None, self.consumer, kind, receipt));
    }

    fn group<'e>(&self, entry: &'e Entry) -> Option<&'e str> {
        match self.is_exclusive {
            true => Some(""),
            false => entry.dispatch.message.group.as_deref(),
        }
    }

    fn unhold(&self, inbox: &mut Inbox, arrival: u64) -> Option<Entry> {
        let entry = inbox.held.remove(&arrival)?;
        if let Some(group) = self.group(&entry)
            && let Some((_, count)) = inbox.groups.get_mut(group)
        {
            *count -= 1;
            if *count == 0 {
                inbox.groups.remove(group);
            }
        }
        Some(entry)
    }

    /// Gives every message back to the broker, and makes the deliveries void.
    pub fn close(&self, cause: &ResourceError) {
        let mut inbox = self.inbox.lock();
        if inbox.loss.is_some() {
            return;
        }
        let emptied = Inbox {
            loss: Some(cause.clone()),
            ..Inbox::default()
        };
        let Inbox { ready, held, .. } = std::mem::replace(&mut *inbox, emptied);
        // Messages after this one were only prefetched, so the broker does not count them.
        let returned = ready.iter().filter(|(_, entry)| entry.returns > 0);
        let last = returned.chain(&held).max_by_key(|(arrival, _)| **arrival);
        let last_delivered = last.map_or(-1, |(_, entry)| entry.dispatch.receipt.sequence);
        self.connection
            .stop_listening(self.consumer, last_delivered);
        drop(inbox);
        self.changed.notify_waiters();
    }

    /// Closes the link because it is unclear which of its messages the broker still has for it.
    pub fn reset(&self) {
        self.close(&ResourceError::unavailable(
            "its consumer had to be reopened",
        ));
    }
}

impl Listener for Link {
    fn deliver(&self, dispatch: Option<Box<Dispatch>>) {
        let mut inbox = self.inbox.lock();
        if let (Some(dispatch), None) = (dispatch, &inbox.loss) {
            inbox.arrivals += 1;
            let (arrival, dispatch) = (inbox.arrivals, dispatch.into());
            inbox.ready.insert(
                arrival,
                Entry {
                    dispatch,
                    returns: 0,
                    is_claimed: false,
                },
            );
        }
        drop(inbox);
        self.changed.notify_waiters();
    }

    fn lose(&self, cause: &ResourceError) {
        self.close(cause);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.reset();
    }
}

impl Hold {
    pub fn is_from(&self, client: &Arc<Client>) -> bool {
        Arc::ptr_eq(&self.feed.client, client)
    }

    /// Reserves the message for one branch. Artemis would ignore a second acknowledgement, and
    /// commit the rest of its branch.
    pub fn claim(&self) -> Result<(), ResourceError> {
        let inbox = &mut *self.link.inbox.lock();
        match (inbox.held.get_mut(&self.arrival), &inbox.loss) {
            (_, Some(cause)) => Err(taken_back(cause)),
            (None, _) => Err(ResourceError::permanent(
                "the message has been acknowledged already",
            )),
            (Some(entry), _) if entry.is_claimed => Err(ResourceError::transient(
                "another transaction is acknowledging the message",
            )),
            (Some(entry), _) => {
                entry.is_claimed = true;
                inbox.claimed += 1;
                Ok(())
            }
        }
    }

    /// Ends a claim, once the broker has confirmed a commit or a rollback.
    pub fn settle(&self, is_consumed: bool) {
        let inbox = &mut *self.link.inbox.lock();
        let Some(entry) = inbox.held.get_mut(&self.arrival) else {
            return;
        };
        entry.is_claimed = false;
        inbox.claimed -= 1;
        inbox.extension = inbox.extension.saturating_sub(1);
        if is_consumed {
            self.link.unhold(inbox, self.arrival);
        }
        // A receiver may be waiting for the group, or be out of credit.
        self.link.changed.notify_waiters();
    }
}

pub(super) fn taken_back(cause: &ResourceError) -> ResourceError {
    ResourceError::unavailable(format!("the broker took the message back: {cause}"))
}

impl transport::Receipt for Hold {
    fn is_held(&self) -> bool {
        self.link.inbox.lock().held.contains_key(&self.arrival)
    }

    fn uncount(&self) {
        self.is_counted.store(false, Ordering::Relaxed);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let inbox = &mut *self.link.inbox.lock();
        if let Some(mut entry) = self.link.unhold(inbox, self.arrival) {
            entry.returns = entry
                .returns
                .saturating_add((*self.is_counted.get_mut()).into());
            inbox.ready.insert(self.arrival, entry);
            self.link.changed.notify_waiters();
        }
    }
}
