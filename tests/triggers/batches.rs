//! Messages that share a transaction.

use std::collections::HashMap;

use handfast::{Fault, Received, Transaction, sqlx};

use crate::rig::{HOUR, Rig, number, numbers, on_every_broker};

#[tokio::test]
async fn waiting_messages_share_transactions_and_a_lone_one_does_not_wait() {
    on_every_broker(async |rig| {
        rig.send(numbers(0..100)).await;
        let handler = async |tx: &Transaction, rig: Rig, n: Received<i32>| {
            rig.note(tx.id());
            rig.store(tx, *n).await
        };
        let running = rig.start(rig.trigger().batch(16), handler).await;
        rig.await_rows(100).await;
        rig.send([number(100)]).await;
        rig.await_rows(101).await;
        running.shutdown(HOUR).await.unwrap();
        assert_eq!(rig.rows().await, Vec::from_iter(0..=100));
        let mut sizes = HashMap::<_, usize>::new();
        rig.notes()
            .into_iter()
            .for_each(|id| *sizes.entry(id).or_default() += 1);
        assert_eq!(sizes.values().max(), Some(&16));
    })
    .await;
}

fn fault_for(n: &Received<i32>) -> Result<(), Fault> {
    match (**n, n.attempt()) {
        (5 | 6 | 31, _) => Err(Fault::new("Bad", "no")),
        (20, 1) => Err(Fault::transient("busy")),
        (20, 2) | (_, 1) => Ok(()),
        _ => Err(Fault::new(
            "Charged",
            "a neighbour cost this message an attempt",
        )),
    }
}

async fn assert_isolated(rig: &Rig, retries: u64, dead: &[&str]) {
    let good = (0..40).filter(|n| !dead.iter().any(|it| it.starts_with(&format!("{n} "))));
    assert_eq!(rig.rows().await, Vec::from_iter(good.clone()));
    rig.assert_stored(good).await;
    assert_eq!(
        (retries, rig.dead().await),
        (1, dead.iter().map(|it| it.to_string()).collect())
    );
}

#[tokio::test]
async fn a_bad_message_is_isolated_without_costing_the_others_an_attempt() {
    on_every_broker(async |rig| {
        // This one fails only at the commit, where nothing says whose fault it is.
        let late = "create function refuse() returns trigger language plpgsql as 'begin raise ''no''; end';
            create constraint trigger late after insert on t deferrable initially deferred
            for each row when (new.n = 12) execute function refuse()";
        sqlx::raw_sql(late).execute(rig.db.pool()).await.unwrap();
        rig.send(numbers(0..40)).await;
        let handler = async |tx: &Transaction, rig: Rig, n: Received<i32>| {
            rig.store(tx, *n).await?;
            fault_for(&n)
        };
        let counts = rig.drain(rig.trigger().batch(16).max_attempts(2), handler).await;
        let dead = ["5 Bad", "6 Bad", "12 handfast_coordinator::error::Error", "31 Bad"];
        assert_isolated(&rig, counts.retries, &dead).await;
    })
    .await;
}

#[tokio::test]
async fn a_handler_can_take_the_whole_batch() {
    on_every_broker(async |rig| {
        rig.send(numbers(0..40)).await;
        let handler = async |tx: &Transaction, rig: Rig, batch: Vec<Received<i32>>| {
            rig.note(batch.len() > 1);
            for n in batch {
                rig.store(tx, *n).await?;
                fault_for(&n)?;
            }
            Ok(())
        };
        let counts = rig
            .drain(rig.trigger().batch(16).max_attempts(2), handler)
            .await;
        assert_isolated(&rig, counts.retries, &["5 Bad", "6 Bad", "31 Bad"]).await;
        assert!(rig.notes().contains(&"true".into()));
    })
    .await;
}

#[tokio::test]
async fn a_run_of_bad_messages_is_not_batched_again_after_each_dead_letter() {
    on_every_broker(async |rig| {
        rig.send(numbers(0..20)).await;
        let handler = async |_: &Transaction, rig: Rig, batch: Vec<Received<i32>>| {
            rig.note(batch.len());
            Err(Fault::new("Bad", "no"))
        };
        let counts = rig.drain(rig.trigger().batch(8), handler).await;
        assert_eq!(counts.dead_lettered, 20);
        let sizes = rig.notes();
        let batches = sizes.iter().filter(|size| *size != "1");
        assert!(batches.count() <= 3, "{sizes:?}");
    })
    .await;
}

#[tokio::test]
async fn batches_that_deadlock_each_other_shrink() {
    on_every_broker(async |rig| {
        let accounts = "create table account as select n, 0 as hits from generate_series(0, 7) n";
        sqlx::raw_sql(accounts)
            .execute(rig.db.pool())
            .await
            .unwrap();
        // Two sources walk the same rows in opposite directions. No single message can deadlock.
        rig.send(numbers((0..64).map(|n| n % 8))).await;
        rig.send_to(&rig.queue("back"), numbers((0..64).map(|n| 7 - n % 8)))
            .await;
        let handler = async |tx: &Transaction, rig: Rig, n: Received<i32>| {
            rig.execute(tx, "set local deadlock_timeout = '20ms'")
                .await?;
            let hit = format!(
                "update account set hits = hits + 1 from pg_sleep(0.01) where n = {}",
                *n
            );
            rig.execute(tx, &hit)
                .await
                .inspect_err(|fault| _ = rig.note(fault))
        };
        let trigger = rig.trigger().from(&rig.mq, rig.queue("back")).batch(8);
        let counts = rig.drain(trigger, handler).await;
        assert!(rig.notes()[0].contains("deadlock"));
        assert_eq!((counts.handled, counts.dead_lettered), (128, 0));
        assert_eq!(rig.count("account where hits = 16").await, 8);
    })
    .await;
}
