//! What user code can do on a Postgres branch, and what it cannot get away with.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::join_all;
use handfast::sqlx::{self, AssertSqlSafe, Connection, Executor};
use handfast::{Error, ErrorKind, Isolation, Options};
use handfast_chaos::eventually;

use crate::support::*;

#[tokio::test]
async fn a_swallowed_error_votes_no_and_the_message_is_not_consumed() {
    for path in PATHS {
        let urls = Urls::new(path).await;
        let rig = urls.start().await;
        rig.place(1).await.unwrap();
        let mut consumer = rig.mq.consume("out").await.unwrap();
        let delivery = consumer.receive().await.unwrap();
        let result = rig.coordinator.run(async |tx| {
            tx.enlist(&rig.mq).await?.acknowledge(&delivery).await?;
            let mut db = tx.enlist(&rig.db).await?;
            insert(&mut db, 2).await?;
            assert!(insert(&mut db, 1).await.is_err());
            Ok(())
        });
        let error = assert_rolled_back(result.await, "its error was ignored");
        assert_eq!(error.kind(), ErrorKind::Permanent);
        urls.assert_settles_at(1).await;
        assert_eq!(
            number(
                &urls.log,
                "select count(*) from handfast.decisions where not is_commit"
            )
            .await,
            0
        );
    }
}

#[tokio::test]
async fn savepoints_work_and_do_not_take_messages_back() {
    for path in PATHS {
        let urls = Urls::new(path).await;
        let rig = urls.start().await;
        let result = rig.coordinator.run(async |tx| {
            let mut db = tx.enlist(&rig.db).await?;
            let mut kept = db.begin().await?;
            insert(&mut kept, 1).await?;
            kept.commit().await?;
            assert_eq!(urls.rows().await, 0);
            let mut undone = db.begin().await?;
            insert(&mut undone, 2).await?;
            rig.announce(tx, 1).await?;
            assert!(insert(&mut undone, 1).await.is_err());
            Ok(())
        });
        result.await.unwrap();
        urls.assert_settles_at(1).await;
    }
}

#[tokio::test]
async fn after_user_code_ends_the_branch_nothing_autocommits() {
    for path in PATHS {
        let urls = Urls::new(path).await;
        let rig = urls.start_with(1, |builder| builder).await;
        for ending in [
            "commit",
            "rollback",
            "commit; begin",
            "commit and chain",
            "begin_with",
        ] {
            let tx = rig.coordinator.begin().unwrap();
            let mut db = tx.enlist(&rig.db).await.unwrap();
            match ending {
                "begin_with" => assert!(db.begin_with("begin").await.is_err()),
                sql => drop(db.execute(sql).await.unwrap()),
            }
            // A chained transaction inherits read-write, but nobody will commit it.
            assert_eq!(
                insert(&mut db, 1).await.is_ok(),
                ending == "commit and chain",
                "{ending}"
            );
            drop(db);
            rig.announce(&tx, 1).await.unwrap();
            assert_rolled_back(tx.commit().await, "");
            urls.assert_settles_at(0).await;
        }
        insert(&mut rig.db.pool().acquire().await.unwrap(), 1)
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn notify_and_temporary_tables_are_refused_for_good_where_a_prepare_is_needed() {
    let urls = Urls::new(Path::TwoPhase).await;
    let rig = urls.start().await;
    for (sql, named) in [
        ("notify jobs", "NOTIFY"),
        ("create temporary table x (n int)", "temporary"),
    ] {
        let result = rig.coordinator.run(async |tx| {
            rig.write(tx, 1).await?;
            tx.enlist(&rig.db).await?.execute(sql).await?;
            Ok(())
        });
        assert_eq!(
            assert_rolled_back(result.await, named).kind(),
            ErrorKind::Permanent
        );
    }
    urls.assert_settles_at(0).await;
}

#[tokio::test]
async fn a_deferred_constraint_rolls_every_branch_back() {
    for path in PATHS {
        let urls = Urls::new(path).await;
        execute(
            &urls.db,
            "alter table t add column one int default 1 unique deferrable initially deferred",
        )
        .await;
        let rig = urls.start().await;
        rig.place(1).await.unwrap();
        assert_eq!(
            assert_rolled_back(rig.place(2).await, "duplicate key").kind(),
            ErrorKind::Permanent
        );
        urls.assert_settles_at(1).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn serialization_failures_are_retried() {
    for path in PATHS {
        let urls = Urls::new(path).await;
        let rig = Arc::new(urls.start().await);
        let workers = (0..4).map(|_| {
            let rig = rig.clone();
            tokio::spawn(async move {
                let options = Options::default()
                    .isolation(Isolation::Serializable)
                    .max_attempts(1000);
                for _ in 0..5 {
                    let next = rig.coordinator.run_with(&options, async |tx| {
                        let count = sqlx::query_scalar("select count(*)::int from t");
                        let n = count.fetch_one(&mut *tx.enlist(&rig.db).await?).await?;
                        rig.write(tx, n).await
                    });
                    next.await.unwrap();
                }
            })
        });
        join_all(workers).await.into_iter().for_each(Result::unwrap);
        urls.assert_settles_at(20).await;
    }
}

#[tokio::test]
async fn the_isolation_level_comes_from_the_options_or_from_sql() {
    let rig = Urls::new(Path::LastResource).await.start().await;
    let lane = rig
        .coordinator
        .lane(Options::default().isolation(Isolation::RepeatableRead));
    for (n, (first, expected)) in [
        ("", "repeatable read"),
        ("", "repeatable read"),
        (
            "set transaction isolation level serializable",
            "serializable",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let tx = lane.begin().unwrap();
        let mut db = tx.enlist(&rig.db).await.unwrap();
        db.execute(first).await.unwrap();
        let level: String = sqlx::query_scalar("show transaction_isolation")
            .fetch_one(&mut *db)
            .await
            .unwrap();
        assert_eq!(level, expected);
        drop(db);
        rig.write(&tx, n as i32).await.unwrap();
        lane.expect_more();
        tx.commit().await.unwrap();
    }
}

#[tokio::test]
async fn a_second_guard_is_an_error_and_not_a_deadlock() {
    let rig = Urls::new(Path::OnePhase).await.start().await;
    let tx = rig.coordinator.begin().unwrap();
    let first = tx.enlist(&rig.db).await.unwrap();
    assert!(
        tx.enlist(&rig.db)
            .await
            .unwrap_err()
            .to_string()
            .contains("drop the first guard")
    );
    drop(first);
    rig.write(&tx, 1).await.unwrap();
    tx.commit().await.unwrap();
}

#[tokio::test]
async fn a_write_after_the_timeout_fails_and_the_locks_are_freed() {
    let urls = Urls::new(Path::LastResource).await;
    let rig = urls.start().await;
    rig.place(0).await.unwrap();
    for holds_guard in [true, false] {
        let tx = rig
            .coordinator
            .begin_with(&Options::default().timeout(Duration::from_secs(2)))
            .unwrap();
        rig.write(&tx, 1).await.unwrap();
        if holds_guard {
            // Busy enough that no timeout on the server ever fires.
            let connection = &mut *tx.enlist(&rig.db).await.unwrap();
            let busy = async { while connection.execute("select pg_sleep(0.05)").await.is_ok() {} };
            tokio::time::timeout(handfast_chaos::PATIENCE, busy)
                .await
                .unwrap();
            assert!(insert(connection, 2).await.is_err());
        }
        execute(&urls.db, "begin; insert into t values (1); rollback").await;
        assert!(matches!(tx.enlist(&rig.db).await, Err(Error::TimedOut(_))));
        assert!(tx.is_rollback_only());
        assert_rolled_back(tx.commit().await, "timed out");
    }
    urls.assert_settles_at(1).await;
}

#[tokio::test]
async fn dropping_a_transaction_stops_its_query_that_waits_for_a_lock() {
    let urls = Urls::new(Path::OnePhase).await;
    let rig = Arc::new(
        urls.start_with(2, |builder| builder.timeout(Duration::from_secs(3600)))
            .await,
    );
    let blocker = rig.written(1).await;
    let blocked = tokio::spawn({
        let rig = rig.clone();
        async move { rig.place(1).await }
    });
    let waiting = "select count(*) from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'";
    eventually("the query to wait", async || {
        number(&urls.db, waiting).await == 1
    })
    .await;
    blocked.abort();
    eventually("the query to stop", async || {
        number(&urls.db, waiting).await == 0
    })
    .await;
    blocker.commit().await.unwrap();
}

#[tokio::test]
async fn dropping_the_future_at_any_await_leaves_a_clean_session() {
    for path in PATHS {
        let urls = Urls::new(path).await;
        let rig = urls.start_with(1, |builder| builder).await;
        rig.place(0).await.unwrap();
        let mut completed = 0;
        for polls in 1.. {
            {
                let (mut work, mut left) = (pin!(rig.place(polls)), polls);
                let is_done = poll_fn(|context| match work.as_mut().poll(context) {
                    Poll::Ready(result) => Poll::Ready(result.map(|()| true).unwrap()),
                    Poll::Pending if left == 1 => Poll::Ready(false),
                    Poll::Pending => {
                        left -= 1;
                        Poll::Pending
                    }
                });
                completed += i32::from(is_done.await);
            }
            let mut next = rig.db.pool().acquire().await.unwrap();
            let session = "select now() = statement_timestamp() and current_setting('transaction_read_only') = 'off'
                               and current_setting('statement_timeout') = '0'";
            let row = next
                .fetch_one(sqlx::raw_sql(AssertSqlSafe(session)))
                .await
                .unwrap();
            assert!(
                sqlx::Row::get::<bool, _>(&row, 0),
                "{path:?}, dropped at poll {polls}"
            );
            if completed == 3 {
                assert!(polls > 4);
                break;
            }
        }
        assert!(
            rig.coordinator
                .shutdown(Duration::from_secs(60))
                .await
                .is_empty()
        );
        urls.assert_settles_at(urls.rows().await).await;
    }
}
