//! The relay on pgmq, in one local transaction, on a connection of each worker's own.

use std::time::{Duration, Instant};

use handfast::sqlx::{self, AssertSqlSafe, Connection, PgConnection, PgPool};

use super::{Tally, in_parallel};
use crate::Result;
use crate::job::Job;

const READ: &str = "select msg_id, message #>> '{}' from pgmq.read($1, 30, $2)";
/// This deletes as it reads, and so keeps no count of deliveries.
const POP: &str = "select msg_id, message #>> '{}' from pgmq.pop($1, $2)";
const SEND: &str = "select pgmq.send($1, to_jsonb(($2::text[])[1]), null, clock_timestamp())";
const SEND_BATCH: &str = "select pgmq.send_batch($1, \
    array(select to_jsonb(body) from unnest($2::text[]) body), null, clock_timestamp())";

pub async fn install(pool: &PgPool) -> Result<()> {
    let path = std::env::var("HANDFAST_PGMQ_SQL").map_err(|_| "run this through ./dev bench")?;
    let sql = AssertSqlSafe(std::fs::read_to_string(path)?);
    sqlx::raw_sql(sql).execute(pool).await?;
    Ok(())
}

pub async fn fill(pool: &PgPool, job: &Job, bodies: &[String]) -> Result<()> {
    for queue in [&job.from, &job.to] {
        sqlx::query("select pgmq.create($1)")
            .bind(queue)
            .execute(pool)
            .await?;
    }
    sqlx::query(SEND_BATCH)
        .bind(&job.from)
        .bind(bodies)
        .execute(pool)
        .await?;
    // Without statistics it would plan for an empty table.
    let analyze = AssertSqlSafe(format!("analyze pgmq.q_{}", job.from));
    sqlx::raw_sql(analyze).execute(pool).await?;
    Ok(())
}

/// Returns a queue's bodies, and drops it.
pub async fn drain(pool: &PgPool, queue: &str) -> Result<Vec<String>> {
    let bodies = AssertSqlSafe(format!("select message #>> '{{}}' from pgmq.q_{queue}"));
    let bodies = sqlx::query_scalar(bodies).fetch_all(pool).await?;
    sqlx::query("select pgmq.drop_queue($1)")
        .bind(queue)
        .execute(pool)
        .await?;
    Ok(bodies)
}

pub async fn perform(job: &Job, pops: bool) -> Result<Vec<Duration>> {
    in_parallel(job, |job, tally| work(job, tally, pops)).await
}

async fn work(job: Job, mut tally: Tally, pops: bool) -> Result<Tally> {
    let mut connection = PgConnection::connect(&job.setup.database).await?;
    let batch = i32::try_from(job.setup.batch)?;
    while tally.has_work() {
        let (began_at, mut tx) = (Instant::now(), connection.begin().await?);
        let take = sqlx::query_as(if pops { POP } else { READ })
            .bind(&job.from)
            .bind(batch);
        let taken: Vec<(i64, String)> = take.fetch_all(&mut *tx).await?;
        let (ids, bodies): (Vec<_>, Vec<_>) = taken.into_iter().unzip();
        if ids.is_empty() {
            continue;
        }
        let insert = sqlx::query("insert into relayed (body) select unnest($1)").bind(&bodies);
        insert.execute(&mut *tx).await?;
        let send = sqlx::query(if batch == 1 { SEND } else { SEND_BATCH });
        send.bind(&job.to).bind(&bodies).execute(&mut *tx).await?;
        if !pops {
            let delete = sqlx::query("select pgmq.delete($1, $2::bigint[])");
            delete.bind(&job.from).bind(&ids).execute(&mut *tx).await?;
        }
        tx.commit().await?;
        tally.note(ids.len(), began_at);
    }
    Ok(tally)
}
