//! A live owner whose requests or replies go astray.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use handfast::{Error, ErrorKind, Options, Outcome};
use handfast_chaos::{eventually, servers};

use crate::support::*;

const ONE_PHASE_COMMIT: &str = "read_only;commit;";

#[tokio::test]
async fn a_lost_reply_to_the_deciding_write_is_settled_as_committed() {
    for (path, write) in [
        (Path::OnePhase, ONE_PHASE_COMMIT),
        (Path::LastResource, "record_commit("),
        (Path::TwoPhase, "record_commits("),
    ] {
        let urls = Urls::new(path).await;
        let (proxied, [log, db, _mq]) = urls.proxied().await;
        let rig = proxied.start().await;
        let tx = rig.written(1).await;
        let lost = if path == Path::TwoPhase { &log } else { &db }.lose_reply(write);
        tx.commit().await.unwrap();
        assert!(lost.has_fired());
        assert_eq!((urls.rows().await, urls.messages().await), (1, 1));
    }
}

#[tokio::test]
async fn a_commit_that_arrives_after_it_was_settled_as_rolled_back_has_no_effect() {
    for (path, write) in [
        (Path::OnePhase, ONE_PHASE_COMMIT),
        (Path::LastResource, "record_commit("),
    ] {
        let urls = Urls::new(path).await;
        let (proxied, [_log, db, _mq]) = urls.proxied().await;
        let rig = proxied.start().await;
        let tx = rig.written(1).await;
        let held = db.hold(write);
        let commit = tokio::spawn(tx.commit());
        held.fired().await;
        db.reset();
        assert_rolled_back(commit.await.unwrap(), "resource db");
        held.release();
        // This waits for the late request's transaction to end.
        eventually("the order to be placed again", async || {
            rig.place(1).await.is_ok()
        })
        .await;
        urls.assert_settles_at(1).await;
    }
}

#[tokio::test]
async fn a_one_phase_commit_that_cannot_be_settled_is_unknown() {
    let urls = Urls::new(Path::OnePhase).await;
    let (proxied, [_log, db, _mq]) = urls.proxied().await;
    let rig = proxied.start().await;
    let tx = rig.written(1).await;
    let held = db.hold(ONE_PHASE_COMMIT);
    let commit = tokio::spawn(tx.commit());
    held.fired().await;
    db.refuse();
    db.reset();
    held.release();
    assert_eq!(
        commit.await.unwrap().unwrap_err().kind(),
        ErrorKind::Unknown
    );
    urls.assert_settles_at(1).await;
}

#[tokio::test]
async fn a_crash_never_makes_another_transactions_commit_pass_for_ours() {
    let server = servers::Postgres::builder()
        .set("wal_writer_delay", "10s")
        .start()
        .await
        .unwrap();
    let urls = Urls::on(&server, Path::OnePhase).await;
    let (proxied, [_log, db, _mq]) = urls.proxied().await;
    let rig = proxied
        .start_with(2, |builder| builder.lease(Duration::from_secs(600)))
        .await;
    rig.place(0).await.unwrap();
    let tx = rig.written(1).await;
    let held = db.hold(ONE_PHASE_COMMIT);
    let commit = tokio::spawn(tx.commit());
    held.fired().await;
    db.refuse();
    server.restart().await.unwrap();
    // These take the transaction ids that the crash wiped out.
    execute(
        &urls.db,
        &"begin; select pg_current_xact_id(); commit;".repeat(20),
    )
    .await;
    db.reset();
    db.heal();
    assert!(commit.await.unwrap().is_err());
    urls.assert_settles_at(1).await;
}

#[tokio::test]
async fn an_unknown_outcome_can_be_looked_up_long_after_and_is_never_run_again() {
    let urls = Urls::new(Path::TwoPhase).await;
    let (proxied, [log, _db, _mq]) = urls.proxied().await;
    let rig = Arc::new(
        proxied
            .start_with(2, |builder| builder.retention(Duration::ZERO))
            .await,
    );
    let held = log.hold("record_commits");
    let placing = tokio::spawn({
        let rig = rig.clone();
        async move { rig.place(1).await }
    });
    held.fired().await;
    log.refuse();
    log.reset();
    held.release();
    let Err(Error::Unknown { id, .. }) = placing.await.unwrap() else {
        panic!("the outcome was guessed")
    };
    assert_eq!((urls.rows().await, urls.prepared().await), (0, 2));

    log.heal();
    urls.assert_settles_at(1).await;
    rig.place(2).await.unwrap();
    eventually("only the kept row to remain", async || {
        urls.decisions().await == 1
    })
    .await;
    assert_eq!(
        rig.coordinator.outcome(id).await.unwrap(),
        Outcome::Committed
    );
}

#[tokio::test]
async fn with_the_log_unreachable_one_phase_commits_go_on_and_others_roll_back() {
    let urls = Urls::new(Path::TwoPhase).await;
    let (proxied, [log, _db, _mq]) = urls.proxied().await;
    let rig = proxied.start().await;
    log.refuse();
    log.reset();
    assert_eq!(
        assert_rolled_back(rig.place(1).await, "decision log").kind(),
        ErrorKind::Unavailable
    );
    rig.coordinator
        .run(async |tx| rig.announce(tx, 1).await)
        .await
        .unwrap();
    assert_eq!(
        (
            urls.rows().await,
            urls.messages().await,
            urls.prepared().await
        ),
        (0, 1, 0)
    );
}

#[tokio::test]
async fn backends_that_die_after_prepare_or_during_commit_prepared_raise_no_alarm() {
    let urls = Urls::new(Path::TwoPhase).await;
    let (proxied, [log, db, _mq]) = urls.proxied().await;
    let rig = proxied.start().await;
    rig.place(0).await.unwrap();
    let terminate = "select pg_terminate_backend(pid) from pg_stat_activity
                     where datname = current_database() and pid <> pg_backend_pid()";
    for (n, proxy, request) in [(1, &log, "record_commits"), (2, &db, "commit prepared")] {
        let held = proxy.hold(request);
        let commit = tokio::spawn(rig.written(n).await.commit());
        held.fired().await;
        execute(&urls.db, terminate).await;
        held.release();
        commit.await.unwrap().unwrap();
        assert_eq!(urls.rows().await, i64::from(n) + 1);
    }
    let lost = db.lose_reply("commit prepared");
    rig.place(3).await.unwrap();
    assert!(lost.has_fired());
    assert_eq!((urls.rows().await, urls.messages().await), (4, 4));
    assert!(rig.coordinator.recover().await.unwrap().is_clean());
}

#[tokio::test]
async fn cancelling_one_caller_of_a_grouped_log_write_hurts_nobody() {
    let urls = Urls::new(Path::TwoPhase).await;
    let (proxied, [log, _db, _mq]) = urls.proxied().await;
    let rig = proxied.start().await;
    // With both writers held, the rest must share a batch.
    let (mut holds, mut commits) = (Vec::new(), Vec::new());
    for n in 0..8 {
        let held = (n < 2).then(|| log.hold("record_commits"));
        commits.push(tokio::spawn(rig.written(n).await.commit()));
        if let Some(held) = held {
            held.fired().await;
            holds.push(held);
        }
    }
    eventually("all to prepare", async || urls.prepared().await == 16).await;
    commits.remove(4).abort();
    holds.iter().for_each(|held| held.release());
    join_all(commits)
        .await
        .into_iter()
        .for_each(|result| result.unwrap().unwrap());
    urls.assert_settles_at(8).await;
    let flushes = number(
        &urls.log,
        "select count(distinct xmin::text) from handfast.decisions",
    )
    .await;
    assert!(flushes < 8, "{flushes} flushes for 8 rows");
}

#[tokio::test]
async fn a_prepare_that_lands_after_the_timeouts_rollback_is_swept() {
    let urls = Urls::new(Path::TwoPhase).await;
    let (proxied, [_log, _db, mq]) = urls.proxied().await;
    let rig = proxied.start().await;
    rig.place(0).await.unwrap();
    let tx = rig
        .coordinator
        .begin_with(&Options::default().timeout(Duration::from_secs(2)))
        .unwrap();
    rig.write(&tx, 1).await.unwrap();
    let (id, held) = (tx.id(), mq.hold("prepare transaction"));
    assert_rolled_back(tx.commit().await, "timed out");
    assert_eq!(urls.prepared().await, 0);
    held.release();
    held.answered().await;
    eventually("the abort row", async || {
        rig.coordinator.outcome(id).await.unwrap() == Outcome::RolledBack
    })
    .await;
    urls.assert_settles_at(1).await;
}

#[tokio::test]
async fn a_database_that_stops_before_phase_two_commits_when_it_is_back_and_messages_wait() {
    let server = servers::Postgres::start().await.unwrap();
    let mut urls = Urls::new(Path::TwoPhase).await;
    urls.db = Urls::on(&server, Path::OnePhase).await.db;
    let (proxied, [log, _db, _mq]) = urls.proxied().await;
    let rig = proxied.start().await;
    let held = log.hold("record_commits");
    let commit = tokio::spawn(rig.written(1).await.commit());
    held.fired().await;
    server.crash().await.unwrap();
    held.release();
    commit.await.unwrap().unwrap();

    let report = urls.start().await.coordinator.recover().await.unwrap();
    assert!(
        report.in_doubt[0].reason.contains("waits for resource db"),
        "{report:?}"
    );
    assert_eq!(urls.messages().await, 0);
    server.restart().await.unwrap();
    urls.assert_settles_at(1).await;
}
