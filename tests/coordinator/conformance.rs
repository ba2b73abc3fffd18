use handfast::conformance::{Fixture, TestBranch, check_broker, check_participant};
use handfast::{BoxError, Broker, Postgres, sqlx};
use handfast_chaos::servers::{self, PgBouncer};

use crate::support::{database, execute, number};

struct Table {
    url: String,
    /// Writes through a connection of its own, as a broken participant might.
    autocommits: bool,
}

impl Table {
    async fn new(autocommits: bool) -> Self {
        let url = database().await;
        execute(&url, "create table keys (key text)").await;
        Self { url, autocommits }
    }
}

impl Fixture for Table {
    type Resource = Postgres;

    async fn open(&self) -> Result<Postgres, BoxError> {
        Ok(Postgres::open("db", &self.url)?)
    }

    async fn write(&self, db: &Postgres, branch: &TestBranch, key: &str) -> Result<(), BoxError> {
        let insert = sqlx::query("insert into keys values ($1)").bind(key);
        match self.autocommits {
            true => insert.execute(db.pool()).await?,
            false => insert.execute(&mut *branch.guard(db).await?).await?,
        };
        Ok(())
    }

    async fn count(&self, key: &str) -> Result<usize, BoxError> {
        Ok(number(
            &self.url,
            &format!("select count(*) from keys where key = '{key}'"),
        )
        .await as usize)
    }
}

#[tokio::test]
async fn postgres_conforms() {
    check_participant(&Table::new(false).await).await.unwrap();
}

#[tokio::test]
async fn the_suite_catches_work_outside_the_branch() {
    let violation = check_participant(&Table::new(true).await)
        .await
        .unwrap_err();
    assert_eq!(
        violation.to_string(),
        "one-phase commit: work shows that was not committed"
    );
}

#[tokio::test]
async fn the_built_in_broker_conforms() {
    let url = database().await;
    check_broker(|| Broker::open("mq", &url)).await.unwrap();
}

#[tokio::test]
async fn the_built_in_broker_conforms_through_pgbouncer() {
    let bouncer = PgBouncer::start(servers::Postgres::shared().await.unwrap())
        .await
        .unwrap();
    let url = bouncer.url_for(&database().await);
    check_broker(|| Broker::open("mq", &url)).await.unwrap();
}
