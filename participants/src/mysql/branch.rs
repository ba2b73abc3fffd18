//! One XA branch, on one pooled connection.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use handfast_coordinator::participant::{
    Branch, BranchContext, CommitFailure, Content, Finish, Vote, Work, within,
};
use handfast_coordinator::{ResourceError, Xid};
use sqlx::mysql::MySqlTransactionManager;
use sqlx::pool::PoolConnection;
use sqlx::{AssertSqlSafe, Connection, MySqlConnection, MySqlPool, Row, SqlSafeStr};
use sqlx_core::transaction::TransactionManager;
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use super::server::Server;
use super::xa::{self, Verb};

/// How long a rollback waits for its connection, which may be busy with an abandoned statement,
/// before it kills the session instead.
const ROLLBACK_PATIENCE: Duration = Duration::from_secs(1);
/// The largest `wait_timeout` that the servers take on every platform.
const MAX_IDLE_SECONDS: u64 = 2_147_483;

pub(super) struct MySqlBranch {
    xid: Xid,
    server: Arc<Server>,
    /// Each step takes the connection out, and puts it back only if it succeeds.
    connection: Mutex<Option<Borrowed>>,
    may_be_prepared: AtomicBool,
    rolled_back: AtomicBool,
}

/// A pooled connection that closes when dropped, which rolls an unprepared branch back, unless it
/// is known to be clean.
struct Borrowed {
    connection: PoolConnection<sqlx::MySql>,
    is_clean: bool,
}

impl Borrowed {
    fn give_back(mut self) {
        // This is the one way to bring sqlx's count of open transactions down without waiting.
        // The ROLLBACK that it queues finds nothing to do.
        MySqlTransactionManager::start_rollback(&mut self.connection);
        self.is_clean = !self.connection.is_in_transaction();
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        if !self.is_clean {
            self.connection.close_on_drop();
        }
    }
}

impl MySqlBranch {
    pub(super) async fn start(
        pool: &MySqlPool,
        server: Arc<Server>,
        context: &BranchContext,
    ) -> Result<Self, ResourceError> {
        if let Some(keep) = context.keep.as_ref().filter(|_| pool.num_idle() == 0) {
            // About to wait for the pool: finding nothing kept lets other resources' connections go.
            keep.take::<Borrowed>();
        }
        let mut borrowed = Borrowed {
            connection: pool.acquire().await?,
            is_clean: false,
        };
        // Starting through sqlx makes the user's own `begin()` a savepoint.
        let statements = AssertSqlSafe(start_statements(context)).into_sql_str();
        MySqlTransactionManager::begin(&mut borrowed.connection, Some(statements)).await?;
        Ok(Self {
            xid: context.xid.clone(),
            server,
            connection: Mutex::new(Some(borrowed)),
            may_be_prepared: AtomicBool::new(false),
            rolled_back: AtomicBool::new(false),
        })
    }

    pub(super) fn lend(&self) -> Result<MappedMutexGuard<'_, MySqlConnection>, ResourceError> {
        MutexGuard::try_map(self.slot()?, |slot| Some(&mut *slot.as_mut()?.connection))
            .map_err(|_| ended())
    }

    fn slot(&self) -> Result<MutexGuard<'_, Option<Borrowed>>, ResourceError> {
        if self.rolled_back.load(Ordering::Relaxed) {
            return Err(ended());
        }
        self.connection.try_lock().map_err(|_| {
            ResourceError::permanent("its connection is in use; drop the earlier guard first")
        })
    }

    fn take(&self) -> Result<Borrowed, ResourceError> {
        self.slot()?.take().ok_or_else(ended)
    }

    /// Runs `statements` after user code has had the connection. If that code dropped a query half
    /// way, replies may be out of step, and an old OK could pass for ours. An echo rules that out.
    async fn run_in_step(
        &self,
        connection: &mut MySqlConnection,
        statements: &str,
    ) -> Result<(), ResourceError> {
        let echo: u32 = rand::random();
        let rows = xa::run(connection, format!("SELECT {echo}; {statements}")).await?;
        match rows.as_slice() {
            [row] if row.try_get_unchecked(0).ok() == Some(echo) => Ok(()),
            _ => Err(ResourceError::transient(
                "a cancelled statement left the connection out of step",
            )),
        }
    }

    /// Undoes what [`start_statements`] did to the session.
    fn restore_statements(&self) -> String {
        let lock = xa::lock_name(&self.xid);
        format!("SET wait_timeout = @handfast_wait_timeout; DO RELEASE_LOCK({lock})")
    }

    async fn roll_back_unprepared(&self, mut borrowed: Borrowed) -> Result<(), ResourceError> {
        let xid = xa::literal(&self.xid);
        // After a deadlock XA END is refused, and XA ROLLBACK works without it.
        let _ = xa::run(&mut borrowed.connection, format!("XA END {xid}")).await;
        let statements = format!("XA ROLLBACK {xid}; {}", self.restore_statements());
        self.run_in_step(&mut borrowed.connection, &statements)
            .await?;
        borrowed.give_back();
        Ok(())
    }

    async fn finish(&self, mut borrowed: Borrowed, verb: Verb) -> Result<Finish, ResourceError> {
        let finish = xa::finish(&mut borrowed.connection, verb, &self.xid).await?;
        borrowed.give_back();
        Ok(finish)
    }
}

fn ended() -> ResourceError {
    ResourceError::permanent("the branch has ended")
}

fn start_statements(context: &BranchContext) -> String {
    // If this process freezes, the server ends the session and so frees the branch's locks.
    let idle_seconds = context
        .timeout
        .as_secs()
        .saturating_add(2)
        .min(MAX_IDLE_SECONDS);
    let isolation = context.isolation.map_or_else(String::new, |level| {
        format!("SET TRANSACTION ISOLATION LEVEL {};", level.as_sql())
    });
    format!(
        "SET @handfast_wait_timeout = @@wait_timeout, wait_timeout = {idle_seconds}; \
         DO GET_LOCK({}, 0); {isolation} XA START {}",
        xa::lock_name(&context.xid),
        xa::literal(&context.xid),
    )
}

#[async_trait]
impl Branch for MySqlBranch {
    fn work(&self) -> &(dyn Any + Send + Sync) {
        self
    }

    async fn end(&self) -> Result<Work, ResourceError> {
        if !self.lend()?.is_in_transaction() {
            return Err(ResourceError::permanent(
                "the branch's own transaction was told to roll back, as a refused `begin_with` does",
            ));
        }
        Ok(Work {
            content: Content::Rows,
            can_prepare: true,
        })
    }

    async fn prepare(&self) -> Result<Vote, ResourceError> {
        let profile = self.server.profile_for_prepare().await?;
        let xid = xa::literal(&self.xid);
        let mut prepare = format!("XA PREPARE {xid}");
        if profile.is_mariadb {
            // MariaDB normally detaches a branch when its session closes, in two steps. An XA COMMIT
            // that lands between them answers OK, commits nothing, and hides the branch until the
            // next restart. In the mode that replays binary logs, XA PREPARE itself does both.
            prepare = format!("SET pseudo_slave_mode = 1; {prepare}; SET pseudo_slave_mode = 0");
        }
        let statements = format!("XA END {xid}; {prepare}; {}", self.restore_statements());
        let mut borrowed = self.take()?;
        self.may_be_prepared.store(true, Ordering::Relaxed);
        self.run_in_step(&mut borrowed.connection, &statements)
            .await?;
        *self.slot()? = Some(borrowed);
        Ok(Vote::Prepared {
            server: profile.identity.clone(),
            receipt: None,
        })
    }

    async fn commit(&self) -> Result<Finish, ResourceError> {
        self.finish(self.take()?, Verb::Commit).await
    }

    async fn commit_one_phase(&self) -> Result<(), CommitFailure> {
        let xid = xa::literal(&self.xid);
        let mut borrowed = self.take().map_err(CommitFailure::RolledBack)?;
        // A round trip of its own, so that a session that is already lost is no unknown outcome.
        let end = format!("{}; XA END {xid}", self.restore_statements());
        let ended = self.run_in_step(&mut borrowed.connection, &end).await;
        ended.map_err(CommitFailure::RolledBack)?;
        let commit = format!("XA COMMIT {xid} ONE PHASE");
        if let Err(error) = xa::run(&mut borrowed.connection, commit).await {
            let error = ResourceError::from(error);
            // Only the XA_RB errors and a deadlock promise a rollback.
            let state = error.sql_state().unwrap_or_default();
            return Err(match state.starts_with("XA1") || state == "40001" {
                true => CommitFailure::RolledBack(error),
                false => CommitFailure::Unknown(error),
            });
        }
        borrowed.give_back();
        Ok(())
    }

    async fn rollback(&self) -> Result<Finish, ResourceError> {
        let borrowed = self.take();
        self.rolled_back.store(true, Ordering::Relaxed);
        let may_be_prepared = self.may_be_prepared.load(Ordering::Relaxed);
        match borrowed {
            Ok(borrowed) if may_be_prepared => return self.finish(borrowed, Verb::Rollback).await,
            Ok(borrowed) => {
                let rollback = within(ROLLBACK_PATIENCE, self.roll_back_unprepared(borrowed));
                if rollback.await.is_ok() {
                    return Ok(Finish::Done);
                }
            }
            Err(_) if may_be_prepared => {
                return self.server.finish(Verb::Rollback, &self.xid).await;
            }
            Err(_) => {}
        }
        // The branch can no longer commit. This only frees its locks sooner, and fails the
        // statements of anyone who still holds a guard.
        if let Err(error) = self.server.kill_session(&self.xid).await {
            tracing::debug!(xid = %self.xid, %error, "could not end the branch's session");
        }
        Ok(Finish::Done)
    }
}
