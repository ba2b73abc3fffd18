//! Installing the tables in somebody else's database.

use futures_util::future::join_all;
use handfast::{Coordinator, ErrorKind};

use crate::support::*;

#[tokio::test]
async fn many_processes_can_start_at_once() {
    let urls = Urls::new(Path::OnePhase).await;
    execute(&urls.log, "do $$ begin execute format('alter database %I set default_transaction_isolation = serializable', current_database()); end $$").await;
    let urls = &urls;
    let ids = join_all((0..8).map(|n| async move {
        let rig = urls.start().await;
        rig.place(n).await.unwrap();
        rig.coordinator.log_id()
    }))
    .await;
    assert!(ids.iter().all(|id| *id == ids[0]));
    urls.assert_settles_at(8).await;
}

#[tokio::test]
async fn this_version_keeps_running_on_a_later_versions_tables() {
    let urls = Urls::new(Path::TwoPhase).await;
    let running = urls.start().await;
    running.place(1).await.unwrap();
    let mut consumer = running.mq.consume("out").await.unwrap();
    consumer.receive().await.unwrap().put_back();
    let add_column =
        |table| format!("alter table handfast.{table} add column later int not null default 0;");
    let log = ["log", "incarnations", "decisions", "heuristics"]
        .map(add_column)
        .concat();
    execute(
        &urls.log,
        &format!("{log} insert into handfast.migrations values ('log', 2)"),
    )
    .await;
    let queue = ["messages", "sources", "claimants", "vacated_groups"]
        .map(add_column)
        .concat();
    execute(
        &urls.mq,
        &format!("{queue} insert into handfast.migrations values ('queue', 2)"),
    )
    .await;

    running.place(2).await.unwrap();
    assert_eq!(consumer.receive().await.unwrap().body.as_text(), Some("1"));
    strand(&urls, 3, false).await;
    assert!(running.coordinator.recover().await.unwrap().is_clean());
    urls.assert_settles_at(2).await;
}

#[tokio::test]
async fn a_role_without_ddl_rights_runs_on_tables_that_are_up_to_date() {
    let urls = Urls::new(Path::TwoPhase).await;
    let role = format!("app{}", rand::random::<u32>());
    execute(&urls.log, &format!("create role {role} login")).await;
    let as_role = |url: &str| format!("postgres://{role}@{}", url.split_once('@').unwrap().1);
    let limited = Urls {
        path: urls.path,
        log: as_role(&urls.log),
        db: as_role(&urls.db),
        mq: as_role(&urls.mq),
    };
    let error = Coordinator::builder("tests", &limited.log)
        .start()
        .await
        .unwrap_err();
    assert!(
        error.kind() == ErrorKind::Setup && error.to_string().contains("permission denied"),
        "{error}"
    );

    urls.start().await.place(1).await.unwrap();
    let grants = format!("grant usage on schema handfast to {role};
                          grant select, insert, update, delete on all tables in schema handfast to {role}");
    execute(&urls.log, &grants).await;
    execute(&urls.mq, &grants).await;
    execute(&urls.db, &format!("grant insert on t to {role}")).await;
    strand(&limited, 3, false).await;
    let rig = limited.start().await;
    rig.place(2).await.unwrap();
    rig.mq
        .consume("out")
        .await
        .unwrap()
        .receive()
        .await
        .unwrap();
    assert!(rig.coordinator.recover().await.unwrap().is_clean());
    urls.assert_settles_at(2).await;
}
