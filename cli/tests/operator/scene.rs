//! A log, a database and a broker, and ways to leave a transaction stuck between them.

use std::ops::Deref;

use handfast_chaos::Worker;
use handfast_chaos::servers::Postgres;
use serde_json::Value;
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row};

use crate::project::Project;

/// Both branches are prepared, and the log has no row.
pub const UNDECIDED: &str = "after-prepare:mq";
/// The log has the commit row, and no branch has heard of it.
pub const DECIDED: &str = "before-commit:db";

pub struct Scene {
    project: Project,
    pub log: String,
    pub db: String,
    pub mq: String,
}

impl Deref for Scene {
    type Target = Project;

    fn deref(&self) -> &Project {
        &self.project
    }
}

pub async fn database() -> String {
    let server = Postgres::shared().await.unwrap();
    server.fresh_database().await.unwrap()
}

impl Scene {
    pub async fn new() -> Self {
        let project = Project::new().await;
        let (log, db, mq) = (database().await, database().await, project.url.clone());
        execute(&db, "create table t (body text primary key)").await;
        let scene = Self {
            project,
            log,
            db,
            mq,
        };
        scene.point(&scene.log, Some(&scene.db));
        scene
    }

    /// Rewrites the configuration.
    pub fn point(&self, log: &str, db: Option<&str>) {
        let db = db.map(|db| format!("db = '{db}'")).unwrap_or_default();
        let mq = &self.mq;
        self.configure(format!("log = '{log}'\n[resources]\nmq = '{mq}'\n{db}"));
    }

    /// A worker that is relaying the message "a" from `mq/in` to `t` and `mq/out`.
    pub async fn pause_at(&self, step: &str) -> Worker {
        self.send("a").await;
        let mut worker = self.command(&format!("worker mq/in mq/out --pause-at {step} --db db"));
        let sql = match self.db.starts_with("mysql") {
            true => "insert into t values (?)",
            false => "insert into t values ($1)",
        };
        let worker = Worker::spawn(worker.args(["--sql", sql])).unwrap();
        worker.says("paused").await.unwrap();
        worker
    }

    /// Kills a worker at `step`, and returns its transaction's id.
    pub async fn crash_at(&self, step: &str) -> String {
        self.pause_at(step).await.kill().await.unwrap();
        // Spares each test the wait for the lease. The count outruns a renewal still on its way.
        let lapse = "update handfast.incarnations set expires_at = now(), renewals = renewals + 9";
        execute(&self.log, lapse).await;
        self.only_case().await["id"].as_str().unwrap().to_owned()
    }

    pub async fn json(&self, arguments: &str) -> Value {
        let outcome = self.run(&format!("{arguments} --json"), "").await;
        serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}"))
    }

    pub async fn only_case(&self) -> Value {
        let list = self.json("list").await;
        assert_eq!(list["transactions"].as_array().unwrap().len(), 1, "{list}");
        list["transactions"][0].clone()
    }

    pub async fn ok(&self, arguments: &str) -> String {
        self.run(arguments, "").await.succeeded()
    }

    pub async fn fails(&self, arguments: &str, code: i32, saying: &str) -> String {
        let outcome = self.run(arguments, "").await;
        outcome.failed(code, saying);
        outcome.stdout
    }

    /// How many rows were stored, and how many messages forwarded.
    pub async fn effects(&self) -> (i64, usize) {
        let forwarded = self.broker().browse("out", 10).await.unwrap().len();
        (number(&self.db, "select count(*) from t").await, forwarded)
    }
}

pub async fn execute(url: &str, sql: &str) {
    let mut connection = PgConnection::connect(url).await.unwrap();
    let done = sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection);
    done.await.unwrap();
}

pub async fn text(url: &str, sql: &str) -> String {
    let mut connection = PgConnection::connect(url).await.unwrap();
    let sql = format!("select ({sql})::text");
    let row = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_one(&mut connection);
    row.await.unwrap().get(0)
}

pub async fn number(url: &str, sql: &str) -> i64 {
    text(url, sql).await.parse().unwrap()
}

pub const PREPARED: &str = "from pg_prepared_xacts where database = current_database()";

pub async fn prepared(url: &str) -> i64 {
    number(url, &format!("select count(*) {PREPARED}")).await
}

/// Compares output with a snapshot, in which `#` stands for digits and `$` for 16 hex digits.
#[track_caller]
pub fn assert_snapshot(output: &str, snapshot: &str) {
    let mut rest = Some(output);
    for wanted in snapshot.trim_start().chars() {
        rest = rest.and_then(|rest| match wanted {
            '#' => (rest.strip_prefix(|c: char| c.is_ascii_digit()))
                .map(|rest| rest.trim_start_matches(|c: char| c.is_ascii_digit())),
            '$' => (rest.split_at_checked(16))
                .and_then(|(id, rest)| u64::from_str_radix(id, 16).ok().map(|_| rest)),
            _ => rest.strip_prefix(wanted),
        });
    }
    assert!(rest == Some(""), "expected:{snapshot}\nbut got:\n{output}");
}
