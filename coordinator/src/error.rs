//! Errors, classified by what the caller should do next.

use std::error::Error as StdError;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, iter};

use sqlx::error::DatabaseError;
use sqlx::mysql::MySqlDatabaseError;

use crate::TransactionId;

/// Any error. `?` converts into it, so transactional code can mix its own errors with sqlx's and
/// Handfast's.
pub type BoxError = Box<dyn StdError + Send + Sync>;

/// What a failure means for the work that met it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A deadlock, a serialization failure or a timeout. The same work may succeed at once.
    Transient,
    /// A server is down, unreachable or full. The work is not at fault; try it again later.
    Unavailable,
    /// A setting, grant or credential is wrong. No work of this sort succeeds until it is fixed.
    Setup,
    /// This work was refused, and would be refused again.
    Permanent,
    /// The transaction may have committed. Look it up; never simply run it again.
    Unknown,
}

impl ErrorKind {
    /// Classifies any error by the first Handfast or sqlx error along its source chain.
    /// Anything else is [`ErrorKind::Permanent`].
    pub fn of(error: &(dyn StdError + 'static)) -> Self {
        iter::successors(Some(error), |&error| error.source())
            .find_map(Self::of_link)
            .unwrap_or(Self::Permanent)
    }

    fn of_link(error: &(dyn StdError + 'static)) -> Option<Self> {
        if let Some(error) = error.downcast_ref::<Error>() {
            Some(error.kind())
        } else if let Some(error) = error.downcast_ref::<ResourceError>() {
            Some(error.kind())
        } else if let Some(error) = error.downcast_ref::<sqlx::Error>() {
            Some(Self::of_sqlx(error))
        } else {
            // Wrappers such as anyhow hide the sqlx error, but pass its source on.
            let error = error.downcast_ref::<Box<dyn DatabaseError>>()?;
            Some(Self::of_database(error.as_ref()))
        }
    }

    fn of_sqlx(error: &sqlx::Error) -> Self {
        use sqlx::Error::*;
        match error {
            Database(error) => Self::of_database(error.as_ref()),
            Io(_) | Protocol(_) | PoolTimedOut | WorkerCrashed => Self::Unavailable,
            Configuration(_) | Tls(_) | PoolClosed => Self::Setup,
            _ => Self::Permanent,
        }
    }

    /// MySQL and MariaDB give most errors a catch-all SQLSTATE.
    fn of_mysql(error: &MySqlDatabaseError) -> Option<Self> {
        Some(match error.number() {
            // Lock and statement timeouts, a changed row, a cancelled query, a branch rolled back.
            1020 | 1205 | 1317 | 1402 | 1613 | 1614 | 1969 | 3024 => Self::Transient,
            // Whatever follows a deadlock in the same branch.
            1399 if error.message().contains("ROLLBACK ONLY") => Self::Transient,
            // Out of disk, memory or connections; read-only; a session that was ended.
            1021 | 1041 | 1114 | 1203 | 1226 | 1290 | 1836 | 1927 | 4031 => Self::Unavailable,
            // An unknown database, or an account that may not use it or log in.
            1044 | 1049 | 1130 => Self::Setup,
            _ => return None,
        })
    }

    fn of_database(error: &dyn DatabaseError) -> Self {
        if let Some(kind) = error.as_error().downcast_ref().and_then(Self::of_mysql) {
            return kind;
        }
        let state = error.code().unwrap_or_default();
        match (&*state, state.get(..2).unwrap_or_default()) {
            // Lock, statement, idle and transaction timeouts.
            ("55P03" | "57014" | "25P03" | "25P04", _) | (_, "40") => Self::Transient,
            (_, "08" | "53" | "57" | "58") => Self::Unavailable,
            (_, "28" | "3D") => Self::Setup,
            _ => Self::Permanent,
        }
    }
}

/// A failure of a database, a broker or the decision log.
#[derive(Clone, Debug)]
pub struct ResourceError {
    kind: ErrorKind,
    cause: Arc<dyn StdError + Send + Sync>,
}

impl ResourceError {
    /// Makes an error from a message or from another error. Neither may contain a password.
    pub fn new(kind: ErrorKind, cause: impl Into<BoxError>) -> Self {
        Self {
            kind,
            cause: cause.into().into(),
        }
    }

    /// Makes an [`ErrorKind::Transient`] error.
    pub fn transient(cause: impl Into<BoxError>) -> Self {
        Self::new(ErrorKind::Transient, cause)
    }

    /// Makes an [`ErrorKind::Unavailable`] error.
    pub fn unavailable(cause: impl Into<BoxError>) -> Self {
        Self::new(ErrorKind::Unavailable, cause)
    }

    /// Makes an [`ErrorKind::Setup`] error.
    pub fn setup(cause: impl Into<BoxError>) -> Self {
        Self::new(ErrorKind::Setup, cause)
    }

    /// Makes an [`ErrorKind::Permanent`] error.
    pub fn permanent(cause: impl Into<BoxError>) -> Self {
        Self::new(ErrorKind::Permanent, cause)
    }

    /// What the failure means for the work that met it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The server's SQLSTATE, if a database raised this error.
    pub fn sql_state(&self) -> Option<String> {
        let error = self.cause.downcast_ref::<sqlx::Error>()?;
        Some(error.as_database_error()?.code()?.into_owned())
    }
}

impl fmt::Display for ResourceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cause.downcast_ref::<sqlx::Error>() {
            // sqlx appends a line of the server's C source, which reads as a line of the SQL.
            Some(sqlx::Error::Database(error)) => f.write_str(error.message()),
            _ => self.cause.fmt(f),
        }
    }
}

impl StdError for ResourceError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.cause)
    }
}

impl From<sqlx::Error> for ResourceError {
    fn from(error: sqlx::Error) -> Self {
        Self::new(ErrorKind::of_sqlx(&error), error)
    }
}

/// Why a call into Handfast failed. Each message includes its causes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The transaction rolled back: none of its work took effect.
    #[error("transaction {id} rolled back: {cause}")]
    RolledBack {
        /// The transaction.
        id: TransactionId,
        /// What made it roll back. An error from your own code is here unchanged.
        #[source]
        cause: BoxError,
    },
    /// The transaction committed everywhere or nowhere, but this process cannot yet tell which.
    #[error("the outcome of transaction {id} is unknown: {cause}")]
    Unknown {
        /// The id to look up.
        id: TransactionId,
        /// What hides the outcome.
        #[source]
        cause: ResourceError,
    },
    /// A database or a broker failed.
    #[error("resource {name}: {cause}")]
    Resource {
        /// The resource's name.
        name: String,
        /// The failure.
        #[source]
        cause: ResourceError,
    },
    /// The decision log failed.
    #[error("decision log: {0}")]
    Log(#[source] ResourceError),
    /// The transaction ran past its timeout.
    #[error("the transaction timed out after {0:?}")]
    TimedOut(Duration),
    /// The transaction was marked rollback-only.
    #[error("the transaction was marked rollback-only")]
    RollbackOnly,
    /// The coordinator has been told to shut down.
    #[error("the coordinator is shutting down")]
    ShuttingDown,
    /// An argument is malformed or past a limit.
    #[error("{0}")]
    Invalid(String),
    /// The coordinator or a resource is configured wrongly.
    #[error("{0}")]
    Config(String),
}

impl Error {
    /// Names the resource that `cause` came from.
    pub fn resource(name: &str, cause: ResourceError) -> Self {
        Self::Resource {
            name: name.to_owned(),
            cause,
        }
    }

    /// What the failure means for the work that met it.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::RolledBack { cause, .. } => ErrorKind::of(cause.as_ref()),
            Self::Unknown { .. } => ErrorKind::Unknown,
            Self::Resource { cause, .. } | Self::Log(cause) => cause.kind(),
            Self::TimedOut(_) => ErrorKind::Transient,
            Self::ShuttingDown => ErrorKind::Unavailable,
            Self::RollbackOnly | Self::Invalid(_) => ErrorKind::Permanent,
            Self::Config(_) => ErrorKind::Setup,
        }
    }

    /// Finds an error of your own type, or of any other, along the source chain.
    pub fn find<E: StdError + 'static>(&self) -> Option<&E> {
        iter::successors(Some(self as &dyn StdError), |&error| error.source())
            .find_map(|error| error.downcast_ref())
    }
}
