use std::time::{Duration, Instant};

use handfast::{ConsumerOptions, Destination, ErrorKind, Message};

use crate::support::{assert_fails, assert_quiet, drain, name, next, rigs, texts};

#[tokio::test]
async fn acknowledgements_sends_and_the_prepare_take_one_round_trip() {
    for direct in rigs().await {
        let (rig, proxy) = direct.proxied("").await;
        let (input, output) = (direct.queue_of("in", &["a", "b"]).await, name("out"));
        let mut consumer = rig.consume(&input).await;
        let (a, b) = (next(&mut consumer).await, next(&mut consumer).await);
        let before = proxy.round_trips();
        let test = rig
            .branch(&[&a, &b], &[(&output, "1"), (&output, "2")])
            .await;
        test.branch.end().await.unwrap();
        assert_quiet(&mut consumer).await;
        assert_eq!(proxy.round_trips(), before, "work is buffered");
        test.prepare().await.unwrap();
        assert_eq!(proxy.round_trips(), before + 1);
        test.branch.commit().await.unwrap();
        assert_eq!(proxy.round_trips(), before + 2);
        assert_eq!(direct.waiting(&output).await, ["1", "2"]);
    }
}

#[tokio::test]
async fn a_transaction_larger_than_the_buffer_arrives_whole_and_in_order() {
    for rig in rigs().await {
        let mut sent: Vec<_> = (0..6000).map(|n| n.to_string()).collect();
        sent[3000] = "x".repeat(5 << 20);
        let queue = name("large");
        rig.send(&queue, sent.iter().map(Message::text))
            .await
            .unwrap();
        let options = ConsumerOptions::default().with_prefetch(500);
        let mut consumer = rig.mq.consume_with(&queue, &options).await.unwrap();
        assert!(texts(&drain(&mut consumer, sent.len()).await) == sent);
    }
}

#[tokio::test]
async fn many_branches_share_a_small_pool_without_waiting_for_each_other() {
    for rig in rigs().await {
        let (rig, queue) = (rig.with("?connections=2"), name("pooled"));
        let mut open = Vec::new();
        for n in 0..10 {
            open.push(rig.branch(&[], &[(&queue, &n.to_string())]).await);
            open[n].prepare().await.unwrap();
        }
        for (n, test) in open.iter().enumerate() {
            match n % 2 {
                0 => test.branch.commit().await.unwrap(),
                _ => test.branch.rollback().await.unwrap(),
            };
        }
        let mut arrived = texts(&drain(&mut rig.consume(&queue).await, 5).await);
        arrived.sort();
        assert_eq!(arrived, ["0", "2", "4", "6", "8"]);
    }
}

#[tokio::test]
async fn higher_priorities_come_first() {
    for rig in rigs().await {
        let queue = name("priority");
        let messages = [1, 9, 4].map(|n| Message::text(n.to_string()).with_priority(n));
        rig.send(&queue, messages).await.unwrap();
        let arrived = drain(&mut rig.consume(&queue).await, 3).await;
        assert_eq!(texts(&arrived), ["9", "4", "1"]);
        assert_eq!(arrived[0].priority, 9);
    }
}

#[tokio::test]
async fn an_expired_message_is_not_delivered_even_if_it_was_prefetched() {
    for rig in rigs().await {
        let queue = name("expiry");
        let mut consumer = rig.consume(&queue).await;
        let lives = [("brief", 1), ("lasting", 3600)];
        let messages =
            lives.map(|(text, s)| Message::text(text).with_time_to_live(Duration::from_secs(s)));
        rig.send(&queue, messages).await.unwrap();
        tokio::time::sleep(Duration::from_millis(1100)).await;
        let arrived = drain(&mut consumer, 1).await;
        assert_eq!(texts(&arrived), ["lasting"]);
        assert!(arrived[0].expires_at.is_some());
        assert!(consumer.is_drained().await.unwrap());
    }
}

#[tokio::test]
async fn sends_that_leave_nothing_behind_still_commit() {
    for rig in rigs().await {
        let unheard = Destination::topic(name("unheard"));
        rig.send(unheard, [Message::text("anyone?")]).await.unwrap();

        let mut stale = Message::text("stale");
        stale.expires_at = Some(std::time::SystemTime::UNIX_EPOCH);
        let (test, queue) = (rig.branch(&[], &[]).await, name("stale"));
        test.guard(&rig.mq)
            .await
            .unwrap()
            .send(&queue, stale)
            .await
            .unwrap();
        // Classic 6 votes read-only here.
        test.branch.prepare().await.unwrap();
        test.branch.commit().await.unwrap();
        assert!(!rig.is_prepared(&test.context.xid).await);
        assert_quiet(&mut rig.consume(&queue).await).await;
    }
}

#[tokio::test]
async fn artemis_delays_and_classic_refuses_to() {
    for rig in rigs().await {
        let (queue, delay, started) = (name("delay"), Duration::from_secs(1), Instant::now());
        let sent = rig
            .send(&queue, [Message::text("later").with_delay(delay)])
            .await;
        if rig.is_artemis() {
            sent.unwrap();
            let delivery = next(&mut rig.consume(&queue).await).await;
            assert!(started.elapsed() >= delay);
            assert_eq!((delivery.delay, delivery.properties.len()), (None, 0));
        } else {
            assert_fails(sent, ErrorKind::Permanent, "cannot delay");
            let smuggled = Message::text("later").with_property("AMQ_SCHEDULED_DELAY", 1000_i64);
            assert_fails(
                rig.send(&queue, [smuggled]).await,
                ErrorKind::Permanent,
                "cannot delay",
            );
        }
    }
}

#[tokio::test]
async fn a_binary_property_arrives_whole_or_is_refused() {
    for rig in rigs().await {
        let (queue, message) = (
            name("binary"),
            Message::text("").with_property("key", vec![0_u8, 255]),
        );
        let sent = rig.send(&queue, [message.clone()]).await;
        if rig.is_artemis() {
            assert_fails(sent, ErrorKind::Permanent, "\"key\" unchanged");
        } else {
            sent.unwrap();
            assert_eq!(
                next(&mut rig.consume(&queue).await).await.properties,
                message.properties
            );
        }
    }
}

#[tokio::test]
async fn a_send_that_is_retried_after_a_rollback_or_a_reconnection_arrives_once() {
    for direct in rigs().await {
        let ((rig, proxy), queue) = (direct.proxied("").await, name("retried"));
        let message = || Message::text("same").with_id("same-id");
        let attempt = async || {
            let test = rig.branch(&[], &[]).await;
            test.guard(&rig.mq)
                .await
                .unwrap()
                .send(&queue, message())
                .await
                .unwrap();
            test
        };
        let first = attempt().await;
        first.prepare().await.unwrap();
        first.branch.rollback().await.unwrap();
        let second = attempt().await;
        second.commit().await.unwrap();
        assert_eq!(
            drain(&mut direct.consume(&queue).await, 1).await[0].id,
            message().id
        );

        proxy.reset();
        handfast_chaos::eventually("a new connection", async || {
            rig.mq.browse(&queue, 1).await.is_ok()
        })
        .await;
        attempt().await.commit().await.unwrap();
        drain(&mut direct.consume(&queue).await, 1).await;
    }
}
