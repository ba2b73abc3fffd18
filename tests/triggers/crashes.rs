//! Processes that die. Each test runs a copy of itself as the process that does.

use std::sync::Arc;

use handfast::participant::Enlist;
use handfast::{Fault, Received, Transaction};
use handfast_chaos::Worker;
use handfast_chaos::steps::{Call, Hook, Moment, Step};
use tokio::process::Command;

use crate::rig::{Rig, Site, numbers, on_every_broker, on_xa_brokers, store};

const SITE: &str = "HANDFAST_TEST_SITE";
const DIED: i32 = 86;

fn site_of_parent() -> Option<Site> {
    Some(serde_json::from_str(&std::env::var(SITE).ok()?).unwrap())
}

/// Runs the test of this name as a child, and returns whether it died.
async fn child_dies(test: &str, site: &Site) -> bool {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &format!("crashes::{test}")]);
    command.env(SITE, serde_json::to_string(site).unwrap());
    let mut child = Worker::spawn(&mut command).unwrap();
    let code = child.exit_code().await.unwrap();
    assert!(matches!(code, Some(0 | DIED)), "{:?}", child.lines(""));
    code == Some(DIED)
}

#[tokio::test]
async fn a_message_that_keeps_killing_the_process_is_dead_lettered_and_its_neighbours_are_not() {
    async fn handler(tx: &Transaction, rig: Rig, n: Received<i32>) -> Result<(), Fault> {
        if *n == 3 {
            std::process::exit(DIED);
        }
        rig.store(tx, *n).await
    }
    if let Some(site) = site_of_parent() {
        let rig = site.start().await;
        rig.drain(rig.trigger().batch(8), handler).await;
        return rig.stop().await;
    }
    on_every_broker(async |rig| {
        rig.send(numbers(0..8)).await;
        let test =
            "a_message_that_keeps_killing_the_process_is_dead_lettered_and_its_neighbours_are_not";
        let mut deaths = 0;
        while child_dies(test, &rig.site).await {
            deaths += 1;
            assert!(deaths < 8, "{}", rig.site.name);
        }
        // With only a flag to go by, the first redelivery already runs alone.
        let fewest = if rig.site.mq.starts_with("amqp") {
            4
        } else {
            5
        };
        assert!(deaths >= fewest, "{deaths} on {}", rig.site.name);
        assert_eq!(rig.dead().await, ["3 Crash"]);
        rig.assert_stored([0, 1, 2, 4, 5, 6, 7]).await;
        assert_eq!(rig.count("handfast.lone_runs").await, 0);
    })
    .await;
}

#[tokio::test]
async fn a_high_count_earns_a_run_alone_and_no_dead_letter() {
    on_xa_brokers(async |rig| {
        rig.send(numbers(0..6)).await;
        for _ in 0..6 {
            let (mut consumer, mut held) = (rig.mq.consume(rig.queue("in")).await.unwrap(), vec![]);
            while held.len() < 6 {
                held.push(consumer.receive().await.unwrap());
            }
        }
        let running = Arc::new(tokio::sync::Mutex::new(()));
        let handler = async move |tx: &Transaction, rig: Rig, batch: Vec<Received<i32>>| {
            let _alone = running.try_lock()?;
            rig.note(format!(
                "{} with count {}",
                batch.len(),
                batch[0].redeliveries()
            ));
            rig.store(tx, *batch[0]).await
        };
        rig.drain(rig.trigger().batch(2).concurrency(3), handler)
            .await;
        assert_eq!(rig.notes(), ["1 with count 6"; 6]);
        rig.assert_stored(0..6).await;
    })
    .await;
}

#[tokio::test]
async fn a_serial_trigger_keeps_its_order_when_a_replica_dies_with_a_message_in_doubt() {
    if let Some(site) = site_of_parent() {
        let prepares = std::sync::atomic::AtomicU32::new(0);
        let hook = Hook::new(move |step| {
            let is_prepared = step == Step::new(Moment::After, Call::Prepare, "mq");
            if is_prepared && prepares.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == 2 {
                std::process::exit(DIED);
            }
            async {}
        });
        let hooked = site.start_with(|it, mq| it.register_participant(hook.wrap(mq.participant())));
        let rig = hooked.await;
        rig.drain(rig.trigger(), store).await;
        return;
    }
    on_xa_brokers(async |rig| {
        // On Classic, this makes the message return well after its branch has left the list.
        let name = format!("sluggish.{}", rig.site.name);
        let rig = Site { name, ..rig.site }.start().await;
        rig.send(numbers(0..10)).await;
        let test = "a_serial_trigger_keeps_its_order_when_a_replica_dies_with_a_message_in_doubt";
        assert!(child_dies(test, &rig.site).await);
        rig.drain(rig.trigger(), store).await;
        assert_eq!(rig.rows().await, Vec::from_iter(0..10), "{}", rig.site.name);
        assert_eq!(rig.waiting("out").await, Vec::from_iter(0..10));
        rig.stop().await;
    })
    .await;
}
