//! The client: it publishes orders, and passes on everything that it is told of their outcomes.

use handfast_coordinator::{BoxError, Error, Outcome, Transaction, TransactionId};

use super::super::bank::{Order, Transfer};
use super::super::wire::{Affliction, Event, Voice};
use super::{Member, tell};

fn claim(order: i64, voice: Voice, has_committed: bool) {
    tell(Event::Claim {
        order,
        voice,
        has_committed,
    });
}

impl Member {
    pub(super) async fn publish(&self, order: Order) {
        let attempt = self.attempt(&order);
        match self
            .afflictions
            .take(|armed| matches!(armed, Affliction::CancelOrder(_)))
        {
            Some(affliction @ Affliction::CancelOrder(delay)) => {
                match tokio::time::timeout(delay, attempt).await {
                    Ok(()) => self.afflictions.arm(Affliction::CancelOrder(delay / 2)),
                    Err(_) => tell(Event::Suffered(affliction)),
                }
            }
            _ => attempt.await,
        }
        tell(Event::Done {
            order: order.transfers.start,
        });
    }

    async fn attempt(&self, contents: &Order) {
        let Ok(tx) = self.coordinator.begin() else {
            return;
        };
        let (order, id) = (contents.transfers.start, tx.id());
        tell(Event::Began { order, id });
        tx.after_commit(async move { claim(order, Voice::Callback, true) });
        tx.after_rollback(async move { claim(order, Voice::Callback, false) });
        let outcome = match self.write(&tx, contents).await {
            Ok(()) => tx.commit().await,
            Err(cause) => Err(tx.rollback_because(cause).await),
        };
        match outcome {
            Ok(()) => claim(order, Voice::Commit, true),
            Err(Error::RolledBack { .. }) => claim(order, Voice::Commit, false),
            Err(_) => self.look_up(order, id).await,
        }
    }

    async fn write(&self, tx: &Transaction, order: &Order) -> Result<(), BoxError> {
        if order.has_row {
            let sql = format!("insert into orders values ({})", order.transfers.start);
            self.bank.inside(tx, sql).await?;
        }
        let broker = tx.enlist(&self.bank.broker).await?;
        for id in order.transfers.clone() {
            let transfer = Transfer::of(self.seed, id);
            for queue in transfer.queues() {
                broker.send(*queue, transfer.message()?).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn look_up(&self, order: i64, id: TransactionId) {
        match self.coordinator.outcome(id).await {
            Ok(Outcome::Committed) => claim(order, Voice::LookUp, true),
            Ok(Outcome::RolledBack) => claim(order, Voice::LookUp, false),
            Ok(Outcome::Pending | Outcome::NoRecord) | Err(_) => {}
        }
    }
}
