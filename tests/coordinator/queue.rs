//! The built-in broker, beyond what the conformance suite asks of every broker.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use handfast::sqlx::{self, Connection, Executor};
use handfast::{
    Body, Broker, Consumer, ConsumerOptions, Delivery, Destination, Error, ErrorKind, Isolation,
    Message, Options, Redeliveries, Source, Value,
};
use handfast_chaos::eventually;

use crate::support::*;

async fn rig() -> (Urls, Rig) {
    let urls = Urls::new(Path::OnePhase).await;
    let rig = urls.start().await;
    (urls, rig)
}

async fn send(rig: &Rig, to: impl Into<Destination>, messages: impl IntoIterator<Item = Message>) {
    let (tx, to) = (rig.coordinator.begin().unwrap(), to.into());
    for message in messages {
        tx.enlist(&rig.mq)
            .await
            .unwrap()
            .send(&to, message)
            .await
            .unwrap();
    }
    tx.commit().await.unwrap();
}

async fn consume(rig: &Rig, delivery: &Delivery) -> Result<(), Error> {
    rig.coordinator
        .run(async |tx| Ok(tx.enlist(&rig.mq).await?.acknowledge(delivery).await?))
        .await
}

async fn waiting(consumer: &mut Consumer) -> Vec<Delivery> {
    consumer
        .receive_batch(10_000, Duration::ZERO)
        .await
        .unwrap()
}

fn texts(deliveries: &[Delivery]) -> Vec<&str> {
    deliveries
        .iter()
        .map(|delivery| delivery.body.as_text().unwrap())
        .collect()
}

fn numbered(count: usize) -> impl Iterator<Item = Message> {
    (0..count).map(|n| Message::text(n.to_string()))
}

#[tokio::test]
async fn higher_priorities_come_first_and_each_is_in_order() {
    let (_urls, rig) = rig().await;
    let priorities = [("a", 4), ("b", 9), ("c", 0), ("d", 4), ("e", 9)];
    send(
        &rig,
        "q",
        priorities.map(|(text, priority)| Message::text(text).with_priority(priority)),
    )
    .await;
    assert_eq!(
        texts(&waiting(&mut rig.mq.consume("q").await.unwrap()).await),
        ["b", "e", "a", "d", "c"]
    );
}

#[tokio::test]
async fn every_body_and_value_survives() {
    let (_urls, rig) = rig().await;
    let values = [
        Value::Null,
        1_i8.into(),
        2_i16.into(),
        f32::MAX.into(),
        f64::INFINITY.into(),
        Value::Char(0xd800),
        vec![0_u8].into(),
        Value::List(vec!["NULL".into()]),
    ];
    let map: BTreeMap<_, _> = values
        .into_iter()
        .enumerate()
        .map(|(n, value)| (format!("\0'{n}"), value))
        .collect();
    let opaque = Body::Opaque {
        kind: "object".into(),
        data: vec![0xac, 0xed].into(),
    };
    let bodies = [
        Body::Empty,
        Body::Text(String::new()),
        Body::Bytes(vec![0x35, 0x42, 0xcb].into()),
        Body::Map(map),
        opaque,
        Body::Bytes(vec![7; 5 << 20].into()),
    ];
    send(&rig, "données/1", bodies.clone().map(Message::new)).await;
    let received = waiting(&mut rig.mq.consume("données/1").await.unwrap()).await;
    assert!(received.iter().map(|delivery| &delivery.body).eq(&bodies));
    assert_eq!(received[0].envelope.pub_id.as_deref(), Some("tests"));
}

#[tokio::test]
async fn messages_past_a_limit_are_refused_at_once() {
    let (_urls, rig) = rig().await;
    let nested = |depth| {
        (0..depth).fold(Value::Null, |inner, _| {
            Value::Map([("k".to_owned(), inner)].into())
        })
    };
    let tx = rig.coordinator.begin().unwrap();
    let mq = tx.enlist(&rig.mq).await.unwrap();
    for (to, message, named) in [
        (
            "q",
            Message::bytes(vec![0; handfast::MAX_BODY_BYTES + 1]),
            "body's size",
        ),
        (
            "q",
            Message::text("").with_property("p", "x".repeat(2 << 20)),
            "headers' size",
        ),
        (
            "q",
            Message::text("").with_property("p", nested(33)),
            "nest",
        ),
        ("q", Message::text("").with_priority(10), "priority"),
        ("q", Message::text("").with_delay(Duration::MAX), "delay"),
        ("q'; --", Message::text(""), "cannot name"),
    ] {
        let error = mq.send(to, message).await.unwrap_err();
        assert!(error.to_string().contains(named), "{error}");
    }
    let incompressible: String = (0..handfast::MAX_GROUP_BYTES)
        .map(|_| rand::random_range('!'..='~'))
        .collect();
    let at_the_limits = Message::text("")
        .with_property("p", nested(32))
        .with_group(incompressible)
        .with_time_to_live(Duration::from_secs(1 << 60));
    mq.send("q", at_the_limits).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(
        waiting(&mut rig.mq.consume("q").await.unwrap()).await[0].properties["p"],
        nested(32)
    );
    let selector = ConsumerOptions::default().with_selector("a = 1");
    assert_eq!(
        rig.mq
            .consume_with("q", &selector)
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::Setup
    );
}

#[tokio::test]
async fn delayed_messages_wait_and_expired_ones_never_come() {
    let (_urls, rig) = rig().await;
    let (sent_at, delay) = (Instant::now(), Duration::from_millis(700));
    let messages = [
        Message::text("tomorrow")
            .with_delay(Duration::from_secs(86_400))
            .with_group("g"),
        Message::text("expired")
            .with_time_to_live(Duration::ZERO)
            .with_group("g"),
        Message::text("soon").with_delay(delay),
        Message::text("now").with_group("g").with_priority(9),
    ];
    send(&rig, "q", messages).await;
    let mut consumer = rig.mq.consume("q").await.unwrap();
    let mut deliveries = [
        consumer.receive().await.unwrap(),
        consumer.receive().await.unwrap(),
    ];
    assert!(sent_at.elapsed() >= delay);
    deliveries.sort_by_key(|delivery| delivery.priority);
    assert_eq!(texts(&deliveries), ["soon", "now"]);
    consumer.acknowledge(&deliveries).await.unwrap();
    assert!(consumer.is_drained().await.unwrap());
}

#[tokio::test]
async fn a_group_has_one_message_in_flight_and_does_not_hold_up_others() {
    let (_urls, rig) = rig().await;
    let long_group = numbered(5000)
        .enumerate()
        .map(|(n, message)| message.with_group("long").with_priority(n.min(9) as u8));
    send(
        &rig,
        "q",
        long_group.chain([Message::text("other").with_group("short").with_priority(0)]),
    )
    .await;
    let (mut one, mut two) = (
        rig.mq.consume("q").await.unwrap(),
        rig.mq.consume("q").await.unwrap(),
    );
    let heads = waiting(&mut one).await;
    assert_eq!(texts(&heads), ["0", "other"]);
    assert!(waiting(&mut two).await.is_empty());
    consume(&rig, &heads[1]).await.unwrap();
    drop(heads);
    for expected in ["0", "1", "2"] {
        let delivery = two.receive().await.unwrap();
        assert_eq!(delivery.body.as_text(), Some(expected));
        consume(&rig, &delivery).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn competing_consumers_take_each_message_once_and_keep_groups_in_order() {
    let urls = Urls::new(Path::LastResource).await;
    let rigs = [Arc::new(urls.start().await), Arc::new(urls.start().await)];
    let sources = [
        Source::subscription("prices", "audit"),
        Source::subscription("prices", "cache"),
    ];
    for name in ["audit", "cache"] {
        rigs[0].mq.subscribe("prices", name).await.unwrap();
    }
    let seen = Arc::new(Mutex::new(HashMap::<_, Vec<usize>>::new()));
    let workers: Vec<_> = (0..8)
        .map(|worker| {
            let (rig, source, seen) = (
                rigs[worker % 2].clone(),
                sources[worker / 4].clone(),
                seen.clone(),
            );
            tokio::spawn(async move {
                let mut consumer = rig.mq.consume(&source).await.unwrap();
                loop {
                    let delivery = consumer.receive().await.unwrap();
                    let tx = rig.coordinator.begin().unwrap();
                    let n = delivery.parse_json::<usize>().unwrap();
                    tx.enlist(&rig.mq)
                        .await
                        .unwrap()
                        .acknowledge(&delivery)
                        .await
                        .unwrap();
                    insert(
                        &mut tx.enlist(&rig.db).await.unwrap(),
                        (n * 2 + worker / 4) as i32,
                    )
                    .await
                    .unwrap();
                    // Every fifth try is given up, and the message must come again before its followers.
                    if rand::random_ratio(4, 5) {
                        seen.lock()
                            .unwrap()
                            .entry((source.clone(), delivery.group.clone()))
                            .or_default()
                            .push(n);
                        tx.commit().await.unwrap();
                    }
                }
            })
        })
        .collect();
    for batch in 0..30 {
        let messages = (batch * 10..batch * 10 + 10)
            .map(|n| Message::json(&n).unwrap().with_group((n % 7).to_string()));
        send(&rigs[0], Destination::topic("prices"), messages).await;
    }
    eventually("all to be stored", async || urls.rows().await == 600).await;
    assert!(workers.iter().all(|worker| !worker.is_finished()));
    workers.iter().for_each(|worker| worker.abort());
    assert!(seen.lock().unwrap().values().all(|group| group.is_sorted()));
}

#[tokio::test]
async fn fan_out_is_atomic_and_ends_with_the_subscription() {
    let (urls, rig) = rig().await;
    let stored = async || number(&urls.mq, "select count(*) from handfast.messages").await;
    send(&rig, Destination::topic("t"), numbered(1)).await;
    for name in ["a", "b", "c"] {
        rig.mq.subscribe("t", name).await.unwrap();
    }
    assert_eq!(stored().await, 0);
    send(&rig, Destination::topic("t"), numbered(2)).await;
    assert_eq!(
        number(
            &urls.mq,
            "select count(distinct xmin::text) from handfast.messages"
        )
        .await,
        1
    );
    rig.mq.unsubscribe("t", "c").await.unwrap();
    send(&rig, Destination::topic("t"), numbered(1)).await;
    assert_eq!(stored().await, 6);
    assert_eq!(
        texts(
            &waiting(
                &mut rig
                    .mq
                    .consume(Source::subscription("t", "b"))
                    .await
                    .unwrap()
            )
            .await
        ),
        ["0", "1", "0"]
    );
}

#[tokio::test]
async fn the_count_survives_rollbacks_and_dead_consumers_whose_claims_are_then_worthless() {
    let urls = Urls::new(Path::LastResource).await;
    let (proxied, [_log, _db, mq]) = urls.proxied().await;
    let (frozen, survivor) = (proxied.start().await, urls.start().await);
    send(&survivor, "q", numbered(1)).await;
    let mut consumer = frozen.mq.consume("q").await.unwrap();
    consumer.receive().await.unwrap().put_back();
    let first = consumer.receive().await.unwrap();
    assert_eq!(first.redeliveries(), Redeliveries::Count(0));
    let tx = frozen.coordinator.begin().unwrap();
    tx.enlist(&frozen.mq)
        .await
        .unwrap()
        .acknowledge(&first)
        .await
        .unwrap();
    drop((tx, first));
    let second = consumer.receive().await.unwrap();
    assert_eq!(second.redeliveries(), Redeliveries::Count(1));

    mq.black_hole();
    let third = survivor
        .mq
        .consume("q")
        .await
        .unwrap()
        .receive()
        .await
        .unwrap();
    assert_eq!(third.redeliveries(), Redeliveries::Count(2));
    mq.heal();
    let late = frozen.coordinator.begin().unwrap();
    eventually("the broker", async || late.enlist(&frozen.mq).await.is_ok()).await;
    late.enlist(&frozen.mq)
        .await
        .unwrap()
        .acknowledge(&second)
        .await
        .unwrap();
    frozen.write(&late, 1).await.unwrap();
    assert_rolled_back(late.commit().await, "no longer held");
    assert!(!second.is_held());
    consume(&survivor, &third).await.unwrap();
    urls.assert_settles_at(0).await;
}

#[tokio::test]
async fn a_claim_whose_reply_is_lost_or_whose_caller_leaves_strands_nothing() {
    let (urls, [_log, db, _mq]) = Urls::new(Path::OnePhase).await.proxied().await;
    let rig = urls.start().await;
    send(&rig, "q", numbered(2)).await;
    let mut consumer = rig.mq.consume("q").await.unwrap();
    db.lose_reply(".claim(");
    assert_eq!(
        consumer.receive().await.unwrap_err().kind(),
        ErrorKind::Unavailable
    );
    let claimed = "select count(*) from handfast.messages where claim > 0";
    eventually("the claim to be returned", async || {
        number(&urls.mq, claimed).await == 0
    })
    .await;
    let _first = consumer.receive().await.unwrap();

    let held = db.hold(".claim(");
    tokio::select! {
        _ = consumer.receive() => panic!("the claim was not held"),
        () = held.fired() => held.release(),
    }
    let second = consumer.receive().await.unwrap();
    assert_eq!(
        (second.body.as_text(), second.is_redelivered()),
        (Some("1"), false)
    );
}

#[tokio::test]
async fn a_commit_wakes_consumers_in_other_processes() {
    let urls = Urls::new(Path::TwoPhase).await;
    let rig = urls.start().await;
    let mut listener = sqlx::postgres::PgListener::connect(&urls.mq).await.unwrap();
    listener.listen("handfast").await.unwrap();
    let mut consumer = Broker::open("mq", &urls.mq)
        .unwrap()
        .consume("out")
        .await
        .unwrap();
    let receiving = tokio::spawn(async move { consumer.receive().await });
    rig.place(1).await.unwrap();
    assert!(listener.recv().await.unwrap().payload().ends_with(" out"));
    receiving.await.unwrap().unwrap();
}

#[tokio::test]
async fn an_exclusive_consumer_waits_for_whoever_holds_a_message() {
    let (_urls, rig) = rig().await;
    send(&rig, "q", numbered(2)).await;
    let exclusive = ConsumerOptions::default().with_exclusive(true);
    let first = rig
        .mq
        .consume_with("q", &exclusive)
        .await
        .unwrap()
        .receive()
        .await
        .unwrap();
    let mut other = rig.mq.consume_with("q", &exclusive).await.unwrap();
    assert!(waiting(&mut other).await.is_empty());
    consume(&rig, &first).await.unwrap();
    assert_eq!(texts(&waiting(&mut other).await), ["1"]);
}

#[tokio::test]
async fn serializable_relays_do_not_conflict_over_the_queue() {
    let (_urls, rig) = rig().await;
    send(&rig, "q", numbered(8)).await;
    let deliveries = waiting(&mut rig.mq.consume("q").await.unwrap()).await;
    let options = Options::default().isolation(Isolation::Serializable);
    let mut open = Vec::new();
    for (n, delivery) in deliveries.iter().enumerate() {
        let tx = rig.coordinator.begin_with(&options).unwrap();
        rig.write(&tx, n as i32).await.unwrap();
        tx.enlist(&rig.mq)
            .await
            .unwrap()
            .acknowledge(delivery)
            .await
            .unwrap();
        open.push(tx.commit());
    }
    assert_eq!(
        join_all(open).await.into_iter().map(Result::unwrap).count(),
        8
    );
}

#[tokio::test]
async fn a_large_transaction_goes_out_early_yet_stays_all_or_nothing() {
    let (urls, rig) = rig().await;
    let large = || Message::bytes(vec![1; 3 << 20]);
    for is_undone in [true, false] {
        let tx = rig.coordinator.begin().unwrap();
        tx.enlist(&rig.db)
            .await
            .unwrap()
            .execute("savepoint mine")
            .await
            .unwrap();
        for _ in 0..3 {
            tx.enlist(&rig.mq)
                .await
                .unwrap()
                .send("out", large())
                .await
                .unwrap();
        }
        let mut db = tx.enlist(&rig.db).await.unwrap();
        let written: i64 = sqlx::query_scalar("select count(*) from handfast.messages")
            .fetch_one(&mut *db)
            .await
            .unwrap();
        assert!(written > 0 && db.is_in_transaction());
        assert_eq!(urls.messages().await, 0);
        if is_undone {
            db.execute("rollback to mine").await.unwrap();
        }
        drop(db);
        assert_eq!(tx.commit().await.is_err(), is_undone);
    }
    assert_eq!(urls.messages().await, 3);
}

#[tokio::test]
async fn a_busy_queue_is_vacuumed_without_waiting_for_autovacuum() {
    let (_, rig) = rig().await;
    send(&rig, "busy", std::iter::repeat_n(Message::text(""), 20_200)).await;
    let mut consumer = rig.mq.consume("busy").await.unwrap();
    // Each of the small claims has to step over what the large ones consumed.
    for size in [10_000; 2].into_iter().chain([1; 200]) {
        let batch = consumer.receive_batch(size, Duration::ZERO).await.unwrap();
        consumer.acknowledge(&batch).await.unwrap();
    }
    let vacuums = "select vacuum_count from pg_stat_user_tables where relname = 'messages'";
    eventually("a vacuum", async || {
        let vacuums = sqlx::query_scalar::<_, i64>(vacuums);
        vacuums.fetch_one(rig.db.pool()).await.unwrap() == 1
    })
    .await;
}

#[tokio::test]
async fn a_claim_reads_no_more_of_a_backlog_than_it_takes_whatever_the_statistics_say() {
    for is_analyzed_when_full in [false, true] {
        let (_, rig) = rig().await;
        let _consumer = rig.mq.consume("q").await.unwrap();
        let mut connection = rig.db.pool().acquire().await.unwrap().detach();
        let settle = "alter table handfast.messages set (autovacuum_enabled = false);
                      analyze handfast.messages";
        connection.execute(settle).await.unwrap();
        let backlog = numbered(6000).enumerate().map(|(n, message)| match n % 3 {
            0 => message.with_delay(Duration::from_secs(3600)),
            1 => message.with_group(n.to_string()),
            _ => message,
        });
        send(&rig, "q", backlog).await;
        if is_analyzed_when_full {
            connection.execute(settle).await.unwrap();
        }
        let mut tx = connection.begin().await.unwrap();
        let claim = "select handfast.claim('q', 1, 1, 10, 1000000, true);
                     select handfast.renew_claims(1, '1 min', 1, '{}', '{}', '{}', '{}', '{}')";
        tx.execute(claim).await.unwrap();
        let taken = sqlx::query_scalar("select count(*) from handfast.claimed('q', 1)");
        let taken: i64 = taken.fetch_one(&mut *tx).await.unwrap();
        let read = "select sum(pg_stat_get_xact_tuples_returned(oid))::bigint from pg_class
                    where relnamespace = 'handfast'::regnamespace and relname like 'messages%'";
        let read: i64 = sqlx::query_scalar(read).fetch_one(&mut *tx).await.unwrap();
        assert!(taken == 10 && (10..200).contains(&read), "{taken}, {read}");
    }
}
