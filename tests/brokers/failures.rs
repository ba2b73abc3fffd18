//! Lost connections and dead brokers, under a real coordinator where it matters.

use std::sync::Arc;
use std::time::Duration;

use handfast::participant::{CommitFailure, Enlist, Finish};
use handfast::{
    BoxError, Coordinator, Delivery, Error, ErrorKind, Message, Postgres, Source, sqlx,
};
use handfast_chaos::servers::{self, ActiveMq, Product};
use handfast_chaos::steps::{Call, Hook, Moment, Step};
use handfast_chaos::{Proxy, eventually};
use tokio::sync::Notify;

use crate::support::{Rig, assert_fails, assert_quiet, drain, name, next, rigs, texts};

/// A service on the two-phase path, with its database behind a proxy.
struct Service {
    coordinator: Coordinator,
    db: Postgres,
    proxy: Proxy,
    /// The same database, directly.
    observer: Postgres,
}

impl Service {
    /// `pause` is told when the broker's or the database's branch reaches `step`, and holds it
    /// there until it is told in turn.
    async fn start(rig: &Rig<'_>, pauses: Option<(Step, Arc<[Notify; 2]>)>) -> Self {
        let server = servers::Postgres::shared().await.unwrap();
        let (log, url) = (
            server.fresh_database().await.unwrap(),
            server.fresh_database().await.unwrap(),
        );
        let proxy = Proxy::to(&url).await.unwrap();
        let db = Postgres::open("db", &proxy.url_for(&url)).unwrap();
        sqlx::query("create table t (body text)")
            .execute(db.pool())
            .await
            .unwrap();
        let pauses = std::sync::Mutex::new(pauses);
        let hook = Hook::new(move |step| {
            let pause = pauses
                .lock()
                .unwrap()
                .take_if(|(wanted, _)| *wanted == step);
            async move {
                if let Some((_, signals)) = pause {
                    signals[0].notify_one();
                    signals[1].notified().await;
                }
            }
        });
        let builder = Coordinator::builder("tests", &log)
            .register_participant(hook.wrap(db.participant()))
            .register_participant(hook.wrap(rig.mq.participant()));
        let (coordinator, observer) = (
            builder.start().await.unwrap(),
            Postgres::open("db", &url).unwrap(),
        );
        Self {
            coordinator,
            db,
            proxy,
            observer,
        }
    }

    async fn relay(&self, rig: &Rig<'_>, delivery: &Delivery, to: &[&str]) -> Result<(), Error> {
        let tx = self.coordinator.begin()?;
        let work = async {
            let insert = sqlx::query("insert into t values ($1)").bind(delivery.body.as_text());
            insert.execute(&mut *tx.enlist(&self.db).await?).await?;
            let mq = tx.enlist(&rig.mq).await?;
            mq.acknowledge(delivery).await?;
            for &queue in to {
                mq.send(queue, delivery.message().clone()).await?;
            }
            Ok::<_, BoxError>(())
        };
        work.await.unwrap();
        tx.commit().await
    }

    async fn rows(&self) -> i64 {
        let count = sqlx::query_scalar("select count(*) from t");
        count.fetch_one(self.observer.pool()).await.unwrap()
    }
}

#[tokio::test]
async fn a_refused_send_rolls_back_the_rows_and_the_other_send() {
    for rig in rigs().await {
        let service = Service::start(&rig, None).await;
        let (input, output) = (rig.queue_of("in", &["order"]).await, name("out"));
        let mut consumer = rig.consume(&input).await;
        let result = service
            .relay(&rig, &next(&mut consumer).await, &[&output, "forbidden.q"])
            .await;
        assert!(
            matches!(result, Err(Error::RolledBack { .. })),
            "{result:?}"
        );
        assert_eq!(
            (service.rows().await, rig.waiting(&output).await.len()),
            (0, 0)
        );
        assert_eq!(texts(&drain(&mut consumer, 1).await), ["order"]);
    }
}

#[tokio::test]
async fn a_message_stays_invisible_while_its_rows_cannot_commit() {
    for rig in rigs().await {
        let signals = Arc::new([Notify::new(), Notify::new()]);
        let step = Step::new(Moment::Before, Call::Commit, "db");
        let service = Service::start(&rig, Some((step, signals.clone()))).await;
        let (input, output) = (rig.queue_of("in", &["order"]).await, name("out"));
        let delivery = next(&mut rig.consume(&input).await).await;
        let to = [&*output];
        let (result, ()) = tokio::join!(service.relay(&rig, &delivery, &to), async {
            signals[0].notified().await;
            service.proxy.refuse();
            service.proxy.reset();
            signals[1].notify_one();
        });
        result.unwrap();
        let mut consumer = rig.consume(&output).await;
        assert!(
            consumer
                .receive_batch(1, Duration::from_secs(2))
                .await
                .unwrap()
                .is_empty()
        );
        service.proxy.heal();
        next(&mut consumer).await;
        assert_eq!(service.rows().await, 1);
    }
}

#[tokio::test]
async fn a_broker_killed_before_the_prepare_after_it_or_in_the_commit_leaves_one_effect() {
    for &product in Product::covered() {
        let server = ActiveMq::start(product).await.unwrap();
        let direct = Rig::new(&server);
        let trials = [
            (Moment::Before, Call::Prepare),
            (Moment::After, Call::Prepare),
            (Moment::Before, Call::Commit),
        ];
        // One crash serves them all.
        let (paused, restarted) = (tokio::sync::Barrier::new(4), tokio::sync::Barrier::new(4));
        let trials = trials.map(async |(moment, call)| {
            let (rig, proxy) = direct.proxied("").await;
            let signals = Arc::new([Notify::new(), Notify::new()]);
            let service =
                Service::start(&rig, Some((Step::new(moment, call, "mq"), signals.clone()))).await;
            let (input, output) = (rig.queue_of("in", &["order"]).await, name("out"));
            let mut consumer = rig.consume(&input).await;
            let (delivery, to) = (next(&mut consumer).await, [&*output]);
            let (result, ()) = tokio::join!(service.relay(&rig, &delivery, &to), async {
                signals[0].notified().await;
                if call == Call::Commit {
                    // The broker gets the commit, and dies before the client hears of it.
                    let lost = proxy.lose_reply("mq");
                    signals[1].notify_one();
                    lost.fired().await;
                }
                paused.wait().await;
                restarted.wait().await;
                signals[1].notify_one();
            });
            assert_eq!(
                result.is_ok(),
                (moment, call) != (Moment::Before, Call::Prepare),
                "{result:?}"
            );
            if result.is_err() {
                assert!(!delivery.is_held());
                let again = next(&mut consumer).await;
                service.relay(&rig, &again, &to).await.unwrap();
            }
            assert_eq!(
                texts(&drain(&mut rig.consume(&output).await, 1).await),
                ["order"]
            );
            assert_quiet(&mut consumer).await;
            assert_eq!(service.rows().await, 1);
        });
        tokio::join!(futures_util::future::join_all(trials), async {
            paused.wait().await;
            server.restart().await.unwrap();
            restarted.wait().await;
        });
    }
}

#[tokio::test]
async fn rolling_back_an_unknown_xid_leaves_a_prepared_branch_alone() {
    for rig in rigs().await {
        let queue = name("live");
        let (live, unknown) = (
            rig.branch(&[], &[(&queue, "m")]).await,
            rig.branch(&[], &[]).await,
        );
        live.prepare().await.unwrap();
        let answer = rig
            .mq
            .participant()
            .rollback(&unknown.context.xid, None)
            .await;
        assert_eq!(answer.unwrap(), Finish::UnknownXid);
        assert_eq!(live.branch.commit().await.unwrap(), Finish::Done);
        assert_eq!(rig.waiting(&queue).await, ["m"]);
    }
}

#[tokio::test]
async fn a_delivery_from_a_lost_connection_cannot_be_acknowledged() {
    for direct in rigs().await {
        let (rig, proxy) = direct.proxied("").await;
        let (input, output) = (direct.queue_of("in", &["order"]).await, name("out"));
        let mut consumer = rig.consume(&input).await;
        let stale = next(&mut consumer).await;
        proxy.reset();
        eventually("the loss to be noticed", async || !stale.is_held()).await;
        let fresh = next(&mut consumer).await;
        assert!(fresh.is_redelivered());
        let test = rig.branch(&[&stale], &[(&output, "stale")]).await;
        assert_fails(test.prepare().await, ErrorKind::Unavailable, "");
        rig.branch(&[&fresh], &[(&output, "fresh")])
            .await
            .commit()
            .await
            .unwrap();
        assert_eq!(direct.waiting(&output).await, ["fresh"]);
    }
}

#[tokio::test]
async fn a_branch_that_another_process_rolled_back_gives_its_message_up() {
    for rig in rigs().await {
        let mut consumer = rig.consume(&rig.queue_of("in", &["order"]).await).await;
        let delivery = next(&mut consumer).await;
        let test = rig.branch(&[&delivery], &[]).await;
        test.prepare().await.unwrap();
        let stranger = rig.with("").mq.participant();
        assert_eq!(
            stranger.rollback(&test.context.xid, None).await.unwrap(),
            Finish::Done
        );
        assert_eq!(test.branch.rollback().await.unwrap(), Finish::UnknownXid);
        assert!(!delivery.is_held());
        assert_eq!(texts(&drain(&mut consumer, 1).await), ["order"]);
    }
}

#[tokio::test]
async fn a_lost_reply_to_a_one_phase_commit_is_unknown() {
    for direct in rigs().await {
        let ((rig, proxy), queue) = (direct.proxied("").await, name("out"));
        let test = rig.branch(&[], &[(&queue, "the-last-send")]).await;
        let held = proxy.hold("the-last-send");
        let (result, ()) = tokio::join!(test.branch.commit_one_phase(), async {
            held.fired().await;
            // Every command names its connection, and the commit is the next.
            let lost = proxy.lose_reply("ID:handfast");
            held.release();
            lost.fired().await;
        });
        assert!(
            matches!(result, Err(CommitFailure::Unknown(_))),
            "{result:?}"
        );
        drain(&mut direct.consume(&queue).await, 1).await;
    }
}

#[tokio::test]
async fn sends_that_arrive_after_their_rollback_are_never_delivered() {
    for direct in rigs().await {
        let (rig, proxy) = direct.proxied("").await;
        let (left, right) = (
            direct.queue_of("left", &["l"]).await,
            direct.queue_of("right", &["r"]).await,
        );
        let (l, r) = (
            next(&mut rig.consume(&left).await).await,
            next(&mut rig.consume(&right).await).await,
        );
        // With two consumers, the branch is open on the broker before its last write.
        let (output, held) = (name("out"), proxy.hold("straggler"));
        let test = rig.branch(&[&l, &r], &[(&output, "straggler")]).await;
        let (vote, ()) = tokio::join!(test.prepare(), async {
            held.fired().await;
            proxy.reset();
        });
        assert!(vote.is_err() && test.branch.rollback().await.is_err());
        let (participant, xid) = (rig.mq.participant(), &test.context.xid);
        let stranger = direct.mq.participant();
        assert_eq!(
            stranger.rollback(xid, None).await.unwrap(),
            Finish::UnknownXid
        );
        let mut consumer = direct.consume(&output).await;
        assert_quiet(&mut consumer).await;
        held.release();
        held.answered().await;

        for (queue, text) in [(left, "l"), (right, "r")] {
            // As recovery's sweeps would.
            eventually("the message to come back", async || {
                participant.rollback(xid, None).await.unwrap();
                direct.waiting(&queue).await == [text] && !direct.is_prepared(xid).await
            })
            .await;
        }
        assert_quiet(&mut consumer).await;
    }
}

#[tokio::test]
async fn a_branch_cut_off_before_its_prepare_does_not_hide_its_messages() {
    for direct in rigs().await {
        let (rig, proxy) = direct.proxied("").await;
        let (left, right) = (
            direct.queue_of("left", &["l"]).await,
            direct.queue_of("right", &["r"]).await,
        );
        let (l, r) = (
            next(&mut rig.consume(&left).await).await,
            next(&mut rig.consume(&right).await).await,
        );
        let lost = proxy.lose_reply(&right);
        let test = rig.branch(&[&l, &r], &[(&name("out"), "m")]).await;
        assert!(test.prepare().await.is_err() && lost.has_fired());
        drop((test, l, r));
        let message: Message = drain(&mut direct.consume(&right).await, 1).await.remove(0);
        assert_eq!(message.body.as_text(), Some("r"));
    }
}

#[tokio::test]
async fn a_subscriptions_message_is_hidden_while_in_doubt_and_across_a_restart() {
    for &product in Product::covered() {
        let server = ActiveMq::start(product).await.unwrap();
        for restarts in [false, true] {
            let mut in_doubt = Vec::new();
            for commits in [false, true] {
                let (rig, source) = (Rig::new(&server), Source::subscription(name("topic"), "s"));
                let mut consumer = rig.mq.consume(&source).await.unwrap();
                rig.send(source.destination(), ["old", "next"].map(Message::text))
                    .await
                    .unwrap();
                let test = rig.branch(&[&next(&mut consumer).await], &[]).await;
                let guard = test.guard(&rig.mq).await.unwrap();
                guard
                    .send(source.destination(), Message::text("new"))
                    .await
                    .unwrap();
                test.prepare().await.unwrap();
                in_doubt.push((source, test.context.xid.clone(), commits));
            }
            if restarts {
                server.restart().await.unwrap();
            }
            for (source, xid, commits) in in_doubt {
                println!("restarts: {restarts}, commits: {commits}");
                let rig = Rig::new(&server);
                let (mut consumer, participant) =
                    (rig.mq.consume(source).await.unwrap(), rig.mq.participant());
                assert_eq!(texts(&drain(&mut consumer, 1).await), ["next"]);
                let (finish, expected) = match commits {
                    true => (participant.commit(&xid, None).await, "new"),
                    false => (participant.rollback(&xid, None).await, "old"),
                };
                assert_eq!(finish.unwrap(), Finish::Done);
                assert_eq!(texts(&drain(&mut consumer, 1).await), [expected]);
            }
        }
    }
}
