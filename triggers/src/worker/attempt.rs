//! One transaction over the first messages in a worker's hand.

use handfast_coordinator::{Error, Transaction};
use handfast_participants::Delivery;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::Worker;
use super::item::{Item, Job};
use super::work::{Outcome, Work};
use crate::received::sealed::Blamed;
use crate::{Acknowledge, Fault};

/// A crash cannot tell whose handler caused it, so suspects take turns across all triggers.
static ONE_SUSPECT: Mutex<()> = Mutex::const_new(());

pub(super) enum Setback {
    /// Nothing took effect.
    RolledBack(Blamed),
    /// Only the broker can say whether the messages are consumed.
    InDoubt(Error),
    /// This many processes have died in the message's handler.
    Crashed(i64),
}

impl<E: Into<Blamed>> From<E> for Setback {
    fn from(cause: E) -> Self {
        Self::RolledBack(cause.into())
    }
}

impl Worker {
    pub(super) async fn attempt(&mut self, size: usize) -> Result<Outcome, Setback> {
        self.hand.make_contiguous();
        let items = &self.hand.as_slices().0[..size];
        let first = &items[0];
        let (tx, worked) = if first.is_suspect && !matches!(first.job, Job::Bury(_)) {
            self.work_alone(items).await?
        } else {
            let _floor = match self.runtime.floor.try_read() {
                Ok(floor) => floor,
                Err(_) => {
                    self.lane.rest().await;
                    self.runtime.floor.read().await
                }
            };
            self.work(items).await?
        };

        let is_auto = self.runtime.settings.acknowledge == Acknowledge::Auto
            && matches!(first.job, Job::Handle);
        let worked = match worked {
            Ok(Outcome::Done(_)) if !is_auto => self.acknowledge(&tx, items).await.and(worked),
            other => other,
        };
        let counts = match worked {
            Ok(Outcome::Done(counts)) => counts,
            Ok(retry) => {
                tx.rollback().await;
                return Ok(retry);
            }
            Err(blamed) if !tx.time_left().is_zero() => {
                tx.rollback().await;
                return Err(blamed.into());
            }
            Err(_) => return Err(Fault::of_commit(tx.rollback_because("timed out").await).into()),
        };
        if self.hand.len() > size {
            self.lane.expect_more();
        }
        match tx.commit().await {
            Ok(()) => {}
            Err(error @ Error::Unknown { .. }) => return Err(Setback::InDoubt(error)),
            Err(error) => {
                (self.hand.range_mut(..size)).for_each(|item| item.failed_commits += 1);
                return Err(Fault::of_commit(error).into());
            }
        }
        self.runtime.count(counts);

        if first.is_suspect && matches!(first.job, Job::Bury(_)) {
            // A replay starts afresh.
            self.end_lone_runs(first, None).await;
        }
        if is_auto && let Some(consumer) = &mut self.consumer {
            let deliveries: Vec<Delivery> = items.iter().map(|it| it.delivery.clone()).collect();
            (consumer.acknowledge(&deliveries).await).map_err(Setback::InDoubt)?;
        }
        Ok(Outcome::Done(counts))
    }

    async fn work(&self, items: &[Item]) -> Result<(Transaction, Result<Outcome, Blamed>), Error> {
        let tx = self.lane.begin()?;
        let work = Work {
            runtime: &self.runtime,
            tx: &tx,
            items,
        };
        let worked = timeout(tx.time_left(), work.perform()).await;
        Ok((tx, worked.unwrap_or_else(|late| Err(late.into()))))
    }

    /// Runs a suspect's handler with no other beside it, and with a durable mark that stays only
    /// if the process dies meanwhile.
    async fn work_alone(
        &self,
        items: &[Item],
    ) -> Result<(Transaction, Result<Outcome, Blamed>), Setback> {
        self.lane.rest().await;
        let _alone = (ONE_SUSPECT.lock().await, self.runtime.floor.write().await);
        let (item, run) = (&items[0], rand::random());
        let crashes = self
            .runtime
            .state
            .begin_lone_run(item.identity(), run)
            .await;
        let limit = self
            .runtime
            .settings
            .max_crashes
            .map_or(i64::MAX, i64::from);
        let worked = match crashes {
            Ok(crashes) if crashes >= limit => Err(Setback::Crashed(crashes)),
            Ok(_) => self.work(items).await.map_err(Setback::from),
            Err(error) => Err(error.into()),
        };
        self.end_lone_runs(item, Some(run)).await;
        worked
    }

    async fn end_lone_runs(&self, item: &Item, run: Option<i64>) {
        if let Err(error) = self.runtime.state.end_lone_runs(item.identity(), run).await {
            let trigger = self.runtime.name();
            tracing::debug!(trigger, %error, "a run that ended stays on record as a crash");
        }
    }

    /// This comes last, so that a handler's failure never reaches the broker as a rollback, which
    /// some count against their own delivery limit.
    async fn acknowledge(&self, tx: &Transaction, items: &[Item]) -> Result<(), Blamed> {
        let session = tx.enlist(&self.broker).await?;
        for item in items {
            session.acknowledge(&item.delivery).await?;
        }
        Ok(())
    }
}
