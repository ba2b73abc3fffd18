//! The history, and the acknowledgement after the commit.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use handfast::{
    Acknowledge, Consumer, ConsumerOptions, Delivery, Error, ErrorKind, Fault, Message, Received,
    Redeliveries, Transaction, sqlx,
};
use handfast_chaos::{PATIENCE, Proxy, eventually};
use lapin::types::AMQPValue;
use serde_json::json;

use crate::support::{Service, nats, on, on_both, rabbitmq, store, text_of, texts};

async fn take_one(service: &Service) -> (Consumer, Delivery) {
    let options = ConsumerOptions::default().with_prefetch(1);
    let mut consumer = service
        .mq
        .consume_with(&service.queue, &options)
        .await
        .unwrap();
    let delivery = consumer.receive().await.unwrap();
    (consumer, delivery)
}

#[tokio::test]
async fn a_message_whose_acknowledgement_is_lost_has_no_second_effect() {
    on_both(async |service| {
        service.send_texts(0..1).await;
        service.mq.flush().await.unwrap();
        let proxy = Proxy::to(&service.url).await.unwrap();
        let replica = service.replica(&proxy.url_for(&service.url)).await;
        let (consumer, delivery) = take_one(&replica).await;
        proxy.black_hole();
        replica.take(&delivery).await.unwrap();
        proxy.refuse();
        proxy.reset();
        drop((consumer, delivery));
        replica.stop().await;

        let is_back = async || service.waiting(&service.queue).await == ["0"];
        eventually("the message to be back", is_back).await;
        assert_eq!(service.drain().await, ["0"]);
        assert_eq!(service.waiting(&service.queue).await, [""; 0]);
    })
    .await;
}

#[tokio::test]
async fn of_two_bare_consumers_that_hold_one_message_only_one_commits() {
    on_both(async |service| {
        service.publish_twice("x").await;
        let replica = service.replica(&service.url).await;
        let (first, second) = (take_one(&service).await, take_one(&replica).await);
        let outcomes = tokio::join!(service.take(&first.1), replica.take(&second.1));
        let ((Ok(()), Err(error)) | (Err(error), Ok(()))) = &outcomes else {
            panic!("{outcomes:?}");
        };
        assert!(
            error.to_string().contains("taken effect already"),
            "{error}"
        );
        drop((first, second));
        assert_eq!(service.drain().await, ["x"]);
        replica.stop().await;
    })
    .await;
}

#[tokio::test]
async fn a_second_copy_waits_for_the_first_and_runs_only_if_that_rolls_back() {
    for first_commits in [true, false] {
        on_both(async |service| {
            service.publish_twice("x").await;
            let runs = Arc::new(AtomicUsize::new(0));
            let counted = runs.clone();
            let handler = async move |tx: &Transaction, service: Service, it: Received| {
                if counted.fetch_add(1, Ordering::SeqCst) == 0 {
                    let blocked = "select exists (select from pg_stat_activity
                        where datname = current_database() and wait_event = 'transactionid')";
                    let is_blocked = async || {
                        sqlx::query_scalar(blocked)
                            .fetch_one(service.db.pool())
                            .await
                            .unwrap()
                    };
                    eventually("the other copy to wait", is_blocked).await;
                    if !first_commits {
                        // A burial would race the other copy for the key, and either may win.
                        return Err(Fault::transient("no"));
                    }
                }
                store(tx, service, it).await
            };
            let trigger = service.trigger().concurrency(2).prefetch(1).until_empty();
            let running = trigger.start(&service.coordinator, handler).await.unwrap();
            let counts = running.wait().await.unwrap();
            assert_eq!(service.rows().await, ["x"]);
            assert_eq!(
                (counts.handled, counts.duplicates, counts.dead_lettered),
                (1, 1, 0)
            );
            assert_eq!(
                runs.load(Ordering::SeqCst),
                if first_commits { 1 } else { 2 }
            );
        })
        .await;
    }
}

#[tokio::test]
async fn a_trigger_passes_over_a_copy_that_comes_after_the_first_has_committed() {
    for acknowledge in [Acknowledge::Xa, Acknowledge::Auto] {
        on_both(async |service| {
            service.publish_twice("x").await;
            let trigger = service.trigger().acknowledge(acknowledge).until_empty();
            let running = trigger.start(&service.coordinator, store).await.unwrap();
            assert_eq!(running.wait().await.unwrap().handled, 1);
            assert_eq!(service.rows().await, ["x"]);
            assert_eq!(service.waiting(&service.queue).await, [""; 0]);
        })
        .await;
    }
}

#[tokio::test]
async fn a_consumer_outside_transactions_passes_over_a_repeat_too() {
    on_both(async |service| {
        service.publish_twice("x").await;
        service.publish(None, "y").await;
        let (mut consumer, mut seen) = (service.consumer().await, Vec::new());
        while !consumer.is_drained().await.unwrap() {
            let batch = consumer
                .receive_batch(10, Duration::from_millis(50))
                .await
                .unwrap();
            seen.extend(batch.iter().map(|it| text_of(it)));
            consumer.acknowledge(&batch).await.unwrap();
        }
        assert_eq!(seen, ["x", "y"]);
    })
    .await;
}

#[tokio::test]
async fn the_broker_is_not_acknowledged_while_the_outcome_is_unknown() {
    on_both(async |service| {
        service.send_texts(0..1).await;
        service.mq.flush().await.unwrap();
        let proxy = Proxy::to(&service.log).await.unwrap();
        let log = proxy.url_for(&service.log);
        let cut_off = Service {
            log,
            ..service.clone()
        }
        .replica(&service.url)
        .await;
        let (consumer, delivery) = take_one(&cut_off).await;
        let commit = proxy.hold("reset default_transaction_read_only;commit;");
        let (outcome, ()) = tokio::join!(cut_off.take(&delivery), async {
            commit.fired().await;
            proxy.refuse();
            proxy.reset();
        });
        assert!(matches!(outcome, Err(Error::Unknown { .. })), "{outcome:?}");
        assert!(delivery.is_held());
        drop((consumer, delivery, commit));
        cut_off.stop().await;
        assert_eq!(service.drain().await, ["0"]);
    })
    .await;
}

#[tokio::test]
async fn a_delivery_survives_a_rollback_and_cannot_be_consumed_twice() {
    on_both(async |service| {
        service.send_texts(0..1).await;
        let (_consumer, delivery) = take_one(&service).await;
        let tx = service.coordinator.begin().unwrap();
        tx.enlist(&service.mq)
            .await
            .unwrap()
            .acknowledge(&delivery)
            .await
            .unwrap();
        tx.rollback().await;
        service.take(&delivery).await.unwrap();
        assert!(!delivery.is_held());

        let tx = service.coordinator.begin().unwrap();
        service.insert(&tx, &delivery).await.unwrap();
        let ignored = tx
            .enlist(&service.mq)
            .await
            .unwrap()
            .acknowledge(&delivery)
            .await;
        assert!(ignored.is_err() && tx.commit().await.is_err());
        assert_eq!(service.rows().await, ["0"]);
    })
    .await;
}

#[tokio::test]
async fn a_slow_consumer_keeps_its_message() {
    on_both(async |service| {
        service.send_texts(0..1).await;
        let (_consumer, delivery) = take_one(&service).await;
        let mut rival = service.consumer().await;
        let stolen = rival
            .receive_batch(1, Duration::from_secs(5))
            .await
            .unwrap();
        assert!(stolen.is_empty());
        service.take(&delivery).await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_redelivered_message_without_an_id_is_in_doubt_unless_it_has_a_key() {
    on(rabbitmq().await, async |service| {
        let redeliver = async |body| {
            service.publish(None, body).await;
            drop(take_one(&service).await);
            let is_back = async || service.waiting(&service.queue).await == [body];
            eventually("the message to be back", is_back).await;
        };
        redeliver("doubtful").await;
        let (consumer, delivery) = take_one(&service).await;
        let error = service.take(&delivery).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Permanent, "{error}");
        drop((consumer, delivery));
        eventually("it to be back", async || {
            !service.waiting(&service.queue).await.is_empty()
        })
        .await;
        service.publish(None, "fresh").await;
        assert_eq!(service.drain().await, ["fresh"]);
        assert_eq!(service.dead(&service.queue).await, ["doubtful InDoubt"]);

        for _ in 0..2 {
            redeliver("keyed").await;
            let by_body = |message: &Message| Some(text_of(message));
            let trigger = service
                .trigger()
                .deduplicate_by(Duration::from_secs(3600), by_body);
            let running = trigger.until_empty().start(&service.coordinator, store);
            running.await.unwrap().wait().await.unwrap();
            assert_eq!(service.rows().await, ["fresh", "keyed"]);
        }
    })
    .await;
}

async fn counts_of_three_deliveries(service: &Service) -> Vec<(Redeliveries, bool)> {
    service.send_texts(0..1).await;
    let (mut consumer, mut seen) = (service.consumer().await, Vec::new());
    for _ in 0..3 {
        let delivery = consumer.receive().await.unwrap();
        seen.push((delivery.redeliveries(), delivery.is_redelivered()));
    }
    seen
}

#[tokio::test]
async fn the_redelivery_count_is_the_brokers_or_else_unknown() {
    use Redeliveries::{Count, Unknown};
    on_both(async |service| {
        let expected = match service.is_nats() {
            true => [(Count(0), false), (Count(1), true), (Count(2), true)],
            false => [(Unknown, false), (Unknown, true), (Unknown, true)],
        };
        assert_eq!(counts_of_three_deliveries(&service).await, expected);
    })
    .await;
    on(rabbitmq().await, async |service| {
        let quorum = ("x-queue-type", AMQPValue::LongString("quorum".into()));
        service.declare_queue(&[quorum]).await;
        let counts = counts_of_three_deliveries(&service).await;
        assert_eq!(counts[1..], [(Count(1), true), (Count(2), true)]);
    })
    .await;
}

#[tokio::test]
async fn a_serial_trigger_starts_with_what_a_dead_process_held() {
    on_both(async |service| {
        service.send_texts(0..40).await;
        service.mq.flush().await.unwrap();
        let proxy = Proxy::to(&service.url).await.unwrap();
        let dying = service.replica(&proxy.url_for(&service.url)).await;
        let options = ConsumerOptions::default().with_exclusive(true);
        let mut consumer = dying
            .mq
            .consume_with(&service.queue, &options)
            .await
            .unwrap();
        let held = (
            consumer.receive().await.unwrap(),
            consumer.receive().await.unwrap(),
        );
        proxy.refuse();
        proxy.reset();
        assert_eq!(service.drain().await, texts(0..40));
        drop(held);
        dying.stop().await;
    })
    .await;
}

#[tokio::test]
async fn a_backlog_that_is_all_flagged_as_redelivered_still_runs_in_batches() {
    on(rabbitmq().await, async |service| {
        service.send_texts(0..300).await;
        service.mq.flush().await.unwrap();
        assert_eq!(service.waiting(&service.queue).await.len(), 300);
        assert_eq!(service.drain().await, texts(0..300));
        let transactions = sqlx::query_scalar("select count(distinct xmin::text) from t");
        let transactions: i64 = transactions.fetch_one(service.db.pool()).await.unwrap();
        assert!((32..150).contains(&transactions), "{transactions}");
    })
    .await;
}

/// Chaos seed 120 met such a silence after a crash of the server.
#[tokio::test]
async fn a_pull_that_nats_shelves_is_not_taken_for_an_outage() {
    on(nats().await, async |service| {
        service.create_stream(json!({})).await;
        let stream = service.queue.replace('.', "_");
        let name = format!("handfast:{}", service.queue.replace('.', "~"));
        let config = json!({
            "durable_name": name,
            "filter_subject": service.queue,
            "ack_policy": "explicit",
            "max_ack_pending": 2,
        });
        let request = json!({ "stream_name": stream, "config": config });
        let call = format!("CONSUMER.DURABLE.CREATE.{stream}.{name}");
        service.ask_nats(&call, request).await;
        service.send_texts(0..3).await;
        service.mq.flush().await.unwrap();

        let mut consumer = service.consumer().await;
        let held = consumer.receive_batch(10, PATIENCE).await.unwrap();
        let more = consumer.receive_batch(10, Duration::ZERO).await.unwrap();
        assert_eq!((held.len(), more.len()), (2, 0));
        consumer.acknowledge(&held).await.unwrap();
        assert_eq!(service.drain().await, texts(2..3));
    })
    .await;
}
