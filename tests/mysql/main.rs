//! The MySQL participant: on MariaDB, and on MySQL in the second pass of `./dev test --all`.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod branches;
mod conformance;
mod recovery;
mod setup;

use handfast::{BoxError, Coordinator, MySql, Postgres, Transaction};
use handfast_chaos::servers;
use sqlx::mysql::MySqlPoolOptions;
use sqlx::{AssertSqlSafe, MySqlPool};

/// A MySQL resource with a table `t`, and a Postgres one that makes it prepare.
struct Fixture {
    coordinator: Coordinator,
    db: MySql,
    other: Postgres,
    /// Root's, past any proxy.
    direct: MySqlPool,
}

async fn fresh_database() -> String {
    let server = servers::MySql::shared().await.unwrap();
    println!("testing on {server:?}");
    server.fresh_database().await.unwrap()
}

impl Fixture {
    /// With a pool of one, so that a connection which is left dirty shows.
    async fn new() -> Self {
        let url = fresh_database().await;
        let pool = MySqlPoolOptions::new().max_connections(1);
        Self::on(
            &url,
            MySql::from_pool("db", pool.connect_lazy(&url).unwrap()),
        )
        .await
    }

    async fn on(url: &str, db: MySql) -> Self {
        let direct = MySqlPool::connect(url).await.unwrap();
        execute(
            &direct,
            "create table t (id int primary key, n int default 0)",
        )
        .await;
        let log = servers::Postgres::shared().await.unwrap();
        let log = log.fresh_database().await.unwrap();
        let other = Postgres::open("other", &log).unwrap();
        sqlx::query("create table t (id int)")
            .execute(other.pool())
            .await
            .unwrap();
        let builder = Coordinator::builder("test", &log)
            .register(&db)
            .register(&other);
        let coordinator = builder.start().await.unwrap();
        Self {
            coordinator,
            db,
            other,
            direct,
        }
    }

    async fn sql(&self, tx: &Transaction, sql: &str) -> Result<(), BoxError> {
        let mut connection = tx.enlist(&self.db).await?;
        sqlx::raw_sql(AssertSqlSafe(sql))
            .execute(&mut *connection)
            .await?;
        Ok(())
    }

    async fn write_other(&self, tx: &Transaction) {
        let mut connection = tx.enlist(&self.other).await.unwrap();
        sqlx::query("insert into t values (0)")
            .execute(&mut *connection)
            .await
            .unwrap();
    }

    /// An open transaction that has run `sql`, and has written to the other resource too.
    async fn begin_both(&self, sql: &str) -> Transaction {
        let tx = self.coordinator.begin().unwrap();
        self.sql(&tx, sql).await.unwrap();
        self.write_other(&tx).await;
        tx
    }

    async fn ids(&self) -> Vec<i32> {
        let ids = sqlx::query_scalar("select id from t order by id");
        ids.fetch_all(&self.direct).await.unwrap()
    }

    async fn other_rows(&self) -> i64 {
        let count = sqlx::query_scalar("select count(*) from t");
        count.fetch_one(self.other.pool()).await.unwrap()
    }

    /// The id and the settings of the pool's one session.
    async fn session(&self) -> String {
        let session = "select concat_ws(' ', connection_id(), @@wait_timeout, @@pseudo_slave_mode, @@autocommit)";
        sqlx::query_scalar(session)
            .fetch_one(self.db.pool())
            .await
            .unwrap()
    }
}

async fn execute(pool: &MySqlPool, sql: &str) {
    sqlx::raw_sql(AssertSqlSafe(sql))
        .execute(pool)
        .await
        .unwrap();
}
