//! Queues that ride in the branch of another resource in the same database.

use std::any::Any;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use handfast_coordinator::ResourceError;
use handfast_coordinator::participant::{BranchContext, Enlist, Participant};

use super::Postgres;
use super::branch::PgBranch;
use super::queue::Queues;
use crate::{Delivery, Destination, Message};

/// Enlists `host`, and sends and acknowledges there on the queues of another handle. So they need
/// no branch of their own, and are in the same schema whichever resource is the host.
pub struct Lodger {
    queues: Arc<Queues>,
    host: Arc<dyn Participant>,
}

impl Lodger {
    /// `host` must be a Postgres resource in the database of `queues`.
    pub fn new(queues: &Postgres, host: Arc<dyn Participant>) -> Self {
        let queues = queues.0.queues.clone();
        Self { queues, host }
    }
}

impl Enlist for Lodger {
    type Guard<'t> = Lodging<'t>;

    fn participant(&self) -> Arc<dyn Participant> {
        self.host.clone()
    }

    fn access<'t>(
        &self,
        work: &'t (dyn Any + Send + Sync),
        _: &'t BranchContext,
    ) -> BoxFuture<'t, Result<Lodging<'t>, ResourceError>> {
        let queues = self.queues.clone();
        Box::pin(async move {
            let branch = PgBranch::of(work)?;
            branch.check_usable()?;
            queues.install().await?;
            Ok(Lodging { queues, branch })
        })
    }
}

/// A [`Lodger`] inside a transaction. It can be alive beside the host's SQL guard.
pub struct Lodging<'t> {
    queues: Arc<Queues>,
    branch: &'t PgBranch,
}

impl Lodging<'_> {
    /// Sends a message that has been stamped and checked.
    pub async fn send(&self, to: &Destination, message: &Message) -> Result<(), ResourceError> {
        let is_full = {
            let mut state = self.branch.state.lock();
            state.mail.of_lodger(&self.queues).send(to, message)?
        };
        if is_full {
            self.branch.flush().await?;
        }
        Ok(())
    }

    /// Consumes a message. After an error the caller must roll back.
    pub fn acknowledge(&self, delivery: &Delivery) -> Result<(), ResourceError> {
        let mut state = self.branch.state.lock();
        (state.mail.of_lodger(&self.queues)).acknowledge(&self.queues, delivery)
    }

    /// Runs one statement when the branch ends, outside the user's savepoints.
    pub fn at_end(&self, statement: String) {
        self.branch.state.lock().mail.statements.push(statement);
    }
}
