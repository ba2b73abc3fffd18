//! Which commit path is taken, and what it costs.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use handfast::{Broker, Coordinator, ErrorKind, Message, Options, Outcome, Postgres, sqlx};
use handfast_chaos::eventually;
use handfast_chaos::servers::{self, PgBouncer};

use crate::support::*;

#[tokio::test]
async fn each_path_commits_and_rolls_back_whole() {
    for (path, prepared_branches) in [
        (Path::OnePhase, 0),
        (Path::LastResource, 1),
        (Path::TwoPhase, 2),
    ] {
        let urls = Urls::new(path).await;
        let rig = urls.start().await;
        let tx = rig.written(1).await;
        let id = tx.id();
        assert_eq!(rig.coordinator.outcome(id).await.unwrap(), Outcome::Pending);
        tx.commit().await.unwrap();
        assert_eq!(
            (
                urls.rows().await,
                urls.messages().await,
                urls.prepared().await
            ),
            (1, 1, 0)
        );
        let logged =
            "select coalesce(sum(jsonb_array_length(branches)), 0) from handfast.decisions";
        assert_eq!(
            number(&urls.log, logged).await,
            prepared_branches,
            "{path:?}"
        );
        let expected = if path == Path::OnePhase {
            Outcome::NoRecord
        } else {
            Outcome::Committed
        };
        assert_eq!(rig.coordinator.outcome(id).await.unwrap(), expected);

        rig.written(2).await.rollback().await;
        drop(rig.written(3).await);
        // These wait for the locks of the two before.
        rig.place(2).await.unwrap();
        rig.place(3).await.unwrap();
        urls.assert_settles_at(3).await;
    }
}

#[tokio::test]
async fn any_number_of_resources_commit_together() {
    let urls = Urls::new(Path::LastResource).await;
    let brokers: Vec<_> = (0..7)
        .map(|n| Broker::open(&format!("mq{n}"), &urls.mq).unwrap())
        .collect();
    let rig = urls
        .start_with(4, |builder| {
            brokers
                .iter()
                .fold(builder, |builder, mq| builder.register(mq))
        })
        .await;
    let tx = rig.written(1).await;
    for mq in &brokers {
        tx.enlist(mq)
            .await
            .unwrap()
            .send("out", Message::text("x"))
            .await
            .unwrap();
    }
    tx.commit().await.unwrap();
    assert_eq!(
        (
            urls.rows().await,
            urls.messages().await,
            urls.prepared().await
        ),
        (1, 8, 0)
    );
}

#[tokio::test]
async fn queues_in_the_logs_database_wait_for_rows_elsewhere() {
    let mut urls = Urls::new(Path::TwoPhase).await;
    urls.log = urls.mq.clone();
    urls.start().await.place(1).await.unwrap();
    assert_eq!(
        number(
            &urls.log,
            "select jsonb_array_length(branches)::bigint from handfast.decisions"
        )
        .await,
        2
    );
}

#[tokio::test]
async fn a_clone_of_the_logs_database_is_not_taken_for_it() {
    let mut urls = Urls::new(Path::LastResource).await;
    let (server, name) = urls.log.rsplit_once('/').unwrap();
    urls.start().await.die().await;
    let admin = format!("{server}/postgres");
    execute(
        &admin,
        &format!("select pg_terminate_backend(pid) from pg_stat_activity where datname = '{name}'"),
    )
    .await;
    execute(
        &admin,
        &format!("create database {name}_clone template {name}"),
    )
    .await;
    urls.db = format!("{server}/{name}_clone");
    urls.start().await.place(1).await.unwrap();
    assert_eq!(urls.decisions().await, 1);
    assert_eq!(
        number(&urls.db, "select count(*) from handfast.decisions").await,
        0
    );
}

#[tokio::test]
async fn a_reader_is_not_prepared_and_keeps_its_locks_until_the_decision() {
    let urls = Urls::new(Path::TwoPhase).await;
    let (proxied, [log, _db, _mq]) = urls.proxied().await;
    let rig = proxied.start().await;
    let tx = rig.coordinator.begin().unwrap();
    sqlx::query("select pg_advisory_xact_lock(7)")
        .execute(&mut *tx.enlist(&rig.db).await.unwrap())
        .await
        .unwrap();
    rig.announce(&tx, 1).await.unwrap();
    let held = log.hold("record_commits");
    let commit = tokio::spawn(tx.commit());
    held.fired().await;
    let can_lock = "select pg_try_advisory_xact_lock(7)::int::bigint";
    assert_eq!(
        (urls.prepared().await, number(&urls.db, can_lock).await),
        (1, 0)
    );
    held.release();
    commit.await.unwrap().unwrap();
    assert_eq!(
        (urls.messages().await, number(&urls.db, can_lock).await),
        (1, 1)
    );
}

#[tokio::test]
async fn without_prepared_transactions_only_what_needs_them_fails() {
    let server = servers::Postgres::builder()
        .set("max_prepared_transactions", 0)
        .set("fsync", "off")
        .start()
        .await
        .unwrap();
    let urls = Urls::on(&server, Path::OnePhase).await;
    urls.start().await.place(1).await.unwrap();

    let mut urls = Urls::on(&server, Path::LastResource).await;
    let rig = urls.start().await;
    let error = assert_rolled_back(
        rig.place(1).await,
        "ALTER SYSTEM SET max_prepared_transactions = 100",
    );
    assert_eq!(error.kind(), ErrorKind::Setup);
    let read_and_send = rig.coordinator.run(async |tx| {
        sqlx::query("select * from t")
            .execute(&mut *tx.enlist(&rig.db).await?)
            .await?;
        rig.announce(tx, 1).await
    });
    read_and_send.await.unwrap();
    assert_eq!((urls.rows().await, urls.messages().await), (0, 1));

    // The last resource itself needs no prepare.
    urls.mq = database().await;
    urls.start().await.place(1).await.unwrap();
    urls.assert_settles_at(1).await;
}

#[tokio::test]
async fn a_role_that_cannot_write_the_log_prepares_and_a_set_role_does_not_strand_the_branch() {
    let mut urls = Urls::new(Path::LastResource).await;
    let role = format!("app{}", rand::random::<u32>());
    execute(&urls.db, &format!("create role {role}_writer; grant all on t to {role}_writer; create role {role} login noinherit in role {role}_writer")).await;
    urls.db = format!("postgres://{role}@{}", urls.db.split_once('@').unwrap().1);
    let rig = urls.start().await;
    let tx = rig.coordinator.begin().unwrap();
    let set_role = sqlx::raw_sql(sqlx::AssertSqlSafe(format!("set local role {role}_writer")));
    set_role
        .execute(&mut *tx.enlist(&rig.db).await.unwrap())
        .await
        .unwrap();
    rig.write(&tx, 1).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(
        number(
            &urls.log,
            "select jsonb_array_length(branches)::bigint from handfast.decisions"
        )
        .await,
        2
    );
    urls.db = urls.log.clone();
    assert_eq!(
        (
            urls.rows().await,
            urls.messages().await,
            urls.prepared().await
        ),
        (1, 1, 0)
    );
}

#[tokio::test]
async fn a_busy_lane_gives_up_the_last_connection_to_whoever_waits_for_it() {
    let urls = Urls::new(Path::OnePhase).await;
    let rig = urls.start_with(1, |builder| builder).await;
    let lane = rig.coordinator.lane(Options::default());
    let step = async |n| {
        let tx = lane.begin().unwrap();
        rig.write(&tx, n).await.unwrap();
        lane.expect_more();
        tx.commit().await.unwrap();
    };
    step(1).await;
    tokio::select! {
        placed = rig.place(0) => placed.unwrap(),
        () = async { for n in 2..i32::MAX { step(n).await } } => unreachable!(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn thousands_of_commits_on_a_pool_of_two_leak_nothing_and_the_log_shrinks_back() {
    for path in PATHS {
        let urls = Urls::new(path).await;
        let rig = Arc::new(
            urls.start_with(2, |builder| builder.retention(Duration::ZERO))
                .await,
        );
        let workers = (0..8).map(|worker| {
            let rig = rig.clone();
            tokio::spawn(async move {
                let lane = rig.coordinator.lane(Options::default());
                for n in worker * 250..(worker + 1) * 250 {
                    if worker % 2 == 0 {
                        rig.place(n).await.unwrap();
                    } else {
                        let tx = lane.begin().unwrap();
                        rig.write(&tx, n).await.unwrap();
                        lane.expect_more();
                        tx.commit().await.unwrap();
                    }
                }
                lane.rest().await;
            })
        });
        join_all(workers).await.into_iter().for_each(Result::unwrap);
        urls.assert_settles_at(2000).await;
        eventually("the log to shrink", async || urls.decisions().await == 0).await;
        let pool = rig.db.pool();
        eventually("the pool to be idle", async || {
            pool.num_idle() == pool.size() as usize
        })
        .await;
        insert(&mut pool.acquire().await.unwrap(), -1)
            .await
            .unwrap();
        assert_eq!(urls.rows().await, 2001);
    }
}

#[tokio::test]
async fn a_lane_decides_nothing_while_its_previous_messages_are_uncommitted() {
    let urls = Urls::new(Path::LastResource).await;
    let (proxied, [_log, _db, mq]) = urls.proxied().await;
    let rig = proxied.start().await;
    let lane = rig.coordinator.lane(Options::default());
    let held = mq.hold("commit prepared");
    let first = lane.begin().unwrap();
    rig.write(&first, 1).await.unwrap();
    first.commit().await.unwrap();
    held.fired().await;

    let second = lane.begin().unwrap();
    rig.write(&second, 2).await.unwrap();
    let second = tokio::spawn(second.commit());
    eventually("the second to prepare", async || urls.prepared().await == 2).await;
    assert_eq!((urls.rows().await, urls.messages().await), (1, 0));
    held.release();
    second.await.unwrap().unwrap();
    lane.rest().await;
    assert_eq!((urls.rows().await, urls.messages().await), (2, 2));
}

#[tokio::test]
async fn every_path_and_recovery_work_through_pgbouncer() {
    let bouncer = PgBouncer::start(servers::Postgres::shared().await.unwrap())
        .await
        .unwrap();
    for path in PATHS {
        let urls = Urls::new(path).await;
        let pooled = |url| format!("{}?statement-cache-capacity=0", bouncer.url_for(url));
        let bounced = Urls {
            path,
            log: bouncer.url_for(&urls.log),
            db: pooled(&urls.db),
            mq: pooled(&urls.mq),
        };
        let (rig, other) = tokio::join!(
            bounced.start_with(4, |builder| builder.retention(Duration::ZERO)),
            bounced.start()
        );
        join_all((0..20).map(|n| rig.place(n)))
            .await
            .into_iter()
            .for_each(Result::unwrap);
        assert_rolled_back(rig.place(0).await, "duplicate key");
        urls.assert_settles_at(20).await;
        eventually("the log to shrink", async || urls.decisions().await == 0).await;
        assert!(other.coordinator.recover().await.unwrap().is_clean());
        // No setting has leaked into the server connections that other clients get.
        for n in 100..110 {
            execute(
                &bouncer.url_for(&urls.db),
                &format!("insert into t values ({n})"),
            )
            .await;
        }
    }
}

#[tokio::test]
async fn the_applications_own_pool_and_schemas_are_used() {
    let urls = Urls::new(Path::LastResource).await;
    let pool = sqlx::PgPool::connect(&urls.db).await.unwrap();
    let db = Postgres::from_pool("db", pool);
    let mq = Broker::from(
        &Postgres::open("mq", &urls.mq)
            .unwrap()
            .with_schema("Mail")
            .unwrap(),
    );
    let builder = Coordinator::builder("tests", &urls.log)
        .schema("ledger")
        .register(&db)
        .register(&mq);
    let rig = Rig {
        coordinator: builder.start().await.unwrap(),
        db,
        mq,
    };
    rig.place(1).await.unwrap();
    assert_eq!(
        number(&urls.log, "select count(*) from ledger.decisions").await,
        1
    );
    assert_eq!(
        number(&urls.mq, "select count(*) from mail.messages").await,
        1
    );
    assert_eq!(
        number(
            &urls.db,
            "select count(*) from pg_namespace where nspname = 'handfast'"
        )
        .await,
        0
    );
}
