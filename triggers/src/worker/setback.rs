//! What a worker does after a transaction that did not commit.

use std::time::Duration;

use handfast_coordinator::{Error, ErrorKind};
use tokio::time::{Instant, sleep};

use super::item::Job;
use super::{Halt, Worker};
use crate::Fault;
use crate::burial::Detail;
use crate::control::Phase;
use crate::dead_letter::clipped;
use crate::received::sealed::Blamed;

/// How many connections in a row may break, with every server healthy, before the message is
/// taken for the cause.
const BENEFIT_OF_THE_DOUBT: u32 = 3;
/// When a fault names no resource, the work is tried again after this long: what is down may be
/// one that it never uses.
const HEALTH_PATIENCE: Duration = Duration::from_secs(10);
const HEALTH_INTERVAL: Duration = Duration::from_millis(250);

impl Worker {
    pub(super) async fn after_rollback(&mut self, size: usize, blamed: Blamed) -> Result<(), Halt> {
        let Blamed { fault, culprit } = blamed;
        let kind = fault.kind();
        if errors(&fault).any(|error| matches!(error, Error::ShuttingDown)) {
            self.runtime.enter(Phase::Stopping);
            return Err(Halt::Paused);
        }
        if self.hand.iter().any(|item| !item.delivery.is_held()) {
            // The broker has taken them back, so they will come again.
            self.hand.drain(..size);
            return Err(Halt::Lost(fault.message()));
        }
        let first = &mut self.hand[0];
        let is_burial_refused = !matches!(first.job, Job::Handle)
            && culprit.is_none()
            && matches!(kind, ErrorKind::Setup | ErrorKind::Permanent);
        if is_burial_refused && first.detail == Detail::Full {
            first.detail = Detail::NoErrorDocument;
            return Ok(());
        }
        if kind == ErrorKind::Setup {
            return Err(self.fail(fault.message()));
        }
        if self.is_outage(&fault).await {
            let resource = errors(&fault).find_map(|error| match error {
                Error::Resource { name, .. } => Some(name.clone()),
                _ => None,
            });
            return self.wait_out(fault.message(), resource).await;
        }
        self.runtime.end_outage(self.id);
        if size > 1 {
            // Nobody is charged an attempt: a batch can fail for being a batch.
            if let Some(culprit) = culprit {
                self.hand[culprit].is_isolated = true;
            }
            if culprit.is_none() || fault.is_transient() {
                self.batch_limit = size / 2;
            }
            return Ok(());
        }
        self.after_fault(fault).await
    }

    async fn is_outage(&mut self, fault: &Fault) -> bool {
        let is_broken_connection = is_broken_connection(fault);
        if errors(fault).any(|error| matches!(error, Error::Log(_)))
            || (fault.kind() == ErrorKind::Unavailable && !is_broken_connection)
        {
            return true;
        }
        if !is_broken_connection && !errors(fault).any(|error| matches!(error, Error::TimedOut(_)))
        {
            return false;
        }
        if !self.runtime.coordinator.health().await.is_ready() {
            self.broken_connections = 0;
            return true;
        }
        self.broken_connections = self.broken_connections.saturating_add(1);
        is_broken_connection && self.broken_connections <= BENEFIT_OF_THE_DOUBT
    }

    /// The worker keeps its messages meanwhile, so that they keep their order and their counts.
    pub(super) async fn wait_out(
        &mut self,
        cause: String,
        resource: Option<String>,
    ) -> Result<(), Halt> {
        self.runtime.begin_outage(self.id, cause);
        let pause = self.outage_backoff.next_pause();
        self.pause(pause).await?;
        let began_at = Instant::now();
        let is_in_the_way = |problem: &Error| match problem {
            Error::Log(cause) => cause.kind() != ErrorKind::Setup,
            Error::Resource { cause, .. } if cause.kind() == ErrorKind::Setup => false,
            Error::Resource { name, .. } => match &resource {
                Some(resource) => resource == name,
                None => began_at.elapsed() < HEALTH_PATIENCE,
            },
            _ => false,
        };
        let is_over = async {
            while (self.runtime.coordinator.health().await.problems.iter()).any(is_in_the_way) {
                sleep(HEALTH_INTERVAL).await;
            }
        };
        super::unless_paused(&self.runtime, is_over).await
    }

    /// The first message has failed on its own.
    async fn after_fault(&mut self, fault: Fault) -> Result<(), Halt> {
        let (settings, item) = (&self.runtime.settings, &mut self.hand[0]);
        item.is_isolated = true;
        match item.job.clone() {
            Job::Handle if fault.is_transient() => {
                let otherwise = match settings.catch_for(&fault) {
                    Some(_) => Job::Catch(fault.clone()),
                    None => Job::Bury(fault.clone()),
                };
                return self.retry(&fault, otherwise).await;
            }
            Job::Handle if settings.catch_for(&fault).is_some() => item.job = Job::Catch(fault),
            Job::Handle => item.job = Job::Bury(fault),
            Job::Catch(original) => {
                item.failed_catches += 1;
                if fault.is_transient() && item.failed_catches < settings.max_attempts {
                    return self.back_off().await;
                }
                let (trigger, fault) = (self.runtime.name(), clipped(fault.to_string()));
                tracing::warn!(trigger, fault, "the catch handler failed");
                (item.job, item.detail) = (Job::Bury(original), Detail::Full);
            }
            Job::Bury(_) if fault.is_transient() => return self.back_off().await,
            Job::Bury(_) => match item.detail.less() {
                Some(detail) => item.detail = detail,
                None => {
                    let cause = fault.message();
                    return Err(self.fail(format!("cannot dead-letter a message: {cause}")));
                }
            },
        }
        Ok(())
    }

    /// Runs the first message's handler again if it has an attempt left.
    pub(super) async fn retry(&mut self, fault: &Fault, otherwise: Job) -> Result<(), Halt> {
        let (runtime, item) = (&self.runtime, &mut self.hand[0]);
        let (trigger, attempt) = (runtime.name(), item.received.attempt);
        let fault = clipped(fault.to_string());
        if attempt < runtime.settings.max_attempts {
            tracing::debug!(trigger, attempt, fault, "retrying");
            item.received.attempt += 1;
            item.job = Job::Handle;
            runtime.count(crate::Counts {
                retries: 1,
                ..Default::default()
            });
            return self.back_off().await;
        }
        if runtime.settings.monitor.is_none() {
            item.job = otherwise;
            return Ok(());
        }
        tracing::warn!(
            trigger,
            fault,
            "retries ran out, so the trigger is suspended"
        );
        runtime.control.send_modify(|control| {
            // The monitor must not undo what the application asked for.
            if control.phase == Phase::Running {
                control.phase = Phase::Exhausted(fault);
            }
        });
        Err(Halt::Paused)
    }

    async fn back_off(&mut self) -> Result<(), Halt> {
        let pause = self.hand[0].backoff.next_pause();
        self.pause(pause).await
    }
}

fn errors(fault: &Fault) -> impl Iterator<Item = &Error> {
    fault.chain().filter_map(|error| error.downcast_ref())
}

/// Such a fault is the first sign of an outage, but a statement can cause it too. A server that
/// is full or read-only, or a pool that has run dry, is never a message's fault.
fn is_broken_connection(fault: &Fault) -> bool {
    let is_io = matches!(
        fault.find(),
        Some(sqlx::Error::Io(_) | sqlx::Error::Protocol(_))
    );
    let is_ended = fault.sql_state().is_some_and(|state| {
        let is_refusal = matches!(&*state, "08004" | "57P03");
        !is_refusal && matches!(state.get(..2), Some("08" | "57" | "58" | "70"))
    });
    fault.kind() == ErrorKind::Unavailable && (is_io || is_ended)
}
