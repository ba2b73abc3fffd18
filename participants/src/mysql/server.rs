//! Work on the server outside any branch, on connections that the application cannot be holding.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use handfast_coordinator::participant::{Finish, Scan};
use handfast_coordinator::{ErrorKind, ResourceError, Xid};
use parking_lot::Mutex;
use sqlx::{ConnectOptions, MySqlConnection, MySqlPool, Row};

use super::xa::{self, Verb};

const IDLE_CONNECTIONS: usize = 2;

const READ_IDENTITY: &str = "SELECT id FROM handfast_identity";
const NO_SUCH_TABLE: u16 = 1146;
/// No right to the database or the table, no database chosen, or a read-only server.
const NO_TABLE_ALLOWED: [u16; 5] = [1044, 1046, 1142, 1290, 1836];

/// What a branch must know of its server before it prepares.
pub(super) struct Profile {
    pub(super) identity: String,
    pub(super) is_mariadb: bool,
    /// Why a prepared branch would not be safe here.
    objection: Option<String>,
}

pub(super) struct Server {
    /// Only its options are used.
    pool: MySqlPool,
    idle: Mutex<Vec<MySqlConnection>>,
    /// As of the last scan, which recovery repeats all the time.
    profile: Mutex<Option<Arc<Profile>>>,
}

impl Server {
    pub(super) fn new(pool: MySqlPool) -> Self {
        Self {
            pool,
            idle: Mutex::default(),
            profile: Mutex::default(),
        }
    }

    pub(super) async fn scan(&self) -> Result<Scan, ResourceError> {
        Ok(self.survey().await?.0)
    }

    /// Where no identity is stored yet, the instance's stands in.
    pub(super) async fn scan_without_writing(&self) -> Result<Scan, ResourceError> {
        self.with_connection(|connection| {
            Box::pin(async move {
                let prepared = xa::recover(connection).await?;
                let stored = sqlx::query_scalar(READ_IDENTITY).fetch_one(&mut *connection);
                let server = match stored.await {
                    Err(error) if is_absent(&error) => instance_identity(connection).await?,
                    stored => stored?,
                };
                Ok(Scan { server, prepared })
            })
        })
        .await
    }

    /// Fails unless a branch that is prepared here can be recovered.
    pub(super) async fn profile_for_prepare(&self) -> Result<Arc<Profile>, ResourceError> {
        let known = self.profile.lock().clone();
        let profile = match known {
            Some(profile) if profile.objection.is_none() => profile,
            _ => self.survey().await?.1,
        };
        match &profile.objection {
            Some(objection) => Err(ResourceError::setup(objection.as_str())),
            None => Ok(profile),
        }
    }

    pub(super) async fn finish(&self, verb: Verb, xid: &Xid) -> Result<Finish, ResourceError> {
        self.with_connection(|connection| {
            let xid = xid.clone();
            Box::pin(async move { xa::finish(connection, verb, &xid).await })
        })
        .await
    }

    /// Ends the session that runs an unprepared branch, if there is one.
    pub(super) async fn kill_session(&self, xid: &Xid) -> Result<(), ResourceError> {
        self.with_connection(|connection| {
            let find = format!("SELECT IS_USED_LOCK({})", xa::lock_name(xid));
            Box::pin(async move {
                for row in xa::run(connection, find).await? {
                    if let Some(session) = row.try_get_unchecked::<Option<u64>, _>(0)? {
                        xa::run(connection, format!("KILL {session}")).await?;
                    }
                }
                Ok(())
            })
        })
        .await
    }

    async fn survey(&self) -> Result<(Scan, Arc<Profile>), ResourceError> {
        let survey = self.with_connection(|connection| {
            Box::pin(async move {
                let prepared = xa::recover(connection).await?;
                let profile = inspect(connection).await?;
                let server = profile.identity.clone();
                Ok((Scan { server, prepared }, Arc::new(profile)))
            })
        });
        let survey = survey.await;
        *self.profile.lock() = survey.as_ref().ok().map(|(_, profile)| profile.clone());
        survey
    }

    /// Runs `work`, which must be safe to repeat: an idle connection may have been cut, and then a
    /// new one takes over. A connection is kept only after a success, so cancellation closes it.
    pub(super) async fn with_connection<T>(
        &self,
        work: impl Fn(&mut MySqlConnection) -> BoxFuture<'_, Result<T, ResourceError>>,
    ) -> Result<T, ResourceError> {
        let mut idle = self.idle.lock().pop();
        loop {
            let was_idle = idle.is_some();
            let mut connection = match idle.take() {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            match work(&mut connection).await {
                Err(error) if was_idle && error.kind() == ErrorKind::Unavailable => {}
                Err(error) => return Err(error),
                Ok(value) => {
                    let mut idle = self.idle.lock();
                    idle.push(connection);
                    idle.truncate(IDLE_CONNECTIONS);
                    return Ok(value);
                }
            }
        }
    }

    async fn connect(&self) -> sqlx::Result<MySqlConnection> {
        let mut connection = self.pool.connect_options().connect().await?;
        // Without it, neither server lets a session finish a branch that it did not start.
        xa::run(&mut connection, "SET autocommit = 1").await?;
        Ok(connection)
    }
}

async fn inspect(connection: &mut MySqlConnection) -> sqlx::Result<Profile> {
    let settings = "SELECT VERSION(), CAST(@@innodb_flush_log_at_trx_commit AS SIGNED),
                           CAST(1 /*!80029 AND @@global.xa_detach_on_prepare */ AS SIGNED)";
    let (version, flush, detaches): (String, i64, bool) =
        sqlx::query_as(settings).fetch_one(&mut *connection).await?;
    Ok(Profile {
        identity: identity(connection).await?,
        is_mariadb: is_mariadb(&version),
        objection: objection(&version, flush, detaches),
    })
}

fn is_mariadb(version: &str) -> bool {
    version.contains("MariaDB")
}

pub(super) fn objection(version: &str, flush_log_at_commit: i64, detaches: bool) -> Option<String> {
    let numbers = version
        .split(['.', '-'])
        .map_while(|part| part.parse::<u32>().ok());
    let oldest: [u32; 3] = if is_mariadb(version) {
        [10, 5, 2]
    } else {
        [8, 0, 30]
    };
    if numbers.lt(oldest) {
        Some(format!(
            "version {version} can lose a prepared branch; \
             two-phase commit needs MySQL 8.0.30 or MariaDB 10.5.2, or later"
        ))
    } else if matches!(flush_log_at_commit, 0 | 2) {
        Some(format!(
            "with innodb_flush_log_at_trx_commit = {flush_log_at_commit}, a crash can lose a \
             prepared branch; set it to 1"
        ))
    } else if !detaches {
        Some(
            "with xa_detach_on_prepare = OFF, nobody could finish the branches of a frozen \
             process; set it to ON"
                .into(),
        )
    } else {
        None
    }
}

/// Neither server has an id that follows its data through a failover, so one is kept in a table.
/// Where the account may not, the instance's own id stands in. That errs on the safe side: after a
/// move, recovery takes no branch's absence for its end.
async fn identity(connection: &mut MySqlConnection) -> sqlx::Result<String> {
    match stored_identity(connection).await {
        Err(error) if xa::number(&error).is_some_and(|code| NO_TABLE_ALLOWED.contains(&code)) => {
            instance_identity(connection).await
        }
        stored => stored,
    }
}

fn is_absent(error: &sqlx::Error) -> bool {
    matches!(error, sqlx::Error::RowNotFound)
        || xa::number(error)
            .is_some_and(|code| code == NO_SUCH_TABLE || NO_TABLE_ALLOWED.contains(&code))
}

async fn instance_identity(connection: &mut MySqlConnection) -> sqlx::Result<String> {
    let instance =
        "SELECT /*!80000 @@server_uuid */ /*M! CONCAT(@@hostname, ':', @@port, @@datadir) */";
    sqlx::query_scalar(instance).fetch_one(connection).await
}

async fn stored_identity(connection: &mut MySqlConnection) -> sqlx::Result<String> {
    let read = || sqlx::query_scalar(READ_IDENTITY);
    match read().fetch_one(&mut *connection).await {
        Err(sqlx::Error::RowNotFound) => {}
        Err(error) if xa::number(&error) == Some(NO_SUCH_TABLE) => {
            let create = "CREATE TABLE IF NOT EXISTS handfast_identity \
                (singleton TINYINT PRIMARY KEY, id VARCHAR(36) NOT NULL) ENGINE = InnoDB";
            xa::run(connection, create).await?;
        }
        stored => return stored,
    }
    sqlx::query("INSERT IGNORE INTO handfast_identity VALUES (1, ?)")
        .bind(uuid::Uuid::new_v4().to_string())
        .execute(&mut *connection)
        .await?;
    read().fetch_one(connection).await
}

#[cfg(test)]
mod tests {
    use super::objection;

    #[test]
    fn branches_must_detach() {
        assert!(
            objection("9.6.0", 1, false)
                .unwrap()
                .contains("xa_detach_on_prepare")
        );
    }

    #[test]
    fn versions_that_can_lose_a_prepared_branch_are_refused() {
        for version in ["5.7.44-log", "8.0.29", "10.4.34-MariaDB"] {
            assert!(objection(version, 1, true).is_some(), "{version}");
        }
        for version in ["8.0.30", "8.0.36-28", "9.6.0", "10.11.19-MariaDB-0+deb12u1"] {
            assert_eq!(objection(version, 1, true), None);
        }
    }
}
