//! Storing sends in the transaction, and the trigger that forwards them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use handfast_coordinator::participant::within;
use handfast_coordinator::postgres::literal;
use handfast_coordinator::{Backoff, Error, ErrorKind, ResourceError, Transaction};
use handfast_participants::plain::{Parcel, Plain};
use handfast_participants::{Broker, Destination, Message, Value};
use parking_lot::Mutex;
use sqlx::Row;
use tokio::time::{Instant, sleep, sleep_until};

use super::station::Station;
use super::{CALL_TIMEOUT, Wrapper};
use crate::{ErrorDocuments, Fault, Received, Trigger};

// The properties of a stored message. This is a stored format.
const TO: &str = "handfastTo";
const KEY: &str = "handfastSendId";
const PRIORITY: &str = "handfastPriority";
const GROUP: &str = "handfastGroup";

const BATCH: usize = 1024;
/// Under load, batches start this far apart, since a small one costs nearly as much as a full one.
const GATHERING: Duration = Duration::from_millis(10);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long a flush waits while nothing moves. A dead process's turn lapses well within it.
const FLUSH_PATIENCE: Duration = Duration::from_secs(20);

/// The outbox keeps the order of sending, so it must not act on the priority or the group.
fn pack(to: &Destination, mut message: Message) -> Message {
    let own: [(_, Value); _] = [
        (TO, to.to_string().into()),
        (KEY, uuid::Uuid::new_v4().to_string().into()),
        (
            PRIORITY,
            i32::from(std::mem::take(&mut message.priority)).into(),
        ),
        (GROUP, message.group.take().map_or(Value::Null, Value::from)),
    ];
    (message.properties).extend(own.map(|(name, value)| (name.to_owned(), value)));
    message
}

fn unpack(mut message: Message) -> Option<(Destination, Parcel)> {
    let priority = message.properties.remove(PRIORITY)?.as_i64()?;
    let mut text = |name| Some(message.properties.remove(name)?.as_str()?.to_owned());
    let (to, key, group) = (text(TO)?.parse().ok()?, text(KEY)?, text(GROUP));
    (message.priority, message.group) = (priority.try_into().ok()?, group);
    let parcel = Parcel {
        key,
        message,
        is_confirmed: false,
    };
    Some((to, parcel))
}

impl Station {
    pub(super) async fn store(
        &self,
        tx: &Transaction,
        to: Destination,
        message: Message,
    ) -> Result<(), Error> {
        let (queue, message) = match &to {
            Destination::Queue(name) if self.resource.is_stored(name) => (to, message),
            Destination::Queue(_) | Destination::Topic(_) => {
                (self.resource.outbox.as_str().into(), pack(&to, message))
            }
            _ => {
                let cause = ResourceError::permanent("this broker has no temporary destinations");
                return Err(self.named(cause));
            }
        };
        let lodging = tx.enlist(self.lodger().await?).await?;
        self.has_stored.store(true, Ordering::Relaxed);
        (lodging.send(&queue, &message).await).map_err(|cause| self.named(cause))
    }

    /// Never returns. A mistake in the set-up stops a trigger, but may be put right meanwhile.
    pub(super) async fn keep_forwarding(self: &Arc<Self>) {
        let mut backoff = Backoff::new(RETRY_INTERVAL, 30 * RETRY_INTERVAL);
        loop {
            match self.forward_until_stopped().await {
                Ok(()) => std::future::pending().await,
                Err(error) => {
                    let resource = &self.resource.name;
                    tracing::warn!(resource, %error, "cannot forward stored messages; retrying");
                }
            }
            backoff.wait().await;
        }
    }

    async fn forward_until_stopped(self: &Arc<Self>) -> Result<(), Error> {
        let resource = &self.resource;
        let broker = Broker::from_transport(Arc::new(Wrapper {
            resource: resource.clone(),
            station: Some(self.clone()),
        }));
        let forwarding = Arc::new(Forwarding {
            client: resource.client.clone(),
            confirmed: Mutex::default(),
        });
        let starting = Trigger::new(&resource.outbox)
            .from(&broker, &resource.outbox)
            .batch(BATCH)
            .timeout(2 * CALL_TIMEOUT)
            .max_crashes(None)
            .error_documents(ErrorDocuments::Off)
            .suspend_when_exhausted(RETRY_INTERVAL, async || true)
            .state(forwarding)
            .start(&self.coordinator, forward);
        let running = starting.await?;
        *self.forwarder.lock() = Some(running.clone());
        running.wait().await.map(drop)
    }

    pub(super) async fn stop_forwarding(&self) {
        if self.has_stored.load(Ordering::Relaxed)
            && let Err(error) = self.flush().await
        {
            let resource = &self.resource.name;
            tracing::warn!(resource, %error, "sent messages stay stored until a process forwards them");
        }
        let forwarder = self.forwarder.lock().clone();
        if let Some(forwarder) = forwarder {
            // A failure has been reported where it happened.
            let _ = forwarder.shutdown(RETRY_INTERVAL).await;
        }
        self.close().await;
    }

    /// The first and the last of the stored messages that are due.
    pub(super) async fn backlog(&self) -> Result<Option<(i64, i64)>, ResourceError> {
        let (schema, outbox) = (&self.schema, literal(&self.resource.outbox));
        let sql = format!("select min(id), max(id) from {schema}.undelayed({outbox})");
        let rows = self.query(&sql).await?;
        let row = rows.first().ok_or(sqlx::Error::RowNotFound)?;
        Ok(Option::zip(row.try_get(0)?, row.try_get(1)?))
    }

    pub(super) async fn flush(&self) -> Result<(), ResourceError> {
        let Some((mut first, last)) = self.backlog().await? else {
            return Ok(());
        };
        let mut moved_at = Instant::now();
        let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(50));
        let mut last_look = Duration::ZERO;
        while first <= last {
            within(CALL_TIMEOUT, self.resource.client.ping()).await?;
            if moved_at.elapsed() > FLUSH_PATIENCE {
                let cause = format!("no stored message was forwarded for {FLUSH_PATIENCE:?}");
                return Err(ResourceError::unavailable(cause));
            }
            // A look reads the whole outbox, which must not take the forwarder's time.
            sleep(backoff.next_pause().max(10 * last_look).min(RETRY_INTERVAL)).await;
            let looked_at = Instant::now();
            let next = self.backlog().await?.map_or(i64::MAX, |(first, _)| first);
            last_look = looked_at.elapsed();
            if std::mem::replace(&mut first, next) != next {
                moved_at = Instant::now();
            }
        }
        Ok(())
    }
}

struct Forwarding {
    client: Arc<dyn Plain>,
    /// What the broker has stored of batches that then failed, so that a retry need not repeat it.
    confirmed: Mutex<HashSet<String>>,
}

async fn forward(
    _: &Transaction,
    forwarding: Arc<Forwarding>,
    batch: Vec<Received>,
) -> Result<(), Fault> {
    let began_at = Instant::now();
    let mut bundles = HashMap::<_, Vec<_>>::new();
    let mut keys = Vec::new();
    for stored in &batch {
        let unaddressed = || Fault::of_runtime(Fault::UNROUTABLE, "the message has no destination");
        let (to, parcel) = unpack(stored.message().clone()).ok_or_else(unaddressed)?;
        keys.push(parcel.key.clone());
        if !forwarding.confirmed.lock().contains(&parcel.key) {
            bundles.entry(to).or_default().push(parcel);
        }
    }
    for (to, mut parcels) in bundles {
        let published = within(CALL_TIMEOUT, forwarding.client.publish(&to, &mut parcels)).await;
        let stored = parcels.into_iter().filter(|parcel| parcel.is_confirmed);
        (forwarding.confirmed.lock()).extend(stored.map(|parcel| parcel.key));
        published.map_err(|error| match error.kind() {
            ErrorKind::Permanent => Fault::of_runtime(Fault::UNROUTABLE, error),
            _ => error.into(),
        })?;
    }
    if (2..BATCH).contains(&batch.len()) {
        sleep_until(began_at + GATHERING).await;
    }
    let mut confirmed = forwarding.confirmed.lock();
    for key in &keys {
        confirmed.remove(key);
    }
    Ok(())
}
