//! What a database or a broker implements to take part in global transactions.
//!
//! A [`Participant`] stands for the resource manager, and a [`Branch`] for its share of one
//! transaction. The coordinator calls a branch in one of these orders:
//!
//! 1. `end`, `commit_one_phase`, when nothing else needs to commit.
//! 2. `end`, `prepare`, then `commit` or `rollback`.
//! 3. `end`, `commit_with_decision`, when the branch is in the log's own database.
//! 4. `rollback`, at any time before it has been told to commit.
//!
//! Every call has a deadline, so any of these futures may be dropped. A branch that is dropped
//! unprepared must roll back. One that is dropped prepared must stay prepared, and let go of
//! whatever would keep [`Participant::commit`] or [`Participant::rollback`] from finishing it.

use std::any::Any;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};

use crate::admin::{Decision, Finding, Holding};
pub use crate::lane::Keep;
use crate::limits::before;
pub use crate::limits::within;
use crate::{Coordinator, Error, Isolation, LogId, ResourceError, Transaction, Xid};

/// A resource manager that can prepare: XA's `xa_switch`.
///
/// All but `start` are used by recovery. They must not wait for a connection that the
/// application could be holding, since it may be blocked on the locks that they would free.
#[async_trait]
pub trait Participant: Send + Sync + 'static {
    /// The resource's name, which becomes the branch qualifier. Every process that shares a log
    /// should use the same name for the same server.
    fn name(&self) -> &str;

    /// Called when a coordinator registers the resource, so that it can tell that log's branches
    /// from other managers'.
    fn note_log(&self, _log: LogId) {}

    /// Starts a branch. Talking to the server can wait until there is work.
    async fn start(&self, context: &BranchContext) -> Result<Box<dyn Branch>, ResourceError>;

    /// Lists every prepared branch, whoever owns it. A failure must never read as an empty list.
    async fn recover(&self) -> Result<Scan, ResourceError>;

    /// Commits a prepared branch, which any process may have prepared. `receipt` is from its
    /// [`Vote::Prepared`], where that is known.
    async fn commit(&self, xid: &Xid, receipt: Option<&str>) -> Result<Finish, ResourceError>;

    /// Rolls a prepared branch back, on the same terms as [`Participant::commit`].
    async fn rollback(&self, xid: &Xid, receipt: Option<&str>) -> Result<Finish, ResourceError>;

    /// Erases the resource's own record of a heuristic outcome, if it keeps one. It must leave a
    /// branch that is still prepared as it is. Only an operator's command leads here.
    async fn forget(&self, xid: &Xid) -> Result<(), ResourceError>;

    /// Whether branches run in the log's own database, with the right to write the log. This is
    /// asked at every commit of several branches, so the answer should be remembered.
    async fn is_in_log(&self, _log: &dyn LogChallenge) -> Result<bool, ResourceError> {
        Ok(false)
    }

    /// [`Participant::recover`], for an operator who only looks: it must write nothing.
    async fn inspect(&self) -> Result<Scan, ResourceError> {
        self.recover().await
    }

    /// Describes each of these branches in turn, for an operator.
    async fn holdings(&self, prepared: &[Prepared]) -> Result<Vec<Holding>, ResourceError> {
        Ok(vec![Content::Both.into(); prepared.len()])
    }

    /// Finishes what a scan listed as [`PreparedId::Plain`]. Only an operator's command leads here.
    async fn finish_plain(
        &self,
        _name: &str,
        _decision: Decision,
    ) -> Result<Finish, ResourceError> {
        Err(ResourceError::permanent(
            "this branch has no valid xid; finish it with the server's own tools",
        ))
    }

    /// Checks the server's settings, for the doctor.
    async fn diagnose(&self) -> Result<Vec<Finding>, ResourceError> {
        Ok(vec![Finding::ok("it lists its prepared branches")])
    }

    /// Does something harmless in a branch's [work](Branch::work) that makes it prepare, for the
    /// doctor's probe.
    async fn rehearse(&self, _work: &(dyn Any + Send + Sync)) -> Result<(), ResourceError> {
        Ok(())
    }

    /// The background work that the resource needs. A wrapper returns that of the participant
    /// inside it.
    fn companion(self: Arc<Self>) -> Option<Arc<dyn Companion>> {
        None
    }
}

/// Work that runs beside each coordinator with which a [`Participant`] is registered.
#[async_trait]
pub trait Companion: Send + Sync {
    /// Called at registration. The future runs until the coordinator stops. This handle does not
    /// keep the coordinator running, and can begin transactions until the end of a shutdown.
    fn attach(self: Arc<Self>, coordinator: Coordinator) -> BoxFuture<'static, ()>;

    /// Stands in for [`Participant::rehearse`], since the resource may have no branch.
    async fn rehearse(&self, transaction: &Transaction) -> Result<(), Error>;

    /// Called at shutdown, after the application's last transaction, and dropped at the deadline.
    async fn drain(&self, coordinator: &Coordinator);
}

/// One resource's share of one transaction.
#[async_trait]
pub trait Branch: Send + Sync + 'static {
    /// The object in which user code does its work, for [`Enlist::access`] to downcast.
    /// A wrapper returns that of the branch inside it.
    fn work(&self) -> &(dyn Any + Send + Sync);

    /// Marks the end of the work and describes it. It should cost no round trip: what is still
    /// buffered can travel with the next call. An error rolls the transaction back.
    async fn end(&self) -> Result<Work, ResourceError>;

    /// Makes the work durable without committing it. An error is a no vote, and is followed by
    /// [`Branch::rollback`].
    async fn prepare(&self) -> Result<Vote, ResourceError>;

    /// Commits after a vote. In a branch that said it is read-only, this only releases what the
    /// branch still holds. On an error the coordinator drops the branch and turns to
    /// [`Participant::commit`].
    async fn commit(&self) -> Result<Finish, ResourceError>;

    /// Commits without preparing.
    async fn commit_one_phase(&self) -> Result<(), CommitFailure>;

    /// Rolls back, prepared or not. On an error after `prepare` was called, the coordinator drops
    /// the branch and turns to [`Participant::rollback`].
    ///
    /// At a timeout this is called while user code may still hold a guard. It must not wait for
    /// that guard, and any later work through it must fail.
    async fn rollback(&self) -> Result<Finish, ResourceError>;

    /// Asks whether the branch would vote read-only, without preparing it. This is asked only
    /// when some branch [cannot prepare](Work::can_prepare).
    async fn is_read_only(&self) -> Result<bool, ResourceError> {
        Ok(false)
    }

    /// Inserts the commit row inside the branch, and commits that without preparing.
    /// Called only after [`Participant::is_in_log`] said yes. [`CommitFailure::RolledBack`] promises
    /// that the row was not inserted and never will be.
    async fn commit_with_decision(&self, _row: &CommitRow) -> Result<(), CommitFailure> {
        Err(CommitFailure::RolledBack(ResourceError::setup(
            "this resource cannot write the decision log",
        )))
    }
}

/// A transaction's commit row, for [`Branch::commit_with_decision`] to insert.
#[derive(Debug)]
pub struct CommitRow(pub(crate) String);

impl CommitRow {
    /// The SQLSTATE for a transaction that is not the branch's.
    pub const WRONG_TRANSACTION: &str = "25HF1";
    /// The SQLSTATE for a server that is not the one that met the [`LogChallenge`].
    pub const WRONG_SERVER: &str = "40HF2";

    /// The statement that inserts the row and makes the commit durable. It fails unless the setting
    /// `handfast.branch` is `marker`, and the server started at `started_at`, in ms since 1970.
    pub fn statement(&self, marker: u64, started_at: i64) -> String {
        format!("{}, '{marker}', {started_at})", self.0)
    }
}

/// A handle that user code passes to [`Transaction::enlist`](crate::Transaction::enlist).
pub trait Enlist: Sync {
    /// What user code works through.
    type Guard<'t>: Send;

    /// The resource behind the handle. Handles with the same name share one branch.
    fn participant(&self) -> Arc<dyn Participant>;

    /// Opens a branch's [work](Branch::work) to user code. If the guard is exclusive and another
    /// is alive, this fails; it does not wait.
    fn access<'t>(
        &self,
        work: &'t (dyn Any + Send + Sync),
        context: &'t BranchContext,
    ) -> BoxFuture<'t, Result<Self::Guard<'t>, ResourceError>>;

    /// The guard of a resource that starts no branch, because it works through other resources.
    fn without_branch<'t>(&'t self, _transaction: &'t Transaction) -> Option<Self::Guard<'t>> {
        None
    }
}

/// Lets a Postgres participant find out whether it is in the log's database. URLs cannot tell,
/// and neither can the log's id, which a clone shares.
#[async_trait]
pub trait LogChallenge: Send + Sync {
    /// Tells one coordinator from another, so that the answer can be remembered.
    fn asker(&self) -> i64;

    /// Holds a random advisory lock in the log's database and checks that `connection` cannot
    /// take it, and that its role may write the log.
    async fn is_met_by(&self, connection: &mut sqlx::PgConnection) -> Result<bool, ResourceError>;
}

/// What a branch is told about its transaction.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BranchContext {
    /// The branch's id.
    pub xid: Xid,
    /// The name of the service that runs the transaction.
    pub service: Arc<str>,
    /// The isolation level for SQL work, or `None` for the database's default.
    pub isolation: Option<Isolation>,
    /// How long the transaction may run in all.
    pub timeout: Duration,
    /// When the transaction times out.
    pub deadline: Instant,
    /// A place to keep a connection for the worker's next transaction, if it runs in a
    /// [`Lane`](crate::Lane).
    pub keep: Option<Keep>,
}

impl BranchContext {
    /// Runs `work`, unless the transaction has timed out or does so meanwhile.
    pub async fn in_time<T>(&self, work: impl Future<Output = T>) -> Result<T, Error> {
        let timed_out = Error::TimedOut(self.timeout);
        if Instant::now() >= self.deadline {
            return Err(timed_out);
        }
        let done = before(|| sleep_until(self.deadline), pin!(work)).await;
        done.ok_or(timed_out)
    }
}

/// A branch's work, as far as it bears on the commit path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Work {
    /// What the branch changes.
    pub content: Content,
    /// False if the server is known to refuse `prepare`.
    pub can_prepare: bool,
}

/// What a branch changes. Branches commit in this order, so that no consumer sees a message
/// before the rows that it announces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Content {
    /// Only SQL.
    Rows,
    /// SQL, and sends or acknowledgements.
    Both,
    /// Only sends or acknowledgements.
    Messages,
}

/// A yes vote.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Vote {
    /// The work is durable and waits for the decision.
    Prepared {
        /// Which server holds it: the same text as [`Scan::server`].
        server: String,
        /// Whatever the resource needs later to finish the branch from elsewhere, or to tell which
        /// way it was finished.
        receipt: Option<String>,
    },
    /// There is nothing to commit, and nothing was prepared.
    ReadOnly,
}

/// A resource's answer to a commit or a rollback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Finish {
    /// This call finished the branch as asked.
    Done,
    /// The resource does not know the xid, and cannot show that it went the other way. The
    /// coordinator takes the branch for finished only when a scan no longer lists it.
    UnknownXid,
    /// Someone finished the branch the other way, or in a way that the resource won't disclose.
    Heuristic,
}

/// Why a commit without a prepare failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CommitFailure {
    /// The work did not commit, and never will.
    #[error(transparent)]
    RolledBack(ResourceError),
    /// The work may have committed.
    #[error(transparent)]
    Unknown(ResourceError),
}

/// The prepared branches on one server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scan {
    /// Identifies the server's data. It stays the same through restarts and failovers, and
    /// should differ when the resource's name is pointed at other data.
    pub server: String,
    /// The branches.
    pub prepared: Vec<Prepared>,
}

/// A prepared branch, as a [`Scan`] lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prepared {
    /// The branch's id.
    pub id: PreparedId,
    /// How long ago it was prepared, if the server says.
    pub age: Option<Duration>,
}

/// The id of a prepared branch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PreparedId {
    /// An XA branch.
    Xid(Xid),
    /// A transaction that was prepared under a name that is no xid.
    Plain(String),
}
