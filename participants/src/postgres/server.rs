//! The connections to one Postgres resource, and what is known about its server.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use handfast_coordinator::ResourceError;
use handfast_coordinator::participant::LogChallenge;
use handfast_coordinator::postgres::Connections;
use parking_lot::Mutex;
use sqlx::postgres::PgRow;
use sqlx::{PgPool, Row};
use tokio::sync::OnceCell;

const RECOVERY_CONNECTIONS: usize = 5;
const COMMIT_CONNECTIONS: usize = 8;

/// The time at which the server started, as an expression.
const STARTED_AT: &str = "(extract(epoch from pg_postmaster_start_time()) * 1000)::bigint";
/// An expression that changes with every crash, since crash recovery resets the statistics.
pub(super) const CRASH_MARK: &str =
    "extract(epoch from pg_stat_get_bgwriter_stat_reset_time())::text";

pub(super) struct Server {
    pub(super) name: String,
    /// For branches that run users' SQL.
    pub(super) pool: PgPool,
    /// For phase two, and for branches that hold only messages. Nothing here waits on a user's lock.
    pub(super) commits: Connections,
    pub(super) recovery: Connections,
    /// Whether the latest branch that was asked to prepare had written.
    pub(super) tends_to_write: AtomicBool,
    profile: Mutex<Option<Arc<Profile>>>,
    has_own_sessions: OnceCell<bool>,
    challenges: Mutex<Challenges>,
    challenge_turn: tokio::sync::Mutex<()>,
}

/// The answers to [`LogChallenge`]s, which hold until the server restarts or is replaced.
#[derive(Default)]
struct Challenges {
    started_at: i64,
    answers: HashMap<i64, bool>,
}

/// What the latest scan learned about the server.
pub(super) struct Profile {
    /// The system identifier and the database's oid.
    pub(super) identity: String,
    pub(super) can_prepare: bool,
    pub(super) crash_mark: Option<String>,
    /// The role's own statement timeout in milliseconds, or 0. A branch never raises it.
    pub(super) statement_timeout: i64,
    started_at: i64,
}

impl Server {
    pub(super) fn new(name: &str, pool: PgPool) -> Self {
        let options = pool.connect_options();
        Self {
            name: name.to_owned(),
            commits: Connections::new(&options, COMMIT_CONNECTIONS),
            recovery: Connections::new(&options, RECOVERY_CONNECTIONS),
            pool,
            tends_to_write: AtomicBool::new(false),
            profile: Mutex::default(),
            has_own_sessions: OnceCell::new(),
            challenges: Mutex::default(),
            challenge_turn: tokio::sync::Mutex::default(),
        }
    }

    pub(super) async fn profile(&self) -> Result<Arc<Profile>, ResourceError> {
        let known = self.profile.lock().clone();
        match known {
            Some(profile) => Ok(profile),
            None => Ok(Box::pin(self.refresh("")).await?.0),
        }
    }

    pub(super) fn forget_profile(&self) {
        *self.profile.lock() = None;
    }

    /// Reads the profile again and runs `also` in the same round trip, so on the same server.
    pub(super) async fn refresh(
        &self,
        also: &str,
    ) -> Result<(Arc<Profile>, Vec<PgRow>), ResourceError> {
        let sql = format!(
            "select system_identifier || '/' || (select oid from pg_database where datname = current_database()),
                 current_setting('max_prepared_transactions') <> '0', {CRASH_MARK},
                 (extract(epoch from current_setting('statement_timeout')::interval) * 1000)::bigint,
                 {STARTED_AT}, pg_is_in_recovery(), current_setting('server_version_num')::int
             from pg_control_system(); {also}"
        );
        // After a failure, the next branch should meet the cause and not the pool's timeout.
        let mut rows = self
            .recovery
            .query(sql)
            .await
            .inspect_err(|_| self.forget_profile())?;
        let row = rows.first().ok_or(sqlx::Error::RowNotFound)?;
        // A standby has its primary's identity but lists none of its prepared branches.
        if row.try_get(5)? {
            return Err(ResourceError::unavailable(
                "the server is a standby; transactions need the primary",
            ));
        }
        if row.try_get::<i32, _>(6)? < 130_000 {
            return Err(ResourceError::setup("Handfast needs Postgres 13 or later"));
        }
        let profile = Arc::new(Profile {
            identity: row.try_get(0)?,
            can_prepare: row.try_get(1)?,
            crash_mark: row.try_get(2)?,
            statement_timeout: row.try_get(3)?,
            started_at: row.try_get(4)?,
        });
        *self.profile.lock() = Some(profile.clone());
        Ok((profile, rows.split_off(1)))
    }

    /// Whether a session's `default_transaction_read_only` stays with that session. Behind a
    /// pooler that does not track it, it would pass to other clients. Such a pooler also refuses
    /// or drops it as a start-up option, which can be tried without harm.
    pub(super) async fn has_own_sessions(&self) -> Result<bool, ResourceError> {
        let probe = async || {
            let options = self
                .recovery
                .options()
                .clone()
                .options([("default_transaction_read_only", "on")]);
            let connections = Connections::new(&options, 1);
            let answer = match connections
                .query("show default_transaction_read_only".into())
                .await
            {
                Ok(rows) => rows
                    .first()
                    .is_some_and(|row| row.try_get::<&str, _>(0).is_ok_and(|value| value == "on")),
                Err(error) if error.to_string().contains("unsupported startup parameter") => false,
                Err(error) => return Err(error),
            };
            connections.close_idle().await;
            Ok(answer)
        };
        self.has_own_sessions.get_or_try_init(probe).await.copied()
    }

    pub(super) async fn is_in_log(&self, log: &dyn LogChallenge) -> Result<bool, ResourceError> {
        let started_at = self.profile().await?.started_at;
        match self.remembered_answer(log, started_at) {
            Some(answer) => Ok(answer),
            // Boxed, or each commit would allocate and copy this large future.
            None => Box::pin(self.meet_challenge(log, started_at)).await,
        }
    }

    fn remembered_answer(&self, log: &dyn LogChallenge, started_at: i64) -> Option<bool> {
        let challenges = self.challenges.lock();
        let answer = challenges.answers.get(&log.asker()).copied();
        answer.filter(|_| challenges.started_at == started_at)
    }

    async fn meet_challenge(
        &self,
        log: &dyn LogChallenge,
        started_at: i64,
    ) -> Result<bool, ResourceError> {
        let _turn = self.challenge_turn.lock().await;
        if let Some(answer) = self.remembered_answer(log, started_at) {
            return Ok(answer);
        }
        let mut connection = self.recovery.acquire().await?;
        let answer = log.is_met_by(connection.raw()).await?;
        connection.release();
        let mut challenges = self.challenges.lock();
        if challenges.started_at != started_at {
            *challenges = Challenges {
                started_at,
                answers: HashMap::new(),
            };
        }
        challenges.answers.insert(log.asker(), answer);
        Ok(answer)
    }

    /// When the server that met the latest challenge had started.
    pub(super) fn challenged_start(&self) -> i64 {
        self.challenges.lock().started_at
    }
}
