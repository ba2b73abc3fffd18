//! A coordinator with a database and a broker, which may be one resource.

use std::time::Duration;

use handfast::{Broker, Coordinator, Destination, Message, MySql, Postgres, RelayDatabase};
use handfast_chaos::PATIENCE;

use crate::Result;

/// Filling and draining take this many messages at a time, or fewer if they are large.
const CHUNK: usize = 1000;
const CHUNK_BYTES: usize = 16 << 20;

pub struct Service {
    pub coordinator: Coordinator,
    pub db: RelayDatabase,
    pub mq: Broker,
}

impl Service {
    pub async fn start(log: &str, database: &str, broker: &str, workers: usize) -> Result<Self> {
        let builder = Coordinator::builder("bench", log);
        // One more for the forwarder of a broker that cannot prepare.
        let connections = u32::try_from(workers)? + 1;
        let (builder, db) = if MySql::accepts(database) {
            let db = MySql::open("db", database)?;
            (builder.register(&db), RelayDatabase::MySql(db))
        } else {
            let db = Postgres::open_with_pool_size("db", database, connections)?;
            (builder.register(&db), RelayDatabase::Postgres(db))
        };
        let mq = match &db {
            RelayDatabase::Postgres(db) if broker == database => Broker::from(db),
            _ => Broker::open("mq", broker)?,
        };
        let coordinator = builder.register(&mq).start().await?;
        Ok(Self {
            coordinator,
            db,
            mq,
        })
    }

    pub fn postgres(&self) -> Result<&Postgres> {
        match &self.db {
            RelayDatabase::Postgres(db) => Ok(db),
            _ => Err("this case needs Postgres".into()),
        }
    }

    pub async fn fill(
        &self,
        to: impl Into<Destination>,
        messages: impl Iterator<Item = Message>,
    ) -> Result<()> {
        let (to, mut messages) = (to.into(), messages.peekable());
        while messages.peek().is_some() {
            let (tx, mut bytes) = (self.coordinator.begin()?, 0);
            for message in messages.by_ref().take(CHUNK) {
                bytes += message.body.as_bytes().map_or(0, <[u8]>::len);
                tx.enlist(&self.mq).await?.send(&to, message).await?;
                if bytes > CHUNK_BYTES {
                    break;
                }
            }
            tx.commit().await?;
        }
        Ok(self.mq.flush().await?)
    }

    /// Empties a queue or a subscription, and returns what `read` makes of each message.
    pub async fn drain<T>(&self, source: &str, read: impl Fn(&Message) -> T) -> Result<Vec<T>> {
        let options = handfast::ConsumerOptions::default().with_prefetch(CHUNK);
        let source: handfast::Source = source.parse()?;
        let (mut consumer, mut found) = (self.mq.consume_with(source, &options).await?, Vec::new());
        loop {
            let batch = consumer
                .receive_batch(CHUNK, Duration::from_millis(50))
                .await?;
            if !batch.is_empty() {
                found.extend(batch.iter().map(|delivery| read(delivery)));
                consumer.acknowledge(&batch).await?;
            } else if consumer.is_drained().await? {
                return Ok(found);
            }
        }
    }

    /// Returns once what was sent is on the broker.
    pub async fn stop(&self) -> Result<()> {
        self.mq.flush().await?;
        self.coordinator.shutdown(PATIENCE).await;
        self.mq.close().await;
        match &self.db {
            RelayDatabase::MySql(db) => db.pool().close().await,
            _ => self.postgres()?.pool().close().await,
        }
        Ok(())
    }
}
