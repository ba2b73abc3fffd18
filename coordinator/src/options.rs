//! The settings of one transaction.

use std::time::Duration;

use crate::Error;

/// The longest timeout, lease or retention time: Postgres's timeouts end at 24.8 days.
pub(crate) const MAX_DURATION: Duration = Duration::from_secs(24 * 24 * 3600);

/// A SQL isolation level. It applies on each database; it does not span them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// `READ COMMITTED`.
    ReadCommitted,
    /// `REPEATABLE READ`.
    RepeatableRead,
    /// `SERIALIZABLE`.
    Serializable,
}

impl Isolation {
    /// The level's name in SQL.
    pub fn as_sql(self) -> &'static str {
        match self {
            Self::ReadCommitted => "read committed",
            Self::RepeatableRead => "repeatable read",
            Self::Serializable => "serializable",
        }
    }
}

/// The settings of a transaction. What is unset comes from the coordinator or the database.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(crate) timeout: Option<Duration>,
    pub(crate) isolation: Option<Isolation>,
    pub(crate) max_attempts: Option<u32>,
}

impl Options {
    /// How long the transaction may run before it is rolled back, from 1 ms to 24 days.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The isolation level of its SQL branches.
    pub fn isolation(mut self, isolation: Isolation) -> Self {
        self.isolation = Some(isolation);
        self
    }

    /// How often [`Coordinator::run_with`](crate::Coordinator::run_with) runs the work at most.
    /// The default is 10, and it always runs once.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.max_attempts = Some(attempts);
        self
    }
}

pub(crate) fn check_duration(
    what: &str,
    duration: Duration,
    least: Duration,
) -> Result<Duration, Error> {
    if (least..=MAX_DURATION).contains(&duration) {
        Ok(duration)
    } else {
        Err(Error::Config(format!(
            "the {what} must be between {least:?} and 24 days, not {duration:?}"
        )))
    }
}

pub(crate) fn check_timeout(timeout: Duration) -> Result<Duration, Error> {
    check_duration("transaction timeout", timeout, Duration::from_millis(1))
}
