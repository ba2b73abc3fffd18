//! A busy worker's commit, which counts on the next branch: Classic confirms it through that one's
//! fence, and a busy Artemis gets both in one write.

use std::time::Duration;

use handfast::{
    BoxError, Consumer, Coordinator, Delivery, ErrorKind, Lane, Message, Options, Postgres, sqlx,
};
use handfast_chaos::servers::{self, ActiveMq, Product};
use handfast_chaos::{PATIENCE, Proxy};

use crate::support::{Rig, assert_fails, assert_quiet, drain, name, next, rigs, texts};

/// A keep-alive would take a forgotten commit along.
const BEFORE_A_KEEP_ALIVE: Duration = Duration::from_secs(5);

struct Worker {
    rig: Rig<'static>,
    db: Postgres,
    lane: Lane,
    consumer: Consumer,
    hand: [Delivery; 2],
}

impl Worker {
    async fn on_classic(user: &str) -> Self {
        let classic = ActiveMq::shared(Product::Classic).await.unwrap();
        Self::start(Rig::at(classic, &classic.url().replace("admin:", user))).await
    }

    /// Relays the first message while the broker is slow to answer, as a busy one is.
    async fn after_a_slow_relay(direct: &Rig<'static>, to: &str) -> (Self, Proxy) {
        let (rig, proxy) = direct.proxied("").await;
        let worker = Self::start(rig).await;
        proxy.delay(Duration::from_millis(250));
        worker.relay(0, to).await.unwrap();
        proxy.heal();
        (worker, proxy)
    }

    async fn start(rig: Rig<'static>) -> Self {
        let server = servers::Postgres::shared().await.unwrap();
        let url = server.fresh_database().await.unwrap();
        let db = Postgres::open("db", &url).unwrap();
        let builder = Coordinator::builder("tests", &url).register(&db);
        let coordinator = builder.register(&rig.mq).start().await.unwrap();
        let queue = rig.queue_of("in", &["sets the pace", "a", "b"]).await;
        let mut consumer = rig.consume(&queue).await;
        let first = next(&mut consumer).await;
        consumer.acknowledge(&[first]).await.unwrap();
        Self {
            lane: coordinator.lane(Options::default()),
            hand: [next(&mut consumer).await, next(&mut consumer).await],
            consumer,
            rig,
            db,
        }
    }

    async fn relay(&self, place: usize, to: &str) -> Result<(), BoxError> {
        let (tx, delivery) = (self.lane.begin()?, &self.hand[place]);
        let write = sqlx::query("select pg_current_xact_id()::text");
        write.execute(&mut *tx.enlist(&self.db).await?).await?;
        let mq = tx.enlist(&self.rig.mq).await?;
        mq.acknowledge(delivery).await?;
        let text = delivery.body.as_text().unwrap();
        mq.send(to, Message::text(text)).await?;
        self.lane.expect_more();
        Ok(tx.commit().await?)
    }

    async fn rest(&self) {
        let rested = tokio::time::timeout(PATIENCE, self.lane.rest()).await;
        rested.unwrap();
    }
}

#[tokio::test]
async fn a_commit_is_confirmed_even_if_nothing_follows_it() {
    let check = async |worker: Worker, out: &str| {
        let rested = tokio::time::timeout(BEFORE_A_KEEP_ALIVE, worker.lane.rest()).await;
        rested.unwrap();
        assert_eq!(worker.hand.each_ref().map(Delivery::is_held), [false, true]);
        assert_eq!(worker.rig.waiting(out).await, ["a"]);
    };
    for rig in rigs().await {
        let out = name("out");
        let (worker, _proxy) = Worker::after_a_slow_relay(&rig, &out).await;
        check(worker, &out).await;
    }
    // A guest cannot have the fence.
    let (worker, out) = (Worker::on_classic("guest:").await, name("out"));
    worker.relay(0, &out).await.unwrap();
    check(worker, &out).await;
}

#[tokio::test]
async fn a_commit_outlives_its_connection() {
    for direct in rigs().await {
        let out = name("out");
        let (worker, proxy) = Worker::after_a_slow_relay(&direct, &out).await;
        proxy.reset();
        worker.rest().await;
        assert_eq!(direct.waiting(&out).await, ["a"]);
        let source = worker.hand[1].source().clone();
        drop((worker.hand, worker.consumer));
        let mut consumer = direct.mq.consume(source).await.unwrap();
        assert_eq!(texts(&drain(&mut consumer, 1).await), ["b"]);
    }
}

#[tokio::test]
async fn a_commit_survives_the_refusal_of_the_branch_behind_it() {
    for rig in rigs().await {
        let out = name("out");
        let (mut worker, _proxy) = Worker::after_a_slow_relay(&rig, &out).await;
        worker.relay(1, &name("forbidden")).await.unwrap_err();
        worker.rest().await;
        assert_eq!(worker.rig.waiting(&out).await, ["a"]);
        drop(worker.hand);
        assert_eq!(texts(&drain(&mut worker.consumer, 1).await), ["b"]);
    }
}

#[tokio::test]
async fn a_refused_send_is_not_held_against_the_commit_before_it() {
    let (mut worker, out) = (Worker::on_classic("admin:").await, name("out"));
    let forbidden = name("forbidden");
    worker.relay(0, &out).await.unwrap();
    assert_fails(
        worker.relay(1, &forbidden).await,
        ErrorKind::Setup,
        &forbidden,
    );
    worker.rest().await;
    // A failed commit would have reopened the consumer, and voided this delivery.
    worker.relay(1, &out).await.unwrap();
    worker.rest().await;
    assert_eq!(worker.rig.waiting(&out).await, ["a", "b"]);
    assert_quiet(&mut worker.consumer).await;
}

#[tokio::test]
async fn a_refused_commit_is_repeated_and_the_next_message_takes_no_blame() {
    let (mut worker, balky) = (Worker::on_classic("admin:").await, name("balky"));
    let out = name("out");
    worker.relay(0, &balky).await.unwrap();
    // It commits only if it was too late to share its fence.
    let (sent, back) = match worker.relay(1, &out).await {
        Ok(()) => (vec!["b"], vec![]),
        Err(_) => (vec![], vec!["b"]),
    };
    // A trigger charges no attempt to a delivery that is void.
    assert!(!worker.hand[1].is_held());
    worker.rest().await;
    assert_eq!(worker.rig.waiting(&balky).await, ["a"]);
    assert_eq!(worker.rig.waiting(&out).await, sent);
    assert_eq!(texts(&drain(&mut worker.consumer, back.len()).await), back);
}
