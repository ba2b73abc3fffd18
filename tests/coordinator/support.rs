//! A coordinator with a database and a broker, laid out for each commit path.

use std::time::Duration;

use handfast::sqlx::{self, AssertSqlSafe, Connection, PgConnection, Row};
use handfast::{
    BoxError, Broker, Builder, Coordinator, Error, Message, Postgres, Transaction, TransactionId,
};
use handfast_chaos::servers::Postgres as Server;
use handfast_chaos::{Proxy, eventually};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    /// The rows and the queues are one resource.
    OnePhase,
    /// The rows are in the log's database.
    LastResource,
    /// The log, the rows and the queues each have a database.
    TwoPhase,
}

pub const PATHS: [Path; 3] = [Path::OnePhase, Path::LastResource, Path::TwoPhase];

#[derive(Clone)]
pub struct Urls {
    pub path: Path,
    pub log: String,
    pub db: String,
    pub mq: String,
}

pub struct Rig {
    pub coordinator: Coordinator,
    pub db: Postgres,
    pub mq: Broker,
}

pub async fn database() -> String {
    Server::shared()
        .await
        .unwrap()
        .fresh_database()
        .await
        .unwrap()
}

impl Urls {
    pub async fn new(path: Path) -> Self {
        Self::on(Server::shared().await.unwrap(), path).await
    }

    pub async fn on(server: &Server, path: Path) -> Self {
        let fresh = async || server.fresh_database().await.unwrap();
        let db = fresh().await;
        let log = if path == Path::TwoPhase {
            fresh().await
        } else {
            db.clone()
        };
        let mq = if path == Path::OnePhase {
            db.clone()
        } else {
            fresh().await
        };
        execute(&db, "create table t (n int primary key)").await;
        Self { path, log, db, mq }
    }

    /// The same databases, each behind a proxy: the log's, the rows' and the queues'.
    pub async fn proxied(&self) -> (Self, [Proxy; 3]) {
        let proxy = async |url| Proxy::to(url).await.unwrap();
        let [log, db, mq] = [
            proxy(&self.log).await,
            proxy(&self.db).await,
            proxy(&self.mq).await,
        ];
        let urls = Self {
            path: self.path,
            log: log.url_for(&self.log),
            db: db.url_for(&self.db),
            mq: mq.url_for(&self.mq),
        };
        (urls, [log, db, mq])
    }

    pub async fn start(&self) -> Rig {
        self.start_with(16, |builder| builder).await
    }

    pub async fn start_with(
        &self,
        pool_size: u32,
        configure: impl FnOnce(Builder) -> Builder,
    ) -> Rig {
        let db = Postgres::open_with_pool_size("db", &self.db, pool_size).unwrap();
        let mq = match self.path {
            Path::OnePhase => Broker::from(&db),
            _ => Broker::open("mq", &self.mq).unwrap(),
        };
        let builder = Coordinator::builder("tests", &self.log)
            .register(&db)
            .register(&mq);
        Rig {
            coordinator: configure(builder).start().await.unwrap(),
            db,
            mq,
        }
    }

    pub async fn rows(&self) -> i64 {
        number(&self.db, "select count(*) from t").await
    }

    pub async fn messages(&self) -> i64 {
        let broker = Broker::open("mq", &self.mq).unwrap();
        broker.browse("out", usize::MAX).await.unwrap().len() as i64
    }

    pub async fn prepared(&self) -> i64 {
        let sql = "select count(*) from pg_prepared_xacts where database = current_database()";
        number(&self.db, sql).await
            + if self.mq == self.db {
                0
            } else {
                number(&self.mq, sql).await
            }
    }

    pub async fn decisions(&self) -> i64 {
        number(&self.log, "select count(*) from handfast.decisions").await
    }

    /// Waits until nothing is prepared, then checks that this many orders took effect, whole.
    pub async fn assert_settles_at(&self, orders: i64) {
        eventually("nothing to be prepared", async || {
            self.prepared().await == 0
        })
        .await;
        assert_eq!(
            (self.rows().await, self.messages().await),
            (orders, orders),
            "{:?}",
            self.path
        );
    }
}

impl Rig {
    /// An order is a row and a message.
    pub async fn write(&self, tx: &Transaction, n: i32) -> Result<(), BoxError> {
        insert(&mut *tx.enlist(&self.db).await?, n).await?;
        self.announce(tx, n).await
    }

    pub async fn announce(&self, tx: &Transaction, n: i32) -> Result<(), BoxError> {
        Ok(tx
            .enlist(&self.mq)
            .await?
            .send("out", Message::text(n.to_string()))
            .await?)
    }

    pub async fn written(&self, n: i32) -> Transaction {
        let tx = self.coordinator.begin().unwrap();
        self.write(&tx, n).await.unwrap();
        tx
    }

    pub async fn place(&self, n: i32) -> Result<(), Error> {
        self.coordinator
            .run(async |tx| self.write(tx, n).await)
            .await
    }

    /// Stops at once, leaving what a crash would.
    pub async fn die(self) {
        self.coordinator.shutdown(Duration::ZERO).await;
    }
}

pub async fn insert(connection: &mut PgConnection, n: i32) -> sqlx::Result<()> {
    sqlx::query("insert into t values ($1)")
        .bind(n)
        .execute(connection)
        .await
        .map(drop)
}

pub async fn execute(url: &str, sql: &str) {
    let mut connection = PgConnection::connect(url).await.unwrap();
    sqlx::raw_sql(AssertSqlSafe(sql))
        .execute(&mut connection)
        .await
        .unwrap();
}

pub async fn number(url: &str, sql: &str) -> i64 {
    let mut connection = PgConnection::connect(url).await.unwrap();
    sqlx::raw_sql(AssertSqlSafe(sql))
        .fetch_one(&mut connection)
        .await
        .unwrap()
        .get(0)
}

#[track_caller]
pub fn assert_rolled_back(result: Result<(), Error>, because: &str) -> Error {
    match result {
        Err(error @ Error::RolledBack { .. }) if error.to_string().contains(because) => error,
        other => panic!("expected a rollback because of {because:?}, got {other:?}"),
    }
}

/// Leaves order `n` prepared on both resources of the two-phase path, with or without a commit
/// row, and its owner dead.
pub async fn strand(urls: &Urls, n: i32, is_decided: bool) -> TransactionId {
    let (proxied, [log, db, _mq]) = urls.proxied().await;
    let rig = proxied.start().await;
    let tx = rig.written(n).await;
    let id = tx.id();
    let held = if is_decided {
        db.hold("commit prepared")
    } else {
        log.hold("record_commits")
    };
    let commit = tokio::spawn(tx.commit());
    held.fired().await;
    // Dropped, it would let the request through.
    std::mem::forget(held);
    rig.die().await;
    assert!(matches!(commit.await.unwrap(), Err(Error::Unknown { .. })));
    id
}
