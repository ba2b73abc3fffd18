use handfast_chaos::servers::{PgBouncer, Postgres, Replication};
use sqlx::{Connection, PgConnection};

async fn number(url: &str, query: &'static str) -> i64 {
    let mut connection = PgConnection::connect(url).await.unwrap();
    let row = sqlx::raw_sql(query).fetch_one(&mut connection).await;
    sqlx::Row::get(&row.unwrap(), 0)
}

const ROWS: &str = "select count(*) from t";

#[tokio::test]
async fn data_survives_a_crash_and_goes_back_with_a_snapshot() {
    let server = Postgres::start().await.unwrap();
    server.execute("create table t ()").await.unwrap();
    let snapshot = server.snapshot().await.unwrap();
    let prepare = "begin; insert into t default values; prepare transaction 'x'";
    server.execute(prepare).await.unwrap();

    server.crash().await.unwrap();
    assert!(server.execute("select").await.is_err());
    server.restart().await.unwrap();
    assert!(server.log().contains("not properly shut down"));
    server.execute("commit prepared 'x'").await.unwrap();
    assert_eq!(number(&server.url(), ROWS).await, 1);

    let clone = server.start_clone(&snapshot).await.unwrap();
    assert_eq!(number(&clone.url(), ROWS).await, 0);
    server.restore(&snapshot).await.unwrap();
    assert_eq!(number(&server.url(), ROWS).await, 0);
}

#[tokio::test]
async fn a_promoted_synchronous_standby_has_every_commit() {
    let primary = Postgres::start().await.unwrap();
    let standby = primary.standby(Replication::Synchronous).await.unwrap();
    primary.execute("create table t as select 1").await.unwrap();
    primary.crash().await.unwrap();
    standby.promote().await.unwrap();
    standby.execute("insert into t values (2)").await.unwrap();
    assert_eq!(number(&standby.url(), ROWS).await, 2);
}

#[tokio::test]
async fn a_failed_start_quotes_the_log() {
    let builder = Postgres::builder().set("no_such_setting", 1);
    let error = builder.start().await.unwrap_err().to_string();
    assert!(error.contains("no_such_setting"), "{error}");
}

#[tokio::test]
async fn the_superuser_needs_its_password() {
    let server = Postgres::shared().await.unwrap();
    let guess = server.url().replace(server.password(), "guess");
    let error = PgConnection::connect(&guess).await.unwrap_err().to_string();
    assert!(error.contains("password authentication failed"), "{error}");
}

#[tokio::test]
async fn pgbouncer_gives_two_clients_one_session() {
    let server = Postgres::shared().await.unwrap();
    let bouncer = PgBouncer::start(server).await.unwrap();
    let url = bouncer.url_for(&server.fresh_database().await.unwrap());
    let mut first = PgConnection::connect(&url).await.unwrap();
    let set = sqlx::raw_sql("set test.mark = 7");
    set.execute(&mut first).await.unwrap();
    let mark = number(&url, "select current_setting('test.mark')::int8").await;
    assert_eq!(mark, 7);
}
