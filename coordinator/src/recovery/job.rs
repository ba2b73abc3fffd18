//! One attempt to resolve one transaction. Each runs in a task of its own, so a transaction that
//! hangs on one resource holds up no other.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::join_all;

use super::Sightings;
use crate::coordinator::Shared;
use crate::log::Record;
use crate::participant::Finish;
use crate::protocol::{Decision, proves_abort};
use crate::{Error, ResourceError, TransactionId, finish};

pub(super) async fn start_commits(
    shared: &Arc<Shared>,
    mut records: HashMap<TransactionId, Record>,
) -> Result<(), ResourceError> {
    if records.is_empty() {
        return Ok(());
    }
    for id in shared
        .log
        .touch(&records.keys().copied().collect::<Vec<_>>())
        .await?
    {
        if let Some(record) = records.remove(&id) {
            start(shared, id, commit(shared.clone(), id, record));
        }
    }
    Ok(())
}

pub(super) fn start_abort(shared: &Arc<Shared>, id: TransactionId, branches: Sightings) {
    start(shared, id, abort(shared.clone(), id, branches));
}

fn start(
    shared: &Arc<Shared>,
    id: TransactionId,
    job: impl Future<Output = Result<(), Error>> + Send + 'static,
) {
    if !shared.recovery.busy.lock().insert(id) {
        return;
    }
    let for_job = shared.clone();
    shared.spawn_service(async move {
        if let Err(error) = job.await {
            let is_trouble = error.kind() != crate::ErrorKind::Transient;
            for_job.recovery.explain(id, error.to_string(), is_trouble);
        }
        for_job.recovery.busy.lock().remove(&id);
    });
}

/// Takes a turn at the log. A long queue fails at once when the log has gone down.
async fn at_log<T>(
    shared: &Shared,
    call: impl Future<Output = Result<T, ResourceError>>,
) -> Result<T, Error> {
    let _turn = shared.log.recovery_turns.acquire().await;
    shared.lease.status().map_err(Error::Log)?;
    call.await.map_err(Error::Log)
}

pub(crate) async fn commit(
    shared: Arc<Shared>,
    id: TransactionId,
    mut record: Record,
) -> Result<(), Error> {
    let (confirmed_before, mut committed) = (record.confirmed.len(), 0);
    let result = finish::commit_branches(&shared, id, &mut record, &mut committed).await;
    if committed > 0 {
        tracing::info!(%id, branches = committed, "recovery committed");
        crate::telemetry::note_recovered("committed", committed);
        shared
            .recovery
            .committed
            .fetch_add(committed, Ordering::Relaxed);
    }
    let error = result.as_ref().err().map(Error::to_string);
    if result.is_ok() || record.confirmed.len() > confirmed_before || error != record.last_error {
        at_log(
            &shared,
            shared.log.note_progress(id, &record, error.as_deref()),
        )
        .await?;
    }
    result
}

pub(crate) async fn abort(
    shared: Arc<Shared>,
    id: TransactionId,
    branches: Sightings,
) -> Result<(), Error> {
    // With no row, the log has just become suspect, and the next sweep says so.
    let Some(record) = at_log(&shared, shared.log.settle(id, Some(Decision::Abort), &[])).await?
    else {
        return Ok(());
    };
    if record.row.decision == Decision::Commit {
        return commit(shared, id, record).await;
    }
    let rollbacks = branches.iter().map(|(resource, xid)| async {
        let finish = resource.finish(Decision::Abort, xid, None).await;
        let finish = finish.map_err(|cause| Error::resource(resource.name(), cause))?;
        match finish {
            Finish::Done => {
                tracing::info!(%id, resource = resource.name(), "recovery rolled back");
                crate::telemetry::note_recovered("rolled_back", 1);
                shared.recovery.rolled_back.fetch_add(1, Ordering::Relaxed);
            }
            Finish::Heuristic => {
                at_log(
                    &shared,
                    shared
                        .log
                        .note_heuristic(id, resource.name(), Decision::Abort),
                )
                .await?;
            }
            // If the branch is still there, the next scan shows it.
            Finish::UnknownXid => {}
        }
        if proves_abort(finish) && !record.row.is_certain {
            at_log(&shared, shared.log.note_abort_certain(id)).await?;
        }
        Ok(())
    });
    join_all(rollbacks).await.into_iter().collect()
}
