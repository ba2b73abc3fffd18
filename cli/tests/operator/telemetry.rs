//! Spans, trace context and metrics.

use handfast_chaos::servers::process::Port;
use handfast_chaos::{Worker, eventually};
use handfast_coordinator::{Coordinator, Transaction};
use handfast_participants::{Broker, Message, TraceContext};
use handfast_triggers::{Fault, Received, Trigger};
use nix::sys::signal::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::scene::*;

fn traceparent(n: u8) -> String {
    format!("00-{n:032x}-b7ad6b7169203331-01")
}

async fn scrape(port: &Port) -> std::io::Result<String> {
    let mut stream = TcpStream::connect(("127.0.0.1", port.number())).await?;
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
    let mut page = String::new();
    stream.read_to_string(&mut page).await?;
    Ok(page)
}

async fn serves(port: &Port, lines: &[&str]) {
    for line in lines {
        eventually(line, async || {
            scrape(port).await.is_ok_and(|page| page.contains(line))
        })
        .await;
    }
}

#[tokio::test]
async fn the_relay_serves_metrics_and_nests_its_spans() {
    let (scene, port) = (Scene::new().await, Port::reserve().unwrap());
    scene.send("1\nnot a number").await;
    let address = format!("--metrics 127.0.0.1:{}", port.number());
    let mut relay = scene.command(&format!("relay mq/in --batch 1 --db db {address}"));
    relay.args(["--sql", "insert into t values ($1::int)"]);
    let mut relay = Worker::spawn(relay.env("RUST_LOG", "info,sqlx=debug")).unwrap();
    let lines = [
        r#"handfast_dead_letters_total{trigger="relay"} 1"#,
        r#"handfast_messages_handled_total{trigger="relay"} 1"#,
        r#"handfast_transactions_total{outcome="committed"} 2"#,
        r#"handfast_phase_seconds_count{phase="log_write"} 1"#,
        r#"handfast_resource_up{resource="db"} 1"#,
    ];
    serves(&port, &lines).await;
    scene
        .fails(
            &format!("recover --watch {address}"),
            2,
            "cannot serve metrics",
        )
        .await;
    relay.signal(Signal::SIGTERM);
    relay.succeeds().await.unwrap();
    let log = relay.errors();
    let line = log.lines().find(|line| line.contains("was dead-lettered"));
    assert!(line.unwrap().contains(r#"outcome="committed"}"#), "{log}");
}

#[tokio::test]
async fn the_sidecar_counts_what_is_in_doubt_and_what_it_recovers() {
    let (scene, port) = (Scene::new().await, Port::reserve().unwrap());
    scene.crash_at(DECIDED).await;
    let watch = format!("recover --watch --metrics 127.0.0.1:{}", port.number());
    scene.point(&scene.log, None);
    let mut sidecar = scene.spawn(&watch);
    serves(
        &port,
        &[r#"handfast_in_doubt_transactions{service="handfast"} 1"#],
    )
    .await;
    eventually("its age to grow", async || {
        let page = scrape(&port).await.unwrap();
        let line = page
            .lines()
            .find(|line| line.starts_with("handfast_in_doubt_oldest_seconds"));
        line.is_some_and(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() > 0.0)
    })
    .await;
    sidecar.kill().await.unwrap();

    scene.point(&scene.log, Some(&scene.db));
    let _sidecar = scene.spawn(&watch);
    let lines = [
        r#"handfast_recovered_branches_total{outcome="committed"} 2"#,
        r#"handfast_in_doubt_transactions{service="handfast"} 0"#,
    ];
    serves(&port, &lines).await;
}

#[tokio::test]
async fn each_message_of_a_batch_passes_on_its_own_trace() {
    async fn reply(tx: &Transaction, mq: Broker, _: Received) -> Result<(), Fault> {
        let span = tracing::Span::current();
        let name = span.metadata().map_or("no span", |span| span.name());
        Ok(tx
            .enlist(&mq)
            .await?
            .send("out", Message::text(name))
            .await?)
    }
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry());
    let scene = Scene::new().await;
    let mq = scene.broker();
    let coordinator = Coordinator::builder("tests", &scene.log).register(&mq);
    let coordinator = coordinator.start().await.unwrap();
    let contexts = [1, 0, 2].map(|n| TraceContext::parse(&traceparent(n), Some("vendor=x")));
    assert_eq!(contexts.iter().flatten().count(), 2);
    for context in contexts.clone() {
        let send = coordinator
            .run(async |tx| Ok(tx.enlist(&mq).await?.send("in", Message::text("")).await?));
        TraceContext::scope(context, send).await.unwrap();
    }
    let trigger = Trigger::new("reply")
        .state(mq.clone())
        .from(&mq, "in")
        .batch(3);
    let trigger = trigger
        .until_empty()
        .start(&coordinator, reply)
        .await
        .unwrap();
    trigger.wait().await.unwrap();
    let replies = mq.browse("out", 10).await.unwrap();
    assert_eq!(
        replies.iter().map(TraceContext::of).collect::<Vec<_>>(),
        contexts
    );
    assert_eq!(replies[0].body.as_text(), Some("delivery"));
}
