use handfast::conformance::{Fixture, TestBranch, check_participant};
use handfast::{BoxError, MySql};
use sqlx::MySqlPool;

use crate::{execute, fresh_database};

struct Table {
    url: String,
    pool: MySqlPool,
}

impl Fixture for Table {
    type Resource = MySql;

    async fn open(&self) -> Result<MySql, BoxError> {
        Ok(MySql::open("db", &self.url)?)
    }

    async fn write(&self, db: &MySql, branch: &TestBranch, key: &str) -> Result<(), BoxError> {
        let insert = sqlx::query("insert into t values (?)").bind(key);
        insert.execute(&mut *branch.guard(db).await?).await?;
        Ok(())
    }

    async fn count(&self, key: &str) -> Result<usize, BoxError> {
        let rows = sqlx::query("select 1 from t where name = ?").bind(key);
        Ok(rows.fetch_all(&self.pool).await?.len())
    }
}

#[tokio::test]
async fn it_passes_the_conformance_suite() {
    let url = fresh_database().await;
    let pool = MySqlPool::connect(&url).await.unwrap();
    execute(&pool, "create table t (name text)").await;
    check_participant(&Table { url, pool }).await.unwrap();
}
