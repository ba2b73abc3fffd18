//! Duplicate detection.

use handfast::{Condition, Fault, Joined, Message, Received, Transaction};
use handfast_chaos::eventually;
use handfast_chaos::servers::{PgBouncer, Postgres};

use crate::rig::{HOUR, MILLISECOND, Rig, Site, database, number, on_every_broker, store};

#[tokio::test]
async fn a_message_that_was_sent_twice_has_one_effect_within_the_window() {
    on_every_broker(async |rig| {
        let twice = |n: i32| [(); 2].map(|()| number(n).with_id(n.to_string()));
        rig.send([twice(1), twice(2)].concat()).await;
        let counts = rig
            .drain(rig.trigger().batch(3).deduplicate(HOUR), store)
            .await;
        assert_eq!((counts.handled, counts.duplicates), (2, 2));
        for message in twice(3) {
            rig.send([message]).await;
            rig.drain(rig.trigger().deduplicate(MILLISECOND), store)
                .await;
        }
        rig.assert_stored([1, 2, 3, 3]).await;

        let running = rig.start(rig.trigger().deduplicate(HOUR), store).await;
        eventually("the expired row to go", async || {
            rig.count("handfast.history where trigger <> 'mq'").await == 2
        })
        .await;
        running.shutdown(HOUR).await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_key_of_the_users_own_can_be_any_text() {
    on_every_broker(async |rig| {
        let long: String = (0..2000).map(|n| (n * 7919).to_string()).collect();
        let keys = ["a'\\", "a'\\", "\0", "\u{fffd}", &long, &long];
        let keyed = (0..)
            .zip(keys)
            .map(|(n, key)| number(n).with_property("key", key));
        rig.send(keyed.chain([number(6), number(7)])).await;
        let key = |message: &Message| Some(message.properties.get("key")?.as_str()?.to_owned());
        rig.drain(rig.trigger().deduplicate_by(HOUR, key), store)
            .await;
        rig.assert_stored([0, 2, 3, 4, 6, 7]).await;
    })
    .await;
}

#[tokio::test]
async fn two_processes_that_get_one_id_at_once_have_one_effect_even_if_the_first_fails() {
    async fn handler(tx: &Transaction, rig: Rig, n: Received<i32>) -> Result<(), Fault> {
        rig.store(tx, *n).await?;
        rig.note("running");
        let waiters =
            "pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'";
        if *n < 0 || n.message().properties.contains_key("waits") {
            eventually("the twin to wait", async || rig.count(waiters).await > 0).await;
        }
        (*n >= 0).then_some(()).ok_or("the first fails".into())
    }
    on_every_broker(async |rig| {
        for (id, first, second) in [("a", 1, 2), ("b", -3, 4)] {
            let (one, other) = (rig.site.start().await, rig.site.start().await);
            let key = |message: &Message| message.id.clone();
            let trigger = |rig: &Rig, queue| {
                let trigger = handfast::Trigger::new("twins").from(&rig.mq, rig.queue(queue));
                trigger
                    .concurrency(1)
                    .deduplicate_by(HOUR, key)
                    .state(rig.clone())
            };
            rig.send([number(first).with_id(id).with_property("waits", true)])
                .await;
            rig.send_to(&rig.queue("twin"), [number(second).with_id(id)])
                .await;
            tokio::join!(one.drain(trigger(&one, "in"), handler), async {
                one.await_note("running").await;
                other.drain(trigger(&other, "twin"), handler).await
            });
            tokio::join!(one.stop(), other.stop());
        }
        rig.assert_stored([1, 4]).await;
    })
    .await;
}

#[tokio::test]
async fn trigger_state_passes_through_pgbouncer() {
    let bouncer = PgBouncer::start(Postgres::shared().await.unwrap())
        .await
        .unwrap();
    let site = Site::new(database().await).await;
    let log = bouncer.url_for(&database().await);
    let rig = Site { log, ..site }.start().await;
    let part = |n: i32| {
        let message = number(n)
            .with_id(n.to_string())
            .with_activation((n / 2).to_string());
        message.with_document_type(["even", "odd"][n as usize % 2])
    };
    rig.send((0..10).chain(0..10).map(part)).await;
    let handler =
        async |tx: &Transaction, rig: Rig, joined: Joined| rig.store(tx, joined.get("odd")?).await;
    let trigger = rig.trigger().deduplicate(HOUR);
    rig.drain_conditions(trigger.when(Condition::all("pair", ["even", "odd"]), handler))
        .await;
    rig.assert_stored([1, 3, 5, 7, 9]).await;
}
