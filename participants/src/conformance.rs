//! The checks that every participant must pass, for people who write their own.
//!
//! Run them against a real server, from a test: [`check_participant`] for any resource, and
//! [`check_broker`] for one that is a [`Transport`](crate::transport::Transport).

use std::time::Duration;

pub use handfast_coordinator::conformance::{Fixture, TestBranch, Violation, check_participant};
use handfast_coordinator::conformance::{ensure, eventually, finish_elsewhere};
use handfast_coordinator::participant::Enlist;
use handfast_coordinator::protocol::Decision;
use handfast_coordinator::{BoxError, Error};

use crate::{Body, Broker, Consumer, Delivery, Destination, Message, Redeliveries, Source};

/// How long a message that must not come is waited for.
const QUIET: Duration = Duration::from_millis(300);

/// Runs [`check_participant`] on a broker's sends, then checks its consumers. `open` connects
/// anew each time, as another process would. The checks use queues with random names.
pub async fn check_broker(open: impl Fn() -> Result<Broker, Error>) -> Result<(), Violation> {
    let suite = Suite(open);
    check_participant(&suite).await?;
    Violation::unless("a message arrives whole", suite.whole_message()).await?;
    Violation::unless(
        "order, and acknowledgement outside a transaction",
        suite.order(),
    )
    .await?;
    Violation::unless("acknowledgement after a rollback", suite.retry()).await?;
    Violation::unless("a dropped delivery", suite.dropped()).await?;
    Violation::unless(
        "a prepared acknowledgement that commits",
        suite.in_doubt(Decision::Commit),
    )
    .await?;
    Violation::unless(
        "a prepared acknowledgement that rolls back",
        suite.in_doubt(Decision::Abort),
    )
    .await?;
    Violation::unless("durable subscriptions", suite.subscriptions()).await
}

struct Suite<F>(F);

impl<F: Fn() -> Result<Broker, Error>> Fixture for Suite<F> {
    type Resource = Broker;

    async fn open(&self) -> Result<Broker, BoxError> {
        Ok(self.0()?)
    }

    async fn write(&self, broker: &Broker, branch: &TestBranch, key: &str) -> Result<(), BoxError> {
        Ok(branch
            .guard(broker)
            .await?
            .send(key, Message::text(key))
            .await?)
    }

    async fn count(&self, key: &str) -> Result<usize, BoxError> {
        Ok(self.0()?.browse(key, 10).await?.len())
    }
}

fn random_name() -> String {
    format!("conformance.{:016x}", rand::random::<u64>())
}

async fn send(
    broker: &Broker,
    to: &Destination,
    messages: impl IntoIterator<Item = Message>,
) -> Result<(), BoxError> {
    let test = TestBranch::start(broker).await?;
    for message in messages {
        test.guard(broker).await?.send(to, message).await?;
    }
    test.commit().await
}

async fn acknowledging(broker: &Broker, delivery: &Delivery) -> Result<TestBranch, BoxError> {
    let test = TestBranch::start(broker).await?;
    test.guard(broker).await?.acknowledge(delivery).await?;
    Ok(test)
}

async fn expect_nothing(consumer: &mut Consumer, complaint: &str) -> Result<(), BoxError> {
    ensure(
        consumer.receive_batch(1, QUIET).await?.is_empty(),
        complaint,
    )
}

async fn expect_drained(consumer: &mut Consumer) -> Result<(), BoxError> {
    expect_nothing(consumer, "a message came again after it was consumed").await?;
    eventually("an empty queue is not reported as drained", async || {
        Ok(consumer.is_drained().await?)
    })
    .await
}

impl<F: Fn() -> Result<Broker, Error>> Suite<F> {
    /// A broker, and a consumer of a new queue that holds these messages.
    async fn filled(
        &self,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<(Broker, Consumer), BoxError> {
        let (broker, queue) = (self.0()?, random_name());
        send(&broker, &queue.as_str().into(), messages).await?;
        let consumer = broker.consume(queue).await?;
        Ok((broker, consumer))
    }

    async fn whole_message(&self) -> Result<(), BoxError> {
        let mut text = Message::text("zażółć \0 '\\\" 🦀")
            .with_id("id-1")
            .with_correlation_id("correlation")
            .with_reply_to("replies")
            .with_group("group")
            .with_document_type("Order")
            .with_errors_to("support")
            .with_activation("activation")
            .with_property("flag", true)
            .with_property("small", 7_i32)
            .with_property("large", i64::MIN)
            .with_property("ratio", 0.1_f64)
            .with_property("note", "🦀");
        text.envelope.tag = Some(-1);
        text.envelope.event_id = Some(i64::MAX);
        text.envelope.pub_id = Some("origin".into());
        let bytes = Message::bytes((0..=255).collect::<Vec<u8>>());
        let (_broker, mut consumer) = self.filled([text.clone(), bytes.clone()]).await?;

        let first = consumer.receive().await?;
        ensure(
            *first.message() == text,
            &format!("sent {text:?}, received {first:?}"),
        )?;
        ensure(
            !first.is_redelivered(),
            "a first delivery is flagged as redelivered",
        )?;
        consumer.acknowledge(&[first]).await?;
        let second = consumer.receive().await?;
        ensure(second.body == bytes.body, "a binary body changed")?;
        let is_stamped = second.id.is_some() && second.envelope.event_id.is_some();
        ensure(
            is_stamped && second.envelope.pub_id.as_deref() == Some("conformance"),
            "the envelope was lost",
        )
    }

    async fn order(&self) -> Result<(), BoxError> {
        let (_broker, mut consumer) = self
            .filled((0..20).map(|n| Message::text(n.to_string())))
            .await?;
        ensure(
            !consumer.is_drained().await?,
            "a queue with messages is reported as drained",
        )?;
        for n in 0..20 {
            let delivery = consumer.receive().await?;
            ensure(
                delivery.body == Body::Text(n.to_string()),
                "messages came out of order",
            )?;
            consumer.acknowledge(&[delivery]).await?;
        }
        expect_drained(&mut consumer).await
    }

    async fn retry(&self) -> Result<(), BoxError> {
        let (broker, mut consumer) = self.filled([Message::text("once")]).await?;
        let mut delivery = consumer.receive().await?;
        let first = acknowledging(&broker, &delivery).await?;
        first.prepare().await?;
        first.branch.rollback().await?;
        drop(first);
        if !delivery.is_held() {
            delivery = consumer.receive().await?;
        }
        acknowledging(&broker, &delivery).await?.commit().await?;
        ensure(!delivery.is_held(), "a consumed message is still held")?;
        let again = async { acknowledging(&broker, &delivery).await?.commit().await };
        ensure(again.await.is_err(), "a message was consumed twice")?;
        drop(delivery);
        expect_drained(&mut consumer).await
    }

    async fn dropped(&self) -> Result<(), BoxError> {
        let (_broker, mut consumer) = self.filled([Message::text("again")]).await?;
        let id = consumer.receive().await?.id.clone();
        let again = consumer.receive().await?;
        ensure(
            again.id == id && again.is_redelivered(),
            "it did not come back flagged, with its id",
        )?;
        let is_counted = matches!(
            again.redeliveries(),
            Redeliveries::Count(1) | Redeliveries::Unknown
        );
        ensure(is_counted, "one redelivery was not counted as one")
    }

    async fn in_doubt(&self, decision: Decision) -> Result<(), BoxError> {
        let (broker, mut consumer) = self.filled([Message::text("in doubt")]).await?;
        let delivery = consumer.receive().await?;
        let source = delivery.source().clone();
        let test = acknowledging(&broker, &delivery).await?;
        test.prepare().await?;
        let xid = test.context.xid.clone();
        drop((test, delivery, consumer));
        broker.close().await;

        let stranger = self.0()?;
        let mut consumer = stranger.consume(source).await?;
        expect_nothing(
            &mut consumer,
            "a message was delivered while its acknowledgement was prepared",
        )
        .await?;
        finish_elsewhere(&*stranger.participant(), &xid, decision).await?;
        if decision == Decision::Abort {
            let again = consumer.receive().await?;
            consumer.acknowledge(&[again]).await?;
        }
        expect_drained(&mut consumer).await
    }

    async fn subscriptions(&self) -> Result<(), BoxError> {
        let (broker, topic, names) = (self.0()?, random_name(), [random_name(), random_name()]);
        for name in &names {
            broker.subscribe(&topic, name).await?;
        }
        send(
            &broker,
            &Destination::topic(&topic),
            [Message::text("to all")],
        )
        .await?;
        for name in &names {
            let mut consumer = broker.consume(Source::subscription(&topic, name)).await?;
            let delivery = consumer.receive().await?;
            acknowledging(&broker, &delivery).await?.commit().await?;
            expect_nothing(&mut consumer, "a subscription got a message twice").await?;
        }
        Ok(())
    }
}
