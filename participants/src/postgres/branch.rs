//! One transaction's share of a Postgres resource, while its work goes on.
//!
//! A connection is taken from the pool only for users' SQL, or for more messages than are worth
//! buffering. Otherwise the whole branch is written at once when it commits or prepares.

use std::any::Any;
use std::sync::Arc;

use async_trait::async_trait;
use handfast_coordinator::ResourceError;
use handfast_coordinator::participant::BranchContext;
use handfast_coordinator::postgres::literal;
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, MutexGuard};

use super::link::Link;
use super::participant::PgParticipant;
use super::queue::{Mail, Queues};
use super::script::Script;
use super::server::{Profile, Server};
use crate::transport::Session;
use crate::{Delivery, Destination, Message};

pub(super) struct PgBranch {
    pub(super) server: Arc<Server>,
    pub(super) queues: Arc<Queues>,
    pub(super) profile: Arc<Profile>,
    pub(super) context: BranchContext,
    /// Shared with a statement that was left running.
    pub(super) link: Arc<AsyncMutex<Option<Link>>>,
    /// Held by user code's guard.
    pub(super) guarded: AsyncMutex<()>,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) phase: Phase,
    pub(super) has_rows: bool,
    pub(super) mail: Mail,
    /// How often mail has gone out early. The server counts along, so that a rollback to a
    /// savepoint cannot take messages back unnoticed.
    pub(super) flushes: u64,
    /// The tag of the link, for when the link itself is out of reach.
    pub(super) tag: Option<String>,
    /// Why no more work is accepted.
    failure: Option<ResourceError>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Phase {
    #[default]
    Unprepared,
    /// PREPARE was sent, and its answer has not come.
    InDoubt,
    Prepared,
}

impl PgBranch {
    pub(super) fn new(
        participant: &PgParticipant,
        profile: Arc<Profile>,
        context: BranchContext,
    ) -> Self {
        Self {
            server: participant.server.clone(),
            queues: participant.queues.clone(),
            profile,
            context,
            link: Arc::default(),
            guarded: AsyncMutex::default(),
            state: Mutex::default(),
        }
    }

    pub(super) fn of(work: &(dyn Any + Send + Sync)) -> Result<&Self, ResourceError> {
        work.downcast_ref().ok_or_else(|| {
            ResourceError::setup("another kind of resource is registered under this name")
        })
    }

    pub(super) fn check_usable(&self) -> Result<(), ResourceError> {
        self.state.lock().failure.clone().map_or(Ok(()), Err)
    }

    /// Returns the slot with a link in it.
    pub(super) async fn open_link(&self) -> Result<MutexGuard<'_, Option<Link>>, ResourceError> {
        let mut slot = self.link.lock().await;
        self.check_usable()?;
        if slot.is_none() {
            let link = Link::open(&self.server, &self.profile, &self.context).await?;
            self.state.lock().tag = Some(link.tag.clone());
            *slot = Some(link);
        }
        Ok(slot)
    }

    /// Writes the buffered sends, unless user code has the connection.
    pub(super) async fn flush(&self) -> Result<(), ResourceError> {
        if self.guarded.try_lock().is_err() {
            return Ok(());
        }
        let mut slot = self.open_link().await?;
        let mut script = Script::default();
        {
            let mut state = self.state.lock();
            script.push_check(state.flushes, true);
            state.flushes += 1;
            script.push(&format!("set local handfast.branch = {}", state.flushes));
            state.mail.write_sends(&self.queues.schema, &mut script);
            // This stands if the future is dropped, when nobody knows whether they were written.
            state.failure = Some(ResourceError::permanent("a send was cancelled half-way"));
        }
        let link = slot
            .as_mut()
            .ok_or_else(|| ResourceError::unavailable("the connection is closed"))?;
        let result = script
            .run(link.connection()?)
            .await
            .map(drop)
            .map_err(|failure| failure.error);
        self.state.lock().failure = result.clone().err();
        result
    }

    /// Rolls back work that has not been prepared, without waiting for user code.
    pub(super) async fn roll_back_work(&self) -> Result<(), ResourceError> {
        let tag = {
            let mut state = self.state.lock();
            state.failure = Some(ResourceError::transient(
                "the transaction has been rolled back",
            ));
            state.tag.take()
        };
        let link = self.link.try_lock().ok().and_then(|mut slot| slot.take());
        if let Some(link) = link
            && link.roll_back().await.is_ok()
        {
            return Ok(());
        }
        // Closing a connection would not stop a query that is running, or waiting for a lock.
        if let Some(tag) = tag {
            let sql = format!(
                "select pg_terminate_backend(pid) from pg_stat_activity where starts_with(application_name, {})",
                literal(&tag)
            );
            self.server.recovery.query(sql).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Session for PgBranch {
    async fn send(&self, to: Destination, message: Message) -> Result<(), ResourceError> {
        self.queues.install().await?;
        self.check_usable()?;
        let is_full = self.state.lock().mail.send(&to, &message)?;
        if is_full {
            Box::pin(self.flush()).await
        } else {
            Ok(())
        }
    }

    async fn acknowledge(&self, delivery: &Delivery) -> Result<(), ResourceError> {
        self.check_usable()?;
        let mut state = self.state.lock();
        // Ignoring this error must not let the rest commit without the acknowledgement.
        let result = state.mail.acknowledge(&self.queues, delivery);
        result.inspect_err(|error| state.failure = Some(error.clone()))
    }
}
