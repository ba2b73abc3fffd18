//! Vacuuming a busy queue.
//!
//! Each claim steps over the index entries of the messages consumed since the last vacuum. Autovacuum
//! comes once a minute, by when there may be a million.

use std::sync::Arc;
use std::time::{Duration, Instant};

use handfast_coordinator::ResourceError;
use handfast_coordinator::participant::within;
use handfast_coordinator::postgres::{Connections, literal};

use super::Queues;

/// Large batches waste little time, but their dead rows still take room.
const MOST_MESSAGES_PER_VACUUM: u32 = 50_000;
/// About what a claim spends on one dead index entry.
const STEP_COST: Duration = Duration::from_nanos(15);
/// A vacuum also has every connection plan its statements again, which its own time does not show.
const LEAST_VACUUM_COST: Duration = Duration::from_millis(50);
const VACUUM_TIMEOUT: Duration = Duration::from_secs(600);

/// Calls for a vacuum once claims have wasted as much time as the last one took. So small claims
/// bring it sooner, and a large table, whose indexes it has to read, puts it off.
#[derive(Default)]
pub(super) struct Sweeper {
    claimed: u32,
    wasted: Duration,
    last_cost: Duration,
    is_vacuuming: bool,
}

impl Sweeper {
    /// Returns whether the caller is to vacuum.
    fn note_claim(&mut self, messages: usize) -> bool {
        let messages = u32::try_from(messages).unwrap_or(u32::MAX);
        self.wasted = self.wasted.saturating_add(STEP_COST * self.claimed);
        self.claimed = self.claimed.saturating_add(messages);
        let is_due = self.claimed >= MOST_MESSAGES_PER_VACUUM
            || self.wasted >= self.last_cost.max(LEAST_VACUUM_COST);
        let starts = is_due && !self.is_vacuuming;
        if starts {
            (self.claimed, self.wasted, self.is_vacuuming) = (0, Duration::ZERO, true);
        }
        starts
    }

    fn note_vacuumed(&mut self, cost: Duration) {
        (self.last_cost, self.is_vacuuming) = (cost, false);
    }
}

impl Queues {
    pub(super) fn note_claimed(self: &Arc<Self>, messages: usize) {
        if !self.sweeper.lock().note_claim(messages) {
            return;
        }
        let queues = self.clone();
        tokio::spawn(async move {
            let began_at = Instant::now();
            if let Err(error) = within(VACUUM_TIMEOUT, queues.vacuum()).await {
                tracing::debug!(resource = queues.server.name, %error, "cannot vacuum the queues");
            }
            queues.sweeper.lock().note_vacuumed(began_at.elapsed());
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

#[cfg(test)]
mod tests {
    use super::*;

    /// How many messages are claimed, `size` at a time, before a vacuum starts.
    fn interval(sweeper: &mut Sweeper, size: usize) -> Option<usize> {
        (1..=200_000 / size)
            .find(|_| sweeper.note_claim(size))
            .map(|claims| claims * size)
    }

    #[test]
    fn small_claims_bring_a_vacuum_sooner_and_a_costly_one_puts_the_next_off() {
        let mut sweeper = Sweeper::default();
        let mut after = |cost, size| {
            sweeper.note_vacuumed(Duration::from_millis(cost));
            interval(&mut sweeper, size).unwrap()
        };
        assert!((2000..3000).contains(&after(0, 1)));
        assert!((20_000..22_000).contains(&after(0, 64)));
        assert!((11_000..12_000).contains(&after(1000, 1)));
        assert_eq!(after(60_000, 1000), 50_000);
    }

    #[test]
    fn one_vacuum_runs_at_a_time_and_an_idle_queue_gets_none() {
        let mut sweeper = Sweeper::default();
        assert!(!(0..1_000_000).any(|_| sweeper.note_claim(0)));
        assert!(interval(&mut sweeper, 1000).is_some());
        assert_eq!(interval(&mut sweeper, 1000), None);
    }
}
