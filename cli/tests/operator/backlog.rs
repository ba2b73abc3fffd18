//! Many transactions in doubt at once. `HANDFAST_BACKLOG` says how many, and `--nocapture` shows
//! how long they took.

use std::time::Instant;

use handfast_chaos::backlog::leave_in_doubt;
use handfast_chaos::servers::Postgres;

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

    leave_in_doubt(&log, &db, count as usize).await.unwrap();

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
