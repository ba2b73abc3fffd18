//! Connections for Handfast's own statements.

use std::fmt;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sqlx::postgres::{PgConnectOptions, PgRow};
use sqlx::{AssertSqlSafe, ConnectOptions, Executor, PgConnection, SqlSafeStr, SqlStr};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::limits::within;
use crate::{ErrorKind, ResourceError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection that has been idle for longer is pinged, since not every statement can be repeated.
const TRUSTED_IDLE_TIME: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(2);
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);

/// A few connections, opened on demand.
///
/// sqlx's pool does not fit here. It pings on every release, and after a cancelled query it
/// waits for the reply without a timeout, so a black hole would use up the connections that
/// recovery needs. This one closes any connection that was not handed back in good order.
pub struct Connections {
    options: PgConnectOptions,
    idle: Mutex<Vec<(PgConnection, Instant)>>,
    permits: Semaphore,
}

impl Connections {
    /// Opens at most `limit` connections at a time.
    pub fn new(options: &PgConnectOptions, limit: usize) -> Self {
        Self {
            options: options
                .clone()
                .extra_float_digits(None)
                .disable_statement_logging(),
            idle: Mutex::default(),
            permits: Semaphore::new(limit),
        }
    }

    /// Where the connections go.
    pub fn options(&self) -> &PgConnectOptions {
        &self.options
    }

    /// Takes an idle connection or opens one.
    pub async fn acquire(&self) -> Result<Connection<'_>, ResourceError> {
        let permit = self
            .permits
            .acquire()
            .await
            .map_err(ResourceError::unavailable)?;
        let idle = self.take_idle().await;
        let is_reused = idle.is_some();
        let raw = match idle {
            Some(raw) => raw,
            None => within(CONNECT_TIMEOUT, async { Ok(self.options.connect().await?) }).await?,
        };
        Ok(Connection {
            raw,
            is_reused,
            slot: Slot {
                owner: self,
                is_healthy: false,
                _permit: permit,
            },
        })
    }

    async fn take_idle(&self) -> Option<PgConnection> {
        let (mut raw, since) = self.idle.lock().pop()?;
        if since.elapsed() > TRUSTED_IDLE_TIME
            && within(PING_TIMEOUT, async {
                Ok(sqlx::Connection::ping(&mut raw).await?)
            })
            .await
            .is_err()
        {
            self.idle.lock().clear();
            return None;
        }
        Some(raw)
    }

    /// Runs statements that are safe to repeat and leave no transaction open, and returns the
    /// rows of them all. It gives up after ten seconds.
    pub async fn query(&self, sql: String) -> Result<Vec<PgRow>, ResourceError> {
        let sql = AssertSqlSafe(std::sync::Arc::<str>::from(sql)).into_sql_str();
        within(QUERY_TIMEOUT, async {
            loop {
                let mut connection = self.acquire().await?;
                match connection.run(sql.clone()).await {
                    // The server may have closed the connection while it was idle.
                    Err(error) if error.kind() == ErrorKind::Unavailable => {
                        if !connection.is_reused {
                            return Err(error);
                        }
                    }
                    answer => {
                        connection.release();
                        return answer;
                    }
                }
            }
        })
        .await
    }

    /// Closes the idle connections.
    pub async fn close_idle(&self) {
        let idle = std::mem::take(&mut *self.idle.lock());
        for (connection, _) in idle {
            // The connection is going either way; this only spares the server's log a line.
            let _ = sqlx::Connection::close(connection).await;
        }
    }
}

impl fmt::Debug for Connections {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The options hold the password.
        f.debug_struct("Connections").finish_non_exhaustive()
    }
}

/// One of the [`Connections`]. Dropping it without [`release`](Self::release) closes it, along
/// with the idle ones, which have probably met the same fate.
pub struct Connection<'a> {
    raw: PgConnection,
    is_reused: bool,
    slot: Slot<'a>,
}

struct Slot<'a> {
    owner: &'a Connections,
    is_healthy: bool,
    _permit: SemaphorePermit<'a>,
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        if !self.is_healthy {
            self.owner.idle.lock().clear();
        }
    }
}

impl Connection<'_> {
    /// Runs statements once, with no time limit, and returns the rows of them all.
    pub async fn query(&mut self, sql: String) -> Result<Vec<PgRow>, ResourceError> {
        self.run(AssertSqlSafe(sql).into_sql_str()).await
    }

    async fn run(&mut self, sql: SqlStr) -> Result<Vec<PgRow>, ResourceError> {
        Ok(self.raw.fetch_all(sqlx::raw_sql(sql)).await?)
    }

    /// The sqlx connection.
    pub fn raw(&mut self) -> &mut PgConnection {
        &mut self.raw
    }

    /// Hands the connection back for reuse. It must have no transaction open.
    pub fn release(mut self) {
        self.slot.is_healthy = true;
        self.slot.owner.idle.lock().push((self.raw, Instant::now()));
    }
}
