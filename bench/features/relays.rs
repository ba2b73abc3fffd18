//! The features that are a relay with something added: 4 workers, and 64 messages a batch.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use handfast::sqlx::{self, AssertSqlSafe};
use handfast::{
    Condition, Destination, Fault, Joined, Message, Relay, RelayDatabase, Source, Transaction,
    Trigger,
};

use super::order;
use super::site::{Layout, Servers, Site, WORKERS};
use crate::Result;
use crate::service::Service;

const BATCH: usize = 64;
const SUBSCRIPTIONS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    Plain,
    /// Each message goes on to a topic with four subscriptions.
    Topic,
    /// A hundred of them.
    Groups,
    /// Of two messages each.
    Joins,
    /// Every message is sent twice.
    History,
    /// The database refuses every body.
    DeadLetters,
    Body(usize),
    Processes(usize),
}

pub struct Feature {
    pub name: &'static str,
    /// In messages.
    pub usual: usize,
    layout: Layout,
    shape: Shape,
}

const fn feature(name: &'static str, usual: usize, layout: Layout, shape: Shape) -> Feature {
    Feature {
        name,
        usual,
        layout,
        shape,
    }
}

pub const FEATURES: [Feature; 17] = [
    feature("one-phase", 5000, Layout::OnePhase, Shape::Plain),
    feature("last-resource", 5000, Layout::LastResource, Shape::Plain),
    feature("two-phase", 5000, Layout::TwoPhase, Shape::Plain),
    feature("mariadb", 3000, Layout::MariaDb, Shape::Plain),
    feature("mysql", 3000, Layout::MySql, Shape::Plain),
    feature("rabbitmq", 2000, Layout::RabbitMq, Shape::Plain),
    feature("nats", 2000, Layout::Nats, Shape::Plain),
    feature("topics", 2000, Layout::OnePhase, Shape::Topic),
    feature("groups", 2000, Layout::OnePhase, Shape::Groups),
    feature("joins", 2000, Layout::OnePhase, Shape::Joins),
    feature("history", 5000, Layout::OnePhase, Shape::History),
    feature("dead-letters", 200, Layout::OnePhase, Shape::DeadLetters),
    feature("empty-bodies", 5000, Layout::OnePhase, Shape::Body(0)),
    feature("64kb-bodies", 200, Layout::OnePhase, Shape::Body(64_000)),
    feature("5mb-bodies", 4, Layout::OnePhase, Shape::Body(5_000_000)),
    feature("2-processes", 5000, Layout::TwoPhase, Shape::Processes(2)),
    feature("4-processes", 5000, Layout::TwoPhase, Shape::Processes(4)),
];

impl Feature {
    /// Messages a second, or `None` if the command does not offer this.
    pub async fn rate(
        &self,
        servers: &Servers,
        scale: usize,
        uses_command: bool,
    ) -> Result<Option<f64>> {
        if uses_command && matches!(self.shape, Shape::Joins | Shape::History) {
            return Ok(None);
        }
        let (site, count) = (servers.site(self.layout).await?, self.usual * scale);
        let from = format!("in_{:08x}", rand::random::<u32>());
        let stage = site.service().await?;
        count_rows(
            &stage,
            "create table t (body text not null); select count(*) from t",
        )
        .await?;
        for name in self.subscriptions(&from) {
            stage.mq.consume(name.parse::<Source>()?).await?;
        }
        stage
            .fill(&from, (0..count).map(|number| self.message(number)))
            .await?;
        stage.stop().await?;

        let processes = if let Shape::Processes(processes) = self.shape {
            processes
        } else {
            1
        };
        let began_at = Instant::now();
        try_join_all((0..processes).map(async |_| match uses_command {
            true => self.run_command(&site, &from).await,
            false => self.run_library(&site, &from).await,
        }))
        .await?;
        let rate = count as f64 / began_at.elapsed().as_secs_f64();
        self.check(&site, &from, count).await?;
        Ok(Some(rate))
    }

    fn message(&self, number: usize) -> Message {
        let (message, pair) = (order(number), (number / 2).to_string());
        match self.shape {
            Shape::Groups => message.with_group((number % 100).to_string()),
            Shape::Joins => message
                .with_activation(pair)
                .with_document_type(["order", "payment"][number % 2]),
            Shape::History => message.with_id(pair),
            Shape::Body(bytes) => {
                let letters = (0..bytes).map(|_| char::from(rand::random_range(b'0'..=b'z')));
                Message::text(letters.collect::<String>())
            }
            _ => message,
        }
    }

    fn statement(&self) -> &'static str {
        match (self.shape, self.layout) {
            (Shape::DeadLetters, _) => "insert into t values ($1::int)",
            (_, Layout::MariaDb | Layout::MySql) => "insert into t values (?)",
            _ => "insert into t values ($1)",
        }
    }

    fn destination(&self, from: &str) -> String {
        format!(
            "{}{from}_out",
            if self.shape == Shape::Topic {
                "topic:"
            } else {
                ""
            }
        )
    }

    fn subscriptions(&self, from: &str) -> Vec<String> {
        let count = if self.shape == Shape::Topic {
            SUBSCRIPTIONS
        } else {
            0
        };
        (0..count)
            .map(|number| format!("{}:s{number}", self.destination(from)))
            .collect()
    }

    async fn run_command(&self, site: &Site, from: &str) -> Result<()> {
        let (to, from) = (site.address(&self.destination(from)), site.address(from));
        let (workers, sql) = (WORKERS.to_string(), self.statement());
        let relay = [
            "relay",
            &from,
            "--to",
            &to,
            "--db",
            "db",
            "--sql",
            sql,
            "--workers",
            &workers,
            "--until-empty",
        ];
        site.command(&relay).await.map(drop)
    }

    async fn run_library(&self, site: &Site, from: &str) -> Result<()> {
        let (service, to) = (
            site.service().await?,
            self.destination(from).parse::<Destination>()?,
        );
        let mut trigger = Trigger::new("relay").from(&service.mq, from).until_empty();
        trigger = trigger.concurrency(WORKERS).batch(BATCH);
        if self.shape == Shape::History {
            trigger = trigger.deduplicate(Duration::from_secs(3600));
        }
        let running = if self.shape == Shape::Joins {
            let state = (service.postgres()?.clone(), service.mq.clone(), to);
            let both = Condition::all("paid", ["order", "payment"]);
            trigger
                .state(state)
                .when(both, store_order)
                .start_conditions(&service.coordinator)
                .await?
        } else {
            let relay = Relay::default().sql(service.db.clone(), self.statement());
            relay
                .to(&service.mq, to)
                .start(&service.coordinator, trigger)
                .await?
        };
        running.wait().await?;
        service.stop().await
    }

    async fn check(&self, site: &Site, from: &str, count: usize) -> Result<()> {
        let (rows, messages, queues) = match self.shape {
            Shape::DeadLetters => (0, count, vec![format!("{from}.dead")]),
            Shape::Joins | Shape::History => (count / 2, count / 2, vec![self.destination(from)]),
            Shape::Topic => (count, count, self.subscriptions(from)),
            _ => (count, count, vec![self.destination(from)]),
        };
        let stage = site.service().await?;
        let stored = count_rows(&stage, "select count(*) from t").await?;
        for queue in queues {
            let mut ids = stage.drain(&queue, |message| message.id.clone()).await?;
            let found = ids.len();
            ids.sort();
            ids.dedup();
            if (usize::try_from(stored)?, found, ids.len()) != (rows, messages, messages) {
                return Err(format!(
                    "{}: {count} sent, {stored} rows, {found} in {queue}",
                    self.name
                )
                .into());
            }
        }
        stage.stop().await
    }
}

async fn store_order(
    tx: &Transaction,
    (db, mq, to): (handfast::Postgres, handfast::Broker, Destination),
    joined: Joined,
) -> Result<(), Fault> {
    let order = joined.get::<serde_json::Value>("order")?.to_string();
    let insert = sqlx::query("insert into t values ($1)").bind(&order);
    insert.execute(&mut *tx.enlist(&db).await?).await?;
    Ok(tx.enlist(&mq).await?.send(to, Message::text(order)).await?)
}

/// Runs statements of which the last is a count.
async fn count_rows(service: &Service, sql: &'static str) -> Result<i64> {
    use sqlx::Row;

    let sql = sqlx::raw_sql(AssertSqlSafe(sql));
    Ok(match &service.db {
        RelayDatabase::MySql(db) => sql.fetch_one(db.pool()).await?.try_get(0)?,
        _ => sql
            .fetch_one(service.postgres()?.pool())
            .await?
            .try_get(0)?,
    })
}
