//! Committing the branches that a commit row names, without the handles that prepared them.
//! An owner turns to this after a failure, and recovery always does.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::Instant;

use crate::coordinator::Shared;
use crate::log::{Entry, Record};
use crate::participant::Finish;
use crate::protocol::{Decision, is_confirmed_by_answer, is_confirmed_by_scan};
use crate::resource::Resource;
use crate::{Error, ResourceError, TransactionId, Xid};

/// Commits wave after wave until all branches are confirmed or one fails. The commit row must be
/// durable. `committed` counts the branches that this call itself committed.
pub(crate) async fn commit_branches(
    shared: &Shared,
    id: TransactionId,
    record: &mut Record,
    committed: &mut u64,
) -> Result<(), Error> {
    let row_known_at = Instant::now();
    loop {
        let wave = record.wave();
        if wave.is_empty() {
            return Ok(());
        }
        let commits = wave
            .iter()
            .map(|entry| commit_branch(shared, id, entry, row_known_at));
        let results = join_all(commits).await;
        let mut outcome = Ok(());
        for (entry, result) in wave.into_iter().zip(results) {
            match result {
                Ok(finish) => {
                    *committed += u64::from(finish == Finish::Done);
                    record.confirmed.push(entry.resource);
                }
                Err(cause) => outcome = Err(Error::resource(&entry.resource, cause)),
            }
        }
        outcome?;
    }
}

/// The resource through which a branch can be reached. Another process may know the same server
/// by another name, so one that lists the branch comes first.
pub(crate) fn resource_for(
    resources: &[Arc<Resource>],
    xid: &Xid,
    entry: &Entry,
) -> Result<Arc<Resource>, ResourceError> {
    let ranked = resources.iter().map(|resource| {
        (
            (resource.lists(xid), resource.name() == entry.resource),
            resource,
        )
    });
    match ranked.max_by_key(|(rank, _)| *rank) {
        Some((rank, resource)) if rank != (false, false) => Ok(resource.clone()),
        _ => Err(ResourceError::setup(
            "this process has no resource of that name",
        )),
    }
}

pub(crate) fn moved_error(entry: &Entry, server: &str) -> ResourceError {
    ResourceError::setup(format!(
        "the branch was prepared on server {}, but the name now leads to server {server}",
        entry.server
    ))
}

/// `Ok` means that the branch is confirmed finished.
async fn commit_branch(
    shared: &Shared,
    id: TransactionId,
    entry: &Entry,
    row_known_at: Instant,
) -> Result<Finish, ResourceError> {
    let xid = Xid::of_branch(shared.log.id, id, &entry.resource);
    let resource = resource_for(&shared.resources(), &xid, entry)?;
    let scan = resource.scan_since(row_known_at).await;
    let is_gone = scan.as_ref().is_ok_and(|listing| {
        is_confirmed_by_scan(
            listing.began_at >= row_known_at,
            listing.server == entry.server,
            listing.branches.contains_key(&xid),
        )
    });
    // Without a receipt there is no more to learn about a branch that is gone.
    if is_gone && entry.receipt.is_none() {
        return Ok(Finish::UnknownXid);
    }
    let finish = resource
        .finish(Decision::Commit, &xid, entry.receipt.as_deref())
        .await?;
    if is_confirmed_by_answer(finish, is_gone) {
        return Ok(finish);
    }
    let listing = scan?;
    if listing.server != entry.server {
        Err(moved_error(entry, &listing.server))
    } else if finish == Finish::Heuristic {
        shared
            .log
            .note_heuristic(id, &entry.resource, Decision::Commit)
            .await?;
        Ok(finish)
    } else {
        Err(ResourceError::transient(
            "the branch was listed as prepared, but another connection has it",
        ))
    }
}
