//! The answers. Their field names are the keys of the CLI's JSON, so scripts rely on them.

use serde::{Serialize, Serializer};

use super::Decision;
use crate::participant::Content;
use crate::{Outcome, ResourceError};

/// Another manager's branch is its own business until it has held its locks for this long.
const FOREIGN_PATIENCE_SECONDS: f64 = 60.0;

/// The log, the resources, and every transaction that is not finished.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Overview {
    /// The decision log.
    pub log: LogState,
    /// The coordinators whose lease is running.
    pub coordinators: Vec<Process>,
    /// The resources.
    pub resources: Vec<ResourceState>,
    /// The transactions, oldest first.
    pub transactions: Vec<Case>,
}

/// An [`Overview`], with its transactions counted instead of listed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Every server answered, the log is trusted, and no transaction [needs
    /// attention](Case::needs_attention).
    pub is_healthy: bool,
    /// The decision log.
    pub log: LogState,
    /// The coordinators whose lease is running.
    pub coordinators: Vec<Process>,
    /// The resources.
    pub resources: Vec<ResourceState>,
    /// How many transactions are [in doubt](State::is_in_doubt).
    pub in_doubt: usize,
    /// The age of the oldest of them, where a server tells it.
    pub oldest_seconds: Option<f64>,
    /// How many have heuristic damage.
    pub heuristic: usize,
    /// How many belong to other managers.
    pub foreign: usize,
}

impl Overview {
    /// Sums it up.
    pub fn status(&self) -> Status {
        let cases = || self.transactions.iter();
        let in_doubt = || cases().filter(|case| case.state.is_in_doubt());
        Status {
            is_healthy: self.errors().next().is_none()
                && !self.log.is_suspect
                && !cases().any(Case::needs_attention),
            log: self.log.clone(),
            coordinators: self.coordinators.clone(),
            resources: self.resources.clone(),
            in_doubt: in_doubt().count(),
            oldest_seconds: in_doubt()
                .filter_map(|case| case.age_seconds)
                .reduce(f64::max),
            heuristic: cases().filter(|case| case.state == State::Damaged).count(),
            foreign: cases().filter(|case| case.state == State::Foreign).count(),
        }
    }

    /// Each server that did not answer, as `log` or `resource NAME`, and why.
    pub fn errors(&self) -> impl Iterator<Item = (String, &ResourceError)> {
        errors(&self.log, &self.resources)
    }
}

impl Detail {
    /// As [`Overview::errors`].
    pub fn errors(&self) -> impl Iterator<Item = (String, &ResourceError)> {
        errors(&self.log, &self.resources)
    }
}

fn errors<'a>(
    log: &'a LogState,
    resources: &'a [ResourceState],
) -> impl Iterator<Item = (String, &'a ResourceError)> {
    let log = log.error.iter().map(|error| ("log".to_owned(), error));
    log.chain(
        resources
            .iter()
            .filter_map(|ResourceState { name, error, .. }| {
                Some((format!("resource {name}"), error.as_ref()?))
            }),
    )
}

/// How the decision log is.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LogState {
    /// Its id, if it answered.
    pub id: Option<String>,
    /// Why it could not be read.
    pub error: Option<ResourceError>,
    /// The database answered, but has no log in this schema.
    pub is_missing: bool,
    /// It was restored, cloned or failed over, and no operator has confirmed it since.
    pub is_suspect: bool,
}

/// One start of a coordinator.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Process {
    /// The part of its transactions' ids after the dash.
    pub incarnation: String,
    /// The service's name.
    pub service: String,
    /// Its lease is running.
    pub is_alive: bool,
    /// How long ago it started.
    pub age_seconds: f64,
}

/// How a resource is.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ResourceState {
    /// Its name.
    pub name: String,
    /// How many branches it holds prepared, whoever owns them. `None` if it did not answer.
    pub prepared: Option<usize>,
    /// Why it did not.
    pub error: Option<ResourceError>,
}

/// One global transaction.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Case {
    /// The transaction's id. For another manager's it is `x-` and a digest of its name.
    pub id: String,
    /// Whose it is: `Handfast`, `Narayana`, `plain gid` and so on.
    pub manager: String,
    /// Where it stands.
    pub state: State,
    /// What the log's row says, if there is one.
    pub decision: Option<Decision>,
    /// The process that began it, if the log knows.
    pub owner: Option<Process>,
    /// How long ago it was prepared or decided, where a server tells.
    pub age_seconds: Option<f64>,
    /// In plain words, what recovery will do and what it is waiting for.
    pub explanation: String,
    /// What held up recovery's latest attempt.
    pub last_error: Option<String>,
    /// Its branches, as far as the log and the resources show them.
    pub branches: Vec<BranchView>,
}

impl Case {
    /// Whether it is in doubt or damaged, or another manager's that is a minute old.
    pub fn needs_attention(&self) -> bool {
        match self.state {
            State::Foreign => self.age_seconds >= Some(FOREIGN_PATIENCE_SECONDS),
            state => state == State::Damaged || state.is_in_doubt(),
        }
    }
}

/// Where a transaction stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// A live owner is in the middle of its commit.
    Running,
    /// Recovery can finish it now.
    Recoverable,
    /// Recovery waits for a server, or for an owner that is slow.
    Waiting,
    /// Recovery will not decide it.
    NeedsOperator,
    /// Someone finished a branch against the decision.
    Damaged,
    /// It belongs to another manager or another log.
    Foreign,
    /// Nothing of it is left to do. Only [`Admin::show`](super::Admin::show) gives this.
    Finished,
}

impl State {
    /// Whether the transaction is this log's, and is stuck or left to recovery.
    pub fn is_in_doubt(self) -> bool {
        matches!(
            self,
            Self::Recoverable | Self::Waiting | Self::NeedsOperator
        )
    }
}

/// One resource's share of a [`Case`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BranchView {
    /// The resource's name.
    pub resource: String,
    /// Where the branch stands.
    pub state: BranchState,
    /// Its xid or its plain name, while it is prepared.
    pub name: Option<String>,
    /// Why its state is unknown.
    pub error: Option<ResourceError>,
    /// The locks that it holds, on Postgres.
    pub locks: Vec<String>,
    /// The sessions that wait for those locks.
    pub blocks: Vec<BlockedSession>,
}

/// Where a branch stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BranchState {
    /// The resource lists it.
    Prepared,
    /// The resource no longer does, or an operator has written it off.
    Finished,
    /// The resource cannot be asked.
    Unknown,
    /// Someone finished it against the decision.
    Damaged,
}

/// What a resource can tell of one prepared branch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Holding {
    /// What the branch changes. It orders the branches of a commit that an operator forces.
    pub content: Content,
    /// Its locks, in words.
    pub locks: Vec<String>,
    /// The sessions that wait for them.
    pub blocks: Vec<BlockedSession>,
}

impl From<Content> for Holding {
    fn from(content: Content) -> Self {
        Self {
            content,
            locks: Vec::new(),
            blocks: Vec::new(),
        }
    }
}

/// A session that waits for a prepared branch. Its statement is left out, as it may hold secrets.
#[derive(Clone, Debug, Serialize)]
pub struct BlockedSession {
    /// The server's number for it.
    pub pid: i32,
    /// Its role.
    pub user: Option<String>,
    /// What the client calls itself.
    pub application: Option<String>,
    /// How long its statement has run, if this role may see that.
    pub waited_seconds: Option<f64>,
}

/// Everything about one transaction.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Detail {
    /// The transaction.
    #[serde(flatten)]
    pub case: Case,
    /// The answer for a caller that was told "unknown". `None` where this log cannot be asked.
    pub outcome: Option<Outcome>,
    /// What operators did to it, oldest first.
    pub audit: Vec<AuditRecord>,
    /// The decision log.
    pub log: LogState,
    /// The resources. One that did not answer may hold a branch that is not shown.
    pub resources: Vec<ResourceState>,
}

/// One thing that an operator did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AuditRecord {
    /// `commit`, `rollback`, `forget`, `confirm`, `distrust` or `new-id`.
    pub action: String,
    /// The names of the branches that were prepared then.
    pub branches: Vec<String>,
    /// Who, in their own words.
    pub operator: String,
    /// The database role that they used.
    pub role: String,
    /// When, in RFC 3339.
    pub at: String,
    /// Why.
    pub reason: String,
    /// False if it failed or was cut off, perhaps half way.
    pub is_done: bool,
}

impl Serialize for ResourceError {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
