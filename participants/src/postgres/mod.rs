//! Postgres as a participant: SQL through sqlx, and the built-in broker.

mod branch;
mod commit;
mod doctor;
mod gid;
mod guard;
mod link;
mod locks;
mod lodger;
mod participant;
mod queue;
mod script;
mod server;

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use handfast_coordinator::participant::{BranchContext, Enlist, Participant};
use handfast_coordinator::postgres::{Schema, parse_url};
use handfast_coordinator::{Error, ResourceError};
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;

pub use guard::PgGuard;
pub use lodger::Lodger;
pub use queue::stored;

use self::participant::PgParticipant;
use self::server::Server;
use crate::Broker;

const DEFAULT_POOL_SIZE: u32 = 16;
const UNPINGED_IDLE_TIME: Duration = Duration::from_millis(250);
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(10);

/// A Postgres database, version 13 or later. It is cheap to clone.
///
/// Enlisting it gives a sqlx connection inside the transaction. `Broker::from(&postgres)` gives
/// its queues and topics, which share that branch; registering either handle registers both.
#[derive(Clone)]
pub struct Postgres(Arc<PgParticipant>);

impl Postgres {
    /// Makes a pool of up to 16 connections. Nothing connects until it is used, so a database
    /// that is down does not stop start-up.
    pub fn open(name: &str, url: &str) -> Result<Self, Error> {
        Self::open_with_pool_size(name, url, DEFAULT_POOL_SIZE)
    }

    /// [`Postgres::open`], for this many concurrent transactions.
    pub fn open_with_pool_size(name: &str, url: &str, connections: u32) -> Result<Self, Error> {
        let options = parse_url(&format!("resource {name}"), url)?;
        if tokio::runtime::Handle::try_current().is_err() {
            return Err(Error::Config(format!(
                "resource {name}: it must be opened inside a tokio runtime"
            )));
        }
        let pool = PgPoolOptions::new()
            .max_connections(connections.clamp(1, u16::MAX.into()))
            .acquire_timeout(ACQUIRE_TIMEOUT)
            // A branch's BEGIN does the job of the ping, but a query on `pool()` has no second try.
            .test_before_acquire(false)
            .before_acquire(|connection, about| {
                Box::pin(async move {
                    if about.idle_for > UNPINGED_IDLE_TIME {
                        sqlx::Connection::ping(connection).await?;
                    }
                    Ok(true)
                })
            });
        Ok(Self::from_pool(name, pool.connect_lazy_with(options)))
    }

    /// Runs branches on the application's own pool. Handfast opens a few more connections with
    /// the pool's options, for recovery and for queues.
    pub fn from_pool(name: &str, pool: PgPool) -> Self {
        Self::in_schema(name, pool, Schema::default())
    }

    #[doc(hidden)]
    pub fn in_schema(name: &str, pool: PgPool, schema: Schema) -> Self {
        Self(Arc::new(PgParticipant::new(
            Server::new(name, pool),
            schema,
        )))
    }

    /// Keeps the queues in this schema instead of `handfast`. Call it before the handle is
    /// registered or cloned.
    pub fn with_schema(self, schema: &str) -> Result<Self, Error> {
        Ok(Self::in_schema(
            self.name(),
            self.pool().clone(),
            Schema::new(schema)?,
        ))
    }

    /// The resource's name.
    pub fn name(&self) -> &str {
        &self.0.server.name
    }

    /// The pool, for queries outside any global transaction.
    pub fn pool(&self) -> &PgPool {
        &self.0.server.pool
    }

    /// A handle for running SQL on a participant that is known to be a Postgres resource, such as
    /// the one that `Coordinator::participant_in_log` finds.
    pub fn access_as(participant: Arc<dyn Participant>) -> PgAccess {
        PgAccess(participant)
    }
}

impl fmt::Debug for Postgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Postgres").field(&self.name()).finish()
    }
}

impl From<&Postgres> for Broker {
    fn from(postgres: &Postgres) -> Self {
        Self::from_transport(Arc::new(queue::PgTransport(postgres.0.clone())))
    }
}

impl Enlist for Postgres {
    type Guard<'t> = PgGuard<'t>;

    fn participant(&self) -> Arc<dyn Participant> {
        self.0.clone()
    }

    fn access<'t>(
        &self,
        work: &'t (dyn Any + Send + Sync),
        _: &'t BranchContext,
    ) -> BoxFuture<'t, Result<PgGuard<'t>, ResourceError>> {
        Box::pin(PgGuard::open(work))
    }
}

/// What [`Postgres::access_as`] returns. Enlisting it is like enlisting the [`Postgres`] itself.
#[derive(Clone)]
pub struct PgAccess(Arc<dyn Participant>);

impl fmt::Debug for PgAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PgAccess").field(&self.0.name()).finish()
    }
}

impl Enlist for PgAccess {
    type Guard<'t> = PgGuard<'t>;

    fn participant(&self) -> Arc<dyn Participant> {
        self.0.clone()
    }

    fn access<'t>(
        &self,
        work: &'t (dyn Any + Send + Sync),
        _: &'t BranchContext,
    ) -> BoxFuture<'t, Result<PgGuard<'t>, ResourceError>> {
        Box::pin(PgGuard::open(work))
    }
}
