//! Postgres as the database, and the built-in broker.

use handfast_chaos::orders::Layout;
use handfast_chaos::servers::Postgres;

use crate::harness::CommitPath::{self, LastResource, OnePhase, TwoPhase};
use crate::harness::Trials;

async fn pause(server: &Postgres, path: CommitPath) -> Trials {
    let log = server.fresh_database().await.unwrap();
    let broker = server.fresh_database().await.unwrap();
    let database = Some(match path {
        OnePhase => broker.clone(),
        LastResource => log.clone(),
        TwoPhase => server.fresh_database().await.unwrap(),
    });
    Trials::pause(
        &Layout {
            log,
            broker,
            database,
        },
        path,
    )
    .await
}

async fn paused(path: CommitPath) -> Trials {
    pause(Postgres::shared().await.unwrap(), path).await
}

#[tokio::test]
async fn one_phase_survives_a_kill_at_every_step() {
    paused(OnePhase).await.kill_the_workers().await;
}

#[tokio::test]
async fn two_phase_survives_a_kill_at_every_step() {
    paused(TwoPhase).await.kill_the_workers().await;
}

#[tokio::test]
async fn last_resource_survives_a_kill_at_every_step() {
    paused(LastResource).await.kill_the_workers().await;
}

#[tokio::test]
async fn one_phase_survives_a_freeze_at_every_step() {
    paused(OnePhase).await.freeze_the_workers().await;
}

#[tokio::test]
async fn two_phase_survives_a_freeze_at_every_step() {
    paused(TwoPhase).await.freeze_the_workers().await;
}

#[tokio::test]
async fn last_resource_survives_a_freeze_at_every_step() {
    paused(LastResource).await.freeze_the_workers().await;
}

#[tokio::test]
async fn every_path_survives_a_crash_of_log_queues_and_rows_at_every_step() {
    // A crash of the server alone loses nothing that it has handed to the kernel.
    let builder = Postgres::builder()
        .set("fsync", "off")
        .set("max_connections", 1000);
    let server = builder.start().await.unwrap();
    for path in [OnePhase, TwoPhase, LastResource] {
        let restart = async { server.restart().await.unwrap() };
        pause(&server, path).await.kill_the_servers(restart).await;
    }
}
