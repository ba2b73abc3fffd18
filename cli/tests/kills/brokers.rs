//! ActiveMQ Classic, and Artemis under `./dev test --all`, as the broker.

use handfast_chaos::orders::{Layout, Orders};
use handfast_chaos::servers::{ActiveMq, Postgres, Product};

use crate::harness::CommitPath::{self, LastResource, OnePhase, TwoPhase};
use crate::harness::Trials;

async fn pause(broker: &str, path: CommitPath) -> Trials {
    let postgres = Postgres::shared().await.unwrap();
    let log = postgres.fresh_database().await.unwrap();
    let database = match path {
        OnePhase => None,
        LastResource => Some(log.clone()),
        TwoPhase => Some(postgres.fresh_database().await.unwrap()),
    };
    let broker = broker.to_owned();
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

#[tokio::test]
async fn every_path_survives_a_kill_at_every_step() {
    for url in ActiveMq::shared_urls().await.unwrap() {
        for path in [OnePhase, TwoPhase, LastResource] {
            pause(&url, path).await.kill_the_workers().await;
        }
    }
}

#[tokio::test]
async fn last_resource_survives_a_freeze_at_every_step() {
    for url in ActiveMq::shared_urls().await.unwrap() {
        pause(&url, LastResource).await.freeze_the_workers().await;
    }
}

#[tokio::test]
#[ignore = "slow: `./dev test --all` runs it"]
async fn every_path_survives_a_crash_of_the_broker_at_every_step_and_one_with_the_worker_too() {
    for &product in Product::covered() {
        let server = ActiveMq::start(product).await.unwrap();
        let (url, restart) = (server.url(), async || server.restart().await.unwrap());
        for path in [OnePhase, TwoPhase, LastResource] {
            pause(&url, path).await.kill_the_servers(restart()).await;
        }
        pause(&url, TwoPhase)
            .await
            .kill_the_workers_and(restart())
            .await;
    }
}

#[tokio::test]
async fn a_queue_is_not_drained_while_a_dead_workers_branch_hides_its_last_message() {
    for broker in ActiveMq::shared_urls().await.unwrap() {
        let log = Postgres::shared()
            .await
            .unwrap()
            .fresh_database()
            .await
            .unwrap();
        let layout = Layout {
            database: Some(log.clone()),
            log,
            broker,
        };
        let orders = Orders::place(env!("CARGO_BIN_EXE_handfast").as_ref(), &layout, 1)
            .await
            .unwrap();
        let mut victim = orders.relay(&["--pause-at", "after-prepare:mq"]).unwrap();
        victim.says("paused").await.unwrap();
        victim.kill().await.unwrap();
        let mut successor = orders.relay(&[]).unwrap();
        successor.succeeds().await.unwrap();
        assert_eq!(orders.tally().await.unwrap().forwarded, 1);
    }
}

/// The campaign found this with `--broker activemq --db mysql --seed 108`. The second round shows
/// the broker's fault, so that the manual's remedy can go once Classic no longer needs it.
#[tokio::test]
async fn classic_delivers_everything_after_two_restarts_only_if_it_rebuilds_its_index() {
    let (mq, postgres) = tokio::join!(ActiveMq::start(Product::Classic), Postgres::shared());
    let (mq, log) = (
        mq.unwrap(),
        postgres.unwrap().fresh_database().await.unwrap(),
    );
    let layout = Layout {
        database: Some(log.clone()),
        log,
        broker: mq.url(),
    };
    for keeps_index in [false, true] {
        let restart = async || match keeps_index {
            true => mq.restart_on_old_index().await.unwrap(),
            false => mq.restart().await.unwrap(),
        };
        let program = env!("CARGO_BIN_EXE_handfast").as_ref();
        let orders = Orders::place(program, &layout, 5).await.unwrap();
        let mut victim = orders.relay(&["--pause-at", "before-commit:mq"]).unwrap();
        victim.says("paused").await.unwrap();
        victim.kill().await.unwrap();
        restart().await;
        orders.run(["recover"]).unwrap().succeeds().await.unwrap();
        mq.stop().await.unwrap();
        restart().await;
        orders.relay(&[]).unwrap().succeeds().await.unwrap();
        if keeps_index {
            assert_eq!(orders.stored().await.unwrap().unwrap().len(), 4);
            mq.restart().await.unwrap();
            orders.relay(&[]).unwrap().succeeds().await.unwrap();
        }
        let tally = orders.tally().await.unwrap();
        assert_eq!((tally.stored, tally.lost, tally.duplicated), (5, 0, 0));
    }
}
