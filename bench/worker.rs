//! The Handfast contender, written as a user would write it.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use handfast::{Broker, Fault, Message, Postgres, Received, Relay, Transaction, Trigger, sqlx};
use handfast_chaos::PATIENCE;

use crate::Result;
use crate::job::Job;
use crate::service::Service;

const INSERT: &str = "insert into relayed (body) values ($1)";
const POLL: Duration = Duration::from_millis(20);

struct App {
    db: Postgres,
    mq: Broker,
    to: String,
    latencies: Mutex<Vec<Duration>>,
}

impl App {
    fn time(self: &Arc<Self>, tx: &Transaction) {
        let (app, began) = (self.clone(), Instant::now());
        tx.after_commit(async move {
            app.latencies
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .push(began.elapsed())
        });
    }
}

fn text(received: &Received) -> &str {
    received.message().body.as_text().unwrap_or_default()
}

async fn each(tx: &Transaction, app: Arc<App>, received: Received) -> Result<(), Fault> {
    app.time(tx);
    sqlx::query(INSERT)
        .bind(text(&received))
        .execute(&mut *tx.enlist(&app.db).await?)
        .await?;
    Ok(tx
        .enlist(&app.mq)
        .await?
        .send(&app.to, Message::text(text(&received)))
        .await?)
}

async fn whole_batch(tx: &Transaction, app: Arc<App>, batch: Vec<Received>) -> Result<(), Fault> {
    app.time(tx);
    let bodies: Vec<_> = batch.iter().map(text).collect();
    let insert = sqlx::query("insert into relayed (body) select unnest($1)").bind(&bodies);
    insert.execute(&mut *tx.enlist(&app.db).await?).await?;
    let mq = tx.enlist(&app.mq).await?;
    for body in bodies {
        mq.send(&app.to, Message::text(body)).await?;
    }
    Ok(())
}

/// `style` is `relay`, `handler` or `whole-batch`. An empty `log` puts it in the job's database.
pub async fn perform(job: &Job, style: &str, log: &str) -> Result<Vec<Duration>> {
    let setup = &job.setup;
    let log = if log.is_empty() { &setup.database } else { log };
    let service = Service::start(log, &setup.database, &setup.broker, setup.workers).await?;
    let (coordinator, db) = (&service.coordinator, service.postgres()?);
    // The peers, too, connect before they time a transaction.
    try_join_all((0..setup.workers).map(|_| db.pool().acquire())).await?;
    let trigger = Trigger::new("bench")
        .from(&service.mq, &job.from)
        .concurrency(setup.workers)
        .batch(setup.batch);
    let app = Arc::new(App {
        db: db.clone(),
        mq: service.mq.clone(),
        to: job.to.clone(),
        latencies: Mutex::default(),
    });
    let running = match style {
        "handler" => trigger.state(app.clone()).start(coordinator, each).await?,
        "whole-batch" => {
            trigger
                .state(app.clone())
                .start(coordinator, whole_batch)
                .await?
        }
        _ => {
            let relay = Relay::default().sql(service.db.clone(), INSERT);
            relay
                .to(&service.mq, &job.to)
                .start(coordinator, trigger)
                .await?
        }
    };
    while running.counts().handled < job.messages as u64 {
        if let Ok(stopped) = tokio::time::timeout(POLL, running.wait()).await {
            stopped?;
        }
    }
    running.shutdown(PATIENCE).await?;
    service.stop().await?;
    let mut latencies = app.latencies.lock().unwrap_or_else(PoisonError::into_inner);
    Ok(std::mem::take(&mut latencies))
}
