//! Listing and finishing prepared branches.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use handfast_coordinator::admin::{Decision, Finding, Holding};
use handfast_coordinator::participant::{
    Branch, BranchContext, Finish, LogChallenge, Participant, Prepared, Scan,
};
use handfast_coordinator::postgres::{Connections, Schema, literal};
use handfast_coordinator::{ResourceError, Xid};
use sqlx::Row;

use super::branch::PgBranch;
use super::queue::Queues;
use super::server::Server;
use super::{PgGuard, doctor, gid, locks};

pub(super) struct PgParticipant {
    pub(super) server: Arc<Server>,
    pub(super) queues: Arc<Queues>,
}

impl PgParticipant {
    pub(super) fn new(server: Server, schema: Schema) -> Self {
        let server = Arc::new(server);
        Self {
            queues: Arc::new(Queues::new(server.clone(), schema)),
            server,
        }
    }

    /// `status` is what `pg_xact_status` says of a branch that has been finished with `verb`.
    async fn finish(
        &self,
        verb: &str,
        status: &str,
        xid: &Xid,
        receipt: Option<&str>,
    ) -> Result<Finish, ResourceError> {
        // Asking first keeps an error out of the server's log for each branch that is long gone.
        if let Some(receipt) = receipt {
            let sql = format!("select pg_xact_status({}::xid8)", literal(receipt));
            let actual: Option<String> = match self.server.recovery.query(sql).await {
                Ok(rows) => rows.first().ok_or(sqlx::Error::RowNotFound)?.try_get(0)?,
                // The id is in this server's future, so it comes from another history.
                Err(error) if error.sql_state().as_deref() == Some("22023") => None,
                Err(error) => return Err(error),
            };
            match actual.as_deref() {
                None | Some("in progress") => {}
                Some(actual) if actual == status => return Ok(Finish::UnknownXid),
                Some(_) => return Ok(Finish::Heuristic),
            }
        }
        let finish = finish_prepared(&self.server.recovery, verb, xid).await?;
        self.queues.wake_all();
        Ok(finish)
    }
}

/// Runs `COMMIT PREPARED` or `ROLLBACK PREPARED`.
pub(super) async fn finish_prepared(
    connections: &Connections,
    verb: &str,
    xid: &Xid,
) -> Result<Finish, ResourceError> {
    finish_gid(connections, verb, &gid::spell(xid)).await
}

async fn finish_gid(
    connections: &Connections,
    verb: &str,
    gid: &str,
) -> Result<Finish, ResourceError> {
    match connections
        .query(format!("{verb} prepared {}", literal(gid)))
        .await
    {
        Ok(_) => Ok(Finish::Done),
        Err(error) => match error.sql_state().as_deref() {
            Some("42704") => Ok(Finish::UnknownXid),
            // Another backend is finishing it.
            Some("55000") => Err(ResourceError::transient(error)),
            Some("42501") => Err(ResourceError::setup(format!(
                "{error}: only the role that prepared a branch, or a superuser, may finish it"
            ))),
            _ => Err(error),
        },
    }
}

#[async_trait]
impl Participant for PgParticipant {
    fn name(&self) -> &str {
        &self.server.name
    }

    async fn start(&self, context: &BranchContext) -> Result<Box<dyn Branch>, ResourceError> {
        let profile = self.server.profile().await?;
        Ok(Box::new(PgBranch::new(self, profile, context.clone())))
    }

    async fn recover(&self) -> Result<Scan, ResourceError> {
        let list = "select gid, extract(epoch from clock_timestamp() - prepared)::float8
                    from pg_prepared_xacts where database = current_database()";
        let (profile, rows) = self.server.refresh(list).await?;
        let prepared = rows.iter().map(|row| {
            let age = Duration::try_from_secs_f64(row.try_get(1)?).ok();
            Ok(Prepared {
                id: gid::read(row.try_get(0)?),
                age,
            })
        });
        Ok(Scan {
            server: profile.identity.clone(),
            prepared: prepared.collect::<Result<_, sqlx::Error>>()?,
        })
    }

    async fn commit(&self, xid: &Xid, receipt: Option<&str>) -> Result<Finish, ResourceError> {
        self.finish("commit", "committed", xid, receipt).await
    }

    async fn rollback(&self, xid: &Xid, receipt: Option<&str>) -> Result<Finish, ResourceError> {
        self.finish("rollback", "aborted", xid, receipt).await
    }

    /// Postgres keeps no record of a branch that was finished by hand.
    async fn forget(&self, _: &Xid) -> Result<(), ResourceError> {
        Ok(())
    }

    async fn is_in_log(&self, log: &dyn LogChallenge) -> Result<bool, ResourceError> {
        self.server.is_in_log(log).await
    }

    async fn holdings(&self, prepared: &[Prepared]) -> Result<Vec<Holding>, ResourceError> {
        locks::holdings(&self.server.recovery, &self.queues.schema, prepared).await
    }

    async fn finish_plain(&self, name: &str, decision: Decision) -> Result<Finish, ResourceError> {
        let verb = match decision {
            Decision::Commit => "commit",
            Decision::Abort => "rollback",
        };
        finish_gid(&self.server.recovery, verb, name).await
    }

    async fn diagnose(&self) -> Result<Vec<Finding>, ResourceError> {
        doctor::diagnose(&self.server.recovery, &self.queues.schema).await
    }

    /// A transaction that has an id counts as having written.
    async fn rehearse(&self, work: &(dyn Any + Send + Sync)) -> Result<(), ResourceError> {
        let mut connection = PgGuard::open(work).await?;
        let statement = sqlx::raw_sql("select pg_current_xact_id()::text");
        Ok(sqlx::Executor::execute(&mut *connection, statement)
            .await
            .map(drop)?)
    }
}
