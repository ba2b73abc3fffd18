//! Group commit: the commit rows of concurrent transactions share one statement and one flush.

use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::{Entry, Log, record};
use crate::ResourceError;
use crate::limits::within;
use crate::participant::CommitFailure;
use crate::postgres::{Connections, READ_COMMITTED};

/// With two, a row need not wait for the reply to the batch before it, and batches still form.
const BATCHES_IN_FLIGHT: usize = 2;
const MAX_BATCH: usize = 1000;
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

struct Request {
    sequence: i64,
    entries: Vec<Entry>,
    reply: oneshot::Sender<Result<(), CommitFailure>>,
}

pub(crate) struct Writer {
    connections: Connections,
    waiting: Mutex<Vec<Request>>,
    wake: Notify,
}

impl Writer {
    pub(crate) fn new(log: &Log) -> Self {
        Self {
            connections: Connections::new(log.connections.options(), BATCHES_IN_FLIGHT),
            waiting: Mutex::default(),
            wake: Notify::new(),
        }
    }

    /// Writes a commit row. If any transaction of its batch has a row already, the outcome is
    /// unknown. The batch goes on if the future is dropped.
    pub(crate) async fn commit(
        &self,
        sequence: i64,
        entries: Vec<Entry>,
    ) -> Result<(), CommitFailure> {
        let (reply, answer) = oneshot::channel();
        self.waiting.lock().push(Request {
            sequence,
            entries,
            reply,
        });
        self.wake.notify_one();
        answer
            .await
            .map_err(|closed| CommitFailure::Unknown(ResourceError::unavailable(closed)))?
    }

    pub(crate) async fn run(&self, log: &Log) {
        join_all((0..BATCHES_IN_FLIGHT).map(|_| async {
            loop {
                match self.take_batch() {
                    batch if batch.is_empty() => self.wake.notified().await,
                    batch => self.answer(log, batch).await,
                }
            }
        }))
        .await;
    }

    fn take_batch(&self) -> Vec<Request> {
        let mut waiting = self.waiting.lock();
        let size = waiting.len().min(MAX_BATCH);
        waiting.drain(..size).collect()
    }

    async fn answer(&self, log: &Log, batch: Vec<Request>) {
        let answer = self.write(log, &batch).await;
        for request in batch {
            // Nobody listens only after a shutdown, and then recovery reads the row.
            let _ = request.reply.send(answer.clone());
        }
    }

    async fn write(&self, log: &Log, batch: &[Request]) -> Result<(), CommitFailure> {
        // With no connection nothing has been tried, so the transactions may still roll back.
        let mut connection = self
            .connections
            .acquire()
            .await
            .map_err(CommitFailure::RolledBack)?;
        let rows: Vec<_> = batch
            .iter()
            .map(|request| (request.sequence, &request.entries))
            .collect();
        let (schema, incarnation, rows) = (&log.schema, log.incarnation, record::to_sql(&rows));
        let sql = format!("{READ_COMMITTED} call {schema}.record_commits({incarnation}, {rows})");
        within(WRITE_TIMEOUT, async {
            connection.query(sql).await?;
            connection.release();
            Ok(())
        })
        .await
        .map_err(CommitFailure::Unknown)
    }

    pub(crate) async fn close(&self) {
        self.connections.close_idle().await;
    }
}
