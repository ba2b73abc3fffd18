//! `init`, `migrate` and `completions`.

use handfast_chaos::servers::Postgres;

use crate::project::{Project, numbers};
use crate::scene::*;

#[tokio::test]
async fn init_writes_a_file_that_works_and_overwrites_none() {
    let project = Project::new().await;
    project.run("init", "").await.failed(1, "exists");
    let said = project.run("--config new.toml init", "").await.succeeded();
    assert!(
        said.contains("handfast --config 'new.toml' doctor"),
        "{said}"
    );
    let mut print = project.command("--config new.toml migrate --print");
    assert!(
        print
            .env("DB_PASSWORD", "x")
            .output()
            .await
            .unwrap()
            .status
            .success()
    );
    assert!(
        project
            .run("completions bash", "")
            .await
            .succeeded()
            .contains("--dry-run")
    );
}

#[tokio::test]
async fn a_role_without_ddl_rights_runs_on_what_a_dba_installed() {
    let (project, server) = (Project::new().await, Postgres::shared().await.unwrap());
    let (log, mq) = (&project.url, database().await);
    let role = format!("app_{}", log.rsplit('_').next().unwrap());
    server
        .execute(&format!("create role {role} login"))
        .await
        .unwrap();
    let as_role = |url: &str| format!("postgres://{role}@{}", url.split_once('@').unwrap().1);
    let (log_as_role, mq_as_role) = (as_role(log), as_role(&mq));
    project.configure(format!(
        "log = '{log_as_role}'\n[resources]\nmq = '{mq_as_role}'\nhome = '{log_as_role}'"
    ));
    project.run("migrate", "").await.failed(2, "cannot install");

    let print = async |more: &str| {
        project
            .run(&format!("migrate --print{more}"), "")
            .await
            .succeeded()
    };
    execute(log, &print("").await).await;
    let report = project.run("doctor", "").await.stdout;
    assert!(
        report.contains(&format!(
            "grant usage on schema \"handfast\" to \"{role}\";"
        )),
        "{report}"
    );
    execute(log, &print(&format!(" --grant {role}")).await).await;
    execute(&mq, &print(&format!(" --only queues --grant {role}")).await).await;

    project.send(numbers(3)).await;
    project
        .run("relay mq/in --to home/out --until-empty", "")
        .await
        .succeeded();
    let relayed = project.run("receive home/out --until-empty", "").await;
    assert_eq!(relayed.succeeded(), numbers(3));
    for command in ["migrate", "recover", "status"] {
        project.run(command, "").await.succeeded();
    }
}
