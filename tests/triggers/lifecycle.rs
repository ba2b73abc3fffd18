//! Order, concurrency, replicas, suspension and shutdown.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use handfast::{Acknowledge, Condition, Fault, Joined, Received, Status, Transaction, Trigger};
use handfast_chaos::eventually;
use tokio::sync::Barrier;

use crate::rig::{
    HOUR, Rig, Site, database, number, numbers, on_every_broker, on_xa_brokers, store,
};

/// Fails every fifth message once.
async fn stumble(tx: &Transaction, rig: Rig, n: Received<i32>) -> Result<(), Fault> {
    if *n % 5 == 0 && n.attempt() == 1 {
        return Err(Fault::transient("busy"));
    }
    rig.store(tx, *n).await
}

#[tokio::test]
async fn serial_keeps_its_order_across_retries_and_replicas() {
    on_every_broker(async |rig| {
        let other = rig.site.start().await;
        let first = rig.start(rig.trigger(), stumble).await;
        let second = other.start(other.trigger(), stumble).await;
        assert_eq!(
            [first.status(), second.status()],
            [Status::Running, Status::Standby]
        );
        rig.send(numbers(0..150)).await;
        rig.await_rows(10).await;
        first.shutdown(HOUR).await.unwrap();
        rig.send(numbers(150..160)).await;
        rig.await_rows(160).await;
        assert!(second.shutdown(HOUR).await.unwrap().handled >= 10);
        assert_eq!(rig.rows().await, Vec::from_iter(0..160));
        assert_eq!(rig.waiting("out").await, Vec::from_iter(0..160));
        other.stop().await;
    })
    .await;
}

#[tokio::test]
async fn concurrent_workers_run_at_once() {
    on_every_broker(async |rig| {
        rig.send(numbers(0..4)).await;
        let all_in = Arc::new(Barrier::new(4));
        let handler = async move |tx: &Transaction, rig: Rig, n: Received<i32>| {
            all_in.wait().await;
            rig.store(tx, *n).await
        };
        let counts = rig
            .drain(rig.trigger().concurrency(4).prefetch(1), handler)
            .await;
        assert_eq!((counts.handled, counts.retries), (4, 0));
    })
    .await;
}

#[tokio::test]
async fn concurrent_keeps_the_order_within_a_group() {
    on_xa_brokers(async |rig| {
        let running = rig
            .start(rig.trigger().concurrency(4).batch(3), stumble)
            .await;
        rig.send((0..140).map(|n| number(n).with_group((n % 7).to_string())))
            .await;
        rig.await_rows(140).await;
        running.shutdown(HOUR).await.unwrap();
        rig.assert_stored(0..140).await;
        for group in 0..7 {
            for mut seen in [rig.rows().await, rig.waiting("out").await] {
                seen.retain(|n| n % 7 == group);
                assert!(seen.is_sorted(), "{seen:?} on {}", rig.site.name);
            }
        }
    })
    .await;
}

async fn wait_in_the_first(tx: &Transaction, rig: Rig, n: Received<i32>) -> Result<(), Fault> {
    rig.store(tx, *n).await?;
    rig.note(format!(
        "{} {}",
        *n,
        n.is_redelivered() && rig.can_prepare()
    ));
    rig.await_note("go on").await;
    Ok(())
}

#[tokio::test]
async fn suspend_finishes_what_is_in_flight_and_resume_goes_on() {
    on_every_broker(async |rig| {
        rig.send(numbers(0..3)).await;
        let running = rig
            .start(rig.trigger().until_empty(), wait_in_the_first)
            .await;
        rig.await_note("0 false").await;
        tokio::join!(biased; running.suspend(), async { rig.note("go on") });
        assert!(matches!(running.status(), Status::Suspended(_)));
        rig.assert_stored([0]).await;
        eventually("the rest to be back", async || {
            rig.waiting("in").await == [1, 2]
        })
        .await;
        running.resume();
        running.wait().await.unwrap();
        assert_eq!(rig.notes(), ["0 false", "go on", "1 false", "2 false"]);
    })
    .await;
}

#[tokio::test]
async fn shutdown_finishes_what_is_in_flight_and_gives_the_rest_back_uncounted() {
    on_every_broker(async |rig| {
        rig.send(numbers(0..3)).await;
        let running = rig.start(rig.trigger(), wait_in_the_first).await;
        rig.await_note("0 false").await;
        let (counts, _) = tokio::join!(biased; running.shutdown(HOUR), async { rig.note("go on") });
        assert_eq!(
            (counts.unwrap().handled, running.status()),
            (1, Status::Stopped)
        );
        rig.assert_stored([0]).await;
        rig.drain(rig.trigger(), wait_in_the_first).await;
        assert_eq!(rig.notes(), ["0 false", "go on", "1 false", "2 false"]);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn three_replicas_restart_in_turn_under_load() {
    async fn pair(tx: &Transaction, rig: Rig, joined: Joined) -> Result<(), Fault> {
        assert_eq!(joined.get::<i32>("left")?, joined.get::<i32>("right")?);
        rig.store(tx, joined.get("left")?).await
    }
    async fn replica(site: &Site) -> (Rig, handfast::RunningTrigger) {
        let rig = site.start().await;
        let trigger = rig.trigger().concurrency(2).batch(4).deduplicate(HOUR);
        let trigger = trigger.when(Condition::all("pair", ["left", "right"]), pair);
        let running = trigger.start_conditions(&rig.coordinator).await.unwrap();
        (rig, running)
    }
    on_every_broker(async |rig| {
        let mut replicas = join_all([(); 3].map(|()| replica(&rig.site))).await;
        // Each half is sent twice.
        let halves = |n: i32| {
            ["left", "right", "left", "right"].map(|side| {
                let half = number(n).with_id(format!("{side}{n}"));
                half.with_document_type(side).with_activation(n.to_string())
            })
        };
        for turn in 0..6 {
            rig.send((50 * turn..50 * turn + 50).flat_map(halves)).await;
            rig.await_rows(50 * turn as usize + 5).await;
            let (old, running) = replicas.remove(0);
            // Every other restart cuts the transactions in flight off.
            running.shutdown(HOUR * (turn as u32 % 2)).await.unwrap();
            old.stop().await;
            replicas.push(replica(&rig.site).await);
        }
        rig.await_rows(300).await;
        for (replica, running) in replicas {
            running.shutdown(HOUR).await.unwrap();
            replica.stop().await;
        }
        rig.assert_stored(0..300).await;
        assert_eq!(
            (rig.dead().await.len(), rig.count("handfast.joins").await),
            (0, 0)
        );
    })
    .await;
}

#[tokio::test]
async fn mistakes_in_the_settings_are_named_at_the_start() {
    let rig = Site::new(database().await).await.start().await;
    let nowhere = Trigger::new("t").state(rig.clone());
    let both = || Condition::all("both", ["a", "b"]);
    let joined = async |_: &Transaction, _: Joined| Ok(());
    for (trigger, mistake) in [
        (nowhere, "no source"),
        (Trigger::new("a b").state(rig.clone()), "a name has"),
        (rig.trigger().from(&rig.mq, "a,b"), "cannot name a queue"),
        (
            rig.trigger().from(&rig.mq, "q".repeat(200)),
            "no dead-letter queue",
        ),
        (rig.trigger().from_errors(&rig.mq, "x.dead"), "client id"),
        (rig.trigger().concurrency(0), "concurrency must be"),
        (rig.trigger().batch(10_001), "batch size must be"),
        (rig.trigger().max_attempts(0), "at least one attempt"),
        (rig.trigger().timeout(Duration::ZERO), "timeout must be"),
        (rig.trigger().deduplicate(Duration::MAX), "window must be"),
        (
            rig.trigger().acknowledge(Acknowledge::Auto).batch(2),
            "cannot be batched",
        ),
        (rig.trigger().when(both(), store), "must take a `Joined`"),
        (
            rig.trigger().when(both(), joined).when(both(), joined),
            "two joins are named",
        ),
        (
            rig.trigger()
                .when(Condition::all("one", ["a", "a"]), joined),
            "two types or more",
        ),
        (rig.trigger().selector("a = 1"), "selector"),
    ] {
        let error = trigger.start(&rig.coordinator, store).await.unwrap_err();
        assert!(error.to_string().contains(mistake), "{error}");
    }
}
