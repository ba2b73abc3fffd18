//! The built-in queue when it is idle, and when it is kept full.

use std::time::{Duration, Instant};

use handfast::{Broker, Fault, Message, Received, RunningTrigger, Transaction, Trigger, sqlx};
use handfast_chaos::PATIENCE;
use handfast_chaos::servers::Postgres as Server;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::Result;
use crate::service::Service;
use crate::stage::body;
use crate::summary::{print_headings, quantile, sorted};

const QUEUE: &str = "work";
const SAMPLES: usize = 1000;
const WORKERS: usize = 8;
const SMALL_BACKLOG: usize = 10_000;
const LARGE_BACKLOG: usize = 1_000_000;
const MINUTE: Duration = Duration::from_secs(60);

/// From the call of the sender's `commit` to the start of the handler. The two share no handle, so
/// the wake-up goes through the server, as it does between processes.
pub async fn latency() -> Result<()> {
    let server = Server::start().await?;
    let url = server.fresh_database().await?;
    let (sender, receiver) = (
        Service::start(&url, &url, &url, 1).await?,
        Service::start(&url, &url, &url, 1).await?,
    );
    let (note, mut arrivals) = unbounded_channel();
    let handler = async |_: &Transaction, note: UnboundedSender<Instant>, _: Received| {
        Ok(note.send(Instant::now())?)
    };
    let trigger = Trigger::new("idle").from(&receiver.mq, QUEUE).state(note);
    let running = trigger.start(&receiver.coordinator, handler).await?;
    let mut waits = Vec::new();
    for number in 0..SAMPLES {
        tokio::time::sleep(Duration::from_millis(rand::random_range(8..16))).await;
        let tx = sender.coordinator.begin()?;
        tx.enlist(&sender.mq)
            .await?
            .send(QUEUE, Message::text(body(number)))
            .await?;
        let sent_at = Instant::now();
        tx.commit().await?;
        waits.push(arrivals.recv().await.ok_or("the trigger stopped")? - sent_at);
    }
    running.shutdown(PATIENCE).await?;
    let waits = sorted(waits.iter().map(|wait| wait.as_secs_f64() * 1e3));
    let [p50, p99, most] = [0.5, 0.99, 1.0].map(|fraction| quantile(&waits, fraction));
    print_headings("Case | p50 ms | p99 ms | Longest ms");
    println!("| queue/latency | {p50:.1} | {p99:.1} | {most:.1} |");
    Ok(())
}

async fn send_round(tx: &Transaction, mq: Broker, batch: Vec<Received>) -> Result<(), Fault> {
    let session = tx.enlist(&mq).await?;
    for received in batch {
        session.send(QUEUE, received.message().clone()).await?;
    }
    Ok(())
}

/// Each message goes to the back of its own queue, so the backlog stays as it is.
pub async fn soak(minutes: u32) -> Result<()> {
    let server = Server::start().await?;
    let url = server.fresh_database().await?;
    let service = Service::start(&url, &url, &url, WORKERS).await?;
    let pool = service.postgres()?.pool();
    let messages = |numbers: std::ops::Range<usize>| numbers.map(body).map(Message::text);
    let watch = async |running: &RunningTrigger, phase: &str, duration: Duration| {
        let (before, began_at) = (running.counts().handled, Instant::now());
        tokio::time::sleep(duration).await;
        let rate = (running.counts().handled - before) as f64 / began_at.elapsed().as_secs_f64();
        let size = sqlx::query_scalar("select pg_total_relation_size('handfast.messages') >> 20");
        let size: i64 = size.fetch_one(pool).await?;
        println!("| {phase} | {rate:.0} | {size} |");
        Result::<()>::Ok(())
    };

    print_headings("queue/soak | Messages/s | Table and indexes, MiB");
    service.fill(QUEUE, messages(0..SMALL_BACKLOG)).await?;
    let trigger = Trigger::new("soak")
        .from(&service.mq, QUEUE)
        .concurrency(WORKERS)
        .batch(64);
    let running = trigger
        .state(service.mq.clone())
        .start(&service.coordinator, send_round)
        .await?;
    watch(&running, "A backlog of 10,000", MINUTE / 3).await?;
    running.suspend().await;
    service
        .fill(QUEUE, messages(SMALL_BACKLOG..LARGE_BACKLOG))
        .await?;
    running.resume();
    for minute in 1..=minutes {
        watch(&running, &format!("A million, minute {minute}"), MINUTE).await?;
    }
    let mut long = pool.begin().await?;
    sqlx::raw_sql("select pg_current_xact_id()")
        .execute(&mut *long)
        .await?;
    watch(&running, "A minute in which vacuum is held back", MINUTE).await?;
    long.rollback().await?;
    watch(&running, "The first 15 s after that", MINUTE / 4).await?;
    watch(&running, "The next 15 s", MINUTE / 4).await?;
    running.shutdown(PATIENCE).await?;

    let counts =
        sqlx::query_as("select count(*), count(distinct sha256(body)) from handfast.messages");
    let (held, distinct): (i64, i64) = counts.fetch_one(pool).await?;
    if [held, distinct] != [LARGE_BACKLOG as i64; 2] {
        return Err(format!("the queue holds {held} messages, {distinct} of them distinct").into());
    }
    service.stop().await
}
