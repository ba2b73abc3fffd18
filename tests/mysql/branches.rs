//! What user code can do on a branch, and what that leaves behind.

use std::time::Duration;

use handfast::{Error, ErrorKind, Isolation, MySql, Options};
use handfast_chaos::eventually;
use sqlx::{Connection, Executor};

use crate::{Fixture, execute, fresh_database};

#[tokio::test]
async fn every_ending_leaves_the_same_clean_session() {
    let f = Fixture::new().await;
    let session = f.session().await;

    let alone = f
        .coordinator
        .run(async |tx| f.sql(tx, "insert into t (id) values (1)").await);
    alone.await.unwrap();
    f.begin_both("insert into t (id) values (2)")
        .await
        .commit()
        .await
        .unwrap();
    f.begin_both("insert into t (id) values (3)")
        .await
        .rollback()
        .await;
    f.begin_both("select * from t")
        .await
        .commit()
        .await
        .unwrap();

    assert_eq!((f.ids().await, f.other_rows().await), (vec![1, 2], 2));
    assert_eq!(f.session().await, session);
    assert!(!f.db.pool().acquire().await.unwrap().is_in_transaction());
    assert!(f.coordinator.recover().await.unwrap().is_clean());
}

#[tokio::test]
async fn begin_makes_a_savepoint_and_nothing_ends_the_branch_early() {
    let f = Fixture::new().await;
    let tx = f.begin_both("insert into t (id) values (1)").await;
    let mut connection = tx.enlist(&f.db).await.unwrap();
    assert!(tx.enlist(&f.db).await.is_err(), "a second guard");
    let mut kept = connection.begin().await.unwrap();
    kept.execute("insert into t (id) values (2)").await.unwrap();
    kept.commit().await.unwrap();
    let mut dropped = connection.begin().await.unwrap();
    dropped
        .execute("insert into t (id) values (3)")
        .await
        .unwrap();
    drop(dropped);
    for ending in ["commit", "rollback", "begin", "create table u (id int)"] {
        assert!(connection.execute(ending).await.is_err(), "{ending}");
    }
    drop(connection);
    assert!(f.ids().await.is_empty());
    tx.commit().await.unwrap();
    assert_eq!(f.ids().await, [1, 2]);
}

#[tokio::test]
async fn a_refused_begin_with_rolls_everything_back() {
    let f = Fixture::new().await;
    let tx = f.begin_both("insert into t (id) values (1)").await;
    assert!(
        tx.enlist(&f.db)
            .await
            .unwrap()
            .begin_with("begin")
            .await
            .is_err()
    );
    let _ = f.sql(&tx, "insert into t (id) values (2)").await;
    let _ = f.sql(&tx, "insert into t (id) values (3)").await;
    assert!(matches!(tx.commit().await, Err(Error::RolledBack { .. })));
    f.begin_both("insert into t (id) values (4)")
        .await
        .commit()
        .await
        .unwrap();
    assert_eq!((f.ids().await, f.other_rows().await), (vec![4], 1));
}

#[tokio::test]
async fn a_failed_statement_undoes_only_itself() {
    let f = Fixture::new().await;
    let tx = f.begin_both("insert into t (id) values (1)").await;
    let duplicate = f.sql(&tx, "insert into t (id) values (2), (1)").await;
    assert_eq!(
        ErrorKind::of(&*duplicate.unwrap_err()),
        ErrorKind::Permanent
    );
    tx.commit().await.unwrap();
    assert_eq!(f.ids().await, [1]);
}

/// Makes the branch of a new transaction the victim of a deadlock.
async fn deadlocked(f: &Fixture) -> (handfast::Transaction, handfast::BoxError) {
    execute(
        &f.direct,
        "insert into t (id) values (1), (2), (3), (4), (5)",
    )
    .await;
    let tx = f.begin_both("update t set n = 1 where id = 1").await;
    // The server spares whichever has changed more.
    let mut rival = f.direct.begin().await.unwrap();
    rival
        .execute("update t set n = 2 where id > 1")
        .await
        .unwrap();
    let (ours, theirs) = tokio::join!(
        f.sql(&tx, "update t set n = 1 where id = 2"),
        rival.execute("update t set n = 2 where id = 1"),
    );
    theirs.unwrap();
    rival.rollback().await.unwrap();
    (tx, ours.unwrap_err())
}

#[tokio::test]
async fn a_deadlock_is_transient_and_the_connection_is_reused() {
    let f = Fixture::new().await;
    let session = f.session().await;
    let (tx, error) = deadlocked(&f).await;
    assert_eq!(
        tx.rollback_because(error).await.kind(),
        ErrorKind::Transient
    );
    assert_eq!(f.session().await, session);
    assert_eq!(f.other_rows().await, 0);
}

#[tokio::test]
async fn a_swallowed_deadlock_votes_no() {
    let f = Fixture::new().await;
    let (tx, _swallowed) = deadlocked(&f).await;
    assert!(f.sql(&tx, "insert into t (id) values (6)").await.is_err());
    assert_eq!(tx.commit().await.unwrap_err().kind(), ErrorKind::Transient);
    assert_eq!((f.ids().await.len(), f.other_rows().await), (5, 0));
}

#[tokio::test]
async fn a_lock_timeout_is_transient() {
    let f = Fixture::new().await;
    let mut rival = f.direct.begin().await.unwrap();
    rival
        .execute("insert into t (id) values (1)")
        .await
        .unwrap();
    let tx = f.begin_both("set innodb_lock_wait_timeout = 1").await;
    let error = f
        .sql(&tx, "insert into t (id) values (1)")
        .await
        .unwrap_err();
    assert_eq!(ErrorKind::of(&*error), ErrorKind::Transient);
}

#[tokio::test]
async fn after_the_timeout_a_held_guard_cannot_write() {
    let f = Fixture::new().await;
    f.session().await;
    let options = Options::default().timeout(Duration::from_secs(3));
    let tx = f.coordinator.begin_with(&options).unwrap();
    let mut connection = tx.enlist(&f.db).await.unwrap();
    connection
        .execute("insert into t (id) values (1)")
        .await
        .unwrap();
    // The timeout cuts even a running statement short.
    assert!(connection.execute("do sleep(600); do 0").await.is_err());
    assert!(
        connection
            .execute("insert into t (id) values (2)")
            .await
            .is_err()
    );
    drop(connection);
    assert!(matches!(tx.commit().await, Err(Error::RolledBack { .. })));
    execute(&f.direct, "insert into t (id) values (1)").await;
    assert_eq!(f.ids().await, [1]);
}

#[tokio::test]
async fn a_future_dropped_at_any_await_leaves_all_or_nothing() {
    let f = Fixture::new().await;
    for awaits in 1.. {
        let mut work = Box::pin(async {
            let sql = format!("insert into t (id) values ({awaits})");
            f.begin_both(&sql).await.commit().await.unwrap();
        });
        let mut polls = 0;
        let finished = std::future::poll_fn(|context| {
            polls += 1;
            match work.as_mut().poll(context) {
                std::task::Poll::Pending if polls == awaits => false.into(),
                poll => poll.map(|()| true),
            }
        });
        let finished = finished.await;
        drop(work);
        // Only a session outside any branch takes this.
        execute(f.db.pool(), "begin; commit").await;
        if finished {
            break;
        }
    }
    eventually("both sides to agree", async || {
        f.ids().await.len() as i64 == f.other_rows().await
    })
    .await;
}

#[tokio::test]
async fn the_isolation_level_applies_to_one_transaction() {
    let url = fresh_database().await;
    let f = Fixture::on(
        &url,
        MySql::open("db", &url.replace("mysql:", "MariaDB:")).unwrap(),
    )
    .await;
    let read_committed = Options::default().isolation(Isolation::ReadCommitted);
    for (id, options, sees) in [(1, read_committed, 1), (2, Options::default(), 0)] {
        let tx = f.coordinator.begin_with(&options).unwrap();
        f.sql(&tx, "select * from t").await.unwrap();
        execute(&f.direct, &format!("insert into t (id) values ({id})")).await;
        let count = sqlx::query_scalar("select count(*) from t where id = ?").bind(id);
        let seen: i64 = count
            .fetch_one(&mut *tx.enlist(&f.db).await.unwrap())
            .await
            .unwrap();
        assert_eq!(seen, sees);
        tx.commit().await.unwrap();
    }
}
