//! Writing a branch's work to the broker, and knowing what became of it.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use handfast_coordinator::ResourceError;
use tokio::time::Instant;

use super::client::{ARTEMIS_BRANCH_LIFE, Client, Lease};
use super::connection::{Answer, Connection, Wire};
use super::failure::Failure;
use super::link::{Hold, Link, taken_back};
use super::openwire::{AckKind, CodecError, Packed, Reply, TxId, Verb};
use super::outbox::Outbox;
use super::settings::Kind;
use super::verdict;
use crate::Delivery;

/// The deliveries to acknowledge through one link, in the order of their arrival.
struct Acks {
    link: Arc<Link>,
    deliveries: BTreeMap<u64, Delivery>,
}

fn holds<'a>(deliveries: impl IntoIterator<Item = &'a Delivery>) -> impl Iterator<Item = &'a Hold> {
    deliveries.into_iter().filter_map(Delivery::receipt)
}

/// A branch's work, before the broker has heard of it.
#[derive(Default)]
pub(super) struct Batch {
    pub sends: Outbox,
    acks: Vec<Acks>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.sends.is_empty() && self.acks.is_empty()
    }

    pub fn has_one_connection(&self) -> bool {
        self.acks.len() <= 1
    }

    pub fn has_redelivery(&self) -> bool {
        holds(self.acks.iter().flat_map(|acks| acks.deliveries.values()))
            .any(|hold| hold.dispatch.redeliveries > 0)
    }

    pub fn acknowledge(
        &mut self,
        client: &Arc<Client>,
        delivery: &Delivery,
    ) -> Result<(), ResourceError> {
        let hold = delivery
            .receipt::<Hold>()
            .filter(|hold| hold.is_from(client));
        let hold =
            hold.ok_or_else(|| ResourceError::permanent("the message came from another broker"))?;
        let entry = (hold.arrival, delivery.clone());
        match self
            .acks
            .iter_mut()
            .find(|acks| Arc::ptr_eq(&acks.link, &hold.link))
        {
            Some(acks) => acks.deliveries.extend([entry]),
            None => self.acks.push(Acks {
                link: hold.link.clone(),
                deliveries: [entry].into(),
            }),
        }
        Ok(())
    }

    /// The connection to write on: an acknowledgement must take its consumer's.
    pub async fn connect(&self, client: &Client) -> Result<Lease, ResourceError> {
        let lease: Lease = match self.acks.first() {
            Some(acks) => acks.link.connection.clone().into(),
            None => Box::pin(client.borrow()).await?,
        };
        let (size, limit) = (self.sends.largest_frame(), lease.connection.max_frame);
        if size > limit {
            return Err(ResourceError::permanent(format!(
                "a message needs a frame of about {size} bytes, and the limit is {limit}: the \
                 lower of the broker's wireFormat.maxFrameSize and the URL's max_frame_size"
            )));
        }
        Ok(lease)
    }

    /// Finds out whether Artemis would refuse the sends, in a transaction that cannot commit.
    ///
    /// It reports a refusal only by failing the prepare, which requeues the acknowledged messages
    /// with a higher count. A full queue would soon run them into its delivery limit.
    pub async fn rehearse(
        &mut self,
        client: &Arc<Client>,
        lease: &Lease,
    ) -> Result<(), ResourceError> {
        if self.sends.is_empty() {
            return Ok(());
        }
        let tx = TxId::Local(rand::random_range(1..i64::MAX));
        let mut attempt = Attempt::new(client.clone(), lease.connection.clone().into(), tx);
        // A local transaction cannot be prepared, but one that is doomed says so first.
        let refusal = attempt
            .write_work(&mut self.sends, &[], Verb::Prepare)
            .await
            .err();
        let _ = attempt.finish(Verb::Rollback).await;
        match refusal {
            Some(failure) if !failure.mentions(&["non XA"]) => Err(failure.into()),
            _ => Ok(()),
        }
    }
}

/// A transaction that the broker may know of. Dropped before [`Attempt::finish`] has an answer, it
/// gives up its consumers and, unless it must stay prepared, its connection, which rolls it back.
pub(super) struct Attempt {
    client: Arc<Client>,
    lease: Lease,
    tx: TxId,
    links: Vec<Arc<Link>>,
    claimed: Vec<Delivery>,
    /// Whether the broker may have the transaction.
    is_open: bool,
    /// Whether it has voted yes, and has not been told to roll back.
    pub must_stay: bool,
    /// Whether its worker has the next transaction's work in hand.
    pub is_followed: bool,
    /// Whether the broker was slow to answer its work.
    has_queued: bool,
}

impl Attempt {
    pub fn new(client: Arc<Client>, lease: Lease, tx: TxId) -> Self {
        Self {
            client,
            lease,
            tx,
            links: Vec::new(),
            claimed: Vec::new(),
            is_open: false,
            must_stay: false,
            is_followed: false,
            has_queued: false,
        }
    }

    pub fn connection(&self) -> &Connection {
        &self.lease.connection
    }

    fn is_artemis(&self) -> bool {
        self.client.settings.kind == Kind::Artemis
    }

    /// Takes the broker's word that there was nothing to commit, unless a message was consumed.
    pub fn forget_if_only_sends(&mut self) -> bool {
        self.is_open &= !self.claimed.is_empty();
        !self.is_open
    }

    /// Writes the work and `last`, and returns the reply to `last` if all went well.
    pub async fn write(&mut self, batch: &mut Batch, last: Verb) -> Result<Reply, ResourceError> {
        for acks in &batch.acks {
            self.links.push(acks.link.clone());
            for delivery in acks.deliveries.values() {
                holds([delivery]).try_for_each(Hold::claim)?;
                self.claimed.push(delivery.clone());
            }
        }
        let began_at = Instant::now();
        let reply = self.write_work(&mut batch.sends, &batch.acks, last).await?;
        self.has_queued = self.connection().pace.shows_queueing(began_at.elapsed());
        // Classic ignores an acknowledgement from a consumer that was closed meanwhile.
        match self.links.iter().find_map(|link| link.loss()) {
            Some(cause) => Err(taken_back(&cause)),
            None => Ok(reply),
        }
    }

    /// Usually one write. Each earlier chunk of sends, and each further consumer, adds a round trip.
    async fn write_work(
        &mut self,
        sends: &mut Outbox,
        acks: &[Acks],
        last: Verb,
    ) -> Result<Reply, Failure> {
        let connection = self.lease.connection.clone();
        let began_at = Instant::now();
        for index in 0..sends.earlier_chunks() {
            let chunk = sends.earlier_chunk(index).await?;
            self.burst(&connection, &chunk, None, Verb::End).await?;
            if self.is_artemis()
                && began_at.elapsed() + connection.timeout > ARTEMIS_BRANCH_LIFE.mul_f32(0.9)
            {
                let problem =
                    "the transaction is too large to write before Artemis would expire it";
                return Err(ResourceError::permanent(problem).into());
            }
        }
        for other in acks.iter().skip(1) {
            if !self.is_open {
                self.burst(&connection, &[], None, Verb::End).await?;
            }
            self.burst(&other.link.connection, &[], Some(other), Verb::End)
                .await?;
        }
        self.burst(&connection, sends.last_chunk(), acks.first(), last)
            .await
    }

    /// One round trip, which begins the transaction if need be.
    async fn burst(
        &mut self,
        connection: &Connection,
        sends: &[Packed],
        acks: Option<&Acks>,
        last: Verb,
    ) -> Result<Reply, Failure> {
        let (checks, last) = connection.write_now(|wire| {
            let (tx, mut checks) = (&self.tx, Vec::new());
            if self.is_artemis() {
                ensure_queues(wire, &mut checks, sends)?;
            }
            if !std::mem::replace(&mut self.is_open, true) {
                wire.work(&mut checks, |out, reply| {
                    out.transaction(reply, Verb::Begin, Some(tx))
                })?;
            }
            for send in sends {
                wire.work(&mut checks, |out, reply| out.send(reply, tx, send))?;
            }
            // These come last, since Artemis hides their messages if the rest is cut off.
            for hold in holds(acks.iter().flat_map(|acks| acks.deliveries.values())) {
                let (consumer, receipt) = (hold.link.consumer, &hold.dispatch.receipt);
                wire.work(&mut checks, |out, reply| {
                    out.ack(reply, Some(tx), consumer, AckKind::Consumed, receipt)
                })?;
            }
            wire.fence(&mut checks)?;
            Ok((checks, wire.verb(last, tx)?))
        })?;
        let (reply, checked) = (connection.wait(last).await, connection.check(checks).await);
        if let Err(failure) = &reply {
            self.note(failure);
        }
        if checked.is_err() {
            // If the complaint is of an earlier commit, that voids this branch's deliveries first,
            // so that none of them takes the blame.
            drop(connection.quiet_commits.write().await);
        }
        checked.and(reply)
    }

    fn note(&self, failure: &Failure) {
        if failure.is_rollback_only() {
            self.client.has_been_refused.store(true, Ordering::Relaxed);
            // Artemis has requeued the acknowledged messages, and is sending them again.
            self.links.iter().for_each(|link| link.reset());
        }
    }

    /// Commits or rolls back.
    pub async fn finish(&mut self, verb: Verb) -> Result<(), Failure> {
        self.must_stay &= verb != Verb::Rollback;
        if self.is_open {
            if verb == Verb::Rollback && self.is_artemis() && self.links.len() > 1 {
                // It would hand every message back to a consumer of the last connection.
                for link in &self.links {
                    link.reset();
                    let _ = link.connection.settle().await;
                }
            }
            let (connection, kind) = (&*self.lease.connection, self.client.settings.kind);
            // Only on a consumer's connection is the next branch likely to follow.
            let is_followed = self.is_followed && !self.links.is_empty();
            let _until_noted;
            let finished = match (is_followed, verb, kind) {
                (true, Verb::Commit, Kind::Classic) => {
                    _until_noted = connection.quiet_commits.read().await;
                    verdict::commit_quietly(connection, &self.tx).await
                }
                (true, Verb::Commit, Kind::Artemis) if self.has_queued => {
                    verdict::commit_with_follower(connection, &self.tx).await
                }
                _ => verdict::finish(connection, kind, verb, &self.tx).await,
            };
            if let Err(failure) = finished {
                self.note(&failure);
                self.is_open = !failure.is_unknown_xid() && !failure.is_rollback_only();
                self.links.iter().for_each(|link| link.reset());
                return Err(failure);
            }
        }
        self.is_open = false;
        let claimed = std::mem::take(&mut self.claimed);
        holds(&claimed).for_each(|hold| hold.settle(verb != Verb::Rollback));
        Ok(())
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if !self.is_open {
            holds(&self.claimed).for_each(|hold| hold.settle(false));
            return;
        }
        // Whoever finishes the branch now, these consumers would not hear of it.
        self.links.iter().for_each(|link| link.reset());
        if !self.must_stay {
            self.connection()
                .abort("a transaction on this connection was abandoned");
            if self.is_artemis() && matches!(self.tx, TxId::Xa(_)) && !self.claimed.is_empty() {
                self.client
                    .clean_up_after(&self.connection().client_id, self.tx.clone());
            }
        }
    }
}

/// Artemis checks that a queue exists once for each connection. If the queue is deleted after
/// that, as it does by itself with idle ones, it drops what is sent there and reports success.
fn ensure_queues(
    wire: &mut Wire,
    checks: &mut Vec<Answer>,
    sends: &[Packed],
) -> Result<(), CodecError> {
    for queue in sends
        .iter()
        .filter_map(Packed::queue)
        .collect::<HashSet<_>>()
    {
        checks.push(wire.ask(|out, reply| out.add_queue(reply, queue))?);
    }
    Ok(())
}
