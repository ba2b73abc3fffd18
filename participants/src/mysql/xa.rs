//! The XA statements, and what their answers mean.

use handfast_coordinator::participant::{Finish, Prepared, PreparedId};
use handfast_coordinator::{ResourceError, Xid};
use sqlx::mysql::{MySqlDatabaseError, MySqlRow};
use sqlx::{AssertSqlSafe, Executor, MySqlConnection, Row};

const ACCESS_DENIED: u16 = 1227;
const XAER_NOTA: u16 = 1397;
const XAER_RMERR: u16 = 1401;
const XA_RBROLLBACK: u16 = 1402;

#[derive(Clone, Copy, Debug)]
pub(super) enum Verb {
    Commit,
    Rollback,
}

/// The xid as XA statements take it. In hex, no byte of it can be read as SQL.
pub(super) fn literal(xid: &Xid) -> String {
    let (global_id, qualifier) = (hex::encode(xid.global_id()), hex::encode(xid.qualifier()));
    format!("X'{global_id}',X'{qualifier}',{}", xid.format_id())
}

/// The name of the lock by which other connections find the session that runs a branch. A
/// connection id would not do: after a restart it is someone else's.
pub(super) fn lock_name(xid: &Xid) -> String {
    format!("SHA2(CONCAT({}), 256)", literal(xid))
}

/// Runs statements in one round trip, as text: MySQL refuses XA as a prepared statement.
pub(super) async fn run(
    connection: &mut MySqlConnection,
    sql: impl Into<String>,
) -> sqlx::Result<Vec<MySqlRow>> {
    let statements = sqlx::raw_sql(AssertSqlSafe(sql.into()));
    connection.fetch_all(statements).await
}

/// The server's error number, if it was the server that refused.
pub(super) fn number(error: &sqlx::Error) -> Option<u16> {
    let error = error.as_database_error()?;
    Some(error.try_downcast_ref::<MySqlDatabaseError>()?.number())
}

/// Commits or rolls back a prepared branch.
pub(super) async fn finish(
    connection: &mut MySqlConnection,
    verb: Verb,
    xid: &Xid,
) -> Result<Finish, ResourceError> {
    let statement = match verb {
        Verb::Commit => format!("XA COMMIT {}", literal(xid)),
        Verb::Rollback => format!("XA ROLLBACK {}", literal(xid)),
    };
    let Err(error) = run(connection, statement).await else {
        return Ok(Finish::Done);
    };
    match number(&error) {
        // MariaDB's answer for a prepared branch that changed nothing.
        Some(XA_RBROLLBACK) => Ok(Finish::Done),
        Some(XAER_NOTA) => {
            let id = PreparedId::Xid(xid.clone());
            if recover(connection)
                .await?
                .iter()
                .any(|branch| branch.id == id)
            {
                return Err(ResourceError::unavailable(
                    "the branch is prepared, but another connection still holds it",
                ));
            }
            Ok(Finish::UnknownXid)
        }
        _ => Err(error.into()),
    }
}

/// Lists the prepared branches of the whole server.
pub(super) async fn recover(
    connection: &mut MySqlConnection,
) -> Result<Vec<Prepared>, ResourceError> {
    match run(connection, "XA RECOVER").await {
        Ok(rows) => Ok(rows.iter().map(listed).collect::<sqlx::Result<_>>()?),
        Err(error) if matches!(number(&error), Some(XAER_RMERR | ACCESS_DENIED)) => {
            Err(missing_grant(connection).await?)
        }
        Err(error) => Err(error.into()),
    }
}

fn listed(row: &MySqlRow) -> sqlx::Result<Prepared> {
    let format_id: i64 = row.try_get_unchecked(0)?;
    let global_id_bytes: u8 = row.try_get_unchecked(1)?;
    let data: &[u8] = row.try_get_unchecked(3)?;
    let xid = || {
        let (global_id, qualifier) = data.split_at_checked(global_id_bytes.into())?;
        Xid::new(format_id.try_into().ok()?, global_id, qualifier)
    };
    // MySQL takes format ids that are wider than XA's.
    let plain = || PreparedId::Plain(format!("{format_id}:{}", data.escape_ascii()));
    Ok(Prepared {
        id: xid().map_or_else(plain, PreparedId::Xid),
        age: None,
    })
}

async fn missing_grant(connection: &mut MySqlConnection) -> sqlx::Result<ResourceError> {
    let account: String = sqlx::query_scalar("SELECT CURRENT_USER()")
        .fetch_one(connection)
        .await?;
    let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
    Ok(ResourceError::setup(format!(
        "this account may not list prepared branches, so it could not recover them; \
         run: GRANT XA_RECOVER_ADMIN ON *.* TO '{user}'@'{host}'"
    )))
}
