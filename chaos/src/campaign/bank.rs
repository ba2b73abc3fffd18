//! The workload's data. A publisher sends an order of transfers. One trigger debits each
//! transfer's payer and sends the money on in a message, and another credits the payee. So money is
//! conserved only if every message takes effect exactly once.

use std::ops::Range;
use std::sync::Arc;

use handfast_coordinator::participant::{Enlist, Participant};
use handfast_coordinator::{BoxError, Error, Transaction};
use handfast_participants::{Broker, Message, MySql, Postgres};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, Executor, Row};

use super::cluster::Urls;

pub(super) const BROKER: &str = "mq";
pub(super) const DATABASE: &str = "db";

pub(super) const TRANSFERS: &str = "transfers";
/// A joined transfer needs a message from each of these two.
pub(super) const REQUESTS: &str = "requests";
pub(super) const APPROVALS: &str = "approvals";
pub(super) const CREDITS: &str = "credits";
pub(super) const QUEUES: [&str; 4] = [TRANSFERS, REQUESTS, APPROVALS, CREDITS];

/// The property that names a message's transfer, even when its body is unreadable.
pub(super) const ID: &str = "transfer";
pub(super) const JOINED_ONE_IN: u32 = 100;
const POISON_ONE_IN: u32 = 3000;
const ACCOUNTS: i64 = 1_000_000;

/// Nothing is unique but the account, so that a duplicate is stored rather than refused.
pub(super) const TABLES: [&str; 5] = [
    "create table accounts (id bigint primary key, balance bigint not null)",
    "create table orders (id bigint not null)",
    "create table debits (id bigint not null)",
    "create table credits (id bigint not null)",
    "create index debits_by_id on debits (id)",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Sort {
    Plain,
    Joined,
    Unreadable,
    /// Its handler fails, after it has written.
    Refused,
    /// Its handler panics, after it has written.
    Panicking,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Transfer {
    pub(super) id: i64,
    pub(super) sort: Sort,
    pub(super) payer: i64,
    pub(super) payee: i64,
    pub(super) amount: i64,
}

impl Transfer {
    pub(super) fn of(seed: u64, id: i64) -> Self {
        let mut random =
            Xoshiro256PlusPlus::seed_from_u64(seed.rotate_left(32) ^ id.cast_unsigned());
        let sort = if random.random_ratio(1, POISON_ONE_IN) {
            [Sort::Unreadable, Sort::Refused, Sort::Panicking][random.random_range(0..3)]
        } else if random.random_ratio(1, JOINED_ONE_IN) {
            Sort::Joined
        } else {
            Sort::Plain
        };
        Self {
            id,
            sort,
            payer: random.random_range(0..ACCOUNTS),
            payee: random.random_range(0..ACCOUNTS),
            amount: random.random_range(1..=1000),
        }
    }

    pub(super) fn is_poison(&self) -> bool {
        !matches!(self.sort, Sort::Plain | Sort::Joined)
    }

    /// The queues that the publisher sends it to.
    pub(super) fn queues(&self) -> &'static [&'static str] {
        match self.sort {
            Sort::Joined => &[REQUESTS, APPROVALS],
            _ => &[TRANSFERS],
        }
    }

    pub(super) fn message(&self) -> Result<Message, Error> {
        let message = match self.sort {
            Sort::Unreadable => Message::text("{not JSON"),
            Sort::Joined => Message::json(self)?.with_activation(self.id.to_string()),
            _ => Message::json(self)?,
        };
        Ok(message.with_property(ID, self.id))
    }
}

/// Transfers that are published in one transaction. Its first transfer's id is its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Order {
    pub(super) transfers: Range<i64>,
    /// Without a row, the broker commits alone, in one phase.
    pub(super) has_row: bool,
}

#[derive(Clone)]
enum Database {
    Postgres(Postgres),
    MySql(MySql),
}

/// The handles of the two resources, which may be one.
#[derive(Clone)]
pub(super) struct Bank {
    pub(super) broker: Broker,
    database: Database,
}

/// Runs a statement whose columns are all `bigint`, in either database.
macro_rules! numbers {
    ($executor:expr, $sql:expr) => {{
        let rows = $executor
            .fetch_all(sqlx::raw_sql(AssertSqlSafe($sql)))
            .await?;
        let read = rows
            .iter()
            .map(|row| (0..row.len()).map(|column| row.try_get(column)).collect());
        Ok(read.collect::<Result<_, sqlx::Error>>()?)
    }};
}

impl Bank {
    pub(super) fn open(urls: &Urls) -> Result<Self, Error> {
        if urls.database == urls.broker {
            let both = Postgres::open(BROKER, &urls.broker)?;
            return Ok(Self {
                broker: Broker::from(&both),
                database: Database::Postgres(both),
            });
        }
        let database = if MySql::accepts(&urls.database) {
            Database::MySql(MySql::open(DATABASE, &urls.database)?)
        } else {
            Database::Postgres(Postgres::open(DATABASE, &urls.database)?)
        };
        Ok(Self {
            broker: Broker::open(BROKER, &urls.broker)?,
            database,
        })
    }

    pub(super) fn participants(&self) -> Vec<Arc<dyn Participant>> {
        let database = match &self.database {
            Database::Postgres(database) => database.participant(),
            Database::MySql(database) => database.participant(),
        };
        let mut participants = vec![database, self.broker.participant()];
        participants.dedup_by(|one, other| one.name() == other.name());
        participants
    }

    pub(super) async fn inside(
        &self,
        tx: &Transaction,
        sql: String,
    ) -> Result<Vec<Vec<i64>>, BoxError> {
        match &self.database {
            Database::Postgres(database) => numbers!(tx.enlist(database).await?, sql),
            Database::MySql(database) => numbers!(tx.enlist(database).await?, sql),
        }
    }

    /// On a new connection, since the server may have been restarted.
    pub(super) async fn outside(&self, sql: &str) -> crate::Result<Vec<Vec<i64>>> {
        use sqlx::ConnectOptions;
        match &self.database {
            Database::Postgres(database) => {
                numbers!(database.pool().connect_options().connect().await?, sql)
            }
            Database::MySql(database) => {
                numbers!(database.pool().connect_options().connect().await?, sql)
            }
        }
    }

    /// The statement that adds these amounts to these accounts, each of which comes once.
    pub(super) fn adjustment(&self, changes: impl IntoIterator<Item = (i64, i64)>) -> String {
        let rows: Vec<_> = changes
            .into_iter()
            .map(|(account, amount)| format!("({account}, {amount})"))
            .collect();
        let otherwise = match self.database {
            Database::Postgres(_) => {
                "on conflict (id) do update set balance = accounts.balance + excluded.balance"
            }
            Database::MySql(_) => "on duplicate key update balance = balance + values(balance)",
        };
        format!(
            "insert into accounts values {} {otherwise}",
            rows.join(", ")
        )
    }

    /// Takes every connection of the database's pool that comes free, for as long as it is polled.
    pub(super) async fn hog_pool(&self) {
        async fn hog<D: sqlx::Database>(pool: &sqlx::Pool<D>) {
            let mut held = Vec::new();
            while let Ok(connection) = pool.acquire().await {
                held.push(connection);
            }
        }
        match &self.database {
            Database::Postgres(database) => hog(database.pool()).await,
            Database::MySql(database) => hog(database.pool()).await,
        }
    }
}
