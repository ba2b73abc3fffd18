//! MariaDB, or MySQL under `./dev test --all`, as the database.

use handfast_chaos::orders::Layout;
use handfast_chaos::servers::{Flavor, MySql, Postgres};

use crate::harness::{CommitPath, Trials};

async fn pause(server: &MySql) -> Trials {
    let postgres = Postgres::shared().await.unwrap();
    let log = postgres.fresh_database().await.unwrap();
    let layout = Layout {
        // The rows must commit first, so the queues cannot be the last resource.
        broker: log.clone(),
        log,
        database: Some(server.fresh_database().await.unwrap()),
    };
    Trials::pause(&layout, CommitPath::TwoPhase).await
}

#[tokio::test]
async fn survives_a_kill_at_every_step() {
    pause(MySql::shared().await.unwrap())
        .await
        .kill_the_workers()
        .await;
}

#[tokio::test]
async fn survives_a_freeze_at_every_step() {
    pause(MySql::shared().await.unwrap())
        .await
        .freeze_the_workers()
        .await;
}

#[tokio::test]
#[ignore = "slow: `./dev test --all` runs it"]
async fn survives_a_crash_of_the_server_at_every_step_with_and_without_the_worker() {
    let server = MySql::start(Flavor::under_test()).await.unwrap();
    let restart = async || server.restart().await.unwrap();
    pause(&server).await.kill_the_servers(restart()).await;
    pause(&server).await.kill_the_workers_and(restart()).await;
}
