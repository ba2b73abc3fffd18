//! `resolve` and `forget`.

use serde_json::json;

use crate::scene::*;

#[tokio::test]
async fn resolve_asks_first_and_never_contradicts_the_log() {
    let scene = Scene::new().await;
    let id = scene.crash_at(DECIDED).await;
    let contradiction = format!("resolve {id} --rollback --force --yes");
    scene.fails(&contradiction, 1, "the log says commit").await;
    scene
        .fails("forget 1- --force --yes", 1, "nothing to forget")
        .await;
    for answer in ["", "no\n"] {
        let outcome = scene.run("resolve 1- --commit", answer).await;
        outcome.failed(1, &format!("{id}: commits on db, mq, for good\nGo on?"));
    }
    assert_eq!(scene.effects().await, (0, 0));

    let command = "resolve 1- --commit --by night-shift --reason ticket-7";
    scene.run(command, "Yes\r\n").await.succeeded();
    assert_eq!(scene.effects().await, (1, 1));
    assert_snapshot(
        &scene.ok(&format!("show {id}")).await,
        "
1-$  finished, # s old
  owner       handfast, dead
  decision    commit
  branch      db: finished
  branch      mq: finished
  why         it committed
  outcome     committed
  audit       #-#-#T#:#:#Z commit by night-shift as role postgres: ticket-7
",
    );
}

#[tokio::test]
async fn committing_the_undecided_needs_force_and_every_resource() {
    let scene = Scene::new().await;
    scene.crash_at(UNDECIDED).await;
    scene
        .fails("resolve 1- --commit --yes", 1, "add --force")
        .await;
    let forced = "resolve 1- --commit --force --yes";
    scene.point(&scene.log, Some(&format!("{}_missing", scene.db)));
    scene.fails(forced, 1, "resource db did not answer").await;

    // A resource that the configuration lacks goes unseen, but its branch is not stranded.
    scene.point(&scene.log, None);
    scene.ok(forced).await;
    scene.point(&scene.log, Some(&scene.db));
    assert_eq!(scene.only_case().await["state"], "needs_operator");
    scene
        .fails("resolve 1- --rollback --yes", 1, "the log says commit")
        .await;
    scene.ok("resolve 1- --commit --yes").await;
    assert_eq!(scene.effects().await, (1, 1));
    let contents =
        "select jsonb_path_query_array(branches, '$[*].content') from handfast.decisions";
    assert_eq!(text(&scene.log, contents).await, r#"["messages", "rows"]"#);
    scene.ok("status").await;
}

#[tokio::test]
async fn a_plan_is_refused_once_things_have_changed() {
    let scene = Scene::new().await;
    scene.crash_at(UNDECIDED).await;
    let mut asking = scene.spawn("resolve 1- --commit --force");
    handfast_chaos::eventually("the question", async || asking.errors().contains("Go on?")).await;
    scene.ok("recover").await;
    asking.write("y\n").await.unwrap();
    assert_eq!(asking.exit_code().await.unwrap(), Some(1));
    assert!(
        asking.errors().contains("it rolled back"),
        "{}",
        asking.errors()
    );
    assert_eq!(scene.effects().await, (0, 0));
}

#[tokio::test]
async fn foreign_branches_are_resolved_by_hand_and_audited() {
    let scene = Scene::new().await;
    scene.ok("migrate").await;
    let plain = text(&scene.db, "select current_database()").await;
    let global = text(&scene.db, &format!("select encode('{plain}', 'base64')")).await;
    for (url, work, gid) in [
        (
            &scene.db,
            "insert into t values ('xa')",
            format!("131077_{global}_AQ=="),
        ),
        (&scene.mq, "select", format!("131077_{global}_Ag==")),
        (&scene.db, "insert into t values ('plain')", plain.clone()),
    ] {
        execute(url, &format!("begin; {work}; prepare transaction '{gid}'")).await;
    }
    scene
        .fails(&format!("forget {plain} --yes"), 1, "still prepared")
        .await;
    scene.ok(&format!("resolve {plain} --rollback --yes")).await;
    let audit = scene.ok(&format!("show {plain}")).await;
    assert!(
        audit.contains("forget (not completed)") && audit.contains("rollback by"),
        "{audit}"
    );

    let id = scene.only_case().await["id"].as_str().unwrap().to_owned();
    scene
        .fails(&format!("resolve {id} --commit --yes"), 1, "--force")
        .await;
    scene.point(&scene.log, None);
    scene
        .ok(&format!("resolve {id} --commit --force --yes"))
        .await;
    scene.point(&scene.log, Some(&scene.db));
    scene
        .fails(&format!("resolve {id} --rollback --yes"), 1, "contradict")
        .await;
    scene
        .ok(&format!("resolve {id} --commit --force --yes"))
        .await;
    assert_eq!(text(&scene.db, "select body from t").await, "xa");
    let detail = scene.json(&format!("show {}", &id[..8])).await;
    assert_eq!(detail["audit"][1]["action"], "commit");
    assert_eq!(prepared(&scene.db).await + prepared(&scene.mq).await, 0);
}

#[tokio::test]
async fn heuristic_damage_stays_until_it_is_forgotten() {
    let scene = Scene::new().await;
    let id = scene.crash_at(DECIDED).await;
    let gid = text(&scene.db, &format!("select gid {PREPARED}")).await;
    execute(&scene.db, &format!("rollback prepared '{gid}'")).await;
    scene.fails("recover", 5, "").await;
    let status = scene.json("status").await;
    assert_eq!(status["heuristic"], 1);
    assert_eq!(status["next"], format!("handfast show {id}"));
    let shown = scene.ok(&format!("show {id}")).await;
    assert!(
        shown.contains("db: damaged") && shown.contains("repair the data, then"),
        "{shown}"
    );

    scene.ok(&format!("forget {id} --yes")).await;
    scene.ok("recover").await;
    scene.ok("status").await;
    assert_eq!(
        scene.json(&format!("show {id}")).await["outcome"],
        "committed"
    );
}

#[tokio::test]
async fn forgetting_a_retired_resource_frees_the_rest_and_strands_nothing() {
    let scene = Scene::new().await;
    let id = scene.crash_at(DECIDED).await;
    scene.point(&scene.log, Some(&format!("{}_missing", scene.db)));
    scene.fails("forget 1- --yes", 1, "may only be down").await;
    scene.point(&scene.log, None);
    assert_eq!(scene.only_case().await["state"], "waiting");
    scene.ok("forget 1- --yes").await;
    assert_eq!(scene.effects().await, (0, 1));
    assert_eq!(scene.json("list").await["transactions"], json!([]));

    // Even past its retention time, the row waits for the resource that may come back.
    let expire = "update handfast.incarnations set retention = '0 s', next_sequence = 9, open_sequences = '{}'";
    execute(&scene.log, expire).await;
    scene.ok("recover").await;
    assert_eq!(
        scene.json(&format!("show {id}")).await["outcome"],
        "committed"
    );
    scene.point(&scene.log, Some(&scene.db));
    assert!(
        scene
            .ok("recover")
            .await
            .contains("committed: 1, rolled back: 0")
    );
    assert_eq!(scene.effects().await, (1, 1));
}

#[tokio::test]
async fn forget_never_deletes_a_row_that_its_owner_has_not_acknowledged() {
    let scene = Scene::new().await;
    let id = scene.crash_at(DECIDED).await;
    let keep = "update handfast.decisions set is_kept = true;
                update handfast.incarnations set retention = '0 s'";
    execute(&scene.log, keep).await;
    scene.ok(&format!("forget {id} --yes")).await;
    scene.ok("recover").await;
    assert_eq!(scene.effects().await, (1, 1));
    assert_eq!(
        scene.json(&format!("show {id}")).await["outcome"],
        "committed"
    );

    let acknowledge = "update handfast.incarnations set next_sequence = 9, open_sequences = '{}'";
    execute(&scene.log, acknowledge).await;
    scene.ok("recover").await;
    assert_eq!(
        scene.json(&format!("show {id}")).await["outcome"],
        "no_record"
    );
}
