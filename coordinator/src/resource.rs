//! A registered participant, and the latest scan of its prepared branches.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::Instant;

use crate::limits::within;
use crate::log::Log;
use crate::participant::{Finish, Participant, PreparedId, Scan};
use crate::protocol::Decision;
use crate::{LogId, ResourceError, TransactionId, Xid};

/// How long a resource has to answer a scan, a commit or a rollback.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause between scans while someone is waiting for one.
const MIN_SCAN_GAP: Duration = Duration::from_millis(20);
const CONCURRENT_FINISHES: usize = 4;

pub(crate) struct Resource {
    pub(crate) participant: Arc<dyn Participant>,
    latest: watch::Sender<Option<Sighting>>,
    scan_wanted: Notify,
    finish_turns: Semaphore,
}

#[derive(Clone)]
struct Sighting {
    began_at: Instant,
    result: Result<Arc<Listing>, ResourceError>,
}

/// This log's branches in a successful scan.
pub(crate) struct Listing {
    pub(crate) began_at: Instant,
    pub(crate) server: String,
    /// Each branch's transaction, and when a scan first showed it.
    pub(crate) branches: HashMap<Xid, (TransactionId, Instant)>,
}

impl Resource {
    pub(crate) fn new(participant: Arc<dyn Participant>) -> Self {
        Self {
            participant,
            latest: watch::Sender::new(None),
            scan_wanted: Notify::new(),
            finish_turns: Semaphore::new(CONCURRENT_FINISHES),
        }
    }

    pub(crate) fn name(&self) -> &str {
        self.participant.name()
    }

    /// When this cannot be found out, the two-phase path still works.
    pub(crate) async fn is_in_log(&self, log: &Log) -> bool {
        within(CALL_TIMEOUT, self.participant.is_in_log(log))
            .await
            .unwrap_or(false)
    }

    /// The latest scan, or `None` before the first has ended.
    pub(crate) fn latest(&self) -> Option<Result<Arc<Listing>, ResourceError>> {
        self.latest
            .borrow()
            .as_ref()
            .map(|sighting| sighting.result.clone())
    }

    /// Whether the latest scan shows this branch.
    pub(crate) fn lists(&self, xid: &Xid) -> bool {
        matches!(self.latest(), Some(Ok(listing)) if listing.branches.contains_key(xid))
    }

    /// Waits for a scan that began at `moment` or later. Callers that wait together share one.
    pub(crate) async fn scan_since(&self, moment: Instant) -> Result<Arc<Listing>, ResourceError> {
        let mut latest = self.latest.subscribe();
        // The scan under way may have to time out first. Scans stop at shutdown.
        within(3 * CALL_TIMEOUT, async {
            loop {
                if let Some(sighting) = &*latest.borrow_and_update()
                    && sighting.began_at >= moment
                {
                    return sighting.result.clone();
                }
                self.scan_wanted.notify_one();
                latest.changed().await.map_err(ResourceError::unavailable)?;
            }
        })
        .await
    }

    /// Each resource has a scanner of its own, so one that hangs holds up no other.
    pub(crate) async fn keep_scanning(&self, log: LogId, interval: Duration) {
        loop {
            let began_at = Instant::now();
            let scan = within(CALL_TIMEOUT, self.participant.recover()).await;
            let resource = self.name();
            crate::telemetry::note_resource(resource, scan.is_ok());
            match (self.latest(), &scan) {
                (None | Some(Ok(_)), Err(error)) => {
                    tracing::warn!(resource, %error, "cannot list prepared branches")
                }
                (Some(Err(_)), Ok(_)) => tracing::info!(resource, "the resource is back"),
                _ => {}
            }
            self.note_scan(scan, log, began_at);
            tokio::time::sleep(MIN_SCAN_GAP).await;
            let _ = tokio::time::timeout(interval, self.scan_wanted.notified()).await;
        }
    }

    pub(crate) fn note_scan(
        &self,
        scan: Result<Scan, ResourceError>,
        log: LogId,
        began_at: Instant,
    ) {
        let result = scan.map(|scan| Arc::new(self.listing(scan, log, began_at)));
        self.latest
            .send_replace(Some(Sighting { began_at, result }));
    }

    fn listing(&self, scan: Scan, log: LogId, began_at: Instant) -> Listing {
        let previous = self.latest().and_then(Result::ok);
        let ours = scan.prepared.into_iter().filter_map(|prepared| {
            let PreparedId::Xid(xid) = prepared.id else {
                return None;
            };
            let (_, id) = xid.origin().filter(|(origin, _)| *origin == log)?;
            let earlier = previous
                .as_ref()
                .and_then(|listing| listing.branches.get(&xid));
            let sighting = earlier.copied().unwrap_or((id, began_at));
            Some((xid, sighting))
        });
        Listing {
            began_at,
            server: scan.server,
            branches: ours.collect(),
        }
    }

    /// Commits or rolls back a prepared branch through the participant's own connections.
    pub(crate) async fn finish(
        &self,
        decision: Decision,
        xid: &Xid,
        receipt: Option<&str>,
    ) -> Result<Finish, ResourceError> {
        let queued_at = Instant::now();
        let _turn = self.finish_turns.acquire().await;
        // A long queue must not time out call by call on a resource that has since gone down.
        if let Some(Sighting {
            began_at,
            result: Err(error),
        }) = &*self.latest.borrow()
            && *began_at > queued_at
        {
            return Err(error.clone());
        }
        match decision {
            Decision::Commit => within(CALL_TIMEOUT, self.participant.commit(xid, receipt)).await,
            Decision::Abort => within(CALL_TIMEOUT, self.participant.rollback(xid, receipt)).await,
        }
    }
}
