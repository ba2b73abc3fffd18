//! Conditions, and the three joins.

use futures_util::future::join_all;
use handfast::{
    Condition, Failure, Fault, Isolation, Joined, Message, Received, Resolution, Transaction,
};
use handfast_chaos::eventually;

use crate::error_documents::documents;
use crate::rig::{HOUR, MILLISECOND, Rig, Site, database, number, on_every_broker, sorted, store};

fn part(document_type: &str, activation: impl ToString, n: i32) -> Message {
    let message = number(n).with_document_type(document_type);
    message.with_activation(activation.to_string())
}

fn order_and_payment() -> Condition {
    Condition::all("paid", ["Order", "Payment"])
}

async fn store_sum(tx: &Transaction, rig: Rig, joined: Joined) -> Result<(), Fault> {
    let sum = joined.get::<i32>("Order")? + joined.get::<i32>("Payment")?;
    rig.store(tx, sum).await
}

#[tokio::test]
async fn all_fires_once_each_type_has_arrived_and_survives_a_restart() {
    on_every_broker(async |rig| {
        rig.send([
            part("Order", "a", 100),
            part("Payment", "b", 2),
            part("Order", "c", 300),
        ])
        .await;
        let first = rig.site.start().await;
        first
            .drain_conditions(first.trigger().when(order_and_payment(), store_sum))
            .await;
        first.stop().await;
        assert_eq!(rig.rows().await, [0; 0]);

        let again = [part("Order", "a", 500), part("Payment", "a", 5)];
        rig.send(
            [part("Payment", "a", 1), part("Order", "b", 200)]
                .into_iter()
                .chain(again),
        )
        .await;
        rig.drain_conditions(rig.trigger().batch(8).when(order_and_payment(), store_sum))
            .await;
        rig.assert_stored([101, 202, 505]).await;
        assert_eq!(rig.count("handfast.join_parts").await, 1);
    })
    .await;
}

/// Orders and payments come from two queues, into two replicas, so both halves arrive at once.
async fn race(site: &Site, isolation: Isolation, batch: usize) {
    async fn sum(tx: &Transaction, rig: Rig, joined: Joined) -> Result<(), Fault> {
        let part = |queue| joined.get::<i32>(&rig.queue(queue));
        rig.store(tx, part("in")? + part("payments")?).await
    }
    let replicas = [site.start().await, site.start().await];
    let rig = &replicas[0];
    let half = |scale: i32| (0..40).map(move |n| number(n * scale).with_activation(n.to_string()));
    rig.send(half(1)).await;
    rig.send_to(&rig.queue("payments"), half(100)).await;
    let drain = async |rig: &Rig| {
        let both = Condition::all("paid", [rig.queue("in"), rig.queue("payments")]);
        let trigger = rig
            .trigger()
            .from(&rig.mq, rig.queue("payments"))
            .when(both, sum);
        let trigger = trigger.concurrency(2).batch(batch).isolation(isolation);
        rig.drain_conditions(trigger.max_attempts(1000)).await
    };
    join_all(replicas.iter().map(drain)).await;
    rig.assert_stored((0..40).map(|n| n * 101)).await;
    join_all(replicas.iter().map(Rig::stop)).await;
}

#[tokio::test]
async fn all_is_right_when_both_halves_arrive_at_once() {
    for (isolation, batch) in [
        (Isolation::ReadCommitted, 1),
        (Isolation::RepeatableRead, 4),
        (Isolation::Serializable, 1),
    ] {
        on_every_broker(async |rig| {
            race(&rig.site, isolation, batch).await;
            assert_eq!(rig.count("handfast.joins").await, 0);
        })
        .await;
    }
}

#[tokio::test]
async fn join_state_commits_atomically_wherever_the_log_is() {
    let apart = Site::new(database().await).await;
    let log = database().await;
    race(&Site { log, ..apart }, Isolation::ReadCommitted, 4).await;

    let together = Site::new(database().await).await;
    let mq = together.db.clone();
    race(&Site { mq, ..together }, Isolation::ReadCommitted, 4).await;
}

#[tokio::test]
async fn an_expired_join_is_dead_lettered_and_does_not_fire_late() {
    on_every_broker(async |rig| {
        let brief = || Condition::all("paid", ["Order", "Payment", "Stock"]).timeout(MILLISECOND);
        let trigger = || rig.trigger().deduplicate(HOUR).when(brief(), store_sum);
        let parts = [("Order", 1), ("Payment", 2), ("Stock", 3)];
        let running = trigger().start_conditions(&rig.coordinator).await.unwrap();
        for (handled, (document_type, n)) in (1..).zip(parts) {
            rig.send([part(document_type, "a", n)]).await;
            eventually("its arrival", async || running.counts().handled == handled).await;
        }
        eventually("three dead letters", async || rig.dead().await.len() == 3).await;
        running.shutdown(HOUR).await.unwrap();
        assert_eq!(
            sorted(rig.dead().await),
            ["1 JoinExpired", "2 JoinExpired", "3 JoinExpired"]
        );
        assert_eq!(rig.rows().await, [0; 0]);
        assert_eq!(
            rig.count("handfast.joins").await
                + rig.count("handfast.history where trigger <> 'mq'").await,
            0
        );
    })
    .await;
}

#[tokio::test]
async fn a_failed_join_dead_letters_every_part_and_reports_the_last() {
    on_every_broker(async |rig| {
        let fail = async |_: &Transaction, rig: Rig, joined: Joined| {
            rig.note(format!(
                "{:?} count {}",
                joined.activation(),
                joined.last().redeliveries()
            ));
            Err(Fault::new("Mismatch", "the amounts differ"))
        };
        let look = async |_: &Transaction, rig: Rig, failure: Failure| {
            rig.note(failure.joined().get::<i32>("Order")?);
            Ok(Resolution::DeadLetter)
        };
        let trigger = || rig.trigger().deduplicate(HOUR).catch_all(look);
        rig.send([part("Order", "a", 100)]).await;
        rig.drain_conditions(trigger().when(order_and_payment(), fail))
            .await;
        let mut last = part("Payment", "a", 1);
        last.envelope.event_id = Some(42);
        rig.send([last]).await;
        // Only the last has been delivered before.
        drop(
            rig.mq
                .consume(rig.queue("in"))
                .await
                .unwrap()
                .receive()
                .await,
        );
        rig.drain_conditions(trigger().when(order_and_payment(), fail))
            .await;

        let seen = format!("Some(\"a\") count {}", rig.shown(1));
        assert_eq!(rig.notes(), [&seen, "100"]);
        assert_eq!(rig.dead().await, ["100 Mismatch", "1 Mismatch"]);
        let [document] = &documents(&rig, &rig.site.name).await[..] else {
            panic!()
        };
        assert_eq!(document["eventID"], 42);

        // The history does not take a replay for a duplicate.
        rig.send(rig.dead_letters().await.into_iter().map(|it| it.message))
            .await;
        rig.drain_conditions(trigger().when(order_and_payment(), store_sum))
            .await;
        rig.assert_stored([101]).await;
    })
    .await;
}

#[tokio::test]
async fn a_repeated_type_or_a_missing_activation_is_dead_lettered_but_a_duplicate_is_dropped() {
    on_every_broker(async |rig| {
        let order = part("Order", "a", 100).with_id("o1");
        let stray = number(3).with_document_type("Order");
        rig.send([
            order.clone(),
            order,
            part("Order", "a", 200),
            stray,
            part("Payment", "a", 1),
        ])
        .await;
        let trigger = rig.trigger().batch(8).deduplicate(HOUR);
        let counts = rig
            .drain_conditions(trigger.when(order_and_payment(), store_sum))
            .await;
        rig.assert_stored([101]).await;
        assert_eq!(rig.dead().await, ["200 JoinRepeated", "3 NoActivation"]);
        assert_eq!(counts.duplicates, 1);
    })
    .await;
}

#[tokio::test]
async fn only_one_fires_on_the_first_that_succeeds_until_it_times_out() {
    on_every_broker(async |rig| {
        let trigger = |name, timeout| {
            let first = Condition::only_one(name, ["Card", "Cash"]).timeout(timeout);
            rig.trigger().when(first, store)
        };
        let unreadable = Message::text("x")
            .with_document_type("Card")
            .with_activation("a");
        rig.send([
            unreadable,
            part("Cash", "a", 1),
            part("Card", "a", 2),
            part("Card", "b", 3),
        ])
        .await;
        assert_eq!(
            rig.drain_conditions(trigger("long", HOUR).batch(8))
                .await
                .discarded,
            1
        );
        for n in [4, 5] {
            rig.send([part("Card", "c", n)]).await;
            rig.drain_conditions(trigger("brief", MILLISECOND)).await;
        }
        rig.assert_stored([1, 3, 4, 5]).await;
    })
    .await;
}

#[tokio::test]
async fn any_fires_on_each_and_the_first_matching_condition_wins() {
    on_every_broker(async |rig| {
        let note = |label: &'static str| {
            async move |_: &Transaction, rig: Rig, n: Received<i32>| {
                rig.note(format!("{label} {}", *n));
                Ok(())
            }
        };
        let is_large = |message: &Message| message.parse_json::<i32>().unwrap() >= 100;
        let trigger = || {
            (rig.trigger().batch(8))
                .when(Condition::any(["Order"]).filter(is_large), note("large"))
                .when(Condition::any(["Order", "Quote"]), note("usual"))
        };
        let panics = Message::text("x").with_document_type("Order");
        let messages = [
            part("Order", "a", 100),
            part("Order", "a", 1),
            part("Quote", "a", 200),
        ];
        rig.send(messages.into_iter().chain([part("Other", "a", 7), panics]))
            .await;
        rig.drain_conditions(trigger()).await;
        assert!(rig.warnings().contains("meets no condition"));

        rig.send([part("Other", "a", 8)]).await;
        assert_eq!(
            rig.drain_conditions(trigger().drop_unmatched())
                .await
                .discarded,
            1
        );
        rig.send([part("Other", "a", 9)]).await;
        rig.drain(trigger(), note("otherwise")).await;
        assert_eq!(
            rig.notes(),
            ["large 100", "usual 1", "usual 200", "otherwise 9"]
        );
        assert_eq!(rig.dead().await, ["7 Unmatched", "x Panic"]);
    })
    .await;
}
