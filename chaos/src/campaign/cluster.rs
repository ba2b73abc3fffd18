//! A campaign's servers, and the proxies in front of them. Each kind of server is known only here.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::ValueEnum;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::crew::MEMBERS;
use crate::servers::{ActiveMq, Flavor, MySql, Nats, Postgres, Product, RabbitMq, Replication};
use crate::{Error, Proxy, Result};

/// Nothing can listen here, so a proxy resets its clients.
const NO_PORT: u16 = 0;

/// Artemis hides what a killed worker's unprepared branch had acknowledged for this long. It must
/// be well above the workers' timeout, and below the checker's patience.
const ARTEMIS_TIMEOUT: Duration = Duration::from_secs(30);

/// A broker that a campaign can start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum BrokerKind {
    /// The built-in broker, on a Postgres server of its own
    Postgres,
    /// ActiveMQ Classic
    Activemq,
    /// ActiveMQ Artemis
    Artemis,
    /// RabbitMQ
    Rabbitmq,
    /// NATS JetStream
    Nats,
}

impl BrokerKind {
    /// Otherwise its share of a transaction is rows in the log's database.
    pub(super) fn has_branches(self) -> bool {
        !matches!(self, Self::Rabbitmq | Self::Nats)
    }
}

/// Where a campaign keeps its accounts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum DatabaseKind {
    /// A Postgres server of its own: two-phase commits
    Postgres,
    /// The log's database: last-resource commits
    Log,
    /// The built-in broker's database: one-phase commits
    Broker,
    /// MariaDB
    Mariadb,
    /// MySQL
    Mysql,
}

impl DatabaseKind {
    /// Whether the two can run together. Only the built-in broker has a database.
    pub fn suits(self, broker: BrokerKind) -> bool {
        self != Self::Broker || broker == BrokerKind::Postgres
    }

    /// The role of the server that holds the accounts.
    pub(super) fn host(self) -> Role {
        match self {
            Self::Log => Role::Log,
            Self::Broker => Role::Broker,
            _ => Role::Database,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    Log,
    Database,
    Broker,
}

impl Role {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Log => "log",
            Self::Database => "database",
            Self::Broker => "broker",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Postgres,
    MySql(Flavor),
    ActiveMq(Product),
    RabbitMq,
    Nats,
}

/// The servers of a pair.
pub(super) fn layout(broker: BrokerKind, database: DatabaseKind) -> Vec<(Role, Kind)> {
    let broker = match broker {
        BrokerKind::Postgres => Kind::Postgres,
        BrokerKind::Activemq => Kind::ActiveMq(Product::Classic),
        BrokerKind::Artemis => Kind::ActiveMq(Product::Artemis),
        BrokerKind::Rabbitmq => Kind::RabbitMq,
        BrokerKind::Nats => Kind::Nats,
    };
    let database = match database {
        DatabaseKind::Log | DatabaseKind::Broker => None,
        DatabaseKind::Postgres => Some(Kind::Postgres),
        DatabaseKind::Mariadb => Some(Kind::MySql(Flavor::MariaDb)),
        DatabaseKind::Mysql => Some(Kind::MySql(Flavor::MySql)),
    };
    let mut servers = vec![(Role::Log, Kind::Postgres), (Role::Broker, broker)];
    servers.extend(database.map(|kind| (Role::Database, kind)));
    servers
}

impl Kind {
    /// Bytes that mark the requests which decide an outcome. The empty pattern marks any request.
    pub(super) fn telling_requests(self) -> &'static [&'static str] {
        match self {
            Self::Postgres => &["prepare transaction", "commit prepared", "commit;"],
            Self::MySql(_) => &["XA PREPARE", "XA COMMIT"],
            // The format id, which every xid starts with.
            Self::ActiveMq(_) => &["HFST", ""],
            // A publish, and the class and method of an acknowledgement.
            Self::RabbitMq => &["Handfast-Message", "\0\x3c\0\x50"],
            Self::Nats => &["Handfast-Message", "+ACK", "MSG.NEXT"],
        }
    }
}

enum Server {
    Postgres(Postgres),
    MySql(MySql),
    ActiveMq(ActiveMq),
    RabbitMq(RabbitMq),
    Nats(Nats),
}

/// Calls a method that every kind of server has.
macro_rules! on_any {
    ($server:expr, $it:ident => $call:expr) => {
        match $server {
            Server::Postgres($it) => $call,
            Server::MySql($it) => $call,
            Server::ActiveMq($it) => $call,
            Server::RabbitMq($it) => $call,
            Server::Nats($it) => $call,
        }
    };
}

impl Server {
    /// Returns the server and its URL.
    async fn start(kind: Kind) -> Result<(String, Self)> {
        Ok(match kind {
            Kind::Postgres => {
                let server = Postgres::builder()
                    .set("max_connections", 400)
                    .set("log_lock_waits", "on")
                    .start()
                    .await?;
                (server.url(), Self::Postgres(server))
            }
            Kind::MySql(flavor) => {
                let server = MySql::start(flavor).await?;
                (server.fresh_database().await?, Self::MySql(server))
            }
            Kind::ActiveMq(product) => {
                let server = ActiveMq::builder(product)
                    .transaction_timeout(ARTEMIS_TIMEOUT)
                    .start()
                    .await?;
                (server.url(), Self::ActiveMq(server))
            }
            Kind::RabbitMq => {
                let server = RabbitMq::start().await?;
                (server.url(), Self::RabbitMq(server))
            }
            Kind::Nats => {
                let server = Nats::start().await?;
                (server.url(), Self::Nats(server))
            }
        })
    }
}

/// The URLs by which one process reaches the servers. They hold passwords.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Urls {
    pub(super) log: String,
    pub(super) database: String,
    pub(super) broker: String,
}

/// One server. Faults on it take turns.
pub(super) struct Node {
    server: Mutex<Server>,
    url: String,
    /// One for each member, so that it alone can be cut off, and a last one for the observer.
    pub(super) links: Vec<Proxy>,
}

impl Node {
    async fn start(kind: Kind) -> Result<Self> {
        let (url, server) = Server::start(kind).await?;
        let links = try_join_all((0..=MEMBERS).map(|_| Proxy::to(&url))).await?;
        Ok(Self {
            server: Mutex::new(server),
            url,
            links,
        })
    }

    pub(super) async fn crash(&self, downtime: Duration, fired: impl FnOnce()) -> Result<()> {
        let server = self.server.lock().await;
        on_any!(&*server, it => it.crash().await)?;
        fired();
        tokio::time::sleep(downtime).await;
        // MySQL takes a password without TLS only once its launcher has logged in again.
        let is_shielded = matches!(&*server, Server::MySql(it) if it.flavor() == Flavor::MySql);
        if is_shielded {
            self.retarget(NO_PORT);
        }
        on_any!(&*server, it => it.restart().await)?;
        self.retarget(on_any!(&*server, it => it.port()));
        Ok(())
    }

    fn retarget(&self, port: u16) {
        for link in &self.links {
            link.retarget(port);
        }
    }

    /// Gives a Postgres server a synchronous standby, crashes it once `is_noticed`, and promotes
    /// the standby in its place. No other fault strikes that until `is_accepted`.
    pub(super) async fn fail_over(
        &self,
        is_noticed: impl Future<Output = Result<()>>,
        is_accepted: impl Future<Output = Result<()>>,
        fired: impl FnOnce(),
    ) -> Result<()> {
        let mut server = self.server.lock().await;
        let Server::Postgres(primary) = &*server else {
            return Err(std::io::Error::other("only Postgres has a standby").into());
        };
        let standby = primary.standby(Replication::Synchronous).await?;
        is_noticed.await?;
        primary.crash().await?;
        fired();
        standby.promote().await?;
        self.retarget(standby.port());
        let primary = std::mem::replace(&mut *server, Server::Postgres(standby));
        // Removing its folder can take seconds, and the proxies share this runtime.
        tokio::task::spawn_blocking(|| drop(primary));
        is_accepted.await
    }

    /// Whether it is being restarted or replaced.
    pub(super) fn is_struck(&self) -> bool {
        self.server.try_lock().is_err()
    }

    pub(super) async fn log(&self) -> String {
        on_any!(&*self.server.lock().await, it => it.log())
    }
}

pub(super) struct Cluster {
    pub(super) nodes: BTreeMap<Role, Node>,
    accounts: Role,
}

impl Cluster {
    pub(super) async fn start(broker: BrokerKind, database: DatabaseKind) -> Result<Self> {
        if !database.suits(broker) {
            let mistake = "only the built-in broker has a database to keep the accounts in";
            return Err(handfast_coordinator::Error::Config(mistake.into()).into());
        }
        let servers = layout(broker, database).into_iter();
        let nodes =
            servers.map(async |(role, kind)| Ok::<_, Error>((role, Node::start(kind).await?)));
        Ok(Self {
            nodes: try_join_all(nodes).await?.into_iter().collect(),
            accounts: database.host(),
        })
    }

    /// The URLs for a member, or with [`MEMBERS`] for the observer.
    pub(super) fn urls(&self, member: usize) -> Urls {
        let url = |role| {
            let node: &Node = &self.nodes[&role];
            node.links[member].url_for(&node.url)
        };
        Urls {
            log: url(Role::Log),
            database: url(self.accounts),
            broker: url(Role::Broker),
        }
    }
}
