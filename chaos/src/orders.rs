//! A workload for real processes: numbered orders go from one queue into a table and on to another
//! queue, and are counted afterwards from the servers' data.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use handfast_coordinator::participant::{Enlist, Participant, PreparedId};
use handfast_coordinator::{Coordinator, LogId, Xid};
use handfast_participants::{Broker, MySql, Postgres};
use sqlx::{AssertSqlSafe, ConnectOptions};
use tokio::process::Command;

use crate::servers::process::{Process, random_word};
use crate::{Result, Worker};

/// The name of the broker's resource.
pub const BROKER: &str = "mq";
/// The name of the database's resource, unless it is the broker's.
pub const DATABASE: &str = "db";

/// The URLs of a workload's servers. They decide the commit path.
#[derive(Clone)]
pub struct Layout {
    /// The Postgres database of the decision log.
    pub log: String,
    /// The broker.
    pub broker: String,
    /// The database for the rows. The log's URL gives the last-resource path. The broker's URL, or
    /// none at all, gives the one-phase path.
    pub database: Option<String>,
}

/// One run of the workload. It has a log, a table and queues of its own, so runs can share servers.
pub struct Orders {
    program: PathBuf,
    /// Only for its folder, which goes however this process ends.
    home: Process,
    name: String,
    log: LogId,
    table: Option<Table>,
    participants: Vec<Arc<dyn Participant>>,
    sent: usize,
}

struct Table {
    resource: &'static str,
    database: Database,
}

enum Database {
    Postgres(Postgres),
    MySql(MySql),
}

/// What became of the orders.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tally {
    /// Messages put in the first queue.
    pub sent: usize,
    /// Rows in the table.
    pub stored: usize,
    /// Messages in the second queue.
    pub forwarded: usize,
    /// Orders that lack their row or their message.
    pub lost: usize,
    /// Orders with more than one of either.
    pub duplicated: usize,
}

impl Orders {
    /// Sets up a run of `program`, the `handfast` binary, and sends `count` orders.
    pub async fn place(program: &Path, layout: &Layout, count: usize) -> Result<Self> {
        let name = format!("orders_{}", random_word());
        let builder = Coordinator::builder("orders", &layout.log).schema(&name);
        let coordinator = builder.start().await?;
        coordinator.shutdown(std::time::Duration::ZERO).await;

        let mut participants = vec![Broker::open(BROKER, &layout.broker)?.participant()];
        let mut config = format!(
            "log = {:?}\nschema = {name:?}\n[resources]\n{BROKER} = {:?}\n",
            layout.log, layout.broker
        );
        let mut table = None;
        if let Some(url) = &layout.database {
            let resource = if *url == layout.broker {
                BROKER
            } else {
                DATABASE
            };
            let database = Database::open(resource, url)?;
            // No key, so that a duplicate is stored and counted rather than refused.
            database
                .query(format!("create table {name} (body text)"))
                .await?;
            if resource == DATABASE {
                config += &format!("{DATABASE} = {url:?}\n");
                participants.push(database.participant());
            }
            table = Some(Table { resource, database });
        }
        let orders = Self {
            program: program.to_owned(),
            home: Process::new("orders")?,
            name,
            log: coordinator.log_id(),
            table,
            participants,
            sent: count,
        };
        orders.home.write("handfast.toml", config)?;
        let mut send = orders.run(["send", &orders.queue("in")])?;
        send.write(
            (0..count)
                .map(|number| body(number) + "\n")
                .collect::<String>(),
        )
        .await?;
        send.close_input();
        send.succeeds().await?;
        Ok(orders)
    }

    /// Starts the binary with this run's configuration.
    pub fn run<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Result<Worker> {
        let mut command = Command::new(&self.program);
        Worker::spawn(command.current_dir(self.home.folder()).args(arguments))
    }

    /// Starts a `handfast worker` that relays orders until none is left, with any more `options`.
    pub fn relay(&self, options: &[&str]) -> Result<Worker> {
        let (from, to) = (self.queue("in"), self.queue("out"));
        let mut arguments = vec!["worker", &from, &to, "--until-empty"];
        let insert;
        if let Some(table) = &self.table {
            let placeholder = match table.database {
                Database::Postgres(_) => "$1",
                Database::MySql(_) => "?",
            };
            insert = format!("insert into {} values ({placeholder})", self.name);
            arguments.extend(["--db", table.resource, "--sql", &insert]);
        }
        self.run(arguments.into_iter().chain(options.iter().copied()))
    }

    /// Starts a worker that never gets a message, and so does nothing but recover.
    pub fn bystander(&self) -> Result<Worker> {
        self.run(["worker", &self.queue("empty"), &self.queue("out")])
    }

    /// This run's prepared branches, as the servers list them now.
    pub async fn prepared(&self) -> Result<Vec<Xid>> {
        let mut xids = Vec::new();
        for participant in &self.participants {
            let scan = participant.recover().await;
            let scan = scan.map_err(|cause| {
                handfast_coordinator::Error::resource(participant.name(), cause)
            })?;
            xids.extend(
                scan.prepared
                    .into_iter()
                    .filter_map(|branch| match branch.id {
                        PreparedId::Xid(xid) if xid.origin()?.0 == self.log => Some(xid),
                        _ => None,
                    }),
            );
        }
        Ok(xids)
    }

    /// The bodies in the table, if there is one.
    pub async fn stored(&self) -> Result<Option<Vec<String>>> {
        let Some(table) = &self.table else {
            return Ok(None);
        };
        let sql = format!("select body from {}", self.name);
        table.database.query(sql).await.map(Some)
    }

    /// Reads the table, and empties the second queue.
    pub async fn tally(&self) -> Result<Tally> {
        let mut receive = self.run(["receive", &self.queue("out"), "--until-empty"])?;
        receive.succeeds().await?;
        let rows = self.stored().await?;
        Ok(Tally::of(self.sent, rows.as_deref(), &receive.lines("")))
    }

    fn queue(&self, role: &str) -> String {
        format!("{BROKER}/{}.{role}", self.name)
    }
}

impl Database {
    fn open(name: &str, url: &str) -> Result<Self> {
        Ok(if MySql::accepts(url) {
            Self::MySql(MySql::open(name, url)?)
        } else {
            Self::Postgres(Postgres::open(name, url)?)
        })
    }

    fn participant(&self) -> Arc<dyn Participant> {
        match self {
            Self::Postgres(database) => database.participant(),
            Self::MySql(database) => database.participant(),
        }
    }

    /// On a new connection, since the server may have been restarted.
    async fn query(&self, sql: String) -> Result<Vec<String>> {
        let sql = AssertSqlSafe(sql);
        Ok(match self {
            Self::Postgres(database) => {
                let mut connection = database.pool().connect_options().connect().await?;
                sqlx::query_scalar(sql).fetch_all(&mut connection).await?
            }
            Self::MySql(database) => {
                let mut connection = database.pool().connect_options().connect().await?;
                sqlx::query_scalar(sql).fetch_all(&mut connection).await?
            }
        })
    }
}

impl Tally {
    fn of(sent: usize, rows: Option<&[String]>, messages: &[String]) -> Self {
        let (in_table, in_queue) = (copies(rows.unwrap_or(messages)), copies(messages));
        let copies_of = |number| {
            [&in_table, &in_queue].map(|place| place.get(&*body(number)).copied().unwrap_or(0))
        };
        let orders = || (0..sent).map(copies_of);
        Self {
            sent,
            stored: rows.map_or(0, <[String]>::len),
            forwarded: messages.len(),
            lost: orders().filter(|copies| copies.contains(&0)).count(),
            duplicated: orders()
                .filter(|copies| copies.iter().any(|&count| count > 1))
                .count(),
        }
    }
}

fn body(number: usize) -> String {
    format!(r#"{{"order":{number}}}"#)
}

fn copies(bodies: &[String]) -> HashMap<&str, usize> {
    let mut copies = HashMap::new();
    for body in bodies {
        *copies.entry(body.as_str()).or_default() += 1;
    }
    copies
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_and_a_duplicate_do_not_cancel_out() {
        let (whole, broken) = ([0, 1, 2].map(body), [0, 0, 2].map(body));
        for (rows, messages) in [(&whole, &broken), (&broken, &whole)] {
            let tally = Tally::of(3, Some(rows), messages);
            assert_eq!((tally.lost, tally.duplicated), (1, 1));
        }
    }
}
