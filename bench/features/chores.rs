//! The features that are timed as a whole.

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::time::Instant;

use handfast::sqlx::{self, AssertSqlSafe, Connection, PgConnection};
use handfast_chaos::backlog::leave_in_doubt;

use super::order;
use super::site::{Layout, Servers, Site};
use crate::Result;

const QUEUE: &str = "lines";

#[derive(Clone, Copy)]
pub enum Chore {
    /// Of this many lines.
    SendAndReceive,
    /// Then one send, and stopping, on a log that holds this many abort rows.
    StartUp,
    /// Of this many branches.
    Recovery,
}

pub const CHORES: [(&str, usize, Chore); 3] = [
    ("send-and-receive", 100_000, Chore::SendAndReceive),
    ("start-up", 10_000, Chore::StartUp),
    ("recovery", 1000, Chore::Recovery),
];

impl Chore {
    pub async fn time(self, servers: &Servers, size: usize, uses_command: bool) -> Result<String> {
        let site = servers.site(Layout::TwoPhase).await?;
        site.service().await?.stop().await?;
        match self {
            Self::SendAndReceive if uses_command => pipe_lines(&site, size).await,
            Self::SendAndReceive => pass_messages(&site, size).await,
            Self::StartUp => start_up(&site, size, uses_command).await,
            Self::Recovery => recover(&site, size, uses_command).await,
        }
    }
}

async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<(String, T)> {
    let began_at = Instant::now();
    let done = work.await?;
    Ok((format!("{:.2} s", began_at.elapsed().as_secs_f64()), done))
}

fn expect(what: &str, found: usize, wanted: usize) -> Result<()> {
    match found == wanted {
        true => Ok(()),
        false => Err(format!("{found} {what}, where there should be {wanted}").into()),
    }
}

async fn pass_messages(site: &Site, count: usize) -> Result<String> {
    let service = site.service().await?;
    let (sending, ()) = timed(service.fill(QUEUE, (0..count).map(order))).await?;
    let (receiving, received) = timed(service.drain(QUEUE, |_| ())).await?;
    expect("messages", received.len(), count)?;
    service.stop().await?;
    Ok(format!("{sending}; {receiving}"))
}

async fn pipe_lines(site: &Site, count: usize) -> Result<String> {
    let line = |number| order(number).body.as_text().unwrap_or_default().to_owned();
    let mut file = BufWriter::new(std::fs::File::create(site.folder.path().join("in"))?);
    (0..count).try_for_each(|number| writeln!(file, "{}", line(number)))?;
    file.flush()?;
    let queue = site.address(QUEUE);
    let (sending, sender) = timed(site.command(&["send", &queue, "in"])).await?;
    let (receiving, receiver) = timed(site.command(&["receive", &queue, "--until-empty"])).await?;
    let printed = BufReader::new(std::fs::File::open(site.folder.path().join("out"))?).lines();
    let mut lines = 0;
    for printed in printed {
        if printed? != line(lines) {
            return Err(format!("line {lines} is not what was sent").into());
        }
        lines += 1;
    }
    expect("lines", lines, count)?;
    let [sender, receiver] = [sender, receiver].map(|bytes| bytes / 1_000_000);
    Ok(format!(
        "{sending}, {sender} MB; {receiving}, {receiver} MB"
    ))
}

async fn start_up(site: &Site, rows: usize, uses_command: bool) -> Result<String> {
    let aborts = format!(
        "insert into handfast.decisions (incarnation, sequence, is_commit)
         select n / 100, n, false from generate_series(1, {rows}) n"
    );
    let mut log = PgConnection::connect(&site.log).await?;
    sqlx::raw_sql(AssertSqlSafe(aborts))
        .execute(&mut log)
        .await?;
    std::fs::write(site.folder.path().join("in"), "one line")?;
    let start = async || match uses_command {
        true => site
            .command(&["send", &site.address(QUEUE), "in"])
            .await
            .map(drop),
        false => {
            let service = site.service().await?;
            service.fill(QUEUE, std::iter::once(order(0))).await?;
            service.stop().await
        }
    };
    // The first start creates the queue's tables.
    start().await?;
    Ok(timed(start()).await?.0)
}

async fn recover(site: &Site, branches: usize, uses_command: bool) -> Result<String> {
    leave_in_doubt(&site.log, &site.db, branches).await?;
    let recovery = async {
        if uses_command {
            return site.command(&["recover"]).await.map(drop);
        }
        let service = site.service().await?;
        service.coordinator.recover().await?;
        service.stop().await
    };
    let (time, ()) = timed(recovery).await?;
    let counts = "select count(*), (select count(*) from pg_prepared_xacts) from t";
    let mut db = PgConnection::connect(&site.db).await?;
    let (rows, prepared): (i64, i64) = sqlx::query_as(counts).fetch_one(&mut db).await?;
    expect("rows", rows.try_into()?, branches / 2)?;
    expect("prepared branches", prepared.try_into()?, 0)?;
    Ok(time)
}
