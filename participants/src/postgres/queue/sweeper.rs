//! Vacuuming a busy queue.
//!
//! Each claim steps over the index entries of the messages consumed since the last vacuum. Autovacuum
//! comes once a minute, by when there may be a million.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use handfast_coordinator::ResourceError;
use handfast_coordinator::participant::within;
use handfast_coordinator::postgres::{Connections, literal};
use tokio::sync::Semaphore;

use super::Queues;

/// A vacuum reads all of the indexes, so it must not come much more often.
const MESSAGES_PER_VACUUM: usize = 50_000;
const VACUUM_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Sweeper {
    claimed: AtomicUsize,
    turn: Arc<Semaphore>,
}

impl Sweeper {
    pub(super) fn new() -> Self {
        Self {
            claimed: AtomicUsize::new(0),
            turn: Arc::new(Semaphore::new(1)),
        }
    }
}

impl Queues {
    pub(super) fn note_claimed(self: &Arc<Self>, messages: usize) {
        let Sweeper { claimed, turn } = &self.sweeper;
        if claimed.fetch_add(messages, Ordering::Relaxed) < MESSAGES_PER_VACUUM {
            return;
        }
        let Ok(turn) = turn.clone().try_acquire_owned() else {
            return;
        };
        claimed.store(0, Ordering::Relaxed);
        let queues = self.clone();
        tokio::spawn(async move {
            if let Err(error) = within(VACUUM_TIMEOUT, queues.vacuum()).await {
                tracing::debug!(resource = queues.server.name, %error, "cannot vacuum the queues");
            }
            drop(turn);
        });
    }

    /// Only a table's owner may. For other roles, autovacuum has to do.
    async fn vacuum(&self) -> Result<(), ResourceError> {
        let table = format!("{}.messages", self.schema);
        let owned = format!(
            "pg_class where oid = {}::regclass and pg_has_role(relowner, 'usage')",
            literal(&table)
        );
        if self.exists(&owned).await? {
            let connections = Connections::new(self.connections.options(), 1);
            let mut connection = connections.acquire().await?;
            // Otherwise the indexes are skipped when few of a large table's pages have changed.
            let options = "skip_locked, index_cleanup true, parallel 0";
            connection
                .query(format!("vacuum ({options}) {table}"))
                .await?;
            connection.release();
            connections.close_idle().await;
        }
        Ok(())
    }
}
