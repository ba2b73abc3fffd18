//! The doctor's checks on any Postgres server, be it the log's or a resource's.

use sqlx::Row;

use super::{Connections, Schema, literal};
use crate::ResourceError;
use crate::admin::Finding;

/// Checks the version, that commits reach the disk, and that a failover would lose none.
pub async fn check_server(connections: &Connections) -> Result<Vec<Finding>, ResourceError> {
    // An ordinary role sees the standbys, but not their sync_state.
    let sql = "select current_setting('server_version_num')::int, pg_is_in_recovery(),
            current_setting('fsync')::bool, current_setting('full_page_writes')::bool,
            current_setting('synchronous_standby_names') <> '',
            count(*), count(*) filter (where sync_state is distinct from 'sync')
        from pg_stat_replication where pid not in (
            select active_pid from pg_replication_slots
            where slot_type = 'logical' and active_pid is not null)";
    let rows = connections.query(sql.into()).await?;
    let row = rows.first().ok_or(sqlx::Error::RowNotFound)?;
    let version = row.try_get::<i32, _>(0)? / 10_000;
    let mut findings = vec![if version < 13 {
        Finding::failure(
            format!("Postgres {version} is too old"),
            "upgrade to 13 or later",
        )
    } else if row.try_get(1)? {
        Finding::failure("the server is a standby", "point the URL at the primary")
    } else {
        Finding::ok(format!("Postgres {version}, a primary"))
    }];
    findings.push(if !row.try_get::<bool, _>(2)? {
        let message = "fsync is off: a power cut can lose decisions and prepared branches";
        Finding::failure(message, reconfigure("fsync", "on"))
    } else if !row.try_get::<bool, _>(3)? {
        let message = "full_page_writes is off: on most file systems a power cut can corrupt data";
        Finding::warning(message, reconfigure("full_page_writes", "on"))
    } else {
        Finding::ok("fsync is on")
    });
    let (has_synchronous, standbys, doubtful): (bool, i64, i64) =
        (row.try_get(4)?, row.try_get(5)?, row.try_get(6)?);
    findings.push(match (has_synchronous, standbys) {
        (false, 0) => Finding::ok("no standby is connected"),
        (false, _) => Finding::warning(
            "replication is asynchronous: a failover can lose decisions and prepared branches",
            reconfigure("synchronous_standby_names", "'*'"),
        ),
        (true, 0) => Finding::failure(
            "commits wait for a synchronous standby, and none is connected",
            format!(
                "start it, or: {}",
                reconfigure("synchronous_standby_names", "''")
            ),
        ),
        (true, 2..) if doubtful > 0 => Finding::warning(
            format!("{doubtful} of {standbys} standbys cannot be shown to hold every commit"),
            "fail over only to a standby whose sync_state in pg_stat_replication is 'sync'",
        ),
        (true, _) => Finding::ok("replication is synchronous"),
    });
    Ok(findings)
}

/// Checks that the role may use Handfast's tables. Finds nothing where there are none yet.
pub async fn check_grants(
    connections: &Connections,
    schema: &Schema,
) -> Result<Option<Finding>, ResourceError> {
    let sql = format!(
        "select current_user::text, bool_and(has_schema_privilege(n.oid, 'usage')
             and has_table_privilege(c.oid, wanted))
         from pg_class c join pg_namespace n on n.oid = c.relnamespace,
             unnest(array['select', 'insert', 'update', 'delete']) wanted
         where n.nspname = {} and c.relkind = 'r'",
        literal(schema.name())
    );
    let rows = connections.query(sql).await?;
    let row = rows.first().ok_or(sqlx::Error::RowNotFound)?;
    let role: &str = row.try_get(0)?;
    Ok(row.try_get::<Option<bool>, _>(1)?.map(|is_granted| {
        if is_granted {
            Finding::ok(format!("role {role} may use schema {schema}"))
        } else {
            let fix = schema.grants(role).trim_end().replace('\n', " ");
            Finding::failure(format!("role {role} lacks rights in schema {schema}"), fix)
        }
    }))
}

fn reconfigure(setting: &str, value: &str) -> String {
    format!("alter system set {setting} = {value}; select pg_reload_conf();")
}
