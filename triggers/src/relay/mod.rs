//! A trigger for people who write no Rust: run a statement for each message, and forward it.

mod database;
mod postgres;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt};
use handfast_coordinator::{Coordinator, Error, ResourceError, Transaction};
use handfast_participants::{Broker, Destination};
use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

pub use self::database::RelayDatabase;
use crate::{Failure, Fault, Received, Resolution, RunningTrigger, Trigger};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The SQLSTATE classes that say that the statement is wrong, whatever the body: not supported, a
/// wrong transaction state or ending, no such schema, syntax or access, an object that is not
/// ready, and MySQL's XA errors.
const SETUP_CLASSES: [&str; 8] = ["0A", "25", "26", "2D", "3F", "42", "55", "XA"];

/// After this many transactions in a row without a rollback, the next is expected to commit too.
const TRUSTED_STREAK: u64 = 16;

/// The handler behind `handfast relay`.
///
/// A body that the statement refuses is dead-lettered. A statement that cannot work for any body
/// stops the trigger, and transient faults are retried for as long as they last.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Relay {
    statement: Option<(RelayDatabase, SqlStr)>,
    forward: Option<(Broker, Destination)>,
    /// How many transactions have begun since the last rollback.
    streak: Arc<AtomicU64>,
}

impl Relay {
    /// Runs one statement for each message, with the body bound as text.
    pub fn sql(mut self, database: RelayDatabase, statement: &str) -> Self {
        let statement = AssertSqlSafe(Arc::<str>::from(statement)).into_sql_str();
        self.statement = Some((database, statement));
        self
    }

    /// Forwards each message, with its id and its headers.
    pub fn to(mut self, broker: &Broker, destination: impl Into<Destination>) -> Self {
        self.forward = Some((broker.clone(), destination.into()));
        self
    }

    /// Checks the statement, waiting for its database if that is down, and starts `trigger`.
    pub async fn start(
        self,
        coordinator: &Coordinator,
        trigger: Trigger,
    ) -> Result<RunningTrigger, Error> {
        if let Some((_, destination)) = &self.forward {
            destination.validate()?;
        }
        if let Some((database, statement)) = &self.statement {
            database.check_when_up(coordinator, statement).await?;
        }
        trigger
            .state(Arc::new(self))
            // No user code runs in this process, so a crash is never a message's doing.
            .max_crashes(None)
            .suspend_when_exhausted(RETRY_INTERVAL, async || true)
            .catch_all(judge)
            .start(coordinator, relay)
            .await
    }

    /// While all goes well, the statement runs as the brokers prepare, which saves a round trip.
    /// A failure then counts as a delivery on some brokers, so its retry takes things in turn.
    async fn run(
        &self,
        tx: &Transaction,
        database: &RelayDatabase,
        statement: &SqlStr,
        bodies: &[&str],
    ) -> Result<(), Fault> {
        let streak = self.streak.clone();
        let is_trusted = streak.fetch_add(1, Ordering::Relaxed) >= TRUSTED_STREAK;
        tx.after_rollback(async move { streak.store(0, Ordering::Relaxed) });
        if let (RelayDatabase::Postgres(database), true) = (database, is_trusted) {
            let connection = tx.enlist(database).await?;
            let batch = postgres::Batch::new(&connection, statement, bodies);
            let running = connection
                .leave_running(|it| batch.run(it).map_err(ResourceError::transient).boxed());
            running.await;
            return Ok(());
        }
        let ran = database.run(tx, statement, bodies).await;
        ran.map_err(|error| Fault::new("Refused", error))
    }
}

async fn relay(tx: &Transaction, relay: Arc<Relay>, batch: Vec<Received>) -> Result<(), Fault> {
    if let Some((database, statement)) = &relay.statement {
        let bodies = batch.iter().map(|it| it.message().body.as_text());
        let bodies: Option<Vec<_>> = bodies.collect();
        let not_text = || Fault::of_runtime(Fault::UNREADABLE, "the body is not text");
        relay
            .run(tx, database, statement, &bodies.ok_or_else(not_text)?)
            .await?;
    }
    if let Some((broker, destination)) = &relay.forward {
        let session = tx.enlist(broker).await?;
        for received in &batch {
            session
                .send(destination, received.message().clone())
                .await?;
        }
    }
    Ok(())
}

/// This is a catch handler so that it also sees what a database only refuses at commit.
async fn judge(_: &Transaction, relay: Arc<Relay>, failure: Failure) -> Result<Resolution, Fault> {
    let fault = failure.fault();
    let is_setup = match (fault.sql_state(), fault.find(), &relay.statement) {
        (Some(state), ..) => SETUP_CLASSES.iter().any(|class| state.starts_with(class)),
        // The database's branch objects, though the server did not: the statement ended it.
        (None, Some(Error::Resource { name, .. }), Some((database, _))) => name == database.name(),
        (None, ..) => false,
    };
    if is_setup {
        return Err(ResourceError::setup(fault.message()).into());
    }
    Ok(Resolution::DeadLetter)
}
