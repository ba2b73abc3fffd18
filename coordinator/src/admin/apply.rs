//! Carrying a plan out. A decision goes into the log first, and recovery's own jobs follow it, so
//! that whatever is cut off here is finished by any coordinator.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use super::plan::{Deed, Step, contradiction};
use super::survey::{Held, Survey, inspect};
use super::{Admin, Decision, Plan, refusal};
use crate::coordinator::Shared;
use crate::lease::Lease;
use crate::limits::within;
use crate::log::{Entry, Log};
use crate::participant::{Finish, PreparedId};
use crate::recovery::job;
use crate::resource::CALL_TIMEOUT;
use crate::{Coordinator, Error, ResourceError, TransactionId, Xid};

const CONCURRENT_STEPS: usize = 16;
const MAX_NOTE_BYTES: usize = 10_000;
const SCAN_LEASE: Duration = Duration::from_secs(3);

impl Admin {
    /// Does what `plan` says, and records who did it and why. It is refused if the consequences
    /// are no longer the same. After any other error, part of the plan may have been done.
    pub async fn apply(&self, plan: &Plan, operator: &str, reason: &str) -> Result<(), Error> {
        if operator.len().max(reason.len()) > MAX_NOTE_BYTES {
            return refusal(format!(
                "a name or a reason has at most {MAX_NOTE_BYTES} bytes"
            ));
        }
        let (survey, steps) = self.steps(&plan.action, plan.force).await?;
        if !(steps.iter().flat_map(|step| &step.consequences)).eq(&plan.consequences) {
            return refusal(
                "things have changed since the consequences were shown; nothing was done",
            );
        }
        let log = &survey.books()?.log;
        // Its services are never started: it takes no lease and recovers nothing by itself.
        let lease = Lease::new(log.clone(), "operator".into(), SCAN_LEASE, Duration::ZERO);
        let coordinator = Coordinator::new(log.clone(), lease, CALL_TIMEOUT);
        for resource in &survey.resources {
            coordinator.register_participant(resource.participant.clone())?;
        }
        let (shared, now) = (coordinator.shared(), Instant::now());
        join_all((shared.resources().iter()).map(|resource| resource.scan_since(now))).await;

        let deeds = steps.into_iter().map(|step| async {
            let Step {
                subject,
                branches,
                deed,
                ..
            } = step;
            let record = log.begin_audit(&subject, &branches, deed.name(), operator, reason);
            let record = record.await.map_err(Error::Log)?;
            perform(shared, &survey, deed).await?;
            log.end_audit(record).await.map_err(Error::Log)
        });
        let deeds: Vec<_> = deeds.collect();
        let results: Vec<_> = stream::iter(deeds)
            .buffered(CONCURRENT_STEPS)
            .collect()
            .await;
        results.into_iter().collect()
    }
}

async fn perform(shared: &Arc<Shared>, survey: &Survey, deed: Deed) -> Result<(), Error> {
    let log = &shared.log;
    match deed {
        Deed::Decide(id, decision, held) => decide(shared, id, decision, held).await,
        Deed::FinishForeign(decision, mut held) => {
            held.sort_by_key(|held| held.holding.content);
            for held in &held {
                on(held, finish_foreign(held, decision)).await?;
            }
            Ok(())
        }
        Deed::Forget {
            id,
            damaged,
            written_off,
        } => {
            erase_heuristics(log, survey, id, &damaged).await?;
            let record = log.forgive(id, &damaged, &written_off).await;
            match record.map_err(Error::Log)? {
                Some(record) if !written_off.is_empty() => {
                    job::commit(shared.clone(), id, record).await
                }
                _ => Ok(()),
            }
        }
        Deed::ForgetForeign(held) => {
            for held in &held {
                on(held, forget_foreign(held)).await?;
            }
            Ok(())
        }
        Deed::Trust(incarnations) => log.trust(&incarnations).await.map_err(Error::Log),
        Deed::Distrust => log.distrust().await.map_err(Error::Log),
        Deed::NewId => log.take_new_id().await.map_err(Error::Log),
    }
}

async fn on(
    held: &Held,
    call: impl Future<Output = Result<(), ResourceError>>,
) -> Result<(), Error> {
    let answer = within(2 * CALL_TIMEOUT, call).await;
    answer.map_err(|cause| Error::resource(held.resource.name(), cause))
}

async fn decide(
    shared: &Arc<Shared>,
    id: TransactionId,
    decision: Decision,
    held: Vec<Held>,
) -> Result<(), Error> {
    let entries = held.iter().map(|held| Entry {
        resource: held.entry_name(),
        content: held.holding.content,
        server: held.server.clone(),
        receipt: None,
    });
    let entries: Vec<_> = entries.collect();
    let record = shared.log.impose(id, decision, &entries).await;
    let mut record = record.map_err(Error::Log)?;
    if record.row.decision != decision {
        return refusal(format!("{id}: {}", contradiction(record.row.decision)));
    }
    if decision == Decision::Commit {
        // A resource that failed over can bring back a branch that was confirmed.
        (record.confirmed).retain(|name| entries.iter().all(|entry| entry.resource != *name));
        return job::commit(shared.clone(), id, record).await;
    }
    let branches =
        (held.iter()).filter_map(|held| Some((held.resource.clone(), held.xid()?.clone())));
    job::abort(shared.clone(), id, branches.collect()).await
}

async fn finish_foreign(held: &Held, decision: Decision) -> Result<(), ResourceError> {
    let finish = match &held.prepared.id {
        PreparedId::Xid(xid) => held.resource.finish(decision, xid, None).await?,
        PreparedId::Plain(name) => (held.resource.participant.finish_plain(name, decision)).await?,
    };
    match finish {
        Finish::Done => Ok(()),
        // Two resources on one server list the same branch.
        Finish::UnknownXid if !is_listed(held).await? => Ok(()),
        Finish::UnknownXid | Finish::Heuristic => Err(ResourceError::permanent(
            "it lists the branch but will not finish it; someone may have done so by hand",
        )),
    }
}

async fn forget_foreign(held: &Held) -> Result<(), ResourceError> {
    if let Some(xid) = held.xid() {
        held.resource.participant.forget(xid).await?;
    }
    if is_listed(held).await? {
        return Err(ResourceError::permanent(
            "the branch is still prepared, so it must be resolved and cannot be forgotten",
        ));
    }
    Ok(())
}

async fn is_listed(held: &Held) -> Result<bool, ResourceError> {
    let scan = inspect(&held.resource).await?;
    Ok((scan.prepared.iter()).any(|prepared| prepared.id == held.prepared.id))
}

/// A broker that keeps its own record would go on listing the branch, and have it noted again.
async fn erase_heuristics(
    log: &Log,
    survey: &Survey,
    id: TransactionId,
    damaged: &[String],
) -> Result<(), Error> {
    for name in damaged {
        let xid = Xid::of_branch(log.id, id, name);
        for resource in survey.resources.iter().filter(|known| known.lists(&xid)) {
            let answer = within(CALL_TIMEOUT, resource.participant.forget(&xid)).await;
            answer.map_err(|cause| Error::resource(resource.name(), cause))?;
        }
    }
    Ok(())
}
