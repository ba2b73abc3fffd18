//! The doctor's checks on a Postgres resource.

use handfast_coordinator::ResourceError;
use handfast_coordinator::admin::Finding;
use handfast_coordinator::postgres::{Connections, Schema, check_grants, check_server, identifier};
use sqlx::Row;

pub(super) async fn diagnose(
    connections: &Connections,
    schema: &Schema,
) -> Result<Vec<Finding>, ResourceError> {
    let mut findings = check_server(connections).await?;
    let sql = "select current_setting('max_prepared_transactions')::bigint,
            current_setting('max_connections')::bigint, (select count(*) from pg_prepared_xacts),
            array(select distinct owner::text from pg_prepared_xacts
                where database = current_database() and gid like 'handfast:%' and owner <> current_user
                    and not current_setting('is_superuser')::bool)";
    let rows = connections.query(sql.into()).await?;
    let row = rows.first().ok_or(sqlx::Error::RowNotFound)?;
    findings.push(check_slots(
        row.try_get(0)?,
        row.try_get(1)?,
        row.try_get(2)?,
    ));
    for owner in row.try_get::<Vec<String>, _>(3)? {
        findings.push(Finding::failure(
            format!("role {owner} has prepared branches that this role may not finish"),
            format!(
                "connect as {} from every process that shares the log",
                identifier(&owner)
            ),
        ));
    }
    findings.extend(check_grants(connections, schema).await?);
    Ok(findings)
}

fn check_slots(slots: i64, connections: i64, used: i64) -> Finding {
    let raise = |to: i64| {
        format!("alter system set max_prepared_transactions = {to}; and restart, standbys first")
    };
    let setting = format!("max_prepared_transactions = {slots}");
    if slots == 0 {
        // One-phase and last-resource commits work without; the probe shows if that is enough.
        let message = format!("{setting}: every transaction that must prepare here will fail");
        Finding::warning(message, raise(connections))
    } else if used >= slots {
        let fix = format!(
            "run `handfast list` to see what is stuck, or: {}",
            raise(2 * slots)
        );
        Finding::failure(format!("{setting}, and all are in use"), fix)
    } else if slots < connections {
        let message =
            format!("{setting} is below max_connections, so prepares can fail under load");
        Finding::warning(message, raise(connections))
    } else {
        Finding::ok(format!("{setting}, with {used} in use"))
    }
}
