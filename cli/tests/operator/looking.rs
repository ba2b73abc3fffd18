//! `status`, `list`, `show` and `recover`.

use std::process::Stdio;
use std::time::Duration;

use handfast_chaos::servers::Postgres;
use handfast_chaos::{PATIENCE, Proxy, eventually};
use handfast_coordinator::{Coordinator, Transaction};
use handfast_triggers::{Fault, Received, Trigger};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::scene::*;

#[tokio::test]
async fn status_leads_from_a_crash_to_health_in_three_commands() {
    let scene = Scene::new().await;
    scene.crash_at(DECIDED).await;
    assert_snapshot(
        &scene.fails("status", 5, "needs attention").await,
        "
log           $, ok
coordinators  none running
resource      db: ok, 1 prepared
resource      mq: ok, 1 prepared
in doubt      1, the oldest for # s
heuristic     0
foreign       0
next          handfast recover
",
    );
    let report = scene.json("recover").await;
    assert_eq!(
        (&report["committed"], &report["in_doubt"]),
        (&json!(2), &json!([]))
    );
    assert!(scene.ok("status").await.ends_with("\nhealthy\n"));
    assert_eq!(scene.effects().await, (1, 1));
}

#[tokio::test]
async fn list_shows_the_locks_and_the_sessions_that_they_block() {
    let scene = Scene::new().await;
    scene.crash_at(UNDECIDED).await;
    let url = format!("{}?application_name=checkout", scene.db);
    let blocked = tokio::spawn(async move { execute(&url, "insert into t values ('a')").await });
    eventually("the insert to wait", async || {
        scene.only_case().await["branches"][0]["blocks"] != json!([])
    })
    .await;
    assert_snapshot(
        &scene.ok("list").await,
        "
1-$  recoverable, # s old
  owner       handfast, dead
  decision    none seen
  branch      db: prepared as 1212568404:$.1-$:db
    holds     RowExclusiveLock on t
    blocks    pid #, role postgres, checkout, for # s
  branch      mq: prepared as 1212568404:$.1-$:mq
    holds     RowExclusiveLock on handfast.messages
  why         its owner left it undecided; recovery will roll it back on db, mq
  next        handfast recover

transactions listed: 1
",
    );
    scene.ok("recover").await;
    blocked.await.unwrap();
}

#[tokio::test]
async fn looking_changes_nothing() {
    let scene = Scene::new().await;
    let status = scene.fails("status", 2, "no log in schema").await;
    assert!(status.ends_with("handfast migrate\n"), "{status}");
    let schemas = "select count(*) from pg_namespace where nspname = 'handfast'";
    assert_eq!(number(&scene.log, schemas).await, 0);

    let id = scene.crash_at(DECIDED).await;
    // xmin moves with any write, even one that changes no value.
    let rows = ["log", "incarnations", "decisions"]
        .map(|table| format!("(select string_agg(xmin || t::text, '') from handfast.{table} t)"));
    let before = text(&scene.log, &rows.join(" || ")).await;
    scene.fails("status", 5, "").await;
    scene.ok("list").await;
    scene.ok(&format!("show {id}")).await;
    let plan = scene.ok("recover --dry-run").await;
    assert!(plan.contains("recovery will commit it on db, mq"), "{plan}");
    assert_eq!(text(&scene.log, &rows.join(" || ")).await, before);
    assert_eq!(prepared(&scene.db).await + prepared(&scene.mq).await, 2);
    assert_eq!(number(&scene.db, schemas).await, 0);
}

#[tokio::test]
async fn a_silent_server_is_unreachable_and_the_rest_still_prints() {
    let scene = Scene::new().await;
    let id = scene.crash_at(DECIDED).await;
    let proxy = Proxy::to(&scene.db).await.unwrap();
    proxy.black_hole();
    scene.point(&scene.log, Some(&proxy.url_for(&scene.db)));
    let (status, list, dry_run) = tokio::join!(
        scene.fails("status", 3, "resource db: no answer within 5"),
        scene.json("list"),
        scene.fails("recover --dry-run", 3, "resource db")
    );
    assert!(
        status.contains("db: UNREACHABLE") && status.contains("mq: ok, 1 prepared"),
        "{status}"
    );
    assert_eq!(list["resources"][0]["prepared"], json!(null));
    assert_eq!(list["transactions"][0]["state"], "waiting");
    assert_eq!(list["transactions"][0]["branches"][0]["state"], "unknown");
    assert!(
        dry_run.contains("it committed, and waits for resource db"),
        "{dry_run}"
    );

    proxy.refuse();
    scene.point(&proxy.url_for(&scene.log), Some(&scene.db));
    let password = Postgres::shared().await.unwrap().password();
    for command in ["list", "recover --dry-run", &format!("show {id}")] {
        let mut command = scene.command(command);
        let output = command.env("RUST_LOG", "trace").output().await.unwrap();
        let all = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(3), "{all}");
        assert!(
            all.contains("db: prepared") && all.contains("waits for the log"),
            "{all}"
        );
        assert!(!all.contains(password), "{all}");
    }
}

#[tokio::test]
async fn show_answers_for_a_finished_transaction_and_never_guesses() {
    let scene = Scene::new().await;
    let id = scene.crash_at(UNDECIDED).await;
    assert_eq!(scene.json("show 1").await["outcome"], "pending");
    scene.ok("recover").await;
    assert_snapshot(
        &scene.ok(&format!("show {}", id[..6].to_uppercase())).await,
        "
1-$  finished, # s old
  owner       handfast, dead
  decision    abort
  why         it rolled back
  outcome     rolled back
",
    );
    let unheard_of = scene.json("show 7-00000000000000ab").await;
    assert_eq!(unheard_of["outcome"], "no_record");
    scene.fails("show 99", 1, "no transaction matches").await;

    scene.point(&scene.log, Some(&format!("{}_missing", scene.db)));
    assert_eq!(scene.json(&format!("show {id}")).await["state"], "waiting");
}

#[tokio::test]
async fn a_slow_owner_counts_as_stuck_only_after_a_while() {
    let scene = Scene::new().await;
    let mut worker = scene.pause_at(UNDECIDED).await;
    // However loaded the machine, its lease must not lapse.
    let pin = "update handfast.incarnations set expires_at = now() + '1 h', renewals = 1e6 where not is_retired";
    execute(&scene.log, pin).await;
    let case = scene.only_case().await;
    let is_young = case["age_seconds"].as_f64().unwrap() < 5.0;
    assert_eq!(case["state"] == "running", is_young, "{case}");
    let refusal = "its owner is alive";
    scene
        .fails("resolve 1- --commit --force --yes", 1, refusal)
        .await;
    eventually("it to count", async || {
        scene.json("status").await["in_doubt"] == 1
    })
    .await;
    assert!(
        scene
            .fails("recover --dry-run", 5, "")
            .await
            .contains(refusal)
    );

    scene.ok("resolve 1- --rollback --yes").await;
    worker.write("\n").await.unwrap();
    worker.says("rolled back a").await.unwrap();
}

#[tokio::test]
async fn other_managers_branches_are_labelled_and_cannot_drive_the_terminal() {
    let scene = Scene::new().await;
    scene.ok("migrate").await;
    // A gid is unique across the server.
    let tag = text(
        &scene.db,
        "select encode(current_database()::text::bytea, 'base64')",
    )
    .await;
    for gid in [
        format!("131077_{tag}_Ag=="),
        format!("1096044365_{tag}_Ag=="),
        format!("1114926712_{tag}_Ag=="),
        format!("\x1b[2J\u{9b}\nhealthy {tag}"),
    ] {
        execute(&scene.db, &format!("begin; prepare transaction '{gid}'")).await;
    }
    let (list, json) = (scene.ok("list").await, scene.ok("list --json").await);
    for label in ["Narayana", "Atomikos", "Bitronix", "plain gid"] {
        assert!(list.contains(&format!("owner       {label}\n")), "{list}");
    }
    assert!(list.contains(r"\u{1b}[2J\u{9b}\nhealthy"), "{list}");
    assert!(!format!("{list}{json}").contains(['\x1b', '\u{9b}']));
    assert_eq!(scene.json("status").await["foreign"], 4);
    scene.fails("show x-", 1, "is ambiguous").await;
    scene.ok("recover").await;
    assert_eq!(prepared(&scene.db).await, 4);

    // The server quotes the name in its error, which is logged as a warning too.
    scene.point(&scene.log, Some(&format!("{}%1b", scene.db)));
    let errors = scene.run("recover", "").await.stderr;
    assert!(
        errors.contains("WARN") && !errors.contains('\x1b'),
        "{errors}"
    );
}

#[tokio::test]
async fn status_names_live_coordinators_and_suspended_triggers() {
    async fn handle(_: &Transaction, _: Received) -> Result<(), Fault> {
        Ok(())
    }
    let scene = Scene::new().await;
    let mq = scene.broker();
    let builder = Coordinator::builder("billing", &scene.log).lease(PATIENCE / 10);
    let coordinator = builder.register(&mq).start().await.unwrap();
    let trigger = Trigger::new("bill")
        .from(&mq, "in")
        .start(&coordinator, handle);
    let trigger = trigger.await.unwrap();
    assert!(
        scene
            .ok("status")
            .await
            .contains("coordinators  billing (1)\n")
    );
    trigger.suspend().await;
    eventually("the suspension", async || {
        scene.json("status").await["is_healthy"] == false
    })
    .await;
    let status = scene.fails("status", 6, "a trigger is suspended").await;
    assert!(
        status.contains("suspended     billing/bill, for "),
        "{status}"
    );
    trigger.shutdown(Duration::ZERO).await.unwrap();
}

#[tokio::test]
async fn the_sidecar_waits_for_the_log_and_recovers() {
    let scene = Scene::new().await;
    scene.crash_at(DECIDED).await;
    let proxy = Proxy::to(&scene.log).await.unwrap();
    proxy.refuse();
    scene.point(&proxy.url_for(&scene.log), Some(&scene.db));
    let (mut sidecar, mut watcher) = (
        scene.spawn("recover --watch"),
        scene.spawn("status --watch"),
    );
    watcher.says("log           UNREACHABLE").await.unwrap();
    eventually("a complaint", async || {
        sidecar.errors().contains("decision log")
    })
    .await;
    proxy.heal();
    sidecar.says("branches committed: 2").await.unwrap();
    watcher.says("healthy").await.unwrap();
    for process in [&mut sidecar, &mut watcher] {
        process.signal(Signal::SIGTERM);
        process.succeeds().await.unwrap();
    }
    assert_eq!(scene.effects().await, (1, 1));
}

#[tokio::test]
async fn a_closed_pipe_is_no_failure() {
    let scene = Scene::new().await;
    scene.ok("migrate").await;
    for arguments in [
        "status --watch",
        "list --json",
        "completions zsh",
        "migrate --print",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = scene.command(arguments);
        let child = command
            .stdout(writer)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let output = tokio::time::timeout(PATIENCE, child.wait_with_output()).await;
        let output = output.unwrap().unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{arguments}: {output:?}"
        );
    }
}
