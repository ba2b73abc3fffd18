//! `handfast relay` on each commit path with the built-in broker, and what a transaction costs the
//! servers.

use std::time::Duration;

use handfast::sqlx::{self, AssertSqlSafe, Connection, PgConnection};
use handfast_chaos::Proxy;
use handfast_chaos::servers::Postgres as Server;

use crate::contender::Contender;
use crate::job::Setup;
use crate::stage::Stage;
use crate::summary::{print_headings, rate};
use crate::{Result, Settings};

const COUNTED_MESSAGES: usize = 1000;
/// A backend reports its flushes when it exits, a moment after its client has gone.
const STATISTICS_LAG: Duration = Duration::from_millis(500);

pub struct Case {
    pub name: &'static str,
    has_own_broker: bool,
    has_own_log: bool,
}

pub const CASES: [Case; 3] = [
    Case {
        name: "paths/one-phase",
        has_own_broker: false,
        has_own_log: false,
    },
    Case {
        name: "paths/last-resource",
        has_own_broker: true,
        has_own_log: false,
    },
    Case {
        name: "paths/two-phase",
        has_own_broker: true,
        has_own_log: true,
    },
];

/// The servers of the rows, the queues and the log.
struct Servers([Server; 3]);

impl Servers {
    async fn start(counts_statements: bool) -> Result<Self> {
        let start = async || match counts_statements {
            false => Server::start().await,
            true => {
                let builder =
                    Server::builder().set("shared_preload_libraries", "pg_stat_statements");
                let server = builder
                    .set("pg_stat_statements.max", 100_000)
                    .start()
                    .await?;
                server
                    .execute("create extension pg_stat_statements")
                    .await
                    .map(|()| server)
            }
        };
        Ok(Self([start().await?, start().await?, start().await?]))
    }

    /// Fresh databases for the rows, the queues and the log, and a stage on them.
    async fn lay_out(&self, case: &Case) -> Result<([String; 3], Stage)> {
        let [rows, queues, log] = &self.0;
        let db = rows.fresh_database().await?;
        let mq = if case.has_own_broker {
            queues.fresh_database().await?
        } else {
            db.clone()
        };
        let log = if case.has_own_log {
            log.fresh_database().await?
        } else {
            db.clone()
        };
        let stage = Stage::new(&Server::shared().await?.fresh_database().await?, &db, &mq).await?;
        Ok(([db, mq, log], stage))
    }

    /// The statements and the flushes so far, over all the servers.
    async fn totals(&self) -> Result<[f64; 2]> {
        tokio::time::sleep(STATISTICS_LAG).await;
        let mut totals = [0.0; 2];
        for server in &self.0 {
            let mut connection = PgConnection::connect(&server.url()).await?;
            let flushes = match connection.server_version_num() {
                Some(180_000..) => "select sum(fsyncs) from pg_stat_io where object = 'wal'",
                _ => "select wal_sync from pg_stat_wal",
            };
            let sql = format!(
                "select coalesce(sum(calls), 0)::float8, ({flushes})::float8 from pg_stat_statements(false)"
            );
            let (statements, flushes): (f64, f64) = sqlx::query_as(AssertSqlSafe(sql))
                .fetch_one(&mut connection)
                .await?;
            totals = [totals[0] + statements, totals[1] + flushes];
        }
        Ok(totals)
    }
}

/// Round trips, statements and flushes for each transaction of one worker, background work included.
async fn count(servers: &Servers, case: &Case) -> Result<[f64; 3]> {
    let (urls, stage) = servers.lay_out(case).await?;
    let mut proxies = Vec::new();
    for server in &servers.0 {
        proxies.push(Proxy::to_port(server.port()).await?);
    }
    let broker = proxies[usize::from(case.has_own_broker)].url_for(&urls[1]);
    let log = proxies[2 * usize::from(case.has_own_log)].url_for(&urls[2]);
    let setup = Setup {
        broker,
        database: proxies[0].url_for(&urls[0]),
        workers: 1,
        batch: 1,
    };
    let mut contender = Contender::in_rust("relay", &log)?;
    // The first run creates the tables.
    stage.run(&mut contender, &setup, 10).await?;

    let job = stage.prepare(&contender, &setup, COUNTED_MESSAGES).await?;
    let round_trips = || proxies.iter().map(Proxy::round_trips).sum::<u64>() as f64;
    let (before, trips_before) = (servers.totals().await?, round_trips());
    contender.perform(&job).await?;
    let (after, trips) = (servers.totals().await?, round_trips() - trips_before);
    stage.check(&contender, &job).await?;
    Ok([trips, after[0] - before[0], after[1] - before[1]]
        .map(|total| total / COUNTED_MESSAGES as f64))
}

pub async fn run(settings: &Settings) -> Result<()> {
    let cases: Vec<_> = CASES
        .iter()
        .filter(|case| settings.wants(case.name))
        .collect();
    if cases.is_empty() {
        return Ok(());
    }
    let (counted, timed) = (Servers::start(true).await?, Servers::start(false).await?);
    print_headings(
        "Case | Round trips | Statements | Flushes | Messages/s: 1 worker | 8 workers | 8 workers, 64 a batch",
    );
    for case in cases {
        let [round_trips, statements, flushes] = count(&counted, case).await?;
        let ([database, broker, log], stage) = timed.lay_out(case).await?;
        let mut contender = Contender::in_rust("relay", &log)?;
        let mut rates = String::new();
        for (workers, batch) in [(1, 1), (8, 1), (8, 64)] {
            let setup = Setup {
                broker: broker.clone(),
                database: database.clone(),
                workers,
                batch,
            };
            let messages = stage
                .size_run(&mut contender, &setup, settings.seconds)
                .await?;
            let mut runs = Vec::new();
            for _ in 0..settings.rounds {
                runs.push(stage.run(&mut contender, &setup, messages).await?);
            }
            rates += &format!(" {} |", rate(&runs));
        }
        println!(
            "| {} | {round_trips:.1} | {statements:.1} | {flushes:.1} |{rates}",
            case.name
        );
    }
    Ok(())
}
