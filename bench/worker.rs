//! The Handfast contender, written as a user would write it.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use handfast::{
    Broker, Coordinator, Fault, Message, Postgres, Received, Relay, RelayDatabase, Transaction,
    Trigger, sqlx,
};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::Result;

const INSERT: &str = "insert into relayed (body) values ($1)";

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
pub async fn serve(style: &str, log: &str) -> Result<()> {
    let mut jobs = BufReader::new(tokio::io::stdin()).lines();
    while let Some(job) = jobs.next_line().await? {
        let [broker, database, from, to, messages, workers, batch] =
            job.split(' ').collect::<Vec<_>>()[..]
        else {
            return Err("a job has seven words".into());
        };
        let db = Postgres::open_with_pool_size("db", database, workers.parse()?)?;
        let mq = if broker == database {
            Broker::from(&db)
        } else {
            Broker::open("mq", broker)?
        };
        let log = if log.is_empty() { database } else { log };
        let coordinator = Coordinator::builder("bench", log)
            .register(&db)
            .register(&mq)
            .start()
            .await?;
        let trigger = Trigger::new("bench")
            .from(&mq, from)
            .concurrency(workers.parse()?)
            .batch(batch.parse()?);
        let app = Arc::new(App {
            db: db.clone(),
            mq: mq.clone(),
            to: to.to_owned(),
            latencies: Mutex::default(),
        });
        let running = match style {
            "handler" => trigger.state(app.clone()).start(&coordinator, each).await?,
            "whole-batch" => {
                trigger
                    .state(app.clone())
                    .start(&coordinator, whole_batch)
                    .await?
            }
            _ => {
                let relay = Relay::default()
                    .sql(RelayDatabase::Postgres(db.clone()), INSERT)
                    .to(&mq, to);
                relay.start(&coordinator, trigger).await?
            }
        };
        while running.counts().handled < messages.parse()? {
            if let Ok(stopped) =
                tokio::time::timeout(Duration::from_millis(20), running.wait()).await
            {
                stopped?;
            }
        }
        running.shutdown(Duration::from_secs(10)).await?;
        coordinator.shutdown(Duration::from_secs(10)).await;
        mq.close().await;
        db.pool().close().await;
        let latencies = app.latencies.lock().unwrap_or_else(PoisonError::into_inner);
        let latencies: Vec<_> = latencies
            .iter()
            .map(|latency| latency.as_micros().to_string())
            .collect();
        println!("done {}", latencies.join(" "));
    }
    Ok(())
}
