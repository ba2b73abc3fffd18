//! Faults, retries, catch handlers and dead letters.

use std::sync::Arc;
use std::time::{Duration, Instant};

use handfast::{
    Failure, Fault, FaultType, Isolation, MAX_HEADER_BYTES, Message, Received, Resolution, Status,
    Suspension, Transaction,
};
use handfast_chaos::eventually;
use tokio::sync::Barrier;

use crate::rig::{
    HOUR, MILLISECOND, Rig, Site, await_suspension, database, number, numbers, on_every_broker,
    on_xa_brokers, store,
};

#[derive(Debug, thiserror::Error)]
#[error("the card was declined")]
struct Declined(#[source] std::io::Error);

#[derive(Debug, thiserror::Error)]
#[error("billing failed")]
struct Billing(#[from] Declined);

fn charge() -> Result<(), Declined> {
    Err(Declined(std::io::Error::other("no funds")))
}

/// Does its work, and then fails in the way that the number picks.
async fn failing(tx: &Transaction, rig: Rig, n: Received<i32>) -> Result<(), Fault> {
    rig.note(*n);
    rig.store(tx, *n).await?;
    match *n {
        1 => Ok(charge()?),
        2 => panic!("order {} is cursed", *n),
        3 => Ok(charge().map_err(Billing)?),
        4 => Err(Fault::new("OutOfStock", "none left")),
        5 => Err(Fault::transient(Fault::new("Busy", "try later"))),
        _ => Ok(()),
    }
}

#[tokio::test]
async fn errors_and_panics_become_faults_and_are_not_retried() {
    on_every_broker(async |rig| {
        rig.send(numbers([1, 2, 0])).await;
        rig.drain(rig.trigger(), failing).await;
        assert_eq!(rig.notes(), ["1", "2", "0"]);
        rig.assert_stored([0]).await;
        assert_eq!(
            rig.dead().await,
            ["1 triggers::faults::Declined", "2 Panic"]
        );
        let [error, panic] = &rig.dead_letters().await[..] else {
            panic!()
        };
        assert_eq!(
            error.fault_message.as_deref(),
            Some("the card was declined")
        );
        assert!(
            error
                .stack_trace
                .as_ref()
                .unwrap()
                .contains("\ncaused by: no funds")
        );
        assert_eq!(panic.fault_message.as_deref(), Some("order 2 is cursed"));
        assert!(rig.warnings().contains("a message was dead-lettered"));
    })
    .await;
}

#[tokio::test]
async fn a_body_that_does_not_parse_is_dead_lettered_whole_past_any_catch_handler() {
    on_every_broker(async |rig| {
        let bad = Message::bytes(vec![0xff, 0, 1])
            .with_id("bad")
            .with_property("tenant", 7);
        let bad = bad.with_correlation_id("c").with_time_to_live(HOUR);
        rig.send([number(0), bad.clone(), number(1)]).await;
        let discard = async |_: &Transaction, _: Failure| Ok(Resolution::Discard);
        rig.drain(rig.trigger().batch(8).catch_all(discard), store)
            .await;
        rig.assert_stored([0, 1]).await;
        let [letter] = &rig.dead_letters().await[..] else {
            panic!()
        };
        let message = &letter.message;
        assert_eq!((&message.id, &message.body), (&bad.id, &bad.body));
        assert_eq!(message.properties, bad.properties);
        assert_eq!(
            (&message.correlation_id, message.expires_at),
            (&bad.correlation_id, None)
        );
        assert_eq!(letter.fault_type.as_deref(), Some(Fault::UNREADABLE));
        assert_eq!(letter.source, Some(rig.queue("in").into()));
        assert_eq!(letter.trigger, Some(format!("{0}/{0}", rig.site.name)));
        assert!(letter.failed_at.unwrap().elapsed().unwrap() < HOUR);
    })
    .await;
}

#[tokio::test]
async fn a_message_with_no_room_for_its_fault_is_still_dead_lettered() {
    // Artemis takes no headers of this size in the first place.
    let rig = Site::new(database().await).await.start().await;
    let padding = "x".repeat(MAX_HEADER_BYTES - 150);
    rig.send([number(4).with_property("p", padding)]).await;
    rig.drain(rig.trigger(), failing).await;
    let [letter] = &rig.dead_letters().await[..] else {
        panic!()
    };
    assert_eq!(
        (
            letter.message.parse_json::<i32>().unwrap(),
            &letter.fault_type
        ),
        (4, &None)
    );
}

#[tokio::test]
async fn catch_handlers_are_chosen_by_type_and_work_in_a_fresh_transaction() {
    async fn refund(tx: &Transaction, rig: Rig, failure: Failure) -> Result<Resolution, Fault> {
        let n: i32 = failure.received().message().parse_json()?;
        assert_eq!(
            failure.fault().find::<Declined>().unwrap().0.to_string(),
            "no funds"
        );
        rig.store(tx, -n).await?;
        Ok(Resolution::Discard)
    }
    async fn reorder(tx: &Transaction, rig: Rig, _: Failure) -> Result<Resolution, Fault> {
        rig.store(tx, -4).await?;
        Ok(Resolution::DeadLetter)
    }
    async fn otherwise(_: &Transaction, rig: Rig, failure: Failure) -> Result<Resolution, Fault> {
        rig.note(format!(
            "caught {} with {} left",
            failure.fault(),
            failure.attempts_left()
        ));
        Ok(Resolution::Discard)
    }
    on_every_broker(async |rig| {
        rig.send(numbers(1..=5)).await;
        let trigger = (rig.trigger().max_attempts(2).catch_all(otherwise))
            .catch(FaultType::of::<Declined>(), refund)
            .catch("OutOfStock", reorder);
        let counts = rig.drain(trigger, failing).await;
        assert_eq!((counts.discarded, counts.dead_lettered), (4, 1));
        rig.assert_stored([-1, -3, -4]).await;
        assert_eq!(rig.dead().await, ["4 OutOfStock"]);
        let panic = "caught Panic: order 2 is cursed with 1 left";
        let busy = "caught Busy: try later with 0 left";
        assert_eq!(rig.notes(), ["1", "2", panic, "3", "4", "5", "5", busy]);
    })
    .await;
}

#[tokio::test]
async fn a_catch_handler_can_retry_up_to_the_maximum_and_can_itself_fail() {
    on_every_broker(async |rig| {
        rig.send(numbers([1, 4])).await;
        let retry = async |tx: &Transaction, rig: Rig, _: Failure| {
            rig.store(tx, 99).await?;
            Ok(Resolution::Retry)
        };
        let broken = async |tx: &Transaction, rig: Rig, _: Failure| {
            rig.note("broken");
            rig.store(tx, 98).await?;
            Err("the catch handler is broken".into())
        };
        let trigger = rig.trigger().max_attempts(3).catch("Declined", retry);
        rig.drain(trigger.catch_all(broken), failing).await;
        assert_eq!(rig.notes(), ["1", "1", "1", "4", "broken"]);
        rig.assert_stored([]).await;
        assert_eq!(
            rig.dead().await,
            ["1 triggers::faults::Declined", "4 OutOfStock"]
        );
        assert!(rig.warnings().contains("the catch handler is broken"));
    })
    .await;
}

#[tokio::test]
async fn transient_faults_are_retried_with_backoff_past_any_delivery_limit_of_the_broker() {
    on_every_broker(async |rig| {
        rig.send([number(5)]).await;
        let trigger = rig.trigger().max_attempts(13);
        let began_at = Instant::now();
        let counts = rig
            .drain(
                trigger.backoff(40 * MILLISECOND, 160 * MILLISECOND),
                failing,
            )
            .await;
        assert!(began_at.elapsed() >= (20 + 40 + 10 * 80) * MILLISECOND);
        assert_eq!((rig.notes().len(), counts.retries), (13, 12));
        assert_eq!(rig.dead().await, ["5 Busy"]);
        assert_eq!(rig.dead_letters().await[0].attempts, Some(13));
    })
    .await;
}

#[tokio::test]
async fn a_serialization_failure_is_transient() {
    on_every_broker(async |rig| {
        let both_have_read = Arc::new(Barrier::new(2));
        let handler = async move |tx: &Transaction, rig: Rig, n: Received<i32>| {
            rig.execute(tx, "select count(*) from t").await?;
            if n.attempt() == 1 {
                both_have_read.wait().await;
            }
            rig.store(tx, *n).await
        };
        let trigger = rig.trigger().isolation(Isolation::Serializable);
        let running = rig.start(trigger.concurrency(2).prefetch(1), handler).await;
        rig.send(numbers([1, 2])).await;
        rig.await_rows(2).await;
        assert!(running.shutdown(HOUR).await.unwrap().retries > 0);
        rig.assert_stored([1, 2]).await;
    })
    .await;
}

#[tokio::test]
async fn a_handler_that_hangs_is_cancelled_and_retried() {
    on_every_broker(async |rig| {
        rig.send([number(1)]).await;
        let hang = async |_: &Transaction, _: Received| std::future::pending().await;
        let trigger = rig.trigger().timeout(Duration::from_millis(500));
        assert_eq!(rig.drain(trigger.max_attempts(2), hang).await.retries, 1);
        let fault = rig.dead_letters().await.remove(0).fault_message.unwrap();
        assert!(fault.contains("timed out"), "{fault}");
    })
    .await;
}

#[tokio::test]
async fn retries_that_run_out_can_suspend_until_the_monitor_says_so() {
    on_xa_brokers(async |rig| {
        rig.send(numbers(0..3)).await;
        // More rounds than Artemis's default limit on deliveries.
        let handler = async |tx: &Transaction, rig: Rig, n: Received<i32>| {
            if *n == 1 && rig.note("tried") <= 24 {
                return Err(Fault::transient("the mainframe is away"));
            }
            rig.store(tx, *n).await
        };
        let seen = rig.clone();
        let monitor = async move || seen.notes().contains(&"back".into());
        let trigger = rig.trigger().max_attempts(2);
        let running = rig
            .start(
                trigger.suspend_when_exhausted(MILLISECOND, monitor),
                handler,
            )
            .await;
        await_suspension(&running, "the mainframe is away").await;
        let listed = async || Suspension::list(&rig.coordinator.admin()).await.unwrap();
        eventually("the record", async || !listed().await.is_empty()).await;
        let [record] = &listed().await[..] else {
            panic!()
        };
        assert_eq!(
            (&record.service, &record.trigger),
            (&rig.site.name, &rig.site.name)
        );
        assert!(record.reason.contains("retries ran out"));
        assert_eq!((rig.notes().len(), rig.rows().await), (2, vec![0]));

        rig.note("back");
        rig.await_rows(3).await;
        assert_eq!(
            (rig.rows().await, running.status()),
            (vec![0, 1, 2], Status::Running)
        );
        eventually("the record to go", async || listed().await.is_empty()).await;
        assert_eq!(running.shutdown(HOUR).await.unwrap().dead_lettered, 0);
    })
    .await;
}
