//! The outbox.

use std::time::{Duration, Instant};

use handfast::{Body, DeadQueue, Destination, Disposal, Message, Selection, Source, Value};
use handfast_chaos::servers::{Nats, RabbitMq};
use handfast_chaos::{Proxy, eventually};
use lapin::types::AMQPValue;
use serde_json::json;

use crate::support::{OUTBOX, Service, on, on_both, store, text_of, texts};

#[tokio::test]
async fn a_message_arrives_whole() {
    on_both(async |service| {
        let mut text = Message::text("zażółć \0 '\\\" 🦀")
            .with_id("i".repeat(300))
            .with_correlation_id("correlation")
            .with_reply_to(Destination::topic("replies"))
            .with_priority(9)
            .with_group("group")
            .with_document_type("Order")
            .with_errors_to("support")
            .with_property("small", 7_i8)
            .with_property("list", Value::List(vec![0.1_f64.into()]))
            .with_property("two\r\nlines: 🦀", " a\r\nb: \u{7f}c ")
            .with_property("Nats-Expected-Stream", "Nats-Rollup: all")
            .with_property("CC", "elsewhere");
        (text.envelope.event_id, text.envelope.pub_id) = (Some(i64::MAX), Some("origin".into()));
        let bodies = [Body::Bytes((0..=255).collect()), Body::Empty];
        let others = bodies.clone().map(Message::new);
        service
            .send(&service.queue, [text.clone()].into_iter().chain(others))
            .await;
        let mut consumer = service.consumer().await;
        let first = consumer.receive().await.unwrap();
        assert_eq!(*first.message(), text);
        consumer.acknowledge(&[first]).await.unwrap();
        for body in bodies {
            let next = consumer.receive().await.unwrap();
            assert_eq!(
                (&next.body, next.envelope.pub_id.as_deref()),
                (&body, Some("shop"))
            );
            consumer.acknowledge(&[next]).await.unwrap();
        }
    })
    .await;
}

#[tokio::test]
async fn only_committed_sends_arrive_and_in_order_whatever_their_ids_and_priorities() {
    on_both(async |service| {
        let tx = service.coordinator.begin().unwrap();
        let session = tx.enlist(&service.mq).await.unwrap();
        session
            .send(&service.queue, Message::text("no"))
            .await
            .unwrap();
        drop(session);
        tx.rollback().await;
        let message = |n: i32| {
            Message::text(n.to_string())
                .with_id("same")
                .with_priority((n % 10) as u8)
        };
        service.send(&service.queue, (0..600).map(message)).await;
        assert_eq!(service.drain().await, texts(0..600));
    })
    .await;
}

#[tokio::test]
async fn a_shutdown_forwards_what_the_process_has_sent() {
    on_both(async |service| {
        service.send_texts(0..3).await;
        service.coordinator.shutdown(handfast_chaos::PATIENCE).await;
        assert_eq!(service.waiting(&service.queue).await, texts(0..3));
    })
    .await;
}

#[tokio::test]
async fn a_delay_and_an_expiry_hold() {
    on_both(async |service| {
        let (sent_at, second) = (Instant::now(), Duration::from_secs(1));
        let brief = Message::text("brief").with_time_to_live(second);
        service
            .send(
                &service.queue,
                [brief, Message::text("late").with_delay(2 * second)],
            )
            .await;
        let has_come = async || {
            service
                .waiting(&service.queue)
                .await
                .contains(&"late".into())
        };
        eventually("the delayed message", has_come).await;
        assert!(sent_at.elapsed() >= 2 * second);
        assert_eq!(service.drain().await, ["late"]);
    })
    .await;
}

#[tokio::test]
async fn a_lost_confirm_repeats_nothing_for_a_handfast_consumer() {
    on_both(async |service| {
        service.stop().await;
        let proxy = Proxy::to(&service.url).await.unwrap();
        let sender = service.replica(&proxy.url_for(&service.url)).await;
        let lost = proxy.lose_reply("the marked body");
        sender
            .send(&sender.queue, [Message::text("the marked body")])
            .await;
        lost.fired().await;
        eventually("a flush", async || sender.mq.flush().await.is_ok()).await;
        let copies = sender.waiting(&sender.queue).await.len();
        assert_eq!(copies, if sender.is_nats() { 1 } else { 2 });
        assert_eq!(sender.drain().await, ["the marked body"]);
        sender.stop().await;
    })
    .await;
}

#[tokio::test]
async fn an_unroutable_message_is_kept_and_can_be_replayed() {
    on_both(async |service| {
        let topic = format!("{}-news", service.queue);
        let tx = service.coordinator.begin().unwrap();
        let huge = Message::text("huge").with_property("p", "p".repeat(600_000));
        let queue = Destination::from(&service.queue);
        let sends = [
            (queue.clone(), Message::text("0")),
            (Destination::topic(&topic), Message::text("news")),
            (queue.clone(), huge),
            (queue, Message::text("1")),
        ];
        for (to, message) in sends {
            tx.enlist(&service.mq)
                .await
                .unwrap()
                .send(to, message)
                .await
                .unwrap();
        }
        tx.commit().await.unwrap();
        assert_eq!(
            service.dead(OUTBOX).await,
            ["news Unroutable", "huge Unroutable"]
        );
        assert_eq!(service.waiting(&service.queue).await, texts(0..2));

        let mut readers = Vec::new();
        for name in ["a", "b"] {
            readers.push(
                service
                    .mq
                    .consume(Source::subscription(&topic, name))
                    .await
                    .unwrap(),
            );
        }
        let dead = DeadQueue::of(&service.mq, &OUTBOX.into());
        let replay = dead.dispose(
            &service.coordinator,
            &Selection::All,
            &Disposal::Replay(None),
            drop,
        );
        replay.await.unwrap();
        for reader in &mut readers {
            let delivery = reader.receive().await.unwrap();
            assert_eq!(
                (text_of(&delivery), delivery.properties.len()),
                ("news".into(), 0)
            );
            service.take(&delivery).await.unwrap();
        }
        assert_eq!(service.dead(OUTBOX).await, ["huge Unroutable"]);

        drop(readers);
        for name in ["a", "b"] {
            service.mq.unsubscribe(&topic, name).await.unwrap();
        }
        service
            .send(Destination::topic(&topic), [Message::text("unread")])
            .await;
        assert_eq!(service.dead(OUTBOX).await[1..], ["unread Unroutable"]);
    })
    .await;
}

#[tokio::test]
async fn an_existing_queue_is_used_as_it_is_and_holds_senders_back_when_full() {
    on_both(async |service| {
        if service.is_nats() {
            let config = json!({ "retention": "workqueue", "max_msgs": 3, "discard": "new" });
            service.create_stream(config).await;
        } else {
            let refuses = ("x-overflow", AMQPValue::LongString("reject-publish".into()));
            service
                .declare_queue(&[("x-max-length", AMQPValue::LongInt(3)), refuses])
                .await;
        }
        service.send_texts(0..8).await;
        let is_full = async || service.waiting(&service.queue).await.len() >= 3;
        eventually("the queue to fill", is_full).await;
        assert!(!service.waiting(OUTBOX).await.is_empty());
        let mut rows = service.drain().await;
        rows.sort();
        assert_eq!(rows, texts(0..8));
        assert_eq!(service.dead(OUTBOX).await, [""; 0]);
    })
    .await;
}

async fn survive_a_kill(service: Service, crash: impl AsyncFn(), restart: impl AsyncFn()) {
    service.send_texts(0..200).await;
    service.mq.flush().await.unwrap();
    let running = service
        .trigger()
        .start(&service.coordinator, store)
        .await
        .unwrap();
    eventually("some rows", async || service.rows().await.len() >= 20).await;
    crash().await;
    service.send_texts(200..300).await;
    assert!(service.mq.flush().await.is_err());
    running.shutdown(Duration::from_secs(5)).await.unwrap();
    service.stop().await;

    let survivor = service.replica(&service.url).await;
    restart().await;
    assert_eq!(survivor.drain().await, texts(0..300));
    survivor.stop().await;
}

#[tokio::test]
async fn another_process_forwards_what_was_sent_while_rabbitmq_was_dead() {
    let server = RabbitMq::start().await.unwrap();
    let (crash, restart) = (
        async || server.crash().await.unwrap(),
        async || server.restart().await.unwrap(),
    );
    on(server.url(), async |service| {
        survive_a_kill(service, crash, restart).await
    })
    .await;
}

#[tokio::test]
async fn another_process_forwards_what_was_sent_while_nats_was_dead() {
    let server = Nats::start().await.unwrap();
    let (crash, restart) = (
        async || server.crash().await.unwrap(),
        async || server.restart().await.unwrap(),
    );
    on(server.url(), async |service| {
        survive_a_kill(service, crash, restart).await
    })
    .await;
}
