//! A large backlog for recovery, without a process to kill for each branch.

use sqlx::{AssertSqlSafe, Connection, PgConnection};

use crate::Result;

/// Leaves what a dead process would: `count` branches prepared on the Postgres resource `db`, of
/// which the even ones have a commit row. Each inserts its number into a new table, `t`.
pub async fn leave_in_doubt(log: &str, db: &str, count: usize) -> Result<()> {
    let (mut log, mut db) = (
        PgConnection::connect(log).await?,
        PgConnection::connect(db).await?,
    );
    let log_id = sqlx::query_scalar("select lpad(to_hex(id), 16, '0') from handfast.log");
    let log_id: String = log_id.fetch_one(&mut log).await?;
    let home = "select system_identifier || '/' || oid from pg_control_system(), pg_database
                where datname = current_database()";
    let home: String = sqlx::query_scalar(home).fetch_one(&mut db).await?;
    let rows = format!(
        r#"insert into handfast.incarnations values (171, 'billing', '1 min', now(), now(), now(), 1, 1, '{{}}');
           insert into handfast.decisions (incarnation, sequence, is_commit, branches)
           select 171, n, true, '[{{"resource": "db", "content": "rows", "server": "{home}"}}]'
           from generate_series(2, {count}, 2) n"#
    );
    sqlx::raw_sql(AssertSqlSafe(rows)).execute(&mut log).await?;
    sqlx::raw_sql("create table t (n int)")
        .execute(&mut db)
        .await?;
    for n in 1..=count {
        let gid = format!("handfast:{log_id}.{n}-00000000000000ab:db");
        let sql = format!("begin; insert into t values ({n}); prepare transaction '{gid}'");
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut db).await?;
    }
    Ok(())
}
