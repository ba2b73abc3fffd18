//! The doctor's checks on a MySQL or MariaDB resource.

use handfast_coordinator::ResourceError;
use handfast_coordinator::admin::Finding;
use sqlx::MySqlConnection;

use super::server::objection;

/// The right to list prepared branches is not checked here: the scan fails without it.
pub(super) async fn diagnose(
    connection: &mut MySqlConnection,
) -> Result<Vec<Finding>, ResourceError> {
    let settings = "SELECT VERSION(), CAST(@@innodb_flush_log_at_trx_commit AS SIGNED),
        CAST(@@log_bin AS SIGNED), CAST(@@sync_binlog AS SIGNED), CAST(@@read_only + 0 AS SIGNED),
        CAST(1 /*!80029 AND @@global.xa_detach_on_prepare */ AS SIGNED)";
    let (version, flush, has_binlog, sync_binlog, is_read_only, detaches): (
        String,
        i64,
        i64,
        i64,
        i64,
        i64,
    ) = sqlx::query_as(settings).fetch_one(&mut *connection).await?;
    let mut findings = vec![
        match objection(&version, 1, true) {
            Some(objection) => Finding::failure(objection, "upgrade the server"),
            None => Finding::ok(format!("version {version}")),
        },
        if matches!(flush, 0 | 2) {
            Finding::failure(
                format!(
                    "innodb_flush_log_at_trx_commit = {flush}: a crash can lose a prepared branch"
                ),
                "SET GLOBAL innodb_flush_log_at_trx_commit = 1; and the same in my.cnf",
            )
        } else {
            Finding::ok("InnoDB flushes at each commit")
        },
    ];
    if has_binlog != 0 && sync_binlog != 1 {
        findings.push(Finding::failure(
            format!("sync_binlog = {sync_binlog}: a crash can split the binary log from the data"),
            "SET GLOBAL sync_binlog = 1; and the same in my.cnf",
        ));
    }
    if detaches == 0 {
        findings.push(Finding::failure(
            "xa_detach_on_prepare is off: nobody could finish the branches of a frozen process",
            "SET PERSIST xa_detach_on_prepare = ON;",
        ));
    }
    if is_read_only != 0 {
        findings.push(Finding::failure(
            "the server is read-only",
            "point the URL at the primary",
        ));
    }
    let unsafe_tables = "SELECT CAST(t.table_name AS CHAR) FROM information_schema.tables t
        JOIN information_schema.engines e ON e.engine = t.engine
        WHERE t.table_schema = DATABASE() AND e.xa <> 'YES' ORDER BY 1 LIMIT 20";
    for table in sqlx::query_scalar::<_, String>(unsafe_tables)
        .fetch_all(connection)
        .await?
    {
        findings.push(Finding::warning(
            format!("table {table} is not transactional: a rollback does not undo writes to it"),
            format!(
                "ALTER TABLE `{}` ENGINE = InnoDB;",
                table.replace('`', "``")
            ),
        ));
    }
    Ok(findings)
}
