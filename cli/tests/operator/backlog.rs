//! Many transactions in doubt at once. `HANDFAST_BACKLOG` says how many, and `--nocapture` shows
//! how long they took.

use std::time::Instant;

use handfast_chaos::servers::Postgres;
use sqlx::{AssertSqlSafe, Connection, PgConnection};

use crate::project::Project;
use crate::scene::*;

#[tokio::test]
async fn a_backlog_is_listed_and_recovered_whole() {
    let count: i64 = std::env::var("HANDFAST_BACKLOG").map_or(200, |count| count.parse().unwrap());
    let server = Postgres::builder().set("max_prepared_transactions", count);
    let (server, project) = (server.start().await.unwrap(), Project::new().await);
    let (log, db) = (server.url(), server.fresh_database().await.unwrap());
    project.configure(format!("log = '{log}'\n[resources]\ndb = '{db}'"));
    project.run("migrate --only log", "").await.succeeded();

    // What a dead process would leave: every other transaction has its commit row.
    let log_id = text(&log, "select lpad(to_hex(id), 16, '0') from handfast.log").await;
    let home = "select system_identifier || '/' || oid from pg_control_system(), pg_database
                where datname = current_database()";
    let home = text(&db, home).await;
    let rows = format!(
        r#"insert into handfast.incarnations values (171, 'billing', '1 min', now(), now(), now(), 1, 1, '{{}}');
           insert into handfast.decisions (incarnation, sequence, is_commit, branches)
           select 171, n, true, '[{{"resource": "db", "content": "rows", "server": "{home}"}}]'
           from generate_series(2, {count}, 2) n"#
    );
    execute(&log, &rows).await;
    execute(&db, "create table t (n int)").await;
    let mut connection = PgConnection::connect(&db).await.unwrap();
    for n in 1..=count {
        let gid = format!("handfast:{log_id}.{n}-00000000000000ab:db");
        let sql = format!("begin; insert into t values ({n}); prepare transaction '{gid}'");
        sqlx::raw_sql(AssertSqlSafe(sql))
            .execute(&mut connection)
            .await
            .unwrap();
    }

    let timed = async |command| {
        let began_at = Instant::now();
        let output = project.run(command, "").await.succeeded();
        println!("{command}, {count} branches: {:.2?}", began_at.elapsed());
        output
    };
    let list = timed("list").await;
    assert_eq!(list.matches("will commit it").count() as i64, count / 2);
    assert_eq!(list.matches("RowExclusiveLock on t").count() as i64, count);
    timed("recover").await;
    assert_eq!(prepared(&db).await, 0);
    assert_eq!(
        number(&db, "select count(*) from t where n % 2 = 0").await,
        count / 2
    );
    assert_eq!(number(&db, "select count(*) from t").await, count / 2);
}
