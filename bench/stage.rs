//! Setting a run up, timing it from the data, and checking that nothing was lost or duplicated.

use std::collections::HashSet;
use std::io::Write;
use std::time::{Duration, Instant};

use handfast::{Broker, Coordinator, Message, Postgres, sqlx};

use crate::Result;
use crate::contender::{Contender, Effort, Job};

const BODY_BYTES: usize = 256;
const CHUNK: usize = 1000;

/// The benchmark's own connections, which take no delay and are not counted.
pub struct Stage {
    coordinator: Coordinator,
    db: Postgres,
    mq: Broker,
}

/// How a contender reaches the servers, and how it works.
#[derive(Clone)]
pub struct Setup {
    pub broker: String,
    pub database: String,
    pub workers: usize,
    pub batch: usize,
}

pub struct Run {
    pub messages: usize,
    /// Messages a second.
    pub rate: f64,
    pub effort: Effort,
}

impl Stage {
    /// `log` is a database that no contender uses.
    pub async fn new(log: &str, database: &str, broker: &str) -> Result<Self> {
        let (db, mq) = (Postgres::open("db", database)?, Broker::open("mq", broker)?);
        let tables = "create table if not exists relayed (
                          id bigint generated always as identity primary key,
                          body text not null,
                          at timestamptz not null default clock_timestamp());
                      create table if not exists xids (xid bytea, transactionManagerID varchar(64), actionuid bytea);
                      create unique index if not exists xids_xid on xids (xid)";
        sqlx::raw_sql(tables).execute(db.pool()).await?;
        // A long lease keeps its own scans rare.
        let builder = Coordinator::builder("stage", log)
            .register(&mq)
            .lease(Duration::from_secs(600));
        Ok(Self {
            coordinator: builder.start().await?,
            db,
            mq,
        })
    }

    pub async fn run(
        &self,
        contender: &mut Contender,
        setup: &Setup,
        messages: usize,
    ) -> Result<Run> {
        let job = self.prepare(setup, messages).await?;
        let effort = contender.perform(&job).await?;
        Ok(Run {
            messages,
            rate: self.check(&job).await?,
            effort,
        })
    }

    /// How many messages make a run of about this many seconds, judging by a short one.
    pub async fn size_run(
        &self,
        contender: &mut Contender,
        setup: &Setup,
        seconds: f64,
    ) -> Result<usize> {
        let least = setup.workers * (12 * setup.batch).max(60);
        let trial = self.run(contender, setup, least).await?;
        Ok(least.max((trial.rate * seconds) as usize))
    }

    pub async fn prepare(&self, setup: &Setup, messages: usize) -> Result<Job> {
        let Setup {
            broker,
            database,
            workers,
            batch,
        } = setup.clone();
        let name = format!("bench.{:08x}", rand::random::<u32>());
        let (from, to) = (format!("{name}.in"), format!("{name}.out"));
        sqlx::raw_sql("truncate relayed, xids")
            .execute(self.db.pool())
            .await?;
        for start in (0..messages).step_by(CHUNK) {
            let tx = self.coordinator.begin()?;
            for number in start..messages.min(start + CHUNK) {
                let body = format!("{number:0BODY_BYTES$}");
                tx.enlist(&self.mq)
                    .await?
                    .send(&from, Message::text(body))
                    .await?;
            }
            tx.commit().await?;
        }
        Ok(Job {
            broker,
            database,
            from,
            to,
            messages,
            workers,
            batch,
        })
    }

    /// Returns the rate between the first and the last tenth of the rows, which leaves out both
    /// the connecting and the workers' uneven finish.
    pub async fn check(&self, job: &Job) -> Result<f64> {
        let counts = "select count(*), count(distinct body), extract(epoch from
                          percentile_disc(0.9) within group (order by at)
                          - percentile_disc(0.1) within group (order by at))::float8
                      from relayed";
        let (rows, distinct, seconds): (i64, i64, f64) =
            sqlx::query_as(counts).fetch_one(self.db.pool()).await?;
        let (forwarded, left) = (self.drain(&job.to).await?, self.drain(&job.from).await?);
        let different = forwarded.iter().collect::<HashSet<_>>().len();
        let counts = [
            usize::try_from(rows)?,
            usize::try_from(distinct)?,
            forwarded.len(),
            different,
        ];
        if counts != [job.messages; 4] || !left.is_empty() {
            let (sent, left) = (job.messages, left.len());
            return Err(format!("{sent} sent and {left} left; rows, distinct rows, messages, distinct messages: {counts:?}").into());
        }
        Ok(0.8 * job.messages as f64 / seconds)
    }

    async fn drain(&self, queue: &str) -> Result<Vec<usize>> {
        let options = handfast::ConsumerOptions::default().with_prefetch(CHUNK);
        let (mut consumer, mut numbers) =
            (self.mq.consume_with(queue, &options).await?, Vec::new());
        loop {
            let batch = consumer
                .receive_batch(CHUNK, Duration::from_millis(50))
                .await?;
            if batch.is_empty() && consumer.is_drained().await? {
                return Ok(numbers);
            }
            let tx = self.coordinator.begin()?;
            for delivery in &batch {
                numbers.push(delivery.body.as_text().unwrap_or_default().parse()?);
                tx.enlist(&self.mq).await?.acknowledge(delivery).await?;
            }
            tx.commit().await?;
        }
    }
}

/// The mean time of a small write and its flush, where the servers keep their data.
pub fn flush_time() -> Result<Duration> {
    const WRITES: u32 = 200;
    let mut file = tempfile::tempfile()?;
    file.write_all(&vec![0; 4096 * WRITES as usize])?;
    file.sync_all()?;
    std::io::Seek::rewind(&mut file)?;
    let began = Instant::now();
    for _ in 0..WRITES {
        file.write_all(&[1; 4096])?;
        file.sync_data()?;
    }
    Ok(began.elapsed() / WRITES)
}
