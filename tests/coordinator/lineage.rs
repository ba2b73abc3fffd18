//! A log that is restored or fails over may have lost commit rows.

use std::time::Duration;

use handfast::{Postgres, participant::Enlist};
use handfast_chaos::eventually;
use handfast_chaos::servers::{Postgres as Server, Replication};

use crate::support::*;

async fn with_log_on(server: &Server) -> Urls {
    let urls = Urls {
        log: server.url(),
        ..Urls::new(Path::TwoPhase).await
    };
    urls.start().await.die().await;
    urls
}

async fn private_server() -> Server {
    Server::builder().set("fsync", "off").start().await.unwrap()
}

async fn assert_waits_for_an_operator(urls: &Urls) {
    let survivor = urls
        .start_with(2, |builder| builder.lease(Duration::from_millis(600)))
        .await;
    let report = survivor.coordinator.recover().await.unwrap();
    assert!(
        report.in_doubt[0]
            .reason
            .contains("may have lost its decision"),
        "{report:?}"
    );
    assert_eq!(urls.prepared().await, 2);
    // Processes that start afterwards are trusted, and work goes on.
    survivor.place(2).await.unwrap();
}

#[tokio::test]
async fn a_failover_to_a_synchronous_standby_needs_no_operator() {
    let primary = private_server().await;
    let standby = primary.standby(Replication::Synchronous).await.unwrap();
    let mut urls = with_log_on(&primary).await;
    strand(&urls, 1, false).await;
    primary.crash().await.unwrap();
    standby.promote().await.unwrap();
    urls.log = standby.url();
    assert!(
        urls.start()
            .await
            .coordinator
            .recover()
            .await
            .unwrap()
            .is_clean()
    );
    urls.assert_settles_at(0).await;
}

/// The campaign met this with `--broker postgres --db log --seed 101`.
#[tokio::test]
async fn a_promoted_standby_that_restarts_before_it_is_reached_looks_like_a_restore() {
    let primary = private_server().await;
    let standby = primary.standby(Replication::Synchronous).await.unwrap();
    let mut urls = with_log_on(&primary).await;
    strand(&urls, 1, false).await;
    primary.crash().await.unwrap();
    standby.promote().await.unwrap();
    standby.restart().await.unwrap();
    urls.log = standby.url();
    assert_waits_for_an_operator(&urls).await;
}

#[tokio::test]
async fn after_an_asynchronous_failover_a_missing_row_aborts_nothing() {
    let primary = private_server().await;
    let mut urls = with_log_on(&primary).await;
    strand(&urls, 1, false).await;
    let standby = primary.standby(Replication::Asynchronous).await.unwrap();
    // A standby has the primary's identity, and must not pass for it.
    let scan = Postgres::open("db", &standby.url())
        .unwrap()
        .participant()
        .recover()
        .await;
    assert!(scan.unwrap_err().to_string().contains("standby"));
    primary.crash().await.unwrap();
    standby.promote().await.unwrap();
    urls.log = standby.url();
    assert_waits_for_an_operator(&urls).await;
}

#[tokio::test]
async fn a_log_copied_to_another_database_aborts_nothing() {
    let server = private_server().await;
    let mut urls = with_log_on(&server).await;
    strand(&urls, 1, false).await;
    server.restart().await.unwrap();
    execute(
        &server.url_of("template1"),
        "create database copy template postgres",
    )
    .await;
    urls.log = server.url_of("copy");
    assert_waits_for_an_operator(&urls).await;
}

#[tokio::test]
async fn a_live_process_notices_a_log_that_has_gone_back_in_time() {
    let server = private_server().await;
    let urls = with_log_on(&server).await;
    strand(&urls, 1, false).await;
    let snapshot = server.snapshot().await.unwrap();
    let _witness = handfast::Coordinator::builder("witness", &urls.log)
        .start()
        .await
        .unwrap();
    server.restore(&snapshot).await.unwrap();
    let suspects = "select count(*) from handfast.incarnations where is_suspect";
    eventually("the witness to notice", async || {
        number(&urls.log, suspects).await > 0
    })
    .await;
    assert_waits_for_an_operator(&urls).await;
}

#[tokio::test]
async fn commits_are_flushed_even_if_the_server_defaults_to_asynchronous_commit() {
    let server = Server::builder()
        .set("synchronous_commit", "off")
        .set("wal_writer_delay", "10s")
        .start()
        .await
        .unwrap();
    for path in PATHS {
        let urls = Urls::on(&server, path).await;
        // Only the log is on this server, so that no PREPARE flushes the commit row by the way.
        let urls = match path {
            Path::OnePhase => urls,
            Path::LastResource => Urls {
                mq: database().await,
                ..urls
            },
            Path::TwoPhase => Urls {
                log: urls.log,
                ..Urls::new(path).await
            },
        };
        let rig = urls
            .start_with(2, |builder| builder.lease(Duration::from_secs(600)))
            .await;
        rig.place(1).await.unwrap();
        server.restart().await.unwrap();
        assert_eq!(urls.decisions().await, i64::from(path != Path::OnePhase));
        urls.assert_settles_at(1).await;
    }
}
