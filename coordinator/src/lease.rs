//! This process's lease, and the acknowledgements that travel with it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::limits::within;
use crate::log::Log;
use crate::postgres::{Connections, READ_COMMITTED, bigint_array, interval, literal};
use crate::{ResourceError, TransactionId};

const RENEWALS_PER_LEASE: u32 = 3;
/// A log that is slow, but working, must still get to hear acknowledgements.
const MIN_RENEWAL_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Lease {
    log: Arc<Log>,
    /// Its own connection, so that nothing else can starve it.
    connection: Connections,
    pub(crate) service: Arc<str>,
    pub(crate) duration: Duration,
    pub(crate) retention: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last_sequence: i64,
    /// The transactions whose outcome this process has not learned, or has not carried out.
    open: BTreeSet<i64>,
    /// Some prepare may have outlived its transaction, so the log must remember this incarnation.
    has_strays: bool,
    renewals_sent: i64,
    renewal_confirmed: i64,
    failure: Option<ResourceError>,
}

impl Lease {
    pub(crate) fn new(
        log: Arc<Log>,
        service: Arc<str>,
        duration: Duration,
        retention: Duration,
    ) -> Self {
        let connection = Connections::new(log.connections.options(), 1);
        Self {
            log,
            connection,
            service,
            duration,
            retention,
            state: Mutex::default(),
        }
    }

    pub(crate) fn open_transaction(&self) -> TransactionId {
        let mut state = self.state.lock();
        state.last_sequence += 1;
        let sequence = state.last_sequence;
        state.open.insert(sequence);
        TransactionId {
            incarnation: self.log.incarnation,
            sequence,
        }
    }

    /// Acknowledges a transaction, which lets its commit row be forgotten. Every branch of a
    /// commit must be confirmed finished by now.
    pub(crate) fn close_transaction(&self, id: TransactionId) {
        self.state.lock().open.remove(&id.sequence);
    }

    pub(crate) fn note_stray(&self) {
        self.state.lock().has_strays = true;
    }

    pub(crate) fn is_open(&self, id: TransactionId) -> bool {
        id.incarnation == self.log.incarnation && self.state.lock().open.contains(&id.sequence)
    }

    pub(crate) fn open_transactions(&self) -> Vec<TransactionId> {
        let incarnation = self.log.incarnation;
        let open = &self.state.lock().open;
        open.iter()
            .map(|&sequence| TransactionId {
                incarnation,
                sequence,
            })
            .collect()
    }

    /// How the latest renewal went.
    pub(crate) fn status(&self) -> Result<(), ResourceError> {
        self.state.lock().failure.clone().map_or(Ok(()), Err)
    }

    pub(crate) async fn keep_renewing(&self) {
        loop {
            tokio::time::sleep(self.duration / RENEWALS_PER_LEASE).await;
            match (self.status(), self.renew().await) {
                (Ok(()), Err(error)) => {
                    tracing::warn!(%error, "cannot renew the lease in the decision log")
                }
                (Err(_), Ok(())) => tracing::info!("the decision log is back"),
                _ => {}
            }
        }
    }

    pub(crate) async fn renew(&self) -> Result<(), ResourceError> {
        self.write(self.duration).await
    }

    /// Ends the lease now, so that others need not wait to recover what is left.
    pub(crate) async fn give_up(&self) -> Result<(), ResourceError> {
        let result = self.write(Duration::ZERO).await;
        self.connection.close_idle().await;
        result
    }

    async fn write(&self, lease: Duration) -> Result<(), ResourceError> {
        let (renewal, sql) = self.next_renewal(lease);
        let query = self.connection.query(sql);
        let result = match renewal {
            // No lease runs yet, so a slow start costs nothing but its time.
            1 => query.await,
            _ => within(self.duration.max(MIN_RENEWAL_TIMEOUT), query).await,
        };
        crate::telemetry::note_log(&self.service, result.is_ok());
        let mut state = self.state.lock();
        state.failure = result.as_ref().err().cloned();
        result.map(|_| state.renewal_confirmed = state.renewal_confirmed.max(renewal))
    }

    fn next_renewal(&self, lease: Duration) -> (i64, String) {
        let mut state = self.state.lock();
        state.renewals_sent += 1;
        let Log {
            schema,
            incarnation,
            id,
            ..
        } = &*self.log;
        let sql = format!(
            "{READ_COMMITTED} select {schema}.renew('{}', {incarnation}, {}, {}, {}, {}, {}, {}, {}, {})",
            id.0.cast_signed(),
            literal(&self.service),
            interval(self.retention),
            interval(lease),
            state.renewals_sent,
            state.renewal_confirmed,
            state.last_sequence + 1,
            bigint_array(state.open.iter().copied()),
            lease.is_zero() && state.open.is_empty() && !state.has_strays,
        );
        (state.renewals_sent, sql)
    }
}
