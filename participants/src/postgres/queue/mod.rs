//! The built-in broker: queues and durable subscriptions in Postgres.
//!
//! A consumer claims and counts a message in a transaction of its own, so the count survives
//! whatever becomes of the work. The branch deletes the claimed row when it commits. The SQL is
//! in the migration files.

mod claims;
mod mail;
mod receiver;
mod sends;
pub mod stored;
mod sweeper;
mod wakeups;

use std::any::Any;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use handfast_coordinator::ResourceError;
use handfast_coordinator::participant::Participant;
use handfast_coordinator::postgres::{Connections, READ_COMMITTED, Schema, literal};
use parking_lot::Mutex;
use sqlx::Row;
use tokio::sync::OnceCell;
use tokio_util::sync::{CancellationToken, DropGuard};

pub(super) use mail::Mail;

use self::claims::Claims;
use self::receiver::PgReceiver;
use self::sweeper::Sweeper;
use self::wakeups::Wakeups;
use super::branch::PgBranch;
use super::participant::PgParticipant;
use super::server::Server;
use crate::transport::{Receiver, Session, Transport};
use crate::{ConsumerOptions, Message, Source};

/// The SQLSTATE with which an acknowledgement fails when its claim has been lost.
pub(super) const CLAIM_LOST: &str = "40HF1";

const CONNECTIONS: usize = 4;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

/// The queues of one resource, as this process uses them.
pub(super) struct Queues {
    server: Arc<Server>,
    pub(super) schema: Schema,
    /// For claims and wake-ups, which must never wait for the application's pool.
    connections: Connections,
    installed: OnceCell<()>,
    claims: Claims,
    sweeper: Mutex<Sweeper>,
    wakeups: Wakeups,
    consuming: Mutex<Weak<DropGuard>>,
}

impl Queues {
    pub(super) fn new(server: Arc<Server>, schema: Schema) -> Self {
        let options = server.recovery.options();
        Self {
            connections: Connections::new(options, CONNECTIONS),
            claims: Claims::new(options),
            server,
            schema,
            installed: OnceCell::new(),
            sweeper: Mutex::default(),
            wakeups: Wakeups::default(),
            consuming: Mutex::default(),
        }
    }

    /// Creates the tables on first use, so that a resource used only for SQL gets none.
    pub(super) async fn install(&self) -> Result<(), ResourceError> {
        let migrate =
            || Box::pin((self.schema).migrate(&self.connections, handfast_migrations::QUEUE));
        self.installed.get_or_try_init(migrate).await.copied()
    }

    /// Keeps the lease and the wake-ups running for as long as any holder of the result lives.
    fn keep_consuming(self: &Arc<Self>) -> Arc<DropGuard> {
        let mut consuming = self.consuming.lock();
        consuming.upgrade().unwrap_or_else(|| {
            let stop = CancellationToken::new();
            tokio::spawn(self.clone().keep_renewing(stop.clone()));
            tokio::spawn(
                stop.clone()
                    .run_until_cancelled_owned(self.clone().keep_listening()),
            );
            let guard = Arc::new(stop.drop_guard());
            *consuming = Arc::downgrade(&guard);
            guard
        })
    }

    async fn query(&self, sql: &str) -> Result<Vec<sqlx::postgres::PgRow>, ResourceError> {
        self.install().await?;
        self.connections
            .query(format!("{READ_COMMITTED} {sql}"))
            .await
    }

    async fn exists(&self, rows: &str) -> Result<bool, ResourceError> {
        let answer = self
            .query(&format!("select exists (select from {rows})"))
            .await?;
        Ok(answer.first().ok_or(sqlx::Error::RowNotFound)?.try_get(0)?)
    }
}

pub(super) struct PgTransport(pub(super) Arc<PgParticipant>);

#[async_trait]
impl Transport for PgTransport {
    fn participant(&self) -> Arc<dyn Participant> {
        self.0.clone()
    }

    fn session<'t>(&self, work: &'t (dyn Any + Send + Sync)) -> Option<&'t dyn Session> {
        Some(work.downcast_ref::<PgBranch>()?)
    }

    async fn consume(
        &self,
        source: &Source,
        options: &ConsumerOptions,
    ) -> Result<Box<dyn Receiver>, ResourceError> {
        if options.selector.is_some() {
            return Err(ResourceError::setup("the built-in broker has no selectors"));
        }
        let queues = &self.0.queues;
        let topic = match source {
            Source::Queue(_) => "null".to_owned(),
            Source::Subscription { .. } => literal(&source.destination().to_string()),
        };
        let (schema, queue) = (&queues.schema, literal(&source.to_string()));
        let create = format!(
            "insert into {schema}.sources values ({queue}, {topic}) on conflict do nothing"
        );
        queues
            .query(&format!("set local synchronous_commit = on; {create}"))
            .await?;
        // Without a lease, the first claim would look like a dead process's.
        queues.renew().await?;
        Ok(Box::new(PgReceiver::new(queues, source, options.exclusive)))
    }

    async fn unsubscribe(&self, topic: &str, name: &str) -> Result<(), ResourceError> {
        let (schema, queue) = (
            &self.0.queues.schema,
            literal(&Source::subscription(topic, name).to_string()),
        );
        let deletes = ["sources", "messages", "vacated_groups"]
            .map(|table| format!("delete from {schema}.{table} where queue = {queue};"));
        let sql = format!("select {schema}.lock_queue({queue}); {}", deletes.concat());
        self.0.queues.query(&sql).await.map(drop)
    }

    async fn browse(&self, queue: &str, limit: usize) -> Result<Vec<Message>, ResourceError> {
        let (schema, queue) = (&self.0.queues.schema, literal(queue));
        let limit = i64::try_from(limit).unwrap_or(i64::MAX);
        let sql = format!(
            "select id, headers, body from {schema}.undelayed({queue}) order by id limit {limit}"
        );
        self.0
            .queues
            .query(&sql)
            .await?
            .iter()
            .map(stored::read)
            .collect()
    }

    /// A queue counts as subscribed to from its first consumer on, even while that one is down.
    async fn has_consumer(&self, queue: &str) -> Result<Option<bool>, ResourceError> {
        let rows = format!(
            "{}.sources where queue = {}",
            self.0.queues.schema,
            literal(queue)
        );
        self.0.queues.exists(&rows).await.map(Some)
    }

    async fn close(&self) {
        let PgParticipant { server, queues } = &*self.0;
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, async {
            queues.close_claims().await;
            queues.flush_wakeups().await;
            for connections in [&queues.connections, &server.commits, &server.recovery] {
                connections.close_idle().await;
            }
        })
        .await;
    }
}
