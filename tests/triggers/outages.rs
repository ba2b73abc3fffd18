//! Outages, and what only looks like one.

use handfast::{Fault, Postgres, Received, Status, Suspension, Transaction};
use handfast_chaos::servers::{ActiveMq, Product};
use handfast_chaos::{Proxy, eventually};

use crate::rig::{
    HOUR, Rig, Site, await_suspension, database, number, numbers, on_every_broker, store,
};

#[tokio::test]
async fn an_outage_of_the_database_the_broker_or_the_log_suspends_and_uses_no_attempt() {
    on_every_broker(async |rig| {
        let log = database().await;
        let mut proxies = Vec::new();
        let mut behind = async |url: &str| {
            proxies.push(Proxy::to(url).await.unwrap());
            proxies.last().unwrap().url_for(url)
        };
        let site = Site {
            db: behind(&rig.site.db).await,
            mq: behind(&rig.site.mq).await,
            log: behind(&log).await,
            name: rig.site.name.clone(),
        };
        let service = site.start().await;
        // The first of each three waits in its handler until the outage has begun.
        let handler = async |tx: &Transaction, rig: Rig, n: Received<i32>| {
            rig.store(tx, *n).await?;
            rig.note(format!("in {}", *n));
            rig.await_note(&format!("down {}", *n / 3)).await;
            Ok(())
        };
        let running = service
            .start(service.trigger().max_attempts(1), handler)
            .await;
        for (round, proxy) in (0..).zip(&proxies) {
            rig.send(numbers(3 * round..3 * round + 3)).await;
            service.await_note(&format!("in {}", 3 * round)).await;
            proxy.refuse();
            proxy.reset();
            service.note(format!("down {round}"));
            await_suspension(&running, "outage").await;
            proxy.heal();
            let is_done = async || rig.waiting("out").await.len() == 3 * round as usize + 3;
            eventually("the round's sends", is_done).await;
        }
        assert_eq!(running.status(), Status::Running);
        assert_eq!(running.shutdown(HOUR).await.unwrap().retries, 0);
        assert_eq!(rig.rows().await, Vec::from_iter(0..9));
        rig.assert_stored(0..9).await;
        assert_eq!(rig.dead().await, [""; 0]);
        service.stop().await;
    })
    .await;
}

#[tokio::test]
async fn a_broker_that_is_down_at_the_start_and_crashes_later_is_waited_for() {
    for &product in Product::covered() {
        let broker = ActiveMq::start(product).await.unwrap();
        let rig = Site::new(broker.url()).await.start().await;
        rig.send(numbers(0..30)).await;
        let proxy = Proxy::to(&broker.url()).await.unwrap();
        proxy.refuse();
        let mq = proxy.url_for(&broker.url());
        let service = Site {
            mq,
            ..rig.site.clone()
        }
        .start()
        .await;
        let handler = async |tx: &Transaction, rig: Rig, n: Received<i32>| {
            if *n == 10 && rig.note("holding") == 1 {
                rig.await_note("restarted").await;
            }
            rig.store(tx, *n).await
        };
        let trigger = service.trigger().max_attempts(1).until_empty();
        let running = service.start(trigger, handler).await;
        await_suspension(&running, "outage").await;
        proxy.heal();
        service.await_note("holding").await;
        broker.restart().await.unwrap();
        service.note("restarted");
        running.wait().await.unwrap();
        assert_eq!(rig.rows().await, Vec::from_iter(0..30));
        rig.assert_stored(0..30).await;
    }
}

#[tokio::test]
async fn a_statement_that_always_kills_its_connection_is_no_outage() {
    on_every_broker(async |rig| {
        rig.send(numbers(0..3)).await;
        let handler = async |tx: &Transaction, rig: Rig, n: Received<i32>| {
            if *n == 1 {
                rig.execute(tx, "select pg_terminate_backend(pg_backend_pid())")
                    .await?;
            }
            rig.store(tx, *n).await
        };
        rig.drain(rig.trigger().batch(3).max_attempts(2), handler)
            .await;
        rig.assert_stored([0, 2]).await;
        assert_eq!(rig.waiting("in.dead").await, [1]);
    })
    .await;
}

#[tokio::test]
async fn a_database_that_turns_read_only_is_an_outage() {
    on_every_broker(async |rig| {
        rig.send([number(1)]).await;
        let handler = async |tx: &Transaction, rig: Rig, n: Received<i32>| {
            if rig.note("tried") <= 5 {
                rig.execute(tx, "set transaction read only").await?;
            }
            rig.store(tx, *n).await
        };
        rig.drain(rig.trigger().max_attempts(1), handler).await;
        rig.assert_stored([1]).await;
    })
    .await;
}

#[tokio::test]
async fn a_mistake_in_the_set_up_stops_the_trigger_and_leaves_the_queue_as_it_was() {
    on_every_broker(async |rig| {
        rig.send(numbers(0..3)).await;
        let handler = async |tx: &Transaction, rig: Rig, _: Received| {
            tx.enlist(&Postgres::open("stranger", &rig.site.db)?)
                .await?;
            Ok(())
        };
        let stopped = async {
            rig.trigger()
                .start(&rig.coordinator, handler)
                .await?
                .wait()
                .await
        };
        let error = stopped.await.unwrap_err().to_string();
        assert!(error.contains("stranger is not registered"), "{error}");
        let listed = Suspension::list(&rig.coordinator.admin()).await.unwrap();
        assert!(listed[0].reason.contains("stranger"), "{listed:?}");

        let check = async |tx: &Transaction, rig: Rig, n: Received<i32>| -> Result<(), Fault> {
            assert!(!n.is_redelivered() || !rig.can_prepare());
            store(tx, rig, n).await
        };
        rig.drain(rig.trigger(), check).await;
        assert_eq!(rig.rows().await, [0, 1, 2]);
        assert_eq!(
            Suspension::list(&rig.coordinator.admin()).await.unwrap(),
            []
        );
    })
    .await;
}

#[tokio::test]
async fn a_commit_whose_reply_is_lost_is_not_run_again() {
    on_every_broker(async |rig| {
        let proxy = Proxy::to(&rig.site.db).await.unwrap();
        let db = proxy.url_for(&rig.site.db);
        let service = Site {
            db,
            ..rig.site.clone()
        }
        .start()
        .await;
        rig.send(numbers(0..3)).await;
        let commit = if rig.can_prepare() {
            "record_commit("
        } else {
            "commit;begin"
        };
        let lost = proxy.lose_reply(commit);
        service.drain(service.trigger(), store).await;
        assert!(lost.has_fired());
        rig.assert_stored(0..3).await;
        service.stop().await;
    })
    .await;
}
