//! A pooled connection with a branch's transaction open on it.
//!
//! While the link lives, the session's default is read-only and only the branch's own `BEGIN` is
//! read-write. So if user code ends that transaction, its later writes fail instead of
//! autocommitting. This is the fence.

use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use handfast_coordinator::participant::{BranchContext, within};
use handfast_coordinator::postgres::literal;
use handfast_coordinator::{ErrorKind, ResourceError};
use sqlx::pool::PoolConnection;
use sqlx::postgres::PgTransactionManager;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, PgPool, SqlSafeStr};
use sqlx_core::transaction::TransactionManager;

use super::server::{Profile, Server};

/// How long a busy worker keeps its connection before others get a turn at the pool.
const LONGEST_HOLD: Duration = Duration::from_millis(100);
/// The same while the pool has one to spare, so that it can still retire old connections.
const LONGEST_UNCONTESTED_HOLD: Duration = Duration::from_secs(2);
/// A rollback takes longer only if an abandoned query is still running.
const ROLLBACK_TIMEOUT: Duration = Duration::from_secs(1);

const RAISE_FENCE: &str = "begin; set default_transaction_read_only = on; commit;";
const LOWER_FENCE: &str = "reset default_transaction_read_only";

/// Dropping a link closes its connection, which rolls back whatever is open.
pub(super) struct Link {
    connection: Closing,
    /// The statements that open a branch's transaction.
    begin: String,
    /// What the backend's `application_name` starts with.
    pub(super) tag: String,
    is_fenced: bool,
    acquired_at: Instant,
    /// What came of a statement that was left running. It fails every later use.
    pub(super) failure: Option<ResourceError>,
}

/// A pooled connection that is closed on drop, unless it is taken out first.
struct Closing(Option<PoolConnection<sqlx::Postgres>>);

impl Drop for Closing {
    fn drop(&mut self) {
        drop(self.0.take().map(PoolConnection::detach));
    }
}

impl Link {
    pub(super) async fn open(
        server: &Server,
        profile: &Profile,
        context: &BranchContext,
    ) -> Result<Self, ResourceError> {
        if let Some(link) = context
            .keep
            .as_ref()
            .and_then(|keep| keep.take::<Kept>()?.0.take())
        {
            return Ok(link);
        }
        // Boxed, or each `enlist` would allocate and copy this large future.
        Box::pin(Self::acquire(server, profile, context)).await
    }

    async fn acquire(
        server: &Server,
        profile: &Profile,
        context: &BranchContext,
    ) -> Result<Self, ResourceError> {
        let is_fenced = server.has_own_sessions().await?;
        let tag = format!("handfast {:016x}", rand::random::<u64>());
        let begin = begin_statements(&tag, profile, context);
        let sql = format!("{}{begin}", if is_fenced { RAISE_FENCE } else { "" });
        // Each idle connection may turn out to be dead.
        let mut retries = server.pool.size();
        loop {
            let mut pooled = Closing(Some(server.pool.acquire().await?));
            // Through sqlx's own bookkeeping, so that a user's `begin()` makes a savepoint.
            let statement = AssertSqlSafe(sql.as_str()).into_sql_str();
            match PgTransactionManager::begin(pooled.get()?, Some(statement))
                .await
                .map_err(ResourceError::from)
            {
                Ok(()) => {
                    return Ok(Self {
                        connection: pooled,
                        begin,
                        tag,
                        is_fenced,
                        acquired_at: Instant::now(),
                        failure: None,
                    });
                }
                Err(error) if error.kind() == ErrorKind::Unavailable && retries > 0 => retries -= 1,
                Err(error) => return Err(error),
            }
        }
    }

    pub(super) fn connection(&mut self) -> Result<&mut PgConnection, ResourceError> {
        self.failure
            .clone()
            .map_or_else(|| self.connection.get(), Err)
    }

    /// Runs work for which nobody waits.
    pub(super) async fn run(
        &mut self,
        work: impl FnOnce(&mut PgConnection) -> BoxFuture<'_, Result<(), ResourceError>>,
    ) {
        self.failure = async { work(self.connection.get()?).await }.await.err();
    }

    pub(super) fn is_fenced(&self) -> bool {
        self.is_fenced
    }

    /// Whether the worker's next transaction should have this connection.
    pub(super) fn should_chain(&self, context: &BranchContext, pool: &PgPool) -> bool {
        let has_spare = pool.num_idle() > 0 || pool.size() < pool.options().get_max_connections();
        let longest = match has_spare && !pool.is_closed() {
            true => LONGEST_UNCONTESTED_HOLD,
            false => LONGEST_HOLD,
        };
        context.keep.as_ref().is_some_and(|keep| keep.is_wanted())
            && self.acquired_at.elapsed() < longest
    }

    /// What goes before and after the statement that ends the transaction. A new one is always
    /// begun: the worker's next, or an empty one for sqlx to roll back.
    pub(super) fn around_end(&self, is_chained: bool) -> (Option<&'static str>, &str) {
        if is_chained {
            (None, &self.begin)
        } else {
            (self.is_fenced.then_some(LOWER_FENCE), "begin")
        }
    }

    /// Passes the connection on, after the statements of [`Link::around_end`] have succeeded.
    pub(super) fn pass_on(self, is_chained: bool, context: &BranchContext) {
        match &context.keep {
            Some(keep) if is_chained => keep.put(Kept(Some(self))),
            _ => self.release(),
        }
    }

    fn release(mut self) {
        if let Some(mut connection) = self.connection.0.take() {
            // This only queues ROLLBACK. It goes out with the pool's ping, in the background.
            PgTransactionManager::start_rollback(&mut connection);
        }
    }

    /// Rolls back and returns the connection to the pool. On an error it is closed instead.
    pub(super) async fn roll_back(mut self) -> Result<(), ResourceError> {
        let sql = match self.is_fenced {
            true => format!("rollback; begin; {LOWER_FENCE}; commit; begin"),
            false => "rollback; begin".to_owned(),
        };
        let connection = self.connection.get()?;
        if PgTransactionManager::get_transaction_depth(connection) != 1 {
            return Err(ResourceError::permanent(
                "sqlx has lost track of the transaction",
            ));
        }
        within(ROLLBACK_TIMEOUT, async {
            Ok(connection
                .execute(sqlx::raw_sql(AssertSqlSafe(sql)))
                .await?)
        })
        .await?;
        self.release();
        Ok(())
    }
}

impl Closing {
    fn get(&mut self) -> Result<&mut PgConnection, ResourceError> {
        self.0
            .as_deref_mut()
            .ok_or_else(|| ResourceError::unavailable("the connection is closed"))
    }
}

/// Only `SET LOCAL` follows the `BEGIN`, so no snapshot is taken before the user's first query.
fn begin_statements(tag: &str, profile: &Profile, context: &BranchContext) -> String {
    let isolation = context
        .isolation
        .map(|level| format!("isolation level {},", level.as_sql()));
    // The server enforces these too, in case this process freezes.
    let idle = i64::try_from(context.timeout.as_millis()).unwrap_or(i64::MAX);
    let statement = if profile.statement_timeout > 0 {
        idle.min(profile.statement_timeout)
    } else {
        idle
    };
    format!(
        "begin {} read write; set local handfast.branch = 0; set local application_name = {}; \
         set local statement_timeout = {statement}; set local idle_in_transaction_session_timeout = {idle}",
        isolation.unwrap_or_default(),
        literal(
            &format!("{tag} {}", context.service)
                .chars()
                .take(63)
                .collect::<String>()
        ),
    )
}

/// Queues a rollback of the whole branch, so that the fence stops the next write.
pub(super) fn abandon(connection: &mut PgConnection) {
    while connection.is_in_transaction() {
        PgTransactionManager::start_rollback(connection);
    }
}

/// A link whose transaction was begun for a worker's next message.
struct Kept(Option<Link>);

impl Drop for Kept {
    fn drop(&mut self) {
        if let (Some(link), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(link.roll_back());
        }
    }
}
