//! Logs that were lost, restored or cloned.

use handfast_chaos::eventually;
use handfast_chaos::servers::Postgres;

use crate::scene::*;

/// A copy of the log in another database, which is what a restore from a dump gives.
async fn copy_of(log: &str) -> String {
    let (server, name) = (
        Postgres::shared().await.unwrap(),
        log.rsplit('/').next().unwrap(),
    );
    let copy = format!("create database {name}_copy template {name}");
    eventually("the copy", async || server.execute(&copy).await.is_ok()).await;
    format!("{log}_copy")
}

#[tokio::test]
async fn a_restored_log_decides_nothing_until_it_is_confirmed() {
    let scene = Scene::new().await;
    let id = scene.crash_at(UNDECIDED).await;
    scene.fails("log confirm --yes", 1, "trusted already").await;
    scene.point(&copy_of(&scene.log).await, Some(&scene.db));
    // No coordinator has seen the copy yet.
    assert_eq!(scene.only_case().await["state"], "needs_operator");
    assert!(scene.fails("status", 5, "").await.contains("UNCONFIRMED"));
    scene
        .fails("recover --dry-run", 5, "would stay unresolved")
        .await;

    let consequences = scene.ok("log confirm --yes --reason nothing-lost").await;
    assert!(
        consequences.contains(&format!("will roll back {id} on db, mq")),
        "{consequences}"
    );
    assert!(scene.ok("recover").await.contains("rolled back: 2"));
    scene.ok("status").await;
    assert_eq!(scene.json("log history").await[0]["reason"], "nothing-lost");
    assert_eq!(scene.drain().await, "a\n");
}

#[tokio::test]
async fn a_restore_that_leaves_no_trace_can_be_declared() {
    let scene = Scene::new().await;
    scene.crash_at(UNDECIDED).await;
    scene.ok("log distrust --yes").await;
    assert!(
        scene
            .fails("recover", 5, "")
            .await
            .contains("may have lost its decision")
    );
    assert_eq!(prepared(&scene.db).await + prepared(&scene.mq).await, 2);
}

#[tokio::test]
async fn a_clone_with_its_own_id_leaves_the_originals_branches_alone() {
    let scene = Scene::new().await;
    scene.crash_at(DECIDED).await;
    scene.fails("log new-id --yes", 1, "not the original").await;
    let original = scene.json("status").await["log"]["id"].clone();
    scene.point(&copy_of(&scene.log).await, Some(&scene.db));
    scene.ok("log new-id --yes").await;
    let log = scene.json("status").await["log"].clone();
    assert!(log["id"] != original && log["is_suspect"] == false, "{log}");
    assert_eq!(scene.only_case().await["state"], "foreign");
    scene
        .fails("resolve 1- --rollback --yes", 1, "the log says commit")
        .await;
    scene.ok("recover").await;
    assert_eq!(scene.effects().await, (0, 0));

    scene.point(&scene.log, Some(&scene.db));
    scene.ok("recover").await;
    assert_eq!(scene.effects().await, (1, 1));
}

#[tokio::test]
async fn the_branches_of_a_lost_log_are_resolved_under_a_new_one() {
    let scene = Scene::new().await;
    let id = scene.crash_at(DECIDED).await;
    execute(&scene.log, "drop schema handfast cascade").await;
    assert!(scene.fails("list", 2, "no log").await.contains(&id));
    scene.ok("migrate").await;
    let case = scene.only_case().await;
    assert!(
        case["manager"]
            .as_str()
            .unwrap()
            .starts_with("Handfast log "),
        "{case}"
    );
    scene
        .ok(&format!("resolve {id} --commit --force --yes"))
        .await;
    assert_eq!(scene.effects().await, (1, 1));
}

#[tokio::test]
async fn an_owner_that_the_backup_never_knew_is_resolved_by_hand() {
    let scene = Scene::new().await;
    scene.ok("migrate").await;
    let backup = copy_of(&scene.log).await;
    let id = scene.crash_at(UNDECIDED).await;
    scene.point(&backup, Some(&scene.db));
    assert_eq!(scene.only_case().await["state"], "needs_operator");
    let consequences = scene.ok(&format!("resolve {id} --rollback --yes")).await;
    assert!(
        consequences.contains("may have committed already"),
        "{consequences}"
    );
    assert_eq!(prepared(&scene.db).await + prepared(&scene.mq).await, 0);
    assert_eq!(
        scene.json(&format!("show {id}")).await["outcome"],
        "rolled_back"
    );
}
