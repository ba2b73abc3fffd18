//! Artemis takes a message out of its queue when it gets it back for the tenth time.

use handfast::{Message, Received, Transaction, sqlx};
use handfast_chaos::servers::ActiveMq;

use crate::rig::{
    HOUR, MILLISECOND, Rig, Site, await_suspension, number, numbers, on_xa_brokers, store,
};

async fn assert_survived(rig: &Rig) {
    rig.assert_stored([1]).await;
    let was_renewed = rig.warnings().contains("went to the back of the queue");
    assert_eq!(was_renewed, rig.mq.delivery_limit().is_some());
}

#[tokio::test]
async fn a_message_outlasts_any_number_of_consumers_that_were_cut_off() {
    on_xa_brokers(async |rig| {
        rig.send([number(1)]).await;
        for round in 0..12 {
            let hang = async move |_: &Transaction, rig: Rig, _: Received| {
                rig.note(round);
                std::future::pending().await
            };
            let running = rig.start(rig.trigger().max_crashes(None), hang).await;
            rig.await_note(&round.to_string()).await;
            running.shutdown(MILLISECOND).await.unwrap();
        }
        rig.drain(rig.trigger(), store).await;
        assert_survived(&rig).await;
    })
    .await;
}

#[tokio::test]
async fn a_message_outlasts_any_number_of_commits_that_rolled_back() {
    on_xa_brokers(async |rig| {
        let conflict = "create function conflict() returns trigger language plpgsql
                as 'begin raise serialization_failure; end';
            create constraint trigger late after insert on t deferrable initially deferred
            for each row execute function conflict()";
        sqlx::raw_sql(conflict)
            .execute(rig.db.pool())
            .await
            .unwrap();
        rig.send([number(1)]).await;
        let trigger = rig.trigger().max_attempts(12).until_empty();
        let running = rig
            .start(trigger.suspend_when_exhausted(HOUR, async || false), store)
            .await;
        await_suspension(&running, "retries ran out").await;
        let repair = sqlx::raw_sql("drop trigger late on t");
        repair.execute(rig.db.pool()).await.unwrap();
        running.resume();
        running.wait().await.unwrap();
        assert_survived(&rig).await;
    })
    .await;
}

#[tokio::test]
async fn a_send_that_the_broker_refuses_is_a_fault_and_not_an_endless_redelivery() {
    for mq in ActiveMq::shared_urls().await.unwrap() {
        let rig = Site::new(mq).await.start().await;
        rig.send(numbers(0..3)).await;
        let handler = async |tx: &Transaction, rig: Rig, n: Received<i32>| {
            if *n == 1 {
                // Classic refuses the size of the body, and Artemis that of the headers.
                let large =
                    Message::bytes(vec![0; 11 << 20]).with_property("p", "x".repeat(600_000));
                tx.enlist(&rig.mq)
                    .await?
                    .send(rig.queue("large"), large)
                    .await?;
            }
            rig.store(tx, *n).await
        };
        rig.drain(rig.trigger().batch(3), handler).await;
        rig.assert_stored([0, 2]).await;
        assert_eq!(rig.waiting("in.dead").await, [1]);
    }
}
