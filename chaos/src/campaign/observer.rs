//! Reads the servers, over links that no fault touches. While faults last, it changes nothing.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use handfast_coordinator::participant::{Enlist, Participant, PreparedId, within};
use handfast_coordinator::{Coordinator, Error};
use handfast_participants::Postgres;
use handfast_triggers::DeadLetter;
use parking_lot::Mutex;
use serde::Serialize;
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::bank::{Bank, ID, QUEUES, TABLES};
use super::cluster::Urls;
use super::member::SERVICE;
use super::{Bug, Campaign};
use crate::{Result, wait_for};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
const SCAN_TIMEOUT: Duration = Duration::from_secs(10);

/// A message that is in a queue.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Letter {
    /// The queue that it was sent to, even if it is now a dead letter.
    pub(super) queue: &'static str,
    pub(super) transfer: Option<i64>,
    pub(super) fault: Option<String>,
}

/// How many rows of each sort the log holds.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(super) struct LogRows {
    pub(super) aborts: i64,
    /// Finished commits that a dead owner never acknowledged, or whose caller heard "unknown".
    pub(super) kept: i64,
    /// Commit rows that are unfinished, or due to be forgotten.
    pub(super) others: i64,
    pub(super) heuristics: i64,
}

/// All that the servers hold.
#[derive(Debug, Default, Serialize)]
pub(super) struct Holdings {
    pub(super) orders: Vec<i64>,
    pub(super) debits: Vec<i64>,
    pub(super) credits: Vec<i64>,
    pub(super) balances: HashMap<i64, i64>,
    pub(super) dead: Vec<Letter>,
    pub(super) waiting: Vec<Letter>,
    pub(super) prepared: Vec<String>,
    pub(super) log: LogRows,
}

/// The branches that were prepared at two samples in a row, and so were not just in mid-commit.
#[derive(Debug, Default)]
pub(super) struct Doubts {
    pub(super) counts: Vec<(Duration, usize)>,
    /// How long each stayed.
    pub(super) spans: Vec<Duration>,
}

pub(super) struct Observer {
    bank: Bank,
    log: String,
    participants: Vec<std::sync::Arc<dyn Participant>>,
    /// Started for the first read, if the broker cannot be read without one.
    reader: Option<OnceCell<Coordinator>>,
    pub(super) doubts: Mutex<Doubts>,
}

impl Observer {
    /// Also creates the tables, and plants the bug.
    pub(super) async fn set_up(urls: Urls, campaign: &Campaign) -> Result<Self> {
        let bank = Bank::open(&urls)?;
        for table in TABLES {
            bank.outside(table).await?;
        }
        let coordinator = Coordinator::builder(SERVICE, &urls.log).start().await?;
        coordinator.shutdown(Duration::ZERO).await;
        let mut participants = bank.participants();
        if urls.database != urls.log {
            participants.push(Postgres::open("log", &urls.log)?.participant());
        }
        let observer = Self {
            bank,
            log: urls.log,
            participants,
            reader: (!campaign.broker.has_branches()).then(OnceCell::new),
            doubts: Mutex::default(),
        };
        if let Some(sql) = campaign.bug.and_then(Bug::sql) {
            sqlx::raw_sql(AssertSqlSafe(sql))
                .execute(&mut observer.at_log().await?)
                .await?;
        }
        Ok(observer)
    }

    async fn at_log(&self) -> Result<PgConnection> {
        Ok(PgConnection::connect(&self.log).await?)
    }

    /// Waits until the log has recorded its present timeline, with or without a synchronous standby.
    pub(super) async fn lineage_recorded(&self, has_standby: bool) -> Result<()> {
        let sql = "select true from handfast.log where (cardinality(synchronous_standbys) > 0) = $1
                   and timeline = left(pg_walfile_name(pg_current_wal_lsn()), 8)";
        wait_for("the log to notice its standby or its promotion", || async {
            sqlx::query(sql)
                .bind(has_standby)
                .fetch_one(&mut self.at_log().await.ok()?)
                .await
                .ok()
                .map(drop)
        })
        .await
    }

    async fn scan(participant: &dyn Participant) -> Result<Vec<String>> {
        let scan = within(SCAN_TIMEOUT, participant.recover()).await;
        let scan = scan.map_err(|cause| Error::resource(participant.name(), cause))?;
        let names = scan.prepared.into_iter().map(|branch| match branch.id {
            PreparedId::Xid(xid) => xid.to_string(),
            PreparedId::Plain(name) => name,
        });
        Ok(names.collect())
    }

    /// A server that is down is taken to hold what it last did.
    pub(super) async fn keep_sampling(&self, began_at: Instant) {
        let mut first_seen = vec![HashMap::new(); self.participants.len()];
        loop {
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            let scans = join_all(self.participants.iter().map(|it| Self::scan(&**it))).await;
            let (now, mut doubts) = (began_at.elapsed(), self.doubts.lock());
            for (scan, seen) in scans.into_iter().zip(&mut first_seen) {
                let Ok(names) = scan else { continue };
                let listed = names.into_iter().map(|name| {
                    let earlier = seen.remove(&name);
                    (
                        name,
                        earlier.map_or((now, false), |(since, _)| (since, true)),
                    )
                });
                let listed = listed.collect();
                let gone = std::mem::replace(seen, listed).into_values();
                doubts.spans.extend(
                    gone.filter(|(_, lingered)| *lingered)
                        .map(|(since, _)| now - since),
                );
            }
            let lingering = first_seen
                .iter()
                .flat_map(HashMap::values)
                .filter(|(_, lingered)| *lingered);
            doubts.counts.push((now, lingering.count()));
        }
    }

    /// Reads everything but the waiting messages. Dead letters are consumed, and so add up.
    pub(super) async fn read(&self, holdings: &mut Holdings) -> Result<()> {
        let scans = try_join_all(self.participants.iter().map(|it| Self::scan(&**it)));
        holdings.prepared = scans.await?.concat();
        holdings.log = self.log_rows().await?;
        self.drain(true, &mut holdings.dead).await?;
        let ids = async |table| self.bank.outside(&format!("select id from {table}")).await;
        holdings.orders = ids("orders").await?.concat();
        holdings.debits = ids("debits").await?.concat();
        holdings.credits = ids("credits").await?.concat();
        let accounts = self
            .bank
            .outside("select id, balance from accounts")
            .await?;
        holdings.balances = accounts.iter().map(|row| (row[0], row[1])).collect();
        Ok(())
    }

    /// Empties the dead-letter queues, or the others.
    pub(super) async fn drain(&self, is_dead: bool, letters: &mut Vec<Letter>) -> Result<()> {
        if let Some(reader) = &self.reader {
            // Only a consumer with the history can tell a repeat that will be dropped from a message.
            let builder = Coordinator::builder("observer", &self.log).register(&self.bank.broker);
            reader.get_or_try_init(|| builder.start()).await?;
        }
        for queue in QUEUES {
            let name = if is_dead {
                DeadLetter::queue_for(&queue.into())
            } else {
                queue.to_owned()
            };
            let mut consumer = self.bank.broker.consume(name).await?;
            loop {
                let batch = consumer
                    .receive_batch(1000, Duration::from_millis(20))
                    .await?;
                if !batch.is_empty() {
                    consumer.acknowledge(&batch).await?;
                } else if consumer.is_drained().await? {
                    break;
                }
                letters.extend(batch.iter().map(|delivery| {
                    let letter = DeadLetter::read(delivery.message().clone());
                    let transfer = letter.message.properties.get(ID).and_then(|id| id.as_i64());
                    Letter {
                        queue,
                        transfer,
                        fault: letter.fault_type,
                    }
                }));
            }
        }
        Ok(())
    }

    async fn log_rows(&self) -> Result<LogRows> {
        let sql = "
            select count(*) filter (where not is_commit), count(*) filter (where is_commit and stays),
                count(*) filter (where is_commit and stays is not true), (select count(*) from handfast.heuristics)
            from (select is_commit, is_kept or is_finished
                    and (sequence >= next_sequence or sequence = any (open_sequences)) as stays
                from handfast.decisions left join handfast.incarnations on id = incarnation) decisions";
        let (aborts, kept, others, heuristics) = sqlx::query_as(sql)
            .fetch_one(&mut self.at_log().await?)
            .await?;
        Ok(LogRows {
            aborts,
            kept,
            others,
            heuristics,
        })
    }

    /// The log's tables, as evidence.
    pub(super) async fn dump_log(&self) -> Result<String> {
        let tables = ["log", "incarnations", "decisions", "heuristics"];
        let selects = tables
            .map(|table| format!("select '{table} ' || to_jsonb(t)::text from handfast.{table} t"));
        let rows = sqlx::query_scalar(AssertSqlSafe(selects.join(" union all ")));
        let rows: Vec<String> = rows.fetch_all(&mut self.at_log().await?).await?;
        Ok(rows.join("\n"))
    }
}
