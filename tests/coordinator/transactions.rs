//! The coordinator's API: callbacks, errors, health and shutdown.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use handfast::{
    Broker, Coordinator, Error, ErrorKind, Options, Postgres, ResourceError, Transaction,
};
use handfast_chaos::eventually;

use crate::support::*;

fn record_callbacks(tx: &Transaction, events: &Arc<Mutex<Vec<&'static str>>>) {
    let note = |event| {
        let events = events.clone();
        async move { events.lock().unwrap().push(event) }
    };
    tx.after_commit(note("first"));
    tx.after_commit(async { panic!("a callback's own bug") });
    tx.after_commit(note("second"));
    tx.after_rollback(note("rolled back"));
}

#[tokio::test]
async fn callbacks_follow_the_outcome() {
    let urls = Urls::new(Path::TwoPhase).await;
    let rig = urls.start().await;
    let events = Arc::default();
    let begin = async |n| {
        let tx = rig.written(n).await;
        record_callbacks(&tx, &events);
        tx
    };
    let taken = || std::mem::take(&mut *events.lock().unwrap());

    begin(1).await.commit().await.unwrap();
    assert_eq!(taken(), ["first", "second"]);
    begin(2).await.rollback().await;
    assert_eq!(taken(), ["rolled back"]);
    let marked = begin(2).await;
    marked.set_rollback_only();
    assert_rolled_back(marked.commit().await, "rollback-only");
    assert_eq!(taken(), ["rolled back"]);
    drop(begin(2).await);
    eventually("the callback of a dropped transaction", async || {
        taken() == ["rolled back"]
    })
    .await;
    urls.assert_settles_at(1).await;
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("out of stock")]
struct OutOfStock;

#[tokio::test]
async fn run_retries_only_what_is_transient_and_hands_back_the_callers_error() {
    let urls = Urls::new(Path::LastResource).await;
    let rig = urls.start().await;
    for (is_transient, expected_runs) in [(false, 1), (true, 3)] {
        let runs = Mutex::new(0);
        let options = Options::default().max_attempts(3);
        let result = rig.coordinator.run_with(&options, async |tx| {
            *runs.lock().unwrap() += 1;
            rig.write(tx, 1).await?;
            if is_transient {
                Err(ResourceError::transient(OutOfStock))?
            } else {
                Err(OutOfStock)?
            }
        });
        assert_eq!(
            assert_rolled_back(result.await, "out of stock").find(),
            Some(&OutOfStock)
        );
        assert_eq!(*runs.lock().unwrap(), expected_runs);
    }
    urls.assert_settles_at(0).await;
}

#[tokio::test]
async fn mistakes_in_the_set_up_are_named_and_passwords_are_not() {
    let log = database().await;
    let secret = "postgres://app:hunter2@127.0.0.1:1/db";
    let (one, two) = (
        Postgres::open("db", secret).unwrap(),
        Postgres::open("db", secret).unwrap(),
    );
    let builder = || Coordinator::builder("tests", &log);
    let coordinator = builder().start().await.unwrap();
    let errors = [
        (
            builder()
                .register(&one)
                .register(&two)
                .start()
                .await
                .unwrap_err(),
            "two resources are named db",
        ),
        (
            builder().schema("a;b").start().await.unwrap_err(),
            "cannot name a schema",
        ),
        (
            builder().lease(Duration::MAX).start().await.unwrap_err(),
            "the lease must be",
        ),
        (
            Coordinator::builder(secret, "tests")
                .start()
                .await
                .unwrap_err(),
            "a URL cannot name a service",
        ),
        (
            Coordinator::builder("tests", secret)
                .start()
                .await
                .unwrap_err(),
            "decision log",
        ),
        (
            coordinator.begin().unwrap().enlist(&one).await.unwrap_err(),
            "not registered",
        ),
        (
            coordinator
                .begin_with(&Options::default().timeout(Duration::MAX))
                .unwrap_err(),
            "timeout must be",
        ),
        (
            Broker::open("mq", "kafka://app:hunter2@host").unwrap_err(),
            "postgres://",
        ),
        (
            Postgres::open("db", "postgres://app:hunter2@host:port/db").unwrap_err(),
            "not valid",
        ),
    ];
    for (error, expected) in errors {
        assert!(error.to_string().contains(expected), "{error}");
        assert!(
            !format!("{error} {error:?}").contains("hunter2"),
            "{error:?}"
        );
    }
    assert!(!format!("{one:?} {:?}", Coordinator::builder("tests", secret)).contains("hunter2"));
}

#[tokio::test]
async fn health_names_what_is_down() {
    let (urls, [log, _db, mq]) = Urls::new(Path::TwoPhase).await.proxied().await;
    let rig = urls.start().await;
    let is_reported = async |expected: &str| {
        rig.coordinator
            .health()
            .await
            .to_string()
            .starts_with(expected)
    };
    eventually("readiness", async || is_reported("ready").await).await;
    for (proxy, named) in [(&mq, "resource mq: "), (&log, "decision log: ")] {
        proxy.black_hole();
        assert!(!rig.coordinator.health().await.is_ready());
        eventually(named, async || is_reported(named).await).await;
        proxy.heal();
        eventually("readiness", async || {
            rig.coordinator.health().await.is_ready()
        })
        .await;
    }
}

#[tokio::test]
async fn shutdown_waits_for_open_transactions_and_refuses_new_ones() {
    let urls = Urls::new(Path::TwoPhase).await;
    let rig = urls
        .start_with(2, |builder| builder.retention(Duration::ZERO))
        .await;
    let tx = rig.written(1).await;
    let coordinator = rig.coordinator.clone();
    let shutdown = tokio::spawn(async move { coordinator.shutdown(Duration::from_secs(60)).await });
    eventually("a refusal", async || {
        matches!(rig.coordinator.begin(), Err(Error::ShuttingDown))
    })
    .await;
    assert!(!rig.coordinator.health().await.is_ready());
    tx.commit().await.unwrap();
    assert!(shutdown.await.unwrap().is_empty());

    // A clean shutdown leaves nothing in the log for good.
    let _next = urls.start().await;
    let rows = "select (select count(*) from handfast.decisions) + (select count(*) from handfast.incarnations)";
    eventually("the log to forget the process", async || {
        number(&urls.log, rows).await == 1
    })
    .await;
    urls.assert_settles_at(1).await;
}

#[tokio::test]
async fn shutdown_cuts_off_at_its_deadline() {
    let urls = Urls::new(Path::TwoPhase).await;
    let rig = urls.start().await;
    let tx = rig.written(1).await;
    assert_eq!(
        rig.coordinator.shutdown(Duration::from_millis(10)).await,
        [tx.id()]
    );
    assert_eq!(
        assert_rolled_back(tx.commit().await, "shutting down").kind(),
        ErrorKind::Unavailable
    );
    urls.start().await.place(1).await.unwrap();
    urls.assert_settles_at(1).await;
}
