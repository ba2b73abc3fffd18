//! `doctor`.

use handfast_chaos::servers::{Postgres, Replication};

use crate::project::Project;
use crate::scene::number;

#[tokio::test]
async fn each_finding_has_a_fix_that_works() {
    let builder = Postgres::builder().set("fsync", "off");
    let server = builder
        .set("max_prepared_transactions", 0)
        .start()
        .await
        .unwrap();
    let (project, url) = (Project::new().await, server.url());
    let other = server.fresh_database().await.unwrap();
    project.configure(format!(
        "log = '{url}'\n[resources]\na = '{url}'\nb = '{other}'"
    ));
    let outcome = project.run("doctor", "").await;
    outcome.failed(2, "set-up must change");
    let probe = outcome.stdout.split_once("\nprobe\n  failure").unwrap().1;
    assert!(probe.contains("max_prepared_transactions"), "{outcome:?}");

    let standby = apply_fixes_then_replicate(&server, &outcome.stdout).await;
    let report = project.run("doctor", "").await.succeeded();
    assert!(
        report.contains("warning     replication is asynchronous"),
        "{report}"
    );
    assert!(
        report.ends_with("probe\n  ok          a transaction on a, b committed\n"),
        "{report}"
    );
    assert_eq!(
        number(&url, "select count(*) from pg_prepared_xacts").await,
        0
    );

    project.configure(format!("log = '{}'", standby.url()));
    let outcome = project.run("doctor", "").await;
    assert!(
        outcome
            .stdout
            .contains("failure     the server is a standby"),
        "{outcome:?}"
    );
    standby.stop().await.unwrap();
    project.run("doctor", "").await.failed(3, "did not answer");
}

async fn apply_fixes_then_replicate(server: &Postgres, report: &str) -> Postgres {
    for fix in report
        .lines()
        .filter_map(|line| line.strip_prefix("    fix"))
    {
        server
            .execute(fix.split(';').next().unwrap())
            .await
            .unwrap();
    }
    server.restart().await.unwrap();
    server.standby(Replication::Asynchronous).await.unwrap()
}
