use handfast_chaos::Worker;
use handfast_chaos::servers::Postgres;
use handfast_chaos::servers::process::Port;

use crate::project::Project;

/// A worker that is paused at `step` of a two-phase commit, and its database's URL.
async fn paused_at(project: &Project, step: &str) -> (Worker, String) {
    let rows = Postgres::shared()
        .await
        .unwrap()
        .fresh_database()
        .await
        .unwrap();
    let pool = sqlx::PgPool::connect(&rows).await.unwrap();
    sqlx::query("create table t (body text)")
        .execute(&pool)
        .await
        .unwrap();
    configure(project, &rows);
    project.send("a").await;
    let mut worker = project.command(&format!("worker mq/in mq/out --pause-at {step} --db db"));
    let worker = Worker::spawn(worker.args(["--sql", "insert into t values ($1)"])).unwrap();
    worker.says("paused").await.unwrap();
    (worker, rows)
}

fn configure(project: &Project, rows: &str) {
    project.configure(format!(
        "log = '${{URL}}'\n[resources]\nmq = '${{URL}}'\ndb = '{rows}'"
    ));
}

#[tokio::test]
async fn it_leaves_a_live_owner_alone_and_waits_out_a_dead_one() {
    let project = Project::new().await;
    let (mut worker, _) = paused_at(&project, "after-prepare:mq").await;
    let outcome = project.run("recover", "").await;
    outcome.failed(5, "could not be resolved");
    assert!(outcome.stdout.contains("its owner is alive"), "{outcome:?}");

    worker.kill().await.unwrap();
    let report = project.run("recover", "").await.succeeded();
    assert!(report.contains("committed: 0, rolled back: 2"), "{report}");
    assert_eq!(project.drain().await, "a\n");
}

#[tokio::test]
async fn it_fails_until_every_resource_answers() {
    let project = Project::new().await;
    let (mut worker, rows) = paused_at(&project, "before-commit:db").await;
    worker.kill().await.unwrap();
    let dead = Port::reserve().unwrap();
    configure(&project, &format!("postgres://127.0.0.1:{}", dead.number()));
    project.run("recover", "").await.failed(3, "resource db");

    configure(&project, &rows);
    let report = project.run("recover", "").await.succeeded();
    assert!(report.contains("committed: 2, rolled back: 0"), "{report}");
    assert_eq!(project.drain().await, "");
}
