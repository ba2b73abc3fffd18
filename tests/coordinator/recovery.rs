//! What a survivor does with the branches of others, and what it leaves alone.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use handfast::participant::Enlist;
use handfast::{Broker, Coordinator, ErrorKind, Outcome, Postgres};
use handfast_chaos::eventually;
use handfast_chaos::steps::{Call, Hook};

use crate::support::*;

#[tokio::test]
async fn a_survivor_follows_the_row_or_writes_an_abort_row() {
    for (is_decided, outcome) in [(true, Outcome::Committed), (false, Outcome::RolledBack)] {
        let urls = Urls::new(Path::TwoPhase).await;
        let id = strand(&urls, 1, is_decided).await;
        assert_eq!(urls.prepared().await, 2);
        let survivor = urls
            .start_with(1, |builder| builder.retention(Duration::ZERO))
            .await;
        // Recovery must not need the application's pool.
        let _only_connection = survivor.db.pool().acquire().await.unwrap();
        let report = survivor.coordinator.recover().await.unwrap();
        assert!(report.is_clean(), "{report:?}");
        assert_eq!(
            (report.committed, report.rolled_back),
            if is_decided { (2, 0) } else { (0, 2) }
        );
        assert_eq!(urls.prepared().await, 0);
        urls.assert_settles_at(is_decided.into()).await;
        assert_eq!(survivor.coordinator.outcome(id).await.unwrap(), outcome);
    }
}

#[tokio::test]
async fn an_owner_that_was_cut_off_past_its_lease_reports_what_the_survivor_decided() {
    for path in [Path::LastResource, Path::TwoPhase] {
        let urls = Urls::new(path).await;
        let (proxied, [log, db, _mq]) = urls.proxied().await;
        let owner = proxied
            .start_with(2, |builder| builder.lease(Duration::from_millis(300)))
            .await;
        let survivor = urls.start().await;
        let tx = owner.written(1).await;
        let (id, held) = (
            tx.id(),
            if path == Path::TwoPhase { &log } else { &db }.hold("record_commit"),
        );
        let commit = tokio::spawn(tx.commit());
        held.fired().await;
        log.black_hole();
        eventually("the survivor to roll back", async || {
            urls.prepared().await == 0
        })
        .await;
        held.release();
        log.heal();
        let error = assert_rolled_back(commit.await.unwrap(), "took this one for dead");
        assert_eq!(error.kind(), ErrorKind::Transient);
        for rig in [&owner, &survivor] {
            assert_eq!(
                rig.coordinator.outcome(id).await.unwrap(),
                Outcome::RolledBack
            );
        }
        urls.assert_settles_at(0).await;
    }
}

#[tokio::test]
async fn an_owner_that_finds_an_operators_commit_row_commits_as_a_recoverer_would() {
    let urls = Urls::new(Path::TwoPhase).await;
    let calls = Arc::new(Mutex::new(Vec::new()));
    let noted = calls.clone();
    let hook = Hook::new(move |step| {
        noted.lock().unwrap().push(step.call);
        async {}
    });
    let db = Postgres::open("db", &urls.db).unwrap();
    let mq = Broker::open("mq", &urls.mq).unwrap();
    let builder = Coordinator::builder("tests", &urls.log).register(&db);
    let coordinator = builder.start().await.unwrap();
    (coordinator.register_participant(hook.wrap(mq.participant()))).unwrap();
    let rig = Rig {
        coordinator,
        db,
        mq,
    };
    let tx = rig.written(1).await;
    let server = rig.mq.participant().recover().await.unwrap().server;
    let forced = format!(
        r#"insert into handfast.decisions (incarnation, sequence, is_commit, branches)
           values ({}, 1, true, '[{{"resource": "mq", "content": "messages", "server": "{server}"}}]')"#,
        rig.coordinator.incarnation()
    );
    execute(&urls.log, &forced).await;
    tx.commit().await.unwrap();
    assert_eq!((urls.rows().await, urls.messages().await), (1, 1));
    assert_eq!(urls.decisions().await, 1);
    assert!(!calls.lock().unwrap().contains(&Call::Commit));
}

#[tokio::test]
async fn an_abort_row_takes_no_other_transaction_of_its_group_commit_along() {
    let urls = Urls::new(Path::TwoPhase).await;
    let (proxied, [log, _db, _mq]) = urls.proxied().await;
    let rig = proxied.start().await;
    let abort = format!(
        "insert into handfast.decisions (incarnation, sequence, is_commit) values ({}, 4, false)",
        rig.coordinator.incarnation()
    );
    // Two writes are held up, so that the other four share the next.
    let (mut commits, mut holds) = (Vec::new(), Vec::new());
    for n in 1..=6 {
        let tx = rig.written(n).await;
        if n == 4 {
            execute(&urls.log, &abort).await;
        }
        let held = (n <= 2).then(|| log.hold("record_commits"));
        commits.push(tokio::spawn(tx.commit()));
        if let Some(held) = held {
            held.fired().await;
            holds.push(held);
        }
    }
    eventually("all to be prepared", async || urls.prepared().await == 12).await;
    drop(holds);
    for (n, commit) in (1..).zip(commits) {
        match n {
            4 => drop(assert_rolled_back(commit.await.unwrap(), "for dead")),
            _ => commit.await.unwrap().unwrap(),
        }
    }
    urls.assert_settles_at(5).await;
}

#[tokio::test]
async fn a_resource_that_hangs_stops_neither_start_up_nor_the_recovery_of_others() {
    let urls = Urls::new(Path::TwoPhase).await;
    strand(&urls, 1, true).await;
    let (proxied, [_log, _db, mq]) = urls.proxied().await;
    mq.black_hole();
    let survivor = proxied.start().await;
    eventually("the rows to commit", async || urls.rows().await == 1).await;
    let report = survivor.coordinator.recover().await.unwrap();
    assert_eq!(
        (report.unreachable[0].0.as_str(), report.in_doubt.len()),
        ("mq", 1)
    );
    mq.heal();
    urls.assert_settles_at(1).await;
}

#[tokio::test]
async fn recovery_reconnects_after_its_idle_connections_are_cut() {
    let urls = Urls::new(Path::TwoPhase).await;
    let (proxied, proxies) = urls.proxied().await;
    let survivor = proxied.start().await;
    assert!(survivor.coordinator.recover().await.unwrap().is_clean());
    proxies.iter().for_each(|proxy| proxy.reset());
    strand(&urls, 1, false).await;
    urls.assert_settles_at(0).await;
}

#[tokio::test]
async fn messages_wait_for_rows_that_this_process_cannot_see() {
    let urls = Urls::new(Path::TwoPhase).await;
    strand(&urls, 1, true).await;
    let mq = Broker::open("mq", &urls.mq).unwrap();
    let elsewhere = Postgres::open("db", &database().await).unwrap();
    let builder = || {
        Coordinator::builder("tests", &urls.log)
            .register(&mq)
            .lease(Duration::from_millis(600))
    };
    for (builder, reason) in [
        (builder(), "no resource of that name"),
        (builder().register(&elsewhere), "now leads to"),
    ] {
        let report = builder.start().await.unwrap().recover().await.unwrap();
        assert!(report.in_doubt[0].reason.contains(reason), "{report:?}");
        assert_eq!(urls.messages().await, 0);
    }

    // Two processes that each have one of the resources get there together.
    let db = Postgres::open("db", &urls.db).unwrap();
    let _with_rows = Coordinator::builder("tests", &urls.log)
        .register(&db)
        .start()
        .await
        .unwrap();
    let _with_messages = builder().start().await.unwrap();
    urls.assert_settles_at(1).await;
}

#[tokio::test]
async fn branches_of_other_managers_other_logs_and_unknown_owners_are_left_alone() {
    let urls = Urls::new(Path::TwoPhase).await;
    strand(
        &Urls {
            log: database().await,
            ..urls.clone()
        },
        1,
        false,
    )
    .await;
    let rig = urls
        .start_with(2, |builder| builder.lease(Duration::from_millis(600)))
        .await;
    let unique = rand::random::<u32>();
    for gid in [format!("plain{unique}"), format!("{unique}_AAE=_Ag==")] {
        execute(&urls.db, &format!("begin; prepare transaction '{gid}'")).await;
    }
    assert!(rig.coordinator.recover().await.unwrap().is_clean());

    let gid = format!(
        "handfast:{}.1-0000000000000001:db",
        rig.coordinator.log_id()
    );
    execute(&urls.db, &format!("begin; prepare transaction '{gid}'")).await;
    let report = rig.coordinator.recover().await.unwrap();
    assert!(
        report.in_doubt[0]
            .reason
            .contains("no record of the process"),
        "{report:?}"
    );
    assert_eq!((urls.prepared().await, urls.decisions().await), (5, 0));
}

#[tokio::test]
async fn a_branch_rolled_back_by_hand_is_recorded_as_damage() {
    let urls = Urls::new(Path::TwoPhase).await;
    let id = strand(&urls, 1, true).await;
    let log = format!(
        "{:016x}",
        number(&urls.log, "select id from handfast.log").await
    );
    execute(
        &urls.db,
        &format!("rollback prepared 'handfast:{log}.{id}:db'"),
    )
    .await;
    let report = urls.start().await.coordinator.recover().await.unwrap();
    assert_eq!((report.is_clean(), report.damaged), (false, vec![id]));
    assert_eq!(urls.prepared().await, 0);
}

#[tokio::test]
async fn a_slow_recoverers_abort_row_does_not_read_as_rolled_back() {
    let urls = Urls::new(Path::TwoPhase).await;
    let rig = urls
        .start_with(2, |builder| builder.retention(Duration::ZERO))
        .await;
    let tx = rig.written(1).await;
    let id = tx.id();
    tx.commit().await.unwrap();
    eventually("the row to be forgotten", async || {
        urls.decisions().await == 0
    })
    .await;
    execute(
        &urls.log,
        "select handfast.settle(id, 1, false, '[]') from handfast.incarnations",
    )
    .await;
    assert_eq!(urls.decisions().await, 1);
    assert_eq!(
        rig.coordinator.outcome(id).await.unwrap(),
        Outcome::NoRecord
    );
    assert!(rig.coordinator.recover().await.unwrap().is_clean());
}

#[tokio::test]
async fn a_commit_row_outlasts_its_retention_while_its_resource_cannot_be_scanned() {
    let urls = Urls::new(Path::TwoPhase).await;
    let (proxied, [_log, db, _mq]) = urls.proxied().await;
    let rig = proxied
        .start_with(2, |builder| {
            builder
                .retention(Duration::ZERO)
                .lease(Duration::from_secs(600))
        })
        .await;
    rig.place(1).await.unwrap();
    db.refuse();
    db.reset();
    rig.coordinator.shutdown(Duration::from_secs(60)).await;
    let survivor = proxied.start().await;
    assert!(!survivor.coordinator.recover().await.unwrap().is_clean());
    assert_eq!(urls.decisions().await, 1);
    db.heal();
    assert!(survivor.coordinator.recover().await.unwrap().is_clean());
    assert_eq!(urls.decisions().await, 0);
}
