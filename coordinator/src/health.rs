//! The readiness check.

use std::fmt;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;

use crate::limits::within;
use crate::{Coordinator, Error};

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// Whether a coordinator can commit right now. It displays as `ready`, or as its problems.
#[derive(Debug)]
#[non_exhaustive]
pub struct Health {
    /// What stands in the way: the log, each resource that does not answer, or a shutdown.
    pub problems: Vec<Error>,
}

impl Health {
    /// Whether there are no problems.
    pub fn is_ready(&self) -> bool {
        self.problems.is_empty()
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let problems: Vec<_> = self.problems.iter().map(Error::to_string).collect();
        f.write_str(&if self.is_ready() {
            "ready".to_owned()
        } else {
            problems.join("; ")
        })
    }
}

impl Coordinator {
    /// Asks the log and every resource, for a readiness probe. It answers within two seconds.
    pub async fn health(&self) -> Health {
        let shared = self.shared();
        if shared.transactions.is_closed() {
            return Health {
                problems: vec![Error::ShuttingDown],
            };
        }
        let (resources, now) = (shared.resources(), Instant::now());
        let scans = join_all(resources.iter().map(|resource| async move {
            let scan = within(PROBE_TIMEOUT, resource.scan_since(now)).await;
            scan.err()
                .map(|cause| Error::resource(resource.name(), cause))
        }));
        // A renewal is a durable write, which is what a commit needs of the log.
        let (log, scans) = tokio::join!(within(PROBE_TIMEOUT, shared.lease.renew()), scans);
        let log = log.err().map(Error::Log);
        Health {
            problems: log.into_iter().chain(scans.into_iter().flatten()).collect(),
        }
    }
}
