use std::time::Duration;

use handfast::{ConsumerOptions, Destination, ErrorKind, Message, Redeliveries, Source};
use handfast_chaos::{PATIENCE, eventually};

use crate::support::{QUIET, assert_fails, assert_quiet, drain, name, next, rigs, texts};

fn prefetch(messages: usize) -> ConsumerOptions {
    ConsumerOptions::default().with_prefetch(messages)
}

#[tokio::test]
async fn a_selector_picks_its_messages_and_a_bad_one_is_named() {
    for rig in rigs().await {
        let queue = name("selected");
        let messages = (0..4).map(|n| Message::text(n.to_string()).with_property("n", n));
        rig.send(&queue, messages).await.unwrap();
        let select = |selector| ConsumerOptions::default().with_selector(selector);
        let mut consumer = rig
            .mq
            .consume_with(&queue, &select("n >= 2"))
            .await
            .unwrap();
        assert_eq!(texts(&drain(&mut consumer, 2).await), ["2", "3"]);
        assert!(consumer.is_drained().await.unwrap());
        assert_eq!(rig.waiting(&queue).await, ["0", "1"]);
        let bad = rig.mq.consume_with(&queue, &select("n >= >")).await;
        assert_fails(bad, ErrorKind::Setup, "n >= >");
    }
}

#[tokio::test]
async fn prefetch_is_bounded_yet_a_caller_may_hold_more() {
    for rig in rigs().await {
        let queue = rig
            .queue_of("prefetch", &["0", "1", "2", "3", "4", "5", "6", "7"])
            .await;
        let mut greedy = rig.mq.consume_with(&queue, &prefetch(2)).await.unwrap();
        let mut held = vec![next(&mut greedy).await];
        let mut other = rig
            .with("")
            .mq
            .consume_with(&queue, &prefetch(1))
            .await
            .unwrap();
        next(&mut other).await.put_back();
        assert_eq!(next(&mut other).await.body.as_text(), Some("2"));
        drop(other);
        for _ in 1..8 {
            held.push(next(&mut greedy).await);
        }
        rig.branch(&held.iter().collect::<Vec<_>>(), &[])
            .await
            .commit()
            .await
            .unwrap();
        assert!(greedy.is_drained().await.unwrap());
    }
}

#[tokio::test]
async fn a_message_that_is_given_back_keeps_its_place_and_only_tried_ones_are_counted() {
    for rig in rigs().await {
        let queue = rig.queue_of("count", &["tried", "prefetched"]).await;
        let mut consumer = rig.consume(&queue).await;
        next(&mut consumer).await.put_back();
        for count in 0..2 {
            let delivery = next(&mut consumer).await;
            assert_eq!(delivery.body.as_text(), Some("tried"));
            assert_eq!(delivery.redeliveries(), Redeliveries::Count(count));
        }
        drop(consumer);
        let mut consumer = rig.consume(&queue).await;
        let (tried, prefetched) = (next(&mut consumer).await, next(&mut consumer).await);
        assert_eq!(texts([&*tried, &*prefetched]), ["tried", "prefetched"]);
        assert!(tried.is_redelivered() && !prefetched.is_redelivered());
    }
}

#[tokio::test]
async fn a_delivery_outlives_its_consumer() {
    for rig in rigs().await {
        let queue = rig.queue_of("outlive", &["a", "b"]).await;
        let a = next(&mut rig.consume(&queue).await).await;
        let b = next(&mut rig.consume(&queue).await).await;
        assert_eq!(texts([&*a, &*b]), ["a", "b"]);
        rig.branch(&[&a, &b, &a], &[]).await.commit().await.unwrap();
        assert!(rig.consume(&queue).await.is_drained().await.unwrap());
    }
}

#[tokio::test]
async fn one_delivery_cannot_be_consumed_by_two_open_branches() {
    for rig in rigs().await {
        let (queue, output) = (rig.queue_of("twice", &["once"]).await, name("out"));
        let delivery = next(&mut rig.consume(&queue).await).await;
        let first = rig.branch(&[&delivery], &[(&output, "first")]).await;
        let second = rig.branch(&[&delivery], &[(&output, "second")]).await;
        first.prepare().await.unwrap();
        assert_fails(
            second.prepare().await,
            ErrorKind::Transient,
            "another transaction",
        );
        second.branch.rollback().await.unwrap();
        first.branch.commit().await.unwrap();
        assert_eq!(rig.waiting(&output).await, ["first"]);
    }
}

#[tokio::test]
async fn one_branch_consumes_from_two_queues() {
    for rig in rigs().await {
        let (left, right) = (
            rig.queue_of("left", &["l"]).await,
            rig.queue_of("right", &["r"]).await,
        );
        let (mut left, mut right) = (rig.consume(&left).await, rig.consume(&right).await);
        let output = name("out");
        for commits in [false, true] {
            let (l, r) = (next(&mut left).await, next(&mut right).await);
            assert_eq!(texts([&*l, &*r]), ["l", "r"]);
            let test = rig.branch(&[&l, &r], &[(&output, "both")]).await;
            test.prepare().await.unwrap();
            match commits {
                true => test.branch.commit().await.unwrap(),
                false => test.branch.rollback().await.unwrap(),
            };
        }
        assert!(left.is_drained().await.unwrap() && right.is_drained().await.unwrap());
        assert_eq!(rig.waiting(&output).await, ["both"]);
    }
}

#[tokio::test]
async fn a_group_stays_with_one_consumer() {
    for rig in rigs().await {
        let (queue, topic) = (name("groups"), name("groups"));
        for source in [Source::from(&queue), Source::subscription(topic, "s")] {
            let open = async || rig.mq.consume(&source).await.unwrap();
            let mut consumers = [open().await, open().await];
            let grouped = |text| Message::text(text).with_group("g");
            rig.send(source.destination(), ["1", "2"].map(grouped))
                .await
                .unwrap();
            let [a, b] = &mut consumers;
            let (first, owner) = tokio::select! {
                first = next(a) => (first, 0),
                first = next(b) => (first, 1),
            };
            assert_quiet(&mut consumers[1 - owner]).await;
            assert_eq!(
                texts([&*first, &*next(&mut consumers[owner]).await]),
                ["1", "2"]
            );
        }
    }
}

#[tokio::test]
async fn an_exclusive_consumer_is_alone_until_it_goes() {
    for rig in rigs().await {
        let queue = rig.queue_of("exclusive", &["1", "2", "3"]).await;
        let options = prefetch(1).with_exclusive(true);
        let mut first = rig.mq.consume_with(&queue, &options).await.unwrap();
        let mut second = rig
            .with("")
            .mq
            .consume_with(&queue, &options)
            .await
            .unwrap();
        let held = next(&mut first).await;
        assert_quiet(&mut second).await;
        assert!(!second.is_drained().await.unwrap());
        drop((held, first));
        assert_eq!(texts(&drain(&mut second, 3).await), ["1", "2", "3"]);
    }
}

#[tokio::test]
async fn a_subscription_is_shared_in_a_process_and_taken_over_by_another() {
    for rig in rigs().await {
        let topic = name("prices");
        let source = Source::subscription(&topic, "audit.v2");
        rig.mq.subscribe(&topic, "audit.v2").await.unwrap();
        // The same name on another topic must not replace it, and neither must a selector.
        rig.mq.subscribe(&name("other"), "audit.v2").await.unwrap();
        let selective = ConsumerOptions::default().with_selector("n = 1");
        assert_fails(
            rig.mq.consume_with(&source, &selective).await,
            ErrorKind::Setup,
            "selector",
        );
        rig.send(
            Destination::topic(&topic),
            ["1", "2", "3"].map(Message::text),
        )
        .await
        .unwrap();

        let (mut a, mut b) = (
            rig.mq.consume(&source).await.unwrap(),
            rig.mq.consume(&source).await.unwrap(),
        );
        let mut standby = rig.with("").mq.consume(&source).await.unwrap();
        assert!(!a.is_drained().await.unwrap());
        let (one, two) = (next(&mut a).await, next(&mut b).await);
        rig.branch(&[&one, &two], &[]).await.commit().await.unwrap();
        assert_quiet(&mut standby).await;
        drop((one, two, a, b));
        assert_eq!(texts(&drain(&mut standby, 1).await), ["3"]);
        assert!(standby.is_drained().await.unwrap());
    }
}

#[tokio::test]
async fn unsubscribing_deletes_the_backlog() {
    for rig in rigs().await {
        let topic = name("prices");
        rig.mq.unsubscribe(&topic, "never-made").await.unwrap();
        rig.mq.subscribe(&topic, "s").await.unwrap();
        rig.send(Destination::topic(&topic), [Message::text("old")])
            .await
            .unwrap();
        rig.mq.unsubscribe(&topic, "s").await.unwrap();
        assert_quiet(
            &mut rig
                .mq
                .consume(Source::subscription(&topic, "s"))
                .await
                .unwrap(),
        )
        .await;
    }
}

#[tokio::test]
async fn receives_that_are_cancelled_lose_nothing() {
    for rig in rigs().await {
        let queue = rig.queue_of("cancel", &["1", "2", "3"]).await;
        for micros in (0..40).map(|n| n * 250) {
            let opening = async { next(&mut rig.consume(&queue).await).await.put_back() };
            let _ = tokio::time::timeout(Duration::from_micros(micros), opening).await;
        }
        let mut arrived = texts(&drain(&mut rig.consume(&queue).await, 3).await);
        arrived.sort();
        assert_eq!(arrived, ["1", "2", "3"]);
    }
}

#[tokio::test]
async fn many_rollbacks_after_prepare_neither_lose_nor_repeat_a_message() {
    for rig in rigs().await {
        let (queue, output) = (rig.queue_of("stubborn", &["m"]).await, name("out"));
        let mut consumer = rig.consume(&queue).await;
        // More than Artemis's default limit of ten deliveries.
        for _ in 0..15 {
            let test = rig
                .branch(&[&next(&mut consumer).await], &[(&output, "m")])
                .await;
            test.prepare().await.unwrap();
            test.branch.rollback().await.unwrap();
        }
        let delivery = next(&mut consumer).await;
        assert_eq!(delivery.redeliveries(), Redeliveries::Count(15));
        rig.branch(&[&delivery], &[(&output, "m")])
            .await
            .commit()
            .await
            .unwrap();
        eventually("the queue to drain", async || {
            rig.waiting(&queue).await.is_empty()
        })
        .await;
        assert_eq!(rig.waiting(&output).await, ["m"]);
    }
}

#[tokio::test]
async fn however_messages_are_taken_no_more_than_the_prefetch_wait() {
    for rig in rigs().await {
        let mut consumer = rig.consume(&rig.queue_of("in", &["m"; 100]).await).await;
        let mut consumed = 0;
        while consumed < 40 {
            // Giving messages back must not earn their credit twice.
            drop(consumer.receive_batch(5, PATIENCE).await.unwrap());
            let batch = consumer.receive_batch(5, PATIENCE).await.unwrap();
            consumer.acknowledge(&batch).await.unwrap();
            consumed += batch.len();
        }
        tokio::time::sleep(QUIET).await;
        let waiting = consumer.receive_batch(100, PATIENCE).await.unwrap();
        assert!((1..=16).contains(&waiting.len()), "{}", waiting.len());
    }
}
