//! A trigger for people who write no Rust: run a statement for each message, and forward it.

use std::sync::Arc;
use std::time::Duration;

use handfast_coordinator::{Backoff, Coordinator, Error, ErrorKind, ResourceError, Transaction};
#[cfg(feature = "mysql")]
use handfast_participants::MySql;
use handfast_participants::{Broker, Destination, PgGuard, Postgres};
use sqlx::{AssertSqlSafe, Executor, SqlSafeStr, SqlStr};

use crate::{Failure, Fault, Received, Resolution, RunningTrigger, Trigger};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The SQLSTATE classes that say that the statement is wrong, whatever the body: not supported, a
/// wrong transaction state or ending, no such schema, syntax or access, an object that is not
/// ready, and MySQL's XA errors.
const SETUP_CLASSES: [&str; 8] = ["0A", "25", "26", "2D", "3F", "42", "55", "XA"];

/// Runs the statement that the first setting holds once for each body in the second, in order.
/// That takes two round trips for any number, needs no DDL right and passes through PgBouncer.
const STAGE_BATCH: &str = "select set_config('handfast.relay_statement', $1, true) is null, \
    set_config('handfast.relay_bodies', $2::text, true) is null";
const RUN_BATCH: &str = "do $$ declare body text; begin
    foreach body in array current_setting('handfast.relay_bodies')::text[] loop
        execute current_setting('handfast.relay_statement') using body;
    end loop; end $$";

/// The database on which a [`Relay`] runs its statement.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum RelayDatabase {
    /// The body is `$1`.
    Postgres(Postgres),
    /// The body is `?`.
    #[cfg(feature = "mysql")]
    MySql(MySql),
}

/// The handler behind `handfast relay`.
///
/// A body that the statement refuses is dead-lettered. A statement that cannot work for any body
/// stops the trigger, and transient faults are retried for as long as they last.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Relay {
    statement: Option<(RelayDatabase, SqlStr)>,
    forward: Option<(Broker, Destination)>,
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
}

async fn relay(tx: &Transaction, relay: Arc<Relay>, batch: Vec<Received>) -> Result<(), Fault> {
    if let Some((database, statement)) = &relay.statement {
        let bodies = batch.iter().map(|it| it.message().body.as_text());
        let bodies: Option<Vec<_>> = bodies.collect();
        let not_text = || Fault::of_runtime(Fault::UNREADABLE, "the body is not text");
        let ran = database
            .run(tx, statement, &bodies.ok_or_else(not_text)?)
            .await;
        ran.map_err(|error| Fault::new("Refused", error))?;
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

impl RelayDatabase {
    fn name(&self) -> &str {
        match self {
            Self::Postgres(database) => database.name(),
            #[cfg(feature = "mysql")]
            Self::MySql(database) => database.name(),
        }
    }

    async fn run(&self, tx: &Transaction, sql: &SqlStr, bodies: &[&str]) -> Result<(), Error> {
        let ran = match self {
            Self::Postgres(database) => {
                run_on_postgres(tx.enlist(database).await?, sql, bodies).await
            }
            #[cfg(feature = "mysql")]
            Self::MySql(database) => {
                run_on_mysql(&mut *tx.enlist(database).await?, sql, bodies).await
            }
        };
        ran.map_err(|error| Error::resource(self.name(), error.into()))
    }

    async fn check_when_up(&self, coordinator: &Coordinator, sql: &SqlStr) -> Result<(), Error> {
        if sql.as_str().trim().is_empty() {
            return Err(Error::Config("the statement is empty".into()));
        }
        let mut backoff = Backoff::new(Duration::from_millis(100), 2 * RETRY_INTERVAL);
        let mut has_warned = false;
        loop {
            let tx = coordinator.begin()?;
            let checked = self.check(&tx, sql).await;
            tx.rollback().await;
            match checked {
                Err(error)
                    if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Transient) =>
                {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!(%error, "waiting for the database");
                    }
                }
                Err(error) if error.kind() == ErrorKind::Permanent => {
                    return Err(Error::Config(format!("the statement cannot run: {error}")));
                }
                outcome => return outcome,
            }
            backoff.wait().await;
        }
    }

    /// Has the server parse the statement, without running it.
    async fn check(&self, tx: &Transaction, sql: &SqlStr) -> Result<(), Error> {
        #[cfg(feature = "mysql")]
        if let Self::MySql(_) = self {
            return self.run(tx, sql, &[]).await;
        }
        // sqlx's `prepare` leaves a named statement behind, which PgBouncer cannot take. Postgres
        // refuses a NUL when it binds: after it has parsed the statement, and before it runs it.
        let Err(error) = self.run(tx, sql, &["\0"]).await else {
            return Ok(());
        };
        let state = error
            .find::<ResourceError>()
            .and_then(ResourceError::sql_state);
        match state.as_deref() {
            Some("22021") => Ok(()),
            Some("08P01") if error.to_string().contains("bind") => Err(Error::Config(
                "the statement's only parameter is $1, the body".into(),
            )),
            _ => Err(error),
        }
    }
}

async fn run_on_postgres(
    mut connection: PgGuard<'_>,
    sql: &SqlStr,
    bodies: &[&str],
) -> Result<(), sqlx::Error> {
    // A prepared statement saves a round trip, but a pooler may not carry it.
    let is_cached = connection.has_own_session();
    if let [body] = bodies {
        let query = sqlx::query(sql.clone()).persistent(is_cached).bind(body);
        return connection.execute(query).await.map(drop);
    }
    let stage = sqlx::query(STAGE_BATCH).persistent(is_cached);
    connection
        .execute(stage.bind(sql.as_str()).bind(bodies))
        .await?;
    connection.execute(sqlx::raw_sql(RUN_BATCH)).await.map(drop)
}

#[cfg(feature = "mysql")]
async fn run_on_mysql(
    connection: &mut sqlx::MySqlConnection,
    sql: &SqlStr,
    bodies: &[&str],
) -> Result<(), sqlx::Error> {
    use sqlx::Statement;

    let statement = connection.prepare(sql.clone()).await?;
    let parameters = statement.parameters();
    let parameters = parameters.map_or(0, |either| either.either(<[_]>::len, |count| count));
    for body in bodies {
        // MySQL cannot name one parameter twice, so every `?` is the body.
        let query = (0..parameters).fold(statement.query(), |query, _| query.bind(body));
        connection.execute(query).await?;
    }
    Ok(())
}
