//! The two acknowledgement modes, and the redelivery count.

use handfast::{Acknowledge, Destination, Fault, Received, Source, Transaction, Trigger};
use handfast_chaos::Proxy;

use crate::rig::{MILLISECOND, Rig, Site, number, numbers, on_every_broker, on_xa_brokers, store};

async fn note_delivery(tx: &Transaction, rig: Rig, n: Received<i32>) -> Result<(), Fault> {
    let (count, flag) = (n.redeliveries(), n.is_redelivered());
    rig.note(format!(
        "{} count {count} {flag} attempt {}",
        *n,
        n.attempt()
    ));
    rig.store(tx, *n).await
}

#[tokio::test]
async fn the_receive_the_row_and_the_send_commit_together_or_not_at_all() {
    on_every_broker(async |rig| {
        rig.send(numbers(0..5)).await;
        let handler = async |tx: &Transaction, rig: Rig, n: Received<i32>| {
            rig.store(tx, *n).await?;
            match *n {
                2 => Err("no".into()),
                _ => Ok(()),
            }
        };
        let counts = rig.drain(rig.trigger(), handler).await;
        assert_eq!((counts.handled, counts.dead_lettered), (4, 1));
        rig.assert_stored([0, 1, 3, 4]).await;
        assert_eq!(rig.waiting("in").await, [0; 0]);
        assert_eq!(rig.waiting("in.dead").await, [2]);
    })
    .await;
}

#[tokio::test]
async fn what_is_unacknowledged_at_a_close_comes_back_flagged_and_counted() {
    on_every_broker(async |rig| {
        rig.send([number(7)]).await;
        for (round, mode) in [Acknowledge::Xa, Acknowledge::Auto].into_iter().enumerate() {
            let hang = async |_: &Transaction, rig: Rig, n: Received| {
                rig.note(format!("count {} {}", n.redeliveries(), n.is_redelivered()));
                std::future::pending().await
            };
            let running = rig.start(rig.trigger().acknowledge(mode), hang).await;
            rig.await_note(&format!("count {} {}", rig.shown(round), round > 0))
                .await;
            running.shutdown(MILLISECOND).await.unwrap();
        }
        rig.drain(rig.trigger(), note_delivery).await;
        let last = format!("7 count {} true attempt 1", rig.shown(2));
        assert_eq!(rig.notes()[2..], [last]);
    })
    .await;
}

#[tokio::test]
async fn a_retry_raises_the_attempt_and_not_the_redelivery_count() {
    on_every_broker(async |rig| {
        rig.send([number(1)]).await;
        let handler = async |tx: &Transaction, rig: Rig, n: Received<i32>| {
            note_delivery(tx, rig, n.clone()).await?;
            match n.attempt() {
                1 => Err(Fault::transient("busy")),
                _ => Ok(()),
            }
        };
        rig.drain(rig.trigger(), handler).await;
        assert_eq!(
            rig.notes(),
            [1, 2].map(|attempt| format!("1 count {} false attempt {attempt}", rig.shown(0)))
        );
    })
    .await;
}

/// The link to the broker breaks while message 20 is in its handler.
async fn break_the_link(rig: &Rig, mode: Acknowledge, has_history: bool) -> Vec<i32> {
    let proxy = Proxy::to(&rig.site.mq).await.unwrap();
    let mq = proxy.url_for(&rig.site.mq);
    let behind = Site {
        mq,
        ..rig.site.clone()
    }
    .start()
    .await;
    rig.send(numbers(0..40)).await;
    let mut trigger = behind.trigger().acknowledge(mode).until_empty();
    if has_history {
        trigger = trigger.deduplicate(crate::rig::HOUR);
    }
    let handler = async |tx: &Transaction, rig: Rig, n: Received<i32>| {
        if *n == 20 && rig.note("holding") == 1 {
            rig.await_note("broken").await;
        }
        rig.execute(tx, &format!("insert into t (n) values ({})", *n))
            .await
    };
    let running = behind.start(trigger, handler).await;
    behind.await_note("holding").await;
    proxy.refuse();
    proxy.reset();
    behind.note("broken");
    crate::rig::await_suspension(&running, "outage").await;
    proxy.heal();
    running.wait().await.unwrap();
    behind.stop().await;
    rig.rows().await
}

#[tokio::test]
async fn a_broker_failure_repeats_nothing_under_xa() {
    on_every_broker(async |rig| {
        let rows = break_the_link(&rig, Acknowledge::Xa, false).await;
        assert_eq!(rows, Vec::from_iter(0..40));
    })
    .await;
}

#[tokio::test]
async fn a_broker_failure_repeats_one_message_under_auto() {
    on_xa_brokers(async |rig| {
        let rows = break_the_link(&rig, Acknowledge::Auto, false).await;
        assert_eq!(rows, Vec::from_iter((0..=20).chain(20..40)));
    })
    .await;
}

#[tokio::test]
async fn the_history_takes_that_repeat_away() {
    on_every_broker(async |rig| {
        let rows = break_the_link(&rig, Acknowledge::Auto, true).await;
        assert_eq!(rows, Vec::from_iter(0..40));
    })
    .await;
}

#[tokio::test]
async fn a_subscription_exists_once_start_returns_and_has_a_dead_letter_queue() {
    on_every_broker(async |rig| {
        let source = Source::subscription(&rig.site.name, "in");
        let trigger = Trigger::new("audit").from(&rig.mq, source).concurrency(2);
        let running = rig.start(trigger.state(rig.clone()), store).await;
        let publish = rig.coordinator.run(async |tx| {
            for message in [handfast::Message::text("x"), number(1)] {
                let topic = Destination::topic(&rig.site.name);
                tx.enlist(&rig.mq).await?.send(topic, message).await?;
            }
            Ok(())
        });
        publish.await.unwrap();
        rig.await_rows(1).await;
        handfast_chaos::eventually("a dead letter", async || {
            rig.dead().await == ["x Unreadable"]
        })
        .await;
        running.shutdown(crate::rig::HOUR).await.unwrap();
    })
    .await;
}
