//! URLs, mistakes, and where the rows go.

use std::time::Duration;

use handfast::{Broker, ConsumerOptions, Coordinator, ErrorKind, Message, Postgres, sqlx};
use handfast_chaos::{eventually, servers};

use crate::support::{Service, nats, on, on_both, rabbitmq, texts};

#[test]
fn a_mistake_in_a_url_is_named_without_the_password() {
    for (url, complaint) in [
        ("amqp://u:hunter2@h:port", "not valid"),
        ("amqp://u:hunter2@h?prefetch=1", "only settings"),
        ("amqps://u:hunter2@h?heartbeat=often", "expected amqp://"),
        ("nats://u:hunter2@h?tls=maybe", "only settings"),
        ("nats://u:hunter2@h?history_seconds=1d", "whole number"),
        ("nats://u:hunter2@h?history_seconds=0", "between a second"),
        ("nats://", "no host"),
    ] {
        let error = Broker::open("mq", url).unwrap_err().to_string();
        assert!(
            error.contains(complaint) && !error.contains("hunter2"),
            "{error}"
        );
    }
    for url in [
        " AMQP://h/ ",
        "amqps://h/%2f?Heartbeat=5",
        "NATS://h?tls=TRUE&history_seconds=60",
    ] {
        Broker::open("mq", url).unwrap();
    }
}

#[tokio::test]
async fn a_wrong_password_and_a_selector_are_mistakes_in_the_set_up() {
    for url in [rabbitmq().await, nats().await] {
        let stranger = Broker::open("mq", &url.replace("admin:", "admin:hunter2")).unwrap();
        let error = stranger.consume("in").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Setup, "{error}");
        assert!(!format!("{error} {error:?}").contains("hunter2"));
        let (mq, options) = (
            Broker::open("mq", &url).unwrap(),
            ConsumerOptions::default(),
        );
        let refused = mq.consume_with("in", &options.with_selector("a = 1")).await;
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Setup);
    }
}

#[tokio::test]
async fn a_handle_without_a_coordinator_delivers_nothing() {
    on_both(async |service| {
        service.send_texts(0..1).await;
        let unregistered = Broker::open("mq", &service.url).unwrap();
        let mut consumer = unregistered.consume(&service.queue).await.unwrap();
        let error = consumer.receive().await.unwrap_err().to_string();
        assert!(
            error.contains("registered with a running coordinator"),
            "{error}"
        );
    })
    .await;
}

#[tokio::test]
async fn the_forwarder_does_not_keep_a_dropped_coordinator_running() {
    let log = servers::Postgres::shared()
        .await
        .unwrap()
        .fresh_database()
        .await
        .unwrap();
    let Service {
        coordinator, mq, ..
    } = Service::new(&log, &nats().await).await;
    mq.flush().await.unwrap();
    drop(coordinator);
    eventually("it to stop", async || mq.flush().await.is_err()).await;
}

#[tokio::test]
async fn a_database_that_holds_the_log_needs_no_prepared_transactions() {
    let server = servers::Postgres::builder().set("max_prepared_transactions", 0);
    let server = server.start().await.unwrap();
    for url in [rabbitmq().await, nats().await] {
        let service = Service::new(&server.fresh_database().await.unwrap(), &url).await;
        service.send_texts(0..3).await;
        assert_eq!(service.drain().await, texts(0..3));
        service.stop().await;
    }
}

#[tokio::test]
async fn the_outbox_is_in_the_logs_schema_whether_or_not_a_resource_is_in_its_database() {
    let (server, url) = (servers::Postgres::shared().await.unwrap(), nats().await);
    let log = server.fresh_database().await.unwrap();
    for database in [log.clone(), server.fresh_database().await.unwrap()] {
        let (db, mq) = (
            Postgres::open("db", &database).unwrap(),
            Broker::open("mq", &url).unwrap(),
        );
        let builder = Coordinator::builder("shop", &log).schema("books");
        let coordinator = builder.register(&db).register(&mq).start().await.unwrap();
        let queue = format!("schema.{:x}", rand::random::<u32>());
        let work = coordinator.run(async |tx| {
            let mut guard = tx.enlist(&db).await?;
            sqlx::query("create table t ()")
                .execute(&mut *guard)
                .await?;
            Ok(tx
                .enlist(&mq)
                .await?
                .send(&queue, Message::text("made"))
                .await?)
        });
        work.await.unwrap();
        mq.flush().await.unwrap();
        assert_eq!(mq.browse(&queue, 10).await.unwrap().len(), 1);
        coordinator.shutdown(Duration::from_secs(5)).await;
    }
}

#[tokio::test]
async fn the_doctor_warns_of_a_stream_that_forgets_too_soon() {
    on(nats().await, async |service| {
        let config = serde_json::json!({ "duplicate_window": 1_000_000_000, "max_msgs": 5 });
        service.create_stream(config).await;
        let checkups = service.coordinator.admin().doctor().await;
        let findings = checkups.iter().flat_map(|checkup| &checkup.findings);
        let stream = service.queue.replace('.', "_");
        let fixes = findings.filter_map(|finding| finding.fix.as_deref());
        let fixes: Vec<_> = fixes.filter(|fix| fix.contains(&stream)).collect();
        let [window, limit] = fixes[..] else {
            panic!("{checkups:?}")
        };
        assert!(window.contains("--dupe-window") && limit.contains("--discard=new"));
    })
    .await;
}

#[tokio::test]
async fn the_doctor_warns_of_interest_retention_only_on_an_old_server() {
    on(nats().await, async |service| {
        (service.create_stream(serde_json::json!({ "retention": "interest" }))).await;
        let checkups = format!("{:?}", service.coordinator.admin().doctor().await);
        let warning = format!("{} has interest retention", service.queue.replace('.', "_"));
        let is_old = service
            .nats()
            .await
            .server_info()
            .version
            .starts_with("2.9.");
        assert_eq!(checkups.contains(&warning), is_old, "{checkups}");
    })
    .await;
}
