//! Receiving: the history, and the acknowledgement after the commit.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use handfast_coordinator::participant::{Enlist, within};
use handfast_coordinator::postgres::literal;
use handfast_coordinator::{Error, ResourceError, Transaction, TransactionId};
use handfast_participants::plain::{Arrival, Hold, PlainReceiver};
use handfast_participants::transport::{Receipt, Receiver};
use handfast_participants::{ConsumerOptions, Delivery, Postgres, Source};
use parking_lot::Mutex;
use sqlx::{AssertSqlSafe, Executor};
use tokio::time::{Instant, timeout};

use super::station::Station;
use super::{CALL_TIMEOUT, Resource, Wrapper};
use crate::state::history::{entering, entering_once, looking_up};
use crate::state::{Keys, as_setup};

/// An acknowledgement that takes longer is given up. The message then comes again, to no effect.
const ACKNOWLEDGE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long `is_drained` waits for the outbox before it says no.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);

struct Ticket {
    resource: Arc<Resource>,
    /// In the history.
    key: Option<Vec<u8>>,
    hold: Box<dyn Hold>,
    /// The transaction that has seen to the history for this delivery.
    entered_by: Mutex<Option<TransactionId>>,
}

impl Receipt for Ticket {
    fn is_held(&self) -> bool {
        self.hold.is_held()
    }

    /// Neither broker allows it.
    fn uncount(&self) {}
}

/// Fails for a delivery of which nobody can tell whether it has taken effect.
pub(crate) fn check_certain(delivery: &Delivery) -> Result<(), ResourceError> {
    match delivery.receipt::<Ticket>() {
        Some(Ticket { key: None, .. }) if delivery.is_redelivered() => {
            Err(ResourceError::permanent(
                "the message has no id and was delivered before, so it may have taken effect already",
            ))
        }
        _ => Ok(()),
    }
}

/// Enters one consumer's deliveries in the history before any work is done for them, and says of
/// each whether it is a repeat. The caller answers for those that [`check_certain`] refuses.
pub(crate) async fn enter(tx: &Transaction, deliveries: &[&Delivery]) -> Result<Vec<bool>, Error> {
    let tickets: Vec<&Ticket> = deliveries.iter().filter_map(|it| it.receipt()).collect();
    let Some(Ticket { resource, .. }) = tickets.first() else {
        return Ok(vec![false; deliveries.len()]);
    };
    let named = |cause| Error::resource(&resource.name, cause);
    let keys: Keys = tickets.iter().flat_map(|it| it.key.as_deref()).collect();
    let mut new_keys = HashSet::new();
    if !keys.is_empty() {
        let station = resource.station(Some(tx.coordinator())).map_err(named)?;
        let host = Postgres::access_as(station.lodger().await?.participant());
        let sql = sqlx::raw_sql(AssertSqlSafe(station.entering(&keys)));
        let rows = tx.enlist(&host).await?.fetch_all(sql).await;
        let entered = rows.and_then(|rows| keys.among(&rows));
        new_keys = entered.map_err(|error| named(as_setup(error.into())))?;
    }
    let repeats = tickets.iter().map(|ticket| {
        *ticket.entered_by.lock() = Some(tx.id());
        ticket
            .key
            .as_deref()
            .is_some_and(|key| !new_keys.remove(key))
    });
    Ok(repeats.collect())
}

impl Station {
    /// No trigger's history has this name, since theirs all have a slash.
    fn scope(&self) -> String {
        literal(&self.resource.name)
    }

    fn entering(&self, keys: &Keys) -> String {
        entering(&self.schema, &self.scope(), keys, self.resource.history)
    }

    fn ticket<'d>(&self, delivery: &'d Delivery) -> Result<&'d Ticket, ResourceError> {
        let is_ours = |ticket: &&Ticket| Arc::ptr_eq(&ticket.resource, &self.resource);
        let ticket = delivery.receipt().filter(is_ours).ok_or_else(|| {
            ResourceError::permanent("the message was received from another resource or handle")
        })?;
        if !ticket.is_held() {
            return Err(ResourceError::transient(
                "the message is no longer held by this consumer",
            ));
        }
        Ok(ticket)
    }

    pub(super) async fn acknowledge(
        &self,
        tx: &Transaction,
        delivery: &Delivery,
    ) -> Result<(), Error> {
        let named = |cause| self.named(cause);
        if self.resource.is_stored(&delivery.source().to_string()) {
            let lodging = tx.enlist(self.lodger().await?).await?;
            return lodging.acknowledge(delivery).map_err(named);
        }
        let ticket = self.ticket(delivery).map_err(named)?;
        if *ticket.entered_by.lock() != Some(tx.id()) {
            check_certain(delivery).map_err(named)?;
            if let Some(key) = &ticket.key {
                // The work may be done by now, so a repeat has to fail the whole transaction.
                let entry = entering_once(&self.schema, &self.scope(), key, self.resource.history);
                tx.enlist(self.lodger().await?).await?.at_end(entry);
            }
            *ticket.entered_by.lock() = Some(tx.id());
        }
        let delivery = delivery.clone();
        tx.after_commit(async move {
            if let Some(Ticket { hold, resource, .. }) = delivery.receipt()
                && let Err(error) = within(ACKNOWLEDGE_TIMEOUT, hold.acknowledge()).await
            {
                tracing::debug!(resource = resource.name, %error, "a consumed message will come again");
            }
        });
        Ok(())
    }
}

/// A consumer that passes over what has taken effect or expired.
pub(super) struct Inbox {
    wrapper: Wrapper,
    source: Source,
    receiver: Box<dyn PlainReceiver>,
    /// Taken from the broker, and not yet handed over.
    waiting: VecDeque<Delivery>,
    warns_of_groups: bool,
    caller_finds_repeats: bool,
}

impl Inbox {
    pub(super) fn new(
        wrapper: Wrapper,
        source: &Source,
        options: &ConsumerOptions,
        receiver: Box<dyn PlainReceiver>,
    ) -> Self {
        Self {
            wrapper,
            source: source.clone(),
            receiver,
            waiting: VecDeque::new(),
            warns_of_groups: !options.exclusive,
            caller_finds_repeats: options.finds_repeats,
        }
    }

    fn take_in(&mut self, arrival: Arrival) {
        let (source, resource) = (self.source.clone(), self.wrapper.resource.clone());
        if arrival.message.group.is_some() && std::mem::take(&mut self.warns_of_groups) {
            tracing::warn!(
                resource = resource.name, %source,
                "this broker has no message groups: only a serial trigger keeps their order"
            );
        }
        let ticket = Ticket {
            resource,
            key: arrival
                .key
                .map(|key| format!("{source} {key}").into_bytes()),
            hold: arrival.hold,
            entered_by: Mutex::default(),
        };
        self.waiting.push_back(match arrival.redeliveries {
            Some(count) => Delivery::counted(arrival.message, source, count, ticket),
            None => Delivery::flagged(arrival.message, source, arrival.is_redelivered, ticket),
        });
    }

    async fn sift(&mut self, station: &Station) -> Result<(), ResourceError> {
        let is_doubted = |it: &&Delivery| !self.caller_finds_repeats || it.is_redelivered();
        let doubted = self.waiting.iter().filter(is_doubted);
        let keys: Keys = doubted.filter_map(key_of).collect();
        let mut done = HashSet::new();
        if !keys.is_empty() {
            let sql = looking_up(&station.schema, &station.scope(), &keys);
            done = keys.among(&station.query(&sql).await?)?;
        }
        let now = SystemTime::now();
        for delivery in &self.waiting {
            let is_spent = key_of(delivery).is_some_and(|key| done.contains(key))
                || delivery.expires_at.is_some_and(|time| time <= now);
            if let (true, Some(Ticket { hold, .. })) = (is_spent, delivery.receipt()) {
                within(CALL_TIMEOUT, hold.acknowledge()).await?;
            }
        }
        self.waiting.retain(Delivery::is_held);
        Ok(())
    }
}

fn key_of(delivery: &Delivery) -> Option<&[u8]> {
    delivery.receipt::<Ticket>()?.key.as_deref()
}

#[async_trait]
impl Receiver for Inbox {
    async fn receive(
        &mut self,
        max: usize,
        wait: Duration,
    ) -> Result<Vec<Delivery>, ResourceError> {
        let (station, deadline) = (self.wrapper.station()?, Instant::now() + wait);
        loop {
            if self.waiting.is_empty() {
                let left = deadline.saturating_duration_since(Instant::now());
                let arrivals = self.receiver.receive(max, left).await?;
                if arrivals.is_empty() {
                    return Ok(Vec::new());
                }
                arrivals.into_iter().for_each(|it| self.take_in(it));
            }
            self.sift(&station).await?;
            // A second copy waits for the next call, by when the first has usually committed.
            let mut seen = HashSet::new();
            let firsts = self.waiting.iter().take(max);
            let size = firsts
                .take_while(|it| key_of(it).is_none_or(|key| seen.insert(key)))
                .count();
            if size > 0 {
                return Ok(self.waiting.drain(..size).collect());
            }
        }
    }

    async fn acknowledge(&mut self, deliveries: &[Delivery]) -> Result<(), ResourceError> {
        let station = self.wrapper.station()?;
        let tickets: Result<Vec<_>, _> = deliveries.iter().map(|it| station.ticket(it)).collect();
        let (tickets, keys) = (tickets?, deliveries.iter().filter_map(key_of));
        let keys: Keys = keys.collect();
        if !keys.is_empty() {
            station.query(&station.entering(&keys)).await?;
        }
        within(CALL_TIMEOUT, async {
            for ticket in &tickets {
                ticket.hold.acknowledge().await?;
            }
            match tickets.last() {
                Some(last) => last.hold.confirm().await,
                None => Ok(()),
            }
        })
        .await
    }

    /// A message that was sent and is still stored may be on its way here.
    async fn is_drained(&mut self) -> Result<bool, ResourceError> {
        let station = self.wrapper.station()?;
        let Ok(flushed) = timeout(DRAIN_PATIENCE, station.flush()).await else {
            return Ok(false);
        };
        flushed?;
        Ok(self.waiting.is_empty() && self.receiver.is_drained().await?)
    }
}
