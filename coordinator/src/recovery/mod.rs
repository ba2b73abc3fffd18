//! Recovery: sweeps that compare what the resources hold with the log, and never stop.

pub(crate) mod job;
mod report;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

pub use report::{InDoubt, RecoveryReport};

use crate::coordinator::Shared;
use crate::log::{Entry, FORGET_BATCH, Record, Standing};
use crate::protocol::{Decision, Verdict, judge};
use crate::resource::Resource;
use crate::telemetry::Backlog;
use crate::{Error, LogId, ResourceError, TransactionId, Xid, finish};

/// Forgetting reads every row in the log, so it runs only this often within the retention time.
const FORGETS_PER_RETENTION: u32 = 4;

/// A transaction's prepared branches, and where each was seen.
pub(crate) type Sightings = Vec<(Arc<Resource>, Xid)>;

#[derive(Default)]
pub(crate) struct Recovery {
    /// The transactions that a job is working on.
    busy: Mutex<HashSet<TransactionId>>,
    /// Why each transaction was left as it is.
    reasons: Mutex<HashMap<TransactionId, String>>,
    backlog: Backlog,
    committed: AtomicU64,
    rolled_back: AtomicU64,
}

impl Recovery {
    fn explain(&self, id: TransactionId, reason: String, is_trouble: bool) {
        let previous = self.reasons.lock().insert(id, reason.clone());
        if is_trouble && previous.is_none_or(|previous| previous != reason) {
            tracing::warn!(%id, reason, "a transaction is in doubt");
        }
    }
}

/// Scans and sweeps run six times in a lease: every half second by default.
pub(crate) fn sweep_interval(lease: Duration) -> Duration {
    (lease / 6).min(Duration::from_secs(1))
}

pub(crate) async fn keep_sweeping(shared: Arc<Shared>) {
    loop {
        tokio::time::sleep(sweep_interval(shared.lease.duration)).await;
        // The lease reports an outage of the log, once.
        if let Err(error) = sweep(&shared).await
            && shared.lease.status().is_ok()
        {
            tracing::warn!(%error, "a recovery sweep failed");
        }
    }
}

pub(crate) async fn keep_forgetting(shared: Arc<Shared>) {
    let interval = sweep_interval(shared.lease.duration);
    tokio::time::sleep(2 * interval).await;
    loop {
        if let Err(error) = forget(&shared).await {
            tracing::debug!(%error, "cannot forget finished transactions");
        }
        tokio::time::sleep(interval.max(shared.lease.retention / FORGETS_PER_RETENTION)).await;
    }
}

/// This log's branches in the latest scans, by transaction, if they have been there for `age`.
pub(crate) fn sightings(shared: &Shared, age: Duration) -> HashMap<TransactionId, Sightings> {
    let mut found = HashMap::<_, Sightings>::new();
    for resource in shared.resources().iter() {
        let Some(Ok(listing)) = resource.latest() else {
            continue;
        };
        for (xid, &(id, first_seen)) in &listing.branches {
            if listing.began_at >= first_seen + age {
                found
                    .entry(id)
                    .or_default()
                    .push((resource.clone(), xid.clone()));
            }
        }
    }
    found
}

/// Starts a job for each transaction that can be moved on. Returns all that are unresolved.
async fn sweep(shared: &Arc<Shared>) -> Result<HashSet<TransactionId>, ResourceError> {
    // Any scan catches healthy transactions in mid-commit. Those are gone by the next one.
    let mut lingering = sightings(shared, sweep_interval(shared.lease.duration) / 2);
    let was_busy = shared.recovery.busy.lock().clone();
    let standings = shared
        .log
        .survey(&lingering.keys().copied().collect::<Vec<_>>())
        .await?;
    let unresolved: HashSet<_> = standings.iter().map(|standing| standing.id).collect();
    (shared.recovery.backlog).note(&shared.lease.service, &unresolved);
    shared
        .recovery
        .reasons
        .lock()
        .retain(|id, _| unresolved.contains(id));

    let (mut urgent, mut bookkeeping) = (HashMap::new(), HashMap::new());
    let resources = shared.resources();
    for standing in standings {
        let id = standing.id;
        if was_busy.contains(&id) || shared.lease.is_open(id) {
            continue;
        }
        let branches = lingering.remove(&id);
        match (triage(shared.log.id, &resources, standing), branches) {
            (Triage::Commit(record), Some(_)) => drop(urgent.insert(id, record)),
            (Triage::Commit(record), None) => drop(bookkeeping.insert(id, record)),
            (Triage::Abort, Some(branches)) => job::start_abort(shared, id, branches),
            (Triage::Abort, None) => {}
            (Triage::Leave(verdict, reason), _) => {
                shared
                    .recovery
                    .explain(id, reason, verdict != Verdict::Wait);
            }
        }
    }
    // A dead owner leaves a second's worth of rows that only need confirming. They must not keep
    // branches that hold locks waiting.
    let commits = if urgent.is_empty() {
        bookkeeping
    } else {
        urgent
    };
    job::start_commits(shared, commits).await?;
    Ok(unresolved)
}

pub(crate) enum Triage {
    Commit(Record),
    Abort,
    /// Nothing can be done now, for this reason.
    Leave(Verdict, String),
}

/// What recovery does about a transaction, given the latest scans.
pub(crate) fn triage(log: LogId, resources: &[Arc<Resource>], standing: Standing) -> Triage {
    let id = standing.id;
    let verdict = judge(standing.facts());
    let reason = match (verdict, standing.record) {
        (Verdict::Follow(Decision::Commit), Some(mut record)) => {
            // A resource that failed over can bring back a branch that was confirmed.
            record
                .confirmed
                .retain(|name| !is_listed(resources, &Xid::of_branch(log, id, name)));
            match obstacle(log, resources, id, &record) {
                None => return Triage::Commit(record),
                Some(error) => format!("it committed, and waits for {error}"),
            }
        }
        (Verdict::Follow(_) | Verdict::ProposeAbort, _) => return Triage::Abort,
        (Verdict::Wait, _) => "its owner is alive and has not decided yet".to_owned(),
        (Verdict::HandsOff, _) => "this log has no record of the process that began it".to_owned(),
        (Verdict::AskOperator, _) => {
            "the log was restored, cloned or failed over, and may have lost its decision".to_owned()
        }
    };
    Triage::Leave(verdict, reason)
}

fn is_listed(resources: &[Arc<Resource>], xid: &Xid) -> bool {
    resources.iter().any(|resource| resource.lists(xid))
}

/// Why no branch in the next wave can be reached, if that is so.
fn obstacle(
    log: LogId,
    resources: &[Arc<Resource>],
    id: TransactionId,
    record: &Record,
) -> Option<Error> {
    let mut obstacle = None;
    for entry in record.wave() {
        let cause = reach(log, resources, id, &entry).err()?;
        obstacle = Some(Error::resource(&entry.resource, cause));
    }
    obstacle
}

/// The resource that holds or held this branch, if it answered the latest scan.
pub(crate) fn reach(
    log: LogId,
    resources: &[Arc<Resource>],
    id: TransactionId,
    entry: &Entry,
) -> Result<Arc<Resource>, ResourceError> {
    let xid = Xid::of_branch(log, id, &entry.resource);
    let resource = finish::resource_for(resources, &xid, entry)?;
    match resource.latest().transpose()? {
        Some(listing) if listing.server != entry.server && !resource.lists(&xid) => {
            Err(finish::moved_error(entry, &listing.server))
        }
        _ => Ok(resource),
    }
}

/// Deletes the commit rows that their owners have acknowledged, once a scan of each of their
/// resources has shown no branch. The scan is for a resource that lost a commit in a failover.
async fn forget(shared: &Shared) -> Result<(), ResourceError> {
    let (resources, now) = (shared.resources(), Instant::now());
    let scans =
        futures_util::future::join_all(resources.iter().map(|resource| resource.scan_since(now)))
            .await;
    let answered = || {
        resources
            .iter()
            .zip(&scans)
            .filter_map(|(resource, scan)| Some((resource, scan.as_ref().ok()?)))
    };
    let scanned: Vec<_> = answered()
        .map(|(resource, listing)| (resource.name(), &*listing.server))
        .collect();
    let listed: Vec<_> = answered()
        .flat_map(|(_, listing)| listing.branches.values().map(|(id, _)| *id))
        .collect();
    while shared.log.forget(&scanned, &listed).await? == FORGET_BATCH {}
    Ok(())
}
