//! Checking what atomicity rests on.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use serde::Serialize;

use super::Admin;
use crate::lease::Lease;
use crate::limits::within;
use crate::log::Log;
use crate::participant::{BranchContext, Enlist, Participant};
use crate::postgres::{Connections, check_grants, check_server};
use crate::resource::CALL_TIMEOUT;
use crate::{Coordinator, Error, ErrorKind, Options, ResourceError};

const PROBE_TIMEOUT: Duration = Duration::from_secs(20);
const PROBE_LEASE: Duration = Duration::from_secs(3);

/// The findings about one server, or about the probe.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Checkup {
    /// `log`, `resource NAME` or `probe`.
    pub subject: String,
    /// What was found.
    pub findings: Vec<Finding>,
}

/// The result of one check.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// How bad it is.
    pub level: Level,
    /// What was found.
    pub message: String,
    /// What to run or change.
    pub fix: Option<String>,
}

/// How bad a [`Finding`] is, in rising order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// All is well.
    Ok,
    /// Some work will fail, or some failure would do harm.
    Warning,
    /// The server could not be checked.
    Unreachable,
    /// Transactions cannot run, or a crash can break them.
    Failure,
}

impl Finding {
    /// A check that passed.
    pub fn ok(message: impl Into<String>) -> Self {
        Self {
            level: Level::Ok,
            message: message.into(),
            fix: None,
        }
    }

    /// A [`Level::Warning`].
    pub fn warning(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            level: Level::Warning,
            message: message.into(),
            fix: Some(fix.into()),
        }
    }

    /// A [`Level::Failure`].
    pub fn failure(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            level: Level::Failure,
            ..Self::warning(message, fix)
        }
    }

    fn of_error(kind: ErrorKind, error: impl ToString) -> Self {
        let level = match kind {
            ErrorKind::Unavailable => Level::Unreachable,
            _ => Level::Failure,
        };
        Self {
            level,
            ..Self::ok(error.to_string())
        }
    }
}

impl Checkup {
    fn new(subject: String, findings: Result<Vec<Finding>, ResourceError>) -> Self {
        let findings = findings.unwrap_or_else(|error| {
            let fix = "check that the server is running, and its URL in the configuration";
            vec![Finding {
                fix: (error.kind() == ErrorKind::Unavailable).then(|| fix.to_owned()),
                ..Finding::of_error(error.kind(), error)
            }]
        });
        Self { subject, findings }
    }
}

impl Admin {
    /// Checks each server, then commits one transaction across those that answered. That probe
    /// changes no data. It starts a coordinator, and so creates the log's tables if need be.
    pub async fn doctor(&self) -> Vec<Checkup> {
        let checks = self.participants.iter().map(|participant| {
            within(CALL_TIMEOUT, async {
                participant.inspect().await?;
                participant.diagnose().await
            })
        });
        let (log, checks) = tokio::join!(within(CALL_TIMEOUT, self.check_log()), join_all(checks));
        let can_probe = log.is_ok();
        let (mut checkups, mut answered) = (vec![Checkup::new("log".into(), log)], Vec::new());
        for (participant, findings) in self.participants.iter().zip(checks) {
            answered.extend(findings.is_ok().then(|| Probe(participant.clone())));
            let subject = format!("resource {}", participant.name());
            checkups.push(Checkup::new(subject, findings));
        }
        if can_probe && !answered.is_empty() {
            let names: Vec<_> = answered.iter().map(|probe| probe.0.name()).collect();
            let finding = match self.probe(&answered).await {
                Ok(()) => Finding::ok(format!("a transaction on {} committed", names.join(", "))),
                Err(error) => Finding::of_error(error.kind(), error),
            };
            checkups.push(Checkup::new("probe".into(), Ok(vec![finding])));
        }
        checkups
    }

    async fn check_log(&self) -> Result<Vec<Finding>, ResourceError> {
        let connections = Connections::new(&self.options, 1);
        let mut findings = check_server(&connections).await?;
        findings.extend(check_grants(&connections, &self.schema).await?);
        connections.close_idle().await;
        Ok(findings)
    }

    async fn probe(&self, probes: &[Probe]) -> Result<(), Error> {
        let log = Log::open(&self.options, self.schema.clone()).await;
        let log = Arc::new(log.map_err(Error::Log)?);
        let lease = Lease::new(log.clone(), "doctor".into(), PROBE_LEASE, Duration::ZERO);
        let coordinator = Coordinator::new(log, lease, PROBE_TIMEOUT);
        for probe in probes {
            coordinator.add(probe.participant())?;
        }
        coordinator.start_services().await?;
        let result = async {
            let transaction = coordinator.begin_with(&Options::default())?;
            for probe in probes {
                match probe.participant().companion() {
                    Some(companion) => companion.rehearse(&transaction).await?,
                    None => transaction.enlist(probe).await?,
                }
            }
            transaction.commit().await
        };
        let result = result.await;
        coordinator.shutdown(CALL_TIMEOUT).await;
        result
    }
}

/// Enlisting it does the participant's [rehearsal](Participant::rehearse).
struct Probe(Arc<dyn Participant>);

impl Enlist for Probe {
    type Guard<'t> = ();

    fn participant(&self) -> Arc<dyn Participant> {
        self.0.clone()
    }

    fn access<'t>(
        &self,
        work: &'t (dyn Any + Send + Sync),
        _: &'t BranchContext,
    ) -> BoxFuture<'t, Result<(), ResourceError>> {
        let participant = self.participant();
        Box::pin(async move { participant.rehearse(work).await })
    }
}
