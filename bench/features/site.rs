//! Fresh databases for one run, and the command configured for them.

use std::process::Stdio;
use std::time::Duration;

use handfast_chaos::servers::{Flavor, MySql, Nats, Postgres, RabbitMq};
use tempfile::TempDir;
use tokio::process::Command;
use tokio::sync::OnceCell;

use crate::Result;
use crate::contender::memory;
use crate::service::Service;

pub const WORKERS: usize = 4;
const MEMORY_INTERVAL: Duration = Duration::from_millis(20);

/// Where the rows and the queues are.
#[derive(Clone, Copy)]
pub enum Layout {
    OnePhase,
    LastResource,
    TwoPhase,
    MariaDb,
    MySql,
    RabbitMq,
    Nats,
}

/// Each but Postgres starts when it is first needed.
pub struct Servers {
    postgres: Postgres,
    mariadb: OnceCell<MySql>,
    mysql: OnceCell<MySql>,
    rabbitmq: OnceCell<RabbitMq>,
    nats: OnceCell<Nats>,
}

pub struct Site {
    pub log: String,
    pub db: String,
    mq: String,
    pub folder: TempDir,
}

impl Servers {
    pub async fn start() -> Result<Self> {
        let postgres = Postgres::builder()
            .set("max_connections", 400)
            .set("max_prepared_transactions", 10_000);
        Ok(Self {
            postgres: postgres.start().await?,
            mariadb: OnceCell::new(),
            mysql: OnceCell::new(),
            rabbitmq: OnceCell::new(),
            nats: OnceCell::new(),
        })
    }

    pub async fn site(&self, layout: Layout) -> Result<Site> {
        let fresh = || self.postgres.fresh_database();
        let log = fresh().await?;
        let db = match layout {
            Layout::TwoPhase => fresh().await?,
            Layout::MariaDb => fresh_database(&self.mariadb, Flavor::MariaDb).await?,
            Layout::MySql => fresh_database(&self.mysql, Flavor::MySql).await?,
            _ => log.clone(),
        };
        let mq = match layout {
            Layout::OnePhase => db.clone(),
            Layout::RabbitMq => self.rabbitmq.get_or_try_init(RabbitMq::start).await?.url(),
            Layout::Nats => self.nats.get_or_try_init(Nats::start).await?.url(),
            _ => fresh().await?,
        };
        let mut config = format!("log = {log:?}\n[resources]\ndb = {db:?}\n");
        config.extend((mq != db).then(|| format!("mq = {mq:?}\n")));
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join("handfast.toml"), config)?;
        Ok(Site {
            log,
            db,
            mq,
            folder,
        })
    }
}

async fn fresh_database(server: &OnceCell<MySql>, flavor: Flavor) -> Result<String> {
    let server = server.get_or_try_init(|| MySql::start(flavor)).await?;
    Ok(server.fresh_database().await?)
}

impl Site {
    pub async fn service(&self) -> Result<Service> {
        Service::start(&self.log, &self.db, &self.mq, WORKERS).await
    }

    /// A queue, as the command names it.
    pub fn address(&self, queue: &str) -> String {
        format!("{}/{queue}", if self.mq == self.db { "db" } else { "mq" })
    }

    /// Runs the command with its output in the file `out`, and returns its peak memory in bytes.
    pub async fn command(&self, arguments: &[&str]) -> Result<u64> {
        let program =
            std::env::var("HANDFAST_PROGRAM").map_err(|_| "run this through ./dev bench")?;
        let file = |name| std::fs::File::create(self.folder.path().join(name));
        let mut command = Command::new(program);
        command
            .args(arguments)
            .current_dir(&self.folder)
            .kill_on_drop(true);
        let mut child = command
            .stdin(Stdio::null())
            .stdout(file("out")?)
            .stderr(file("errors")?)
            .spawn()?;
        let (pid, mut peak) = (child.id().ok_or("the command has no id")?, 0);
        loop {
            peak = memory(pid, "VmHWM:").unwrap_or(peak);
            match tokio::time::timeout(MEMORY_INTERVAL, child.wait()).await {
                Ok(Ok(status)) if status.success() => return Ok(peak),
                Ok(_) => {
                    return Err(std::fs::read_to_string(self.folder.path().join("errors"))?.into());
                }
                Err(_) => {}
            }
        }
    }
}
