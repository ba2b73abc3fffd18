//! Setting a run up, timing it from the data, and checking that nothing was lost or duplicated.

use std::collections::HashSet;
use std::io::Write;
use std::time::{Duration, Instant};

use handfast::{Message, sqlx};

use crate::Result;
use crate::contender::{Contender, Effort};
use crate::job::{Job, Setup};
use crate::peers::{bare, pgmq};
use crate::service::Service;

const BODY_BYTES: usize = 256;

/// The benchmark's own connections, which take no delay and are not counted.
pub struct Stage {
    service: Service,
    /// Whether sends reach the broker after their rows, so that only the job's end shows its rate.
    has_outbox: bool,
}

pub struct Run {
    pub messages: usize,
    /// Messages a second.
    pub rate: f64,
    pub effort: Effort,
}

pub fn body(number: usize) -> String {
    format!("{number:0BODY_BYTES$}")
}

impl Stage {
    /// `log` is a database that no contender uses.
    pub async fn new(log: &str, database: &str, broker: &str) -> Result<Self> {
        let stage = Self {
            service: Service::start(log, database, broker, 1).await?,
            has_outbox: broker.starts_with("amqp") || broker.starts_with("nats"),
        };
        let tables = "create table relayed (
                          id bigint generated always as identity primary key,
                          body text not null,
                          at timestamptz not null default clock_timestamp());
                      create table xids (xid bytea, transactionManagerID varchar(64), actionuid bytea);
                      create unique index on xids (xid)";
        for tables in [tables, bare::TABLES] {
            sqlx::raw_sql(tables).execute(stage.pool()?).await?;
        }
        Ok(stage)
    }

    pub fn pool(&self) -> Result<&sqlx::PgPool> {
        Ok(self.service.postgres()?.pool())
    }

    pub async fn run(
        &self,
        contender: &mut Contender,
        setup: &Setup,
        messages: usize,
    ) -> Result<Run> {
        let job = self.prepare(contender, setup, messages).await?;
        let effort = contender.perform(&job).await?;
        let steady_rate = self.check(contender, &job).await?;
        let rate = match self.has_outbox {
            true => messages as f64 / effort.elapsed.as_secs_f64(),
            false => steady_rate,
        };
        Ok(Run {
            messages,
            rate,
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
        let trial = self.prepare(contender, setup, least).await?;
        contender.perform(&trial).await?;
        // Not a run's rate, since starting and stopping take most of so short a job.
        let steady_rate = self.check(contender, &trial).await?;
        Ok(least.max((steady_rate * seconds) as usize))
    }

    pub async fn prepare(
        &self,
        contender: &Contender,
        setup: &Setup,
        messages: usize,
    ) -> Result<Job> {
        let name = format!("bench_{:08x}", rand::random::<u32>());
        let job = Job {
            setup: setup.clone(),
            from: format!("{name}_in"),
            to: format!("{name}_out"),
            messages,
        };
        // Every contender starts on empty tables.
        let truncate = "truncate relayed, xids, inbox, outbox;
            do $$ declare name text; begin
                foreach name in array '{handfast.messages,handfast.history}'::text[] loop
                    if to_regclass(name) is not null then execute 'truncate ' || name; end if;
                end loop;
            end $$";
        sqlx::raw_sql(truncate).execute(self.pool()?).await?;
        let bodies = (0..messages).map(body);
        if contender.uses_pgmq {
            pgmq::fill(self.pool()?, &job, &Vec::from_iter(bodies)).await?;
            return Ok(job);
        }
        if self.has_outbox {
            // The bare clients create nothing.
            for queue in [&job.from, &job.to] {
                self.service.mq.consume(queue).await?;
            }
        }
        self.service
            .fill(&job.from, bodies.map(Message::text))
            .await?;
        Ok(job)
    }

    /// Returns the rate between the first and the last tenth of the rows, which leaves out both
    /// the connecting and the workers' uneven finish.
    pub async fn check(&self, contender: &Contender, job: &Job) -> Result<f64> {
        let counts = "select count(*), count(distinct body), extract(epoch from
                          percentile_disc(0.9) within group (order by at)
                          - percentile_disc(0.1) within group (order by at))::float8
                      from relayed";
        let (rows, distinct, seconds): (i64, i64, f64) =
            sqlx::query_as(counts).fetch_one(self.pool()?).await?;
        let drain = async |queue| match contender.uses_pgmq {
            true => pgmq::drain(self.pool()?, queue).await,
            false => {
                let text = |it: &Message| it.body.as_text().unwrap_or_default().to_owned();
                self.service.drain(queue, text).await
            }
        };
        let (forwarded, left) = (drain(&job.to).await?, drain(&job.from).await?);
        let different = forwarded.iter().collect::<HashSet<_>>().len();
        let counts = [
            usize::try_from(rows)?,
            usize::try_from(distinct)?,
            forwarded.len(),
            different,
        ];
        // A broker that cannot prepare may bring a message again, to no effect.
        if counts != [job.messages; 4] || !(left.is_empty() || self.has_outbox) {
            let (sent, left) = (job.messages, left.len());
            return Err(format!("{sent} sent and {left} left; rows, distinct rows, messages, distinct messages: {counts:?}").into());
        }
        Ok(0.8 * job.messages as f64 / seconds)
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
