//! Recovery on demand: sweeping until nothing more can be resolved, and saying what is left.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use serde::Serialize;
use tokio::time::Instant;

use super::{forget, sightings, sweep, sweep_interval};
use crate::{Coordinator, Error, ResourceError, TransactionId};

/// How many sweeps in a row may resolve nothing before the rest counts as stuck.
const FRUITLESS_SWEEPS: u32 = 8;

/// What [`Coordinator::recover`] did, and what it could not do.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RecoveryReport {
    /// How many branches this coordinator's recovery has committed since it started.
    pub committed: u64,
    /// How many it has rolled back.
    pub rolled_back: u64,
    /// The resources that did not answer, by name. What they hold is not known.
    pub unreachable: Vec<(String, ResourceError)>,
    /// This log's transactions that are still unresolved.
    pub in_doubt: Vec<InDoubt>,
    /// The transactions in which someone finished a branch against the decision.
    pub damaged: Vec<TransactionId>,
}

/// A transaction that recovery has not resolved.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InDoubt {
    /// The transaction.
    pub id: TransactionId,
    /// What it is waiting for.
    pub reason: String,
}

impl RecoveryReport {
    /// Whether every resource answered, and nothing is in doubt or damaged.
    pub fn is_clean(&self) -> bool {
        self.unreachable.is_empty() && self.in_doubt.is_empty() && self.damaged.is_empty()
    }
}

impl Coordinator {
    /// How many branches this coordinator's recovery has committed, and how many it has rolled
    /// back, since it started.
    pub fn recovered(&self) -> (u64, u64) {
        let recovery = &self.shared().recovery;
        let read = |count: &AtomicU64| count.load(Ordering::Relaxed);
        (read(&recovery.committed), read(&recovery.rolled_back))
    }

    /// Waits out the leases of processes that have just died, and returns once what they left is
    /// resolved or stuck. Recovery also runs in the background; this call is for knowing its end.
    pub async fn recover(&self) -> Result<RecoveryReport, Error> {
        let shared = self.shared();
        let (began_at, pause) = (Instant::now(), sweep_interval(shared.lease.duration));
        while shared
            .log
            .silent_leases(began_at.elapsed())
            .await
            .map_err(Error::Log)?
            > 0
        {
            tokio::time::sleep(pause / 4).await;
        }

        let resources = shared.resources();
        let now = Instant::now();
        join_all(resources.iter().map(|resource| resource.scan_since(now))).await;
        // Live processes keep preparing, so only what is there now is waited for.
        let awaited: HashSet<_> = sightings(shared, Duration::ZERO).into_keys().collect();
        let (mut fewest, mut fruitless) = (usize::MAX, 0);
        let left = loop {
            let mut left = sweep(shared).await.map_err(Error::Log)?;
            left.extend(
                sightings(shared, Duration::ZERO)
                    .into_keys()
                    .filter(|id| awaited.contains(id)),
            );
            fruitless = if left.len() < fewest {
                0
            } else {
                fruitless + 1
            };
            fewest = fewest.min(left.len());
            if left.is_empty() || fruitless == FRUITLESS_SWEEPS {
                break left;
            }
            tokio::time::sleep(pause).await;
        };
        forget(shared).await.map_err(Error::Log)?;

        let damaged = shared.log.damaged().await.map_err(Error::Log)?;
        let reasons = shared.recovery.reasons.lock();
        let reason = |id| {
            reasons
                .get(&id)
                .cloned()
                .unwrap_or_else(|| "a branch is still prepared".into())
        };
        let mut in_doubt: Vec<_> = left
            .into_iter()
            .map(|id| InDoubt {
                id,
                reason: reason(id),
            })
            .collect();
        in_doubt.sort_by_key(|transaction| transaction.id);
        let (committed, rolled_back) = self.recovered();
        Ok(RecoveryReport {
            committed,
            rolled_back,
            unreachable: resources
                .iter()
                .filter_map(|resource| {
                    Some((resource.name().to_owned(), resource.latest()?.err()?))
                })
                .collect(),
            in_doubt,
            damaged,
        })
    }
}
