//! Checking and running a relay's statement.

use std::time::Duration;

use handfast_coordinator::{Backoff, Coordinator, Error, ErrorKind, ResourceError, Transaction};
#[cfg(feature = "mysql")]
use handfast_participants::MySql;
use handfast_participants::Postgres;
use sqlx::SqlStr;

use super::postgres;

/// The database on which a [`Relay`](super::Relay) runs its statement.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum RelayDatabase {
    /// The body is `$1`.
    Postgres(Postgres),
    /// The body is `?`.
    #[cfg(feature = "mysql")]
    MySql(MySql),
}

impl RelayDatabase {
    pub(super) fn name(&self) -> &str {
        match self {
            Self::Postgres(database) => database.name(),
            #[cfg(feature = "mysql")]
            Self::MySql(database) => database.name(),
        }
    }

    pub(super) async fn run(
        &self,
        tx: &Transaction,
        sql: &SqlStr,
        bodies: &[&str],
    ) -> Result<(), Error> {
        let ran = match self {
            Self::Postgres(database) => {
                let mut connection = tx.enlist(database).await?;
                let batch = postgres::Batch::new(&connection, sql, bodies);
                batch.run(&mut connection).await
            }
            #[cfg(feature = "mysql")]
            Self::MySql(database) => {
                run_on_mysql(&mut *tx.enlist(database).await?, sql, bodies).await
            }
        };
        ran.map_err(|error| Error::resource(self.name(), error.into()))
    }

    pub(super) async fn check_when_up(
        &self,
        coordinator: &Coordinator,
        sql: &SqlStr,
    ) -> Result<(), Error> {
        if sql.as_str().trim().is_empty() {
            return Err(Error::Config("the statement is empty".into()));
        }
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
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

#[cfg(feature = "mysql")]
async fn run_on_mysql(
    connection: &mut sqlx::MySqlConnection,
    sql: &SqlStr,
    bodies: &[&str],
) -> Result<(), sqlx::Error> {
    use sqlx::{Executor, Statement};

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
